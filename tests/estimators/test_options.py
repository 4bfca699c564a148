"""Each option affects every output that depends on it."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.covariance import EmpiricalCovariance, MinCovDet, ledoit_wolf_shrinkage
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.utils import estimator_html_repr

from benchmarks import datasets
from tests import reference
from tests.samples import (
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.parametrize("options", [{"priors": "uniform"}, {"cost": [[0, 1], [20, 0]]}], ids=str)
def test_search_scores_with_priors_and_cost(options, cv):
    rng = np.random.default_rng(3)
    y = np.repeat([0, 1], [600, 30])
    y_test = np.repeat([0, 1], 2000)
    X, queries = (rng.normal(size=(len(labels), 20)) + 0.4 * labels[:, None] for labels in (y, y_test))
    search = RDACV(cv=cv, **options).fit(X, y)
    assert search.score(queries, y_test) > 0.72


@pytest.mark.parametrize("make", [QDA, LDA])
def test_covariance_estimator_provides_class_means(make):
    X, y, _ = make_blobs((200, 200), 3, spread=3)
    X[np.flatnonzero(y == 0)[:20]] += 60
    robust = MinCovDet(random_state=0)
    assert_allclose(
        make(covariance_estimator=robust).fit(X, y).means_, [robust.fit(X[y == k]).location_ for k in (0, 1)]
    )
    centered_model = make(covariance_estimator=EmpiricalCovariance(assume_centered=True)).fit(X, y)
    assert_allclose(centered_model.means_, make().fit(X, y).means_)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("problem", [make_blobs((30, 40), 8), make_wide_data(d=40)], ids=["regular", "wide"])
def test_auto_shrinkage_is_reported_and_invariant_to_weight_scale(make, problem):
    X, y, queries = problem
    X = X.cumsum(axis=1)
    baseline = make(shrinkage="auto").fit(X, y)
    assert_allclose(baseline.shrinkage_, [ledoit_wolf_shrinkage(scale(X[y == k])) for k in baseline.classes_])
    for weight in (1 / len(y), 2.5):
        assert_allclose(make(shrinkage="auto").fit(X, y, weight).mahalanobis(queries), baseline.mahalanobis(queries))
    assert [make(shrinkage=amount).fit(X, y).shrinkage_ for amount in (None, 0.3)] == [0, 0.3]


def test_wilks_lambda_and_correlations_ignore_priors():
    X, y, _ = make_blobs((150, 30, 10))
    baseline = LDA().fit(X, y)
    uniform = LDA(priors="uniform").fit(X, y)
    assert_allclose(uniform.wilks_lambda_, baseline.wilks_lambda_)
    assert_allclose(uniform.canonical_correlations_, baseline.canonical_correlations_)


@pytest.mark.parametrize(
    "options", [{"shrinkage": "auto"}, {"shrinkage": 0.4}, {"covariance_estimator": MinCovDet(random_state=0)}]
)
def test_relative_distance_shrinks_both_terms(options):
    X, y, queries = make_blobs((30,) * 3, 10)
    model = LDA(store_covariance=True, **options).fit(X, y)
    total = model.covariance_ + np.cov(model.means_.T, bias=True)
    background = reference.compute_distances(queries, [model.means_.mean(axis=0)], total)[:, 0]
    assert_allclose(model.relative_distance(queries), model.nearest_distance(queries) - background, atol=1e-9)


def test_diagonal_model_has_diagonal_background():
    X, y, queries = make_blobs()
    model = RDA(0, 1, "diagonal").fit(X, y)
    background = np.square((queries - X.mean(axis=0)) / X.std(axis=0)).sum(axis=1)
    assert_allclose(model.relative_distance(queries), model.nearest_distance(queries) - background)


@pytest.mark.parametrize("estimator", [LDA(shrinkage="auto"), MQDF()], ids=repr)
def test_relative_distance_detects_out_of_scope_sentences(load_dataset, data_directory, estimator):
    X, y, X_test, _ = load_dataset("clinc150")
    distances = estimator.fit(X, y).relative_distance(
        np.concatenate([X_test, datasets.load_out_of_scope_rows(data_directory)])
    )
    assert roc_auc_score(np.arange(len(distances)) >= len(X_test), distances) > 0.965


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("large_cost", [1e10, 1e50, 1e300])
def test_predict_minimizes_risk_with_extreme_cost(dtype, large_cost):
    X, y, queries = make_blobs((300,) * 3, queries=3000, spread=4)
    cost = np.array([[0, 1, large_cost], [1, 0, large_cost], [1, 1, 0]])
    queries = queries.astype(dtype)
    risks = QDA().fit(X, y).predict_proba(queries.astype("f8")) @ cost
    labels = QDA(cost=cost).fit(X, y).predict(queries)
    assert_allclose(risks[np.arange(3000), labels], risks.min(axis=1), rtol=1e-6)
    assert {0, 1} <= set(labels)


@pytest.mark.parametrize("d", [120, 300, 900])
def test_mqdf_float32_is_accurate_near_boundary_along_leading_axes(d):
    rng = np.random.default_rng(d)
    y = np.arange(1300) % 2
    spikes = rng.normal(size=(3, d)) * (600 / d) ** 0.5
    X = rng.normal(size=(1300, 3)) * np.where(np.arange(1300) < 300, 1, 3)[:, None] @ spikes + rng.normal(
        size=(1300, d)
    )
    model = MQDF(8).fit(X[:300], y[:300])
    queries = X[300:].astype("f4")
    float32_scores = model.decision_function(queries)
    float64_scores = model.decision_function(queries.astype("f8"))
    # At most 1e-3 in a posterior.
    assert np.abs(float32_scores - float64_scores)[np.abs(float64_scores) < 15].max() < 4e-3


@pytest.mark.parametrize("rank", [1, 2, 9])
@pytest.mark.parametrize("class_offset", [0, 1e6])
def test_reduced_rank_lda_matches_reference(rank, class_offset):
    X, y, queries = make_blobs((30, 40, 50, 20), 6)
    X[y == 3, 0] += class_offset
    model = LDA(rank=rank).fit(X, y)
    priors, means, _, pooled = reference.compute_class_moments(X, y)
    axes = (
        model.scalings_[:, :rank]
        if class_offset
        else scipy.linalg.eigh(np.cov(means.T, aweights=priors), pooled)[1][:, ::-1][:, :rank]
    )
    expected = reference.compute_log_joint(queries @ axes, priors, means @ axes, np.eye(axes.shape[1]))
    assert_allclose(model.predict_proba(queries), reference.compute_softmax(expected), atol=1e-6)
    if not class_offset:
        assert_allclose(model.decision_function(queries), queries @ model.coef_.T + model.intercept_, atol=1e-9)


def test_rank_two_minimizes_error_on_vowel(load_dataset):
    X, y, queries, y_test = load_dataset("vowel")
    errors = [1 - LDA(rank=rank).fit(X, y).score(queries, y_test) for rank in range(1, 11)]
    assert (np.argmin(errors) + 1, round(min(errors), 3)) == (2, 0.491)


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_repr_does_not_compute_lazy_attributes(make, measure_peak_bytes):
    model = make().fit(*make_wide_data((8, 8), 20_000)[:2])
    assert (
        measure_peak_bytes(lambda: (estimator_html_repr(make_pipeline(model)), model._repr_mimebundle_(), dir(model)))
        < 2e6
    )
    assert {"classes_", "predict"} <= set(dir(model))
