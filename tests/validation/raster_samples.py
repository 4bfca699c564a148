"""Small seeded rasters for the tests of band matching, decoding and output."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

NAMES = ["blue", "green", "red", "nir"]
GRID = {"y": 500.0 - 10 * np.arange(12), "x": 100.0 + 10 * np.arange(15)}
LABELS = (np.arange(180) % 3).reshape(12, 15)
ROWS = np.random.default_rng(0).normal(size=(180, 4)) + LABELS.reshape(-1, 1) * [2, -2, 1, 0]

for_each_backend = pytest.mark.parametrize(
    "convert", [lambda raster: raster, lambda raster: raster.chunk(x=8)], ids=["memory", "dask"]
)


def make_raster(bands=NAMES, rows=ROWS, **attrs):
    values = rows.T.reshape(4, 12, 15).copy()
    return xr.DataArray(values, {"band": bands, **GRID}, ("band", "y", "x"), attrs=attrs)


def make_packed(bands=NAMES, scale=0.001, offset=-20.0, **attrs):
    stored = ((ROWS - offset) / scale).round().astype(np.uint16)
    return make_raster(bands, stored, scale_factor=scale, add_offset=offset, **attrs)


def decode_with_xarray(raster):
    return xr.decode_cf(raster.to_dataset(name="values"))["values"]


def flatten_pixels(output):
    return output.transpose("y", "x", ...).values.reshape(180, -1).squeeze()


def assert_same_scores(model, actual, expected, **tolerances):
    assert_allclose(
        flatten_pixels(model.decision_function(actual)), flatten_pixels(model.decision_function(expected)), **tolerances
    )
