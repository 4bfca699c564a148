"""The columns of a pandas, Polars or pyarrow table or of an object array, read as numbers or as categories."""

import contextlib
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.caching import weak_memoize
from fastgd.validation.feature_names import ColumnError, get_column_labels, name_error_columns
from fastgd.validation.frames import is_frame
from fastgd.validation.rows import check_shape

_NUMBER_TYPES = (Real, Decimal, np.bool_)
_MISSING_TYPE_NAMES = frozenset({"NoneType", "NAType", "NaTType"})
_MIN_POLARS_QUERY_ROW_COUNT = 2048  # for fewer rows, a dict is faster than Polars' query engine


class UnsupportedColumnError(ColumnError, TypeError):
    """The `ColumnError` for a column that holds neither numbers nor categories."""


class NonNumericError(ValueError):
    """A column that was read as numbers holds another value, whose repr is the message."""


class Factorization(NamedTuple):
    """A column whose row i is `values[indices[i]]`. The `values` may repeat, and may be absent from the column."""

    indices: Array
    values: list[Any]

    def sum_weights(self, weights: Array | None = None) -> Array:
        """Return the sum of the rows' `weights`, or the row count, for each of `values`."""
        return np.bincount(self.indices.astype(np.intp) % len(self.values), weights, len(self.values))


class Column:
    """One column in its library's own container. A subclass overrides the methods that its library does faster."""

    def __init__(self, values: Data, *, has_string_dtype: bool = False, has_dictionary_dtype: bool = False) -> None:
        self.values = values
        self.has_dictionary_dtype = has_dictionary_dtype  # a categorical or an enum
        self._has_string_dtype = has_string_dtype

    @property
    def is_categorical(self) -> bool:
        """Whether the column has a dictionary dtype, or holds strings."""
        return self._has_string_dtype or self.has_dictionary_dtype

    def list_values(self) -> list[Any]:
        """Return the values as Python objects."""
        return list(self.values.tolist())

    def read_numbers(self) -> Array:
        """Return an (n,) array of a numeric dtype, with NaN for missing values, or raise NonNumericError."""
        indices, values = factorization = self.factorize()
        is_present = factorization.sum_weights() > 0
        numbers = np.zeros(len(values))
        numbers[is_present] = [_convert_to_number(values[index]) for index in is_present.nonzero()[0]]
        return numbers[indices]

    def factorize(self) -> Factorization:
        """Return the distinct values, and the index of each row among them."""
        return _factorize_objects(self.list_values())


class NumericColumn(Column):
    """A NumPy array of a Boolean, integer or floating-point dtype."""

    def read_numbers(self) -> Array:
        return self.values

    def factorize(self) -> Factorization:
        distinct_values = np.unique(self.values)
        return Factorization(np.asarray(distinct_values.searchsorted(self.values)), distinct_values.tolist())


class _ObjectColumn(Column):
    """A NumPy array of Python objects. Their types are checked when they are read."""

    def __init__(self, values: Array, index: int) -> None:
        super().__init__(values)
        self._index = index

    @functools.cached_property
    def is_categorical(self) -> bool:
        return any(issubclass(value_type, str) for value_type in self._check_types(self.values.tolist()))

    def read_numbers(self) -> Array:
        if self.is_categorical:
            return super().read_numbers()
        try:
            return np.asarray(self.values, np.float64)
        except TypeError:  # pandas' NA and NaT have no float value
            return super().read_numbers()

    def factorize(self) -> Factorization:
        try:
            factorization = _factorize_objects(self.values.tolist())
        except TypeError:  # a value is unhashable
            self._check_types(self.values.tolist())
            raise
        self._check_types(factorization.values)
        return factorization

    def list_values(self) -> list[Any]:
        values: list[Any] = self.values.tolist()
        self._check_types(values)
        return values

    def _check_types(self, values: Iterable[Any]) -> set[type]:
        """Return the types of `values`, or raise UnsupportedColumnError."""
        value_types = set(map(type, values))
        for value_type in value_types:
            if not _is_supported_type(value_type):
                raise _build_unsupported_error(f"a value of type {value_type.__name__}", self._index)
        return value_types


class _PandasNullableColumn(Column):
    def read_numbers(self) -> Array:
        return self.values.to_numpy(np.float64, na_value=np.nan)


class _PandasCategoricalColumn(Column):
    def list_values(self) -> list[Any]:
        categories = _list_pandas_categories(self.values.categories)
        return [categories[code] for code in self.values.codes.tolist()]

    def factorize(self) -> Factorization:
        categories = _list_pandas_categories(self.values.categories)
        if len(categories) > len(self.values):
            return super().factorize()
        return Factorization(self.values.codes, categories)


class _ArrowColumn(Column):
    def list_values(self) -> list[Any]:
        return list(self.values.to_pylist())

    def read_numbers(self) -> Array:
        # Arrow's own cast of a decimal is not correctly rounded.
        if self.is_categorical or sys.modules["pyarrow"].types.is_decimal(self.values.type):
            return super().read_numbers()
        return self.values.cast("float64", safe=False).to_numpy()

    def factorize(self) -> Factorization:
        encoded = self.values.dictionary_encode()
        if encoded.num_chunks == 1:
            column = encoded.chunk(0)
        else:  # the union of the chunks' dictionaries may need wider indices
            column = encoded.cast(sys.modules["pyarrow"].dictionary("int32", encoded.type.value_type)).combine_chunks()
        if len(column.dictionary) > len(column):
            return super().factorize()
        indices = column.indices.cast("int32").fill_null(-1) if column.null_count else column.indices
        return Factorization(indices.to_numpy(), [*column.dictionary.to_pylist(), None])


class _PolarsColumn(Column):
    def list_values(self) -> list[Any]:
        return list(self.values.to_list())

    def read_numbers(self) -> Array:
        if self.is_categorical or self.values.dtype.is_decimal():
            return super().read_numbers()
        return self.values.cast(float).to_numpy()

    def factorize(self) -> Factorization:
        if not self.is_categorical or len(self.values) < _MIN_POLARS_QUERY_ROW_COUNT:
            return super().factorize()
        polars = sys.modules["polars"]
        categories = polars.Categories.random()  # a categorical column's own may be shared with any number of others
        series = self.values.cast(polars.Categorical(categories))  # Polars clears `categories` when this is freed
        codes = series.to_physical()
        codes = codes.cast(polars.Int64).fill_null(-1) if codes.null_count() else codes
        return Factorization(codes.to_numpy(), [*categories.to_series().to_list(), None])


def open_columns(X: Data) -> list[Column] | None:
    """Return the columns of a data frame, or of an array or nested list with non-numeric values.

    Return None for any other `X`, which `to_rows` reads. Raise UnsupportedColumnError with the index of a column that
    holds neither numbers nor categories.
    """
    if is_frame(X):
        check_shape(X.shape, queries=False)
        if hasattr(X, "iloc"):
            return [_open_pandas_column(array, index) for index, array in enumerate(X._iter_column_arrays())]
        return [_open_polars_column(series, index) for index, series in enumerate(X.get_columns())]
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(X, pyarrow.Table | pyarrow.RecordBatch):
        check_shape(X.shape, queries=False)
        table = pyarrow.table(X) if isinstance(X, pyarrow.RecordBatch) else X
        return [_open_arrow_column(array, index) for index, array in enumerate(table.columns)]
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "OU":
        X = np.array(X, object)  # NumPy would convert the numbers beside a string to strings
    if not isinstance(X, np.ndarray) or X.dtype.kind not in "OUT":
        return None
    check_shape(X.shape, queries=False)
    array = np.ma.filled(X.astype(object), np.nan) if isinstance(X, np.ma.MaskedArray) else np.asarray(X)
    return [_open_numpy_column(values, index) for index, values in enumerate(array.T)]


@contextlib.contextmanager
def name_table_errors(X: Data) -> Iterator[None]:
    """Apply `name_error_columns` with the labels of `X`, which are read only after an error."""
    try:
        yield
    except ColumnError:
        with name_error_columns(get_column_labels(X)):
            raise


def format_category(value: Any) -> str:
    """Return the string that identifies the category `value`. It is "" for a missing value, and equal for 1 and 1.0."""
    if isinstance(value, str):
        return str.__str__(value)
    if type(value).__name__ in _MISSING_TYPE_NAMES or value != value:
        return ""
    if isinstance(value, _NUMBER_TYPES):
        return str(int(value)) if float(value).is_integer() else repr(float(value))  # type: ignore[arg-type]
    return str(value)


@weak_memoize
def _list_pandas_categories(categories: Data) -> list[Any]:
    """Return the immutable index `categories` as a list, which ends with None for the code -1."""
    return [*categories.tolist(), None]


def _factorize_objects(values: list[Any]) -> Factorization:
    index_by_value: dict[Any, int] = defaultdict(itertools.count().__next__)
    indices = np.fromiter(map(index_by_value.__getitem__, values), np.intp, len(values))
    return Factorization(indices, list(index_by_value))


def _convert_to_number(value: Any) -> float:
    if isinstance(value, _NUMBER_TYPES):
        return float(value)
    if format_category(value):
        raise NonNumericError(repr(value))
    return np.nan


def _open_numpy_column(values: Array, index: int) -> Column:
    if values.dtype.kind in "biuf":
        return NumericColumn(values)
    if values.dtype.kind in "UT":
        return Column(values, has_string_dtype=True)
    if values.dtype.kind != "O":
        raise _build_unsupported_error(f"dtype {values.dtype}", index)
    return _ObjectColumn(values, index)


@functools.cache
def _is_supported_type(value_type: type) -> bool:
    if issubclass(value_type, np.timedelta64):  # NumPy registers it as an integer type
        return False
    return issubclass(value_type, (str, *_NUMBER_TYPES)) or value_type.__name__ in _MISSING_TYPE_NAMES


def _open_pandas_column(array: Data, index: int) -> Column:
    if isinstance(array, np.ndarray):
        return _open_numpy_column(array, index)
    pandas = sys.modules["pandas"]
    if isinstance(array, pandas.Categorical):
        return _PandasCategoricalColumn(array, has_dictionary_dtype=True)
    if isinstance(array, pandas.arrays.ArrowExtensionArray):
        return _open_arrow_column(array.__arrow_array__(), index)
    if isinstance(array, pandas.arrays.StringArray | pandas.arrays.SparseArray):
        return _open_numpy_column(np.asarray(array), index)
    if array.dtype.kind not in "biuf":
        raise _build_unsupported_error(f"dtype {array.dtype}", index)
    return _PandasNullableColumn(array)


def _open_arrow_column(array: Data, index: int) -> Column:
    types = sys.modules["pyarrow"].types
    dtype = array.type
    if types.is_dictionary(dtype):
        return _ArrowColumn(array, has_dictionary_dtype=True)
    if types.is_large_string(dtype) or types.is_string(dtype):
        return _ArrowColumn(array, has_string_dtype=True)
    if types.is_string_view(dtype):  # it has no dictionary encoding of its own
        return _ArrowColumn(array.cast("large_string"), has_string_dtype=True)
    if types.is_floating(dtype) or types.is_integer(dtype) or types.is_boolean(dtype):
        return _ArrowColumn(array) if array.null_count else NumericColumn(array.to_numpy())
    if types.is_decimal(dtype):
        return _ArrowColumn(array)
    if not types.is_null(dtype):
        raise _build_unsupported_error(f"dtype {dtype}", index)
    return NumericColumn(np.full(len(array), np.nan))


def _open_polars_column(series: Data, index: int) -> Column:
    dtype = series.dtype
    dtype_name = type(dtype).__name__
    if dtype_name in ("Categorical", "Enum"):
        return _PolarsColumn(series, has_dictionary_dtype=True)
    if dtype_name == "String":
        return _PolarsColumn(series, has_string_dtype=True)
    if dtype_name == "Object":
        return _open_numpy_column(np.fromiter(series, object, len(series)), index)
    if dtype_name in ("Decimal", "Int128", "UInt128", "Null"):
        return _PolarsColumn(series)
    if not (dtype.is_numeric() or dtype_name == "Boolean"):
        raise _build_unsupported_error(f"dtype {dtype}", index)
    return _PolarsColumn(series) if series.null_count() else NumericColumn(series.to_numpy())


def _build_unsupported_error(description: str, index: int) -> UnsupportedColumnError:
    prefix = "Complex data not supported. " if "complex" in description else ""
    return UnsupportedColumnError(
        f"{prefix}Column {{column}} of X has {description}, but each value of this argument must be a string, a "
        "number, a Boolean or a category. Drop the column or convert it, such as a date to its year and month.",
        index,
    )
