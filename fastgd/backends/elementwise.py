"""Operations on a query's outputs, for NumPy, masked, Dask, xarray and GPU arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.cpu.tail_probabilities import compute_ratio_p_values as compute_ratio_p_values
from fastgd.backends.cpu.tail_probabilities import interpolate_p_values as interpolate_p_values
from fastgd.backends.dispatch import is_dask, is_on_gpu
from fastgd.validation.labels import find_unused_label
from fastgd.validation.raster_dimensions import declare_dimensions, get_declared_dimensions
from fastgd.validation.rasters import is_raster
from fastgd.validation.rows import is_tensor


def map_elements(function: Callable[[Array], Array], values: Data) -> Data:
    """Return the elementwise `function` of `values` in float64, preserving masks, coordinates and laziness."""
    if is_raster(values):
        return _replace_raster_data(values, map_elements(function, values.data))
    if is_dask(values):
        return values.map_blocks(functools.partial(map_elements, function), meta=values._meta)
    if type(values) is np.ndarray:
        return function(values.astype(np.float64, copy=False)).astype(values.dtype, copy=False)
    result = values.copy()
    np.ma.getdata(result)[...] = function(np.ma.getdata(values).astype(np.float64))
    return result


def square_elements(values: Data) -> Data:
    """Return the elementwise square of `values`."""
    if is_raster(values):  # arithmetic on a DataArray drops its encoding
        return _replace_raster_data(values, square_elements(values.data))
    return values * values


def compute_class_minimum(distances: Data) -> Data:
    """Return the minimum of `distances` over its last axis, or over the class dimension if it is a DataArray."""
    if is_raster(distances):
        # The name has underscores appended if the input already had a dimension "class".
        dimension = max((name for name in distances.dims if str(name).rstrip("_") == "class"), key=len)
        minimum = distances.min(dimension, skipna=False, keep_attrs=True)
        minimum.encoding = distances.encoding
        return declare_dimensions(minimum, get_declared_dimensions(distances))
    return distances.amin(-1) if is_tensor(distances) else distances.min(-1)


def apply_rejection(labels: Data, rejected: Data, classes: Array, unknown: Any) -> Data:
    """Return `labels` with `unknown` where `rejected` is true, or with those entries masked if `unknown` is None."""
    if is_raster(labels):
        result = _replace_raster_data(
            labels, apply_rejection(labels.data, rejected.data, classes, np.nan if unknown is None else unknown)
        )
        if result.dtype.kind != "f":
            result.encoding.pop("_FillValue", None)
        return result
    if is_dask(labels):
        reject_block = functools.partial(apply_rejection, classes=classes, unknown=unknown)
        return labels.map_blocks(reject_block, rejected, meta=reject_block(labels._meta, rejected._meta))
    if is_on_gpu(labels):
        return _apply_gpu_rejection(labels, rejected, unknown)
    if is_on_gpu(rejected):  # the labels have a dtype that GPU arrays do not support
        rejected = rejected.cpu().numpy() if is_tensor(rejected) else rejected.get()
    mask = np.ma.getmask(labels)
    rejected = np.ma.filled(rejected, False)
    values = np.ma.getdata(labels).astype(labels.dtype if unknown is None else _promote_dtype(labels.dtype, unknown))
    if unknown is not None:
        values[rejected] = unknown
        return np.ma.MaskedArray(values, mask) if np.ma.isMaskedArray(labels) else values
    fill_value = find_unused_label(classes)
    if fill_value is not None:  # code that drops the mask must not read a valid class
        values[rejected] = fill_value
    return np.ma.MaskedArray(values, mask | rejected, fill_value=fill_value)


def _replace_raster_data(raster: Data, data: Data) -> Data:
    """Return a copy of `raster` with `data`. xarray's copy loses the spatial dimensions that rioxarray declares."""
    return declare_dimensions(raster.copy(data=data), get_declared_dimensions(raster))


def _promote_dtype(dtype: np.dtype, unknown: Any) -> np.dtype:
    """Return a dtype that can represent both `dtype` and the label `unknown`.

    It is `object` where NumPy's promotion would convert a numeric type to a string, or two integer types to float.
    """
    unknown_dtype = np.min_scalar_type(unknown) if isinstance(unknown, int) else np.asarray(unknown).dtype
    kinds = {dtype.kind, unknown_dtype.kind}
    if kinds == {"U"} or kinds <= set("iuf"):
        if dtype.kind == "f" and unknown != unknown:
            return dtype
        if (promoted := np.promote_types(dtype, unknown_dtype)).kind != "f" or "f" in kinds:
            return promoted
    return np.dtype(object)


def _apply_gpu_rejection(labels: Data, rejected: Data, unknown: Any) -> Data:
    dtype = np.dtype(str(labels.dtype).removeprefix("torch."))
    if unknown is None or _promote_dtype(dtype, unknown) != dtype:
        raise TypeError(
            f"A GPU array has no mask. Set unknown to a value of the labels' dtype {dtype}, such as -1. "
            f"Got unknown={unknown!r}."
        )
    return sys.modules["torch" if is_tensor(labels) else "cupy"].where(rejected, unknown, labels)
