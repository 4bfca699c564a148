"""Read-only, chunked access to feature matrices of any container, dtype and memory layout."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.chunking import ChunkBudget, compute_chunk_size, iterate_chunks
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.columns import ColumnarMatrix, Matrix
from fastgd.validation.dtypes import FLOAT32, FLOAT64, KERNEL_DTYPES, get_machine_epsilon, raise_unsupported_dtype
from fastgd.validation.feature_names import ColumnError, get_column_labels
from fastgd.validation.frames import FrameReader, is_frame, open_frame
from fastgd.validation.sparse import SparseReader

ReadColumns = Callable[[Array, int], Iterator[Array]]  # (columns, row_count) to chunks of the first rows


class MissingValueError(ColumnError):
    """The `ColumnError` for NaN in a column of X."""


def build_marginalization_error(context: str) -> ValueError:
    """Return the error for NaN in a `context`, such as "on a GPU", that does not support marginalization."""
    return ValueError(
        f'X contains NaN, and missing="marginalize" cannot use such rows {context}. Drop those rows, or impute '
        "the missing values."
    )


@dataclass
class Rows:
    """An (n, d) table. `read(start, stop)` returns those rows as an aligned array of `dtype`, which a kernel reads."""

    read: Callable[[int, int], Array]
    shape: tuple[int, int]
    dtype: np.dtype
    input_epsilon: float | Array  # the machine epsilon of the input dtype: a scalar, or one for each column
    copied_element_count: int  # the number of elements that `view` copies for each row, which bounds the chunk size
    leading_shape: tuple[int, ...] | None = None  # the input's shape without its last axis, unless that is (n,)
    read_mask: Callable[[int, int], Array] | None = None  # (start, stop) to the mask of the rows with a masked element
    columns: ColumnarMatrix | None = None
    names: Any = None  # the column labels
    pixel_mask: Array | None = None  # the mask of an image's pixels that these rows hold, unless they hold all
    bands: BandSchema = NO_BANDS  # the schema of the source raster

    def __len__(self) -> int:
        return self.shape[0]

    def get_view(self, start: int, stop: int) -> Matrix:
        """Return the rows from `start` to `stop` for a kernel. Unlike `read`, this does not copy a frame's columns."""
        return self.columns.get_view(start, stop) if self.columns else self.read(start, stop)

    def iterate_slices(self, elements_per_row: int) -> Iterator[slice]:
        """Yield row slices whose copies of `elements_per_row` elements per row fit in `ChunkBudget.HOST_MEMORY`.

        If `elements_per_row` is 0, a single slice covers all rows.
        """
        if not elements_per_row:
            return iter([slice(0, len(self))])
        return iterate_chunks(len(self), elements_per_row, ChunkBudget.HOST_MEMORY)

    def read_columns(self, columns: Array, row_count: int) -> Iterator[Array]:
        """Yield the `columns` of the first `row_count` rows, in chunks of shape (m, len(columns))."""
        spans = iterate_chunks(row_count, 8 * self.shape[1], ChunkBudget.HOST_MEMORY)
        return (self.read(span.start, span.stop).take(columns, axis=1) for span in spans)

    def read_chunks(self) -> Iterator[tuple[slice, Array]]:
        """Yield each slice of rows with its values, of shape (m, d)."""
        return ((span, self.read(span.start, span.stop)) for span in self.iterate_slices(self.shape[1]))

    def compute_valid_mask(self) -> Array:
        """Return a mask of shape (n,) that is True for the rows without a masked element."""
        if self.read_mask is None:
            return np.ones(len(self), bool)
        return ~np.concatenate(
            [self.read_mask(span.start, span.stop) for span in self.iterate_slices(4 * self.shape[1])]
        )

    def take_rows(self, row_indices: Array) -> Rows:
        """Return the rows at the ascending `row_indices`. They are copied only when they are read."""
        elements_per_row = 4 * self.shape[1]
        chunk_size = compute_chunk_size(elements_per_row, ChunkBudget.HOST_MEMORY)

        def read_selected_rows(start: int, stop: int) -> Array:
            selected = row_indices[start:stop]
            output = np.empty((len(selected), self.shape[1]), self.dtype)
            boundaries = np.diff(selected // chunk_size).nonzero()[0] + 1
            for indices, block in zip(np.split(selected, boundaries), np.split(output, boundaries), strict=True):
                block[...] = self.read(indices[0], indices[-1] + 1)[indices - indices[0]]
            return output

        shape = len(row_indices), self.shape[1]
        return Rows(
            read_selected_rows,
            shape,
            self.dtype,
            self.input_epsilon,
            elements_per_row,
            names=self.names,
            bands=self.bands,
        )


def drop_zero_weight_rows(chunks: Iterable[Array], weights: Array | None) -> Iterator[Array]:
    """Yield each of the consecutive `chunks` of a table without the rows whose entry in `weights` is 0."""
    start = 0
    for chunk in chunks:
        yield chunk if weights is None else chunk[weights[start : start + len(chunk)] > 0]
        start += len(chunk)


def is_kernel_ready(X: Data) -> bool:
    """Return whether `X` is a non-empty 2D NumPy array that the kernels can read without conversion."""
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype in KERNEL_DTYPES and X.flags.aligned and X.size > 0


def to_rows(X: Data, *, queries: bool = False) -> Rows:
    """Validate the shape and dtype of `X`, and wrap it. With `queries`, it may also be (..., d), sparse or masked."""
    if is_kernel_ready(X):
        return Rows(lambda start, stop: X[start:stop], X.shape, X.dtype, get_machine_epsilon(X.dtype), 0)
    if isinstance(X, Rows):
        return X
    if hasattr(type(X), "to_dask_array"):
        raise TypeError("X is a Dask data frame. Pass X.to_dask_array(), which is processed one block at a time.")
    if hasattr(type(X), "collect"):
        raise TypeError(f"X is a lazy frame of type {type(X).__name__}. Pass X.collect().")
    if hasattr(type(X), "tocsr"):
        return _wrap_sparse_matrix(X, queries)
    return _wrap_frame(X) if is_frame(X) else _wrap_array(X, queries)


def _wrap_frame(X: Data) -> Rows:
    check_shape(X.shape, queries=False)
    if isinstance(source := open_frame(X), FrameReader):
        copied_count = source.columns.converted_indices.size if source.columns else X.shape[1]
        rows = Rows(source.read, X.shape, source.dtype, source.input_epsilon, copied_count, columns=source.columns)
    else:
        rows = to_rows(source)
    rows.names = X.columns
    return rows


def _wrap_array(X: Data, queries: bool) -> Rows:
    """Return `Rows` for any array-like `X` of shape (..., d). Each chunk is converted when it is read."""
    if isinstance(X, list | tuple) and X and np.ma.isMaskedArray(X[0]):
        X = np.ma.stack(X)
    array = np.asarray(from_tensor(X))
    input_epsilon = get_machine_epsilon(X.dtype if is_tensor(X) else array.dtype)
    # Includes JAX's bfloat16, whose dtype.kind is not "f".
    is_low_precision = input_epsilon > get_machine_epsilon(FLOAT32)
    check_shape(array.shape, queries)
    if array.dtype.kind not in "biufO" and not is_low_precision:
        raise_unsupported_dtype(array.dtype)
    is_masked = np.ma.isMaskedArray(X)
    if is_masked and not queries and np.ma.is_masked(X):
        raise ValueError(
            f"X has {np.ma.count_masked(X)} masked elements. Drop those rows, or fill them with X.filled(value)."
        )

    array = array.view(np.uint8) if array.dtype == bool else array
    native_dtype = array.dtype.newbyteorder("=")
    dtype = native_dtype if native_dtype in KERNEL_DTYPES and not is_low_precision else FLOAT64
    read_rows, is_copied = _build_row_reader(array)
    read_mask = _build_row_reader(_get_element_mask(X))[0] if is_masked and queries else None
    is_readable = array.dtype == dtype and array.flags.aligned
    is_copied = is_copied or not is_readable or read_mask is not None
    return Rows(
        read=read_rows if is_readable else lambda start, stop: np.require(read_rows(start, stop), dtype, "A"),
        shape=(math.prod(array.shape[:-1]), array.shape[-1]),
        dtype=dtype,
        input_epsilon=input_epsilon,
        copied_element_count=array.shape[-1] if is_copied else 0,
        leading_shape=array.shape[:-1] if array.ndim > 2 else None,
        read_mask=None if read_mask is None else lambda start, stop: _find_masked_rows(read_mask(start, stop)),
        names=get_column_labels(X),
    )


def _get_element_mask(X: np.ma.MaskedArray) -> Array:
    """Return the mask of `X` with the shape of `X`, without allocating one."""
    mask = np.ma.getmask(X)
    return np.broadcast_to(mask, X.shape) if mask is np.ma.nomask else np.asarray(mask)


def _find_masked_rows(mask: Array) -> Array:
    """Return `mask.any(axis=1)`. For short rows a sum of bytes is four times as fast, and it cannot overflow."""
    return np.asarray(mask.any(axis=1) if mask.shape[1] > 255 else np.einsum("ij->i", mask.view(np.uint8)) > 0)


def _wrap_sparse_matrix(X: Data, queries: bool) -> Rows:
    if not queries:
        raise TypeError("X is sparse, but dense data is required for fitting. Convert it with X.toarray().")
    check_shape(X.shape, queries=False)
    element = to_rows(np.zeros((1, 1), X.dtype))
    return Rows(SparseReader(X, element.dtype), X.shape, element.dtype, element.input_epsilon, X.shape[1])


def _build_row_reader(array: Array) -> tuple[Callable[[int, int], Array], bool]:
    """Return a function that reads a range of rows of an (..., d) `array`, and whether that function copies."""
    try:
        matrix = array.reshape(-1, array.shape[-1], copy=False)
    except ValueError:  # a cropped or interleaved image
        return lambda start, stop: array[np.unravel_index(np.arange(start, stop), array.shape[:-1])], True
    return lambda start, stop: matrix[start:stop], False


def is_tensor(values: Data) -> bool:
    """Return whether `values` is a PyTorch tensor, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def from_tensor(values: Data) -> Data:
    """Return a PyTorch tensor as a detached NumPy array, and any other `values` unchanged."""
    if not is_tensor(values):
        return values
    if values.layout != sys.modules["torch"].strided:
        raise TypeError("X is sparse, but dense data is required. Convert it with X.to_dense().")
    return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)


def check_shape(shape: tuple[int, ...], queries: bool) -> None:
    """Raise ValueError unless `shape` is a non-empty (n, d), or (..., d) with `queries`. Dask's NaN sizes are valid."""
    if len(shape) < 2:
        raise ValueError(
            f"Expected a 2D array, got {len(shape)}D with shape {shape}. Reshape your data with "
            "X.reshape(-1, 1) if it has a single feature, or X.reshape(1, -1) if it is a single sample."
        )
    if len(shape) > 2 and not queries:
        raise ValueError(f"X has shape {shape}, but a 2D array is required. Use X.reshape(-1, X.shape[-1]).")
    if 0 in shape:
        empty_axis = "feature(s)" if shape[-1] == 0 else "sample(s)"
        raise ValueError(f"Found array with 0 {empty_axis} (shape={shape}) while a minimum of 1 is required.")


def check_finite(rows: Array) -> None:
    """Raise MissingValueError if `rows`, of shape (m, d), contains NaN, or ColumnError if it contains infinity."""
    if (is_nan := np.isnan(rows)).any():
        raise MissingValueError(
            "Input X contains NaN, in column {column}. Drop those rows, or impute the missing values.",
            is_nan.nonzero()[-1][0],
        )
    if (is_infinite := np.isinf(rows)).any():
        raise ColumnError(
            "Input X contains infinity, in column {column}. Drop those rows, or replace the infinite values.",
            is_infinite.nonzero()[-1][0],
        )
