"""Stepwise discriminant analysis, as a feature selector."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import is_dask, is_on_gpu, to_table
from fastgd.estimators.columns import align_raster, check_columns, get_bands, set_bands
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.hyperparameters import COMMON_CONSTRAINTS, POSITIVE_INTEGER, UNIT_INTERVAL
from fastgd.estimators.incremental import check_statistics_type
from fastgd.estimators.private import (
    Interval,
    SampleWeightRequestMixin,
    StrOptions,
    has_frame_output,
    validate_parameter_constraints,
)
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.selection.stepwise import Direction, StepwiseCriteria, StepwiseResult, select_features
from fastgd.models.selection.zero_columns import insert_zero_columns
from fastgd.validation.dtypes import get_result_dtype
from fastgd.validation.feature_names import get_feature_names
from fastgd.validation.nodata import NodataPolicy
from fastgd.validation.rasters import is_raster, open_raster


@insert_shared_docs
class StepwiseSelector(SampleWeightRequestMixin, SelectorMixin, BaseEstimator):
    """Stepwise feature selection by the partial F statistic of Wilks' lambda.

    The rows are read once. Selection is part of fitting, so cross-validate a pipeline that includes the selector.
    The p-values only control the search. They are not valid tests, since each is the minimum over many features.

    Parameters
    ----------
    max_features : int, default=None
        The maximum number of features to select. With ``p_enter=1`` exactly this many are selected, unless the others
        are redundant.
    direction : {"both", "forward", "backward"}, default="both"
        "forward" starts with no features and adds them. "both" also removes those that later additions make
        insignificant. "backward" starts with all nonredundant features, and needs ``n > d + K``.
    p_enter : float in [0, 1], default=0.05
        The candidate with the largest partial F statistic is added if its p-value is at most this.
    p_remove : float in [0, 1], default=None
        The selected feature with the smallest partial F statistic is removed if its p-value exceeds this. None means
        ``2 * p_enter``.
    tol : float in [0, 1), default=1e-8
        A feature is redundant if its residual within-class variance, given the selected ones, is at most this fraction
        or is rounding error. If its class means still differ, it is a perfect separator and enters with a very large F.
    $nodata
    $n_jobs

    Attributes
    ----------
    support_ : ndarray of bool of shape (d,)
        The mask of the selected features.
    steps_ : dict of ndarrays
        One row per step, in a layout that ``pandas.DataFrame`` accepts.
    $feature_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import StepwiseSelector
    >>> X, y = load_iris(return_X_y=True)
    >>> selector = StepwiseSelector(max_features=2).fit(X, y)
    >>> selector.steps_["feature"]
    array([2, 1])
    >>> selector.transform(X).shape
    (150, 2)
    """

    _parameter_constraints = {
        "max_features": [POSITIVE_INTEGER, None],
        "direction": [StrOptions({"forward", "backward", "both"})],
        "p_enter": [UNIT_INTERVAL],
        "p_remove": [UNIT_INTERVAL, None],
        "tol": [Interval(Real, 0, 1, closed="left")],
        "nodata": COMMON_CONSTRAINTS["nodata"],
        "n_jobs": COMMON_CONSTRAINTS["n_jobs"],
    }
    _selection: StepwiseResult

    def __init__(
        self,
        max_features: int | None = None,
        *,
        direction: Direction = "both",
        p_enter: float = 0.05,
        p_remove: float | None = None,
        tol: float = 1e-8,
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
    ) -> None:
        self.max_features = max_features
        self.direction = direction
        self.p_enter = p_enter
        self.p_remove = p_remove
        self.tol = tol
        self.nodata = nodata
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Select features of X.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Training rows.
        y : array-like of shape (n,) or (...)
            Class labels.
        sample_weight : array-like with the shape of y, default=None
            Frequency weights. In the F tests, an integer weight counts as that many rows and any other weight as one.

        Returns
        -------
        self : object
            The fitted selector.
        """
        self._check_arguments()
        return self.fit_statistics(ClassStatistics(X, y, sample_weight, pooled=True, n_jobs=self.n_jobs))

    def fit_statistics(self, statistics: ClassStatistics) -> Self:
        """Select features from precomputed statistics, as `fit` would from their rows.

        Parameters
        ----------
        statistics : ClassStatistics
            The statistics of the training rows.

        Returns
        -------
        self : object
            The fitted selector.
        """
        self._check_arguments()
        check_statistics_type(statistics)
        statistics._check_nodata(self.nodata)
        moments = statistics._moments
        p_remove = 2 * self.p_enter if self.p_remove is None else self.p_remove
        thresholds = StepwiseCriteria(self.p_enter, p_remove, self.max_features or moments.feature_count)
        self._selection = select_features(moments, self.direction, thresholds, self.tol)
        self.n_features_in_ = moments.feature_count
        if (names := statistics.feature_names) is not None:
            self.feature_names_in_ = names
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        set_bands(self, statistics._bands)
        return self

    def transform(self, X: Data) -> Data:
        """Return the selected features, in their original order.

        Parameters
        ----------
        X : array-like of shape (..., d)
            A masked array keeps its mask, a Dask array stays lazy, and a GPU array stays on its device. An xarray
            DataArray or Dataset keeps its coordinates and attributes.

        Returns
        -------
        selected : array of shape (..., n_selected)
            If `set_output` requests a data frame, masked values are NaN.
        """
        indices = self.get_support(indices=True)
        if is_raster(X):
            return align_raster(self, X).select_bands(indices)
        is_pixel_array = isinstance(X, np.ndarray) and get_bands(self).is_raster  # not expected to have feature names
        if not (is_pixel_array or _is_indexed_directly(X)):
            if "feature_names_in_" in vars(self) and (names := get_feature_names(X)) is not None:
                check_columns(self, X, len(names))
            return super().transform(X)
        X = _check_array(X)
        check_columns(self, X, X.shape[-1])
        selected = X[..., indices]
        if np.ma.isMaskedArray(selected) and has_frame_output(self):
            return np.ma.filled(selected.astype(get_result_dtype(selected.dtype)), np.nan)
        return selected

    def inverse_transform(self, X: Data) -> Data:
        """Insert zeros for the features that `transform` removes.

        Parameters
        ----------
        X : array-like of shape (..., n_selected)
            Masked, Dask and GPU arrays keep their type. A raster gives a DataArray of decoded values.

        Returns
        -------
        expanded : array of shape (..., d)
        """
        support = self.get_support()
        if is_raster(X):
            return self._inverse_transform_raster(X)
        if not _is_indexed_directly(X):
            return super().inverse_transform(X)
        X = _check_array(X)
        if X.shape[-1] != support.sum():
            raise ValueError(f"X has {X.shape[-1]} features, but StepwiseSelector selected {support.sum()}.")
        return insert_zero_columns(X, support)

    def _inverse_transform_raster(self, X: Data) -> Data:
        bands = get_bands(self)
        labels = None if bands.labels is None else np.array(bands.labels)
        selected_labels = None if labels is None else tuple(labels[self.get_support()].tolist())
        raster = open_raster(X).align_bands(replace(bands, labels=selected_labels), None, None)
        pixels = raster.read_pixels(True)
        if not is_dask(pixels):
            pixels = np.ma.asarray(pixels.read(0, len(pixels))).reshape(*raster.pixel_sizes.values(), -1)
        restored = raster.wrap_outputs(self.inverse_transform(pixels), "variable", labels)
        return restored.rename({restored.dims[raster.feature_axis]: raster.groups[0].feature_dimension or "variable"})

    @property
    def support_(self) -> Array:
        """The mask of the selected features, of shape (d,)."""
        return self._get_support_mask()

    @property
    def steps_(self) -> dict[str, Array]:
        """The steps of the search, as a dict of columns that ``pandas.DataFrame`` accepts.

        The keys are "step", "action", "feature", "wilks_lambda" (after the step), "F", "df1", "df2" and "p_value".
        """
        check_is_fitted(self)
        steps = self._selection
        names = vars(self).get("feature_names_in_")
        return {
            "step": np.arange(1, len(steps.feature_indices) + 1),
            "action": np.where(steps.is_entering, "enter", "remove"),
            "feature": steps.feature_indices.copy() if names is None else names[steps.feature_indices],
            "wilks_lambda": steps.wilks_lambdas.copy(),
            "F": steps.f_statistics.copy(),
            "df1": steps.numerator_dofs.copy(),
            "df2": steps.denominator_dofs.copy(),
            "p_value": steps.p_values.copy(),
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self._selection.support.copy()

    def _check_arguments(self) -> None:
        validate_parameter_constraints(self._parameter_constraints, vars(self), type(self).__name__)
        if self.direction == "both" and self.p_remove is not None and self.p_remove < self.p_enter:
            raise ValueError(
                f"p_remove={self.p_remove} is below p_enter={self.p_enter}, so the search might not terminate."
            )


def _is_indexed_directly(X: Data) -> bool:
    """Return whether scikit-learn's validation would reject `X`, drop its mask, compute it or move it off a GPU."""
    is_image = isinstance(X, np.ndarray) and X.ndim > 2
    return is_image or np.ma.isMaskedArray(X) or is_dask(X) or is_on_gpu(X)


def _check_array(X: Data) -> Data:
    """Validate the shape of `X`, and return it unconverted. A Dask array is returned with a known feature count."""
    table = to_table(X, queries=True)
    return table if is_dask(X) else X
