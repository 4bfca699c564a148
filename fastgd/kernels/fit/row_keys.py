"""The passes over a table that put its rows and columns in a canonical order. NaN counts as a column's minimum."""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper

_VECTOR = make_input_type(np.float64)
_OUTPUT = make_output_type(np.float64)


@functools.cache
def get_bounds_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(update_bounds, make_input_type(dtype, 2), _VECTOR, _OUTPUT, _OUTPUT)


@functools.cache
def get_signature_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(add_signatures, make_input_type(dtype, 2), *[_VECTOR] * 4, _OUTPUT)


@functools.cache
def get_projection_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(project_rows, make_input_type(dtype, 2), _VECTOR, _VECTOR, _OUTPUT)


def update_bounds(X: np.ndarray, weights: np.ndarray, minima: np.ndarray, maxima: np.ndarray) -> None:
    """Extend `minima` and `maxima` (d,) to the rows of `X` with positive `weights`, ignoring NaN."""
    for i in range(len(X)):
        if weights[i] > 0:
            for j in range(X.shape[1]):
                value = np.float64(X[i, j])
                minima[j] = value if value < minima[j] else minima[j]
                maxima[j] = value if value > maxima[j] else maxima[j]


def add_signatures(
    X: np.ndarray, weights: np.ndarray, offsets: np.ndarray, minima: np.ndarray, slopes: np.ndarray, sums: np.ndarray
) -> None:
    """Add weights[i] * sqrt(x @ slopes + offsets[i]) * x to `sums` (d,), for each x = X[i] - minima."""
    for i in range(len(X)):
        if weights[i] > 0:
            coefficient = weights[i] * math.sqrt(_project_row(X, i, minima, slopes) + offsets[i])
            for j in range(X.shape[1]):
                sums[j] += coefficient * _shift_value(X, i, j, minima)


def project_rows(X: np.ndarray, minima: np.ndarray, direction: np.ndarray, projections: np.ndarray) -> None:
    """Set `projections` (n,) to (X - minima) @ direction."""
    for i in range(len(X)):
        projections[i] = _project_row(X, i, minima, direction)


@register_helper
def _project_row(X: np.ndarray, i: int, minima: np.ndarray, direction: np.ndarray) -> float:
    total = 0.0
    for j in range(X.shape[1]):
        total += _shift_value(X, i, j, minima) * direction[j]
    return total


@register_helper
def _shift_value(X: np.ndarray, i: int, j: int, minima: np.ndarray) -> float:
    difference: float = X[i, j] - minima[j]
    return difference if difference > 0 else 0.0
