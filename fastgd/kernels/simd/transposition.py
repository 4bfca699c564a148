"""Transposition between the rows of a matrix and the lanes of a tile, in quads of four columns."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from fastgd.kernels.compiler.emitter import INDEX, Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.target import cgutils

QUAD = 4  # also the minimum column count of `copy_rows_to_lanes`


@register_primitive(infer_void_type)
def copy_rows_to_lanes(
    emitter: Emitter,
    matrix: Buffer,
    row_indices: Buffer | None,
    extent: list[Value],
    center: Buffer | None,
    tile_rows: Buffer | None,
    tiles: Buffer,
    tile: Value,
) -> None:
    """Set tiles[tile, tile_rows[j], lane] = matrix[row_indices[start + lane], j] - center[j], for j < column_count.

    `extent` is (start, stop, column_count). Lanes past `stop` repeat the last row, or with `row_indices` may remain
    unchanged. `row_indices`, `center` and `tile_rows` may be None. The rows of `matrix` must be contiguous.
    """
    builder = emitter.builder
    start, stop, column_count = extent
    group_size = max(tiles.vector_length, QUAD)
    lane_count = (
        emitter.call_intrinsic("smin", builder.sub(stop, start), INDEX(tiles.lane_count)) if row_indices else None
    )
    with _loop_over_lane_groups(emitter, tiles, lane_count) as lane:
        matrix.get_address(INDEX(0), builder.sub(column_count, INDEX(1)))  # bounds check
        pointers = _compute_row_addresses(emitter, matrix, row_indices, builder.add(start, lane), stop, group_size)
        with _loop_over_quads(emitter, column_count) as j:
            quads = [
                emitter.load_vector(emitter.offset_pointer(pointer, j), matrix.element_type, QUAD)
                for pointer in pointers
            ]
            vectors = [concatenate_vectors(emitter, quads[i::QUAD]) for i in range(QUAD)]
            vectors = [emitter.convert_vector(vector, matrix.dtype, tiles.dtype) for vector in vectors]
            if center:
                center_quad = emitter.load_vector(center.get_address(j, span=QUAD), center.element_type, QUAD)
                origin = concatenate_vectors(emitter, [center_quad] * (group_size // QUAD))
                vectors = [builder.fsub(vector, origin) for vector in vectors]
            for i, vector in enumerate(transpose_quads(emitter, vectors)):
                column = builder.add(j, INDEX(i))
                row = tile_rows.load_scalar(column) if tile_rows else column
                emitter.store_vector(tiles.get_address(tile, row, lane, span=group_size), vector)


@register_primitive(infer_void_type)
def copy_lanes_to_rows(emitter: Emitter, tiles: Buffer, tile: Value, matrix: Buffer, start: Value) -> None:
    """Set matrix[start + lane, j] = tiles[tile, j, lane], for every lane and every column of `matrix`."""
    builder = emitter.builder
    group_size = max(tiles.vector_length, QUAD)
    for column_count in range(1, QUAD):  # fewer columns than a quad are interleaved by one shuffle
        is_match = builder.icmp_signed("==", matrix.shape[1], INDEX(column_count))
        with builder.if_then(is_match), _loop_over_lane_groups(emitter, tiles) as lane:
            pointers = [tiles.get_address(tile, INDEX(j % column_count), lane, span=group_size) for j in range(QUAD)]
            columns = concatenate_vectors(
                emitter, [emitter.load_vector(p, tiles.element_type, group_size) for p in pointers]
            )
            indices = [j * group_size + i for i in range(group_size) for j in range(column_count)]
            rows = emitter.convert_vector(emitter.shuffle_vectors(columns, columns, indices), tiles.dtype, matrix.dtype)
            emitter.store_vector(matrix.get_address(builder.add(start, lane), INDEX(0), span=group_size, axis=0), rows)
    with (
        builder.if_then(builder.icmp_signed(">=", matrix.shape[1], INDEX(QUAD))),
        _loop_over_lane_groups(emitter, tiles) as lane,
        _loop_over_quads(emitter, matrix.shape[1]) as j,
    ):
        pointers = [tiles.get_address(tile, builder.add(j, INDEX(i)), lane, span=group_size) for i in range(QUAD)]
        vectors = transpose_quads(
            emitter, [emitter.load_vector(pointer, tiles.element_type, group_size) for pointer in pointers]
        )
        matrix.get_address(start, j, span=QUAD)  # bounds check
        for i, row in enumerate(_compute_adjacent_addresses(emitter, matrix, builder.add(start, lane), group_size)):
            vector = vectors[i % QUAD]
            offset = i - i % QUAD
            quad = emitter.shuffle_vectors(vector, vector, range(offset, offset + QUAD))
            emitter.store_vector(
                emitter.offset_pointer(row, j), emitter.convert_vector(quad, tiles.dtype, matrix.dtype)
            )


def _compute_row_addresses(
    emitter: Emitter, matrix: Buffer, row_indices: Buffer | None, start: Value, stop: Value, row_count: int
) -> list[Value]:
    """Return the addresses of `row_count` rows of `matrix`, beginning at index `start` and clamped to `stop` - 1.

    If `row_indices` is given, each index is first mapped through it.
    """
    builder = emitter.builder

    def compute_clamped_addresses() -> list[Value]:
        last_row = builder.sub(stop, INDEX(1))
        rows = [emitter.call_intrinsic("smin", builder.add(start, INDEX(i)), last_row) for i in range(row_count)]
        return [matrix.get_address(row_indices.load_scalar(row) if row_indices else row, INDEX(0)) for row in rows]

    if row_indices:
        return compute_clamped_addresses()
    result = cgutils.alloca_once(builder, ir.ArrayType(matrix.data.type, row_count))
    with builder.if_else(builder.icmp_signed("<=", builder.add(start, INDEX(row_count)), stop)) as (full, partial):
        with full:
            builder.store(emitter.wrap_value(_compute_adjacent_addresses(emitter, matrix, start, row_count)), result)
        with partial:
            builder.store(emitter.wrap_value(compute_clamped_addresses()), result)
    return cgutils.unpack_tuple(builder, builder.load(result), row_count)


def _compute_adjacent_addresses(emitter: Emitter, matrix: Buffer, start: Value, row_count: int) -> list[Value]:
    """Return the addresses of the rows `matrix[start : start + row_count]`, by repeated addition of the stride.

    A multiplication takes longer than copying a short row.
    """
    stride = matrix.strides[0]
    pointers = [matrix.get_address(start, INDEX(0), span=row_count, axis=0)]
    while len(pointers) < row_count:
        pointers.append(cgutils.pointer_add(emitter.builder, pointers[-1], stride))
    return pointers


@contextmanager
def _loop_over_lane_groups(emitter: Emitter, tiles: Buffer, lane_count: Value = None) -> Iterator[Value]:
    """Emit a loop over `lane_count` lanes of `tiles` (default: all), in steps of `max(tiles.vector_length, QUAD)`."""
    stop = lane_count or INDEX(tiles.lane_count)
    with cgutils.for_range_slice(emitter.builder, INDEX(0), stop, INDEX(max(tiles.vector_length, QUAD))) as (lane, _):
        yield lane


@contextmanager
def _loop_over_quads(emitter: Emitter, column_count: Value) -> Iterator[Value]:
    """Emit a loop over `column_count` columns in steps of `QUAD`. The last step overlaps, to avoid a remainder loop."""
    last_start = emitter.builder.sub(column_count, INDEX(QUAD))
    with cgutils.for_range_slice(emitter.builder, INDEX(0), column_count, INDEX(QUAD)) as (j, _):
        yield emitter.call_intrinsic("smin", j, last_start)


def concatenate_vectors(emitter: Emitter, vectors: list[Value]) -> Value:
    """Concatenate `vectors`, whose count must be a power of 2."""
    while len(vectors) > 1:
        indices = range(2 * vectors[0].type.count)
        vectors = [emitter.shuffle_vectors(a, b, indices) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def transpose_quads(emitter: Emitter, vectors: list[Value]) -> list[Value]:
    """Return the four `vectors` with each 4 x 4 block transposed, by swapping single elements and then pairs."""
    length = vectors[0].type.count
    for distance in (1, 2):
        low = [i - distance + length if i & distance else i for i in range(length)]
        high = [i + length if i & distance else i + distance for i in range(length)]
        vectors = [
            emitter.shuffle_vectors(vectors[i & ~distance], vectors[i | distance], high if i & distance else low)
            for i in range(QUAD)
        ]
    return vectors
