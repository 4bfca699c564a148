"""Row hashes and sort keys of a large table, on all allowed threads. Chunks depend only on the table's shape."""

from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.threads import allowed_jobs, get_thread_count, map_threads
from fastgd.chunking import iterate_chunks
from fastgd.kernels.fit import row_keys
from fastgd.kernels.fit.hashing import get_hash_kernel
from fastgd.validation.dtypes import FLOAT64
from fastgd.validation.rows import Rows

_CHUNK_ELEMENT_COUNT = 1 << 18


def sum_mixed_words(table: Rows, multipliers: Array) -> Array:
    """Return an (n,) uint64 hash of each row of `table`: its bit-mixed float64 values dotted with `multipliers`."""
    kernel = get_hash_kernel(table.dtype)
    sums = np.empty(len(table), np.uint64)
    _map_chunks(lambda span, chunk: kernel(chunk, multipliers, sums[span]), table, table.dtype)
    return sums


def compute_column_bounds(table: Rows, weights: Array) -> tuple[Array, Array]:
    """Return the (d,) column minima and maxima of `table` over the rows with positive `weights`, ignoring NaN."""
    dtype = _get_float_dtype(table)

    def bound_chunk(span: slice, chunk: Array) -> Array:
        bounds = np.repeat([[np.inf], [-np.inf]], table.shape[1], axis=1)
        row_keys.get_bounds_kernel(dtype)(chunk, weights[span], *bounds)
        return bounds

    chunk_bounds = np.array(_map_chunks(bound_chunk, table, dtype))
    return chunk_bounds[:, 0].min(axis=0), chunk_bounds[:, 1].max(axis=0)


def compute_column_signatures(table: Rows, weights: Array, offsets: Array, minima: Array, slopes: Array) -> Array:
    """Return the (d,) sum of weights[i] * sqrt(x @ slopes + offsets[i]) * x over the rows x of `table - minima`."""
    dtype = _get_float_dtype(table)

    def sum_chunk(span: slice, chunk: Array) -> Array:
        sums = np.zeros(table.shape[1])
        row_keys.get_signature_kernel(dtype)(chunk, weights[span], offsets[span], minima, slopes, sums)
        return sums

    return np.asarray(np.sum(_map_chunks(sum_chunk, table, dtype), axis=0))


def project_shifted_rows(table: Rows, minima: Array, direction: Array) -> Array:
    """Return the (n,) products of `direction` with the rows of `table - minima`, in which NaN counts as 0."""
    dtype = _get_float_dtype(table)
    kernel = row_keys.get_projection_kernel(dtype)
    projections = np.empty(len(table))
    _map_chunks(lambda span, chunk: kernel(chunk, minima, direction, projections[span]), table, dtype)
    return projections


def _get_float_dtype(table: Rows) -> np.dtype:
    return table.dtype if table.dtype.kind == "f" else FLOAT64


def _map_chunks[Result](function: Callable[[slice, Array], Result], table: Rows, dtype: np.dtype) -> list[Result]:
    """Return `function(span, chunk)` for each span of rows, where `chunk` holds them as `dtype` in C order."""
    return map_threads(
        lambda span: function(span, np.ascontiguousarray(table.read(span.start, span.stop), dtype)),
        iterate_chunks(*table.shape, _CHUNK_ELEMENT_COUNT),
        get_thread_count(allowed_jobs.get()),
    )
