"""Feature names by scikit-learn's conventions, and errors that identify a column."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data


class ColumnError(ValueError):
    """An error whose arguments are a message with the placeholder `{column}`, and a column index or name."""

    def __str__(self) -> str:
        return str(self.args[0].replace("{column}", str(self.args[1])))


@contextlib.contextmanager
def name_error_columns(names: Sequence[Any] | Array | None) -> Iterator[None]:
    """Replace the column index of a ColumnError that is raised in this context with its entry in `names`."""
    try:
        yield
    except ColumnError as error:
        message, column = error.args
        if names is not None and not isinstance(column, str):
            name = names[int(column)]
            error.args = message, repr(str(name)) if isinstance(name, str) else str(name)
        raise


def get_column_labels(X: Data) -> Any:
    """Return the column labels of a pandas, Polars or pyarrow table, or None for other input."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(X), attribute):  # on the class, since a pandas column of any name is an attribute
            return getattr(X, attribute)
    return None


def are_default_polars_names(labels: Any) -> bool:
    """Return whether `labels` are "column_0", "column_1", ..., which Polars assigns to unnamed columns."""
    return list(labels) == [f"column_{j}" for j in range(len(labels))]


def has_names(labels: Any, names: Array) -> bool:
    """Return whether the column `labels` equal `names`, in the same order."""
    if getattr(getattr(labels, "dtype", None), "storage", None) == "pyarrow":  # Index.tolist is up to 5 times slower
        labels = labels.array.__arrow_array__().to_pylist()
    return bool(names.tolist() == (labels.tolist() if hasattr(labels, "tolist") else list(labels)))


def get_feature_names(X: Data) -> Array | None:
    """Return the column names of `X` as an object array of shape (d,), or None if it has no string names."""
    if (labels := get_column_labels(X)) is None:
        return None
    names = np.fromiter(labels, object, len(labels))
    string_count = sum(isinstance(name, str) for name in names)
    if 0 < string_count < len(names):
        raise TypeError(
            "Feature names are only supported if all input features have string names, but X mixes the types "
            f"{sorted({type(name).__name__ for name in names})}. Convert them with X.columns = X.columns.astype(str)."
        )
    if string_count and len(set(names)) < string_count:
        distinct_names, counts = np.unique(names, return_counts=True)
        raise ValueError(
            f"Expected unique column names, but X has duplicates of {distinct_names[counts > 1][:5].tolist()}. "
            "Rename or drop those columns."
        )
    return names if string_count else None
