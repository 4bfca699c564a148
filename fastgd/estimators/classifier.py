"""The base class of the classifiers: `fit` for each input type, and the methods that every classifier has."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators import queries
from fastgd.estimators.accuracy import compute_accuracy
from fastgd.estimators.error_hints import append_nan_remedies, suggest_nan_remedies
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.prediction import evaluate_query
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.fitting.moments.nodata import check_incomplete_rows
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.float32_fit import fit_in_float32
from fastgd.models.gaussian.robust_statistics import compute_robust_statistics
from fastgd.models.missing.expected_moments import estimate_expected_moments, has_missing_values
from fastgd.models.positions.small_tables import fit_small_table
from fastgd.scoring.queries import Query, ScoreQuery
from fastgd.validation import rasters
from fastgd.validation.bands import NO_BANDS
from fastgd.validation.decision_parameters import check_top_k
from fastgd.validation.rows import MissingValueError, Rows, build_marginalization_error


class Discriminant(ClassifierMixin, Estimator):
    """A classifier that is built from class statistics."""

    @suggest_nan_remedies
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit the classifier. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Training rows: an array, a data frame, an image, a raster, a Dask array or a GPU array.
        y : array-like of shape (n,) or (...)
            Class labels. Rows that are masked in X or y are skipped.
        sample_weight : array-like with the shape of y, default=None
            Frequency weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_validated_config()
        if not dispatch.is_lazy(X):
            data = call_with_jobs(self.n_jobs, TrainingData.from_inputs, X, y, sample_weight, self._allows_nan)
            return self._finalize_fitted_state(call_with_jobs(self.n_jobs, self._build_state, data, config))
        self._check_streamable("a fit to a Dask array")
        bands = rasters.get_band_schema(X)
        X, y, sample_weight = dispatch.unwrap_training_data(X, y, sample_weight, self._allows_nan)
        statistics = self._compute_statistics(X, y, sample_weight, config, "a fit to a Dask array")
        return self._finalize_fitted_state(self._build_state_from_statistics(statistics._replace_bands(bands), config))

    def predict(self, X: Data) -> Data:
        """Return the predicted class of each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows. Masked rows give masked outputs.

        Returns
        -------
        labels : array of shape (...)
            Class labels, in the dtype of the training labels.
        """
        return self._evaluate_model(queries.get_labels, X)

    def predict_top_k(self, X: Data, k: int) -> Data:
        """Return the `k` classes with the highest scores for each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        k : int
            The number of classes to return, from 1 to K.

        Returns
        -------
        labels : array of shape (..., k)
            Class labels, by decreasing score. Ties follow the order of `classes_`.
        """
        return self._evaluate_top_k_query(queries.get_top_labels, X, k)

    def decision_function(self, X: Data) -> Data:
        """Return the decision score of each class for each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        scores : array of shape (..., K), or (...) if K is 2
            For a Gaussian model, the log posteriors up to a constant in each row. With two classes, the second
            class's score minus the first's.
        """
        return self._evaluate_model(queries.get_decision, X)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the accuracy of `predict`.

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
        predictions, labels = _predict_for_scoring(self, X)
        return call_with_jobs(self.n_jobs, compute_accuracy, X, predictions, y, sample_weight, labels)

    # MNE batches the scoring of its sliding and generalizing estimators only if `score` has this qualified name, by
    # which it recognizes standard accuracy. On the unmasked arrays that MNE passes, the two methods are equivalent.
    score.__qualname__ = ClassifierMixin.score.__qualname__

    @property
    def classes_(self) -> Array:
        """The sorted class labels, of shape (K,). Read-only, since they are part of the model."""
        state = self._fitted_state
        return np.copy(state.model.classes if state.statistics is None else state.statistics._classes)

    def _evaluate_model(self, get_query: Callable[[Any], Query], X: Data, output_dimension: str = "class") -> Data:
        """Evaluate `get_query(model)` on `X`, using the marginal model if `missing` is "marginalize"."""
        state = self._fitted_state
        model = state.marginal_model if self.missing == "marginalize" else state.cached_model
        if model is None:
            is_posterior = getattr(get_query, "func", get_query) in queries.POSTERIOR_QUERIES
            model = state.classifier if is_posterior else state.model
        try:  # `suggest_nan_remedies` would add measurable overhead to a one-row prediction
            return evaluate_query(self, get_query, model, X, output_dimension)
        except MissingValueError as error:
            append_nan_remedies(error, self, X)
            raise

    def _evaluate_top_k_query(self, get_query: Callable[..., Query], X: Data, k: int) -> Data:
        state = self._fitted_state
        k = check_top_k(k, (state.cached_model or state.classifier).classes)
        return self._evaluate_model(functools.partial(get_query, k=k), X, "rank")

    def _build_state(self, data: TrainingData, config: ModelConfig) -> FittedState:
        """Return the fitted state for `data`, which is in memory or on a GPU."""
        is_in_memory = isinstance(data.table, Rows)
        if not is_in_memory:
            self._check_streamable("a fit on a GPU")
        if is_in_memory and self._allows_nan and has_missing_values(data):
            state = self._build_state_from_incomplete_rows(data, config)
        else:
            try:
                state = self._build_state_from_rows(data, config)
            except MissingValueError:
                if self._allows_nan and not is_in_memory:
                    raise build_marginalization_error("on a GPU") from None
                raise
            assert state.statistics is not None
            state.statistics._check_nodata(self.nodata)
        if data.bands is not NO_BANDS and state.statistics is not None:
            state.statistics = state.statistics._replace_bands(data.bands)
        return state

    def _build_state_from_incomplete_rows(self, data: TrainingData, config: ModelConfig) -> FittedState:
        if option := self._get_row_dependent_option():
            raise build_marginalization_error(f"in a fit with {option}")
        if self.nodata is not None:
            check_incomplete_rows(data)
        statistics = ClassStatistics._from_parts(estimate_expected_moments(data, config), data.classes, data.names)
        return FittedState(statistics, config, self.n_jobs)

    def _build_state_from_rows(self, data: TrainingData, config: ModelConfig) -> FittedState:
        if self.robust:
            statistics, estimate, support = compute_robust_statistics(data, config)
            return FittedState(statistics, config, self.n_jobs, estimate, support=support)
        if result := fit_small_table(data, config, self.verbose) or fit_in_float32(data, config, bool(self.verbose)):
            moments, model = result
            return FittedState(
                ClassStatistics._from_parts(moments, data.classes, data.names), config, self.n_jobs, cached_model=model
            )
        diagonal = config.method.uses_diagonal_scatter(data.table.shape[1])
        statistics = ClassStatistics._from_training_data(data, config.method.is_shared, bool(self.verbose), diagonal)
        return FittedState(statistics, config, self.n_jobs)


def _predict_for_scoring(classifier: Discriminant, X: Data) -> tuple[Data, Array | None]:
    """Return `classifier.predict(X)` and None, or else indices and the labels that they select, which is faster."""
    if type(classifier).predict is Discriminant.predict and not classifier._allows_nan and not rasters.is_raster(X):
        query = getattr(classifier._fitted_state.cached_model, "labels", None)
        if type(query) is ScoreQuery and query.labels is not None and query.labels.dtype.kind not in "biu":
            return classifier._evaluate_model(queries.get_label_indices, X), query.labels
    return classifier.predict(X), None
