"""Query evaluation on a GPU. As on the CPU, flagged rows are recomputed in float64, and then checked on the host."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from fastgd.arrays import Data
from fastgd.backends import precision
from fastgd.backends.gpu.arrays import (
    TENSOR_DTYPES,
    Tensor,
    as_real_tensor,
    convert_to_array_library,
    take_rows,
    to_device,
    use_array_device,
)
from fastgd.backends.gpu.epilogue import Epilogue
from fastgd.backends.gpu.packing import DeviceScoreFunction
from fastgd.caching import weak_memoize
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.scoring.queries import ChainedQuery, PValueQuery, Query, ScoreQuery, SumQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_CHUNK_ELEMENT_COUNT = ChunkBudget.DEVICE_MEMORY


class _Plan(NamedTuple):
    packed: DeviceScoreFunction
    epilogue: Epilogue
    output_dtype: np.dtype
    working_dtype: np.dtype


def evaluate_query(query: Query, X: Data) -> Data:
    """Return the outputs of `query` for a GPU array X, (..., d), as an array of the same library."""
    with use_array_device(X):
        rows = as_real_tensor(X).reshape(-1, X.shape[-1])
        if isinstance(query, ScoreQuery):
            result = evaluate_tensor(query, rows)
        else:  # the outputs of the sub-queries are temporary arrays
            width = max(rows.shape[1], *(math.prod(sub_query.shape) for sub_query in query.score_queries))
            chunks = iterate_chunks(len(rows), width, _CHUNK_ELEMENT_COUNT)
            result = torch.cat([evaluate_tensor(query, rows[chunk]) for chunk in chunks])
        return convert_output(query, result.view(*X.shape[:-1], *query.shape), X)


def convert_output(query: Query, result: Tensor, X: Data) -> Data:
    """Return `result` in the array library of X, with codes mapped to labels. Non-numeric labels use NumPy."""
    labels = query.labels
    if labels is None:
        return convert_to_array_library(X, result)
    if labels.dtype.kind not in "biuf" or labels.itemsize > 8 or not labels.dtype.isnative:
        return labels[result.cpu().numpy()]
    label_table = _get_device_labels(query, result.device)
    return convert_to_array_library(X, result if label_table is None else take_rows(label_table, result))


def evaluate_tensor(query: Query, X: Tensor) -> Tensor:
    """Return the outputs of `query` for the tensor X, (n, d), with labels as class codes."""
    if isinstance(query, ChainedQuery):
        return evaluate_tensor(query.second, evaluate_tensor(query.first, X.double() if query.requires_float64 else X))
    if isinstance(query, SumQuery):
        return functools.reduce(operator.iadd, (evaluate_tensor(term, X) for term in query.terms))
    if isinstance(query, PValueQuery):
        raise TypeError("p_values runs on the CPU only, but X is a GPU array. Pass X as a NumPy array.")
    if isinstance(query, TopKQuery):
        return _compute_top_k(query, X)
    assert isinstance(query, ScoreQuery)
    return _evaluate_score_query(query, X, FLOAT32 if X.is_floating_point() and X.itemsize <= 4 else FLOAT64)


def _compute_top_k(query: TopKQuery, X: Tensor) -> Tensor:
    """Return the `query.count` highest scores of each row of `X`, or their class codes, (n, k), in descending order."""
    if query.labels is not None and precision.select_working_dtype(query.scores, FLOAT32) == FLOAT64:
        X = X.double()  # scores that need float64 must not be rounded into ties
    # `topk` is not stable.
    top_scores, class_indices = evaluate_tensor(query.scores, X).sort(dim=1, descending=True, stable=True)
    return (top_scores if query.labels is None else class_indices)[:, : query.count].contiguous()


def _evaluate_score_query(query: ScoreQuery, X: Tensor, min_dtype: np.dtype) -> Tensor:
    """Return the outputs of `query` for `X` (n, d), computed in `min_dtype` or higher precision.

    All chunks are enqueued before the single device synchronization.
    """
    packed, epilogue, output_dtype, working_dtype = _get_evaluation_plan(
        query, X.device, X.dtype == torch.float32, min_dtype
    )
    dtype = TENSOR_DTYPES[output_dtype] if query.labels is None else torch.int64
    result = X.new_empty((len(X), *query.shape), dtype=dtype)
    recompute_mask = X.new_empty(len(X), dtype=torch.bool)
    for chunk in iterate_chunks(len(X), packed.elements_per_row, _CHUNK_ELEMENT_COUNT):
        rows = _widen_float8(X[chunk])
        epilogue(*packed(rows), result[chunk], recompute_mask[chunk])
        if packed.score_function.columns.size < X.shape[1] and X.is_floating_point():
            recompute_mask[chunk] |= ~rows.isfinite().all(1)

    recompute_indices = recompute_mask.nonzero()
    for chunk in iterate_chunks(len(recompute_indices), packed.elements_per_row, _CHUNK_ELEMENT_COUNT):
        row_indices = recompute_indices[chunk, 0]
        rows = take_rows(X, row_indices)
        if working_dtype == FLOAT32:
            result[row_indices] = _evaluate_score_query(query, rows, FLOAT64)
        else:
            precision.check_precision(
                query,
                _copy_tensor_to_host(rows.double()),
                _copy_tensor_to_host(packed(_widen_float8(rows))[0]),
                output_dtype,
            )
    return result


def _widen_float8(X: Tensor) -> Tensor:
    """Return X with float8 converted to bfloat16, which is exact. Triton supports few float8 dtypes."""
    return X.bfloat16() if X.itemsize == 1 and X.is_floating_point() else X


def _copy_tensor_to_host(tensor: Tensor) -> Any:
    return tensor.cpu().numpy()


@weak_memoize
def _get_evaluation_plan(query: ScoreQuery, device: Any, is_float32: bool, min_dtype: np.dtype) -> _Plan:
    output_dtype = FLOAT32 if is_float32 else FLOAT64
    working_dtype = precision.select_working_dtype(query, min_dtype)
    return _Plan(
        _get_device_score_function(query.score_function, device, working_dtype),
        Epilogue(query, device, output_dtype, working_dtype),
        output_dtype,
        working_dtype,
    )


@weak_memoize
def _get_device_score_function(
    score_function: ScoreFunction, device: Any, working_dtype: np.dtype
) -> DeviceScoreFunction:
    packed = DeviceScoreFunction(score_function, device, working_dtype)
    if device.type == "cuda":  # another thread may use it at once, on another stream
        torch.cuda.current_stream().synchronize()
    return packed


@weak_memoize
def _get_device_labels(query: Query, device: Any) -> Tensor | None:
    """Return the labels of `query` on `device`, or None if each label equals its code."""
    labels = query.labels
    assert labels is not None
    labels_are_codes = labels.dtype == np.int64 and np.array_equal(labels, np.arange(len(labels)))
    return None if labels_are_codes else to_device(labels, device)
