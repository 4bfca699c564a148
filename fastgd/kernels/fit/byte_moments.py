"""The moments kernel for unweighted, contiguous uint8 rows, whose products are exact in integer arithmetic.

As in `add_rows`, one run of a class's rows is added at a time. With P the run's products and s its sums, n P - s s' is
an integer that float64 represents exactly, so centering causes no cancellation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastgd.arrays import allocate_aligned
from fastgd.kernels.compiler.compilation import compile_kernel, make_output_type
from fastgd.kernels.compiler.emitter import INDEX, INT32, Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.fit.moments import RunningMoments, make_accumulation_types, mirror_upper_triangle, sort_by_class
from fastgd.kernels.simd.integer_products import (
    INTEGER_BLOCK_COLUMNS,
    INTEGER_BLOCK_ROWS,
    INTEGERS_PER_WORD,
    LEFT_OFFSET,
    WORD_VECTOR,
    WORDS_PER_VECTOR,
    load_row_vectors,
    multiply_words,
)
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES, prefetch_line

_PREFETCH_ROW_DISTANCE = 16
_SUM, _MAXIMUM = range(2)  # the rows of `column_totals`


class ByteScratch(NamedTuple):
    """The scratch buffers of `add_byte_rows`, for up to `depth` rows of one class."""

    left: np.ndarray  # flattened (panels, steps, panel width); each word holds one column of consecutive rows
    right: np.ndarray  # the same integers minus LEFT_OFFSET
    column_totals: np.ndarray  # (2, padded d)
    products: np.ndarray  # one row of blocks of the integer product
    right_sums: np.ndarray  # (d,): the column sums of `right`
    mean_differences: np.ndarray  # (d,): the run's mean minus the class's


def allocate_byte_scratch(d: int, depth: int) -> ByteScratch:
    """Allocate scratch memory for runs of up to `depth` rows. `depth` must be at most 32,768, or int32 overflows."""
    column_count = -(-d // INTEGER_BLOCK_COLUMNS) * INTEGER_BLOCK_COLUMNS
    step_count = -(-depth // INTEGERS_PER_WORD) | 1  # odd, so that the panels map to different cache sets
    return ByteScratch(
        left=allocate_aligned(column_count * step_count, np.dtype(np.int32), CACHE_LINE_BYTES),
        right=allocate_aligned(column_count * step_count, np.dtype(np.int32), CACHE_LINE_BYTES),
        column_totals=np.empty((2, column_count), np.int32),
        products=np.empty((INTEGER_BLOCK_ROWS, column_count), np.int32),
        right_sums=np.empty(d),
        mean_differences=np.empty(d),
    )


@functools.cache
def get_byte_moments_kernel() -> Callable[..., None]:
    fields = [make_output_type(np.int32)] * 2 + [make_output_type(np.int32, 2)] * 2 + [make_output_type(np.float64)] * 2
    return compile_kernel(
        add_byte_rows, *make_accumulation_types(np.dtype(np.uint8), types.NamedTuple(fields, ByteScratch))
    )


def add_byte_rows(
    X: np.ndarray,
    displacements: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    class_range: tuple[int, int],
    moments: RunningMoments,
    mirror_indices: np.ndarray,
    order: np.ndarray,
    class_ends: np.ndarray,
    scratch: ByteScratch,
    depth: int,
) -> None:
    """Add rows to `moments` as `add_rows` does. `displacements` must be zero, and `weights` empty."""
    class_start, class_stop = class_range
    matrix_count = len(moments.scatter)
    for start in range(0, len(X), order.size):
        sort_by_class(
            codes, weights, start, min(start + order.size, len(X)), class_start, class_stop, order, class_ends
        )
        run_start = 0
        for k in range(class_start, class_stop):
            class_end = class_ends[k - class_start]
            while run_start < class_end:
                run = order[run_start : min(class_end, run_start + depth)]
                _pack_byte_rows(X, run, scratch)
                difference_weight = _update_mean(X, run, k, moments, scratch)
                if matrix_count:
                    _add_products(scratch, run.size, difference_weight, moments.scatter[k if matrix_count > 1 else 0])
                run_start += run.size
    for i in range(mirror_indices.size):
        mirror_upper_triangle(moments.scatter[mirror_indices[i]])


@register_helper
def _pack_byte_rows(X: np.ndarray, run: np.ndarray, scratch: ByteScratch) -> None:
    column_totals = scratch.column_totals
    for j in range(column_totals.shape[1]):
        column_totals[_SUM, j] = column_totals[_MAXIMUM, j] = 0
    for start in range(0, run.size, INTEGERS_PER_WORD):
        for i in range(
            start + _PREFETCH_ROW_DISTANCE, min(start + _PREFETCH_ROW_DISTANCE + INTEGERS_PER_WORD, run.size)
        ):
            for byte in range(0, X.shape[1] + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
                prefetch_line(X, run[i] * X.strides[0] + byte)
        _pack_row_words(X, run, start, scratch.left, scratch.right, column_totals)


@register_primitive(infer_void_type)
def _pack_row_words(
    emitter: Emitter, X: Buffer, run: Buffer, start: Value, left: Buffer, right: Buffer, column_totals: Buffer
) -> None:
    """Pack the rows `X[run[start : start + INTEGERS_PER_WORD]]` into the 32-bit words of `left` and `right`.

    Rows past the end of `run` are zero. The column sums and maxima in `column_totals` are updated.
    """
    builder = emitter.builder
    element_bits = 32 // INTEGERS_PER_WORD
    step_count = builder.udiv(left.shape[0], column_totals.shape[1])
    step = builder.udiv(start, INDEX(INTEGERS_PER_WORD))
    indices = [builder.add(start, INDEX(i)) for i in range(INTEGERS_PER_WORD)]
    last_index = builder.sub(run.shape[0], INDEX(1))
    rows = [builder.sext(run.load_scalar(emitter.call_intrinsic("smin", i, last_index)), INDEX) for i in indices]
    masks = [
        emitter.broadcast_scalar(builder.sext(builder.icmp_signed("<=", i, last_index), INT32), WORDS_PER_VECTOR)
        for i in indices
    ]
    sign_bits = emitter.broadcast_scalar(
        INT32(sum(LEFT_OFFSET << i * element_bits for i in range(INTEGERS_PER_WORD))), WORDS_PER_VECTOR
    )
    with cgutils.for_range_slice(builder, INDEX(0), column_totals.shape[1], INDEX(WORDS_PER_VECTOR)) as (j, _):
        sum_pointer = column_totals.get_address(INDEX(_SUM), j, span=WORDS_PER_VECTOR)
        maximum_pointer = column_totals.get_address(INDEX(_MAXIMUM), j, span=WORDS_PER_VECTOR)
        total = emitter.load_vector(sum_pointer, INT32, WORDS_PER_VECTOR)
        maximum = emitter.load_vector(maximum_pointer, INT32, WORDS_PER_VECTOR)
        words = WORD_VECTOR(None)
        for i, values in enumerate(load_row_vectors(emitter, X, rows, j)):
            x = builder.and_(builder.zext(values, WORD_VECTOR), masks[i])
            words = builder.or_(
                words, builder.shl(x, emitter.broadcast_scalar(INT32(i * element_bits), WORDS_PER_VECTOR))
            )
            total = builder.add(total, x)
            maximum = emitter.call_intrinsic("umax", maximum, x)
        panel_step = builder.add(builder.mul(builder.udiv(j, INDEX(INTEGER_BLOCK_COLUMNS)), step_count), step)
        offset = builder.add(
            builder.mul(panel_step, INDEX(INTEGER_BLOCK_COLUMNS)), builder.urem(j, INDEX(INTEGER_BLOCK_COLUMNS))
        )
        emitter.store_vector(left.get_address(offset, span=WORDS_PER_VECTOR), words)
        emitter.store_vector(right.get_address(offset, span=WORDS_PER_VECTOR), builder.xor(words, sign_bits))
        emitter.store_vector(sum_pointer, total)
        emitter.store_vector(maximum_pointer, maximum)


@register_helper
def _update_mean(X: np.ndarray, run: np.ndarray, k: int, moments: RunningMoments, scratch: ByteScratch) -> float:
    """Add the rows `X[run]` to the weight sum and mean of class `k` in `moments`.

    Return the coefficient of the outer product of `scratch.mean_differences` in the scatter update.
    """
    previous_weight = moments.weight_sums[k]
    run_weight = float(run.size)
    moments.weight_sums[k] = previous_weight + run_weight
    run_fraction = run_weight / (previous_weight + run_weight)
    if previous_weight == 0:
        for j in range(X.shape[1]):
            moments.reference_points[k, j] = X[run[0], j]
    for j in range(X.shape[1]):
        total = scratch.column_totals[_SUM, j]
        difference = (total - run_weight * moments.reference_points[k, j]) / run_weight - moments.mean_offsets[k, j]
        moments.mean_offsets[k, j] += run_fraction * difference
        moments.magnitudes[j] = max(moments.magnitudes[j], scratch.column_totals[_MAXIMUM, j])
        scratch.right_sums[j] = total - run_weight * LEFT_OFFSET
        scratch.mean_differences[j] = difference
    return float(previous_weight * run_fraction)


@register_helper
def _add_products(scratch: ByteScratch, row_count: int, difference_weight: float, scatter: np.ndarray) -> None:
    """Add the scatter of the `row_count` rows packed in `scratch` to the upper triangle of `scatter`.

    Also add `difference_weight` times the outer product of `scratch.mean_differences`.
    """
    d = len(scatter)
    products = scratch.products
    differences = scratch.mean_differences
    step_capacity = scratch.left.size // products.shape[1]
    step_count = (row_count + INTEGERS_PER_WORD - 1) // INTEGERS_PER_WORD
    run_weight = float(row_count)
    reciprocal = 1 / row_count
    prefetch_stride = min(CACHE_LINE_BYTES, 8 * INTEGER_BLOCK_ROWS * INTEGER_BLOCK_COLUMNS // step_count)
    for row_start in range(0, d, INTEGER_BLOCK_ROWS):
        column_start = row_start // INTEGER_BLOCK_COLUMNS * INTEGER_BLOCK_COLUMNS
        left_layout = (column_start * step_capacity + row_start - column_start, 1, INTEGER_BLOCK_COLUMNS)
        for j in range(column_start, d, INTEGER_BLOCK_COLUMNS):
            # The rows of `scatter` are prefetched while their products are computed.
            prefetch = (np.int64(scatter.ctypes.data) + 8 * (row_start * d + j * INTEGER_BLOCK_ROWS), prefetch_stride)
            multiply_words(
                scratch.left, left_layout, scratch.right, j * step_capacity, step_count, products, (0, j), prefetch
            )
        for i in range(row_start, min(row_start + INTEGER_BLOCK_ROWS, d)):
            total = float(scratch.column_totals[_SUM, i])
            weighted_difference = difference_weight * differences[i]
            scatter_row = scatter[i]
            product_row = products[i - row_start]
            for j in range(column_start, d):
                run_scatter = (run_weight * product_row[j] - total * scratch.right_sums[j]) * reciprocal
                scatter_row[j] += run_scatter + weighted_difference * differences[j]
