"""Conversion of pandas and Polars data frames to arrays, without a full copy of a large frame.

Two private attributes of pandas are used, `_mgr.blocks` and `_iter_column_arrays`. Their public equivalents, `dtypes`
and `items`, would at least double the time of a prediction, and narwhals is slower still.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.columns import ColumnarMatrix
from fastgd.validation.dtypes import FLOAT32, FLOAT64, KERNEL_DTYPES, get_machine_epsilon, raise_unsupported_dtype
from fastgd.validation.feature_names import has_names

_MAX_COPIED_ELEMENT_COUNT = 1 << 17  # a frame up to this size is converted with a single call


class FrameReader(NamedTuple):
    """The fields of `Rows` for a data frame that is not a single array."""

    read: Callable[[int, int], Array]
    dtype: np.dtype
    input_epsilon: float | Array
    columns: ColumnarMatrix | None


def is_frame(X: Data) -> bool:
    """Return whether `X` is a pandas or Polars DataFrame, without importing either library."""
    libraries = filter(None, map(sys.modules.get, ("pandas", "polars")))
    return any(isinstance(X, library.DataFrame) for library in libraries)


def convert_small_frame(X: Data, names: Array) -> Array | None:
    """Return `X` as an (n, d) float array if it is a small numeric frame with the columns `names`, or else None.

    This is the fast path for low-latency prediction.
    """
    if not is_frame(X):
        return None
    if hasattr(X, "iloc"):
        dtypes = {block.dtype for block in X._mgr.blocks}
    else:
        dtypes = set(map(_build_polars_dtype_map().get, map(type, X.dtypes)))
    is_small = 0 < len(X) * len(names) <= _MAX_COPIED_ELEMENT_COUNT
    if not (is_small and dtypes <= KERNEL_DTYPES and has_names(X.columns, names)):
        return None
    matrix = X.to_numpy().astype(FLOAT32 if dtypes == {FLOAT32} else FLOAT64, copy=False)
    return matrix if matrix.flags.aligned else None


@functools.cache
def _build_polars_dtype_map() -> dict[type, np.dtype]:
    return {type(sys.modules["polars"].Series(np.empty(0, dtype)).dtype): dtype for dtype in KERNEL_DTYPES}


def open_frame(frame: Data) -> Array | FrameReader:
    """Return a `FrameReader` for `frame`, or an (n, d) array for a small or single-block pandas frame of one dtype."""
    is_pandas = hasattr(frame, "iloc")
    column_dtypes = frame.dtypes.tolist() if is_pandas else frame.dtypes
    epsilons = {}
    for column_dtype in set(column_dtypes):
        if not _is_convertible_dtype(column_dtype, is_pandas):
            raise_unsupported_dtype(column_dtype, frame.columns[column_dtypes.index(column_dtype)])
        epsilons[column_dtype] = get_machine_epsilon(getattr(column_dtype, "numpy_dtype", column_dtype))
    is_uniform = len(epsilons) == 1
    is_large = frame.shape[0] * frame.shape[1] > _MAX_COPIED_ELEMENT_COUNT
    if is_pandas and is_uniform and column_dtypes[0] in KERNEL_DTYPES and (not is_large or len(frame._mgr.blocks) == 1):
        return np.asarray(frame.to_numpy())

    dtype = FLOAT32 if set(epsilons.values()) == {get_machine_epsilon(FLOAT32)} else FLOAT64
    input_epsilon = epsilons[column_dtypes[0]] if is_uniform else np.array([epsilons[key] for key in column_dtypes])
    if is_large and (arrays := _get_column_arrays(frame, is_pandas)):
        columns = ColumnarMatrix(arrays, arrays[0].dtype if is_uniform and arrays[0].dtype in KERNEL_DTYPES else dtype)
        return FrameReader(
            lambda start, stop: columns.copy_rows(slice(start, stop)), columns.dtype, input_epsilon, columns
        )

    def read_rows(start: int, stop: int) -> Array:
        if not is_pandas:
            return np.require(frame[start:stop].to_numpy(), dtype, "A")
        try:
            return np.require(frame.iloc[start:stop].to_numpy(dtype, na_value=np.nan), dtype, "A")
        except (TypeError, ValueError) as error:
            names = frame.select_dtypes(exclude=["number", "bool"]).columns.tolist()
            raise ValueError(f"X must hold numbers, but {error}. Encode or convert the columns {names}.") from None

    return FrameReader(read_rows, dtype, input_epsilon, None)


def _is_convertible_dtype(dtype: Data, is_pandas: bool) -> bool:
    """Return whether a column of `dtype` may be convertible to floats. The pandas object dtype is accepted."""
    if is_pandas:
        return dtype.kind not in "cmM" and not dtype.name.startswith(("period", "interval"))
    return bool(dtype.is_numeric() and "Int128" not in str(dtype)) or str(dtype) == "Boolean"


def _get_column_arrays(frame: Data, is_pandas: bool) -> list[Array] | None:
    """Return the columns of `frame` as numeric NumPy arrays, or None if that requires a copy."""
    if is_pandas:
        arrays = list(frame._iter_column_arrays())
        return arrays if all(isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in arrays) else None
    try:
        return [column.to_numpy(allow_copy=False) for column in frame.get_columns()]
    except RuntimeError:  # a column has nulls, bit-packed booleans or several chunks
        return None
