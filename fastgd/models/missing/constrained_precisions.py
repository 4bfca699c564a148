"""Marginal distances for a model with redundant columns, whose constraints determine some missing values exactly."""

from dataclasses import dataclass, replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.factorization.whitening import Factorization, whiten_vectors
from fastgd.models.missing.precisions import Precisions, build_precisions, split_by_pattern
from fastgd.scoring.missing_values import MarginalDistances
from fastgd.scoring.score_function import ScoreFunction, expand_columns

_CONSTRAINT_PRECISION = 1e8  # standardized; the error from its being finite is about as large as the rounding error
_MIN_LOADING = 1e-4  # of missing columns in a standardized constraint; a smaller one does not determine them


@dataclass(eq=False)
class ConstrainedPrecisions:
    """Precision matrices for a model with linear `constraints`, which `penalized` gives `_CONSTRAINT_PRECISION`.

    `term` separately measures each row's violation of the constraints.
    """

    penalized: Precisions
    term: ScoreFunction  # the model's distance term for a violation
    constraints: Array  # (q, d), orthonormal in standardized units
    scales: Array

    def compute_diagonals(self) -> Array:
        return self.penalized.compute_diagonals()

    def fill_missing(self, residuals: Array) -> None:
        self.penalized.fill_missing(residuals)

    @limit_blas_threads
    def compute_marginal_terms(self, X: Array, is_relative: bool = False) -> MarginalDistances:
        """Return the marginal terms for `X` (n, d), as `DensePrecisions.compute_marginal_terms` does."""
        assert self.term.means is not None
        violations = np.nan_to_num(X - self.term.means[0]) / self.scales @ self.constraints.T
        offsets = np.zeros((len(X), 1))
        for rows, columns in self._split_by_pattern(np.isnan(X)):
            absorbed, singular_values, directions = self._decompose_constraints(columns)
            violations[rows] -= violations[rows] @ absorbed @ absorbed.T
            offsets[rows] = self._compute_volume_offset(columns, singular_values, directions)
        displacements = violations @ self.constraints * self.scales
        distances, log_determinants, missing_counts = self.penalized.compute_marginal_terms(
            X - displacements, is_relative
        )
        distances += np.square(whiten_vectors(self.term, displacements)).sum(axis=1, keepdims=True)
        return MarginalDistances(distances, log_determinants + offsets, missing_counts)

    @limit_blas_threads
    def count_determined_dimensions(self, missing_mask: Array) -> Array:
        """Return, as (n, 1), how many missing dimensions in each row of `missing_mask` the constraints determine."""
        counts = np.zeros((len(missing_mask), 1), np.int64)
        for rows, columns in self._split_by_pattern(missing_mask):
            counts[rows] = len(self._decompose_constraints(columns)[1])
        return counts

    def _split_by_pattern(self, missing_mask: Array) -> list[tuple[Array, Array]]:
        """Return (row indices, missing constrained columns) for each `missing_mask` pattern with such columns."""
        constrained = np.flatnonzero(np.linalg.norm(self.constraints, axis=0) > _MIN_LOADING)
        groups = split_by_pattern(missing_mask[:, constrained], len(missing_mask))
        return [(rows, constrained[columns]) for rows, columns in groups if columns.size]

    def _decompose_constraints(self, columns: Array) -> tuple[Array, Array, Array]:
        """Return the SVD of `constraints[:, columns]`, truncated at `_MIN_LOADING` except for the right vectors."""
        left, singular_values, right = np.linalg.svd(self.constraints[:, columns])
        rank = np.count_nonzero(singular_values > _MIN_LOADING)
        return left[:, :rank], singular_values[:rank], right

    def _compute_volume_offset(self, columns: Array, singular_values: Array, directions: Array) -> float:
        """Return the log determinant correction for missing `columns`, which cancels `_CONSTRAINT_PRECISION`.

        `singular_values` and `directions` come from `_decompose_constraints`. The volume of the unconstrained
        directions follows the convention of `Span`.
        """
        log_scales = np.log(self.scales[columns])
        leverages = np.maximum(1 - np.square(self.constraints[:, columns]).sum(axis=0), np.finfo(float).eps)
        free = directions[len(singular_values) :]
        volume = 2 * log_scales @ (1 - np.square(free).sum(axis=0))
        log_penalty = np.log(_CONSTRAINT_PRECISION * singular_values**2).sum()
        return float(volume - log_penalty - np.linalg.slogdet(free * leverages @ free.T).logabsdet)


@limit_blas_threads
def build_marginal_precisions(
    distance: ScoreFunction, factors: Factorization, means: Array
) -> Precisions | ConstrainedPrecisions:
    """Return the precisions of `distance` and the complement terms of `factors`, centered on `means`."""
    term = factors.constraint_term
    if term is None or term.columns.size > factors.score_function.columns.size:  # or saved by 0.2.0 or earlier
        return build_precisions(distance, factors.complement_terms, means)
    assert term.factors is not None
    scales = factors.scales[term.columns]
    constraints = np.linalg.qr((term.factors[0] * scales).T)[0].T
    penalty_term = replace(term, factors=np.sqrt(_CONSTRAINT_PRECISION) * (constraints / scales)[None])
    penalized = build_precisions(
        distance, [penalty_term if other is term else other for other in factors.complement_terms], means
    )
    return ConstrainedPrecisions(penalized, term, expand_columns(term, constraints), factors.scales)
