"""The batched scoring kernel, which computes the deviances or predicted class index per row and model."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fastgd.kernels.batched.fitting import ColumnOffsets, build_offsets_type
from fastgd.kernels.batched.packing import DIRECTION_COUNT, BatchedModel
from fastgd.kernels.batched.vectors import (
    PANEL_SIZE,
    add_panel_product,
    clear_vectors,
    gather_lanes,
    get_vector_width,
    load_vector,
    locate_entry,
    locate_panel_entry,
    make_zero_vector,
    scatter_lanes,
    store_vector,
)
from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.exponentials import compute_log1p
from fastgd.kernels.simd.lanes import has_nonzero, multiply_add, select_less
from fastgd.scoring.student import apply_student_transform

TILE_ROW_COUNT = 32  # the number of rows that share each panel of weights

register_helper(apply_student_transform)


@functools.cache
def build_scoring_kernel(source: np.dtype, working: np.dtype) -> Callable[..., bool]:
    """Return `score_models`, compiled for rows of the dtype `source` and arithmetic in the dtype `working`."""
    index_range = types.UniTuple(types.int64, 2)
    return compile_kernel(
        score_models,
        make_input_type(source, 1, "A"),
        build_offsets_type(working),
        types.NamedUniTuple(make_output_type(working, 2), 5, BatchedModel),
        types.int64,
        types.int64,
        types.float64,
        types.float64,
        index_range,
        index_range,
        make_output_type(np.float32 if source == np.float32 else np.float64),
        make_output_type(np.int64),
        make_output_type(working),
    )


def compute_scoring_scratch_size(size: int, class_count: int) -> int:
    """Return the number of scratch vectors that `score_models` needs for `size` padded features."""
    return TILE_ROW_COUNT * (size + class_count + PANEL_SIZE) + PANEL_SIZE * PANEL_SIZE


def score_models(
    rows: np.ndarray,
    columns: ColumnOffsets,
    model: BatchedModel,
    d: int,
    model_count: int,
    df: float,
    max_score: float,
    vector_range: tuple[int, int],
    row_range: tuple[int, int],
    deviances: np.ndarray,
    labels: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Score the `rows` in `row_range` with the SIMD vectors of `model` in `vector_range`.

    Write to whichever is non-empty: `deviances`, (n, model_count, K) flattened, or `labels`, (n, model_count)
    flattened.
    Return whether the magnitude of every score is below `max_score`.
    """
    lane_count = get_vector_width(scratch)
    size = model.center.shape[1] // lane_count
    class_count = model.offsets.shape[1] // lane_count
    tile = scratch[PANEL_SIZE * PANEL_SIZE * lane_count :]
    scores = tile[TILE_ROW_COUNT * size * lane_count :]
    overflowed = make_zero_vector(scratch)
    clear_vectors(tile, 0, TILE_ROW_COUNT * size)
    for v in range(vector_range[0], vector_range[1]):
        used_lane_count = min(lane_count, model_count - v * lane_count)
        for top in range(row_range[0], row_range[1], TILE_ROW_COUNT):
            row_count = min(TILE_ROW_COUNT, row_range[1] - top)
            _load_tile(rows, top, row_count, columns.offsets[v], columns.layouts[v], model.center[v], d, size, tile)
            clear_vectors(scores, 0, TILE_ROW_COUNT * (class_count + PANEL_SIZE))
            if model.biases.size:
                _add_distances(
                    tile, row_count, model.weights[v], model.biases[v], d, size, class_count, scratch, scores
                )
            else:
                _store_linear_scores(tile, row_count, model.weights[v], d, size, class_count, scratch, scores)
            for s in range(row_count):
                output_index = (top + s) * model_count + v * lane_count
                best_class = make_zero_vector(scratch)
                min_deviance = make_zero_vector(scratch) + np.inf
                for k in range(class_count):
                    score = load_vector(scores, k * TILE_ROW_COUNT + s)
                    overflowed = select_less(abs(score), max_score, overflowed, 1.0)
                    deviance = _compute_deviance(score, load_vector(model.offsets[v], k), df, model.diagnostics[v])
                    best_class = select_less(deviance, min_deviance, k, best_class)
                    min_deviance = select_less(deviance, min_deviance, deviance, min_deviance)
                    if deviances.size:
                        scatter_lanes(deviances, output_index * class_count + k, class_count, used_lane_count, deviance)
                if labels.size:
                    scatter_lanes(labels, output_index, 1, used_lane_count, best_class)
    return not has_nonzero(overflowed)


@register_helper
def _load_tile(
    rows: np.ndarray,
    top: int,
    row_count: int,
    offsets: np.ndarray,
    layout: int,
    center: np.ndarray,
    d: int,
    size: int,
    tile: np.ndarray,
) -> None:
    """Store `rows[top : top + row_count]` minus `center` in `tile`."""
    for j in range(d):
        origin = load_vector(center, j)
        for s in range(row_count):
            store_vector(
                tile, locate_panel_entry(s, j, size), gather_lanes(center, rows, top + s, offsets, j, layout) - origin
            )


@register_helper
def _store_linear_scores(
    tile: np.ndarray,
    row_count: int,
    weights: np.ndarray,
    d: int,
    size: int,
    class_count: int,
    block: np.ndarray,
    scores: np.ndarray,
) -> None:
    for k in range(0, class_count, PANEL_SIZE):
        for s in range(0, row_count, PANEL_SIZE):
            clear_vectors(block, 0, PANEL_SIZE * PANEL_SIZE)
            add_panel_product(block, 0, tile, s * size, weights, k * size, d, 1)
            for index in range(PANEL_SIZE * PANEL_SIZE):
                store_vector(scores, (k + (index >> 2)) * TILE_ROW_COUNT + s + (index & 3), load_vector(block, index))


@register_helper
def _add_distances(
    tile: np.ndarray,
    row_count: int,
    factors: np.ndarray,
    biases: np.ndarray,
    d: int,
    size: int,
    class_count: int,
    block: np.ndarray,
    scores: np.ndarray,
) -> None:
    triangle_size = locate_entry(size, 0)
    for k in range(class_count):
        factor_start = k * triangle_size if factors.size > triangle_size * get_vector_width(factors) else 0
        for i in range(0, size, PANEL_SIZE):
            for s in range(0, row_count, PANEL_SIZE):
                for index in range(PANEL_SIZE * PANEL_SIZE):
                    store_vector(block, index, load_vector(biases, k * size + i + (index & 3)))
                add_panel_product(
                    block, 0, factors, factor_start + locate_entry(i, 0), tile, s * size, min(i + PANEL_SIZE, d), 1
                )
                for c in range(PANEL_SIZE):
                    total = load_vector(scores, k * TILE_ROW_COUNT + s + c)
                    for r in range(PANEL_SIZE):
                        whitened = load_vector(block, PANEL_SIZE * c + r)
                        total = multiply_add(whitened, whitened, total)
                    store_vector(scores, k * TILE_ROW_COUNT + s + c, total)


@register_helper
def _compute_deviance(score: Any, offset: Any, df: float, diagnostics: np.ndarray) -> Any:
    if df < np.inf:
        return apply_student_transform(score, df, load_vector(diagnostics, DIRECTION_COUNT) + df, offset, compute_log1p)
    return score + offset
