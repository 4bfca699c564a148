"""Conversion of scikit-learn's `QuantileTransformer` to a graph of O(log(`n_quantiles`)) ONNX nodes."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from fastgd.arrays import Array
from fastgd.export.graph import Graph
from fastgd.export.tables import emit_binary_search
from fastgd.validation.dtypes import FLOAT64

_BOUNDS_THRESHOLD = 1e-7  # scikit-learn's: the normal output is clipped at this tail probability
_CHEBYSHEV_DEGREE = 28


def convert_quantile_transformer(graph: Graph, transformer: Any, X: str) -> str:
    """Convert `transformer` in float64, since float32 cannot resolve the upper tail's probabilities."""
    # The output jumps at a repeated quantile, so the quantiles are rounded as the input is.
    quantiles = transformer.quantiles_.astype(graph.compute_dtype).astype(FLOAT64)
    references = transformer.references_
    is_normal = transformer.output_distribution == "normal"
    margin = _BOUNDS_THRESHOLD if is_normal else 0.0
    with graph.use_dtype(FLOAT64):
        X = graph.add_cast(X, FLOAT64)
        ascending = _interpolate_columns(graph, X, quantiles, references)
        descending = _interpolate_columns(graph, graph.add_node("Neg", X), -quantiles[::-1], -references[::-1])
        result = graph.add_node("Mul", graph.add_node("Sub", ascending, descending), 0.5)
        is_highest = graph.add_node("GreaterOrEqual", graph.add_node("Add", X, margin), quantiles[-1])
        is_lowest = graph.add_node("LessOrEqual", graph.add_node("Sub", X, margin), quantiles[0])
        result = graph.add_node("Where", is_highest, 1.0, result)
        result = graph.add_node("Where", is_lowest, 0.0, result)
        if is_normal:
            result = _apply_normal_quantile(graph, result)
        result = graph.add_node("Where", graph.add_node("IsNaN", X), X, result)
    return graph.add_cast(result, graph.compute_dtype)


def _interpolate_columns(graph: Graph, X: str, knots: Array, values: Array) -> str:
    """Apply `np.interp` to each column, for (m, d) sorted `knots` and (m,) `values`."""
    knot_count, feature_count = knots.shape
    widths = np.diff(knots, axis=0).T
    slopes = np.zeros((feature_count, knot_count))
    np.divide(np.diff(values), widths, out=slopes[:, :-1], where=widths > 0)

    flat_knots = knots.T.ravel()
    indices = emit_binary_search(graph, X, flat_knots, np.full(feature_count, knot_count, np.int64))
    offsets = graph.add_node("Sub", X, graph.add_node("Gather", flat_knots, indices))
    increments = graph.add_node("Mul", offsets, graph.add_node("Gather", slopes.ravel(), indices))
    return graph.add_node("Add", graph.add_node("Gather", np.tile(values, feature_count), indices), increments)


def _apply_normal_quantile(graph: Graph, probabilities: str) -> str:
    """Add the inverse normal CDF of `probabilities` to `graph`, and return its output name.

    ONNX has no inverse erf, so it is a Chebyshev series of degree `_CHEBYSHEV_DEGREE` in sqrt(-log(min(p, 1 - p))).
    """
    min_tail = _BOUNDS_THRESHOLD - np.spacing(1.0)
    domain = np.sqrt(-np.log([0.5, min_tail]))
    series = np.polynomial.Chebyshev.interpolate(lambda root: -ndtri(np.exp(-(root**2))), _CHEBYSHEV_DEGREE, domain)
    offset, scale = series.mapparms()

    tails = graph.add_node("Min", probabilities, graph.add_node("Sub", 1.0, probabilities))
    roots = graph.add_node("Sqrt", graph.add_node("Neg", graph.add_node("Log", graph.add_node("Max", tails, min_tail))))
    argument = graph.add_node("Add", graph.add_node("Mul", roots, scale), offset)
    doubled = graph.add_node("Add", argument, argument)
    current = graph.add_constant(np.array(series.coef[-1]))
    previous = graph.add_constant(np.array(0.0))
    for degree in reversed(range(_CHEBYSHEV_DEGREE)):  # Clenshaw's recurrence
        product = graph.add_node("Mul", current, doubled if degree else argument)
        following = graph.add_node("Add", graph.add_node("Sub", product, previous), series.coef[degree])
        previous = current
        current = following
    return graph.add_node("Where", graph.add_node("Less", probabilities, 0.5), graph.add_node("Neg", current), current)
