"""The moments kernel, which adds rows to running class weight sums, means and scatter in one float64 pass.

Each batch of rows is sorted by class and copied into tiles, with features in the lanes. A class mean is stored as the
class's first row plus a small offset, so a large mean loses no precision and a constant column has zero scatter.
Each run of one class's rows is centered on the point at which its product matrix equals the pairwise update of Chan,
Golub and LeVeque: S += S_run + n n_run / (n + n_run) (m_run - m)(m_run - m)'.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import (
    compile_kernel,
    make_input_type,
    make_output_type,
    make_row_types,
    register_routine,
)
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS, TILE
from fastgd.kernels.fit.float32_products import add_float32_products, allocate_float32_tiles
from fastgd.kernels.simd.lanes import (
    CACHE_LINE_BYTES,
    compute_scratch_size,
    displace_array,
    load_lanes,
    load_row,
    load_row_masked,
    make_zeros,
    multiply_add,
    prefetch_line,
    select_less,
    store_lanes,
    store_row,
    store_row_clipped,
    store_row_masked,
    view_tiles,
)
from fastgd.kernels.simd.microkernel import multiply_partial_tile

_LANE_COUNT = TILE.get_lane_count(8)
_VECTOR_LENGTH = _LANE_COUNT // TILE.vector_count
_PREFETCH_BYTE_DISTANCE = 4096
_MIRROR_BLOCK_SIZE = 16
_NO_SCRATCH = np.empty(0, np.float32)


class RunningMoments(NamedTuple):
    """The accumulated class weight sums, means and scatter. `scatter` has K matrices, one (pooled), or none.

    A matrix of shape (1, d) holds only the diagonal.
    """

    weight_sums: np.ndarray
    reference_points: np.ndarray
    mean_offsets: np.ndarray
    magnitudes: np.ndarray  # the maximum absolute value of each column
    scatter: np.ndarray


def make_accumulation_types(source_dtype: np.dtype, scratch_type: Any) -> list[Any]:
    """Return the Numba argument types of `add_rows` for `X` of `source_dtype` and `scratch` of `scratch_type`."""
    inputs = [
        *make_row_types(source_dtype),
        make_input_type(np.int32),
        make_input_type(np.float64),
        types.UniTuple(types.int64, 2),
    ]
    moments = types.NamedTuple([make_output_type(np.float64, ndim) for ndim in (1, 2, 2, 1, 3)], RunningMoments)
    return [
        *inputs,
        moments,
        make_input_type(np.int64),
        make_output_type(np.int32),
        make_output_type(np.int64),
        scratch_type,
        types.int64,
    ]


@functools.cache
def get_moments_kernel(source_dtype: np.dtype) -> Callable[..., None]:
    """Return `add_rows` compiled for `X` of `source_dtype`."""
    scratch_type = types.Tuple([make_output_type(np.float64), make_output_type(np.float32)])
    return compile_kernel(add_rows, *make_accumulation_types(source_dtype, scratch_type))


def allocate_moments_scratch(d: int, depth: int, uses_float32: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Allocate scratch memory for runs of up to `depth` rows. It is zeroed, because padding lanes are never written.

    Its float32 part is empty unless `uses_float32`, which makes `add_rows` compute its products in float32.
    """
    wide_scratch = np.zeros(compute_scratch_size(-(-d // _LANE_COUNT) * (depth + 1), 8))
    return wide_scratch, allocate_float32_tiles(d, depth) if uses_float32 else _NO_SCRATCH


def add_rows(
    X: np.ndarray,
    displacements: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    class_range: tuple[int, int],
    moments: RunningMoments,
    mirror_indices: np.ndarray,
    order: np.ndarray,
    class_ends: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray],
    depth: int,
) -> None:
    """Add the rows of `X` whose `codes` are in `class_range` to `moments`. If `weights` is empty, each weight is 1.

    Only upper triangles are updated; the matrices in `mirror_indices` are then made symmetric. A batch has `order.size`
    rows, and `class_ends` needs one more element than there are classes in the range.
    """
    n, d = X.shape
    class_start, class_stop = class_range
    tile_count = (d + _LANE_COUNT - 1) // _LANE_COUNT
    magnitudes = view_tiles(scratch[0], 0, 1, tile_count)
    tiles = view_tiles(scratch[0], tile_count, tile_count, depth)
    is_pooled = len(moments.scatter) == 1
    buffered_count = 0
    for start in range(0, n, order.size):
        sort_by_class(codes, weights, start, min(start + order.size, n), class_start, class_stop, order, class_ends)
        run_start = 0
        for k in range(class_start, class_stop):
            class_end = class_ends[k - class_start]
            while run_start < class_end:
                run = order[run_start : min(class_end, run_start + depth - buffered_count)]
                if X.strides[1] == X.itemsize:
                    _copy_rows(X, run, tiles, buffered_count)
                else:
                    _copy_elements(X, displacements, run, tiles, buffered_count)
                _center_class_rows(tiles, buffered_count, run, weights, k, moments, magnitudes)
                run_start += run.size
                buffered_count += run.size
                if buffered_count == depth or not is_pooled:
                    if len(moments.scatter):
                        _add_batch(tiles, buffered_count, moments.scatter[0 if is_pooled else k], scratch[1])
                    buffered_count = 0
    if buffered_count:
        _add_batch(tiles, buffered_count, moments.scatter[0], scratch[1])
    for j in range(d):
        moments.magnitudes[j] = max(moments.magnitudes[j], magnitudes[0, j // _LANE_COUNT, j % _LANE_COUNT])
    for i in range(mirror_indices.size):
        mirror_upper_triangle(moments.scatter[mirror_indices[i]])


@register_routine(infer_void_type)
def sort_by_class(
    codes: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    class_start: int,
    class_stop: int,
    order: np.ndarray,
    class_ends: np.ndarray,
) -> None:
    """Write the row indices in [`start`, `stop`) to `order`, sorted by `codes` with a counting sort.

    Rows with zero `weights`, or with a code outside [`class_start`, `class_stop`), are omitted.
    The rows of class k end at index class_ends[k - class_start].
    """
    for k in range(class_ends.size):
        class_ends[k] = 0
    for i in range(start, stop):
        if class_start <= codes[i] < class_stop and (weights.size == 0 or weights[i] > 0):
            class_ends[codes[i] - class_start + 1] += 1
    for k in range(1, class_ends.size):
        class_ends[k] += class_ends[k - 1]
    for i in range(start, stop):
        if class_start <= codes[i] < class_stop and (weights.size == 0 or weights[i] > 0):
            bucket = codes[i] - class_start
            order[class_ends[bucket]] = i
            class_ends[bucket] += 1


@register_routine(infer_void_type)
def _copy_rows(X: np.ndarray, run: np.ndarray, tiles: np.ndarray, first_row: int) -> None:
    """Copy the contiguous rows X[run] to `tiles`, starting at tile row `first_row`."""
    last_tile = len(tiles) - 1
    prefetch_bytes = min(X.shape[1] * X.itemsize + CACHE_LINE_BYTES - 1, 8 * CACHE_LINE_BYTES)
    prefetch_distance = _PREFETCH_BYTE_DISTANCE // prefetch_bytes
    for i in range(run.size):
        prefetch_offset = run[min(i + prefetch_distance, run.size - 1)] * X.strides[0]
        for byte in range(0, prefetch_bytes, CACHE_LINE_BYTES):
            prefetch_line(X, prefetch_offset + byte)
        for tile in range(last_tile):
            store_lanes(tiles, tile, first_row + i, load_row(X, run[i], tile * _LANE_COUNT, tiles))
        store_lanes(tiles, last_tile, first_row + i, load_row_masked(X, run[i], last_tile * _LANE_COUNT, tiles))


@register_routine(infer_void_type)
def _copy_elements(
    X: np.ndarray, displacements: np.ndarray, run: np.ndarray, tiles: np.ndarray, first_row: int
) -> None:
    """Copy X[run], which may have any strides, to `tiles`, starting at tile row `first_row`."""
    for tile in range(len(tiles)):
        for lane in range(min(_LANE_COUNT, X.shape[1] - tile * _LANE_COUNT)):
            j = tile * _LANE_COUNT + lane
            displaced = displace_array(X, displacements[j])
            for i in range(run.size):
                tiles[tile, first_row + i, lane] = displaced[run[i], j]


@register_routine(infer_void_type)
def _center_class_rows(
    tiles: np.ndarray,
    first_row: int,
    run: np.ndarray,
    weights: np.ndarray,
    k: int,
    moments: RunningMoments,
    magnitudes: np.ndarray,
) -> None:
    """Add the rows of `run`, stored in `tiles` at `first_row`, to the weight sum and mean of class `k` in `moments`.

    Then center them in place and scale them by sqrt(`weights`).
    """
    previous_weight = moments.weight_sums[k]
    run_weight = float(run.size)
    if weights.size:
        run_weight = 0.0
        for i in range(run.size):
            run_weight += weights[run[i]]
    total_weight = previous_weight + run_weight
    moments.weight_sums[k] = total_weight
    run_fraction = run_weight / total_weight
    origin_fraction = math.sqrt(previous_weight / total_weight)

    for tile in range(len(tiles)):
        j = tile * _LANE_COUNT
        total = make_zeros(tiles)
        magnitude = load_lanes(magnitudes, 0, tile)
        if previous_weight > 0:
            reference_point = load_row_masked(moments.reference_points, k, j, tiles)
        else:
            reference_point = load_lanes(tiles, tile, first_row)
        for i in range(run.size):
            x = load_lanes(tiles, tile, first_row + i)
            magnitude = select_less(magnitude, abs(x), abs(x), magnitude)
            total = multiply_add(x - reference_point, weights[run[i]] if weights.size else 1.0, total)
        run_offset = total / run_weight
        mean_offset = load_row_masked(moments.mean_offsets, k, j, tiles)
        origin = run_offset - (run_offset - mean_offset) * origin_fraction
        store_row_clipped(moments.reference_points, k, j, reference_point)
        store_row_clipped(moments.mean_offsets, k, j, mean_offset + (run_offset - mean_offset) * run_fraction)
        store_lanes(magnitudes, 0, tile, magnitude)
        for i in range(run.size):
            x = load_lanes(tiles, tile, first_row + i) - reference_point - origin
            store_lanes(tiles, tile, first_row + i, x * math.sqrt(weights[run[i]]) if weights.size else x)


@register_helper
def _add_batch(tiles: np.ndarray, row_count: int, scatter: np.ndarray, float32_scratch: np.ndarray) -> None:
    if float32_scratch.size:
        add_float32_products(tiles, row_count, scatter, float32_scratch)
    else:
        _add_products(tiles, row_count, scatter)


@register_routine(infer_void_type)
def _add_products(tiles: np.ndarray, row_count: int, scatter: np.ndarray) -> None:
    """Add the Gram matrix of the first `row_count` rows of `tiles` to the upper triangle of `scatter`.

    SIMD vectors that cross the diagonal also update elements below it.
    """
    d = scatter.shape[1]
    if len(scatter) < d:
        for tile in range(len(tiles)):
            squares = make_zeros(tiles)
            for i in range(row_count):
                squares = multiply_add(load_lanes(tiles, tile, i), load_lanes(tiles, tile, i), squares)
            j = tile * _LANE_COUNT
            store_row_clipped(scatter, 0, j, load_row_masked(scatter, 0, j, tiles) + squares)
        return
    for row_tile in range(len(tiles)):
        for column_tile in range(row_tile, len(tiles)):
            for i in range(row_tile * _LANE_COUNT, min((row_tile + 1) * _LANE_COUNT, d), PANEL_ROWS):
                j = max(column_tile * _LANE_COUNT, i // _VECTOR_LENGTH * _VECTOR_LENGTH)
                column_count = min((column_tile + 1) * _LANE_COUNT, d) - j
                left_index = (row_tile, i - row_tile * _LANE_COUNT)
                right_index = (column_tile, j - column_tile * _LANE_COUNT)
                block = multiply_partial_tile(tiles, left_index, right_index, column_count, row_count)
                for k in range(PANEL_ROWS):
                    if j + _LANE_COUNT <= d:
                        store_row(scatter, i + k, j, load_row(scatter, i + k, j, tiles) + block[k])
                    elif i + k < d:
                        store_row_masked(scatter, i + k, j, load_row_masked(scatter, i + k, j, tiles) + block[k])


@register_routine(infer_void_type)
def mirror_upper_triangle(matrix: np.ndarray) -> None:
    for start in range(0, len(matrix), _MIRROR_BLOCK_SIZE):
        for i in range(start, len(matrix)):
            for j in range(start, min(start + _MIRROR_BLOCK_SIZE, i)):
                matrix[i, j] = matrix[j, i]
