"""Triton kernels that center rows and compute their squared distances."""

import triton
import triton.language as tl

LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # for every launch; Triton's default depends on its release


@triton.jit(do_not_specialize=["n"])
def center_rows(
    X: tl.tensor,
    columns: tl.tensor,
    center: tl.tensor,
    out: tl.tensor,
    n: int,
    column_count: int,
    width: int,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Set `out[i, j] = X[i, columns[j]] - center[j]` in the dtype of `out`, (n, width), for any strides of X.

    Columns from `column_count` onward are zero.
    """
    column_block_count = tl.cdiv(width, BLOCK_COLUMNS)
    i = (tl.program_id(0) // column_block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    j = tl.program_id(0) % column_block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    source_columns = tl.load(columns + j, mask=j < column_count, other=0)
    x = tl.load(X + i * row_stride + source_columns * column_stride, mask=(i < n) & (j < column_count), other=0.0)
    centered = x.to(out.dtype.element_ty) - tl.load(center + j, mask=j < column_count, other=0)
    tl.store(out + i * width + j, centered, mask=(i < n) & (j < width))


@triton.jit(
    do_not_specialize=["n", "class_count", "tile_row_count", "tile_column_count", "tile_count", "diagonal_offset"]
)
def compute_whitened_distances(
    U: tl.tensor,
    input_scales: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
    output_scales: tl.tensor,
    out: tl.tensor,
    n: int,
    class_count: int,
    tile_row_count: int,
    tile_column_count: int,
    tile_count: int,
    diagonal_offset: int,
    group_stride: tl.int64,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> None:
    """Set `out[i, k] = |factors[k] @ U[i] + biases[k]|^2`, from the tiles of `FusedDistances`.

    Row r of a factor is zero after column r + `diagonal_offset`, and tiles of those zeros are skipped.
    Each program handles a block of rows and a group of classes, and keeps the whitened rows in registers.
    Adjacent programs share a group for up to 16 row blocks, so both operands stay in the L2 cache.
    """
    LANES: tl.constexpr = HEIGHT * BLOCK_CLASSES
    TILE_SIZE: tl.constexpr = LANES * WIDTH * (2 if tiles.dtype.element_ty == tl.float16 else 1)
    programs_per_swizzle = 16 * tl.cdiv(class_count, BLOCK_CLASSES)
    first_block = tl.program_id(0) // programs_per_swizzle * 16
    swizzle_index = tl.program_id(0) % programs_per_swizzle
    row_block_count = tl.minimum(tl.cdiv(n, BLOCK_ROWS) - first_block, 16)
    group = (swizzle_index // row_block_count).to(tl.int64)
    i = (first_block + swizzle_index % row_block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, WIDTH)
    lanes = tl.arange(0, LANES)[None, :]
    row_pointers = U + tl.minimum(i, n - 1) * tile_column_count * WIDTH + columns[None, :]
    first_tile_pointers = tiles + group * group_stride * TILE_SIZE + lanes * WIDTH + columns[:, None]

    z = tl.zeros((BLOCK_ROWS, LANES), out.dtype.element_ty)
    totals = tl.zeros((BLOCK_ROWS, ACCUMULATORS), out.dtype.element_ty)
    tile_row = 0
    tile_column = 0
    for _ in range(tile_count):  # a single loop, so that loads are pipelined across tile rows
        u = tl.load(row_pointers + tile_column * WIDTH)
        tile_pointers = first_tile_pointers + tl.cast(tile_row * tile_column_count + tile_column, tl.int64) * TILE_SIZE
        if tiles.dtype.element_ty == tl.float16:
            z += _multiply_split_operands(
                u * tl.load(input_scales + tile_column * WIDTH + columns)[None, :],
                tile_pointers,
                tile_pointers + LANES * WIDTH,
            )
        else:
            z = tl.dot(u, tl.load(tile_pointers), z, input_precision="ieee", out_dtype=z.dtype)
        is_last_in_row = ((tile_column + 1) * WIDTH >= (tile_row + 1) * HEIGHT + diagonal_offset) | (
            tile_column + 1 == tile_column_count
        )
        if is_last_in_row:
            z += tl.load(biases + (group * tile_row_count + tile_row) * LANES + lanes)
            totals += tl.sum(tl.reshape(z * z, (BLOCK_ROWS, LANES // ACCUMULATORS, ACCUMULATORS)), 1)
            z = tl.zeros_like(z)
        tile_row = tl.where(is_last_in_row, tile_row + 1, tile_row)
        tile_column = tl.where(is_last_in_row, 0, tile_column + 1)

    k = group * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[None, :]
    squares = tl.sum(tl.reshape(totals, (BLOCK_ROWS, ACCUMULATORS // BLOCK_CLASSES, BLOCK_CLASSES)), 1)
    output_scale = tl.load(output_scales + k)
    tl.store(out + i * class_count + k, squares * output_scale * output_scale, mask=(i < n) & (k < class_count))


@triton.jit
def _multiply_split_operands(u: tl.tensor, high_pointers: tl.tensor, low_pointers: tl.tensor) -> tl.tensor:
    """Return a float32 product of `u` and a split tile, from three float16 products. Float16 overflow gives NaN.

    Tensor cores truncate their sums, so each tile starts from zero and adds its smallest terms first.
    """
    high = u.to(tl.float16)
    high_weights = tl.load(high_pointers)
    low = (u - high.to(tl.float32)).to(tl.float16)
    return tl.dot(high, high_weights, tl.dot(high, tl.load(low_pointers), tl.dot(low, high_weights)))


@triton.jit(do_not_specialize=["n", "class_count"])
def compute_diagonal_distances(
    U: tl.tensor,
    slopes: tl.tensor,
    intercepts: tl.tensor,
    out: tl.tensor,
    n: int,
    class_count: int,
    width: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Set `out[i, k] = |slopes[:, k] * U[i] + intercepts[:, k]|^2`. The coefficients are padded to full blocks."""
    group_count = tl.cdiv(class_count, BLOCK_CLASSES)
    i = (tl.program_id(0) // group_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    k = tl.program_id(0) % group_count * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[None, :]
    row_pointers = U + tl.minimum(i, n - 1) * width
    coefficient_indices = k.to(tl.int64)
    total = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), out.dtype.element_ty)
    for start in range(0, width, WIDTH):
        partial_sum = tl.zeros_like(total)  # blocked summation limits the rounding error
        for j in tl.static_range(WIDTH):
            z = tl.load(row_pointers + start + j) * tl.load(slopes + coefficient_indices) + tl.load(
                intercepts + coefficient_indices
            )
            partial_sum += z * z
            coefficient_indices += group_count * BLOCK_CLASSES
        total += partial_sum
    tl.store(out + i * class_count + k, total, mask=(i < n) & (k < class_count))
