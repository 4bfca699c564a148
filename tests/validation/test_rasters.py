"""Images with a label for each pixel, masked training rows, and xarray input."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests.samples import (
    ALL_ESTIMATORS,
    LDA,
    QDA,
    Fisher,
    compute_scores,
    get_prediction_methods,
    make_blobs,
    omit_factories,
    parametrize_estimators,
)

X, Y, QUERIES = make_blobs((100, 100, 100))
IS_LABELED = np.arange(300) % 3 > 0
IS_VALID = np.arange(300) % 7 > 0
IS_USED = IS_LABELED & IS_VALID
GRID = {"y": np.arange(15.0)[::-1], "x": 10 + np.arange(20.0)}


def build_image(rows, **attributes):
    bands = rows.T.reshape(4, 15, 20)
    return xr.DataArray(bands, {"band": [1, 2, 3, 4], **GRID, "time": 5}, ("band", "y", "x"), attrs=attributes)


def insert_nodata(value):
    rows = X.copy()
    rows[~IS_VALID, 2] = value
    return rows


# Two ignore y, and PerPosition has no images.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "detector", "gmm", "positions"))
@pytest.mark.parametrize("shape", [(300,), (15, 20)])
def test_masked_rows_and_labels_are_skipped(make, shape):
    string_labels = np.array(["ash", "elm", "oak"], object)[Y]
    rows = np.ma.masked_invalid(insert_nodata(np.nan)).reshape(*shape, 4)
    labels = np.ma.masked_array(np.where(IS_LABELED, string_labels, None), ~IS_LABELED).reshape(shape)
    for weights in (None, np.arange(300) % 4 + 1):
        model = make().fit(rows, labels, None if weights is None else weights.reshape(shape))
        expected = make().fit(X[IS_USED], string_labels[IS_USED], None if weights is None else weights[IS_USED])
        assert_allclose(compute_scores(model, QUERIES), compute_scores(expected, QUERIES), atol=1e-10)


def test_streamed_and_lazy_tiles_may_have_no_labels():
    cube = X.reshape(15, 20, 4)
    labels = np.ma.masked_array(Y, np.arange(300) < 100).reshape(15, 20)
    stream = QDA()
    for start in range(0, 15, 5):
        stream.partial_fit(cube[start : start + 5], labels[start : start + 5])
    for model in (
        stream,
        QDA().fit(da.from_array(cube, (5, 7, 2)), labels),
        QDA().fit(da.from_array(X, 50), labels.ravel()),
    ):
        assert_allclose(compute_scores(model, QUERIES), compute_scores(QDA().fit(X[100:], Y[100:]), QUERIES))


@pytest.mark.parametrize("layout", ["last", "first", "cropped"])
def test_fit_does_not_copy_image(layout, measure_peak_bytes):
    rng = np.random.default_rng(0)
    cube = rng.random((60, 400, 400) if layout == "first" else (400, 401, 60))
    cube = {"first": np.moveaxis(cube, 0, -1), "last": cube[:400], "cropped": cube[:, :400]}[layout]
    labels = np.ma.masked_equal(rng.integers(0, 4, cube.shape[:2]), 0)
    assert measure_peak_bytes(lambda: QDA().fit(cube, labels)) < cube.nbytes / 4


def test_predict_raises_on_bands_first_image():
    with pytest.raises(ValueError, match=r"bands first.*moveaxis"):
        QDA().fit(X, Y).predict(build_image(X).values)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("value", "attributes"), [(np.nan, {}), (-9999, {"_FillValue": -9999.0}), (0, {"nodata": 0})])
def test_outputs_preserve_coordinates_and_nodata_mask(value, attributes, lazy):
    image = build_image(insert_nodata(value), **attributes)
    labels = xr.DataArray(np.where(IS_LABELED, Y, 255).reshape(15, 20), GRID, attrs={"_FillValue": 255})
    if lazy:
        image = image.chunk(band=1, x=7)
        labels = labels.chunk(y=4)
    model = LDA().fit(image, labels.expand_dims(band=[1]).T)
    expected = LDA().fit(X[IS_USED], Y[IS_USED])
    for method in get_prediction_methods(model):
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("the Dask graph was computed eagerly")):
            actual = getattr(model, method)(image)
        assert (actual.dims[-2:], actual.chunks is not None, actual.time) == (("y", "x"), lazy, 5)
        assert_array_equal(actual.y, image.y)
        values = actual.transpose("y", "x", ...).values.reshape(300, *actual.shape[:-2])
        assert values.dtype == actual.dtype
        assert np.isnan(values[~IS_VALID]).all()
        assert_allclose(values[IS_VALID], getattr(expected, method)(X[IS_VALID]), atol=1e-10)
    assert_allclose(model.score(image, labels), expected.score(X[IS_USED], Y[IS_USED]))


def test_features_default_to_last_dimension_and_output_dimensions_are_named():
    string_labels = np.array(["ash", "elm", "oak"])[Y]
    image = build_image(insert_nodata(np.nan)).rename(band="nm").transpose("x", "y", "nm")
    model = LDA().fit(X, string_labels)
    labels = model.predict(image).T.values.ravel()
    assert labels[IS_VALID].tolist() == model.predict(X[IS_VALID]).tolist()
    assert model.predict(image).count() == IS_VALID.sum()
    assert model.predict_proba(image)["class"].values.tolist() == ["ash", "elm", "oak"]
    assert (model.transform(image).dims[-1], Fisher().fit(X, Y).transform(image).dims[-1]) == ("component", "pair")


@pytest.mark.parametrize("chunks", [None, 7])
def test_detection_rejection_and_marginalization_accept_data_array(chunks):
    rows = insert_nodata(-9999)
    rows[0] = -9999
    rows[1] = 50
    image = build_image(rows, _FillValue=-9999)
    image = image.chunk(chunks) if chunks else image
    detector = fastgd.MahalanobisDetector().fit(image)
    assert_allclose(detector.location_, rows[IS_VALID].mean(axis=0))
    assert_allclose(detector.contributions(image).sum("band", skipna=False), detector.mahalanobis(image))
    assert_allclose(
        detector.p_values(image, training=True).values.ravel()[IS_VALID],
        detector.p_values(rows[IS_VALID], training=True),
    )

    rejecting = fastgd.RejectingClassifier(QDA(), unknown=-1).fit(X, Y)
    assert_array_equal(rejecting.predict(image)[0, :2], [np.nan, -1])
    assert rejecting.set_params(unknown=None).predict(image)[0, :2].isnull().all()

    model = QDA(missing="marginalize").fit(X, Y)
    actual = model.predict(image).values.ravel()
    assert_array_equal(actual, [np.nan, *model.predict(np.where(rows == -9999, np.nan, rows)[1:])])


def test_mahalanobis_reads_band_dimension():
    actual = fastgd.mahalanobis(build_image(insert_nodata(np.nan)), np.zeros(4), np.eye(4))
    assert_allclose(actual.values.ravel(), np.square(insert_nodata(np.nan)).sum(axis=1))


def test_fit_raises_on_labels_with_different_coordinates():
    with pytest.raises(ValueError, match="different 'y' coordinates"):
        QDA().fit(build_image(X), xr.DataArray(Y.reshape(15, 20), GRID).sortby("y"))


def test_geotiff_round_trip_preserves_georeferencing(tmp_path):
    rioxarray = pytest.importorskip("rioxarray")
    rows = np.where(IS_VALID[:, None], 1000 + 100 * X, 0).astype(np.uint16)
    build_image(rows).rio.write_crs(32625).rio.write_nodata(0).rio.to_raster(tmp_path / "scene.tif")
    with rioxarray.open_rasterio(tmp_path / "scene.tif") as scene:
        model = QDA().fit(scene, Y.reshape(15, 20).astype(np.uint8))
        model.predict(scene).rio.to_raster(tmp_path / "classes.tif")
        with rioxarray.open_rasterio(tmp_path / "classes.tif") as classes:
            assert (classes.rio.crs, classes.rio.transform()) == (scene.rio.crs, scene.rio.transform())
            assert_array_equal(
                classes.values.ravel(), np.where(IS_VALID, QDA().fit(rows[IS_VALID], Y[IS_VALID]).predict(rows), np.nan)
            )
