"""Subsets of the fitted classes, and the `priors` and `cost` that apply to them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.decision_parameters import check_cost, convert_to_label_mapping


class UnknownClassError(KeyError, ValueError):
    """A label is not among the classes."""

    __str__ = ValueError.__str__  # that of KeyError quotes the message


def look_up_classes(classes: Array, labels: Data) -> Array:
    """Return the ascending distinct indices in `classes` of `labels`, which is one label or an iterable of them."""
    is_single = isinstance(labels, str | bytes) or not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) == 0
    indices = set()
    for label in [labels] if is_single else labels:
        is_mask_element = isinstance(label, bool | np.bool_) and classes.dtype.kind in "iuf"
        matches = np.flatnonzero(np.ndim(label) == 0 and not is_mask_element and classes == label)
        if not len(matches):
            raise UnknownClassError(
                f"The label {label} is not among the classes {np.array2string(classes, threshold=9)}."
            )
        indices.add(matches[0])
    return np.array(sorted(indices), np.int64)


def bind_priors(priors: Data, classes: Array) -> Any:
    """Return `priors` as a dict by label if it has one value for each of `classes` in order, and else unchanged."""
    values = _get_positional_values(priors, classes)
    return priors if values is None else dict(zip(_get_keys(classes), values.tolist(), strict=True))


def bind_cost(cost: Data, classes: Array) -> Any:
    """Return `cost` as nested dicts by label if it has one row for each of `classes`, and else unchanged."""
    if cost is None or len(cost) != len(classes):
        return cost
    matrix = check_cost(cost, classes)
    assert matrix is not None
    keys = _get_keys(classes)
    return {key: dict(zip(keys, row, strict=True)) for key, row in zip(keys, matrix.tolist(), strict=True)}


def reuse_binding(values: Data, previous: Any) -> Any:
    """Return `previous` if it is a result of `bind_priors` or `bind_cost` for `values`, and otherwise `values`."""
    if not isinstance(previous, dict) or values is None or isinstance(values, str):
        return values
    mapping = convert_to_label_mapping(values)
    # Only a Series with the default index is a mapping that is matched by position.
    if mapping is not None and mapping.keys() != set(range(len(mapping))) - previous.keys():
        return values
    return previous if np.array_equal(_to_nested_lists(mapping or values), _to_nested_lists(previous)) else values


def select_priors(priors: Data, classes: Array, class_indices: Array) -> Any:
    """Return the `priors` argument for `classes[class_indices]`. One that does not depend on the order is unchanged."""
    values = _get_positional_values(priors, classes)
    return priors if values is None else values[class_indices] / (values[class_indices].sum() or 1)


def select_cost(cost: Data, classes: Array, class_indices: Array) -> Any:
    """Return the `cost` argument for `classes[class_indices]`. One with further labels is unchanged."""
    if cost is None or len(cost) != len(classes):
        return cost
    if convert_to_label_mapping(cost) is not None:
        return bind_cost(cost, classes)
    return np.asarray(cost, np.float64)[np.ix_(class_indices, class_indices)]


def _get_positional_values(priors: Data, classes: Array) -> Array | None:
    if priors is None or isinstance(priors, str) or len(priors) != len(classes):
        return None
    if (mapping := convert_to_label_mapping(priors)) is None:
        return np.asarray(priors, np.float64)
    keys = _get_keys(classes)
    has_labels = mapping.keys() in (set(keys), set(map(str, keys)))
    return None if has_labels else np.array(list(mapping.values()), np.float64)  # a Series with the default index


def _get_keys(classes: Array) -> list[Any]:
    return list(classes) if classes.dtype.kind in "mM" else classes.tolist()


def _to_nested_lists(values: Data) -> Any:
    return [_to_nested_lists(entry) for entry in values.values()] if isinstance(values, dict) else values
