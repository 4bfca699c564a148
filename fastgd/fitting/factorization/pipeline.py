"""Covariance factorization in three steps: subspace selection, repair and inversion."""

from dataclasses import replace
from typing import Literal

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.factorization.constants import VARIANCE_FLOOR
from fastgd.fitting.factorization.inversion import Inverse, compute_pseudo_inverse, invert_by_woodbury, invert_full_rank
from fastgd.fitting.factorization.layouts import allocate_factors
from fastgd.fitting.factorization.repair import get_min_degrees_of_freedom, repair_covariances
from fastgd.fitting.factorization.standardization import Standardization, compute_standardization
from fastgd.fitting.factorization.subspace import (
    Subspace,
    build_full_space,
    select_pseudo_inverse_subspace,
    select_subspace,
)
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.scoring.score_function import MAX_CENTERING_DISTANCE, ScoreFunction, ScoreKind

SingularPolicy = Literal["floor", "pinv", "raise"]


def factorize_covariances(
    gaussians: GaussianParameters,
    singular: SingularPolicy = "floor",
    tol: float | None = None,
    column_order: Array | None = None,
) -> Factorization:
    """Return the factorization of `gaussians` under the policy `singular`, with the rank tolerance `tol`.

    With singular="raise", singular covariances are repaired too. The caller checks the ranks and raises.
    Triangular factors of all the columns have the (d,) `column_order`, if it is given.
    """
    units = compute_standardization(gaussians, tol)
    subspace = build_full_space(gaussians, units)
    subspace.scaled.column_order = column_order
    # With diagonal loading in every column no covariance is singular, and the pseudo-inverse is the inverse.
    if singular == "pinv" and (units.constant_mask.any() or subspace.scaled.negligible_loading_mask.any()):
        return _factorize_pseudo_inverse(subspace, gaussians, units)

    varying_count = len(units.scales) - int(np.count_nonzero(units.constant_mask))
    expects_repair = (
        singular == "floor"
        and varying_count <= gaussians.min_degrees_of_freedom < get_min_degrees_of_freedom(varying_count)
    )
    subspace = select_subspace(subspace, gaussians, units, expects_repair)
    repair = repair_covariances(subspace, gaussians, unregularized=singular == "raise")
    ranks = subspace.scaled.ranks
    if repair.scaled is not subspace.scaled:
        subspace = replace(subspace, scaled=repair.scaled)  # frees the factors of the rank test
    axes = subspace.axes
    diagonal_loading = gaussians.covariances.diagonal_loading if subspace.is_shrunk else None
    invert_covariances = invert_full_rank if axes is None or diagonal_loading is None else invert_by_woodbury
    inverse = invert_covariances(repair.scaled)
    distance = _build_subspace_distance(subspace, inverse, gaussians, units)
    log_determinants = inverse.log_determinants
    if subspace.span is not None:
        log_determinants = log_determinants + subspace.span.log_volume
    if axes is not None:
        complement_dimension = subspace.dimension - len(axes.basis)
        variances = repair.complement_variance if diagonal_loading is None else diagonal_loading[:, 0]
        log_determinants = log_determinants + complement_dimension * np.log(variances) + 2 * np.log(axes.scales).sum()
        if complement_dimension and diagonal_loading is not None:  # the complement variance differs between classes
            distance = _add_complement_variances(distance, diagonal_loading[:, 0])
            ranks = ranks + complement_dimension
    return Factorization(
        score_function=distance,
        complement_terms=_build_complement_terms(subspace, repair.complement_variance, gaussians, units),
        scales=units.scales,
        log_determinants=log_determinants,
        dimensions=np.full(len(ranks), subspace.dimension),
        ranks=ranks,
        repaired=repair.repaired_mask,
        direction_count=subspace.full_rank,
        singularity_measure=inverse.singularity_measure,
    )


def _factorize_pseudo_inverse(
    full_space: Subspace, gaussians: GaussianParameters, units: Standardization
) -> Factorization:
    subspace, basis_log_determinant = select_pseudo_inverse_subspace(full_space)
    ranks = subspace.scaled.ranks
    inverse = compute_pseudo_inverse(subspace.scaled)
    return Factorization(
        score_function=_build_subspace_distance(subspace, inverse, gaussians, units),
        complement_terms=(),
        scales=units.scales,
        log_determinants=inverse.log_determinants + basis_log_determinant,
        dimensions=ranks,
        ranks=ranks,
        repaired=np.zeros(len(ranks), bool),
        direction_count=subspace.full_rank,
        singularity_measure=inverse.singularity_measure,
    )


def _build_subspace_distance(
    subspace: Subspace, inverse: Inverse, gaussians: GaussianParameters, units: Standardization
) -> ScoreFunction:
    """Return the score function for the squared distances within `subspace`."""
    projection = subspace.basis if inverse.order.size else None
    if projection is not None and subspace.axes is None and inverse.triangular:
        rank, d = projection.shape
        # A (d, d) triangle per covariance may need fewer multiplications than the projection and (rank, rank) ones.
        if len(inverse.log_determinants) * (d**2 - rank**2) <= 2 * projection.size:
            inverse = _merge_projection(inverse, projection)
            projection = None
    columns = subspace.columns[inverse.order] if projection is None else subspace.columns
    kind = ScoreKind.WHITENED if inverse.diagonal is None else ScoreKind.DIAGONAL
    distance = ScoreFunction.from_means(kind, gaussians.means, units.scales, columns)
    distance.factors = inverse.factors
    distance.triangular = inverse.triangular
    distance.block_counts = inverse.block_counts
    if inverse.shared_vectors is not None:
        return replace(distance, kind=ScoreKind.SCALED, projection=inverse.shared_vectors, input_scale=inverse.diagonal)
    distance.projection = projection
    distance.diagonal = inverse.diagonal
    return distance


def _merge_projection(inverse: Inverse, projection: Array) -> Inverse:
    """Return `inverse` with each factor multiplied by the (rank, d) `projection` and zero-padded to (d, d).

    `projection` is the last rows of a lower triangular matrix, so the padded factors are lower triangular.
    """
    rank, d = projection.shape
    factors = inverse.factors
    assert factors is not None
    merged = allocate_factors(len(factors), d, d)
    linear_algebra.map_matrix_batches(
        lambda batch: np.matmul(factors[batch], projection, out=merged[batch, -rank:]), len(factors), d**2
    )
    return inverse._replace(order=np.arange(d), factors=merged)


def _add_complement_variances(distance: ScoreFunction, variances: Array) -> ScoreFunction:
    """Return `distance` extended to the null space of its projection, where class k has variance `variances[k]`."""
    assert distance.diagonal is not None
    input_scale = np.outer(variances**-0.5, np.ones(distance.columns.size))
    diagonal = np.sqrt(np.maximum(1 / variances[:, None] - distance.diagonal**2, 0))
    return replace(distance, kind=ScoreKind.NESTED, input_scale=input_scale, diagonal=diagonal)


def _build_complement_terms(
    subspace: Subspace, complement_variance: float, gaussians: GaussianParameters, units: Standardization
) -> tuple[ScoreFunction, ...]:
    """Return the distance terms for the directions outside `subspace`, which are equal for all classes."""
    columns = subspace.columns
    span = subspace.span
    axes = subspace.axes
    if span is None and axes is None and columns.size == len(units.scales):
        return ()
    origins = gaussians.means[:1]
    feature_ranges = units.scales + np.abs(gaussians.means - origins).max(axis=0)
    terms = []
    if span is not None:
        factors = np.ascontiguousarray(span.constraints[None] / (VARIANCE_FLOOR**0.5 * span.scales))
        terms.append(
            replace(ScoreFunction.from_means(ScoreKind.WHITENED, origins, feature_ranges, columns), factors=factors)
        )
    if axes is not None and not subspace.is_shrunk and len(axes.basis) < subspace.dimension:
        # This term is a difference of squares, which loses precision far from its origin.
        if units.between_variances.max() > MAX_CENTERING_DISTANCE**2 / columns.size:
            term = ScoreFunction.from_means(ScoreKind.DIAGONAL, gaussians.means, units.scales, columns)
        else:
            term = ScoreFunction.from_means(ScoreKind.DIAGONAL, origins, feature_ranges, columns)
        inverse_scale = complement_variance**-0.5
        term.diagonal = inverse_scale / axes.scales[None]
        if len(axes.basis):
            diagonal = np.full((1, len(axes.basis)), inverse_scale)
            term = replace(
                term, kind=ScoreKind.NESTED, projection=axes.basis, input_scale=term.diagonal, diagonal=diagonal
            )
        terms.append(term)
    if (constant_columns := units.constant_mask.nonzero()[0]).size:
        diagonal = 1 / (VARIANCE_FLOOR**0.5 * units.scales[None, constant_columns])
        terms.append(
            replace(
                ScoreFunction.from_means(ScoreKind.DIAGONAL, origins, units.scales, constant_columns), diagonal=diagonal
            )
        )
    return tuple(terms)
