"""Removal, decay and class selection in `MahalanobisDetector` and `PerPosition`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastgd
from fastgd import MahalanobisDetector, PerPosition
from tests.samples import LDA, QDA, RDA, make_epochs, parametrize_estimators

DETECTORS = {
    "detector": MahalanobisDetector,
    "positions": lambda **options: PerPosition(MahalanobisDetector(**options)),
}
CLASSIFIERS = {"lda": lambda: LDA(ddof=1), "qda": lambda: QDA(priors=[0.2, 0.3, 0.5]), "rda": lambda: RDA(0.5, 0.1)}


def make_heavy_tailed_rows(row_count, seed=0):
    return np.random.default_rng(seed).standard_t(4, size=(row_count, 3)) + 1e5


def save_and_load(model, directory):
    fastgd.save(model, directory / "model.npz")
    return fastgd.load(directory / "model.npz")


@parametrize_estimators(DETECTORS)
@pytest.mark.parametrize("threshold", ["auto", "gaussian"])
def test_streamed_detector_equals_refit_after_decay_and_removal(make, threshold):
    X = make_heavy_tailed_rows(900)
    weights = np.repeat([0.7, 1], [500, 400])
    model = make(threshold=threshold).partial_fit(X[:500]).partial_fit(X[500:], decay=0.7)
    assert_allclose(model.p_values(X), make(threshold=threshold).fit(X, None, weights).p_values(X), 1e-7)
    model.remove_samples(X[:600], None, weights[:600])
    assert_allclose(model.p_values(X), make(threshold=threshold).fit(X[600:]).p_values(X), 1e-7)
    for emptied in (pickle.loads(pickle.dumps(model)).remove_samples(X[600:]), model.remove_samples(X[600:])):
        assert_allclose(emptied.partial_fit(X[:300]).offset_, make(threshold=threshold).fit(X[:300]).offset_)
    assert_allclose(model.partial_fit(X[700:], decay=0).offset_, make(threshold=threshold).fit(X[700:]).offset_)


@parametrize_estimators(DETECTORS)
def test_fitted_detector_stays_calibrated_after_removal(make, tmp_path):
    X = make_heavy_tailed_rows(4000)
    new_rows = make_heavy_tailed_rows(20_000, seed=1)
    model = make().fit(X).remove_samples(X[:500]).remove_samples(X[500:1000])
    assert_allclose(model.mahalanobis(X), make().fit(X[1000:]).mahalanobis(X), 1e-7)
    for restored in (pickle.loads(pickle.dumps(model)), save_and_load(model, tmp_path), model):
        assert 0.006 < np.mean(restored.predict(new_rows) == -1) < 0.015  # the Gaussian limit flags 0.04
    with pytest.raises(ValueError, match="indefinite"):
        model.remove_samples(X[:1] + 1000)


@parametrize_estimators(DETECTORS)
def test_sliding_window_replaces_the_calibration_of_a_fit(make):
    X = np.vstack([make_heavy_tailed_rows(400), np.random.default_rng(0).uniform(size=(400, 3)) + 1e5])
    model = make().fit(X[:400])
    for start in range(0, 400, 100):
        model.partial_fit(X[start + 400 : start + 500]).remove_samples(X[start : start + 100]).predict(X[:1])
    assert_allclose(model.offset_, make().fit(X[400:]).offset_, 1e-7)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_removal_down_to_fewer_rows_than_columns_equals_refit():
    X = np.random.default_rng(0).normal(size=(100, 20))
    X[:, :6] = 0
    X[:, 6] = X[:, 7]
    model = MahalanobisDetector(threshold="gaussian").fit(X).remove_samples(X[18:])
    assert_allclose(model.mahalanobis(X), MahalanobisDetector(threshold="gaussian").fit(X[:18]).mahalanobis(X), 1e-7)


def test_decayed_sample_keeps_recent_rows():
    model = MahalanobisDetector()
    for seed in range(60):
        model.partial_fit(make_heavy_tailed_rows(2000, seed), decay=0.5)
    assert np.count_nonzero(model._fitted_state.sample.compact_parts().rows.weights == 1) > 300


def test_detector_removes_a_batch_with_no_data_rows():
    X = make_heavy_tailed_rows(300) - 1e5
    X[::50] = -9999
    model = MahalanobisDetector().fit(X).remove_samples(X[:120])
    assert_allclose(model.covariance_, MahalanobisDetector().fit(X[120:]).covariance_)


@parametrize_estimators(CLASSIFIERS)
@pytest.mark.parametrize("has_neighborhoods", [False, True])
def test_positions_equal_refit_after_decay_and_removal(make, has_neighborhoods, tmp_path):
    X, y, queries = make_epochs(240, 4, 5, 3)
    X[:, 3, 0] = 0.3 + (np.arange(240) < 30)  # becomes constant
    X[:, 3, 1] = X[:, 0, 1] - X[:, 1, 1]
    X[:, :, 2] += 1e6
    queries[:, :, 2] += 1e6
    neighborhoods = None
    if has_neighborhoods:
        X, queries = X.reshape(240, 20), queries.reshape(13, 20)
        neighborhoods = sparse.csr_array(np.tri(20)[2:7] + np.eye(20)[15])
    weights = np.repeat([0.5, 1], 120)
    model = PerPosition(make(), neighborhoods).fit(X[:120], y[:120]).partial_fit(X[120:], y[120:], decay=0.5)
    model = save_and_load(model.remove_samples(X[:100], y[:100], weights[:100]), tmp_path)
    model.remove_samples(X[100:150], y[100:150], weights[100:150])
    expected = PerPosition(make(), neighborhoods).fit(X[150:], y[150:])
    assert_allclose(model.predict_log_proba(queries), expected.predict_log_proba(queries), 1e-7, 1e-7)
    with pytest.raises(ValueError, match="indefinite"):
        model.remove_samples(X[:1] + 100, y[:1])

    is_removed = (y == 1) & (np.arange(240) >= 150)
    model.remove_samples(X[is_removed], y[is_removed]).partial_fit(X[:1], y[:1])
    assert_array_equal(model.classes_, [0, 2])
    assert model.predict_proba(queries).shape == (13, 5, 2)


@parametrize_estimators(
    CLASSIFIERS | {"auto": lambda: LDA("eigen", "auto"), "quadratic": lambda: QDA(shrinkage="auto")}
)
def test_positions_select_classes_as_one_estimator_does(make, tmp_path):
    X, y, queries = make_epochs(90, 4, 5, 3)
    selected = PerPosition(make()).fit(X, y).with_classes([2, 0])
    expected = make().fit(X[:, :, 3], y).with_classes([0, 2]).predict_proba(queries[:, :, 3])
    for model in (selected, save_and_load(selected, tmp_path), pickle.loads(pickle.dumps(selected))):
        assert_allclose(model.predict_proba(queries)[:, 3], expected, atol=1e-9)
        assert_allclose(model[3].predict_proba(queries[:, :, 3]), expected, atol=1e-9)
