"""Greedy k-means++: each center is the best of several candidates, drawn in proportion to their squared distance."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.fit.distances import compute_distance_pair
from fastgd.kernels.fit.row_tiles import RowTiles, make_row_tiles_type
from fastgd.kernels.simd.lanes import (
    get_lane_count,
    load_lanes,
    make_zeros,
    multiply_add,
    select_min,
    store_lanes,
    sum_lanes,
)

_TIE_TOLERANCE = 1e-10  # relative; rounding error, which depends on the column order, must not break ties


@functools.cache
def get_seeding_kernel(dtype: np.dtype) -> Callable[..., None]:
    inputs = [make_row_tiles_type(dtype), make_input_type(np.float64, 2), types.int64, types.int64]
    scratch = [make_output_type(dtype, 2), make_output_type(dtype, 3), make_output_type(np.float64)]
    return compile_kernel(select_centers, *inputs, make_output_type(dtype, 2), *scratch)


def select_centers(
    tiles: RowTiles,
    uniforms: np.ndarray,
    center_start: int,
    center_stop: int,
    centers: np.ndarray,
    candidates: np.ndarray,
    distances: np.ndarray,
    potentials: np.ndarray,
) -> None:
    """Select `centers[center_start:center_stop]` from the rows of `tiles`, with `uniforms` (centers, candidates).

    The last three arrays carry the state between calls. `candidates` has shape (candidates, d). `distances` has a tile
    row for each candidate and one for the nearest center, and an extra tile for their weighted sums. `potentials` has
    the cumulative weighted sum of the latter row before each tile, and then its total.
    """
    values = tiles.values
    tile_count = len(values)
    nearest = len(candidates)
    if center_start == 0:
        for tile in range(tile_count):
            store_lanes(distances, tile, nearest, make_zeros(values) + 1.0)
            potentials[tile + 1] = potentials[tile] + sum_lanes(load_lanes(tiles.weights, tile, 0))
    for center in range(center_start, center_stop):
        candidate_count = len(candidates) if center else 1
        for i in range(candidate_count):
            tile, lane = _find_quantile(uniforms[center, i], potentials, distances, nearest, tiles.weights)
            store_lanes(distances, tile_count, i, make_zeros(values))
            for j in range(values.shape[1]):
                candidates[i, j] = values[tile, j, lane]
        for tile in range(tile_count):
            limit = load_lanes(distances, tile, nearest) if center else make_zeros(values) + math.inf
            weights = load_lanes(tiles.weights, tile, 0)
            for first in range(0, candidate_count, 2):
                second = min(first + 1, candidate_count - 1)
                first_distances, second_distances = compute_distance_pair(values, tile, candidates, first, second)
                _add_potential(distances, tile, first, select_min(first_distances, limit), weights)
                if second > first:
                    _add_potential(distances, tile, second, select_min(second_distances, limit), weights)
        best = 0
        for i in range(1, candidate_count):
            best_potential = sum_lanes(load_lanes(distances, tile_count, best))
            if sum_lanes(load_lanes(distances, tile_count, i)) < (1 - _TIE_TOLERANCE) * best_potential:
                best = i
        for j in range(values.shape[1]):
            centers[center, j] = candidates[best, j]
        potential = 0.0
        for tile in range(tile_count):
            minimum = load_lanes(distances, tile, best)
            store_lanes(distances, tile, nearest, minimum)
            potential += sum_lanes(minimum * load_lanes(tiles.weights, tile, 0))
            potentials[tile + 1] = potential


@register_helper
def _add_potential(distances: np.ndarray, tile: int, candidate: int, minimum: Any, weights: Any) -> None:
    """Store `minimum` in `distances[tile, candidate]`, and add it to the weighted sum in the last tile."""
    store_lanes(distances, tile, candidate, minimum)
    totals = load_lanes(distances, len(distances) - 1, candidate)
    store_lanes(distances, len(distances) - 1, candidate, multiply_add(minimum, weights, totals))


@register_helper
def _find_quantile(
    fraction: float, potentials: np.ndarray, distances: np.ndarray, row: int, weights: np.ndarray
) -> tuple[int, int]:
    """Return the (tile, lane) at `fraction` of the sum of `distances[:, row] * weights`, with `potentials` per tile."""
    target = fraction * potentials[len(weights)]
    tile = 0
    stop = len(weights)
    while stop - tile > 1:
        middle = (tile + stop) // 2
        if potentials[middle] <= target:
            tile = middle
        else:
            stop = middle
    total = potentials[tile]
    lane = 0
    while lane < get_lane_count(distances) - 1:
        total += distances[tile, row, lane] * weights[tile, 0, lane]
        if total > target:
            break
        lane += 1
    return tile, lane
