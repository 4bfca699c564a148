"""Leave-one-out posteriors for unregularized sample covariances, in chunks of rows."""

from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.scorer import get_general_scorer
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    get_thread_count,
    map_threads,
)
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.kernels.fit.downdate import DowndateTerms, downdate_deviances
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.dtypes import FLOAT64, get_result_dtype
from fastgd.validation.rows import Rows


def compute_downdated_posteriors(
    distance_query: ScoreQuery, offsets: Array, terms: tuple[Any, ...], rows: Rows, codes: Array
) -> tuple[Array, Array]:
    """Return the (n, K) leave-one-out posteriors, and the rows whose removal may reduce a covariance's rank.

    `terms` holds the first six fields of `DowndateTerms`, and `offsets` (K,) is added to the downdated deviances.
    """
    n, d = rows.shape
    class_count = len(offsets)
    downdate_terms = DowndateTerms._make([*terms[:6], terms[4].size > 0])
    input_dtype = FLOAT64 if rows.dtype.kind == "f" else rows.dtype  # the downdate amplifies float32 rounding error
    distance_scorer = get_general_scorer(distance_query, input_dtype)
    softmax_scorer = get_general_scorer(
        ScoreQuery(ScoreFunction.build_identity(class_count), offsets, OutputKind.PROBABILITIES), FLOAT64
    )
    posteriors = np.empty((n, class_count))
    unsafe_mask = np.empty(n, bool)

    def evaluate_span(span: slice) -> None:
        distances = posteriors[span]
        distance_scorer(rows.read(span.start, span.stop).astype(input_dtype, copy=False), distances)
        deviances = np.empty_like(distances)
        downdate_deviances(distances, codes[span], downdate_terms, deviances, unsafe_mask[span])
        softmax_scorer(deviances, posteriors[span])

    cycles = distance_scorer.cycles_per_row
    chunk_size = max(compute_chunk_size(2 * max(class_count, d), ChunkBudget.L2_CACHE), MIN_CYCLES_PER_THREAD // cycles)
    chunk_size = max(min(chunk_size, MAX_KERNEL_CALL_CYCLES // cycles), distance_scorer.block_row_count)
    map_threads(evaluate_span, iterate_chunks(n, 1, chunk_size), get_thread_count(allowed_jobs.get()))
    return posteriors.astype(get_result_dtype(rows.dtype), copy=False), unsafe_mask.nonzero()[0]
