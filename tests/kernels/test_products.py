"""The contract of each micro-kernel primitive."""

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.kernels.compiler.processor import PANEL_ROWS, TILE
from fastgd.kernels.simd import microkernel
from fastgd.kernels.simd.exponentials import compute_log1p
from fastgd.kernels.simd.lanes import load_lanes, store_lanes


@njit
def multiply_with_each_primitive(weights, tiles, columns, displacements, step_count, out):
    """Write six equal products to `out`. Tile 0 is a copy of `weights`, and tile 1 a copy of `columns`."""
    zeros = microkernel.make_zero_block(tiles)
    prefetch = (np.int64(tiles.ctypes.data), np.int64(0))
    blocks = (
        microkernel.multiply_tile(zeros, weights, (0,), tiles, (1, 0), step_count),
        microkernel.multiply_tile(zeros, tiles, (0, 0, 0), tiles, (1, 0), step_count),
        microkernel.multiply_with_prefetch(zeros, weights, 0, tiles, 1, step_count, prefetch),
        microkernel.multiply_columns(zeros, weights, 0, columns, displacements, (0, 0), step_count, (0, 0)),
        microkernel.multiply_partial_tile(tiles, (0, 0), (1, 0), tiles.shape[2], step_count),
    )
    for index, block in enumerate(blocks):
        for i in range(PANEL_ROWS):
            store_lanes(out, index, i, block[i])
    for lane in range(tiles.shape[2]):
        sums = microkernel.multiply_one_lane(
            weights, (0, 0, 0, 0), out[6, 0], (0, 0, 0, 0), tiles, (1, lane), step_count
        )
        for i in range(PANEL_ROWS):
            out[5, i, lane] = sums[3][i]


@njit
def add_corner_product(weights, tiles, out):
    block = microkernel.multiply_corner(microkernel.load_block(out, 0, 0), weights, (0,), tiles, (0, 0))
    for i in range(PANEL_ROWS):
        store_lanes(out, 0, i, block[i])


@njit
def apply_log1p(tiles):
    for row in range(tiles.shape[1]):
        store_lanes(tiles, 0, row, compute_log1p(load_lanes(tiles, 0, row)))


def make_unaligned_array(shape, dtype):
    return np.random.default_rng(0).standard_normal(np.prod(shape) + 1).astype(dtype)[1:].reshape(shape)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_primitives_are_bitwise_identical(dtype):
    tiles = make_unaligned_array((2, 40, TILE.get_lane_count(np.dtype(dtype).itemsize)), dtype)
    left = tiles[0, :, :PANEL_ROWS].copy()
    right = tiles[1]
    for step_count in (0, 1, 2, 7, 40):
        out = np.zeros((7, PANEL_ROWS, tiles.shape[2]), dtype)
        multiply_with_each_primitive(left.ravel(), tiles, right.T, np.zeros(40, np.int64), step_count, out)
        assert_allclose(out[0], left[:step_count].T.astype("f8") @ right[:step_count], atol=100 * np.finfo(dtype).eps)
        for index in range(1, 6):
            assert_array_equal(out[index], out[0], err_msg=f"primitive {index}, step_count={step_count}")


def test_multiply_corner_accumulates_and_ignores_upper_triangle():
    tiles = make_unaligned_array((1, PANEL_ROWS - 1, TILE.get_lane_count(8)), "f8")
    out = np.ones((1, PANEL_ROWS, TILE.get_lane_count(8)))
    lower_triangle = np.tril(make_unaligned_array((PANEL_ROWS, PANEL_ROWS - 1), "f8"), -1)
    add_corner_product(np.where(lower_triangle == 0, np.nan, lower_triangle).T.ravel(), tiles, out)
    assert_allclose(out[0], 1 + lower_triangle @ tiles[0])


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_log1p_is_accurate_over_full_range(dtype):
    lane_count = TILE.get_lane_count(np.dtype(dtype).itemsize)
    info = np.finfo(dtype)
    logarithmic_grid = np.geomspace(1e-30, info.max / 2, 200 * lane_count - 2)
    x = np.r_[0, np.inf, logarithmic_grid, np.linspace(0, 3, 200 * lane_count)].astype(dtype)
    actual = x.reshape(1, -1, lane_count).copy()
    apply_log1p(actual)
    assert_allclose(actual.ravel(), np.log1p(x.astype(np.longdouble)), rtol=4 * info.eps)
