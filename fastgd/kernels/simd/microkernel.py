"""The micro-kernel: a register block that accumulates one outer product per step.

    block[i][lane] += left[step][i] * right[step][lane]    for step = 0, 1, ..., step_count - 1

A *block* is 4 tile rows. The primitives differ only in the location of their operands:

    primitive                 left operand                  right operand              used for
    multiply_tile             packed weights or a tile      a tile                     Cholesky
    multiply_with_prefetch    packed weights                a tile                     scoring
    multiply_corner           packed weights                a tile                     a triangular panel's last steps
    multiply_columns          packed weights                columns of the input       short projections
    multiply_partial_tile     a tile                        a tile, from any vector    scatter
    multiply_one_lane         STREAM_COUNT packed panels    one lane of a tile         a few samples

Contract. Packed weights are a flat array with 4 elements per step; a tile has one row per step. No alignment is
required, `step_count` may be zero, and there is no edge handling: callers pad with zeros. Each sum runs in step order
with one multiply-add per step, fused if the processor supports it, so all six are bitwise identical. `multiply_corner`
takes exactly 3 steps and never reads the weights above the diagonal. tests/kernels/test_products.py checks this.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.emitter import (
    INDEX,
    INT32,
    Buffer,
    Emitter,
    Lanes,
    Value,
    make_vector_type,
    register_primitive,
)
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES, emit_prefetch, load_vectors

Block = list[list[Value]]
STREAM_COUNT = 4  # independent sums in `multiply_one_lane`, enough to hide the latency of a multiply-add


def _infer_block_type(operand_type: Any, *other_types: Any) -> Any:
    """Return the Numba type of a block with the dtype of `operand_type`, which is an array or block type."""
    return (
        types.UniTuple(Lanes(operand_type.dtype), PANEL_ROWS) if isinstance(operand_type, types.Array) else operand_type
    )


@register_primitive(_infer_block_type)
def make_zero_block(emitter: Emitter, like: Buffer) -> Block:
    return [[make_vector_type(like.dtype)(0.0)] * processor.TILE.vector_count] * PANEL_ROWS


@register_primitive(_infer_block_type)
def broadcast_block(emitter: Emitter, biases: Buffer, start: Value) -> Block:
    """Return the block whose row i holds biases[start + i] in every lane."""
    pointer = biases.get_address(start, span=PANEL_ROWS)
    return [[_broadcast_element(emitter, biases, pointer, i)] * processor.TILE.vector_count for i in range(PANEL_ROWS)]


@register_primitive(_infer_block_type)
def load_block(emitter: Emitter, tiles: Buffer, tile: Value, row: Value) -> Block:
    pointers = [tiles.get_address(tile, emitter.builder.add(row, INDEX(i)), INDEX(0)) for i in range(PANEL_ROWS)]
    return [load_vectors(emitter, pointer, tiles.element_type, tiles.vector_length) for pointer in pointers]


@register_primitive(_infer_block_type)
def multiply_tile(
    emitter: Emitter,
    block: Block,
    left: Buffer,
    left_index: list[Value],
    right: Buffer,
    right_index: list[Value],
    step_count: Value,
) -> Block:
    """Return `block` plus `step_count` outer products, starting at left[left_index] and right[right_index]."""

    def add_step(sums: Block, step: Value) -> Block:
        return _add_tile_step(emitter, sums, left, left_index, right, right_index, step)

    return sum_steps(emitter, block, step_count, add_step)


@register_primitive(_infer_block_type)
def multiply_partial_tile(
    emitter: Emitter,
    tiles: Buffer,
    left_index: list[Value],
    right_index: list[Value],
    lane_count: Value,
    step_count: Value,
) -> Block:
    """Return the sum of `step_count` outer products of `tiles` at `left_index` and at `right_index`.

    Each index is (tile, first lane). Only the vectors that cover `lane_count` lanes are computed; the others are zero.
    """
    builder = emitter.builder
    length = tiles.vector_length
    zero = make_vector_type(tiles.dtype)(0.0)
    slots = _allocate_block(emitter, [[zero] * processor.TILE.vector_count] * PANEL_ROWS)

    def add_step(sums: Block, step: Value) -> Block:
        row = tiles.get_address(right_index[0], step, right_index[1], span=len(sums[0]) * length)
        vectors = [
            emitter.load_vector(emitter.offset_pointer(row, i * length), tiles.element_type, length)
            for i in range(len(sums[0]))
        ]
        left_pointer = tiles.get_address(left_index[0], step, left_index[1], span=PANEL_ROWS)
        return _add_outer_product(emitter, sums, tiles, left_pointer, vectors)

    required_count = builder.udiv(builder.add(lane_count, INDEX(length - 1)), INDEX(length))
    for vector_count in range(1, processor.TILE.vector_count + 1):
        with builder.if_then(builder.icmp_signed("==", required_count, INDEX(vector_count))):
            _write_slots(emitter, slots, sum_steps(emitter, [[zero] * vector_count] * PANEL_ROWS, step_count, add_step))
    return _read_slots(emitter, slots)


@register_primitive(_infer_block_type)
def multiply_with_prefetch(
    emitter: Emitter,
    block: Block,
    weights: Buffer,
    start: Value,
    right: Buffer,
    tile: Value,
    step_count: Value,
    prefetch: list[Value],
) -> Block:
    """Return `block` plus `step_count` outer products of `weights[start:]` and `right[tile]`.

    `prefetch` is (address, bytes per step).
    """
    builder = emitter.builder
    address, stride = prefetch

    def add_step(sums: Block, step: Value) -> Block:
        emit_prefetch(emitter, builder.inttoptr(address, cgutils.voidptr_t), builder.mul(step, stride))
        return _add_tile_step(emitter, sums, weights, [start], right, [tile, INDEX(0)], step)

    return sum_steps(emitter, block, step_count, add_step)


@register_primitive(_infer_block_type)
def multiply_columns(
    emitter: Emitter,
    block: Block,
    weights: Buffer,
    start: Value,
    X: Buffer,
    displacements: Buffer,
    index: list[Value],
    step_count: Value,
    prefetch_index: list[Value],
) -> Block:
    """Return `block` plus `step_count` outer products of `weights[start:]` and the contiguous columns at `X[index]`.

    The columns that start at `X[prefetch_index]` are prefetched.
    """
    builder = emitter.builder
    itemsize = X.dtype.bitwidth // 8

    def add_step(sums: Block, step: Value) -> Block:
        column = builder.add(index[1], step)
        pointer = X.get_address(index[0], column, span=weights.lane_count, axis=0)
        pointer = cgutils.pointer_add(builder, pointer, displacements.load_scalar(column))
        next_column = emitter.call_intrinsic(
            "smin", builder.add(prefetch_index[1], step), builder.sub(X.shape[1], INDEX(1))
        )
        offset = builder.add(builder.mul(prefetch_index[0], INDEX(itemsize)), displacements.load_scalar(next_column))
        for byte in range(0, weights.lane_count * itemsize, CACHE_LINE_BYTES):
            emit_prefetch(emitter, X.get_address(INDEX(0), next_column), builder.add(offset, INDEX(byte)))
        vectors = load_vectors(emitter, pointer, X.element_type, weights.vector_length)
        vectors = [emitter.convert_vector(vector, X.dtype, weights.dtype) for vector in vectors]
        left_pointer = weights.get_address(builder.add(start, builder.mul(step, INDEX(PANEL_ROWS))), span=PANEL_ROWS)
        return _add_outer_product(emitter, sums, weights, left_pointer, vectors)

    return sum_steps(emitter, block, step_count, add_step)


@register_primitive(_infer_block_type)
def multiply_corner(
    emitter: Emitter, block: Block, left: Buffer, left_index: list[Value], right: Buffer, right_index: list[Value]
) -> Block:
    """Return `block` plus the last 3 outer products of the triangular panel `left` with `right`.

    The zeros above the diagonal of `left` are skipped.
    """
    for step in range(PANEL_ROWS - 1):
        block = _add_tile_step(emitter, block, left, left_index, right, right_index, INDEX(step), first_row=step + 1)
    return block


def sum_steps(emitter: Emitter, block: Block, step_count: Value, add_step: Callable[[Block, Value], Block]) -> Block:
    """Emit a loop that replaces `block` by `add_step(block, step)` for each step, and return the final block."""
    builder = emitter.builder
    slots = _allocate_block(emitter, block)
    with cgutils.for_range(builder, step_count) as loop:
        _write_slots(emitter, slots, add_step(_read_slots(emitter, slots), loop.index))
        latch_block = builder.block
    emitter.disable_unrolling(latch_block)
    return _read_slots(emitter, slots)


def _allocate_block(emitter: Emitter, block: Block) -> Block:
    """Return stack slots that are initialized to `block`. LLVM promotes them to registers."""
    return [[cgutils.alloca_once_value(emitter.builder, vector) for vector in row] for row in block]


def _read_slots(emitter: Emitter, slots: Block) -> Block:
    return [[emitter.builder.load(slot) for slot in row] for row in slots]


def _write_slots(emitter: Emitter, slots: Block, block: Block) -> None:
    """Store `block` in the stack `slots`. The rows of `block` may be shorter than those of `slots`."""
    for slot_row, row in zip(slots, block, strict=True):
        for slot, vector in zip(slot_row, row, strict=False):
            emitter.builder.store(vector, slot)


def _broadcast_element(emitter: Emitter, array: Buffer, pointer: Value, offset: int) -> Value:
    return emitter.broadcast_scalar(
        emitter.builder.load(emitter.offset_pointer(pointer, offset), typ=array.element_type), array.vector_length
    )


def _add_tile_step(
    emitter: Emitter,
    block: Block,
    left: Buffer,
    left_index: list[Value],
    right: Buffer,
    right_index: list[Value],
    step: Value,
    first_row: int = 0,
) -> Block:
    builder = emitter.builder
    if left.ndim == 1:
        left_pointer = left.get_address(
            builder.add(left_index[0], builder.mul(step, INDEX(PANEL_ROWS))), span=PANEL_ROWS
        )
    else:
        left_pointer = left.get_address(left_index[0], builder.add(left_index[1], step), left_index[2], span=PANEL_ROWS)
    right_pointer = right.get_address(right_index[0], builder.add(right_index[1], step), INDEX(0))
    vectors = load_vectors(emitter, right_pointer, right.element_type, right.vector_length)
    return _add_outer_product(emitter, block, left, left_pointer, vectors, first_row)


def _add_outer_product(
    emitter: Emitter, block: Block, left: Buffer, left_pointer: Value, vectors: list[Value], first_row: int = 0
) -> Block:
    updated_block = block[:first_row]
    for i in range(first_row, PANEL_ROWS):
        weight = _broadcast_element(emitter, left, left_pointer, i)
        updated_block.append(
            [emitter.multiply_add(weight, x, total) for x, total in zip(vectors, block[i], strict=True)]
        )
    return updated_block


@register_primitive(
    lambda weights, *other_types: types.UniTuple(types.UniTuple(weights.dtype, PANEL_ROWS), STREAM_COUNT)
)
def multiply_one_lane(
    emitter: Emitter,
    weights: Buffer,
    weight_starts: list[Value],
    biases: Buffer,
    bias_starts: list[Value],
    tiles: Buffer,
    sample_index: list[Value],
    step_count: Value,
) -> list[list[Value]]:
    """Return `biases` plus the products of `STREAM_COUNT` panels of `weights` with `tiles[tile, :step_count, lane]`.

    `sample_index` is (tile, lane).
    """
    builder = emitter.builder
    tile, lane = sample_index

    def load_panel_column(array: Buffer, start: Value) -> Value:
        return emitter.load_vector(array.get_address(start, span=PANEL_ROWS), array.element_type, PANEL_ROWS)

    slots = [cgutils.alloca_once_value(builder, load_panel_column(biases, start)) for start in bias_starts]
    with cgutils.for_range(builder, step_count) as loop:
        x = emitter.broadcast_scalar(tiles.load_scalar(tile, loop.index, lane), PANEL_ROWS)
        for slot, start in zip(slots, weight_starts, strict=True):
            column = load_panel_column(weights, builder.add(start, builder.mul(loop.index, INDEX(PANEL_ROWS))))
            builder.store(emitter.multiply_add(column, x, builder.load(slot)), slot)
    return [[builder.extract_element(builder.load(slot), INT32(i)) for i in range(PANEL_ROWS)] for slot in slots]


@register_primitive(lambda value, total: total)
def add_square(emitter: Emitter, value: Value, total: Value) -> Value:
    """Return value * value + total for scalars, with the same rounding as the vector multiply-add."""
    return emitter.multiply_add(value, value, total)
