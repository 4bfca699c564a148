"""Detection of packed raster values in an array that no longer has their dtype or scale and offset attributes."""

import functools

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.validation.bands import Packing
from fastgd.validation.dtypes import FLOAT64
from fastgd.validation.rows import Rows

_SAMPLE_SIZE = 256
_MAX_DISTANCE_RATIO = 0.95  # below 1, so that a small offset does not reject physical values by chance


def check_physical_units(table: Data, packing: Packing, class_means: Array | None) -> Data:
    """Return `table`, of shape (..., d), or raise ValueError if a sample of its rows is in stored units.

    Stored values are integers that are nearer to `class_means`, of shape (K, d), after unpacking. Without
    `class_means`, they are integers under fractional scales. A Dask array is checked when it is computed.
    """
    if hasattr(table, "map_blocks"):
        check_block = functools.partial(check_physical_units, packing=packing, class_means=class_means)
        return table.rechunk({table.ndim - 1: -1}).map_blocks(check_block, meta=table._meta)
    sample = _sample_rows(table)
    if not sample.size or (np.nan_to_num(sample) % 1).any():
        return table
    scales = np.array(packing.scales)
    if class_means is None:
        is_stored = (scales % 1).any()
    else:
        center = class_means.mean(axis=0)
        unpacked = sample * scales + packing.offsets
        distances = [np.median(np.nansum(np.abs((values - center) / scales), 1)) for values in (unpacked, sample)]
        is_stored = distances[0] < _MAX_DISTANCE_RATIO * distances[1]
    if is_stored:
        raise ValueError(
            f"X has dtype {table.dtype} and appears to hold a raster's stored values, but the model was fitted to "
            "physical values (stored * scale_factor + add_offset). Pass the DataArray instead of its .values. If X "
            "is in physical units, wrap it in a DataArray without those attributes."
        )
    return table


def _sample_rows(table: Data) -> Array:
    """Return evenly spaced rows of `table` as float64, without those that are masked or have no finite value."""
    row_count = len(table) if isinstance(table, Rows) else table.size // table.shape[-1]
    if not row_count or table.dtype.kind not in "iuf":
        return np.empty((0, 0))
    indices = np.linspace(0, row_count - 1, min(row_count, _SAMPLE_SIZE)).astype(np.intp)
    if isinstance(table, Rows):
        sample = table.take_rows(indices).read(0, len(indices))
        if table.read_mask is not None:
            sample = sample[[not table.read_mask(index, index + 1)[0] for index in indices]]
    else:
        sample = table[np.unravel_index(indices, table.shape[:-1])]
        sample = sample.get() if hasattr(sample, "get") else sample  # a CuPy array
    sample = np.ma.masked_invalid(sample.astype(FLOAT64))
    return np.ma.filled(sample[sample.count(axis=1) > 0], np.nan)
