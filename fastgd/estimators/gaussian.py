"""The methods and attributes of the classifiers that have a Gaussian density."""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators import queries
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.prediction import evaluate_query
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.sampling import draw_samples
from fastgd.validation.decision_parameters import check_priors


class GaussianDiscriminant(Discriminant):
    """A classifier with a prior and a density for each class."""

    priors: Data
    cost: Data
    ddof: float
    _model: GaussianModel

    def predict_proba(self, X: Data) -> Data:
        """Return the posterior probability of each class.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        probabilities : array of shape (..., K)
            In the order of `classes_`.
        """
        return self._evaluate_model(queries.get_probabilities, X)

    def predict_log_proba(self, X: Data) -> Data:
        """Return the log posterior probability of each class.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        log_probabilities : array of shape (..., K)
            They are not clipped, so they stay accurate where the probability underflows.
        """
        return self._evaluate_model(queries.get_log_probabilities, X)

    def predict_top_k(self, X: Data, k: int, *, return_log_proba: bool = False) -> Data:
        """Return the `k` most probable classes of each row, regardless of `cost`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        k : int
            The number of classes to return, from 1 to K.
        return_log_proba : bool, default=False
            Also return the log posterior probabilities of those classes.

        Returns
        -------
        labels : array of shape (..., k)
            Class labels, by decreasing probability. Ties follow the order of `classes_`.
        log_probabilities : array of shape (..., k)
            Normalized over all K classes. Returned only if `return_log_proba` is True.
        """
        labels = super().predict_top_k(X, k)
        return (
            (labels, self._evaluate_top_k_query(queries.get_top_log_probabilities, X, k))
            if return_log_proba
            else labels
        )

    def mahalanobis(self, X: Data) -> Data:
        """Return the squared Mahalanobis distance to each class mean.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (..., K)
            For a mixture, the squared distance to the nearest component of each class.
        """
        return self._evaluate_model(queries.get_distances, X)

    def score_samples(self, X: Data) -> Data:
        """Return the log density of each row under the prior-weighted mixture of all classes.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        log_density : array of shape (...)
        """
        return self._evaluate_model(queries.get_log_density, X)

    def nearest_distance(self, X: Data) -> Data:
        """Return the minimum over the classes of `mahalanobis`, an out-of-distribution score.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (...)
            Large for a row that belongs to no training class.
        """
        return self._evaluate_model(queries.get_nearest_distance, X)

    def relative_distance(self, X: Data) -> Data:
        """Return the relative Mahalanobis distance (Ren et al. 2021), an out-of-distribution score.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (...)
            `nearest_distance` minus the squared distance under one Gaussian that is fitted to all classes.
        """
        state = self._fitted_state
        if self._allows_nan:
            return evaluate_query(self, queries.get_scores, state.relative_marginal_model, X)
        return evaluate_query(self, queries.get_scores, state.relative_model, X)

    def p_values(self, X: Data) -> Data:
        """Return the probability that a new row of each class has at least the observed distance to that class.

        The null distribution is exact for Gaussian classes of any size. It holds for unregularized covariances, so
        those are used even where predictions use repaired ones. Reject a row if its largest p-value is small.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        p_values : array of shape (..., K)
            NaN for a singular class, which has no exact null distribution.

        Raises
        ------
        ValueError
            If no class has an exact null distribution, for example after shrinkage.
        """
        state = self._fitted_state
        if self._allows_nan:
            return evaluate_query(self, queries.get_p_values, state.unregularized_marginal_model, X)
        return evaluate_query(self, queries.get_p_values, state.unregularized_model, X)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Generate random rows from the fitted model.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.
        random_state : int, RandomState or None, default=None
            The source of randomness.

        Returns
        -------
        X : ndarray of shape (n_samples, d)
        y : ndarray of shape (n_samples,)
            The class of each row, drawn with the probabilities `priors_`.
        """
        if not (isinstance(n_samples, Integral) and n_samples > 0):
            raise ValueError(f"n_samples must be a positive integer. Got {n_samples!r}.")
        seed = check_random_state(random_state).randint(2**31)
        return call_with_jobs(self.n_jobs, draw_samples, self._fitted_state.model, n_samples, seed)

    def with_priors(self, priors: Data) -> Self:
        """Return a fitted copy with other priors, without refitting.

        Parameters
        ----------
        priors : array-like of shape (K,), dict, "uniform" or None
            As in the constructor.

        Returns
        -------
        estimator : object
            A copy that shares this model's covariance factors.
        """
        state = self._fitted_state
        model: GaussianModel = state.model
        priors = dispatch.to_host(priors)
        weight_sums = np.ones(len(model.classes)) if model.weight_sums is None else model.weight_sums
        new_model = model.with_priors(check_priors(priors, model.classes, weight_sums))
        estimator = copy.copy(self)
        estimator.priors = priors
        estimator._stored_state = replace(
            state, config=replace(state.config, priors=copy.deepcopy(priors)), cached_model=new_model
        )
        return estimator

    @property
    def means_(self) -> Array:
        """The class means, of shape (K, d). NaN for a class that has no rows yet."""
        state = self._fitted_state
        if state.inference_metadata is not None or isinstance(state.config.method, PredictiveCovariance):
            model = self._model
            if len(model.means) > len(model.classes):
                state.check_has_statistics("means_ of a mixture")
            return np.where(model.nonempty_mask[:, None], model.means, np.nan)
        statistics = state.statistics
        if statistics is None or (state.estimate is not None and state.estimate.means is not None):
            return np.copy(self._model.means)
        return np.where(statistics.counts[:, None] > 0, statistics.means, np.nan)

    @property
    def priors_(self) -> Array:
        """The class prior probabilities, of shape (K,)."""
        return np.copy(self._model.priors)

    @property
    def ranks_(self) -> Array:
        """The rank of each class's covariance, of shape (K,). A rank below `n_directions_` means it was singular."""
        model = self._model
        return np.resize(model.factors.ranks, len(model.classes)) * model.nonempty_mask

    @property
    def repaired_(self) -> Array:
        """Whether each class's covariance was regularized for singularity or too few rows, of shape (K,)."""
        model = self._model
        return np.resize(model.factors.repaired, len(model.classes)) & model.nonempty_mask

    @property
    def n_directions_(self) -> int:
        """The number of features that are neither constant nor redundant."""
        return int(self._model.factors.direction_count)

    def _build_config(self) -> ModelConfig:
        # The arrays are copied, since a stream builds its model later and the caller may modify them before then.
        priors = copy.deepcopy(dispatch.to_host(self.priors))
        cost = copy.deepcopy(dispatch.to_host(self.cost))
        return ModelConfig(priors=priors, cost=cost, ddof=self.ddof)
