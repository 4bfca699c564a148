"""Training data with excluded rows: masked arrays, and images with a label for each pixel."""

import math

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.labels import check_label_vector, check_weights
from fastgd.validation.rows import Rows


def check_layer_shape(image_shape: tuple[int, ...], layer: Data, parameter_name: str) -> None:
    """Raise ValueError unless `layer`, a per-pixel `y` or `sample_weight`, has the shape `image_shape[:-1]`."""
    if (layer_shape := np.shape(layer)) == image_shape[:-1]:
        return
    if layer_shape == image_shape[1:]:
        raise build_bands_first_error(image_shape)
    raise ValueError(
        f"X has shape {image_shape}, so {parameter_name} must have shape {image_shape[:-1]}, with one value per pixel. "
        f"Got {layer_shape}. If the first axis of X indexes the samples, use X.reshape(len(X), -1)."
    )


def build_bands_first_error(image_shape: tuple[int, ...]) -> ValueError:
    """Return the ValueError for an image of `image_shape` whose band axis is first instead of last."""
    return ValueError(
        f"X has shape {image_shape}, which suggests an image with its bands first, but they must be the last axis. "
        "Pass np.moveaxis(X, 0, -1), which returns a view."
    )


def select_labeled_rows(table: Data, y: Data, weights: Data) -> tuple[Data, Data, Data]:
    """Return `table`, `y` and `weights` with one entry per row, excluding rows with a masked feature or label.

    An image is reduced to its valid pixels, which are often few. In a 2D table, excluded rows get weight 0 instead,
    so that the row indices of cross-validation splits and groups stay valid.
    """
    rows = table if isinstance(table, Rows) else None
    leading_shape = tuple(table.shape[:-1]) if rows is None else rows.leading_shape or (len(rows),)
    is_image = len(leading_shape) > 1
    if y is None or not (is_image or np.ma.isMaskedArray(y) or (rows is not None and rows.read_mask)):
        return table, y, weights
    if is_image:
        image_shape = (*leading_shape, table.shape[-1])
        check_layer_shape(image_shape, y, "y")
        if np.ndim(weights):
            check_layer_shape(image_shape, weights, "sample_weight")
            weights = np.ravel(weights)
        y = np.ravel(y)
        table = table.reshape(-1, table.shape[-1]) if rows is None else table
    row_count = math.prod(leading_shape)
    valid_mask = ~np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else np.ones(row_count, bool)
    y = check_label_vector(y.data if np.ma.isMaskedArray(y) else y)
    if len(y) != row_count:
        return table, y, weights  # `encode_labels` reports the mismatch
    if rows is not None:
        valid_mask &= rows.compute_valid_mask()
    if valid_mask.all():
        return table, y, weights

    if np.shape(weights) == valid_mask.shape:
        weights = np.ma.where(valid_mask, weights, 0)
    weights = check_weights(weights, len(y))
    if rows is not None and is_image and valid_mask.any():
        valid_rows = rows.take_rows(valid_mask.nonzero()[0])
        valid_rows.pixel_mask = valid_mask.reshape(leading_shape)
        return valid_rows, y[valid_mask], None if weights is None else weights[valid_mask]
    y = np.where(valid_mask, y, y[valid_mask.argmax(), None]) if valid_mask.any() else np.zeros(len(y), np.int8)
    return table, y, valid_mask if weights is None else valid_mask * weights


def expand_row_flags(rows: Rows, flags: Array) -> Array:
    """Return the boolean `flags` of `rows` in the input's leading shape, with False outside `rows.pixel_mask`."""
    if rows.pixel_mask is None:
        return flags.reshape(rows.leading_shape or -1)
    expanded = np.zeros(rows.pixel_mask.shape, bool)
    expanded[rows.pixel_mask] = flags
    return expanded
