"""Scheduling and packing for the batched kernels.

The kernels' arrays are *lane-interleaved*: each row holds one SIMD vector of models, with the same element of all these
models next to each other.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, allocate_aligned
from fastgd.backends.precision import MAX_BATCHED_FLOAT32_TERM_SIZE, MAX_FLOAT32_MAGNITUDE
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    call_with_jobs,
    get_thread_count,
    map_threads,
)
from fastgd.caching import weak_memoize
from fastgd.kernels.batched.fitting import ColumnOffsets, build_fitting_kernel
from fastgd.kernels.batched.moments import BatchedMoments as BatchedMoments
from fastgd.kernels.batched.moments import RowSelection as RowSelection
from fastgd.kernels.batched.moments import compute_summing_scratch_size
from fastgd.kernels.batched.packing import CANCELLATION_BOUND as CANCELLATION_BOUND
from fastgd.kernels.batched.packing import DIAGNOSTIC_COUNT as DIAGNOSTIC_COUNT
from fastgd.kernels.batched.packing import DIRECTION_COUNT as DIRECTION_COUNT
from fastgd.kernels.batched.packing import MAX_MEAN_DISTANCE as MAX_MEAN_DISTANCE
from fastgd.kernels.batched.packing import NEEDS_FALLBACK as NEEDS_FALLBACK
from fastgd.kernels.batched.packing import REPAIRED as REPAIRED
from fastgd.kernels.batched.packing import SINGULARITY_MEASURE as SINGULARITY_MEASURE
from fastgd.kernels.batched.packing import BatchedModel as BatchedModel
from fastgd.kernels.batched.scoring import TILE_ROW_COUNT, build_scoring_kernel, compute_scoring_scratch_size
from fastgd.kernels.batched.solver import SolverConfig as SolverConfig
from fastgd.kernels.batched.solver import compute_solving_scratch_size
from fastgd.kernels.batched.vectors import (
    BROADCAST,
    CONTIGUOUS,
    GATHERED,
    compute_triangle_size,
    locate_entry,
    locate_panel_entry,
    pad_to_panels,
)
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_result_dtype
from fastgd.validation.memory import check_memory
from fastgd.validation.positions import PositionArray, PositionGroup

LANE_COUNT = TILE.vector_bits // 64  # in float64
MAX_SCORES = {4: 1e37, 8: 1e300}  # by the item size of the dtype; a larger score is reported as an overflow
EMPTY_MATRIX = np.empty((0, 0))
_EMPTY_VECTOR = np.empty(0)
_EMPTY_INDICES = np.empty(0, np.int64)
_EMPTY_SELECTION = RowSelection(_EMPTY_INDICES, _EMPTY_INDICES, _EMPTY_VECTOR, _EMPTY_VECTOR, _EMPTY_VECTOR)
_EMPTY_MODEL = BatchedModel._make([EMPTY_MATRIX] * len(BatchedModel._fields))
_EMPTY_CONFIG = SolverConfig()
_MIN_ALIGNED_SIZE = 4096  # in elements


def interleave_lanes(values: Array, lane_count: int = LANE_COUNT) -> Array:
    """Return `values`, (models, size), as a lane-interleaved array. The last model fills any unused lanes."""
    model_count, size = values.shape
    packed = _allocate_vectors(-(-model_count // lane_count), size, values.dtype, lane_count)
    view = packed.reshape(len(packed), size, lane_count).mT
    full_count = model_count // lane_count
    view[:full_count] = values[: full_count * lane_count].reshape(full_count, lane_count, size)
    if full_count < len(packed):
        view[-1] = values[np.minimum(full_count * lane_count + np.arange(lane_count), model_count - 1)]
    return packed


def deinterleave_lanes(packed: Array, model_count: int) -> Array:
    """Return the lane-interleaved float64 array `packed` with one row per model, as (model_count, size)."""
    return packed.reshape(len(packed), -1, LANE_COUNT).mT.reshape(len(packed) * LANE_COUNT, -1)[:model_count]


def get_model_view(packed: Array, model_index: int) -> Array:
    """Return a view of the elements of model `model_index` in the lane-interleaved float64 array `packed`."""
    return packed[model_index // LANE_COUNT, model_index % LANE_COUNT :: LANE_COUNT]


class Layout(NamedTuple):
    """A model's storage layout: `block_count` padded blocks of `block_size` elements, with values at `indices`."""

    block_count: int
    block_size: int
    indices: Array

    @classmethod
    def from_vectors(cls, count: int, d: int) -> Layout:
        """Return the layout of `count` vectors of length d."""
        return cls(count, pad_to_panels(d), np.arange(d))

    @classmethod
    def from_triangles(cls, count: int, d: int) -> Layout:
        """Return the layout of `count` lower triangles, each unpacked to d (d + 1) / 2 values in row-major order."""
        return cls(count, compute_triangle_size(d), get_symmetric_indices(d)[np.tri(d, dtype=bool)])

    @classmethod
    def from_matrix(cls, row_count: int, d: int) -> Layout:
        """Return the layout of one (row_count, d) matrix."""
        size = pad_to_panels(d)
        return cls(
            1, pad_to_panels(row_count) * size, locate_panel_entry(np.arange(row_count)[:, None], np.arange(d), size)
        )

    def unpack_array(self, packed: Array, model_count: int) -> Array:
        """Return the values in the lane-interleaved array `packed`, as (model_count, block_count, *indices.shape)."""
        blocks = deinterleave_lanes(packed, model_count).reshape(model_count, self.block_count, self.block_size)
        return blocks.take(self.indices, axis=2)

    def pack_array(self, values: Array) -> Array:
        """Return the lane-interleaved array for `values`, as the inverse of `unpack_array`."""
        blocks = np.zeros((len(values), self.block_count, self.block_size))
        blocks[:, :, self.indices] = values
        return interleave_lanes(blocks.reshape(len(values), -1))


@functools.cache
def get_symmetric_indices(d: int) -> Array:
    """Return the index in a packed triangle of each element of a symmetric (d, d) matrix."""
    rows, columns = np.indices((d, d))
    return locate_entry(np.maximum(rows, columns), np.minimum(rows, columns))


def unpack_score_function(model: BatchedModel, model_count: int, d: int) -> ScoreFunction:
    """Return the `model_count` score functions of `d` features that are packed in `model`, as one batch."""
    class_count = model.offsets.shape[1] // LANE_COUNT
    center = deinterleave_lanes(model.center, model_count)[:, :d]
    if not model.biases.size:
        return ScoreFunction.from_batch(
            center, Layout.from_matrix(class_count, d).unpack_array(model.weights, model_count)[:, 0]
        )
    factor_count = model.weights.shape[1] // (LANE_COUNT * compute_triangle_size(d))
    triangles = Layout.from_triangles(factor_count, d).unpack_array(model.weights, model_count)
    return ScoreFunction.from_batch(
        center, triangles, Layout.from_vectors(class_count, d).unpack_array(model.biases, model_count)
    )


def pack_model(score_function: ScoreFunction, offsets: Array, diagnostics: Array) -> BatchedModel:
    """Return a batch of P score functions, `offsets` (P, K) and `diagnostics` as lane-interleaved arrays."""
    d = len(score_function.columns)
    center = Layout.from_vectors(1, d).pack_array(score_function.center[:, None])
    if score_function.kind is ScoreKind.LINEAR:
        assert score_function.projection is not None
        weights = Layout.from_matrix(score_function.output_count, d).pack_array(score_function.projection[:, None])
        biases: Array = EMPTY_MATRIX
    else:
        assert score_function.factor_biases is not None
        triangles = score_function.extract_triangles()
        weights = Layout.from_triangles(triangles.shape[1], d).pack_array(triangles)
        biases = Layout.from_vectors(score_function.output_count, d).pack_array(score_function.factor_biases)
    return BatchedModel(center, weights, biases, interleave_lanes(offsets), interleave_lanes(diagnostics))


def fit_batch(
    data: PositionArray,
    group: PositionGroup,
    selection: RowSelection,
    scatter_count: int,
    uses_ledoit_wolf: bool,
    config: SolverConfig | None,
) -> tuple[BatchedMoments, BatchedModel]:
    """Return the moments of every position in `group`, and the models, which are empty if `config` is None."""
    model_count, d = group.flat_indices.shape
    class_count = len(selection.weight_sums)
    size = pad_to_panels(d)
    vector_count = -(-model_count // LANE_COUNT)
    scatter_size = scatter_count * compute_triangle_size(d)
    check_memory(
        (model_count, scatter_count, d, d),
        "Covariances",
        "Use fewer positions or features.",
        copies=1 + uses_ledoit_wolf,
    )
    moments = BatchedMoments(
        means=_allocate_vectors(vector_count, class_count * size),
        scatter=_allocate_vectors(vector_count, scatter_size),
        magnitudes=_allocate_vectors(vector_count, size),
        shrunk_scatter=_allocate_vectors(vector_count, scatter_size) if uses_ledoit_wolf else EMPTY_MATRIX,
        diagonal_loading=_allocate_vectors(vector_count, scatter_count * size) if uses_ledoit_wolf else EMPTY_MATRIX,
        shrinkages=_allocate_vectors(vector_count, class_count) if uses_ledoit_wolf else EMPTY_MATRIX,
    )
    columns = _get_column_offsets(data, group, FLOAT64)
    return moments, _run_fitting_kernel(data.first_elements, columns, selection, moments, config, d)


def solve_batch(group: PositionGroup, moments: BatchedMoments, config: SolverConfig) -> BatchedModel:
    """Return the packed models of every position in `group`, solved from `moments` with the options in `config`."""
    feature_counts = interleave_lanes(group.feature_counts[:, None].astype(FLOAT64))
    columns = ColumnOffsets(np.empty((0, 0), np.int64), _EMPTY_INDICES, feature_counts)
    return _run_fitting_kernel(_EMPTY_VECTOR, columns, _EMPTY_SELECTION, moments, config, group.flat_indices.shape[1])


def compute_scratch_size(d: int) -> int:
    """Return the number of scratch vectors that the fitting kernel needs for d features."""
    return max(compute_summing_scratch_size(pad_to_panels(d)), compute_solving_scratch_size(pad_to_panels(d)))


def _run_fitting_kernel(
    rows: Array,
    columns: ColumnOffsets,
    selection: RowSelection,
    moments: BatchedMoments,
    config: SolverConfig | None,
    d: int,
) -> BatchedModel:
    size = pad_to_panels(d)
    vector_count = len(moments.means)
    kernel = build_fitting_kernel(rows.dtype)
    cycles = len(selection.row_indices) * size * (size + 40) // 3
    model = _EMPTY_MODEL
    if config is not None:
        class_count = len(config.priors)
        covariance_count = len(config.class_weights)
        weight_count = (
            pad_to_panels(class_count) * size if config.is_linear else covariance_count * compute_triangle_size(d)
        )
        model = BatchedModel(
            center=_allocate_vectors(vector_count, size),
            weights=_allocate_vectors(vector_count, weight_count),
            biases=_allocate_vectors(vector_count, 0 if config.is_linear else class_count * size),
            offsets=_allocate_vectors(vector_count, class_count),
            diagnostics=_allocate_vectors(vector_count, DIAGNOSTIC_COUNT),
        )
        cycles += covariance_count * size * size * (size + 60) // 3

    def fit_range(start: int, stop: int) -> None:
        scratch = _allocate_vectors(1, compute_scratch_size(d))[0]
        kernel(rows, columns, selection, moments, config or _EMPTY_CONFIG, model, d, start, stop, scratch)

    _map_ranges(fit_range, vector_count, cycles)
    return model


def score_batch(
    data: PositionArray, group: PositionGroup, model: BatchedModel, df: float, returns_labels: bool
) -> Array | None:
    """Return the deviances of `data` under `model`, (n, models, K), or class indices, (n, models), if `returns_labels`.

    Return None if a score is NaN or exceeds `MAX_SCORES`.
    """
    model_count, d = group.flat_indices.shape
    n = len(data.X)
    working_dtype = model.center.dtype
    lane_count = TILE.vector_bits // (8 * working_dtype.itemsize)
    class_count = model.offsets.shape[1] // lane_count
    check_memory((n, model_count, 1 if returns_labels else class_count), "Results", "Pass fewer rows of X at a time.")
    deviances = np.empty(0 if returns_labels else (n, model_count, class_count), get_result_dtype(data.X.dtype))
    labels = np.empty((n, model_count), np.int64) if returns_labels else _EMPTY_INDICES
    kernel = build_scoring_kernel(data.X.dtype, working_dtype)
    columns = _get_column_offsets(data, group, working_dtype)
    feature_cycles = class_count * (d + 16) // 3 if model.biases.size else pad_to_panels(class_count)
    row_cycles = d * (4 + feature_cycles) + 12 * class_count
    chunk_size = max(TILE_ROW_COUNT, MAX_KERNEL_CALL_CYCLES // (4 * row_cycles))
    chunk_count = -(-n // chunk_size)
    max_score = MAX_SCORES[min(working_dtype.itemsize, deviances.itemsize)]
    in_range_flags: list[bool] = []

    def score_range(start: int, stop: int) -> None:
        scratch_size = compute_scoring_scratch_size(pad_to_panels(d), class_count)
        scratch = _allocate_vectors(1, scratch_size, working_dtype, lane_count)[0]
        for task in range(start, start + 1 if chunk_count == 1 else stop):
            v, chunk_index = divmod(task, chunk_count)
            vector_range = (v, stop if chunk_count == 1 else v + 1)
            row_range = (chunk_index * chunk_size, min((chunk_index + 1) * chunk_size, n))
            in_range_flags.append(
                kernel(
                    data.first_elements,
                    columns,
                    model,
                    d,
                    model_count,
                    df,
                    max_score,
                    vector_range,
                    row_range,
                    deviances.ravel(),
                    labels.ravel(),
                    scratch,
                )
            )

    _map_ranges(score_range, len(model.center) * chunk_count, row_cycles * max(min(n, chunk_size), 8))
    if not all(in_range_flags):
        return None
    return labels if returns_labels else deviances


def map_tasks[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item, lazily and in order. The calls run in parallel, on one thread each."""
    worker_count = get_thread_count(allowed_jobs.get())
    for batch in itertools.batched(items, 4 * worker_count, strict=False):
        yield from map_threads(lambda item: call_with_jobs(1, function, item), batch, worker_count)


def _map_ranges(function: Callable[[int, int], None], item_count: int, item_cycles: int) -> None:
    """Call `function(start, stop)` on ranges that cover `range(item_count)`.

    The calls run in parallel if `item_count * item_cycles` is at least twice `MIN_CYCLES_PER_THREAD`.
    """
    total_cycles = item_count * item_cycles
    if total_cycles < 2 * MIN_CYCLES_PER_THREAD:
        function(0, item_count)
        return
    worker_count = get_thread_count(allowed_jobs.get())
    # More ranges balance a long job. In a short one, each call's scratch and wait for the GIL would dominate.
    range_count = worker_count * (4 if worker_count > 1 and total_cycles > 40 * MIN_CYCLES_PER_THREAD else 1)
    # What the caller completes while the workers wake.
    startup_item_count = round(MIN_CYCLES_PER_THREAD / (2 * item_cycles))
    step = max(-(-(item_count + startup_item_count) // range_count), MIN_CYCLES_PER_THREAD // item_cycles)
    step = max(1, min(MAX_KERNEL_CALL_CYCLES // item_cycles, step))
    map_threads(lambda start: function(start, min(start + step, item_count)), range(0, item_count, step), worker_count)


def _get_column_offsets(data: PositionArray, group: PositionGroup, working_dtype: np.dtype) -> ColumnOffsets:
    return _build_column_offsets(group, data.X.shape[1:], data.X.strides[1:], data.X.itemsize, working_dtype)


@weak_memoize
def _build_column_offsets(
    group: PositionGroup, row_shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, working_dtype: np.dtype
) -> ColumnOffsets:
    lane_count = TILE.vector_bits // (8 * working_dtype.itemsize)
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(row_shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    offsets = interleave_lanes(offsets[group.flat_indices], lane_count)
    feature_counts = interleave_lanes(group.feature_counts[:, None].astype(working_dtype), lane_count)
    lane_strides = np.diff(offsets.reshape(len(offsets), -1, lane_count)).reshape(len(offsets), -1)
    is_unpadded = feature_counts.min(axis=1) == group.flat_indices.shape[1]
    is_regular = is_unpadded & (lane_strides.min(axis=1) == lane_strides.max(axis=1))
    layouts = np.full(len(offsets), GATHERED)
    layouts[is_regular & (lane_strides[:, 0] == 0)] = BROADCAST
    layouts[is_regular & (lane_strides[:, 0] == itemsize)] = CONTIGUOUS
    return ColumnOffsets(offsets, layouts, feature_counts)


def _allocate_vectors(
    row_count: int, vector_count: int, dtype: np.dtype = FLOAT64, lane_count: int = LANE_COUNT
) -> Array:
    if (size := row_count * vector_count * lane_count) < _MIN_ALIGNED_SIZE:
        return np.empty((row_count, vector_count * lane_count), dtype)
    return allocate_aligned(size, dtype, CACHE_LINE_BYTES).reshape(row_count, vector_count * lane_count)


def supports_float32(model: BatchedModel, model_count: int) -> bool:
    """Return whether the `model_count` models in `model` can be scored in float32.

    Their canceling terms must be below `MAX_BATCHED_FLOAT32_TERM_SIZE`, and their weights and centers below
    `MAX_FLOAT32_MAGNITUDE`.
    """
    diagnostics = deinterleave_lanes(model.diagnostics, model_count)
    squared_term_size = diagnostics[:, CANCELLATION_BOUND].max() + diagnostics[:, MAX_MEAN_DISTANCE].max()
    magnitude = max(model.weights.max(), -model.weights.min(), np.abs(model.center).max())
    return bool(squared_term_size < MAX_BATCHED_FLOAT32_TERM_SIZE**2 and magnitude < MAX_FLOAT32_MAGNITUDE)


def convert_to_float32(model: BatchedModel, model_count: int) -> BatchedModel:
    """Return `model` in float32, with twice as many lanes in each vector."""
    return BatchedModel._make(
        interleave_lanes(deinterleave_lanes(array, model_count).astype(FLOAT32), 2 * LANE_COUNT)
        if array.size
        else array.astype(FLOAT32)
        for array in model
    )
