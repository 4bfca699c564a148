"""The E step of a Gaussian mixture or of k-means, fused with the sums that the M step needs.

Rows are processed in blocks of tiles. A tile is first scored with the component that its first row had in the previous
step, which bounds its deviances. Other components are skipped if they are negligible in the tile's bounding box, or
abandoned once they are in every lane. The remaining (component, tile) pairs are listed as *entries*. So rows that are
sorted by component take much less time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type, register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.fit.component_sums import SumKind, add_products, add_residuals
from fastgd.kernels.fit.distances import (
    compute_euclidean_distances,
    compute_scaled_distances,
    compute_whitened_distances,
)
from fastgd.kernels.fit.packed_components import (
    DistanceKind,
    PackedComponents,
    compute_lower_bounds,
    make_components_type,
)
from fastgd.kernels.fit.row_tiles import RowTiles, make_row_tiles_type
from fastgd.kernels.score.panels import Panels, make_null_prefetch, multiply_panels
from fastgd.kernels.simd.exponentials import compute_exp, compute_log1p
from fastgd.kernels.simd.lanes import (
    compute_scratch_size,
    count_tiles,
    get_lane_count,
    has_nonzero,
    load_lanes,
    make_zeros,
    multiply_add,
    select_less,
    select_min,
    store_lanes,
    sum_lanes,
    update_lanes,
    view_tiles,
)
from fastgd.kernels.simd.reductions import find_max, has_less

# The rows of each tile's state. From `_BOUNDS` on, each lane is a component, which is skipped if it is positive.
_MIN_DEVIANCE, _LABEL, _FIRST_DEVIANCE, _TOTAL, _BOUNDS = range(5)


@functools.cache
def get_expectation_kernel(dtype: np.dtype) -> Callable[..., float]:
    return compile_kernel(add_expected_sums, *make_step_argument_types(dtype))


def make_step_argument_types(dtype: np.dtype) -> list[Any]:
    """Return the Numba types of the arguments of `add_expected_sums`, for tiles of `dtype`."""
    inputs = [make_row_tiles_type(dtype), make_components_type(dtype), make_input_type(np.int64, 2)]
    outputs = [make_output_type(np.float64, 3), make_output_type(dtype), make_output_type(np.int64)]
    return [*inputs, types.int64, types.int64, *outputs, types.int64]


def allocate_expectation_scratch(
    components: PackedComponents, block_size: int, component_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `scratch` and `indices` for blocks of `block_size` tiles, with at most `component_count` per segment."""
    row_count = block_size * (_BOUNDS + len(components.marginals) + component_count + components.means.shape[1] + 4)
    indices = np.empty((block_size + 1) * component_count + 1, np.int64)
    dtype = components.means.dtype
    return np.empty(compute_scratch_size(row_count, dtype.itemsize), dtype), indices


def add_expected_sums(
    tiles: RowTiles,
    components: PackedComponents,
    segments: np.ndarray,
    sum_kind: int,
    first_component: int,
    sums: np.ndarray,
    scratch: np.ndarray,
    indices: np.ndarray,
    block_size: int,
) -> float:
    """Add the rows in `segments` to `sums`, and return their weighted sum of log sum exp(-deviance / 2).

    A segment is (tile start, tile stop, component start, component stop): its rows belong only to those components.
    `sums[0]` is for `first_component`. `tiles.labels` is updated.
    """
    d = tiles.values.shape[1]
    state_depth = _BOUNDS + len(components.marginals)
    states = view_tiles(scratch, 0, block_size, state_depth)
    temporaries = view_tiles(scratch, block_size * state_depth, block_size, d + 4)
    for tile in range(block_size):
        for j in range(d, d + 4):  # the padding of the Gram matrix, where subnormal garbage would be slow
            store_lanes(temporaries, tile, j, make_zeros(scratch))
    log_likelihood = 0.0
    for segment in range(len(segments)):
        component_start = segments[segment, 2]
        component_count = segments[segment, 3] - component_start
        entry_starts = indices[: component_count + 1]
        entry_tiles = indices[component_count + 1 :]
        entries = view_tiles(scratch, block_size * (state_depth + d + 4), block_size * component_count, 1)
        for start in range(segments[segment, 0], segments[segment, 1], block_size):
            stop = min(start + block_size, segments[segment, 1])
            block = RowTiles(
                tiles.values[start:stop], tiles.weights[start:stop], tiles.labels[start:stop], tiles.boxes[start:stop]
            )
            _list_deviances(block, components, component_start, states, temporaries, entry_starts, entry_tiles, entries)
            log_likelihood += _normalize_entries(
                block, components.margin, component_start, states, entry_starts, entry_tiles, entries
            )
            for i in range(component_count):
                first = entry_starts[i]
                last = _apply_row_weights(states, first, entry_starts[i + 1], entry_tiles, entries)
                if first == last:
                    continue
                mean = components.means[component_start + i]
                component_sums = sums[component_start + i - first_component]
                tile_indices = entry_tiles[first:last]
                if sum_kind == SumKind.PRODUCTS:
                    add_products(block.values, tile_indices, entries[first:last], mean, component_sums, temporaries)
                else:
                    used_mean = mean[: 0 if sum_kind == SumKind.WEIGHTS else d]
                    add_residuals(block.values, tile_indices, entries[first:last], used_mean, component_sums)
    return log_likelihood


@register_routine(infer_void_type)
def _list_deviances(
    block: RowTiles,
    components: PackedComponents,
    component_start: int,
    states: np.ndarray,
    temporaries: np.ndarray,
    entry_starts: np.ndarray,
    entry_tiles: np.ndarray,
    entries: np.ndarray,
) -> None:
    """Write the deviances that can be within the margin to `entries`, and each row's minimum and label to `states`.

    The entries of component `component_start + i` begin at `entry_starts[i]`.
    """
    values = block.values
    tile_count = len(values)
    component_stop = component_start + entry_starts.size - 1
    distance_kind = components.distance_kind
    has_bounds = components.marginals.size > 0
    is_diagonal = distance_kind <= DistanceKind.SCALED
    lane_count = get_lane_count(values)
    means = components.means
    if distance_kind == DistanceKind.PROJECTED:
        _project_tiles(components.factors, values, temporaries)
        values = temporaries
        means = components.scales
    for tile in range(tile_count):
        k = min(max(int(block.labels[tile, 0, 0]), component_start), component_stop - 1)
        block.labels[tile, 0, 0] = k
        limit = make_zeros(values) + math.inf
        deviances = _compute_distances(values, tile, means, components, k, limit, temporaries) + components.offsets[k]
        store_lanes(states, tile, _FIRST_DEVIANCE, deviances)
        store_lanes(states, tile, _MIN_DEVIANCE, deviances)
        store_lanes(states, tile, _LABEL, make_zeros(values) + k)
        if has_bounds:
            threshold = find_max(deviances) + components.margin
            for group in range(component_start // lane_count, count_tiles(component_stop, values)):
                bounds = compute_lower_bounds(components.marginals, group, block.boxes[tile], is_diagonal)
                store_lanes(states, tile, _BOUNDS + group, bounds - threshold)
            states[tile, _BOUNDS + k // lane_count, k % lane_count] = 0

    entry_count = 0
    for k in range(component_start, component_stop):
        entry_starts[k - component_start] = entry_count
        offset = components.offsets[k]
        bound_row = _BOUNDS + k // lane_count
        bound_lane = k % lane_count
        for tile in range(tile_count):
            if has_bounds and states[tile, bound_row, bound_lane] > 0:
                continue
            if block.labels[tile, 0, 0] == k:
                deviances = load_lanes(states, tile, _FIRST_DEVIANCE)
            else:
                limit = load_lanes(states, tile, _MIN_DEVIANCE) + (components.margin - offset)
                distances = _compute_distances(values, tile, means, components, k, limit, temporaries)
                if not has_less(distances, limit):
                    continue
                deviances = distances + offset
                minimum = load_lanes(states, tile, _MIN_DEVIANCE)
                update_lanes(states, tile, _LABEL, select_less(deviances, minimum, k, load_lanes(states, tile, _LABEL)))
                update_lanes(states, tile, _MIN_DEVIANCE, select_min(deviances, minimum))
            store_lanes(entries, entry_count, 0, deviances)
            entry_tiles[entry_count] = tile
            entry_count += 1
    entry_starts[component_stop - component_start] = entry_count


@register_routine(infer_void_type)
def _project_tiles(projection: Panels, tiles: np.ndarray, projected: np.ndarray) -> None:
    panel_range = (0, projection.panels_per_group)
    multiply_panels(projection, 0, panel_range, tiles, len(tiles), projected, -1, make_null_prefetch(tiles))


@register_helper
def _compute_distances(
    values: np.ndarray,
    tile: int,
    means: np.ndarray,
    components: PackedComponents,
    k: int,
    limit: Any,
    temporaries: np.ndarray,
) -> Any:
    if components.distance_kind == DistanceKind.WHITENED:
        return compute_whitened_distances(values, tile, means[k], components.factors, k, limit, temporaries)
    if components.distance_kind == DistanceKind.SCALED:
        return compute_scaled_distances(values, tile, means[k], components.scales[k], limit)
    if components.distance_kind == DistanceKind.SPHERICAL:
        precision = components.scales[k, 0] * components.scales[k, 0]
        return compute_euclidean_distances(values, tile, means[k], limit * (1 / precision)) * precision
    return compute_euclidean_distances(values, tile, means[k], limit)


@register_routine(lambda *argument_types: types.float64)
def _normalize_entries(
    block: RowTiles,
    margin: float,
    component_start: int,
    states: np.ndarray,
    entry_starts: np.ndarray,
    entry_tiles: np.ndarray,
    entries: np.ndarray,
) -> float:
    """Convert `entries` to densities relative to the row's highest, and return the log likelihood of `block`.

    The `_TOTAL` row of `states` receives the row's weight divided by the sum of those densities.
    """
    entry_count = entry_starts[entry_starts.size - 1]
    is_soft = margin > 0 and entry_count > len(block.values)  # one entry per tile needs no exponential
    if is_soft:
        for tile in range(len(block.values)):
            store_lanes(states, tile, _TOTAL, make_zeros(states))
        for entry in range(entry_count):
            tile = entry_tiles[entry]
            excess = load_lanes(entries, entry, 0) - load_lanes(states, tile, _MIN_DEVIANCE)
            densities = select_less(excess, margin, compute_exp(select_min(excess, margin) * -0.5), 0.0)
            store_lanes(entries, entry, 0, densities)
            store_lanes(states, tile, _TOTAL, load_lanes(states, tile, _TOTAL) + densities)
    else:
        for i in range(entry_starts.size - 1):
            for entry in range(entry_starts[i], entry_starts[i + 1]):
                difference = abs(load_lanes(states, entry_tiles[entry], _LABEL) - (component_start + i))
                store_lanes(entries, entry, 0, select_less(difference, 0.5, 1.0, 0.0))

    log_likelihoods = make_zeros(states)
    for tile in range(len(block.values)):
        weights = load_lanes(block.weights, tile, 0)
        log_densities = load_lanes(states, tile, _MIN_DEVIANCE) * -0.5
        if is_soft:
            totals = load_lanes(states, tile, _TOTAL)
            log_densities = log_densities + compute_log1p(totals - 1.0)
            store_lanes(states, tile, _TOTAL, weights / totals)
        else:
            store_lanes(states, tile, _TOTAL, weights)
        log_likelihoods = multiply_add(log_densities, weights, log_likelihoods)
        store_lanes(block.labels, tile, 0, load_lanes(states, tile, _LABEL))
    return float(sum_lanes(log_likelihoods))


@register_helper
def _apply_row_weights(states: np.ndarray, start: int, stop: int, entry_tiles: np.ndarray, entries: np.ndarray) -> int:
    """Convert `entries[start:stop]` to weighted responsibilities, and remove those that are zero. Return the end."""
    end = start
    for entry in range(start, stop):
        tile = entry_tiles[entry]
        responsibilities = load_lanes(entries, entry, 0) * load_lanes(states, tile, _TOTAL)
        store_lanes(entries, end, 0, responsibilities)
        entry_tiles[end] = tile
        end += has_nonzero(responsibilities)
    return end
