"""The statistics kernel on several threads. Tasks depend only on the shape, so the thread count changes no result."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.cost_model import Stage
from fastgd.backends.cpu.fast_paths import select_fast_path
from fastgd.backends.progress import ProgressCallback, ignore_progress, track_progress
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    get_thread_count,
    run_interruptible_tasks,
)
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.fit.moments import RunningMoments, allocate_moments_scratch, get_moments_kernel
from fastgd.validation.columns import Matrix, get_kernel_operands
from fastgd.validation.rows import Rows, check_finite

_NO_WEIGHTS = np.empty(0)
_NO_INDICES = np.empty(0, np.int64)
_MAX_TASK_COUNT = 32
_MAX_PARTIAL_SUM_BYTES = 32 << 20
_SORT_WINDOW_BYTES = 256 << 10  # of rows that the kernel groups by class at a time
_UINT8_BATCH_ROW_COUNT = 768
_DIAGONAL_BATCH_ROW_COUNT = 33  # no product reuses the rows; an odd count spreads the tiles over the cache sets


def allocate_sums(class_count: int, d: int, matrix_count: int, diagonal: bool = False) -> RunningMoments:
    """Return zeroed moments of `class_count` classes, with `matrix_count` matrices (d, d), or (1, d) if `diagonal`."""
    return RunningMoments(
        weight_sums=np.zeros(class_count),
        reference_points=np.zeros((class_count, d)),
        mean_offsets=np.zeros((class_count, d)),
        magnitudes=np.zeros(d),
        scatter=np.zeros((matrix_count, 1 if diagonal else d, d)),
    )


def accumulate_table(sums: RunningMoments, rows: Rows, codes: Array, weights: Array | None, verbose: bool) -> None:
    """Add `rows` to `sums` in place. Raise ValueError if a row with positive weight is not finite."""
    with track_progress(verbose, len(rows)) as advance:
        for span in rows.iterate_slices(rows.copied_element_count):
            chunk_weights = None if weights is None else weights[span]
            accumulate_rows(
                sums, rows.get_view(span.start, span.stop), codes[span], chunk_weights, allowed_jobs.get(), advance
            )
    if not np.isfinite(sums.mean_offsets).all():
        for span, chunk in rows.read_chunks():
            check_finite(chunk if weights is None else chunk[weights[span] > 0])


def accumulate_rows(
    sums: RunningMoments,
    X: Matrix,
    codes: Array,
    weights: Array | None,
    n_jobs: int | None,
    advance: ProgressCallback = ignore_progress,
    uses_float32: bool = False,
) -> None:
    """Add `X` (n, d), with class indices `codes` (n,) and `weights` (n,), to `sums` in place.

    Ranges of rows are added to partial sums, which are merged in order. If those would be large, tasks for
    disjoint ranges of classes share one partial sum instead. With `uses_float32`, the products are rounded to float32.
    """
    n, d = X.shape
    class_count = len(sums.weight_sums)
    matrix_count = len(sums.scatter)
    weights = _NO_WEIGHTS if weights is None else weights
    uses_integers = _select_integer_path(sums, X, weights) is not None
    cycles_per_row = 20 + 2 * d + sums.scatter[:1].size // 16
    if uses_integers:
        cycles_per_row = 10 + int(cycles_per_row / (2 * TILE.integer_product.speedup))
    task_count = min(n * cycles_per_row // (4 * MIN_CYCLES_PER_THREAD), _MAX_TASK_COUNT)
    if task_count < 2:
        for _ in _add_class_range(sums, X, codes, weights, (0, class_count), n, cycles_per_row, advance, uses_float32):
            pass
        return

    partial_count = _choose_partial_sum_count(sums, n, task_count, uses_integers)
    range_count = min(task_count // partial_count, class_count) if matrix_count != 1 and partial_count < 8 else 1
    partial_sums = [
        sums,
        *(allocate_sums(class_count, d, matrix_count, _is_diagonal(sums)) for _ in range(partial_count - 1)),
    ]
    magnitudes = np.zeros((partial_count, range_count, d))
    tasks = []
    for i, partial_sum in enumerate(partial_sums):
        span = slice(n * i // partial_count, n * (i + 1) // partial_count)
        for j, (class_range, row_count) in enumerate(_split_classes(codes[span], class_count, range_count)):
            task_sums = partial_sum._replace(magnitudes=magnitudes[i, j])
            tasks.append(
                _add_class_range(
                    task_sums,
                    X[span],
                    codes[span],
                    weights[span],
                    class_range,
                    row_count,
                    cycles_per_row,
                    advance,
                    uses_float32,
                )
            )
    run_interruptible_tasks(tasks, get_thread_count(n_jobs))

    np.maximum(sums.magnitudes, magnitudes.max(axis=(0, 1)), out=sums.magnitudes)
    if partial_count > 1:
        _merge_sums(sums, partial_sums[1:])


def _is_diagonal(sums: RunningMoments) -> bool:
    return bool(sums.scatter.shape[1] < sums.scatter.shape[2])


def _select_integer_path(sums: RunningMoments, X: Matrix, weights: Array) -> Any:
    """Return the kernel and scratch allocator of a fast path that applies to `X` and `sums`, or None."""
    return None if _is_diagonal(sums) else select_fast_path(Stage.STATISTICS, X, weights, len(sums.weight_sums))


def _choose_partial_sum_count(sums: RunningMoments, n: int, task_count: int, uses_integers: bool) -> int:
    """Return the number of partial sums for `n` rows, a power of two up to 16."""
    class_count, d = sums.reference_points.shape
    matrix_count = len(sums.scatter)
    partial_bytes = sums.scatter.nbytes + 2 * sums.reference_points.nbytes
    memory_limit = max(_MAX_PARTIAL_SUM_BYTES // partial_bytes, 1 + (matrix_count < 8))
    # Each partial sum needs enough rows that merging it is a small fraction of its cost.
    min_row_count = max((96 if uses_integers else 16) * class_count, 512 * matrix_count)
    row_limit = min(n // min_row_count, 16 if d <= 128 else max(2, n // 2048))
    return 1 << (max(1, min(task_count, memory_limit, row_limit, 16)).bit_length() - 1)


def _merge_sums(sums: RunningMoments, partial_sums: list[RunningMoments]) -> None:
    """Add `partial_sums` to `sums` in place, treating their class means as weighted rows."""
    class_count, d = sums.reference_points.shape
    # The means are taken relative to one reference point for each class, since a large offset would round them.
    is_present = sums.weight_sums > 0
    for partial_sum in partial_sums:
        sums.reference_points[~is_present] = partial_sum.reference_points[~is_present]
        is_present |= partial_sum.weight_sums > 0
    means = np.concatenate([part.reference_points - sums.reference_points + part.mean_offsets for part in partial_sums])
    relative_sums = sums._replace(reference_points=np.zeros((class_count, d)), magnitudes=np.zeros(d))
    weights = np.concatenate([partial_sum.weight_sums for partial_sum in partial_sums])
    codes = np.tile(np.arange(class_count, dtype=np.int32), len(partial_sums))
    class_range = 0, class_count
    for _ in _add_class_range(
        relative_sums, means, codes, weights, class_range, len(means), d * d // 16, ignore_progress
    ):
        pass
    np.add(sums.mean_offsets, relative_sums.reference_points, out=sums.mean_offsets)
    for partial_sum in partial_sums:
        np.add(sums.scatter, partial_sum.scatter, out=sums.scatter)


def _split_classes(codes: Array, class_count: int, range_count: int) -> list[tuple[tuple[int, int], int]]:
    """Split the classes into up to `range_count` ranges with similar row counts in `codes`.

    Return ((start, stop), row count) pairs, in descending order of row count.
    """
    if range_count == 1:
        return [((0, class_count), len(codes))]
    cumulative_counts = np.concatenate([[0], np.bincount(codes, minlength=class_count).cumsum()])
    targets = np.linspace(0, len(codes), range_count + 1)[1:-1, None]
    edges = sorted({0, class_count, *np.abs(cumulative_counts - targets).argmin(axis=1).tolist()})
    ranges = zip(itertools.pairwise(edges), np.diff(cumulative_counts[edges]).tolist(), strict=True)
    return sorted(ranges, key=lambda entry: -entry[1])


def _add_class_range(
    sums: RunningMoments,
    X: Matrix,
    codes: Array,
    weights: Array,
    class_range: tuple[int, int],
    row_count: int,
    cycles_per_row: int,
    advance: ProgressCallback,
    uses_float32: bool = False,
) -> Iterator[None]:
    """Add the `row_count` rows of `X` whose code is in `class_range` to `sums`. Yield after each short kernel call."""
    n, d = X.shape
    low, high = class_range
    matrix_count = len(sums.scatter)
    array, displacements = get_kernel_operands(X)
    integer_path = _select_integer_path(sums, X, weights)
    kernel, allocate_scratch = integer_path or (get_moments_kernel(array.dtype), allocate_moments_scratch)

    max_batch_size = _UINT8_BATCH_ROW_COUNT if integer_path else 128 if d < 256 or uses_float32 else 256
    if _is_diagonal(sums):
        max_batch_size = _DIAGONAL_BATCH_ROW_COUNT
    batch_size = max(1, min(row_count, max_batch_size, (4 << 20) // d))
    step = max(MAX_KERNEL_CALL_CYCLES // (cycles_per_row + 1), batch_size) * max(n, 1) // max(row_count, 1)
    rows_per_class = 2 * batch_size if matrix_count > 1 or integer_path else 16
    window_size = max(_SORT_WINDOW_BYTES // (8 * d), rows_per_class * len(sums.weight_sums), batch_size)
    row_order = np.empty(min(window_size, n, step), np.int32)
    class_starts = np.empty(high - low + 1, np.int64)
    scratch = (
        allocate_moments_scratch(d, batch_size, uses_float32=True) if uses_float32 else allocate_scratch(d, batch_size)
    )
    if matrix_count < 2:
        updated_matrices = np.arange(matrix_count)
    elif n > matrix_count:
        updated_matrices = np.arange(low, high)
    else:
        updated_matrices = np.unique(codes[(codes >= low) & (codes < high)]).astype(np.int64)

    for start in range(0, n, step):
        span = slice(start, start + step)
        kernel(
            array[span],
            displacements,
            codes[span],
            weights[span],
            class_range,
            sums,
            updated_matrices if span.stop >= n else _NO_INDICES,  # the last call makes these symmetric
            row_order,
            class_starts,
            scratch,
            batch_size,
        )
        advance(row_count * min(span.stop, n) // n - row_count * start // n)
        yield
