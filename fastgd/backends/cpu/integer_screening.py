"""Top-k labels by the integer screen. Rows whose ranking its error bound cannot prove take the general path."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.quantization import INT32, allocate_cache_aligned, get_integer_screen
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer, recompute_rows, to_c_order
from fastgd.backends.cpu.top_k import Ranker
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.kernels.compiler.processor import TILE, IntegerProduct
from fastgd.kernels.score.integer_screening import ScreeningWorkspace, get_screening_kernel
from fastgd.kernels.simd.integer_products import INTEGER_BLOCK_ROWS
from fastgd.scoring.queries import ScoreQuery, TopKQuery
from fastgd.validation.columns import Matrix, get_kernel_operands
from fastgd.validation.dtypes import FLOAT32

_BLOCK_ROW_COUNT = 48  # a multiple of HEIGHT
_MIN_PRODUCTS_PER_COPIED_ELEMENT = 256  # to amortize copying rows that are not contiguous


class QuantizedRanker:
    """A top-k label query whose scores satisfy `supports_integer_screen`, packed for one input dtype and `product`."""

    def __init__(self, query: TopKQuery, input_dtype: np.dtype, product: IntegerProduct = TILE.integer_product) -> None:
        self.query = query
        self.product = product
        self.screen = get_integer_screen(query.scores, input_dtype, product)
        self._input_dtype = input_dtype

    def __call__(self, X: Matrix, out: Array) -> None:
        """Write the top k labels for `X` (n, d) to `out` (n, k)."""
        rank_exactly = Ranker(self.query, self._input_dtype)
        if not self.supports_layout(X):
            rank_exactly(X, out)
            return
        codes = np.empty(out.shape, np.int64)
        flagged = np.empty(len(X), np.int64)
        flagged_count = self.run_kernel(X, codes, flagged)
        assert self.query.labels is not None
        self.query.labels.take(codes, out=out, mode="clip")
        recompute_rows(rank_exactly, X, out, flagged[:flagged_count])

    def supports_layout(self, X: Matrix) -> bool:
        """Return whether `X` is row-major, or multiply-adds per element reach `_MIN_PRODUCTS_PER_COPIED_ELEMENT`."""
        return (
            _is_row_major(X)
            or self.query.scores.score_function.multiply_add_count >= _MIN_PRODUCTS_PER_COPIED_ELEMENT * X.shape[1]
        )

    def run_kernel(self, X: Matrix, codes: Array, flagged: Array) -> int:
        """Write the top k class indices for `X` to `codes` (n, k), and return the number of flagged rows.

        `flagged` receives the indices of the rows whose ranking the error bound does not guarantee.
        """
        if _is_row_major(X):
            return self._call_kernel(X, codes, flagged)[0]
        flagged_count = 0
        chunk_size = compute_chunk_size(X.shape[1] * _BLOCK_ROW_COUNT, ChunkBudget.L2_CACHE) * _BLOCK_ROW_COUNT
        for span in iterate_chunks(len(X), 1, chunk_size):
            new_count = self._call_kernel(to_c_order(X[span]), codes[span], flagged[flagged_count:])[0]
            flagged[flagged_count : flagged_count + new_count] += span.start
            flagged_count += new_count
        return flagged_count

    def measure_screening_rates(self, sample: Array) -> tuple[float, float]:
        """Return the fraction of the rows of `sample` that are flagged, and the mean number of candidate classes."""
        n = len(sample)
        codes = np.empty((n, self.query.count), np.int64)
        flagged_count, candidate_count = self._call_kernel(to_c_order(sample), codes, np.empty(n, np.int64))
        return flagged_count / n, candidate_count / n

    def _call_kernel(self, X: Matrix, codes: Array, flagged: Array) -> tuple[int, int]:
        assert self.screen is not None
        output_count, d = self.screen.weights.shape
        retained_count = codes.shape[1] + 1
        row_count = min(_BLOCK_ROW_COUNT, len(X), ChunkBudget.HOST_MEMORY // output_count + 1)
        row_count = -(-row_count // INTEGER_BLOCK_ROWS) * INTEGER_BLOCK_ROWS
        workspace = ScreeningWorkspace(
            allocate_cache_aligned(FLOAT32, d),
            allocate_cache_aligned(INT32, row_count * d // self.product.integers_per_word),
            allocate_cache_aligned(INT32, row_count, output_count),
            np.empty((row_count, 3), FLOAT32),
            np.empty(retained_count, FLOAT32),
            np.empty(retained_count, np.int64),
            np.empty(self.screen.curvatures.size, np.int64),
            np.empty((self.screen.curvatures.size, 2), FLOAT32),
        )
        return get_screening_kernel(self._input_dtype)(X, self.screen, workspace, codes, flagged)


class QuantizedScorer(Scorer):
    """A `Scorer` for label queries, which runs a `QuantizedRanker` with k = 1."""

    def __init__(
        self,
        query: ScoreQuery,
        input_dtype: np.dtype,
        working_dtype: np.dtype,
        product: IntegerProduct = TILE.integer_product,
    ) -> None:
        super().__init__(query, input_dtype, working_dtype)
        self.ranker = QuantizedRanker(TopKQuery(self.query, 1, query.labels), input_dtype, product)
        self.cycles_per_row = int(self.cycles_per_row / product.speedup) + query.score_function.center.size

    def run_kernel(self, X: Matrix, values: Array, labels: Array, flagged: Array) -> int:
        if not self.ranker.supports_layout(X):
            return super().run_kernel(X, values, labels, flagged)
        flagged_count = self.ranker.run_kernel(X, labels[:, None], flagged)
        if not self.packed_model.labels_are_indices:
            labels[...] = self.packed_model.labels.take(labels, mode="clip")
        return flagged_count

    def _resolve_flagged_rows(self, X: Matrix, out: Array, row_indices: Array) -> None:
        recompute_rows(get_general_scorer(self.query, self.input_dtype), X, out, row_indices)


def _is_row_major(X: Matrix) -> bool:
    array = get_kernel_operands(X)[0]
    return array.strides[1] == array.itemsize
