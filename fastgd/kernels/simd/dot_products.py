"""The micro-kernel for dot products: a few rows of weights times four input rows, with features in the lanes."""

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
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES, emit_prefetch
from fastgd.kernels.simd.transposition import QUAD, concatenate_vectors, transpose_quads

MAX_WEIGHT_ROWS = 6 if processor.TILE.vector_count > 3 else 3  # the accumulators of more would not fit in registers
PREFETCH_FRACTION_BITS = 8  # prefetch offsets and strides are fixed-point byte counts


@register_primitive(infer_void_type)
def add_dot_products(emitter: Emitter, row_count: Value, *operands: Value) -> None:
    """Dispatch to `_emit_dot_products` for a run-time `row_count` from 1 to `MAX_WEIGHT_ROWS`."""
    for constant_count in range(1, MAX_WEIGHT_ROWS + 1):
        with emitter.builder.if_then(emitter.builder.icmp_signed("==", row_count, INDEX(constant_count))):
            _emit_dot_products(emitter, constant_count, *operands)


def _emit_dot_products(
    emitter: Emitter,
    row_count: int,
    weights: Buffer,
    weight_layout: list[Value],
    X: Buffer,
    extent: list[Value],
    prefetch: list[Value],
    projected: Buffer,
    output_index: list[Value],
) -> None:
    """Add `row_count` rows of `weights` times a column range of four rows of `X` to `projected`.

    `weight_layout` is (first row, row stride), `extent` is (row start, row stop, column start, column stop), and
    `output_index` is (tile, lane). `prefetch` is a fixed-point offset in `X`, its fixed-point increment per column, and
    the spacing in bytes of four prefetch streams.
    """
    builder = emitter.builder
    first_row, row_stride = weight_layout
    start, stop, column_start, column_stop = extent
    prefetch_start, prefetch_stride, stream_spacing = prefetch
    length = weights.vector_length
    rows = [builder.add(first_row, INDEX(i)) for i in range(row_count)]
    samples = [
        emitter.call_intrinsic("smin", builder.add(start, INDEX(i)), builder.sub(stop, INDEX(1))) for i in range(QUAD)
    ]
    zero = make_vector_type(weights.dtype)(0.0)
    slots = [[cgutils.alloca_once_value(builder, zero) for _ in samples] for _ in rows]

    line_count = -(-QUAD * length * X.dtype.bitwidth // (8 * CACHE_LINE_BYTES))
    last_column = builder.sub(X.shape[1], INDEX(length))
    with cgutils.for_range_slice(builder, column_start, column_stop, INDEX(length)) as (j, _):
        offset = builder.add(prefetch_start, builder.mul(builder.sub(j, column_start), prefetch_stride))
        offset = builder.ashr(offset, INDEX(PREFETCH_FRACTION_BITS))
        for line in range(line_count):
            stream_offset = builder.mul(stream_spacing, INDEX(line * QUAD // line_count))
            emit_prefetch(emitter, X.data, builder.add(offset, stream_offset))
        column = emitter.call_intrinsic("smin", j, last_column)
        # The weights stay in registers and the samples share one. AVX2 has too few registers for the reverse.
        weight_starts = [builder.add(builder.mul(row, row_stride), j) for row in rows]
        weight_vectors = [
            emitter.load_vector(weights.get_address(i, span=length), weights.element_type, length)
            for i in weight_starts
        ]
        for i, sample in enumerate(samples):
            X.get_address(sample, column, span=length)  # bounds check
            x = emitter.load_vector(
                emitter.offset_pointer(X.get_address(sample, INDEX(0)), column), X.element_type, length
            )
            x = emitter.convert_vector(x, X.dtype, weights.dtype)
            for sums, weight in zip(slots, weight_vectors, strict=True):
                builder.store(emitter.multiply_add(weight, x, builder.load(sums[i])), sums[i])
            emitter.insert_load_barrier([builder.load(sums[i]) for sums in slots])
        latch_block = builder.block
    emitter.disable_unrolling(latch_block)

    for row, sums in zip(rows, slots, strict=True):
        pointer = projected.get_address(output_index[0], row, output_index[1], span=QUAD)
        totals = sum_four_vectors(emitter, [builder.load(slot) for slot in sums])
        emitter.store_vector(pointer, builder.fadd(totals, emitter.load_vector(pointer, projected.element_type, QUAD)))


def sum_four_vectors(emitter: Emitter, vectors: list[Value]) -> Value:
    """Return a vector of length 4 with the horizontal sum of each of `vectors`."""
    add = emitter.builder.fadd
    if vectors[0].type.count < QUAD:
        vectors = [concatenate_vectors(emitter, [vector, vector.type(0.0)]) for vector in vectors]
    a, b, c, d = transpose_quads(emitter, vectors)
    return emitter.reduce_halves(add(add(a, b), add(c, d)), add, QUAD)
