"""Fits with `robust=True`: the reweighted minimum covariance determinant."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import OAS, MinCovDet
from sklearn.utils import estimator_checks

import fastgd
from fastgd import MahalanobisDetector as Detector
from tests import outlier_reference
from tests.samples import LDA, QDA, RDA, append_columns, make_blobs, parametrize_estimators

ROBUST_CLASSIFIERS = {
    "qda": lambda: QDA(robust=True),
    "lda": lambda: LDA(robust=True),
    "rda": lambda: RDA(0.5, 0.1, robust=True),
    "auto": lambda: LDA(shrinkage="auto", robust=True),
    "given": lambda: QDA(covariance_estimator=OAS(), robust=True),
}


def make_contaminated_rows(n, d, spread=1.0, outlier_fraction=0.2, seed=0):
    """Return correlated rows, and the mask of a cluster that is distant only in Mahalanobis distance."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((n, d))
    is_outlier = np.arange(n) < outlier_fraction * n
    Z[is_outlier] = spread * Z[is_outlier] + 4 * d**0.5 * np.eye(d)[-1]
    return Z * np.geomspace(1, 0.05, d) @ np.linalg.qr(rng.standard_normal((d, d)))[0], is_outlier


@estimator_checks.parametrize_with_checks([QDA(robust=True), LDA(robust=True)])
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("spread", [1, 0.01])
@pytest.mark.parametrize("shape", [(500, 1), (2000, 8), (2000, 50), (20_000, 20)])
def test_distant_cluster_is_flagged(shape, spread):
    X, is_outlier = make_contaminated_rows(*shape, spread)
    X[is_outlier] += (shape[1] == 1) * 3 * np.sign(X[is_outlier].mean())
    model = Detector(robust=True)
    flagged = model.fit_predict(X) < 0
    assert flagged[is_outlier].mean() >= 0.99
    assert flagged[~is_outlier].mean() <= 0.03
    assert model.support_[is_outlier].mean() <= 0.01
    assert (Detector().fit_predict(X)[is_outlier] < 0).mean() < 0.5


def test_covariance_equals_inlier_covariance_times_consistency_factor():
    X, _, _ = make_blobs((30_000,), 3)
    model = Detector(robust=True).fit(X)
    inliers = X[model.support_]
    assert_allclose(model.location_, inliers.mean(axis=0))
    assert_allclose(
        model.covariance_, np.cov(inliers.T, bias=True) * outlier_reference.compute_consistency_factor(0.975, 3)
    )
    assert_allclose(model.covariance_, np.cov(X.T), atol=0.02)
    assert abs(model.support_.mean() - 0.975) < 0.004


def test_support_matches_sklearn_min_cov_det():
    X, _ = make_contaminated_rows(400, 3)
    assert np.mean(Detector(robust=True).fit(X).support_ == MinCovDet(random_state=0).fit(X).support_) > 0.97


@pytest.mark.parametrize("shape", [(20, 3), (60, 10), (30, 100)])
def test_small_samples_retain_most_rows(shape):
    supports = [Detector(robust=True).fit(make_blobs(shape[:1], shape[1], seed=seed)[0]).support_ for seed in range(10)]
    assert np.mean(supports) > 0.9


def test_support_is_invariant_to_threads_scale_and_layout():
    X, _ = make_contaminated_rows(6000, 6)
    support = Detector(robust=True, n_jobs=1).fit(X).support_
    for rows in (
        X,
        np.asfortranarray(X),
        X * [1, 2, 4, 1e6, 1e-6, 1] + 7,
        append_columns(X, 5.0),
        X.reshape(60, 100, 6),
    ):
        assert_array_equal(Detector(robust=True, n_jobs=2).fit(rows).support_.ravel(), support)


def test_weights_are_frequencies():
    X, _ = make_contaminated_rows(300, 3)
    counts = np.arange(300) % 4
    weighted = Detector(robust=True).fit(X, sample_weight=counts)
    assert_allclose(weighted.covariance_, Detector(robust=True).fit(X.repeat(counts, axis=0)).covariance_)
    assert not weighted.support_[counts == 0].any()


@parametrize_estimators(ROBUST_CLASSIFIERS)
@pytest.mark.parametrize("value", [50, -9999, -3.4e38, 1e300])
def test_classifiers_exclude_gross_values(make, value, tmp_path):
    X, y, queries = make_blobs((300, 300, 300), queries=500)
    clean = make().set_params(robust=False).fit(X, y)
    X[:90, 1] = value
    fastgd.save(model := make().fit(X, y), tmp_path / "model.npz")
    assert not model.support_[:90].any()
    assert np.abs(model.predict_proba(queries) - clean.predict_proba(queries)).mean() < 0.02
    assert_allclose(np.mean(model.nearest_distance(queries) / clean.nearest_distance(queries)), 1, atol=0.1)
    loaded = fastgd.load(tmp_path / "model.npz")
    assert_array_equal(loaded.support_, model.support_)
    assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))


def test_support_has_the_shape_of_a_label_raster():
    X, y, _ = make_blobs((40, 40, 40))
    is_labeled = np.arange(120) % 5 > 0
    model = QDA(robust=True).fit(X.reshape(10, 12, 4), np.ma.masked_array(y, ~is_labeled).reshape(10, 12))
    assert_array_equal(model.support_.ravel()[is_labeled], QDA(robust=True).fit(X[is_labeled], y[is_labeled]).support_)
    assert model.support_.sum() == model.statistics_.counts.sum()


def test_leave_one_out_refits():
    X, y, _ = make_blobs((10, 10), 2)
    expected = QDA(robust=True, priors=QDA(robust=True).fit(X, y).priors_).fit(X[1:], y[1:]).predict_proba(X[:1])
    assert_allclose(fastgd.leave_one_out(QDA(robust=True), X, y)[:1], expected)


def test_unsupported_fits_raise_error_naming_robust():
    X, y, _ = make_blobs()
    assert not hasattr(RDA(robust=True), "partial_fit")
    assert not hasattr(QDA().fit(X, y), "support_")
    for call in (
        lambda: Detector(robust=True).fit(da.from_array(X)),
        lambda: QDA(robust=True).fit_statistics(fastgd.ClassStatistics(X, y)),
        lambda: QDA(robust=True).fit(X, y).set_params(robust=False).partial_fit(X, y),
        lambda: QDA(robust=True, missing="marginalize").fit(np.where(X > 2, np.nan, X), y),
    ):
        with pytest.raises(ValueError, match="robust"):
            call()
