"""The interface of `MahalanobisDetector`, and its Gaussian threshold against reference formulas."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.utils import estimator_checks

import fastgd
from fastgd import MahalanobisDetector as Detector
from fastgd.plot import DistanceQuantileDisplay
from tests import outlier_reference
from tests.samples import append_columns, make_blobs

METHODS = ("predict", "mahalanobis", "score_samples", "decision_function", "p_values", "contributions")
EXPECTED_FAILURE_REASON = "it expects exactly `contamination` of the training rows to be outliers, and not of new rows"


def make_gaussian_rows(n=200, d=4, query_count=25, seed=0):
    X, _, queries = make_blobs((n,), d, query_count, seed=seed)
    return X, queries


def assert_same_outputs(actual, expected, X):
    for method in METHODS:
        assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-9, err_msg=method)


@estimator_checks.parametrize_with_checks(
    [Detector(), Detector(robust=True), Detector(shrinkage=0.2)],
    expected_failed_checks=lambda _: dict.fromkeys(
        ["check_outliers_train", "check_outliers_fit_predict"], EXPECTED_FAILURE_REASON
    ),
)
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_gaussian_threshold_matches_reference():
    X, queries = make_gaussian_rows(query_count=500)
    model = Detector(0.1, threshold="gaussian").fit(X)
    distances = outlier_reference.compute_distances(queries, X)
    p_values = outlier_reference.compute_p_values(queries, X)
    assert_allclose(model.location_, X.mean(axis=0))
    assert_allclose(model.covariance_, np.cov(X.T, bias=True))
    assert_allclose(model.mahalanobis(queries), distances)
    assert_allclose(model.score_samples(queries), -distances)
    assert_allclose(model.decision_function(queries), -distances - model.offset_)
    assert_allclose(model.p_values(queries), p_values)
    assert_array_equal(model.predict(queries), np.where(p_values < 0.1, -1, 1))


def test_training_p_values_match_leave_one_out_refits():
    X, _ = make_gaussian_rows(12, 5)
    X[0, 0] += 1000
    held_out = np.concatenate([outlier_reference.compute_p_values(X[[i]], np.delete(X, i, axis=0)) for i in range(12)])
    model = Detector(0.3, threshold="gaussian")
    assert_array_equal(model.fit_predict(X), np.where(held_out < 0.3, -1, 1))
    assert_allclose(model.p_values(X, training=True), held_out, rtol=1e-6)
    assert held_out[0] < 1e-10 < 0.1 < model.p_values(X)[0]


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize(
    ("n", "d", "options"), [(30, 20, {}), (20, 60, {}), (50, 200, {"shrinkage": 0.2}), (100, 30, {"reg_param": 0.2})]
)
@pytest.mark.parametrize("threshold", ["auto", "gaussian"])
def test_alarm_rate_is_near_contamination_with_regularization(n, d, options, threshold):
    new_rates = []
    training_rates = []
    for seed in range(20):
        X, queries = make_gaussian_rows(n, d, 300, seed)
        model = Detector(0.05, threshold=threshold, **options)
        training_rates.append(np.mean(model.fit_predict(X) < 0))
        new_rates.append(np.mean(model.predict(queries) < 0))
        assert_array_equal(model.predict(queries) < 0, model.p_values(queries) < 0.05)
    assert 0.02 < np.mean(new_rates) < 0.1
    assert 0.01 < np.mean(training_rates) < 0.1


@pytest.mark.parametrize("shape", [(200, 4), (10, 50)])
def test_contributions_sum_to_distance_and_are_scale_invariant(shape):
    X, queries = make_gaussian_rows(*shape)
    X = append_columns(X, X[:, 0], 3.0)
    queries = append_columns(queries, queries[:, 0] + 0.1, 3.0)
    queries[0, 2] += 50
    model = Detector().fit(X)
    scales = np.geomspace(1e-3, 1e3, X.shape[1])
    contributions = model.contributions(queries)
    assert_allclose(contributions.sum(axis=1), model.mahalanobis(queries))
    assert contributions[0].argmax() == 2
    assert_allclose(Detector().fit(X * scales).contributions(queries * scales), contributions, atol=1e-6)


def test_streams_containers_and_files_give_same_model(tmp_path):
    X, queries = make_gaussian_rows()
    expected = Detector().fit(X)
    stream = Detector()
    counts = np.arange(200) % 3
    for batch in np.split(X, [1, 50]):
        stream.partial_fit(batch)
    fastgd.save(expected, tmp_path / "detector.npz")
    for model in (
        stream,
        Detector().fit(X.reshape(10, 20, 4)),
        Detector().fit(da.from_array(X, (30, 2))),
        Detector().fit(da.from_array(X.reshape(10, 20, 4), (3, 7, 2))),
        Detector().fit(np.ma.masked_invalid(np.vstack([X, X[:1] * np.nan]))),
        fastgd.load(tmp_path / "detector.npz"),
        pickle.loads(pickle.dumps(expected)),
    ):
        assert_same_outputs(model, expected, queries)
    assert_same_outputs(Detector().fit(X, sample_weight=counts), Detector().fit(X.repeat(counts, axis=0)), queries)


def test_fit_statistics_uses_gaussian_limit_until_rows_are_added():
    X, queries = make_gaussian_rows()
    model = Detector().fit_statistics(fastgd.ClassStatistics(X, ["any"] * 200))
    assert not model.calibrated_
    assert_same_outputs(model, Detector(threshold="gaussian").fit(X), queries)
    assert model.partial_fit(queries).calibrated_
    assert model.statistics_.counts.tolist() == [225]


def test_methods_accept_images_frames_and_dask_arrays():
    X, queries = make_gaussian_rows(query_count=24)
    model = Detector().fit(X)
    frame = pd.DataFrame(X, columns=list("abcd"))
    for method in METHODS:
        expected = getattr(model, method)(queries)
        lazy = getattr(model, method)(da.from_array(queries.reshape(4, 6, 4), 2))
        assert_allclose(lazy.compute(), expected.reshape(4, 6, *expected.shape[1:]))
    assert_allclose(model.p_values(da.from_array(X, 50), training=True).compute(), model.p_values(X, training=True))
    assert_allclose(Detector().fit(frame).mahalanobis(frame), model.mahalanobis(X))
    estimator_checks.check_dataframe_column_names_consistency("MahalanobisDetector", Detector())


def test_fit_handles_degenerate_samples():
    with pytest.raises(ValueError, match="1 sample"):
        Detector().fit([[1.0, 2.0]])
    with pytest.raises(ValueError, match="one class"):
        Detector().fit_statistics(fastgd.ClassStatistics(*make_blobs()[:2]))
    assert not hasattr(Detector().partial_fit([[1.0, 2.0]]), "offset_")
    assert Detector().fit(np.ones((9, 2))).predict([[1, 1], [1, 9]]).tolist() == [1, -1]
    assert Detector().fit_predict([[0, 0], [0, 1], [1, 0]]).tolist() == [1, 1, 1]


def test_quantile_plot_matches_null_distribution():
    from matplotlib.figure import Figure

    X, queries = make_gaussian_rows(20_000, query_count=20_000)
    queries[:5] += 30
    model = Detector().fit(X)
    display = DistanceQuantileDisplay.from_estimator(model, queries, ax=Figure().subplots())
    assert len(display.observed) < 7000
    assert display.outlier_count == np.count_nonzero(model.predict(queries) < 0)
    assert (display.observed[:5] > 10 * display.expected[:5]).all()
    assert_allclose(display.observed[500:-50], display.expected[500:-50], rtol=0.1)
    assert_allclose(display.expected[0], stats.chi2.isf(0.5 / 20_000, 4), rtol=0.01)
    training_display = DistanceQuantileDisplay.from_estimator(
        Detector(0.2).fit(X[:15]), X[:15], training=True, ax=display.ax_
    )
    assert training_display.outlier_count == np.count_nonzero(Detector(0.2).fit_predict(X[:15]) < 0)
