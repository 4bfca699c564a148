"""The products of the moments kernel in float32. Rows are centered in float64, and batches are added in float64."""

from typing import Any

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS, TILE
from fastgd.kernels.simd.lanes import (
    compute_scratch_size,
    load_lanes,
    load_row,
    load_row_masked,
    prefetch_line,
    store_lanes,
    store_row,
    store_row_masked,
    store_vectors,
    view_tiles,
)
from fastgd.kernels.simd.microkernel import multiply_partial_tile

_LANE_COUNT = TILE.get_lane_count(4)
_WIDE_LANE_COUNT = TILE.get_lane_count(8)
_VECTOR_LENGTH = _LANE_COUNT // TILE.vector_count


def allocate_float32_tiles(d: int, depth: int) -> np.ndarray:
    """Allocate the scratch memory of `add_float32_products`. It is zeroed, because padding lanes are never written."""
    return np.zeros(compute_scratch_size(-(-d // _LANE_COUNT) * depth + PANEL_ROWS, 4), np.float32)


@register_routine(infer_void_type)
def add_float32_products(wide_tiles: np.ndarray, row_count: int, scatter: np.ndarray, scratch: np.ndarray) -> None:
    """Add the Gram matrix of the first `row_count` rows of the float64 `wide_tiles` to the upper triangle of `scatter`.

    SIMD vectors that cross the diagonal also update elements below it.
    """
    d = len(scatter)
    products = view_tiles(scratch, 0, 1, PANEL_ROWS)
    tiles = view_tiles(scratch, PANEL_ROWS, (d + _LANE_COUNT - 1) // _LANE_COUNT, wide_tiles.shape[1])
    for tile in range(len(wide_tiles)):
        first_lane = tile % 2 * _WIDE_LANE_COUNT
        for i in range(row_count):
            _store_narrowed(tiles, tile // 2, i, first_lane, load_lanes(wide_tiles, tile, i))

    for column_tile in range(len(tiles)):
        stop = min((column_tile + 1) * _LANE_COUNT, d)
        for i in range(0, stop, PANEL_ROWS):
            j = max(column_tile * _LANE_COUNT, i // _VECTOR_LENGTH * _VECTOR_LENGTH)
            for k in range(PANEL_ROWS):
                for lane in range(0, _LANE_COUNT + 7, 8):
                    prefetch_line(scatter, ((i + k) * d + j + lane) * 8)
            left_index = (i // _LANE_COUNT, i % _LANE_COUNT)
            right_index = (column_tile, j - column_tile * _LANE_COUNT)
            block = multiply_partial_tile(tiles, left_index, right_index, stop - j, row_count)
            for k in range(PANEL_ROWS):
                store_lanes(products, 0, k, block[k])
            for k in range(min(PANEL_ROWS, d - i)):
                for lane in range(0, stop - j, _WIDE_LANE_COUNT):
                    _add_lanes(scatter, i + k, j + lane, load_row(products[0], k, lane, wide_tiles))


@register_helper
def _add_lanes(matrix: np.ndarray, i: int, j: int, lanes: Any) -> None:
    if j + _WIDE_LANE_COUNT <= matrix.shape[1]:
        store_row(matrix, i, j, load_row(matrix, i, j, matrix) + lanes)
    else:
        store_row_masked(matrix, i, j, load_row_masked(matrix, i, j, matrix) + lanes)


@register_primitive(infer_void_type)
def _store_narrowed(emitter: Emitter, tiles: Buffer, tile: Value, row: Value, lane: Value, lanes: list[Value]) -> None:
    """Round the float64 `lanes` to float32, and store them in half of a row of `tiles`, from `lane` on."""
    vectors = [emitter.convert_vector(vector, types.float64, types.float32) for vector in lanes]
    store_vectors(emitter, tiles.get_address(tile, row, lane, span=_WIDE_LANE_COUNT), vectors)
