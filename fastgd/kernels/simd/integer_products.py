"""The micro-kernel for 8-bit or 16-bit integers, which are packed into 32-bit *words*.

    sums[i, j] = the sum over the steps of left[i, step] @ right[step, j]

Contract. A block of sums has `INTEGER_BLOCK_ROWS` rows and `INTEGER_BLOCK_COLUMNS` columns. The right words are
contiguous within a step, and hold signed integers. The left words may have any strides, and hold signed integers plus
`LEFT_OFFSET`. Sums are exact modulo 2^32. There is no edge handling: callers pad with zeros.

`multiply_narrow_words` uses `TILE.narrow_product`, and that product's `left_offset`. Its sums are exact only if
`compute_narrow_magnitudes` of the right integers, times the largest left byte, fits in int16.
"""

import functools
import itertools

import numpy as np
from llvmlite import ir

from fastgd.kernels.compiler.emitter import INDEX, INT32, Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.processor import TILE, IntegerProduct
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.lanes import emit_prefetch, store_vectors
from fastgd.kernels.simd.microkernel import Block, sum_steps

WORDS_PER_VECTOR = TILE.vector_bits // 32
WORD_VECTOR = ir.VectorType(INT32, WORDS_PER_VECTOR)
LANE_INDICES = WORD_VECTOR(list(range(WORDS_PER_VECTOR)))
INTEGER_BLOCK_COLUMNS = 2 * WORDS_PER_VECTOR
INTEGER_BLOCK_ROWS = 8 if TILE.vector_count > 3 else 4
QUANTIZED_DTYPE = np.dtype(f"i{TILE.integer_product.element_bits // 8}")
INTEGERS_PER_WORD = 4 // QUANTIZED_DTYPE.itemsize
LEFT_OFFSET = TILE.integer_product.left_offset


def pack_words(integers: np.ndarray, product: IntegerProduct = TILE.integer_product) -> np.ndarray:
    """Pack the matrix `integers` into int32 words, as the right operand of `product`.

    `integers` has one row per output column, and must be padded to complete blocks and words.
    """
    words = np.ascontiguousarray(integers, f"i{product.element_bits // 8}").view(np.int32)
    return words.reshape(-1, INTEGER_BLOCK_COLUMNS, words.shape[1]).swapaxes(1, 2).ravel()


def compute_narrow_magnitudes(matrix: np.ndarray, product: IntegerProduct) -> np.ndarray:
    """Return, for each row of `matrix` (..., padded d), the largest sum of one sign within a 16-bit sum of `product`.

    Such a sum takes the first or the second pair of bytes of `product.narrow_step_count` consecutive words.
    """
    shape = (*matrix.shape[:-1], -1, product.narrow_step_count, 2, 2)
    totals = np.einsum("...shb->...h", matrix.reshape(shape))
    absolute_totals = np.einsum("...shb->...h", np.abs(matrix).reshape(shape))
    return np.asarray((absolute_totals + np.abs(totals)).max(axis=(-2, -1)) / 2)


def load_row_vectors(emitter: Emitter, X: Buffer, rows: list[Value], j: Value) -> list[Value]:
    """Return the vector that starts at `X[i, j]` for each i in `rows`, zero-padded. Rows must be contiguous."""
    builder = emitter.builder
    remainder = builder.sub(X.shape[1], j)
    pointers = [emitter.offset_pointer(X.get_address(i, INDEX(0)), j) for i in rows]
    slots = [cgutils.alloca_once(builder, ir.VectorType(X.element_type, WORDS_PER_VECTOR)) for _ in rows]
    with builder.if_else(builder.icmp_signed(">=", remainder, INDEX(WORDS_PER_VECTOR)), likely=True) as (full, partial):
        with full:
            for pointer, slot in zip(pointers, slots, strict=True):
                builder.store(emitter.load_vector(pointer, X.element_type, WORDS_PER_VECTOR), slot)
        with partial:  # masked loads are slow on most processors
            mask = builder.icmp_signed(
                "<", LANE_INDICES, emitter.broadcast_scalar(builder.trunc(remainder, INT32), WORDS_PER_VECTOR)
            )
            for pointer, slot in zip(pointers, slots, strict=True):
                builder.store(emitter.load_masked_vector(pointer, mask, X.element_type), slot)
    return [builder.load(slot) for slot in slots]


@register_primitive(infer_void_type)
def multiply_words(
    emitter: Emitter,
    left: Buffer,
    left_layout: list[Value],
    right: Buffer,
    right_start: Value,
    step_count: Value,
    sums: Buffer,
    output_index: list[Value],
    prefetch: list[Value],
) -> None:
    """Multiply `left` by `right` over `step_count` steps, and store the int32 block at `sums[output_index]`.

    `left_layout` is (start, row stride, step stride), and `prefetch` is (address, bytes per step).
    """
    builder = emitter.builder
    left_start, row_stride, step_stride = left_layout
    prefetch_address, prefetch_stride = prefetch
    row_starts = [builder.add(left_start, builder.mul(row_stride, INDEX(i))) for i in range(INTEGER_BLOCK_ROWS)]

    def add_step(block: Block, step: Value) -> Block:
        address = builder.inttoptr(prefetch_address, cgutils.voidptr_t)
        emit_prefetch(emitter, address, builder.mul(step, prefetch_stride), include_l1=False)
        pointer = right.get_address(
            builder.add(right_start, builder.mul(step, INDEX(INTEGER_BLOCK_COLUMNS))), span=INTEGER_BLOCK_COLUMNS
        )
        vectors = [
            emitter.load_vector(emitter.offset_pointer(pointer, j), INT32, WORDS_PER_VECTOR)
            for j in range(0, INTEGER_BLOCK_COLUMNS, WORDS_PER_VECTOR)
        ]
        left_indices = [builder.add(start, builder.mul(step, step_stride)) for start in row_starts]
        words = [emitter.broadcast_scalar(left.load_scalar(index), WORDS_PER_VECTOR) for index in left_indices]
        return [
            [_add_word_products(emitter, total, word, vector) for total, vector in zip(totals, vectors, strict=True)]
            for totals, word in zip(block, words, strict=True)
        ]

    zero_block = [[WORD_VECTOR(None)] * (INTEGER_BLOCK_COLUMNS // WORDS_PER_VECTOR)] * INTEGER_BLOCK_ROWS
    for i, totals in enumerate(sum_steps(emitter, zero_block, step_count, add_step)):
        store_vectors(
            emitter,
            sums.get_address(builder.add(output_index[0], INDEX(i)), output_index[1], span=INTEGER_BLOCK_COLUMNS),
            totals,
        )


@register_primitive(infer_void_type)
def multiply_narrow_words(
    emitter: Emitter,
    left: Buffer,
    left_start: Value,
    right: Buffer,
    right_start: Value,
    step_count: Value,
    sums: Buffer,
    output_index: list[Value],
    prefetch: list[Value],
) -> None:
    """Do what `multiply_words` does by `TILE.narrow_product`, for consecutive left rows of `step_count` words.

    `step_count` must be a multiple of the product's `narrow_step_count`. Without such a product, this does nothing.
    """
    if (product := TILE.narrow_product) is None:
        return
    builder = emitter.builder
    prefetch_address, prefetch_stride = prefetch
    byte_vector = ir.VectorType(ir.IntType(8), 4 * WORDS_PER_VECTOR)
    short_vector = ir.VectorType(ir.IntType(16), 2 * WORDS_PER_VECTOR)
    columns = range(0, INTEGER_BLOCK_COLUMNS, WORDS_PER_VECTOR)
    rows = [INDEX(i) for i in range(INTEGER_BLOCK_ROWS)]
    left_pointers = [left.get_address(builder.add(left_start, builder.mul(step_count, i))) for i in rows]
    word_count = builder.mul(step_count, INDEX(INTEGER_BLOCK_ROWS))
    left.get_address(builder.add(left_start, builder.sub(word_count, INDEX(1))))  # bounds check
    # The 32-bit totals stay in memory, since the 16-bit sums fill the registers.
    row_pointers = [
        sums.get_address(builder.add(output_index[0], i), output_index[1], span=INTEGER_BLOCK_COLUMNS) for i in rows
    ]
    total_pointers = [emitter.offset_pointer(pointer, j) for pointer in row_pointers for j in columns]
    for pointer in total_pointers:
        emitter.store_vector(pointer, WORD_VECTOR(None))

    def add_step(block: Block, step: Value) -> None:
        pointer = right.get_address(
            builder.add(right_start, builder.mul(step, INDEX(INTEGER_BLOCK_COLUMNS))), span=INTEGER_BLOCK_COLUMNS
        )
        vectors = [emitter.load_vector(emitter.offset_pointer(pointer, j), INT32, WORDS_PER_VECTOR) for j in columns]
        for row_sums, left_pointer in zip(block, left_pointers, strict=True):
            word = builder.load(emitter.offset_pointer(left_pointer, step), typ=INT32)
            words = emitter.broadcast_scalar(word, WORDS_PER_VECTOR)
            for j, vector in enumerate(vectors):
                operands = [builder.bitcast(operand, byte_vector) for operand in (words, vector)]
                pair_sums = emitter.call_function(f"llvm.{product.instruction}", short_vector, operands)
                row_sums[j] = builder.add(row_sums[j], pair_sums)
            emitter.insert_load_barrier(row_sums)

    with cgutils.for_range_slice(builder, INDEX(0), step_count, INDEX(product.narrow_step_count)) as (first_step, _):
        address = builder.inttoptr(prefetch_address, cgutils.voidptr_t)
        emit_prefetch(emitter, address, builder.mul(first_step, prefetch_stride), include_l1=False)
        block = [[short_vector(None)] * len(columns) for _ in rows]
        for step in range(product.narrow_step_count):
            add_step(block, builder.add(first_step, INDEX(step)))
        for pointer, narrow_sums in zip(total_pointers, itertools.chain(*block), strict=True):
            widened = emitter.call_function("llvm.x86.avx2.pmadd.wd", WORD_VECTOR, [narrow_sums, short_vector(1)])
            emitter.store_vector(pointer, builder.add(emitter.load_vector(pointer, INT32, WORDS_PER_VECTOR), widened))
        latch_block = builder.block
    emitter.disable_unrolling(latch_block)


def _add_word_products(emitter: Emitter, total: Value, left: Value, right: Value) -> Value:
    """Return `total` plus the dot product of the integers in each pair of words of `left` and `right`."""
    # Newer LLVM versions take byte vectors, and upgrade this signature.
    if instruction := TILE.integer_product.instruction:
        return emitter.call_function(f"llvm.{instruction}.{TILE.vector_bits}", total.type, [total, left, right])
    builder = emitter.builder
    length = WORDS_PER_VECTOR * INTEGERS_PER_WORD
    narrow_type = ir.VectorType(ir.IntType(TILE.integer_product.element_bits), length)
    wide_type = ir.VectorType(INT32, length)
    widen_left = builder.zext if LEFT_OFFSET else builder.sext
    left_integers = widen_left(builder.bitcast(left, narrow_type), wide_type)
    products = builder.mul(left_integers, builder.sext(builder.bitcast(right, narrow_type), wide_type))
    terms = [
        emitter.shuffle_vectors(products, products, range(start, length, INTEGERS_PER_WORD))
        for start in range(INTEGERS_PER_WORD)
    ]
    return builder.add(total, functools.reduce(builder.add, terms))
