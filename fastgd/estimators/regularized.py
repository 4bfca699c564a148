"""Regularized discriminant analysis, which interpolates between QDA and LDA."""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import (
    GAUSSIAN_CONSTRAINTS,
    MISSING_CONSTRAINT,
    POSITIVE_REAL,
    SINGULAR_CONSTRAINT,
    UNIT_INTERVAL,
    MissingPolicy,
)
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.private import Interval, StrOptions
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.fitting.covariance.regularized import RegularizedCovariance, ShrinkageTarget
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.models.config import ModelConfig
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class RegularizedDiscriminantAnalysis(IncrementalDiscriminant, GaussianDiscriminant):
    """Discriminant analysis with covariances that are shrunk toward the pooled one and a target (RDA).

    Class k has the covariance ``(1 - shrinkage) * A + shrinkage * T``, where ``A = (1 - pooling) * S_k + pooling * S``
    and S is the pooled covariance. With ``ddof=1`` this is ``rda`` in R's klaR, whose lambda is `pooling` and whose
    gamma is `shrinkage`.

    Parameters
    ----------
    pooling : float in [0, 1], default=0
        The weight of the pooled covariance: 0 gives QDA and 1 gives LDA.
    shrinkage : float in [0, 1], default=0
        The weight of the target T.
    target : {"identity", "diagonal"}, default="identity"
        T is ``trace(A) / d`` times the identity, or the diagonal of A. "diagonal" is invariant to column scales, and
        with ``shrinkage=1`` gives diagonal QDA or LDA, in O(K d) operations per row.
    df : float, default=inf
        The degrees of freedom of Student's t distribution, whose heavier tails reduce the penalty for a distant row.
        Each covariance is then its scale matrix. The default gives Gaussian classes.
    temperature : float, default=1
        The divisor of the log scores. Values above 1 give less confident posteriors. Labels change only with `cost`.
    predictive : bool, default=False
        Whether to allow for the uncertainty of each class's estimates, so that a class with few rows is not
        underscored. Its mean is shrunk toward the mean of all class means, its covariance is widened by the variance
        of that mean, and a positive `pooling` is raised for it. `means_` and `covariance_` include these changes.
    $priors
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
    covariance_ : ndarray of shape (K, d, d)
        The class covariances, after pooling and shrinkage and before any repair.
    $support_
    $gaussian_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import RegularizedDiscriminantAnalysis
    >>> X, y = load_iris(return_X_y=True)
    >>> model = RegularizedDiscriminantAnalysis(pooling=0.5, shrinkage=0.1).fit(X, y)
    >>> model.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> model.covariance_.shape
    (3, 4, 4)
    """

    _parameter_constraints = {
        "pooling": [UNIT_INTERVAL],
        "shrinkage": [UNIT_INTERVAL],
        "target": [StrOptions({"identity", "diagonal"})],
        "df": [Interval(Real, 0, math.inf, closed="right")],
        "temperature": [POSITIVE_REAL],
        "predictive": ["boolean"],
        **SINGULAR_CONSTRAINT,
        "robust": ["boolean"],
        **MISSING_CONSTRAINT,
        **GAUSSIAN_CONSTRAINTS,
    }

    def __init__(
        self,
        pooling: float = 0.0,
        shrinkage: float = 0.0,
        target: ShrinkageTarget = "identity",
        *,
        df: float = math.inf,
        temperature: float = 1.0,
        predictive: bool = False,
        priors: Data = None,
        ddof: float = 0,
        singular: SingularPolicy = "floor",
        cost: Data = None,
        robust: bool = False,
        missing: MissingPolicy = "raise",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.pooling = pooling
        self.shrinkage = shrinkage
        self.target = target
        self.df = df
        self.temperature = temperature
        self.predictive = predictive
        self.priors = priors
        self.ddof = ddof
        self.singular = singular
        self.cost = cost
        self.robust = robust
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def covariance_(self) -> Array:
        """The class covariances after pooling and shrinkage and before any repair, of shape (K, d, d)."""
        covariances = np.array(self._fitted_state.compute_class_covariances())
        scales = self._model.variance_scales
        return covariances if scales is None else covariances * scales[:, None, None]

    def _build_config(self) -> ModelConfig:
        method_type = PredictiveCovariance if self.predictive else RegularizedCovariance
        method = method_type(self.pooling, self.shrinkage, self.target)
        return replace(
            super()._build_config(), method=method, singular=self.singular, df=self.df, temperature=self.temperature
        )
