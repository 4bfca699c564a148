"""Converters for the scikit-learn transformers that skl2onnx converts wrongly, too slowly, or only in float32.

Each takes a graph, a fitted transformer and the name of its input, and returns the name of its output.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import discriminant_analysis, impute, preprocessing

from fastgd.arrays import Array
from fastgd.export.graph import Graph
from fastgd.export.quantiles import convert_quantile_transformer
from fastgd.export.translation import emit_log1p
from fastgd.validation.dtypes import FLOAT64

_OPERATORS = {np.abs: "Abs", np.exp: "Exp", np.log: "Log", np.negative: "Neg", np.sqrt: "Sqrt", np.tanh: "Tanh"}
_MIN_EXPONENT = 1e-8  # below this, (x**exponent - 1) / exponent loses more to rounding than it differs from log(x)


def _convert_simple_imputer(graph: Graph, imputer: Any, X: str) -> str:
    is_missing = _emit_equality_mask(graph, X, np.array(imputer.missing_values, FLOAT64))
    # Transforming a missing row applies the imputer's own rules, such as the cast of its statistics to integers.
    missing_row = transform_rows(imputer, np.full((1, imputer.n_features_in_), imputer.missing_values))[0]
    retained_mask = imputer.keep_empty_features | ~np.isnan(imputer.statistics_.astype(FLOAT64))
    fill_values = np.zeros(imputer.n_features_in_)
    fill_values[retained_mask] = missing_row[: retained_mask.sum()]
    result = graph.add_node("Where", is_missing, fill_values, X)
    if not retained_mask.all():
        result = graph.add_gather(result, np.flatnonzero(retained_mask))
    if imputer.add_indicator and imputer.indicator_.features_.size:
        indicators = graph.add_cast(graph.add_gather(is_missing, imputer.indicator_.features_), graph.compute_dtype)
        result = graph.add_node("Concat", result, indicators, axis=1)
    return result


def _convert_missing_indicator(graph: Graph, indicator: Any, X: str) -> str:
    is_missing = _emit_equality_mask(graph, X, np.array(indicator.missing_values, FLOAT64))
    return graph.add_cast(graph.add_gather(is_missing, indicator.features_), graph.compute_dtype)


def _convert_power_transformer(graph: Graph, transformer: Any, X: str) -> str:
    """Convert a `PowerTransformer` in float64.

    With a strongly negative lambda, the output varies by less than the precision of float32.
    """
    with graph.use_dtype(FLOAT64):
        X = graph.add_cast(X, FLOAT64)
        lambdas = transformer.lambdas_.astype(FLOAT64)
        if transformer.method == "box-cox":
            result = _apply_box_cox(graph, graph.add_node("Log", X), lambdas)
        else:
            logarithms = emit_log1p(graph, graph.add_node("Abs", X))
            positive_part = _apply_box_cox(graph, logarithms, lambdas)
            negative_part = graph.add_node("Neg", _apply_box_cox(graph, logarithms, 2 - lambdas))
            result = graph.add_node("Where", graph.add_node("Less", X, 0.0), negative_part, positive_part)
        if transformer.standardize:
            scaler = transformer._scaler  # no public attribute has its mean and scale
            result = graph.add_node("Div", graph.add_node("Sub", result, scaler.mean_), scaler.scale_)
    return graph.add_cast(result, graph.compute_dtype)


def _apply_box_cox(graph: Graph, logarithms: str, exponents: Array) -> str:
    is_logarithmic = np.abs(exponents) < _MIN_EXPONENT
    exponents = np.where(is_logarithmic, 1.0, exponents)
    products = graph.add_node("Mul", logarithms, exponents)
    powers = graph.add_node("Exp", products)
    # ONNX has no expm1, so a short Taylor series replaces the subtraction where it would cancel.
    series = graph.add_node("Add", graph.add_node("Div", products, 6.0), 0.5)
    series = graph.add_node("Mul", products, graph.add_node("Add", graph.add_node("Mul", products, series), 1.0))
    is_small = graph.add_node("Less", graph.add_node("Abs", products), 1e-4)
    differences = graph.add_node("Where", is_small, series, graph.add_node("Sub", powers, 1.0))
    return graph.add_node("Where", is_logarithmic, logarithms, graph.add_node("Div", differences, exponents))


def _convert_function_transformer(graph: Graph, transformer: Any, X: str) -> str:
    function = transformer.func
    if function is None:
        return X
    if not transformer.kw_args:
        if function in _OPERATORS:
            return graph.add_node(_OPERATORS[function], X)
        if function is np.log1p:
            return emit_log1p(graph, X)
        if function is np.square:
            return graph.add_node("Mul", X, X)
    names = sorted(supported.__name__ for supported in (*_OPERATORS, np.log1p, np.square))
    raise ValueError(f"func must be None or one of NumPy's {', '.join(names)}, without kw_args. Got {function!r}.")


def _convert_max_abs_scaler(graph: Graph, scaler: Any, X: str) -> str:
    result = graph.add_node("Div", X, scaler.scale_)
    return graph.add_node("Clip", result, -1.0, 1.0) if scaler.clip else result


def _convert_discriminant_projection(graph: Graph, model: Any, X: str) -> str:
    """Convert scikit-learn's `LinearDiscriminantAnalysis.transform`. skl2onnx converts only its `predict`."""
    component_count = transform_rows(model, model.means_[:1]).shape[1]
    centered = graph.add_node("Sub", X, model.xbar_) if model.solver == "svd" else X
    return graph.add_node("MatMul", centered, model.scalings_[:, :component_count])


def _convert_encoder(graph: Graph, encoder: Any, X: str) -> str:
    """Add `encoder` to `graph` as one table lookup per column of `X`, tabulated with `encoder.transform`."""
    if any(isinstance(category, str) for categories in encoder.categories_ for category in categories):
        raise ValueError("categories_ contains strings, but the graph's input is numeric.")
    first_row = np.array([[categories[0] for categories in encoder.categories_]], FLOAT64)
    output_count = transform_rows(encoder, first_row).shape[1]
    if isinstance(encoder, preprocessing.OneHotEncoder):
        output_counts = encoder._n_features_outs  # no public attribute accounts for drop and infrequent categories
    else:
        output_counts = [output_count // encoder.n_features_in_] * encoder.n_features_in_
    bounds = np.cumsum([0, *output_counts])
    results = []
    for column, categories in enumerate(encoder.categories_):
        categories = categories.astype(FLOAT64)
        table = _tabulate_encoding(encoder, first_row, column, categories)[:, bounds[column] : bounds[column + 1]]
        if table.size:
            results.append(graph.add_node("Gather", table, _emit_category_index(graph, X, column, categories)))
    return graph.add_node("Concat", *results, axis=1)


def _tabulate_encoding(encoder: Any, first_row: Array, column: int, categories: Array) -> Array:
    """Return the output of `encoder` for an unknown value in `column` (row 0), and for each of `categories`.

    The other input columns are taken from `first_row`.
    """
    rows = np.repeat(first_row, 1 + len(categories), axis=0)
    rows[:, column] = [2 * np.fmax.reduce(categories, initial=0) + 1, *categories]
    if getattr(encoder, "handle_unknown", None) != "error":
        return transform_rows(encoder, rows)
    # A graph cannot raise, so an unknown value makes the row's scores NaN.
    return np.insert(transform_rows(encoder, rows[1:]), 0, np.nan, axis=0)


def _emit_category_index(graph: Graph, X: str, column: int, categories: Array) -> str:
    """Add nodes for the 1-based index of `X[:, column]` in `categories`, or 0 if absent. Return the output name."""
    if np.unique(categories.astype(graph.compute_dtype)).size < categories.size:
        raise ValueError(f"column {column} has categories that are equal as {graph.compute_dtype}.")
    matches = _emit_equality_mask(graph, graph.add_gather(X, np.array([column])), categories)
    indices = graph.add_node("Mul", graph.add_cast(matches, np.dtype(np.int64)), np.arange(1, len(categories) + 1))
    return graph.add_reduction("ReduceSum", indices, 1)


def _emit_equality_mask(graph: Graph, X: str, values: Array) -> str:
    """Return `X == values`, where NaN equals NaN."""
    is_equal = graph.add_node("Equal", X, values)
    return graph.add_node("Or", is_equal, graph.add_node("And", graph.add_node("IsNaN", X), np.isnan(values)))


def transform_rows(transformer: Any, rows: Array) -> Array:
    """Return `transformer.transform(rows)` as a dense float64 array."""
    with warnings.catch_warnings(action="ignore"):  # these rows have no feature names
        result = transformer.transform(rows)
    return np.asarray(result.toarray() if sparse.issparse(result) else result, FLOAT64)


CONVERTERS: dict[type, Callable[[Graph, Any, str], str]] = {
    discriminant_analysis.LinearDiscriminantAnalysis: _convert_discriminant_projection,
    impute.MissingIndicator: _convert_missing_indicator,
    impute.SimpleImputer: _convert_simple_imputer,
    preprocessing.FunctionTransformer: _convert_function_transformer,
    preprocessing.MaxAbsScaler: _convert_max_abs_scaler,
    preprocessing.OneHotEncoder: _convert_encoder,
    preprocessing.OrdinalEncoder: _convert_encoder,
    preprocessing.PowerTransformer: _convert_power_transformer,
    preprocessing.QuantileTransformer: convert_quantile_transformer,
    preprocessing.TargetEncoder: _convert_encoder,
}
