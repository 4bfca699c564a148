"""Regularization of small-sample and singular covariances. In standardized units, with P the pooled covariance:

- The *ridge* f is the median of P's nonzero eigenvalues, and at most `VARIANCE_FLOOR`.
- The *sample deficit* of a covariance is 1 while it has fewer degrees of freedom than directions, and then decreases.
- A covariance that is estimated from all samples gains its deficit times f, and is rescaled to P's trace.
- A class covariance S becomes (1 - a/4) S + a (P/4 + f I), where a is the deficit of the smallest class. If only that
  class were regularized, the overfitted classes would outscore it. So only classes with many samples are exempt.
- Remaining null directions get a variance floor: those of P in all classes, and then those of each class.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.estimator import SampleSizeScope
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.factorization.constants import (
    LOW_VARIANCE_RATIO,
    MAX_POOLED_WEIGHT,
    MIN_SEPARATION,
    MIN_VARIANCE,
    SAMPLES_PER_FEATURE_CUTOFF,
    VARIANCE_FLOOR,
)
from fastgd.fitting.factorization.rank import ScaledCovariances
from fastgd.fitting.factorization.subspace import Subspace
from fastgd.scoring.regularization import compute_repair_weights


class Repair(NamedTuple):
    """Full-rank covariances `scaled`, with the `repaired_mask` of those that were regularized."""

    scaled: ScaledCovariances
    repaired_mask: Array  # (G,)
    complement_variance: float = VARIANCE_FLOOR  # along the directions that are orthogonal to the subspace


def compute_sample_deficit(degrees_of_freedom: float, dimension: int) -> float:
    """Return 1 if `degrees_of_freedom` < `dimension`, decreasing linearly to 0 at 2 * `dimension` - 4."""
    if degrees_of_freedom < dimension:
        return 1.0
    return max(0, get_min_degrees_of_freedom(dimension) - degrees_of_freedom) / max(dimension - 3, 1)


def get_min_degrees_of_freedom(dimension: int) -> int:
    """Return max(2 * `dimension` - 4, `dimension`), the degrees of freedom at which the sample deficit is 0."""
    return max(2 * dimension - 4, dimension)


def compute_regularization_weights(sample_counts: Array, dimension: int, is_wide: bool) -> Array:
    """Return the (K,) regularization weights in [0, 1] for classes with `sample_counts` in `dimension` directions.

    Each is the smallest class's sample deficit, reduced for large classes. All are 1 if `is_wide`.
    """
    deficit = max(is_wide, compute_sample_deficit(float(sample_counts.min()) - 1, dimension))
    if not deficit:
        return np.zeros(len(sample_counts))
    return deficit * np.clip(2 - sample_counts / (SAMPLES_PER_FEATURE_CUTOFF * dimension), is_wide, 1)


def repair_covariances(subspace: Subspace, gaussians: GaussianParameters, unregularized: bool) -> Repair:
    """Return the repaired covariances on `subspace`. With `unregularized`, only singular covariances change."""
    scaled = subspace.scaled
    singular_mask = scaled.ranks < scaled.dimension
    if subspace.is_shrunk:
        return Repair(_floor_unloaded_columns(scaled, singular_mask) if singular_mask.any() else scaled, singular_mask)
    deficit = (
        0.0
        if unregularized
        else max(subspace.is_wide, compute_sample_deficit(gaussians.degrees_of_freedom, subspace.dimension))
    )
    if gaussians.sample_size_scope is SampleSizeScope.CLASS and not unregularized:
        weights = compute_regularization_weights(gaussians.sample_counts, subspace.dimension, subspace.is_wide)
    else:
        weights = np.full(len(singular_mask), float(deficit))
    if not (weights.any() or singular_mask.any()):
        return Repair(scaled, singular_mask)
    return _apply_regularization(subspace, gaussians, deficit, weights)


@limit_blas_threads
def _apply_regularization(subspace: Subspace, gaussians: GaussianParameters, deficit: float, weights: Array) -> Repair:
    """Regularize the covariances of `subspace` by the (G,) `weights` and the pooled sample `deficit`."""
    scaled = subspace.scaled
    pooled = subspace.pooled
    separator_mask = subspace.separator_mask
    ridge = (
        _compute_ridge(pooled.select_coordinates((~separator_mask).nonzero()[0])) if weights.any() else VARIANCE_FLOOR
    )
    separator_floor = _compute_separator_floor(subspace, gaussians, deficit)
    separator_variances = separator_mask * (deficit * ridge + (1 - deficit) * separator_floor)
    is_per_class = gaussians.sample_size_scope is SampleSizeScope.CLASS
    trace = (pooled.covariances.variances / scaled.scales**2).sum()
    trace_factor = subspace.dimension / trace if trace and not is_per_class else 0.0
    pooled_weights, ridges, gains = compute_repair_weights(
        weights, ridge, MAX_POOLED_WEIGHT * is_per_class, trace_factor
    )
    loading = (np.outer(ridges, ~separator_mask) + separator_variances) * scaled.scales**2
    repaired = scaled.covariances.scale_and_load(1 - pooled_weights, loading).add_pooled_term(
        pooled_weights, pooled.covariances
    )

    singular_mask = scaled.ranks < np.count_nonzero(~separator_mask)
    if singular_indices := (singular_mask & (weights < 1)).nonzero()[0].tolist():
        separator_loading = np.broadcast_to(separator_variances, loading.shape)
        loaded = replace(scaled, covariances=scaled.covariances.scale_and_load(1.0, separator_loading))
        reference_covariance = pooled.compute_standardized_matrix(0) + np.diag(separator_variances)
        matrices = repaired.to_matrices()

        def add_floor_term(index: int) -> None:
            term = _compute_floor_term(loaded, index, reference_covariance, subspace, gaussians)
            matrices[index] += (1 - weights[index]) * term * scaled.scales * scaled.scales[:, None]

        linear_algebra.map_matrices(add_floor_term, singular_indices, scaled.dimension)
        repaired = Covariances.from_matrices(matrices)

    gain = float(gains[0])  # equal for all covariances
    return Repair(
        scaled=scaled.replace_with_full_rank(repaired.scale_and_load(gain)),
        repaired_mask=singular_mask | (weights > 0) | separator_mask.any(),
        complement_variance=gain * (deficit * ridge + (1 - deficit) * VARIANCE_FLOOR),
    )


def _compute_ridge(pooled: ScaledCovariances) -> float:
    return (
        max(pooled.compute_median_eigenvalue(VARIANCE_FLOOR), pooled.tolerances.min())
        if pooled.dimension
        else VARIANCE_FLOOR
    )


def _compute_floor_term(
    scaled: ScaledCovariances,
    index: int,
    reference_covariance: Array,
    subspace: Subspace,
    gaussians: GaussianParameters,
) -> Array:
    """Return the standardized matrix that raises eigenvalues of singular covariance `index` to the variance floor.

    It raises the null eigenvalues, and those whose eigenvectors load on columns with a variance below the floor.
    """
    values, vectors, null_mask = scaled.compute_full_spectrum(index)
    # Any basis of the null space is a set of eigenvectors. The principal axes of the reference make the result unique.
    null_vectors = vectors[null_mask]
    vectors[null_mask] = np.linalg.eigh(null_vectors @ reference_covariance @ null_vectors.T)[1].T @ null_vectors
    scales = scaled.scales if subspace.axes is None else subspace.axes.scales
    loadings = vectors if subspace.axes is None else vectors @ subspace.axes.basis * scales
    leverages = None
    if subspace.span is not None:
        scales = subspace.span.scales
        leverages = subspace.span.leverages
        loadings = loadings @ subspace.span.loadings
    variances = gaussians.covariances.variances[index, subspace.columns] / scales**2
    floor = _compute_class_variance_floor(variances, leverages)
    column_floors = values + loadings**2 @ np.maximum(floor - variances, 0)

    candidates = null_mask | (column_floors > values)
    vectors = vectors[candidates]
    pooled_floors = floor * np.einsum("ij,ij->i", vectors @ reference_covariance, vectors)
    null_floors = np.maximum(pooled_floors, 10 * (vectors**2 @ scaled.tolerances[index]))
    floors = np.where(null_mask[candidates], null_floors, np.minimum(pooled_floors, column_floors[candidates]))
    increments = floors - values[candidates]
    root = vectors[increments > 0] * np.sqrt(increments[increments > 0, None])
    return root.T @ root


def _floor_unloaded_columns(scaled: ScaledCovariances, singular_mask: Array) -> ScaledCovariances:
    """Return `scaled` with a per-column variance floor applied to the shrunk covariances in `singular_mask`.

    A diagonal term suffices, since they can be singular only in columns without diagonal loading.
    """
    variances = (scaled.covariances.variances / scaled.scales**2)[singular_mask]
    floors = np.array([_compute_class_variance_floor(class_variances) for class_variances in variances])[:, None]
    unloaded_mask = scaled.negligible_loading_mask[singular_mask]
    loading = np.zeros(scaled.tolerances.shape)
    loading[singular_mask] = np.where(unloaded_mask, floors, np.maximum(floors - variances, 0))
    return scaled.replace_with_full_rank(scaled.covariances.scale_and_load(1.0, loading * scaled.scales**2))


def _compute_class_variance_floor(variances: Array, weights: Array | None = None) -> float:
    """Return the variance floor for a class with the standardized (d,) `variances`.

    It is lower for a low-variance class, whose samples would otherwise be assigned to other classes.
    """
    mask = variances > MIN_VARIANCE
    if not mask.any():
        return VARIANCE_FLOOR
    median = np.median(variances[mask]) if weights is None else _compute_weighted_median(variances[mask], weights[mask])
    return VARIANCE_FLOOR * min(1, LOW_VARIANCE_RATIO * float(median))


def _compute_weighted_median(values: Array, weights: Array) -> float:
    """Return the mean of the sorted `values` over an interval of width 1 at the center of the cumulative `weights`.

    The result is continuous in `weights`, and equals the median if all are 1.
    """
    order = values.argsort()
    edges = np.append(0, weights[order].cumsum())
    overlaps = np.diff(np.clip(edges - edges[-1] / 2, -0.5, 0.5))
    return float(np.average(values[order], weights=overlaps))


def _compute_separator_floor(subspace: Subspace, gaussians: GaussianParameters, deficit: float) -> float:
    """Return the variance along perfect separators that keeps the means `MIN_SEPARATION` deviations apart."""
    axes = subspace.axes
    # With too few samples, which a user-supplied covariance may have had, a null direction is no perfect separator.
    if axes is None or not axes.null_mask.any() or deficit == 1 or gaussians.sample_size_scope is SampleSizeScope.GIVEN:
        return VARIANCE_FLOOR
    from scipy.spatial import KDTree

    tolerance = 50 * np.sqrt(axes.tolerance[axes.null_mask].sum())  # closer means differ only by rounding error
    positions = (gaussians.means - gaussians.means[0])[:, subspace.columns] @ axes.basis[axes.null_mask].T
    positions = positions[np.unique(np.round(positions / tolerance), axis=0, return_index=True)[1]]
    distances = KDTree(positions).query(positions, [2, 3])[0]
    return float(np.min((distances[distances > 2 * tolerance] / MIN_SEPARATION) ** 2, initial=VARIANCE_FLOOR))
