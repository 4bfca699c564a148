"""Primitives on single SIMD vectors, whose lanes belong to different models."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.emitter import (
    INDEX,
    Buffer,
    Emitter,
    Lanes,
    Value,
    infer_void_type,
    make_vector_type,
    register_primitive,
)
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES, emit_prefetch, register_elementwise
from fastgd.kernels.simd.microkernel import sum_steps

PANEL_SIZE = 4  # the number of matrix rows in a panel

# The memory layouts of the lanes' inputs.
GATHERED = 0  # at arbitrary offsets
CONTIGUOUS = 1
BROADCAST = 2  # all at the same address
ROW_PARALLEL = 3  # there is one model, and each lane sums a subset of its rows


def infer_vector_type(array: Any, *other_arguments: Any) -> Any:
    """Return the Numba type of one vector of the elements of `array`."""
    return Lanes(array.dtype, 1)


def _emit_address(emit: Emitter, array: Buffer, index: Value, offset: int = 0) -> Value:
    return array.get_address(
        emit.builder.mul(emit.builder.add(index, INDEX(offset)), INDEX(array.vector_length)), span=array.vector_length
    )


def _emit_load(emit: Emitter, array: Buffer, index: Value, offset: int = 0) -> Value:
    return emit.load_vector(_emit_address(emit, array, index, offset), array.element_type, array.vector_length)


@register_primitive(lambda array: types.int64)
def get_vector_width(emit: Emitter, array: Buffer) -> Value:
    """Return the number of lanes in a vector of the dtype of `array`, as a compile-time constant."""
    return INDEX(array.vector_length)


@register_primitive(infer_vector_type)
def make_zero_vector(emit: Emitter, like: Buffer) -> list[Value]:
    """Return a vector of zeros with the dtype of `like`."""
    return [make_vector_type(like.dtype)(0.0)]


@register_primitive(infer_vector_type)
def load_vector(emit: Emitter, array: Buffer, index: Value) -> list[Value]:
    """Return the SIMD vector at `index` in the flat `array`. `index` counts vectors, not elements."""
    return [_emit_load(emit, array, index)]


@register_primitive(infer_void_type)
def store_vector(emit: Emitter, array: Buffer, index: Value, vector: list[Value]) -> None:
    """Store `vector` at `index` in the flat `array`. `index` counts vectors, not elements."""
    emit.store_vector(_emit_address(emit, array, index), vector[0])


@register_elementwise
def sqrt(emit: Emitter, x: Value) -> Value:
    return emit.call_intrinsic("sqrt", x)


@register_primitive(infer_vector_type)
def gather_lanes(
    emit: Emitter, like: Buffer, rows: Buffer, i: Value, offsets: Buffer, j: Value, layout: Value
) -> list[Value]:
    """Return, in the dtype of `like`, the element at `offsets[j][lane]` bytes from `rows[i]` for each lane."""
    builder = emit.builder
    lane_count = like.vector_length
    input_type = ir.VectorType(rows.element_type, lane_count)
    lane_offsets = offsets.get_address(builder.mul(j, INDEX(lane_count)), span=lane_count)
    result = cgutils.alloca_once(builder, input_type)

    def emit_address(lane: int) -> Value:
        return cgutils.pointer_add(
            builder, rows.get_address(i), builder.load(emit.offset_pointer(lane_offsets, lane), typ=INDEX)
        )

    with builder.if_else(builder.icmp_signed("==", layout, INDEX(CONTIGUOUS)), likely=True) as (contiguous, strided):
        with contiguous:
            emit_prefetch(emit, emit_address(0), INDEX(2 * CACHE_LINE_BYTES), False)  # for the next models; skips L1
            builder.store(emit.load_vector(emit_address(0), rows.element_type, lane_count), result)
        with strided, builder.if_else(builder.icmp_signed("==", layout, INDEX(BROADCAST))) as (broadcast, gathered):
            with broadcast:
                builder.store(
                    emit.broadcast_scalar(builder.load(emit_address(0), typ=rows.element_type), lane_count), result
                )
            with gathered:
                vector = input_type(None)
                for lane in range(lane_count):
                    element = builder.load(emit_address(lane), typ=rows.element_type)
                    vector = builder.insert_element(vector, element, INDEX(lane))
                builder.store(vector, result)
    return [emit.convert_vector(builder.load(result), rows.dtype, like.dtype)]


@register_primitive(infer_vector_type)
def gather_rows(emit: Emitter, like: Buffer, rows: Buffer, row_indices: list[Value], offset: Value) -> list[Value]:
    """Return, in the dtype of `like`, the element at `offset` bytes from `rows[row_indices[lane]]` for each lane."""
    builder = emit.builder
    vector = ir.VectorType(rows.element_type, like.vector_length)(None)
    for lane, row_index in enumerate(row_indices):
        element = builder.load(cgutils.pointer_add(builder, rows.get_address(row_index), offset), typ=rows.element_type)
        vector = builder.insert_element(vector, element, INDEX(lane))
    return [emit.convert_vector(vector, rows.dtype, like.dtype)]


@register_primitive(lambda like, *other_arguments: types.UniTuple(types.int64, make_vector_type(like.dtype).count))
def load_lane_indices(emit: Emitter, like: Buffer, indices: Buffer, start: Value, fill_value: Value) -> list[Value]:
    """Return one element of `indices[start:]` for each lane, with `fill_value` past the end."""
    builder = emit.builder
    last = builder.sub(indices.shape[0], INDEX(1))
    return [
        builder.select(
            builder.icmp_signed(">", i, last), fill_value, indices.load_scalar(emit.call_intrinsic("smin", i, last))
        )
        for i in [builder.add(start, INDEX(lane)) for lane in range(like.vector_length)]
    ]


@register_elementwise
def sum_lanes(emit: Emitter, vector: Value) -> Value:
    """Return the sum of the lanes of `vector`, broadcast to every lane."""
    return emit.broadcast_scalar(emit.reduce_lanes([vector], emit.builder.fadd), vector.type.count)


@register_elementwise
def compute_lane_max(emit: Emitter, vector: Value) -> Value:
    """Return the maximum of the lanes of `vector`, broadcast to every lane."""
    return emit.broadcast_scalar(
        emit.reduce_lanes([vector], functools.partial(emit.call_intrinsic, "maxnum")), vector.type.count
    )


@register_primitive(infer_void_type)
def scatter_lanes(emit: Emitter, out: Buffer, start: Value, stride: Value, count: Value, vector: list[Value]) -> None:
    """Set `out[start + lane * stride] = vector[lane]` for the first `count` lanes, converted to the dtype of `out`."""
    builder = emit.builder
    (values,) = vector
    lane_count = values.type.count
    output_type = ir.VectorType(out.element_type, lane_count)
    if isinstance(out.dtype, types.Integer):
        values = builder.sext(builder.fptosi(values, ir.VectorType(ir.IntType(32), lane_count)), output_type)
    elif values.type != output_type:
        values = (builder.fpext if out.dtype.bitwidth == 64 else builder.fptrunc)(values, output_type)
    is_full = builder.icmp_signed("==", count, INDEX(lane_count))
    with builder.if_else(builder.and_(builder.icmp_signed("==", stride, INDEX(1)), is_full)) as (contiguous, strided):
        with contiguous:
            emit.store_vector(out.get_address(start, span=lane_count), values)
        with strided:
            for lane in range(lane_count):
                with builder.if_then(builder.icmp_signed("<", INDEX(lane), count), likely=True):
                    address = out.get_address(builder.add(start, builder.mul(stride, INDEX(lane))))
                    builder.store(builder.extract_element(values, INDEX(lane)), address)


@register_primitive(infer_void_type)
def add_panel_product(
    emit: Emitter,
    out: Buffer,
    out_start: Value,
    left: Buffer,
    left_start: Value,
    right: Buffer,
    right_start: Value,
    length: Value,
    sign: Value,
) -> None:
    """Add `sign` times the sum of `left[step][r] * right[step][c]` over `length` steps to block element (r, c).

    The block is column-major, and begins at `out_start`.
    """
    builder = emit.builder
    # Limited by the registers.
    column_count = PANEL_SIZE if processor.TILE.vector_count >= PANEL_SIZE else PANEL_SIZE // 2
    factor = emit.broadcast_scalar(builder.sitofp(sign, out.element_type), out.vector_length)
    for first_column in range(0, PANEL_SIZE, column_count):

        def add_step(block: list[list[Value]], step: Value, first_column: int = first_column) -> list[list[Value]]:
            left_index = builder.add(left_start, builder.mul(step, INDEX(PANEL_SIZE)))
            right_index = builder.add(right_start, builder.mul(step, INDEX(PANEL_SIZE)))
            left_vectors = [_emit_load(emit, left, left_index, r) for r in range(PANEL_SIZE)]
            right_vectors = (_emit_load(emit, right, right_index, first_column + c) for c in range(column_count))
            return [
                [emit.multiply_add(a, b, total) for a, total in zip(left_vectors, column, strict=True)]
                for b, column in zip(right_vectors, block, strict=True)
            ]

        zeros = [[make_vector_type(out.dtype)(0.0)] * PANEL_SIZE] * column_count
        for c, column in enumerate(sum_steps(emit, zeros, length, add_step), first_column):
            for r, total in enumerate(column):
                address = _emit_address(emit, out, out_start, PANEL_SIZE * c + r)
                emit.store_vector(
                    address,
                    emit.multiply_add(total, factor, emit.load_vector(address, out.element_type, out.vector_length)),
                )


def pad_to_panels(size: int) -> int:
    """Return `size`, rounded up to a multiple of `PANEL_SIZE`."""
    return -(-size // PANEL_SIZE) * PANEL_SIZE


def compute_triangle_size(size: int) -> int:
    """Return the number of vectors in a triangle with `size` rows, including its padding."""
    return pad_to_panels(size) * (pad_to_panels(size) + PANEL_SIZE) // 2


@register_helper
def locate_entry(i: int, j: int) -> int:
    """Return the vector index of entry (`i`, `j`) in a lower triangle stored in panels.

    For a padded `size`, `locate_entry(size, 0)` is the number of vectors in the triangle.
    """
    return (i >> 2) * ((i >> 2) + 1) * 8 + PANEL_SIZE * j + (i & 3)


@register_helper
def locate_panel_entry(i: int, j: int, column_count: int) -> int:
    """Return the vector index of entry (`i`, `j`) in a matrix of `column_count` columns stored in panels."""
    return (i - (i & 3)) * column_count + PANEL_SIZE * j + (i & 3)


@register_helper
def clear_vectors(array: Any, start: int, count: int) -> None:
    """Set `count` vectors of `array` to zero, beginning at vector index `start`."""
    for index in range(start, start + count):
        store_vector(array, index, make_zero_vector(array))
