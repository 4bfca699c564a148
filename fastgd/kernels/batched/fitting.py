"""The fused kernel, which sums the rows and solves each vector of models while its moments are still in cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types

from fastgd.kernels.batched.moments import BatchedMoments, RowSelection, sum_rows
from fastgd.kernels.batched.packing import BatchedModel
from fastgd.kernels.batched.solver import SolverConfig, solve_models
from fastgd.kernels.batched.vectors import load_vector
from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type


class ColumnOffsets(NamedTuple):
    """The byte offsets, memory layouts and counts of the input columns, with one row per SIMD vector of models."""

    offsets: np.ndarray  # in bytes from the start of a row, for each column and lane
    layouts: np.ndarray
    feature_counts: np.ndarray  # for each lane, without padding


def build_offsets_type(working_dtype: Any) -> Any:
    """Return the Numba type of a `ColumnOffsets` whose `feature_counts` have `working_dtype`."""
    return types.NamedTuple(
        [make_output_type(np.int64, 2), make_output_type(np.int64), make_output_type(working_dtype, 2)], ColumnOffsets
    )


@functools.cache
def build_fitting_kernel(source: np.dtype) -> Callable[..., None]:
    """Return `fit_models`, compiled for rows of the dtype `source`."""
    vector = make_output_type(np.float64)
    matrix = make_output_type(np.float64, 2)
    return compile_kernel(
        fit_models,
        make_input_type(source, 1, "A"),
        build_offsets_type(np.float64),
        types.NamedTuple(
            [make_output_type(np.int64), make_output_type(np.int64), vector, vector, vector], RowSelection
        ),
        types.NamedUniTuple(matrix, 6, BatchedMoments),
        types.NamedTuple([typeof(default) for default in SolverConfig()], SolverConfig),
        types.NamedUniTuple(matrix, 5, BatchedModel),
        types.int64,
        types.int64,
        types.int64,
        vector,
    )


def fit_models(
    rows: np.ndarray,
    columns: ColumnOffsets,
    selection: RowSelection,
    moments: BatchedMoments,
    config: SolverConfig,
    model: BatchedModel,
    d: int,
    start: int,
    stop: int,
    scratch: np.ndarray,
) -> None:
    """Compute `moments` from `rows`, and `model` from `moments`, for the SIMD vectors of models in [`start`, `stop`).

    `rows` holds the first element of each row. An empty `selection` skips the sums, and an empty `model` the solver.
    """
    for v in range(start, stop):
        feature_counts = load_vector(columns.feature_counts[v], 0)
        if selection.class_bounds.size:
            sum_rows(rows, columns.offsets[v], columns.layouts[v], feature_counts, d, selection, moments, v, scratch)
        if model.diagnostics.size:
            solve_models(moments, feature_counts, d, config, model, v, scratch)
