"""Reductions over the lanes of tiles whose lanes are samples, and the square root that weights them."""

import functools

from llvmlite import ir
from numba import types

from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.emitter import (
    INDEX,
    Buffer,
    Emitter,
    Value,
    infer_void_type,
    make_vector_type,
    register_primitive,
)
from fastgd.kernels.simd.dot_products import sum_four_vectors
from fastgd.kernels.simd.lanes import register_elementwise
from fastgd.kernels.simd.microkernel import Block, sum_steps
from fastgd.kernels.simd.transposition import QUAD

GRAM_BLOCK_ROWS = processor.TILE.vector_count  # times `QUAD` columns: the accumulator count of the micro-kernel


@register_elementwise
def compute_sqrt(emitter: Emitter, x: Value) -> Value:
    return emitter.call_intrinsic("sqrt", x)


def _reduce_by_comparison(emitter: Emitter, lanes: list[Value], operator: str) -> Value:
    builder = emitter.builder
    return emitter.reduce_lanes(lanes, lambda a, b: builder.select(builder.fcmp_ordered(operator, a, b), a, b))


@register_primitive(lambda lanes: lanes.dtype)
def find_min(emitter: Emitter, lanes: list[Value]) -> Value:
    return _reduce_by_comparison(emitter, lanes, "<")


@register_primitive(lambda lanes: lanes.dtype)
def find_max(emitter: Emitter, lanes: list[Value]) -> Value:
    return _reduce_by_comparison(emitter, lanes, ">")


@register_primitive(lambda a, b: types.boolean)
def has_less(emitter: Emitter, a: list[Value], b: list[Value]) -> Value:
    """Return whether a < b in any lane."""
    builder = emitter.builder
    bitmask_type = ir.IntType(a[0].type.count)
    mask = functools.reduce(builder.or_, [builder.fcmp_ordered("<", *pair) for pair in zip(a, b, strict=True)])
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bitmask_type), bitmask_type(0))


@register_primitive(infer_void_type)
def add_gram_block(emitter: Emitter, tiles: Buffer, tile_count: Value, i: Value, j: Value, gram: Buffer) -> None:
    """Add the dot products of tile rows, over all lanes of `tiles[:tile_count]`, to one block of the matrix `gram`.

    The block has `GRAM_BLOCK_ROWS` rows from `i` and `QUAD` columns from `j`. Callers pad `tiles` and `gram`.
    """
    builder = emitter.builder
    length = tiles.vector_length
    rows = [builder.add(i, INDEX(offset)) for offset in range(GRAM_BLOCK_ROWS)]
    columns = [builder.add(j, INDEX(offset)) for offset in range(QUAD)]

    def add_tile(sums: Block, tile: Value) -> Block:
        def load_vector(row: Value, lane: int) -> Value:
            return emitter.load_vector(tiles.get_address(tile, row, INDEX(lane)), tiles.element_type, length)

        sums = [list(row_sums) for row_sums in sums]
        for lane in range(0, tiles.lane_count, length):
            row_vectors = [load_vector(row, lane) for row in rows]
            for index, column in enumerate(columns):
                column_vector = load_vector(column, lane)
                for row_sums, row_vector in zip(sums, row_vectors, strict=True):
                    row_sums[index] = emitter.multiply_add(row_vector, column_vector, row_sums[index])
                emitter.insert_load_barrier([row_sums[index] for row_sums in sums])
        return sums

    zeros = [[make_vector_type(tiles.dtype)(0.0)] * QUAD] * GRAM_BLOCK_ROWS
    for row, row_sums in zip(rows, sum_steps(emitter, zeros, tile_count, add_tile), strict=True):
        pointer = gram.get_address(row, j, span=QUAD)
        totals = emitter.convert_vector(sum_four_vectors(emitter, row_sums), tiles.dtype, gram.dtype)
        emitter.store_vector(pointer, builder.fadd(totals, emitter.load_vector(pointer, gram.element_type, QUAD)))
