"""Band order, units and spatial dimensions through per-band attributes, meta-estimators and GeoTIFF output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastgd
from tests.samples import LDA, QDA
from tests.validation.raster_samples import (
    LABELS,
    NAMES,
    ROWS,
    assert_same_scores,
    decode_with_xarray,
    flatten_pixels,
    for_each_backend,
    make_packed,
    make_raster,
)

Y = LABELS.ravel()
ORDER = [2, 0, 3, 1]
SCALES = np.array([0.001, 0.002, 0.0005, 0.004])
OFFSETS = np.array([0.0, 1.0, -2.0, 3.0])


def make_per_band_scene(bands=NAMES, **attrs):
    stored = ((ROWS - OFFSETS) / SCALES).round().astype(np.int16)
    return make_raster(bands, stored, scales=tuple(SCALES), offsets=tuple(OFFSETS), **attrs)


def make_rejecting(*steps):
    return fastgd.RejectingClassifier(make_pipeline(*steps, LDA()), 0.1, unknown=-1, cv=3)


@for_each_backend
@pytest.mark.parametrize("steps", [[], [fastgd.StepwiseSelector(2)]], ids=["single step", "selector"])
def test_rejecting_pipeline_aligns_and_decodes(convert, steps):
    packed = make_packed(_FillValue=0)
    rows = flatten_pixels(decode_with_xarray(packed))
    reference = make_rejecting(*steps).fit(rows, Y)
    model = make_rejecting(*steps).fit(packed, LABELS)
    expected = reference.predict(rows)
    assert_array_equal(model.predict(flatten_pixels(packed)), expected)
    assert_array_equal(model.predict(pd.DataFrame(rows, columns=NAMES)), expected)
    assert model.feature_names_in_.tolist() == NAMES
    assert model.predict_proba(packed).dims == ("class", "y", "x")
    packed[1, 0, 0] = 0
    reordered = convert(packed.isel(band=ORDER))
    for query in (reordered, reordered.to_dataset("band")):
        assert_array_equal(flatten_pixels(model.predict(query))[1:], expected[1:])
        assert_allclose(flatten_pixels(model.predict_proba(query))[1:], reference.predict_proba(rows)[1:], atol=1e-9)


def test_rejecting_pipeline_aligns_before_a_third_party_step():
    table = xr.DataArray(ROWS, {"band": NAMES}, ("sample", "band"))
    model = make_rejecting(StandardScaler()).fit(table, Y)
    assert_array_equal(model.predict(table.sortby("band")), model.predict(ROWS))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(pd.DataFrame(ROWS, columns=NAMES[::-1]))


def test_per_position_aligns_and_decodes(tmp_path):
    packed = make_packed().stack(trial=("y", "x")).expand_dims(time=2).transpose("trial", "band", "time")
    decoded = packed.values * 0.001 - 20
    reference = fastgd.PerPosition(LDA()).fit(decoded, Y)
    expected = reference.predict_proba(decoded)
    reordered = packed.isel(band=ORDER)
    fitted = fastgd.PerPosition(LDA()).fit(packed, Y)
    streamed = fastgd.PerPosition(LDA()).partial_fit(packed[:90], Y[:90]).partial_fit(reordered[90:], Y[90:])
    fastgd.save(fitted, tmp_path / "model.npz")
    for model in (fitted, streamed, fastgd.load(tmp_path / "model.npz")):
        assert model.feature_names_in_.tolist() == NAMES
        for query in (reordered, reordered.chunk(), reordered.to_dataset("band"), packed.values, decoded):
            assert_allclose(model.predict_proba(query), expected, atol=1e-9)
    assert_allclose(fitted[0].predict_proba(reordered[..., 0]), expected[:, 0], atol=1e-9)
    assert_allclose(reference.predict_proba(packed), expected, atol=1e-9)
    assert_allclose(fastgd.PerPosition(LDA()).fit(packed.values, Y).predict_proba(packed), expected, atol=1e-9)
    assert_allclose(fastgd.decode(LDA(), packed.to_dataset("band"), Y).scores, fastgd.decode(LDA(), decoded, Y).scores)
    with pytest.raises(ValueError, match="stored values"):
        fitted.predict(packed.values.astype(float))
    with pytest.raises(ValueError, match="NaN"):
        fitted.predict(packed.assign_attrs(_FillValue=packed.values[0, 0, 0]))


@for_each_backend
@pytest.mark.parametrize("bands", [NAMES, [0.4, 0.5, 0.6, 0.8]], ids=["str", "float"])
def test_per_band_attributes_follow_the_training_order(convert, bands, tmp_path):
    scene = make_per_band_scene(bands, nodatavals=(None, 7.0, 9.0, None))
    scene[1, 0, 0] = 7
    fastgd.save(QDA().fit(scene, LABELS), tmp_path / "model.npz")
    model = fastgd.load(tmp_path / "model.npz")
    reordered = convert(scene.isel(band=ORDER))
    updated = reordered.assign_attrs({key: [values[i] for i in ORDER] for key, values in scene.attrs.items()})
    for query in (reordered, reordered.to_dataset("band"), reordered.to_dataset(name="data"), updated):
        assert_same_scores(model, query, scene)
    assert "band_labels" not in reordered.attrs


def test_per_band_attributes_of_unknown_order_raise():
    scene = make_per_band_scene()
    model = QDA().fit(make_raster(), LABELS)
    with pytest.raises(ValueError, match="band_labels"):
        model.predict(scene.sortby("band"))
    assert_same_scores(model, scene.assign_attrs(band_labels=NAMES).sortby("band"), scene)


@pytest.mark.parametrize(
    "names", ["ny nx", "nj ni", "nrows ncols", "lat_0 lon_0", "y_dim x_dim", "r c", "along_track across_track"]
)
def test_image_axis_pairs_are_spatial(names):
    raster = xr.DataArray(make_raster().values, dims=("nm", *names.split()))
    assert fastgd.MahalanobisDetector().fit(raster).n_features_in_ == 4


def test_unidentified_dimensions():
    raster = xr.DataArray(make_raster().values, dims=("layer", "a", "b"))
    assert fastgd.MahalanobisDetector().fit(raster.transpose("a", "b", "layer")).n_features_in_ == 4
    with pytest.raises(ValueError, match="'layer': 'band'"):
        fastgd.MahalanobisDetector().fit(raster)


def test_band_numbers_match_variable_names():
    raster = make_raster([1, 2, 3, 4])
    dataset = make_raster([f"band_{number}" for number in range(1, 5)]).to_dataset("band")
    assert_same_scores(QDA().fit(raster, LABELS), dataset[["band_3", "band_1", "band_4", "band_2"]], raster)
    assert_same_scores(QDA().fit(dataset, LABELS), raster.isel(band=ORDER), raster)


def test_offset_only_stored_values_are_unpacked():
    scene = make_packed().assign_attrs(scale_factor=1.0, add_offset=-1000.0)
    model = QDA().fit(scene, LABELS)
    expected = flatten_pixels(model.predict(scene))
    assert_array_equal(model.predict(flatten_pixels(scene)), expected)
    assert_array_equal(model.predict(flatten_pixels(scene) - 1000.0), expected)


@for_each_backend
def test_stored_values_as_floats_raise(convert):
    scene = make_packed().astype(np.float32)
    model = QDA().fit(scene, LABELS)
    cube = convert(scene).transpose("y", "x", "band").data
    for query in (cube, flatten_pixels(scene).copy(), np.ma.masked_less(np.asarray(cube), 15000)):
        with pytest.raises(ValueError, match="stored values"):
            np.asarray(model.predict(query))
    with pytest.raises(ValueError, match="stored values"):
        model.partial_fit(cube, LABELS)
    assert_array_equal(np.ravel(model.predict(cube * 0.001 - 20)), flatten_pixels(model.predict(scene)))
    assert model.predict([[2.0, -2.0, 1.0, 0.0]]) == [1]


@pytest.mark.parametrize("max_features", [2, 4])
@pytest.mark.parametrize("bands", [NAMES, [1, 2, 3, 4]], ids=["str", "int"])
def test_selected_bands_are_written_with_their_scales(bands, max_features, tmp_path):
    pytest.importorskip("rioxarray")
    rasterio = pytest.importorskip("rasterio")
    scene = make_per_band_scene(bands, long_name=tuple(NAMES)).isel(band=ORDER).rio.write_crs(32633)
    selector = fastgd.StepwiseSelector(max_features, p_enter=0.999, p_remove=1.0).fit(scene, LABELS)
    selected = selector.transform(scene)
    indices = np.array(ORDER)[selector.support_]
    selected.rio.to_raster(tmp_path / "selected.tif")
    with rasterio.open(tmp_path / "selected.tif") as file:
        assert_allclose(file.scales, SCALES[indices])
        assert file.descriptions == tuple(NAMES[index] for index in indices)
    assert_allclose(LDA().fit(selected, LABELS).means_, LDA().fit(ROWS[:, indices], Y).means_, atol=0.002)


def test_declared_spatial_dimensions_are_used_and_kept(tmp_path):
    pytest.importorskip("rioxarray")
    scene = make_raster().rename(band="nm", y="b", x="a").rio.set_spatial_dims("a", "b").rio.write_crs(32633)
    model = QDA().fit(scene, LABELS)
    assert model.n_features_in_ == 4
    rejecting = make_rejecting().fit(scene, LABELS)
    selector = fastgd.StepwiseSelector(2).fit(scene, LABELS)
    for output in (
        model.predict(scene),
        model.predict_proba(scene),
        rejecting.predict(scene),
        selector.transform(scene),
    ):
        assert (output.rio.x_dim, output.rio.y_dim) == ("a", "b")
        output.rio.to_raster(tmp_path / "output.tif")


def test_frozen_file_keeps_per_band_attributes():
    # Saved from QDA().fit(make_per_band_scene(), LABELS). Never write this file again.
    model = fastgd.load(Path(__file__).parents[1] / "storage" / "format3_bands" / "per_band_scales.npz")
    actual = flatten_pixels(model.predict_proba(make_per_band_scene().isel(band=ORDER)))
    assert_allclose(actual, QDA().fit(ROWS, Y).predict_proba(ROWS), atol=0.01)
