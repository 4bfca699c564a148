"""Singular covariances, compared with the reference implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import fastgd
from tests import reference
from tests.samples import LDA, QDA, RDA, Fisher, append_columns, make_blobs, make_wide_data

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def make_zero_variance_problem():
    X, y, queries = make_blobs()
    X[y == 1, 2] = 0.5
    return X, y, queries


SINGULAR = {
    "zero variance": make_zero_variance_problem(),
    "few rows": make_blobs((30, 3, 1), 6),
    "wide": make_wide_data(d=35),
}
parametrize_singular = pytest.mark.parametrize(("X", "y", "queries"), SINGULAR.values(), ids=SINGULAR)


@parametrize_singular
@pytest.mark.parametrize("make", [QDA, LDA])
def test_variance_floor_matches_reference(make, X, y, queries):
    expected = reference.compute_repaired_posteriors(X, y, queries, pooling=make is LDA)
    assert_allclose(make().fit(X, y).predict_proba(queries), expected, atol=1e-9)


@parametrize_singular
@pytest.mark.parametrize("ddof", [0, 1])
def test_pseudo_inverse_matches_reference_in_input_units(X, y, queries, ddof):
    scales = np.linspace(0.5, 4, X.shape[1])
    X = append_columns(X * scales, 2.0)
    queries = append_columns(queries * scales, 3.0)
    actual = QDA(singular="pinv", ddof=ddof).fit(X, y).decision_function(queries)
    assert_allclose(actual, reference.compute_pseudo_inverse_scores(X, y, queries, ddof), rtol=1e-8)


def test_ranks_identify_singular_classes():
    X, y, _ = make_blobs((30, 3, 1), 6)
    model = QDA().fit(append_columns(X, 1.0, X[:, 0]), y)
    assert (model.ranks_.tolist(), model.n_directions_) == ([6, 2, 0], 6)
    assert QDA().fit(*make_wide_data()[:2]).ranks_.tolist() == [5, 8, 4]


def test_singular_raise_names_the_class():
    X, y, _ = make_zero_variance_problem()
    with pytest.raises(np.linalg.LinAlgError, match="class elm is not full rank: its rank is 3 of 4"):
        QDA(singular="raise").fit(X, np.array(["ash", "elm", "oak"])[y])
    with pytest.raises(ValueError, match="pooled covariance"):
        LDA(singular="raise").fit(append_columns(X, y), y)
    with pytest.raises(ValueError, match="class 0 and class 1"):
        Fisher(singular="raise").fit(append_columns(X, y), y)
    assert LDA(singular="raise").fit(append_columns(X, X[:, 0]), y).n_directions_ == 4


def test_tol_thresholds_standardized_singular_values():
    X, y, _ = make_blobs()
    X = append_columns(X, X[:, 0] + 1e-3 * np.random.default_rng(5).standard_normal(len(X))) * 1e6
    assert [QDA(tol=tol).fit(X, y).n_directions_ for tol in (None, 1e-4, 1e-2)] == [5, 5, 4]


def test_rank_test_detects_singular_matrix_that_cholesky_accepts():
    """In Kahan's matrix no single pivot is small."""
    d = 40
    root = np.eye(d) - 0.5 * np.triu(np.ones((d, d)), 1)
    covariances = np.array([np.eye(d), root.T @ root])
    assert QDA.from_parameters(np.zeros((2, d)), covariances).ranks_.tolist() == [d, d - 1]


@pytest.mark.parametrize("pooling", [0, 0.4, 1])
@pytest.mark.parametrize("target", ["identity", "diagonal"])
def test_shrinkage_on_wide_data_matches_reference(pooling, target):
    X, y, queries = make_wide_data(d=45)
    model = RDA(pooling, 0.3, target).fit(X / 3, y)
    assert_allclose(
        model.predict_proba(queries / 9),
        reference.compute_posteriors(X / 3, y, queries / 9, pooling, 0.3, target),
        atol=1e-9,
    )
    assert_allclose(model.mahalanobis(queries), reference.compute_distances(queries, model.means_, model.covariance_))


@pytest.mark.parametrize("shared", [False, True])
def test_mahalanobis_matches_reference(shared):
    X, y, queries = make_blobs()
    _, means, class_covariances, pooled = reference.compute_class_moments(X, y)
    covariances = pooled if shared else class_covariances
    scales = np.array([1e-12, 1, 1e7, 1e-3])
    expected = reference.compute_distances(queries, means, covariances)
    assert_allclose(fastgd.mahalanobis(queries, means, covariances), expected)
    assert_allclose(
        fastgd.mahalanobis(queries * scales, means * scales, covariances * np.outer(scales, scales)), expected
    )
    assert_allclose(fastgd.mahalanobis(queries + 1e9, means + 1e9, covariances.tolist()), expected, rtol=1e-5)
    assert_allclose(
        fastgd.mahalanobis(queries, means[:1], class_covariances[:1]),
        reference.compute_distances(queries, means[:1], class_covariances[:1]),
    )

    for dtype, tolerance in (("f8", 1e-9), ("f4", 1e-4)):
        X = append_columns(X[:, :4], X[:, :4].sum(axis=1), 0.0)
        queries = append_columns(queries[:, :4], queries[:, :4].sum(axis=1), 0.0)
        _, means, class_covariances, pooled = (part.astype(dtype) for part in reference.compute_class_moments(X, y))
        assert_allclose(
            fastgd.mahalanobis(queries, means, pooled if shared else class_covariances), expected, rtol=tolerance
        )


@pytest.mark.parametrize(
    ("covariances", "message"),
    [
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1e-20, 0.5e-20], [0, 1e-20]], "not symmetric"),
        ([[1, 2], [2, 1]], "semi-definite"),
        ([[1, 0], [0, -1e-30]], "semi-definite"),
        ([[1, 0.1], [0.1, 0]], "semi-definite"),
        ([[[1, 0], [0, 1]], [[1, 1.01], [1.01, 1]]], "Covariance 1 is not positive"),
        ([[1, 0], [0, np.nan]], "NaN"),
        (np.eye(2) + 0j, "Complex"),
        (np.eye(3), "must have shape"),
    ],
)
@pytest.mark.parametrize("singular", ["floor", "pinv", "raise"])
def test_invalid_covariances_raise(covariances, message, singular):
    with pytest.raises(ValueError, match=message):
        fastgd.mahalanobis(np.zeros((1, 2)), np.eye(2), covariances, singular=singular)
    with pytest.raises(ValueError, match=message):
        QDA.from_parameters(np.eye(2), covariances, singular=singular, reg_param=0.9)


def test_known_covariances_are_not_regularized():
    assert_allclose(fastgd.mahalanobis([[1e7, 1]], np.float32([[1e7, 0]]), [[1, 0.99], [0.99, 1]]), 1 / (1 - 0.99**2))
    with pytest.raises(np.linalg.LinAlgError, match="rank is 1 of 2"):
        fastgd.mahalanobis([[1, 1]], [[0, 0]], np.ones((2, 2)), singular="raise")


@pytest.mark.parametrize("singular", ["floor", "pinv"])
def test_ledoit_wolf_class_with_zero_shrinkage_stays_singular(singular):
    X, y, queries = make_wide_data((2, 6, 6), 30)
    model = QDA(shrinkage="auto", singular=singular, store_covariance=True).fit(X, y)
    assert model.ranks_.tolist() == [1, 30, 30]
    if singular == "pinv":
        difference = queries - model.means_[0]
        expected = (difference @ np.linalg.pinv(model.covariance_[0], rtol=1e-10) * difference).sum(axis=1)
        assert_allclose(model.mahalanobis(queries)[:, 0], expected)


@pytest.mark.parametrize("jitter", [0, 1e-14, 1e-10])
def test_repair_is_invariant_to_column_order(jitter):
    X, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    X = X[:, X.std(axis=0) > 0]
    rows = X + jitter * rng.normal(size=X.shape)
    order = rng.permutation(X.shape[1])
    rows[y == 0, 0] = 0  # so that the class is singular for any jitter
    distances = [QDA().fit(rows[:, columns], y).mahalanobis(X[:, columns])[:, 0] for columns in (order, np.sort(order))]
    assert_allclose(*distances, rtol=1e-6)
