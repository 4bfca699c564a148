"""Products of a sparse matrix with dense weights, in float64 and in time proportional to its stored entries.

The weights have one row for each input column, and `pad_output_count` columns. Entries may be unsorted or duplicated.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.emitter import INDEX, Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.compiler.processor import TILE
from fastgd.kernels.compiler.target import cgutils
from fastgd.kernels.simd.lanes import store_vectors
from fastgd.kernels.simd.microkernel import Block, sum_steps

_VECTOR_LENGTH = TILE.vector_bits // 64
_MAX_VECTOR_COUNT = 8  # accumulators in one pass over a row's entries
# The output counts of one pass: less than a vector, or whole vectors.
_PASS_WIDTHS = (
    *(width for width in (1, 2, 4) if width < _VECTOR_LENGTH),
    *range(_VECTOR_LENGTH, _MAX_VECTOR_COUNT * _VECTOR_LENGTH + 1, _VECTOR_LENGTH),
)
_MAX_PASS_WIDTH = _PASS_WIDTHS[-1]


def pad_output_count(output_count: int) -> int:
    """Return the smallest column count of the weights that the kernels support for `output_count` outputs."""
    alignment = min(_VECTOR_LENGTH, 1 << (output_count - 1).bit_length())
    return -(-output_count // alignment) * alignment


def _make_operand_types(dtype: np.dtype) -> list[Any]:
    """Return the types of the last five arguments of each kernel, for `values` of `dtype`."""
    entries = [make_input_type(np.int32, 1, "A"), make_input_type(dtype)]
    return [*entries, make_input_type(np.float64, 2), make_input_type(np.float64), make_output_type(np.float64, 2)]


@functools.cache
def get_csr_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(multiply_csr, make_input_type(np.int64), *_make_operand_types(dtype))


@functools.cache
def get_csc_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(multiply_csc, make_input_type(np.int64), *_make_operand_types(dtype))


@functools.cache
def get_coo_kernel(dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(multiply_coo, make_input_type(np.int32, 1, "A"), *_make_operand_types(dtype))


def multiply_csr(
    row_starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    products: np.ndarray,
) -> None:
    """Set `products` to the CSR matrix (`values`, `columns`, `row_starts`) times `weights`, plus `biases`."""
    output_count = weights.shape[1]
    for i in range(len(products)):
        for k in range(0, output_count, _MAX_PASS_WIDTH):
            width = min(_MAX_PASS_WIDTH, output_count - k)
            _sum_entries(width, (row_starts[i], row_starts[i + 1]), columns, values, weights, biases, products, (i, k))


def multiply_csc(
    column_starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    products: np.ndarray,
) -> None:
    """Set `products` to the CSC matrix (`values`, `rows`, `column_starts`) times `weights`, plus `biases`."""
    _fill_rows(products, biases)
    for j in range(len(weights)):
        for entry in range(column_starts[j], column_starts[j + 1]):
            _add_scaled_row(np.float64(values[entry]), weights, j, products, rows[entry])


def multiply_coo(
    columns: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    products: np.ndarray,
) -> None:
    """Set `products` to the COO matrix (`values`, (`rows`, `columns`)) times `weights`, plus `biases`."""
    _fill_rows(products, biases)
    for entry in range(len(values)):
        _add_scaled_row(np.float64(values[entry]), weights, columns[entry], products, rows[entry])


@register_helper
def _fill_rows(matrix: np.ndarray, row: np.ndarray) -> None:
    for i in range(len(matrix)):
        for k in range(row.size):
            matrix[i, k] = row[k]


@register_primitive(infer_void_type)
def _sum_entries(emitter: Emitter, width: Value, *operands: Value) -> None:
    """Dispatch to `_emit_entry_sums` for a run-time `width` in `_PASS_WIDTHS`."""
    for constant_width in _PASS_WIDTHS:
        with emitter.builder.if_then(emitter.builder.icmp_signed("==", width, INDEX(constant_width))):
            _emit_entry_sums(emitter, constant_width, *operands)


def _emit_entry_sums(
    emitter: Emitter,
    width: int,
    entry_range: list[Value],
    columns: Buffer,
    values: Buffer,
    weights: Buffer,
    biases: Buffer,
    products: Buffer,
    output_index: list[Value],
) -> None:
    """Store `width` columns of `values[entries] @ weights[columns[entries]] + biases` at `products[output_index]`."""
    builder = emitter.builder
    start, stop = entry_range
    length = min(width, _VECTOR_LENGTH)
    zeros = [emitter.broadcast_scalar(weights.element_type(0.0), length)] * (width // length)
    chain_count = max(1, 4 // len(zeros))  # independent sums, to hide the latency of a multiply-add

    def load_vectors(pointer: Value) -> list[Value]:
        pointers = (emitter.offset_pointer(pointer, offset) for offset in range(0, width, length))
        return [emitter.load_vector(address, weights.element_type, length) for address in pointers]

    def add_entry(totals: list[Value], entry: Value) -> list[Value]:
        value = emitter.broadcast_scalar(values.load_scalar(entry), length)
        value = emitter.convert_vector(value, values.dtype, weights.dtype)
        column = builder.sext(columns.load_scalar(entry), INDEX)
        vectors = load_vectors(weights.get_address(column, output_index[1], span=width))
        return [emitter.multiply_add(value, vector, total) for vector, total in zip(vectors, totals, strict=True)]

    def add_step(chains: Block, step: Value) -> Block:
        first_entry = builder.add(start, builder.mul(step, INDEX(chain_count)))
        return [add_entry(totals, builder.add(first_entry, INDEX(i))) for i, totals in enumerate(chains)]

    def add_remainder_step(chains: Block, step: Value) -> Block:
        return [add_entry(chains[0], builder.add(remainder_start, step))]

    step_count = builder.sdiv(builder.sub(stop, start), INDEX(chain_count))
    remainder_start = builder.add(start, builder.mul(step_count, INDEX(chain_count)))
    first_chain = load_vectors(biases.get_address(output_index[1], span=width))
    chains = sum_steps(emitter, [first_chain] + [zeros] * (chain_count - 1), step_count, add_step)
    totals = [functools.reduce(builder.fadd, vectors) for vectors in zip(*chains, strict=True)]
    (totals,) = sum_steps(emitter, [totals], builder.sub(stop, remainder_start), add_remainder_step)
    store_vectors(emitter, products.get_address(*output_index, span=width), totals)


@register_primitive(infer_void_type)
def _add_scaled_row(emitter: Emitter, value: Value, weights: Buffer, j: Value, products: Buffer, i: Value) -> None:
    """Add `value * weights[j]` to `products[i]`."""
    builder = emitter.builder
    output_count = weights.shape[1]

    def add_vector(k: Value, length: int) -> None:
        pointer = products.get_address(i, k, span=length)
        total = emitter.load_vector(pointer, products.element_type, length)
        vector = emitter.load_vector(weights.get_address(j, k, span=length), weights.element_type, length)
        emitter.store_vector(pointer, emitter.multiply_add(emitter.broadcast_scalar(value, length), vector, total))

    for width in _PASS_WIDTHS[:-_MAX_VECTOR_COUNT]:
        with builder.if_then(builder.icmp_signed("==", output_count, INDEX(width))):
            add_vector(INDEX(0), width)
    stop = builder.and_(output_count, INDEX(-_VECTOR_LENGTH))
    with cgutils.for_range_slice(builder, INDEX(0), stop, INDEX(_VECTOR_LENGTH)) as (k, _):
        add_vector(k, _VECTOR_LENGTH)
        latch_block = builder.block
    emitter.disable_unrolling(latch_block)
