"""Scales, offsets, `_Unsigned`, no-data values and valid ranges."""

import json
import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests.samples import ALL_ESTIMATORS, LDA, QDA, omit_factories, parametrize_estimators
from tests.validation.raster_samples import (
    LABELS,
    ROWS,
    assert_same_scores,
    decode_with_xarray,
    flatten_pixels,
    for_each_backend,
    make_packed,
    make_raster,
)

pytestmark = pytest.mark.filterwarnings("error")
Y = LABELS.ravel()


def find_masked_pixels(raster):
    return np.flatnonzero(QDA().fit(ROWS, Y).predict(raster).isnull()).tolist()


# No `decision_function` for rasters.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "gmm", "rejecting", "stepwise", "positions"))
def test_fit_to_packed_raster_equals_fit_to_decoded_raster(make):
    packed = make_packed(_FillValue=0)
    packed[2, 0, :3] = 0
    decoded = decode_with_xarray(packed)
    other_scene = make_packed(scale=0.002, offset=-30.0)
    actual = make().fit(packed, LABELS).decision_function(other_scene)
    assert_allclose(actual, make().fit(decoded, LABELS).decision_function(decode_with_xarray(other_scene)), atol=1e-8)


@for_each_backend
@pytest.mark.parametrize("float_type", [float, np.float32])
@pytest.mark.parametrize("missing", ["raise", "marginalize"])
def test_decoding_equals_xarray(convert, float_type, missing):
    unsigned = make_packed(scale=float_type(0.001), offset=float_type(-40))
    unsigned[1, 0, :2] = 65535
    packed = unsigned.astype(np.int16).assign_attrs(unsigned.attrs, _Unsigned="true", _FillValue=np.int16(-1))
    model = QDA(missing=missing).fit(ROWS, Y)
    actual = model.mahalanobis(convert(packed))
    expected = model.mahalanobis(convert(decode_with_xarray(packed)))
    assert actual.dtype == expected.dtype
    assert_array_equal(actual, expected)


@for_each_backend
@pytest.mark.parametrize(
    "attrs",
    [
        {"valid_range": np.array([5000, 40000], np.uint16)},
        {"valid_min": 5000, "valid_max": "40000"},
        {"valid_range": "5000, 40000"},
        {"valid_range": np.array([-15, 20], np.float32)},
    ],
    ids=["range", "min and max", "string", "physical units"],
)
def test_valid_range_masks_packed_and_decoded_rasters(convert, attrs):
    packed = make_packed(**attrs)
    packed[0, 0, :4] = [4999, 5000, 40000, 40001]
    assert find_masked_pixels(convert(packed)) == [0, 3]
    assert find_masked_pixels(convert(decode_with_xarray(packed))) == [0, 3]


def test_valid_range_follows_unsigned_and_negative_scale():
    packed = make_packed(scale=-0.001, offset=40.0)
    packed[0, 0, :2] = [65530, 65531]
    signed = packed.astype(np.int16).assign_attrs(packed.attrs, _Unsigned="true", valid_range=np.int16([0, -6]))
    assert find_masked_pixels(signed) == find_masked_pixels(decode_with_xarray(signed)) == [1]


@pytest.mark.parametrize("key", ["nodata", "_FillValue", "missing_value", "fill_value", "nodatavals"])
@pytest.mark.parametrize(
    ("dtype", "text"), [("int16", "-9999"), ("int16", "-9999.0"), ("float32", "-3.4028235e+38"), ("float32", "nan")]
)
def test_nodata_string_is_parsed(key, dtype, text):
    raster = make_raster(rows=ROWS.astype(dtype), **{key: text})
    raster[2, 0, 1] = float(text)
    assert find_masked_pixels(raster) == [1]


def test_nodata_in_packed_units_masks_a_decoded_raster():
    packed = make_packed(nodata=7)
    packed[0, 0, 2] = 7
    assert find_masked_pixels(decode_with_xarray(packed)) == [2]


@pytest.mark.parametrize(
    "attrs",
    [{"nodata": "unknown"}, {"scale_factor": 0}, {"scales": (1, 2, 3)}, {"valid_range": (3, 1)}],
    ids=lambda attrs: next(iter(attrs)),
)
def test_invalid_attribute_raises(attrs):
    with pytest.raises(ValueError, match=next(iter(attrs)).replace("_", ".")):
        find_masked_pixels(make_raster(**attrs))


@for_each_backend
def test_per_band_attributes_follow_band_numbers(convert):
    scales = np.array([0.5, 0.25, 2.0, 4.0])
    offsets = np.array([1.0, 2.0, 3.0, 4.0])
    attrs = {"scales": tuple(scales), "offsets": tuple(offsets), "nodatavals": (None, 0.0, -99.0, None)}
    raster = make_raster([1, 2, 3, 4], (ROWS - offsets) / scales, **attrs)
    raster[0, 0, 0] = 0
    raster[1, 0, 1] = 0
    expected = raster * scales[:, None, None] + offsets[:, None, None]
    expected.attrs = {}
    expected[1, 0, 1] = np.nan
    for bands in ([1, 2, 3, 4], [4, 2, 1, 3], [2, 1]):
        model = QDA().fit(expected.sel(band=bands), LABELS)
        assert_same_scores(model, convert(raster.sel(band=bands).to_dataset("band")), expected.sel(band=bands))
        assert_same_scores(model, convert(raster.sel(band=bands)), expected.sel(band=bands))


@pytest.mark.parametrize(
    "options", [{}, {"masked": True}, {"mask_and_scale": True}, {"band_as_variable": True}, {"chunks": True}], ids=str
)
def test_rioxarray_reader_options_agree(tmp_path, options):
    rioxarray = pytest.importorskip("rioxarray")
    scales = np.array([0.001, 0.002, 0.001, 0.004])
    stored = ((ROWS + 20) / scales).round().astype(np.uint16)
    stored[5, 1] = 0
    raster = make_raster([1, 2, 3, 4], stored, scales=tuple(scales), add_offset=-20.0, _FillValue=0)
    raster.rio.write_crs(32633).rio.to_raster(tmp_path / "scene.tif")
    model = QDA().fit(ROWS, Y)
    expected = model.predict_proba(ROWS)
    expected[5] = np.nan
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Scales differ across bands")
        scene = rioxarray.open_rasterio(tmp_path / "scene.tif", **options)
    with scene:
        assert_allclose(flatten_pixels(model.predict_proba(scene)), expected, atol=0.01)


@for_each_backend
def test_stored_integers_without_attributes_work_in_both_directions(convert):
    packed = convert(make_packed())
    cube = packed.transpose("y", "x", "band").data
    expected = QDA().fit(np.asarray(cube), LABELS).predict(np.asarray(cube))
    assert_array_equal(QDA().fit(cube, LABELS).predict(packed), expected)
    model = QDA().fit(packed, LABELS)
    assert_array_equal(model.predict(cube), expected)
    assert_array_equal(model.predict(np.asarray(cube).reshape(180, 4)), expected.ravel())
    assert_allclose(model.partial_fit(cube, LABELS).means_, QDA().fit(ROWS, Y).means_, atol=1e-3)


def remove_band_entries(path):
    """Rewrite a file as release 0.2.0 wrote it, without the header entry "bands"."""
    arrays = dict(np.load(path))
    header = json.loads(
        arrays["fastgd"].tobytes(), object_hook=lambda entry: {key: entry[key] for key in entry if key != "bands"}
    )
    with path.open("wb") as file:
        np.savez(file, **arrays | {"fastgd": json.dumps(header).encode()})


@pytest.mark.parametrize(
    "make", [QDA, fastgd.MahalanobisDetector, lambda: fastgd.RejectingClassifier(LDA(), 0.1, unknown=-1, cv=3)]
)
@pytest.mark.parametrize("statistics", [True, False])
def test_model_from_older_file_keeps_reading_stored_values(make, statistics, tmp_path):
    path = tmp_path / "model.npz"
    packed = make_raster(scale_factor=3.0, add_offset=5.0)
    model = make().fit(ROWS, Y)
    fastgd.save(model, path)
    remove_band_entries(path)
    loaded = fastgd.load(path)
    assert_array_equal(flatten_pixels(loaded.predict(packed)), model.predict(ROWS))
    fastgd.save(loaded, path, statistics=statistics)
    assert_array_equal(flatten_pixels(fastgd.load(path).predict(packed)), model.predict(ROWS))


def test_model_from_older_file_streams_stored_values_until_it_is_refitted(tmp_path):
    path = tmp_path / "model.npz"
    packed = make_raster(scale_factor=0.5)
    model = QDA().fit(ROWS, Y)
    fastgd.save(model, path)
    remove_band_entries(path)
    loaded = fastgd.load(path).partial_fit(packed, LABELS)
    assert_allclose(loaded.means_, model.means_)
    with pytest.raises(ValueError, match="stored values"):
        loaded.statistics_ + fastgd.ClassStatistics(packed, LABELS)
    assert_allclose(loaded.fit(packed, LABELS).means_, model.means_ / 2)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_scene_is_decoded_in_chunks(as_dataset, measure_peak_bytes):
    stored = np.random.default_rng(0).integers(1, 10000, (40, 600, 600), np.uint16)
    scene = xr.DataArray(stored, {"band": np.arange(40)}, ("band", "y", "x"), attrs={"scale_factor": 1e-4, "nodata": 0})
    scene = scene.to_dataset("band") if as_dataset else scene
    labels = stored[0] % 2
    model = LDA(n_jobs=1).fit(scene.isel(y=slice(20)), labels[:20])
    model.predict(scene.isel(y=slice(20)))
    assert measure_peak_bytes(lambda: model.fit(scene, labels).predict(scene)) < stored.size * 8 / 2
