"""Validation of `priors` and `cost`, which are ordered like the sorted classes or are indexed by class label."""

import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.feature_names import are_default_polars_names, get_column_labels


def convert_to_label_mapping(values: Data) -> dict[Any, Any] | None:
    """Convert a mapping, Series or data frame to a dict, nested for a matrix. Return None for unlabeled `values`."""
    if isinstance(values, Mapping):
        return {label: convert_to_label_mapping(entry) or entry for label, entry in values.items()}
    columns = get_column_labels(values)
    if hasattr(values, "iloc"):
        if not (values.index.is_unique and (columns is None or columns.is_unique)):
            raise ValueError(f"priors or cost has duplicate index or column labels. Got index {list(values.index)}.")
        return dict(values.to_dict() if columns is None else values.to_dict("index"))
    if columns is None or are_default_polars_names(columns):
        return None
    if list(columns)[1:] in (["count"], ["proportion"]):  # the result of Polars' value_counts
        return dict(zip(*(values[name].to_list() for name in columns), strict=True))
    rows = np.asarray(values).tolist()  # without an index, the rows are in the order of the columns
    return {label: dict(zip(columns, row, strict=True)) for label, row in zip(columns, rows, strict=False)}


def check_priors(priors: Data, classes: Array, weight_sums: Array) -> Array:
    """Return `priors` as probabilities of shape (K,) that sum to 1, and are 0 where `weight_sums` is 0.

    None selects the class frequencies, and "uniform" equal priors.
    """
    if priors is None:
        return weight_sums / math.fsum(weight_sums.tolist())
    if isinstance(priors, str) and priors == "uniform":
        priors = np.ones(len(classes)) / len(classes)
    mapping = convert_to_label_mapping(priors)
    all_values = _convert_to_floats(priors if mapping is None else list(mapping.values()), "priors")
    values = all_values
    if mapping is not None:
        values = _convert_to_floats(_select_entries(mapping, classes, "priors"), "priors")
    if values.shape != weight_sums.shape:
        raise ValueError(
            f"priors has shape {values.shape}, but there are {len(weight_sums)} classes. Pass one prior per class, "
            "in the order of the sorted labels or as a dict. Classes whose sample_weight sums to 0 are excluded."
        )
    if not (np.isfinite(all_values).all() and all_values.min() >= 0):
        raise ValueError(f"priors must be non-negative and finite, with no NaN. Got {all_values}.")
    if not (values := values * (weight_sums > 0)).any():
        raise ValueError(f"priors must be positive for at least one class that has samples. Got {all_values}.")
    if abs(all_values.sum() - 1) > 1e-5:
        warnings.warn("The priors do not sum to 1. Renormalizing.", UserWarning, stacklevel=2)
    return values / values.sum()


def check_cost(cost: Data, classes: Array) -> Array | None:
    """Return `cost` as a (K, K) matrix, or None. Element [i, j] is the cost of predicting j for true class i."""
    if cost is None:
        return None
    if (mapping := convert_to_label_mapping(cost)) is not None:
        rows = _select_entries(mapping, classes, "cost")
        cost = [_select_entries(row, classes, "cost") if isinstance(row, dict) else row for row in rows]
    matrix = _convert_to_floats(cost, "cost")
    if not (is_finite := np.isfinite(matrix)).all():
        raise ValueError(
            f"cost must be finite, with no NaN. Got {matrix[~is_finite][0]}. To exclude a prediction, use a large cost."
        )
    if matrix.shape != (len(classes),) * 2:
        raise ValueError(
            f"cost must be a ({len(classes)}, {len(classes)}) matrix, with a row for each true class and a "
            f"column for each predicted class. Got shape {matrix.shape}."
        )
    return matrix


def check_top_k(k: Any, classes: Array) -> int:
    """Return the argument `k` of `predict_top_k` as an int between 1 and the number of `classes`."""
    if isinstance(k, bool) or not isinstance(k, Integral):
        raise TypeError(f"k must be an integer. Got {k!r}.")
    if not 1 <= int(k) <= len(classes):
        raise ValueError(f"k must be from 1 to the number of classes, {len(classes)}. Got {k}.")
    return int(k)


def check_partial_fit_parameters(priors: Data, cost: Data, classes: Array) -> None:
    """Validate `priors` and `cost` for `partial_fit`, where they may have labels that are not yet in `classes`."""

    def infer_classes(values: Data) -> Array:
        """Return the classes that `values` describes. Raise ValueError unless they include `classes`."""
        mapping = convert_to_label_mapping(values)
        if mapping is None or (_has_default_index(mapping) and len(mapping) > len(classes)):
            return np.arange(max(len(values), len(classes)))
        _select_entries(mapping, classes, "priors or cost")
        return np.fromiter(mapping, object)

    if not (priors is None or isinstance(priors, str)):
        labels = infer_classes(priors)
        check_priors(priors, labels, np.ones(len(labels)))
    if cost is not None:
        check_cost(cost, infer_classes(cost))


def _select_entries(mapping: dict[Any, Any], classes: Array, parameter_name: str) -> list[Any]:
    """Return the entry of `mapping` for each of `classes`. Extra keys are allowed, since a fold may lack a class."""
    labels = list(classes) if classes.dtype.kind in "mM" else classes.tolist()
    for keys in (labels, list(map(str, labels))):  # Polars column names can only be strings
        if all(key in mapping for key in keys):
            return [mapping[key] for key in keys]
    if _has_default_index(mapping) and len(mapping) == len(labels):
        return list(mapping.values())
    missing = [label for label in labels if label not in mapping]
    raise ValueError(
        f"{parameter_name} has no entry for the classes {missing[:5]}. Its labels are {list(mapping)[:10]}."
    )


def _has_default_index(mapping: dict[Any, Any]) -> bool:
    """Return whether the keys of `mapping` are 0, 1, 2, ..., as in the default index of pandas."""
    return bool(mapping) and list(mapping) == list(range(len(mapping)))


def _convert_to_floats(values: Data, parameter_name: str) -> Array:
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{parameter_name} must be an array of numbers: {error}") from None
