"""The kernels for sparse and incomplete rows, at sizes around every vector width. `test_builds.py` reruns these."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from tests.samples import LDA, make_blobs


@pytest.mark.parametrize(("class_count", "rank"), [(2, 1), (3, None), (5, None), (17, None), (67, None), (67, 3)])
def test_sparse_scores_match_hyperplanes(class_count, rank):
    X, y, queries = make_blobs((40,) * class_count, 29, queries=37)
    model = LDA(rank=rank).fit(X, y)
    rows = np.where(np.random.default_rng(0).random(queries.shape) < 0.25, queries, 0)
    expected = np.squeeze(rows @ model.coef_.T + model.intercept_)
    for container in (np.asarray, sparse.csr_array, sparse.csc_array):
        assert_allclose(model.decision_function(container(rows)), expected, atol=1e-10)


@pytest.mark.parametrize("d", [3, 12, 33])
def test_distances_with_a_missing_column_match_a_fit_without_it(d):
    X, y, queries = make_blobs((60,) * 3, d, queries=37)
    model = LDA(missing="marginalize").fit(X, y)
    for column in (0, d - 1):
        expected = LDA().fit(np.delete(X, column, axis=1), y).mahalanobis(np.delete(queries, column, axis=1))
        assert_allclose(model.mahalanobis(np.where(np.arange(d) == column, np.nan, queries)), expected, rtol=1e-9)
