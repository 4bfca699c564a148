"""The general path: one query evaluated for one chunk of rows, on the calling thread."""

from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import precision
from fastgd.backends.cpu.cost_model import estimate_cycles
from fastgd.backends.cpu.float32_screening import Margin
from fastgd.backends.cpu.packing import DIRECT_KERNEL, ProjectionJob, has_raw_labels, pack_query
from fastgd.caching import weak_memoize
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.kernels.compiler.compilation import get_unchecked_entry_point
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.score.epilogue import STATE_ROW_COUNT
from fastgd.kernels.score.evaluation import compute_scratch_depth, get_scoring_kernel
from fastgd.kernels.score.packed_model import PackedModel
from fastgd.kernels.score.panels import Panels
from fastgd.kernels.score.tile_loading import MAX_BLOCK_PREFETCH_COLUMNS
from fastgd.kernels.simd.lanes import TILE_ROW_BYTES, compute_scratch_size
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.validation.columns import Matrix, get_kernel_operands
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_result_dtype

_L1_BYTES = 16 << 10  # the part of each cache that a block of tiles may occupy
_L2_BYTES = 256 << 10
_MAX_SCRATCH_BYTES = 4 << 20
_DIRECT_COLUMN_TILE_COUNT = 48
_NO_VALUES = {type_code: np.empty((0, 0), type_code) for type_code in "fd"}
_NO_LABELS = np.empty(0, np.int64)


class Scorer:
    """A query packed for one input dtype. Calls change no state that affects outputs, so threads may share it."""

    def __init__(
        self, query: ScoreQuery, input_dtype: np.dtype, working_dtype: np.dtype, margin: Margin | None = None
    ) -> None:
        # A copy: this scorer is cached for the original's lifetime, and must not extend it.
        self.query = query.replace_fields()
        self.input_dtype = input_dtype
        self.working_dtype = working_dtype
        self.cycles_per_row = estimate_cycles(query) * working_dtype.itemsize // 8
        self.packed_model = model = pack_query(query, input_dtype, working_dtype, margin)
        self.lane_count = TILE.get_lane_count(working_dtype.itemsize)
        self._models_by_order: dict[bool, PackedModel] = {}  # by whether the input is row-major
        self._kernel = get_scoring_kernel(input_dtype, working_dtype)
        self._checked_model: PackedModel | None = None  # the last that passed Numba's type check
        self._no_values = _NO_VALUES[get_result_dtype(input_dtype).char]
        self._tile_depth = compute_scratch_depth(model)
        self._has_raw_labels = query.labels is not None and has_raw_labels(query.labels)

        if model.projection.weights.nbytes + model.factors.weights.nbytes < _L2_BYTES // 2:
            self.block_tile_count = _L1_BYTES // (TILE_ROW_BYTES * self._tile_depth) or 1
        else:  # a large model is read from memory once for each block
            self.block_tile_count = self.max_block_tile_count

    @property
    def max_block_tile_count(self) -> int:
        """The maximum number of tiles in a block, as limited by `_L2_BYTES` and `_MAX_SCRATCH_BYTES`, from 1 to 64."""
        cached_tile_count = max(3, _L2_BYTES // (TILE_ROW_BYTES * self.packed_model.center.size))
        return min(cached_tile_count, 64, _MAX_SCRATCH_BYTES // (TILE_ROW_BYTES * self._tile_depth)) or 1

    @property
    def block_row_count(self) -> int:
        return self.block_tile_count * self.lane_count

    def __call__(self, X: Matrix, out: Array) -> None:
        """Write the outputs for `X` (n, d) to `out` (n, *query.shape)."""
        if (flagged := self._write_unflagged_rows(X, out)) is not None:
            self._resolve_flagged_rows(X, out, flagged)

    def write_complete_rows(self, X: Matrix, out: Array) -> tuple[Array, Array]:
        """Write the outputs for the rows of `X` without NaN to `out`. Return the other rows' indices and values."""
        flagged = self._write_unflagged_rows(X, out)
        if flagged is None:
            return _NO_LABELS, self._no_values
        batch = X[flagged]
        is_incomplete = find_incomplete_rows(batch)
        if is_incomplete.all():
            return flagged, batch
        self._resolve_flagged_rows(X, out, flagged[~is_incomplete])
        return flagged[is_incomplete], batch[is_incomplete]

    def write_unmasked_rows(self, X: Matrix, out: Array, row_mask: Array) -> None:
        """Write the outputs for `X` to `out`. Rows in `row_mask` (n,) may hold anything, and get undefined outputs."""
        flagged = self._write_unflagged_rows(X, out)
        if flagged is not None and (flagged := flagged[~row_mask[flagged]]).size:
            self._resolve_flagged_rows(X, out, flagged)

    def _write_unflagged_rows(self, X: Matrix, out: Array) -> Array | None:
        """Run the kernel once, and return the indices of the rows that are not finite or need higher precision."""
        flagged = np.empty(len(X), np.int64)
        labels = self.query.labels
        if labels is None:
            flagged_count = self.run_kernel(X, out if out.ndim == 2 else out[:, None], _NO_LABELS, flagged)
        elif self._has_raw_labels:
            flagged_count = self.run_kernel(X, self._no_values, out.view(np.int64), flagged)
        else:
            codes = np.empty(len(X), np.int64)
            flagged_count = self.run_kernel(X, self._no_values, codes, flagged)
            labels.take(codes, out=out, mode="clip")
        return flagged[:flagged_count] if flagged_count else None

    def run_kernel(self, X: Matrix, values: Array, labels: Array, flagged: Array) -> int:
        """Write the outputs for `X` (n, d) to `values` or `labels`, and return the number of flagged rows.

        `flagged` receives the indices of the rows that need higher precision.
        """
        model = self.packed_model
        array, displacements = get_kernel_operands(X)
        row_stride, column_stride = array.strides
        is_row_major = column_stride == array.itemsize
        if model.projection.group_count and (is_row_major or row_stride == array.itemsize):
            model = self._models_by_order.get(is_row_major) or self._select_model(is_row_major)
        if is_row_major or model is self.packed_model or not len(X) % self.lane_count:
            return self._call_kernel(array, displacements, model, values, labels, flagged)

        split = len(X) - len(X) % self.lane_count  # the direct kernel reads columns only in whole tiles
        head_count = self._call_kernel(array[:split], displacements, model, values, labels, flagged) if split else 0
        tail_count = self._call_kernel(
            array[split:], displacements, self.packed_model, values[split:], labels[split:], flagged[head_count:]
        )
        flagged[head_count : head_count + tail_count] += split
        return head_count + tail_count

    def compute_deviances(self, X: Matrix, factors: Panels) -> Array:
        """Return the (n, K) Gaussian deviances of `X` under `factors`, per component, with no precision check."""
        component_count = self.query.score_function.output_count
        model = self.packed_model._replace(
            factors=factors,
            output_kind=int(OutputKind.DEVIANCES),
            output_scale=1.0,
            student_df=np.inf,
            segment_starts=np.arange(component_count + 1),
        )
        deviances = np.empty((len(X), component_count), self._no_values.dtype)
        self._call_kernel(*get_kernel_operands(X), model, deviances, _NO_LABELS, np.empty(len(X), np.int64))
        return deviances

    def _select_model(self, is_row_major: bool) -> PackedModel:
        """Return and cache the packed model for the memory order `is_row_major`, using `DIRECT_KERNEL` if faster."""
        job = ProjectionJob(
            self.packed_model, self.query.score_function, self.input_dtype, self.working_dtype, is_row_major
        )
        model = DIRECT_KERNEL.build(job) if DIRECT_KERNEL.is_faster(job) else self.packed_model
        return self._models_by_order.setdefault(is_row_major, model)

    def _call_kernel(
        self, X: Array, displacements: Array, model: PackedModel, values: Array, labels: Array, flagged: Array
    ) -> int:
        block_tile_count = self.block_tile_count
        if X.strides[0] == X.itemsize and not 0 < model.center.size <= MAX_BLOCK_PREFETCH_COLUMNS:
            # Each column is read in runs of one block's length, so long blocks are faster.
            block_tile_count = self.max_block_tile_count if model.center.size else _DIRECT_COLUMN_TILE_COUNT
        if (tile_count := -(-len(X) // self.lane_count)) < block_tile_count:
            block_tile_count = tile_count
        depth = self._tile_depth if model is self.packed_model else compute_scratch_depth(model)
        dtype = self.working_dtype
        scratch = np.empty(compute_scratch_size(STATE_ROW_COUNT + block_tile_count * depth, dtype.itemsize), dtype)
        # Numba's type check would take a third of a small call, so only the arrays that vary are checked.
        has_expected_types = (
            X.dtype == self.input_dtype
            and values.dtype == self._no_values.dtype
            and values.flags.carray
            and labels.flags.carray
        )
        kernel = (
            get_unchecked_entry_point(self._kernel)
            if has_expected_types and model is self._checked_model
            else self._kernel
        )
        flagged_count: int = kernel(X, displacements, model, values, labels, flagged, scratch, block_tile_count)
        self._checked_model = model
        return flagged_count

    def _resolve_flagged_rows(self, X: Matrix, out: Array, row_indices: Array) -> None:
        """Recompute `out[row_indices]` in float64, or run `check_precision` if it is float64 with no margin already."""
        if self.working_dtype == FLOAT32 or self.packed_model.has_margin:
            recompute_rows(get_general_scorer(self.query, self.input_dtype, FLOAT64), X, out, row_indices)
            return
        distance_scorer = Scorer(ScoreQuery.from_score_function(self.query.score_function), FLOAT64, FLOAT64)
        for chunk in iterate_chunks(len(row_indices), self._tile_depth, ChunkBudget.L3_CACHE):
            batch = X[row_indices[chunk]]
            distances = distance_scorer.compute_deviances(batch.astype(FLOAT64), distance_scorer.packed_model.factors)
            precision.check_precision(self.query, batch, distances, self.input_dtype)


def recompute_rows(score_rows: Callable[[Matrix, Array], None], X: Matrix, out: Array, row_indices: Array) -> None:
    """Overwrite `out[row_indices]` with the output of `score_rows` on `X[row_indices]`, in batches."""
    for chunk in iterate_chunks(len(row_indices), X.shape[1] + out[:1].size, ChunkBudget.L3_CACHE):
        batch_indices = row_indices[chunk]
        batch_output = out[batch_indices]
        score_rows(X[batch_indices], batch_output)
        out[batch_indices] = batch_output


def find_incomplete_rows(X: Array) -> Array:
    """Return an (n,) mask of the rows of `X` (n, d) that contain NaN."""
    mask = np.zeros(len(X), bool)
    mask[np.flatnonzero(np.isnan(X)) // X.shape[1]] = True  # `any` along short rows is several times slower
    return mask


def to_c_order(X: Matrix) -> Array:
    """Return `X` as a C-contiguous array, copying only if necessary."""
    return np.ascontiguousarray(X if isinstance(X, np.ndarray) else X[np.arange(len(X))])


@weak_memoize
def get_general_scorer(query: ScoreQuery, input_dtype: np.dtype, working_dtype: np.dtype | None = None) -> Scorer:
    """Return the cached `Scorer` of `query` for `input_dtype`. `working_dtype` defaults to `select_working_dtype`."""
    return Scorer(query, input_dtype, working_dtype or precision.select_working_dtype(query, input_dtype))
