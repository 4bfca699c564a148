"""Training rows in the layout of the E step's kernel."""

import math
from typing import Any

import numpy as np

from fastgd.arrays import Array, allocate_aligned
from fastgd.backends.threads import MIN_CYCLES_PER_THREAD, allowed_jobs, get_thread_count, map_threads
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.fit.row_tiles import RowTiles, get_tiling_kernel
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES
from fastgd.validation.dtypes import FLOAT32, FLOAT64
from fastgd.validation.magnitudes import check_magnitudes
from fastgd.validation.rows import check_finite

_MAX_LANE_COUNT = TILE.get_lane_count(4)  # segments are padded to whole tiles in either precision
_MIN_BOUNDED_COMPONENT_COUNT = 8  # for which the tiles' bounding boxes save more time than they take
_MAX_BOX_DIMENSION = 48
_CENTER_SAMPLE_SIZE = 16
_NO_BUFFER = np.empty(0)
_MAX_UNCENTERED_OFFSET = 2.0  # in units of a column's range
_MAX_FLOAT32_RADIUS = 1e12  # and its reciprocal is the minimum, so that squares neither overflow nor underflow


class TiledRows:
    """The rows of `X` (n, d) that have positive `weights` (n,), of which `load_tiles` makes a centered copy.

    `segment_starts` (S + 1,) splits the rows into segments, each of which starts a new tile. All their weights must
    then be positive.
    """

    def __init__(self, X: Array, weights: Array | None, segment_starts: Array | None = None) -> None:
        self.X = X
        self.dtype: np.dtype = FLOAT64
        self.plan: Any = None  # of the latest E step; it refers to `tiles`
        self.is_sorted_by_label = False
        self._tiles: RowTiles | None = None
        self._fits_float32 = True
        self._has_boxes = False
        self._is_validated = False
        self._buffer = _NO_BUFFER
        self.weight_sum = float(len(X) if weights is None else weights.sum())
        # The weights in the tiles are divided by it, to keep them in the range of float32.
        self.weight_scale = 1.0 if weights is None else 2.0 ** math.frexp(weights.max())[1]

        used_indices = np.arange(len(X)) if weights is None else weights.nonzero()[0]
        self.row_count = len(used_indices)
        self.center = _choose_center(X[used_indices[:: self.row_count // _CENTER_SAMPLE_SIZE + 1]])
        if segment_starts is None:
            padding = -self.row_count % _MAX_LANE_COUNT
            self.row_indices = np.concatenate([used_indices, used_indices[-1:].repeat(padding)])
            self.lane_starts = [0, len(self.row_indices)]
            is_padding: Any = slice(self.row_count, None)
        else:
            self.row_indices, self.lane_starts, is_padding = _pad_segments(segment_starts)
        self._weights = np.ones(len(self.row_indices), FLOAT32) if weights is None else weights[self.row_indices]
        self._weights /= self.weight_scale
        self._weights[is_padding] = 0
        self._labels = np.zeros(len(self.row_indices), FLOAT32)

    @property
    def tile_starts(self) -> list[int]:
        """The first tile of each segment, and then the tile count."""
        return [start // TILE.get_lane_count(self.dtype.itemsize) for start in self.lane_starts]

    def select_dtype(self, dtype: np.dtype) -> None:
        """Use tiles of `dtype` from now on, or of float64 if the rows turn out to exceed the range of float32."""
        if dtype != self.dtype and (self._fits_float32 or dtype == FLOAT64):
            self.dtype = dtype
            self._tiles = self.plan = None

    def load_tiles(self) -> RowTiles:
        """Return the tiles, which are copied on first use. Raise ValueError if a value is not finite or too large."""
        if self._tiles is not None:
            return self._tiles
        lane_count = TILE.get_lane_count(self.dtype.itemsize)
        d = self.X.shape[1]
        size = len(self.row_indices) * d
        if self._buffer.nbytes < size * self.dtype.itemsize:
            self._buffer = _NO_BUFFER  # frees the memory first
            # Rows that are not float32 need float64 tiles later, which then reuse the pages that are already mapped.
            dtype = np.promote_types(self.dtype, self.X.dtype)
            self._buffer = allocate_aligned(size, dtype, CACHE_LINE_BYTES)
        values = self._buffer.view(self.dtype)[:size].reshape(-1, d, lane_count)
        boxes = np.empty((len(values), d * self._has_boxes, 2), self.dtype)
        radii = self._copy_rows(values, boxes)
        if not self._is_validated:
            self._check_radii(radii)
            if self.dtype == FLOAT32 and not self._fits_float32:
                self.dtype = FLOAT64
                return self.load_tiles()
            self._is_validated = True
        weights = self._weights.astype(self.dtype, copy=False)
        self._labels = self._labels.astype(self.dtype, copy=False)
        shape = len(values), 1, lane_count
        self._tiles = RowTiles(values, weights.reshape(shape), self._labels.reshape(shape), boxes)
        return self._tiles

    def sort_by_label(self) -> None:
        """Sort the rows by the labels of the latest E step, so that the rows of a tile have similar deviances."""
        max_label = int(self._labels.max())
        has_many_labels = max_label >= _MIN_BOUNDED_COMPONENT_COUNT * (len(self.lane_starts) - 1)
        self._has_boxes = has_many_labels and self.X.shape[1] <= _MAX_BOX_DIMENSION
        keys = self._labels.astype(np.min_scalar_type(max_label))
        self._permute_rows(keys.argsort(kind="stable"))  # a radix sort
        self.is_sorted_by_label = True

    def sort_by_value(self) -> None:
        """Sort the rows of a single segment by a fixed projection, so that their original order has no effect."""
        with np.errstate(all="ignore"):
            keys = self.X @ np.cos(np.arange(self.X.shape[1]))
        self._permute_rows(keys[self.row_indices].argsort())
        self.is_sorted_by_label = False

    def get_labels(self) -> Array:
        """Return the (n,) component index of each row in the latest E step, with 0 for a row of zero weight."""
        labels = np.zeros(len(self.X), np.int64)
        labels[self.row_indices] = self._labels
        return labels

    def _permute_rows(self, order: Array) -> None:
        self.row_indices = self.row_indices[order]
        self._labels = self._labels[order]
        self._weights = self._weights[order]
        self._tiles = self.plan = None

    def _check_radii(self, radii: Array) -> None:
        """Record whether the (d,) `radii` from `_copy_rows` fit float32. In float64, raise if they are invalid."""
        if radii.max() < _MAX_FLOAT32_RADIUS and radii.min(where=radii > 0, initial=1) * _MAX_FLOAT32_RADIUS > 1:
            return
        self._fits_float32 = False
        if self.dtype == FLOAT64:
            if np.isnan(radii).any():
                for span in iterate_chunks(len(self.row_indices), len(radii), ChunkBudget.HOST_MEMORY):
                    check_finite(self.X[self.row_indices[span]])
            check_magnitudes(radii + np.abs(self.center), self.weight_sum)

    def _copy_rows(self, values: Array, boxes: Array) -> Array:
        """Fill `values` and `boxes`. Before validation, return each column's largest absolute value, or NaN."""
        kernel = get_tiling_kernel(self.X.dtype, self.dtype)
        tile_count, d, lane_count = values.shape
        is_exact = np.can_cast(self.X.dtype, self.dtype) or not self.center.any()
        rounded_center = self.center[: d * is_exact].astype(self.dtype)

        def copy_span(span: slice) -> Array:
            radii = allocate_aligned(d * lane_count * (not self._is_validated), self.dtype, CACHE_LINE_BYTES)
            radii = radii.reshape(1, len(radii) // lane_count, lane_count)
            radii.fill(0)
            flag = kernel(
                self.X, self.row_indices, self.center, rounded_center, values, boxes, radii, span.start, span.stop
            )
            return np.asarray(radii[0].max(axis=1) + flag)

        if values.size <= MIN_CYCLES_PER_THREAD:
            return copy_span(slice(0, tile_count))
        spans = iterate_chunks(tile_count, d * lane_count, max(MIN_CYCLES_PER_THREAD // 2, values.size >> 3))
        return np.asarray(np.max(map_threads(copy_span, spans, get_thread_count(allowed_jobs.get())), axis=0))


def _choose_center(sample: Array) -> Array:
    """Return the point of the range of `sample` (m, d) that is nearest zero, or zero in a column where that is near.

    Its subtraction increases no rounding error.
    """
    minimum = sample.min(axis=0).astype(FLOAT64)
    maximum = sample.max(axis=0)
    center = np.minimum(np.maximum(minimum, 0), maximum)
    with np.errstate(all="ignore"):  # the copy reports invalid values
        return np.where(np.abs(center) > _MAX_UNCENTERED_OFFSET * (maximum - minimum), center, 0)


def _pad_segments(segment_starts: Array) -> tuple[Array, list[int], Array]:
    """Return the row index of each lane, each segment's first lane, and the mask of the lanes that repeat a row."""
    lane_counts = -(-np.diff(segment_starts) // _MAX_LANE_COUNT) * _MAX_LANE_COUNT
    lane_starts = np.append(0, lane_counts.cumsum())
    row_indices = np.arange(lane_starts[-1]) + (segment_starts - lane_starts)[:-1].repeat(lane_counts)
    last_rows = (segment_starts[1:] - 1).repeat(lane_counts)
    return np.minimum(row_indices, last_rows), lane_starts.tolist(), row_indices > last_rows
