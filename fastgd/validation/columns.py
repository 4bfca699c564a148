"""Matrices whose columns are separate arrays, as in a data frame, and which the kernels read without a copy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastgd.arrays import Array

_ZERO_DISPLACEMENTS = np.broadcast_to(np.int64(0), 1 << 31)


class ColumnarMatrix:
    """A matrix of `dtype` that is stored as one array of shape (n,) for each column.

    `converted_indices` lists the arrays that are not contiguous, aligned and of `dtype`. They are converted in chunks.
    """

    def __init__(self, arrays: list[Array], dtype: np.dtype) -> None:
        self.arrays = arrays
        self.dtype = dtype
        self._addresses = np.array([array.ctypes.data for array in arrays])
        is_contiguous = np.array([array.dtype == dtype and array.strides == (dtype.itemsize,) for array in arrays])
        self.converted_indices = (~is_contiguous | (self._addresses % dtype.itemsize > 0)).nonzero()[0]

    def copy_rows(self, rows: slice | Array) -> Array:
        """Return a Fortran-ordered copy of the rows that `rows` selects, of shape (m, d)."""
        return np.array([array[rows] for array in self.arrays], self.dtype).T

    def get_view(self, start: int, stop: int) -> ColumnarView:
        """Return a view of the rows from `start` to `stop`. Only the columns that need conversion are copied."""
        converted = np.array([self.arrays[j][start:stop] for j in self.converted_indices], self.dtype)
        addresses = self._addresses + start * self.dtype.itemsize
        addresses[self.converted_indices] = converted.ctypes.data + converted.strides[0] * np.arange(len(converted))
        base_column = converted[0] if len(converted) else self.arrays[0][start:stop]
        base = np.broadcast_to(base_column[:, None], (len(base_column), len(self.arrays)))
        return ColumnarView(self, start, base, addresses - base_column.ctypes.data)


@dataclass(frozen=True)
class ColumnarView:
    """Consecutive rows of a `ColumnarMatrix`. Column j starts `displacements[j]` bytes after the base column."""

    columns: ColumnarMatrix
    start: int
    base: Array  # the base column, broadcast to (m, d); it also holds the reference to the converted columns
    displacements: Array

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, rows: slice | Array) -> Any:
        """Return a view for a slice with step 1, and a copy for an array of row indices."""
        if isinstance(rows, slice):
            return replace(self, start=self.start + (rows.start or 0), base=self.base[rows])
        return self.columns.copy_rows(self.start + rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (m, d) of the view."""
        return self.base.shape


Matrix = Array | ColumnarView


def get_kernel_operands(X: Matrix) -> tuple[Array, Array]:
    """Return the kernel arguments for `X`: an (n, d) array, and the byte offset to add to each column's address."""
    return (X.base, X.displacements) if isinstance(X, ColumnarView) else (X, _ZERO_DISPLACEMENTS)
