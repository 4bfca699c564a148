"""The factorized covariances of a fitted model, and the whitening transforms that they define."""

from dataclasses import dataclass, replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.scatter import compute_principal_vectors
from fastgd.scoring.score_function import ScoreFunction, ScoreKind


@dataclass(eq=False)
class Factorization:
    """The factorization of G covariances, where G is the class count or 1."""

    score_function: ScoreFunction  # the squared distances to the means within the retained subspace
    complement_terms: tuple[ScoreFunction, ...]  # the distance terms for the dropped directions
    scales: Array  # (d,), a typical standard deviation of each column
    log_determinants: Array  # (G,)
    dimensions: Array  # (G,), of the space on which each density is defined
    ranks: Array  # (G,)
    repaired: Array  # (G,)
    direction_count: int  # the number of retained directions; a covariance of lower rank is singular
    # (G,), from 0 to 1: how near each covariance is to singular, or 0 if unknown.
    singularity_measure: Array | float = 0.0

    @property
    def means(self) -> Array:
        assert self.score_function.means is not None
        return self.score_function.means

    @property
    def subspace_dimension(self) -> int:
        """The dimension of the retained subspace, which excludes the directions of `complement_terms`."""
        distance = self.score_function
        if distance.projection is None:
            return distance.columns.size if self.constraint_term is None else self.direction_count
        return (
            distance.columns.size
            if distance.input_scale is not None or not self.complement_terms
            else len(distance.projection)
        )

    @property
    def constraint_term(self) -> ScoreFunction | None:
        """The complement term for the linear constraints among redundant columns, or None."""
        return next((term for term in self.complement_terms if term.kind is ScoreKind.WHITENED), None)

    @property
    def repaired_full_rank_mask(self) -> Array:
        """A (G,) mask of the covariances that were repaired although they have full rank."""
        return self.repaired & (self.ranks == self.direction_count)

    def select_classes(self, class_indices: Array) -> Factorization:
        """Return the factorization of the classes at `class_indices`."""
        indices = class_indices if len(self.ranks) > 1 else [0]
        return replace(
            self,
            score_function=replace(self.score_function.select_means(class_indices), means=self.means[class_indices]),
            complement_terms=tuple(term.select_means(class_indices) for term in self.complement_terms),
            log_determinants=self.log_determinants[indices],
            dimensions=self.dimensions[indices],
            ranks=self.ranks[indices],
            repaired=self.repaired[indices],
            singularity_measure=np.broadcast_to(self.singularity_measure, self.ranks.shape)[indices],
        )


def whiten_vectors(distance: ScoreFunction, vectors: Array) -> Array:
    """Return W v for each row v of the (n, d) `vectors`, where `distance` has the single precision matrix W'W."""
    vectors = vectors.take(distance.columns, axis=1)
    if distance.kind is ScoreKind.NESTED:
        assert distance.projection is not None and distance.input_scale is not None and distance.diagonal is not None
        rows = distance.projection * distance.diagonal.T
        if distance.factors is not None:  # the two sets of rows are not mutually orthogonal
            rows = compute_principal_vectors(np.concatenate([rows, distance.factors[0] @ distance.projection]))[1]
        return _apply_deflation(vectors * distance.input_scale, rows / distance.input_scale)
    if distance.projection is not None:
        vectors = vectors @ distance.projection.T
    if distance.diagonal is None:
        assert distance.factors is not None
        return vectors.dot(distance.factors[0].T)
    return _apply_deflation(vectors * distance.diagonal, _compute_deflation_rows(distance))


def apply_transposed_whitener(distance: ScoreFunction, whitened: Array) -> Array:
    """Return W'z for each row z of `whitened`: the coefficients of the function z'Wx, on `distance.columns`."""
    if distance.diagonal is None:
        assert distance.factors is not None
        vectors = whitened.dot(distance.factors[0])
    else:
        vectors = _apply_deflation(whitened, _compute_deflation_rows(distance)) * distance.diagonal
    return vectors if distance.projection is None else vectors @ distance.projection


def unwhiten_vectors(distance: ScoreFunction, whitened: Array) -> Array:
    """Invert the whitening of `distance` for each row of `whitened`, up to but excluding its `projection`.

    Columns of `whitened` beyond the rank of the precision matrix are ignored.
    """
    if distance.diagonal is None:
        assert distance.factors is not None
        rows = distance.factors[0]
        if distance.triangular and rows.diagonal().all():
            return np.linalg.solve(rows, whitened.T).T
        rows = rows[rows.any(axis=1)]  # the factor of a pseudo-inverse has zero rows
        basis, triangle = np.linalg.qr(rows.T)
        return np.linalg.solve(triangle.T, whitened[:, : len(rows)].T).T @ basis.T
    inverse_scales = distance.diagonal
    if distance.input_scale is not None:
        inverse_scales = np.sqrt(distance.input_scale[:, :1] ** 2 - distance.diagonal**2)
    divisors = np.where(inverse_scales > 0, inverse_scales, np.inf)
    if distance.factors is not None:
        rows = distance.factors[0] / divisors
        singular_values = np.sqrt(1 - np.einsum("ij,ij->i", rows, rows))
        whitened = whitened + (whitened @ rows.T / (singular_values * (1 + singular_values))) @ rows
    return whitened / divisors


def _compute_deflation_rows(distance: ScoreFunction) -> Array | None:
    """Return R such that the precision is D (I - R'R) D, where D is `distance.diagonal`, or None if R is empty."""
    assert distance.diagonal is not None
    if distance.factors is None:
        return None
    return np.asarray(distance.factors[0] / np.where(distance.diagonal > 0, distance.diagonal, 1))


def _apply_deflation(vectors: Array, rows: Array | None) -> Array:
    """Multiply `vectors` by the square root of I - R'R, where R is the mutually orthogonal `rows`."""
    if rows is None:
        return vectors
    gains = 1 / (1 + np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", rows, rows), 0)))
    return np.subtract(vectors, (vectors @ rows.T * gains) @ rows)
