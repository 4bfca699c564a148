"""The epilogue of the scoring kernel, which converts a tile's distances to outputs while they are in cache.

`state` is one tile with two rows: the index of each sample's minimum deviance, and a flag to recompute the sample.
"""

from typing import Any

import numpy as np

from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.exponentials import compute_exp, compute_log1p
from fastgd.kernels.simd.lanes import (
    count_tiles,
    get_lane_count,
    has_nonzero,
    load_lanes,
    make_zeros,
    multiply_add,
    select_less,
    select_min,
    store_integers,
    store_lanes,
    update_lanes,
)
from fastgd.kernels.simd.transposition import copy_lanes_to_rows
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.student import apply_student_transform

STATE_ROW_COUNT = 2
_BEST_INDEX, _RECOMPUTE_FLAG = range(STATE_ROW_COUNT)
_PROBABILITIES = int(OutputKind.PROBABILITIES)
_LOG_SUM_EXP = int(OutputKind.LOG_SUM)
_DEVIANCES = int(OutputKind.DEVIANCES)
_MINIMUM = int(OutputKind.LOWEST)
_DIFFERENCE = int(OutputKind.DIFFERENCE)

register_helper(apply_student_transform)


@register_helper
def find_best_class(
    offsets: np.ndarray,
    max_deviance: float,
    max_distance_sum: float,
    deviances: np.ndarray,
    tile: int,
    flags: Any,
    state: np.ndarray,
) -> Any:
    """Add `offsets` to the distances in `deviances`, initialize `state`, and return the minimum deviance.

    Ties go to the lowest index. Lanes in which `flags` is not finite are flagged for recomputation.
    """
    best_index = index = make_zeros(deviances)
    distance_sum = flags
    min_deviance = make_zeros(deviances) + np.inf
    for k in range(offsets.size):
        distance = load_lanes(deviances, tile, k)
        deviance = distance + offsets[k]
        store_lanes(deviances, tile, k, deviance)
        distance_sum = distance_sum + abs(distance)
        best_index = select_less(deviance, min_deviance, index, best_index)
        min_deviance = select_min(deviance, min_deviance)
        index = index + 1.0
    store_lanes(state, 0, _BEST_INDEX, best_index)
    flag = select_less(abs(min_deviance), max_deviance, select_less(distance_sum, max_distance_sum, 0.0, 1.0), 1.0)
    store_lanes(state, 0, _RECOMPUTE_FLAG, flag)
    return min_deviance


@register_helper
def compute_base_margin(margin: np.ndarray, tiles: np.ndarray, tile: int) -> Any:
    """Return `margin[0] + sum((margin[2:] * x) ** 2)` for each sample x in `tiles[tile]`.

    Adding `margin[1]` times the minimum deviance gives the smallest deviance difference that proves a label.
    """
    total = make_zeros(tiles)
    for j in range(margin.size - 2):
        weighted = load_lanes(tiles, tile, j) * margin[j + 2]
        total = multiply_add(weighted, weighted, total)
    return total + margin[0]


@register_routine(infer_void_type)
def flag_narrow_margins(
    margin: np.ndarray,
    segment_starts: np.ndarray,
    tiles: np.ndarray,
    deviances: np.ndarray,
    tile: int,
    min_deviance: Any,
    state: np.ndarray,
) -> None:
    """Set the recompute flag in `state` for samples with more than one class within `margin` of `min_deviance`."""
    threshold = multiply_add(min_deviance, margin[1], min_deviance + compute_base_margin(margin, tiles, tile))
    candidate_count = make_zeros(deviances)
    for k in range(segment_starts.size - 1):
        class_deviance = _compute_segment_min(segment_starts, deviances, tile, k)
        candidate_count = candidate_count + select_less(threshold, class_deviance, 0.0, 1.0)
    update_lanes(
        state, 0, _RECOMPUTE_FLAG, select_less(1.0, candidate_count, 1.0, load_lanes(state, 0, _RECOMPUTE_FLAG))
    )


@register_routine(infer_void_type)
def transform_deviances(deviances: np.ndarray, tile: int, row_count: int, df: float, power: float, base: float) -> None:
    """Apply the Student-t transform with `df` degrees of freedom to `deviances[tile, :row_count]` in place."""
    for row in range(row_count):
        store_lanes(
            deviances,
            tile,
            row,
            apply_student_transform(load_lanes(deviances, tile, row), df, power, base, compute_log1p),
        )


@register_routine(infer_void_type)
def reduce_components(
    deviances: np.ndarray, tile: int, segment_starts: np.ndarray, use_logsumexp: bool, state: np.ndarray
) -> None:
    """Reduce each `segment_starts` range of `deviances[tile]` to one class deviance, and update the argmin in `state`.

    The reduction is log-sum-exp if `use_logsumexp` is true, and otherwise the minimum.
    """
    best_index = make_zeros(deviances)
    min_deviance = make_zeros(deviances) + np.inf
    for k in range(segment_starts.size - 1):
        start = segment_starts[k]
        stop = segment_starts[k + 1]
        deviance = _compute_segment_min(segment_starts, deviances, tile, k)
        if use_logsumexp and stop > start + 1:
            total = make_zeros(deviances)
            for row in range(start, stop):
                total = total + compute_exp((deviance - load_lanes(deviances, tile, row)) * 0.5)
            deviance = multiply_add(compute_log1p(select_less(total, 1.0, 0.0, total - 1.0)), -2.0, deviance)
        store_lanes(deviances, tile, k, deviance)
        best_index = select_less(deviance, min_deviance, start, best_index)
        min_deviance = select_min(deviance, min_deviance)
    store_lanes(state, 0, _BEST_INDEX, best_index)


@register_helper
def _compute_segment_min(segment_starts: np.ndarray, deviances: np.ndarray, tile: int, k: int) -> Any:
    """Return the lane-wise minimum of `deviances[tile, segment_starts[k] : segment_starts[k + 1]]`."""
    minimum = load_lanes(deviances, tile, segment_starts[k])
    for row in range(segment_starts[k] + 1, segment_starts[k + 1]):
        minimum = select_min(load_lanes(deviances, tile, row), minimum)
    return minimum


@register_helper
def append_flagged_rows(
    state: np.ndarray, first_row: int, sample_count: int, row_indices: np.ndarray, length: int
) -> int:
    """Append `first_row + lane` to `row_indices[:length]` for each lane flagged in `state`. Return the new length."""
    if has_nonzero(load_lanes(state, 0, _RECOMPUTE_FLAG)):
        for lane in range(sample_count):
            if state[0, _RECOMPUTE_FLAG, lane] != 0:
                row_indices[length] = first_row + lane
                length += 1
    return length


@register_helper
def write_labels(
    label_table: np.ndarray,
    labels_are_indices: bool,
    state: np.ndarray,
    first_row: int,
    sample_count: int,
    labels: np.ndarray,
) -> None:
    if sample_count == get_lane_count(state) and labels_are_indices:
        store_integers(labels, first_row, load_lanes(state, 0, _BEST_INDEX))
        return
    for lane in range(sample_count):
        labels[first_row + lane] = label_table[np.int32(state[0, _BEST_INDEX, lane])]


@register_routine(infer_void_type)
def write_values(output_kind: int, scale: float, class_count: int, deviances: np.ndarray, values: np.ndarray) -> None:
    """Convert a block of `deviances` to `output_kind` in place, and write the result to `values`."""
    lane_count = get_lane_count(deviances)
    for tile in range(count_tiles(len(values), deviances)):
        _convert_deviances(output_kind, scale, class_count, deviances, tile)
        write_rows(deviances, tile, tile * lane_count, min(lane_count, len(values) - tile * lane_count), values)


@register_helper
def _convert_deviances(output_kind: int, scale: float, class_count: int, deviances: np.ndarray, tile: int) -> None:
    if output_kind == _DEVIANCES:
        for k in range(class_count):
            store_lanes(deviances, tile, k, load_lanes(deviances, tile, k) * scale)
        return
    minimum = load_lanes(deviances, tile, 0)
    for k in range(1, class_count):
        minimum = select_min(load_lanes(deviances, tile, k), minimum)
    if output_kind == _MINIMUM:
        store_lanes(deviances, tile, 0, minimum * scale)
    elif output_kind == _DIFFERENCE:
        store_lanes(deviances, tile, 0, (load_lanes(deviances, tile, 1) - load_lanes(deviances, tile, 0)) * scale)
    else:
        _apply_softmax(output_kind, -0.5 * scale, class_count, deviances, tile, minimum)


@register_helper
def _apply_softmax(
    output_kind: int, slope: float, class_count: int, deviances: np.ndarray, tile: int, minimum: Any
) -> None:
    """Replace `deviances` by the softmax, log-softmax or log-sum-exp of `slope` * `deviances`."""
    total = make_zeros(deviances)
    for k in range(class_count):
        log_odds = (load_lanes(deviances, tile, k) - minimum) * slope
        odds = compute_exp(log_odds)
        total = total + odds
        store_lanes(deviances, tile, k, odds if output_kind == _PROBABILITIES else log_odds)
    if output_kind == _PROBABILITIES:
        reciprocal = 1.0 / total
        for k in range(class_count):
            store_lanes(deviances, tile, k, load_lanes(deviances, tile, k) * reciprocal)
        return
    log_total = compute_log1p(total - 1.0)
    if output_kind == _LOG_SUM_EXP:
        store_lanes(deviances, tile, 0, multiply_add(minimum, slope, log_total))
        return
    for k in range(class_count):
        store_lanes(deviances, tile, k, load_lanes(deviances, tile, k) - log_total)


@register_helper
def write_rows(tiles: np.ndarray, tile: int, first_row: int, sample_count: int, matrix: np.ndarray) -> None:
    """Set matrix[first_row + lane, j] = tiles[tile, j, lane], for lane < `sample_count`."""
    if sample_count == get_lane_count(tiles):
        copy_lanes_to_rows(tiles, tile, matrix, first_row)
        return
    for j in range(matrix.shape[1]):
        for lane in range(sample_count):
            matrix[first_row + lane, j] = tiles[tile, j, lane]
