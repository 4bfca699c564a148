"""Band matching and decoding for the meta-estimators, whose nested models are fitted to plain arrays."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.estimators.columns import align_raster, check_columns, get_bands, get_class_means, set_bands
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.feature_names import get_column_labels
from fastgd.validation.raster_pixels import unpack_table
from fastgd.validation.rasters import Raster, is_dataset, is_raster, open_raster
from fastgd.validation.rows import Rows


class BandAligner(BaseEstimator):
    """Converts queries to the band order and units of the pixels to which a pipeline was fitted.

    Parameters
    ----------
    bands : BandSchema
        The schema of the training raster.
    center : ndarray of shape (d,)
        A typical training row.
    """

    def __init__(self, bands: BandSchema, center: Array) -> None:
        self.bands = bands
        self.center = center
        self.n_features_in_ = len(center)
        set_bands(self, bands)

    def align_query(self, X: Data) -> Data:
        """Return `X` in physical units, without feature names. A raster becomes a DataArray with NaN for no-data."""
        if is_raster(X):
            raster = align_raster(self, X)
            if len(raster.pixel_sizes) == 1:  # scikit-learn's transformers take (n, d)
                raster = replace(raster, feature_axis=1)
            return raster.wrap_outputs(raster.decode_values().copy(), "variable")
        table = dispatch.to_table(X, queries=True)
        check_columns(self, X, table.shape[-1])
        unpacked = unpack_table(table, self.bands.packing, self.center[None])
        if unpacked is table and get_column_labels(X) is None:
            return X
        if not isinstance(unpacked, Rows):
            return unpacked
        values = unpacked.read(0, len(unpacked)).reshape(np.shape(X))
        return np.ma.MaskedArray(values, X.mask) if np.ma.isMaskedArray(X) else values


def read_position_input(X: Data) -> tuple[Data, BandSchema]:
    """Return a raster as a decoded array of shape (n, d, ...), and its schema. Other input is returned unchanged."""
    if not is_raster(X):
        return X, NO_BANDS
    raster = _open_position_raster(X)
    return _decode_position_raster(raster), raster.schema


def align_position_input(estimator: Any, X: Data) -> Data:
    """Return `X`, of shape (n, d, ...), with the feature order and units of the fitted `PerPosition` `estimator`."""
    bands = get_bands(estimator)
    if is_raster(X):
        raster = _open_position_raster(X)
        class_means = None
        if not bands.is_raster and bands.unpacks and raster.schema.packing is not None:
            class_means = _get_position_means(estimator)
        names = vars(estimator).get("feature_names_in_")
        return _decode_position_raster(raster.align_bands(bands, names, class_means))
    if bands.packing is None or np.shape(X)[1:2] != (estimator.n_features_in_,):
        return X
    if get_column_labels(X) is not None:
        check_columns(estimator, X, estimator.n_features_in_)
    array = X if dispatch.is_dask(X) or dispatch.is_on_gpu(X) else np.asanyarray(X)
    if np.ma.is_masked(array):  # rejected later
        return X
    return np.moveaxis(unpack_table(np.moveaxis(array, 1, -1), bands.packing), -1, 1)


def _open_position_raster(X: Data) -> Raster:
    return open_raster(X, None if is_dataset(X) or X.ndim < 2 else X.dims[1])


def _decode_position_raster(raster: Raster) -> Array:
    return np.moveaxis(np.asarray(raster.decode_values()), -1, 1)


def _get_position_means(estimator: Any) -> Array | None:
    """Return the class means of the first position of `estimator`, to detect a fit to packed (unscaled) values."""
    models = estimator._fitted_state
    if estimator.neighborhoods is not None or not models.has_statistics:
        raise ValueError(
            "X has scale_factor or add_offset, but the model was fitted to an array of unknown units. Pass an array "
            "in the same units, or fit to a DataArray."
        )
    return get_class_means(estimator[(0,) * len(models.shape)])
