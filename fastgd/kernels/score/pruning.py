"""The pruning kernel, which drops a class as soon as its partial distance exceeds the best deviance.

The partial sum over the rows of a triangular factor is monotonic, in floating point too, and uses the same operations
in the same order as `score_rows`. The labels are therefore identical to those of the full scores.

For each block of rows, the first stage applies the first panels of every class. Each row's most likely class is then
scored in full. The other classes follow in stages, and the surviving rows are compacted into full tiles at each stage.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_output_type, make_row_types
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.score.epilogue import compute_base_margin, write_rows
from fastgd.kernels.score.packed_model import PackedModel, make_model_type
from fastgd.kernels.score.panels import Panels, locate_panel, make_null_prefetch, multiply_panels
from fastgd.kernels.score.tile_loading import flag_nonfinite_unused_columns, load_tiles
from fastgd.kernels.simd.lanes import (
    compute_scratch_size,
    count_tiles,
    get_lane_count,
    load_lanes,
    make_zeros,
    multiply_add,
    select_less,
    select_min,
    store_lanes,
    store_row,
    view_tiles,
)
from fastgd.kernels.simd.transposition import copy_rows_to_lanes

# The rows of `PruningWorkspace.row_values`. A class is dropped when its partial deviance exceeds the threshold.
_BASE_MARGIN, _MIN_DEVIANCE, _SECOND_DEVIANCE, _THRESHOLD, _PARTIAL_DISTANCE = range(5)
# The rows of `PruningWorkspace.indices`. The first two form one linked list of rows per guessed class.
_FIRST_ROW, _NEXT_ROW, _BEST_CLASS, _SURVIVOR = range(4)


class PruningWorkspace(NamedTuple):
    """The scratch buffers of `label_rows`, for blocks of b = `block_row_count` rows."""

    scratch: np.ndarray
    centered: np.ndarray  # (b, used_column_count)
    initial_distances: np.ndarray  # (K, b), after the first stage
    row_values: np.ndarray  # (5, b)
    indices: np.ndarray  # (4, max(b, K))
    deviances: np.ndarray  # (K, b): receives those within the margin of the minimum, for an input of a single block
    stores_deviances: bool


def allocate_pruning_workspace(
    model: PackedModel, block_row_count: int, batch_tile_count: int, stores_deviances: bool
) -> PruningWorkspace:
    """Allocate a `PruningWorkspace` for blocks of `block_row_count` rows, loaded `batch_tile_count` tiles at a time.

    `block_row_count` must be a multiple of the lane count.
    """
    dtype = model.offsets.dtype
    class_count = model.offsets.size
    tile_row_count = batch_tile_count * (model.center.size + class_count + 1) + 1
    return PruningWorkspace(
        scratch=np.empty(compute_scratch_size(tile_row_count, dtype.itemsize), dtype),
        centered=np.empty((block_row_count, model.used_column_count), dtype),
        initial_distances=np.empty((class_count, block_row_count), dtype),
        row_values=np.empty((5, block_row_count), dtype),
        indices=np.empty((4, max(block_row_count, class_count)), np.int64),
        deviances=np.empty((class_count, block_row_count if stores_deviances else 0), dtype),
        stores_deviances=stores_deviances,
    )


@functools.cache
def get_pruning_kernel(source_dtype: np.dtype, working_dtype: np.dtype) -> Callable[..., int]:
    """Return `label_rows` compiled for `X` of `source_dtype` and arithmetic in `working_dtype`."""
    indices = make_output_type(np.int64)
    matrix = make_output_type(working_dtype, 2)
    fields = [
        make_output_type(working_dtype),
        matrix,
        matrix,
        matrix,
        make_output_type(np.int64, 2),
        matrix,
        types.boolean,
    ]
    workspace = types.NamedTuple(fields, PruningWorkspace)
    model = make_model_type(working_dtype)
    return compile_kernel(label_rows, *make_row_types(source_dtype), model, indices, indices, indices, workspace)


def label_rows(
    X: np.ndarray,
    displacements: np.ndarray,
    model: PackedModel,
    stage_ends: np.ndarray,
    labels: np.ndarray,
    recompute_indices: np.ndarray,
    workspace: PruningWorkspace,
) -> int:
    """Write `labels` and `recompute_indices` for `X` as `score_rows` does, pruning classes after each stage.

    `stage_ends` holds the exclusive stop panel index of each stage. Return the number of rows to recompute.
    """
    n, d = X.shape
    lane_count = get_lane_count(workspace.scratch)
    class_count = model.offsets.size
    batch_tile_count = (workspace.scratch.size // lane_count - 1) // (d + class_count + 1)
    tiles = view_tiles(workspace.scratch, 0, batch_tile_count, d)
    totals = view_tiles(workspace.scratch, batch_tile_count * d, batch_tile_count, class_count + 1)
    row_values = workspace.row_values
    checks_margin = model.has_margin and not workspace.stores_deviances

    recompute_count = 0
    for start in range(0, n, len(workspace.centered)):
        row_count = min(len(workspace.centered), n - start)
        for batch_start in range(0, row_count, batch_tile_count * lane_count):
            batch_stop = min(batch_start + batch_tile_count * lane_count, row_count)
            load_tiles(X, displacements, start + batch_start, start + batch_stop, model.center, model.tile_rows, tiles)
            _run_first_stage(model, stage_ends[0], tiles, totals, batch_start, batch_stop, workspace)
        _link_rows_by_estimated_class(row_count, class_count, row_values, workspace.indices)

        # Every class first scores the rows that guessed it, which tightens the thresholds, and then all other rows.
        for turn in range(2 * class_count):
            is_guess = turn < class_count
            k = turn % class_count
            offset = model.offsets[k]
            survivor_count = _collect_candidate_rows(k, offset, is_guess, row_count, workspace)
            panel_start = stage_ends[0]
            for stage in range(stage_ends.size - 1 if is_guess else 1, stage_ends.size):
                panel_range = (panel_start, stage_ends[stage])
                survivor_count = _run_pruning_stage(
                    model.factors, k, offset, panel_range, survivor_count, tiles, totals, workspace
                )
                panel_start = stage_ends[stage]
            _update_best_classes(model, k, survivor_count, workspace)

        for i in range(row_count):
            labels[start + i] = model.labels[workspace.indices[_BEST_CLASS, i]]
            is_narrow = checks_margin and not row_values[_SECOND_DEVIANCE, i] > row_values[_THRESHOLD, i]
            if is_narrow or not abs(row_values[_MIN_DEVIANCE, i]) < model.max_deviance:
                recompute_indices[recompute_count] = start + i
                recompute_count += 1
    return recompute_count


@register_helper
def _run_first_stage(
    model: PackedModel,
    panel_count: int,
    tiles: np.ndarray,
    totals: np.ndarray,
    start: int,
    stop: int,
    workspace: PruningWorkspace,
) -> None:
    """Apply the first `panel_count` panels of each of `model.factors` to `tiles`.

    Store each row's partial distances, centered values and estimated best class in `workspace`.
    """
    lane_count = get_lane_count(tiles)
    class_count = model.offsets.size
    tile_count = count_tiles(stop - start, tiles)
    extrapolation = model.factors.panels_per_group / panel_count
    for tile in range(tile_count):
        write_rows(tiles, tile, start + tile * lane_count, lane_count, workspace.centered)
        margin = compute_base_margin(model.margin, tiles, tile) if model.has_margin else make_zeros(tiles)
        store_row(workspace.row_values, _BASE_MARGIN, start + tile * lane_count, margin)
        flags = flag_nonfinite_unused_columns(tiles, tile, model.used_column_count)
        for k in range(class_count):
            store_lanes(totals, tile, k, flags)
    for k in range(class_count):
        multiply_panels(model.factors, k, (0, panel_count), tiles, tile_count, totals, k, make_null_prefetch(tiles))
    for tile in range(tile_count):
        guess = make_zeros(totals)
        min_estimate = make_zeros(totals) + np.inf
        for k in range(class_count):
            store_row(workspace.initial_distances, k, start + tile * lane_count, load_lanes(totals, tile, k))
            estimate = multiply_add(load_lanes(totals, tile, k), extrapolation, model.offsets[k])
            guess = select_less(estimate, min_estimate, k, guess)
            min_estimate = select_min(estimate, min_estimate)
        store_lanes(totals, tile, class_count, guess)
        for lane in range(lane_count):
            workspace.indices[_NEXT_ROW, start + tile * lane_count + lane] = np.int32(totals[tile, class_count, lane])


@register_helper
def _link_rows_by_estimated_class(
    row_count: int, class_count: int, row_values: np.ndarray, indices: np.ndarray
) -> None:
    """Build in `indices` one linked list of rows per estimated best class, and reset the minima in `row_values`."""
    first_rows = indices[_FIRST_ROW]
    next_rows = indices[_NEXT_ROW]
    for k in range(class_count):
        first_rows[k] = -1
    for i in range(row_count):
        row_values[_MIN_DEVIANCE, i] = row_values[_SECOND_DEVIANCE, i] = row_values[_THRESHOLD, i] = np.inf
        indices[_BEST_CLASS, i] = 0
        guess = next_rows[i]
        next_rows[i] = first_rows[guess]
        first_rows[guess] = i


@register_helper
def _collect_candidate_rows(k: int, offset: float, is_guess: bool, row_count: int, workspace: PruningWorkspace) -> int:
    """Write the indices of the rows to score for class `k` to `workspace.indices[_SURVIVOR]`. Return their count.

    If `is_guess` is true, these are the rows whose estimated best class is `k`. Otherwise they are the other rows whose
    partial distance plus `offset` is at most their threshold.
    """
    initial_distances = workspace.initial_distances[k]
    partial_distances = workspace.row_values[_PARTIAL_DISTANCE]
    thresholds = workspace.row_values[_THRESHOLD]
    survivors = workspace.indices[_SURVIVOR]
    survivor_count = 0
    if is_guess:
        row = workspace.indices[_FIRST_ROW, k]
        while row >= 0:
            survivors[survivor_count] = row
            partial_distances[survivor_count] = initial_distances[row]
            initial_distances[row] = np.nan  # excludes the row from this class's second turn
            row = workspace.indices[_NEXT_ROW, row]
            survivor_count += 1
    else:
        for i in range(row_count):
            survivors[survivor_count] = i
            partial_distances[survivor_count] = initial_distances[i]
            survivor_count += initial_distances[i] + offset <= thresholds[i]
    return survivor_count


@register_helper
def _run_pruning_stage(
    factors: Panels,
    k: int,
    offset: float,
    panel_range: tuple[int, int],
    survivor_count: int,
    tiles: np.ndarray,
    totals: np.ndarray,
    workspace: PruningWorkspace,
) -> int:
    """Add the squared terms in `panel_range` of class `k` to the partial distances of `survivor_count` rows.

    Remove the rows whose partial distance plus `offset` exceeds their threshold, and return the remaining count.
    """
    partial_distances = workspace.row_values[_PARTIAL_DISTANCE]
    thresholds = workspace.row_values[_THRESHOLD]
    survivors = workspace.indices[_SURVIVOR]
    lane_count = get_lane_count(tiles)
    column_count = locate_panel(factors, k, panel_range[1] - 1)[1]
    for start in range(0, survivor_count, len(tiles) * lane_count):
        tile_count = min(len(tiles), count_tiles(survivor_count - start, tiles))
        for tile in range(tile_count):
            extent = (start + tile * lane_count, survivor_count, column_count)
            copy_rows_to_lanes(workspace.centered, survivors, extent, None, None, tiles, tile)
            for lane in range(lane_count):
                totals[tile, 0, lane] = partial_distances[start + tile * lane_count + lane]
        multiply_panels(factors, k, panel_range, tiles, tile_count, totals, 0, make_null_prefetch(tiles))
        for tile in range(tile_count):
            for lane in range(lane_count):
                partial_distances[start + tile * lane_count + lane] = totals[tile, 0, lane]
    remaining_count = 0
    for i in range(survivor_count):
        row = survivors[i]
        distance = partial_distances[i]
        survivors[remaining_count] = row
        partial_distances[remaining_count] = distance
        remaining_count += distance + offset <= thresholds[row]
    return remaining_count


@register_helper
def _update_best_classes(model: PackedModel, k: int, survivor_count: int, workspace: PruningWorkspace) -> None:
    """Update the best class, minimum deviance and threshold of the `survivor_count` rows fully scored for class `k`.

    Ties go to the lowest class index.
    """
    row_values = workspace.row_values
    best_classes = workspace.indices[_BEST_CLASS]
    offset = model.offsets[k]
    margin_fraction = model.margin[1] if model.has_margin else 0
    for i in range(survivor_count):
        row = workspace.indices[_SURVIVOR, i]
        deviance = row_values[_PARTIAL_DISTANCE, i] + offset
        min_deviance = row_values[_MIN_DEVIANCE, row]
        if workspace.stores_deviances:
            workspace.deviances[k, row] = deviance
        if model.labels[k] != model.labels[best_classes[row]]:  # not two components of one class
            row_values[_SECOND_DEVIANCE, row] = min(row_values[_SECOND_DEVIANCE, row], max(deviance, min_deviance))
        if deviance < min_deviance or (deviance == min_deviance and k < best_classes[row]):
            best_classes[row] = k
            row_values[_MIN_DEVIANCE, row] = deviance
            row_values[_THRESHOLD, row] = deviance + row_values[_BASE_MARGIN, row] + margin_fraction * deviance
