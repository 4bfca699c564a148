"""Pooled moments of float32 rows, with the products in float32. The caller must check their effect on its results."""

from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.accumulation import accumulate_rows, allocate_sums
from fastgd.backends.cpu.cost_model import Stage
from fastgd.backends.cpu.fast_paths import select_fast_path
from fastgd.backends.progress import track_progress
from fastgd.backends.threads import allowed_jobs
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.kernels.fit.moments import RunningMoments
from fastgd.validation.rows import Rows

_MIN_MEAN_SQUARE = 1e-28  # smaller products can lose digits to underflow
_MIN_RESOLVED_MAGNITUDE = 1e-7  # the squared difference of two distinct float32 values this large does not underflow
_MAX_NEGLIGIBLE_FRACTION = 1e-21  # of the median standard deviation; a fit drops such a column


def prefers_float32_products(rows: Rows, class_count: int) -> bool:
    """Return whether the "float32_statistics" fast path applies to the pooled moments of the unweighted `rows`."""
    return select_fast_path(Stage.POOLED_FIT, rows, class_count) is not None


def sum_in_float32(
    rows: Rows, codes: Array, class_count: int, is_promising: Callable[[Array], bool], verbose: bool
) -> RunningMoments | None:
    """Return the pooled moments of `rows`, or None if a value is not finite, or a product overflows or underflows.

    Also return None, early, unless `is_promising` is true of the (d, d) scatter of the first 2 d + K rows.
    """
    n, d = rows.shape
    sums = allocate_sums(class_count, d, 1)
    head_count = min(n, 2 * d + class_count)
    chunk_budget = ChunkBudget.HOST_MEMORY if rows.copied_element_count else n
    with track_progress(verbose, n) as advance:

        def add_rows(start: int, stop: int) -> None:
            for span in iterate_chunks(stop - start, rows.copied_element_count, chunk_budget):
                X = rows.get_view(start + span.start, start + span.stop)
                accumulate_rows(sums, X, codes[start:][span], None, allowed_jobs.get(), advance, uses_float32=True)

        add_rows(0, head_count)
        if not (_is_in_range(sums) and is_promising(sums.scatter[0])):
            return None
        add_rows(head_count, n)
    return sums if _is_in_range(sums) else None


def _is_in_range(sums: RunningMoments) -> bool:
    """Return whether the pooled scatter of `sums` is finite, and no column that a fit retains has underflowed."""
    mean_squares = sums.scatter[0].diagonal() / sums.weight_sums.sum()
    if not np.isfinite(mean_squares).all():
        return False
    is_constant = (mean_squares == 0) & (sums.magnitudes > _MIN_RESOLVED_MAGNITUDE)
    is_negligible = sums.magnitudes <= _MAX_NEGLIGIBLE_FRACTION * np.sqrt(np.median(mean_squares))
    return bool(((mean_squares > _MIN_MEAN_SQUARE) | is_constant | is_negligible).all())
