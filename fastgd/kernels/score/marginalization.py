"""Marginal distances for rows with few NaN, as a correction to the distances of the rows with any values filled in.

With P the precision matrix, M the missing columns and g = (P (x - mean))[M], the squared distance over the observed
columns is that of the filled row x minus g' inv(P[M, M]) g. The correction reads only |M| rows of P.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numba import types

from fastgd.arrays import Array
from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.score.conditioning import factorize_submatrix
from fastgd.kernels.simd.lanes import (
    get_lane_count,
    has_nonzero,
    load_row,
    load_row_masked,
    make_zeros,
    multiply_add,
    store_row,
    sum_lanes,
)


@functools.cache
def get_filling_kernel() -> Callable[..., None]:
    inputs = [make_input_type(np.float64, 2), make_input_type(np.float64)]
    outputs = [make_output_type(np.float64, 2), make_output_type(np.int64, 2), make_output_type(np.int64)]
    return compile_kernel(fill_missing_values, *inputs, *outputs)


def fill_missing_values(
    X: Array, fill_values: Array, filled: Array, missing_columns: Array, missing_counts: Array
) -> None:
    """Copy `X` to `filled`, with `fill_values` (d,) in place of NaN.

    `missing_counts` receives each row's number of NaN, and `missing_columns` their indices if they fit.
    """
    d = X.shape[1]
    lane_count = get_lane_count(X)
    for i in range(len(X)):
        missing_count = 0
        for start in range(0, d, lane_count):
            if start + lane_count <= d:
                values = load_row(X, i, start, X)
                store_row(filled, i, start, values)
                if not has_nonzero(values * 0.0):
                    continue
            for j in range(start, min(start + lane_count, d)):
                filled[i, j] = X[i, j]
                if math.isnan(X[i, j]):
                    filled[i, j] = fill_values[j]
                    missing_columns[i, min(missing_count, missing_columns.shape[1] - 1)] = j
                    missing_count += 1
        missing_counts[i] = missing_count


@functools.cache
def get_correction_kernel() -> Callable[..., None]:
    matrix = make_input_type(np.float64, 2)
    output = make_output_type(np.float64, 2)
    rows = [matrix, make_input_type(np.int64, 2), make_input_type(np.int64), make_input_type(np.int64)]
    model = [make_input_type(np.float64, 3), matrix, matrix, types.float64]
    return compile_kernel(correct_distances, *rows, *model, output, output, make_output_type(np.bool), output, output)


def correct_distances(
    filled: Array,
    missing_columns: Array,
    missing_counts: Array,
    order: Array,
    precisions: Array,
    centers: Array,
    mean_gradients: Array,
    max_cancellation: float,
    distances: Array,
    log_determinants: Array,
    is_inaccurate: Array,
    upper: Array,
    gradients: Array,
) -> None:
    """Convert the `distances` of the rows `filled` to marginal distances, in place.

    The rows are visited in `order`, and consecutive ones with equal missing columns share a factorization.
    Each of `precisions` has a center and an equal number of consecutive means, for which the columns of
    `mean_gradients` hold P (mean - center). `log_determinants` receives the log determinant of each P[M, M].
    `upper` (m, m) and `gradients` (m + 1, means per group) are scratch memory, for m columns of `missing_columns`.

    `is_inaccurate` marks the rows with at least m NaN, or a correction of `max_cancellation` times 1 + their distance.
    """
    class_count = gradients.shape[1]
    corrections = gradients[len(upper)]
    for i in range(len(filled)):
        is_inaccurate[i] = missing_counts[i] >= len(upper)
    for group in range(len(precisions)):
        precision = precisions[group]
        first_class = group * class_count
        factored = missing_columns[0, :0]
        log_determinant = 0.0
        for position in range(order.size):
            i = order[position]
            if is_inaccurate[i]:
                continue
            missing = missing_columns[i, : missing_counts[i]]
            if not _are_equal(missing, factored):
                log_determinant = factorize_submatrix(precision, missing, upper)
                factored = missing
            log_determinants[i, group] = log_determinant
            for k in range(class_count):
                corrections[k] = 0.0
            # Forward substitution, for all the classes of the group at once.
            for index in range(missing.size):
                column = missing[index]
                product = _multiply_centered_row(precision, column, filled, i, centers, group)
                scale = 1 / upper[index, index]
                for k in range(class_count):
                    gradient = product - mean_gradients[column, first_class + k]
                    for earlier in range(index):
                        gradient -= upper[earlier, index] * gradients[earlier, k]
                    gradient *= scale
                    gradients[index, k] = gradient
                    corrections[k] += gradient * gradient
            is_accurate = True
            for k in range(class_count):
                distance = distances[i, first_class + k] - corrections[k]
                distances[i, first_class + k] = distance
                is_accurate &= corrections[k] < max_cancellation * (1 + abs(distance))
            is_inaccurate[i] = not is_accurate


@register_helper
def _are_equal(first: Array, second: Array) -> bool:
    is_equal = first.size == second.size
    for index in range(min(first.size, second.size)):
        is_equal &= first[index] == second[index]
    return is_equal


@register_helper
def _multiply_centered_row(matrix: Array, row: int, X: Array, i: int, centers: Array, group: int) -> float:
    """Return `matrix[row] @ (X[i] - centers[group])`."""
    lane_count = get_lane_count(X)
    last_start = (X.shape[1] - 1) // lane_count * lane_count
    centered = load_row_masked(X, i, last_start, X) - load_row_masked(centers, group, last_start, X)
    total = multiply_add(centered, load_row_masked(matrix, row, last_start, X), make_zeros(X))
    for j in range(0, last_start, lane_count):
        centered = load_row(X, i, j, X) - load_row(centers, group, j, X)
        total = multiply_add(centered, load_row(matrix, row, j, X), total)
    return float(sum_lanes(total))
