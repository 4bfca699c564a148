"""xarray DataArrays and Datasets as input: feature detection, band alignment with a model, and label alignment."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation import raster_decoding
from fastgd.validation.bands import (
    NO_BANDS,
    BandSchema,
    Labels,
    Packing,
    are_labels_comparable,
    match_labels,
    normalize_labels,
    parse_labels,
)
from fastgd.validation.dtypes import FLOAT64, raise_unsupported_dtype
from fastgd.validation.raster_decoding import Affine, BandDecoder, build_decoder, select_band_attributes
from fastgd.validation.raster_dimensions import (
    declare_dimensions,
    find_feature_dimension,
    find_named_feature_dimension,
    find_spatial_dimensions,
    get_declared_dimensions,
)
from fastgd.validation.raster_output import build_layout, is_grid_mapping
from fastgd.validation.raster_pixels import PixelDecoder, decode_dask_arrays, decode_rows
from fastgd.validation.rows import check_shape, to_rows


def is_raster(X: Data) -> bool:
    """Return whether `X` is an xarray DataArray or Dataset."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(X, xarray.DataArray | xarray.Dataset)


def is_dataset(X: Data) -> bool:
    """Return whether the raster `X` is an xarray Dataset."""
    return isinstance(X, sys.modules["xarray"].Dataset)


def is_chunked(X: Data) -> bool:
    """Return whether any feature variable of the raster `X` is a Dask array."""
    arrays = get_data_variables(X) if is_dataset(X) else [X]
    return any(array.chunks is not None for array in arrays)


class BandGroup(NamedTuple):
    """The bands of one xarray Variable, which may not be loaded yet."""

    name: Hashable
    variable: Data
    feature_dimension: Hashable | None
    decoder: BandDecoder

    @property
    def band_count(self) -> int:
        """The size of the feature dimension, or 1 if there is none."""
        return int(self.variable.sizes.get(self.feature_dimension, 1))

    def get_array(self, pixel_sizes: dict[Hashable, int]) -> Data:
        """Return the stored values as a view of shape (*pixel_sizes, bands)."""
        if self.feature_dimension is None:
            return self.variable.set_dims(pixel_sizes).data[..., None]
        sizes = pixel_sizes | {self.feature_dimension: self.band_count}
        if len(sizes) == self.variable.ndim:  # much faster than `set_dims`
            return self.variable.data.transpose(self.variable.get_axis_num(sizes))
        return self.variable.set_dims(sizes).data


@dataclass(frozen=True)
class Raster:
    """A DataArray or Dataset, with its features identified. Creating one reads no pixel.

    Attributes
    ----------
    source : DataArray or Dataset
    groups : list of BandGroup
    pixel_sizes : dict
        The size of each dimension other than the feature dimension.
    labels : tuple of str or of numbers, optional
        In the order of `source`.
    feature_axis : int
        The position of the extra dimension in outputs with several values per pixel.
    band_order : array of shape (d,), optional
        The band of `source` for each feature of the model.
    unpacks : bool
        Whether `_Unsigned`, scales and offsets are applied.
    """

    source: Data
    groups: list[BandGroup]
    pixel_sizes: dict[Hashable, int]
    labels: Labels | None
    feature_axis: int
    band_order: Array | None = None
    unpacks: bool = True

    @property
    def band_count(self) -> int:
        """The number of bands in all groups."""
        return sum(group.band_count for group in self.groups)

    @property
    def schema(self) -> BandSchema:
        """The labels and packing, in the order of the features."""
        indices = range(self.band_count) if self.band_order is None else self.band_order.tolist()
        labels: Any = None if self.labels is None else tuple(self.labels[index] for index in indices)
        affine = self._get_affine_transform() if self.unpacks else None
        packing = None
        if affine is not None:
            scales = tuple(affine.scales[indices].tolist())
            offsets = tuple(affine.offsets[indices].tolist())
            packing = Packing(scales, offsets, self.groups[0].decoder.packed_dtype.name)
        attributes = tuple(
            (key, tuple(values[index] for index in indices)) for key, values in self._format_attributes().items()
        )
        return BandSchema(True, labels, packing, self.unpacks, attributes)

    def align_bands(self, bands: BandSchema, feature_names: Array | None, class_means: Array | None) -> Self:
        """Return this raster in a model's band order and units, given its `bands`, `feature_names` and `class_means`.

        Raise ValueError if the band labels do not match.
        """
        expected = bands.labels if feature_names is None else tuple(feature_names.tolist())
        band_order = None
        if are_labels_comparable(expected, self.labels):
            # A data frame's column names need not be the band names of the DataArray from which it was sampled.
            is_unrelated = bands.labels is None and not _have_common_labels(expected, self.labels)
            if is_dataset(self.source) or not is_unrelated:
                band_order = match_labels(expected, self.labels)
        aligned = replace(self, band_order=band_order, unpacks=bands.unpacks)
        if band_order is not None:
            aligned = aligned._align_attributes(bands, band_order)
        if not bands.is_raster and class_means is not None and aligned._requires_stored_values(class_means):
            return replace(aligned, unpacks=False)
        return aligned

    def read_pixels(self, allows_nan: bool = False) -> Data:
        """Return the features as `Rows`, or as a masked Dask array of shape (..., d). No pixel is copied yet."""
        decoder = PixelDecoder(tuple(group.decoder for group in self.groups), self.band_order, self.unpacks, allows_nan)
        arrays = [group.get_array(self.pixel_sizes) for group in self.groups]
        if is_chunked(self.source):
            return decode_dask_arrays(arrays, decoder)
        rows = decode_rows([to_rows(array, queries=True) for array in arrays], decoder)
        rows.bands = self.schema
        rows.names = rows.bands.feature_names
        return rows

    def decode_values(self) -> Data:
        """Return the features as a NumPy or Dask array of shape (..., d), with NaN for no-data. It may be a view."""
        decoder = PixelDecoder(tuple(group.decoder for group in self.groups), self.band_order, self.unpacks, True)
        arrays = [group.get_array(self.pixel_sizes) for group in self.groups]
        if is_chunked(self.source):
            return decode_dask_arrays(arrays, decoder).map_blocks(np.ma.getdata)
        return decoder.decode_features(*arrays)

    def wrap_outputs(self, outputs: Data, dimension: str = "class", labels: Array | None = None) -> Data:
        """Return `outputs`, of shape (...) or (..., m), as a DataArray on this raster's grid.

        The axis of length m is named `dimension` and has the coordinate `labels`. With "band", it is the raster's own
        feature dimension, in the raster's order.
        """
        layout = build_layout(
            self.source, [group.variable for group in self.groups], tuple(self.pixel_sizes), self.feature_axis
        )
        if dimension != "band":
            name = layout.get_unused_name(dimension)
            return layout.wrap_values(outputs, name, None if labels is None else {name: labels})
        if self.band_order is not None:
            outputs = outputs[..., self.band_order.argsort()]
        feature_dimension = self.groups[0].feature_dimension
        if len(self.groups) == 1 and feature_dimension is not None:
            variables = self.source.coords.variables.items()
            coordinates = {name: value for name, value in variables if feature_dimension in value.dims}
            return layout.wrap_values(outputs, feature_dimension, coordinates)
        return self.wrap_outputs(outputs, "variable", None if self.labels is None else np.array(self.labels))

    def select_bands(self, feature_indices: Array) -> Data:
        """Return `source` with only the features at `feature_indices`, in order, without loading or unpacking it."""
        indices = feature_indices if self.band_order is None else self.band_order[feature_indices]
        return declare_dimensions(self._take_bands(indices), get_declared_dimensions(self.source))

    def _take_bands(self, indices: Array) -> Data:
        first = self.groups[0]
        if len(self.groups) == 1 and first.feature_dimension is None and len(indices):
            return self.source.copy(deep=False)
        if len(self.groups) == 1 and first.feature_dimension is not None:
            array = self.source[first.name] if is_dataset(self.source) else self.source
            selected = self.source.isel({first.feature_dimension: indices})
            target = selected[first.name] if is_dataset(self.source) else selected
            labels = _get_coordinate(array, first.feature_dimension)
            target.attrs, target.encoding = raster_decoding.subset_band_attributes(
                array.attrs, array.encoding, labels, indices
            )
            if target is not selected:
                selected.attrs, _ = raster_decoding.subset_band_attributes(self.source.attrs, {}, labels, indices)
            return selected
        if self.band_count != len(self.groups):
            raise ValueError(
                f"Cannot select features of a Dataset with {self.band_count} bands in {len(self.groups)} variables. "
                "Pass X as a DataArray."
            )
        names = [group.name for group in self.groups]
        auxiliary = [name for name in self.source.data_vars if name not in names]
        selected = self.source[[names[index] for index in indices] + auxiliary]
        selected.attrs, _ = raster_decoding.subset_band_attributes(self.source.attrs, {}, names, indices)
        return selected

    def _get_shared_metadata(self) -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
        """Return the `attrs` and the `encoding` that describe all bands."""
        if len(self.groups) > 1:
            return self.source.attrs, {}
        variable = self.groups[0].variable
        return self.source.attrs | variable.attrs, variable.encoding

    def _format_attributes(self) -> dict[str, tuple[str, ...]]:
        """Return the attributes that differ between bands, in the order of `source`."""
        if self.labels is None:
            return {}
        attrs, encoding = self._get_shared_metadata()
        return raster_decoding.format_band_attributes(encoding | attrs, list(self.labels))

    def _align_attributes(self, bands: BandSchema, band_order: Array) -> Self:
        """Return this raster with its per-band attributes matched to the permutation `band_order`, or raise ValueError.

        xarray does not permute attributes with the bands, so their order is inferred from `bands.attributes`.
        """
        labels = list(self.labels or ())
        attrs, encoding = self._get_shared_metadata()
        positional_keys = raster_decoding.find_positional_keys(encoding | attrs, labels)
        actual = {key: values for key, values in self._format_attributes().items() if key in positional_keys}
        expected = dict(bands.attributes)
        if all(tuple(values[index] for index in band_order) == expected.get(key) for key, values in actual.items()):
            return self
        if all(values == expected.get(key) for key, values in actual.items()):
            source = self.source.copy(deep=False)
            order_attribute = {raster_decoding.ORDER_KEY: tuple(labels[index] for index in band_order)}
            source.attrs = source.attrs | order_attribute
            first = self.groups[0]
            if is_dataset(source) and len(self.groups) == 1:
                source[first.name].attrs = first.variable.attrs | order_attribute
            declare_dimensions(source, get_declared_dimensions(self.source))
            return replace(self, source=source, groups=open_raster(source, first.feature_dimension).groups)
        if pending_keys := sorted(actual.keys() & attrs.keys()):
            raise ValueError(
                f"X has its bands in another order than the model, and the order of its attributes {pending_keys} is "
                f"unknown, because xarray does not reorder them. Set X.attrs[{raster_decoding.ORDER_KEY!r}] to the "
                "band labels in the order of those attributes."
            )
        return self

    def _get_affine_transform(self) -> Affine | None:
        """Return the concatenated scales and offsets of all `groups`, or None if no band is packed."""
        if all(group.decoder.affine is None for group in self.groups):
            return None
        affines = [
            group.decoder.affine or Affine(np.ones(group.band_count), np.zeros(group.band_count), FLOAT64)
            for group in self.groups
        ]
        scales = np.concatenate([affine.scales for affine in affines], dtype=FLOAT64)
        offsets = np.concatenate([affine.offsets for affine in affines], dtype=FLOAT64)
        return Affine(scales, offsets, FLOAT64)

    def _requires_stored_values(self, class_means: Array) -> bool:
        """Return whether `class_means` shows that a model was fitted to packed integers, as in `X.values`.

        Every mean must exceed twice the largest unpacked magnitude, and be within the range of the packed dtype.
        """
        affine = self._get_affine_transform()
        dtypes = [group.decoder.packed_dtype for group in self.groups for _ in range(group.band_count)]
        if affine is None or class_means.shape[1] != len(dtypes) or any(dtype.kind not in "iu" for dtype in dtypes):
            return False
        stored_limits = np.array([(np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in dtypes], FLOAT64).T
        physical_limits = np.abs(affine.transform_values(stored_limits)).max(axis=0)
        order = slice(None) if self.band_order is None else self.band_order
        magnitudes = np.abs(class_means)
        return bool(((magnitudes > 2 * physical_limits[order]) & (magnitudes <= stored_limits[1, order])).all())


def open_raster(X: Data, feature_dimension: Hashable | None = None) -> Raster:
    """Identify the features of a DataArray or Dataset, and parse their attributes.

    `feature_dimension` overrides the detection of a DataArray's feature dimension.
    """
    raster = _open_dataset(X) if is_dataset(X) else _open_data_array(X, feature_dimension)
    check_shape((*raster.pixel_sizes.values(), raster.band_count), queries=True)
    for group in raster.groups:
        if group.variable.dtype.kind not in "biufO":
            raise_unsupported_dtype(group.variable.dtype, group.name)
    return raster


def read_raster_pixels(X: Data, allows_nan: bool = False) -> Data:
    """Return the pixels of the raster `X` as `Rows` or as a masked Dask array, in the band order of `X`."""
    return open_raster(X).read_pixels(allows_nan)


def get_band_schema(X: Data) -> BandSchema:
    """Return the `BandSchema` of `X` if it is a raster, or else `NO_BANDS`."""
    return open_raster(X).schema if is_raster(X) else NO_BANDS


def _have_common_labels(first: Any, second: Any) -> bool:
    """Return whether the labels `first` and `second` intersect. Strings and integers must match as whole sets."""
    if isinstance(first[0], str) == isinstance(second[0], str):
        return not set(first).isdisjoint(second)
    first, second = normalize_labels(first, second)
    return set(first) == set(second)


def _open_data_array(X: Data, feature_dimension: Hashable | None) -> Raster:
    if feature_dimension is None:
        feature_dimension = find_feature_dimension(X)
    coordinate = _get_coordinate(X, feature_dimension)
    group = _build_band_group(X, feature_dimension, {})
    pixel_sizes = {name: size for name, size in X.sizes.items() if name != feature_dimension}
    feature_axis = 0 if feature_dimension is None else X.dims.index(feature_dimension)
    labels = parse_labels(coordinate) if coordinate else None
    return Raster(X, [group], pixel_sizes, labels, feature_axis)


def _open_dataset(X: Data) -> Raster:
    arrays = get_data_variables(X)
    shared_attributes = (
        select_band_attributes(X.attrs, [array.name for array in arrays]) if len(arrays) > 1 else X.attrs
    )
    groups = []
    labels = []
    for index, array in enumerate(arrays):
        feature_dimension = find_named_feature_dimension(array)
        inherited = shared_attributes
        if len(arrays) > 1:
            inherited = raster_decoding.get_attributes_of_band(shared_attributes, index)
        groups.append(group := _build_band_group(array, feature_dimension, inherited))
        coordinate = _get_coordinate(array, feature_dimension)
        if group.band_count == 1:
            labels.append(array.name)
        elif len(arrays) == 1:
            labels.extend(coordinate)
        else:
            labels.extend(f"{array.name}_{band if label is None else label}" for band, label in enumerate(coordinate))

    sizes = [
        {name: size for name, size in group.variable.sizes.items() if name != group.feature_dimension}
        for group in groups
    ]
    pixel_sizes = max(sizes, key=len)
    for group, group_sizes in zip(groups, sizes, strict=True):
        if not group_sizes.keys() <= pixel_sizes.keys():
            raise ValueError(
                f"Variable {group.name!r} has dimensions {group.variable.dims}, which are not among "
                f"{tuple(pixel_sizes)}. Select the feature variables, as in X[['red', 'nir']]."
            )
    is_table = len(pixel_sizes) == 1 and not find_spatial_dimensions(X)
    return Raster(X, groups, pixel_sizes, parse_labels(labels) if labels else None, feature_axis=int(is_table))


def get_data_variables(dataset: Data) -> list[Data]:
    """Return the data variables of a Dataset, without scalars, grid mappings and cell bounds."""
    auxiliary = {
        (variable.encoding | variable.attrs).get(key)
        for variable in dataset.variables.values()
        for key in ("bounds", "grid_mapping")
        if isinstance((variable.encoding | variable.attrs).get(key), str)
    }
    arrays = [
        array
        for name, array in dataset.data_vars.items()
        if array.ndim and name not in auxiliary and not is_grid_mapping(array.variable)
    ]
    if not arrays:
        raise ValueError(f"The Dataset has no data variable with pixel values. Got {list(dataset.data_vars)}.")
    return arrays


def _get_coordinate(array: Data, feature_dimension: Hashable | None) -> list[Any]:
    """Return the coordinate value of each band, or None for each band if there is no coordinate."""
    coordinate = array.coords.variables.get(feature_dimension)
    if coordinate is not None and coordinate.dtype.kind not in "mM":
        return list(coordinate.values.tolist())
    return [None] * array.sizes.get(feature_dimension, 1)


def _build_band_group(
    array: Data, feature_dimension: Hashable | None, inherited: dict[Hashable, Any], strict: bool = True
) -> BandGroup:
    """Build the band group of `array`. `inherited` holds the attributes that `to_dataset` moved to its Dataset."""
    attrs = dict(array.attrs)
    declared = array.attrs.keys() | array.encoding.keys()
    for keys in (raster_decoding.PACKING_KEYS, raster_decoding.RANGE_KEYS, raster_decoding.FILL_KEYS):
        if declared.isdisjoint(keys):
            attrs |= {key: inherited[key] for key in keys if key in inherited}
    coordinate = _get_coordinate(array, feature_dimension)
    if feature_dimension is None and "band" in array.coords and array["band"].ndim == 0:
        coordinate = [array["band"].item()]  # the scalar coordinate that `sel(band=2)` leaves
    attrs = select_band_attributes(attrs, coordinate, strict)
    label_attributes = {key: attrs[key] for key in raster_decoding.LABEL_KEYS if key in attrs}
    encoding = select_band_attributes(array.encoding | label_attributes, coordinate, strict=False)
    decoder = build_decoder(array.dtype, attrs, encoding, len(coordinate))
    return BandGroup(array.name, array.variable, feature_dimension, decoder)


def align_layer(X: Data, layer: Data, name: str) -> Data:
    """Return `layer`, a raster of labels or weights, decoded and transposed to the pixel dimensions of `X`.

    No-data elements are masked, or 0 if the argument `name` is "sample_weight". Other input is returned unchanged.
    """
    if not is_raster(layer):
        return layer
    if is_dataset(layer):
        variables = get_data_variables(layer)
        if len(variables) > 1:
            raise ValueError(f"{name} must have one data variable. Got {[array.name for array in variables]}.")
        layer = variables[0]
    dimensions = tuple(open_raster(X).pixel_sizes) if is_raster(X) else None
    if layer.sizes.get("band") == 1:
        layer = layer.squeeze("band")
    if dimensions is not None and set(dimensions) <= set(layer.dims):
        layer = layer.squeeze([key for key, size in layer.sizes.items() if size == 1 and key not in dimensions])
        layer = layer.transpose(*dimensions, ...)
        for dimension in set(dimensions) & set(X.indexes) & set(layer.indexes):
            if not _are_coordinates_equal(X[dimension].values, layer[dimension].values):
                raise ValueError(f"X and {name} have different {dimension!r} coordinates. Reindex them to one grid.")
    decoder = _build_band_group(layer, None, {}, strict=False).decoder
    if name != "sample_weight":  # labels are categories, and may have inherited the scale of the image
        decoder = replace(decoder, affine=None)

    def decode_block(block: Array) -> Array:
        block = np.asarray(block)[..., None]
        masked = np.ma.MaskedArray(decoder.unpack_values(block), decoder.find_nodata(block))[..., 0]
        return masked.filled(0) if name == "sample_weight" else masked

    if layer.chunks is None:
        return decode_block(layer.data)
    return layer.data.map_blocks(decode_block, meta=decode_block(np.empty((0,) * layer.ndim, layer.dtype)))


def _are_coordinates_equal(first: Array, second: Array) -> bool:
    """Return whether two coordinate arrays agree within 1% of a pixel, which allows for rounding between files."""
    if first.shape != second.shape or first.dtype.kind != "f" or first.size < 2:
        return np.array_equal(first, second)
    return bool(np.abs(first - second).max() <= 0.01 * np.abs(np.diff(first)).min())
