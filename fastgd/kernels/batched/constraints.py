"""The projection onto the span of linearly dependent columns, for one vector of models.

`constraints` holds one row of d entries for each linear constraint among the columns, which is zero in the lanes that
lack it. The rows apply to unscaled columns and are orthonormal in standardized units.
"""

from typing import Any

import numpy as np

from fastgd.kernels.batched.cholesky import compute_masked_log
from fastgd.kernels.batched.vectors import (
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
from fastgd.kernels.simd.lanes import multiply_add, select_less


@register_routine(infer_void_type)
def orthogonalize_vector(vector: np.ndarray, constraints: np.ndarray, metric: np.ndarray, d: int) -> None:
    """Subtract from `vector` its component along each constraint, in the inner product with the diagonal `metric`."""
    for start in range(0, constraints.size // get_vector_width(vector), d):
        component = make_zero_vector(vector)
        for j in range(d):
            component = multiply_add(
                load_vector(constraints, start + j) * load_vector(metric, j), load_vector(vector, j), component
            )
        for j in range(d):
            store_vector(vector, j, load_vector(vector, j) - component * load_vector(constraints, start + j))


@register_routine(infer_vector_type)
def orthonormalize_constraints(constraints: np.ndarray, metric: np.ndarray, d: int) -> Any:
    """Orthonormalize the rows of `constraints` in place by Gram-Schmidt, under the diagonal `metric`.

    Return the log determinant of the Gram matrix of the original non-zero rows.
    """
    log_gram = make_zero_vector(constraints)
    for start in range(0, constraints.size, d * get_vector_width(constraints)):
        row = constraints[start:]
        orthogonalize_vector(row, constraints[:start], metric, d)
        squared_norm = make_zero_vector(row)
        for j in range(d):
            squared_norm = multiply_add(load_vector(row, j) * load_vector(metric, j), load_vector(row, j), squared_norm)
        inverse_norm = select_less(0.0, squared_norm, 1.0 / sqrt(squared_norm), 0.0)
        for j in range(d):
            store_vector(row, j, load_vector(row, j) * inverse_norm)
        log_gram = log_gram + compute_masked_log(squared_norm)
    return log_gram


@register_routine(infer_void_type)
def update_leverages(constraints: np.ndarray, variances: np.ndarray, d: int, leverages: np.ndarray) -> None:
    """Subtract `constraints[i, j] ** 2 * variances[j]`, summed over the rows i, from each `leverages[j]`."""
    for start in range(0, constraints.size // get_vector_width(leverages), d):
        for j in range(d):
            coefficient = load_vector(constraints, start + j)
            store_vector(
                leverages, j, load_vector(leverages, j) - coefficient * load_vector(variances, j) * coefficient
            )


@register_routine(infer_vector_type)
def compute_weighted_log_gram(
    constraints: np.ndarray, variances: np.ndarray, leverages: np.ndarray, d: int, scratch: np.ndarray
) -> Any:
    """Return the log determinant of the constraints' Gram matrix, in the metric `variances / leverages`."""
    lane_count = get_vector_width(scratch)
    weighted_rows = scratch[d * lane_count : d * lane_count + constraints.size]
    for j in range(d):
        store_vector(
            scratch,
            j,
            select_less(0.0, load_vector(leverages, j), load_vector(variances, j) / load_vector(leverages, j), 0.0),
        )
    for index in range(constraints.size // lane_count):
        store_vector(weighted_rows, index, load_vector(constraints, index))
    return orthonormalize_constraints(weighted_rows, scratch, d)


@register_routine(infer_vector_type)
def compute_volume_offset(variances: np.ndarray, leverages: np.ndarray, d: int) -> Any:
    """Return `Span.log_volume` minus the log determinant of the diagonal matrix of `variances / leverages`."""
    offset = make_zero_vector(variances)
    for j in range(d):
        leverage = load_vector(leverages, j)
        offset = (
            offset + (leverage - 1.0) * compute_masked_log(load_vector(variances, j)) + compute_masked_log(leverage)
        )
    return offset


@register_routine(infer_void_type)
def project_factor(
    triangle: np.ndarray, constraints: np.ndarray, variances: np.ndarray, d: int, scratch: np.ndarray
) -> None:
    """Update the lower triangular whitening factor `triangle` in place to ignore violations of `constraints`.

    Each constraint is a rank-one update, which Givens rotations confine to the last row. They leave a superdiagonal,
    which a second sweep removes.
    """
    for start in range(0, constraints.size // get_vector_width(scratch), d):
        for i in range(d):
            product = make_zero_vector(scratch)
            for j in range(i + 1):
                product = multiply_add(
                    load_vector(triangle, locate_entry(i, j)),
                    load_vector(constraints, start + j) * load_vector(variances, j),
                    product,
                )
            store_vector(scratch, i, product)
        for i in range(d - 1):
            cosine, sine, norm = _rotate_rows(triangle, i, load_vector(scratch, i), load_vector(scratch, i + 1))
            diagonal = load_vector(triangle, locate_entry(i + 1, i + 1))
            store_vector(scratch, i, 0.0 - sine * diagonal)  # the superdiagonal entry of row i
            store_vector(scratch, i + 1, norm)
            store_vector(triangle, locate_entry(i + 1, i + 1), cosine * diagonal)
        for j in range(d):
            update = load_vector(scratch, d - 1) * load_vector(constraints, start + j)
            store_vector(triangle, locate_entry(d - 1, j), load_vector(triangle, locate_entry(d - 1, j)) - update)
        for i in range(d - 2, -1, -1):
            norm = _rotate_rows(
                triangle, i, load_vector(scratch, i), load_vector(triangle, locate_entry(i + 1, i + 1))
            )[2]
            store_vector(triangle, locate_entry(i + 1, i + 1), norm)


@register_helper
def _rotate_rows(triangle: np.ndarray, i: int, upper: Any, lower: Any) -> tuple[Any, Any, Any]:
    """Apply the Givens rotation from (`upper`, `lower`) to (0, norm) to rows `i` and `i + 1` of `triangle`.

    Only columns 0 to `i` change. Return (cosine, sine, norm).
    """
    norm = sqrt(multiply_add(upper, upper, lower * lower))
    cosine = select_less(0.0, norm, lower / norm, 1.0)
    sine = select_less(0.0, norm, upper / norm, 0.0)
    for j in range(i + 1):
        above = load_vector(triangle, locate_entry(i, j))
        below = load_vector(triangle, locate_entry(i + 1, j))
        store_vector(triangle, locate_entry(i, j), cosine * above - sine * below)
        store_vector(triangle, locate_entry(i + 1, j), multiply_add(sine, above, cosine * below))
    return cosine, sine, norm
