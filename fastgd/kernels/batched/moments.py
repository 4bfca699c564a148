"""Class means, scatter matrices and Ledoit-Wolf shrinkage, for one vector of models."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.batched.vectors import (
    CONTIGUOUS,
    PANEL_SIZE,
    ROW_PARALLEL,
    add_panel_product,
    clear_vectors,
    compute_lane_max,
    gather_lanes,
    gather_rows,
    get_vector_width,
    load_lane_indices,
    load_vector,
    locate_entry,
    locate_panel_entry,
    make_zero_vector,
    store_vector,
    sum_lanes,
)
from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.lanes import multiply_add, select_less
from fastgd.scoring.regularization import compute_ledoit_wolf_shrinkage

_TILE_ROW_COUNT = 33  # with a power of two, the panels of a tile would map to few cache sets

register_helper(compute_ledoit_wolf_shrinkage)


class RowSelection(NamedTuple):
    """The indices, weights and per-class totals of the training rows, shared by every model in a batch."""

    row_indices: np.ndarray  # sorted by class, and within a class by descending weight
    class_bounds: np.ndarray  # (K + 1,): the range of each class in `row_indices`
    sqrt_weights: np.ndarray  # empty for unweighted rows
    weight_sums: np.ndarray
    sample_counts: np.ndarray


class BatchedMoments(NamedTuple):
    """The class means and scatter matrices of a batch, with one array row per SIMD vector of models.

    `shrunk_scatter`, `diagonal_loading` and `shrinkages` are empty without Ledoit-Wolf shrinkage.
    """

    means: np.ndarray
    scatter: np.ndarray  # a triangle for each class, or one pooled triangle
    magnitudes: np.ndarray
    shrunk_scatter: np.ndarray  # the scatter times 1 - shrinkage
    diagonal_loading: np.ndarray
    shrinkages: np.ndarray


def compute_summing_scratch_size(size: int) -> int:
    """Return the number of scratch vectors that `sum_rows` needs for `size` padded features."""
    return size * (_TILE_ROW_COUNT + 2) + size * (size + PANEL_SIZE) // 2


@register_helper
def _split_scratch(scratch: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the views (sums, inverse_diagonal, tile, class_scatter) of `scratch`, for `size` padded features."""
    stride = size * get_vector_width(scratch)
    return scratch, scratch[stride:], scratch[2 * stride :], scratch[(_TILE_ROW_COUNT + 2) * stride :]


@register_routine(infer_void_type)
def sum_rows(
    rows: np.ndarray,
    offsets: np.ndarray,
    layout: int,
    feature_counts: Any,
    d: int,
    selection: RowSelection,
    moments: BatchedMoments,
    v: int,
    scratch: np.ndarray,
) -> None:
    """Compute the class means and scatter of the `rows` in `selection`, and store them in row `v` of `moments`.

    Each class is summed relative to its first row, so an offset loses no precision and a constant has zero scatter.
    """
    lane_count = get_vector_width(scratch)
    scatter = moments.scatter[v]
    magnitudes = moments.magnitudes[v]
    size = magnitudes.size // lane_count
    triangle_size = locate_entry(size, 0)
    uses_ledoit_wolf = moments.shrinkages.size > 0
    rows_per_vector = lane_count if layout == ROW_PARALLEL else 1
    sums, _, tile, class_scatter = _split_scratch(scratch, size)
    clear_vectors(moments.means[v], 0, moments.means.shape[1] // lane_count)
    clear_vectors(scatter, 0, scatter.size // lane_count)
    clear_vectors(magnitudes, 0, size)
    if uses_ledoit_wolf:
        clear_vectors(moments.shrunk_scatter[v], 0, scatter.size // lane_count)
        clear_vectors(moments.diagonal_loading[v], 0, moments.diagonal_loading.shape[1] // lane_count)
    for k in range(selection.weight_sums.size):
        start = selection.class_bounds[k]
        stop = selection.class_bounds[k + 1]
        if start == stop:
            continue
        scatter_index = k if scatter.size > triangle_size * lane_count else 0
        mean = moments.means[v][k * size * lane_count :]
        target = class_scatter if uses_ledoit_wolf else scatter[scatter_index * triangle_size * lane_count :]
        clear_vectors(sums, 0, size)
        clear_vectors(class_scatter, 0, triangle_size * uses_ledoit_wolf)
        reference_row = selection.row_indices[start]
        for j in range(d):
            reference = gather_lanes(mean, rows, reference_row, offsets, j, layout)
            store_vector(mean, j, select_less(j, feature_counts, reference, 0.0))
        for top in range(start, stop, _TILE_ROW_COUNT * rows_per_vector):
            indices = selection.row_indices[top : min(top + _TILE_ROW_COUNT * rows_per_vector, stop)]
            if layout == ROW_PARALLEL:
                _load_row_parallel_tile(rows, offsets, d, indices, reference_row, mean, tile, sums, magnitudes)
            else:
                sqrt_weights = selection.sqrt_weights[top:]
                _load_tile(
                    rows, offsets, layout, feature_counts, d, indices, sqrt_weights, mean, tile, sums, magnitudes
                )
            _add_tile_scatter(tile, (indices.size + rows_per_vector - 1) // rows_per_vector, d, size, target)
        _shift_to_mean(sums, selection.weight_sums[k], layout, d, mean, target)
        if uses_ledoit_wolf:
            _add_shrunk_scatter(
                rows, offsets, layout, feature_counts, d, selection, moments, v, k, scatter_index, scratch
            )
    if layout == ROW_PARALLEL:
        for index in range(scatter.size // lane_count):
            store_vector(scatter, index, sum_lanes(load_vector(scatter, index)))
        for j in range(d):
            store_vector(magnitudes, j, compute_lane_max(load_vector(magnitudes, j)))


@register_helper
def _add_tile_scatter(tile: np.ndarray, row_count: int, d: int, size: int, scatter: np.ndarray) -> None:
    for j in range(d, size):
        for s in range(row_count):
            store_vector(tile, _locate_tile_entry(s, j), make_zero_vector(tile))
    for i in range(0, size, PANEL_SIZE):
        for j in range(0, i + 1, PANEL_SIZE):
            add_panel_product(
                scatter, locate_entry(i, j), tile, i * _TILE_ROW_COUNT, tile, j * _TILE_ROW_COUNT, row_count, 1
            )


@register_helper
def _shift_to_mean(
    sums: np.ndarray, weight_sum: float, layout: int, d: int, mean: np.ndarray, scatter: np.ndarray
) -> None:
    """Add `sums / weight_sum` to the reference row in `mean`, and recenter `scatter` on the resulting class mean."""
    for i in range(d):
        mean_offset = load_vector(sums, i) / weight_sum
        mean_offset = sum_lanes(mean_offset) if layout == ROW_PARALLEL else mean_offset
        store_vector(mean, i, load_vector(mean, i) + mean_offset)
        for j in range(i + 1):
            store_vector(
                scatter,
                locate_entry(i, j),
                load_vector(scatter, locate_entry(i, j)) - mean_offset * load_vector(sums, j),
            )


@register_routine(infer_void_type)
def _add_shrunk_scatter(
    rows: np.ndarray,
    offsets: np.ndarray,
    layout: int,
    feature_counts: Any,
    d: int,
    selection: RowSelection,
    moments: BatchedMoments,
    v: int,
    k: int,
    scatter_index: int,
    scratch: np.ndarray,
) -> None:
    """Compute the Ledoit-Wolf shrinkage of class `k`, whose scatter matrix is in `scratch`.

    Add its scatter, shrunk scatter and diagonal loading to matrix `scatter_index` in row `v` of `moments`.
    """
    size = moments.magnitudes.shape[1] // get_vector_width(scratch)
    sums, inverse_diagonal, tile, class_scatter = _split_scratch(scratch, size)
    mean = moments.means[v][k * size * get_vector_width(scratch) :]
    weight_sum = selection.weight_sums[k]
    sample_count = selection.sample_counts[k]
    trace = squared_norm = fourth_moment = make_zero_vector(scratch)  # all in standardized units
    clear_vectors(inverse_diagonal, 0, size)
    for i in range(d):
        diagonal = load_vector(class_scatter, locate_entry(i, i))
        trace = trace + select_less(0.0, diagonal, 1.0, 0.0)
        store_vector(inverse_diagonal, i, 1.0 / select_less(0.0, diagonal, diagonal, weight_sum))
        for j in range(i + 1):
            x = load_vector(class_scatter, locate_entry(i, j))
            multiplicity = 1.0 + (j < i)
            squared_norm = multiply_add(
                x * load_vector(inverse_diagonal, i), x * load_vector(inverse_diagonal, j) * multiplicity, squared_norm
            )
    stop = selection.class_bounds[k + 1]
    for top in range(selection.class_bounds[k], stop, _TILE_ROW_COUNT):
        indices = selection.row_indices[top : min(top + _TILE_ROW_COUNT, stop)]
        sqrt_weights = selection.sqrt_weights[top:]
        _load_tile(
            rows, offsets, layout, feature_counts, d, indices, sqrt_weights, mean, tile, sums, moments.magnitudes[v]
        )
        for s in range(indices.size):
            distance = _compute_standardized_distance(tile, s, inverse_diagonal, size)
            weight = sqrt_weights[s] * sqrt_weights[s] * sample_count / weight_sum if sqrt_weights.size else 1.0
            fourth_moment = multiply_add(distance, distance * (1 / weight), fourth_moment)
    mean_diagonal = trace / feature_counts
    shrinkage = compute_ledoit_wolf_shrinkage(
        squared_norm, trace * mean_diagonal, fourth_moment, sample_count, select_less
    )
    store_vector(moments.shrinkages[v], k, shrinkage)
    scatter = moments.scatter[v]
    shrunk_scatter = moments.shrunk_scatter[v]
    for source_index in range(locate_entry(size, 0)):
        index = scatter_index * locate_entry(size, 0) + source_index
        store_vector(scatter, index, load_vector(scatter, index) + load_vector(class_scatter, source_index))
        store_vector(
            shrunk_scatter,
            index,
            multiply_add(1.0 - shrinkage, load_vector(class_scatter, source_index), load_vector(shrunk_scatter, index)),
        )
    for j in range(d):
        index = scatter_index * size + j
        loading = select_less(j, feature_counts, shrinkage * mean_diagonal / load_vector(inverse_diagonal, j), 0.0)
        store_vector(moments.diagonal_loading[v], index, load_vector(moments.diagonal_loading[v], index) + loading)


@register_helper
def _compute_standardized_distance(tile: np.ndarray, s: int, inverse_diagonal: np.ndarray, size: int) -> Any:
    """Return the sum of `tile[s, j] ** 2 * inverse_diagonal[j]`. Two accumulators shorten the dependency chain."""
    even_sum = odd_sum = make_zero_vector(tile)
    for j in range(0, size, 2):
        even = load_vector(tile, _locate_tile_entry(s, j))
        odd = load_vector(tile, _locate_tile_entry(s, j) + 1)
        even_sum = multiply_add(even * load_vector(inverse_diagonal, j), even, even_sum)
        odd_sum = multiply_add(odd * load_vector(inverse_diagonal, j + 1), odd, odd_sum)
    return even_sum + odd_sum


@register_routine(infer_void_type)
def _load_tile(
    rows: np.ndarray,
    offsets: np.ndarray,
    layout: int,
    feature_counts: Any,
    d: int,
    row_indices: np.ndarray,
    sqrt_weights: np.ndarray,
    reference_point: np.ndarray,
    tile: np.ndarray,
    sums: np.ndarray,
    magnitudes: np.ndarray,
) -> None:
    """Store `sqrt_weights * (row - reference_point)` in `tile`, and update the weighted `sums` and `magnitudes`."""
    is_fast_path = layout == CONTIGUOUS and sqrt_weights.size == 0
    for j in range(d):
        reference = load_vector(reference_point, j)
        total = load_vector(sums, j)
        magnitude = load_vector(magnitudes, j)
        for s in range(row_indices.size if is_fast_path else 0):  # a loop without branches
            x = gather_lanes(tile, rows, row_indices[s], offsets, j, CONTIGUOUS)
            magnitude = select_less(abs(x), magnitude, magnitude, abs(x))
            total = total + (x - reference)
            store_vector(tile, _locate_tile_entry(s, j), x - reference)
        for s in range(0 if is_fast_path else row_indices.size):
            x = select_less(j, feature_counts, gather_lanes(tile, rows, row_indices[s], offsets, j, layout), 0.0)
            magnitude = select_less(magnitude, abs(x), abs(x), magnitude)
            x = x - reference
            if sqrt_weights.size:
                x = x * sqrt_weights[s]
                total = multiply_add(x, sqrt_weights[s], total)
            else:
                total = total + x
            store_vector(tile, _locate_tile_entry(s, j), x)
        store_vector(sums, j, total)
        store_vector(magnitudes, j, magnitude)


@register_routine(infer_void_type)
def _load_row_parallel_tile(
    rows: np.ndarray,
    offsets: np.ndarray,
    d: int,
    row_indices: np.ndarray,
    reference_row: int,
    reference_point: np.ndarray,
    tile: np.ndarray,
    sums: np.ndarray,
    magnitudes: np.ndarray,
) -> None:
    """Run `_load_tile` with one unweighted row in each lane. Unused lanes load `reference_row`, which adds zero."""
    lane_count = get_vector_width(tile)
    for s in range((row_indices.size + lane_count - 1) // lane_count):
        lane_rows = load_lane_indices(tile, row_indices, s * lane_count, reference_row)
        for j in range(d):
            x = gather_rows(tile, rows, lane_rows, offsets[j * lane_count])
            store_vector(
                magnitudes, j, select_less(load_vector(magnitudes, j), abs(x), abs(x), load_vector(magnitudes, j))
            )
            residual = x - load_vector(reference_point, j)
            store_vector(tile, _locate_tile_entry(s, j), residual)
            store_vector(sums, j, load_vector(sums, j) + residual)


@register_helper
def _locate_tile_entry(s: int, j: int) -> int:
    """Return the vector index of row `s`, column `j` in a tile, which is stored transposed."""
    return locate_panel_entry(j, s, _TILE_ROW_COUNT)
