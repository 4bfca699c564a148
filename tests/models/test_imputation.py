"""Regularization, invariance, convergence and memory of missing="marginalize"."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split

from tests import reference
from tests.samples import LDA, MQDF, QDA, RDA, Distance, make_blobs, make_wide_data, parametrize_estimators

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

ESTIMATORS = {"qda": QDA, "lda": LDA, "rda": lambda: RDA(0.5), "mqdf": MQDF, "distance": Distance}
# One for each imputation method: by class, pooled with low-rank class scatter, and transposed.
SHAPES = {"tall": ((40, 50, 45), 12), "small classes": ((5, 6, 4, 5, 6, 5, 4, 6), 12), "wide": ((12, 9, 10), 80)}


def fit_marginalized(make, X, y, sample_weight=None):
    return make().set_params(missing="marginalize").fit(X, y, sample_weight)


def remove_values(X, fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def split_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return train_test_split(X, y, test_size=0.4, stratify=y, random_state=1)


def compute_median_distance(model, X, y):
    return np.median(model.mahalanobis(X)[np.arange(len(y)), y])


@pytest.mark.parametrize(
    ("name", "fraction"), [*itertools.product(ESTIMATORS, [0.01, 0.2]), ("qda", 0.5), ("lda", 0.5), ("mqdf", 0.5)]
)
def test_accuracy_on_complete_rows_matches_mean_imputation(name, fraction):
    """Imputed means add noise, which happens to make the Mahalanobis classifier better than on complete data."""
    make = ESTIMATORS[name]
    X, X_test, y, y_test = split_breast_cancer()
    incomplete = remove_values(X, fraction)
    baseline = make().fit(SimpleImputer().fit_transform(incomplete), y).score(X_test, y_test)
    if make is Distance:
        baseline = make().fit(X, y).score(X_test, y_test)
    assert fit_marginalized(make, incomplete, y).score(X_test, y_test) > baseline - 0.025


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("pattern", ["two rows", "five rows", "one class"])
def test_rarely_observed_column_is_no_worse_than_dropping_it(make, pattern):
    X, X_test, y, y_test = split_breast_cancer()
    baseline = make().fit(X[:, 1:], y).score(X_test[:, 1:], y_test)
    X[{"two rows": np.s_[2:], "five rows": np.s_[5:], "one class": y == 0}[pattern], 0] = np.nan
    assert fit_marginalized(make, X, y).score(X_test, y_test) > baseline - 0.02


@parametrize_estimators({"qda": QDA, "lda": LDA})
def test_fit_is_accurate_if_columns_are_never_observed_together(make):
    X, X_test, y, y_test = split_breast_cancer()
    baseline = make().fit(X, y).score(X_test, y_test)
    X[::2, :10] = np.nan
    X[1::2, 10:20] = np.nan
    assert fit_marginalized(make, X, y).score(X_test, y_test) > baseline - 0.03


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("fraction", [0.05, 0.2, 0.4])
def test_p_values_of_new_complete_rows_are_not_too_small(make, fraction):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4300, 20)) @ rng.normal(size=(20, 20))
    model = fit_marginalized(make, remove_values(X[:300], fraction), np.arange(300) % 2)
    assert (model.p_values(X[300:]) < 0.05).mean() < 0.09


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_distances_of_new_complete_rows_are_not_inflated(shape):
    X, y, queries = make_blobs(*shape, queries=600)
    labels = np.arange(600) % len(shape[0])
    expected = compute_median_distance(QDA().fit(X, y), queries, labels)
    actual = compute_median_distance(fit_marginalized(QDA, remove_values(X, 0.3), y), queries, labels)
    assert 0.5 * expected < actual < 1.3 * expected


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_one_missing_value_does_not_change_statistics_of_other_columns(shape):
    X, y, _ = make_blobs(*shape)
    expected = QDA().fit(X, y).statistics_
    X[0, 0] = np.nan
    actual = fit_marginalized(QDA, X, y).statistics_
    assert_allclose(actual.means[:, 1:], expected.means[:, 1:], atol=1e-12)
    assert_allclose(actual.scatter[:, 1:, 1:], expected.scatter[:, 1:, 1:], atol=1e-10)


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_fit_is_invariant_to_units_and_order(make, shape):
    X, y, queries = make_blobs(*shape)
    X = remove_values(X, 0.2)
    X[y == 0, 1] = np.nan
    rng = np.random.default_rng(1)
    rows = rng.permutation(len(y))
    columns = rng.permutation(X.shape[1])
    scales = 10 ** rng.uniform(-4, 1, len(columns)) * rng.choice([-1, 1], len(columns))
    model = fit_marginalized(make, (X[rows][:, columns] + 3) * scales, y[rows])
    expected = fit_marginalized(make, X, y).mahalanobis(queries)
    assert_allclose(model.mahalanobis((queries[:, columns] + 3) * scales), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [SHAPES["tall"], SHAPES["wide"]], ids=["tall", "wide"])
def test_integer_weights_equal_repeated_rows(shape):
    X, y, _ = make_blobs(*shape)
    X = remove_values(X, 0.2)
    counts = np.arange(len(y)) % 2 + 1
    expected = fit_marginalized(QDA, X.repeat(counts, axis=0), y.repeat(counts)).statistics_
    assert_allclose(fit_marginalized(QDA, X, y, counts).statistics_.scatter, expected.scatter, atol=1e-4)


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fraction", [0.1, 0.5])
def test_one_hot_columns_are_no_worse_than_mean_imputation(make, seed, fraction):
    X, y, _ = make_blobs((900, 900), 10, spread=0.4, seed=seed)
    levels = np.random.default_rng(seed).choice(4, len(y), p=[0.5, 0.3, 0.19, 0.01])
    X = np.c_[X, np.eye(4)[levels]]
    incomplete = remove_values(X[:900], fraction)
    model = fit_marginalized(make, incomplete, y[:900])
    baseline = make().fit(SimpleImputer().fit_transform(incomplete), y[:900])
    assert model.score(X[900:], y[900:]) > baseline.score(X[900:], y[900:]) - 0.02
    expected = make().fit(X[:900], y[:900])
    assert compute_median_distance(model, X[900:], y[900:]) < 1.3 * compute_median_distance(expected, X[900:], y[900:])


def test_collinear_wide_data_is_imputed_accurately():
    rng = np.random.default_rng(0)
    y = np.arange(84) % 2
    X = (rng.normal(size=(84, 5)) + y[:, None]) @ rng.normal(size=(5, 149)) + 0.01 * rng.normal(size=(84, 149))
    assert_allclose(fit_marginalized(LDA, remove_values(X, 0.05), y).means_, LDA().fit(X, y).means_, atol=0.005)


@pytest.mark.slow
@parametrize_estimators({"qda": QDA, "lda": LDA, "rda": lambda: RDA(0.5, 0.2), "mqdf": lambda: MQDF(5)})
def test_memory_is_linear_on_wide_data(make, measure_peak_bytes):
    X, y, queries = make_wide_data((20, 20, 20), 4000)
    X = remove_values(X, 0.05)
    queries = remove_values(queries[:3], np.array([[0.001], [0.2], [0.99]]))
    fit_marginalized(make, X[:, :300], y).predict(queries[:, :300])  # compiles the kernels
    assert measure_peak_bytes(lambda: fit_marginalized(make, X, y).predict(queries)) < 20 * X.nbytes


@pytest.mark.parametrize(
    "estimator", [RDA(0.5, 0.2), RDA(0.5, 0.3, "diagonal"), RDA(1, 0.2), MQDF(2), QDA(reg_param=0.3)], ids=repr
)
def test_factored_precisions_match_the_marginal_covariances(estimator):
    X, y, queries = make_wide_data(d=300)
    model = estimator.set_params(missing="marginalize").fit(X, y)
    queries = remove_values(queries[:3], np.array([[0.02], [0.3], [0.95]]))
    covariances = np.array(model._fitted_state.compute_class_covariances())
    for row, actual in zip(queries, model.mahalanobis(queries), strict=True):
        observed = ~np.isnan(row)
        blocks = covariances[:, observed][:, :, observed]
        assert_allclose(actual, reference.compute_distances(row[None, observed], model.means_[:, observed], blocks)[0])


@parametrize_estimators({"qda": QDA, "lda": LDA, "rda": lambda: RDA(0.5)})
def test_factored_precisions_match_dense_ones(make, monkeypatch):
    X, y, queries = make_wide_data(d=300)
    X[:, 7] = 1
    queries = remove_values(queries[:4], np.array([[0.02], [0.3], [0.95], [1]]))
    factored = fit_marginalized(make, X, y)
    methods = ["decision_function", "score_samples", "relative_distance", *["transform"] * (make is LDA)]
    actual = [getattr(factored, method)(queries) for method in methods]
    monkeypatch.setattr("fastgd.models.missing.precisions._MAX_DENSE_FEATURE_COUNT", 300)
    dense = fit_marginalized(make, X, y)
    for method, result in zip(methods, actual, strict=True):
        assert_allclose(result, getattr(dense, method)(queries), rtol=1e-7, atol=1e-7, err_msg=method)


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_fit_is_accurate_with_degenerate_rows_and_columns(make, shape):
    X, y, queries = make_blobs(*shape, spread=5, queries=48)
    X[:, 0] = queries[:, 0] = 0.1
    X = remove_values(X, 0.1)
    X[0] = np.nan
    X[y == 1, 0] = np.nan
    X[:, 1] = np.where(np.arange(len(y)) == 1, 2.0, np.nan)
    model = fit_marginalized(make, X, y, np.full(len(y), 1 / len(y)))
    assert model.score(queries, np.arange(48) % len(shape[0])) > 0.9
