"""The hyperparameters from which a model is built, given class statistics."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastgd.fitting.covariance.estimator import CovarianceEstimator
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.fitting.moments.accumulation import Moments
from fastgd.validation.nodata import NodataPolicy


@dataclass(frozen=True)
class ModelConfig:
    """The hyperparameters of a classifier. `DetectorConfig` extends them for the outlier detector."""

    method: CovarianceEstimator = field(default_factory=RegularizedCovariance)
    priors: Any = None
    cost: Any = None
    ddof: float = 0
    singular: SingularPolicy = "floor"
    tol: float | None = None
    determinant: bool = True  # whether the scores include the log determinant
    df: float = math.inf  # degrees of freedom of Student's t
    temperature: float = 1.0
    pairwise: bool = False  # Fisher's discriminant for each pair of classes, instead of one Gaussian model
    components: int | None = None  # the number of columns of Fisher's projection
    rank: int | None = None  # the number of discriminant directions that predictions use
    nodata: NodataPolicy = "auto"

    @property
    def has_automatic_shrinkage(self) -> bool:
        """Whether `method` is `LedoitWolf`, which estimates the shrinkage intensity from the rows."""
        return isinstance(self.method, LedoitWolf)

    @property
    def model_arguments(self) -> tuple[float, bool, float, float, int | None]:
        """The trailing positional arguments of `GaussianModel`."""
        return self.ddof, self.determinant, self.df, self.temperature, self.rank

    def check_class_count(self, moments: Moments) -> None:
        """Raise ValueError unless at least two classes of `moments` have positive weight."""
        if np.count_nonzero(moments.weight_sums) < 2:
            raise ValueError("The number of classes has to be greater than one; got 1 class with positive weight in y.")
