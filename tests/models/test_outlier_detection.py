"""Rows that a detector must flag: gross values, violations of constraints, and no-data sentinels."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import MahalanobisDetector as Detector
from fastgd import PerPosition

THRESHOLDS = pytest.mark.parametrize("threshold", ["auto", "gaussian"])


def draw_rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(50, 5, shape)


def append_constraints(X):
    return np.concatenate([X, X[:, :1] + 0.3 * X[:, 1:2], np.full_like(X[:, :1], 0.1)], axis=1)


@pytest.mark.parametrize(("row_count", "outlier_count"), [(15, 1), (100, 1), (150, 2), (500, 10), (20_000, 400)])
def test_fit_predict_flags_every_gross_outlier(row_count, outlier_count):
    X = draw_rows(row_count, 5)
    X[:outlier_count] += 200 * np.eye(5)[np.arange(outlier_count) % 5]
    labels = Detector().fit_predict(X)
    assert (labels[:outlier_count] == -1).all()
    assert np.mean(labels[outlier_count:] == -1) < 0.025


def test_rare_category_is_not_gross_outlier():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(8000, 2)), rng.random(8000) < 0.025])
    assert np.mean(Detector().fit(X[:4000]).predict(X[4000:]) == -1) < 0.02


@pytest.mark.parametrize("row_count", [30, 100])
@pytest.mark.parametrize(
    "wrap", [np.asarray, np.ma.asarray, lambda X: da.from_array(X, 17), lambda X: xr.DataArray(X, dims=("x", "band"))]
)
def test_gross_value_in_wide_data_is_flagged(row_count, wrap):
    X = draw_rows(row_count, 400)
    X[3, 100] = 900
    model = Detector()
    labels = np.asarray(model.fit_predict(wrap(X)))
    assert labels[3] == -1
    assert np.count_nonzero(labels == -1) <= 2
    assert_array_equal(labels == -1, np.asarray(model.p_values(wrap(X), training=True)) < 0.01)


@THRESHOLDS
@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("total_weight", [1e-9, 1, 3])
def test_outlier_is_flagged_under_fractional_weights(threshold, robust, total_weight):
    weights = np.random.default_rng(0).dirichlet(np.full(500, 5.0)) * total_weight
    model = Detector(robust=robust, threshold=threshold).fit(draw_rows(500, 5), sample_weight=weights)
    assert model.predict([[50] * 5, [80] * 5]).tolist() == [1, -1]


@THRESHOLDS
@pytest.mark.parametrize("training_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("query_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("positions", [(), (3,)])
def test_constraint_violation_is_flagged_but_rounding_is_not(
    threshold, training_dtype, query_dtype, positions, tmp_path
):
    model = Detector(threshold=threshold)
    model = PerPosition(model) if positions else model
    model.fit(append_constraints(draw_rows(1000, 4, *positions).astype(training_dtype)))
    fastgd.save(model, tmp_path / "model.npz")
    queries = append_constraints(draw_rows(2000, 4, *positions, seed=1).astype(query_dtype))
    for fitted in (model, fastgd.load(tmp_path / "model.npz")):
        assert np.mean(fitted.predict(queries) == -1) < 0.025
        for column in (4, 5):
            violating = queries.copy()
            violating[:, column] += 0.1
            assert (fitted.predict(violating) == -1).all()


def test_constraints_that_ordinary_rows_violate_are_not_enforced():
    rng = np.random.default_rng(0)
    categories = np.minimum(rng.zipf(1.7, 4000), 200) - 1
    X = np.hstack([rng.normal(size=(4000, 3)), np.eye(200)[categories]])
    model = Detector().fit(X[:1000])
    assert np.mean(model.predict(X[1000:]) == -1) < 0.025
    assert (model.predict(X[1000:] + 60 * np.eye(203)[0]) == -1).all()


def fit_stream(model, X):
    for batch in np.split(X, [1, 2, 3, 40, 41]):
        model.partial_fit(batch)
    return model


@THRESHOLDS
@pytest.mark.parametrize("positions", [(), (2,)])
@pytest.mark.parametrize("sentinel", [-9999, 9999, -3.4028235e38])
@pytest.mark.parametrize("sentinel_count", [1, 40])
@pytest.mark.parametrize(
    "fit", [lambda model, X: model.fit(X), lambda model, X: model.fit(da.from_array(X, 40)), fit_stream]
)
def test_sentinel_rows_are_flagged_and_ignored(threshold, positions, sentinel, sentinel_count, fit):
    X = draw_rows(400, 3, *positions)
    X[:sentinel_count, 1] = sentinel
    X[200, 2] = sentinel
    is_valid = (sentinel != X).reshape(400, -1).all(axis=1)
    expected, model = (Detector(threshold=threshold) for _ in range(2))
    if positions:
        expected = PerPosition(expected)
        model = PerPosition(model)
    assert (fit(model, X).predict(X[~is_valid]) == -1).all()
    assert_allclose(model.decision_function(X[is_valid]), expected.fit(X[is_valid]).decision_function(X[is_valid]))


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_fit_predict_flags_lowest_value_of_dtype(robust, dtype):
    X = draw_rows(300, 3).astype(dtype)
    X[:20, 1] = (np.iinfo if dtype is np.int16 else np.finfo)(dtype).min
    model = Detector(robust=robust)
    assert (model.fit_predict(X)[:20] == -1).all()
    assert (model.p_values(X)[:20] < 1e-6).all()
    assert_allclose(model.location_, 50, atol=2)


def test_nodata_none_fits_sentinels():
    X = draw_rows(300, 3)
    X[:20, 1] = -9999
    assert_allclose(Detector(nodata=None).fit(X).location_, X.mean(axis=0))
