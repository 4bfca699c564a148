"""Rows with few missing values, scored as filled rows plus a correction, against each row's own marginal model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from benchmarks.suites.imperfect import remove_values
from fastgd.models.missing.precisions import FactoredPrecisions
from tests.samples import LDA, QDA, make_blobs


def compute_marginal_outputs(model, X):
    """Return the squared distances and posteriors of `X`, from the observed block of each covariance."""
    class_count, d = model.means_.shape
    covariances = np.broadcast_to(model.covariance_, (class_count, d, d))
    distances = np.empty((len(X), class_count))
    log_determinants = np.empty_like(distances)
    for i, row in enumerate(X):
        observed = np.flatnonzero(~np.isnan(row))
        blocks = covariances[:, observed[:, None], observed]
        residuals = (row - model.means_)[:, observed]
        distances[i] = np.vecdot(residuals, np.linalg.solve(blocks, residuals[..., None])[..., 0])
        log_determinants[i] = np.linalg.slogdet(blocks).logabsdet
    return distances, softmax(np.log(model.priors_) - (distances + log_determinants) / 2, axis=1)


@pytest.mark.parametrize("d", [1, 5, 12, 37])
@pytest.mark.parametrize("estimator_class", [LDA, QDA])
@pytest.mark.slow
def test_outputs_match_marginal_for_any_missing_count(estimator_class, d):
    X, y, queries = make_blobs((150,) * 4, d, queries=200, spread=0.4)
    model = estimator_class(missing="marginalize", store_covariance=True).fit(X + 100, y)
    missing_counts = np.arange(200) % (d + 1)
    ranks = np.random.default_rng(0).random(queries.shape).argsort(axis=1)
    rows = np.where(ranks < missing_counts[:, None], np.nan, queries + 100)
    distances, posteriors = compute_marginal_outputs(model, rows)
    assert_allclose(model.mahalanobis(rows), distances, rtol=1e-9, atol=1e-10)
    assert_allclose(model.predict_proba(rows), posteriors, atol=1e-10)


@pytest.mark.parametrize("separation", [1, 1e3])
@pytest.mark.parametrize("estimator_class", [LDA, QDA])
def test_low_rank_precisions_match_marginal(estimator_class, separation):
    X, y, queries = make_blobs((12,) * 3, 260, queries=12, spread=0.4)
    X[y == 1] += separation
    queries[::2] += separation
    model = estimator_class(shrinkage=0.5, missing="marginalize", store_covariance=True).fit(X, y)
    assert isinstance(model._fitted_state.marginal_model.precisions, FactoredPrecisions)
    ranks = np.random.default_rng(0).random(queries.shape).argsort(axis=1)
    rows = np.where(ranks < np.array([1, 1, 2, 2, 3, 5, 15, 15, 16, 100, 259, 260])[:, None], np.nan, queries)
    distances, posteriors = compute_marginal_outputs(model, rows)
    assert_allclose(model.mahalanobis(rows), distances, rtol=1e-10)
    assert_allclose(model.predict_proba(rows), posteriors, atol=1e-8)


@pytest.mark.parametrize("estimator_class", [LDA, QDA])
def test_nearly_collinear_columns_lose_no_precision_to_the_fill_value(estimator_class):
    X, y, queries = make_blobs((150,) * 3, 6, queries=100, spread=0.4)
    for matrix in (X, queries):
        matrix[:, 0] = matrix[:, 1] + 1e-3 * matrix[:, 0]
    queries[:, 0] = np.nan
    model = estimator_class(missing="marginalize", store_covariance=True).fit(X, y)
    assert_allclose(model.mahalanobis(queries), compute_marginal_outputs(model, queries)[0], rtol=1e-7)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, np.asfortranarray, pd.DataFrame])
@pytest.mark.parametrize("estimator_class", [LDA, QDA])
@pytest.mark.slow
def test_late_missing_values_change_only_their_rows(estimator_class, convert):
    X, y, queries = make_blobs((150,) * 6, 30, queries=12_000)
    model = estimator_class(missing="marginalize", n_jobs=2).fit(X, y)
    queries[5] *= 1e3  # flagged in float32, like the incomplete rows
    rows = np.r_[queries[:500], remove_values(queries[500:], 0.001)]
    is_incomplete = np.isnan(rows).any(axis=1)
    for method in (model.predict, model.predict_proba, model.nearest_distance, lambda X: model.predict_top_k(X, 2)):
        expected = method(convert(queries))
        expected[is_incomplete] = method(convert(rows[is_incomplete]))
        assert_allclose(method(convert(rows)), expected, rtol=1e-12)


def test_masked_rows_and_missing_values_combine():
    X, y, queries = make_blobs((150,) * 3, 8, queries=1000)
    model = LDA(missing="marginalize").fit(X, y)
    rows = remove_values(queries, 0.02)
    mask = np.zeros(rows.shape, bool)
    mask[::3, 0] = True
    labels = model.predict(np.ma.MaskedArray(rows, mask))
    assert_array_equal(labels.mask, mask[:, 0])
    assert_array_equal(labels.compressed(), model.predict(rows[~mask[:, 0]]))


@pytest.mark.parametrize("row", [3, 700], ids=["incomplete row", "complete row"])
def test_infinity_raises_beside_missing_values(row):
    X, y, queries = make_blobs((150,) * 3, 8, queries=1000)
    queries[3, 1] = np.nan
    queries[row, 4] = np.inf
    with pytest.raises(ValueError, match="infinity, in column 4"):
        LDA(missing="marginalize").fit(X, y).predict(queries)
