"""Segmented scoring for EM: each segment of the rows is scored against only its own segment of the components."""

import itertools
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.scheduler import run_query
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer
from fastgd.backends.precision import select_working_dtype
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    get_thread_count,
    map_threads,
)
from fastgd.kernels.fit.responsibilities import get_responsibility_kernel
from fastgd.scoring.queries import ScoreQuery
from fastgd.validation.columns import Matrix
from fastgd.validation.dtypes import FLOAT32
from fastgd.validation.rows import to_rows


def run_segmented_query(
    query: ScoreQuery, component_starts: Array, X: Array, row_starts: Array, allow_float32: bool = False
) -> Array:
    """Return the outputs of `query` for `X` (n, d), scoring segment k of the rows with segment k of the components.

    Both `component_starts` and `row_starts` have shape (segments + 1,). Outputs are zero-padded to the longest
    segment of components. `allow_float32` permits float32 accuracy in a long job.
    """
    segments = list(zip(_to_slices(component_starts), _to_slices(row_starts), strict=True))
    component_counts = np.diff(component_starts)
    product_counts = (
        component_counts
        * np.diff(row_starts)
        * (query.score_function.multiply_add_count // query.score_function.output_count)
    )
    out = np.zeros((len(X), *(component_counts.max(),) * len(query.shape)), query.get_output_dtype(X.dtype))
    # Each segment amortizes its own packing, fast paths and threads.
    if product_counts.max() > 4 * MAX_KERNEL_CALL_CYCLES:
        for components, row_span in segments:
            outputs = _evaluate_centered_rows(_select_components(query, components), X[row_span], allow_float32)
            _copy_to_leading_columns(outputs, out[row_span])
        return out

    full_scorer = get_general_scorer(query, X.dtype)

    def evaluate_segment(segment: tuple[slice, slice]) -> None:
        components, row_span = segment
        scorer = _SegmentScorer(full_scorer, components)
        if out.shape[1:] == scorer.output_shape:
            scorer(X[row_span], out[row_span])
        else:
            outputs = np.empty((row_span.stop - row_span.start, *scorer.output_shape), out.dtype)
            scorer(X[row_span], outputs)
            _copy_to_leading_columns(outputs, out[row_span])

    max_threads = get_thread_count(allowed_jobs.get()) if product_counts.mean() > 2 * MIN_CYCLES_PER_THREAD else 1
    map_threads(evaluate_segment, segments, max_threads)
    return out


class _SegmentScorer(Scorer):
    """A copy of `full_scorer` that is restricted to the slice `components`, and shares its packed arrays."""

    def __init__(self, full_scorer: Scorer, components: slice) -> None:
        vars(self).update(vars(full_scorer))
        model = full_scorer.packed_model
        factors = model.factors
        component_count = components.stop - components.start
        if factors.group_count:
            factors = factors._replace(
                weights=factors.weights[components.start * factors.group_stride :],
                biases=factors.biases.reshape(factors.group_count, -1)[components].ravel(),
                group_count=component_count,
            )
        self.packed_model = model._replace(
            factors=factors,
            diagonal=model.diagonal[components],
            input_scale=model.input_scale[components],
            offsets=model.offsets[components],
            labels=model.labels[components],
            labels_are_indices=False,
            segment_starts=np.arange(component_count + 1),
        )
        self.output_shape = (component_count,) * len(full_scorer.query.shape)
        self._components = components
        self._models_by_order = dict.fromkeys((False, True), self.packed_model)  # never the direct kernel

    def _resolve_flagged_rows(self, X: Matrix, out: Array, row_indices: Array) -> None:
        out[row_indices] = run_query(_select_components(self.query, self._components), to_rows(X[row_indices]), 1)


def _evaluate_centered_rows(query: ScoreQuery, X: Array, allow_float32: bool) -> Array:
    """Return the outputs of `query` for `X`, centered first to reduce the rounding error if `allow_float32`."""
    center = query.score_function.center
    assert query.score_function.means is not None
    query = replace(
        query,
        score_function=replace(query.score_function, center=0 * center, means=query.score_function.means - center),
    )
    centered = X - center
    if allow_float32 and select_working_dtype(query, FLOAT32) == FLOAT32:
        centered = centered.astype(FLOAT32)
    return run_query(query, to_rows(centered), allowed_jobs.get())


def _to_slices(starts: Array) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def _select_components(query: ScoreQuery, components: slice) -> ScoreQuery:
    labels = None if query.labels is None else query.labels[components]
    return replace(
        query,
        score_function=query.score_function.select_means(components),
        offsets=query.offsets[components],
        labels=labels,
    )


def _copy_to_leading_columns(outputs: Array, out: Array) -> None:
    """Copy `outputs` to the leading columns of `out`, or to all of it if both are vectors."""
    out[(..., slice(outputs.shape[1])) if outputs.ndim > 1 else ...] = outputs


def sparsify_responsibilities(
    threshold: float, posteriors: Array, first_components: Array, weights: Array, sample_counts: Array, count: int
) -> tuple[Array, Array, Array, Array]:
    """Return the responsibilities above `threshold` as a sparse list, renormalized to sum to each row's weight.

    `posteriors` (n, M) is over the components that start at `first_components` (n,). The results are the row index,
    the component index and the weight of each entry, and the sum of `sample_counts` for each of `count` components.
    """
    posteriors = posteriors.astype(np.float64, copy=False)
    capacity = np.count_nonzero(posteriors > threshold) + 1  # the kernel writes one entry past the last
    row_indices = np.empty(capacity, np.int64)
    components = np.empty(capacity, np.int32)
    responsibilities = np.empty(capacity)
    totals = np.zeros(count)
    get_responsibility_kernel()(
        posteriors,
        first_components,
        weights,
        sample_counts,
        threshold,
        row_indices,
        components,
        responsibilities,
        totals,
    )
    return row_indices[:-1], components[:-1], responsibilities[:-1], totals
