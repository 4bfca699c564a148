"""Arithmetic on tile rows. An expression such as `a * b - 1.0` in a kernel compiles to explicit vector instructions."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.emitter import (
    INDEX,
    INT32,
    Buffer,
    Emitter,
    Lanes,
    Value,
    infer_void_type,
    make_vector_type,
    register_function,
    register_primitive,
)
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.target import cgutils

CACHE_LINE_BYTES = 64
TILE_ROW_BYTES = processor.TILE.get_lane_count(1)


def infer_lanes_type(array_type: Any, *other_types: Any) -> Any:
    """Return the Numba type of a tile row with the dtype of `array_type`."""
    return Lanes(array_type.dtype)


def _infer_converted_lanes_type(*argument_types: Any) -> Any:
    return Lanes(argument_types[-1].dtype)


@register_primitive(lambda array: types.int64)
def get_lane_count(emitter: Emitter, array: Buffer) -> Value:
    """Return the length of a tile row of `array.dtype`, as a compile-time constant."""
    return INDEX(array.lane_count)


@register_helper
def count_tiles(row_count: int, like: np.ndarray) -> int:
    """Return the number of tiles of `like.dtype` that hold `row_count` samples."""
    return int((row_count + get_lane_count(like) - 1) // get_lane_count(like))


@register_primitive(lambda scratch, *sizes: types.Array(scratch.dtype, 3, "C"))
def view_tiles(emitter: Emitter, scratch: Buffer, start: Value, tile_count: Value, depth: Value) -> Value:
    """Return a (tile_count, depth, lanes) view, `start` tile rows after the first cache line boundary in `scratch`."""
    builder = emitter.builder
    itemsize = INDEX(scratch.dtype.bitwidth // 8)
    lane_count = INDEX(scratch.lane_count)
    address = builder.ptrtoint(scratch.data, INDEX)
    padding = builder.udiv(builder.and_(builder.neg(address), INDEX(CACHE_LINE_BYTES - 1)), itemsize)
    offset = builder.add(padding, builder.mul(start, lane_count))
    scratch.get_address(builder.add(offset, builder.mul(builder.mul(tile_count, depth), lane_count)))  # bounds check
    row_bytes = builder.mul(lane_count, itemsize)
    strides = [builder.mul(depth, row_bytes), row_bytes, itemsize]
    view_type = types.Array(scratch.dtype, 3, "C")
    return scratch.make_view(view_type, scratch.get_address(offset), [tile_count, depth, lane_count], strides)


@register_primitive(lambda array, byte_offset: array)
def displace_array(emitter: Emitter, array: Buffer, byte_offset: Value) -> Value:
    """Return a view of `array` whose data pointer is advanced by `byte_offset`."""
    data = cgutils.pointer_add(emitter.builder, array.data, byte_offset)
    return array.make_view(array.array_type, data, array.shape, array.strides)


def compute_scratch_size(tile_row_count: int, itemsize: int) -> int:
    """Return the length of a scratch buffer that holds `tile_row_count` tile rows after alignment."""
    return (tile_row_count * TILE_ROW_BYTES + CACHE_LINE_BYTES) // itemsize


def load_vectors(emitter: Emitter, pointer: Value, element_type: Any, length: int) -> list[Value]:
    """Load the consecutive vectors of one tile row, each with `length` elements."""
    pointers = (emitter.offset_pointer(pointer, i * length) for i in range(processor.TILE.vector_count))
    return [emitter.load_vector(address, element_type, length) for address in pointers]


def store_vectors(emitter: Emitter, pointer: Value, vectors: list[Value]) -> None:
    """Store `vectors` consecutively at `pointer`."""
    for i, vector in enumerate(vectors):
        emitter.store_vector(emitter.offset_pointer(pointer, i * vector.type.count), vector)


@register_primitive(infer_lanes_type)
def load_lanes(emitter: Emitter, tiles: Buffer, tile: Value, row: Value) -> list[Value]:
    return load_vectors(emitter, tiles.get_address(tile, row, INDEX(0)), tiles.element_type, tiles.vector_length)


@register_primitive(infer_void_type)
def store_lanes(emitter: Emitter, tiles: Buffer, tile: Value, row: Value, lanes: list[Value]) -> None:
    store_vectors(emitter, tiles.get_address(tile, row, INDEX(0)), lanes)


@register_primitive(infer_void_type)
def update_lanes(emitter: Emitter, tiles: Buffer, tile: Value, row: Value, lanes: list[Value]) -> None:
    """Like `store_lanes`, for `lanes` that were selected between new values and those already in the tile row.

    The barrier keeps LLVM from converting the selection to a masked store, which takes 12 cycles or more on AMD's AVX2.
    """
    emitter.insert_load_barrier(lanes)
    store_vectors(emitter, tiles.get_address(tile, row, INDEX(0)), lanes)


@register_primitive(infer_lanes_type)
def make_zeros(emitter: Emitter, like: Buffer) -> list[Value]:
    return [make_vector_type(like.dtype)(0.0)] * processor.TILE.vector_count


def _load_converted_lanes(emitter: Emitter, matrix: Buffer, i: Value, j: Value, like: Buffer, axis: int) -> list[Value]:
    vectors = load_vectors(
        emitter, matrix.get_address(i, j, span=like.lane_count, axis=axis), matrix.element_type, like.vector_length
    )
    return [emitter.convert_vector(vector, matrix.dtype, like.dtype) for vector in vectors]


@register_primitive(_infer_converted_lanes_type)
def load_row(emitter: Emitter, matrix: Buffer, i: Value, j: Value, like: Buffer) -> list[Value]:
    """Return matrix[i, j : j + lanes] as `like.dtype`. The rows of `matrix` must be contiguous."""
    return _load_converted_lanes(emitter, matrix, i, j, like, axis=1)


@register_primitive(_infer_converted_lanes_type)
def load_column(emitter: Emitter, matrix: Buffer, i: Value, j: Value, like: Buffer) -> list[Value]:
    """Return matrix[i : i + lanes, j] as `like.dtype`. The columns of `matrix` must be contiguous."""
    return _load_converted_lanes(emitter, matrix, i, j, like, axis=0)


@register_primitive(infer_void_type)
def store_row(emitter: Emitter, matrix: Buffer, i: Value, j: Value, lanes: list[Value]) -> None:
    """Store `lanes` in matrix[i, j : j + lanes]."""
    store_vectors(emitter, matrix.get_address(i, j, span=matrix.lane_count), lanes)


def _iterate_masked_vectors(
    emitter: Emitter, matrix: Buffer, i: Value, j: Value, length: int
) -> Iterator[tuple[Value, Value]]:
    """Yield (address, mask) for each vector of the tile row at `matrix[i, j]`. `mask` is false past the row's end."""
    builder = emitter.builder
    pointer = matrix.get_address(i, j)
    remainder = emitter.broadcast_scalar(builder.trunc(builder.sub(matrix.shape[1], j), INT32), length)
    for start in range(0, length * processor.TILE.vector_count, length):
        lane_indices = remainder.type(list(range(start, start + length)))
        yield emitter.offset_pointer(pointer, start), builder.icmp_signed("<", lane_indices, remainder)


@register_primitive(_infer_converted_lanes_type)
def load_row_masked(emitter: Emitter, matrix: Buffer, i: Value, j: Value, like: Buffer) -> list[Value]:
    """Return matrix[i, j : j + lanes] as `like.dtype`, with zeros past the end of the row."""
    return [
        emitter.convert_vector(emitter.load_masked_vector(pointer, mask, matrix.element_type), matrix.dtype, like.dtype)
        for pointer, mask in _iterate_masked_vectors(emitter, matrix, i, j, like.vector_length)
    ]


@register_primitive(infer_void_type)
def store_row_masked(emitter: Emitter, matrix: Buffer, i: Value, j: Value, lanes: list[Value]) -> None:
    """Store `lanes` in `matrix[i, j:]`, omitting the elements past the end of row `i`."""
    for (pointer, mask), vector in zip(
        _iterate_masked_vectors(emitter, matrix, i, j, matrix.vector_length), lanes, strict=True
    ):
        emitter.store_masked_vector(pointer, mask, vector)


@register_helper
def store_row_clipped(matrix: np.ndarray, i: int, j: int, lanes: Any) -> None:
    """Store `lanes` in `matrix[i, j:]`, with a mask only if they extend past the end of row `i`.

    Masked stores are slow on some processors.
    """
    if j + get_lane_count(matrix) <= matrix.shape[1]:
        store_row(matrix, i, j, lanes)
    else:
        store_row_masked(matrix, i, j, lanes)


@register_primitive(infer_void_type)
def store_integers(emitter: Emitter, integers: Buffer, start: Value, lanes: list[Value]) -> None:
    """Store `lanes`, whose values must be 32-bit integers, in integers[start : start + lanes]."""
    builder = emitter.builder
    length = lanes[0].type.count
    narrow_vectors = [builder.fptosi(vector, ir.VectorType(INT32, length)) for vector in lanes]
    vectors = [builder.sext(vector, ir.VectorType(integers.element_type, length)) for vector in narrow_vectors]
    store_vectors(emitter, integers.get_address(start, span=length * len(lanes)), vectors)


@register_primitive(lambda lanes: types.boolean)
def has_nonzero(emitter: Emitter, lanes: list[Value]) -> Value:
    builder = emitter.builder
    bitmask_type = ir.IntType(lanes[0].type.count)
    mask = functools.reduce(builder.or_, [builder.fcmp_unordered("!=", vector, vector.type(0.0)) for vector in lanes])
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bitmask_type), bitmask_type(0))


@register_primitive(lambda lanes: lanes.dtype)
def sum_lanes(emitter: Emitter, lanes: list[Value]) -> Value:
    return emitter.reduce_lanes(lanes, emitter.builder.fadd)


def emit_prefetch(emitter: Emitter, pointer: Value, byte_offset: Value, include_l1: bool = True) -> None:
    """Emit a prefetch of the cache line at `pointer` + `byte_offset`, into L1 only if `include_l1` is true.

    A prefetch cannot fault, so the address is not checked.
    """
    address = cgutils.pointer_add(emitter.builder, pointer, byte_offset, cgutils.voidptr_t)
    locality = INT32(3 if include_l1 else 2)
    emitter.call_function("llvm.prefetch.p0", ir.VoidType(), [address, INT32(0), locality, INT32(1)])  # read, data


@register_primitive(infer_void_type)
def prefetch_line(emitter: Emitter, array: Buffer, byte_offset: Value) -> None:
    emit_prefetch(emitter, array.data, byte_offset)


def register_elementwise(function: Callable[..., Value], key: Any = None, *patterns: Any) -> Any:
    """Register `function(emitter, *vectors)` as an elementwise operation on `Lanes`. Scalar operands are broadcast.

    Kernels call it as `key`, if that is given, for the argument types in `patterns`.
    """

    def infer_result_type(*argument_types: Any) -> Any:
        return next((numba_type for numba_type in argument_types if isinstance(numba_type, Lanes)), None)

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        emitter = Emitter(context, builder)
        result_type = signature.return_type

        def convert_to_vectors(numba_type: Any, value: Value) -> list[Value]:
            if isinstance(numba_type, Lanes):
                return emitter.unwrap_value(numba_type, value)
            scalar = context.cast(builder, value, numba_type, result_type.dtype)
            return [
                emitter.broadcast_scalar(scalar, make_vector_type(result_type.dtype).count)
            ] * result_type.vector_count

        operands = map(convert_to_vectors, signature.args, values, strict=True)
        return emitter.wrap_value([function(emitter, *vectors) for vectors in zip(*operands, strict=True)])

    register_function(key or function, infer_result_type, lower_call, *patterns)
    return function


def _emit_absolute_value(emitter: Emitter, vector: Value) -> Value:
    return emitter.call_intrinsic("fabs", vector)


_BINARY_PATTERNS = [(Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)]
register_elementwise(lambda emitter, a, b: emitter.builder.fadd(a, b), operator.add, *_BINARY_PATTERNS)
register_elementwise(lambda emitter, a, b: emitter.builder.fsub(a, b), operator.sub, *_BINARY_PATTERNS)
register_elementwise(lambda emitter, a, b: emitter.builder.fmul(a, b), operator.mul, *_BINARY_PATTERNS)
register_elementwise(lambda emitter, a, b: emitter.builder.fdiv(a, b), operator.truediv, *_BINARY_PATTERNS)
register_elementwise(_emit_absolute_value, abs, (Lanes,))


@register_elementwise
def multiply_add(emitter: Emitter, a: Value, b: Value, c: Value) -> Value:
    """Return a * b + c, with a single rounding if the processor supports it."""
    return emitter.multiply_add(a, b, c)


@register_elementwise
def select_less(emitter: Emitter, a: Value, b: Value, if_less: Value, otherwise: Value) -> Value:
    """Return `if_less` in the lanes where a < b, and `otherwise` elsewhere, including where an operand is NaN."""
    return emitter.builder.select(emitter.builder.fcmp_ordered("<", a, b), if_less, otherwise)


@register_elementwise
def select_min(emitter: Emitter, candidate: Value, current: Value) -> Value:
    """Return the lane-wise minimum of `candidate` and `current`, or `current` where either is NaN."""
    return emitter.builder.select(emitter.builder.fcmp_ordered("<", candidate, current), candidate, current)
