"""Selection of the subspace in which classes are compared. All classes drop the same directions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.factorization.constraints import Span, compute_span, find_constraints
from fastgd.fitting.factorization.inversion import compute_pseudo_inverse_factor
from fastgd.fitting.factorization.rank import ScaledCovariances, has_low_rank_factors
from fastgd.fitting.factorization.standardization import Standardization
from fastgd.fitting.moments.scatter import LowRankScatter


class PrincipalAxes(NamedTuple):
    """The eigenvectors of the pooled covariance as coordinates. Along the null axes only the class means vary."""

    basis: Array  # in rows, applied to the unscaled columns or to the coordinates of the span
    scales: Array  # of those inputs; `basis * scales` is orthonormal
    variances: Array
    null_mask: Array
    tolerance: Array


@dataclass(eq=False)
class Subspace:
    """Covariances in reduced coordinates: select `columns`, project onto `span` (if set), rotate to `axes` (if set)."""

    columns: Array
    scaled: ScaledCovariances
    pooling_weights: Array  # (G,), the weight of each covariance in the pooled covariance
    tolerance: Array  # of the pooled covariance, for each coordinate before `axes`
    is_shrunk: bool  # the covariances have diagonal loading, so they have no common null direction
    is_wide: bool = False  # the distinct rows have fewer degrees of freedom than there are varying columns
    axes: PrincipalAxes | None = None
    span: Span | None = None  # if the columns satisfy linear constraints

    @property
    def dimension(self) -> int:
        """The number of columns, minus the number of constraints among them."""
        return self.columns.size if self.span is None else len(self.span.basis)

    @property
    def basis(self) -> Array | None:
        """The matrix that maps the columns to the coordinates, or None for the identity."""
        if self.span is None:
            return None if self.axes is None else self.axes.basis
        basis = self.span.basis / self.span.scales
        return basis if self.axes is None else limit_blas_threads(np.matmul)(self.axes.basis, basis)

    @property
    def full_rank(self) -> int:
        """The nonsingular rank: the column count if `is_wide` or `is_shrunk`, else `scaled.dimension`."""
        return self.columns.size if self.is_wide or self.is_shrunk else self.scaled.dimension

    @property
    def has_low_rank_scatter(self) -> bool:
        """Whether each covariance is diagonal plus low-rank on the pooled axes, for any amount of pooling."""
        return has_low_rank_factors(self.scaled.covariances.scatter)

    @property
    def separator_mask(self) -> Array:
        """A mask of the coordinates in which only the class means vary."""
        return np.zeros(self.scaled.dimension, bool) if self.axes is None else self.axes.null_mask

    @cached_property
    def pooled(self) -> ScaledCovariances:
        """The pooled covariance, in the coordinates of `scaled`."""
        covariances = self.scaled.covariances
        if self.axes is not None:
            pooled = Covariances.from_variances(self.axes.variances[None])
            return ScaledCovariances(pooled, self.scaled.scales, self.axes.tolerance[None])
        if len(covariances) == 1:
            return self.scaled
        if covariances.pooled_scatter is None:
            pooled = covariances.compute_weighted_mean(self.pooling_weights)
        else:  # partially pooled covariances already store the pooled scatter
            trace = (self.pooling_weights @ covariances.variances).sum()
            weight = trace / covariances.pooled_scatter.compute_diagonals().sum(initial=1e-300)
            pooled = Covariances(covariances.pooled_scatter, np.array([weight]))
        return ScaledCovariances(pooled, self.scaled.scales, self.tolerance[None])


def build_full_space(gaussians: GaussianParameters, units: Standardization) -> Subspace:
    """Return the `Subspace` of all columns of `gaussians`. Diagonal loading within rounding error of 0 is removed."""
    covariances = gaussians.covariances
    loading = covariances.diagonal_loading
    is_shrunk = loading is not None and bool((loading > units.arithmetic_error * covariances.variances).any())
    if loading is not None and not is_shrunk:
        covariances = replace(covariances, diagonal_loading=None)
    separation = units.between_variances if len(covariances) > 1 else None
    scaled = ScaledCovariances(covariances, units.scales, units.tolerances, separation)
    return Subspace(np.arange(scaled.dimension), scaled, gaussians.pooling_weights, units.pooled_tolerance, is_shrunk)


def select_pseudo_inverse_subspace(subspace: Subspace) -> tuple[Subspace, float]:
    """Return the subspace for singular="pinv", and the term that its basis adds to each log determinant."""
    is_partially_pooled = subspace.scaled.covariances.pooled_weights is not None
    if is_partially_pooled and not subspace.is_shrunk and subspace.has_low_rank_scatter and subspace.pooled.ranks[0]:
        return _whiten_by_pooled_covariance(subspace)
    return subspace, 0.0


@limit_blas_threads
def _whiten_by_pooled_covariance(subspace: Subspace) -> tuple[Subspace, float]:
    """Return `subspace` whitened by its pooled covariance, and that covariance's log pseudo-determinant.

    Each partially pooled covariance becomes a multiple of the identity plus a low-rank term.
    """
    covariances = subspace.scaled.covariances
    scales = subspace.scaled.scales
    assert covariances.pooled_weights is not None
    basis, log_determinant = compute_pseudo_inverse_factor(subspace.pooled, 0)
    ones = np.ones(len(basis))
    tolerances = subspace.scaled.tolerances @ (basis * scales).T ** 2
    loading = np.outer(covariances.pooled_weights / subspace.pooled.covariances.weights[0], ones)
    if (loading <= tolerances).any():  # the pooled term is below the rounding error
        return subspace, 0.0
    whitened = Covariances(covariances.scatter.project_onto(basis), covariances.weights, loading)
    axes = PrincipalAxes(basis, scales, ones, np.zeros(len(basis), bool), 0 * ones)
    scaled = ScaledCovariances(whitened, ones, tolerances)
    return replace(subspace, scaled=scaled, is_wide=True, axes=axes), log_determinant


def select_subspace(
    subspace: Subspace, gaussians: GaussianParameters, units: Standardization, expects_repair: bool
) -> Subspace:
    """Return `subspace` without constant columns and linear constraints, on the pooled axes if still singular.

    Covariances with low-rank scatter may also be rotated to those axes, where they are cheaper to invert.
    """
    if units.constant_mask.any():
        columns = (~units.constant_mask).nonzero()[0]
        scaled = subspace.scaled.select_coordinates(columns)
        subspace = replace(subspace, columns=columns, scaled=scaled, tolerance=subspace.tolerance[columns])
    scaled = subspace.scaled
    if subspace.is_shrunk:
        return _rotate_shrunk_covariances(subspace) if _is_isotropic_low_rank(subspace) else subspace
    subspace.is_wide = gaussians.degrees_of_freedom < scaled.dimension
    scaled.expects_repair = expects_repair
    if not scaled.dimension or (not (subspace.is_wide or subspace.has_low_rank_scatter) and scaled.has_full_rank()):
        return subspace
    return _remove_null_directions(subspace, gaussians, units)


@limit_blas_threads
def _remove_null_directions(subspace: Subspace, gaussians: GaussianParameters, units: Standardization) -> Subspace:
    # Both are singular by construction. The first can be dense, as after a removal, which must not change the result.
    has_few_rows = gaussians.degrees_of_freedom < len(units.scales)
    if has_few_rows or isinstance(subspace.pooled.covariances.scatter, LowRankScatter):
        rotated = _rotate_to_pooled_axes(subspace, gaussians, units)
        if rotated.is_wide or rotated.separator_mask.any():
            return rotated
    constraints, separator_count = find_constraints(
        subspace.pooled.cholesky, units.mean_deviations[:, subspace.columns]
    )
    if separator_count or len(constraints) == subspace.columns.size:
        return _rotate_to_pooled_axes(subspace, gaussians, units)
    reduced = _project_onto_span(subspace, constraints) if len(constraints) else subspace
    if not reduced.has_low_rank_scatter:
        return reduced
    rotated = _rotate_to_pooled_axes(reduced, gaussians, units)
    if reduced.span is not None and rotated.scaled.dimension < reduced.dimension:  # Cholesky missed a null direction
        return _rotate_to_pooled_axes(subspace, gaussians, units)
    return rotated


def _project_onto_span(subspace: Subspace, constraints: Array) -> Subspace:
    scaled = subspace.scaled
    order = (
        np.arange(scaled.dimension)
        if scaled.separation is None
        else linear_algebra.compute_pruning_order(scaled.separation)
    )
    span = compute_span(constraints[:, order], scaled.scales[order], subspace.tolerance[order])
    basis = span.basis.take(order.argsort(), axis=1)
    squared_loadings = basis.T**2
    projected = ScaledCovariances(
        covariances=scaled.covariances.project_onto(basis / scaled.scales),
        scales=np.ones(len(basis)),
        tolerances=scaled.tolerances @ squared_loadings,
        expects_repair=scaled.expects_repair,
    )
    tolerance = subspace.tolerance @ squared_loadings
    return replace(subspace, columns=subspace.columns[order], scaled=projected, tolerance=tolerance, span=span)


def _rotate_to_pooled_axes(subspace: Subspace, gaussians: GaussianParameters, units: Standardization) -> Subspace:
    mean_deviations = units.mean_deviations[:, subspace.columns]
    if (basis := subspace.basis) is not None:
        mean_deviations = mean_deviations @ basis.T
    axes = _compute_pooled_axes(subspace.pooled, mean_deviations)
    covariances = subspace.scaled.covariances
    rotated = Covariances.from_variances(axes.variances[None])
    if len(covariances) > 1:
        pooling = np.zeros(len(covariances))
        if covariances.pooled_weights is not None:
            pooling = covariances.pooled_weights / (subspace.pooled.covariances.weights[0] or 1)
        rotated = Covariances(covariances.scatter.project_onto(axes.basis), covariances.weights).add_pooled_term(
            pooling, rotated
        )
    scaled = ScaledCovariances(
        rotated, np.ones(len(axes.basis)), axes.tolerance + units.arithmetic_error * rotated.variances
    )

    # Duplicates and weights inflate the sample counts. Few distinct rows still leave directions without variance,
    # and K - 1 perfect separators.
    has_wide_spectrum = scaled.dimension < subspace.dimension and axes.null_mask.sum() >= len(gaussians.means) - 1
    is_wide = subspace.is_wide or bool(has_wide_spectrum and not gaussians.has_enough_distinct_rows)
    return replace(subspace, scaled=scaled, axes=axes, is_wide=is_wide)


def _compute_pooled_axes(pooled: ScaledCovariances, mean_deviations: Array) -> PrincipalAxes:
    """Return the non-null eigenvectors of `pooled`, then the null directions in which `mean_deviations` is nonzero."""
    values, basis = pooled.compute_nonzero_spectrum(0)
    (tolerance,) = pooled.tolerances
    if len(basis) < pooled.dimension:
        deviations = mean_deviations / pooled.scales
        rounding_error = 1e-15 * np.linalg.norm(deviations)
        _, singular_values, separators = np.linalg.svd(deviations - deviations @ basis.T @ basis, full_matrices=False)
        nonzero_mask = singular_values**2 > separators**2 @ tolerance + rounding_error**2
        separators = separators[nonzero_mask][: pooled.dimension - len(basis)]
        basis = np.concatenate([basis, np.linalg.qr((separators - separators @ basis.T @ basis).T)[0].T])
    axis_tolerance = np.einsum("ij,ij,j->i", basis, basis, tolerance)
    variances = np.pad(values, (0, len(basis) - len(values)))
    basis /= pooled.scales
    return PrincipalAxes(basis, pooled.scales, variances, np.arange(len(basis)) >= len(values), axis_tolerance)


def _is_isotropic_low_rank(subspace: Subspace) -> bool:
    """Return whether each covariance is a pooled term, plus a multiple of the identity, plus a low-rank term."""
    covariances = subspace.scaled.covariances
    if covariances.pooled_scatter is None or covariances.diagonal_loading is None or not subspace.has_low_rank_scatter:
        return False
    return bool((covariances.diagonal_loading == covariances.diagonal_loading[:, :1]).all())


@limit_blas_threads
def _rotate_shrunk_covariances(subspace: Subspace) -> Subspace:
    """Rotate `subspace` to the eigenvectors of the unstandardized `pooled_scatter`, so that no class copies it."""
    covariances = subspace.scaled.covariances
    assert (
        covariances.pooled_scatter is not None
        and covariances.pooled_weights is not None
        and covariances.diagonal_loading is not None
    )
    ones = np.ones(subspace.scaled.dimension)
    # The rank test squares the eigenvalues, so they are normalized to prevent overflow and underflow.
    trace = covariances.pooled_scatter.compute_diagonals().sum() or 1.0
    pooled = Covariances(covariances.pooled_scatter, np.array([1 / trace]))
    fractions, basis = ScaledCovariances(pooled, ones, 1e-15 * ones[None]).compute_nonzero_spectrum(0)
    values = trace * fractions
    loading = np.outer(covariances.pooled_weights, values) + covariances.diagonal_loading[:, :1]
    rotated = Covariances(covariances.scatter.project_onto(basis), covariances.weights, loading)
    scaled = ScaledCovariances(rotated, np.ones(len(values)), np.zeros(loading.shape))
    axes = PrincipalAxes(basis, ones, values, np.zeros(len(values), bool), 0 * values)
    return replace(subspace, scaled=scaled, axes=axes)
