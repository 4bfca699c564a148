"""Stored raster values as tables of features, decoded one chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.bands import Packing
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon, get_result_dtype
from fastgd.validation.raster_decoding import Affine, BandDecoder
from fastgd.validation.rows import Rows
from fastgd.validation.stored_values import check_physical_units


@dataclass(frozen=True)
class PixelDecoder:
    """Converts one chunk of each band group to one chunk of features.

    A pixel is masked if any band is no-data. With `allows_nan`, only if all are, and no-data elements become NaN.
    """

    decoders: tuple[BandDecoder, ...]
    band_order: Array | None
    unpacks: bool
    allows_nan: bool

    def decode_features(self, *chunks: Array) -> Array:
        """Return the physical values of `chunks`, each of shape (..., bands), as features of shape (..., d)."""
        parts = []
        for decoder, chunk in zip(self.decoders, chunks, strict=True):
            values = decoder.unpack_values(chunk) if self.unpacks else chunk
            if self.allows_nan and decoder.declares_nodata:
                values = np.where(decoder.find_nodata(chunk), get_result_dtype(values.dtype).type(np.nan), values)
            parts.append(values)
        features = parts[0]
        if len(parts) > 1:
            dtype = features.dtype if all(part.dtype == features.dtype for part in parts) else FLOAT64
            features = np.concatenate(parts, axis=-1, dtype=dtype)
        return features if self.band_order is None else features[..., self.band_order]

    def compute_mask(self, *chunks: Array) -> Array:
        """Return a boolean array of shape (...) that is True for the masked pixels of `chunks`."""
        combine = np.logical_and if self.allows_nan else np.logical_or
        pairs = zip(self.decoders, chunks, strict=True)
        return np.asarray(combine.reduce([combine.reduce(decoder.find_nodata(chunk), -1) for decoder, chunk in pairs]))

    def decode_masked_features(self, *chunks: Array) -> Array:
        """Return the features of `chunks` as a masked array of shape (..., d)."""
        features = self.decode_features(*chunks)
        return np.ma.MaskedArray(features, np.broadcast_to(self.compute_mask(*chunks)[..., None], features.shape))


def decode_rows(tables: Sequence[Rows], decoder: PixelDecoder) -> Rows:
    """Return the features of `tables`, one for each band group, as `Rows` that decode each chunk when it is read."""

    def read_stored_chunks(start: int, stop: int) -> list[Array]:
        return [table.read(start, stop) for table in tables]

    first = tables[0]
    stored = read_stored_chunks(0, 1)
    decoded = decoder.decode_features(*stored)
    has_nodata = any(group.declares_nodata for group in decoder.decoders) or any(
        chunk.dtype.kind == "f" for chunk in stored
    )
    if decoded is stored[0] and not has_nodata:
        return first
    epsilons = np.concatenate([np.broadcast_to(table.input_epsilon, table.shape[1]) for table in tables])
    epsilons = np.maximum(epsilons, get_machine_epsilon(decoded.dtype))
    if decoder.band_order is not None:
        epsilons = epsilons[decoder.band_order]
    return Rows(
        read=lambda start, stop: decoder.decode_features(*read_stored_chunks(start, stop)),
        shape=(len(first), decoded.shape[1]),
        dtype=decoded.dtype,
        input_epsilon=epsilons if np.ptp(epsilons) else float(epsilons[0]),
        copied_element_count=decoded.shape[1],
        leading_shape=first.leading_shape,
        read_mask=(lambda start, stop: decoder.compute_mask(*read_stored_chunks(start, stop))) if has_nodata else None,
    )


def decode_dask_arrays(arrays: Sequence[Data], decoder: PixelDecoder) -> Data:
    """Return the features of `arrays`, of which at least one is a Dask array, as a masked Dask array (..., d)."""
    import dask.array as da

    pixel_chunks = next(array.chunks[:-1] for array in arrays if isinstance(array, da.Array))
    pixel_axes = [f"pixel_{axis}" for axis in range(len(pixel_chunks))]
    arguments = []
    for index, array in enumerate(arrays):
        chunks = (*pixel_chunks, -1)
        lazy = array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)
        arguments += [lazy, (*pixel_axes, f"band_{index}")]
    sample = decoder.decode_features(*(np.zeros((1, array.shape[-1]), array.dtype) for array in arrays))
    return da.blockwise(
        decoder.decode_masked_features,
        (*pixel_axes, "feature"),
        *arguments,
        new_axes={"feature": sample.shape[1]},
        concatenate=True,
        meta=np.ma.empty((0,) * (len(pixel_axes) + 1), sample.dtype),
    )


def unpack_table(table: Data, packing: Packing | None, class_means: Array | None = None) -> Data:
    """Apply the `packing` of the training rasters to a table in their stored integer dtype, such as `X.values`.

    Any other table is returned unchanged, after `check_physical_units` with `class_means`.
    """
    if packing is None:
        return table
    if str(table.dtype) != packing.dtype or table.dtype.kind not in "iu":
        return check_physical_units(table, packing, class_means)
    affine = Affine(np.array(packing.scales), np.array(packing.offsets), FLOAT64)
    if not isinstance(table, Rows):  # a Dask or CuPy array
        columns = zip(packing.scales, packing.offsets, strict=True)
        return np.stack([table[..., index] * scale + offset for index, (scale, offset) in enumerate(columns)], -1)
    return replace(
        table,
        read=lambda start, stop: affine.transform_values(table.read(start, stop)),
        dtype=FLOAT64,
        copied_element_count=table.shape[1],
        columns=None,
    )
