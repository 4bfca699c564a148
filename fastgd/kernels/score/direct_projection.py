"""A projection with few rows, applied directly to the uncentered input.

With so little arithmetic, building tiles would dominate the time. The input streams from memory into the multiply-adds,
and only the results are stored as tiles. Contiguous rows become dot products, with features in the lanes; contiguous
columns already have samples in the lanes.
"""

import numpy as np

from fastgd.arrays import allocate_aligned
from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.panels import Panels
from fastgd.kernels.simd.dot_products import MAX_WEIGHT_ROWS, PREFETCH_FRACTION_BITS, add_dot_products
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES, count_tiles, get_lane_count, make_zeros, store_lanes
from fastgd.kernels.simd.microkernel import broadcast_block, load_block, multiply_columns
from fastgd.kernels.simd.transposition import QUAD

_COLUMN_STREAM_COUNT = 8
_PREFETCH_TILE_DISTANCE = 4
_PREFETCH_BYTE_DISTANCE = 8 << 10
_FIXED_POINT_SCALE = 1 << PREFETCH_FRACTION_BITS
_STRIP_BYTES = 24 << 10  # of weights that stay in the L1 cache
_MAX_L2_WEIGHT_BYTES = 3 << 18  # larger weights leave no space for input rows in the L2 cache
_VECTOR_BITS = processor.TILE.vector_bits


def pack_dot_product_weights(projection: np.ndarray, origin: np.ndarray, dtype: np.dtype) -> Panels:
    """Pack the map x -> projection @ (x - origin) for `project_rows`. x must be at least one vector long.

    Each row is a group, except an all-zero last row. `first_width` is the width of a strip. The last vector of a row is
    read overlapping the previous one, so the repeated columns get zero weights.
    """
    row_count, d = projection.shape
    vector_length = _VECTOR_BITS // (8 * dtype.itemsize)
    last_vector_start = (d - 1) // vector_length * vector_length
    stride = last_vector_start + vector_length
    group_count = row_count - (row_count > 1 and not np.count_nonzero(projection[-1]))
    rounded = projection.astype(dtype)
    weights = allocate_aligned(group_count * stride, dtype, CACHE_LINE_BYTES)
    weights[:] = 0
    rows = weights.reshape(group_count, stride)
    rows[:, :last_vector_start] = rounded[:group_count, :last_vector_start]
    rows[:, last_vector_start - d :] = rounded[:group_count, last_vector_start:]
    biases = np.einsum("ij,j->i", rounded, -origin).astype(dtype)
    strip_count = -(-weights.nbytes // _STRIP_BYTES) if group_count > 2 and weights.nbytes > 1.6 * _STRIP_BYTES else 1
    strip_width = -(-stride // (vector_length * strip_count)) * vector_length
    return Panels(
        weights,
        biases,
        group_count=group_count,
        panels_per_group=1,
        group_stride=stride,
        first_width=strip_width,
        width_increment=0,
    )


@register_routine(infer_void_type)
def project_rows(projection: Panels, X: np.ndarray, start: int, stop: int, projected: np.ndarray) -> None:
    """Set projected[tile, :, lane] to the projection of X[start + tile * lanes + lane], for contiguous rows."""
    for tile in range(count_tiles(stop - start, projected)):
        for row in range(projection.biases.size):
            store_lanes(projected, tile, row, make_zeros(projected) + projection.biases[row])

    pass_count = (projection.group_count + MAX_WEIGHT_ROWS - 1) // MAX_WEIGHT_ROWS
    rows_per_pass, longer_pass_count = divmod(projection.group_count, pass_count)
    batch_size, row_distance, stride, spacing, prefetches_strips = _plan_prefetch(projection, X, pass_count)
    for batch_start in range(start, stop, batch_size):
        batch_stop = batch_start + batch_size
        offset = _FIXED_POINT_SCALE * (batch_start + row_distance) * X.strides[0]
        for strip_start in range(0, projection.group_stride, projection.first_width):
            strip_stop = min(strip_start + projection.first_width, projection.group_stride)
            for i in range(batch_start, min(batch_stop, stop), QUAD):
                if prefetches_strips:
                    next_row, next_column = (
                        (i + QUAD, strip_start) if i + QUAD < batch_stop else (batch_start, strip_stop)
                    )
                    next_row, next_column = (
                        (next_row, next_column) if next_column < projection.group_stride else (batch_stop, 0)
                    )
                    offset = _FIXED_POINT_SCALE * (next_row * X.strides[0] + next_column * X.itemsize)
                extent = (i, stop, strip_start, strip_stop)
                output_index = divmod(i - start, get_lane_count(projected))
                row = 0
                for pass_index in range(pass_count):
                    row_count = rows_per_pass + (pass_index < longer_pass_count)
                    layout = (row, projection.group_stride)
                    prefetch = (offset, stride, spacing)
                    add_dot_products(
                        row_count, projection.weights, layout, X, extent, prefetch, projected, output_index
                    )
                    row += row_count
                    offset += (strip_stop - strip_start) * stride


@register_helper
def _plan_prefetch(projection: Panels, X: np.ndarray, pass_count: int) -> tuple[int, int, int, int, bool]:
    """Return the prefetch parameters for applying `projection` to `X` in `pass_count` passes.

    They are (rows per batch, prefetch distance in rows, stride, stream spacing, whether to prefetch by strips).
    The rows of a batch share a strip while it is in cache. By default each step prefetches a fraction of later rows in
    address order, which saturates the memory bus.
    """
    weights = projection.weights
    row_bytes = X.shape[1] * X.itemsize
    batch_size = QUAD if projection.first_width == projection.group_stride else 4 * QUAD
    row_distance = max(batch_size, _PREFETCH_BYTE_DISTANCE // row_bytes)
    stride = _FIXED_POINT_SCALE * QUAD * row_bytes // (pass_count * projection.group_stride) + 1
    spacing = X.itemsize * _VECTOR_BITS // (8 * weights.itemsize)
    # Large weights would evict those rows. If the product is memory-bound, and a step reads one full cache line from
    # each of four rows, only the next strip is prefetched.
    is_large = weights.size * weights.itemsize > _MAX_L2_WEIGHT_BYTES
    if is_large and spacing == CACHE_LINE_BYTES and batch_size > QUAD and pass_count <= 2:
        return 2 * batch_size, row_distance, stride // QUAD, X.strides[0], True
    return batch_size, row_distance, stride, spacing, False


@register_routine(infer_void_type)
def project_columns(
    projection: Panels, X: np.ndarray, displacements: np.ndarray, start: int, stop: int, projected: np.ndarray
) -> None:
    """Write `projection` of `X[start:stop]` to the tiles `projected`, for `X` with contiguous columns.

    `stop - start` must be a multiple of the lane count.
    """
    d = X.shape[1]
    lane_count = get_lane_count(projected)
    for j in range(0, d, _COLUMN_STREAM_COUNT):
        column_count = min(_COLUMN_STREAM_COUNT, d - j)
        for tile in range((stop - start) // lane_count):
            i = start + tile * lane_count
            next_row = i + _PREFETCH_TILE_DISTANCE * lane_count
            next_index = (next_row, j)
            if next_row >= stop:
                next_index = (next_row - (stop - start), j + column_count) if j + column_count < d else (next_row, 0)
            for row in range(0, projected.shape[1], PANEL_ROWS):
                block = load_block(projected, tile, row) if j else broadcast_block(projection.biases, row)
                weight_start = row * d + j * PANEL_ROWS
                block = multiply_columns(
                    block, projection.weights, weight_start, X, displacements, (i, j), column_count, next_index
                )
                for k in range(PANEL_ROWS):
                    store_lanes(projected, tile, row + k, block[k])
