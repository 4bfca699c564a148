"""Shrinkage of each class's correlation matrix by the intensity of Ledoit and Wolf (2004)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import (
    CovarianceEstimate,
    CovarianceEstimator,
    apply_ridge,
    compute_scatter_weights,
    map_classes,
)
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DenseScatter, LowRankScatter
from fastgd.scoring.regularization import compute_ledoit_wolf_shrinkage, select_if_less


class _ClassShrinkage(NamedTuple):
    intensity: float
    target: Array  # (d,), the diagonal of the shrinkage target, in units of scatter
    scatter: Array  # the (d, d) scatter matrix, or its (n_k, d) factor if the moments are low-rank


@dataclass(frozen=True)
class LedoitWolf(CovarianceEstimator):
    """The estimator for `shrinkage="auto"`. With `is_shared`, the shrunk class covariances are pooled."""

    is_shared: bool = False
    ridge: float = 0.0

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        assert data is not None
        weights = compute_scatter_weights(moments.weight_sums, ddof, self.is_shared)

        def shrink_class(k: int, X: Array, row_indices: Array) -> _ClassShrinkage:
            sample_weights = None if data.weights is None else data.weights[row_indices]
            residuals = moments.compute_residuals(X[row_indices], k, sample_weights)
            return self._compute_shrinkage(moments, k, residuals, sample_weights)

        intensities = np.empty(len(moments.weight_sums))
        diagonal_loading = np.empty(moments.means.shape)
        pools_matrices = self.is_shared and isinstance(moments.scatter, DenseScatter)
        pooled_matrix = np.zeros((moments.feature_count, moments.feature_count) if pools_matrices else 0)
        factor_blocks = []
        for k, shrinkage in enumerate(map_classes(shrink_class, data, parallel=True)):
            intensities[k] = shrinkage.intensity
            diagonal_loading[k] = shrinkage.target
            if pools_matrices:
                pooled_matrix += (1 - shrinkage.intensity) * shrinkage.scatter
            elif self.is_shared:
                factor_blocks.append(np.sqrt(1 - shrinkage.intensity) * shrinkage.scatter)
        diagonal_loading *= (intensities * weights)[:, None]
        if self.is_shared:
            scatter = (
                DenseScatter(pooled_matrix[None])
                if pools_matrices
                else LowRankScatter.from_blocks([np.concatenate(factor_blocks)])
            )
            covariances = Covariances(scatter, weights, diagonal_loading.sum(axis=0)[None])
        else:
            covariances = Covariances(moments.scatter, (1 - intensities) * weights, diagonal_loading)
        return CovarianceEstimate(apply_ridge(covariances, self.ridge), shrinkages=intensities)

    def _compute_shrinkage(
        self, moments: Moments, k: int, residuals: Array, sample_weights: Array | None
    ) -> _ClassShrinkage:
        """Return the shrinkage of class `k`, whose (n_k, d) `residuals` are scaled by sqrt(`sample_weights`)."""
        d = moments.feature_count
        sums_of_squares = np.einsum("ij,ij->j", residuals, residuals)
        mean_variance = np.count_nonzero(sums_of_squares) / d
        sums_of_squares[sums_of_squares == 0] = moments.weight_sums[k]
        is_low_rank = isinstance(moments.scatter, LowRankScatter)
        # `standardized` has the same nonzero eigenvalues as the correlation matrix.
        if is_low_rank and len(residuals) < d:
            standardized = (residuals / sums_of_squares) @ residuals.T
        else:
            stored = moments.scatter
            matrix = (
                stored.stack[k] if isinstance(stored, DenseScatter) and not self.is_shared else residuals.T @ residuals
            )
            standardized = matrix / sums_of_squares
        squared_norm = np.einsum("ij,ji->", standardized, standardized)
        fourth_powers = np.einsum("ij,ij,j->i", residuals, residuals, 1 / sums_of_squares) ** 2
        if sample_weights is not None:  # normalized so that they sum to the sample count
            fourth_powers /= sample_weights * (moments.sample_counts[k] / moments.weight_sums[k])
        intensity = compute_ledoit_wolf_shrinkage(
            squared_norm, d * mean_variance**2, fourth_powers.sum(), moments.sample_counts[k], select_if_less
        )
        return _ClassShrinkage(intensity, mean_variance * sums_of_squares, residuals if is_low_rank else matrix)
