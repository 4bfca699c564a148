"""Linear discriminant analysis, and Fisher's projection."""

import functools
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastgd.arrays import Array, Data
from fastgd.estimators import queries
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.hyperparameters import POSITIVE_INTEGER, MissingPolicy
from fastgd.estimators.sklearn_compatible import SKLEARN_CONSTRAINTS, SklearnCompatibleDiscriminant
from fastgd.estimators.state import FittedState
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.linear import compute_between_scatter
from fastgd.models.gaussian.model import GaussianModel
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class LinearDiscriminantAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, SklearnCompatibleDiscriminant):
    """The Bayes classifier for Gaussian classes with one covariance, pooled by class size (LDA).

    `transform` is Fisher's projection onto the solutions of ``S_b v = eigenvalue * S_w v``, by decreasing eigenvalue.
    Each component has unit within-class variance. Its sign makes the first nonzero projected class mean negative.

    Parameters
    ----------
    $solver
    $shrinkage
    $priors
    n_components : int, default=None
        The number of columns of `transform`. The default and the maximum are ``min(K - 1, d)``.
    store_covariance : bool, default=False
        Define the attribute `covariance_` even if `solver` is "svd".
    $tol
    $covariance_estimator
    rank : int, default=None
        Predict from the first `rank` discriminant coordinates only, as ``dimen`` does in R's MASS. Distances and
        densities still use every direction.
    $ddof
    $singular
    $cost
    $robust
    $missing
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    coef_ : ndarray of shape (K, d), or (1, d) if K is 2
        The coefficients of the decision function.
    intercept_ : ndarray of shape (K,), or (1,) if K is 2
        The intercepts of the decision function.
    covariance_ : ndarray of shape (d, d)
        The pooled covariance, after shrinkage and before any repair.
    xbar_ : ndarray of shape (d,)
        The prior-weighted mean of the class means.
    scalings_ : ndarray of shape (d, min(K - 1, d))
        The discriminant directions, in columns.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The fraction of the between-class variance along each component.
    eigenvalues_ : ndarray of shape (n_components,)
        The ratio of between-class to within-class scatter along each component.
    canonical_correlations_ : ndarray of shape (n_components,)
        The correlation of each component with the class indicators.
    wilks_lambda_ : float
        Wilks' lambda of the training rows.
    within_scatter_ : ndarray of shape (d, d)
        The within-class scatter matrix, S_w.
    between_scatter_ : ndarray of shape (d, d)
        The between-class scatter matrix, S_b.
    shrinkage_ : float or ndarray of shape (K,)
        The shrinkage intensity. With ``shrinkage="auto"``, one value per class.
    $support_
    $gaussian_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import LinearDiscriminantAnalysis
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LinearDiscriminantAnalysis().fit(X, y)
    >>> model.score(X, y)
    0.98
    >>> model.transform(X).shape
    (150, 2)
    >>> model.explained_variance_ratio_.round(3)
    array([0.991, 0.009])
    """

    _parameter_constraints = {
        **SKLEARN_CONSTRAINTS,
        "rank": [POSITIVE_INTEGER, None],
        "n_components": [POSITIVE_INTEGER, None],
    }

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Data = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float | None = None,
        covariance_estimator: Any = None,
        *,
        rank: int | None = None,
        ddof: float = 0,
        singular: SingularPolicy = "floor",
        cost: Data = None,
        robust: bool = False,
        missing: MissingPolicy = "raise",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator
        self.rank = rank
        self.ddof = ddof
        self.singular = singular
        self.cost = cost
        self.robust = robust
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    def transform(self, X: Data) -> Data:
        """Project each row onto the discriminant directions.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        coordinates : array of shape (..., n_components)
            Centered on `xbar_`.
        """
        get_query = functools.partial(queries.get_projection, component_count=self._n_features_out)
        return self._evaluate_model(get_query, X, "component")

    @property
    def covariance_(self) -> Array:
        """The pooled (d, d) covariance, after shrinkage and before any repair."""
        if self.solver == "svd" and not self.store_covariance:
            raise AttributeError("covariance_ needs store_covariance=True.")
        return self._fitted_state.compute_class_covariances()[0]

    @property
    def coef_(self) -> Array:
        """The coefficients of `decision_function`, of shape (K, d), or (1, d) if K is 2.

        On collinear features, this is the standardized minimum-norm solution.
        """
        return np.array(self._model.hyperplanes[0], self._fitted_state.dtype)

    @property
    def intercept_(self) -> Array:
        """The intercepts of `decision_function`, of shape (K,), or (1,) if K is 2."""
        return np.array(self._model.hyperplanes[1], self._fitted_state.dtype)

    @property
    def xbar_(self) -> Array:
        """The origin of the projection, of shape (d,): the prior-weighted mean of the class means."""
        return np.copy(self._model.projection.center)

    @property
    def scalings_(self) -> Array:
        """The discriminant directions in columns, of shape (d, min(K - 1, d))."""
        return np.asarray(self._model.projection.scalings)

    @property
    def explained_variance_ratio_(self) -> Array:
        """The fraction of the between-class variance along each component, of shape (n_components,)."""
        return np.asarray(self._model.projection.variance_ratios[: self._n_features_out])

    @property
    def eigenvalues_(self) -> Array:
        """The ratio of between-class to within-class scatter along each component, of shape (n_components,)."""
        return np.copy(self._model.projection.eigenvalues[: self._n_features_out])

    @property
    def canonical_correlations_(self) -> Array:
        """Each component's correlation with the class indicators, of shape (n_components,). It ignores `priors`."""
        return np.asarray(self._model.sample_projection.canonical_correlations[: self._n_features_out])

    @property
    def wilks_lambda_(self) -> float:
        """Wilks' lambda of the training rows, ``det(S_w) / det(S_w + S_b)``. It ignores `priors`."""
        return float(self._model.sample_projection.wilks_lambda)

    @property
    def within_scatter_(self) -> Array:
        """The within-class scatter matrix S_w, summed over the rows, of shape (d, d)."""
        return self.statistics_.scatter

    @property
    def between_scatter_(self) -> Array:
        """The between-class scatter matrix S_b, of shape (d, d). Each class has the weight n times its prior."""
        return compute_between_scatter(self._model.means, self._model.priors, self.statistics_.counts.sum())

    @property
    def _n_features_out(self) -> int:
        return _get_component_count(self._model, self._fitted_state.config)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _build_config(self) -> ModelConfig:
        if self.rank is not None and self._allows_nan:
            raise ValueError(f'rank={self.rank} cannot be combined with missing="marginalize". Set rank=None.')
        method = self._build_covariance_method(shared=True, ridge=0.0)
        return replace(super()._build_config(), method=method, components=self.n_components, rank=self.rank)

    def _finalize_fitted_state(self, state: FittedState) -> Self:
        _get_component_count(state.model, state.config)
        return super()._finalize_fitted_state(state)


def _get_component_count(model: GaussianModel, config: ModelConfig) -> int:
    """Return the number of columns of `transform`. Raise ValueError if `n_components` exceeds the maximum."""
    max_count = min(len(model.classes) - 1, model.means.shape[1])
    if config.components is not None and config.components > max_count:
        raise ValueError(
            f"n_components cannot be larger than min(n_features, n_classes - 1) = {max_count}. Got {config.components}."
        )
    return config.components or max_count
