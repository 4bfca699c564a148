"""Fitting from batches or from precomputed statistics, and removal of rows and classes."""

import copy
import dataclasses
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.caching import get_lock
from fastgd.estimators.class_selection import select_state
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.columns import align_raster, check_columns, convert_units
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.fitting.moments.scatter import build_diagonal_error
from fastgd.models.config import ModelConfig
from fastgd.validation import rasters
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.class_subsets import look_up_classes
from fastgd.validation.decision_parameters import check_partial_fit_parameters
from fastgd.validation.labels import check_label_vector, encode_labels


class available_if_streamable:  # a decorator, so it is named like a function
    """Decorates a method so that accessing it raises `RowsRequiredError` if an option needs all the rows."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: Estimator | None, owner: type) -> Any:
        if estimator is not None:
            estimator._check_streamable(self._method.__name__)
        return self._method.__get__(estimator, owner)


def check_statistics_type(statistics: object) -> None:
    """Raise TypeError unless `statistics`, the argument of `fit_statistics`, is a `ClassStatistics`."""
    if not isinstance(statistics, ClassStatistics):
        raise TypeError(f"statistics must be an instance of ClassStatistics, not {type(statistics).__name__}.")


def check_decay(decay: object) -> float:
    """Return `decay`, the argument of `partial_fit`, as a float. Raise ValueError unless it is a number in [0, 1]."""
    if isinstance(decay, bool) or not (isinstance(decay, Real) and 0 <= float(decay) <= 1):
        raise ValueError(f"decay must be a number in [0, 1], which multiplies all earlier weights. Got {decay!r}.")
    return float(decay)


def set_class_parameters(estimator: Any, config: ModelConfig) -> None:
    """Set the constructor arguments of `estimator` that depend on the classes to those of `config`."""
    if hasattr(estimator, "priors"):
        estimator.priors = copy.deepcopy(config.priors)
        estimator.cost = copy.deepcopy(config.cost)
    if config.components is not None:
        estimator.n_components = config.components


def get_sorted_classes(classes: Data) -> Array:
    """Return the sorted distinct labels in `classes`, the argument of `partial_fit`."""
    labels = check_label_vector(dispatch.to_host(classes))
    return encode_labels(labels, len(labels))[0]


class IncrementalEstimator(Estimator):
    """An estimator that can be fitted from `ClassStatistics` alone, without the training rows."""

    def fit_statistics(self, statistics: ClassStatistics) -> Self:
        """Fit from precomputed statistics, as `fit` would from their rows.

        Parameters
        ----------
        statistics : ClassStatistics
            The statistics of the training rows.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_statistics_type(statistics)
        return self._finalize_fitted_state(self._build_state_from_statistics(statistics, self._get_validated_config()))

    def _build_state_from_statistics(self, statistics: ClassStatistics, config: ModelConfig) -> FittedState:
        self._check_streamable("a fit from statistics")
        if statistics.diagonal and not config.method.is_diagonal:
            raise build_diagonal_error()
        pooled = statistics.pooled or config.method.is_shared
        return super()._build_state_from_statistics(statistics._extend_classes(statistics._classes, pooled), config)

    def _read_batch(self, X: Data, y: Data, sample_weight: Data) -> tuple[Data, Data, Data, BandSchema]:
        """Return `X` in the feature order and units of earlier batches, `y`, `sample_weight` and the `BandSchema`."""
        if self._stored_state is None:
            return *dispatch.unwrap_training_data(X, y, sample_weight, self._allows_nan), rasters.get_band_schema(X)
        y, sample_weight = dispatch.align_layers(X, y, sample_weight)
        if rasters.is_raster(X):
            raster = align_raster(self, X)
            bands = raster.schema
            if self._bands.labels is not None or "feature_names_in_" in vars(self):
                bands = dataclasses.replace(bands, labels=None)  # the first batch's labels stay in effect
            return raster.read_pixels(self._allows_nan), y, sample_weight, bands
        table = dispatch.to_table(X, queries=True)
        check_columns(self, X, table.shape[-1])
        unpacked = convert_units(self, table)
        return X if unpacked is table else unpacked, y, sample_weight, NO_BANDS


class IncrementalDiscriminant(IncrementalEstimator, Discriminant):
    """A classifier that can gain and lose rows and classes."""

    @available_if_streamable
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None, *, decay: float = 1.0
    ) -> Self:
        """Add a batch of rows. The covariances are factorized again when they are next needed.

        The update is atomic, even if it is interrupted or other threads add batches concurrently.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Training rows.
        y : array-like of shape (n,) or (...)
            Class labels. New classes may appear in any batch.
        classes : array-like of shape (K,), default=None
            Labels that get an output column in advance, with probability zero until they have rows.
        sample_weight : array-like with the shape of y, default=None
            Frequency weights.
        decay : float in [0, 1], default=1
            The factor by which the weights of all earlier rows are multiplied, once, before the batch is added.

        Returns
        -------
        self : object
            The updated estimator.
        """
        config = self._get_validated_config()
        decay = check_decay(decay)
        X, y, sample_weight, bands = self._read_batch(X, y, sample_weight)
        batch = self._compute_statistics(X, y, sample_weight, config, "partial_fit")._replace_bands(bands)
        if classes is not None:
            batch = batch._extend_classes(get_sorted_classes(classes), batch.pooled)
        with get_lock(self):
            state = (
                FittedState(batch, config, self.n_jobs)
                if self._stored_state is None
                else self._stored_state.add_statistics(batch, config, self.n_jobs, decay)
            )
            assert state.statistics is not None
            state.statistics._check_nodata(self.nodata)
            check_partial_fit_parameters(state.config.priors, state.config.cost, state.statistics._classes)
            return self._set_fitted_state(state, state.moments.feature_count, state.statistics._names)

    @available_if_streamable
    def remove_samples(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Remove training rows, as if they had never been fitted. A class that loses its last row is removed too.

        The update is atomic. The rows are not stored, so a row that was never fitted is detected only if the remaining
        statistics are impossible.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Rows that were passed to `fit` or `partial_fit`.
        y : array-like of shape (n,) or (...)
            Their class labels.
        sample_weight : array-like with the shape of y, default=None
            Their current weights: those that they were fitted with, times every later `decay`.

        Returns
        -------
        self : object
            The updated estimator.

        Raises
        ------
        ValueError
            If a count would be negative, a scatter matrix would be indefinite, or cancellation would leave a relative
            error above 1e-8. The estimator is then unchanged.
        """
        self._fitted_state.check_has_statistics("remove_samples")
        config = self._get_validated_config()
        X, y, sample_weight, bands = self._read_batch(X, y, sample_weight)
        batch = self._compute_statistics(X, y, sample_weight, config, "remove_samples")._replace_bands(bands)
        with get_lock(self):
            self._stored_state = self._fitted_state.remove_statistics(batch, config, self.n_jobs)
        return self

    def with_classes(self, classes: Data) -> Self:
        """Return a fitted copy with only some of the classes.

        It equals a fit to their rows, except that a shared covariance, such as LDA's, is kept. A model without the
        scatter of each class, such as one that was saved with ``statistics=False``, keeps its covariances too.

        Parameters
        ----------
        classes : array-like of shape (m,)
            At least two of the labels in `classes_`, in any order.

        Returns
        -------
        estimator : object
            A copy whose `priors`, `cost` and LDA's `n_components` are restricted to `classes`.
        """
        estimator = copy.copy(self)
        all_classes = estimator.classes_
        class_indices = look_up_classes(all_classes, dispatch.to_host(classes))
        state = select_state(estimator._fitted_state, all_classes, class_indices)
        _ = state.model  # raises ValueError if those classes have too few rows
        set_class_parameters(estimator, state.config)
        estimator._stored_state = state
        return estimator
