"""Covariances with their scales and tolerances, and the numerical rank test."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.factorization.constants import LOW_RANK_RATIO
from fastgd.fitting.moments.scatter import Scatter, check_covariance_memory, compute_principal_vectors

_EMPTY_MATRIX = np.empty((0, 0))
_EMPTY_VECTOR = np.empty(0)
_MIN_INERTIA_DIMENSION = 200  # above which counting eigenvalues is faster than computing them


class Spectrum(NamedTuple):
    """The eigendecomposition of a standardized covariance."""

    values: Array  # (d,)
    vectors: Array  # (d, d), with unit eigenvectors in rows
    null_mask: Array  # (d,)


@dataclass(eq=False)
class ScaledCovariances:
    """G covariances in d coordinates, which are standardized by dividing by `scales`."""

    covariances: Covariances
    scales: Array  # (d,)
    tolerances: Array  # (G, d), in standardized units
    separation: Array | None = None  # (d,), between-class variances; if given, Cholesky may reorder the coordinates
    expects_repair: bool = False  # factors would be used only for the ranks
    column_order: Array | None = None  # (d,), for Cholesky, in place of the order that `separation` selects

    @property
    def dimension(self) -> int:
        return len(self.scales)

    @property
    def is_low_rank(self) -> bool:
        return has_low_rank_factors(self.covariances)

    @cached_property
    def cholesky(self) -> linear_algebra.InverseCholesky:
        """The inverse Cholesky factors. Pivots are tested against `tolerances`, since a singular matrix may factor."""
        order = self.column_order
        if order is None and self.separation is not None:
            order = linear_algebra.compute_pruning_order(self.separation)
        return linear_algebra.compute_inverse_cholesky(self._build_matrix_terms(), self.scales, self.tolerances, order)

    @cached_property
    def singularity_measure(self) -> Array:
        """The (G,) sums of tolerance / pivot over nonzero pivots. If a sum is < 1, the rank is their count."""
        _, _, pivots, pivot_tolerances = self.cholesky
        return (pivot_tolerances / np.where(pivots > 0, pivots, np.inf)).sum(axis=1)

    @cached_property
    def ranks(self) -> Array:
        """The numerical ranks, with shape (G,)."""
        d = self.dimension
        if self.is_low_rank:
            return self._compute_low_rank_ranks()
        if (
            self.expects_repair
            and not self.compute_zero_variance_mask().any()
            and linear_algebra.exceeds_tolerances(self._build_matrix_terms(), self.scales, self.tolerances)
        ):
            return np.full(len(self.tolerances), d)
        ranks = (self.cholesky.pivots > 0).sum(axis=1)
        if (uncertain := (self.singularity_measure >= 1).nonzero()[0]).size:
            counts = linear_algebra.map_matrices(
                lambda index: len(self.compute_nonzero_spectrum(index)[0]), uncertain.tolist(), d
            )
            ranks[uncertain] = np.minimum(counts, d - (ranks[uncertain] < d))  # a zero pivot still implies rank < d
        return ranks

    def has_full_rank(self) -> bool:
        """Return whether any covariance has rank `dimension`. No factorization is run if each has a zero variance."""
        return bool(self.covariances.variances.all(axis=1).any() and self.ranks.max() == self.dimension)

    def select_coordinates(self, indices: Array) -> ScaledCovariances:
        """Return the submatrices for the ascending `indices`."""
        if indices.size == self.dimension:
            return self
        return replace(
            self,
            covariances=self.covariances.select_columns(indices),
            scales=self.scales[indices],
            tolerances=self.tolerances.take(indices, axis=1),
            separation=None if self.separation is None else self.separation[indices],
            column_order=None,
        )

    def replace_with_full_rank(self, covariances: Covariances) -> ScaledCovariances:
        """Return a copy with the given `covariances`, which must have full rank, and with zero `tolerances`."""
        return replace(self, covariances=covariances, tolerances=np.zeros_like(self.tolerances))

    def compute_zero_variance_mask(self) -> Array:
        """Return a (G, d) mask of the standardized variances that are at most `tolerances`."""
        return self.covariances.variances <= self.tolerances * self.scales**2

    @cached_property
    def negligible_loading_mask(self) -> Array:
        """A (G, d) mask of the coordinates whose standardized diagonal loading is at most `tolerances`."""
        loading = self.covariances.diagonal_loading
        return np.ones(self.tolerances.shape, bool) if loading is None else loading <= self.tolerances * self.scales**2

    def compute_standardized_matrix(self, index: int) -> Array:
        """Return covariance `index` in standardized units, as a new (d, d) array."""
        (matrix,) = self.covariances.select_class(index).to_matrices()
        matrix /= self.scales
        matrix /= self.scales[:, None]
        return matrix

    def compute_full_spectrum(self, index: int) -> Spectrum:
        """Return the eigendecomposition of standardized covariance `index`, with its zero-variance columns first.

        LAPACK would give those columns eigenvalues of rounding error, whose signs depend on the column order.
        """
        matrix = self.compute_standardized_matrix(index)
        tolerances = np.maximum(self.tolerances[index], np.finfo(float).eps * matrix.trace())  # the solver's error
        varying_mask = matrix.diagonal() > tolerances
        varying = np.flatnonzero(varying_mask)
        constant = np.flatnonzero(~varying_mask)
        values = np.zeros(self.dimension)
        vectors = np.zeros(matrix.shape)
        values[constant.size :], eigenvectors = np.linalg.eigh(matrix.take(varying, axis=0).take(varying, axis=1))
        vectors[np.arange(constant.size), constant] = 1
        vectors[constant.size :, varying] = eigenvectors.T
        return Spectrum(values, vectors, values <= np.einsum("ij,ij,j->i", vectors, vectors, tolerances))

    def compute_nonzero_spectrum(self, index: int) -> tuple[Array, Array]:
        """Return the nonzero eigenvalues of standardized covariance `index`, descending, and (rank, d) eigenvectors.

        A low-rank covariance is decomposed without a (d, d) matrix.
        """
        covariance = self.covariances.select_class(index)
        if covariance.diagonal_loading is not None or covariance.max_row_count >= self.dimension:
            values, vectors, null_mask = self.compute_full_spectrum(index)
            return values[~null_mask][::-1], np.ascontiguousarray(vectors[~null_mask][::-1])
        (root,) = covariance.compute_scatter_factors(slice(0, 1))
        root /= self.scales
        values, vectors = compute_principal_vectors(root)
        del root
        if not (nonzero_mask := _exceeds_tolerance(values, vectors, self.tolerances[index])).all():
            values = values[nonzero_mask]
            vectors = vectors[nonzero_mask]
        vectors /= np.sqrt(values)[:, None]
        # The Gram matrix halves the significant digits of low-variance directions, so they are orthogonalized again.
        if values.size and values[0] > 1e3 * values[-1]:
            vectors = np.linalg.inv(np.linalg.cholesky(vectors @ vectors.T)) @ vectors
        return values, vectors

    def compute_median_eigenvalue(self, max_value: float) -> float:
        """Return the median eigenvalue of the single standardized covariance, or `max_value` if that is smaller."""
        if not self.covariances.max_row_count:
            return min(max_value, float(np.median(self.covariances.variances / self.scales**2)))
        if self.dimension > _MIN_INERTIA_DIMENSION and self._median_exceeds_bound(max_value):
            return max_value
        return min(max_value, float(np.median(np.linalg.eigvalsh(self.compute_standardized_matrix(0)))))

    def _build_matrix_terms(self) -> linear_algebra.MatrixTerms:
        covariances = self.covariances
        check_covariance_memory(len(covariances), self.dimension)
        pooled_scatter = (
            _EMPTY_MATRIX if covariances.pooled_scatter is None else covariances.pooled_scatter.to_matrices()[0]
        )
        pooled_weights = _EMPTY_VECTOR if covariances.pooled_scatter is None else covariances.pooled_weights
        assert pooled_weights is not None
        loading = _EMPTY_MATRIX if covariances.diagonal_loading is None else covariances.diagonal_loading
        scatter = covariances.scatter.to_matrices()
        return linear_algebra.MatrixTerms(scatter, covariances.weights, pooled_scatter, pooled_weights, loading)

    def _median_exceeds_bound(self, bound: float) -> bool:
        """Return whether more than half of the eigenvalues exceed `bound`.

        By Cauchy's interlacing theorem a submatrix gives a lower bound on that count, which is often sufficient.
        """
        indices = np.arange(self.dimension)
        for submatrix in map(self.select_coordinates, (indices[indices % 3 > 0], indices)):
            count = submatrix.dimension - _count_eigenvalues_below(submatrix.compute_standardized_matrix(0), bound)
            if 2 * count > self.dimension:
                return True
        return False

    def _compute_low_rank_ranks(self) -> Array:
        """Return the (G,) ranks: the count of diagonally loaded coordinates, plus the factor's rank on the others."""
        unloaded_mask = self.negligible_loading_mask
        ranks = (~unloaded_mask).sum(axis=1)
        if not self.covariances.max_row_count:
            return ranks
        tested_mask = unloaded_mask & ~self.compute_zero_variance_mask()

        def add_factor_ranks(batch: slice) -> None:
            roots = self.covariances.compute_scatter_factors(batch)
            roots *= (tested_mask[batch] / self.scales)[:, None]
            ranks[batch] += _exceeds_tolerance(*compute_principal_vectors(roots), self.tolerances[batch]).sum(axis=1)

        if tested_mask.any():
            linear_algebra.map_matrix_batches(
                add_factor_ranks, len(ranks), self.covariances.max_row_count * self.dimension
            )
        return ranks


def has_low_rank_factors(matrices: Covariances | Scatter) -> bool:
    """Return whether the factors of `matrices` all have < d rows, and < d / `LOW_RANK_RATIO` rows on average.

    They are then cheaper than triangular factors. The Woodbury identity loses precision on a matrix of full rank.
    """
    return matrices.max_row_count < matrices.feature_count and bool(
        LOW_RANK_RATIO * matrices.row_counts.mean() < matrices.feature_count
    )


def _exceeds_tolerance(values: Array, scaled_vectors: Array, tolerance: Array) -> Array:
    """Return a mask of the eigenvalues `values` that exceed the per-column `tolerance` along their eigenvectors.

    `scaled_vectors` holds those eigenvectors in rows, scaled by sqrt(`values`).
    """
    return values**2 > np.einsum("...ij,...ij,...j->...i", scaled_vectors, scaled_vectors, tolerance)


def _count_eigenvalues_below(matrix: Array, bound: float) -> int:
    """Count the eigenvalues below `bound` by Sylvester's law of inertia. `matrix` is overwritten."""
    from scipy.linalg import lapack

    np.fill_diagonal(matrix, matrix.diagonal() - bound)
    factor, pivots, _ = lapack.dsytrf(matrix.T, lower=True, lwork=64 * len(matrix), overwrite_a=True)
    # Each 2 x 2 pivot block has exactly one negative eigenvalue.
    return int(((factor.diagonal() <= 0) & (pivots > 0)).sum() + (pivots < 0).sum() // 2)
