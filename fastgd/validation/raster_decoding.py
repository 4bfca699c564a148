"""CF and GDAL attributes of a raster: no-data values, valid ranges, `_Unsigned`, scales and offsets.

`xarray.decode_cf` converts a whole variable to floats, and supports neither valid ranges nor per-band attributes. So it
only chooses the decoded dtype here, and `BandDecoder` applies the same arithmetic to one chunk at a time.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array

PACKING_KEYS = ("scale_factor", "add_offset", "scales", "offsets", "_Unsigned")
RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
_CF_FILL_KEYS = ("_FillValue", "missing_value")  # decoding moves these to `encoding`, and leaves the others in `attrs`
FILL_KEYS = (*_CF_FILL_KEYS, "fill_value", "nodata", "nodatavals")
_PER_BAND_KEYS = ("scale_factor", "add_offset", "scales", "offsets", "nodatavals")
ORDER_KEY = "band_labels"  # the label of the band that each entry of a per-band sequence describes
LABEL_KEYS = (ORDER_KEY, "long_name")


class Affine(NamedTuple):
    """Scales and offsets, each of shape (bands,), and the dtype of the unpacked values."""

    scales: Array
    offsets: Array
    dtype: np.dtype

    def transform_values(self, values: Array) -> Array:
        """Return `values * scales + offsets` as a new array."""
        result = values.astype(self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # a no-data value may be the largest float
            result *= self.scales
            result += self.offsets
        return result


@dataclass(frozen=True)
class BandDecoder:
    """Converts chunks of shape (..., bands) from stored to physical values, and finds their no-data elements.

    Attributes
    ----------
    integer_dtype : dtype, optional
        The dtype as which `_Unsigned` reinterprets the stored integers.
    fill_values : dict
        Each no-data value, and a boolean array of the bands to which it applies.
    valid_range : pair of arrays of shape (bands,), optional
        Inclusive bounds, in the units of the array.
    affine : Affine, optional
    packed_dtype : dtype
        The dtype in the file, which differs from the array's if a reader has replaced no-data values with NaN.
    """

    integer_dtype: np.dtype | None
    fill_values: dict[Any, Array]
    valid_range: tuple[Array, Array] | None
    affine: Affine | None
    packed_dtype: np.dtype

    @property
    def declares_nodata(self) -> bool:
        """Whether `fill_values` or `valid_range` marks any value other than NaN as no-data."""
        return bool(self.fill_values) or self.valid_range is not None

    def find_nodata(self, chunk: Array) -> Array:
        """Return a mask of the elements of `chunk` that are NaN, in `fill_values` or outside `valid_range`."""
        chunk = self._reinterpret_sign(chunk)
        mask = chunk != chunk if chunk.dtype.kind in "fO" else np.zeros_like(chunk, bool)
        for value, bands in self.fill_values.items():
            mask |= chunk == value if bands.all() else (chunk == value) & bands
        if self.valid_range is not None:
            mask |= chunk < self.valid_range[0]
            mask |= chunk > self.valid_range[1]
        return np.asarray(mask)

    def unpack_values(self, chunk: Array) -> Array:
        """Return `chunk` with `integer_dtype` and `affine` applied, or `chunk` itself if both are None."""
        chunk = self._reinterpret_sign(chunk)
        return chunk if self.affine is None else self.affine.transform_values(chunk)

    def _reinterpret_sign(self, chunk: Array) -> Array:
        return chunk if self.integer_dtype is None else chunk.astype(self.integer_dtype)


def select_band_attributes(attributes: Mapping[Any, Any], labels: list[Any], strict: bool = True) -> dict[Any, Any]:
    """Return a copy of `attributes` in which each per-band sequence has one entry for each of `labels`.

    A sequence that cannot be assigned to the bands raises ValueError if `strict`, and is dropped otherwise.
    """
    selected = dict(attributes)
    for key, values in _get_band_sequences(attributes).items():
        if len(set(map(str, values))) < 2:
            selected[key] = values[0] if values else None
        elif (indices := _find_file_indices(attributes, labels, len(values))) is not None:
            selected[key] = [values[index] for index in indices]
        elif len(values) != len(labels):
            if strict:
                raise ValueError(
                    f"The attribute {key!r} has {len(values)} values, but the raster has {len(labels)} bands. "
                    "Assign one value for each band, in the order of the bands."
                )
            del selected[key]
    return selected


def subset_band_attributes(
    attrs: Mapping[Any, Any], encoding: Mapping[Any, Any], labels: list[Any], indices: Array
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return `attrs` and `encoding` for a raster that keeps only the bands at `indices` of those with `labels`.

    Each per-band sequence gets one entry for each kept band, in their order, which GeoTIFF writers require.
    """
    subsets = dict(attrs), dict(encoding)
    for subset in subsets:
        sequences = _get_band_sequences(subset, (*_PER_BAND_KEYS, *LABEL_KEYS))
        for key, values in sequences.items():
            file_indices = _find_file_indices(attrs, labels, len(values))
            if file_indices is not None:
                subset[key] = tuple(values[file_indices[index]] for index in indices)
            elif len(values) == len(labels):
                subset[key] = tuple(values[index] for index in indices)
            elif len(set(map(str, values))) == 1:
                subset[key] = (values[0],) * len(indices)
            else:
                del subset[key]
    if None not in labels and any(map(_get_band_sequences, subsets)):  # band numbers no longer index the sequences
        subsets[0][ORDER_KEY] = tuple(labels[index] for index in indices)
    return subsets


def format_band_attributes(attributes: Mapping[Any, Any], labels: list[Any]) -> dict[str, tuple[str, ...]]:
    """Return each per-band sequence in `attributes` that varies across `labels`, as strings so that NaNs are equal."""
    selected = select_band_attributes(attributes, labels, strict=False)
    return {
        key: tuple(f"{number:.7g}" for number in _parse_numeric_attribute(selected, key))
        for key in _get_band_sequences(selected)
    }


def find_positional_keys(attributes: Mapping[Any, Any], labels: list[Any]) -> set[str]:
    """Return the keys of the per-band sequences in `attributes` that cannot be matched to bands by `labels`."""
    sequences = _get_band_sequences(attributes).items()
    return {key for key, values in sequences if _find_file_indices(attributes, labels, len(values)) is None}


def get_attributes_of_band(attributes: Mapping[Any, Any], index: int) -> dict[Any, Any]:
    """Return `attributes`, a result of `select_band_attributes`, with entry `index` of each per-band sequence."""
    return dict(attributes) | {key: values[index] for key, values in _get_band_sequences(attributes).items()}


def _get_band_sequences(attributes: Mapping[Any, Any], keys: tuple[str, ...] = _PER_BAND_KEYS) -> dict[str, list[Any]]:
    return {key: list(attributes[key]) for key in keys if key in attributes and np.ndim(attributes[key])}


def _find_file_indices(attributes: Mapping[Any, Any], labels: list[Any], file_band_count: int) -> list[int] | None:
    """Return each band's index in its file, if `labels` are in `band_labels` or `long_name`, or are band numbers.

    Selecting or sorting bands does not update attributes, so per-band sequences keep the order of the file.
    """
    declared = np.ravel(attributes.get(ORDER_KEY, [])).tolist()
    if len(set(declared)) == file_band_count and set(labels) <= set(declared):
        return [declared.index(label) for label in labels]
    if all(isinstance(label, int | np.integer) and 1 <= label <= file_band_count for label in labels):
        return [label - 1 for label in labels]
    descriptions = np.ravel(attributes.get("long_name", [])).tolist()
    if len(set(descriptions)) == file_band_count and set(labels) <= set(descriptions):
        return [descriptions.index(label) for label in labels]
    return None


def build_decoder(
    dtype: np.dtype, attrs: Mapping[Any, Any], encoding: Mapping[Any, Any], band_count: int
) -> BandDecoder:
    """Build the decoder for `band_count` bands of `dtype`, from results of `select_band_attributes`.

    `attrs` describes the decoding that remains to be done, and `encoding` the decoding that a reader has done.
    """
    if dtype.kind not in "biuf":  # labels that are strings or objects
        values = [value for key in FILL_KEYS for value in np.ravel(attrs.get(key, [])).tolist()]
        return BandDecoder(None, dict.fromkeys(values, np.ones(band_count, bool)), None, None, dtype)
    integer_dtype = _resolve_unsigned_dtype(dtype, attrs)
    file_dtype = dtype if dtype.kind != "f" else np.dtype(encoding.get("dtype", dtype))
    packed_dtype = _resolve_unsigned_dtype(file_dtype, {**encoding, **attrs})
    affine = _parse_affine_transform(attrs, integer_dtype, band_count)
    applied = (
        _parse_affine_transform(encoding, packed_dtype, band_count) if affine is None and dtype.kind == "f" else None
    )
    wraps = "_Unsigned" in attrs or "_Unsigned" in encoding
    parser = _AttributeParser(attrs, dtype, packed_dtype, wraps, band_count, affine, applied)
    return BandDecoder(
        integer_dtype=None if integer_dtype == dtype else integer_dtype,
        fill_values=parser.parse_fill_values(),
        valid_range=parser.parse_valid_range(),
        affine=affine,
        packed_dtype=packed_dtype,
    )


class _AttributeParser(NamedTuple):
    """Converts no-data attributes, which are in packed units, to the units of the array."""

    attrs: Mapping[Any, Any]
    dtype: np.dtype
    packed_dtype: np.dtype
    wraps: bool  # whether `_Unsigned` also applies to the attributes
    band_count: int
    pending: Affine | None  # not yet applied to the array
    applied: Affine | None  # already applied by the reader

    def parse_fill_values(self) -> dict[Any, Array]:
        """Return each no-data value with the mask, of shape (bands,), of the bands to which it applies."""
        fill_values: dict[Any, Array] = {}
        for key in FILL_KEYS:
            numbers = self._parse_packed_values(key)
            is_per_band = key == "nodatavals" and len(numbers) > 1
            for index, number in enumerate(numbers):
                if number != number:
                    continue
                for band in [index] if is_per_band else range(self.band_count):
                    for value in self._convert_fill_value(key, number, band):
                        fill_values.setdefault(value, np.zeros(self.band_count, bool))[band] = True
        return fill_values

    def parse_valid_range(self) -> tuple[Array, Array] | None:
        """Return the inclusive lower and upper bounds, each of shape (bands,), or None if none is declared."""
        declared = [self.attrs[key] for key in RANGE_KEYS if self.attrs.get(key) is not None]
        if not declared:
            return None
        bounds = self._parse_packed_values("valid_range") or [
            *(self._parse_packed_values("valid_min") or [-np.inf]),
            *(self._parse_packed_values("valid_max") or [np.inf]),
        ]
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise ValueError(f"The raster's valid range must be one minimum and one maximum. Got {declared}.")
        limits = np.repeat(np.array(bounds, np.float64)[:, None], self.band_count, axis=1)
        is_quantized = self.packed_dtype.kind in "iu"
        # Older files give the range in physical units, as floats that the packed integer type cannot hold.
        is_physical = is_quantized and (
            (limits != limits.round()).any() or any(np.asarray(value).dtype == np.float32 for value in declared)
        )
        if self.pending is not None and is_physical:
            limits = ((limits - self.pending.offsets) / self.pending.scales).round()
        elif self.applied is not None and not is_physical:
            margin = np.array([[-0.5], [0.5]]) * is_quantized  # the reader's rounding must not invalidate a bound
            limits = (limits + margin) * self.applied.scales + self.applied.offsets
        limits.sort(axis=0)  # a negative scale exchanges the bounds
        limits = self._cast_to_array_precision(limits)
        return limits[0], limits[1]

    def _convert_fill_value(self, key: str, number: float, band: int) -> list[Any]:
        values = [self._cast_to_array_precision(number)]
        if self.applied is not None and key not in _CF_FILL_KEYS:  # it may have been set before or after decoding
            affine = Affine(self.applied.scales[band], self.applied.offsets[band], self.dtype)
            values.append(affine.transform_values(np.array([number]))[0])
        return values

    def _cast_to_array_precision(self, values: Any) -> Any:
        """Round `values` to the array's float dtype. Attributes are often float64 or text while it is float32."""
        with np.errstate(over="ignore"):
            return self.dtype.type(values) if self.dtype.kind == "f" else values

    def _parse_packed_values(self, key: str) -> list[Any]:
        numbers = _parse_numeric_attribute(self.attrs, key)
        if not self.wraps or self.packed_dtype.kind not in "iu":
            return numbers
        minimum = np.iinfo(self.packed_dtype).min
        modulus = 2 ** (8 * self.packed_dtype.itemsize)
        return [(value - minimum) % modulus + minimum if -modulus < value < modulus else value for value in numbers]


def _parse_numeric_attribute(attributes: Mapping[Any, Any], key: str) -> list[Any]:
    """Return `attributes[key]` as a list of ints and floats, with NaN for None elements. Strings are parsed."""
    attribute = attributes.get(key)
    if attribute is None:
        return []
    if isinstance(attribute, bytes):
        attribute = attribute.decode()
    if isinstance(attribute, str):
        attribute = attribute.strip("[](){} ").replace(",", " ").split()
    numbers = []
    for value in np.ravel(np.array(attribute, object)).tolist():
        text = str(value).strip().lower()
        try:
            if text in ("none", "null"):
                numbers.append(np.nan)
            else:  # float64 cannot represent every 64-bit integer
                numbers.append(int(text) if text.removeprefix("-").isdecimal() else float(value))
        except TypeError, ValueError:
            raise ValueError(f"The raster attribute {key!r} must be numeric. Got {attributes[key]!r}.") from None
    return numbers


def _resolve_unsigned_dtype(dtype: np.dtype, attributes: Mapping[Any, Any]) -> np.dtype:
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _parse_affine_transform(attributes: Mapping[Any, Any], dtype: np.dtype, band_count: int) -> Affine | None:
    """Return the scales and offsets in `attributes`, or None for the identity, which is rioxarray's default."""
    coefficients = []
    scalar_attributes = {}
    for cf_key, gdal_key, default in (("scale_factor", "scales", 1.0), ("add_offset", "offsets", 0.0)):
        key = cf_key if attributes.get(gdal_key) is None else gdal_key
        numbers = _parse_numeric_attribute(attributes, key)
        values = np.array(numbers or [default], np.float64)
        if not np.isfinite(values).all() or (cf_key == "scale_factor" and not values.all()):
            raise ValueError(
                f"The raster attribute {key!r} must be finite, and a scale nonzero. Got {attributes[key]!r}."
            )
        if numbers:
            values = values.astype(np.float32) if np.asarray(attributes[key]).dtype == np.float32 else values
            scalar_attributes[cf_key] = values[0]
        coefficients.append(np.broadcast_to(values, band_count))
    scales, offsets = coefficients
    if (scales == 1).all() and not offsets.any():
        return None
    xarray = sys.modules["xarray"]
    decoded = xarray.decode_cf(xarray.Dataset({"probe": ("index", np.empty(0, dtype), scalar_attributes)}))
    return Affine(scales, offsets, decoded["probe"].dtype)
