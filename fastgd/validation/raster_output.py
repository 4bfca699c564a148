"""Predictions as DataArrays, with the georeferencing of the input and a declared no-data value."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.raster_dimensions import declare_dimensions, get_declared_dimensions

_GEOREFERENCE_KEYS = ("crs", "crs_wkt", "spatial_ref", "epsg", "transform", "AREA_OR_POINT", "zarr_conventions")
_GEOREFERENCE_PREFIXES = ("proj:", "spatial:")
_GRID_MAPPING_KEYS = frozenset({"grid_mapping_name", "crs_wkt", "spatial_ref", "GeoTransform"})


@dataclass(frozen=True)
class OutputLayout:
    """The dimensions, coordinates and georeferencing that outputs take from an input raster.

    Attributes
    ----------
    dimensions : tuple
        The pixel dimensions, which are all but the feature dimension.
    feature_axis : int
        The position at which outputs with several values per pixel have their extra dimension.
    coordinates, attrs, encoding : dict
    declared_dimensions : tuple
        The (x, y) dimensions that rioxarray uses for the input, or ().
    """

    dimensions: tuple[Hashable, ...]
    feature_axis: int
    coordinates: dict[Hashable, Any]
    attrs: dict[Hashable, Any]
    encoding: dict[Hashable, Any]
    declared_dimensions: tuple[Hashable, ...]

    def wrap_values(
        self, values: Data, dimension: Hashable = "class", coordinates: dict[Hashable, Any] | None = None
    ) -> Data:
        """Return the NumPy or Dask array `values` as a DataArray with this layout, with NaN for masked elements.

        If `values` has an axis after the pixel dimensions, it is named `dimension` and gets `coordinates`.
        """
        if isinstance(values, np.ndarray):
            values = _fill_with_nan(values)
        else:
            values = values.map_blocks(_fill_with_nan, meta=_fill_with_nan(np.empty((0,) * values.ndim, values.dtype)))
        dimensions = list(self.dimensions)
        all_coordinates = dict(self.coordinates)
        if values.ndim > len(dimensions):
            values = np.moveaxis(values, -1, self.feature_axis)
            dimensions.insert(self.feature_axis, dimension)
            all_coordinates |= coordinates or {}
        result = sys.modules["xarray"].DataArray(values, all_coordinates, dimensions, attrs=dict(self.attrs))
        result.name = None  # xarray would use the name of Dask's task
        result.encoding = dict(self.encoding)
        if result.dtype.kind == "f":
            result.encoding["_FillValue"] = np.nan  # in `attrs`, it would survive a cast to integers
        return declare_dimensions(result, self.declared_dimensions)

    def get_unused_name(self, name: str) -> str:
        """Return `name`, with underscores appended until it is in neither `dimensions` nor `coordinates`."""
        while name in self.dimensions or name in self.coordinates:
            name += "_"
        return name


def is_grid_mapping(variable: Data) -> bool:
    """Return whether `variable` is a CF grid mapping: under two dimensions, with a key of `_GRID_MAPPING_KEYS`."""
    return variable.ndim < 2 and not _GRID_MAPPING_KEYS.isdisjoint(variable.attrs)


def build_layout(X: Data, bands: Sequence[Data], dimensions: tuple[Hashable, ...], feature_axis: int) -> OutputLayout:
    """Build the layout for a DataArray or Dataset `X`, whose feature variables are `bands`."""
    coordinates = {name: value for name, value in X.coords.variables.items() if set(value.dims) <= set(dimensions)}
    for name, variable in getattr(X, "variables", {}).items():
        if name not in X.coords and is_grid_mapping(variable):
            coordinates[name] = variable.isel(dict.fromkeys(variable.dims, 0))  # concatenation repeats it along time

    metadata: dict[Hashable, Any] = {}
    for source in (X, *bands):
        metadata |= source.attrs | source.encoding
    attrs = {
        key: value
        for key, value in metadata.items()
        if key in _GEOREFERENCE_KEYS or str(key).startswith(_GEOREFERENCE_PREFIXES)
    }
    grid_mapping = metadata.get("grid_mapping")
    if grid_mapping is None:  # most xarray operations drop `encoding`, but keep the coordinate
        grid_mapping = next((name for name, value in coordinates.items() if is_grid_mapping(value)), None)
    encoding: dict[Hashable, Any] = {} if grid_mapping is None else {"grid_mapping": grid_mapping}
    return OutputLayout(dimensions, feature_axis, coordinates, attrs, encoding, get_declared_dimensions(X))


def _fill_with_nan(outputs: Array) -> Array:
    dtype = np.promote_types(outputs.dtype, np.float32) if outputs.dtype.kind in "biuf" else np.dtype(object)
    values = np.ma.getdata(outputs).astype(dtype, copy=False)
    if outputs.dtype.kind in "iu" and (np.abs(values) >= 2**53).any():
        raise ValueError(
            "A DataArray stores labels as floats, which requires magnitudes below 2**53. "
            f"Got {np.abs(values).max():.6g}. Use strings as the labels in y."
        )
    np.copyto(values, np.nan, where=np.ma.getmask(outputs))
    return values
