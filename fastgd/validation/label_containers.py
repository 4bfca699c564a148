"""Integer keys of the labels in pandas, Polars and Arrow columns, without creating a Python object for each row."""

import sys

import numpy as np

from fastgd.arrays import Array, Data


def compute_label_keys(y: Data) -> Array | None:
    """Return (n,) integers that identify the labels `y`: their codes, or hashes that `has_key_collision` must check.

    Return None unless `y` is a categorical or string column. Polars and Arrow columns must have no nulls.
    """
    if _is_instance(y, "pandas", "Series", "Index", "Categorical") or _is_instance(
        y, "pandas.arrays", "ArrowExtensionArray"
    ):
        return _compute_pandas_keys(getattr(y, "array", y))
    if _is_instance(y, "polars", "Series") and not y.null_count():
        return _compute_polars_keys(y)
    if _is_instance(y, "pyarrow", "Array", "ChunkedArray") and not y.null_count:
        return _compute_arrow_keys(y)
    return None


def has_key_collision(y: Data, group_rows: Array, group_indices: Array) -> bool:
    """Return whether `y` has hashed keys, and any label i differs from that at `group_rows[group_indices[i]]`."""
    if not (_is_instance(y, "polars", "Series") and y.dtype == sys.modules["polars"].String):
        return False
    return not y.equals(y.gather(group_rows).gather(group_indices.view(np.uint32)))


def take_labels(y: Data, row_indices: Array) -> Data:
    """Return the labels of `y` at `row_indices`, in the container type of `y`."""
    if isinstance(y, list | tuple):
        return [y[index] for index in row_indices.tolist()]
    return y.gather(row_indices) if _is_instance(y, "polars", "Series") else y.take(row_indices)


def _compute_pandas_keys(values: Data) -> Array | None:
    if _is_instance(values, "pandas", "Categorical"):
        return np.asarray(values.codes)
    if _is_instance(values, "pandas.arrays", "ArrowExtensionArray"):
        return compute_label_keys(sys.modules["pyarrow"].array(values))
    return None


def _compute_polars_keys(y: Data) -> Array | None:
    polars = sys.modules["polars"]
    if y.dtype == polars.String:
        return y.hash().to_numpy()
    return y.to_physical().to_numpy() if y.dtype in (polars.Categorical, polars.Enum) else None


def _compute_arrow_keys(y: Data) -> Array | None:
    types = sys.modules["pyarrow"].types
    if not (types.is_dictionary(y.type) or types.is_string(y.type) or types.is_large_string(y.type)):
        return None
    encoded = y.dictionary_encode()
    if _is_instance(encoded, "pyarrow", "ChunkedArray"):
        encoded = encoded.combine_chunks()
    return np.asarray(encoded.indices)


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of any of a module's `class_names`, without importing that module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))
