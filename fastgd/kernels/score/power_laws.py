"""Tail probabilities that are piecewise power laws: linear interpolation of log probability over log distance."""

import functools
from collections.abc import Callable

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.simd.exponentials import compute_exp, compute_log1p
from fastgd.kernels.simd.lanes import load_row, multiply_add, select_min, store_row

_LANE_COUNT = TILE.get_lane_count(8)
_MAX_RATIO = 1e300  # an infinite logarithm times an exponent of 0 would be NaN


@functools.cache
def get_power_law_kernel() -> Callable[..., None]:
    """Return `apply_power_laws`, compiled."""
    inputs = [make_input_type(np.float64)] * 4
    outputs = make_output_type(np.float64), make_output_type(np.int64), make_output_type(np.float64, 2)
    return compile_kernel(apply_power_laws, *inputs, types.int64, *outputs)


def allocate_power_law_scratch() -> tuple[np.ndarray, np.ndarray]:
    """Allocate `indices` and `scratch` for `apply_power_laws`."""
    return np.empty(16 * _LANE_COUNT, np.int64), np.zeros((3, 16 * _LANE_COUNT))


def apply_power_laws(
    values: np.ndarray,
    knots: np.ndarray,
    exponents: np.ndarray,
    log_levels: np.ndarray,
    knot_count: int,
    out: np.ndarray,
    indices: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Set out[i] = exp(log_levels[j]) * max(values[i] / knots[j], 1) ** exponents[j], and at most 1.

    `knots` holds P ascending sequences of `knot_count` each, and value i uses sequence i modulo P. j is the index of
    that sequence's last knot below the value, or else of its first.
    """
    position_count = knots.size // knot_count
    for start in range(0, values.size, scratch.shape[1]):
        count = min(scratch.shape[1], values.size - start)
        for i in range(count):
            indices[i] = (start + i) % position_count * knot_count if position_count > 1 else 0
        # The binary searches of a block advance together, because LLVM compiles a single one to unpredictable branches.
        length = knot_count
        while length > 1:
            step = length >> 1
            for i in range(count):
                indices[i] += step * (knots[indices[i] + step] < values[start + i])
            length -= step
        for i in range(count):
            scratch[0, i] = min(max(values[start + i] / knots[indices[i]] - 1, 0.0), _MAX_RATIO)
            scratch[1, i] = exponents[indices[i]]
            scratch[2, i] = log_levels[indices[i]]
        for i in range(0, count, _LANE_COUNT):
            log_ratios = compute_log1p(load_row(scratch, 0, i, scratch))
            logs = multiply_add(log_ratios, load_row(scratch, 1, i, scratch), load_row(scratch, 2, i, scratch))
            store_row(scratch, 0, i, compute_exp(select_min(logs, 0.0)))
        for i in range(count):
            out[start + i] = scratch[0, i] if values[start + i] == values[start + i] else np.nan
