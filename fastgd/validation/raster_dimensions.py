"""The spatial dimensions and the feature dimension of an xarray object."""

import contextlib
import re
import sys
from collections.abc import Hashable

from fastgd.arrays import Data

# "component", "pair", "class" and "rank" occur in fastgd's own outputs, which a pipeline passes to its next step.
_FEATURE_NAMES = frozenset(
    {"band", "channel", "feature", "variable", "wavelength", "component", "pair", "class", "rank"}
)
_SPATIAL_NAMES = frozenset(
    {"x", "y", "lat", "lon", "long", "latitude", "longitude", "rlat", "rlon", "easting", "northing"}
    | {"xc", "yc", "xdim", "ydim", "south_north", "west_east"}
)
# These also name the axes of a table, so they are spatial only in pairs, in three or more dimensions.
_IMAGE_AXIS_PAIRS = (
    *({"row", "col"}, {"row", "column"}, {"r", "c"}, {"line", "sample"}, {"height", "width"}, {"h", "w"}),
    *({"y", "x"}, {"j", "i"}, {"lat", "lon"}, {"latitude", "longitude"}, {"eta", "xi"}),
    *({"along_track", "across_track"}, {"along_track", "cross_track"}, {"scanline", "ground_pixel"}),
    *({"downtrack", "crosstrack"}, {"azimuth", "range"}),
)
# The affixes of names such as "nx", "num_rows", "grid_y", "lat_0" and "y_dim".
_AXIS_NAME = r"(?:n|num|number_of|dim|grid)?_?{}s?_?(?:dim|index|idx|grid|rho|[0-9]*)"
_SPATIAL_ATTRIBUTES = {
    "axis": {"x", "y"},
    "standard_name": {
        *("latitude", "longitude", "grid_latitude", "grid_longitude"),
        *("projection_x_coordinate", "projection_y_coordinate"),
    },
    "units": {"degrees_north", "degrees_east", "degree_north", "degree_east"},
}


def find_spatial_dimensions(X: Data) -> set[Hashable]:
    """Return the horizontal dimensions of `X`, identified by name, by CF attributes or by rioxarray."""
    spatial = {dimension for dimension in X.dims if _normalize_name(dimension) in _SPATIAL_NAMES}
    spatial |= set(X.attrs.get("spatial:dimensions", ())[-2:]) & set(X.dims)
    spatial.update(get_declared_dimensions(X))
    for name, coordinate in X.coords.variables.items():
        # A one-dimensional coordinate that is not an index may describe features, such as the positions of sensors.
        if (name in X.xindexes or coordinate.ndim == 2) and _is_spatial_coordinate(name, coordinate):
            spatial.update(coordinate.dims)
    if len(X.dims) > 2 and len(spatial) < 2:
        for pair in _IMAGE_AXIS_PAIRS:
            matches = [_find_axis_dimensions(X, axis_name) for axis_name in pair]
            if all(matches):
                spatial = spatial.union(*matches)
    return spatial


def get_declared_dimensions(X: Data) -> tuple[Hashable, ...]:
    """Return the (x, y) dimensions that rioxarray uses for `X`, or () if it has none."""
    if (exceptions := sys.modules.get("rioxarray.exceptions")) is not None:
        with contextlib.suppress(exceptions.MissingSpatialDimensionError):
            return X.rio.x_dim, X.rio.y_dim
    return ()


def declare_dimensions(X: Data, dimensions: tuple[Hashable, ...]) -> Data:
    """Set rioxarray's spatial dimensions of `X` to the (x, y) `dimensions` in place if `X` has them. Return `X`."""
    if dimensions and dimensions != ("x", "y") and set(dimensions) <= set(X.dims):
        X.rio.set_spatial_dims(*dimensions, inplace=True)
    return X


def find_named_feature_dimension(X: Data) -> Hashable | None:
    """Return "band" if `X` has that dimension, else its last dimension in `_FEATURE_NAMES`, or None."""
    if "band" in X.dims:
        return "band"
    return next((name for name in reversed(X.dims) if _normalize_name(name) in _FEATURE_NAMES), None)


def find_feature_dimension(X: Data) -> Hashable | None:
    """Return the dimension of a DataArray that holds its features, or None for a single-band image."""
    if (named := find_named_feature_dimension(X)) is not None:
        return named
    spatial = find_spatial_dimensions(X)
    candidates: list[Hashable] = [dimension for dimension in X.dims if dimension not in spatial]
    if not candidates:
        return None
    # In ("layer", "a", "b"), the last dimension is more likely an image axis with an unconventional name.
    has_leading_layers = X.ndim > 2 and not spatial and _normalize_name(X.dims[0]) == "layer"
    if len(candidates) == 1 or (candidates[-1] == X.dims[-1] and not has_leading_layers):
        return candidates[-1]
    raise ValueError(
        f"X has dimensions {X.dims}, and any of {candidates} could hold the features. "
        f"Rename that dimension to 'band', as in X.rename({{{candidates[0 if has_leading_layers else -1]!r}: 'band'}})."
    )


def _find_axis_dimensions(X: Data, axis_name: str) -> set[Hashable]:
    return {name for name in X.dims if re.fullmatch(_AXIS_NAME.format(axis_name), str(name), re.IGNORECASE)}


def _normalize_name(name: Hashable) -> str:
    """Return `name` in lowercase and singular."""
    text = str(name).lower()
    return text if text == "class" else text.removesuffix("s")


def _is_spatial_coordinate(name: Hashable, coordinate: Data) -> bool:
    if _normalize_name(name) in _SPATIAL_NAMES:
        return True
    return any(str(coordinate.attrs.get(key)).lower() in values for key, values in _SPATIAL_ATTRIBUTES.items())
