"""Precision matrices, dense or diagonal plus low-rank, for conditioning on the observed columns of a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.backends.blas import limit_blas_threads
from fastgd.chunking import ChunkBudget, compute_chunk_size
from fastgd.fitting.factorization.layouts import extract_class_distance
from fastgd.models.gaussian.distances import add_complement_terms
from fastgd.scoring.missing_values import MAX_CANCELLATION, MISSING_COUNT_LIMIT, MarginalDistances, PrecisionArrays
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import Query, ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind, expand_columns
from fastgd.validation.magnitudes import ScoreOverflowError
from fastgd.validation.memory import check_memory

_MAX_DENSE_FEATURE_COUNT = 256  # up to which the kernel for dense matrices is faster, whatever their rank


class LowRankPrecision(NamedTuple):
    """A precision matrix stored as `diag(diagonal) + vectors.T @ diag(signs) @ vectors`."""

    diagonal: Array  # (d,)
    vectors: Array  # (r, d)
    signs: Array  # (r,): 1 or -1

    @classmethod
    def from_score_functions(cls, score_functions: Sequence[ScoreFunction], index: int) -> Self:
        """Return the precision of covariance `index`, summed over the terms `score_functions`."""
        d = score_functions[0].center.size
        diagonal = np.zeros(d)
        blocks = [np.empty((0, d))]
        signs: list[float] = []
        for distance in (extract_class_distance(distances, index) for distances in score_functions):
            for position, term in enumerate(_list_precision_terms(distance)):
                sign = -1.0 if position else 1.0
                if term.ndim == 1:
                    diagonal[distance.columns] += sign * term**2
                else:
                    blocks.append(expand_columns(distance, term))
                    signs += [sign] * len(term)
        return cls(diagonal, np.concatenate(blocks), np.array(signs))

    def to_dense(self) -> Array:
        matrix = self.vectors.T * self.signs @ self.vectors
        matrix[np.diag_indices_from(matrix)] += self.diagonal
        return np.asarray(matrix)

    def compute_diagonal(self) -> Array:
        return np.asarray(self.diagonal + np.einsum("r,rj,rj->j", self.signs, self.vectors, self.vectors))

    def compute_distances(self, residuals: Array) -> Array:
        """Return the squared Mahalanobis norms of the (n, d) `residuals`."""
        distances = residuals**2 @ self.diagonal + (residuals @ self.vectors.T) ** 2 @ self.signs
        return np.asarray(np.maximum(distances, 0))

    def compute_corrected_distances(self, X: Array, missing_columns: Array, means: Array) -> tuple[Array, Array, Array]:
        """Return the marginal distances from `X` (n, d) to `means` (K, d), whatever the rows' missing patterns.

        `missing_columns` (n, m) holds each row's NaN indices, padded with -1. The rows are filled from the first mean,
        and their distances corrected as in `kernels.score.marginalization`. The other results are the (n,) log
        determinants of the missing blocks, and an (n,) mask of the rows in which too many digits cancel.
        """
        is_missing = missing_columns >= 0
        residuals = X - means[0]
        residuals[is_missing.nonzero()[0], missing_columns[is_missing]] = 0
        offsets = means - means[0]
        mean_gradients = offsets * self.diagonal + offsets @ self.vectors.T * self.signs @ self.vectors
        projections = residuals @ self.vectors.T
        squared_norms = np.einsum("ij,ij,j->i", residuals, residuals, self.diagonal) + projections**2 @ self.signs
        magnitudes = squared_norms[:, None] + np.vecdot(offsets, mean_gradients)

        vectors = self.vectors.T[missing_columns] * is_missing[..., None]
        signed_vectors = vectors * self.signs
        diagonals = np.where(is_missing, self.diagonal[missing_columns], 1)
        blocks = signed_vectors @ vectors.mT + diagonals[..., None] * np.eye(missing_columns.shape[1])
        gradients = signed_vectors @ projections[..., None] - mean_gradients.T[missing_columns] * is_missing[..., None]
        corrections = (gradients * np.linalg.solve(blocks, gradients)).sum(axis=1)
        distances = np.maximum(magnitudes - 2 * residuals @ mean_gradients.T - corrections, 0)
        is_inaccurate = ~(magnitudes < MAX_CANCELLATION * (1 + distances)).all(axis=1)
        return distances, np.linalg.slogdet(blocks).logabsdet, is_inaccurate

    def fill_columns(self, residuals: Array, columns: Array) -> float:
        """Overwrite `residuals[:, columns]` with their conditional means given the other columns, for mean 0.

        Returns the log determinant of the precision's block for `columns`.
        """
        residuals[:, columns] = 0
        block = LowRankPrecision(self.diagonal[columns], self.vectors[:, columns], self.signs)
        projections = self.vectors @ residuals.T
        if len(columns) <= len(self.vectors):
            matrix = block.to_dense()
            residuals[:, columns] = -np.linalg.solve(matrix, block.vectors.T * self.signs @ projections).T
            return float(np.linalg.slogdet(matrix)[1])
        scaled_vectors = block.vectors / block.diagonal
        capacitance = np.diag(self.signs) + scaled_vectors @ block.vectors.T  # of the Woodbury identity
        residuals[:, columns] = -np.linalg.solve(capacitance, projections).T @ scaled_vectors
        return float(np.log(block.diagonal).sum() + np.linalg.slogdet(capacitance)[1])


def _list_precision_terms(distance: ScoreFunction) -> list[Array]:
    """Return the square roots of the precision terms of `distance`: 1-D arrays for diagonal terms, otherwise 2-D.

    The precision is the first term minus the others, as `ScoreKind` defines.
    """
    terms = []
    if distance.input_scale is not None:
        terms.append(distance.input_scale[0])
    if distance.diagonal is not None:
        terms.append(
            distance.diagonal[0] if distance.projection is None else distance.diagonal[0][:, None] * distance.projection
        )
    if distance.factors is not None:
        terms.append(distance.factors[0] if distance.projection is None else distance.factors[0] @ distance.projection)
    return terms


def _count_covariances(distance: ScoreFunction) -> int:
    is_per_class = any(
        part is not None and len(part) > 1 for part in (distance.input_scale, distance.diagonal, distance.factors)
    )
    return distance.output_count if is_per_class else 1


@limit_blas_threads
def compute_precision_matrices(distance: ScoreFunction, complement_terms: Sequence[ScoreFunction]) -> Array:
    """Return the (G, d, d) precision matrices of `distance` plus `complement_terms`."""
    shape = (_count_covariances(distance), distance.center.size, distance.center.size)
    check_memory(shape, "Precision matrices", "Use fewer features.", 2)
    matrices = np.empty(shape)
    for index, matrix in enumerate(matrices):
        matrix[:] = LowRankPrecision.from_score_functions((distance, *complement_terms), index).to_dense()
    return matrices


@limit_blas_threads
def build_precisions(distance: ScoreFunction, complement_terms: Sequence[ScoreFunction], means: Array) -> Precisions:
    """Return the precisions of `distance` plus `complement_terms`, centered on `means`.

    They are factored if d exceeds `_MAX_DENSE_FEATURE_COUNT` and each is diagonal plus low-rank, and otherwise dense.
    """
    d = distance.center.size
    if d > _MAX_DENSE_FEATURE_COUNT:
        factored = FactoredPrecisions((distance, *complement_terms), means)
        if all(len(precision.vectors) < d and precision.diagonal.all() for precision in factored.iterate_precisions()):
            return factored
    return DensePrecisions.from_score_functions(distance, complement_terms, means)


@dataclass(eq=False)
class DensePrecisions:
    """The d x d precision matrices of the sum of `score_functions`."""

    score_functions: Sequence[ScoreFunction]
    arrays: PrecisionArrays

    @classmethod
    def from_score_functions(
        cls, distance: ScoreFunction, complement_terms: Sequence[ScoreFunction], means: Array
    ) -> Self:
        score_functions = (distance, *complement_terms)
        matrices = compute_precision_matrices(distance, complement_terms)
        means = np.ascontiguousarray(means)
        if len(matrices) == len(means):
            return cls(score_functions, PrecisionArrays(matrices, means, means, np.zeros(means.shape[::-1])))
        mean_gradients = matrices[0] @ (means - distance.center).T
        return cls(score_functions, PrecisionArrays(matrices, distance.center[None], means, mean_gradients))

    def compute_diagonals(self) -> Array:
        return self.arrays.precisions.diagonal(0, 1, 2)

    def compute_marginal_terms(self, X: Array, is_relative: bool = False) -> MarginalDistances:
        """Return the distances on the observed columns of `X` (n, d), for at least the means of `score_functions`.

        `is_relative` requires a shared precision. Each row's distances may then be off by a common term, and they
        cover all the means.
        """
        query = self._relative_query if is_relative else self._distance_query
        terms = dispatch.compute_marginal_distances(X, query, self.arrays)
        _check_overflow(terms.distances, X)
        if not is_relative:
            np.maximum(terms.distances, 0, out=terms.distances)
        return terms

    @cached_property
    def _distance_query(self) -> Query:
        distance, *complement_terms = self.score_functions
        query = ScoreQuery.from_score_function(limit_blas_threads(distance.hoist_shared_factor)())
        return add_complement_terms(query, complement_terms)

    @cached_property
    def _relative_query(self) -> Query:
        """The linear query for each squared distance minus the squared distance to the shared center."""
        (precision,), (center,), means, mean_gradients = self.arrays
        centered_means = means - center
        feature_range = np.abs(centered_means).max(axis=0) + precision.diagonal() ** -0.5
        projection = -2 * mean_gradients.T
        linear = ScoreFunction(ScoreKind.LINEAR, center, np.arange(len(center)), feature_range, projection)
        return ScoreQuery(linear, np.vecdot(centered_means, mean_gradients.T), OutputKind.DEVIANCES)

    def fill_missing(self, residuals: Array) -> None:
        """Overwrite each NaN in `residuals` with its conditional mean, for mean 0 and the first precision."""
        dispatch.impute_conditional_means(residuals, self.arrays.precisions[0], np.zeros(len(residuals)))


class FactoredPrecisions(NamedTuple):
    """Precisions kept as low-rank `score_functions`, with the interface of `DensePrecisions` but no d x d arrays.

    One class at a time is expanded to a `LowRankPrecision`.
    """

    score_functions: Sequence[ScoreFunction]
    means: Array

    def iterate_precisions(self) -> Iterator[LowRankPrecision]:
        for index in range(_count_covariances(self.score_functions[0])):
            yield LowRankPrecision.from_score_functions(self.score_functions, index)

    def compute_diagonals(self) -> Array:
        return np.array([precision.compute_diagonal() for precision in self.iterate_precisions()])

    @np.errstate(over="ignore", invalid="ignore")
    def compute_marginal_terms(self, X: Array, is_relative: bool = False) -> MarginalDistances:
        missing_mask = np.isnan(X)
        covariance_count = _count_covariances(self.score_functions[0])
        means_by_covariance = self.means.reshape(covariance_count, -1, X.shape[1])
        distances = np.empty((len(X), *means_by_covariance.shape[:2]))
        log_determinants = np.empty((len(X), covariance_count))
        missing_counts = missing_mask.sum(axis=1)
        has_few = missing_counts < MISSING_COUNT_LIMIT
        few_rows = X[has_few]
        few_columns = _list_missing_columns(missing_mask[has_few])
        max_row_count = compute_chunk_size(means_by_covariance[0].size, ChunkBudget.L2_CACHE)
        shared_batches = split_by_pattern(missing_mask, max_row_count, ~has_few)
        for index, precision in enumerate(self.iterate_precisions()):
            is_inaccurate = np.zeros(len(X), bool)
            if few_rows.size:
                distances[has_few, index], log_determinants[has_few, index], is_inaccurate[has_few] = (
                    precision.compute_corrected_distances(few_rows, few_columns, means_by_covariance[index])
                )
            for rows, columns in shared_batches + split_by_pattern(missing_mask, max_row_count, is_inaccurate):
                residuals = (X[rows, None] - means_by_covariance[index]).reshape(-1, X.shape[1])
                log_determinants[rows, index] = precision.fill_columns(residuals, columns)
                distances[rows, index] = precision.compute_distances(residuals).reshape(len(rows), -1)
        _check_overflow(distances, X)
        return MarginalDistances(distances.reshape(len(X), -1), log_determinants, missing_counts)

    def fill_missing(self, residuals: Array) -> None:
        precision = next(self.iterate_precisions())
        for rows, columns in split_by_pattern(np.isnan(residuals), len(residuals)):
            batch = residuals[rows]
            precision.fill_columns(batch, columns)
            residuals[rows] = batch


Precisions = DensePrecisions | FactoredPrecisions


def split_by_pattern(
    missing_mask: Array, max_row_count: int, row_mask: Array | None = None
) -> list[tuple[Array, Array]]:
    """Return (row indices, missing column indices) batches of at most `max_row_count` equal rows of `missing_mask`.

    With a `row_mask`, they cover only the rows that it selects.
    """
    row_indices = np.arange(len(missing_mask)) if row_mask is None else row_mask.nonzero()[0]
    if not row_indices.size:
        return []
    order, starts = dispatch.sort_by_missing_pattern(missing_mask[row_indices])
    starts = np.union1d(starts, np.arange(0, len(order), max_row_count))
    return [(rows, missing_mask[rows[0]].nonzero()[0]) for rows in np.split(row_indices[order], starts[1:])]


def _list_missing_columns(missing_mask: Array) -> Array:
    """Return the column indices of each row of `missing_mask` (n, d), padded with -1 to equal lengths."""
    counts = missing_mask.sum(axis=1)
    columns = np.full((len(counts), counts.max(initial=1)), -1)
    columns[np.arange(columns.shape[1]) < counts[:, None]] = missing_mask.nonzero()[1]
    return columns


def _check_overflow(distances: Array, X: Array) -> None:
    if not np.isfinite(distances).all():
        raise ScoreOverflowError(
            f"X has rows so far from the training data (max(abs(X))={np.nanmax(np.abs(X)):.3g}) that their scores "
            "overflow float64. If these values are no-data markers, replace them with NaN."
        )
