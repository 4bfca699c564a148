"""The outlier detector, which fits one Gaussian to unlabeled rows."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Self, cast

import numpy as np
from sklearn.base import OutlierMixin

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch, elementwise
from fastgd.backends.threads import call_with_jobs
from fastgd.caching import get_lock
from fastgd.estimators import queries
from fastgd.estimators.columns import align_raster
from fastgd.estimators.detector_state import DetectorState
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.error_hints import suggest_nan_remedies
from fastgd.estimators.hyperparameters import COMMON_CONSTRAINTS, UNIT_INTERVAL
from fastgd.estimators.incremental import IncrementalEstimator, available_if_streamable, check_decay
from fastgd.estimators.prediction import evaluate_query
from fastgd.estimators.private import Interval, StrOptions
from fastgd.estimators.saturated_queries import evaluate_with_saturation
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.outliers.config import DetectorConfig, Threshold
from fastgd.models.outliers.distance_lookup import apply_lookup
from fastgd.models.outliers.model import DetectorModel
from fastgd.models.outliers.summary import Summary, summarize_batch
from fastgd.scoring.queries import Query
from fastgd.validation import rasters
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class MahalanobisDetector(OutlierMixin, IncrementalEstimator):
    """An outlier detector that thresholds the squared Mahalanobis distance to the mean of one Gaussian.

    On an image, this is the RX detector.

    Parameters
    ----------
    contamination : float in (0, 0.5], default=0.01
        The false-alarm rate: the fraction of new in-distribution rows to flag. Gross outliers among the training
        rows are flagged in addition.
    robust : bool, default=False
        Fit to the inliers of the reweighted minimum covariance determinant estimator, so that outliers among the
        training rows cannot mask each other.
    shrinkage : float in [0, 1], default=None
        Shrink the covariance S toward ``trace(S) / d`` times the identity.
    $reg_param
    threshold : {"auto", "gaussian"}, default="auto"
        "auto" estimates the threshold and the p-values from the distances of held-out training rows, so they hold for
        any distribution. "gaussian" uses Hotelling's distribution, as a control chart does.
    nodata : "auto" or None, default="auto"
        "auto" gives zero weight to training rows that contain a no-data value such as -9999, and flags every
        row that holds such a value in the same column. None disables that.
    $n_jobs
    $verbose

    Attributes
    ----------
    location_ : ndarray of shape (d,)
        The mean.
    covariance_ : ndarray of shape (d, d)
        The covariance, after shrinkage and before any repair.
    offset_ : float
        The negated threshold on the squared distance.
    calibrated_ : bool
        Whether the threshold was estimated from held-out distances.
    statistics_ : ClassStatistics
        The sufficient statistics of the training rows.
    $support_
    $feature_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import MahalanobisDetector
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> detector = MahalanobisDetector(contamination=0.01).fit(X)
    >>> detector.predict([[0.5, -0.5], [6.0, 6.0]])
    array([ 1, -1])
    """

    _parameter_constraints = {
        "contamination": [Interval(Real, 0, 0.5, closed="right")],
        "robust": ["boolean"],
        "shrinkage": [UNIT_INTERVAL, None],
        "reg_param": [UNIT_INTERVAL],
        "threshold": [StrOptions({"auto", "gaussian"})],
        **COMMON_CONSTRAINTS,
    }
    _model: GaussianModel

    def __init__(
        self,
        contamination: float = 0.01,
        robust: bool = False,
        shrinkage: float | None = None,
        reg_param: float = 0,
        *,
        threshold: Threshold = "auto",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.contamination = contamination
        self.robust = robust
        self.shrinkage = shrinkage
        self.reg_param = reg_param
        self.threshold = threshold
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @suggest_nan_remedies
    @insert_shared_docs
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit the Gaussian and its threshold. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        $detector_fit_parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_detector_config()
        y = dispatch.build_single_class_labels(X)
        if dispatch.is_lazy(X):
            self._check_streamable("a fit to a Dask array")
            if groups is not None:
                raise ValueError("groups needs the rows in memory, but X is a Dask array. Pass X.compute().")
            table, y, sample_weight = dispatch.unwrap_training_data(X, y, sample_weight, False)
            statistics, sample, limits = summarize_batch(table, y, sample_weight, config, None, config.is_calibrated)
            statistics = statistics._replace_bands(rasters.get_band_schema(X))
            return self._finalize_fitted_state(
                DetectorState(statistics, config, self.n_jobs, sample=sample, nodata_limits=limits)
            )
        if dispatch.is_on_gpu(X):
            self._check_streamable("a fit on a GPU")
        build_state = functools.partial(
            DetectorState.from_rows, config=config, robust=self.robust, n_jobs=self.n_jobs, verbose=bool(self.verbose)
        )
        return self._finalize_fitted_state(
            call_with_jobs(self.n_jobs, build_state, TrainingData.from_inputs(X, y, sample_weight), X, groups)
        )

    @available_if_streamable
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None, *, decay: float = 1.0) -> Self:
        """Add a batch of rows atomically. The result equals that of one fit to all the batches.

        After `fit`, `load` or unpickling, the earlier rows affect the threshold only through their stored quantiles.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.
        decay : float in [0, 1], default=1
            The factor by which the weights of all earlier rows are multiplied, once, before the batch is added.

        Returns
        -------
        self : object
            The updated estimator.
        """
        config = self._get_detector_config()
        decay = check_decay(decay)
        batch = self._summarize_batch(X, sample_weight, config)
        with get_lock(self):
            if self._stored_state is None:
                state = DetectorState(
                    batch.statistics, config, self.n_jobs, sample=batch.sample, nodata_limits=batch.nodata_limits
                )
            else:
                state = self._detector_state.scale_weights(decay).add_batch(batch, config, self.n_jobs)
            assert state.statistics is not None
            state.statistics._check_nodata(self.nodata)  # for a sentinel in rows that can no longer be removed
            return self._set_fitted_state(state, state.moments.feature_count, state.statistics._names)

    @available_if_streamable
    def remove_samples(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Remove training rows atomically. The Gaussian then equals a fit to the other rows.

        Rows from before `fit`, `load` or unpickling remain in the stored quantiles, which are only rescaled.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Rows that were passed to `fit` or `partial_fit`.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Their current weights: those that they were fitted with, times every later `decay`.

        Returns
        -------
        self : object
            The updated estimator.

        Raises
        ------
        ValueError
            If the count would be negative, the scatter matrix would be indefinite, or cancellation would leave a
            relative error above 1e-8. The estimator is then unchanged.
        """
        self._fitted_state.check_has_statistics("remove_samples")
        config = self._get_detector_config()
        batch = self._summarize_batch(X, sample_weight, config)
        with get_lock(self):
            self._stored_state = self._detector_state.remove_batch(batch, config, self.n_jobs)
        return self

    @insert_shared_docs
    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None, groups: Data = None) -> Data:
        """Fit the detector, and classify each training row by its held-out distance.

        Parameters
        ----------
        $detector_fit_parameters

        Returns
        -------
        labels : array of shape (...)
            -1 for an outlier and 1 for an inlier.
        """
        labels = self.fit(X, y, sample_weight, groups)._evaluate_detector(queries.get_training_labels, X)
        return self._apply_lookup(labels, X, self._detector_state.detector.label_held_out)

    def predict(self, X: Data) -> Data:
        """Classify each row as an inlier or an outlier.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        labels : array of shape (...)
            -1 for an outlier and 1 for an inlier.
        """
        return self._evaluate_detector(queries.get_labels, X)

    def mahalanobis(self, X: Data) -> Data:
        """Return the squared Mahalanobis distance of each row to `location_`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (...)
        """
        return self._evaluate_detector(queries.get_distances, X)

    def score_samples(self, X: Data) -> Data:
        """Return the negated squared Mahalanobis distance of each row.

        A row with a no-data value that the fit found scores at least about 1e12 lower.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        scores : array of shape (...)
            Lower scores are more anomalous.
        """
        return self._evaluate_detector(queries.get_scores, X)

    def decision_function(self, X: Data) -> Data:
        """Return `score_samples` minus `offset_`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        scores : array of shape (...)
            Negative for an outlier.
        """
        return self._evaluate_detector(queries.get_decision, X)

    def p_values(self, X: Data, *, training: bool = False) -> Data:
        """Return the probability that an in-distribution row has at least the observed distance.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows, not on a GPU.
        training : bool, default=False
            Whether X contains training rows. Their distances are biased low, so held-out distances are used instead.

        Returns
        -------
        p_values : array of shape (...)
            Below `contamination` for the rows that `predict` flags, or with `training` those that `fit_predict` flags.
        """
        if dispatch.is_on_gpu(X):
            raise TypeError("p_values runs on the CPU only, but X is on a GPU. Pass X as a NumPy array.")
        distances = self._evaluate_detector(queries.get_penalized_distances, X)
        if training:
            distances = self._convert_to_held_out_distances(distances, X)
        compute_p_values = functools.partial(self._detector_state.detector.compute_p_values, training=training)
        return elementwise.map_elements(compute_p_values, distances)

    def contributions(self, X: Data) -> Data:
        """Return the contribution of each feature to the squared distance.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        contributions : array of shape (..., d)
            They are nonnegative, invariant to column scales, and sum to `mahalanobis`.
        """
        return elementwise.square_elements(
            evaluate_query(self, queries.get_coordinates, self._detector_state.detector, X, "band")
        )

    @property
    def location_(self) -> Array:
        """The mean of the fitted Gaussian, of shape (d,)."""
        return np.copy(self._model.means[0])

    @property
    def covariance_(self) -> Array:
        """The covariance after shrinkage and before any repair, of shape (d, d)."""
        _ = self._model  # raises NotFittedError if a stream has too few rows so far
        return self._fitted_state.compute_class_covariances()[0]

    @property
    def offset_(self) -> float:
        """The negated squared distance above which a row is an outlier."""
        _ = self._model
        return -self._detector_state.detector.threshold

    @property
    def calibrated_(self) -> bool:
        """Whether the threshold was estimated from held-out distances.

        False for ``threshold="gaussian"``, after `fit_statistics`, and for fewer than 10 training rows.
        """
        _ = self._model
        return self._detector_state.detector.calibration is not None

    @property
    def _detector_state(self) -> DetectorState:
        return cast(DetectorState, self._fitted_state)

    def _summarize_batch(self, X: Data, sample_weight: Data, config: DetectorConfig) -> Summary:
        X, y, sample_weight, bands = self._read_batch(X, dispatch.build_single_class_labels(X), sample_weight)
        history = None if self._stored_state is None else self._detector_state.get_history()
        batch = call_with_jobs(self.n_jobs, summarize_batch, X, y, sample_weight, config, history)
        return batch._replace(statistics=batch.statistics._replace_bands(bands))

    def _build_config(self) -> DetectorConfig:
        method = RegularizedCovariance(shrinkage=self.shrinkage or 0.0, ridge=self.reg_param)
        return DetectorConfig(method, contamination=self.contamination, threshold=self.threshold)

    def _get_detector_config(self) -> DetectorConfig:
        return cast(DetectorConfig, self._get_validated_config())

    def _build_state_from_statistics(self, statistics: ClassStatistics, config: ModelConfig) -> FittedState:
        state = super()._build_state_from_statistics(statistics, config)
        return DetectorState(state.statistics, cast(DetectorConfig, config), self.n_jobs)

    def _finalize_fitted_state(self, state: FittedState) -> Self:
        assert isinstance(state, DetectorState)
        _ = state.detector  # raises ValueError if the statistics are insufficient
        return super()._finalize_fitted_state(state.drop_sample())

    def _convert_to_held_out_distances(self, distances: Data, X: Data) -> Data:
        """Return the held-out distances of the training rows `X`, given their in-sample `distances`."""
        distances = elementwise.map_elements(self._detector_state.detector.downdate.to_held_out_distances, distances)
        return self._apply_lookup(distances, X, np.asarray)

    def _apply_lookup(self, outputs: Data, X: Data, convert: Callable[[Array], Array]) -> Data:
        if (lookup := self._detector_state.detector.lookup) is None:
            return outputs
        if rasters.is_raster(X):
            return outputs.copy(data=apply_lookup(outputs.data, align_raster(self, X).read_pixels(), lookup, convert))
        return apply_lookup(outputs, X, lookup, convert)

    @suggest_nan_remedies
    def _evaluate_detector(self, get_query: Callable[[DetectorModel], Query], X: Data) -> Data:
        """Evaluate `get_query(detector)` on `X`, clipping any values whose squared distance would overflow."""
        detector = self._detector_state.detector
        evaluate = functools.partial(evaluate_query, self, get_query, detector)
        return evaluate_with_saturation(evaluate, self, get_query, detector, detector.model.factors, X)
