"""Cholesky factors and their inverses for one vector of matrices, with the rank test of the unbatched kernel."""

from typing import Any

import numpy as np

from fastgd.kernels.batched.vectors import (
    PANEL_SIZE,
    add_panel_product,
    clear_vectors,
    infer_vector_type,
    load_vector,
    locate_entry,
    locate_panel_entry,
    make_zero_vector,
    sqrt,
    store_vector,
)
from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.exponentials import compute_log1p
from fastgd.kernels.simd.lanes import multiply_add, select_less


@register_helper
def locate_inverse_entry(i: int, j: int, size: int) -> int:
    """Return the vector index of entry (`i`, `j`) in a `size` x `size` inverse factor, which is stored transposed."""
    return locate_panel_entry(j, i, size)


@register_routine(infer_vector_type)
def factorize_matrix(
    matrix: np.ndarray,
    size: int,
    tolerances: np.ndarray,
    active_mask: np.ndarray,
    inverse: np.ndarray,
    scales: np.ndarray,
    pivot_errors: np.ndarray,
) -> Any:
    """Overwrite the triangle `matrix` with its Cholesky factor, and return its singularity measure.

    `scales` receives the reciprocal diagonal. A null or inactive column gets a scale of zero, and its null direction as
    its row of `inverse`. An empty `inverse` halves the time, but skips the rank test.
    """
    singularity_measure = make_zero_vector(matrix)
    for top in range(0, size, PANEL_SIZE):
        for left in range(0, top + 1, PANEL_SIZE):
            add_panel_product(
                matrix, locate_entry(top, left), matrix, locate_entry(top, 0), matrix, locate_entry(left, 0), left, -1
            )
            for j in range(left, min(left + PANEL_SIZE, top)):
                for i in range(top, top + PANEL_SIZE):
                    _eliminate_entry(matrix, i, j, left, scales)
        for left in range(0, top + 1 if inverse.size else 0, PANEL_SIZE):
            block = locate_inverse_entry(top, left, size)
            diagonal_block = locate_inverse_entry(left, left, size)
            clear_vectors(inverse, block, PANEL_SIZE * PANEL_SIZE)
            add_panel_product(inverse, block, inverse, diagonal_block, matrix, locate_entry(top, left), top - left, -1)
        for i in range(top, top + PANEL_SIZE):
            pivot = load_vector(matrix, locate_entry(i, i))
            for j in range(top, i):
                value = _eliminate_entry(matrix, i, j, top, scales)
                pivot = pivot - value * value
            pivot_error = make_zero_vector(matrix)
            inverse_length = i + 1 if inverse.size else 0
            for j in range(inverse_length):
                value = load_vector(inverse, locate_inverse_entry(i, j, size)) + (1.0 if j == i else 0.0)
                for k in range(top, i):
                    value = value - load_vector(matrix, locate_entry(i, k)) * load_vector(
                        inverse, locate_inverse_entry(k, j, size)
                    )
                store_vector(inverse, locate_inverse_entry(i, j, size), value)
                pivot_error = multiply_add(value * load_vector(tolerances, j), value, pivot_error)
            pivot = pivot * load_vector(active_mask, i)
            scale = select_less(pivot_error, pivot, 1.0 / sqrt(pivot), 0.0)
            singularity_measure = multiply_add(pivot_error * scale, scale, singularity_measure)
            store_vector(scales, i, scale)
            store_vector(pivot_errors, i, pivot_error)
            row_scale = select_less(0.0, scale, scale, 1.0)
            for j in range(inverse_length):
                index = locate_inverse_entry(i, j, size)
                store_vector(inverse, index, load_vector(inverse, index) * row_scale)
    return singularity_measure


@register_helper
def solve_triangular(factor: np.ndarray, scales: np.ndarray, d: int, vector: np.ndarray) -> Any:
    """Multiply `vector` in place by the inverse of `factor`, and return the squared norm of the result."""
    squared_norm = make_zero_vector(factor)
    for i in range(d):
        total = load_vector(vector, i)
        row_start = locate_entry(i, 0)
        for j in range(i):
            total = total - load_vector(factor, row_start + PANEL_SIZE * j) * load_vector(vector, j)
        total = total * load_vector(scales, i)
        squared_norm = multiply_add(total, total, squared_norm)
        store_vector(vector, i, total)
    return squared_norm


@register_helper
def solve_transposed_factor(factor: np.ndarray, scales: np.ndarray, d: int, vector: np.ndarray) -> None:
    """Multiply `vector` in place by the transposed inverse of `factor`."""
    for i in range(d - 1, -1, -1):
        value = load_vector(vector, i) * load_vector(scales, i)
        row_start = locate_entry(i, 0)
        store_vector(vector, i, value)
        for j in range(i):
            store_vector(vector, j, load_vector(vector, j) - load_vector(factor, row_start + PANEL_SIZE * j) * value)


@register_helper
def _eliminate_entry(matrix: np.ndarray, i: int, j: int, left: int, scales: np.ndarray) -> Any:
    """Compute, store and return Cholesky entry (`i`, `j`) of `matrix`. Columns before `left` must be eliminated."""
    value = load_vector(matrix, locate_entry(i, j))
    for k in range(left, j):
        value = value - load_vector(matrix, locate_entry(i, k)) * load_vector(matrix, locate_entry(j, k))
    value = value * load_vector(scales, j)
    store_vector(matrix, locate_entry(i, j), value)
    return value


@register_helper
def compute_log_determinant(scales: np.ndarray, d: int) -> Any:
    """Return the log determinant from the `d` reciprocal Cholesky diagonal entries in `scales`, skipping zeros."""
    total = make_zero_vector(scales)
    for j in range(d):
        total = multiply_add(compute_masked_log(load_vector(scales, j)), -2.0, total)
    return total


@register_helper
def compute_masked_log(value: Any) -> Any:
    """Return the natural logarithm of `value`, or zero in the lanes where `value` is not positive."""
    value = select_less(0.0, value, value, 1.0)
    return compute_log1p(select_less(value, 1.0, 1.0 / value, value) - 1.0) * select_less(value, 1.0, -1.0, 1.0)
