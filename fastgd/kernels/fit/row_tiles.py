"""The copy of training rows into tiles with one sample per lane, which iterative fits then read many times."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.simd.lanes import (
    CACHE_LINE_BYTES,
    get_lane_count,
    load_lanes,
    make_zeros,
    multiply_add,
    prefetch_line,
    select_less,
    sum_lanes,
    update_lanes,
)
from fastgd.kernels.simd.reductions import find_max, find_min
from fastgd.kernels.simd.transposition import QUAD, copy_rows_to_lanes


class RowTiles(NamedTuple):
    """Centered rows and their weights. A padding lane repeats a row, with weight 0."""

    values: np.ndarray  # (tiles, d, lanes)
    weights: np.ndarray  # (tiles, 1, lanes)
    labels: np.ndarray  # (tiles, 1, lanes): the index of each row's most probable component in the latest E step
    boxes: np.ndarray  # (tiles, d or 0, 2): the minimum and maximum of each feature


def make_row_tiles_type(dtype: np.dtype) -> Any:
    return types.NamedUniTuple(make_output_type(dtype, 3), 4, RowTiles)


@functools.cache
def get_tiling_kernel(source_dtype: np.dtype, working_dtype: np.dtype) -> Callable[..., float]:
    inputs = [make_input_type(source_dtype, 2, "A"), make_input_type(np.int64)]
    centers = [make_input_type(np.float64), make_input_type(working_dtype)]
    tiles = make_output_type(working_dtype, 3)
    return compile_kernel(copy_row_tiles, *inputs, *centers, tiles, tiles, tiles, types.int64, types.int64)


def copy_row_tiles(
    X: np.ndarray,
    row_indices: np.ndarray,
    center: np.ndarray,
    rounded_center: np.ndarray,
    tiles: np.ndarray,
    boxes: np.ndarray,
    radii: np.ndarray,
    tile_start: int,
    tile_stop: int,
) -> float:
    """Copy `X[row_indices] - center` to the `tiles` from `tile_start` to `tile_stop`. Return NaN if one is not finite.

    `rounded_center` is `center` in the dtype of `tiles`, or is empty if the subtraction must precede the conversion.
    `boxes` is as in `RowTiles`.
    The tile `radii` is raised to the absolute values, unless it has no rows.
    """
    lane_count = get_lane_count(tiles)
    d = X.shape[1]
    has_contiguous_rows = X.strides[1] == X.itemsize
    flags = make_zeros(tiles)
    for tile in range(tile_start, tile_stop):
        start = tile * lane_count
        if has_contiguous_rows and tile + 1 < tile_stop:  # the processor cannot predict the addresses of sorted rows
            for lane in range(lane_count, 2 * lane_count):
                row_offset = row_indices[start + lane] * X.strides[0]
                for offset in range(0, d * X.itemsize, CACHE_LINE_BYTES):
                    prefetch_line(X, row_offset + offset)
        if has_contiguous_rows and d >= QUAD and rounded_center.size:
            copy_rows_to_lanes(X, row_indices, (start, start + lane_count, d), rounded_center, None, tiles, tile)
        else:
            for j in range(d):
                origin = center[j]
                for lane in range(lane_count):
                    tiles[tile, j, lane] = X[row_indices[start + lane], j] - origin
        for j in range(boxes.shape[1]):
            boxes[tile, j, 0] = find_min(load_lanes(tiles, tile, j))
            boxes[tile, j, 1] = find_max(load_lanes(tiles, tile, j))
        for j in range(radii.shape[1]):
            magnitude = abs(load_lanes(tiles, tile, j))
            radius = load_lanes(radii, 0, j)
            update_lanes(radii, 0, j, select_less(radius, magnitude, magnitude, radius))
            flags = multiply_add(magnitude, 0.0, flags)
    return float(sum_lanes(flags))
