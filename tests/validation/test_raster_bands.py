"""Identification of the features of a raster, and their alignment with those of a model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import ClassifierMixin
from sklearn.pipeline import make_pipeline

import fastgd
from tests.samples import ALL_ESTIMATORS, LDA, QDA, omit_factories, parametrize_estimators
from tests.validation.raster_samples import (
    GRID,
    LABELS,
    NAMES,
    ROWS,
    assert_same_scores,
    flatten_pixels,
    for_each_backend,
    make_packed,
    make_raster,
)

pytestmark = pytest.mark.filterwarnings("error")
Y = LABELS.ravel()
ORDER = [2, 0, 3, 1]
# These have no `decision_function` or no raster input. Two of the meta-estimators have their own tests below.
ESTIMATORS = omit_factories(ALL_ESTIMATORS, "gmm", "rejecting", "stepwise", "positions")


@parametrize_estimators(ESTIMATORS)
@pytest.mark.parametrize("bands", [NAMES, [1, 2, 3, 4], [490.5, 560.1, 665.3, 842.7]], ids=["str", "int", "float"])
def test_bands_are_matched_by_label(make, bands, tmp_path):
    raster = make_raster(bands)
    model = make().fit(raster, LABELS)
    fastgd.save(model, tmp_path / "model.npz", statistics=False)
    expected = model.decision_function(ROWS)
    reordered = raster.isel(band=ORDER)
    for query in (reordered, reordered.chunk(band=1), reordered.to_dataset("band")):
        assert_allclose(flatten_pixels(model.decision_function(query)), expected, atol=1e-9)
    assert_same_scores(fastgd.load(tmp_path / "model.npz"), reordered, raster)
    with pytest.raises(ValueError, match="X has the bands"):
        model.predict(raster.assign_coords(band=[*bands[:3], bands[3] * 2]))


def test_wavelengths_match_after_rounding_to_float32():
    raster = make_raster([490.5, 560.1, 665.3, 842.7])
    rounded = raster.assign_coords(band=raster.band.astype(np.float32)).isel(band=ORDER)
    assert_same_scores(QDA().fit(raster, LABELS), rounded, raster)


@pytest.mark.parametrize(
    ("fitted", "queried"),
    [
        (NAMES, [1, 2, 3, 4]),
        ([1, 2, 1, 2], [1, 2, 1, 2]),
        (pd.date_range("2020", periods=4), pd.date_range("2021", periods=4)),
    ],
    ids=["names and numbers", "repeated", "dates"],
)
def test_labels_that_identify_no_band_are_matched_by_position(fitted, queried):
    assert_same_scores(QDA().fit(make_raster(fitted), LABELS), make_raster(queried), make_raster(fitted))


def test_frames_and_rasters_share_feature_names():
    frame = pd.DataFrame(ROWS, columns=NAMES)
    raster = make_raster()
    from_frame = QDA().fit(frame, Y)
    from_raster = QDA().fit(raster.chunk(), LABELS)
    assert from_raster.feature_names_in_.tolist() == NAMES
    assert_array_equal(flatten_pixels(from_frame.predict(raster.sortby("band"))), from_raster.predict(frame))
    with pytest.raises(ValueError, match="feature names"):
        from_raster.predict(frame[NAMES[::-1]])
    with pytest.warns(UserWarning, match="valid feature names"):
        from_frame.predict(make_raster([1, 2, 3, 4]))
    assert not hasattr(from_raster.fit(ROWS, Y), "feature_names_in_")
    assert_array_equal(flatten_pixels(from_raster.predict(raster)), from_frame.predict(frame))


def test_mahalanobis_matches_named_parameters():
    frame = pd.DataFrame(ROWS, columns=NAMES)
    actual = fastgd.mahalanobis(make_raster().sortby("band"), frame.mean(), frame.cov())
    assert_allclose(flatten_pixels(actual), fastgd.mahalanobis(frame, frame.mean(), frame.cov()))


@for_each_backend
@pytest.mark.parametrize("bands", [NAMES, [1, 2, 3, 4]])
def test_partial_fit_aligns_band_order_and_units(convert, bands):
    first = make_raster(bands)[:, :6]
    second = make_packed(bands).isel(band=ORDER)[:, 6:]
    model = QDA().partial_fit(convert(first), LABELS[:6]).partial_fit(convert(second), LABELS[6:])
    assert_allclose(model.means_, QDA().fit(ROWS, Y).means_, atol=1e-3)
    assert_same_scores(model, make_raster(bands).isel(band=ORDER), make_raster(bands))


@for_each_backend
def test_class_statistics_keep_band_labels(convert):
    raster = convert(make_raster([1, 2, 3, 4]))
    statistics = fastgd.ClassStatistics(raster, LABELS)
    assert_same_scores(LDA().fit_statistics(statistics + statistics), raster.isel(band=ORDER), raster)
    with pytest.raises(ValueError, match="one band order"):
        statistics + fastgd.ClassStatistics(raster.isel(band=ORDER), LABELS)


@for_each_backend
def test_contributions_follow_the_band_order_of_the_query(convert):
    raster = make_raster()
    detector = fastgd.MahalanobisDetector().fit(raster)
    expected = detector.contributions(raster).isel(band=ORDER)
    xr.testing.assert_allclose(detector.contributions(convert(raster.isel(band=ORDER))), expected)
    actual = detector.contributions(convert(raster.isel(band=ORDER).to_dataset("band")))
    xr.testing.assert_allclose(actual.rename(variable="band"), expected)


@for_each_backend
def test_rejecting_classifier_aligns_bands(convert):
    model = fastgd.RejectingClassifier(QDA(), 0.1, unknown=-1, cv=3).fit(make_packed([1, 2, 3, 4]), LABELS)
    raster = make_raster([1, 2, 3, 4])
    xr.testing.assert_equal(model.predict(convert(raster.isel(band=ORDER))), model.predict(raster))
    assert model.score(convert(raster.isel(band=ORDER).to_dataset("band")), LABELS) == model.score(ROWS, Y)


@for_each_backend
@pytest.mark.parametrize("as_dataset", [False, True])
def test_pipeline_selects_and_projects_bands(convert, as_dataset):
    scales = np.array([1.0, 2.0, 4.0, 8.0])
    raster = make_raster(rows=ROWS / scales, scales=tuple(scales))
    raster = convert(raster.to_dataset("band") if as_dataset else raster)
    pipeline = make_pipeline(fastgd.StepwiseSelector(2), LDA(), QDA())
    expected = pipeline.fit(ROWS, Y).predict_proba(ROWS)
    assert_allclose(flatten_pixels(pipeline.fit(raster, LABELS).predict_proba(raster)), expected, atol=1e-9)
    assert_allclose(pipeline.predict_proba(ROWS), expected, atol=1e-9)


@pytest.mark.parametrize(
    "dimensions",
    [("variable", "y", "x"), ("time", "lat", "lon"), ("nm", "Latitude", "Longitude"), ("nm", "row", "col")],
)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_spatial_dimension_is_never_the_feature_dimension(dimensions, axes):
    raster = xr.DataArray(make_raster().values, dims=dimensions).transpose(*(dimensions[axis] for axis in axes))
    assert_allclose(fastgd.MahalanobisDetector().fit(raster).location_, ROWS.mean(axis=0))


def test_spatial_dimensions_are_recognized_by_cf_attributes_and_when_stacked():
    raster = make_raster().rename(band="nm", y="j", x="i")
    raster.j.attrs["axis"] = "Y"
    raster.i.attrs["standard_name"] = "projection_x_coordinate"
    for X in (raster, make_raster().rename(band="nm").stack(pixel=("y", "x"))):
        assert_allclose(fastgd.MahalanobisDetector().fit(X).location_, ROWS.mean(axis=0))


def test_single_band_image_has_one_feature():
    image = make_raster().sel(band="blue")
    assert_allclose(QDA().fit(image, LABELS).means_, QDA().fit(ROWS[:, :1], Y).means_)


def test_ambiguous_feature_dimension_raises():
    with pytest.raises(ValueError, match=r"any of \['time', 'nm'\]"):
        fastgd.MahalanobisDetector().fit(make_raster().rename(band="nm").expand_dims(time=2))


@for_each_backend
def test_dataset_variables_have_their_own_attributes_and_dimension_order(convert):
    dataset = make_raster().to_dataset("band")
    dataset["green"] = make_packed(_FillValue=0).sel(band="green", drop=True).T
    dataset["green"][3, 0] = 0
    dataset["red"] = dataset["red"].astype(np.float32)
    dataset["sun_angle"] = 40.0
    dataset["x_bounds"] = ("x", "vertex"), np.zeros((15, 2))
    dataset.x.attrs["bounds"] = "x_bounds"
    model = QDA().fit(convert(dataset), xr.DataArray(LABELS, GRID).T.to_dataset(name="label"))
    is_valid = np.arange(180) != 3
    assert_allclose(model.means_, QDA().fit(ROWS[is_valid], Y[is_valid]).means_, atol=1e-3)
    assert_array_equal(flatten_pixels(model.predict(convert(dataset)).notnull()), is_valid)


def test_dataset_broadcasts_static_variables_and_mixes_backends():
    dataset = make_raster().to_dataset("band")
    dataset["blue"] = dataset["blue"].expand_dims(time=2).chunk(time=1)
    model = QDA().fit(ROWS, Y)
    assert_array_equal(flatten_pixels(model.predict(dataset).isel(time=1)), model.predict(ROWS))
    with pytest.raises(ValueError, match="'profile' has dimensions"):
        model.predict(dataset.assign(profile=("depth", [1.0, 2.0])))


def test_dataset_with_one_multiband_variable_uses_its_bands():
    raster = make_raster([1, 2, 3, 4])
    assert_same_scores(QDA().fit(raster, LABELS), raster.isel(band=ORDER).to_dataset(name="band_data"), raster)


@for_each_backend
def test_weight_raster_is_decoded_and_its_nodata_is_skipped(convert):
    stored = (np.arange(180) % 5).reshape(12, 15)
    weights = xr.DataArray(stored, GRID, attrs={"scale_factor": 0.5, "_FillValue": 4}).T
    labels = xr.DataArray(LABELS, GRID, attrs={"scale_factor": 0.001})
    expected_weights = np.where(stored == 4, 0, stored / 2).ravel()
    expected = QDA().fit(ROWS, Y, expected_weights)
    model = QDA().fit(convert(make_raster()), convert(labels), convert(weights))
    assert_allclose(model.statistics_.counts, expected.statistics_.counts)
    assert_allclose(model.score(convert(make_raster()), labels, weights), expected.score(ROWS, Y, expected_weights))


@for_each_backend
def test_report_uses_the_labeled_pixels(convert):
    labels = xr.DataArray(np.where(np.arange(15) < 3, 255, LABELS), GRID, attrs={"_FillValue": 255})
    raster = make_raster(nodata="-9999")
    raster[1, 5, 5] = -9999
    is_used = ((labels != 255) & (raster[1] != -9999)).values.ravel()
    expected = fastgd.report(LDA(), pd.DataFrame(ROWS[is_used], columns=NAMES), Y[is_used])
    assert repr(fastgd.report(LDA().fit(raster, labels), convert(raster.sortby("band")), labels)) == repr(expected)


def test_displays_accept_rasters():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    from fastgd import plot

    dataset = make_packed().sortby("band").to_dataset("band")
    model = LDA().fit(make_raster(), LABELS)
    actual = plot.ProjectionDisplay.from_estimator(model, dataset, LABELS, loadings=True)
    assert_allclose(actual.data.xy, plot.ProjectionDisplay.from_estimator(model, ROWS, Y).data.xy, atol=0.01)
    regions = plot.DecisionRegionDisplay.from_estimator(
        model, dataset, LABELS, features=("red", "blue"), grid_resolution=20
    )
    assert regions.feature_names == ["red", "blue"]
    assert plot.FeatureHistogramDisplay.from_data(dataset, LABELS).feature_names == sorted(NAMES)
    assert (
        plot.DistanceQuantileDisplay.from_estimator(fastgd.MahalanobisDetector().fit(dataset), dataset).sample_count
        == 180
    )
    pyplot.close("all")


def test_mne_batches_scoring(monkeypatch):
    decoding = pytest.importorskip("mne.decoding")
    epochs = np.stack([ROWS, ROWS[:, ::-1]], axis=-1)
    generalizing = decoding.GeneralizingEstimator(LDA(), verbose=False).fit(epochs, Y)
    expected = [[model.score(epochs[..., time], Y) for time in range(2)] for model in generalizing.estimators_]
    monkeypatch.setattr(
        "fastgd.estimators.classifier.compute_accuracy", lambda *_: pytest.fail("score was called for each time")
    )
    assert LDA.score.__qualname__ == ClassifierMixin.score.__qualname__
    assert_allclose(generalizing.score(epochs, Y), expected)
