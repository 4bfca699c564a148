"""`PerPosition`, which fits one model for each time point, searchlight or image patch."""

import copy
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array, Data
from fastgd.backends import batched, dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.caching import get_lock
from fastgd.estimators.band_alignment import align_position_input, read_position_input
from fastgd.estimators.class_selection import select_config
from fastgd.estimators.columns import check_columns, get_bands, set_bands
from fastgd.estimators.detector import MahalanobisDetector
from fastgd.estimators.detector_state import DetectorState
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.incremental import check_decay, get_sorted_classes, set_class_parameters
from fastgd.estimators.linear import LinearDiscriminantAnalysis
from fastgd.estimators.private import LazyAttributeEstimator
from fastgd.estimators.quadratic import QuadraticDiscriminantAnalysis
from fastgd.estimators.regularized import RegularizedDiscriminantAnalysis
from fastgd.estimators.state import FittedState, NoStatisticsError, carry_over_config
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.config import ModelConfig
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.positions import array_inputs, coefficients, detector_fitting, forgetting, output_specs
from fastgd.models.positions.detectors import PositionDetectors
from fastgd.models.positions.output_specs import OutputSpec
from fastgd.models.positions.position_models import PositionModels
from fastgd.models.positions.repair_warnings import find_warning_position
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.class_subsets import look_up_classes
from fastgd.validation.decision_parameters import check_top_k
from fastgd.validation.feature_names import get_feature_names
from fastgd.validation.labels import check_label_vector, check_weights
from fastgd.validation.positions import PositionArray

_SUPPORTED_TYPES = (
    LinearDiscriminantAnalysis,
    QuadraticDiscriminantAnalysis,
    RegularizedDiscriminantAnalysis,
    MahalanobisDetector,
)
_REQUIRED_ARGUMENTS = {
    "covariance_estimator": None,
    "robust": False,
    "missing": "raise",
    "rank": None,
    "predictive": False,
}


def _is_detector(model: PerPosition) -> bool:
    return isinstance(model.estimator, MahalanobisDetector)


def _is_classifier(model: PerPosition) -> bool:
    return not _is_detector(model)


def _has_partial_fit(model: PerPosition) -> bool:
    return hasattr(model.estimator, "partial_fit")


class PerPosition(MetaEstimatorMixin, LazyAttributeEstimator):
    """One model for each position of X, which has the shape ``(n, d, *positions)`` in any memory order.

    Each position gets the result of a separate fit, and ``model[position]`` returns its fitted estimator. In the
    shapes below, ``...`` stands for the position axes.

    Parameters
    ----------
    estimator : estimator
        LDA, QDA, `RegularizedDiscriminantAnalysis` or `MahalanobisDetector`. Its arguments, including ``n_jobs``, apply
        to every position. ``covariance_estimator``, ``robust``, ``missing`` and ``rank`` must have their defaults.
    neighborhoods : sparse matrix of shape (n_positions, n_voxels), default=None
        If given, X has the shape (n, n_voxels), and each position uses the columns in which its row is nonzero.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
        The sorted class labels. Classifiers only.
    repaired_ : ndarray of bool of shape (...)
        Whether any covariance of each position was regularized for singularity or too few rows.
    coef_ : ndarray of shape (K, d, ...), or (1, d, ...) if K is 2
        The coefficients of the decision function. LDA only.
    intercept_ : ndarray of shape (K, ...), or (1, ...) if K is 2
        The intercepts of the decision function. LDA only.
    patterns_ : ndarray with the shape of `coef_`
        The activation patterns. LDA only.
    offset_ : ndarray of shape (...)
        The negated threshold on the squared distance. Detectors only.
    n_features_in_ : int
        The size of the second axis of X.
    feature_names_in_ : ndarray of shape (d,)
        The feature names. Defined only if X is a data frame or a raster with string labels on its second axis.

    Examples
    --------
    The two classes differ only at the last of five time points.

    >>> import numpy as np
    >>> from fastgd import LinearDiscriminantAnalysis, PerPosition
    >>> X = np.random.default_rng(0).normal(size=(100, 3, 5))
    >>> y = np.arange(100) % 2
    >>> X[y == 1, :, 4] += 3
    >>> model = PerPosition(LinearDiscriminantAnalysis()).fit(X, y)
    >>> model.predict_proba(X).shape
    (100, 5, 2)
    >>> int(model.score(X, y).argmax())
    4
    """

    _stored_state: PositionModels | None = None
    _has_warned = False  # whether a `RepairWarning` has been issued, which a stream does only once
    _is_repair_check_pending = False  # whether the models of the latest batch have yet to be checked for that warning

    def __init__(self, estimator: Any, neighborhoods: Data = None) -> None:
        self.estimator = estimator
        self.neighborhoods = neighborhoods

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit one model per position. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Training rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).
        y : array-like of shape (n,), default=None
            Class labels, shared by all positions. A detector ignores them.
        sample_weight : array-like of shape (n,), default=None
            Frequency weights, shared by all positions.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X, bands = read_position_input(X)
        models = self._fit_positions(X, y, sample_weight, solve=True)
        return self._store_models(
            models, X, bands, warn_if_repaired(models, self.estimator.n_jobs), is_check_pending=False
        )

    @available_if(_has_partial_fit)
    def partial_fit(
        self, X: Data, y: Data = None, classes: Data = None, sample_weight: Data = None, *, decay: float = 1.0
    ) -> Self:
        """Add a batch of rows atomically. The models are rebuilt when they are next needed.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Training rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).
        y : array-like of shape (n,), default=None
            Class labels, shared by all positions. A detector ignores them.
        classes : array-like of shape (K,), default=None
            Labels that get an output column in advance, with probability zero until they have rows.
        sample_weight : array-like of shape (n,), default=None
            Frequency weights, shared by all positions.
        decay : float in [0, 1], default=1
            The factor by which the weights of all earlier rows are multiplied, once, before the batch is added.

        Returns
        -------
        self : object
            The updated estimator.
        """
        decay = check_decay(decay)
        X, bands = read_position_input(X) if self._stored_state is None else (self._align_batch(X), NO_BANDS)
        batch = self._fit_positions(X, y, sample_weight, solve=False)
        if classes is not None:
            batch = batch.add_classes(get_sorted_classes(classes))
        with get_lock(self):
            if self._stored_state is None:
                batch.check_nodata()
                return self._store_models(batch, X, bands, has_warned=False, is_check_pending=True)
            self._check_has_statistics("partial_fit")
            self._check_row_shape(X, batch.row_shape)
            merged = call_with_jobs(self.estimator.n_jobs, self._add_batch, batch, decay)
            merged.check_nodata()
            return self._store_update(merged)

    @available_if(_has_partial_fit)
    def remove_samples(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Remove training rows atomically, as `estimator` does. A class that loses its last row is removed too.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Rows that were passed to `fit` or `partial_fit`. With `neighborhoods`, the shape is (n, n_voxels).
        y : array-like of shape (n,), default=None
            Their class labels. A detector ignores them.
        sample_weight : array-like of shape (n,), default=None
            Their current weights: those that they were fitted with, times every later `decay`.

        Returns
        -------
        self : object
            The updated estimator.

        Raises
        ------
        ValueError
            If the remaining statistics of any position are impossible or inaccurate. The estimator is then unchanged.
        """
        self._check_has_statistics("remove_samples")
        X = self._align_batch(X)
        batch = self._fit_positions(X, y, sample_weight, solve=False)
        with get_lock(self):
            self._check_row_shape(X, batch.row_shape)
            rest = call_with_jobs(self.estimator.n_jobs, forgetting.remove_batch, self._fitted_state, batch)
            return self._store_update(rest)

    @available_if(_is_classifier)
    def with_classes(self, classes: Data) -> Self:
        """Return a fitted copy with only some of the classes, as `estimator` does. Classifiers only.

        Parameters
        ----------
        classes : array-like of shape (m,)
            At least two of the labels in `classes_`, in any order.

        Returns
        -------
        estimator : PerPosition
            A copy whose `estimator` has its `priors` and `cost` restricted to `classes`.
        """
        self._check_has_statistics("with_classes")
        selected = copy.copy(self)
        models = selected._fitted_state
        class_indices = look_up_classes(models.classes, dispatch.to_host(classes))
        config = select_config(models.config, models.classes, class_indices)
        selected.estimator = clone(self.estimator)
        set_class_parameters(selected.estimator, config)
        selected._stored_state = replace(forgetting.take_classes(models, class_indices), config=config)
        selected._is_repair_check_pending = not self._has_warned
        selected._apply_to_models(lambda models: models.group_models)  # raises if those classes have too few rows
        return selected

    def predict(self, X: Data) -> Data:
        """Return the predicted label of each row at each position.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        labels : array of shape (n, ...)
            Class labels. A detector gives -1 for an outlier and 1 for an inlier.
        """
        return self._evaluate_positions(output_specs.LABELS, X)

    def decision_function(self, X: Data) -> Data:
        """Return the decision function of `estimator` at each position.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        scores : array of shape (n, ..., K), or (n, ...) for two classes or a detector
        """
        return self._evaluate_positions(output_specs.DECISION, X)

    @available_if(_is_classifier)
    def predict_proba(self, X: Data) -> Data:
        """Return the posterior probability of each class at each position. Classifiers only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        probabilities : array of shape (n, ..., K)
        """
        return self._evaluate_positions(output_specs.PROBABILITIES, X)

    @available_if(_is_classifier)
    def predict_log_proba(self, X: Data) -> Data:
        """Return the log posterior probability of each class at each position. Classifiers only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        log_probabilities : array of shape (n, ..., K)
        """
        return self._evaluate_positions(output_specs.LOG_PROBABILITIES, X)

    @available_if(_is_classifier)
    def predict_top_k(self, X: Data, k: int) -> Data:
        """Return the `k` most probable classes at each position. Classifiers only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).
        k : int
            The number of classes to return, from 1 to K.

        Returns
        -------
        labels : array of shape (n, ..., k)
            Class labels, by decreasing probability.
        """
        return self._evaluate_positions(OutputSpec("top_labels", check_top_k(k, self._fitted_state.classes)), X)

    @available_if(_is_classifier)
    def score(self, X: Data, y: Data, sample_weight: Data = None) -> Data:
        """Return the accuracy at each position. Classifiers only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).
        y : array-like of shape (n,)
            True labels.
        sample_weight : array-like of shape (n,), default=None
            Frequency weights, shared by all positions.

        Returns
        -------
        accuracies : ndarray of shape (...)
        """
        predictions = np.asarray(dispatch.to_host(self.predict(X)))
        y = check_label_vector(dispatch.to_host(y))
        if len(y) != len(predictions):
            raise ValueError(f"X has {len(predictions)} rows, but y has {len(y)}.")
        weights = check_weights(dispatch.to_host(sample_weight), len(y))
        return np.average(np.moveaxis(predictions, 0, -1) == y, axis=-1, weights=weights)

    @available_if(_is_detector)
    def mahalanobis(self, X: Data) -> Data:
        """Return the squared Mahalanobis distance to the mean of each position. Detectors only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        distances : array of shape (n, ...)
        """
        return self._evaluate_positions(output_specs.DISTANCES, X)

    @available_if(_is_detector)
    def score_samples(self, X: Data) -> Data:
        """Return the negated squared Mahalanobis distance at each position. Detectors only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        scores : array of shape (n, ...)
            Lower scores are more anomalous.
        """
        return self._evaluate_positions(output_specs.SCORES, X)

    @available_if(_is_detector)
    def p_values(self, X: Data) -> Data:
        """Return the probability that a new in-distribution row has at least the observed distance. Detectors only.

        Parameters
        ----------
        X : array-like of shape (n, d, ...)
            Query rows, with the positions on the trailing axes. With `neighborhoods`, the shape is (n, n_voxels).

        Returns
        -------
        p_values : array of shape (n, ...)
            They are not corrected for multiple comparisons across positions.
        """
        return self._evaluate_positions(output_specs.P_VALUES, X)

    def __getitem__(self, position: int | tuple[int, ...]) -> Any:
        """Return the fitted estimator of `position`, which has one integer index per position axis."""
        self._check_has_statistics("model[position]")
        models = self._get_checked_models()
        index = tuple(map(operator.index, position if isinstance(position, tuple) else (position,)))
        shape = models.shape
        if len(index) != len(shape) or not all(-size <= i < size for i, size in zip(index, shape, strict=True)):
            raise IndexError(f"The index {position} must select exactly one position of the shape {shape}.")
        flat_index = int(np.ravel_multi_index(index, shape, "wrap")) if index else 0
        state = _build_position_state(models, flat_index, self.estimator.n_jobs)
        state.has_warned = True
        if isinstance(models, PositionDetectors):
            _, calibration, violation_rates, group_masks = models.thresholds
            state = DetectorState(state.statistics, models.config, state.n_jobs, has_warned=True)
            state.nodata_limits = models.extract_limits(flat_index)
            if calibration is not None:
                columns = np.flatnonzero(group_masks[flat_index])
                state = state.replace_calibration(
                    calibration.select_position(flat_index), violation_rates[flat_index], columns
                )
        estimator: Estimator = clone(self.estimator)
        estimator._finalize_fitted_state(state)
        if self.neighborhoods is None:
            set_bands(estimator, get_bands(self))
        return estimator

    @property
    def classes_(self) -> Array:
        """The sorted class labels, of shape (K,). Classifiers only."""
        if isinstance(self._fitted_state, PositionDetectors):
            raise AttributeError("classes_ is undefined if estimator is a MahalanobisDetector.")
        return self._fitted_state.classes.copy()

    @property
    def repaired_(self) -> Array:
        """Whether any covariance of each position was regularized for singularity or too few rows, of shape (...)."""
        return np.asarray(
            self._apply_to_models(lambda models: models.get_diagnostic(batched.REPAIRED).reshape(models.shape) > 0)
        )

    @property
    def coef_(self) -> Array:
        """LDA's coefficients, of shape (K, d, ...), or (1, d, ...) if K is 2. Small neighborhoods are zero-padded."""
        return self._compute_lda_attribute(coefficients.compute_coefficients)

    @property
    def intercept_(self) -> Array:
        """LDA's intercepts, of shape (K, ...), or (1, ...) if K is 2."""
        return self._compute_lda_attribute(coefficients.compute_intercepts)

    @property
    def patterns_(self) -> Array:
        """The covariance of each feature with each decision value (Haufe et al. 2014), in the shape of `coef_`."""
        self._check_has_statistics("patterns_")
        return self._compute_lda_attribute(coefficients.compute_patterns)

    @property
    def offset_(self) -> Array:
        """The negated squared distance above which a row is an outlier, of shape (...). Detectors only."""
        if not isinstance(detectors := self._fitted_state, PositionDetectors):
            raise AttributeError("offset_ is defined only if estimator is a MahalanobisDetector.")
        return np.asarray(self._apply_to_models(lambda models: -detectors.distance_thresholds.reshape(models.shape)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        estimator_tags = get_tags(self.estimator)
        tags.estimator_type = estimator_tags.estimator_type
        tags.classifier_tags = estimator_tags.classifier_tags
        tags.target_tags = estimator_tags.target_tags
        tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return self._stored_state is not None

    @property
    def _fitted_state(self) -> PositionModels:
        if (models := self._stored_state) is None:
            check_is_fitted(self)
        assert models is not None
        return models

    def _get_checked_models(self) -> PositionModels:
        """Return the models, after issuing any `RepairWarning` that `partial_fit` has deferred."""
        if self._is_repair_check_pending:
            with get_lock(self):
                if self._is_repair_check_pending:
                    n_jobs = self.estimator.n_jobs
                    has_warned = call_with_jobs(n_jobs, warn_if_repaired, self._fitted_state, n_jobs)
                    self.__dict__.update(_has_warned=has_warned, _is_repair_check_pending=False)
        return self._fitted_state

    def _check_has_statistics(self, operation: str) -> None:
        if not self._fitted_state.has_statistics:
            raise NoStatisticsError.from_operation(operation)

    def _fit_positions(self, X: Data, y: Data, weights: Data, solve: bool) -> PositionModels:
        """Return the `PositionModels` with the statistics of `X` at each position, and the solved models if `solve`."""
        config = get_position_config(self.estimator)
        estimator: Estimator = self.estimator
        if dispatch.is_dask(X):
            estimator._check_streamable("a fit to a Dask array")
        n_jobs = estimator.n_jobs
        if not isinstance(config, DetectorConfig):
            return call_with_jobs(
                n_jobs, array_inputs.fit_position_models, X, y, weights, self.neighborhoods, config, solve
            )
        if solve:
            return call_with_jobs(n_jobs, detector_fitting.fit_detectors, X, weights, self.neighborhoods, config)
        previous = self._stored_state if self._stored_state is not None and self._stored_state.has_statistics else None
        return call_with_jobs(
            n_jobs, detector_fitting.summarize_batch, X, weights, self.neighborhoods, config, previous
        )

    def _align_batch(self, X: Data) -> Data:
        if (names := get_feature_names(X)) is not None:
            check_columns(self, X, len(names))  # before the values, as scikit-learn does
        return align_position_input(self, X)

    def _store_update(self, models: PositionModels) -> Self:
        previous = self._fitted_state
        config = carry_over_config(models.config, previous.config, previous.classes, models.classes)
        models = models if config is models.config else replace(models, config=config)
        self.__dict__.update(_stored_state=models, _is_repair_check_pending=not self._has_warned)
        return self

    def _add_batch(self, batch: PositionModels, decay: float) -> PositionModels:
        if (models := forgetting.scale_weights(self._fitted_state, decay)) is None:
            return batch
        if isinstance(models, PositionDetectors) and isinstance(batch, PositionDetectors):
            return detector_fitting.add_batch(models, batch, self.neighborhoods)
        return PositionModels.merge_batches([models, batch])

    def _store_models(
        self, models: PositionModels, X: Data, bands: BandSchema, has_warned: bool, is_check_pending: bool
    ) -> Self:
        name_attribute = {} if (names := get_feature_names(X)) is None else {"feature_names_in_": names}
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            _stored_state=models,
            _has_warned=has_warned,
            _is_repair_check_pending=is_check_pending,
            n_features_in_=models.row_shape[0],
            **name_attribute,
        )
        set_bands(self, bands)
        return self

    def _check_row_shape(self, X: Data, row_shape: tuple[int, ...]) -> None:
        if len(row_shape) == 1:
            check_columns(self, X, row_shape[0])
        self._fitted_state.check_row_shape(row_shape)

    def _evaluate_positions(self, output_spec: OutputSpec, X: Data) -> Data:
        models = self._get_checked_models()
        X = align_position_input(self, X)
        if type(X) is not np.ndarray:
            if dispatch.is_dask(X):
                self._check_row_shape(X, X.shape[1:])
                return array_inputs.evaluate_lazily(models, output_spec, X)
            if dispatch.is_on_gpu(X):
                self._check_row_shape(X, tuple(dispatch.to_table(X, queries=True).shape[1:]))
                return call_with_jobs(self.estimator.n_jobs, array_inputs.evaluate_on_device, models, output_spec, X)
        position_array = PositionArray.from_input(X)
        self._check_row_shape(X, position_array.X.shape[1:])
        return call_with_jobs(self.estimator.n_jobs, models.evaluate_output, output_spec, position_array)

    def _apply_to_models[Result](self, function: Callable[[PositionModels], Result]) -> Result:
        """Return `function(models)`, called with the `n_jobs` of `estimator`."""
        return call_with_jobs(self.estimator.n_jobs, function, self._get_checked_models())

    def _compute_lda_attribute(self, function: Callable[[PositionModels], Array]) -> Array:
        if not isinstance(self.estimator, LinearDiscriminantAnalysis):
            raise AttributeError("coef_, intercept_ and patterns_ need estimator to be a LinearDiscriminantAnalysis.")
        return np.asarray(self._apply_to_models(function))


def get_position_config(estimator: object) -> ModelConfig:
    """Return the `ModelConfig` of `estimator`. Raise TypeError or ValueError if `PerPosition` does not support it."""
    if not isinstance(estimator, _SUPPORTED_TYPES):
        names = ", ".join(cls.__name__ for cls in _SUPPORTED_TYPES)
        raise TypeError(f"estimator must be one of fastgd's {names}. Got {estimator!r}.")
    config = estimator._get_validated_config()
    for name, required_value in _REQUIRED_ARGUMENTS.items():
        if (value := getattr(estimator, name, required_value)) != required_value:
            raise ValueError(f"{name}={value!r} is not supported per position. Fit separate estimators in a loop.")
    return config


def warn_if_repaired(models: PositionModels, n_jobs: int | None) -> bool:
    """Issue the `RepairWarning` of one repaired position in `models`, if any. Return whether one was issued."""
    if (flat_index := find_warning_position(models)) is None:
        return False
    state = _build_position_state(models, flat_index, n_jobs)
    _ = state.model
    return state.has_warned


def _build_position_state(models: PositionModels, flat_index: int, n_jobs: int | None) -> FittedState:
    """Return the state that a separate fit to the position `flat_index` would have."""
    moments, estimate = call_with_jobs(n_jobs, models.extract_position, flat_index)
    return FittedState(ClassStatistics._from_parts(moments, models.classes, None), models.config, n_jobs, estimate)
