"""Tail probabilities from tables of piecewise polynomials, which approximate their logarithms.

Each octave of the argument is divided into equal intervals. So the leading bits of a float64 are the index of its
interval, and the other bits are its position within that interval.
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.emitter import Emitter, Value, register_primitive
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.simd.exponentials import compute_exp
from fastgd.kernels.simd.lanes import TILE_ROW_BYTES, get_lane_count, load_row, select_min, store_row

_LANE_COUNT = TILE.get_lane_count(8)


@functools.cache
def get_tail_kernel(dtype: np.dtype) -> Callable[..., None]:
    """Return `apply_tail_tables` compiled for `values` of `dtype`."""
    return compile_kernel(
        apply_tail_tables,
        make_output_type(dtype, 2),
        make_input_type(np.float64),
        make_input_type(np.int64, 2),
        make_input_type(np.float64),
        types.int64,
        make_output_type(np.float64, 2),
    )


def allocate_tail_scratch(class_count: int) -> np.ndarray:
    """Allocate scratch memory for a block of about 1,024 values that contains whole rows and whole tile rows."""
    return np.zeros((1, -(-max(class_count, 1024) // _LANE_COUNT) * _LANE_COUNT))


def apply_tail_tables(
    values: np.ndarray,
    scales: np.ndarray,
    intervals: np.ndarray,
    coefficients: np.ndarray,
    position_bit_count: int,
    scratch: np.ndarray,
) -> None:
    """Overwrite each of the squared distances `values` (n, K) with its tail probability.

    The argument for class k is the distance times `scales[k]`. The row `intervals[k]` holds the first and last interval
    of its table, and the number to add to an interval for its polynomial's index. A polynomial has
    `values.itemsize` ascending `coefficients`.
    """
    n, class_count = values.shape
    coefficient_count = TILE_ROW_BYTES // get_lane_count(values)  # `values.itemsize`, as a compile-time constant
    block_size = scratch.size // class_count
    position_mask = (1 << position_bit_count) - 1
    position_scale = 1 / (1 << position_bit_count)
    for start in range(0, n, block_size):
        row_count = min(block_size, n - start)
        for k in range(class_count):
            scale = scales[k]
            first_interval = intervals[k, 0]
            last_interval = intervals[k, 1]
            index_offset = intervals[k, 2]
            for i in range(row_count):
                bits = np.float64(values[start + i, k] * scale).view(np.int64)
                interval = min(max(bits >> position_bit_count, first_interval), last_interval)
                position = (bits & position_mask) * position_scale
                last_index = (interval + index_offset + 1) * coefficient_count - 1
                total = coefficients[last_index]
                for power in range(1, coefficient_count):
                    total = _multiply_add(total, position, coefficients[last_index - power])
                scratch[0, i * class_count + k] = total
        for j in range(0, row_count * class_count, _LANE_COUNT):
            store_row(scratch, 0, j, compute_exp(select_min(load_row(scratch, 0, j, scratch), 0.0)))
        for i in range(row_count):
            for k in range(class_count):
                values[start + i, k] = scratch[0, i * class_count + k]


@register_primitive(lambda a, b, c: types.float64)
def _multiply_add(emitter: Emitter, a: Value, b: Value, c: Value) -> Value:
    return emitter.multiply_add(a, b, c)
