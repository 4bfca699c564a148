"""Primitives for integer screening. Each processes one input row, with its features or classes in the lanes.

A *key* is a uint32 with the sort order of a float32, whose lowest bits are replaced by a class index. The minimum key
therefore gives both a class and a lower bound on all of the floats.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types

from fastgd.kernels.compiler.emitter import INDEX, INT32, Buffer, Emitter, Value, register_primitive
from fastgd.kernels.compiler.processor import TILE, IntegerProduct
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.integer_products import (
    INTEGER_BLOCK_COLUMNS,
    LANE_INDICES,
    WORD_VECTOR,
    WORDS_PER_VECTOR,
    load_row_vectors,
)

# The rows of a table with one column per product.
TABLE_STEP, TABLE_OFFSET, TABLE_WEIGHT_NORM, TABLE_RESIDUAL_NORM, TABLE_SLACK = range(5)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), WORDS_PER_VECTOR)
_ZEROS = _FLOAT_VECTOR(0.0)
_ROUNDER = 1.5 * 2**23  # adding this rounds a float32 to an integer, which is left in the lowest bits
_SIGN_BIT = -(2**31)
FRACTION_ROW_COUNT = 4  # rows in one call of `multiply_fractions`
FRACTION_STEP = 2.0**-15

Reduction = tuple[Value, Callable[[Value, Value], Value]]  # an initial vector, and the function that combines lanes


def _emit_reductions(
    emitter: Emitter, stop: Value, reductions: list[Reduction], update_totals: Callable[..., list[Value]]
) -> list[Value]:
    """Call `update_totals(j, *totals)` for each vector below `stop`, and reduce each total to a scalar.

    `stop` must be a whole number of panels. Each vector of a panel has separate totals, to shorten dependency chains.
    """
    builder = emitter.builder
    slots = [
        [cgutils.alloca_once_value(builder, initial) for initial, _ in reductions]
        for _ in range(INTEGER_BLOCK_COLUMNS // WORDS_PER_VECTOR)
    ]
    with cgutils.for_range_slice(builder, INDEX(0), stop, INDEX(INTEGER_BLOCK_COLUMNS)) as (j, _):
        for i, vector_slots in enumerate(slots):
            totals = update_totals(builder.add(j, INDEX(i * WORDS_PER_VECTOR)), *map(builder.load, vector_slots))
            for slot, total in zip(vector_slots, totals, strict=True):
                builder.store(total, slot)
        latch_block = builder.block
    emitter.disable_unrolling(latch_block)
    return [
        emitter.reduce_lanes([builder.load(vector_slots[i]) for vector_slots in slots], combine)
        for i, (_, combine) in enumerate(reductions)
    ]


def _emit_min_key(emitter: Emitter, stop: Value, compute_keys: Callable[[Value], Value]) -> Value:
    """Return the unsigned minimum of `compute_keys(j)` over the vectors below `stop`."""
    select_min = functools.partial(emitter.call_intrinsic, "umin")
    reductions: list[Reduction] = [(WORD_VECTOR(-1), select_min)]
    return _emit_reductions(emitter, stop, reductions, lambda j, minimum: [select_min(compute_keys(j), minimum)])[0]


def _emit_sortable_bits(emitter: Emitter, bits: Value) -> Value:
    """Return unsigned integers with the sort order of the float32 values whose `bits` are given."""
    builder = emitter.builder
    return builder.xor(bits, builder.or_(builder.ashr(bits, bits.type(31)), bits.type(_SIGN_BIT)))


def _load_vector(emitter: Emitter, array: Buffer, *index: Value) -> Value:
    return emitter.load_vector(array.get_address(*index, span=WORDS_PER_VECTOR), array.element_type, WORDS_PER_VECTOR)


@register_primitive(lambda *argument_types: types.UniTuple(types.float32, 2))
def standardize_row(emitter: Emitter, X: Buffer, i: Value, center: Buffer, scales: Buffer, u: Buffer) -> list[Value]:
    """Set u = (X[i] - center) * scales, zero-padded. Return its maximum magnitude and its sum of squares."""
    builder = emitter.builder

    def select_max(a: Value, b: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    def update_totals(j: Value, magnitude: Value, square_sum: Value) -> list[Value]:
        (x,) = load_row_vectors(emitter, X, [i], j)
        centered = builder.fsub(emitter.convert_vector(x, X.dtype, center.dtype), _load_vector(emitter, center, j))
        scaled = emitter.convert_vector(builder.fmul(centered, _load_vector(emitter, scales, j)), center.dtype, u.dtype)
        emitter.store_vector(u.get_address(j, span=WORDS_PER_VECTOR), scaled)
        return [
            select_max(emitter.call_intrinsic("fabs", scaled), magnitude),
            emitter.multiply_add(scaled, scaled, square_sum),
        ]

    return _emit_reductions(emitter, u.shape[0], [(_ZEROS, select_max), (_ZEROS, builder.fadd)], update_totals)


@register_primitive(lambda *argument_types: types.float32)
def quantize_row(emitter: Emitter, u: Buffer, scale: Value, words: Buffer, start: Value) -> Value:
    """Store round(`u` * `scale`) in `words[start:]` as a left operand. Return the sum of squared rounding errors."""
    return _emit_quantization(emitter, TILE.integer_product, u, scale, words, start)


@register_primitive(lambda *argument_types: types.float32)
def quantize_narrow_row(emitter: Emitter, u: Buffer, scale: Value, words: Buffer, start: Value) -> Value:
    """Do what `quantize_row` does, for `multiply_narrow_words`."""
    return _emit_quantization(emitter, TILE.narrow_product or TILE.integer_product, u, scale, words, start)


def _emit_quantization(
    emitter: Emitter, product: IntegerProduct, u: Buffer, scale: Value, words: Buffer, start: Value
) -> Value:
    builder = emitter.builder
    integer_type = ir.IntType(product.element_bits)
    scales = emitter.broadcast_scalar(scale, WORDS_PER_VECTOR)
    word_count = builder.udiv(u.shape[0], INDEX(product.integers_per_word))
    words.get_address(builder.add(start, builder.sub(word_count, INDEX(1))))  # bounds check
    pointer = builder.bitcast(words.get_address(start), integer_type.as_pointer())
    rounder = _FLOAT_VECTOR(_ROUNDER + product.left_offset)

    def update_totals(j: Value, square_sum: Value) -> list[Value]:
        x = _load_vector(emitter, u, j)
        shifted = emitter.multiply_add(x, scales, rounder)
        integers = builder.trunc(builder.bitcast(shifted, WORD_VECTOR), ir.VectorType(integer_type, WORDS_PER_VECTOR))
        emitter.store_vector(emitter.offset_pointer(pointer, j), integers)
        residual = emitter.multiply_add(x, scales, builder.fsub(rounder, shifted))
        return [emitter.multiply_add(residual, residual, square_sum)]

    return _emit_reductions(emitter, u.shape[0], [(_ZEROS, builder.fadd)], update_totals)[0]


@register_primitive(lambda *argument_types: types.UniTuple(types.float32, 4))
def compute_dot_products(emitter: Emitter, matrix: Buffer, rows: list[Value], u: Buffer) -> list[Value]:
    """Return matrix[k] @ u for the two indices k in `rows`, followed by the two values of |matrix[k]| @ |u|."""
    take_magnitudes = functools.partial(emitter.call_intrinsic, "fabs")

    def update_totals(j: Value, *totals: Value) -> list[Value]:
        x = _load_vector(emitter, u, j)
        weights = [_load_vector(emitter, matrix, k, j) for k in rows]
        factors = [(weight, x) for weight in weights] + [(take_magnitudes(w), take_magnitudes(x)) for w in weights]
        return [emitter.multiply_add(*pair, total) for pair, total in zip(factors, totals, strict=True)]

    return _emit_reductions(emitter, u.shape[0], [(_ZEROS, emitter.builder.fadd)] * 4, update_totals)


def pack_fractions(fractions: np.ndarray) -> np.ndarray:
    """Pack a matrix of `fractions` in (-1, 1), padded to whole panels, as 16-bit fixed-point numbers in int32 words.

    The high halves of a vector of words hold a panel's first vector, and the low halves its second. Each number is
    read with an error below `FRACTION_STEP`, although a high half is read with its low half attached.
    """
    levels = np.floor(fractions / FRACTION_STEP).astype(np.int32).reshape(len(fractions), -1, 2, WORDS_PER_VECTOR)
    return (levels[:, :, 0] << 16 | levels[:, :, 1] & 0xFFFF).reshape(len(fractions), -1)


@register_primitive(lambda *argument_types: types.UniTuple(types.float32, FRACTION_ROW_COUNT))
def multiply_fractions(emitter: Emitter, words: Buffer, rows: list[Value], u: Buffer) -> list[Value]:
    """Return `fractions[k] @ u` for each k in `rows`, where `words` is `pack_fractions(fractions)`."""
    builder = emitter.builder
    halves = itertools.cycle(range(2))

    def update_totals(j: Value, *totals: Value) -> list[Value]:
        half = next(halves)
        x = _load_vector(emitter, u, j)
        start = builder.lshr(builder.sub(j, INDEX(half * WORDS_PER_VECTOR)), INDEX(1))
        levels = [builder.shl(_load_vector(emitter, words, k, start), WORD_VECTOR(16 * half)) for k in rows]
        weights = [builder.sitofp(level, _FLOAT_VECTOR) for level in levels]
        return [emitter.multiply_add(weight, x, total) for weight, total in zip(weights, totals, strict=True)]

    totals = _emit_reductions(emitter, u.shape[0], [(_ZEROS, builder.fadd)] * len(rows), update_totals)
    return [builder.fmul(total, total.type(2.0**-31)) for total in totals]


@register_primitive(lambda *argument_types: types.uint32)
def compute_bound_keys(
    emitter: Emitter,
    sums: Buffer,
    i: Value,
    model_arrays: list[Buffer],
    model_sizes: list[Value],
    row_terms: list[Value],
) -> Value:
    """Replace the first layer of sums[i] by the keys of the deviances' lower bounds, and return the minimum key.

    `model_arrays` is (offset_sums, table, curvatures), and `model_sizes` is (class_count, spike_count, class_mask), all
    from a `QuantizedModel`. `row_terms` is the row's quantization step, the multipliers of the table's weight norm and
    residual norm in the error bound, its sum of squares, and its slack.
    """
    builder = emitter.builder
    offset_sums, table, curvatures = model_arrays
    class_count, spike_count, class_mask = model_sizes
    step, row_error, norm_bound, square_sum, slack = (
        emitter.broadcast_scalar(term, WORDS_PER_VECTOR) for term in row_terms
    )
    value_mask = emitter.broadcast_scalar(builder.not_(builder.trunc(class_mask, INT32)), WORDS_PER_VECTOR)
    padded_class_count = curvatures.shape[0]

    def load_table(row: int, column: Value) -> Value:
        return _load_vector(emitter, table, INDEX(row), column)

    def estimate_product(column: Value) -> Value:
        integers = builder.sub(_load_vector(emitter, sums, i, column), _load_vector(emitter, offset_sums, column))
        product = builder.fmul(builder.sitofp(integers, _FLOAT_VECTOR), step)
        return emitter.multiply_add(product, load_table(TABLE_STEP, column), load_table(TABLE_OFFSET, column))

    def add_error_bound(value: Value, column: Value) -> Value:
        return emitter.multiply_add(
            load_table(TABLE_WEIGHT_NORM, column),
            row_error,
            emitter.multiply_add(load_table(TABLE_RESIDUAL_NORM, column), norm_bound, value),
        )

    def add_quadratic_terms(bound: Value, k: Value) -> Value:
        total = cgutils.alloca_once_value(builder, _ZEROS)
        start = builder.add(k, padded_class_count)
        with cgutils.for_range_slice(builder, start, builder.add(start, spike_count), class_count) as (column, _):
            z = estimate_product(column)
            builder.store(emitter.multiply_add(z, z, builder.load(total)), total)
        max_spike_norm = add_error_bound(emitter.call_intrinsic("sqrt", builder.load(total)), start)
        isotropic_bound = emitter.multiply_add(_load_vector(emitter, curvatures, k), square_sum, bound)
        return builder.fsub(isotropic_bound, emitter.multiply_add(max_spike_norm, max_spike_norm, slack))

    def compute_keys(k: Value) -> Value:
        linear_bound = builder.fsub(estimate_product(k), add_error_bound(load_table(TABLE_SLACK, k), k))
        bound = cgutils.alloca_once_value(builder, linear_bound)
        has_spikes = builder.icmp_signed("!=", spike_count, INDEX(0))
        with builder.if_then(builder.and_(has_spikes, builder.icmp_signed("<", k, class_count))):
            builder.store(add_quadratic_terms(linear_bound, k), bound)
        sortable_bits = _emit_sortable_bits(emitter, builder.bitcast(builder.load(bound), WORD_VECTOR))
        class_indices = builder.or_(emitter.broadcast_scalar(builder.trunc(k, INT32), WORDS_PER_VECTOR), LANE_INDICES)
        keys = builder.or_(builder.and_(sortable_bits, value_mask), class_indices)
        emitter.store_vector(sums.get_address(i, k, span=WORDS_PER_VECTOR), keys)
        return keys

    return _emit_min_key(emitter, padded_class_count, compute_keys)


@register_primitive(lambda *argument_types: types.uint32)
def find_next_key(emitter: Emitter, keys: Buffer, i: Value, key_count: Value, key: Value) -> Value:
    """Return the smallest element of keys[i, :key_count] that exceeds `key`. One must exist."""
    builder = emitter.builder
    base = builder.add(builder.trunc(key, INT32), INT32(1))

    def subtract_base(k: Value) -> Value:  # smaller keys wrap around to large values
        return builder.sub(_load_vector(emitter, keys, i, k), emitter.broadcast_scalar(base, WORDS_PER_VECTOR))

    return builder.add(base, _emit_min_key(emitter, key_count, subtract_base))


@register_primitive(lambda *argument_types: types.int64)
def append_keys(
    emitter: Emitter, keys: Buffer, i: Value, key_count: Value, key_range: list[Value], selected: Buffer, length: Value
) -> Value:
    """Append the elements of keys[i, :key_count] in `key_range` to `selected[:length]`, and return the new length.

    `key_range` is an exclusive minimum and an inclusive maximum that is no smaller.
    """
    builder = emitter.builder
    minimum, maximum = (builder.trunc(key, INT32) for key in key_range)
    base = emitter.broadcast_scalar(builder.add(minimum, INT32(1)), INTEGER_BLOCK_COLUMNS)
    span = emitter.broadcast_scalar(builder.sub(maximum, minimum), INTEGER_BLOCK_COLUMNS)
    length_slot = cgutils.alloca_once_value(builder, length)
    with cgutils.for_range_slice(builder, INDEX(0), key_count, INDEX(INTEGER_BLOCK_COLUMNS)) as (k, _):
        panel = emitter.load_vector(keys.get_address(i, k, span=INTEGER_BLOCK_COLUMNS), INT32, INTEGER_BLOCK_COLUMNS)
        is_selected = builder.icmp_unsigned("<", builder.sub(panel, base), span)  # smaller keys wrap around
        mask = builder.zext(builder.bitcast(is_selected, ir.IntType(INTEGER_BLOCK_COLUMNS)), INDEX)
        mask_slot = cgutils.alloca_once_value(builder, mask)
        start = builder.load(length_slot)
        stop = builder.add(start, builder.ctpop(mask))
        with cgutils.for_range_slice(builder, start, stop, INDEX(1)) as (index, _):
            mask = builder.load(mask_slot)
            key = keys.load_scalar(i, builder.add(k, builder.cttz(mask, cgutils.true_bit)))
            builder.store(builder.zext(key, INDEX), selected.get_address(index))
            builder.store(builder.and_(mask, builder.sub(mask, INDEX(1))), mask_slot)
            latch_block = builder.block
        emitter.disable_unrolling(latch_block)
        builder.store(stop, length_slot)
    return builder.load(length_slot)


@register_primitive(lambda value: types.uint32)
def encode_key(emitter: Emitter, value: Value) -> Value:
    """Return the key of the float32 `value`, with no class index."""
    return _emit_sortable_bits(emitter, emitter.builder.bitcast(value, INT32))


@register_primitive(lambda key: types.float32)
def decode_key(emitter: Emitter, key: Value) -> Value:
    """Return the float32 that `key` encodes."""
    builder = emitter.builder
    bits = builder.trunc(key, INT32)
    flipped_bits = builder.or_(builder.ashr(builder.not_(bits), INT32(31)), INT32(_SIGN_BIT))
    return builder.bitcast(builder.xor(bits, flipped_bits), ir.FloatType())
