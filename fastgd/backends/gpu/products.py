"""Matrix products at the full precision of their dtype, through PyTorch or fused with a sum of squares."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fastgd.arrays import Array
from fastgd.backends.gpu import kernels
from fastgd.backends.gpu.arrays import Tensor, count_blocks, pad_with_zeros, to_device
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.scoring.score_function import ScoreFunction

_CHUNK_ELEMENT_COUNT = ChunkBudget.DEVICE_MEMORY // 4  # these temporaries coexist with a chunk of rows
# Powers of two that scale values into float16's range. A row beyond 256 times `feature_range` is recomputed.
_ROW_MAGNITUDE = 2.0**8
_WEIGHT_MAGNITUDE = 2.0**15


class Tiling(NamedTuple):
    """Kernel launch parameters. A tile spans `height` rows and `width` columns of `class_count` factors.

    Combining several factors makes a tile large enough for tensor cores, with few zeros from above the diagonal.
    """

    row_count: int
    class_count: int
    height: int
    width: int
    warp_count: int
    stage_count: int
    accumulator_count: int


# Indexed by class count (1, under 32, more), and then by factor height (up to 48, more).
TILINGS = {
    torch.float32: (
        (Tiling(128, 1, 16, 16, 4, 3, 8), Tiling(128, 1, 32, 32, 4, 3, 8)),
        (Tiling(128, 2, 16, 16, 4, 3, 8), Tiling(128, 2, 32, 32, 4, 3, 8)),
        (Tiling(128, 8, 16, 16, 8, 3, 8), Tiling(128, 8, 16, 32, 8, 3, 8)),
    ),
    torch.float64: (
        (Tiling(128, 1, 16, 16, 4, 3, 16), Tiling(128, 1, 32, 16, 4, 3, 16)),
        (Tiling(128, 2, 16, 16, 4, 3, 16), Tiling(64, 2, 32, 16, 4, 3, 16)),
        (Tiling(64, 4, 16, 16, 4, 3, 16), Tiling(64, 4, 16, 16, 4, 3, 16)),
    ),
}


def get_tiling(class_count: int, height: int, dtype: Any) -> Tiling:
    """Return the tiling for `class_count` factors of `height` rows each, in the working `dtype`."""
    return TILINGS[dtype][(class_count > 1) + (class_count >= 32)][height > 48]


class FusedDistances:
    """Computes `|factors[k] @ u + biases[k]|^2` in one kernel, for rows u that are padded to full tiles."""

    def __init__(
        self,
        factors: Array,
        biases: Array,
        feature_range: Array,
        is_triangular: bool,
        tiling: Tiling,
        device: Any,
        dtype: Any,
    ) -> None:
        self.class_count = len(biases)
        self.tiling = tiling
        # A triangular factor with fewer rows than columns is the last rows of a triangle.
        self.diagonal_offset = factors.shape[2] - is_triangular * factors.shape[1]
        self.tile_row_count = count_blocks(factors.shape[1], tiling.height)
        self.tile_column_count = count_blocks(factors.shape[2], tiling.width)
        ends = (
            count_blocks((tile_row + 1) * tiling.height + self.diagonal_offset, tiling.width)
            for tile_row in range(self.tile_row_count)
        )
        self.tile_count = sum(min(end, self.tile_column_count) for end in ends)
        group_count = count_blocks(self.class_count, tiling.class_count)
        is_shared = len(factors) == 1
        is_split = dtype == torch.float32
        self.group_stride = 0 if is_shared else self.tile_row_count * self.tile_column_count

        input_scales = np.ones(len(feature_range))
        factor_scales = np.ones(len(factors))
        if is_split:
            input_scales = _compute_binary_scales(feature_range, _ROW_MAGNITUDE)
            magnitudes = np.maximum(factors.max(axis=1, initial=0), -factors.min(axis=1, initial=0)) / input_scales
            factor_scales = _compute_binary_scales(magnitudes.max(axis=1, initial=0), _WEIGHT_MAGNITUDE)
        self.input_scales = pad_with_zeros(
            to_device(input_scales, device, dtype), self.tile_column_count * tiling.width
        )
        self.output_scales = pad_with_zeros(
            to_device(np.broadcast_to(1 / factor_scales, self.class_count), device, dtype),
            group_count * tiling.class_count,
        )
        self.biases = self._interleave_classes(
            to_device((biases * factor_scales[:, None])[..., None], device, dtype), 1, 1
        )
        multipliers = factor_scales[:, None, None] / input_scales
        if is_shared:
            factors, multipliers = (array.repeat(tiling.class_count, 0) for array in (factors, multipliers))
        self.tiles = self._pack_tiles(factors, multipliers, device, is_split)

    def _pack_tiles(self, factors: Array, multipliers: Array, device: Any, is_split: bool) -> Tensor:
        """Return the scaled `factors` with axes (group, tile row, tile column, part, lane, column).

        The parts are the high and low float16 terms if `is_split`, and otherwise the float64 value alone.
        """
        _, group_size, height, width, *_ = self.tiling
        shape = (
            count_blocks(len(factors), group_size),
            self.tile_row_count,
            self.tile_column_count,
            1 + is_split,
            height * group_size,
            width,
        )
        tiles = torch.empty(shape, dtype=torch.float16 if is_split else torch.float64, device=device)
        for chunk in iterate_chunks(len(tiles), math.prod(shape[1:]), _CHUNK_ELEMENT_COUNT):
            class_slice = slice(chunk.start * group_size, chunk.stop * group_size)
            out = tiles[chunk]
            scaled = to_device(factors[class_slice], device) * to_device(multipliers[class_slice], device)
            out[:, :, :, 0] = values = self._interleave_classes(scaled, self.tile_column_count, width)
            if is_split:
                out[:, :, :, 1] = values - out[:, :, :, 0]
        return tiles

    def _interleave_classes(self, matrices: Tensor, tile_column_count: int, width: int) -> Tensor:
        """Return `matrices` with axes (group, tile row, tile column, lane, column).

        The class index varies fastest along the lanes, so each thread sums the squares of one class.
        """
        _, group_size, height, *_ = self.tiling
        group_count = count_blocks(len(matrices), group_size)
        values = pad_with_zeros(
            matrices, group_count * group_size, self.tile_row_count * height, tile_column_count * width
        )
        blocks = values.view(group_count, group_size, self.tile_row_count, height, tile_column_count, width)
        return blocks.permute(0, 2, 4, 3, 1, 5).contiguous().flatten(3, 4)

    def __call__(self, u: Tensor, out: Tensor) -> None:
        """Write the squared distances of the rows `u` to `out`, (n, K)."""
        tiling = self.tiling
        program_count = count_blocks(len(u), tiling.row_count) * count_blocks(self.class_count, tiling.class_count)
        kernels.compute_whitened_distances[program_count,](
            u,
            self.input_scales,
            self.tiles,
            self.biases,
            self.output_scales,
            out,
            len(u),
            self.class_count,
            self.tile_row_count,
            self.tile_column_count,
            self.tile_count,
            self.diagonal_offset,
            self.group_stride,
            BLOCK_ROWS=tiling.row_count,
            BLOCK_CLASSES=tiling.class_count,
            HEIGHT=tiling.height,
            WIDTH=tiling.width,
            ACCUMULATORS=tiling.accumulator_count,
            num_warps=tiling.warp_count,
            num_stages=tiling.stage_count,
            **kernels.LAUNCH_OPTIONS,
        )


class FallbackDistances:
    """The PyTorch fallback for `FusedDistances`, for a GPU on which its kernel cannot be compiled."""

    def __init__(self, factors: Array, biases: Array, device: Any, dtype: Any) -> None:
        self.matrix = to_device(factors, device, dtype).expand(len(biases), -1, -1).flatten(0, 1)
        self.bias = to_device(biases.ravel(), device, dtype)

    def __call__(self, u: Tensor, out: Tensor) -> None:
        chunk_size = max(256, compute_chunk_size(len(self.matrix), _CHUNK_ELEMENT_COUNT))
        for rows, squares in zip(u[:, : self.matrix.shape[1]].split(chunk_size), out.split(chunk_size), strict=True):
            whitened = compute_affine_product(rows, self.matrix, self.bias)
            torch.sum(whitened.square_().unflatten(1, (out.shape[1], -1)), 2, out=squares)


class SharedSubspaceDistances:
    """Computes the subtracted term of a `SCALED` score function in float64.

    The factors are not multiplied by the projection in advance, which would enlarge them.
    """

    def __init__(self, score_function: ScoreFunction, device: Any) -> None:
        assert (
            score_function.input_scale is not None
            and score_function.projection is not None
            and score_function.factors is not None
        )
        self.projection = to_device(score_function.projection, device)
        arrays = (
            score_function.compute_centered_means()[:, None],
            score_function.input_scale[:, None] ** 2,
            score_function.factors,
        )
        self.class_arrays = [to_device(array, device) for array in arrays]

    def __call__(self, centered: Tensor) -> Tensor:
        rows = centered[:, : self.projection.shape[1]]
        chunk_size = compute_chunk_size(rows.numel(), _CHUNK_ELEMENT_COUNT)
        squares = [
            ((rows - means).mul_(weights) @ self.projection.T @ factors.mT).square_().sum(2)
            for means, weights, factors in zip(*(array.split(chunk_size) for array in self.class_arrays), strict=True)
        ]
        return torch.cat(squares).T


def is_tf32_enabled() -> bool:
    """Return whether the caller has enabled TF32 for PyTorch's float32 products."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def compute_affine_product(u: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """Return `u @ matrix.T + bias`, computed in float64 if float32 would be reduced to TF32."""
    if u.dtype == torch.float32 and is_tf32_enabled():
        return torch.addmm(bias.double(), u.double(), matrix.double().T).float()
    return torch.addmm(bias, u, matrix.T)


def _compute_binary_scales(magnitudes: Array, limit: float) -> Array:
    """Return the powers of two that scale `magnitudes` into [`limit` / 2, `limit`), without rounding error."""
    return np.asarray(np.ldexp(limit, -np.frexp(magnitudes)[1].clip(-100, 100)))
