"""Sample covariances with fixed amounts of pooling, shrinkage and ridge regularization (Friedman 1989)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import (
    CovarianceEstimate,
    CovarianceEstimator,
    SampleSizeScope,
    apply_ridge,
    compute_scatter_weights,
)
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData

ShrinkageTarget = Literal["identity", "diagonal"]


@dataclass(frozen=True)
class RegularizedCovariance(CovarianceEstimator):
    """A = (1 - pooling) S_k + pooling S; then (1 - shrinkage) A + shrinkage T; then (1 - ridge) A + ridge I.

    S_k is the sample covariance of class k, S the pooled covariance and T the shrinkage `target`.
    """

    pooling: float = 0.0
    shrinkage: float = 0.0
    target: ShrinkageTarget = "identity"
    ridge: float = 0.0

    @property
    def is_shared(self) -> bool:
        return self.pooling == 1

    @property
    def is_unregularized(self) -> bool:
        return self.pooling in (0, 1) and not self.shrinkage and not self.ridge

    @property
    def is_diagonal(self) -> bool:
        return self.shrinkage == 1 and self.target == "diagonal"

    @property
    def adds_ridge(self) -> bool:
        return bool(self.ridge or (self.shrinkage and self.target == "identity"))

    @property
    def sample_size_scope(self) -> SampleSizeScope:
        return SampleSizeScope.POOLED if self.pooling else SampleSizeScope.CLASS

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        return CovarianceEstimate(self.shrink_covariances(self.pool_covariances(moments, ddof)))

    def pool_covariances(self, moments: Moments, ddof: float) -> Covariances:
        """Return (1 - pooling) S_k + pooling S for each class, or only S if `pooling` is 1."""
        if moments.pooled and not self.is_shared:
            raise ValueError(
                f"The statistics have pooled=True, but a model with pooling={self.pooling:g} needs a scatter matrix "
                "for each class. Compute them with pooled=False, or refit on the training rows."
            )
        scatter = moments.scatter
        if not self.pooling:
            return Covariances(scatter, compute_scatter_weights(moments.weight_sums, ddof, shared=False))
        pooled_scatter = scatter if self.is_shared and len(scatter) == 1 else scatter.sum_groups(np.ones(len(scatter)))
        pooled_weight = compute_scatter_weights(moments.pooled_weight_sums, ddof, shared=True)
        if self.is_shared:
            return Covariances(pooled_scatter, pooled_weight)
        poolings = self.compute_class_poolings(moments)
        class_weights = (1 - poolings) * compute_scatter_weights(moments.weight_sums, ddof, shared=False)
        pooled_weights = poolings * pooled_weight
        return Covariances(scatter, class_weights, pooled_scatter=pooled_scatter, pooled_weights=pooled_weights)

    def compute_class_poolings(self, moments: Moments) -> Array:
        """Return the weight of the pooled covariance in each class of `moments`, with shape (K,)."""
        return np.full(len(moments.weight_sums), self.pooling)

    def shrink_covariances(self, covariances: Covariances) -> Covariances:
        """Return `covariances` with `shrinkage` and then `ridge` applied."""
        if self.shrinkage:
            variances = covariances.variances
            target = variances if self.target == "diagonal" else variances.mean(axis=1, keepdims=True)
            diagonal_loading = self.shrinkage * np.broadcast_to(target, variances.shape)
            if self.shrinkage == 1:
                covariances = Covariances.from_variances(diagonal_loading)
            else:
                covariances = covariances.scale_and_load(1 - self.shrinkage, diagonal_loading)
        return apply_ridge(covariances, self.ridge)
