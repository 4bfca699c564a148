"""Packing of a score function for one device and working dtype, and its evaluation on that device."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton

from fastgd.arrays import Array
from fastgd.backends import precision
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.gpu import kernels
from fastgd.backends.gpu.arrays import TENSOR_DTYPES, Tensor, choose_block_size, count_blocks, pad_with_zeros, to_device
from fastgd.backends.gpu.products import (
    FallbackDistances,
    FusedDistances,
    SharedSubspaceDistances,
    compute_affine_product,
    get_tiling,
)
from fastgd.scoring.score_function import ScoreFunction, ScoreKind, expand_columns

_KERNEL_ERRORS = (triton.errors.TritonError, RuntimeError)  # out of resources, or compilation failed
_DIAGONAL_WIDTH = 8  # columns in one step of `compute_diagonal_distances`


class DeviceScoreFunction:
    """The arrays of a score function, padded to the kernels' block sizes and copied to a device."""

    def __init__(self, score_function: ScoreFunction, device: Any, working_dtype: np.dtype) -> None:
        # The cache holds this object for the lifetime of the original, so it must reference only a copy.
        self.score_function = score_function = (
            _fold_center_into_bias(score_function)
            if _can_skip_centering(score_function, working_dtype)
            else copy.copy(score_function)
        )
        self.device = device
        self.dtype = TENSOR_DTYPES[working_dtype]
        self.class_count = score_function.output_count
        self.columns = to_device(score_function.columns, device)
        center = score_function.center[score_function.columns]
        self.center = to_device(center, device, self.dtype)
        center_error = center - center.astype(working_dtype)

        self.factor_count = (
            self.class_count if score_function.block_counts is None else int(score_function.block_counts.sum())
        )
        block_size = 1 if score_function.means is None else _DIAGONAL_WIDTH
        self.input_width = self.width = _round_up_to_block(score_function.columns.size, block_size)
        if score_function.kind is ScoreKind.SCALED:
            assert score_function.input_scale is not None
            self.outer_coefficients = self._pack_diagonal(
                score_function.input_scale, score_function.compute_centered_means(), self.width
            )
            self.reads_in_place = False
            self.subspace_distances = SharedSubspaceDistances(score_function, device)
            return

        if score_function.factors is not None:
            tiling = get_tiling(self.factor_count, score_function.factors.shape[1], self.dtype)
            block_size = tiling.width
        if score_function.projection is None:
            self.input_width = self.width = _round_up_to_block(score_function.columns.size, block_size)
        else:
            self.width = _round_up_to_block(len(score_function.projection), block_size)
            self.projection = self._pack_array(score_function.projection, self.width, self.input_width)
            self.projection_bias = self._pack_array(
                (0 if score_function.bias is None else score_function.bias) - score_function.projection @ center_error,
                self.width,
            )
        self.reads_in_place = (
            self.input_width == score_function.center.size
            and np.array_equal(score_function.columns, np.arange(self.input_width))
            and not center.any()
        )
        if score_function.means is None:
            return

        origins = limit_blas_threads(score_function.compute_projected_means)() + (
            center_error if score_function.projection is None else 0
        )
        if score_function.factors is not None:
            self.biases = -(score_function.factors @ score_function.repeat_per_block(origins)[:, :, None])[:, :, 0]
            self.block_counts = (
                None if score_function.block_counts is None else to_device(score_function.block_counts, device)
            )
            feature_range = (
                score_function.feature_range
                if score_function.projection is None
                else np.linalg.norm(score_function.projection * score_function.feature_range, axis=1)
            )
            self.whitened_distances: FusedDistances | FallbackDistances = FusedDistances(
                score_function.factors,
                self.biases,
                feature_range,
                score_function.triangular,
                tiling,
                device,
                self.dtype,
            )
        if score_function.diagonal is not None:
            self.diagonal_coefficients = self._pack_diagonal(score_function.diagonal, origins, self.width)
        if score_function.input_scale is not None:
            self.outer_coefficients = self._pack_diagonal(
                score_function.input_scale, score_function.compute_centered_means() + center_error, self.input_width
            )

    def _pack_diagonal(self, diagonal: Array, origins: Array, width: int) -> list[Tensor]:
        """Return the slopes and intercepts of `diagonal * (u - origins)`, each (`width`, padded class count)."""
        slopes = np.broadcast_to(diagonal, origins.shape)
        padded_class_count = _round_up_to_block(self.class_count, choose_block_size(self.class_count, 64))
        return [self._pack_array(array.T, width, padded_class_count) for array in (slopes, -slopes * origins)]

    def _pack_array(self, values: Array, *shape: int) -> Tensor:
        """Return `values` on the device in the working dtype, zero-padded to `shape`."""
        return pad_with_zeros(to_device(values, self.device, self.dtype), *shape)

    def _allocate_tensor(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    @property
    def elements_per_row(self) -> int:
        """The maximum number of elements per row in one temporary array, including padding."""
        score_count = self.class_count**2 if self.score_function.kind is ScoreKind.VOTES else self.factor_count
        return max(self.score_function.center.size, self.input_width, self.width, score_count)

    def __call__(self, X: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the (n, K) scores of `X`, and the minuends if they are differences of sums of squares, else None."""
        score_function = self.score_function
        centered = self._center_rows(X)
        if score_function.kind is ScoreKind.SCALED:
            minuends = self._compute_diagonal_distances(centered, self.outer_coefficients)
            return (minuends - self.subspace_distances(centered)).clamp_(min=0), minuends
        u = (
            centered
            if score_function.projection is None
            else compute_affine_product(centered, self.projection, self.projection_bias)
        )
        if score_function.kind is ScoreKind.VOTES:
            return _count_votes(u, self.class_count), None
        if score_function.kind is ScoreKind.LINEAR:
            return u, None
        if score_function.kind is ScoreKind.WHITENED:
            return self._compute_whitened_distances(u), None
        minuends = distances = self._compute_diagonal_distances(u, self.diagonal_coefficients)
        if score_function.kind is ScoreKind.NESTED:
            minuends = self._compute_diagonal_distances(centered, self.outer_coefficients)
            distances = minuends - distances
        if score_function.factors is not None:
            distances = distances - self._compute_whitened_distances(u)
        return (minuends, None) if distances is minuends else (distances.clamp_(min=0), minuends)

    def _center_rows(self, X: Tensor) -> Tensor:
        """Return the selected columns of X minus the center, (n, `input_width`), in the working dtype."""
        if self.reads_in_place and X.dtype == self.dtype and X.is_contiguous():
            return X
        n = len(X)
        width = self.input_width
        block_columns = choose_block_size(self.input_width, 64)
        centered = self._allocate_tensor(n, width)
        block_rows = 2048 // block_columns
        kernels.center_rows[count_blocks(n, block_rows) * count_blocks(width, block_columns),](
            X,
            self.columns,
            self.center,
            centered,
            n,
            len(self.columns),
            width,
            *X.stride(),
            block_rows,
            block_columns,
            **kernels.LAUNCH_OPTIONS,
        )
        return centered

    def _compute_diagonal_distances(self, u: Tensor, diagonal: list[Tensor]) -> Tensor:
        """Return the (n, K) squared distances of the rows `u`, for coefficients `diagonal` from `_pack_diagonal`."""
        n, width = u.shape
        block_classes = choose_block_size(self.class_count, 64)
        distances = self._allocate_tensor(n, self.class_count)
        block_rows = min(128, 2048 // block_classes)
        kernels.compute_diagonal_distances[
            count_blocks(n, block_rows) * count_blocks(self.class_count, block_classes),
        ](
            u,
            *diagonal,
            distances,
            n,
            self.class_count,
            width,
            block_rows,
            block_classes,
            _DIAGONAL_WIDTH,
            **kernels.LAUNCH_OPTIONS,
        )
        return distances

    def _compute_whitened_distances(self, u: Tensor) -> Tensor:
        """Return the squared norms of the whitened rows `u`, (n, K), summed over each factor's row blocks."""
        out = self._allocate_tensor(len(u), self.factor_count)
        try:
            self.whitened_distances(u, out)
        except _KERNEL_ERRORS:
            assert self.score_function.factors is not None
            self.whitened_distances = FallbackDistances(
                self.score_function.factors, self.biases, self.device, self.dtype
            )
            self.whitened_distances(u, out)
        if self.block_counts is None:
            return out
        return torch.segment_reduce(out.T, "sum", lengths=self.block_counts, unsafe=True).T.contiguous()


def _round_up_to_block(size: int, block_size: int) -> int:
    return count_blocks(size, block_size) * block_size


def _can_skip_centering(score_function: ScoreFunction, working_dtype: np.dtype) -> bool:
    return (
        score_function.means is None
        and score_function.projection is not None
        and not precision.needs_centering(score_function, working_dtype)
    )


def _fold_center_into_bias(score_function: ScoreFunction) -> ScoreFunction:
    """Return `score_function` with its center folded into the bias, which saves the centering pass over the input."""
    assert score_function.projection is not None
    projection = expand_columns(score_function, score_function.projection)
    d = score_function.center.size
    bias = (0 if score_function.bias is None else score_function.bias) - projection @ score_function.center
    return replace(ScoreFunction.build_identity(d), kind=score_function.kind, projection=projection, bias=bias)


def _count_votes(margins: Tensor, class_count: int) -> Tensor:
    """Return -2 times each class's one-against-one vote count, (n, K), with ties broken by `margins`."""
    pair_votes = (margins > 0) + margins / ((margins.abs() + 1) * (2 * class_count))
    votes = margins.new_zeros(len(margins), class_count, class_count)
    first_classes, second_classes = torch.triu_indices(class_count, class_count, 1, device=margins.device)
    votes[:, second_classes, first_classes] = pair_votes
    votes[:, first_classes, second_classes] = 1 - pair_votes
    return -2 * votes.sum(2)
