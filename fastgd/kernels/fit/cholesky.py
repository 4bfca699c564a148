"""The factorization kernel: Cholesky elimination of [S | I] to [L' | L^-1], with a rank check at each pivot.

Before scaling, row i of L^-1 is the direction u in which column i varies given the earlier columns, and the pivot is
the variance along u. The test for a null direction therefore needs only one additional sum.

Both triangles share one stack of tiles, with features in the lanes. For the rows of block b, tiles 0 to b hold the
inverse and the later tiles hold L'. Omitting the inverse halves the work and still gives the pivots.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS, TILE
from fastgd.kernels.simd.lanes import (
    compute_scratch_size,
    load_lanes,
    load_row_masked,
    make_zeros,
    multiply_add,
    store_lanes,
    store_row_clipped,
    sum_lanes,
    view_tiles,
)
from fastgd.kernels.simd.microkernel import make_zero_block, multiply_tile

CHOLESKY_BLOCK_SIZE = TILE.get_lane_count(8)
_TOLERANCES, _SCALES = range(2)  # the tiles of per-column values


class MatrixTerms(NamedTuple):
    """Matrix g is scatter_weights[g] * scatter[g] + pooled_weights[g] * pooled_scatter + diag(diagonal_loading[g]).

    An empty `pooled_scatter` or `diagonal_loading` contributes zero.
    """

    scatter: np.ndarray
    scatter_weights: np.ndarray
    pooled_scatter: np.ndarray
    pooled_weights: np.ndarray
    diagonal_loading: np.ndarray


class CholeskyOutput(NamedTuple):
    """The inverse factors and pivots that `factorize_blocks` writes.

    A null column has a zero pivot and is ignored by later rows. Its row of `inverse_factors` is a null direction.
    """

    inverse_factors: np.ndarray  # L^-1 for the unscaled columns; written only if `computes_inverse`
    pivots: np.ndarray
    pivot_tolerances: np.ndarray  # the tolerance along each row's direction
    computes_inverse: bool


@functools.cache
def get_cholesky_kernel() -> Callable[..., None]:
    vector, matrix, stack = (make_output_type(np.float64, ndim) for ndim in (1, 2, 3))
    index_range = types.UniTuple(types.int64, 2)
    terms = types.NamedTuple([stack, vector, matrix, vector, matrix], MatrixTerms)
    inputs = [terms, make_input_type(np.int64), make_input_type(np.float64), make_input_type(np.float64, 2)]
    factors = types.NamedTuple([stack, matrix, matrix, types.boolean], CholeskyOutput)
    return compile_kernel(factorize_blocks, *inputs, factors, index_range, index_range, vector)


def allocate_cholesky_scratch(size: int) -> np.ndarray:
    block_count = -(-size // CHOLESKY_BLOCK_SIZE)
    return np.empty(compute_scratch_size((block_count + 1) * block_count * CHOLESKY_BLOCK_SIZE + 2 * block_count, 8))


def factorize_blocks(
    terms: MatrixTerms,
    columns: np.ndarray,
    scales: np.ndarray,
    tolerances: np.ndarray,
    factors: CholeskyOutput,
    group_range: tuple[int, int],
    block_range: tuple[int, int],
    scratch: np.ndarray,
) -> None:
    """Run Cholesky elimination on the row blocks in `block_range` of the `terms` matrices in `group_range`.

    The results are written to `factors`. A later call can resume with the same `scratch`.
    S_g[i, j] is element (columns[i], columns[j]) of matrix g times scales[i] * scales[j]. A direction u is null if its
    variance is at most u**2 @ tolerances[g].
    """
    size = columns.size
    block_count = (size + CHOLESKY_BLOCK_SIZE - 1) // CHOLESKY_BLOCK_SIZE
    column_values = view_tiles(scratch, 0, 2, block_count)
    tiles = view_tiles(scratch, 2 * block_count, block_count + 1, block_count * CHOLESKY_BLOCK_SIZE)
    for j in range(block_count * CHOLESKY_BLOCK_SIZE):
        column_values[_SCALES, j // CHOLESKY_BLOCK_SIZE, j % CHOLESKY_BLOCK_SIZE] = scales[j] if j < size else 0.0
    for group in range(group_range[0], group_range[1]):
        for tile in range(block_count):
            store_lanes(
                column_values, _TOLERANCES, tile, load_row_masked(tolerances, group, tile * CHOLESKY_BLOCK_SIZE, tiles)
            )
        for block in range(block_range[0], block_range[1]):
            first_tile = 0 if factors.computes_inverse else block + 1
            _load_row_block(terms, group, columns, column_values, block, first_tile, tiles)
            _subtract_earlier_blocks(block, first_tile, size, tiles)
            for i in range(block * CHOLESKY_BLOCK_SIZE, min((block + 1) * CHOLESKY_BLOCK_SIZE, size)):
                pivot, tolerance = _eliminate_row(block, first_tile, i, tiles, column_values)
                is_null = not pivot > tolerance
                factors.pivots[group, i] = 0.0 if is_null else pivot
                factors.pivot_tolerances[group, i] = tolerance
                scale = 1.0 if is_null else 1 / math.sqrt(pivot)
                for tile in range(block_count if factors.computes_inverse else 0):
                    row = make_zeros(tiles)
                    if tile <= block:
                        row = load_lanes(tiles, tile, i) * scale * load_lanes(column_values, _SCALES, tile)
                    store_row_clipped(factors.inverse_factors[group], i, tile * CHOLESKY_BLOCK_SIZE, row)
                for tile in range(first_tile, block_count + 1):
                    store_lanes(tiles, tile, i, make_zeros(tiles) if is_null else load_lanes(tiles, tile, i) * scale)


@register_helper
def _load_row_block(
    terms: MatrixTerms,
    group: int,
    columns: np.ndarray,
    column_values: np.ndarray,
    block: int,
    first_tile: int,
    tiles: np.ndarray,
) -> None:
    """Write the rows of [I | S] in `block` to `tiles`."""
    matrix = terms.scatter[group]
    weight = terms.scatter_weights[group]
    pooled_weight, pooled_matrix = (
        (terms.pooled_weights[group], terms.pooled_scatter) if terms.pooled_scatter.size else (0.0, matrix)
    )
    start = block * CHOLESKY_BLOCK_SIZE
    stop = min(start + CHOLESKY_BLOCK_SIZE, columns.size)
    for i in range(start, start + CHOLESKY_BLOCK_SIZE):
        for tile in range(first_tile, len(tiles)):
            store_lanes(tiles, tile, i, make_zeros(tiles))
        tiles[block, i, i - start] = 1.0
    for i in range(start, stop):
        row = columns[i]
        for tile in range(block, len(tiles) - 1):
            for lane in range(min(CHOLESKY_BLOCK_SIZE, columns.size - tile * CHOLESKY_BLOCK_SIZE)):
                column = columns[tile * CHOLESKY_BLOCK_SIZE + lane]
                tiles[tile + 1, i, lane] = weight * matrix[row, column] + pooled_weight * pooled_matrix[row, column]
        if terms.diagonal_loading.size:
            tiles[block + 1, i, i - start] += terms.diagonal_loading[group, row]
    for i in range(start, stop):
        for tile in range(block, len(tiles) - 1):
            scaled = load_lanes(tiles, tile + 1, i) * column_values[_SCALES, block, i - start]
            store_lanes(tiles, tile + 1, i, scaled * load_lanes(column_values, _SCALES, tile))


@register_helper
def _subtract_earlier_blocks(block: int, first_tile: int, size: int, tiles: np.ndarray) -> None:
    start = block * CHOLESKY_BLOCK_SIZE
    for tile in range(first_tile, len(tiles) if block else 0):
        first_step = tile * CHOLESKY_BLOCK_SIZE if tile <= block else 0  # the inverse is zero above its diagonal
        for i in range(start, min(start + CHOLESKY_BLOCK_SIZE, size), PANEL_ROWS):
            left_index = (block + 1, first_step, i - start)
            product = multiply_tile(
                make_zero_block(tiles), tiles, left_index, tiles, (tile, first_step), start - first_step
            )
            for k in range(PANEL_ROWS):
                store_lanes(tiles, tile, i + k, load_lanes(tiles, tile, i + k) - product[k])


@register_helper
def _eliminate_row(
    block: int, first_tile: int, i: int, tiles: np.ndarray, column_values: np.ndarray
) -> tuple[float, float]:
    """Subtract the earlier rows of `block` from row `i`. Return its pivot and the tolerance along its direction."""
    start = block * CHOLESKY_BLOCK_SIZE
    lane = i - start
    tolerance = make_zeros(tiles)
    for tile in range(first_tile, len(tiles)):
        row = load_lanes(tiles, tile, i)
        for j in range(start, i):
            row = multiply_add(-tiles[block + 1, j, lane], load_lanes(tiles, tile, j), row)
        store_lanes(tiles, tile, i, row)
        if tile <= block:
            tolerance = multiply_add(row * row, load_lanes(column_values, _TOLERANCES, tile), tolerance)
    return tiles[block + 1, i, lane], sum_lanes(tolerance)
