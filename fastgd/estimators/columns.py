"""Validation of the columns or bands of new data against those of the training data."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import to_table
from fastgd.estimators.estimator import Estimator
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.feature_names import get_column_labels, get_feature_names, has_names
from fastgd.validation.masks import build_bands_first_error
from fastgd.validation.raster_pixels import unpack_table
from fastgd.validation.rasters import Raster, open_raster


def check_columns(estimator: BaseEstimator, X: Data, feature_count: int) -> None:
    """Check the feature names and `feature_count` of `X`. A mismatch gives scikit-learn's error or warning."""
    expected_names = vars(estimator).get("feature_names_in_")
    expected_count = estimator.n_features_in_
    labels = get_column_labels(X)
    if labels is None:
        if feature_count == expected_count and (expected_names is None or get_bands(estimator).labels is not None):
            return
        shape: tuple[int, ...] = tuple(getattr(X, "shape", ()))
        if len(shape) > 2 and shape[0] == expected_count != feature_count:
            raise build_bands_first_error(shape)
        X = np.empty((1, feature_count))
    elif expected_names is not None and has_names(labels, expected_names):
        return
    validate_data(estimator, X, reset=False, skip_check_array=True)
    # Older scikit-learn releases ignore the column names of Polars and pyarrow tables.
    if expected_names is not None and get_feature_names(X) is not None:
        raise ValueError(f"X must have the feature names seen in fit, in the same order: {expected_names.tolist()}.")


def read_table(estimator: Estimator, X: Data) -> Data:
    """Return `X`, which is not a raster, as a validated table in the units of the training data."""
    table = to_table(X, queries=True)
    check_columns(estimator, X, table.shape[-1])
    return convert_units(estimator, table)


def convert_units(estimator: Estimator, table: Data) -> Data:
    """Return a validated `table` in the physical units of the training rasters. This may be `table` itself."""
    packing = estimator._bands.packing
    return table if packing is None else unpack_table(table, packing, get_class_means(estimator))


def align_raster(estimator: BaseEstimator, X: Data) -> Raster:
    """Open the DataArray or Dataset `X` with the band order and units of the fitted `estimator`.

    Raise ValueError if the bands do not match the estimator's features.
    """
    class_means = get_class_means(estimator) if isinstance(estimator, Estimator) else None
    names = vars(estimator).get("feature_names_in_")
    raster = open_raster(X).align_bands(get_bands(estimator), names, class_means)
    is_matched_by_name = names is not None and raster.schema.labels == tuple(names)
    if not is_matched_by_name:
        check_columns(estimator, None, raster.band_count)
    return raster


def get_bands(estimator: BaseEstimator) -> BandSchema:
    """Return the band schema of the rasters to which `estimator` was fitted."""
    bands: BandSchema = vars(estimator).get("_bands", NO_BANDS)
    return bands


def set_bands(estimator: BaseEstimator, bands: BandSchema) -> None:
    """Store the schema `bands` on the fitted `estimator` and its statistics, and set any `feature_names_in_`."""
    vars(estimator)["_bands"] = bands
    if (names := bands.feature_names) is not None:
        vars(estimator)["feature_names_in_"] = names
    if (
        isinstance(estimator, Estimator)
        and (state := estimator._stored_state) is not None
        and state.statistics is not None
    ):
        state.statistics = state.statistics._replace_bands(bands)


def get_class_means(estimator: Estimator) -> Array | None:
    """Return the (K, d) means of the classes of `estimator` with positive weight, or None if there are none."""
    state = estimator._fitted_state
    if state.statistics is not None:
        means = state.moments.means[state.moments.weight_sums > 0]
    elif isinstance(model := state.model, PairwiseModel):
        means = model.hyperplanes.center[None]
    else:
        means = model.means
    return means if len(means) else None
