"""A meta-classifier that rejects rows of unknown classes."""

import functools
import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array, Data
from fastgd.backends import elementwise
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators import queries
from fastgd.estimators.accuracy import select_unmasked_rows
from fastgd.estimators.band_alignment import BandAligner
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.meta_estimators import get_final_estimator, transform_for_final_estimator
from fastgd.estimators.prediction import evaluate_query
from fastgd.estimators.private import HasMethods, Interval, SampleWeightRequestMixin, validate_parameter_constraints
from fastgd.estimators.rejection_folds import FoldFitter
from fastgd.estimators.saturated_queries import evaluate_with_saturation
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.missing.scaled_distances import DistanceScaling, ScaledDistance
from fastgd.models.selection.rejection import calibrate_rejection
from fastgd.models.selection.rejection_distances import compute_nearest_distance

_DEFAULT_FOLD_COUNT = 10


@insert_shared_docs
class RejectingClassifier(SampleWeightRequestMixin, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier that rejects rows whose distance to every class exceeds a threshold (open-set recognition).

    The threshold is a quantile of held-out distances, so it makes no distributional assumption. A model that is fitted
    to fewer rows gives larger distances, so the distances of queries also come from a fold's model. The labels come
    from a fit to all the rows. A class whose prior is zero is treated as unknown.

    Parameters
    ----------
    estimator : estimator
        A classifier with `nearest_distance` or `mahalanobis`, a ``Pipeline`` that ends in one, or a scikit-learn
        search over one.
    rate : float in (0, 1), default=0.01
        The false rejection rate: the fraction of the known classes' rows to reject.
    unknown : label, default=None
        The prediction for a rejected row. With None, `predict` returns a masked array.
    cv : int, splitter or iterable of splits, default=10
        An integer gives folds that keep the duplicates of a row together, and also the rows of a group. Without
        groups, its remaining folds are skipped once ``max(400 / rate, 30_000)`` distinct rows have been tested.
    per_class : bool, default=False
        Use one threshold per class, so that `rate` bounds each class and not only their total. A row is then accepted
        if it is within the threshold of any class. `estimator` needs `mahalanobis`.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
        The sorted class labels.
    estimator_ : estimator
        The clone that was fitted to all the rows.
    distance_estimator_ : estimator
        The clone of the first fold, which computes the distances. It has every class.
    threshold_ : float
        A row is rejected if its `nearest_distance` is larger.
    class_thresholds_ : ndarray of shape (K,)
        The maximum squared distance at which each class accepts a row without missing values.
    $feature_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import QuadraticDiscriminantAnalysis, RejectingClassifier
    >>> model = RejectingClassifier(QuadraticDiscriminantAnalysis(), rate=0.05, unknown=-1)
    >>> model = model.fit(*load_iris(return_X_y=True))
    >>> model.predict([[5.0, 3.4, 1.5, 0.2], [1.0, 9.0, 9.0, 0.1]])
    array([ 0, -1])
    """

    __metadata_request__fit = {"groups": True}
    _parameter_constraints = {
        "estimator": [HasMethods(["fit", "predict"])],
        "rate": [Interval(Real, 0, 1, closed="neither")],
        "cv": ["cv_object"],
        "per_class": ["boolean"],
    }
    _band_aligner: BandAligner | None = None  # set if a pipeline or a third-party estimator was fitted to a raster
    _scaling: DistanceScaling
    _scaled_distance: ScaledDistance | None  # None unless the distances come from one of fastgd's estimators

    def __init__(
        self, estimator: Any, rate: float = 0.01, unknown: Any = None, *, cv: Any = 10, per_class: bool = False
    ) -> None:
        self.estimator = estimator
        self.rate = rate
        self.unknown = unknown
        self.cv = cv
        self.per_class = per_class

    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit to all the rows, and once for each fold. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Training rows, in memory.
        y : array-like of shape (n,) or (...)
            Class labels.
        sample_weight : array-like with the shape of y, default=None
            Frequency weights.
        groups : array-like with the shape of y, default=None
            Rows of one group are held out together. Every wrapped estimator that takes `groups` receives them too.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        validate_parameter_constraints(self._parameter_constraints, self.get_params(deep=False), type(self).__name__)
        self._check_distance_methods()
        data = TrainingData.from_inputs(X, y, sample_weight, self.__sklearn_tags__().input_tags.allow_nan)
        self._check_unknown(data.classes)
        fitter = FoldFitter.from_inputs(self.estimator, X, data, groups, is_weighted=sample_weight is not None)
        estimator = fitter.fit_all_rows()
        if not hasattr(estimator, "classes_"):
            raise TypeError(f"estimator must be a classifier, but the fitted {estimator!r} has no classes_.")
        if len(estimator.classes_) < len(data.classes):
            raise ValueError(
                f"y has {len(data.classes)} labels, but {estimator!r} fitted {len(estimator.classes_)} classes. "
                "RejectingClassifier needs a class for every row, so drop any unlabeled rows."
            )
        cv = _DEFAULT_FOLD_COUNT if self.cv is None else self.cv
        n_jobs = getattr(get_final_estimator(estimator), "n_jobs", None)
        distance_estimator, held_out = call_with_jobs(
            n_jobs, fitter.compute_held_out_distances, estimator, cv, self.rate, self.per_class
        )
        threshold, scaling, min_rate = calibrate_rejection(held_out, self.rate)
        if min_rate > self.rate:  # too few rows for `rate`, so accept every training row
            threshold = max(threshold, fitter.compute_max_distance(distance_estimator, held_out.active_mask, scaling))
        band_aligner = fitter.record_bands(estimator, distance_estimator)
        if min_rate > 2 * self.rate:
            warnings.warn(
                f"X has too few rows for rate={self.rate:g}: about {min_rate:.2g} of the in-distribution rows will be "
                "rejected.",
                stacklevel=2,
            )
        return self._set_fitted_state(estimator, distance_estimator, threshold, scaling, band_aligner)

    def predict(self, X: Data) -> Data:
        """Return the predicted class of each row, unless its `nearest_distance` exceeds `threshold_`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        labels : array of shape (...)
            A rejected row has the label `unknown`, or is masked if that is None.
        """
        rejected_mask = self.nearest_distance(X) > self.threshold_
        self._check_unknown(self.classes_)
        return elementwise.apply_rejection(self._predict_labels(X), rejected_mask, self.classes_, self.unknown)

    def nearest_distance(self, X: Data) -> Data:
        """Return the squared distances that are compared with `threshold_`.

        With `per_class`, the distance to class k is first multiplied by ``threshold_ / class_thresholds_[k]``. The
        distance of a row with missing values is scaled to that of a complete row at the same quantile. Values
        whose distance would overflow are clipped, so that their rows are rejected.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (...)
        """
        check_is_fitted(self)
        final_estimator = get_final_estimator(self.distance_estimator_)
        X = transform_for_final_estimator(self.distance_estimator_, self._align_query(X))
        compute_distances = functools.partial(compute_nearest_distance, final_estimator, scaling=self._scaling)
        if self._scaled_distance is None:
            return compute_distances(X)
        get_query = functools.partial(queries.get_scaled_distance, allows_nan=final_estimator._allows_nan)
        if not self._scaling.is_identity:
            compute_distances = functools.partial(evaluate_query, final_estimator, get_query, self._scaled_distance)
        factors = final_estimator._model.factors
        return evaluate_with_saturation(
            compute_distances, final_estimator, get_query, self._scaled_distance, factors, X
        )

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Data) -> Data:
        """Return the posterior probabilities of `estimator_`, conditional on the row belonging to a known class.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        probabilities : array of shape (..., K)
        """
        check_is_fitted(self)
        return self.estimator_.predict_proba(self._align_query(X))

    @available_if(lambda self: hasattr(self.estimator, "predict_top_k"))
    def predict_top_k(self, X: Data, k: int, **options: Any) -> Data:
        """Return the `k` most probable classes under `estimator_`, without rejection.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        k : int
            The number of classes to return, from 1 to K.
        **options : dict
            Passed to ``estimator_.predict_top_k``, for example ``return_log_proba``.

        Returns
        -------
        labels : array of shape (..., k)
            Class labels, by decreasing probability.
        """
        check_is_fitted(self)
        return self.estimator_.predict_top_k(self._align_query(X), k, **options)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the accuracy. A rejection is correct only for a row whose label is `unknown`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Test rows.
        y : array-like of shape (...)
            True labels. Rows that are masked in X or y are skipped.
        sample_weight : array-like with the shape of y, default=None
            Row weights.

        Returns
        -------
        accuracy : float
            The weighted fraction of correct predictions.
        """
        distances, _, _ = select_unmasked_rows(X, self.nearest_distance(X), y, sample_weight)
        labels, y, weights = select_unmasked_rows(X, self._predict_labels(X), y, sample_weight)
        y = np.ravel(y)
        correct_mask = np.asarray(labels == y)
        rejected_mask = distances > self.threshold_
        correct_mask[rejected_mask] = y[rejected_mask].astype(object) == self.unknown
        return float(np.average(correct_mask, weights=weights))

    @property
    def classes_(self) -> Array:
        """The sorted class labels, of shape (K,)."""
        return np.asarray(self.estimator_.classes_)

    @property
    def class_thresholds_(self) -> Array:
        """The maximum squared distance at which each class accepts a row without missing values, of shape (K,).

        It is zero for a class whose prior is zero.
        """
        class_scales = self._scaling.class_scales
        return np.asarray(self.threshold_ * (np.ones(len(self.classes_)) if class_scales is None else class_scales))

    @property
    def n_features_in_(self) -> int:
        """The number of features, d."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> Array:
        """The feature names, of shape (d,). Defined only if the columns of X have string labels."""
        return np.asarray((self._band_aligner or self.estimator_).feature_names_in_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = get_tags(get_final_estimator(self.estimator)).input_tags.allow_nan
        return tags

    def _set_fitted_state(
        self,
        estimator: Any,
        distance_estimator: Any,
        threshold: float,
        scaling: DistanceScaling,
        band_aligner: BandAligner | None = None,
    ) -> Self:
        """Store the fitted state atomically with respect to other threads and KeyboardInterrupt."""
        final_estimator = get_final_estimator(distance_estimator)
        is_gaussian = isinstance(final_estimator, GaussianDiscriminant)
        self.__dict__.update(
            estimator_=estimator,
            distance_estimator_=distance_estimator,
            threshold_=threshold,
            _scaling=scaling,
            _band_aligner=band_aligner,
            _scaled_distance=ScaledDistance(final_estimator._fitted_state.marginal_model, scaling)
            if is_gaussian
            else None,
        )
        return self

    def _align_query(self, X: Data) -> Data:
        return X if self._band_aligner is None else self._band_aligner.align_query(X)

    def _predict_labels(self, X: Data) -> Data:
        """Return the labels that `estimator_` predicts for `X`, clipping values whose scores would overflow."""
        X = self._align_query(X)
        final_estimator = get_final_estimator(self.estimator_)
        if not isinstance(final_estimator, GaussianDiscriminant):
            return self.estimator_.predict(X)
        state = final_estimator._fitted_state
        model = state.marginal_model if final_estimator._allows_nan else state.model
        X = transform_for_final_estimator(self.estimator_, X)
        factors = final_estimator._model.factors
        return evaluate_with_saturation(final_estimator.predict, final_estimator, queries.get_labels, model, factors, X)

    def _check_distance_methods(self) -> None:
        final_estimator = get_final_estimator(self.estimator)
        names = ["mahalanobis"] if self.per_class else ["nearest_distance", "mahalanobis"]
        if not any(hasattr(final_estimator, name) for name in names):
            raise TypeError(
                f"With per_class={self.per_class}, estimator needs the method {' or '.join(names)}. "
                f"Got {final_estimator!r}."
            )

    def _check_unknown(self, classes: Array) -> None:
        if np.ndim(self.unknown) or (self.unknown is not None and self.unknown in classes.tolist()):
            raise ValueError(f"unknown must be a scalar label that no class has. Got {self.unknown!r}.")
