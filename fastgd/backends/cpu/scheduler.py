"""Evaluating a query on several threads. A row's output does not depend on how the rows are chunked."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array, allocate_aligned
from fastgd.backends.cpu.cost_model import Stage, estimate_cycles
from fastgd.backends.cpu.fast_paths import FAST_PATHS, select_fast_path, select_ranker, select_scorer
from fastgd.backends.cpu.nearest_class import NearestClassScorer
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer
from fastgd.backends.cpu.sparse_projection import ProjectedJob, read_most_extreme_row
from fastgd.backends.cpu.tail_probabilities import CYCLES_PER_P_VALUE, convert_to_p_values
from fastgd.backends.progress import track_progress
from fastgd.backends.threads import MAX_KERNEL_CALL_CYCLES, MIN_CYCLES_PER_THREAD, get_thread_count, map_threads
from fastgd.caching import weak_memoize
from fastgd.chunking import ChunkBudget
from fastgd.kernels.compiler.processor import TILE
from fastgd.scoring.queries import ChainedQuery, PValueQuery, Query, ScoreQuery, SumQuery, TopKQuery
from fastgd.validation.columns import Matrix
from fastgd.validation.dtypes import FLOAT32, FLOAT64
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.labels import find_unused_label
from fastgd.validation.memory import check_memory
from fastgd.validation.rows import Rows, to_rows
from fastgd.validation.sparse import SparseReader

_HUGE_PAGE_BYTES = 2 << 20
_MIN_COPIED_ROW_COUNT = 4096  # slicing a data frame has a high fixed cost for each column
_CYCLES_PER_COPIED_VALUE = 2
_SMALL_CALL = FAST_PATHS["small_call"]


class ChunkEvaluator(NamedTuple):
    """A function that writes a chunk's outputs, and the per-row costs and block size that determine the chunk size."""

    write_outputs: Callable[[Matrix, Array], None]
    cycles_per_row: int
    block_row_count: int  # a chunk with fewer rows runs below full speed
    temporaries_per_row: int


def run_array_query(query: Query, X: Array, n_jobs: int | None, verbose: bool = False) -> Array:
    """Return the outputs of `query` for a kernel-ready `X` (n, d), by the "small_call" fast path where it applies."""
    if not verbose and _SMALL_CALL.supports(query):
        scorer = _SMALL_CALL.build(query, X.dtype)
        if _SMALL_CALL.estimate_cost(scorer, len(X)) <= 1.0:
            out = np.empty((len(X), *query.shape), query.get_output_dtype(X.dtype))
            scorer(X, out)
            return out
    return run_query(query, to_rows(X), n_jobs, verbose)


def run_query(query: Query, rows: Rows, n_jobs: int | None, verbose: bool = False) -> Array:
    """Return the outputs of `query`, with the leading shape and the mask of `rows`."""
    dtype = query.get_output_dtype(rows.dtype)
    if job := select_fast_path(Stage.INPUT, query, rows):
        with contextlib.suppress(ValueError, FloatingPointError):
            return run_evaluator(_build_projected_evaluator(job, dtype), query, job.rows, dtype, n_jobs, verbose)
        # Only a dense row gives the error that names the input's column or magnitude.
        assert isinstance(rows.read, SparseReader)
        run_query(query, to_rows(read_most_extreme_row(rows.read)), n_jobs)
    return run_evaluator(build_evaluator(query, rows), query, rows, dtype, n_jobs, verbose)


def run_evaluator(
    evaluator: ChunkEvaluator, query: Query, rows: Rows, dtype: np.dtype, n_jobs: int | None, verbose: bool
) -> Array:
    """Return the outputs of `query` in `dtype`, which `evaluator` computes for each chunk of `rows`."""
    n = len(rows)
    read_mask = rows.read_mask
    shape = (n, *query.shape)
    check_memory(shape, "Results", "Pass fewer rows in each call, or pass a Dask array.", 1, dtype.itemsize)
    out = _allocate_output(shape, dtype)
    fill_value = None if read_mask is None else _get_fill_value(query)
    mask = np.zeros(0 if read_mask is None else shape, bool)
    max_threads = max(1, n * evaluator.cycles_per_row // MIN_CYCLES_PER_THREAD)
    if max_threads > 1:
        max_threads = min(max_threads, get_thread_count(n_jobs))

    with track_progress(verbose, n) as advance, name_error_columns(rows.names):

        def evaluate_span(span: slice) -> None:
            row_mask = None if read_mask is None else read_mask(span.start, span.stop)
            if row_mask is None or not row_mask.any():
                evaluator.write_outputs(rows.get_view(span.start, span.stop), out[span])
            else:
                masked_indices = row_mask.nonzero()[0]
                _write_unmasked_outputs(evaluator, rows, span, row_mask, out[span])
                out[span][masked_indices] = np.zeros((), dtype) if fill_value is None else fill_value
                mask[span][masked_indices] = True
            advance(span.stop - span.start)

        map_threads(evaluate_span, _schedule_chunks(evaluator, rows, max_threads), max_threads)

    result = out if read_mask is None else np.ma.MaskedArray(out, mask, fill_value=fill_value)
    return result if rows.leading_shape is None else result.reshape(*rows.leading_shape, *query.shape)


@weak_memoize
def _get_fill_value(query: Query) -> Any:
    """Return the label for masked rows, or None if `query` has no labels or no value is unused."""
    return None if query.labels is None else find_unused_label(query.labels)


def _write_unmasked_outputs(evaluator: ChunkEvaluator, rows: Rows, span: slice, row_mask: Array, out: Array) -> None:
    """Write the outputs of `rows[span]` to `out`. Those of the rows in `row_mask` are undefined.

    The masked rows are scored too if that is faster than copying the others and their outputs.
    """
    masked_count = np.count_nonzero(row_mask)
    copy_cycles = (len(out) - masked_count) * (rows.shape[1] + out[:1].size) * _CYCLES_PER_COPIED_VALUE
    if isinstance(evaluator.write_outputs, Scorer) and masked_count * evaluator.cycles_per_row < copy_cycles:
        evaluator.write_outputs.write_unmasked_rows(rows.get_view(span.start, span.stop), out, row_mask)
    elif (indices := np.flatnonzero(~row_mask)).size:
        chunk = rows.read(span.start, span.stop)
        outputs = np.empty((indices.size, *out.shape[1:]), out.dtype)
        evaluator.write_outputs(chunk.take(indices, axis=0) if chunk.flags.c_contiguous else chunk[indices], outputs)
        out[indices] = outputs


def _allocate_output(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return an uninitialized array of `shape` and `dtype`.

    A float array of 8 or more huge pages is aligned to `_HUGE_PAGE_BYTES`, which saves a millisecond of page faults.
    """
    if dtype.kind != "f" or math.prod(shape) * dtype.itemsize < 8 * _HUGE_PAGE_BYTES:
        return np.empty(shape, dtype)
    return allocate_aligned(math.prod(shape), dtype, _HUGE_PAGE_BYTES).reshape(shape)


def build_evaluator(query: Query, rows: Rows) -> ChunkEvaluator:
    """Return the evaluator of `query` that is estimated to be fastest for dense chunks of `rows`."""
    if isinstance(query, SumQuery):
        return _build_sum_evaluator(query, rows)
    if isinstance(query, PValueQuery):
        return _build_p_value_evaluator(query, rows)
    if isinstance(query, ScoreQuery) and (plan := select_fast_path(Stage.QUERY, query)):
        nearest = NearestClassScorer(query, plan, select_scorer(plan.label_query, rows))
        return ChunkEvaluator(nearest, nearest.cycles_per_row, nearest.block_row_count, 3)
    if isinstance(query, ScoreQuery):
        scorer = select_scorer(query, rows)
        return ChunkEvaluator(scorer, scorer.cycles_per_row, scorer.block_row_count, 2)
    scorer = get_general_scorer(query.score_queries[0], rows.dtype)
    if isinstance(query, TopKQuery):
        ranker = select_ranker(query, rows)
        return ChunkEvaluator(ranker, scorer.cycles_per_row, scorer.block_row_count, query.count + 1)

    def write_outputs(chunk: Matrix, out: Array) -> None:
        out[...] = _evaluate_chunk(query, chunk, rows.dtype)

    temporaries_per_row = sum(math.prod(score_query.shape) for score_query in query.score_queries)
    if isinstance(query, ChainedQuery) and query.requires_float64:
        temporaries_per_row += rows.shape[1]
    return ChunkEvaluator(write_outputs, estimate_cycles(query), scorer.block_row_count, temporaries_per_row)


def _build_projected_evaluator(job: ProjectedJob, dtype: np.dtype) -> ChunkEvaluator:
    """Return an evaluator of `job` with outputs of `dtype`. It raises FloatingPointError if they overflow float32."""
    evaluator = build_evaluator(job.query, job.rows)
    evaluator = evaluator._replace(cycles_per_row=evaluator.cycles_per_row + job.cycles_per_row)
    if dtype == job.query.get_output_dtype(FLOAT64):
        return evaluator

    def write_rounded_outputs(chunk: Matrix, out: Array) -> None:
        float64_outputs = np.empty(out.shape)
        evaluator.write_outputs(chunk, float64_outputs)
        with np.errstate(over="raise", under="ignore"):
            out[...] = float64_outputs

    return evaluator._replace(write_outputs=write_rounded_outputs)


def _build_sum_evaluator(query: SumQuery, rows: Rows) -> ChunkEvaluator:
    """Return an evaluator that adds the terms of `query`, each of which selects its own fast path."""
    evaluators = [build_evaluator(term, rows) for term in query.terms]
    first = evaluators[0]

    def write_outputs(chunk: Matrix, out: Array) -> None:
        first.write_outputs(chunk, out)
        for term, evaluator in zip(query.terms[1:], evaluators[1:], strict=True):
            term_output = np.empty((len(out), *term.shape), out.dtype)
            evaluator.write_outputs(chunk, term_output)
            out += term_output

    cycles_per_row = sum(evaluator.cycles_per_row for evaluator in evaluators)
    temporaries_per_row = first.temporaries_per_row + sum(math.prod(term.shape) for term in query.terms[1:])
    return ChunkEvaluator(write_outputs, cycles_per_row, first.block_row_count, temporaries_per_row)


def _build_p_value_evaluator(query: PValueQuery, rows: Rows) -> ChunkEvaluator:
    """Return an evaluator that writes the distances of `query`, and converts them in place."""
    distances = build_evaluator(query.distances, rows)
    class_count = query.shape[0]

    def write_outputs(chunk: Matrix, out: Array) -> None:
        distances.write_outputs(chunk, out)
        convert_to_p_values(query, out)

    cycles_per_row = distances.cycles_per_row + CYCLES_PER_P_VALUE * class_count
    temporaries_per_row = distances.temporaries_per_row + class_count  # keeps the distances in the cache
    return ChunkEvaluator(write_outputs, cycles_per_row, distances.block_row_count, temporaries_per_row)


def _evaluate_chunk(query: Query, chunk: Matrix, input_dtype: np.dtype) -> Array:
    """Return the outputs of `query` for `chunk` (n, d), by the general path and on the calling thread."""
    if isinstance(query, SumQuery):
        return functools.reduce(operator.iadd, (_evaluate_chunk(term, chunk, input_dtype) for term in query.terms))
    if isinstance(query, ChainedQuery):
        if query.requires_float64 and input_dtype == FLOAT32:
            chunk = chunk[np.arange(len(chunk))].astype(FLOAT64)
            input_dtype = FLOAT64
        intermediate = _evaluate_chunk(query.first, chunk, input_dtype)
        return _evaluate_chunk(query.second, intermediate, intermediate.dtype)
    assert isinstance(query, ScoreQuery)
    out = np.empty((len(chunk), *query.shape), query.get_output_dtype(input_dtype))
    get_general_scorer(query, input_dtype)(chunk, out)
    return out


def _schedule_chunks(evaluator: ChunkEvaluator, rows: Rows, max_threads: int) -> list[slice]:
    """Return slices of `rows` in decreasing size, so that `max_threads` threads of unequal speed finish together."""
    n = len(rows)
    cycles = evaluator.cycles_per_row
    tile_size = TILE.get_lane_count(4)  # a whole number of tiles in either precision
    max_size = max(
        MAX_KERNEL_CALL_CYCLES // cycles, min(evaluator.block_row_count, 4 * MAX_KERNEL_CALL_CYCLES // cycles)
    )
    max_size = min(max_size, ChunkBudget.L3_CACHE // evaluator.temporaries_per_row)
    min_size = max(4 * MIN_CYCLES_PER_THREAD // cycles, evaluator.block_row_count)
    if rows.copied_element_count:
        min_size = max(min_size, min(_MIN_COPIED_ROW_COUNT, ChunkBudget.HOST_MEMORY // rows.copied_element_count))
        max_size = min(max_size, max(ChunkBudget.L3_CACHE // rows.copied_element_count, min_size))

    chunks: list[slice] = []
    start = 0
    while (remaining_count := n - start) > 0:
        idle_count = max_threads - len(chunks) % max_threads  # threads with no chunk in this round
        size = -(-remaining_count // idle_count)
        if remaining_count > 2 * idle_count * min_size and max_threads > 1:
            size = max(size * 2 // 3, min_size) if idle_count == max_threads else chunks[-1].stop - chunks[-1].start
        elif not chunks:  # the calling thread starts first, and should finish last so that it needs no wake-up
            size += MIN_CYCLES_PER_THREAD // (4 * cycles)
        size = max(1, -(-min(size, max_size) // tile_size)) * tile_size
        chunks.append(slice(start, min(start + size, n)))
        start += size
    return chunks
