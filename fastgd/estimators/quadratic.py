"""Quadratic discriminant analysis."""

from dataclasses import replace
from typing import Any

from fastgd.arrays import Array, Data
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.hyperparameters import UNIT_INTERVAL, MissingPolicy
from fastgd.estimators.sklearn_compatible import SKLEARN_CONSTRAINTS, SklearnCompatibleDiscriminant
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.models.config import ModelConfig
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class QuadraticDiscriminantAnalysis(SklearnCompatibleDiscriminant):
    """The Bayes classifier for Gaussian classes, each with its own covariance (QDA).

    With ``priors="uniform"`` and ``ddof=1`` this is the quadratic discriminant function (QDF): minus the squared
    distance, minus the log determinant. `decision_function` is half of that, plus the log prior.

    Parameters
    ----------
    $solver
    $shrinkage
    $priors
    $reg_param
    store_covariance : bool, default=False
        Define the attribute `covariance_`.
    $tol
    $covariance_estimator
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
    covariance_ : list of K ndarrays of shape (d, d)
        The class covariances, after shrinkage and before any repair. Defined only if `store_covariance` is True.
    scalings_ : list of K ndarrays
        The eigenvalues of each covariance after any repair, in decreasing order.
    rotations_ : list of K ndarrays
        The corresponding eigenvectors, in columns.
    shrinkage_ : float or ndarray of shape (K,)
        The shrinkage intensity. With ``shrinkage="auto"``, one value per class.
    $support_
    $gaussian_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import QuadraticDiscriminantAnalysis
    >>> X, y = load_iris(return_X_y=True)
    >>> model = QuadraticDiscriminantAnalysis().fit(X, y)
    >>> model.predict([[5.0, 3.4, 1.5, 0.2], [6.5, 3.0, 5.5, 2.0]])
    array([0, 2])
    >>> model.score(X, y)
    0.98
    """

    _parameter_constraints = {**SKLEARN_CONSTRAINTS, "reg_param": [UNIT_INTERVAL]}

    def __init__(
        self,
        *,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Data = None,
        reg_param: float = 0.0,
        store_covariance: bool = False,
        tol: float | None = None,
        covariance_estimator: Any = None,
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
        self.reg_param = reg_param
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator
        self.ddof = ddof
        self.singular = singular
        self.cost = cost
        self.robust = robust
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def covariance_(self) -> list[Array]:
        """Each class's (d, d) covariance, after shrinkage and before any repair. Needs ``store_covariance=True``."""
        if not self.store_covariance:
            raise AttributeError("covariance_ needs store_covariance=True.")
        return self._fitted_state.compute_class_covariances()

    @property
    def scalings_(self) -> list[Array]:
        """For each class, the eigenvalues of its covariance after any repair, in decreasing order."""
        return list(self._fitted_state.eigendecompositions[0])

    @property
    def rotations_(self) -> list[Array]:
        """For each class, the eigenvectors that correspond to `scalings_`, in the columns of a matrix with d rows."""
        return list(self._fitted_state.eigendecompositions[1])

    def _build_config(self) -> ModelConfig:
        method = self._build_covariance_method(shared=False, ridge=self.reg_param)
        return replace(super()._build_config(), method=method)
