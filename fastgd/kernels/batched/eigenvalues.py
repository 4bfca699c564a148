"""The median eigenvalue of one vector of symmetric matrices, by Householder reduction and Sturm bisection."""

from typing import Any

import numpy as np

from fastgd.kernels.batched.vectors import load_vector, make_zero_vector, sqrt, store_vector
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.lanes import has_nonzero, multiply_add, select_less

_BISECTION_STEP_COUNT = 46  # each step halves the range of the logarithm


@register_helper
def compute_median_eigenvalue(
    matrix: np.ndarray,
    d: int,
    max_rank: Any,
    minimum: Any,
    maximum: float,
    scratch: np.ndarray,
    other_scratch: np.ndarray,
) -> Any:
    """Return the median of the `max_rank` largest eigenvalues above `minimum`, clipped to at most `maximum`.

    `matrix` is a lower triangle packed by rows, and is overwritten.
    """
    _tridiagonalize_matrix(matrix, d, scratch, other_scratch)
    rank = _count_eigenvalues_above(matrix, d, minimum, minimum)[0]
    rank = select_less(rank, max_rank, rank, max_rank)
    half_rank = rank * 0.5
    count_above_maximum = _count_eigenvalues_above(matrix, d, make_zero_vector(matrix) + maximum, minimum)[0]
    if not has_nonzero(select_less(half_rank + 0.25, count_above_maximum, 0.0, rank)):
        return make_zero_vector(matrix) + maximum
    # Bracket the two middle eigenvalues, which coincide if the rank is odd.
    first_low = second_low = minimum
    first_high = second_high = make_zero_vector(matrix) + 2 * maximum
    for _ in range(_BISECTION_STEP_COUNT):
        first_middle = sqrt(first_low * first_high)
        second_middle = sqrt(second_low * second_high)
        first_count, second_count = _count_eigenvalues_above(matrix, d, first_middle, second_middle)
        first_low = select_less(first_count, half_rank - 0.25, first_low, first_middle)
        first_high = select_less(first_count, half_rank - 0.25, first_middle, first_high)
        second_low = select_less(second_count, half_rank + 0.25, second_low, second_middle)
        second_high = select_less(second_count, half_rank + 0.25, second_middle, second_high)
    median = (first_low + second_low) * 0.5
    return select_less(median, maximum, median, maximum)


@register_helper
def locate_packed_row(i: int) -> int:
    """Return the index of the first element of row `i` in a lower triangle packed by rows."""
    return i * (i + 1) // 2


@register_helper
def _tridiagonalize_matrix(matrix: np.ndarray, d: int, reflector: np.ndarray, product: np.ndarray) -> None:
    """Reduce the `d` x `d` packed `matrix` to tridiagonal form in place, by Householder reflections.

    Each row then ends with its squared subdiagonal and its diagonal entry. `reflector` and `product` are scratch.
    """
    for last in range(d - 1, 0, -1):
        squared_norm = make_zero_vector(matrix)
        for j in range(last):
            x = load_vector(matrix, locate_packed_row(last) + j)
            squared_norm = multiply_add(x, x, squared_norm)
            store_vector(reflector, j, x)
            store_vector(product, j, make_zero_vector(matrix))
        store_vector(matrix, locate_packed_row(last) + last - 1, squared_norm + 1e-300)
        pivot = load_vector(reflector, last - 1)
        signed_norm = select_less(pivot, 0.0, 0.0 - sqrt(squared_norm), sqrt(squared_norm))
        store_vector(reflector, last - 1, pivot + signed_norm)
        beta = select_less(1e-280, squared_norm, 1.0 / multiply_add(pivot, signed_norm, squared_norm), 0.0)
        _apply_reflection(matrix, last, reflector, beta, product)


@register_helper
def _apply_reflection(matrix: np.ndarray, size: int, reflector: np.ndarray, beta: Any, product: np.ndarray) -> None:
    """Replace the leading `size` x `size` block A of `matrix` with H A H, for H = I - `beta` v v', v = `reflector`."""
    for i in range(size):
        v_i = load_vector(reflector, i)
        total = load_vector(matrix, locate_packed_row(i) + i) * v_i
        for j in range(i):
            x = load_vector(matrix, locate_packed_row(i) + j)
            total = multiply_add(x, load_vector(reflector, j), total)
            store_vector(product, j, multiply_add(x, v_i, load_vector(product, j)))
        store_vector(product, i, total)
    quadratic_form = make_zero_vector(matrix)
    for i in range(size):
        quadratic_form = multiply_add(load_vector(product, i), load_vector(reflector, i), quadratic_form)
    for i in range(size):
        v_i = load_vector(reflector, i)
        w_i = (load_vector(product, i) - quadratic_form * beta * 0.5 * v_i) * beta
        store_vector(product, i, w_i)
        for j in range(i + 1):
            index = locate_packed_row(i) + j
            store_vector(
                matrix,
                index,
                load_vector(matrix, index)
                - multiply_add(v_i, load_vector(product, j), w_i * load_vector(reflector, j)),
            )


@register_helper
def _count_eigenvalues_above(matrix: np.ndarray, d: int, first_bound: Any, second_bound: Any) -> tuple[Any, Any]:
    """Return the eigenvalue counts of the tridiagonal `matrix` above `first_bound` and above `second_bound`.

    The two Sturm sequences are interleaved to hide the latency of the divisions.
    """
    first_count = second_count = make_zero_vector(matrix)
    first_pivot = second_pivot = make_zero_vector(matrix) + 1.0
    for i in range(d):
        diagonal = load_vector(matrix, locate_packed_row(i) + i)
        squared_subdiagonal = load_vector(matrix, locate_packed_row(i) + i - 1) if i else make_zero_vector(matrix)
        first_pivot = diagonal - first_bound - squared_subdiagonal / first_pivot
        second_pivot = diagonal - second_bound - squared_subdiagonal / second_pivot
        first_count = first_count + select_less(first_pivot, 0.0, 0.0, 1.0)
        second_count = second_count + select_less(second_pivot, 0.0, 0.0, 1.0)
    return first_count, second_count
