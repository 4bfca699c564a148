"""Scoring rows with missing values (NaN). Rows with many are sorted by missing pattern, to share a factorization."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.cpu import scheduler
from fastgd.backends.cpu.scorer import Scorer, to_c_order
from fastgd.backends.cpu.scorer import find_incomplete_rows as find_incomplete_rows
from fastgd.backends.threads import MAX_KERNEL_CALL_CYCLES
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.kernels.score.conditioning import allocate_conditioning_scratch, get_imputation_kernel, get_marginal_kernel
from fastgd.kernels.score.marginalization import get_correction_kernel, get_filling_kernel
from fastgd.scoring.missing_values import (
    MAX_CANCELLATION,
    MISSING_COUNT_LIMIT,
    MarginalDistances,
    MissingValueQuery,
    PrecisionArrays,
)
from fastgd.scoring.queries import Query
from fastgd.validation.columns import Matrix
from fastgd.validation.dtypes import FLOAT64
from fastgd.validation.rows import MissingValueError, Rows, check_finite, to_rows
from fastgd.validation.sparse import SparseReader

_PROBE_ROW_COUNT = 256  # leading rows that are checked for NaN before scoring
_MIN_CYCLES_PER_MISSING_VALUE = 300
_MIN_CYCLES_PER_CHUNK = 8_000_000  # each chunk's incomplete rows hold the GIL for about 300,000
_MIN_SORTED_MISSING_COUNT = 3  # per row; with fewer, sorting costs more than the factorizations that it saves


def run_query(query: Query, rows: Rows, n_jobs: int | None, verbose: bool = False) -> Array:
    """Return the outputs of `query` for `rows`, which may contain NaN if it is a `MissingValueQuery`."""
    if not isinstance(query, MissingValueQuery):
        return scheduler.run_query(query, rows, n_jobs, verbose)
    if rows.dtype.kind != "f" or (isinstance(rows.read, SparseReader) and not rows.read.has_nan):
        return scheduler.run_query(query.complete_query, rows, n_jobs, verbose)
    dtype = query.get_output_dtype(rows.dtype)
    return scheduler.run_evaluator(_build_evaluator(query, rows), query, rows, dtype, n_jobs, verbose)


def run_array_query(query: MissingValueQuery, X: Array, n_jobs: int | None, verbose: bool = False) -> Array:
    """Return the outputs of `query` for a kernel-ready `X` (n, d), which may contain NaN.

    An `X` with no NaN and at most `_PROBE_ROW_COUNT` rows skips the conversion to `Rows`.
    """
    if len(X) <= _PROBE_ROW_COUNT and not math.isnan(X.max()):
        return scheduler.run_array_query(query.complete_query, X, n_jobs, verbose)
    return run_query(query, to_rows(X), n_jobs, verbose)


def _build_evaluator(query: MissingValueQuery, rows: Rows) -> scheduler.ChunkEvaluator:
    """Return an evaluator that scores the complete rows of a chunk, and then the others while they are in cache."""
    evaluator = scheduler.build_evaluator(query.complete_query, rows)
    score_function = query.score_queries[0].score_function
    probe_mask = np.isnan(rows.read(0, min(len(rows), _PROBE_ROW_COUNT)))
    missing_per_row = int(np.count_nonzero(probe_mask)) / len(probe_mask)
    write_complete_rows: Callable[[Matrix, Array], tuple[Array, Array]]
    if isinstance(evaluator.write_outputs, Scorer):  # its kernel flags NaN, so the rows need no scan
        write_complete_rows = evaluator.write_outputs.write_complete_rows
    else:
        placeholder = score_function.center if score_function.means is None else score_function.means[0]
        write_complete_rows = _ScanningWriter(evaluator.write_outputs, placeholder, has_seen_nan=missing_per_row > 0)
    elements_per_row = rows.shape[1] + score_function.output_count

    @limit_blas_threads
    def write_incomplete_rows(row_indices: Array, X: Array, out: Array) -> None:
        for span in iterate_chunks(len(X), elements_per_row, ChunkBudget.L2_CACHE):
            batch = X[span]
            if np.isinf(batch).any():
                check_finite(np.where(np.isnan(batch), 0, batch))
            out[row_indices[span]] = query.evaluate_incomplete(np.ascontiguousarray(batch, FLOAT64))

    def write_outputs(chunk: Matrix, out: Array) -> None:
        row_indices, X = write_complete_rows(chunk, out)
        if row_indices.size:
            write_incomplete_rows(row_indices, X, out)

    cycles_per_missing_value = 4 * evaluator.cycles_per_row + _MIN_CYCLES_PER_MISSING_VALUE
    cycles_per_row = evaluator.cycles_per_row + int(missing_per_row * cycles_per_missing_value)
    return evaluator._replace(
        write_outputs=write_outputs,
        cycles_per_row=cycles_per_row,
        block_row_count=max(evaluator.block_row_count, _MIN_CYCLES_PER_CHUNK // cycles_per_row),
        temporaries_per_row=evaluator.temporaries_per_row + int(min(missing_per_row, 1) * rows.shape[1]),
    )


@dataclass
class _ScanningWriter:
    """`Scorer.write_complete_rows` for any `write_outputs`, which gets `placeholder` for each row with NaN."""

    write_outputs: Callable[[Matrix, Array], None]
    placeholder: Array
    has_seen_nan: bool  # until then, chunks are not scanned

    def __call__(self, chunk: Matrix, out: Array) -> tuple[Array, Array]:
        if not self.has_seen_nan:
            with contextlib.suppress(MissingValueError):
                self.write_outputs(chunk, out)
                return np.empty(0, np.int64), np.empty((0, chunk.shape[1]))
            self.has_seen_nan = True
        row_indices = []
        batches = []
        for span in iterate_chunks(len(chunk), chunk.shape[1], ChunkBudget.L3_CACHE):
            X = chunk[span].copy() if isinstance(chunk, np.ndarray) else to_c_order(chunk[span])
            indices = find_incomplete_rows(X).nonzero()[0]
            row_indices.append(span.start + indices)
            batches.append(X[indices])
            X[indices] = self.placeholder
            self.write_outputs(X, out[span])
        return np.concatenate(row_indices), np.concatenate(batches)


def sort_by_missing_pattern(missing_mask: Array) -> tuple[Array, Array]:
    """Return the (n,) permutation that groups equal rows of `missing_mask` (n, d), and each group's start index."""
    keys = np.ascontiguousarray(np.packbits(missing_mask, axis=1))
    keys = keys.view(f"V{keys.shape[1]}")[:, 0]
    order = keys.argsort(kind="stable")
    return order, np.flatnonzero(np.r_[True, keys[order[1:]] != keys[order[:-1]]])


def compute_marginal_distances(X: Array, query: Query, gaussians: PrecisionArrays) -> MarginalDistances:
    """Return the outputs of `query` over the observed columns of the float64 rows `X` (n, d).

    `query` gives the squared distances to the leading means of `gaussians`, up to a term that they share. It is
    evaluated with the missing values filled in, and then corrected. A row with `MISSING_COUNT_LIMIT` or more missing
    values, or whose correction cancels too much, is computed from the precision matrices alone.
    """
    n, d = X.shape
    limit = min(MISSING_COUNT_LIMIT, d)  # a row with no observed value needs exact zeros
    filled = np.empty((n, d))
    missing_columns = np.empty((n, limit), np.int64)
    missing_counts = np.empty(n, np.int64)
    fill_values = query.score_queries[0].score_function.center
    get_filling_kernel()(np.ascontiguousarray(X), fill_values, filled, missing_columns, missing_counts)

    distances = scheduler.run_array_query(query, filled, n_jobs=1)
    log_determinants = np.empty((n, len(gaussians.precisions)))
    is_inaccurate = np.empty(n, bool)
    scratch = np.empty((limit, limit)), np.empty((limit + 1, distances.shape[1] // len(gaussians.precisions)))
    order = np.arange(n)
    if missing_counts.sum() > _MIN_SORTED_MISSING_COUNT * n:  # this key groups whole blocks of missing columns
        order = np.lexsort((missing_counts, missing_columns[:, 0]))
    model = gaussians.precisions, gaussians.centers, gaussians.mean_gradients, MAX_CANCELLATION
    inputs = filled, missing_columns, missing_counts, order, *model
    get_correction_kernel()(*inputs, distances, log_determinants, is_inaccurate, *scratch)
    if (indices := is_inaccurate.nonzero()[0]).size:
        recomputed, log_determinants[indices] = _compute_distances_by_pattern(X[indices], gaussians)
        distances[indices] = recomputed[:, : distances.shape[1]]
    return MarginalDistances(distances, log_determinants, missing_counts)


def _compute_distances_by_pattern(X: Array, gaussians: PrecisionArrays) -> tuple[Array, Array]:
    """Return the `distances` and `log_determinants` of `MarginalDistances` for `X` (n, d) and all of `gaussians`."""
    precisions, centers, means, mean_gradients = gaussians
    precision_times_means = np.ascontiguousarray(mean_gradients.T)
    n, d = X.shape
    missing_mask = np.isnan(X)
    order = sort_by_missing_pattern(missing_mask)[0]
    max_missing = int(missing_mask.sum(axis=1).max())
    X = np.ascontiguousarray(X[order])
    distances = np.empty((n, len(means)))
    log_determinants = np.empty((n, len(precisions)))
    scratch = allocate_conditioning_scratch(d, max_missing)
    cycles_per_row = precisions.size + len(precisions) * max_missing**3 + len(means) * max_missing**2 + means.size
    for span in iterate_chunks(n, cycles_per_row, MAX_KERNEL_CALL_CYCLES):
        get_marginal_kernel()(
            X[span],
            precisions,
            centers,
            means,
            precision_times_means,
            distances[span],
            log_determinants[span],
            *scratch,
        )
    inverse_order = order.argsort()
    return distances[inverse_order], log_determinants[inverse_order]


def impute_conditional_means(residuals: Array, precision: Array, weights: Array) -> Array:
    """Replace NaN in `residuals` (n, d) by the conditional means under `precision` (d, d), in place.

    Return the (d, d) sum of the conditional covariances, weighted by `weights` (n,).
    Each nonzero entry of `weights` costs a matrix inverse, so one row should hold its pattern's total weight.
    """
    d = len(precision)
    max_missing = int(np.isnan(residuals).sum(axis=1).max(initial=0))
    covariance_sum = np.zeros((d, d))
    scratch = allocate_conditioning_scratch(d, max_missing)
    for span in iterate_chunks(len(residuals), d + max_missing * d + max_missing**3, MAX_KERNEL_CALL_CYCLES):
        get_imputation_kernel()(residuals[span], precision, weights[span], covariance_sum, *scratch)
    return covariance_sum
