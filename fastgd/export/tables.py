"""The encoding and the basis expansion of a table, as ONNX operators. The graph must compute in float64."""

import numpy as np

from fastgd.arrays import Array
from fastgd.export.graph import ML_DOMAIN, Graph, TensorSpec
from fastgd.models.tables.encoding import TableEncoder, Vocabulary
from fastgd.scoring.basis import Basis
from fastgd.validation.dtypes import FLOAT64

_OUTPUT_NAMES = ("label", "probabilities")


def describe_text_inputs(encoder: TableEncoder, dtype: np.dtype) -> list[TensorSpec]:
    """Return an (n, 1) input for each column, of strings or of `dtype`, or no input if `encoder` has no text column."""
    text_columns = {index for index, vocabulary in encoder.vocabularies.items() if vocabulary.is_text}
    names = _get_input_names(encoder) if text_columns else []
    return [
        TensorSpec(name, np.dtype(object) if index in text_columns else dtype, (1,)) for index, name in enumerate(names)
    ]


def emit_encoder(graph: Graph, encoder: TableEncoder, X: str, dtype: np.dtype) -> str:
    """Add the (n, d) encoded table to `graph`, and return its name.

    It is computed from the inputs of `describe_text_inputs` if there are any, and otherwise from `X`, of `dtype`.
    """
    if not encoder.vocabularies:
        return graph.add_cast(X, FLOAT64)
    text_inputs = describe_text_inputs(encoder, dtype)
    columns = []
    for index, name in enumerate(_get_input_names(encoder)):
        column = name if text_inputs else graph.add_gather(X, np.array([index]))
        vocabulary = encoder.vocabularies.get(index)
        if vocabulary is None:
            columns.append(graph.add_cast(column, FLOAT64))
        elif vocabulary.is_text:
            columns.append(_emit_text_lookup(graph, vocabulary, column))
        else:
            keys = _parse_numeric_categories(vocabulary, dtype, name)
            columns.append(_emit_number_lookup(graph, keys, graph.add_cast(column, FLOAT64)))
    return graph.add_node("Concat", *columns, axis=1)


def emit_basis(graph: Graph, basis: Basis, X: str) -> str:
    """Add the (n, output_count) expansion of the encoded table `X` to `graph`, and return its name."""
    knots = basis.knots
    first_knots = basis.knot_counts.cumsum() - basis.knot_counts
    last_knots = first_knots + basis.knot_counts - 1
    x = graph.add_gather(X, basis.columns)
    is_missing = graph.add_node("IsNaN", x)
    x = graph.add_node("Where", is_missing, knots[first_knots], x)
    x = graph.add_node("Min", graph.add_node("Max", x, knots[first_knots]), knots[last_knots])

    def emit_offsets(indices: str) -> str:
        return graph.add_node("Sub", x, graph.add_node("Gather", knots, indices))

    # Interpolating from the nearer knot is accurate even if the other is very distant.
    lower = emit_binary_search(graph, x, knots, basis.knot_counts)
    upper = graph.add_node("Min", graph.add_node("Add", lower, np.array(1, np.int64)), last_knots)
    is_upper_nearer = graph.add_node("Less", graph.add_node("Neg", emit_offsets(upper)), emit_offsets(lower))
    near = graph.add_node("Where", is_upper_nearer, upper, lower)
    far = graph.add_node("Where", is_upper_nearer, lower, upper)
    gaps = graph.add_node("Sub", graph.add_node("Gather", knots, far), graph.add_node("Gather", knots, near))
    gaps = graph.add_node("Where", graph.add_node("Equal", near, far), 1.0, gaps)
    fractions = graph.add_node("Div", emit_offsets(near), gaps)
    near = graph.add_node("Where", is_missing, last_knots + 1, near)  # the values for NaN follow those of the knots

    functions = np.arange(len(basis.widths)).repeat(basis.widths)  # the function of each output
    value_counts = (basis.knot_counts + 1) * basis.widths
    first_outputs = basis.widths.cumsum() - basis.widths
    function_offsets = value_counts.cumsum() - value_counts - first_knots * basis.widths - first_outputs
    output_offsets = function_offsets[functions] + np.arange(basis.output_count)

    def emit_values(knot_indices: str) -> str:
        row_starts = graph.add_gather(graph.add_node("Mul", knot_indices, basis.widths), functions)
        return graph.add_node("Gather", basis.values, graph.add_node("Add", row_starts, output_offsets))

    near_values = emit_values(near)
    rises = graph.add_node("Sub", emit_values(far), near_values)
    return graph.add_node("Add", near_values, graph.add_node("Mul", graph.add_gather(fractions, functions), rises))


def emit_binary_search(graph: Graph, X: str, knots: Array, knot_counts: Array) -> str:
    """Add the index into `knots` of the last knot of its column that each value of `X` reaches, or else of the first.

    `X` has shape (n, d), and `knots` is the concatenation of d ascending arrays of the lengths `knot_counts`.
    """
    indices = graph.add_constant(knot_counts.cumsum() - knot_counts)
    for _ in range(max(1, int(knot_counts.max() - 1).bit_length())):  # one step at least, to broadcast over the rows
        halves = knot_counts // 2
        candidates = graph.add_node("Add", indices, halves)
        is_reached = graph.add_node("GreaterOrEqual", X, graph.add_node("Gather", knots, candidates))
        indices = graph.add_node("Where", is_reached, candidates, indices)
        knot_counts = knot_counts - halves
    return indices


def _get_input_names(encoder: TableEncoder) -> list[str]:
    """Return the column names, or "x0", "x1", ... Underscores are appended to a name that is empty or an output's."""
    if encoder.names is None:
        return [f"x{index}" for index in range(encoder.feature_count)]
    names = [str(name) for name in encoder.names]
    for index, name in enumerate(names):
        if name in ("", *_OUTPUT_NAMES):
            while name in names:
                name += "_"
            names[index] = name
    return names


def _emit_text_lookup(graph: Graph, vocabulary: Vocabulary, column: str) -> str:
    """Add the code of each string in `column`, or NaN if it is not in `vocabulary`."""
    categories = vocabulary.categories or ("",)  # the operator requires a key, and no basis reads such a column
    codes = graph.add_node(
        "LabelEncoder",
        column,
        domain=ML_DOMAIN,
        keys_strings=categories,
        values_int64s=tuple(range(len(categories))),
        default_int64=len(categories),
    )
    return graph.add_node("Gather", np.append(np.arange(len(categories)), np.nan), codes)


def _emit_number_lookup(graph: Graph, keys: Array, column: str) -> str:
    """Add the index in `keys`, which may include NaN, of each number in `column`, or NaN if it is not there."""
    order = np.append(keys, np.nan).argsort(kind="stable")  # NaN comes last
    sorted_keys = np.append(keys, np.nan)[order]
    codes = np.where(order < len(keys), order, np.nan)
    number_count = np.count_nonzero(~np.isnan(keys))
    indices = emit_binary_search(graph, column, sorted_keys, np.array([max(number_count, 1)], np.int64))
    is_known = graph.add_node("Equal", column, graph.add_node("Gather", sorted_keys, indices))
    result = graph.add_node("Where", is_known, graph.add_node("Gather", codes, indices), np.nan)
    return graph.add_node("Where", graph.add_node("IsNaN", column), codes[number_count], result)


def _parse_numeric_categories(vocabulary: Vocabulary, dtype: np.dtype, column_name: str) -> Array:
    """Return the categories as float64 values that are rounded to `dtype`, with NaN for the missing one."""
    with np.errstate(over="ignore"):
        keys = np.array([float(category or "nan") for category in vocabulary.categories]).astype(dtype)
    if len(np.unique(keys)) < len(keys):
        remedy = "Convert the column to strings and refit." if dtype == FLOAT64 else 'Pass dtype="float64".'
        raise ValueError(f"Column {column_name!r} has categories that are equal in {dtype}. {remedy}")
    return keys.astype(FLOAT64)
