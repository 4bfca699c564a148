"""Squared distances from a tile of samples to one mean, which stop early once every lane has reached its limit.

A result that is below `limit` in some lane is complete. The mean is subtracted first, so no terms cancel.
"""

from typing import Any

import numpy as np

from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.panels import Panels
from fastgd.kernels.simd.lanes import load_lanes, make_zeros, multiply_add, store_lanes
from fastgd.kernels.simd.microkernel import make_zero_block, multiply_corner, multiply_tile
from fastgd.kernels.simd.reductions import has_less

_CHECK_INTERVAL = 8  # features between two comparisons with the limit


@register_helper
def compute_euclidean_distances(tiles: np.ndarray, tile: int, mean: np.ndarray, limit: Any) -> Any:
    """Return |x - mean|^2 for each lane x of `tiles[tile]`."""
    return _sum_squares(tiles, tile, mean, mean, False, limit)


@register_helper
def compute_distance_pair(tiles: np.ndarray, tile: int, means: np.ndarray, first: int, second: int) -> tuple[Any, Any]:
    """Return the complete squared distances to `means[first]` and `means[second]`, with one load of each feature."""
    first_total = make_zeros(tiles)
    second_total = make_zeros(tiles)
    for j in range(tiles.shape[1]):
        feature = load_lanes(tiles, tile, j)
        residual = feature - means[first, j]
        first_total = multiply_add(residual, residual, first_total)
        residual = feature - means[second, j]
        second_total = multiply_add(residual, residual, second_total)
    return first_total, second_total


@register_helper
def compute_scaled_distances(tiles: np.ndarray, tile: int, mean: np.ndarray, scales: np.ndarray, limit: Any) -> Any:
    """Return |scales * (x - mean)|^2 for each lane x of `tiles[tile]`."""
    return _sum_squares(tiles, tile, mean, scales, True, limit)


@register_helper
def _sum_squares(
    tiles: np.ndarray, tile: int, mean: np.ndarray, scales: np.ndarray, is_scaled: bool, limit: Any
) -> Any:
    """Apply `scales` only if `is_scaled`, which must be a constant so that the loop has no branch on it."""
    total = make_zeros(tiles)
    remainder = mean.size % _CHECK_INTERVAL
    for start in range(0, mean.size - remainder, _CHECK_INTERVAL):
        odd_total = make_zeros(tiles)  # a second dependency chain
        for pair in range(_CHECK_INTERVAL // 2):
            total = _add_square(total, tiles, tile, start + 2 * pair, mean, scales, is_scaled)
            odd_total = _add_square(odd_total, tiles, tile, start + 2 * pair + 1, mean, scales, is_scaled)
        total = total + odd_total
        if start + _CHECK_INTERVAL + 2 < mean.size and not has_less(total, limit):  # a branch costs two features
            return total
    for j in range(mean.size - remainder, mean.size):
        total = _add_square(total, tiles, tile, j, mean, scales, is_scaled)
    return total


@register_helper
def _add_square(
    total: Any, tiles: np.ndarray, tile: int, j: int, mean: np.ndarray, scales: np.ndarray, is_scaled: bool
) -> Any:
    residual = load_lanes(tiles, tile, j) - mean[j]
    if is_scaled:
        residual = residual * scales[j]
    return multiply_add(residual, residual, total)


@register_helper
def compute_whitened_distances(
    tiles: np.ndarray, tile: int, mean: np.ndarray, factors: Panels, group: int, limit: Any, residuals: np.ndarray
) -> Any:
    """Return |W (x - mean)|^2 for each lane x of `tiles[tile]`, where W is triangular matrix `group` of `factors`.

    `residuals` is one tile of scratch memory.
    """
    total = make_zeros(tiles)
    offset = group * factors.group_stride
    width = factors.first_width
    for j in range(width):
        store_lanes(residuals, 0, j, load_lanes(tiles, tile, j) - mean[j])
    while True:
        dense_width = width - (PANEL_ROWS - 1) if width >= PANEL_ROWS - 1 else width
        z = multiply_tile(make_zero_block(tiles), factors.weights, (offset,), residuals, (0, 0), dense_width)
        if dense_width < width:
            z = multiply_corner(z, factors.weights, (offset + dense_width * PANEL_ROWS,), residuals, (0, dense_width))
        for i in range(PANEL_ROWS):
            total = multiply_add(z[i], z[i], total)
        if width == mean.size or not has_less(total, limit):
            return total
        for i in range(PANEL_ROWS):
            store_lanes(residuals, 0, width + i, load_lanes(tiles, tile, width + i) - mean[width + i])
        offset += width * PANEL_ROWS
        width += PANEL_ROWS
