"""Regularized and factorized covariances for one vector of models.

The solver handles covariances that are of full rank, apart from columns that are constant or redundant in every class.
It marks any other model with `NEEDS_FALLBACK`, for the unbatched code to fit. The constants of that code arrive in a
`SolverConfig`. Masks and counts are floating-point vectors, with one lane for each model.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.batched.cholesky import (
    compute_log_determinant,
    compute_masked_log,
    factorize_matrix,
    locate_inverse_entry,
)
from fastgd.kernels.batched.constraints import (
    compute_volume_offset,
    compute_weighted_log_gram,
    orthonormalize_constraints,
    update_leverages,
)
from fastgd.kernels.batched.eigenvalues import compute_median_eigenvalue, locate_packed_row
from fastgd.kernels.batched.moments import BatchedMoments
from fastgd.kernels.batched.packing import (
    DIAGNOSTIC_COUNT,
    DIRECTION_COUNT,
    NEEDS_FALLBACK,
    REPAIRED,
    SINGULARITY_MEASURE,
    BatchedModel,
    update_maximum,
    write_linear_model,
    write_quadratic_model,
)
from fastgd.kernels.batched.vectors import (
    PANEL_SIZE,
    clear_vectors,
    get_vector_width,
    infer_vector_type,
    load_vector,
    locate_entry,
    make_zero_vector,
    sqrt,
    store_vector,
)
from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.lanes import has_nonzero, multiply_add, select_less
from fastgd.scoring.regularization import compute_repair_weights

_MAX_SINGULARITY_MEASURE = 0.01  # above this, the unbatched code must determine the rank
_COLUMN_BUFFER_COUNT = 9

register_helper(compute_repair_weights)


class SolverConfig(NamedTuple):
    """The regularization parameters, rank tolerances and priors for `solve_models`.

    Covariance g is Friedman's regularization of `class_weights[g]` times its scatter and the pooled covariance.
    """

    class_weights: np.ndarray = np.empty(0)
    pooled_weight: float = 0.0  # turns the sum of the scatter matrices into the pooled covariance
    pooling: float = 0.0
    shrinkage: float = 0.0
    has_diagonal_target: bool = False  # whether to shrink toward the diagonal, or else toward its mean
    ridge: float = 0.0
    input_rounding: float = 0.0  # the relative rounding error of the rows
    arithmetic_noise: float = 0.0  # the relative error of a variance, for each feature
    negligible_variance: float = 0.0  # relative to the largest variance
    drops_columns: bool = False  # whether constant and redundant columns are handled without the fallback
    degrees_of_freedom: float = 0.0  # with more directions than this, the pooled covariance must be singular
    repair_strengths: np.ndarray = np.empty((0, 0))  # for each direction count and covariance
    repair_pooling: float = 0.0  # the pooled covariance's weight in a full repair; at zero the trace is preserved
    max_repair_ridge: float = 0.0
    priors: np.ndarray = np.empty(0)
    prior_deviances: np.ndarray = np.empty(0)
    determinant_weight: float = 1.0
    is_linear: bool = False
    max_constraint_tolerance: float = 0.0  # relative to the variance, for the columns of a model with constraints


class _Workspace(NamedTuple):
    """Views of the scratch array. The first `_COLUMN_BUFFER_COUNT` hold one vector for each column."""

    variances: np.ndarray  # pooled
    active_mask: np.ndarray  # the columns to factorize
    tolerances: np.ndarray
    scales: np.ndarray
    pivot_errors: np.ndarray
    diagonal_loading: np.ndarray
    temporary: np.ndarray
    null_mask: np.ndarray  # the constant and redundant columns, whose pivots may be null
    leverages: np.ndarray
    matrix: np.ndarray
    scatter: np.ndarray  # a view of the moments
    pooled_scatter: np.ndarray
    inverse: np.ndarray
    constraints: np.ndarray
    gram_scratch: np.ndarray


def compute_solving_scratch_size(size: int) -> int:
    """Return the number of scratch vectors that `solve_models` needs for `size` padded features."""
    return size * (_COLUMN_BUFFER_COUNT + 1 + 3 * size) + size * (size + PANEL_SIZE)


@register_helper
def _build_workspace(scratch: np.ndarray, size: int, scatter: np.ndarray, covariance_count: int) -> _Workspace:
    """Return a `_Workspace` over `scratch`, whose `pooled_scatter` sums the `covariance_count` `scatter` matrices."""
    stride = size * get_vector_width(scratch)
    triangle_stride = locate_entry(size, 0) * get_vector_width(scratch)
    matrix = scratch[_COLUMN_BUFFER_COUNT * stride :]
    inverse = matrix[2 * triangle_stride :]
    pooled_scatter = scatter
    if covariance_count > 1:
        pooled_scatter = matrix[triangle_stride:]
        one = make_zero_vector(scratch) + 1.0
        clear_vectors(pooled_scatter, 0, locate_entry(size, 0))
        for g in range(covariance_count):
            _combine_triangles(scatter[g * triangle_stride :], one, pooled_scatter, one, size, pooled_scatter)
    return _Workspace(
        scratch,
        scratch[stride:],
        scratch[2 * stride :],
        scratch[3 * stride :],
        scratch[4 * stride :],
        scratch[5 * stride :],
        scratch[6 * stride :],
        scratch[7 * stride :],
        scratch[8 * stride :],
        matrix,
        scatter,
        pooled_scatter,
        inverse,
        inverse[size * stride :],
        inverse[2 * size * stride :],
    )


@register_routine(infer_void_type)
def solve_models(
    moments: BatchedMoments,
    feature_counts: Any,
    d: int,
    config: SolverConfig,
    model: BatchedModel,
    v: int,
    scratch: np.ndarray,
) -> None:
    """Regularize and factorize the covariances in row `v` of `moments`, and write the result to row `v` of `model`.

    On return, the first vectors of `scratch` hold the pooled variances.
    """
    means = moments.means[v]
    magnitudes = moments.magnitudes[v]
    center = model.center[v]
    diagnostics = model.diagnostics[v]
    size = center.size // get_vector_width(scratch)
    covariance_count = config.class_weights.size
    uses_ledoit_wolf = moments.shrinkages.size > 0
    is_shrunk = uses_ledoit_wolf or config.shrinkage > 0 or config.ridge > 0
    noise = feature_counts * config.arithmetic_noise
    scatter = moments.shrunk_scatter[v] if uses_ledoit_wolf else moments.scatter[v]
    work = _build_workspace(scratch, size, scatter, covariance_count)
    clear_vectors(diagnostics, 0, DIAGNOSTIC_COUNT)

    direction_count, max_variance = _summarize_columns(means, feature_counts, size, is_shrunk, config, work, center)
    failure_count = constraint_count = make_zero_vector(scratch)
    if not is_shrunk or uses_ledoit_wolf or config.has_diagonal_target:
        failure_count = _count_degenerate_columns(magnitudes, max_variance, d, config, work)

    # Unless there are too few rows, a null direction of the pooled covariance is a linear constraint.
    testable_mask = select_less(config.degrees_of_freedom, direction_count, 0.0, 1.0)
    is_factorized = False
    constraints = work.constraints[:0]
    if not is_shrunk and has_nonzero(testable_mask):
        pooled_weight = make_zero_vector(scratch) + config.pooled_weight
        _combine_triangles(
            work.pooled_scatter, make_zero_vector(scratch), work.pooled_scatter, pooled_weight, size, work.matrix
        )
        _compute_tolerances(magnitudes, size, config.input_rounding, noise, work)
        singularity_measure = _factorize_workspace(work, size, work.inverse)
        constraints, constraint_count, separator_count = _find_constraints(means, center, testable_mask, d, size, work)
        failure_count = (
            failure_count
            + separator_count
            + select_less(singularity_measure, _MAX_SINGULARITY_MEASURE, 0.0, testable_mask)
        )
        direction_count = direction_count - constraint_count
        is_factorized = covariance_count == 1
    log_gram = volume_offset = make_zero_vector(scratch)
    if constraints.size:
        failure_count = failure_count + constraint_count * _count_low_precision_columns(d, config, work)
        log_gram, volume_offset = _normalize_constraints(constraints, d, config, work)

    may_repair = not is_shrunk and config.repair_strengths.size > 0
    strength = ridge = make_zero_vector(scratch)
    if may_repair:
        strength = _get_max_strength(direction_count, config.repair_strengths, 0, covariance_count, work.temporary)
        store_vector(diagnostics, REPAIRED, strength)
    if has_nonzero(strength):
        ridge = _compute_repair_ridge(
            work.pooled_scatter,
            work.variances,
            work.leverages,
            d,
            direction_count,
            noise,
            config.max_repair_ridge,
            work.matrix,
            work.scales,
            work.pivot_errors,
        )
        is_factorized = False

    for g in range(covariance_count):
        if may_repair:
            strength = _get_max_strength(direction_count, config.repair_strengths, g, g + 1, work.temporary)
        # A partly repaired class must be of full rank without the repair, which a first pass tests.
        is_partial = (
            config.repair_pooling > 0 and covariance_count > 1 and has_nonzero(strength) and has_nonzero(1.0 - strength)
        )
        for is_final in range(0 if is_partial else 1, 1 if is_factorized else 2):
            applied_strength = strength * is_final
            _build_covariance(moments, v, g, applied_strength, ridge, constraints.size > 0, d, size, config, work)
            if config.shrinkage > 0 or config.ridge > 0:
                _shrink_covariance(
                    work.matrix,
                    work.diagonal_loading,
                    d,
                    feature_counts,
                    config.shrinkage,
                    config.has_diagonal_target,
                    config.ridge,
                )
            _compute_tolerances(magnitudes, size, config.input_rounding, noise, work)
            skips_rank_test = config.is_linear and _is_loading_sufficient(d, work)
            singularity_measure = _factorize_workspace(
                work, size, work.inverse[:0] if skips_rank_test else work.inverse
            )
            update_maximum(diagnostics, SINGULARITY_MEASURE, singularity_measure)
            failures = _count_rank_failures(
                singularity_measure, select_less(0.0, applied_strength, 0.0, constraint_count), d, work
            )
            failure_count = failure_count + (failures if is_final else select_less(strength, 1.0, failures, 0.0))
        if config.is_linear:
            write_linear_model(
                means,
                work.matrix,
                work.scales,
                work.variances,
                constraints,
                d,
                config.prior_deviances,
                model,
                v,
                work.temporary,
            )
            continue
        log_determinant = compute_log_determinant(work.scales, d)
        if constraints.size and config.determinant_weight:
            # Convert to the span. A repaired factor includes the null directions, and any other omits columns.
            _, loading, gain = _get_repair_weights(strength, ridge, config)
            correction = select_less(
                0.0, strength, 0.0 - constraint_count * compute_masked_log(loading * gain), log_gram
            )
            log_determinant = log_determinant + volume_offset + correction
        log_determinant = log_determinant * config.determinant_weight
        class_range = (g, g + 1) if covariance_count > 1 else (0, config.priors.size)
        write_quadratic_model(
            means,
            work.inverse,
            work.scales,
            work.variances,
            constraints,
            d,
            config.prior_deviances,
            log_determinant,
            model,
            v,
            class_range,
            work.temporary,
        )

    rank = make_zero_vector(scratch)
    for j in range(d):
        rank = rank + select_less(0.0, load_vector(work.scales, j), 1.0, 0.0)
    rank = select_less(0.0, constraint_count, direction_count, rank)
    store_vector(diagnostics, DIRECTION_COUNT, rank)
    store_vector(
        diagnostics, NEEDS_FALLBACK, failure_count if config.drops_columns else failure_count + feature_counts - rank
    )


@register_helper
def _summarize_columns(
    means: np.ndarray,
    feature_counts: Any,
    size: int,
    is_shrunk: bool,
    config: SolverConfig,
    work: _Workspace,
    center: np.ndarray,
) -> tuple[Any, Any]:
    """Write the prior-weighted mean of `means` to `center`, and the pooled variances and column masks to `work`.

    Return the non-constant column count and the largest pooled variance.
    """
    direction_count = max_variance = make_zero_vector(center)
    for j in range(size):
        first_mean = load_vector(means, j)
        center_offset = mean_spread = make_zero_vector(center)
        for k in range(config.priors.size):
            difference = load_vector(means, k * size + j) - first_mean
            center_offset = multiply_add(difference, config.priors[k], center_offset)
            mean_spread = mean_spread + abs(difference)
        variance = load_vector(work.pooled_scatter, locate_entry(j, j)) * config.pooled_weight
        is_constant = select_less(0.0, abs(variance) + mean_spread, 0.0, 1.0)
        is_active = select_less(j, feature_counts, 1.0, 0.0) if is_shrunk else 1.0 - is_constant
        store_vector(center, j, first_mean + center_offset)
        store_vector(work.variances, j, variance)
        store_vector(work.null_mask, j, is_constant)
        store_vector(work.active_mask, j, is_active)
        store_vector(work.leverages, j, is_active)
        direction_count = direction_count + 1.0 - is_constant
        max_variance = select_less(max_variance, variance, variance, max_variance)
    return direction_count, max_variance


@register_helper
def _count_degenerate_columns(
    magnitudes: np.ndarray, max_variance: Any, d: int, config: SolverConfig, work: _Workspace
) -> Any:
    """Return the number of non-constant columns whose `work.variances` entry is at most a noise threshold.

    The threshold is `config.negligible_variance * max_variance + (10 * config.input_rounding * magnitudes) ** 2`.
    """
    count = make_zero_vector(magnitudes)
    for j in range(d):
        min_scale = load_vector(magnitudes, j) * (10 * config.input_rounding)
        min_variance = multiply_add(min_scale, min_scale, max_variance * config.negligible_variance)
        count = count + select_less(
            min_variance, load_vector(work.variances, j), 0.0, 1.0 - load_vector(work.null_mask, j)
        )
    return count


@register_helper
def _find_constraints(
    means: np.ndarray, center: np.ndarray, testable_mask: Any, d: int, size: int, work: _Workspace
) -> tuple[np.ndarray, Any, Any]:
    """Copy the null directions in `work.inverse` to `work.constraints`, for the lanes in `testable_mask`.

    Return them, their count per lane, and the number of times that a class mean in `means` violates one.
    """
    constraint_count = separator_count = make_zero_vector(means)
    stop = 0
    for i in range(d):
        is_null = select_less(0.0, load_vector(work.scales, i), 0.0, testable_mask * load_vector(work.active_mask, i))
        if has_nonzero(is_null):
            violation_count = _count_violations(work.inverse, i, means, center, load_vector(work.pivot_errors, i))
            separator_count = separator_count + is_null * violation_count
            constraint_count = constraint_count + is_null
            store_vector(work.null_mask, i, load_vector(work.null_mask, i) + is_null)
            for j in range(d):
                coefficient = (
                    load_vector(work.inverse, locate_inverse_entry(i, j, size)) if j <= i else make_zero_vector(means)
                )
                store_vector(work.constraints, stop + j, select_less(0.0, is_null, coefficient, 0.0))
            stop += d
    return work.constraints[: stop * get_vector_width(means)], constraint_count, separator_count


@register_routine(infer_vector_type)
def _count_violations(inverse: np.ndarray, i: int, means: np.ndarray, center: np.ndarray, pivot_error: Any) -> Any:
    """Return how many `means` differ from `center` by at least sqrt(`pivot_error`) along row `i` of `inverse`."""
    size = center.size // get_vector_width(center)
    count = make_zero_vector(center)
    for k in range(means.size // center.size):
        component = make_zero_vector(center)
        for j in range(i + 1):
            difference = load_vector(means, k * size + j) - load_vector(center, j)
            component = multiply_add(load_vector(inverse, locate_inverse_entry(i, j, size)), difference, component)
        count = count + select_less(component * component, pivot_error, 0.0, 1.0)
    return count


@register_helper
def _count_low_precision_columns(d: int, config: SolverConfig, work: _Workspace) -> Any:
    """Return the number of active columns with tolerance >= variance * `config.max_constraint_tolerance`.

    Their rounding error is too large for an unweighted projection.
    """
    count = make_zero_vector(work.variances)
    for j in range(d):
        max_tolerance = load_vector(work.variances, j) * config.max_constraint_tolerance
        count = count + select_less(
            load_vector(work.tolerances, j), max_tolerance, 0.0, load_vector(work.active_mask, j)
        )
    return count


@register_helper
def _normalize_constraints(constraints: np.ndarray, d: int, config: SolverConfig, work: _Workspace) -> tuple[Any, Any]:
    """Orthonormalize `constraints` in place and update `work.leverages`.

    Return (log Gram determinant, volume offset), which convert a log determinant to the span of the columns.
    """
    log_gram = orthonormalize_constraints(constraints, work.variances, d)
    update_leverages(constraints, work.variances, d, work.leverages)
    if not config.determinant_weight:
        return log_gram, make_zero_vector(constraints)
    log_gram = log_gram + compute_weighted_log_gram(constraints, work.variances, work.leverages, d, work.gram_scratch)
    return log_gram, compute_volume_offset(work.variances, work.leverages, d)


@register_routine(lambda direction_count, *other_arguments: direction_count)
def _get_max_strength(direction_count: Any, strengths: np.ndarray, start: int, stop: int, scratch: np.ndarray) -> Any:
    """Return the maximum of `strengths[direction_count, start:stop]` for each lane."""
    store_vector(scratch, 0, direction_count)
    for lane in range(get_vector_width(scratch)):
        lane_strengths = strengths[int(scratch[lane])]
        scratch[lane] = 0
        for g in range(start, stop):
            scratch[lane] = max(scratch[lane], lane_strengths[g])
    return load_vector(scratch, 0)


@register_routine(infer_vector_type)
def _compute_repair_ridge(
    pooled_scatter: np.ndarray,
    variances: np.ndarray,
    leverages: np.ndarray,
    d: int,
    direction_count: Any,
    noise: Any,
    max_ridge: float,
    matrix: np.ndarray,
    scales: np.ndarray,
    scratch: np.ndarray,
) -> Any:
    """Return the median eigenvalue of the standardized `pooled_scatter`, clipped to at most `max_ridge`.

    `matrix`, `scales` and `scratch` are overwritten.
    """
    for i in range(d):
        scale = sqrt(load_vector(leverages, i) / load_vector(pooled_scatter, locate_entry(i, i)))
        store_vector(scales, i, select_less(0.0, load_vector(variances, i), scale, 0.0))
        for j in range(i + 1):
            store_vector(
                matrix,
                locate_packed_row(i) + j,
                load_vector(pooled_scatter, locate_entry(i, j)) * load_vector(scales, i) * load_vector(scales, j),
            )
    return compute_median_eigenvalue(matrix, d, direction_count, noise, max_ridge, scales, scratch)


@register_helper
def _get_repair_weights(strength: Any, ridge: Any, config: SolverConfig) -> tuple[Any, Any, Any]:
    # Without separating columns, the trace of a standardized covariance equals its dimension.
    return compute_repair_weights(strength, ridge, config.repair_pooling, 0.0 if config.repair_pooling else 1.0)


@register_helper
def _build_covariance(
    moments: BatchedMoments,
    v: int,
    g: int,
    strength: Any,
    ridge: Any,
    has_constraints: bool,
    d: int,
    size: int,
    config: SolverConfig,
    work: _Workspace,
) -> None:
    """Store covariance `g` in `work.matrix`, with `config.pooling` and any repair or Ledoit-Wolf shrinkage."""
    class_weight = (1 - config.pooling) * config.class_weights[g]
    repair_pooling, repair_loading, gain = _get_repair_weights(strength, ridge, config)
    retained = 1.0 - repair_pooling
    pooled_weight = multiply_add(retained, config.pooling - 1, 1.0) * gain * config.pooled_weight
    scatter = work.scatter[g * locate_entry(size, 0) * get_vector_width(work.matrix) :]
    _combine_triangles(scatter, retained * gain * class_weight, work.pooled_scatter, pooled_weight, size, work.matrix)
    for j in range(d):
        loading = repair_loading * gain * load_vector(work.variances, j)
        if has_constraints:
            loading = select_less(
                0.0, load_vector(work.leverages, j), loading / load_vector(work.leverages, j), loading
            )
        if moments.shrinkages.size:
            scatter_weight = class_weight + config.pooling * config.pooled_weight
            loading = load_vector(moments.diagonal_loading[v], g * size + j) * scatter_weight
        store_vector(work.diagonal_loading, j, loading)
        store_vector(work.matrix, locate_entry(j, j), load_vector(work.matrix, locate_entry(j, j)) + loading)


@register_helper
def _combine_triangles(
    first: np.ndarray, first_weight: Any, second: np.ndarray, second_weight: Any, size: int, out: np.ndarray
) -> None:
    for index in range(locate_entry(size, 0)):
        store_vector(
            out,
            index,
            multiply_add(load_vector(first, index), first_weight, load_vector(second, index) * second_weight),
        )


@register_routine(infer_void_type)
def _shrink_covariance(
    matrix: np.ndarray,
    diagonal_loading: np.ndarray,
    d: int,
    feature_counts: Any,
    shrinkage: float,
    has_diagonal_target: bool,
    ridge: float,
) -> None:
    """Apply `shrinkage` and then `ridge` to `matrix` in place, and update `diagonal_loading`."""
    retained = (1 - ridge) * (1 - shrinkage)
    trace = make_zero_vector(matrix)
    for i in range(d):
        trace = trace + load_vector(matrix, locate_entry(i, i))
    for i in range(d):
        target = load_vector(matrix, locate_entry(i, i)) if has_diagonal_target else trace / feature_counts
        loading = multiply_add(target, (1 - ridge) * shrinkage, ridge)
        for j in range(i + 1):
            store_vector(matrix, locate_entry(i, j), load_vector(matrix, locate_entry(i, j)) * retained)
        store_vector(matrix, locate_entry(i, i), load_vector(matrix, locate_entry(i, i)) + loading)
        store_vector(diagonal_loading, i, multiply_add(load_vector(diagonal_loading, i), retained, loading))


@register_helper
def _compute_tolerances(magnitudes: np.ndarray, size: int, input_rounding: float, noise: Any, work: _Workspace) -> None:
    """Store the error bound of each diagonal entry of `work.matrix` in `work.tolerances`."""
    for j in range(size):
        rounding_error = load_vector(magnitudes, j) * input_rounding
        store_vector(
            work.tolerances,
            j,
            multiply_add(rounding_error, rounding_error, noise * load_vector(work.matrix, locate_entry(j, j))),
        )


@register_helper
def _is_loading_sufficient(d: int, work: _Workspace) -> bool:
    """Return whether `sum(work.tolerances / work.diagonal_loading) < _MAX_SINGULARITY_MEASURE` in every lane.

    The sum, over the active columns, is an upper bound on the singularity measure.
    """
    bound = make_zero_vector(work.matrix)
    for j in range(d):
        ratio = load_vector(work.tolerances, j) / load_vector(work.diagonal_loading, j)
        bound = bound + select_less(0.0, load_vector(work.active_mask, j), ratio, 0.0)
    return not has_nonzero(select_less(bound, _MAX_SINGULARITY_MEASURE, 0.0, 1.0))


@register_helper
def _factorize_workspace(work: _Workspace, size: int, inverse: np.ndarray) -> Any:
    return factorize_matrix(
        work.matrix, size, work.tolerances, work.active_mask, inverse, work.scales, work.pivot_errors
    )


@register_helper
def _count_rank_failures(singularity_measure: Any, constraint_count: Any, d: int, work: _Workspace) -> Any:
    """Return a positive value in the lanes whose Cholesky factor fails the rank test, and zero elsewhere.

    It fails if `singularity_measure` reaches `_MAX_SINGULARITY_MEASURE`, or a pivot outside `work.null_mask` is null.
    In a lane with a positive `constraint_count`, every pivot in `work.null_mask` must also be null.
    """
    count = select_less(singularity_measure, _MAX_SINGULARITY_MEASURE, 0.0, 1.0)
    for j in range(d):
        scale = load_vector(work.scales, j)
        may_be_null = load_vector(work.null_mask, j)
        count = count + select_less(0.0, scale, constraint_count * may_be_null * scale, 1.0 - may_be_null)
    return count
