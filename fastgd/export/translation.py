"""Queries as graphs of standard ONNX operators, following the steps of the reference evaluator."""

import functools

import numpy as np

from fastgd.arrays import Array
from fastgd.chunking import iterate_chunks
from fastgd.export.graph import Graph
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.positions import GroupQuery, PositionQuery
from fastgd.scoring.queries import ChainedQuery, ComponentSegments, Query, ScoreQuery, StudentTransform, SumQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

_MAX_RESIDUALS_PER_ROW = 2048  # the row count is unknown at export, so memory is bounded for each row


def emit_query(graph: Graph, query: Query, X: str) -> str:
    """Add `query` on the rows X to `graph`, and return its output's name. A label is an index into `query.labels`."""
    if isinstance(query, SumQuery):
        terms = (emit_query(graph, term, X) for term in query.terms)
        return functools.reduce(functools.partial(graph.add_node, "Add"), terms)
    if isinstance(query, ChainedQuery):
        return emit_query(graph, query.second, emit_query(graph, query.first, X))
    if isinstance(query, PositionQuery):
        return _emit_position_query(graph, query, X)
    assert isinstance(query, ScoreQuery)
    scores = _emit_scores(graph, query.score_function, X, ranks_only=query.output_kind == OutputKind.LABEL)
    if query.student_transform:
        deviances = _emit_student_transform(graph, scores, query.offsets, query.student_transform)
    else:
        deviances = graph.add_node("Add", scores, query.offsets)
    if query.segments:
        deviances = _emit_segment_reduction(graph, deviances, query.segments)
    return _emit_output(graph, query, deviances)


def _emit_position_query(graph: Graph, query: PositionQuery, X: str) -> str:
    """Add `query` on the rows `X` to `graph`, and return its output name.

    Positions are the batch axis for scoring, and are merged into the row axis for `query.output_query`.
    """
    flat_rows = graph.add_node("Flatten", X, axis=1)
    batches = (
        graph.add_node("Transpose", graph.add_gather(flat_rows, group.flat_indices), perm=(1, 0, 2))
        for group in query.groups
    )
    outputs = [_emit_group_query(graph, group, batch) for group, batch in zip(query.groups, batches, strict=True)]
    deviances = outputs[0]
    if len(outputs) > 1:
        order = np.concatenate([group.positions for group in query.groups]).argsort()
        deviances = graph.add_gather(graph.add_node("Concat", *outputs, axis=0), order, axis=0)
    deviances = graph.add_node("Transpose", graph.add_gather(deviances, query.score_indices, axis=2), perm=(1, 0, 2))
    output = emit_query(graph, query.output_query, graph.add_reshape(deviances, -1, len(query.score_indices)))
    return graph.add_reshape(output, -1, *query.shape)


def _emit_group_query(graph: Graph, group: GroupQuery, X: str) -> str:
    """Add the (P, n, K) `group.deviances` of the (P, n, d) input `X` to `graph`, plus `group.penalty` if set."""
    deviances = emit_query(graph, group.deviances, X)
    if (penalty := group.penalty) is None:
        return deviances
    products = graph.add_node("Max", *(graph.add_node("Mul", X, slopes) for slopes in penalty.slopes))
    excess = graph.add_node("Sub", graph.add_reduction("ReduceMax", products, 2, True), penalty.onset)
    return graph.add_node("Add", deviances, graph.add_node("Mul", graph.add_node("Max", excess, 0.0), penalty.gain))


def _emit_scores(graph: Graph, score_function: ScoreFunction, X: str, ranks_only: bool) -> str:
    """Add `score_function` on the rows `X` to `graph`. The output has shape (n, K), or (P, n, K) for a batch."""
    projected = centered = _emit_centering(graph, score_function, X)
    if score_function.projection is not None and score_function.kind is not ScoreKind.SCALED:
        projected = graph.add_node("MatMul", centered, score_function.projection.mT)
    if score_function.bias is not None:
        projected = graph.add_node("Add", projected, score_function.bias[..., None, :])
    if score_function.kind is ScoreKind.LINEAR:
        return projected
    if score_function.kind is ScoreKind.VOTES:
        return graph.add_node("Mul", _emit_votes(graph, projected, score_function.output_count, ranks_only), -2.0)
    if score_function.factors is not None and score_function.factor_biases is not None:
        *batch_shape, factor_count, row_count, d = score_function.factors.shape
        whitened = graph.add_node("MatMul", projected, score_function.factors.reshape(*batch_shape, -1, d).mT)
        whitened = graph.add_reshape(whitened, *batch_shape, 0, factor_count, row_count)
        whitened = graph.add_node("Add", whitened, score_function.factor_biases[..., None, :, :])
        return graph.add_reduction("ReduceSumSquare", whitened, len(batch_shape) + 2)
    chunks = iterate_chunks(score_function.output_count, score_function.columns.size, _MAX_RESIDUALS_PER_ROW)
    distances = [
        _emit_mean_distances(graph, score_function.select_means(chunk), centered, projected) for chunk in chunks
    ]
    return graph.add_node(
        "Transpose", distances[0] if len(distances) == 1 else graph.add_node("Concat", *distances, axis=0)
    )


def _emit_centering(graph: Graph, score_function: ScoreFunction, X: str) -> str:
    """Add nodes that subtract `score_function.center` from `X`, and return the output name.

    The center is subtracted in two terms, its value in `graph.compute_dtype` and the rounding error of that value,
    which may be large relative to the standard deviation of the rows.
    """
    if not score_function.uses_all_columns:
        X = graph.add_gather(X, score_function.columns, axis=score_function.center.ndim)
    center = score_function.center[..., None, score_function.columns]
    rounded = center.astype(graph.compute_dtype)
    for term in (rounded, center - rounded):
        X = graph.add_node("Sub", X, term) if term.any() else X
    return X


def _emit_mean_distances(graph: Graph, score_function: ScoreFunction, centered: str, projected: str) -> str:
    """Add the (K, n) squared distances from the rows to the means of `score_function` to `graph`.

    `centered` and `projected` name the rows before and after the projection.
    """

    def emit_squared_norms(operator: str, vectors: str, weights: Array) -> str:
        return graph.add_reduction("ReduceSumSquare", graph.add_node(operator, vectors, weights), 2)

    terms = []
    if score_function.input_scale is not None:
        residuals = graph.add_node("Sub", centered, score_function.compute_centered_means()[:, None])
        standardized = graph.add_node("Mul", residuals, score_function.input_scale[:, None])
        terms.append(graph.add_reduction("ReduceSumSquare", standardized, 2))
    if score_function.kind is ScoreKind.SCALED:
        assert score_function.input_scale is not None and score_function.projection is not None
        rescaled = graph.add_node("Mul", standardized, score_function.input_scale[:, None])
        residuals = graph.add_node("MatMul", rescaled, score_function.projection.T)
    else:
        residuals = graph.add_node("Sub", projected, score_function.compute_projected_means()[:, None])
    if score_function.diagonal is not None:
        terms.append(emit_squared_norms("Mul", residuals, score_function.diagonal[:, None]))
    if score_function.factors is not None and score_function.block_counts is not None:
        mean_indices = score_function.repeat_per_block(np.arange(score_function.output_count))
        block_norms = emit_squared_norms(
            "MatMul", graph.add_gather(residuals, mean_indices, axis=0), score_function.factors.mT
        )
        terms.append(graph.add_node("MatMul", np.eye(score_function.output_count)[:, mean_indices], block_norms))
    elif score_function.factors is not None:
        terms.append(emit_squared_norms("MatMul", residuals, score_function.factors.mT))
    difference = functools.reduce(functools.partial(graph.add_node, "Sub"), terms)
    return difference if len(terms) == 1 else graph.add_node("Max", difference, 0.0)


def _emit_votes(graph: Graph, margins: str, class_count: int, ranks_only: bool) -> str:
    """Add the (n, K) one-vs-one vote counts of the pairwise `margins` to `graph`, with fractional tie-breakers.

    With `ranks_only`, each row's maximum count is subtracted first, so that rounding preserves the tie-breakers.
    """
    first_classes, second_classes = np.triu_indices(class_count, 1)
    pair_indices = np.zeros((class_count, class_count), np.int64)
    pair_indices[first_classes, second_classes] = np.arange(len(first_classes))
    pair_indices += pair_indices.T
    off_diagonal = ~np.eye(class_count, dtype=bool)
    signs = np.where(np.tri(class_count, dtype=bool), 1.0, -1.0)

    def emit_class_sums(pair_values: str) -> str:
        values = graph.add_gather(pair_values, pair_indices[off_diagonal].reshape(class_count, -1))
        return graph.add_reduction(
            "ReduceSum", graph.add_node("Mul", values, signs[off_diagonal].reshape(class_count, -1)), 2
        )

    wins = emit_class_sums(graph.add_cast(graph.add_node("Greater", margins, 0.0), graph.compute_dtype))
    votes = graph.add_node("Add", wins, np.arange(class_count - 1.0, -1, -1))  # a pair's first class wins by default
    if ranks_only:
        votes = graph.add_node("Sub", votes, graph.add_reduction("ReduceMax", votes, 1, True))
    divisors = graph.add_node("Mul", graph.add_node("Add", graph.add_node("Abs", margins), 1.0), 2.0 * class_count)
    return graph.add_node("Add", votes, emit_class_sums(graph.add_node("Div", margins, divisors)))


def _emit_student_transform(graph: Graph, scores: str, offsets: Array, student: StudentTransform) -> str:
    """Add the Student-t deviances of `scores + offsets` to `graph`, and return the output name.

    Infinite `offsets` are applied after the logarithm, which would convert them to NaN.
    """
    is_finite = np.isfinite(offsets)
    x = graph.add_node("Div", graph.add_node("Add", scores, np.where(is_finite, offsets, 0)), float(student.df))
    scaled = graph.add_node("Mul", emit_log1p(graph, x), np.asarray(student.power, float))
    return graph.add_node("Add", scaled, np.where(is_finite, student.base, np.inf))


def emit_log1p(graph: Graph, x: str) -> str:
    """Return log(1 + x). ONNX has no such operator, so the rounding error of 1 + x is compensated explicitly."""
    rounded = graph.add_node("Add", x, 1.0)
    error = graph.add_node("Div", graph.add_node("Sub", graph.add_node("Sub", rounded, 1.0), x), rounded)
    return graph.add_node("Sub", graph.add_node("Log", rounded), error)


def _emit_segment_reduction(graph: Graph, deviances: str, segments: ComponentSegments) -> str:
    """Add the reduction of the component `deviances` to one deviance per class of `segments` to `graph`.

    It is a log-sum-exp if `segments.use_logsumexp`, and else a minimum. Shorter segments are padded with infinity.
    """
    indices = segments.starts[:-1, None] + np.arange(np.diff(segments.starts).max())
    is_valid = indices < segments.starts[1:, None]
    padded = graph.add_node(
        "Add", graph.add_gather(deviances, np.where(is_valid, indices, 0)), np.where(is_valid, 0, np.inf)
    )
    if not segments.use_logsumexp:
        return graph.add_reduction("ReduceMin", padded, 2)
    return graph.add_node("Mul", graph.add_reduction("ReduceLogSumExp", graph.add_node("Mul", padded, -0.5), 2), -2.0)


def _emit_output(graph: Graph, query: ScoreQuery, deviances: str) -> str:
    class_axis = query.score_function.center.ndim
    match query.output_kind:
        case OutputKind.LABEL:
            return graph.add_node("ArgMin", deviances, axis=class_axis, keepdims=0)
        case OutputKind.PROBABILITIES:
            return graph.add_node("Softmax", graph.add_node("Mul", deviances, -query.factor / 2), axis=class_axis)
        case OutputKind.LOG_SUM:
            return graph.add_reduction("ReduceLogSumExp", graph.add_node("Mul", deviances, -0.5), class_axis)
        case OutputKind.LOG_PROBABILITIES:
            return graph.add_node("LogSoftmax", graph.add_node("Mul", deviances, -query.factor / 2), axis=class_axis)
        case OutputKind.LOWEST:
            deviances = graph.add_reduction("ReduceMin", deviances, class_axis)
        case OutputKind.DIFFERENCE:
            deviances = graph.add_node(
                "Sub", graph.add_gather(deviances, 1, class_axis), graph.add_gather(deviances, 0, class_axis)
            )
        case _:
            assert query.output_kind == OutputKind.DEVIANCES
    return deviances if query.factor == 1 else graph.add_node("Mul", deviances, float(query.factor))
