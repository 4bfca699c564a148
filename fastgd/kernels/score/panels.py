"""Matrices packed for the micro-kernel, and their products with tiles of samples.

A matrix is split into panels of 4 rows, each stored in column-major order. In a triangular matrix each panel is 4
columns wider than the previous one, and the padding rows come first, where they add the least work.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type, register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.simd.lanes import load_lanes, multiply_add, store_lanes
from fastgd.kernels.simd.microkernel import (
    STREAM_COUNT,
    add_square,
    broadcast_block,
    multiply_corner,
    multiply_one_lane,
    multiply_with_prefetch,
)

_L1_WEIGHT_COUNT = 1536  # elements in a run of panels that is applied to every tile before the next run

Prefetch = tuple[Any, Any]  # an address to prefetch during a product, and its increment in bytes per step


class Panels(NamedTuple):
    """`group_count` affine maps of equal shape, z = W_g x + b_g."""

    weights: np.ndarray
    biases: np.ndarray
    group_count: int
    panels_per_group: int
    group_stride: int  # between the weights of consecutive groups; 0 if they share one matrix
    first_width: int  # columns in the first panel
    width_increment: int  # additional columns in each later panel: 4 if triangular, otherwise 0


def make_panels_type(dtype: np.dtype) -> Any:
    return types.NamedTuple([make_output_type(dtype)] * 2 + [types.int64] * 5, Panels)


def pack_panels(matrices: np.ndarray, origins: np.ndarray, triangular: bool, dtype: np.dtype) -> Panels:
    """Pack the maps x -> matrices[g] @ (x - origins[g]). A single matrix is shared by all origins.

    If `triangular` is true, the last row is full and each earlier row is one element shorter than the next.
    """
    matrix_count, row_count, column_count = matrices.shape
    panel_count = -(-row_count // PANEL_ROWS)
    width_increment = PANEL_ROWS * triangular
    first_width = column_count - width_increment * (panel_count - 1)
    matrix_size = PANEL_ROWS * panel_count * (first_width + column_count) // 2
    weights = np.empty(matrix_count * matrix_size, dtype)
    biases = np.empty(len(origins) * panel_count * PANEL_ROWS, dtype)
    stride = matrix_size if matrix_count > 1 else 0
    panels = Panels(weights, biases, len(origins), panel_count, stride, first_width, width_increment)
    get_packing_kernel(dtype)(np.ascontiguousarray(matrices), np.ascontiguousarray(origins), panels)
    return panels


@functools.cache
def get_empty_panels(dtype: np.dtype) -> Panels:
    return Panels(np.empty(0, dtype), np.empty(0, dtype), 0, 0, 0, 0, 0)


@functools.cache
def get_packing_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(
        _fill_panels, make_input_type(np.float64, 3), make_input_type(np.float64, 2), make_panels_type(dtype)
    )


def _fill_panels(matrices: np.ndarray, origins: np.ndarray, panels: Panels) -> None:
    row_count = matrices.shape[1]
    weights = panels.weights
    padding = panels.panels_per_group * PANEL_ROWS - row_count if panels.width_increment else 0
    for group in range(panels.group_count):
        matrix_index = group if panels.group_stride else 0
        for panel in range(panels.panels_per_group):
            start, width = locate_panel(panels, group, panel)
            for i in range(PANEL_ROWS):
                row = panel * PANEL_ROWS - padding + i
                is_valid = 0 <= row < row_count
                for j in range(width):
                    weights[start + j * PANEL_ROWS + i] = matrices[matrix_index, row, j] if is_valid else 0.0
            # The biases use the rounded weights, so that the rounding error cancels at the origin.
            bias0 = bias1 = bias2 = bias3 = 0.0  # four independent dependency chains
            for j in range(width):
                index = start + j * PANEL_ROWS
                x = origins[group, j]
                bias0 -= weights[index] * x
                bias1 -= weights[index + 1] * x
                bias2 -= weights[index + 2] * x
                bias3 -= weights[index + 3] * x
            row = (group * panels.panels_per_group + panel) * PANEL_ROWS
            panels.biases[row] = bias0
            panels.biases[row + 1] = bias1
            panels.biases[row + 2] = bias2
            panels.biases[row + 3] = bias3


@register_helper
def locate_panel(panels: Panels, group: int, panel: int) -> tuple[int, int]:
    """Return (offset in `panels.weights`, column count) for panel index `panel` of `group`."""
    width = panels.first_width + panel * panels.width_increment
    return group * panels.group_stride + (PANEL_ROWS // 2) * panel * (
        panels.first_width + width - panels.width_increment
    ), width


@register_helper
def count_steps(panels: Panels) -> int:
    """Return the number of micro-kernel steps that apply `panels` to one tile, excluding `multiply_corner` steps."""
    corner_step_count = PANEL_ROWS - 1 if panels.width_increment else 0
    return panels.group_count * (
        locate_panel(panels, 0, panels.panels_per_group)[0] // PANEL_ROWS - corner_step_count * panels.panels_per_group
    )


@register_helper
def make_null_prefetch(tiles: np.ndarray) -> Prefetch:
    return np.int64(tiles.ctypes.data), 0  # prefetching a cached line has no cost


@register_helper
def multiply_panels(
    panels: Panels,
    group: int,
    panel_range: tuple[int, int],
    tiles: np.ndarray,
    tile_count: int,
    results: np.ndarray,
    sum_row: int,
    prefetch: Prefetch,
) -> Prefetch:
    """Compute z = W x + b for `panel_range` of `group` and `tiles[:tile_count]`. Return the advanced `prefetch`.

    The squares of z are added to row `sum_row` of `results`. If `sum_row` is negative, z itself is stored.
    """
    run_start, panel_stop = panel_range
    prefetch_address, prefetch_stride = prefetch
    while run_start < panel_stop:
        first_offset, first_width = locate_panel(panels, group, run_start)
        run_stop = run_start + 1
        run_width = first_width
        while run_stop < panel_stop and run_width * PANEL_ROWS < _L1_WEIGHT_COUNT:
            run_width += first_width + (run_stop - run_start) * panels.width_increment
            run_stop += 1
        for tile in range(tile_count):
            total = load_lanes(results, tile, sum_row if sum_row > 0 else 0)
            offset = first_offset
            width = first_width
            for panel in range(run_start, run_stop):
                row = (group * panels.panels_per_group + panel) * PANEL_ROWS
                dense_width = width - (PANEL_ROWS - 1) if panels.width_increment and width >= PANEL_ROWS - 1 else width
                z = broadcast_block(panels.biases, row)
                z = multiply_with_prefetch(
                    z, panels.weights, offset, tiles, tile, dense_width, (prefetch_address, prefetch_stride)
                )
                prefetch_address += dense_width * prefetch_stride
                if dense_width < width:
                    z = multiply_corner(
                        z, panels.weights, (offset + dense_width * PANEL_ROWS,), tiles, (tile, dense_width)
                    )
                if sum_row < 0:
                    for i in range(PANEL_ROWS):
                        store_lanes(results, tile, row + i, z[i])
                else:
                    for i in range(PANEL_ROWS):
                        total = multiply_add(z[i], z[i], total)
                offset += width * PANEL_ROWS
                width += panels.width_increment
            if sum_row >= 0:
                store_lanes(results, tile, sum_row, total)
        run_start = run_stop
    return prefetch_address, prefetch_stride


@register_routine(infer_void_type)
def multiply_samples(
    panels: Panels, tiles: np.ndarray, sample_count: int, results: np.ndarray, sums_squares: bool
) -> None:
    """Apply `panels` to the first `sample_count` lanes of `tiles[0]`, one lane at a time, and write to `results`.

    With `sums_squares`, each group's squared norm is added instead. For a small `sample_count` this is faster than a
    full tile product.
    """
    last_group = panels.group_count - 1
    row_count = panels.panels_per_group * PANEL_ROWS
    stride = panels.group_stride
    for group in range(0, panels.group_count, STREAM_COUNT):
        group1 = min(group + 1, last_group)
        group2 = min(group + 2, last_group)
        group3 = min(group + 3, last_group)
        for panel in range(panels.panels_per_group):
            start, width = locate_panel(panels, 0, panel)
            row = panel * PANEL_ROWS
            starts = (start + group * stride, start + group1 * stride, start + group2 * stride, start + group3 * stride)
            rows = (
                row + group * row_count,
                row + group1 * row_count,
                row + group2 * row_count,
                row + group3 * row_count,
            )
            for lane in range(sample_count):
                z = multiply_one_lane(panels.weights, starts, panels.biases, rows, tiles, (0, lane), width)
                for stream in range(STREAM_COUNT):
                    if group + stream <= last_group:
                        for i in range(PANEL_ROWS):
                            if sums_squares:
                                results[0, group + stream, lane] = add_square(
                                    z[stream][i], results[0, group + stream, lane]
                                )
                            else:
                                results[0, rows[stream] + i, lane] = z[stream][i]
