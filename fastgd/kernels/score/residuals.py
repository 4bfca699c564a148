"""Kernels that evaluate each row against its one assigned class."""

import functools
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.simd.lanes import get_lane_count, load_row_masked, make_zeros, multiply_add, sum_lanes


@functools.cache
def get_residual_kernel(source_dtype: np.dtype, working_dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(
        subtract_means,
        make_input_type(source_dtype, 2),
        make_input_type(np.float64, 2),
        make_input_type(np.int64),
        make_output_type(working_dtype, 2),
    )


def subtract_means(X: np.ndarray, means: np.ndarray, codes: np.ndarray, residuals: np.ndarray) -> None:
    """Set residuals[i] = X[i] - means[codes[i]]. It is computed in float64, so a large offset loses no precision."""
    for i in range(len(X)):
        row = X[i]
        mean = means[codes[i]]
        residual = residuals[i]
        for j in range(row.size):
            residual[j] = row[j] - mean[j]


@functools.cache
def get_linear_score_kernel(source_dtype: np.dtype) -> Callable[..., None]:
    matrix = make_input_type(np.float64, 2)
    return compile_kernel(
        compute_linear_scores,
        make_input_type(source_dtype, 2),
        matrix,
        matrix,
        make_input_type(np.int64),
        make_output_type(np.float64),
    )


def compute_linear_scores(
    X: np.ndarray, center: np.ndarray, coefficients: np.ndarray, codes: np.ndarray, scores: np.ndarray
) -> None:
    """Set scores[i] = coefficients[codes[i]] @ (X[i] - center[0])."""
    for i in range(len(X)):
        total = make_zeros(coefficients)
        for j in range(0, X.shape[1], get_lane_count(coefficients)):
            centered = load_row_masked(X, i, j, coefficients) - load_row_masked(center, 0, j, coefficients)
            total = multiply_add(centered, load_row_masked(coefficients, codes[i], j, coefficients), total)
        scores[i] = sum_lanes(total)
