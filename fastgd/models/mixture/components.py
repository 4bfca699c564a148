"""The M step: the components' statistics and regularized covariances, from responsibilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.fitting.covariance.estimator import SampleSizeScope
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.regularized import ShrinkageTarget
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.scatter import (
    DenseScatter,
    LowRankScatter,
    Scatter,
    check_covariance_memory,
    compute_principal_vectors,
    is_low_rank_smaller,
)
from fastgd.models.mixture.responsibilities import Responsibilities, SortedRows, compute_segment_starts
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon

CovarianceType = Literal["full", "shared", "low_rank"]
_OVERSAMPLING = 6  # extra vectors in the subspace iteration
_POWER_ITERATION_COUNT = 3


class MixtureConfig(NamedTuple):
    """The hyperparameters of a mixture.

    A full covariance is (1 - pooling) S + pooling S_class + shrinkage T; the other types have no pooling. The target T
    is the identity times the mean pooled variance, or the diagonal of the pooled covariance.
    """

    component_count: int  # the maximum for each class
    covariance_type: CovarianceType
    target: ShrinkageTarget
    shrinkage: float
    pooling: float
    rank: int


@dataclass(eq=False)
class Components:
    """The sufficient statistics of all the components, sorted by class."""

    codes: Array  # (components,), the class of each
    weight_sums: Array
    means: Array
    magnitudes: Array
    scatter: Scatter  # one matrix for each component, their sum, or each component's leading principal vectors

    @classmethod
    def from_responsibilities(
        cls, rows: SortedRows, responsibilities: Responsibilities, config: MixtureConfig, scales: Array
    ) -> Components:
        """Accumulate the statistics that `config.covariance_type` needs. `scales` is the square root of the target."""
        responsibilities = responsibilities.drop_empty_components()
        row_indices, component_indices, weights, _, codes = responsibilities
        d = len(scales)
        is_shared = config.covariance_type == "shared"
        stores_residuals = is_shared and is_low_rank_smaller(len(row_indices), 1, d)
        matrix_count = len(codes) if config.covariance_type == "full" else int(is_shared and not stores_residuals)
        check_covariance_memory(matrix_count, d)
        weight_sums, reference_points, mean_offsets, magnitudes, matrices = linear_algebra.compute_indexed_sums(
            rows.X, row_indices, component_indices, weights, len(codes), matrix_count
        )
        means = reference_points + mean_offsets
        scatter: Scatter = DenseScatter(matrices)
        if stores_residuals:
            scatter = LowRankScatter.from_blocks(
                [(rows.X[row_indices] - means[component_indices]) * np.sqrt(weights)[:, None]]
            )
        elif config.covariance_type == "low_rank":
            scatter = _compute_leading_vectors(rows.X, responsibilities, means, scales, min(config.rank, d))
        return cls(codes, weight_sums, means, magnitudes, scatter)

    @cached_property
    def class_starts(self) -> Array:
        """The (K + 1,) offsets of each class's first component, ending with the component count."""
        return compute_segment_starts(self.codes)

    @cached_property
    def mixing_weights(self) -> Array:
        """The weight of each component within its class."""
        return self.weight_sums / np.bincount(self.codes, self.weight_sums)[self.codes]

    def compute_factors(self, config: MixtureConfig, scales: Array) -> Factorization:
        """Return the factorization of the component covariances, regularized by `config` with target `scales**2`.

        All factors have the same number of rows, so that EM can slice them by class.
        """
        return factorize_covariances(self._build_gaussians(config, scales))

    def compute_unshrunk_matrices(self, config: MixtureConfig) -> Array:
        """Return the (components or 1, d, d) covariances with the pooling of `config`. The scatter must be dense."""
        assert isinstance(self.scatter, DenseScatter)
        if config.covariance_type == "shared":
            return np.asarray(self.scatter.stack / self.weight_sums.sum())
        matrices: Array = self.scatter.stack * ((1 - config.pooling) / self.weight_sums)[:, None, None]
        if config.pooling:
            matrices += (config.pooling * self._class_covariances)[self.codes]
        return matrices

    def _build_gaussians(self, config: MixtureConfig, scales: Array) -> GaussianParameters:
        is_shared = len(self.scatter) < len(self.weight_sums)
        divisors = self.weight_sums.sum(keepdims=True) if is_shared else self.weight_sums
        weights = 1 / divisors
        covariances = Covariances(self.scatter, weights)
        if config.covariance_type == "full" and config.pooling:
            covariances = Covariances.from_matrices(self.compute_unshrunk_matrices(config))
        covariances.diagonal_loading = np.tile(config.shrinkage * scales**2, (len(weights), 1))
        fractions = divisors / divisors.sum()
        epsilon = get_machine_epsilon(FLOAT64)
        return GaussianParameters(
            self.means, covariances, SampleSizeScope.GIVEN, self.weight_sums, fractions, self.magnitudes, epsilon
        )

    @cached_property
    def _class_covariances(self) -> Array:
        """The (K, d, d) class covariances: the within-component plus the between-component covariance."""
        starts = self.class_starts[:-1]
        offsets = self.means - self.means[starts][self.codes]
        offsets -= np.add.reduceat(self.mixing_weights[:, None] * offsets, starts)[self.codes]
        matrices = np.add.reduceat(self.scatter.to_matrices(), starts)
        linear_algebra.add_outer_products(matrices, offsets * np.sqrt(self.weight_sums)[:, None], self.codes)
        return matrices / np.bincount(self.codes, self.weight_sums)[:, None, None]


def _compute_leading_vectors(
    X: Array, responsibilities: Responsibilities, means: Array, scales: Array, rank: int
) -> LowRankScatter:
    """Return `rank` principal vectors of each component's scatter in units of `scales`, by subspace iteration."""
    row_indices, component_indices, weights, _, _ = responsibilities
    component_count, d = means.shape
    entry_counts = np.bincount(component_indices)
    entry_starts = entry_counts.cumsum() - entry_counts
    entry_order = component_indices.argsort(kind="stable")
    component_order = entry_counts.argsort()  # batches of similar counts need little padding
    inverse_scales = 1 / np.where(scales > 0, scales, np.inf)
    # The initial basis is indexed by rows, whose order is canonical, so the order of the columns cannot matter.
    initial_basis = np.random.default_rng(0).standard_normal((entry_counts.max(), min(rank + _OVERSAMPLING, d)))
    vectors = np.zeros((component_count, rank, d))

    def decompose_batch(span: slice) -> None:
        batch = component_order[span]
        offsets = np.arange(entry_counts[batch].max())
        entries = entry_order[entry_starts[batch, None] + offsets % entry_counts[batch, None]]
        residuals = np.subtract(X[row_indices[entries]], means[batch, None])
        residuals *= np.sqrt(weights[entries] * (offsets < entry_counts[batch, None]))[:, :, None]
        residuals *= inverse_scales
        if len(offsets) > initial_basis.shape[1]:
            basis = initial_basis[: len(offsets)]
            for _ in range(_POWER_ITERATION_COUNT):
                basis = np.linalg.qr(residuals @ (basis.mT @ residuals).mT)[0]
            residuals = basis.mT @ residuals
        leading = compute_principal_vectors(residuals)[1][:, :rank]
        vectors[batch, : leading.shape[1]] = leading * scales

    linear_algebra.map_matrix_batches(decompose_batch, component_count, int(entry_counts.mean()) * d)
    return LowRankScatter(vectors.reshape(-1, d), np.repeat(np.arange(component_count), rank), component_count)
