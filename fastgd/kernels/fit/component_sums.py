"""Weighted sums of the residuals from a component's current mean, and their conversion to moments.

A component's sums are a float64 matrix. One row has the sum of the residuals, followed by the weight sum. That is row
d for `SumKind.PRODUCTS`, whose earlier rows are the lower triangle of the products, and otherwise row 0. Row 1 then has
the sum of the squares, for `SumKind.SQUARES`.
"""

import functools
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type, register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.simd.lanes import load_lanes, make_zeros, multiply_add, store_lanes, sum_lanes
from fastgd.kernels.simd.reductions import GRAM_BLOCK_ROWS, add_gram_block, compute_sqrt
from fastgd.kernels.simd.transposition import QUAD


class SumKind(IntEnum):
    """The highest-order sums that an E step accumulates."""

    WEIGHTS = 0
    RESIDUALS = 1
    SQUARES = 2
    PRODUCTS = 3


def get_sums_shape(sum_kind: SumKind, d: int) -> tuple[int, int]:
    """Return the shape of one component's sums for `sum_kind` and `d` features, with padding."""
    if sum_kind == SumKind.PRODUCTS:
        return (d // GRAM_BLOCK_ROWS + 1) * GRAM_BLOCK_ROWS, (d // QUAD + 1) * QUAD
    return 1 + (sum_kind == SumKind.SQUARES), d + 1


@register_routine(infer_void_type)
def add_residuals(
    tiles: np.ndarray, tile_indices: np.ndarray, weights: np.ndarray, mean: np.ndarray, sums: np.ndarray
) -> None:
    """Add the residuals of `tiles[tile_indices]` from `mean` to `sums`, and their squares if it has a second row.

    `weights` has one tile row for each of `tile_indices`. An empty `mean` adds only the weight sum.
    """
    total = make_zeros(tiles)
    for i in range(tile_indices.size):
        total = total + load_lanes(weights, i, 0)
    sums[0, tiles.shape[1]] += sum_lanes(total)
    if len(sums) == 1:
        for j in range(0, mean.size, 2):  # two features give two dependency chains
            next_j = min(j + 1, mean.size - 1)
            total = make_zeros(tiles)
            next_total = make_zeros(tiles)
            for i in range(tile_indices.size):
                tile = tile_indices[i]
                weight = load_lanes(weights, i, 0)
                total = multiply_add(load_lanes(tiles, tile, j) - mean[j], weight, total)
                next_total = multiply_add(load_lanes(tiles, tile, next_j) - mean[next_j], weight, next_total)
            sums[0, j] += sum_lanes(total)
            if next_j > j:
                sums[0, next_j] += sum_lanes(next_total)
        return
    for j in range(mean.size):
        total = make_zeros(tiles)
        squares = make_zeros(tiles)
        for i in range(tile_indices.size):
            residual = load_lanes(tiles, tile_indices[i], j) - mean[j]
            weighted = residual * load_lanes(weights, i, 0)
            total = total + weighted
            squares = multiply_add(weighted, residual, squares)
        sums[0, j] += sum_lanes(total)
        sums[1, j] += sum_lanes(squares)


@register_routine(infer_void_type)
def add_products(
    tiles: np.ndarray,
    tile_indices: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    sums: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Like `add_residuals`, for the Gram matrix of the residuals with a 1 appended. `residuals` is scratch memory."""
    d = mean.size
    for i in range(tile_indices.size):
        tile = tile_indices[i]
        root = compute_sqrt(load_lanes(weights, i, 0))
        for j in range(d):
            store_lanes(residuals, i, j, (load_lanes(tiles, tile, j) - mean[j]) * root)
        store_lanes(residuals, i, d, root)
    for i in range(0, d + 1, GRAM_BLOCK_ROWS):
        for j in range(0, min(i + GRAM_BLOCK_ROWS, d + 1), QUAD):
            add_gram_block(residuals, tile_indices.size, i, j, sums)


@functools.cache
def get_centering_kernel() -> Callable[..., None]:
    outputs = [make_output_type(np.float64, ndim) for ndim in (1, 2, 3)]
    return compile_kernel(center_sums, make_input_type(np.float64, 3), types.int64, types.float64, *outputs)


def center_sums(
    sums: np.ndarray, sum_kind: int, epsilon: float, weight_sums: np.ndarray, means: np.ndarray, scatter: np.ndarray
) -> None:
    """Write `weight_sums`, move `means` by the mean residual, and write the `scatter` about the moved means.

    `scatter` has shape (K, d, d) for `SumKind.PRODUCTS`, and (K, 1, d) for `SumKind.SQUARES`. Its diagonal is
    increased by the rounding error of the move, for sums with the relative error `epsilon`.
    """
    d = means.shape[1]
    for k in range(len(sums)):
        residual_sums = sums[k, d if sum_kind == SumKind.PRODUCTS else 0]
        weight_sums[k] = residual_sums[d]
        inverse_weight = 1 / residual_sums[d] if residual_sums[d] > 1e-300 else 0.0
        for i in range(d):
            shift = residual_sums[i] * inverse_weight
            means[k, i] += shift
            correction = shift * residual_sums[i]
            if sum_kind == SumKind.SQUARES:
                scatter[k, 0, i] = max(sums[k, 1, i] - correction, 0.0) + epsilon * correction
            elif sum_kind == SumKind.PRODUCTS:
                scatter[k, i, i] = max(sums[k, i, i] - correction, 0.0) + epsilon * correction
                for j in range(i):
                    scatter[k, i, j] = sums[k, i, j] - shift * residual_sums[j]
                    scatter[k, j, i] = scatter[k, i, j]
