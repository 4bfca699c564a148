"""Loading of input rows, in any layout and dtype, into centered tiles."""

from typing import Any

import numpy as np

from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.score.panels import Panels, Prefetch, count_steps, make_null_prefetch
from fastgd.kernels.simd.lanes import (
    CACHE_LINE_BYTES,
    count_tiles,
    displace_array,
    get_lane_count,
    load_column,
    load_lanes,
    make_zeros,
    multiply_add,
    prefetch_line,
    store_lanes,
)
from fastgd.kernels.simd.transposition import QUAD, copy_rows_to_lanes

# Up to this many columns are prefetched a full block ahead, so their blocks can be short.
MAX_BLOCK_PREFETCH_COLUMNS = 32
_PREFETCH_COLUMN_DISTANCE = 4


@register_helper
def load_tiles(
    X: np.ndarray,
    displacements: np.ndarray,
    start: int,
    stop: int,
    center: np.ndarray,
    tile_rows: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Set tiles[tile, tile_rows[j], lane] = X[start + tile * lanes + lane, j] - center[j].

    Lanes past `stop` repeat the last row.
    """
    loaded_count = 0
    if X.strides[0] == X.itemsize:
        loaded_count = (stop - start) // get_lane_count(tiles)
        _load_columns(X, displacements, start, stop, center, tile_rows, tiles)
    remainder_start = start + loaded_count * get_lane_count(tiles)
    if remainder_start == stop:
        return
    if X.strides[1] == X.itemsize and X.shape[1] >= QUAD:
        _load_rows(X, remainder_start, stop, center, tile_rows, tiles[loaded_count:])
    else:
        _load_elements(X, displacements, remainder_start, stop, center, tile_rows, tiles[loaded_count:])


@register_routine(infer_void_type)
def _load_columns(
    X: np.ndarray,
    displacements: np.ndarray,
    start: int,
    stop: int,
    center: np.ndarray,
    tile_rows: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Load `X[start:stop] - center` into `tiles`, for `X` with contiguous columns. A partial last tile is skipped."""
    lane_count = get_lane_count(tiles)
    d = X.shape[1]
    for j in range(d):
        # Hardware prefetchers cannot track one stream per column.
        next_column = j + (d if d <= MAX_BLOCK_PREFETCH_COLUMNS else _PREFETCH_COLUMN_DISTANCE)
        next_row = start
        if next_column >= d:
            next_column -= d
            next_row = stop
        prefetch_offset = next_row * X.itemsize + next_column * X.strides[1] + displacements[next_column]
        for byte in range(0, (stop - start) * X.itemsize + CACHE_LINE_BYTES, CACHE_LINE_BYTES):
            prefetch_line(X, prefetch_offset + byte)
        row = tile_rows[j]
        origin = center[j]
        displaced = displace_array(X, displacements[j])
        for tile in range((stop - start) // lane_count):
            store_lanes(tiles, tile, row, load_column(displaced, start + tile * lane_count, j, tiles) - origin)


@register_routine(infer_void_type)
def _load_rows(
    X: np.ndarray, start: int, stop: int, center: np.ndarray, tile_rows: np.ndarray, tiles: np.ndarray
) -> None:
    for tile in range(count_tiles(stop - start, tiles)):
        extent = (start + tile * get_lane_count(tiles), stop, X.shape[1])
        copy_rows_to_lanes(X, None, extent, center, tile_rows, tiles, tile)


@register_routine(infer_void_type)
def _load_elements(
    X: np.ndarray,
    displacements: np.ndarray,
    start: int,
    stop: int,
    center: np.ndarray,
    tile_rows: np.ndarray,
    tiles: np.ndarray,
) -> None:
    lane_count = get_lane_count(tiles)
    for tile in range(count_tiles(stop - start, tiles)):
        for j in range(X.shape[1]):
            row = tile_rows[j]
            origin = center[j]
            displaced = displace_array(X, displacements[j])
            for lane in range(lane_count):
                tiles[tile, row, lane] = displaced[min(start + tile * lane_count + lane, stop - 1), j] - origin


@register_helper
def plan_row_prefetch(X: np.ndarray, start: int, panels: Panels, tiles: np.ndarray) -> Prefetch:
    """Return (address, bytes per step) that prefetch `X[start:]` while `panels` is applied to the preceding rows."""
    if not (X.strides[1] == X.itemsize and 0 < X.strides[0] <= 2 * X.shape[1] * X.itemsize):
        return make_null_prefetch(tiles)
    stride = min(CACHE_LINE_BYTES, get_lane_count(tiles) * X.strides[0] // max(count_steps(panels), 1) + 1)
    return np.int64(X.ctypes.data) + start * X.strides[0], stride


@register_helper
def flag_nonfinite_unused_columns(tiles: np.ndarray, tile: int, used_column_count: int) -> Any:
    """Return NaN in the lanes where `tiles[tile, used_column_count:]` has a non-finite value, and 0 elsewhere.

    Non-finite values in used columns propagate to the deviances without this check.
    """
    flags = make_zeros(tiles)
    for j in range(used_column_count, tiles.shape[1]):
        flags = multiply_add(load_lanes(tiles, tile, j), 0.0, flags)
    return flags
