"""Raster outputs can be written as GeoTIFF, with the input's georeferencing and a no-data value."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastgd
from tests.samples import LDA, QDA, Fisher, get_prediction_methods
from tests.validation.raster_samples import LABELS, ROWS, for_each_backend, make_packed, make_raster

pytest.importorskip("rioxarray")
rasterio = pytest.importorskip("rasterio")
Y = LABELS.ravel()
TRANSFORM = rasterio.Affine(10, 0, 95, 0, -10, 505)


def make_scene():
    scene = make_packed(_FillValue=0, long_name=("a", "b", "c", "d"))
    scene[:, 0, 0] = 0
    return scene


def assert_writable(output, path):
    output.rio.to_raster(path)
    with rasterio.open(path) as dataset:
        assert dataset.crs.to_epsg() == 32633
        assert dataset.transform == TRANSFORM
        assert set(dataset.scales) == {1}
        assert np.flatnonzero(dataset.read_masks(1) == 0).tolist() == [0]
        assert_array_equal(dataset.read().squeeze(), output.squeeze())


@for_each_backend
def test_every_output_is_writable(convert, tmp_path):
    scene = convert(make_scene().rio.write_crs(32633))
    detector = fastgd.MahalanobisDetector().fit(scene)
    rejecting = fastgd.RejectingClassifier(fastgd.MahalanobisClassifier(), 0.1, unknown=-1, cv=3).fit(ROWS, Y)
    models = [QDA().fit(ROWS, Y), LDA().fit(ROWS, Y), Fisher().fit(ROWS, Y), detector, rejecting]
    outputs = [getattr(model, method)(scene) for model in models for method in get_prediction_methods(model)]
    outputs += [detector.contributions(scene), detector.p_values(scene, training=True), detector.fit_predict(scene)]
    outputs += [*models[0].predict_top_k(scene, 2, return_log_proba=True), models[0].p_values(scene)]
    outputs += [fastgd.mahalanobis(scene, np.zeros((2, 4)), np.eye(4))]
    for output in outputs:
        assert_writable(output, tmp_path / "output.tif")


def drop_encoding(scene):
    return scene.rio.write_crs(32633, grid_mapping_name="projection").drop_encoding()


def store_in_attributes(scene):
    return scene.drop_vars(["x", "y"]).assign_attrs(crs="EPSG:32633", transform=tuple(TRANSFORM)[:6])


def store_in_encoding(scene):
    scene.encoding["crs"] = "EPSG:32633"
    return scene


def store_in_dataset_variable(scene):
    dataset = scene.rio.write_crs(32633, grid_mapping_name="crs").to_dataset("band").reset_coords("crs")
    for name in scene.band.values:
        dataset[name].attrs["grid_mapping"] = "crs"
    return dataset


def store_in_zarr_convention(scene):
    return scene.rio.write_crs(32633, convention=pytest.importorskip("rioxarray.enum").Convention.ZARR)


@pytest.mark.parametrize(
    "georeference",
    [
        lambda scene: scene.rio.write_crs(32633, grid_mapping_name="projection"),
        lambda scene: scene.rio.write_crs(32633).rio.write_transform(TRANSFORM).drop_vars(["x", "y"]),
        lambda scene: store_in_attributes(scene).to_dataset("band"),
        drop_encoding,
        store_in_attributes,
        store_in_encoding,
        store_in_dataset_variable,
        store_in_zarr_convention,
    ],
)
def test_georeferencing_is_kept(georeference, tmp_path):
    scene = georeference(make_scene())
    model = QDA().fit(scene, LABELS)
    assert_writable(model.predict(scene), tmp_path / "labels.tif")
    assert_writable(model.predict_proba(scene), tmp_path / "probabilities.tif")


@for_each_backend
@pytest.mark.parametrize("dimensions", [("band", "y", "x"), ("y", "band", "x"), ("x", "y", "band")])
def test_class_dimension_replaces_band_dimension(convert, dimensions):
    output = QDA().fit(ROWS, Y).predict_proba(convert(make_raster().transpose(*dimensions)))
    assert output.dims == tuple("class" if name == "band" else name for name in dimensions)


def test_labels_can_be_cast_to_integers_and_written(tmp_path):
    labels = QDA().fit(ROWS, Y).predict(make_scene().rio.write_crs(32633))
    assert_writable(labels.fillna(255).astype(np.uint8).rio.write_nodata(255), tmp_path / "labels.tif")
