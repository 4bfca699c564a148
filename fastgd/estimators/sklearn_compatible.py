"""The scikit-learn options that QDA and LDA share, and their construction from known parameters."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import to_host
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import (
    GAUSSIAN_CONSTRAINTS,
    MISSING_CONSTRAINT,
    NONNEGATIVE_REAL,
    SINGULAR_CONSTRAINT,
    UNIT_INTERVAL,
    Constraints,
)
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.private import HasMethods, StrOptions
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.estimator import CovarianceEstimator
from fastgd.fitting.covariance.external import ExternalCovariance, check_known_parameters
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.gaussian.known_parameters import build_known_model
from fastgd.validation.gaussian_parameters import align_parameters, compute_label_order, reorder_classes

SKLEARN_CONSTRAINTS: Constraints = {
    "solver": [StrOptions({"svd", "lsqr", "eigen"})],
    "shrinkage": [StrOptions({"auto"}), UNIT_INTERVAL, None],
    "store_covariance": ["boolean"],
    "tol": [NONNEGATIVE_REAL, None],
    "covariance_estimator": [HasMethods("fit"), None],
    "robust": ["boolean"],
    **MISSING_CONSTRAINT,
    **SINGULAR_CONSTRAINT,
    **GAUSSIAN_CONSTRAINTS,
}


class SklearnCompatibleDiscriminant(IncrementalDiscriminant, GaussianDiscriminant):
    """A classifier with the covariance options of `sklearn.discriminant_analysis`."""

    shrinkage: float | str | None
    covariance_estimator: Any
    singular: SingularPolicy
    tol: float | None

    @classmethod
    def from_parameters(
        cls, means: Data, covariances: Data, priors: Data = None, classes: Data = None, **options: Any
    ) -> Self:
        """Create a fitted model from known means and covariances.

        Named columns are matched by name, and queries must then have the same names.

        Parameters
        ----------
        means : array-like of shape (K, d)
            The class means.
        covariances : array-like of shape (K, d, d) or (d, d)
            One covariance per class (QDA only), or one shared covariance.
        priors : array-like of shape (K,), default=None
            Class prior probabilities. None means equal priors.
        classes : array-like of shape (K,), default=None
            Class labels, by default 0 to K - 1. They are sorted, and `means`, `covariances`, `priors` and `cost`
            are reordered to match.
        **options : dict
            Other constructor arguments.

        Returns
        -------
        estimator : object
            A fitted estimator, without `statistics_`.
        """
        names, means, covariances = align_parameters(None, to_host(means), to_host(covariances))
        labels, order = compute_label_order(means, to_host(classes))
        means = reorder_classes(means, order, 2)
        covariances = reorder_classes(covariances, order, 3)
        priors = reorder_classes(to_host(priors), order, 1)
        cost = reorder_classes(to_host(options.pop("cost", None)), order, 2, (0, 1))
        estimator = cls(priors=priors, cost=cost, **options)
        config = estimator._get_validated_config()
        estimator._check_streamable("from_parameters")
        gaussians = check_known_parameters(means, covariances)
        if config.method.is_shared and len(gaussians.covariances) > 1:
            raise ValueError(f"covariances must be one shared (d, d) matrix for LDA. Got {np.shape(covariances)}.")
        model, estimate = call_with_jobs(estimator.n_jobs, build_known_model, gaussians, labels, config)
        state = FittedState(None, config, estimator.n_jobs, estimate, model)
        return estimator._finalize_fitted_state(state)._set_fitted_state(state, gaussians.means.shape[1], names)

    @property
    def shrinkage_(self) -> float | Array:
        """The shrinkage intensity. With ``shrinkage="auto"``, the Ledoit-Wolf value of each class, of shape (K,)."""
        state = self._fitted_state
        method = state.config.method
        if not isinstance(method, LedoitWolf):
            return method.shrinkage if isinstance(method, RegularizedCovariance) else 0.0
        state.check_has_statistics("shrinkage_")
        if state.estimate is None or state.estimate.shrinkages is None:
            raise AttributeError("shrinkage_ is unavailable, because the file of this model does not store it.")
        return state.estimate.shrinkages.copy()

    def _build_config(self) -> ModelConfig:
        return replace(super()._build_config(), singular=self.singular, tol=self.tol)

    def _build_covariance_method(self, shared: bool, ridge: float) -> CovarianceEstimator:
        if self.covariance_estimator is not None and self.shrinkage:
            raise ValueError(
                "covariance_estimator and shrinkage parameters are not None. Only one of the two can be set."
            )
        if self.covariance_estimator is not None:
            return ExternalCovariance(clone(self.covariance_estimator, safe=False), shared, ridge)
        if isinstance(self.shrinkage, str):
            return LedoitWolf(shared, ridge)
        return RegularizedCovariance(float(shared), self.shrinkage or 0.0, "identity", ridge)

    def _get_row_dependent_option(self) -> str | None:
        if self.covariance_estimator is not None:
            return "covariance_estimator"
        return 'shrinkage="auto"' if isinstance(self.shrinkage, str) else super()._get_row_dependent_option()

    def _build_state_from_rows(self, data: TrainingData, config: ModelConfig) -> FittedState:
        state = super()._build_state_from_rows(data, config)
        if state.estimate is None and not isinstance(config.method, RegularizedCovariance):
            check_sample_counts(state.moments, config)
            state.estimate = config.method.estimate_covariances(state.moments, data, config.ddof)
        return state
