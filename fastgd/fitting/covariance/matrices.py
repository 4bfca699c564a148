"""Covariance matrices, one per class or one shared, stored as separate scatter, pooled and diagonal terms."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.scatter import DenseScatter, LowRankScatter, Scatter, check_covariance_memory


@dataclass(eq=False)
class Covariances:
    """G covariance matrices. Each is a weighted scatter, plus an optional pooled term and an optional diagonal."""

    scatter: Scatter
    weights: Array  # (G,), the coefficients of `scatter`
    diagonal_loading: Array | None = None  # (G, d), the diagonal loading
    pooled_scatter: Scatter | None = None  # one pooled scatter matrix
    pooled_weights: Array | None = None  # (G,), the coefficients of the pooled scatter

    @classmethod
    def from_matrices(cls, matrices: Array) -> Covariances:
        """Return the covariances that equal the (G, d, d) `matrices`."""
        return cls(DenseScatter(matrices), np.ones(len(matrices)))

    @classmethod
    def from_variances(cls, variances: Array) -> Covariances:
        """Return diagonal covariances with the (G, d) `variances`."""
        return cls(LowRankScatter.create_empty(*variances.shape), np.zeros(len(variances)), variances)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def feature_count(self) -> int:
        return self.scatter.feature_count

    @cached_property
    def variances(self) -> Array:
        """The diagonals, with shape (G, d)."""
        if self.diagonal_loading is not None and not self.max_row_count:
            return self.diagonal_loading
        variances = self.weights[:, None] * self.scatter.compute_diagonals()
        if self.pooled_scatter is not None and self.pooled_weights is not None:
            variances += self.pooled_weights[:, None] * self.pooled_scatter.compute_diagonals()
        return variances if self.diagonal_loading is None else variances + self.diagonal_loading

    @cached_property
    def row_counts(self) -> Array:
        """The number of rows in each low-rank factor, with shape (G,). A dense scatter counts as d rows."""
        return self.scatter.row_counts + (0 if self.pooled_scatter is None else self.pooled_scatter.max_row_count)

    @property
    def max_row_count(self) -> int:
        return self.scatter.max_row_count + (0 if self.pooled_scatter is None else self.pooled_scatter.max_row_count)

    def compute_scatter_factors(self, batch: slice) -> Array:
        """Return zero-padded factors V, where V'V is each covariance of `batch` without its diagonal loading.

        All scatter terms must be in low-rank form.
        """
        assert isinstance(self.scatter, LowRankScatter)
        factors = self.scatter.pad_blocks(batch, self.row_counts[batch].max())
        factors *= np.sqrt(self.weights[batch, None, None])
        if isinstance(self.pooled_scatter, LowRankScatter) and self.pooled_weights is not None:
            pooled_rows = factors[:, factors.shape[1] - self.pooled_scatter.max_row_count :]
            np.multiply(np.sqrt(self.pooled_weights[batch, None, None]), self.pooled_scatter.vectors, out=pooled_rows)
        return factors

    def to_matrices(self) -> Array:
        """Return the dense covariances as a new array of shape (G, d, d)."""
        check_covariance_memory(len(self), self.feature_count)
        matrices = self.scatter.to_matrices() * self.weights[:, None, None]
        if self.pooled_scatter is not None and self.pooled_weights is not None:
            (pooled_scatter,) = self.pooled_scatter.to_matrices()
            for matrix, pooled_weight in zip(matrices, self.pooled_weights, strict=True):
                matrix += pooled_weight * pooled_scatter
        if self.diagonal_loading is not None:
            np.einsum("gii->gi", matrices)[...] += self.diagonal_loading
        return matrices

    def compute_weighted_mean(self, fractions: Array) -> Covariances:
        """Return the mean of the covariances, weighted by the (G,) `fractions`. They must have no pooled term."""
        if len(self) == 1:
            return self
        assert self.pooled_scatter is None
        diagonal_loading = None if self.diagonal_loading is None else (fractions @ self.diagonal_loading)[None]
        return Covariances(self.scatter.sum_groups(fractions * self.weights), np.ones(1), diagonal_loading)

    def scale_and_load(self, multipliers: Array | float, diagonal_loading: Array | None = None) -> Covariances:
        """Return the covariances times `multipliers` (a scalar or (G,)), plus the (G, d) `diagonal_loading`."""
        if self.diagonal_loading is not None:
            scaled_loading = np.reshape(multipliers, (-1, 1)) * self.diagonal_loading
            diagonal_loading = scaled_loading if diagonal_loading is None else scaled_loading + diagonal_loading
        pooled_weights = None if self.pooled_weights is None else multipliers * self.pooled_weights
        return replace(
            self, weights=multipliers * self.weights, pooled_weights=pooled_weights, diagonal_loading=diagonal_loading
        )

    def add_pooled_term(self, coefficients: Array, pooled: Covariances) -> Covariances:
        """Return each covariance g plus `coefficients[g]` times `pooled`, a single diagonal or scatter term."""
        if not coefficients.any():
            return self
        if pooled.diagonal_loading is not None:
            return self.scale_and_load(1.0, coefficients[:, None] * pooled.diagonal_loading)
        assert self.pooled_scatter is None
        return replace(self, pooled_scatter=pooled.scatter, pooled_weights=coefficients * pooled.weights)

    def select_class(self, index: int) -> Covariances:
        """Return the covariance of class `index`, which is the shared covariance if G is 1."""
        return self.select_classes(np.array([index]))

    def select_classes(self, indices: Array) -> Covariances:
        """Return the covariances of the classes `indices`, or the shared covariance if G is 1."""
        if len(self) == 1:
            return self
        diagonal_loading = None if self.diagonal_loading is None else self.diagonal_loading[indices]
        pooled_weights = None if self.pooled_weights is None else self.pooled_weights[indices]
        scatter = self.scatter.take_groups(indices)
        return Covariances(scatter, self.weights[indices], diagonal_loading, self.pooled_scatter, pooled_weights)

    def project_onto(self, basis: Array) -> Covariances:
        """Return the covariances of `basis @ x`. They must have no diagonal loading, which would not stay diagonal."""
        assert self.diagonal_loading is None
        pooled_scatter = self.pooled_scatter and self.pooled_scatter.project_onto(basis)
        return replace(self, scatter=self.scatter.project_onto(basis), pooled_scatter=pooled_scatter)

    def select_columns(self, columns: Array) -> Covariances:
        """Return the submatrices for the indices `columns`."""
        diagonal_loading = None if self.diagonal_loading is None else self.diagonal_loading.take(columns, axis=1)
        pooled_scatter = self.pooled_scatter and self.pooled_scatter.select_columns(columns)
        return Covariances(
            self.scatter.select_columns(columns), self.weights, diagonal_loading, pooled_scatter, self.pooled_weights
        )
