"""The general path for top-k queries: all scores for one chunk of rows, then a partial sort."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.scorer import get_general_scorer, to_c_order
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.kernels.score.top_k import allocate_ranking_scratch, get_ranking_kernel
from fastgd.scoring.queries import TopKQuery
from fastgd.validation.columns import Matrix
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_result_dtype

_MAX_INSERTION_K = 64  # for a larger k, a full sort is faster than insertion


class Ranker:
    """A top-k query for one input dtype, with the call signature of `Scorer`."""

    def __init__(self, query: TopKQuery, input_dtype: np.dtype) -> None:
        self._query = query
        scorer = get_general_scorer(query.scores, input_dtype)
        # Rounding scores that need float64 to float32 would create ties.
        self._needs_float64 = input_dtype == FLOAT32 and scorer.working_dtype == FLOAT64
        self._scorer = get_general_scorer(query.scores, FLOAT64) if self._needs_float64 else scorer
        self.cycles_per_row = scorer.cycles_per_row

    def __call__(self, X: Matrix, out: Array) -> None:
        """Write the top k scores or labels for `X` (n, d) to `out` (n, k)."""
        query = self._query
        scorer = self._scorer
        tile_count = compute_chunk_size(query.scores.shape[0] * scorer.lane_count, ChunkBudget.L2_CACHE)
        chunk_size = min(len(X), max(scorer.block_tile_count, tile_count) * scorer.lane_count)
        buffer = np.empty((chunk_size, *query.scores.shape), get_result_dtype(scorer.input_dtype))
        for span in iterate_chunks(len(X), 1, chunk_size):
            scores = buffer[: span.stop - span.start]
            scorer(to_c_order(X[span]).astype(FLOAT64) if self._needs_float64 else X[span], scores)
            out[span] = query.select_outputs(scores, _find_top_indices(scores, query.count))


def _find_top_indices(scores: Array, k: int) -> Array:
    """Return the (n, k) column indices of the highest `scores` (n, K), in descending order. Ties keep their order."""
    if k > _MAX_INSERTION_K:
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]
    indices = np.empty((len(scores), k), np.int64)
    get_ranking_kernel(scores.dtype)(scores, indices, allocate_ranking_scratch(scores.shape[1], k, scores.dtype))
    return indices
