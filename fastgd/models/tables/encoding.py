"""The encoding of a table as numbers. A category becomes its code, or NaN if it is unknown."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon
from fastgd.validation.feature_names import ColumnError
from fastgd.validation.frames import convert_small_frame, is_frame
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.rows import Rows, to_rows
from fastgd.validation.table_columns import (
    Column,
    NonNumericError,
    NumericColumn,
    format_category,
    name_table_errors,
    open_columns,
)

MAX_CATEGORY_COUNT = 1 << 17  # for each column; float32 represents every code
MAX_ONE_HOT_CATEGORY_COUNT = 32
_MIN_CATEGORY_SAMPLE_COUNT = 2  # a category of one row cannot be validated, and an identifier has no others
_MAX_LISTED_ROW_COUNT = 16  # so few values are looked up one by one in less time than a factorization takes
_MAX_MARKER_COUNT = 5  # distinct strings such as "?" or "n/a" in a text column of numbers
_MIN_NUMBERS_PER_MARKER = 4
_MAX_EXACT_INTEGER = 2**53
_NUMBER_BY_BOOLEAN_TEXT = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The known categories of one column, as `format_category` writes them. A missing value is the category ""."""

    categories: tuple[str, ...]  # sorted; empty for a column that is ignored
    is_text: bool  # whether the training column held anything but numbers

    @cached_property
    def _code_by_category(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _code_by_formatted_value(self) -> dict[str, int]:
        """The codes for values other than strings. A CSV reader may parse "01", "1.0" or "True" in one file only."""
        aliases = {}
        for code, category in enumerate(self.categories):
            number = _NUMBER_BY_BOOLEAN_TEXT.get(category.lower(), _parse_number(category))
            if number is not None and abs(number) < _MAX_EXACT_INTEGER:
                aliases[format_category(number)] = code
        return aliases | self._code_by_category

    def encode_column(self, column: Column) -> Array:
        """Return the (n,) float32 index of each value of `column` in `categories`, or NaN if it is not there."""
        row_count = len(column.values)
        if not self.categories:
            return np.broadcast_to(np.float32(np.nan), row_count)
        if row_count <= _MAX_LISTED_ROW_COUNT:
            return self._find_codes(column.list_values())
        indices, values = column.factorize()
        return self._find_codes(values).take(indices)

    def _find_codes(self, values: list[object]) -> Array:
        get_code = self._code_by_category.get
        codes = [get_code(value, np.nan) if type(value) is str else self._find_code(value) for value in values]
        return np.array(codes, np.float32)

    def _find_code(self, value: object) -> float:
        codes = self._code_by_category if isinstance(value, str) else self._code_by_formatted_value
        return codes.get(format_category(value), np.nan)


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """The fitted encoding of the `feature_count` columns of a table."""

    feature_count: int
    names: Array | None  # (d,)
    vocabularies: dict[int, Vocabulary]  # by column index; the other columns are numeric
    parsed_columns: tuple[int, ...] = ()  # numeric columns that held strings; any string that is no number is missing

    def encode(self, X: Data) -> Rows:
        """Return the encoded rows of `X`, which must have `feature_count` columns. Numeric columns are not copied."""
        if not self.vocabularies and self.names is not None:
            small_matrix = convert_small_frame(X, self.names)
            if small_matrix is not None:
                return to_rows(small_matrix)
        with name_table_errors(X):
            columns = open_columns(X)
            if columns is None or (not self.vocabularies and _is_numeric_frame(X, columns)):
                return self.encode_rows(to_rows(X, queries=True))
            return self.encode_columns(columns)

    def encode_columns(self, columns: list[Column]) -> Rows:
        """Return the encoded rows of the table that consists of `columns`."""
        self._check_feature_count(len(columns))
        arrays = [self._encode_column(column, index) for index, column in enumerate(columns)]

        def read_rows(start: int, stop: int) -> Array:
            return np.array([array[start:stop] for array in arrays], FLOAT64).T

        return Rows(read_rows, (len(arrays[0]), len(arrays)), FLOAT64, get_machine_epsilon(FLOAT64), len(arrays))

    def encode_rows(self, rows: Rows) -> Rows:
        """Return the encoding of the numeric table `rows`. Its categories are looked up when they are read."""
        self._check_feature_count(rows.shape[1])
        if not self.vocabularies:
            return rows

        def read_rows(start: int, stop: int) -> Array:
            chunk = rows.read(start, stop)
            encoded = np.array(chunk, FLOAT64, order="F")
            for index, vocabulary in self.vocabularies.items():
                encoded[:, index] = vocabulary.encode_column(NumericColumn(chunk[:, index]))
            return encoded

        return replace(rows, read=read_rows, dtype=FLOAT64, copied_element_count=rows.shape[1], columns=None)

    def _encode_column(self, column: Column, index: int) -> Array:
        if (vocabulary := self.vocabularies.get(index)) is not None:
            return vocabulary.encode_column(column)
        if index in self.parsed_columns and column.is_categorical:
            indices, values = column.factorize()
            return np.array([_parse_number(format_category(value)) for value in values], FLOAT64)[indices]
        try:
            return column.read_numbers()
        except NonNumericError as error:
            raise ColumnError(f"Column {{column}} of X was numeric in fit, but now holds {error}.", index) from None

    def _check_feature_count(self, feature_count: int) -> None:
        if feature_count != self.feature_count:
            raise ValueError(f"X has {feature_count} features, but the model is expecting {self.feature_count}.")


class _CategoryCounts(NamedTuple):
    sample_counts: dict[str, float]  # by category; all are positive
    is_text: bool

    def build_vocabulary(self) -> Vocabulary:
        """Return the most frequent categories, among those of at least `_MIN_CATEGORY_SAMPLE_COUNT` samples."""
        items = self.sample_counts.items()
        candidates = [(-count, category) for category, count in items if count >= _MIN_CATEGORY_SAMPLE_COUNT]
        categories = sorted(category for _, category in heapq.nsmallest(MAX_CATEGORY_COUNT, candidates))
        return Vocabulary(tuple(categories), self.is_text)

    def has_measurements(self) -> bool:
        """Return whether the categories are many distinct numbers, apart from a few markers of missing values.

        Integers may be codes or identifiers. They qualify only beside a marker, and if most are too rare to be learned.
        """
        numbers = []
        marker_count = 0
        for category in self.sample_counts.keys() - {""}:
            if (number := _parse_number(category)) is None:
                marker_count += 1
                if marker_count > _MAX_MARKER_COUNT:
                    return False
            elif math.isfinite(number):
                numbers.append(number)
        if len(numbers) < _MIN_NUMBERS_PER_MARKER * max(marker_count, 1):
            return False
        is_mostly_distinct = 2 * len(numbers) > sum(self.sample_counts.values()) - self.sample_counts.get("", 0)
        if 3 * sum(not number.is_integer() for number in numbers) >= len(numbers):
            return is_mostly_distinct or len(numbers) > MAX_ONE_HOT_CATEGORY_COUNT
        return is_mostly_distinct and marker_count > 0


def fit_encoder(columns: list[Column], names: Array | None, is_declared: Array, weights: Array | None) -> TableEncoder:
    """Return the encoder of `columns`. The mask `is_declared` selects those that are categorical whatever they hold."""
    vocabularies = {}
    parsed_columns = []
    for index, column in enumerate(columns):
        if is_declared[index] or column.has_dictionary_dtype:
            vocabularies[index] = fit_vocabulary(column, weights)
        elif column.is_categorical:
            counts = _count_categories(column, weights)
            if counts.has_measurements():
                parsed_columns.append(index)
            else:
                vocabularies[index] = counts.build_vocabulary()
        elif np.isnan(column.read_numbers()).all():  # its type is unknown, so new rows may hold either
            vocabularies[index] = Vocabulary((), is_text=False)
    return TableEncoder(len(columns), names, vocabularies, tuple(parsed_columns))


def fit_vocabulary(column: Column, weights: Array | None) -> Vocabulary:
    """Return the vocabulary of the categorical `column`, whose rows have `weights`."""
    return _count_categories(column, weights).build_vocabulary()


def _count_categories(column: Column, weights: Array | None) -> _CategoryCounts:
    factorization = column.factorize()
    value_sample_counts = factorization.sum_weights(None if weights is None else compute_sample_counts(weights))
    sample_counts: dict[str, float] = defaultdict(float)
    is_text = False
    for value, sample_count in zip(factorization.values, value_sample_counts.tolist(), strict=True):
        category = format_category(value)
        if sample_count:
            sample_counts[category] += sample_count
        is_text = is_text or isinstance(value, str) or _parse_number(category or "nan") is None
    is_all_missing = not any(map(format_category, factorization.values))
    return _CategoryCounts(sample_counts, is_text or (column.is_categorical and is_all_missing))


def _is_numeric_frame(X: Data, columns: list[Column]) -> bool:
    """Return whether `to_rows` can read `X`, which it may do without visiting each column for each chunk."""
    return is_frame(X) and all(type(column) is NumericColumn for column in columns)


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
