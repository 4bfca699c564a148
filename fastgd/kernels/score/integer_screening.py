"""The integer screening kernel, which bounds every deviance by integer products and evaluates only the candidates.

The error bounds are derived in `fastgd.backends.cpu.quantization`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.integer_products import (
    INTEGER_BLOCK_COLUMNS,
    INTEGER_BLOCK_ROWS,
    multiply_narrow_words,
    multiply_words,
)
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES
from fastgd.kernels.simd.quantization import (
    FRACTION_ROW_COUNT,
    FRACTION_STEP,
    TABLE_OFFSET,
    TABLE_RESIDUAL_NORM,
    TABLE_SLACK,
    TABLE_STEP,
    TABLE_WEIGHT_NORM,
    append_keys,
    compute_bound_keys,
    compute_dot_products,
    decode_key,
    encode_key,
    find_next_key,
    multiply_fractions,
    quantize_narrow_row,
    quantize_row,
    standardize_row,
)
from fastgd.validation.dtypes import get_result_dtype

MIN_WEIGHT_NORM = np.float32(1e-6)  # added to each class's weight norm, to cover weights that underflow
# Within this range of a row's sum of squares, float32 neither underflows nor overflows.
_MIN_SQUARE_SUM = 1e-20
_MAX_SQUARE_SUM = 1e20
_MAX_UNFILTERED_COUNT = 2  # of further candidates, which one pass evaluates in float32
_ROW_STEP, _ROW_SQUARE_SUM, _ROW_RESIDUAL = range(3)
_PRODUCT, _ABSOLUTE_SUM = range(2)


class QuantizedModel(NamedTuple):
    """A quantized score function: deviance_k = z_0k + curvatures[k] |u|^2 - z_1k^2 - z_2k^2 - ...

    u is (x - center) * scales. The products z, which are weights @ u plus the table's offsets, form layers with one
    element per class. A linear function has one layer and zero curvature. In the second layer, the table's weight norm
    and residual norm cover all layers after the first. u and the first layer are padded to whole panels. The other
    layers are not, because padding would triple the work for ten classes.
    """

    center: np.ndarray
    scales: np.ndarray
    weights: np.ndarray
    fractions: np.ndarray  # `weights` over the table's weight norms, by `pack_fractions`; empty if there are spikes
    words: np.ndarray  # `weights` in multiples of the table's steps, packed
    offset_sums: np.ndarray  # the contribution of the product's `left_offset` to each integer sum
    table: np.ndarray
    curvatures: np.ndarray
    max_level: np.float32  # the maximum quantized magnitude
    relative_error: np.float32  # the error of a floating-point product, relative to its largest partial sum
    relative_slack: np.float32  # a row's slack, relative to |u|^2
    class_count: int  # without padding
    spike_count: int  # the number of products after the first layer
    class_mask: int  # the bits of a key that hold the class index
    # Rows that need more evaluations are recomputed; less than the number of classes with a nonzero prior.
    max_evaluation_count: int
    is_narrow: bool  # whether `words` are for `TILE.narrow_product`, instead of `TILE.integer_product`


class ScreeningWorkspace(NamedTuple):
    """The scratch buffers of `screen_rows`, for one block of rows."""

    u: np.ndarray
    words: np.ndarray  # the left operand
    sums: np.ndarray  # (block size, product count)
    row_terms: np.ndarray  # (block size, 3): the quantization step (0 if out of range), |u|^2 and the residual norm
    top_deviances: np.ndarray  # the smallest deviances so far, one more than the requested number
    top_classes: np.ndarray  # their class indices
    candidates: np.ndarray  # (padded K,): the classes to evaluate, in the bits of `class_mask`
    products: np.ndarray  # (padded K, 2): their first-layer products, and the sums of the terms' magnitudes


@functools.cache
def get_screening_kernel(source_dtype: np.dtype) -> Callable[..., tuple[int, int]]:
    """Return `screen_rows` compiled for `X` of `source_dtype`."""
    features = make_output_type(get_result_dtype(source_dtype))
    vector = make_output_type(np.float32)
    matrix = make_output_type(np.float32, 2)
    words = make_output_type(np.int32)
    indices = make_output_type(np.int64)
    scalars = [types.float32] * 3 + [types.int64] * 4 + [types.boolean]
    word_matrix = make_output_type(np.int32, 2)
    arrays = [features, features, matrix, word_matrix, words, words, matrix, vector]
    model = types.NamedTuple([*arrays, *scalars], QuantizedModel)
    workspace = types.NamedTuple(
        [vector, words, word_matrix, matrix, vector, indices, indices, matrix], ScreeningWorkspace
    )
    return compile_kernel(
        screen_rows, make_input_type(source_dtype, 2, "A"), model, workspace, make_output_type(np.int64, 2), indices
    )


def screen_rows(
    X: np.ndarray,
    model: QuantizedModel,
    workspace: ScreeningWorkspace,
    top_indices: np.ndarray,
    recompute_indices: np.ndarray,
) -> tuple[int, int]:
    """Write the lowest-deviance class indices for each contiguous row of `X` to `top_indices`.

    If the error bounds do not prove a row's ranking, its index is written to `recompute_indices`.
    Return the number of rows to recompute, and the number of deviances that were evaluated in floating point.
    """
    left = workspace.words
    right = model.words
    sums = workspace.sums
    block_size, product_count = sums.shape
    step_count = model.words.size // product_count
    recompute_count = evaluation_count = 0
    # The next block is prefetched during the products of the current one.
    prefetch_stride = max(
        0,
        min(
            CACHE_LINE_BYTES,
            INTEGER_BLOCK_ROWS * INTEGER_BLOCK_COLUMNS * X.strides[0] // (product_count * step_count) + 1,
        ),
    )
    for start in range(0, len(X), block_size):
        row_count = min(block_size, len(X) - start)
        for i in range(row_count):
            magnitude, square_sum = standardize_row(X, start + i, model.center, model.scales, workspace.u)
            scale = model.max_level / magnitude
            if model.is_narrow:
                residual_sum = quantize_narrow_row(workspace.u, scale, workspace.words, i * step_count)
            else:
                residual_sum = quantize_row(workspace.u, scale, workspace.words, i * step_count)
            step = magnitude / model.max_level if _MIN_SQUARE_SUM < square_sum < _MAX_SQUARE_SUM else np.float32(0)
            workspace.row_terms[i, _ROW_STEP] = step
            workspace.row_terms[i, _ROW_SQUARE_SUM] = square_sum
            workspace.row_terms[i, _ROW_RESIDUAL] = step * np.sqrt(residual_sum)
        prefetch_address = np.int64(X.ctypes.data) + (start + block_size) * X.strides[0]
        for k in range(0, product_count, INTEGER_BLOCK_COLUMNS):
            for i in range(0, row_count, INTEGER_BLOCK_ROWS):
                left_start = i * step_count
                prefetch = (prefetch_address, prefetch_stride)
                if model.is_narrow:
                    multiply_narrow_words(left, left_start, right, k * step_count, step_count, sums, (i, k), prefetch)
                else:
                    layout = (left_start, step_count, 1)
                    multiply_words(left, layout, right, k * step_count, step_count, sums, (i, k), prefetch)
                prefetch_address += step_count * prefetch_stride
        for i in range(row_count):
            is_proven = False
            if workspace.row_terms[i, _ROW_STEP] > 0:
                is_proven, candidate_count = _rank_candidates(X, start + i, model, workspace, i, top_indices)
                evaluation_count += candidate_count
            recompute_indices[recompute_count] = start + i
            recompute_count += not is_proven
    return recompute_count, evaluation_count


@register_helper
def _rank_candidates(
    X: np.ndarray, row: int, model: QuantizedModel, workspace: ScreeningWorkspace, i: int, top_indices: np.ndarray
) -> tuple[bool, int]:
    """Write the lowest-deviance classes of `X[row]` to `top_indices[row]`, evaluating only possible ones.

    Return (whether the error bounds prove the ranking, number of deviances evaluated).
    """
    mask = model.class_mask
    padded_class_count = model.curvatures.size
    top_count = top_indices.shape[1]
    top_deviances = workspace.top_deviances
    candidates = workspace.candidates
    step = workspace.row_terms[i, _ROW_STEP]
    square_sum = workspace.row_terms[i, _ROW_SQUARE_SUM]
    residual = workspace.row_terms[i, _ROW_RESIDUAL]
    norm = np.sqrt(square_sum)
    slack = model.relative_slack * square_sum
    row_error = residual + model.relative_error * norm
    norm_bound = norm + residual
    model_arrays = (model.offset_sums, model.table, model.curvatures)
    model_sizes = (model.class_count, model.spike_count, mask)
    key = compute_bound_keys(
        workspace.sums, i, model_arrays, model_sizes, (step, row_error, norm_bound, square_sum, slack)
    )
    if top_count == 1:
        k = np.int64(key & mask)
        next_key = find_next_key(workspace.sums, i, padded_class_count, key)
        width = _compute_bound_width(model, workspace.sums[i], k, step, row_error, norm_bound) + slack + slack
        if decode_key(key | mask) + width < decode_key(next_key & ~mask):
            top_indices[row, 0] = k
            return True, 0
    if top_count > model.max_evaluation_count:
        return False, 0

    # The classes with the lowest bounds are evaluated first. Their deviances then exclude most of the others.
    candidates[0] = key
    for index in range(1, top_count):
        key = find_next_key(workspace.sums, i, padded_class_count, key)
        candidates[index] = key
    standardize_row(X, row, model.center, model.scales, workspace.u)
    top_deviances[top_count] = np.inf
    error = _evaluate_candidates(model, workspace, 0, top_count, square_sum, norm)
    threshold = top_deviances[top_count - 1] + (error + slack)
    key_range = (key, max(key, encode_key(threshold) | mask))
    candidate_count = append_keys(workspace.sums, i, padded_class_count, key_range, candidates, top_count)
    if candidate_count > model.max_evaluation_count or not threshold < np.inf:
        return False, top_count
    stop = candidate_count
    if model.fractions.size and candidate_count > top_count + _MAX_UNFILTERED_COUNT:
        stop = _filter_candidates(model, workspace, top_count, candidate_count, norm, threshold)
    error = max(error, _evaluate_candidates(model, workspace, top_count, stop, square_sum, norm)) + slack

    is_proven = True
    for rank in range(top_count):
        top_indices[row, rank] = workspace.top_classes[rank]
        is_proven &= top_deviances[rank] + error + error < top_deviances[rank + 1]
    return is_proven, candidate_count


@register_helper
def _filter_candidates(
    model: QuantizedModel, workspace: ScreeningWorkspace, start: int, stop: int, norm: Any, threshold: Any
) -> int:
    """Drop each of `workspace.candidates[start:stop]` whose linear deviance exceeds `threshold`. Return the new stop.

    The deviances are bounded with `model.fractions`, which have half the bytes of the float32 weights.
    """
    table = model.table
    mask = model.class_mask
    candidates = workspace.candidates
    # By Cauchy-Schwarz, relative to the weight norm: the error of the fractions, and that of both sums.
    error = (np.float32(FRACTION_STEP) * np.sqrt(np.float32(workspace.u.size)) + 2 * model.relative_error) * norm
    last = stop - 1
    length = start
    for index in range(start, stop, FRACTION_ROW_COUNT):
        classes = (
            candidates[index] & mask,
            candidates[min(index + 1, last)] & mask,
            candidates[min(index + 2, last)] & mask,
            candidates[min(index + 3, last)] & mask,
        )
        products = multiply_fractions(model.fractions, classes, workspace.u)
        for offset in range(FRACTION_ROW_COUNT):
            k = classes[offset]
            bound = table[TABLE_WEIGHT_NORM, k] * (products[offset] - error) + table[TABLE_OFFSET, k]
            candidates[length] = k
            length += (index + offset < stop) & (bound - table[TABLE_SLACK, k] <= threshold)
    return length


@register_helper
def _evaluate_candidates(
    model: QuantizedModel, workspace: ScreeningWorkspace, start: int, stop: int, square_sum: Any, norm: Any
) -> Any:
    """Insert the float32 deviances of `workspace.candidates[start:stop]` at `workspace.u` into the top deviances.

    Return the largest bound on their rounding errors, excluding the term `model.relative_slack * square_sum`.
    """
    table = model.table
    candidates = workspace.candidates
    products = workspace.products
    top_deviances = workspace.top_deviances
    top_count = top_deviances.size - 1
    # This loop has no unpredictable branch, so the loads of consecutive candidates overlap.
    for index in range(start, stop, 2):
        classes = (candidates[index] & model.class_mask, candidates[min(index + 1, stop - 1)] & model.class_mask)
        first, second, first_magnitude, second_magnitude = compute_dot_products(model.weights, classes, workspace.u)
        products[index, _PRODUCT] = first
        products[index, _ABSOLUTE_SUM] = first_magnitude
        products[index + 1, _PRODUCT] = second
        products[index + 1, _ABSOLUTE_SUM] = second_magnitude
    error = np.float32(0)
    for index in range(start, stop):
        k = candidates[index] & model.class_mask
        product = products[index, _PRODUCT]
        # In any summation order, a partial sum is bounded by the sum of all terms of one sign.
        max_partial_sum = (products[index, _ABSOLUTE_SUM] + abs(product)) * np.float32(0.5)
        error = max(error, model.relative_error * (max_partial_sum + MIN_WEIGHT_NORM * norm) + table[TABLE_SLACK, k])
        quadratic_term = model.curvatures[k] * square_sum - _sum_squared_spikes(model, k, workspace.u)
        deviance = product + table[TABLE_OFFSET, k] + quadratic_term
        if index < top_count or deviance < top_deviances[top_count]:
            _insert_sorted_deviance(top_deviances, workspace.top_classes, min(index, top_count), deviance, k)
    return error


@register_helper
def _sum_squared_spikes(model: QuantizedModel, k: int, u: np.ndarray) -> Any:
    """Return the sum of the squared products of class `k` after the first layer, at the standardized row `u`."""
    stop = model.curvatures.size + model.spike_count
    total = np.float32(0)
    for column in range(model.curvatures.size + k, stop, 2 * model.class_count):
        next_column = column + model.class_count if column + model.class_count < stop else column
        products = compute_dot_products(model.weights, (column, next_column), u)
        z = products[0] + model.table[TABLE_OFFSET, column]
        total += z * z
        if next_column > column:
            z = products[1] + model.table[TABLE_OFFSET, next_column]
            total += z * z
    return total


@register_helper
def _compute_bound_width(
    model: QuantizedModel, sums: np.ndarray, k: int, step: Any, row_error: Any, norm_bound: Any
) -> Any:
    """Return the upper minus the lower bound on the deviance of class `k`, given one row's integer `sums`.

    The result excludes the terms proportional to `model.relative_slack`.
    """
    table = model.table
    padded_class_count = model.curvatures.size
    width = 2 * (
        table[TABLE_WEIGHT_NORM, k] * row_error + table[TABLE_RESIDUAL_NORM, k] * norm_bound + table[TABLE_SLACK, k]
    )
    if model.spike_count:
        start = padded_class_count + k
        spike_sum = np.float32(0)
        for column in range(start, padded_class_count + model.spike_count, model.class_count):
            product = np.float32(np.int32(sums[column] - model.offset_sums[column]))
            z = product * step * table[TABLE_STEP, column] + table[TABLE_OFFSET, column]
            spike_sum += z * z
        error = table[TABLE_WEIGHT_NORM, start] * row_error + table[TABLE_RESIDUAL_NORM, start] * norm_bound
        width += error * (4 * np.sqrt(spike_sum) + error)
    return width


@register_helper
def _insert_sorted_deviance(
    deviances: np.ndarray, class_indices: np.ndarray, index: int, deviance: float, k: int
) -> None:
    """Insert `deviance` into the ascending `deviances[:index]` after any equal values, and `k` into `class_indices`."""
    while index > 0 and deviance < deviances[index - 1]:
        deviances[index] = deviances[index - 1]
        class_indices[index] = class_indices[index - 1]
        index -= 1
    deviances[index] = deviance
    class_indices[index] = k
