"""Covariance inversion by Cholesky factorization, the Woodbury identity or the pseudo-inverse."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.chunking import iterate_chunks
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.factorization.layouts import allocate_factors, allocate_ragged_factors, store_factor
from fastgd.fitting.factorization.rank import ScaledCovariances
from fastgd.fitting.moments.scatter import LowRankScatter, compute_principal_vectors

_GRAM_COLUMN_COUNT = 1024  # per product, so that no thread copies all of the data


class Inverse(NamedTuple):
    """Factorized precision matrices.

    The squared distance of a residual e is `|factors_g @ e[order]|^2`. With a `diagonal`, that term is subtracted
    from `|diagonal_g * e[order]|^2`. `ScoreFunction` defines `triangular` and the row blocks.
    """

    order: Array
    diagonal: Array | None
    factors: Array | None
    triangular: bool
    log_determinants: Array
    singularity_measure: Array | float = 0.0
    block_counts: Array | None = None
    shared_vectors: Array | None = None  # the projection of a `ScoreKind.SCALED` score function


def invert_full_rank(scaled: ScaledCovariances) -> Inverse:
    """Invert the full-rank covariances in `scaled`: by Woodbury if diagonal plus low-rank, else by Cholesky."""
    if scaled.is_low_rank and not scaled.negligible_loading_mask.any():
        return invert_by_woodbury(scaled)
    return _invert_by_cholesky(scaled)


def compute_pseudo_inverse(scaled: ScaledCovariances) -> Inverse:
    """Return the Moore-Penrose inverses and log pseudo-determinants of `scaled`, truncated to `scaled.ranks`.

    The results are in the input units, whereas the ranks are computed in standardized units.
    """
    d = scaled.dimension
    zero_variance_mask = scaled.compute_zero_variance_mask()
    if scaled.is_low_rank and (zero_variance_mask | ~scaled.negligible_loading_mask).all():
        return invert_by_woodbury(scaled)
    if scaled.is_low_rank and scaled.covariances.diagonal_loading is None:
        return _compute_low_rank_pseudo_inverse(scaled)

    # If zero-variance columns span the null space, the pseudo-inverse is the inverse on the other columns.
    inverse = _invert_by_cholesky(scaled)
    order, factors, pivots, _ = scaled.cholesky
    is_exact = scaled.singularity_measure < 1
    is_exact &= np.count_nonzero(pivots, axis=1) + zero_variance_mask.sum(axis=1) == d
    factors[zero_variance_mask[:, order]] = 0

    def replace_factor(index: int) -> None:
        rows, inverse.log_determinants[index] = compute_pseudo_inverse_factor(scaled, index)
        factors[index] = 0
        factors[index, d - len(rows) :] = compute_lower_triangular_factor(rows[:, order])

    if not is_exact.all():
        linear_algebra.map_matrices(replace_factor, (~is_exact).nonzero()[0].tolist(), d)
    return inverse


def compute_pseudo_inverse_factor(scaled: ScaledCovariances, index: int) -> tuple[Array, float]:
    """Return the (rank, d) factor of the pseudo-inverse of covariance `index`, and its log pseudo-determinant."""
    rank = scaled.ranks[index]
    values, vectors = scaled.compute_nonzero_spectrum(index)
    root = (vectors[:rank] * np.sqrt(values[:rank, None]) * scaled.scales).T
    order = np.argsort(-scaled.scales)  # Householder QR keeps small rows accurate if the large rows come first
    orthogonal, triangle = np.linalg.qr(root[order])
    rows = np.linalg.solve(triangle, orthogonal.T).take(order.argsort(), axis=1)
    return rows, 2 * np.log(np.abs(triangle.diagonal())).sum()


def invert_by_woodbury(scaled: ScaledCovariances) -> Inverse:
    """Invert the diagonal plus low-rank covariances in `scaled`, ignoring coordinates without diagonal loading."""
    d = scaled.dimension
    covariances = scaled.covariances
    unloaded_mask = scaled.negligible_loading_mask
    variances = covariances.diagonal_loading
    if variances is None or unloaded_mask.any():
        variances = np.where(unloaded_mask, 1.0, 1.0 if variances is None else variances)
    diagonal = np.sqrt(variances)
    log_determinants = 2 * _sum_logarithms(diagonal)
    np.reciprocal(diagonal, out=diagonal)
    np.copyto(diagonal, 0, where=unloaded_mask)
    inverse = Inverse(np.arange(d), diagonal, None, False, log_determinants)
    if not covariances.max_row_count:
        return inverse
    if covariances.pooled_scatter is not None:
        return _invert_with_shared_vectors(covariances, inverse)
    row_counts = np.minimum(covariances.row_counts, d)
    factors, block_counts = allocate_ragged_factors(row_counts, d)

    def invert_batch(batch: slice) -> None:
        roots = covariances.compute_scatter_factors(batch)
        roots *= diagonal[batch, None]
        out = factors[batch, : row_counts[batch].max()] if block_counts is None else None
        values, rows = compute_principal_vectors(roots, out)
        rows *= diagonal[batch, None]
        rows /= np.sqrt(1 + values)[:, :, None]
        log_determinants[batch] += np.log1p(values).sum(axis=1)
        if block_counts is not None:
            for index, padded_rows in enumerate(rows, batch.start):
                store_factor(factors, block_counts, index, padded_rows[: row_counts[index]])

    linear_algebra.map_matrix_batches(invert_batch, len(covariances), covariances.max_row_count * d)
    return inverse._replace(factors=factors, block_counts=block_counts)


def compute_lower_triangular_factor(rows: Array) -> Array:
    """Return the last rows of a lower triangular L with L'L = rows'rows, which the triangular kernels accept."""
    return np.flip(np.linalg.qr(rows[:, ::-1], mode="r"))


def _sum_logarithms(roots: Array) -> Array:
    """Return the (G,) sums of the logarithms of the (G, d) square `roots`, whose pairwise products cannot overflow."""
    half = roots.shape[1] // 2
    products = roots[:, :half] * roots[:, half : 2 * half]
    return np.asarray(np.log(products, out=products).sum(axis=1) + np.log(roots[:, 2 * half :]).sum(axis=1))


def _invert_by_cholesky(scaled: ScaledCovariances) -> Inverse:
    """Return the inverse Cholesky factors of `scaled`. Zero pivots are excluded from the log determinants."""
    order, whiteners, pivots, _ = scaled.cholesky
    log_pivots = np.log(pivots * scaled.scales[order] ** 2 + (pivots == 0))
    return Inverse(order, None, whiteners, True, log_pivots.sum(axis=1), scaled.singularity_measure)


def _compute_low_rank_pseudo_inverse(scaled: ScaledCovariances) -> Inverse:
    factors, block_counts = allocate_ragged_factors(scaled.ranks, scaled.dimension)
    log_determinants = np.empty(len(scaled.ranks))

    def invert_covariance(index: int) -> None:
        rows, log_determinants[index] = compute_pseudo_inverse_factor(scaled, index)
        store_factor(factors, block_counts, index, rows)

    linear_algebra.map_matrices(invert_covariance, range(len(scaled.ranks)), scaled.dimension)
    return Inverse(np.arange(scaled.dimension), None, factors, False, log_determinants, block_counts=block_counts)


def _invert_with_shared_vectors(covariances: Covariances, diagonal_inverse: Inverse) -> Inverse:
    """Add the low-rank term of partially pooled `covariances` to `diagonal_inverse`, by the Woodbury identity.

    All classes weight the same n vectors, so each stores an (n, n) triangular factor instead of a copy of them.
    """
    pooled_weights = covariances.pooled_weights
    diagonal = diagonal_inverse.diagonal
    assert isinstance(covariances.scatter, LowRankScatter) and pooled_weights is not None and diagonal is not None
    # The model stores these vectors, which must not be the training rows.
    scatter = covariances.scatter.rotate_to_principal_axes()
    n, d = scatter.vectors.shape
    ones = np.ones((1, n))
    factors = allocate_factors(len(covariances), n, n)

    def invert_covariance(index: int) -> None:
        gains = np.sqrt(pooled_weights[index] + covariances.weights[index] * (scatter.groups == index))
        chunks = iterate_chunks(d, 1, _GRAM_COLUMN_COUNT)
        blocks = (scatter.vectors[:, chunk] * diagonal[index, chunk] for chunk in chunks)
        gram = sum(block @ block.T for block in blocks)
        capacitance = Covariances.from_matrices(gram * np.outer(gains, gains)[None]).scale_and_load(1.0, ones)
        inverse = _invert_by_cholesky(ScaledCovariances(capacitance, ones[0], 0 * ones))
        factors[index] = inverse.factors * gains
        diagonal_inverse.log_determinants[index] += inverse.log_determinants[0]

    linear_algebra.map_matrices(invert_covariance, range(len(covariances)), n)
    return diagonal_inverse._replace(factors=factors, triangular=True, shared_vectors=scatter.vectors)
