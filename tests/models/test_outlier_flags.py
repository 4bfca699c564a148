"""Rows whose plain distance does not expose them: near sentinels, violations beside rare categories, masked values."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from benchmarks import datasets
from fastgd import MahalanobisDetector as Detector
from fastgd import PerPosition

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")  # one-hot and wide data are singular


def fit_stream(model, X):
    for batch in np.split(X, [1, 2, 3, 40, 100, 101]):
        model.partial_fit(batch)
    return model


def fit_and_continue(model, X):
    return model.fit(X[:-5]).partial_fit(X[-5:])


def copy_by_file(model, path, **options):
    fastgd.save(model, path / "model.npz", **options)
    return fastgd.load(path / "model.npz")


FITS = pytest.mark.parametrize(
    "fit",
    [lambda model, X: model.fit(X), lambda model, X: model.fit(da.from_array(X, 400)), fit_stream, fit_and_continue],
    ids=["fit", "dask", "stream", "continued"],
)


def draw_near_sentinels(*positions):
    """Return rows in which -999 is within two standard deviations of the mean, and the mask of those that hold it."""
    X = np.random.default_rng(0).uniform(0, 20_000, (600, 3, *positions))
    X[::100, 1] = -999
    return X, np.arange(600) % 100 == 0


@FITS
@pytest.mark.parametrize("positions", [(), (2,)])
def test_near_sentinel_is_flagged_and_other_scores_are_unchanged(fit, positions, tmp_path):
    X, is_nodata = draw_near_sentinels(*positions)
    model = fit(PerPosition(Detector()) if positions else Detector(), X)
    copies = copy_by_file(model, tmp_path), copy_by_file(model, tmp_path, statistics=False)
    for fitted in (model, pickle.loads(pickle.dumps(model)), *copies):
        assert (fitted.predict(X[is_nodata]) == -1).all()
        assert (fitted.predict(X[is_nodata].astype(np.float32)) == -1).all()
        assert (fitted.p_values(X[is_nodata]) < 1e-6).all()
        assert (fitted.mahalanobis(X[is_nodata]) < 20).all()
        assert_array_equal(fitted.decision_function(X) < 0, fitted.predict(X) == -1)
        assert_allclose(fitted.score_samples(X[~is_nodata]), -fitted.mahalanobis(X[~is_nodata]))


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"threshold": "gaussian"}])
def test_fit_predict_flags_near_sentinels(options):
    X, is_nodata = draw_near_sentinels()
    X[50, 1] = -9999
    labels = Detector(**options).fit_predict(X)
    assert (labels[is_nodata] == -1).all()
    assert labels[50] == -1
    assert np.mean(labels[~is_nodata] == -1) < 0.025


def test_sentinel_is_flagged_only_at_its_position():
    X, is_nodata = draw_near_sentinels(2)
    X[is_nodata, 1, 1] = 10_000
    model = PerPosition(Detector()).fit(X)
    assert (model.score_samples(X[is_nodata]) < -1e6).tolist() == [[True, False]] * 6
    assert (model[0].predict(X[is_nodata, :, 0]) == -1).all()


def test_stream_forgets_sentinel_that_later_values_exceed():
    X, _ = draw_near_sentinels()
    model = Detector().partial_fit(X).partial_fit(np.random.default_rng(1).uniform(-20_000, 20_000, (600, 3)))
    assert model.predict([[5000, -1500, 5000]]).tolist() == [1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:float32 has insufficient precision")
@pytest.mark.parametrize("positions", [(), (2,)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_onnx_graph_flags_near_sentinels(positions, dtype):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, is_nodata = draw_near_sentinels(*positions)
    X = X.astype(dtype)
    model = (PerPosition(Detector()) if positions else Detector()).fit(X)
    labels, scores = onnxruntime.InferenceSession(fastgd.to_onnx(model).SerializeToString()).run(None, {"X": X})
    assert (labels[is_nodata] == -1).all()
    assert_allclose(scores, model.decision_function(X), rtol=1e-2, atol=1e-3)


def draw_rare_categories():
    """Return training rows, new rows, and new rows that violate a dependency beside a long-tailed one-hot variable."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3000, 3))
    categories = np.minimum(rng.zipf(1.5, 3000), 90) - 1
    X = np.column_stack([values[:, 0] + values[:, 1], values, np.eye(90)[categories]])
    return X[:1000], X[1000:], X[1000:] + 0.1 * np.eye(94)[0]


@FITS
def test_dependency_is_enforced_beside_rare_categories(fit, tmp_path):
    X, new_rows, violating = draw_rare_categories()
    model = fit(Detector(), X)
    has_seen_category = new_rows[:, 4:] @ X[:, 4:].any(axis=0) > 0
    for fitted in (model, copy_by_file(model, tmp_path)):
        assert np.mean(fitted.predict(new_rows[has_seen_category]) == -1) < 0.025
        assert (fitted.predict(violating) == -1).all()
    assert_allclose(model.contributions(violating[:5]).sum(axis=1), model.mahalanobis(violating[:5]), rtol=1e-6)


def test_robust_fit_enforces_dependency_beside_rare_categories():
    X, _, violating = draw_rare_categories()
    assert (Detector(robust=True).fit(X).predict(violating) == -1).all()


def test_position_enforces_dependency_beside_rare_categories(tmp_path):
    X, _, violating = draw_rare_categories()
    model = copy_by_file(PerPosition(Detector()).fit(X[:, :, None]), tmp_path)
    assert (model.predict(violating[:, :, None]) == -1).all()
    assert_allclose(model[0].mahalanobis(violating), model.mahalanobis(violating[:, :, None])[:, 0], rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 400), (100, 400), (100, 45)])
@pytest.mark.parametrize("values", [(500, 500), (500, 300), (500, -200), (500, 400, 300)])
def test_gross_values_in_one_column_do_not_mask_each_other(shape, values):
    X = np.random.default_rng(0).normal(size=shape)
    X[: len(values), 40] = values
    labels = Detector().fit_predict(X)
    assert (labels[: len(values)] == -1).all()
    assert np.count_nonzero(labels[len(values) :] == -1) <= 2


def test_far_tail_of_gaussian_rows_has_gaussian_shape():
    X = np.random.default_rng(0).standard_normal((12, 5))
    X[0, 0] = 1000
    assert Detector().fit(X).p_values(X, training=True)[0] < 1e-10


def test_far_tail_of_heavy_tailed_rows_stays_a_power_law():
    rows = np.random.default_rng(0).standard_t(3, (202_000, 3))
    p_values = Detector().fit(rows[:2000]).p_values(rows[2000:])
    assert np.mean(p_values < 1e-5) < 5e-5


def load_table(data_directory, name, seed):
    """Return the shuffled rows of a public table, with one-hot text columns."""
    frame = pd.read_csv(data_directory / "tables" / f"{name}.csv.gz").dropna().drop(columns="label")
    return np.random.default_rng(seed).permutation(pd.get_dummies(frame).to_numpy(float))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["credit", "lending", "chess", "hpc_jobs"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("robust", [False, True])
def test_dependency_is_enforced_on_real_data(name, seed, robust, data_directory):
    X = load_table(data_directory, name, seed)
    X = np.column_stack([X[:, 1] + X[:, 2], X])
    model = Detector(robust=robust).fit(X[:2000])
    new_rows = X[2000:6000]
    assert 0.002 <= np.mean(model.predict(new_rows) == -1) <= (0.15 if robust else 0.025)
    new_rows[:, 0] += X[:, 0].std()
    assert (model.predict(new_rows) == -1).all()


@pytest.mark.slow
def test_sentinels_are_flagged_on_real_data(data_directory):
    sat = 60.0 * datasets.load_dataset(data_directory, "sat").X[:3000]
    sat[::100] = -999
    credit = load_table(data_directory, "credit", 0)
    credit[::100, credit.std(axis=0).argmax()] = -9999
    for X in (sat, credit):
        model = Detector()
        assert (model.fit_predict(X)[::100] == -1).all()
        assert (model.predict(X[::100]) == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("values", [(500, 500), (500, 300), (500, -200)])
def test_gross_values_are_flagged_on_real_wide_data(values, data_directory):
    with np.load(data_directory / "wide" / "khan_srbct.npz") as file:
        X = file["X_train"].astype(float)
    X[[3, 9], 40] = values
    assert Detector().fit_predict(X)[[3, 9]].tolist() == [-1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [290, 300, 320, 350])
def test_alarm_rate_is_bounded_with_as_many_one_hot_columns_as_rows(row_count, data_directory):
    X = load_table(data_directory, "splice", 1)
    assert 0.002 <= np.mean(Detector().fit(X[:row_count]).predict(X[1000:]) == -1) <= 0.025
