"""Subtraction of moments, with checks that the remainder is valid and accurate.

The pairwise update of Chan, Golub and LeVeque is run backward. `subtract_columns` handles everything that concerns one
column at a time, and `subtract_matrices` and `_subtract_factors` the products of different columns.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.moments.accumulation import Moments, compute_compensated_means
from fastgd.fitting.moments.rounding import ERROR_MARGIN, FLOAT64_EPSILON, RoundingErrors
from fastgd.fitting.moments.scatter import (
    DenseScatter,
    DiagonalScatter,
    LowRankScatter,
    Scatter,
    compute_principal_vectors,
    sum_scatters,
)
from fastgd.validation.dtypes import FLOAT32
from fastgd.validation.nodata import ColumnExtremes

MAX_RELATIVE_ERROR = 1e-8  # of a remaining weight sum or variance
_MAX_FLOAT32_ERROR = 1e-5  # the same, for a scatter whose products were rounded to float32
_MAX_ORDINARY_ERROR = 2e-12  # relative, of a variance; a refit or ten million updates stay below it
_MIN_ACCURATE_EIGENVALUE = 1e4  # relative to the bound on its error
_MIN_CANCELLATION_RATIO = 100  # of a variance before and after one removal, from which its rank is checked
_STEP_EPSILON = 4 * FLOAT64_EPSILON  # the relative error of adding rows and then subtracting them
_MIN_ORDINARY_WEIGHT = 1e-6  # a smaller remainder of a weight sum is taken for the rounding error of decayed weights
_MAX_TINY_CLASS_SIZE = 3  # rows, which can agree closely in a column by chance
_TINY_CLASS_VARIANCE_FRACTION = 1e-3  # of the pooled variance, as the reference for the error in such a class


class PrecisionLossError(ValueError):
    """The remainder of a subtraction is too small relative to the rounding error of its operands."""


class ColumnDifference(NamedTuple):
    """The result of `subtract_columns`."""

    moments: Moments  # of the remaining rows, with diagonal scatter
    class_indices: Array  # (m,): the classes that lost weight
    between_factors: Array  # (m, d): the outer product of each row is subtracted from the scatter of its class
    tolerances: Array  # (groups, d): `RoundingErrors.bound_eigenvalue_errors` of the remainder


def subtract_moments(total: Moments, part: Moments) -> Moments:
    """Return the moments of the rows of `total` that are not in `part`, which has the same classes and `pooled`.

    A class without remaining rows has weight zero. Raise ValueError if `part` cannot be a part of `total`, and
    PrecisionLossError if the remainder is inaccurate.
    """
    if total.is_imputed:
        raise ValueError(
            "Rows cannot be removed from statistics that were estimated with missing values, because every imputed "
            "value depends on them. Call fit on the remaining rows."
        )
    if part.dropped_classes.size:
        raise ValueError(
            "Cannot subtract pooled statistics that were indexed by class, because their scatter includes the other "
            "classes. Compute them from the rows, or with pooled=False."
        )
    if not part.weight_sums.any():
        return total
    remainder, class_indices, between_factors, tolerances = subtract_columns(total, part)
    if total.is_diagonal or part.is_diagonal:
        return remainder
    groups = np.zeros(1, np.int64) if total.pooled else class_indices
    removed = sum_scatters([part.scatter, total.wrap_factors(between_factors, class_indices)]).take_groups(groups)
    varying_mask = remainder.scatter.compute_diagonals()[groups] > 0
    scatter = _subtract_scatter(total.scatter, removed, groups, varying_mask, tolerances[groups])
    remainder = replace(remainder, parts=(scatter,))
    if not has_float32_errors(total):  # otherwise the estimator checks the effect on its posteriors
        _check_directions(total, remainder, groups, tolerances)
    return remainder


def subtract_columns(total: Moments, part: Moments) -> ColumnDifference:
    """Subtract the weight sums, means and scatter diagonals of `part` from those of `total`, and check the result."""
    part_errors = part.errors or part.estimate_errors()
    errors = part_errors.combine_errors(total.errors or total.estimate_errors())
    weight_sums, sample_counts, weight_errors = _subtract_weights(total, part, errors.weight_sums)

    k = part.weight_sums.nonzero()[0]
    total_weights = total.weight_sums[k, None]
    is_emptied = weight_sums[k] == 0
    differences = part.means[k] - total.means[k]
    differences += part.mean_compensation[k] - total.mean_compensation[k]
    if is_emptied.any() and (np.abs(differences) * total_weights > ERROR_MARGIN * errors.sums[k])[is_emptied].any():
        raise _build_mismatch_error("they have the whole weight of a class, but another mean")
    ratios = part.weight_sums[k, None] / np.where(is_emptied, np.inf, weight_sums[k])[:, None]
    shifts = ratios * differences
    between_factors = differences * np.sqrt(ratios * total_weights)

    shift_sizes = np.abs(shifts)
    sum_errors = errors.sums
    # Where a column is constant in a class, the squared error of the mean is all that its scatter contains.
    mean_errors = sum_errors / np.where(total.weight_sums > 0, total.weight_sums, np.inf)[:, None]
    mean_error_scatter = ERROR_MARGIN * sum_errors * mean_errors
    sum_errors[k] = np.hypot(sum_errors[k], _STEP_EPSILON * total_weights * shift_sizes) * ~is_emptied[:, None]
    between_errors = 2 * (sum_errors[k] * shift_sizes + part_errors.sums[k] * (np.abs(differences) + shift_sizes))
    between_diagonals = between_factors**2
    groups = k
    if total.pooled:
        groups = np.zeros(1, np.int64)
        between_errors = between_errors.sum(axis=0)
        mean_error_scatter = mean_error_scatter.sum(axis=0, keepdims=True)
        between_diagonals = between_diagonals.sum(axis=0)
    diagonals = total.scatter.compute_diagonals().copy()
    scatter_errors = errors.scatter.diagonals
    step_errors = _STEP_EPSILON * diagonals[groups] + between_errors + mean_error_scatter[groups]
    scatter_errors[groups] = np.hypot(scatter_errors[groups], step_errors)
    diagonals[groups] -= part.scatter.compute_diagonals()[groups] + between_diagonals

    means = total.means.copy()
    compensation = total.mean_compensation.copy()
    new_means, new_compensation = compute_compensated_means(means[k], compensation[k] - shifts)
    is_nonzero = np.abs(new_means) * weight_sums[k, None] > ERROR_MARGIN * sum_errors[k]
    is_nonzero |= (diagonals[groups] > ERROR_MARGIN * scatter_errors[groups]) & ~is_emptied[:, None]
    means[k] = np.where(is_nonzero, new_means, 0)
    compensation[k] = np.where(is_nonzero, new_compensation, 0)

    errors = RoundingErrors(weight_errors, sum_errors, DiagonalScatter(scatter_errors))
    tolerances = errors.bound_eigenvalue_errors()
    required_count = total.feature_count + np.count_nonzero(weight_sums)
    remainder = replace(
        total,
        weight_sums=weight_sums,
        sample_counts=sample_counts,
        means=means,
        mean_compensation=compensation,
        has_enough_distinct_rows=total.has_enough_distinct_rows and bool(sample_counts.sum() >= required_count),
        parts=(DiagonalScatter(diagonals),),
        extremes=subtract_extremes(total.extremes, part.extremes),
        errors=errors,
    )
    if not (MAX_RELATIVE_ERROR * diagonals[groups] >= scatter_errors[groups]).all():
        error_limit = _MAX_FLOAT32_ERROR if has_float32_errors(total) else MAX_RELATIVE_ERROR
        _resolve_small_variances(remainder, diagonals, scatter_errors, error_limit)
    is_empty_group = [not remainder.pooled_weight_sums.any()] if total.pooled else weight_sums == 0
    if diagonals[is_empty_group].any():
        raise _build_mismatch_error("they have the whole weight of a class, but another variance")
    return ColumnDifference(remainder.tighten_magnitudes(), k, between_factors, tolerances)


def subtract_matrices(matrices: Array, removed: Array, varying_mask: Array, tolerances: Array) -> Array:
    """Return `matrices - removed`, (m, d, d), with zeros outside the columns of `varying_mask`, (m, d).

    Raise ValueError if a result has a negative variance along some direction u, beyond u**2 @ its `tolerances`.
    """
    remainders = matrices - removed
    if not varying_mask.all():
        remainders *= varying_mask[:, None, :] & varying_mask[:, :, None]
    d = matrices.shape[1]
    loading = np.where(varying_mask, tolerances + d * _STEP_EPSILON * remainders.diagonal(0, 1, 2), 1.0)
    terms = linear_algebra.MatrixTerms(remainders, np.ones(len(matrices)), np.empty((0, 0)), np.empty(0), loading)
    if not linear_algebra.exceeds_tolerances(terms, np.ones(d), np.zeros(loading.shape)):
        raise _build_indefinite_error()
    return np.asarray(remainders)


def _subtract_weights(total: Moments, part: Moments, errors: Array) -> tuple[Array, Array, Array]:
    """Return the remaining weight sums, sample counts and errors of the weight sums, each of shape (K,)."""
    is_changed = part.weight_sums > 0
    weight_sums = total.weight_sums - part.weight_sums
    sample_counts = total.sample_counts - part.sample_counts
    errors = np.hypot(errors, FLOAT64_EPSILON * total.weight_sums * is_changed)
    if (MAX_RELATIVE_ERROR * weight_sums >= errors).all() and (sample_counts > 0).all():
        return weight_sums, sample_counts, errors

    tolerances = ERROR_MARGIN * errors
    if (is_negative := weight_sums < -tolerances).any():
        k = is_negative.argmax()
        raise _build_mismatch_error(
            f"their weight in a class is {part.weight_sums[k]:g} of {total.weight_sums[k]:g}, which would leave a "
            "negative count"
        )
    is_empty = weight_sums <= tolerances
    may_hide_rows = ((sample_counts > 0) | (total.sample_counts >= 2**53)) & (tolerances > _MIN_ORDINARY_WEIGHT)
    if (is_changed & np.where(is_empty, may_hide_rows, MAX_RELATIVE_ERROR * weight_sums < errors)).any():
        raise _build_precision_error("weight of a class")
    # The counts can run out before the weights do, if a part of each row's weight is removed.
    sample_counts = np.where(sample_counts > 0, sample_counts, np.minimum(np.ceil(weight_sums), total.sample_counts))
    return np.where(is_empty, 0, weight_sums), np.where(is_empty, 0, sample_counts), np.where(is_empty, 0, errors)


def has_float32_errors(moments: Moments) -> bool:
    """Return whether the scatter of `moments` still has the rounding errors of a fit with float32 products."""
    if moments.errors is None or moments.dtype != FLOAT32 or not moments.pooled:
        return False
    diagonals = moments.scatter.compute_diagonals()
    return bool((moments.errors.scatter.diagonals > 0.1 * MAX_RELATIVE_ERROR * diagonals).any())


def _resolve_small_variances(remainder: Moments, diagonals: Array, errors: Array, error_limit: float) -> None:
    """Zero the `diagonals` of `remainder` that are within their `errors` of zero, and those `errors`, in place.

    Raise ValueError for a negative variance, and PrecisionLossError for a relative error above `error_limit`.
    """
    if (diagonals < -ERROR_MARGIN * errors).any():
        raise _build_indefinite_error()
    is_zero = diagonals <= ERROR_MARGIN * errors
    diagonals[is_zero] = 0
    weight_sums = remainder.weight_sums
    if weight_sums.any():
        group_weights = weight_sums.sum(keepdims=True) if remainder.pooled else weight_sums
        group_counts = remainder.sample_counts.sum(keepdims=True) if remainder.pooled else remainder.sample_counts
        is_tiny = group_counts <= _MAX_TINY_CLASS_SIZE
        pooled_diagonals = group_weights[:, None] * diagonals.sum(axis=0) / weight_sums.sum()
        references = np.maximum(diagonals, _TINY_CLASS_VARIANCE_FRACTION * is_tiny[:, None] * pooled_diagonals)
        references = np.where(is_zero, group_weights[:, None] * _get_reference_variances(remainder), references)
        # A refit is no more accurate than the rounding of rows with a large offset allows.
        input_errors = 2 * _STEP_EPSILON * np.abs(remainder.means).max(axis=0) * np.sqrt(group_weights[:, None])
        is_inaccurate = errors > error_limit * references + input_errors * np.sqrt(diagonals)
        if (is_inaccurate := is_inaccurate & (group_weights[:, None] > 0)).any():
            raise _build_precision_error(f"variance of column {is_inaccurate.any(axis=0).argmax()}")
    errors[is_zero] = 0


def _get_reference_variances(remainder: Moments) -> Array:
    """Return the (d,) variances relative to which a variance of zero must be accurate.

    Cancellation can hide a real variance, so a column counts as constant in a class only if the error is negligible
    relative to the column's total variance, or else to that of a typical column.
    """
    assert remainder.errors is not None
    is_present = remainder.weight_sums > 0
    means = remainder.means[is_present]
    mean_errors = remainder.errors.bound_mean_errors(remainder.weight_sums)
    mean_ranges = np.ptp(means, axis=0)
    variances = remainder.scatter.compute_diagonals().sum(axis=0) / remainder.weight_sums.sum()
    variances[variances <= mean_errors**2] = 0  # rows that equal an inexact mean add its squared error
    variances += np.where(mean_ranges > 2 * mean_errors, mean_ranges, 0) ** 2
    is_constant = variances == 0
    typical_variance = float((means**2).max() if is_constant.all() else np.median(variances[~is_constant]))
    # Means resolve far smaller spreads than variances do. If they are all zero or all equal, there is no spread.
    is_confirmed = (len(means) > 1) | ~means.any(axis=0)
    is_confirmed &= mean_errors <= ERROR_MARGIN * MAX_RELATIVE_ERROR * np.sqrt(typical_variance)
    return np.where(is_constant, np.where(is_confirmed, 1e200, typical_variance), variances)


def _subtract_scatter(
    total: Scatter, removed: Scatter, groups: Array, varying_mask: Array, tolerances: Array
) -> Scatter:
    """Return `total` with `removed` subtracted from its `groups`. The other arguments have a row for each of those."""
    if isinstance(total, LowRankScatter) and isinstance(removed, LowRankScatter):
        blocks = [total.get_block(group) for group in range(len(total))]
        for i, group in enumerate(groups.tolist()):
            blocks[group] = _subtract_factors(blocks[group], removed.get_block(i), varying_mask[i], tolerances[i])
        return LowRankScatter.from_blocks(blocks)
    stack = total.to_matrices()
    if len(groups) == len(stack):
        return DenseScatter(subtract_matrices(stack, removed.to_matrices(), varying_mask, tolerances))
    stack = stack.copy()
    stack[groups] = subtract_matrices(stack[groups], removed.to_matrices(), varying_mask, tolerances)
    return DenseScatter(stack)


@limit_blas_threads
def _subtract_factors(factor: Array, removed: Array, varying_mask: Array, tolerances: Array) -> Array:
    """Return a factor V with V'V = factor'factor - removed'removed, without a (d, d) matrix if the rows are fewer."""
    if not varying_mask.any():
        return factor[:0]
    # In these units, the error along any unit vector is at most 1.
    scales = np.sqrt(tolerances[varying_mask])
    rows = np.concatenate([factor, removed])[:, varying_mask] / scales
    basis, coordinates = np.linalg.qr(rows.T)
    signs = np.repeat([1.0, -1.0], [len(factor), len(removed)])
    eigenvalues, eigenvectors = np.linalg.eigh(coordinates * signs @ coordinates.T)
    tolerance = 1 + _STEP_EPSILON * np.vdot(coordinates, coordinates)
    if eigenvalues[0] < -tolerance:
        raise _build_indefinite_error()
    is_kept = eigenvalues > tolerance
    remainder = np.zeros((np.count_nonzero(is_kept), factor.shape[1]))
    remainder[:, varying_mask] = (eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept])).T @ basis.T * scales
    return remainder


def _check_directions(total: Moments, remainder: Moments, groups: Array, tolerances: Array) -> None:
    """Raise PrecisionLossError if a combination of columns has an inaccurate variance in the `groups` of `remainder`.

    That can happen to correlated columns whose own variances are accurate. `tolerances` has a row for every group.
    """
    assert remainder.errors is not None
    diagonals = remainder.scatter.compute_diagonals()
    divisors = np.where(diagonals[groups] > 0, diagonals[groups], np.inf)
    relative_errors = remainder.errors.scatter.diagonals[groups] / divisors
    for group in groups[(relative_errors**2).mean(axis=1) > _MAX_ORDINARY_ERROR**2].tolist():
        columns = diagonals[group].nonzero()[0]
        before, after = (moments.scatter.take_groups(np.array([group])) for moments in (total, remainder))
        eigenvalues = _compute_relative_eigenvalues(after, columns, tolerances[group])
        is_inaccurate = bool((eigenvalues < _MIN_ACCURATE_EIGENVALUE).any())
        counts = remainder.pooled_sample_counts if remainder.pooled else remainder.sample_counts[group]
        can_have_full_rank = np.maximum(counts - 1, 0).sum() >= columns.size
        is_cancelled = before.compute_diagonals()[0, columns] > _MIN_CANCELLATION_RATIO * diagonals[group, columns]
        if can_have_full_rank and is_cancelled.any():  # a variance below its error appears as a loss of rank
            is_inaccurate |= len(eigenvalues) < len(_compute_relative_eigenvalues(before, columns, tolerances[group]))
        if is_inaccurate:
            raise _build_precision_error("variance of a combination of columns")


@limit_blas_threads
def _compute_relative_eigenvalues(scatter: Scatter, columns: Array, tolerances: Array) -> Array:
    """Return the eigenvalues above 1 of the one matrix of `scatter` on `columns`, in units of its (d,) `tolerances`."""
    scatter = scatter.select_columns(columns)
    scales = np.sqrt(tolerances[columns] + columns.size * _STEP_EPSILON * scatter.compute_diagonals()[0])
    if isinstance(scatter, LowRankScatter):
        eigenvalues = compute_principal_vectors(scatter.vectors / scales)[0]
    else:
        eigenvalues = np.linalg.eigvalsh(scatter.to_matrices()[0] / np.outer(scales, scales))
    return np.asarray(eigenvalues[eigenvalues > 1])


def subtract_extremes(total: ColumnExtremes | None, part: ColumnExtremes | None) -> ColumnExtremes | None:
    """Return `total` without the weight that `part` has at its sentinel candidates. Its bounds remain valid."""
    if total is None or part is None:
        return total
    matches = total.candidates[:, None] == part.candidates
    weights = total.candidate_weights - (matches * part.candidate_weights).max(axis=1)
    return replace(total, candidate_weights=weights).keep_candidates(
        weights > MAX_RELATIVE_ERROR * total.candidate_weights
    )


def _build_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"The rows to remove are not among the fitted rows: {reason}. Pass them with the values and labels that they "
        "were fitted with, and with their current sample_weight, which includes any decay."
    )


def _build_indefinite_error() -> ValueError:
    return _build_mismatch_error("the remaining scatter matrix would be indefinite, with a negative variance")


def _build_precision_error(quantity: str) -> PrecisionLossError:
    return PrecisionLossError(
        f"The removed rows are so much larger or heavier than the others that the remaining {quantity} would lose "
        f"its precision. Fit the remaining rows instead."
    )
