"""Validation of the `groups` argument of `fit`."""

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.labels import is_missing_label
from fastgd.validation.rasters import align_layer
from fastgd.validation.rows import Rows


def check_groups(groups: Data, X: Data, table: Rows, weights: Array | None) -> Array | None:
    """Return the group label of each row of `table`, of shape (n,), or None if `groups` is None.

    `X` is the user's input from which `table` was made. For an image, `groups` has one label for each pixel.
    A label may be masked or missing only where the row is masked or has zero weight.
    """
    if groups is None:
        return None
    groups = align_layer(X, groups, "groups")
    image_shape = table.leading_shape if table.pixel_mask is None else table.pixel_mask.shape
    expected_shape = image_shape or (len(table),)
    labels = _convert_to_array(groups)
    if labels.shape not in (expected_shape, (*expected_shape, 1), (np.prod(expected_shape),)):
        raise ValueError(f"groups has shape {labels.shape}, but X requires {expected_shape}: one group for each row.")

    missing = np.ma.getmaskarray(labels).ravel()
    labels = np.ma.getdata(labels).ravel()
    if table.pixel_mask is not None:
        missing = missing[table.pixel_mask.ravel()]
        labels = labels[table.pixel_mask.ravel()]
    missing = missing | _find_missing_labels(labels)
    invalid = missing if weights is None else missing & (weights > 0)
    if invalid.any():
        raise ValueError(
            f"groups is NaN, None or masked for {np.count_nonzero(invalid)} training rows. Assign each row a group."
        )
    return np.where(missing, labels[missing.argmin(), None], labels) if missing.any() else labels


def encode_groups(labels: Array) -> Array:
    """Return an integer code for each element of the hashable `labels`, of shape (n,)."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)[1]
    codes: dict[object, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels])


def _convert_to_array(groups: Data) -> Array:
    if isinstance(groups, list | tuple) and any(isinstance(label, tuple | str | bytes) for label in groups):
        return np.fromiter(groups, object)  # NumPy would unpack tuples, and turn NaN among strings into "nan"
    return np.asanyarray(groups)


def _find_missing_labels(labels: Array) -> Array:
    if labels.dtype != object:
        return np.asarray(labels != labels)
    return np.fromiter(map(is_missing_label, labels), bool, len(labels))
