"""Marginal predictions and maximum-likelihood fits with missing="marginalize"."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import estimator_checks

import fastgd
from tests import outlier_reference as slow
from tests import reference
from tests.samples import (
    LDA,
    MQDF,
    PREDICTION_METHODS,
    QDA,
    RDA,
    Distance,
    append_columns,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

# Estimators whose covariance on a subset of the columns is a submatrix of their full covariance.
SUBMATRIX_ESTIMATORS = {
    "qda": QDA,
    "lda": LDA,
    "ddof": lambda: QDA(ddof=1, reg_param=0.1),
    "cost": lambda: QDA(cost=[[0, 1, 1], [9, 0, 9], [1, 3, 0]]),
    "distance": Distance,
    "diagonal": lambda: RDA(0.3, 1, "diagonal"),
    "student": lambda: RDA(0.5, df=4, temperature=2),
    "shared student": lambda: RDA(1, df=4),
}


def build_marginalizing(make):
    return make().set_params(missing="marginalize")


def remove_values(X, fraction=0.25, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([build_marginalizing(QDA), build_marginalizing(LDA)])
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@parametrize_estimators(SUBMATRIX_ESTIMATORS)
def test_marginal_outputs_equal_fit_on_observed_columns(make):
    X, y, queries = make_blobs(d=4, queries=40)
    model = build_marginalizing(make).fit(X + 1000, y)
    queries = remove_values(queries) + 1000
    methods = [*PREDICTION_METHODS, "nearest_distance", "relative_distance", *["p_values"] * (make in (QDA, LDA))]
    actual = {method: getattr(model, method)(queries) for method in methods}
    for pattern in np.unique(~np.isnan(queries), axis=0):
        rows = (np.isnan(queries) != pattern).all(axis=1)
        reduced_model = make().fit(X[:, pattern] + 1000, y)
        for method in methods:
            expected = getattr(reduced_model, method)(queries[rows][:, pattern])
            assert_allclose(actual[method][rows], expected, rtol=1e-9, atol=1e-9, err_msg=method)


@pytest.mark.parametrize("estimator", [RDA(0.5, 0.2), RDA(1, 0.2), MQDF(2), QDA(reg_param=0.3)], ids=repr)
@pytest.mark.parametrize("d", [8, 90])
def test_marginal_distances_match_reference_for_every_factor_format(estimator, d):
    X, y, queries = make_wide_data(d=d)
    model = estimator.set_params(missing="marginalize").fit(X, y)
    queries = remove_values(queries)
    covariances = np.array(model._fitted_state.compute_class_covariances())
    for row, actual in zip(queries, model.mahalanobis(queries), strict=True):
        observed = ~np.isnan(row)
        assert_allclose(
            actual,
            reference.compute_distances(
                row[None, observed], model.means_[:, observed], covariances[:, observed][:, :, observed]
            )[0],
        )


@parametrize_estimators({"qda": QDA, "lda": LDA, "student": lambda: RDA(0.5, df=4)})
def test_predict_proba_returns_priors_for_all_nan_row(make):
    X, y, _ = make_blobs()
    model = build_marginalizing(make).fit(append_columns(X, 1.0, X[:, 0]), y)
    empty = np.full((1, 6), np.nan)
    assert_allclose(model.predict_proba(empty)[0], model.priors_, rtol=1e-14)
    assert (model.predict(empty), model.score_samples(empty), model.nearest_distance(empty)) == (2, 0, 0)


@parametrize_estimators({"qda": QDA, "lda": LDA})
def test_marginals_are_accurate_with_dropped_columns_and_distant_classes(make):
    X, y, queries = make_blobs()
    X[y == 2] += 1e7
    baseline = build_marginalizing(make).fit(X, y)
    model = build_marginalizing(make).fit(append_columns(X, 1.0), y)
    queries[:, 0] = np.nan
    assert_allclose(baseline.predict_proba(queries), make().fit(X[:, 1:], y).predict_proba(queries[:, 1:]), atol=1e-7)
    for method in ("predict_proba", "score_samples"):
        assert_allclose(
            getattr(model, method)(append_columns(queries, np.nan)), getattr(baseline, method)(queries), atol=1e-7
        )


def test_transform_returns_expected_coordinates_of_incomplete_row():
    X, y, queries = make_blobs()
    model = LDA(missing="marginalize", store_covariance=True).fit(X, y)
    observed = np.array([True, False, True, False])
    S = model.covariance_
    incomplete = np.where(observed, queries, np.nan)
    imputations = model.means_[:, None] + (queries - model.means_[:, None])[..., observed] @ np.linalg.solve(
        S[observed][:, observed], S[observed]
    )
    expected = np.einsum("nk,knd->nd", model.predict_proba(incomplete), imputations)
    assert_allclose(model.transform(incomplete), model.transform(expected))


def test_predictions_are_invariant_to_container_type(tmp_path):
    X, y, queries = make_blobs(queries=6000)
    model = build_marginalizing(QDA).fit(remove_values(X), y)
    incomplete = remove_values(queries, 0.1)
    expected = model.predict_proba(incomplete)
    complete_mask = ~np.isnan(incomplete).any(axis=1)
    assert_array_equal(expected[complete_mask], model.predict_proba(queries)[complete_mask])
    assert_array_equal(model.predict_proba(incomplete[~complete_mask][:1]), expected[~complete_mask][:1])
    fastgd.save(model, tmp_path / "model.npz")
    for copy in (fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)).set_params(n_jobs=1)):
        assert_array_equal(copy.predict_proba(incomplete), expected)
    for rows in (
        np.asfortranarray(incomplete),
        pd.DataFrame(incomplete).convert_dtypes(),
        da.from_array(incomplete, 999),
    ):
        assert_allclose(model.predict_proba(rows), expected)
    assert_allclose(model.predict_proba(incomplete.astype(np.float32)), expected, atol=1e-4)
    image = np.ma.masked_greater(incomplete, 2).reshape(60, 100, 4)
    assert_allclose(model.predict_proba(image).compressed(), expected[~(incomplete > 2).any(axis=1)].ravel())
    assert_allclose(
        build_marginalizing(QDA).fit(pd.DataFrame(remove_values(X)).convert_dtypes(), y).means_, model.means_
    )


@pytest.mark.parametrize("pooled", [False, True])
def test_em_matches_maximum_likelihood_reference(pooled):
    X, y, _ = make_blobs((30, 36), 3)
    X = remove_values(X)
    X[0] = np.nan
    model = RDA(float(pooled), missing="marginalize").fit(X, y)
    means, covariances = slow.fit_em(X, y, pooled)
    assert_allclose(model.means_, means, atol=1e-6)
    assert_allclose(model.covariance_, covariances, atol=1e-6)
    assert model.statistics_.counts.tolist() == [30, 36]


def test_em_treats_weights_as_frequencies():
    X, y, _ = make_blobs()
    counts = np.arange(90) % 3 + 1
    X = remove_values(X, 0.15)
    model = build_marginalizing(RDA)
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).covariance_
    assert_allclose(model.fit(X, y, counts).covariance_, expected, atol=1e-7)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@parametrize_estimators({"qda": QDA, "lda": LDA, "rda": lambda: RDA(0.5, 0.2), "mqdf": lambda: MQDF(2)})
def test_em_converges_on_degenerate_and_wide_data(make):
    X, y, queries = make_blobs((60, 60, 60), spread=4, queries=90)
    X = remove_values(append_columns(X, 2.0, X[:, 0]))
    queries = append_columns(queries, 2.0, queries[:, 0])
    X[y == 0, 1] = np.nan
    assert build_marginalizing(make).fit(X, y).score(remove_values(queries, 0.1), np.arange(90) % 3) > 0.9
    X, y, queries = make_wide_data(d=40)
    assert build_marginalizing(make).fit(remove_values(X), y).score(remove_values(queries), y) > 0.9


@parametrize_estimators({"qda": QDA, "lda": LDA})
def test_em_preserves_ranks(make):
    X, y, _ = make_blobs((200, 200, 200))
    X[y == 1, 3] = 0.1
    X = append_columns(X, X[:, 0] + X[:, 1], 0.7)
    model = build_marginalizing(make).fit(remove_values(X, 0.15), y)
    complete = make().fit(X, y)
    assert (model.n_directions_, model.ranks_.tolist()) == (complete.n_directions_, complete.ranks_.tolist())
    assert np.abs(model.predict_proba(X) - complete.predict_proba(X)).mean() < 0.02


def test_unsupported_inputs_raise_with_cause():
    X, y, _ = make_blobs()
    incomplete = remove_values(X)
    model = build_marginalizing(QDA)
    for call, message in (
        (lambda: model.partial_fit(incomplete, y), "partial_fit"),
        (lambda: model.fit(da.from_array(incomplete), y), "Dask"),
        (lambda: model.fit(append_columns(X, np.nan), y), "Column 4 of X contains only NaN"),
        (lambda: model.fit(np.vstack([incomplete, [np.nan, np.inf, 0, 0]]), [*y, 0]), "infinity"),
        (lambda: model.fit(X, y).predict([[np.nan, np.inf, 0, 0]]), "infinity"),
        (lambda: model.fit(X, y).predict([[np.nan, 1e200, 0, 0]]), "overflow"),
        (lambda: LDA(shrinkage="auto", missing="marginalize").fit(incomplete, y), "auto"),
        (lambda: LDA(rank=1, missing="marginalize").fit(X, y), "rank"),
        (
            lambda: (
                model.set_params(singular="pinv").fit(append_columns(X, 0), y).predict(append_columns(incomplete, 0))
            ),
            "pseudo",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
