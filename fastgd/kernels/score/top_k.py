"""The top-k kernel: an insertion sort of each row's scores, with one row per lane."""

import functools
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.lanes import (
    compute_scratch_size,
    get_lane_count,
    has_nonzero,
    load_lanes,
    make_zeros,
    select_less,
    select_min,
    store_lanes,
    view_tiles,
)
from fastgd.kernels.simd.transposition import QUAD, copy_rows_to_lanes

_SCORES, _COLUMNS = range(2)  # the tiles of the sorted list


@functools.cache
def get_ranking_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(rank_rows, make_input_type(dtype, 2), make_output_type(np.int64, 2), make_output_type(dtype))


def allocate_ranking_scratch(class_count: int, top_count: int, dtype: np.dtype) -> np.ndarray:
    return np.empty(compute_scratch_size(class_count + 2 * top_count, dtype.itemsize), dtype)


def rank_rows(scores: np.ndarray, top_indices: np.ndarray, scratch: np.ndarray) -> None:
    """Write the column indices of each row's highest `scores` to `top_indices`. Ties go to the lowest index."""
    n, class_count = scores.shape
    top_count = top_indices.shape[1]
    lane_count = get_lane_count(scratch)
    tiles = view_tiles(scratch, 0, 1, class_count)
    top = view_tiles(scratch, class_count, 2, top_count)
    for start in range(0, n, lane_count):
        if class_count >= QUAD:
            copy_rows_to_lanes(scores, None, (start, n, class_count), None, None, tiles, 0)
        else:
            for k in range(class_count):
                for lane in range(lane_count):
                    tiles[0, k, lane] = scores[min(start + lane, n - 1), k]
        for k in range(class_count):
            _insert_score(tiles, k, top)
        for lane in range(min(lane_count, n - start)):
            for rank in range(top_count):
                top_indices[start + lane, rank] = top[_COLUMNS, rank, lane]


@register_helper
def _insert_score(tiles: np.ndarray, k: int, top: np.ndarray) -> None:
    """Insert the scores of class `k` into `top`, which holds the best earlier classes in descending order."""
    score = load_lanes(tiles, 0, k)
    column = make_zeros(tiles) + k
    rank = min(k, top.shape[1] - 1)
    if k > rank:
        last_score = load_lanes(top, _SCORES, rank)
        if not has_nonzero(select_less(last_score, score, 1.0, 0.0)):
            return
        column = select_less(last_score, score, column, load_lanes(top, _COLUMNS, rank))
        score = select_less(last_score, score, score, last_score)
    while rank:
        previous_score = load_lanes(top, _SCORES, rank - 1)
        previous_column = load_lanes(top, _COLUMNS, rank - 1)
        store_lanes(top, _SCORES, rank, select_min(previous_score, score))
        store_lanes(top, _COLUMNS, rank, select_less(previous_score, score, previous_column, column))
        column = select_less(previous_score, score, column, previous_column)
        score = select_less(previous_score, score, score, previous_score)
        rank -= 1
    store_lanes(top, _SCORES, 0, score)
    store_lanes(top, _COLUMNS, 0, column)
