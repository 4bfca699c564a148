"""Queries on sparse rows that begin with a projection, which is applied to the stored entries only.

Centering would fill the rows, so the projected center is subtracted instead. That cancels in a column whose center is
far from 0 relative to its range. Such a column is nonzero in nearly every row, and is centered explicitly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.cpu.quantization import allocate_cache_aligned
from fastgd.backends.precision import find_offset_columns
from fastgd.caching import weak_memoize
from fastgd.kernels.score.sparse_projection import get_coo_kernel, get_csc_kernel, get_csr_kernel, pad_output_count
from fastgd.scoring.projection import find_projected_query, get_input_projection, remove_projection
from fastgd.scoring.queries import Query
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon, get_result_dtype
from fastgd.validation.rows import Rows
from fastgd.validation.sparse import SparseReader

_MAX_SCATTERED_OUTPUT_COUNT = 24  # with more, converting to CSR costs less than updating the products in memory
_MAX_PRODUCTS_PER_ENTRY = 4  # limits the memory of the products of all rows to a few times that of the input
_MAX_SCATTERED_ENTRY_COUNT = 1 << 26  # in one kernel call, which cannot be interrupted


class _PackedProjection(NamedTuple):
    """The map from a row x to `(x - centers) @ weights + biases`, where only `offset_columns` have a center."""

    weights: Array  # (d, padded output count); an unused column has zeros, which still propagate NaN
    biases: Array  # (padded output count,)
    output_count: int
    offset_columns: Array
    centers: Array


class ProjectedJob(NamedTuple):
    """A `query` on projected float64 `rows`, which take `cycles_per_row` to read."""

    query: Query
    rows: Rows
    cycles_per_row: int


def supports_sparse_projection(query: Query, rows: Rows) -> bool:
    """Return whether `rows` are sparse, and `query` depends on them only through a projection."""
    return isinstance(rows.read, SparseReader) and find_projected_query(query) is not None


def estimate_sparse_cost(query: Query, rows: Rows) -> float:
    """Return the time to project the stored entries of `rows`, relative to densifying and then projecting them."""
    assert isinstance(rows.read, SparseReader)
    output_count = len(get_input_projection(query.score_queries[0].score_function))
    density = rows.read.matrix.nnz / (rows.shape[0] * rows.shape[1])
    # A dense product is about four times as fast, and densifying an element takes as long as 20 of its multiply-adds.
    return float(4 * density * output_count / (output_count + 20 + 40 * density))


def build_projected_job(query: Query, rows: Rows) -> ProjectedJob:
    """Return the remainder of `query` after its projection, and the sparse `rows` under that projection."""
    reader = rows.read
    assert isinstance(reader, SparseReader)
    projection = _pack_projection(query.score_queries[0].score_function)
    n = len(rows)
    padded_count = projection.weights.shape[1]
    cycles_per_row = 20 + padded_count
    if _prefers_scattering(reader.matrix, projection):
        read = _scatter_products(reader.matrix, projection)
    else:
        read = _build_csr_reader(reader.csr_matrix, projection)
        cycles_per_row += reader.matrix.nnz * (6 + padded_count) // (3 * n)
    shape = (n, projection.output_count)
    projected_rows = Rows(read, shape, FLOAT64, get_machine_epsilon(FLOAT64), padded_count)
    return ProjectedJob(_get_remainder_query(query), projected_rows, cycles_per_row)


def read_most_extreme_row(reader: SparseReader) -> Array:
    """Return the dense row, (1, d), with the first NaN of `reader`, or else with its largest stored magnitude."""
    matrix = reader.csr_matrix
    entry = np.abs(matrix.data[: matrix.nnz]).argmax() if matrix.nnz else -1
    row = max(0, int(np.searchsorted(matrix.indptr, entry, side="right")) - 1)
    return reader(row, row + 1)


@weak_memoize
@limit_blas_threads
def _get_remainder_query(query: Query) -> Query:
    return remove_projection(query)


@weak_memoize
@limit_blas_threads
def _pack_projection(score_function: ScoreFunction) -> _PackedProjection:
    matrix = get_input_projection(score_function)
    columns = score_function.columns
    weights = allocate_cache_aligned(FLOAT64, score_function.center.size, pad_output_count(len(matrix)))
    weights.fill(0)
    weights[columns, : len(matrix)] = matrix.T
    is_offset = find_offset_columns(score_function)
    center = score_function.center[columns]
    biases = np.zeros(weights.shape[1])
    biases[: len(matrix)] = -(matrix @ np.where(is_offset, 0, center))
    if score_function.bias is not None:
        biases[: len(matrix)] += score_function.bias
    return _PackedProjection(weights, biases, len(matrix), columns[is_offset], center[is_offset])


def _prefers_scattering(matrix: Data, projection: _PackedProjection) -> bool:
    """Return whether to project all rows of a CSC or COO `matrix` at once, instead of converting it to CSR."""
    output_count = projection.weights.shape[1]
    return (
        matrix.format != "csr"
        and not projection.offset_columns.size
        and output_count <= _MAX_SCATTERED_OUTPUT_COUNT
        and matrix.shape[0] * output_count <= _MAX_PRODUCTS_PER_ENTRY * matrix.nnz
        and matrix.nnz <= _MAX_SCATTERED_ENTRY_COUNT
    )


def _scatter_products(matrix: Data, projection: _PackedProjection) -> Callable[[int, int], Array]:
    """Project all rows of the CSC or COO `matrix`, and return a function `(start, stop)` that reads the result."""
    products = allocate_cache_aligned(FLOAT64, matrix.shape[0], projection.weights.shape[1])
    values = _convert_values(matrix.data)
    operands = values, projection.weights, projection.biases, products
    if matrix.format == "csc":
        column_starts = np.ascontiguousarray(matrix.indptr, np.int64)
        get_csc_kernel(values.dtype)(column_starts, _view_as_int32(matrix.indices), *operands)
    else:
        get_coo_kernel(values.dtype)(_view_as_int32(matrix.col), _view_as_int32(matrix.row), *operands)
    return lambda start, stop: products[start:stop, : projection.output_count]


def _build_csr_reader(matrix: Data, projection: _PackedProjection) -> Callable[[int, int], Array]:
    """Return a function `(start, stop)` that projects those rows of the CSR `matrix`."""

    def project_rows(start: int, stop: int) -> Array:
        source = matrix
        row_starts = matrix.indptr[start : stop + 1]
        if projection.offset_columns.size:
            source = _subtract_centers(matrix[start:stop], projection)
            row_starts = source.indptr
        entries = slice(row_starts[0], row_starts[-1])
        columns = _view_as_int32(source.indices[entries])
        values = _convert_values(source.data[entries])
        products = np.empty((stop - start, projection.weights.shape[1]))
        row_starts = np.subtract(row_starts, entries.start, dtype=np.int64)
        get_csr_kernel(values.dtype)(row_starts, columns, values, projection.weights, projection.biases, products)
        return products[:, : projection.output_count]

    return project_rows


def _subtract_centers(matrix: Data, projection: _PackedProjection) -> Data:
    """Return the CSR `matrix` in float64, minus `projection.centers` in `projection.offset_columns`."""
    from scipy import sparse

    n = matrix.shape[0]
    row_starts = np.arange(n + 1) * projection.centers.size
    components = np.tile(projection.centers, n), np.tile(projection.offset_columns, n), row_starts
    return matrix - sparse.csr_array(components, shape=matrix.shape)


def _convert_values(values: Array) -> Array:
    return np.require(values, get_result_dtype(values.dtype), ("C", "A"))


def _view_as_int32(indices: Array) -> Array:
    """Return the low words of the little-endian `indices`, which are below 2^31, so that one kernel reads any width."""
    return np.ascontiguousarray(indices).view(np.int32)[:: indices.itemsize // 4]
