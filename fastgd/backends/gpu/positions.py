"""A model for each position on a GPU: the reference evaluator runs on batches of tensors."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fastgd.arrays import Array, Data
from fastgd.backends.batched import MAX_SCORES
from fastgd.backends.gpu import scoring
from fastgd.backends.gpu.arrays import Tensor, as_real_tensor, to_device, use_array_device
from fastgd.backends.gpu.products import is_tf32_enabled
from fastgd.caching import weak_memoize
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.scoring.evaluation import compute_deviances, compute_scores
from fastgd.scoring.positions import GroupQuery, PositionQuery
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction


def evaluate_position_query(query: PositionQuery, X: Data, raise_for_row: Callable[[Array], object]) -> Data:
    """Return the output of `query` for X, on its device.

    If a row's scores are NaN or overflow, `raise_for_row` receives it on the host, to raise an error with the cause.
    """
    with use_array_device(X):
        rows = as_real_tensor(X)
        float_dtype = torch.float32 if rows.dtype == torch.float32 else torch.float64
        dtype = float_dtype if query.labels is None else torch.int64
        shape = (len(rows), math.prod(query.position_shape), *query.output_query.shape)
        result = torch.empty(shape, dtype=dtype, device=rows.device)
        row_size = max(rows[0].numel(), *(_count_temporary_elements(query, group) for group in query.groups))
        chunk_size = compute_chunk_size(row_size, ChunkBudget.DEVICE_MEMORY)
        for chunk, out in zip(rows.split(chunk_size), result.split(chunk_size), strict=True):
            for positions, deviances in _iterate_deviances(query, chunk, raise_for_row):
                output = scoring.evaluate_tensor(query.output_query, deviances.reshape(-1, len(query.score_indices)))
                out[:, positions] = output.reshape(len(out), len(positions), *query.output_query.shape).to(dtype)
        return scoring.convert_output(query, result.view(len(rows), *query.shape), X)


def _iterate_deviances(
    query: PositionQuery, rows: Tensor, raise_for_row: Callable[[Array], object]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of the position indices of `query`, each with the deviances of `rows`, (n, positions, K)."""
    allows_float32 = rows.is_floating_point() and rows.itemsize <= 4 and not is_tf32_enabled()
    output_dtype = torch.float32 if rows.dtype == torch.float32 else torch.float64
    # After transposing, a position's features are gathered as contiguous rows.
    transposed = rows.to(torch.float32 if allows_float32 else torch.float64).reshape(len(rows), -1).T.contiguous()
    for group_index, group in enumerate(query.groups):
        positions, flat_indices, score_indices = _get_device_indices(query, group_index, rows.device)
        dtypes = [torch.float32, torch.float64] if allows_float32 and group.supports_float32 else [torch.float64]
        position_size = len(rows) * _count_temporary_elements(query, group)
        for chunk in iterate_chunks(len(positions), position_size, ChunkBudget.DEVICE_MEMORY):
            select_chunk = operator.itemgetter(chunk)
            for dtype in dtypes:
                batch = _get_device_query(group.deviances, rows.device, dtype)
                score_function = batch.score_function.map_arrays(select_chunk)
                X = transposed[flat_indices[chunk]].to(dtype).mT
                scores = compute_scores(score_function, X, torch)
                max_score = MAX_SCORES[4 if torch.float32 in (dtype, output_dtype) else 8]
                # A BLAS library may skip zero weights, and so fail to propagate a NaN.
                is_valid = (scores.abs().amax((0, 2)) < max_score) & X.sum((0, 2)).isfinite()
                if is_valid.all():
                    break
            else:
                row_index = int((~is_valid).nonzero()[0])
                raise_for_row(rows[row_index : row_index + 1].to(output_dtype).cpu().numpy())
            deviances = compute_deviances(_map_query_arrays(batch, score_function, select_chunk), scores, torch)
            if (penalty := group.penalty) is not None:
                penalty = penalty._replace(slopes=to_device(penalty.slopes[:, chunk], rows.device, dtype))
                deviances = deviances + penalty.compute_penalties(X, torch)[..., None]
            yield positions[chunk], deviances[..., score_indices].transpose(0, 1)


def _count_temporary_elements(query: PositionQuery, group: GroupQuery) -> int:
    """Return the element count of the largest temporary array for one row at one position of `group`."""
    biases = group.deviances.score_function.factor_biases
    return max(group.flat_indices.shape[1] if biases is None else biases[0].size, len(query.score_indices))


def _map_query_arrays(query: ScoreQuery, score_function: ScoreFunction, function: Callable[[Any], Any]) -> ScoreQuery:
    """Return `query` with `score_function`, and with `function` applied to its offsets and Student-t arrays."""
    student = query.student_transform and query.student_transform._replace(
        power=function(query.student_transform.power), base=function(query.student_transform.base)
    )
    return replace(query, score_function=score_function, offsets=function(query.offsets), student_transform=student)


@weak_memoize
def _get_device_query(query: ScoreQuery, device: Any, dtype: Any) -> ScoreQuery:
    score_function = _get_device_score_function(query.score_function, device, dtype)
    return _map_query_arrays(query, score_function, lambda array: to_device(array, device, dtype))


@weak_memoize
def _get_device_score_function(score_function: ScoreFunction, device: Any, dtype: Any) -> ScoreFunction:
    return score_function.map_arrays(lambda array: to_device(array, device, dtype))


@weak_memoize
def _get_device_indices(query: PositionQuery, group_index: int, device: Any) -> list[Tensor]:
    group = query.groups[group_index]
    return [to_device(indices, device) for indices in (group.positions, group.flat_indices, query.score_indices)]
