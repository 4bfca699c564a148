"""Alignment of user-supplied means and covariances with the feature names and the sorted classes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.decision_parameters import convert_to_label_mapping
from fastgd.validation.feature_names import are_default_polars_names, get_column_labels
from fastgd.validation.labels import encode_labels


def align_parameters(X: Data, means: Data, covariances: Data) -> tuple[Array | None, Data, Data]:
    """Return the first feature names found in `X`, `means` or `covariances`, and the last two reordered to match.

    The names are None if no argument has any. Either parameter may be a list with a Series or frame for each class.
    """
    names = next(filter(None, map(_get_feature_names, (X, *_wrap_in_list(means), *_wrap_in_list(covariances)))), None)
    if names is None:
        return None, means, covariances

    def find_indices(table_names: list[Any] | None, parameter_name: str) -> Any:
        if table_names is None or table_names == names:
            return slice(None)
        if sorted(table_names) != sorted(names):
            unmatched = sorted(set(table_names) ^ set(names))
            raise ValueError(
                f"The feature names of {parameter_name} differ from those of the other arguments, in {unmatched[:5]}."
            )
        indices = {name: j for j, name in enumerate(table_names)}
        return [indices[name] for name in names]

    def align_means(table: Data) -> Data:
        columns = _get_feature_names(table)
        return table if columns is None else np.asarray(table)[..., find_indices(columns, "means")]

    def align_covariance(table: Data) -> Data:
        if (columns := _get_feature_names(table)) is None:
            return table
        index = _get_string_labels(getattr(table, "index", None)) or columns
        if len(table) != len(columns):
            raise ValueError(
                f"A data frame in covariances must be square. Got shape {(len(table), len(columns))}. "
                "Pass a list with one frame for each class."
            )
        return np.asarray(table)[find_indices(index, "covariances")][:, find_indices(columns, "covariances")]

    def map_tables(align_table: Callable[[Data], Data], values: Data) -> Data:
        return list(map(align_table, values)) if isinstance(values, list | tuple) else align_table(values)

    return np.array(names, object), map_tables(align_means, means), map_tables(align_covariance, covariances)


def compute_label_order(means: Data, classes: Data) -> tuple[Array, Array]:
    """Return the sorted `classes` (K,), which default to 0 to K - 1, and the row index of each in `means` (K,)."""
    class_count = len(means) if np.ndim(means) == 2 else 0
    if class_count < 2:
        raise ValueError(f"means must have shape (K, d), with at least two classes. Got {np.shape(means)}.")
    if classes is None:
        return np.arange(class_count), np.arange(class_count)
    labels, codes = encode_labels(classes, len(classes))
    if not len(labels) == len(codes) == class_count:
        raise ValueError(
            f"classes must hold {class_count} distinct labels, one for each row of means. "
            f"Got {len(codes)} labels, of which {len(labels)} are distinct."
        )
    return labels, codes.argsort()


def reorder_classes(values: Data, order: Array, ndim: int, axes: tuple[int, ...] = (0,)) -> Data:
    """Return `values` permuted by `order` along `axes`, or unchanged if it has labels or an incompatible shape."""
    if (np.diff(order) > 0).all() or convert_to_label_mapping(values) or np.ndim(values) != ndim:
        return values
    if any(np.shape(values)[axis] != len(order) for axis in axes):
        return values
    for axis in axes:
        values = np.asanyarray(values).take(order, axis)
    return values


def _wrap_in_list(values: Data) -> Data:
    return values if isinstance(values, list | tuple) else [values]


def _get_feature_names(table: Data) -> list[str] | None:
    """Return the column names of a table or the index of a Series, if they are strings."""
    labels = get_column_labels(table)
    return _get_string_labels(table.index if labels is None and hasattr(table, "iloc") else labels)


def _get_string_labels(labels: Any) -> list[str] | None:
    if labels is None or callable(labels) or not all(isinstance(label, str) for label in labels):
        return None
    return None if are_default_polars_names(labels) else list(labels)
