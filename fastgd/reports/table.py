"""The items of a report: tables of named columns, and notes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array

Columns = dict[str, Array]
_MAX_LISTED_NAMES = 10


class Table(NamedTuple):
    """One table of a report. `name` is its key in `Report.tables`."""

    name: str
    title: str
    columns: Columns
    caption: str = ""


ReportItem = Table | str  # a string is a note


def build_columns(**columns: Any) -> Columns:
    """Return copies of `columns` as 1-D arrays of equal length, broadcasting scalars."""
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    return dict(zip(columns, map(np.array, arrays), strict=True))


def build_class_columns(leading: Columns, classes: Array, values: Array, trailing: Columns | None = None) -> Columns:
    """Return `leading`, then one column per class from `values` (K, row_count), then `trailing`.

    A key of `leading` or `trailing` that equals a class label gets trailing underscores.
    """
    class_columns = dict(zip(map(str, classes), np.array(values), strict=True))

    def rename_conflicts(columns: Columns) -> Columns:
        return {_find_unused_key(key, class_columns): column for key, column in columns.items()}

    return rename_conflicts(leading) | class_columns | rename_conflicts(trailing or {})


def build_feature_labels(feature_names: Iterable[Any] | None, feature_count: int) -> Array:
    """Return `feature_names` as an object array, or scikit-learn's defaults x0, x1, ... if it is None."""
    if feature_names is None:
        feature_names = (f"x{j}" for j in range(feature_count))
    return np.fromiter(feature_names, object, feature_count)


def format_names(names: Iterable[Any]) -> str:
    """Return the first `_MAX_LISTED_NAMES` of `names`, separated by commas, and the count of the remaining ones."""
    strings = list(map(str, names))
    text = ", ".join(strings[:_MAX_LISTED_NAMES])
    remaining_count = len(strings) - _MAX_LISTED_NAMES
    return f"{text} and {remaining_count} more" if remaining_count > 0 else text


def _find_unused_key(key: str, columns: Columns) -> str:
    return _find_unused_key(f"{key}_", columns) if key in columns else key
