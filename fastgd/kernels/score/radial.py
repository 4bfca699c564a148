"""The radial projection of a block of rows: Gaussian kernels at the landmarks, times a coefficient matrix."""

import functools
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.panels import Panels, make_panels_type
from fastgd.kernels.simd.exponentials import compute_exp
from fastgd.kernels.simd.lanes import (
    get_lane_count,
    load_lanes,
    make_zeros,
    multiply_add,
    select_min,
    store_lanes,
    view_tiles,
)
from fastgd.kernels.simd.microkernel import broadcast_block, make_zero_block, multiply_tile


@functools.cache
def get_radial_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(
        project_tiles,
        make_input_type(np.float64, 2),
        make_input_type(np.float64),
        make_input_type(np.float64),
        make_panels_type(dtype),
        make_panels_type(dtype),
        make_output_type(dtype),
        make_output_type(np.float64, 2),
    )


def project_tiles(
    columns: np.ndarray,
    scales: np.ndarray,
    center: np.ndarray,
    exponents: Panels,
    coefficients: Panels,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out` (r, n) to `coefficients` applied to exp(exponents(x) - |x|^2), for x = row * `scales` - `center`.

    `columns` (p, n) holds the transposed rows. `scratch` has a tile row for each feature and each padded landmark, and
    `PANEL_ROWS` more.
    """
    feature_count, row_count = columns.shape
    padded_landmark_count = exponents.panels_per_group * PANEL_ROWS
    landmark_count = coefficients.first_width
    inputs = view_tiles(scratch, 0, 1, feature_count)
    kernel_values = view_tiles(scratch, feature_count, 1, padded_landmark_count)
    results = view_tiles(scratch, feature_count + padded_landmark_count, 1, PANEL_ROWS)
    zeros = make_zeros(scratch)
    for start in range(0, row_count, get_lane_count(scratch)):
        lane_count = min(get_lane_count(scratch), row_count - start)
        for j in range(feature_count):
            store_lanes(inputs, 0, j, zeros)
            for lane in range(lane_count):
                inputs[0, j, lane] = columns[j, start + lane] * scales[j] - center[j]
        squared_norms = zeros
        for j in range(feature_count):
            x = load_lanes(inputs, 0, j)
            squared_norms = multiply_add(x, x, squared_norms)

        # The exponentials have their own loop, since they would spill the product's registers.
        for row in range(0, padded_landmark_count, PANEL_ROWS):
            block = broadcast_block(exponents.biases, row)
            block = multiply_tile(block, exponents.weights, (row * feature_count,), inputs, (0, 0), feature_count)
            for i in range(PANEL_ROWS):
                store_lanes(kernel_values, 0, row + i, select_min(block[i] - squared_norms, zeros))
        for row in range(landmark_count):
            store_lanes(kernel_values, 0, row, compute_exp(load_lanes(kernel_values, 0, row)))

        for row in range(0, len(out), PANEL_ROWS):
            block = make_zero_block(scratch)
            block = multiply_tile(
                block, coefficients.weights, (row * landmark_count,), kernel_values, (0, 0), landmark_count
            )
            for i in range(PANEL_ROWS):
                store_lanes(results, 0, i, block[i])
            for i in range(min(PANEL_ROWS, len(out) - row)):
                for lane in range(lane_count):
                    out[row + i, start + lane] = results[0, i, lane]
