"""`predict_top_k` for every classifier."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests.samples import (
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    MDA,
    PROBABILISTIC_CLASSIFIERS,
    QDA,
    RDA,
    make_blobs,
    parametrize_estimators,
)

NAMES = np.array(["e", "d", "c", "b", "a"])
EXTRA_CLASSIFIERS = {"mixture": lambda: MDA(2), "student": lambda: RDA(0.3, 0.1, df=4, temperature=3)}


def rank_by_score(model, X, k):
    """Return the labels of the k highest values of `decision_function`, (..., k), with ties in class order."""
    return model.classes_[np.argsort(-model.decision_function(X), axis=-1, kind="stable")[..., :k]]


@pytest.fixture(scope="module")
def problem():
    X, y, queries = make_blobs((40,) * 5, queries=60)
    return X, NAMES[y], queries


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS | EXTRA_CLASSIFIERS)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_top_k_follows_decision_function_order(make, dtype, problem):
    model = make().fit(*problem[:2])
    queries = problem[2].astype(dtype)
    for k in (1, 3, 5):
        assert_array_equal(model.predict_top_k(queries, k), rank_by_score(model, queries, k), strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_top_k(queries, 1)[:, 0], model.predict(queries))


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_top_k_supports_two_classes(make):
    X, y, queries = make_blobs((30, 30))
    labels = (model := make().fit(X, y)).predict(queries)
    assert_array_equal(model.predict_top_k(queries, 2), np.c_[labels, 1 - labels])


@parametrize_estimators(PROBABILISTIC_CLASSIFIERS | EXTRA_CLASSIFIERS)
def test_log_probabilities_correspond_to_labels(make, problem):
    model = make().fit(*problem[:2])
    queries = problem[2]
    labels, log_probabilities = model.predict_top_k(queries, 3, return_log_proba=True)
    assert_array_equal(labels, model.predict_top_k(queries, 3))
    assert_allclose(
        log_probabilities, np.take_along_axis(model.predict_log_proba(queries), model.classes_.searchsorted(labels), 1)
    )


def test_order_is_preserved_when_probabilities_underflow():
    model = LDA.from_parameters(100.0 * np.arange(5)[:, None], [[1.0]])
    rows = [[390.0], [140.0]]
    assert (model.predict_proba(rows) == 0).sum() == 8
    assert model.predict_top_k(rows, 5).tolist() == [[4, 3, 2, 1, 0], [1, 2, 0, 3, 4]]


def test_float32_rows_do_not_round_scores_into_ties():
    model = QDA.from_parameters([[1e-5, 0], [0, 0], [2e-5, 0], [0, 1e5]], np.eye(2) * np.ones((4, 1, 1)))
    row = np.array([[1, -1000]], "f4")
    assert np.ptp(model.decision_function(row)[0, :3]) == 0
    assert model.predict_top_k(row, 3).tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("k", [4, 64, 65, 90])
def test_ties_keep_class_order_and_zero_priors_rank_last(k):
    rng = np.random.default_rng(0)
    priors = (np.arange(90) % 7 > 0) / 77
    model = LDA.from_parameters(np.tile(rng.normal(size=(30, 3)), (3, 1)), np.eye(3), priors)
    rows = rng.normal(size=(70, 3))
    assert_array_equal(model.predict_top_k(rows, k), rank_by_score(model, rows, k))


def test_top_k_ignores_cost_matrix(problem):
    X, y, queries = problem
    cost_model = QDA(cost=(1 - np.eye(5)) * [[99], [1], [1], [1], [1]]).fit(X, y)
    assert (cost_model.predict(queries) != QDA().fit(X, y).predict(queries)).any()
    assert_array_equal(cost_model.predict_top_k(queries, 2), QDA().fit(X, y).predict_top_k(queries, 2))


def test_top_k_supports_frames_and_masked_3d_arrays(problem):
    pd = pytest.importorskip("pandas")
    X, y, queries = problem
    model = QDA().fit(X, y)
    expected = rank_by_score(model, queries, 2)
    cube = np.ma.masked_array(queries.reshape(6, 10, 4).copy())
    assert_array_equal(model.predict_top_k(pd.DataFrame(queries), 2), expected)
    cube[2, 3, 1] = np.ma.masked
    labels, log_probabilities = model.predict_top_k(cube, 2, return_log_proba=True)
    assert np.argwhere(labels.mask).tolist() == np.argwhere(log_probabilities.mask).tolist() == [[2, 3, 0], [2, 3, 1]]
    assert_array_equal(labels.compressed(), np.delete(expected, 23, axis=0).ravel())


def test_top_k_supports_dask_arrays_and_rasters(problem):
    da = pytest.importorskip("dask.array")
    xr = pytest.importorskip("xarray")
    model = QDA().fit(*problem[:2])
    cube = problem[2].reshape(6, 10, 4)
    labels, log_probabilities = model.predict_top_k(da.from_array(cube, (4, 3, 2)), 2, return_log_proba=True)
    assert_array_equal(labels.compute(), rank_by_score(model, cube, 2))
    assert_allclose(log_probabilities.compute(), -np.sort(-model.predict_log_proba(cube))[..., :2])
    raster = model.predict_top_k(xr.DataArray(cube, dims=("y", "x", "band")), 2)
    assert raster.dims == ("y", "x", "rank")
    assert_array_equal(raster, rank_by_score(model, cube, 2))


@parametrize_estimators({"qda": QDA, "lda": LDA})
def test_top_k_marginalizes_missing_values(make, problem):
    model = make(missing="marginalize").fit(*problem[:2])
    queries = problem[2].copy()
    queries[::3, 1] = np.nan
    labels, log_probabilities = model.predict_top_k(queries, 3, return_log_proba=True)
    assert_array_equal(labels, rank_by_score(model, queries, 3))
    assert_allclose(log_probabilities, -np.sort(-model.predict_log_proba(queries))[:, :3])
    with pytest.raises(ValueError, match="NaN, in column 1"):
        make().fit(*problem[:2]).predict_top_k(queries, 3)


def test_rejecting_classifier_delegates_top_k(problem):
    model = fastgd.RejectingClassifier(LDA(), 0.1).fit(*problem[:2])
    queries = problem[2]
    assert_array_equal(
        model.predict_top_k(queries, 2, return_log_proba=True)[0], rank_by_score(model.estimator_, queries, 2)
    )


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (6, ValueError), (2.0, TypeError), (True, TypeError)])
def test_invalid_k_raises(k, error, problem):
    with pytest.raises(error, match="k must be"):
        QDA().fit(*problem[:2]).predict_top_k(problem[2], k)


def test_top_k_does_not_allocate_all_scores(measure_peak_bytes):
    rng = np.random.default_rng(0)
    model = LDA.from_parameters(rng.normal(size=(500, 3)), np.eye(3))
    rows = rng.normal(size=(40_000, 3))
    assert measure_peak_bytes(lambda: model.predict_top_k(rows, 3, return_log_proba=True)) < 40_000 * 500 * 8 / 10
