"""The basis expansion of a block of rows. `fastgd.scoring.basis` describes the arrays.

The helpers expand one column of one tile. They take the `knots` and the flat `values` of its function, and `x`, the
tile's values clipped to the range of the knots. They write to `out[:, start : start + len(x)]`.
"""

import functools
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper

SCRATCH_ROW_COUNT = 256  # the rows that are expanded together; their scratch arrays stay in the L1 cache
_MAX_SLOPE = 1e300  # knots whose gap is subnormal must not give an infinite slope


@functools.cache
def get_interpolation_kernel(dtype: np.dtype) -> Callable[..., None]:
    integers = make_input_type(np.int64)
    floats = make_input_type(np.float64)
    return compile_kernel(
        interpolate_columns,
        make_input_type(np.float64, 2, "A"),
        integers,
        integers,
        integers,
        floats,
        floats,
        make_output_type(dtype, 2),
        make_output_type(np.int64, 2),
        make_output_type(np.float64),
    )


def interpolate_columns(
    X: np.ndarray,
    columns: np.ndarray,
    knot_counts: np.ndarray,
    widths: np.ndarray,
    all_knots: np.ndarray,
    all_values: np.ndarray,
    all_outputs: np.ndarray,
    indices: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Set `all_outputs`, of shape (output count, n), to the transposed expansion of `X`.

    `indices` (2, m) and `scratch` (m,) are scratch arrays for tiles of m rows.
    """
    for start in range(0, len(X), len(scratch)):
        x = scratch[: min(len(scratch), len(X) - start)]
        first_knot = 0
        first_value = 0
        first_output = 0
        for function in range(len(columns)):
            column = columns[function]
            knot_count = knot_counts[function]
            width = widths[function]
            knots = all_knots[first_knot : first_knot + knot_count]
            values = all_values[first_value:]
            out = all_outputs[first_output : first_output + width]
            lowest = knots[0]
            highest = knots[knot_count - 1]
            for i in range(len(x)):
                value = X[start + i, column]
                value = lowest if value < lowest else value
                x[i] = highest if value > highest else value

            if knot_count <= 3:
                _interpolate_two_segments(knots, values, x, out, start)
            elif highest - lowest == knot_count - 1 and _find_unit_spaced_knots(knots, x, width, indices):
                _look_up_values(values, len(x), indices, out, start)
            else:
                _search_knots(knots, x, indices)
                _interpolate_segments(knots, values, x, indices, out, start)
            first_knot += knot_count
            first_value += (knot_count + 1) * width
            first_output += width


@register_helper
def _interpolate_two_segments(
    knots: np.ndarray, values: np.ndarray, x: np.ndarray, out: np.ndarray, start: int
) -> None:
    """Interpolate from the middle of at most 3 `knots`. This needs no search, so it is vectorized."""
    width = len(out)
    last = len(knots) - 1
    middle = last >> 1
    center = knots[middle]
    for k in range(width):
        center_value = values[middle * width + k]
        missing_value = values[len(knots) * width + k]
        left_slope = _compute_slope(center_value - values[k], center - knots[0])
        right_slope = _compute_slope(values[last * width + k] - center_value, knots[last] - center)
        for i in range(len(x)):
            offset = x[i] - center
            value = center_value + offset * (left_slope if offset < 0 else right_slope)
            out[k, start + i] = value if offset == offset else missing_value


@register_helper
def _compute_slope(rise: float, gap: float) -> float:
    return max(-_MAX_SLOPE, min(rise / gap, _MAX_SLOPE)) if gap > 0 else 0.0


@register_helper
def _find_unit_spaced_knots(knots: np.ndarray, x: np.ndarray, width: int, indices: np.ndarray) -> bool:
    """Return whether each `x` is NaN or the knot at index `x - knots[0]`, as a category code is.

    If so, `indices[0]` holds the index of its first value.
    """
    lowest = knots[0]
    mismatch_count = np.int64(0)
    for i in range(len(x)):
        is_missing = x[i] != x[i]
        index = int(0.0 if is_missing else x[i] - lowest)
        mismatch_count += np.int64(abs(knots[index] - x[i]) > 0)
        indices[0, i] = (index + len(knots) * np.int64(is_missing)) * width
    return bool(mismatch_count == 0)


@register_helper
def _look_up_values(values: np.ndarray, row_count: int, indices: np.ndarray, out: np.ndarray, start: int) -> None:
    for k in range(len(out)):
        for i in range(row_count):
            out[k, start + i] = values[indices[0, i] + k]


@register_helper
def _search_knots(knots: np.ndarray, x: np.ndarray, indices: np.ndarray) -> None:
    """Set `indices[0]` to the segment that contains each `x`, or to 0 for NaN.

    All rows take each step of the binary search together, so that their loads overlap and none branches.
    """
    for i in range(len(x)):
        indices[0, i] = 0
    segment_count = len(knots) - 1
    while segment_count > 1:
        half = segment_count >> 1
        for i in range(len(x)):
            index = indices[0, i]
            indices[0, i] = index + half * np.int64(x[i] >= knots[index + half])
        segment_count -= half


@register_helper
def _interpolate_segments(
    knots: np.ndarray, values: np.ndarray, x: np.ndarray, indices: np.ndarray, out: np.ndarray, start: int
) -> None:
    """Interpolate in the segments `indices[0]`. This overwrites `indices` and `x`."""
    width = len(out)
    for i in range(len(x)):
        segment = indices[0, i]
        fraction = (x[i] - knots[segment]) / (knots[segment + 1] - knots[segment])
        is_missing = fraction != fraction
        x[i] = 0.0 if is_missing else fraction
        indices[0, i] = (segment + len(knots) * np.int64(is_missing)) * width
        indices[1, i] = (segment + 1) * width
    for k in range(width):
        for i in range(len(x)):
            left_value = values[indices[0, i] + k]
            out[k, start + i] = left_value + x[i] * (values[indices[1, i] + k] - left_value)
