"""The E step for unlabeled rows, under the posteriors of any classifier."""

import functools
import operator
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch, linear_algebra
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.moments.accumulation import Moments
from fastgd.scoring.queries import Query
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.rows import to_rows

_MIN_POSTERIOR = 1e-3  # smaller ones are omitted


def compute_expected_moments(posterior_query: Query, X: Array, weights: Array | None, pooled: bool) -> Moments:
    """Return the moments of K classes, among which each row of `X` (n, d) is split by its `posterior_query` output.

    The row's entry in `weights` (n,) and its sample count are split in the same proportions. Posteriors are held for
    one chunk of rows at a time.
    """
    (class_count,) = posterior_query.shape
    threshold = min(_MIN_POSTERIOR, 0.5 / class_count)

    def compute_chunk_moments(span: slice) -> Moments:
        chunk = X[span]
        chunk_weights = np.ones(len(chunk)) if weights is None else np.ascontiguousarray(weights[span], np.float64)
        row_indices, codes, responsibilities, sample_counts = linear_algebra.sparsify_responsibilities(
            threshold,
            dispatch.run_internal_query(posterior_query, chunk),
            np.zeros(len(chunk), np.int64),
            chunk_weights,
            compute_sample_counts(chunk_weights),
            class_count,
        )
        moments = Moments.from_table(to_rows(chunk[row_indices]), codes, responsibilities, class_count, pooled)
        return replace(moments, sample_counts=sample_counts)

    spans = iterate_chunks(len(X), X.shape[1] + class_count, ChunkBudget.HOST_MEMORY // 2)
    return functools.reduce(operator.add, map(compute_chunk_moments, spans))
