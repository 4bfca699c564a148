"""The reference evaluator of queries, which every backend must agree with.

It uses only functions that NumPy and PyTorch share with the array API standard, and `amax` and `amin`. So it runs on
the library that is passed as `xp` and holds the query's floating-point arrays. Top k and p-values need NumPy.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from scipy import special

from fastgd.arrays import Array
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ChainedQuery, ComponentSegments, PValueQuery, Query, ScoreQuery, SumQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.scoring.student import apply_student_transform

type AnyArray = Any  # an array of the library `xp`
type DistanceEvaluator = Callable[[ScoreFunction, AnyArray, AnyArray, ModuleType], AnyArray]


def compute_mean_distances(
    score_function: ScoreFunction, centered: AnyArray, projected: AnyArray, xp: ModuleType
) -> AnyArray:
    """Return the (n, K) squared distances from the rows, `centered` and `projected`, to `score_function.means`."""
    if score_function.kind is ScoreKind.SCALED:
        return _compute_scaled_distances(score_function, centered, xp)
    return _compute_projected_distances(score_function, centered, projected, xp).mT


def evaluate_reference(
    query: Query, X: AnyArray, xp: ModuleType = np, compute_distances: DistanceEvaluator = compute_mean_distances
) -> AnyArray:
    """Return the output of `query` for the rows X, (n, d), or (P, n, d) for a batch.

    `compute_mean_distances` holds n x K x d values. A caller can pass a `compute_distances` that applies it in chunks.
    """
    if isinstance(query, SumQuery):
        return sum(evaluate_reference(term, X, xp, compute_distances) for term in query.terms)
    if isinstance(query, ChainedQuery):
        return evaluate_reference(query.second, evaluate_reference(query.first, X, xp, compute_distances), xp)
    if isinstance(query, PValueQuery):
        return compute_tail_probabilities(query, evaluate_reference(query.distances, X))
    if isinstance(query, TopKQuery):
        scores = evaluate_reference(query.scores, X)
        return query.select_outputs(scores, np.argsort(-scores, axis=-1, kind="stable")[..., : query.count])
    assert isinstance(query, ScoreQuery)
    deviances = compute_deviances(query, compute_scores(query.score_function, X, xp, compute_distances), xp)
    if query.segments:
        deviances = _reduce_segments(query.segments, deviances, xp)
    return _reduce_deviances(query, deviances, xp)


def compute_deviances(query: ScoreQuery, scores: AnyArray, xp: ModuleType = np) -> AnyArray:
    """Return `scores`, (..., n, K), plus the query's offsets, after any Student-t transform."""
    deviances = scores + query.offsets
    if student := query.student_transform:
        return apply_student_transform(deviances, student.df, student.power, student.base, xp.log1p)
    return deviances


def compute_scores(
    score_function: ScoreFunction,
    X: AnyArray,
    xp: ModuleType = np,
    compute_distances: DistanceEvaluator = compute_mean_distances,
) -> AnyArray:
    """Return the scores, (..., n, K), of the rows X, (..., n, d)."""
    kind = score_function.kind
    centered = _center_rows(score_function, X)
    projected = centered if kind is ScoreKind.SCALED else _project_rows(score_function, centered)
    if score_function.bias is not None:
        projected = projected + score_function.bias[..., None, :]
    if kind is ScoreKind.LINEAR:
        return projected
    if kind is ScoreKind.VOTES:
        return -2 * _count_votes(projected, score_function.output_count, xp)
    if score_function.factor_biases is not None:
        return _compute_biased_distances(score_function, projected, xp)
    return compute_distances(score_function, centered, projected, xp)


def compute_tail_probabilities(query: PValueQuery, distances: Array) -> Array:
    """Return the upper-tail probability of each of the squared `distances` under the null distribution of `query`."""
    if query.denominator_dof is None:
        return special.chdtrc(query.dimensions, distances)
    with np.errstate(invalid="ignore"):
        p_values = special.betainc(query.denominator_dof / 2, query.dimensions / 2, 1 / (1 + distances * query.scales))
    return np.where(np.isinf(distances), 0, p_values)


def _center_rows(score_function: ScoreFunction, X: AnyArray) -> AnyArray:
    centered = X - score_function.center[..., None, :]
    return centered if score_function.uses_all_columns else centered[..., score_function.columns]


def _project_rows(score_function: ScoreFunction, centered: AnyArray) -> AnyArray:
    return centered if score_function.projection is None else centered @ score_function.projection.mT


def _sum_squares(vectors: AnyArray, xp: ModuleType) -> AnyArray:
    return xp.linalg.vecdot(vectors, vectors)


def _compute_biased_distances(score_function: ScoreFunction, projected: AnyArray, xp: ModuleType) -> AnyArray:
    """Return `|factors_k @ u + factor_biases_k|^2` for each row u of `projected`, (..., n, K), by one product."""
    assert score_function.factors is not None and score_function.factor_biases is not None
    *batch_shape, factor_count, row_count, feature_count = score_function.factors.shape
    whitened = projected @ xp.reshape(score_function.factors, (*batch_shape, -1, feature_count)).mT
    whitened = xp.reshape(whitened, (*whitened.shape[:-1], factor_count, row_count))
    return _sum_squares(whitened + score_function.factor_biases[..., None, :, :], xp)


def _compute_projected_distances(
    score_function: ScoreFunction, centered: AnyArray, projected: AnyArray, xp: ModuleType
) -> AnyArray:
    """Return the (K, n) squared distances from the rows, `centered` and `projected`, to `score_function.means`."""
    means = _center_rows(score_function, score_function.means)
    residuals = projected - _project_rows(score_function, means)[:, None, :]
    factor_term: AnyArray = 0
    if score_function.factors is not None and score_function.block_counts is not None:
        starts = [0, *itertools.accumulate(score_function.block_counts)]
        blocks = [score_function.factors[start:stop] for start, stop in itertools.pairwise(starts)]
        factor_term = xp.stack(
            [xp.sum(_sum_squares(residuals[k] @ block.mT, xp), axis=0) for k, block in enumerate(blocks)]
        )
    elif score_function.factors is not None:
        factor_term = _sum_squares(residuals @ score_function.factors.mT, xp)
    if score_function.diagonal is None:
        return factor_term
    distances = _sum_squares(score_function.diagonal[:, None, :] * residuals, xp)
    if score_function.input_scale is not None:
        distances = (
            _sum_squares(score_function.input_scale[:, None, :] * (centered - means[:, None, :]), xp) - distances
        )
    return xp.clip(distances - factor_term, min=0)


def _compute_scaled_distances(score_function: ScoreFunction, centered: AnyArray, xp: ModuleType) -> AnyArray:
    """Return the (n, K) squared distances from the rows `centered` to the means of a `SCALED` `score_function`."""
    assert score_function.input_scale is not None and score_function.factors is not None
    distances = []
    for k, mean in enumerate(_center_rows(score_function, score_function.means)):
        standardized = score_function.input_scale[k] * (centered - mean)
        projected = _project_rows(score_function, score_function.input_scale[k] * standardized)
        distances.append(_sum_squares(standardized, xp) - _sum_squares(projected @ score_function.factors[k].mT, xp))
    return xp.clip(xp.stack(distances, axis=1), min=0)


def _count_votes(margins: AnyArray, class_count: int, xp: ModuleType) -> AnyArray:
    """Return each class's one-against-one vote count, (..., n, K), from the pairwise `margins`.

    Ties are broken by adding scaled `margins`, which sum to less than half a vote.
    """
    fractions = (margins > 0) + margins / (2 * class_count * (1 + abs(margins)))
    one_hot = xp.eye(class_count, dtype=margins.dtype, device=margins.device)
    first_classes = [first for first in range(class_count) for _ in range(first + 1, class_count)]
    second_classes = [second for first in range(class_count) for second in range(first + 1, class_count)]
    return fractions @ one_hot[second_classes] + (1 - fractions) @ one_hot[first_classes]


def _reduce_segments(segments: ComponentSegments, deviances: AnyArray, xp: ModuleType) -> AnyArray:
    """Return the (..., K) class deviances for the component `deviances`. Shorter segments are padded with infinity."""
    padded = xp.concat([deviances, xp.full_like(deviances[..., :1], math.inf)], axis=-1)
    indices = _index_segments(segments.starts)
    class_count = len(segments.starts) - 1
    components = xp.reshape(padded[..., indices], (*deviances.shape[:-1], class_count, len(indices) // class_count))
    return -2 * _compute_log_sum_exp(-components / 2, xp) if segments.use_logsumexp else xp.amin(components, axis=-1)


def _index_segments(starts: Array | Sequence[int]) -> list[int]:
    """Return the indices of each segment in turn, padded to equal lengths with `starts[-1]`."""
    bounds = list(itertools.pairwise(starts))
    length = max([stop - start for start, stop in bounds])
    return [index if index < stop else starts[-1] for start, stop in bounds for index in range(start, start + length)]


def _compute_log_sum_exp(values: AnyArray, xp: ModuleType) -> AnyArray:
    """Return log sum exp over the last axis of `values`. If all are -inf, so is the result, with no NaN gradient."""
    maximum = xp.amax(values, axis=-1, keepdims=True)
    is_finite = xp.isfinite(maximum)
    shifted = xp.where(is_finite, values - xp.where(is_finite, maximum, 0), 0)
    return maximum[..., 0] + xp.log(xp.sum(xp.exp(shifted), axis=-1))


def _compute_log_probabilities(deviances: AnyArray, factor: float, xp: ModuleType) -> AnyArray:
    log_odds = (xp.amin(deviances, axis=-1, keepdims=True) - deviances) * (factor / 2)
    return log_odds - xp.log(xp.sum(xp.exp(log_odds), axis=-1, keepdims=True))


def _reduce_deviances(query: ScoreQuery, deviances: AnyArray, xp: ModuleType) -> AnyArray:
    match query.output_kind:
        case OutputKind.LABEL:
            assert query.labels is not None
            return query.labels[xp.argmin(deviances, axis=-1)]
        case OutputKind.PROBABILITIES:
            return xp.exp(_compute_log_probabilities(deviances, query.factor, xp))
        case OutputKind.LOG_PROBABILITIES:
            return _compute_log_probabilities(deviances, query.factor, xp)
        case OutputKind.LOG_SUM:
            return _compute_log_sum_exp(-deviances / 2, xp)
        case OutputKind.LOWEST:
            return xp.amin(deviances, axis=-1) * query.factor
        case OutputKind.DIFFERENCE:
            return (deviances[..., 1] - deviances[..., 0]) * query.factor
    return deviances * query.factor
