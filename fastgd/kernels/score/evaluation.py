"""The scoring kernel, which evaluates a packed model on one cache-sized block of tiles at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_output_type, make_row_types, register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS, TILE
from fastgd.kernels.score.direct_projection import project_columns, project_rows
from fastgd.kernels.score.epilogue import (
    STATE_ROW_COUNT,
    append_flagged_rows,
    find_best_class,
    flag_narrow_margins,
    reduce_components,
    transform_deviances,
    write_labels,
    write_values,
)
from fastgd.kernels.score.packed_model import (
    DIAGONAL,
    DIRECT_COLUMNS,
    DIRECT_ROWS,
    LINEAR,
    NEGLIGIBLE_DEVIANCE_DIFFERENCE,
    NESTED,
    SCALED,
    TILED_INPUT,
    VOTES,
    PackedModel,
    make_model_type,
)
from fastgd.kernels.score.panels import Panels, Prefetch, make_null_prefetch, multiply_panels, multiply_samples
from fastgd.kernels.score.tile_loading import flag_nonfinite_unused_columns, load_tiles, plan_row_prefetch
from fastgd.kernels.simd.lanes import (
    count_tiles,
    get_lane_count,
    infer_lanes_type,
    load_lanes,
    make_zeros,
    multiply_add,
    select_less,
    select_min,
    store_lanes,
    view_tiles,
)
from fastgd.scoring.outputs import OutputKind

_LABEL = int(OutputKind.LABEL)
_MAX_UNTILED_SAMPLES = TILE.vector_count + 1  # up to this many samples are faster one at a time than as a tile


@functools.cache
def get_scoring_kernel(source_dtype: np.dtype, working_dtype: np.dtype) -> Callable[..., int]:
    """Return `score_rows` compiled for `X` of `source_dtype` and arithmetic in `working_dtype`."""
    values = make_output_type(np.float32 if source_dtype == np.float32 else np.float64, 2)
    indices = make_output_type(np.int64)
    model = make_model_type(working_dtype)
    scratch = make_output_type(working_dtype)
    return compile_kernel(
        score_rows, *make_row_types(source_dtype), model, values, indices, indices, scratch, types.int64
    )


def compute_scratch_depth(model: PackedModel) -> int:
    """Return the scratch row count per tile for `model`, excluding the `STATE_ROW_COUNT` rows of the epilogue."""
    copy_count = 2 if model.kind == SCALED else 1
    return copy_count * model.center.size + model.projection.biases.size + _count_distance_rows(model)


@register_helper
def _count_distance_rows(model: PackedModel) -> int:
    """Return the number of tile rows that hold the distances, or the linear scores after `model.factors`."""
    factor_row_count = model.factors.biases.size if model.kind == LINEAR else model.factors.group_count
    return max(model.offsets.size, factor_row_count)


def score_rows(
    X: np.ndarray,
    displacements: np.ndarray,
    model: PackedModel,
    values: np.ndarray,
    labels: np.ndarray,
    recompute_indices: np.ndarray,
    scratch: np.ndarray,
    block_size: int,
) -> int:
    """Evaluate `model` on `X` in blocks of `block_size` tiles, and write the output to `labels` or `values`.

    Return the number of rows that need higher precision, whose indices are written to `recompute_indices`.
    """
    d = model.center.size
    lane_count = get_lane_count(scratch)
    projected_count = model.projection.biases.size
    distance_count = _count_distance_rows(model)
    state = view_tiles(scratch, 0, 1, STATE_ROW_COUNT)
    tiles = view_tiles(scratch, STATE_ROW_COUNT, block_size, d)
    projected = view_tiles(scratch, STATE_ROW_COUNT + block_size * d, block_size, projected_count)
    distances = view_tiles(scratch, STATE_ROW_COUNT + block_size * (d + projected_count), block_size, distance_count)
    features = projected if projected_count else tiles
    applies_factors = model.kind != LINEAR or model.factors.group_count > 0
    deviances = distances if applies_factors else features

    recompute_count = 0
    for start in range(0, len(X), block_size * lane_count):
        stop = min(start + block_size * lane_count, len(X))
        if model.input_path == DIRECT_ROWS:
            project_rows(model.projection, X, start, stop, projected)
        elif model.input_path == DIRECT_COLUMNS:
            project_columns(model.projection, X, displacements, start, stop, projected)
        else:
            load_tiles(X, displacements, start, stop, model.center, model.tile_rows, tiles)

        if model.kind == SCALED:
            copies = view_tiles(
                scratch, STATE_ROW_COUNT + block_size * (d + projected_count + distance_count), block_size, d
            )
            _apply_scaled_factors(
                model.input_scale, model.projection, model.factors, tiles, stop - start, copies, projected, distances
            )
        else:
            # The first product on the loaded tiles prefetches the next block.
            prefetch = plan_row_prefetch(X, stop, model.projection if projected_count else model.factors, state)
            if projected_count:
                if model.input_path == TILED_INPUT:
                    _apply_panels(model.projection, tiles, stop - start, projected, False, prefetch)
                prefetch = make_null_prefetch(state)
            if applies_factors:
                _apply_panels(model.factors, features, stop - start, distances, model.kind != LINEAR, prefetch)

        recompute_count = _apply_block_epilogue(
            model, tiles, features, deviances, state, start, stop, labels, recompute_indices, recompute_count
        )
        if model.output_kind != _LABEL:
            write_values(
                model.output_kind, model.output_scale, model.segment_starts.size - 1, deviances, values[start:stop]
            )
    return recompute_count


@register_helper
def _apply_block_epilogue(
    model: PackedModel,
    tiles: np.ndarray,
    features: np.ndarray,
    deviances: np.ndarray,
    state: np.ndarray,
    start: int,
    stop: int,
    labels: np.ndarray,
    recompute_indices: np.ndarray,
    recompute_count: int,
) -> int:
    """Convert the products in `deviances` to class deviances, write `labels`, and return the new `recompute_count`."""
    offsets = model.offsets
    lane_count = get_lane_count(tiles)
    is_student = model.student_df < np.inf
    needs_reduction = model.segment_starts.size <= offsets.size or (is_student and model.output_kind != _LABEL)
    subtracts_from_diagonal = model.kind == DIAGONAL or model.kind == NESTED or model.kind == SCALED
    inputs, diagonal = (features, model.diagonal) if model.kind == DIAGONAL else (tiles, model.input_scale)
    for tile in range(count_tiles(stop - start, tiles)):
        flags = flag_nonfinite_unused_columns(tiles, tile, model.used_column_count)
        if model.block_counts.size:
            _sum_factor_blocks(model.block_counts, deviances, tile)
        if subtracts_from_diagonal:
            if model.kind == NESTED:
                _combine_diagonal(features, tile, model.diagonal, offsets, model.max_diagonal_sum, 1.0, deviances)
            flags = flags + _combine_diagonal(inputs, tile, diagonal, offsets, model.max_diagonal_sum, -1.0, deviances)
        elif model.kind == VOTES:
            _count_votes(features, tile, deviances)

        min_deviance = find_best_class(
            offsets, model.max_deviance, model.max_distance_sum, deviances, tile, flags, state
        )
        if model.has_margin:
            flag_narrow_margins(model.margin, model.segment_starts, tiles, deviances, tile, min_deviance, state)
        elif needs_reduction:
            if is_student:
                transform_deviances(
                    deviances, tile, offsets.size, model.student_df, model.student_power, model.student_base
                )
            reduce_components(deviances, tile, model.segment_starts, model.use_logsumexp, state)

        first_row = start + tile * lane_count
        sample_count = min(lane_count, stop - first_row)
        recompute_count = append_flagged_rows(state, first_row, sample_count, recompute_indices, recompute_count)
        if model.output_kind == _LABEL:
            write_labels(model.labels, model.labels_are_indices, state, first_row, sample_count, labels)
    return recompute_count


@register_routine(infer_void_type)
def _apply_panels(
    panels: Panels, tiles: np.ndarray, sample_count: int, results: np.ndarray, sums_squares: bool, prefetch: Prefetch
) -> None:
    """Write the product of `panels` and `tiles` to `results`, or with `sums_squares` its squared norm per group."""
    tile_count = count_tiles(sample_count, tiles)
    is_untiled = sample_count <= _MAX_UNTILED_SAMPLES and panels.group_count > 1
    if sums_squares or is_untiled:
        for tile in range(tile_count):
            for row in range(results.shape[1]):
                store_lanes(results, tile, row, make_zeros(results))
    if is_untiled:
        multiply_samples(panels, tiles, sample_count, results, sums_squares)
        return
    # The groups of a projection are consecutive panels of one matrix.
    panel_range = (0, panels.panels_per_group if sums_squares else results.shape[1] // PANEL_ROWS)
    for group in range(panels.group_count if sums_squares else 1):
        sum_row = group if sums_squares else -1
        prefetch = multiply_panels(panels, group, panel_range, tiles, tile_count, results, sum_row, prefetch)


@register_routine(infer_void_type)
def _apply_scaled_factors(
    input_scale: np.ndarray,
    projection: Panels,
    factors: Panels,
    tiles: np.ndarray,
    sample_count: int,
    copies: np.ndarray,
    projected: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Write the squared norm of `factors` times the projected `tiles` to `distances`, for a `SCALED` model.

    For each class k, the samples are rescaled by `input_scale[k]` before `projection` is applied.
    """
    tile_count = count_tiles(sample_count, tiles)
    prefetch = make_null_prefetch(tiles)
    for k in range(factors.group_count):
        for tile in range(tile_count):
            store_lanes(distances, tile, k, make_zeros(distances))
            for j in range(input_scale.shape[1] // 2):
                slope = input_scale[k, 2 * j]
                store_lanes(
                    copies, tile, j, multiply_add(load_lanes(tiles, tile, j), slope, input_scale[k, 2 * j + 1]) * slope
                )
        _apply_panels(projection, copies, sample_count, projected, False, prefetch)
        multiply_panels(factors, k, (0, factors.panels_per_group), projected, tile_count, distances, k, prefetch)


@register_routine(infer_void_type)
def _sum_factor_blocks(block_counts: np.ndarray, distances: np.ndarray, tile: int) -> None:
    """Set row k of `distances[tile]` to the sum of the k-th group of `block_counts[k]` consecutive rows, in place.

    Group k starts at row k or later, so no row is overwritten before it is read.
    """
    start = 0
    for k in range(block_counts.size):
        total = make_zeros(distances)
        for row in range(start, start + block_counts[k]):
            total = total + load_lanes(distances, tile, row)
        store_lanes(distances, tile, k, total)
        start += block_counts[k]


@register_routine(infer_lanes_type)
def _combine_diagonal(
    features: np.ndarray,
    tile: int,
    diagonal: np.ndarray,
    offsets: np.ndarray,
    max_diagonal_sum: float,
    sign: float,
    distances: np.ndarray,
) -> Any:
    """Replace `distances` by `sign * distances` plus the sum of squares of `features` standardized by `diagonal`.

    Return infinity in the lanes where cancellation affects a class with a non-negligible posterior, and 0 elsewhere.
    """
    min_deviance = min_inexact_deviance = make_zeros(features) + np.inf
    d = diagonal.shape[1] // 2
    for k in range(diagonal.shape[0]):
        even_sum = odd_sum = make_zeros(features)  # two independent dependency chains
        for j in range(1, d, 2):
            z = multiply_add(load_lanes(features, tile, j - 1), diagonal[k, 2 * j - 2], diagonal[k, 2 * j - 1])
            even_sum = multiply_add(z, z, even_sum)
            z = multiply_add(load_lanes(features, tile, j), diagonal[k, 2 * j], diagonal[k, 2 * j + 1])
            odd_sum = multiply_add(z, z, odd_sum)
        if d % 2:
            z = multiply_add(load_lanes(features, tile, d - 1), diagonal[k, 2 * d - 2], diagonal[k, 2 * d - 1])
            even_sum = multiply_add(z, z, even_sum)
        total = even_sum + odd_sum
        distance = multiply_add(load_lanes(distances, tile, k), sign, total)
        store_lanes(distances, tile, k, select_less(distance, 0.0, 0.0, distance))
        deviance = distance + offsets[k]
        min_deviance = select_min(deviance, min_deviance)
        min_inexact_deviance = select_less(
            max_diagonal_sum, total, select_min(deviance, min_inexact_deviance), min_inexact_deviance
        )
    return select_less(min_inexact_deviance, min_deviance + NEGLIGIBLE_DEVIANCE_DIFFERENCE, np.inf, 0.0)


@register_routine(infer_void_type)
def _count_votes(margins: np.ndarray, tile: int, distances: np.ndarray) -> None:
    """Add -2 per one-vs-one vote in `margins[tile]` to `distances[tile]`.

    The margins, scaled to sum to less than half a vote, break ties.
    """
    class_count = distances.shape[1]
    pair = 0
    for i in range(class_count):
        for j in range(i + 1, class_count):
            margin = load_lanes(margins, tile, pair)
            vote = select_less(0.0, margin, 1.0, 0.0) + margin / ((abs(margin) + 1.0) * (2 * class_count))
            store_lanes(distances, tile, j, load_lanes(distances, tile, j) - vote * 2.0)
            store_lanes(distances, tile, i, load_lanes(distances, tile, i) - (1.0 - vote) * 2.0)
            pair += 1
