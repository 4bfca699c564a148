"""`AutoDiscriminantAnalysis`. Its encoding and bases are tested in tests/models/test_table_*.py."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss
from sklearn.utils import estimator_checks

from benchmarks.tables import load_table
from fastgd.estimators.auto import AutoDiscriminantAnalysis as Auto
from fastgd.models.ensemble import fitting
from tests import ensemble_reference
from tests.table_samples import CONTAINERS, make_mixed_table

FRAME, LABELS = make_mixed_table(120)
FRAME_QUERIES, QUERY_LABELS = make_mixed_table(200, seed=1)
X, Y = make_moons(150, noise=0.2, random_state=0)
QUERIES = make_moons(60, noise=0.3, random_state=1)[0]
METHODS = ("predict", "predict_proba", "decision_function")


@pytest.fixture(scope="module")
def frame_model():
    return Auto().fit(FRAME, LABELS)


@pytest.fixture(scope="module")
def array_model():
    return Auto().fit(X, Y)


def test_posteriors_match_reference(frame_model):
    expected = ensemble_reference.compute_posteriors(frame_model._ensemble, FRAME_QUERIES)
    assert frame_model.estimator_names_ == ["linear", "spline", "radial"]
    assert len(frame_model.estimators_) == len(frame_model.weights_) == 3
    assert frame_model.weights_.sum() == pytest.approx(1)
    assert_allclose(frame_model.predict_proba(FRAME_QUERIES), expected, atol=1e-4)
    assert_allclose(frame_model.predict_log_proba(FRAME_QUERIES), np.log(expected), atol=1e-3)
    assert_array_equal(frame_model.predict(FRAME_QUERIES), expected.argmax(axis=1))
    assert_array_equal(frame_model.predict_top_k(FRAME_QUERIES, 2), (-expected).argsort(axis=1)[:, :2])
    assert frame_model.score(FRAME_QUERIES, QUERY_LABELS) > 0.7


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("container", ["polars", "arrow", "object-array", "lists"])
def test_containers_give_equal_predictions(frame_model, container):
    actual = frame_model.predict_proba(CONTAINERS[container](FRAME_QUERIES))
    assert_array_equal(actual, frame_model.predict_proba(FRAME_QUERIES))


def test_row_order_and_thread_count_do_not_matter(frame_model):
    actual = Auto(n_jobs=1).fit(FRAME[::-1], LABELS[::-1]).predict_proba(FRAME_QUERIES)
    assert_allclose(actual, frame_model.predict_proba(FRAME_QUERIES), atol=1e-5)
    many_queries = pd.concat([FRAME_QUERIES] * 20)
    model = pickle.loads(pickle.dumps(frame_model)).set_params(n_jobs=2)
    assert_array_equal(model.predict_proba(many_queries)[-200:], frame_model.predict_proba(FRAME_QUERIES))


def test_integer_weights_equal_repeated_rows():
    counts = np.arange(120) % 4
    weighted = Auto().fit(FRAME, LABELS, counts)
    repeated = Auto().fit(FRAME.loc[FRAME.index.repeat(counts)], LABELS.repeat(counts))
    assert_allclose(weighted.predict_proba(FRAME_QUERIES), repeated.predict_proba(FRAME_QUERIES), atol=1e-5)


def test_priors_and_cost_follow_bayes_rule(array_model):
    cost = np.array([[0, 1], [30, 0]])
    model = Auto(priors={0: 0.9, 1: 0.1}, cost=cost).fit(X, Y)
    expected = array_model.predict_proba(QUERIES) * [0.9, 0.1]
    expected /= expected.sum(axis=1, keepdims=True)
    assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-12)
    assert_array_equal(model.predict(QUERIES), (expected @ cost).argmin(axis=1))
    assert_allclose(array_model.with_priors([0.9, 0.1]).predict_proba(QUERIES), expected, atol=1e-12)
    assert_array_equal(array_model.with_priors([0, 1]).predict_proba(QUERIES), [[0, 1]] * 60)


def test_groups_prevent_memorization_of_near_duplicates():
    rng = np.random.default_rng(0)
    groups = np.arange(50).repeat(3)
    rows = rng.standard_normal((50, 4))[groups] + 0.01 * rng.standard_normal((150, 4))
    queries = rng.standard_normal((200, 4))
    leaky = Auto().fit(rows, groups % 2).predict_proba(queries)
    grouped = Auto().fit(rows, groups % 2, groups=groups).predict_proba(queries)
    assert log_loss(np.arange(200) % 2, grouped) < 0.75 < log_loss(np.arange(200) % 2, leaky)


@pytest.mark.parametrize("column", [np.ones(40), [f"id{index}" for index in range(40)], np.arange(40) // 20])
def test_uninformative_column_gives_class_frequencies(column):
    table = pd.DataFrame({"column": column})
    model = Auto().fit(table, np.arange(40) % 4 == 0)
    assert_allclose(model.predict_proba(table), [[0.75, 0.25]] * 40, atol=0.02)


@pytest.mark.parametrize("class_sizes", [(2, 1), (2, 2), (20, 1), (20, 20, 1, 2)])
def test_tiny_classes_get_finite_posteriors(class_sizes):
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    rows = np.random.default_rng(0).standard_normal((len(labels), 2)) + 20 * labels[:, None]
    probabilities = Auto().fit(rows, labels).predict_proba(rows)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert np.mean(probabilities.argmax(axis=1) == labels) > 0.6


def test_wide_table_skips_the_spline_basis():
    labels = np.arange(30) % 2
    rows = np.random.default_rng(0).standard_normal((30, 300)) + labels[:, None]
    model = Auto().fit(rows[:20], labels[:20])
    assert model.estimator_names_ == ["linear", "mixture"]
    assert model.score(rows[20:], labels[20:]) == 1


@pytest.mark.slow
def test_mixture_is_fitted_to_many_multimodal_classes(load_dataset):
    rows, labels, test_rows, test_labels = load_dataset("letter")
    model = Auto().fit(rows[:4000], labels[:4000])
    assert "mixture" in model.estimator_names_
    assert model.score(test_rows, test_labels) > 0.92


def test_spline_member_streams_the_rows_beyond_its_sample(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_SPLINE_ELEMENT_COUNT", 1)
    monkeypatch.setattr(fitting, "VALIDATION_PREFIX_SIZE", 80)
    model = Auto().fit(FRAME, LABELS)
    spline = model.estimators_[model.estimator_names_.index("spline")]
    assert_array_equal(spline.statistics_.counts, np.bincount(LABELS))


def test_failed_fit_leaves_the_model_unchanged(array_model):
    expected = array_model.predict_proba(QUERIES)
    with pytest.raises(ValueError, match="1 class"):
        array_model.fit(X, np.zeros(150))
    assert_array_equal(array_model.predict_proba(QUERIES), expected)


def test_progress_bar_counts_the_members(capsys):
    Auto(verbose=True).fit(X[:30], Y[:30])
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
def test_masked_images_and_dask_arrays_match_arrays(array_model, method):
    predict = getattr(array_model, method)
    expected = predict(QUERIES)
    image = np.ma.masked_where(np.arange(120).reshape(6, 10, 2) == 7, QUERIES.reshape(6, 10, 2))
    for actual in (predict(image), predict(da.from_array(image, (4, 5, 1))).compute()):
        assert actual.shape == (6, 10, *expected.shape[1:])
        assert actual.mask.reshape(60, -1).all(axis=1).nonzero()[0].tolist() == [3]
        assert_array_equal(np.delete(actual.data.reshape(expected.shape), 3, 0), np.delete(expected, 3, 0))


def test_rasters_are_fitted_and_matched_by_band(array_model):
    def build_raster(rows):
        return xr.DataArray(rows.T.reshape(2, -1, 10), {"band": ["red", "nir"]}, ("band", "y", "x"))

    model = Auto().fit(build_raster(X), Y.reshape(-1, 10))
    reordered = build_raster(QUERIES).sel(band=["nir", "red"])
    for raster in (reordered, reordered.chunk(y=2)):
        actual = model.predict_proba(raster).transpose("y", "x", "class").to_numpy()
        assert_allclose(actual.reshape(60, 2), array_model.predict_proba(QUERIES), atol=1e-12)


def test_float32_rows_give_float32_posteriors(array_model):
    actual = array_model.predict_proba(QUERIES.astype(np.float32))
    assert actual.dtype == np.float32
    assert_allclose(actual, array_model.predict_proba(QUERIES), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_gpu_arrays_match_arrays(array_model, method):
    from tests.backends.device import DEVICE, torch

    rows = np.where(np.arange(120).reshape(60, 2) == 7, np.nan, QUERIES)
    actual = getattr(array_model, method)(torch.tensor(rows, device=DEVICE))
    assert actual.device.type == DEVICE
    assert_allclose(actual.cpu().numpy(), getattr(array_model, method)(rows), atol=1e-12)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([Auto()])
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_column_names_are_checked():
    estimator_checks.check_dataframe_column_names_consistency("AutoDiscriminantAnalysis", Auto())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_accuracy", "max_loss"), [("credit", 0.79, 0.434), ("tic-tac-toe", 0.97, 0.08), ("ring", 0.972, 0.07)]
)
def test_public_tables_are_classified_as_well_as_by_boosting(data_directory, name, min_accuracy, max_loss):
    rows, labels, test_rows, test_labels = load_table(data_directory, name)
    model = Auto().fit(rows, labels)
    assert model.score(test_rows, test_labels) > min_accuracy
    assert log_loss(test_labels, model.predict_proba(test_rows)) < max_loss


def test_lazy_frame_is_rejected_in_prediction():
    X = pl.DataFrame({"size": range(20)})
    model = Auto().fit(X, np.arange(20) > 9)
    with pytest.raises(TypeError, match=r"Pass X\.collect\(\)"):
        model.predict(X.lazy())
