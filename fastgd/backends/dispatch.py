"""Dispatch to the CPU, Dask or GPU backend by array type. Importing this module imports no Dask or GPU library."""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.cpu import missing_values, scheduler
from fastgd.backends.cpu.accumulation import accumulate_table, allocate_sums
from fastgd.backends.cpu.float32_accumulation import prefers_float32_products as prefers_float32_products
from fastgd.backends.cpu.float32_accumulation import sum_in_float32 as sum_in_float32
from fastgd.backends.cpu.leave_one_out import compute_downdated_posteriors as compute_downdated_posteriors
from fastgd.backends.cpu.missing_values import compute_marginal_distances as compute_marginal_distances
from fastgd.backends.cpu.missing_values import find_incomplete_rows as find_incomplete_rows
from fastgd.backends.cpu.missing_values import impute_conditional_means as impute_conditional_means
from fastgd.backends.cpu.missing_values import sort_by_missing_pattern as sort_by_missing_pattern
from fastgd.backends.precision import select_working_dtype
from fastgd.backends.threads import allowed_jobs
from fastgd.kernels.fit.moments import RunningMoments
from fastgd.scoring.missing_values import MissingValueQuery
from fastgd.scoring.positions import PositionQuery
from fastgd.scoring.queries import Query
from fastgd.validation import rasters
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_machine_epsilon
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.magnitudes import MIN_MAGNITUDE, check_magnitudes
from fastgd.validation.nodata import ReadRows
from fastgd.validation.rows import (
    MissingValueError,
    ReadColumns,
    Rows,
    build_marginalization_error,
    check_shape,
    from_tensor,
    is_tensor,
    to_rows,
)

_MIN_FLOAT32_PRODUCT_COUNT = 1e9  # multiply-adds; a shorter job gains too little from float32


def is_dask(X: Data) -> bool:
    """Return whether `X` is a Dask array."""
    return "dask.array" in sys.modules and isinstance(X, sys.modules["dask.array"].Array)


def is_lazy(X: Data) -> bool:
    """Return whether `X` is a Dask array, or a raster that is backed by one."""
    return type(X) is not np.ndarray and (is_dask(X) or (rasters.is_raster(X) and rasters.is_chunked(X)))


def is_on_gpu(X: Data) -> bool:
    """Return whether `X` is a CUDA array. Any tensor counts while Triton's interpreter emulates a GPU."""
    if is_tensor(X):
        return bool(X.is_cuda) or os.environ.get("TRITON_INTERPRET") == "1"
    return "cupy" in sys.modules and isinstance(X, sys.modules["cupy"].ndarray)


def to_table(X: Data, *, queries: bool = False) -> Data:
    """Check the shape of `X`, and return it as `Rows`, or unconverted if it is a Dask or GPU array."""
    if is_dask(X) and X.ndim and math.isnan(X.shape[-1]):
        X = X.copy().compute_chunk_sizes()
    if is_dask(X) or is_on_gpu(X):
        check_shape(tuple(X.shape), queries)
        return X
    return to_rows(X, queries=queries)


def unwrap_training_data(X: Data, y: Data, weights: Data, allow_nan: bool) -> tuple[Data, Data, Data]:
    """Return `X`, `y` and `weights` with rasters as masked arrays. The last two stay lazy only if `X` is lazy."""
    if type(X) is np.ndarray and type(y) is np.ndarray and weights is None:
        return X, y, weights
    y, weights = align_layers(X, y, weights)
    return rasters.read_raster_pixels(X, allow_nan) if rasters.is_raster(X) else X, y, weights


def align_layers(X: Data, y: Data, weights: Data) -> tuple[Data, Data]:
    """Return `y` and `weights` as arrays in the pixel order of `X`. Dask arrays are computed unless `X` is lazy."""
    layers = rasters.align_layer(X, y, "y"), rasters.align_layer(X, weights, "sample_weight")
    y, weights = (layer.compute() if is_dask(layer) and not is_lazy(X) else layer for layer in layers)
    return y, weights


def build_single_class_labels(X: Data) -> Data:
    """Return a label of 0 for each row of `X`, with its leading shape."""
    table = to_table(rasters.read_raster_pixels(X) if rasters.is_raster(X) else X, queries=True)
    if is_dask(table):
        from fastgd.backends import dask_arrays

        return dask_arrays.build_zero_labels(table)
    return np.broadcast_to(
        np.int8(0), table.leading_shape or len(table) if isinstance(table, Rows) else table.shape[:-1]
    )


def to_host(values: Data) -> Data:
    """Return `values` as a NumPy array if it is a tensor or a GPU array, and otherwise unchanged."""
    return values.get() if is_on_gpu(values) and not is_tensor(values) else from_tensor(values)


def load_to_host(values: Data) -> Data:
    """Return `to_host(values)`, or the computed result if `values` is a Dask array."""
    return values.compute() if is_dask(values) else to_host(values)


def to_host_rows(table: Data) -> Rows:
    """Return `table` as `Rows` in host memory, copying it if it is on a GPU."""
    if isinstance(table, Rows):
        return table
    from fastgd.backends.gpu import accumulation

    return accumulation.copy_rows_to_host(table)


def build_column_reader(table: Data) -> ReadColumns:
    """Return a function that reads selected columns of `table` to the host."""
    if isinstance(table, Rows):
        return table.read_columns
    from fastgd.backends.gpu import accumulation

    return functools.partial(accumulation.read_columns, table)


def build_row_reader(table: Data) -> ReadRows:
    """Return a function `(start, stop)` that returns `table[start:stop]` as a host array."""
    if isinstance(table, Rows):
        return table.read
    return lambda start, stop: to_host_rows(table[start:stop]).read(0, stop - start)


def get_input_epsilon(table: Data) -> float | Array:
    """Return the machine epsilon of the dtype of `table`, as a scalar or for each column."""
    return table.input_epsilon if isinstance(table, Rows) else get_machine_epsilon(table.dtype)


def compute_class_sums(
    table: Data,
    codes: Array,
    weights: Array | None,
    class_count: int,
    matrix_count: int,
    verbose: bool,
    diagonal: bool = False,
) -> RunningMoments:
    """Return the moments of a host or GPU `table` for the class indices `codes`, with `matrix_count` scatter matrices.

    With `diagonal`, each matrix has shape (1, d) and holds only its diagonal.
    Raise ValueError if `table` has a non-finite value, or a column whose squares overflow or underflow.
    """
    sums = allocate_sums(class_count, table.shape[1], matrix_count, diagonal)
    with name_error_columns(table.names if isinstance(table, Rows) else None):
        if isinstance(table, Rows):
            accumulate_table(sums, table, codes, weights, verbose)
        else:
            from fastgd.backends.gpu import accumulation

            accumulation.accumulate_moments(sums, table, codes, weights)
    check_values(table, sums.magnitudes, sums.weight_sums)
    return sums


def check_values(table: Data, magnitudes: Array, weight_sums: Array) -> None:
    """Raise ValueError if `magnitudes` (d,) and `weight_sums` show that a column's squares overflow or underflow."""
    min_magnitude = magnitudes.item(magnitudes.argmin())
    max_magnitude = magnitudes.item(magnitudes.argmax())
    if not (min_magnitude > MIN_MAGNITUDE and max_magnitude < 1e20 and weight_sums.item(weight_sums.argmax()) < 1e200):
        with name_error_columns(table.names if isinstance(table, Rows) else None):
            check_magnitudes(magnitudes, weight_sums.sum())


def run_query(
    get_query: Callable[[Any], Query], model: Any, table: Data, n_jobs: int | None, verbose: bool = False
) -> Data:
    """Return the outputs of `get_query(model)` for a `table` from `to_table`. Dask workers build the query."""
    if isinstance(table, Rows):
        return missing_values.run_query(get_query(model), table, n_jobs, verbose)
    if is_dask(table):
        from fastgd.backends import dask_arrays

        return dask_arrays.run_query(get_query, model, table)
    from fastgd.backends.gpu import scoring

    if not isinstance(query := get_query(model), MissingValueQuery):
        return scoring.evaluate_query(query, table)
    try:
        return scoring.evaluate_query(query.complete_query, table)
    except MissingValueError:
        raise build_marginalization_error("on a GPU") from None


def run_position_query(query: PositionQuery, X: Data, check_rows: Callable[[Array], object]) -> Data:
    """Return the outputs of a per-position `query` for a GPU array `X`. `check_rows` raises for invalid rows."""
    from fastgd.backends.gpu import positions

    return positions.evaluate_position_query(query, X, check_rows)


def compute_float64_outputs(query: Query, X: Array, allow_float32: bool = False) -> Array:
    """Return the outputs of `query` for a NumPy array `X` (n, d), as float64.

    `allow_float32` permits float32 arithmetic above `_MIN_FLOAT32_PRODUCT_COUNT` multiply-adds.
    """
    score_query = query.score_queries[0]
    prefers_float32 = (
        allow_float32 and len(X) * score_query.score_function.multiply_add_count > _MIN_FLOAT32_PRODUCT_COUNT
    )
    if prefers_float32 and select_working_dtype(score_query, FLOAT32) == FLOAT32:
        X = X.astype(FLOAT32)
    return run_internal_query(query, X).astype(FLOAT64, copy=False)


def run_internal_query(query: Query, X: Array) -> Array:
    """Return the outputs of `query` for a NumPy array `X` (n, d) in its output dtype, on `allowed_jobs` threads."""
    return scheduler.run_query(query, to_rows(X), allowed_jobs.get())
