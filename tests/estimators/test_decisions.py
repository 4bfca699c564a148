"""Novelty scores, p-values, cost matrices and replaced priors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import fastgd
from tests import reference
from tests.samples import (
    LDA,
    MQDF,
    PROBABILISTIC_CLASSIFIERS,
    QDA,
    RDA,
    append_columns,
    make_blobs,
    parametrize_estimators,
)


@parametrize_estimators(PROBABILISTIC_CLASSIFIERS)
def test_nearest_distance_is_minimum_mahalanobis(make):
    X, y, queries = make_blobs()
    model = make().fit(append_columns(X, 1.0), y)
    queries = append_columns(queries, 1.5)
    assert_allclose(model.nearest_distance(queries), model.mahalanobis(queries).min(axis=1))


def test_nearest_distance_does_not_allocate_all_distances(measure_peak_bytes):
    X, y, queries = make_blobs((8,) * 400, 3, queries=100_000)
    model = QDA().fit(X, y)
    assert measure_peak_bytes(lambda: model.nearest_distance(queries)) < 100_000 * 400 * 8 / 50


@pytest.mark.parametrize("make", [QDA, LDA])
def test_relative_distance_subtracts_background_distance(make):
    X, y, queries = make_blobs()
    model = make().fit(X, y)
    background = reference.compute_distances(queries, [X.mean(axis=0)], np.cov(X.T, bias=True))[:, 0]
    assert_allclose(model.relative_distance(queries), model.mahalanobis(queries).min(axis=1) - background)


def test_nearest_distance_detects_unseen_digit():
    X, y = load_digits(return_X_y=True)
    train = (np.arange(len(y)) % 2 == 0) & (y != 4)
    model = MQDF().fit(X[train], y[train])
    assert roc_auc_score(y[1::2] == 4, model.nearest_distance(X[1::2])) > 0.95


@pytest.mark.parametrize("estimator", [QDA(), QDA(ddof=1), LDA(), LDA(ddof=1)], ids=repr)
@pytest.mark.slow
def test_p_values_are_uniform_for_small_samples(estimator):
    p_values = []
    distances = []
    for seed in range(1500):
        X, y, queries = make_blobs((7, 9), 4, queries=1, seed=seed)
        if isinstance(estimator, LDA):
            rows = np.random.default_rng(seed).standard_normal((17, 4))
            X = rows[1:] + y[:, None]
            queries = rows[:1]
        estimator.fit(X, y)
        p_values.append(estimator.p_values(queries)[0, 0])
        distances.append(estimator.mahalanobis(queries)[0, 0])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert stats.kstest(distances, "chi2", [4]).pvalue < 1e-6


def test_p_values_support_known_parameters_and_dropped_columns():
    X, y, queries = make_blobs()
    parametric_model = QDA.from_parameters(*reference.compute_class_moments(X, y)[1:3])
    assert_allclose(parametric_model.p_values(queries), stats.chi2.sf(parametric_model.mahalanobis(queries), 4))
    model = QDA().fit(append_columns(X, 1.0), y)
    assert_allclose(model.p_values(append_columns(queries, 1.0)), QDA().fit(X, y).p_values(queries))
    assert model.p_values(append_columns(queries, 1e4)).max() < 1e-20


@pytest.mark.parametrize(
    ("estimator", "sizes", "reason"),
    [
        (QDA(), (3, 3), "every class is singular"),
        (RDA(0.5), (20, 20), "partially pooled"),
        (LDA(shrinkage="auto"), (20, 20), "shrunk"),
        (MQDF(2), (20, 20), "shrunk"),
    ],
)
def test_p_values_raise_without_exact_null_distribution(estimator, sizes, reason):
    X, y, queries = make_blobs(sizes)
    with pytest.raises(ValueError, match=f"exact null distribution.*{reason}"):
        estimator.fit(X, y).p_values(queries)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_p_values_are_nan_only_for_singular_class():
    X, y, queries = make_blobs((20, 3, 30))
    with pytest.warns(UserWarning, match=r"classes \[1\] are NaN"):
        actual = QDA().fit(X, y).p_values(queries)
    assert np.isnan(actual[:, 1]).all()
    assert_allclose(actual[:, [0, 2]], QDA().fit(X[y != 1], y[y != 1]).p_values(queries))


@pytest.mark.parametrize("d", [3, 200])
@pytest.mark.parametrize(
    "estimator",
    [
        LDA(shrinkage=0.3),
        LDA(shrinkage=1),
        QDA(reg_param=0.1),
        QDA(shrinkage=0.5),
        RDA(0.5, 1),
        MQDF(2, residual_variance=1),
    ],
    ids=repr,
)
def test_single_sample_classes_predict_nearest_mean(estimator, d, tmp_path):
    rng = np.random.default_rng(0)
    X, queries = rng.standard_normal((2, 12, d)) * rng.uniform(0.2, 5, d)
    nearest = np.square(queries[:, None] - X).sum(axis=2).argmin(axis=1)
    fastgd.save(estimator.fit(X, np.arange(12)), tmp_path / "model.npz")
    streamed = clone(estimator).partial_fit(X[:5], range(5)).partial_fit(X[5:], range(5, 12))
    for model in (estimator, streamed, fastgd.load(tmp_path / "model.npz")):
        assert_array_equal(model.predict(queries), nearest)
        assert_array_equal(model.predict_proba(queries).argmax(axis=1), nearest)
        assert np.isfinite(model.relative_distance(queries)).all()


@pytest.mark.parametrize("estimator", [QDA(), LDA(shrinkage="auto"), RDA(1, 1, "diagonal")], ids=repr)
def test_single_sample_classes_raise_if_covariance_is_required(estimator):
    with pytest.raises(ValueError, match=r"no spread.*nearest mean"):
        estimator.fit(np.eye(3), [0, 1, 2])


@parametrize_estimators(PROBABILISTIC_CLASSIFIERS)
def test_predict_minimizes_expected_cost(make):
    X, y, queries = make_blobs(queries=500)
    cost = np.array([[0, 1, 1], [20, 0, 20], [1, 3, 0]])
    names = np.array(["ash", "elm", "oak"])
    model = make().set_params(cost=cost).fit(X, names[y])
    default_model = make().fit(X, names[y])
    assert_array_equal(model.predict(queries), names[(model.predict_proba(queries) @ cost).argmin(axis=1)])
    assert (model.predict(queries) != default_model.predict(queries)).any()


@parametrize_estimators({name: make for name, make in PROBABILISTIC_CLASSIFIERS.items() if name != "cv"})
def test_with_priors_matches_refit_and_shares_factors(make):
    X, y, queries = make_blobs()
    model = make().fit(X, y)
    priors = [0.7, 0, 0.3]
    before = model.predict_proba(queries)
    changed = model.with_priors(priors)
    refitted = make().set_params(priors=priors).fit(X, y)
    assert changed._model.factors is model._model.factors
    assert changed.get_params() == refitted.get_params()
    assert_array_equal(changed.predict_proba(queries), refitted.predict_proba(queries))
    assert_array_equal(changed.predict_log_proba(queries)[:, 1], -np.inf)
    assert_array_equal(model.predict_proba(queries), before)


def test_from_parameters_sorts_cost_matrix_with_classes():
    model = QDA.from_parameters([[0], [1]], [[1]], classes=["sick", "healthy"], cost=[[0, 100], [1, 0]])
    assert model.predict([[0.5]]) == ["sick"]


@pytest.mark.parametrize("make", [QDA, LDA])
def test_p_values_raise_on_normalized_weights(make):
    X, y, queries = make_blobs()
    with pytest.raises(ValueError, match="sample_weight"):
        make().fit(X, y, np.full(90, 1 / 90)).p_values(queries)


@pytest.mark.parametrize("ddof", [0, 1])
def test_relative_distance_is_accurate_with_distant_class(ddof):
    X, y, queries = make_blobs()
    X[y == 2] += 1e9
    model = LDA(ddof=ddof).fit(X, y)
    triangular_factor = np.linalg.qr(X - X.mean(axis=0), mode="r")
    background = (90 - ddof) * (np.linalg.solve(triangular_factor.T, (queries - X.mean(axis=0)).T) ** 2).sum(axis=0)
    assert_allclose(model.relative_distance(queries), model.nearest_distance(queries) - background, atol=1e-4)
