"""Marginal distances and conditional means for rows with NaN, under Gaussians with precision matrices P.

With M the missing columns, a row needs only the Cholesky factor of P[M, M]. The factor is reused while M is unchanged,
so callers sort the rows by their missing-value pattern. The results do not depend on that order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper

_SCRATCH_TYPES = [make_output_type(np.int64), make_output_type(np.float64, 2), make_output_type(np.float64, 2)]


def allocate_conditioning_scratch(d: int, max_missing_count: int) -> tuple[Array, Array, Array]:
    """Allocate (`columns`, `upper`, `vectors`) for rows of `d` features with at most `max_missing_count` NaNs."""
    return np.empty(d, np.int64), np.empty((max_missing_count, max_missing_count)), np.empty((2, d))


@register_helper
def _find_missing_columns(row: Array, columns: Array, previous_count: int) -> tuple[int, bool]:
    """Write the NaN indices of `row` to `columns`. Return (count, whether they differ from the previous indices)."""
    missing_count = 0
    has_changed = False
    for j in range(len(row)):
        if math.isnan(row[j]):
            has_changed |= missing_count >= previous_count or columns[missing_count] != j
            columns[missing_count] = j
            missing_count += 1
    return missing_count, has_changed or missing_count != previous_count


@register_helper
def _add_scaled_vector(total: Array, factor: float, vector: Array) -> None:
    for j in range(len(total)):
        total[j] += factor * vector[j]


@register_helper
def factorize_submatrix(precision: Array, missing: Array, upper: Array) -> float:
    """Write the Cholesky factor of the submatrix `precision[missing, missing]` to `upper`.

    Return the submatrix's log determinant.
    """
    size = len(missing)
    log_determinant = 0.0
    for i in range(size):
        for j in range(i, size):
            upper[i, j] = precision[missing[i], missing[j]]
    for i in range(size):
        pivot = max(upper[i, i], 1e-16 * precision[missing[i], missing[i]])
        log_determinant += math.log(pivot)
        for j in range(i + 1, size):
            _add_scaled_vector(upper[j, j:size], -upper[i, j] / pivot, upper[i, j:size])
        upper[i, i] = pivot
        scale = 1 / math.sqrt(pivot)
        for j in range(i, size):
            upper[i, j] *= scale
    return log_determinant


@register_helper
def _solve_lower_triangular(upper: Array, vector: Array) -> None:
    """Overwrite `vector` with the solution x of `upper.T @ x = vector`."""
    size = len(vector)
    for i in range(size):
        vector[i] /= upper[i, i]
        _add_scaled_vector(vector[i + 1 :], -vector[i], upper[i, i + 1 : size])


@register_helper
def _solve_cholesky(upper: Array, vector: Array) -> None:
    """Overwrite `vector` with the solution x of `upper.T @ upper @ x = vector`."""
    _solve_lower_triangular(upper, vector)
    for i in range(len(vector) - 1, -1, -1):
        for j in range(i + 1, len(vector)):
            vector[i] -= upper[i, j] * vector[j]
        vector[i] /= upper[i, i]


def _compute_marginal_distances(
    X: Array,
    precisions: Array,
    centers: Array,
    means: Array,
    precision_times_means: Array,
    distances: Array,
    log_determinants: Array,
    columns: Array,
    upper: Array,
    vectors: Array,
) -> None:
    """Write the squared Mahalanobis `distances` from each row of `X` to `means`, over its non-NaN columns.

    `log_determinants` receives the log determinant of each of `precisions`, restricted to the row's NaN columns.
    Each precision matrix has a center and an equal number of consecutive means. `precision_times_means` holds
    P (mean - center), so that the classes of one precision matrix share the product P (x - center).
    """
    classes_per_group = len(means) // len(precisions)
    product = vectors[0]
    for group in range(len(precisions)):
        precision = precisions[group]
        center = centers[group]
        missing_count = -1
        log_determinant = 0.0
        for i in range(len(X)):
            row = X[i]
            missing_count, has_changed = _find_missing_columns(row, columns, missing_count)
            missing = columns[:missing_count]
            gradient = vectors[1, :missing_count]
            if has_changed:
                log_determinant = factorize_submatrix(precision, missing, upper)
            log_determinants[i, group] = log_determinant
            product[:] = 0
            for j in range(len(row)):
                if not math.isnan(row[j]):
                    _add_scaled_vector(product, row[j] - center[j], precision[j])

            for k in range(group * classes_per_group, (group + 1) * classes_per_group):
                # The distance with the class mean imputed, minus the reduction that the conditional mean achieves.
                mean = means[k]
                mean_product = precision_times_means[k]
                distance = 0.0
                for j in range(len(row)):
                    distance += 0.0 if math.isnan(row[j]) else (row[j] - mean[j]) * (product[j] - mean_product[j])
                for index in range(missing_count):
                    column = missing[index]
                    slope = product[column] - mean_product[column]
                    if classes_per_group > 1:
                        for j in missing:
                            slope += precision[column, j] * (mean[j] - center[j])
                    gradient[index] = slope
                    distance += slope * (mean[column] - center[column])
                _solve_lower_triangular(upper, gradient)
                for slope in gradient:
                    distance -= slope * slope
                distances[i, k] = 0.0 if missing_count == len(row) or distance < 0 else distance


def _impute_residuals(
    residuals: Array,
    precision: Array,
    weights: Array,
    covariance_sum: Array,
    columns: Array,
    upper: Array,
    vectors: Array,
) -> None:
    """Replace each NaN in `residuals` by its conditional mean under `precision`.

    For row i with NaN columns M, add `weights[i] * inv(precision[M, M])` to `covariance_sum[M, M]`.
    """
    missing_count = -1
    for i in range(len(residuals)):
        row = residuals[i]
        missing_count, has_changed = _find_missing_columns(row, columns, missing_count)
        missing = columns[:missing_count]
        vector = vectors[0, :missing_count]
        if has_changed:
            factorize_submatrix(precision, missing, upper)
        for j in missing:
            row[j] = 0
        for index in range(missing_count):
            slope = 0.0
            for j in range(len(row)):
                slope += precision[missing[index], j] * row[j]
            vector[index] = -slope
        _solve_cholesky(upper, vector)
        for index in range(missing_count):
            row[missing[index]] = vector[index]
        if weights[i]:
            _add_conditional_covariance(upper, missing, weights[i], vector, covariance_sum)


@register_helper
def _add_conditional_covariance(
    upper: Array, missing: Array, weight: float, vector: Array, covariance_sum: Array
) -> None:
    """Add `weight * inv(upper.T @ upper)` to `covariance_sum[missing, missing]`. `vector` is scratch memory."""
    for i in range(len(missing)):
        vector[:] = 0
        vector[i] = weight
        _solve_cholesky(upper[i:, i:], vector[i:])  # the lower part of column i depends only on the trailing block
        covariance_sum[missing[i], missing[i]] += vector[i]
        for j in range(i + 1, len(missing)):
            covariance_sum[missing[i], missing[j]] += vector[j]
            covariance_sum[missing[j], missing[i]] += vector[j]


@functools.cache
def get_marginal_kernel() -> Callable[..., Any]:
    matrix = make_input_type(np.float64, 2)
    output = make_output_type(np.float64, 2)
    inputs = [matrix, make_input_type(np.float64, 3), matrix, matrix, matrix]
    return compile_kernel(_compute_marginal_distances, *inputs, output, output, *_SCRATCH_TYPES)


@functools.cache
def get_imputation_kernel() -> Callable[..., Any]:
    output = make_output_type(np.float64, 2)
    return compile_kernel(
        _impute_residuals, output, make_input_type(np.float64, 2), make_input_type(np.float64), output, *_SCRATCH_TYPES
    )
