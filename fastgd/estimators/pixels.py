"""The labeled pixels of a raster as a table in memory, for reports and plots."""

import sys

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.estimators.columns import align_raster
from fastgd.estimators.estimator import Estimator
from fastgd.validation import rasters
from fastgd.validation.labels import check_weights
from fastgd.validation.masks import check_layer_shape
from fastgd.validation.rows import Rows


def read_labeled_pixels(estimator: object, X: Data, y: Data, sample_weight: Data = None) -> tuple[Data, Data, Data]:
    """Return the pixels of the raster `X` that have data and a label in `y`. Other input is returned unchanged.

    Parameters
    ----------
    estimator : fitted estimator or None
        If it is one of fastgd's, the pixels get its band order and units.
    X : DataArray, Dataset or any other input
    y, sample_weight : array-like
        One element for each pixel.

    Returns
    -------
    X : DataArray of shape (n, d)
        Decoded values, with dimensions ("pixel", "band").
    y : ndarray of shape (n,)
    sample_weight : ndarray of shape (n,) or None
    """
    if not rasters.is_raster(X):
        return X, y, sample_weight
    raster = align_raster(estimator, X) if isinstance(estimator, Estimator) else rasters.open_raster(X)
    table = raster.read_pixels(isinstance(estimator, Estimator) and estimator._allows_nan)
    layers = dispatch.align_layers(X, y, sample_weight)
    y, weights = (layer.compute() if dispatch.is_dask(layer) else layer for layer in layers)
    shape = (*raster.pixel_sizes.values(), raster.band_count)
    check_layer_shape(shape, y, "y")
    if np.ndim(weights):
        check_layer_shape(shape, weights, "sample_weight")
        weights = np.ravel(weights)

    labels = np.ma.asarray(y).ravel()
    values, indices = _read_valid_pixels(table, ~np.ma.getmaskarray(labels))
    if not indices.size:
        raise ValueError("X has no pixel with both valid data and an unmasked label in y.")
    weights = check_weights(weights, len(labels))
    band_labels = raster.schema.labels
    coordinates = None if band_labels is None else {"band": list(band_labels)}
    pixels = sys.modules["xarray"].DataArray(values, coordinates, ("pixel", "band"))
    return pixels, labels.data[indices], None if weights is None else weights[indices]


def _read_valid_pixels(table: Data, is_labeled: Array) -> tuple[Array, Array]:
    """Return the (n, d) unmasked pixels of `table` where `is_labeled` is true, and their flat indices."""
    if isinstance(table, Rows):
        indices = np.flatnonzero(is_labeled & table.compute_valid_mask())
        return table.take_rows(indices).read(0, len(indices)) if indices.size else np.empty(0), indices
    blocks = []
    is_selected = is_labeled.copy()
    start = 0
    for block_index in range(table.numblocks[0]):  # one row of Dask blocks at a time
        pixels = table.blocks[block_index].compute().reshape(-1, table.shape[-1])
        span = slice(start, start + len(pixels))
        is_selected[span] &= ~np.ma.getmaskarray(pixels)[:, 0]
        blocks.append(np.ma.getdata(pixels)[is_selected[span]])
        start = span.stop
    return np.concatenate(blocks), np.flatnonzero(is_selected)
