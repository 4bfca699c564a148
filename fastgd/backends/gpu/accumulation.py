"""Class statistics on a GPU, in float64. Only the statistics are copied to the host."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fastgd.arrays import Array, Data
from fastgd.backends.gpu.arrays import Tensor, as_real_tensor, take_rows, to_device, use_array_device
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.kernels.fit.moments import RunningMoments
from fastgd.validation.dtypes import get_machine_epsilon
from fastgd.validation.rows import Rows, check_finite, to_rows

_CHUNK_ELEMENT_COUNT = ChunkBudget.DEVICE_MEMORY // 2  # a chunk is gathered, and then converted to float64
_MAX_SEGMENT_LENGTH = 2048  # rows; a large class is split, so that its batched product saturates the GPU


class _SegmentBatch(NamedTuple):
    """A batch of row segments, one class each, sorted by class. Padding repeats the last row with weight 0."""

    codes: Tensor  # (P,)
    row_indices: Tensor  # (P, length)
    weights: Tensor  # (P, length, 1)


def accumulate_moments(sums: RunningMoments, table: Data, codes: Array, weights: Array | None) -> RunningMoments:
    """Write the class moments of the GPU array `table`, for `codes` and `weights`, to the zeroed `sums`, and return it.

    One pass computes the class means, relative to each class's first row, and a second pass the scatter.
    """
    with use_array_device(table):
        X = as_real_tensor(table)
        class_count = len(sums.weight_sums)
        first_rows, batches = _split_into_segments(X, codes, weights, class_count)
        weight_sums = X.new_zeros(class_count, dtype=torch.float64)
        for batch in batches:
            _add_terms_at_indices(weight_sums, batch.codes, batch.weights.sum((1, 2)))
        reference_points = take_rows(X, first_rows).double().masked_fill_(weight_sums[:, None] == 0, 0)
        mean_offsets = torch.zeros_like(reference_points)
        magnitudes = torch.zeros_like(reference_points[0])
        for batch in batches:
            rows = take_rows(X, batch.row_indices).double()
            fractions = batch.weights / weight_sums[batch.codes, None, None]
            magnitudes = torch.maximum(magnitudes, torch.linalg.vector_norm(rows, np.inf, 1).amax(0))
            _add_terms_at_indices(
                mean_offsets, batch.codes, (fractions.mT @ rows.sub_(reference_points[batch.codes, None]))[:, 0]
            )
        torch.from_numpy(sums.weight_sums).copy_(weight_sums)
        torch.from_numpy(sums.reference_points).copy_(reference_points)
        torch.from_numpy(sums.mean_offsets).copy_(mean_offsets)
        torch.from_numpy(sums.magnitudes).copy_(magnitudes)
        check_finite(sums.magnitudes)
        for batch in batches:
            residuals = take_rows(X, batch.row_indices).double()
            residuals.sub_(reference_points[batch.codes, None]).sub_(mean_offsets[batch.codes, None])
            _add_scatter(sums.scatter, batch.codes, residuals.mul_(batch.weights.sqrt()))
    return sums


def _split_into_segments(
    X: Tensor, codes: Array, weights: Array | None, class_count: int
) -> tuple[Tensor, list[_SegmentBatch]]:
    """Return each class's first row index in `X`, (K,), and the rows with positive `weights` as one-class segments."""
    keys = to_device(codes, X.device)
    row_weights = torch.ones_like(keys, dtype=torch.float64) if weights is None else to_device(weights, X.device)
    keys, order = keys.masked_fill_(row_weights == 0, class_count).sort(stable=True)
    class_starts = (
        torch.searchsorted(keys, torch.arange(class_count + 1, dtype=keys.dtype, device=X.device)).cpu().numpy()
    )
    first_rows = order[to_device(class_starts[:-1].clip(max=len(X) - 1), X.device)]
    sample_counts = np.diff(class_starts)
    d = X.shape[1]
    if not sample_counts.any():
        return first_rows, []

    length = max(
        1, min(int(sample_counts[sample_counts > 0].mean() * 1.25), _MAX_SEGMENT_LENGTH, _CHUNK_ELEMENT_COUNT // d)
    )
    segment_codes = np.arange(class_count).repeat(-(-sample_counts // length))
    starts = class_starts[segment_codes] + length * (
        np.arange(len(segment_codes)) - segment_codes.searchsorted(segment_codes)
    )
    segment_codes, starts, stops = to_device(
        np.stack([segment_codes, starts, class_starts[segment_codes + 1]]), X.device
    )
    indices = starts[:, None] + torch.arange(length, device=X.device)
    row_indices = order[torch.minimum(indices, stops[:, None] - 1)]
    segments = (
        segment_codes,
        row_indices,
        row_weights[row_indices].masked_fill_(indices >= stops[:, None], 0)[..., None],
    )
    batch_size = compute_chunk_size(d * max(length, d), _CHUNK_ELEMENT_COUNT)
    return first_rows, [
        _SegmentBatch(*fields) for fields in zip(*(tensor.split(batch_size) for tensor in segments), strict=True)
    ]


def _add_terms_at_indices(totals: Tensor, indices: Tensor, terms: Tensor) -> Tensor:
    """Add `terms` to `totals[indices]` in place. Unlike `index_add_`, the summation order is deterministic."""
    return totals.index_put_((indices,), terms, accumulate=True)


def _add_scatter(scatter: Array, codes: Tensor, residuals: Tensor) -> None:
    """Add the scatter of `residuals`, (P, length, d), to the matrices of `codes`, or to the pooled matrix.

    A matrix of shape (1, d) gets only the diagonal.
    """
    is_diagonal = scatter.shape[1] < scatter.shape[2]
    products = residuals.square_().sum(1, keepdim=True) if is_diagonal else residuals.mT @ residuals
    if len(scatter) == 1:
        first = 0
        totals = products.sum(0, keepdim=True)
    else:
        first, last = codes[[0, -1]].tolist()
        totals = _add_terms_at_indices(
            products.new_zeros(last + 1 - first, *scatter.shape[1:]), codes - first, products
        )
    scatter[first : first + len(totals)] += (totals if is_diagonal else 0.5 * (totals + totals.mT)).cpu().numpy()


def read_columns(table: Data, columns: Array, stop: int) -> Iterator[Array]:
    """Yield `table[:stop, columns]` as float64 host arrays, in chunks of rows."""
    for row_slice in iterate_chunks(stop, len(columns), _CHUNK_ELEMENT_COUNT):
        with use_array_device(table):
            X = as_real_tensor(table)[row_slice]
            chunk = take_rows(X.T, to_device(columns, X.device)).double().T.cpu().numpy()
        yield chunk


def copy_rows_to_host(table: Data) -> Rows:
    """Return a float64 host copy of `table`, for wide data that takes less memory than its scatter matrices."""
    with use_array_device(table):
        rows = to_rows(as_real_tensor(table).double().cpu().numpy())
    return replace(rows, input_epsilon=get_machine_epsilon(table.dtype))
