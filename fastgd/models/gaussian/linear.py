"""Linear scores and Fisher's projection, for models with a shared covariance."""

from dataclasses import dataclass, replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads, limit_blas_threads_if_large
from fastgd.caching import weak_memoize
from fastgd.fitting.factorization.whitening import Factorization, apply_transposed_whitener, whiten_vectors
from fastgd.scoring.projection import LowRankLinearFunction
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import (
    MAX_CENTERING_DISTANCE,
    ScoreFunction,
    ScoreKind,
    compute_feature_range,
    expand_columns,
)

_MIN_LOW_RANK_SPEEDUP = 3  # two products in sequence cannot be screened, so a smaller saving would slow the labels


def build_posterior_scores(factors: Factorization, priors: Array, rank: int | None) -> tuple[ScoreFunction, Array]:
    """Return a score function and (K,) offsets for the squared distances under `factors`, up to a common term.

    `rank` limits the number of discriminant directions. A row takes K d multiplications, or `rank` (K + d).
    """
    build_scores = limit_blas_threads_if_large(_build_posterior_scores, factors.means.size, len(factors.scales))
    return build_scores(factors, priors, rank)


def _build_posterior_scores(factors: Factorization, priors: Array, rank: int | None) -> tuple[ScoreFunction, Array]:
    center, whitened = _whiten_centered_means(factors, priors, rank)
    squared_norms = np.vecdot(whitened, whitened)
    if squared_norms[squared_norms.argmax()] < MAX_CENTERING_DISTANCE**2:
        d = factors.score_function.columns.size
        if rank is not None and _MIN_LOW_RANK_SPEEDUP * rank * (len(priors) + d) <= len(priors) * d:
            return _build_low_rank_function(factors, center, whitened, rank), squared_norms
        # With two classes one weight vector can be 0, so that scoring long rows is limited by memory bandwidth only.
        weights = whitened[1] - whitened if len(priors) == 2 else -whitened
        return _build_linear_function(
            factors, center, apply_transposed_whitener(factors.score_function, 2 * weights)
        ), squared_norms

    # Linear scores grow with the squared distance between the means, so their differences would cancel.
    # Distances within the span of the means do not.
    center = factors.means[np.abs(factors.means / factors.scales).max(axis=1).argmin()]
    if rank is None:
        axes = np.linalg.qr(whiten_vectors(factors.score_function, factors.means - center).T)[0].T
    else:
        axes = _decompose_means(whitened, priors, rank)[1]
    coordinates = _build_linear_function(factors, center, apply_transposed_whitener(factors.score_function, axes))
    distances = replace(coordinates, kind=ScoreKind.DIAGONAL, means=factors.means, diagonal=np.ones((1, len(axes))))
    return distances, np.zeros(len(priors))


@limit_blas_threads
def build_relative_scores(factors: Factorization, center: Array) -> tuple[ScoreFunction, Array]:
    """Return a linear function and (K,) offsets for each squared distance minus the squared distance to `center`."""
    whitened = whiten_vectors(factors.score_function, factors.means - center)
    score_function = _build_linear_function(
        factors, center, apply_transposed_whitener(factors.score_function, -2 * whitened)
    )
    return score_function, np.vecdot(whitened, whitened)


@limit_blas_threads
def compute_hyperplanes(
    factors: Factorization, priors: Array, log_priors: Array, rank: int | None
) -> tuple[Array, Array]:
    """Return the (K, d) coefficients and (K,) intercepts of the decision function, or their differences if K is 2."""
    center, whitened = _whiten_centered_means(factors, priors, rank)
    coefficients = expand_columns(factors.score_function, apply_transposed_whitener(factors.score_function, whitened))
    intercepts = log_priors - 0.5 * np.einsum("ij,ij->i", whitened, whitened) - coefficients @ center
    return (np.diff(coefficients, axis=0), np.diff(intercepts)) if len(priors) == 2 else (coefficients, intercepts)


def _build_linear_function(factors: Factorization, center: Array, coefficients: Array) -> ScoreFunction:
    columns = factors.score_function.columns
    feature_ranges = compute_feature_range(center, factors.means, factors.scales).take(columns)
    return ScoreFunction(ScoreKind.LINEAR, center, columns, feature_ranges, coefficients)


def _build_low_rank_function(
    factors: Factorization, center: Array, whitened: Array, rank: int
) -> LowRankLinearFunction:
    """Return the linear scores for the `whitened` means, (K, directions), which span at most `rank` dimensions."""
    axes = _decompose_means(whitened, np.ones(len(whitened)), rank)[1]
    basis = apply_transposed_whitener(factors.score_function, axes)
    coefficients = -2 * whitened @ axes.T
    function = _build_linear_function(factors, center, coefficients @ basis)
    return LowRankLinearFunction(**vars(function), basis=basis, coefficients=coefficients)


def _whiten_centered_means(factors: Factorization, priors: Array, rank: int | None = None) -> tuple[Array, Array]:
    """Return the `priors`-weighted center, and the whitened `factors.means - center` on `rank` discriminants."""
    means = factors.means
    center = means[0] + priors.dot(means - means[0])  # exact in a constant column
    whitened = whiten_vectors(factors.score_function, means - center)
    if rank is not None:
        _, axes = _decompose_means(whitened, priors, rank)
        whitened = whitened @ axes.T @ axes
    return center, whitened


def _decompose_means(whitened: Array, priors: Array, count: int) -> tuple[Array, Array]:
    """Return the leading `count` singular values and right singular vectors of the prior-weighted `whitened` means."""
    _, singular_values, axes = np.linalg.svd(np.sqrt(priors)[:, None] * whitened, full_matrices=False)
    return singular_values[:count], axes[:count]


@dataclass(eq=False)
class DiscriminantProjection:
    """Fisher's discriminants: the generalized eigenvectors of the between-class and within-class scatter matrices.

    `directions` is sorted by descending `eigenvalues`, and scaled to unit within-class variance.
    """

    factors: Factorization
    center: Array
    directions: Array  # in rows, on the retained columns
    eigenvalues: Array

    @property
    def scalings(self) -> Array:
        """`directions` transposed and expanded to all d input columns, with shape (d, component count)."""
        return expand_columns(self.factors.score_function, self.directions).T

    @property
    def variance_ratios(self) -> Array:
        return self.eigenvalues / (self.eigenvalues.sum() or 1)

    @property
    def canonical_correlations(self) -> Array:
        return np.sqrt(self.eigenvalues / (1 + self.eigenvalues))

    @property
    def wilks_lambda(self) -> float:
        return float(np.exp(-np.log1p(self.eigenvalues).sum()))

    @weak_memoize
    def get_transform_query(self, component_count: int) -> ScoreQuery:
        """Return the query for the first `component_count` discriminant coordinates."""
        return ScoreQuery.from_score_function(
            _build_linear_function(self.factors, self.center, self.directions[:component_count])
        )


@limit_blas_threads
def compute_projection(factors: Factorization, priors: Array, ddof_correction: float) -> DiscriminantProjection:
    """Return the min(K - 1, d) Fisher discriminants of `factors`. Directions beyond the rank of the data are 0.

    `ddof_correction`, the ratio of the total weight to the covariance's divisor, multiplies the eigenvalues.
    """
    center, whitened = _whiten_centered_means(factors, priors)
    component_count = min(len(priors) - 1, len(center))
    singular_values, axes = _decompose_means(whitened, priors, component_count)
    magnitudes = (np.abs(factors.means).max(axis=0) + factors.scales)[factors.score_function.columns]
    error_scales = np.linalg.norm(
        apply_transposed_whitener(factors.score_function, axes) * magnitudes, axis=1
    ) + singular_values.max(initial=0)
    nonzero_mask = singular_values > 2e-15 * error_scales
    axes = axes[nonzero_mask]

    # The first class with a nonzero coordinate gets a negative one. This sign convention does not depend on units.
    coordinates = axes @ whitened.T
    off_center_mask = np.abs(coordinates) > 1e-6 * np.abs(coordinates).max(axis=1, keepdims=True)
    axes *= -np.sign(coordinates[np.arange(len(axes)), off_center_mask.argmax(axis=1)])[:, None]

    eigenvalues = np.zeros(component_count)
    eigenvalues[: len(axes)] = ddof_correction * singular_values[nonzero_mask] ** 2
    axes = _extend_basis(axes, factors, component_count)
    directions = np.zeros((component_count, factors.score_function.columns.size))
    directions[: len(axes)] = apply_transposed_whitener(factors.score_function, axes)
    return DiscriminantProjection(factors, center, directions, eigenvalues)


def _extend_basis(axes: Array, factors: Factorization, count: int) -> Array:
    """Extend the orthonormal `axes` to `count` rows by Gram-Schmidt on the whitened columns, which is deterministic."""
    for j in factors.score_function.columns:
        if len(axes) >= min(count, axes.shape[1]):
            break
        candidate = whiten_vectors(factors.score_function, np.eye(1, len(factors.scales), j) * factors.scales)
        residual = candidate - candidate @ axes.T @ axes
        if np.linalg.norm(residual) > 1e-5 * np.linalg.norm(candidate):
            axes = np.concatenate([axes, residual / np.linalg.norm(residual)])
    return axes


def compute_between_scatter(means: Array, priors: Array, weight_sum: float) -> Array:
    """Return the (d, d) between-class scatter S_b, in which each class has the weight `weight_sum` times its prior."""
    deviations = means - means[0]
    deviations -= priors @ deviations
    return np.matmul(deviations.T * (weight_sum * priors), deviations)
