"""Clipping of values such as -3.4e38, whose squared distance would overflow, so that a detector still flags the row."""

import functools
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.validation.rows import Rows

_MAX_STANDARDIZED_VALUE = 1e9  # its square leaves room in float32 for thin directions and enforced constraints


def compute_limit(scales: Array, means: Array) -> Array:
    """Return each column's clipping limit: twice `abs(means)` plus `_MAX_STANDARDIZED_VALUE` times `scales`."""
    return np.asarray(2 * np.abs(means) + _MAX_STANDARDIZED_VALUE * scales)


def saturate_values(values: Array, limits: Array) -> Array:
    """Return `values` with finite floats clipped to within `limits` of zero. Masks, NaN and infinity are kept."""
    data = np.ma.getdata(values)
    if data.dtype.kind != "f" or not (is_clipped := (np.abs(data) > limits) & np.isfinite(data)).any():
        return values
    result = values.copy()
    np.ma.getdata(result)[is_clipped] = np.copysign(limits, data)[is_clipped]
    return result


def saturate_table(table: Data, limits: Array) -> Data:
    """Clip `table` to `limits`: lazily for `Rows` or a Dask array, and eagerly to `limits.max()` for a GPU array."""
    if isinstance(table, Rows):
        read = table.read
        return replace(
            table,
            read=lambda start, stop: saturate_values(read(start, stop), limits),
            copied_element_count=len(limits),
            columns=None,
        )
    if dispatch.is_dask(table):
        saturate = functools.partial(saturate_values, limits=limits)
        return table.rechunk({table.ndim - 1: -1}).map_blocks(saturate, meta=table._meta)
    limit = float(limits.max())
    return table if abs(table).max() == np.inf else table.clip(-limit, limit)
