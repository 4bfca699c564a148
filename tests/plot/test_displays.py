"""The displays of `fastgd.plot`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.plot import DecisionRegionDisplay, FeatureHistogramDisplay, ProjectionDisplay, SearchDisplay
from tests import reference
from tests.samples import DISCRIMINANT_CLASSIFIERS, LDA, QDA, RDACV, Fisher, make_blobs, parametrize_estimators


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def collect_texts(figure):
    figure.canvas.draw()
    return {text.get_text(): text for text in figure.findobj(Text)}


@pytest.mark.parametrize("class_count", [3, pytest.param(26, marks=pytest.mark.slow)])
def test_names_are_not_parsed_as_math_text(class_count):
    X, y, _ = make_blobs((12,) * class_count, 2)
    labels = np.array(["$\\bad{$", "_hidden", *(f"${k}-${k + 1}" for k in range(class_count - 2))])
    frame = pd.DataFrame(X, columns=["$\\oops$ a", "b"])
    y = labels[y]
    lda = LDA().set_output(transform="pandas").fit(frame, y)
    for display, columns in [
        (ProjectionDisplay.from_estimator(lda, frame, y), []),
        (ProjectionDisplay.from_estimator(lda, frame, y, n_components=1), []),
        (FeatureHistogramDisplay.from_data(frame, y), frame.columns),
        (DecisionRegionDisplay.from_estimator(lda, frame, y), frame.columns),
    ]:
        text_artists = collect_texts(display.figure_)
        assert not any(text_artists[name].get_parse_math() for name in [*labels, *columns])


def test_projection_draws_transform_on_given_axes():
    X, y, _ = make_blobs()
    model = LDA().fit(X, y)
    _, ax = plt.subplots()
    display = ProjectionDisplay.from_estimator(model, X, y, ax=ax, marker="s")
    assert display.ax_ is ax
    assert_allclose(np.sort(display.artists_[0].get_offsets(), axis=0), np.sort(model.transform(X), axis=0))
    assert len(ProjectionDisplay.from_estimator(Fisher().fit(X, y > 0), X, y > 0).artists_) == 2


def test_subsampling_retains_rare_class():
    X, y, _ = make_blobs((600_000, 400_000, 10), 2)
    points = DecisionRegionDisplay.from_estimator(QDA().fit(X, y), X, y).points
    assert np.bincount(points.codes).tolist() == [3000, 2000, 10]


def test_histograms_match_class_densities():
    X, y, _ = make_blobs()
    figure, (left, _) = plt.subplots(1, 2)
    display = FeatureHistogramDisplay.from_data(X, y, features=[2, "x0"], bins=30, ax=left)
    assert (display.figure_, [ax.get_xlabel() for ax in display.axes_]) == (figure, ["x2", "x0"])
    edges, densities = display.histograms[0]
    assert_allclose(densities[1], np.histogram(X[y == 1, 2], edges + np.linspace(-1e-12, 1e-12, 31), density=True)[0])


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_regions_match_predict(make):
    X, y, _ = make_blobs()
    display = DecisionRegionDisplay.from_estimator(make(), X, y, features=(3, 1), grid_resolution=10)
    codes, (left, right, bottom, top) = display.regions
    corner = [left + 0.95 * (right - left), bottom + 0.05 * (top - bottom)]
    assert_array_equal(codes[0, -1], make().fit(X[:, [3, 1]], y).predict([corner]))
    assert len(display.ellipses_) == 3


def test_ellipses_have_requested_coverage():
    X, y, _ = make_blobs(d=2)
    X *= [1e3, 0.1]
    display = DecisionRegionDisplay.from_estimator(QDA().fit(X, y), X, y, coverage=0.5)
    _, means, covariances, _ = reference.compute_class_moments(X, y)
    for k, ellipse in enumerate(display.ellipses_):
        boundary = ellipse.get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]])
        assert_allclose(reference.compute_distances(boundary, means, covariances)[:, k], 2 * np.log(2), rtol=1e-6)


def test_search_display_draws_one_line_per_pooling_and_target():
    search = RDACV((0, 1), (0.5, 0, 0.1)).fit(*make_blobs()[:2])
    lines = SearchDisplay.from_estimator(search).lines_
    assert [line.get_xdata().tolist() for line in lines] == [[0, 0.1, 0.5]] * 4
    assert max(line.get_ydata().max() for line in lines) == pytest.approx(search.best_score_)


def test_displays_raise_on_invalid_features_and_components():
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match="two features"):
        DecisionRegionDisplay.from_estimator(QDA().fit(X, y), X, y)
    with pytest.raises(ValueError, match="no feature 'z'"):
        FeatureHistogramDisplay.from_data(X, y, features=["z"])
    with pytest.raises(ValueError, match="at most 2"):
        ProjectionDisplay.from_estimator(LDA().fit(X, y), X, y, n_components=3)


def test_classes_have_distinct_markers_and_hatches():
    X, y, _ = make_blobs()
    display = ProjectionDisplay.from_estimator(LDA().fit(X, y), X, y)
    markers = [path.vertices.tobytes() for path in display.artists_[0].get_paths()]
    assert len(set(markers)) == len(set(zip(markers, display.data.codes, strict=True))) == 3
    assert len({handle.get_marker() for handle in display.ax_.get_legend().legend_handles}) == 3
    assert len({patch.get_hatch() for patch in FeatureHistogramDisplay.from_data(X, y).artists_[0]}) == 3


def test_projection_centroids_and_ellipses_match_sample_moments():
    X, y, _ = make_blobs()
    model = LDA().fit(X, y)
    display = ProjectionDisplay.from_estimator(model, X, y, coverage=0.5)
    _, means, covariances, _ = reference.compute_class_moments(model.transform(X), y, ddof=1)
    assert_allclose(display.centroids_.get_offsets(), means)
    assert len(display.ellipses_) == 3
    for k, ellipse in enumerate(display.ellipses_):
        boundary = ellipse.get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]])
        assert_allclose(reference.compute_distances(boundary, means, covariances)[:, k], 2 * np.log(2))
    no_overlays = ProjectionDisplay.from_estimator(model, X, y, centroids=False, ellipses=False)
    assert (no_overlays.centroids_, no_overlays.ellipses_, no_overlays.arrows_, no_overlays.surface_) == (
        None,
        [],
        [],
        None,
    )


@pytest.mark.parametrize("make", [LDA, Fisher])
def test_arrows_match_largest_structure_coefficients(make):
    X, y, _ = make_blobs()
    frame = pd.DataFrame(X, columns=["$\\oops$", *"bcd"])
    model = make().fit(frame, y)
    columns = np.hstack([X, model.transform(frame)[:, :2]])
    expected = np.corrcoef((columns - reference.compute_class_moments(columns, y)[1][y]).T)[:4, 4:]
    expected = expected[np.argsort(-np.hypot(*expected.T))[:3]]
    tips = np.array([arrow.xyann for arrow in ProjectionDisplay.from_estimator(model, frame, y, loadings=3).arrows_])
    assert_allclose(tips / np.abs(tips).max(), expected / np.abs(expected).max())
    figure = ProjectionDisplay.from_estimator(model, frame, y, loadings=True).figure_
    assert not collect_texts(figure)["$\\oops$"].get_parse_math()


@pytest.mark.parametrize(("sizes", "cost"), [((30, 24, 36), [[0, 1, 1], [5, 0, 5], [1, 1, 0]]), ((20, 60), None)])
def test_regions_in_discriminant_space_match_predict(sizes, cost):
    X, y, _ = make_blobs(sizes, spread=0.5)
    model = LDA(cost=cost).fit(X, y)
    codes, (left, right, bottom, top) = ProjectionDisplay.from_estimator(model, X, y, regions=True).overlays.regions
    grid_indices = np.random.default_rng(0).integers(len(codes), size=(200, 2))
    scores = ([left, bottom] + (grid_indices + 0.5) / len(codes) * [right - left, top - bottom])[:, : len(sizes) - 1]
    rows = model.xbar_ + scores @ np.linalg.pinv(model.scalings_)
    assert_array_equal(codes[grid_indices[:, 1], grid_indices[:, 0]], model.predict(rows))


def test_bin_count_increases_with_class_size_and_separation():
    def count_bins(size, spread):
        X, y, _ = make_blobs((size, size), 1, spread=spread)
        return FeatureHistogramDisplay.from_data(X, y).histograms[0].densities.shape[1]

    assert 5 <= count_bins(20, 1) < count_bins(2000, 1) < count_bins(2000, 30) <= 200


def test_histograms_of_many_classes_use_one_image_per_panel():
    X, y, _ = make_blobs((5,) * 1000, 2)
    display = FeatureHistogramDisplay.from_data(X, y)
    assert [image.get_array().shape[0] for (image,) in display.artists_] == [1000, 1000]
    assert len(collect_texts(display.figure_)) < 100 and display.figure_.get_figheight() < 12


def test_displays_raise_on_invalid_overlays_and_bins():
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match="two discriminants"):
        ProjectionDisplay.from_estimator(LDA().fit(X, y), X, y, n_components=1, loadings=True)
    with pytest.raises(TypeError, match="regions=True needs"):
        ProjectionDisplay.from_estimator(Fisher().fit(X, y), X, y, regions=True)
    with pytest.raises(ValueError, match="bins must be"):
        FeatureHistogramDisplay.from_data(X, y, bins=0)
