"""One small model, fitted by the batched kernel. The lanes divide its rows, but all repeat its factorization."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, allocate_aligned
from fastgd.backends.batched import EMPTY_MATRIX, LANE_COUNT, compute_scratch_size, get_symmetric_indices
from fastgd.kernels.batched.fitting import ColumnOffsets, build_fitting_kernel
from fastgd.kernels.batched.moments import BatchedMoments, RowSelection
from fastgd.kernels.batched.packing import DIAGNOSTIC_COUNT, DIRECTION_COUNT, BatchedModel
from fastgd.kernels.batched.solver import SolverConfig
from fastgd.kernels.batched.vectors import BROADCAST, ROW_PARALLEL, compute_triangle_size, pad_to_panels
from fastgd.kernels.compiler.compilation import get_unchecked_entry_point
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES
from fastgd.validation.dtypes import FLOAT64

_MAX_CYCLES = 400_000 if LANE_COUNT > 4 else 800_000  # above this, the unbatched fit recovers its higher fixed cost


class FusedFit(NamedTuple):
    """The unpacked results of `fit_single_model`. Covariance arrays have one entry per class, or one shared entry."""

    means: Array
    scatter: Array
    magnitudes: Array
    center: Array
    variances: Array  # pooled, before any shrinkage
    inverse_factors: Array
    log_determinants: Array  # plus the configuration's prior deviances
    ranks: Array
    diagnostics: list[float]


class _Workspace(NamedTuple):
    """The kernel's arrays, which are views of `memory`, and the indices that gather a `FusedFit` in one call."""

    columns: ColumnOffsets
    moments: BatchedMoments
    model: BatchedModel
    scratch: Array
    memory: Array
    result_indices: Array
    result_slices: tuple[slice, ...]  # of the gathered values, for each field


def is_fused_fit_faster(n: int, d: int, covariance_count: int, is_weighted: bool) -> bool:
    """Return whether the estimated cycles of `fit_single_model` for (n, d) data are below `_MAX_CYCLES`."""
    rows_per_vector = 1 if is_weighted else LANE_COUNT
    summing_cycles = n * (20 + d * (d + 40) // (3 * rows_per_vector))
    return summing_cycles + covariance_count * d * d * (d + 40) // 3 < _MAX_CYCLES


def fit_single_model(X: Array, selection: RowSelection, config: SolverConfig) -> FusedFit:
    """Return the moments and inverse factors of `selection` in `X` (n, d). `config.is_linear` must be false."""
    X = np.ascontiguousarray(X, FLOAT64)
    d = X.shape[1]
    class_count = len(config.priors)
    covariance_count = len(config.class_weights)
    layout = BROADCAST if selection.sqrt_weights.size else ROW_PARALLEL
    work = _get_workspace(d, class_count, covariance_count, layout, threading.get_ident())
    _get_kernel()(X[:, 0], work.columns, selection, work.moments, config, work.model, d, 0, 1, work.scratch)
    results = map(work.memory.take(work.result_indices).__getitem__, work.result_slices)
    means, scatter, magnitudes, center, variances, inverse_factors, log_determinants, ranks, diagnostics = results
    return FusedFit(
        means.reshape(class_count, d),
        scatter.reshape(covariance_count, d, d),
        magnitudes,
        center,
        variances,
        inverse_factors.reshape(covariance_count, d, d),
        log_determinants,
        ranks.astype(np.int64),
        diagnostics.tolist(),
    )


@functools.cache
def _get_kernel() -> Callable[..., None]:
    return get_unchecked_entry_point(build_fitting_kernel(FLOAT64))


@functools.lru_cache(8)
def _get_workspace(d: int, class_count: int, covariance_count: int, layout: int, thread_id: int) -> _Workspace:
    """Return the cached buffers of thread `thread_id`. Threads cannot share them, as the kernel releases the GIL."""
    size = pad_to_panels(d)
    triangles_size = covariance_count * compute_triangle_size(d)
    moment_lengths = [class_count * size, triangles_size, size]
    model_lengths = [size, triangles_size, class_count * size, class_count, DIAGNOSTIC_COUNT]
    # The first vector stays zero, for the upper halves of the inverse factors.
    *starts, total_length = np.cumsum([1, *moment_lengths, *model_lengths, compute_scratch_size(d)])
    memory = allocate_aligned(total_length * LANE_COUNT, FLOAT64, CACHE_LINE_BYTES)
    memory[:LANE_COUNT] = 0
    _, *arrays, scratch = np.split(memory[None], LANE_COUNT * np.array(starts), axis=1)

    means, scatter, magnitudes, center, weights, _, offsets, diagnostics, scratch_start = starts
    columns = np.arange(d)
    matrix_indices = compute_triangle_size(d) * np.arange(covariance_count)[:, None, None] + get_symmetric_indices(d)
    field_indices = (
        means + size * np.arange(class_count)[:, None] + columns,
        scatter + matrix_indices,
        magnitudes + columns,
        center + columns,
        scratch_start + columns,  # where the solver leaves the variances
        np.tril(weights + matrix_indices),
        offsets + np.arange(covariance_count),
        np.full(covariance_count, diagnostics + DIRECTION_COUNT),
        diagnostics + np.arange(DIAGNOSTIC_COUNT),
    )
    stops = np.cumsum([indices.size for indices in field_indices]).tolist()
    byte_offsets = (FLOAT64.itemsize * columns).repeat(LANE_COUNT)[None]
    return _Workspace(
        columns=ColumnOffsets(byte_offsets, np.array([layout]), np.full((1, LANE_COUNT), float(d))),
        moments=BatchedMoments._make(arrays[:3] + [EMPTY_MATRIX] * 3),
        model=BatchedModel._make(arrays[3:]),
        scratch=scratch[0],
        memory=memory,
        result_indices=LANE_COUNT * np.concatenate(field_indices, axis=None),
        result_slices=tuple(map(slice, [0, *stops[:-1]], stops, strict=True)),
    )
