"""The Mahalanobis distance classifier."""

from dataclasses import replace
from typing import Literal

from fastgd.arrays import Data
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import (
    GAUSSIAN_CONSTRAINTS,
    MISSING_CONSTRAINT,
    SINGULAR_CONSTRAINT,
    MissingPolicy,
)
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.private import StrOptions
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.models.config import ModelConfig
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class MahalanobisClassifier(IncrementalDiscriminant, GaussianDiscriminant):
    """The classifier that minimizes the squared Mahalanobis distance minus twice the log prior.

    Some textbooks call this the LDF. It differs from LDA, since each class has its own covariance and the boundaries
    are quadratic. It differs from QDA, since it omits the log determinant and so favors classes of high variance.
    `decision_function` is half the LDF, and `predict_proba` is its softmax, not a calibrated posterior.

    Parameters
    ----------
    covariance : {"class", "pooled"}, default="class"
        One covariance per class, or one for all. "pooled" with ``priors="uniform"`` is the minimum-distance
        classifier of remote sensing.
    $priors
    $ddof
    $singular
    $cost
    $missing
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    $gaussian_attributes

    Examples
    --------
    >>> from fastgd import MahalanobisClassifier
    >>> model = MahalanobisClassifier().fit([[-1], [1], [6], [14]], ["narrow", "narrow", "wide", "wide"])
    >>> model.mahalanobis([[4]]).round(2)
    array([[16.  ,  2.25]])
    >>> model.predict([[4]]).tolist()
    ['wide']
    """

    _parameter_constraints = {
        "covariance": [StrOptions({"class", "pooled"})],
        **SINGULAR_CONSTRAINT,
        **MISSING_CONSTRAINT,
        **GAUSSIAN_CONSTRAINTS,
    }

    def __init__(
        self,
        covariance: Literal["class", "pooled"] = "class",
        *,
        priors: Data = None,
        ddof: float = 0,
        singular: SingularPolicy = "floor",
        cost: Data = None,
        missing: MissingPolicy = "raise",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.covariance = covariance
        self.priors = priors
        self.ddof = ddof
        self.singular = singular
        self.cost = cost
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _build_config(self) -> ModelConfig:
        method = RegularizedCovariance(float(self.covariance == "pooled"))
        return replace(super()._build_config(), method=method, singular=self.singular, determinant=False)
