"""The moments and Cholesky kernels against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.backends.cpu.accumulation import accumulate_rows, allocate_sums
from fastgd.backends.linear_algebra import (
    MatrixTerms,
    compute_inverse_cholesky,
    compute_pruning_order,
    exceeds_tolerances,
)
from fastgd.backends.threads import call_with_jobs
from tests import reference

EMPTY_MATRIX = np.empty((0, 0))


def check_moments(n, d, class_count, is_pooled, order="C"):
    rng = np.random.default_rng(d)
    X = np.asarray(rng.normal(3, 2, (n, d)), order=order)
    codes = (rng.permutation(n) % class_count).astype(np.int32)
    moments = allocate_sums(class_count, d, 1 if is_pooled else class_count)
    accumulate_rows(moments, X, codes, None, n_jobs=2)
    priors, means, covariances, pooled_covariance = reference.compute_class_moments(X, codes)
    assert_array_equal(moments.weight_sums, np.round(priors * n))
    assert_array_equal(moments.magnitudes, np.abs(X).max(axis=0))
    assert_allclose(moments.reference_points + moments.mean_offsets, means, atol=1e-12)
    divisors = n if is_pooled else moments.weight_sums[:, None, None]
    assert_allclose(moments.scatter / divisors, pooled_covariance[None] if is_pooled else covariances, atol=1e-11)
    assert_array_equal(moments.scatter, moments.scatter.mT)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_moments_match_reference_for_small_feature_counts(is_pooled):
    for d in range(1, 71):
        check_moments(400 + d, d, 2 + d % 4, is_pooled, "CF"[d % 2])


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize(("n", "d", "class_count"), [(150_000, 5, 3), (9000, 130, 2), (4000, 64, 400), (2500, 517, 3)])
def test_multithreaded_moments_match_reference(n, d, class_count, is_pooled):
    check_moments(n, d, class_count, is_pooled)


def factorize_sum(matrices, pooled_matrix=EMPTY_MATRIX, diagonal_loading=EMPTY_MATRIX, separation=None):
    """Factorize matrices[g] / 2 + (g + 1) * pooled_matrix + diag(diagonal_loading[g])."""
    matrix_count, d, _ = matrices.shape
    pooled_weights = np.arange(1.0, matrix_count + 1)
    terms = MatrixTerms(matrices, np.full(matrix_count, 0.5), pooled_matrix, pooled_weights, diagonal_loading)
    order = None if separation is None else compute_pruning_order(separation)
    return call_with_jobs(
        2, compute_inverse_cholesky, terms, np.linspace(1, 2, d), np.full((matrix_count, d), 1e-12), order
    )


@pytest.mark.parametrize(
    "feature_counts",
    [range(1, 71), [200], pytest.param([1301], marks=pytest.mark.slow)],
    ids=["small", "large", "several calls"],
)
def test_cholesky_returns_inverse_factor(feature_counts):
    for d in feature_counts:
        rng = np.random.default_rng(d)
        factors = rng.standard_normal((3, d, 2 * d + 3))
        diagonal_loading = rng.random((2, d))
        matrices = factors @ factors.mT
        totals = matrices[:2] / 2
        if d % 3:
            result = factorize_sum(matrices[:2], matrices[2], diagonal_loading, separation=rng.random(d))
            totals += [[[1]], [[2]]] * matrices[2] + diagonal_loading[:, None] * np.eye(d)
        else:
            result = factorize_sum(matrices[:2], separation=rng.random(d))
        expected = np.linalg.inv(np.linalg.cholesky(totals[:, result.order[:, None], result.order]))
        assert_allclose(result.inverse_factors, expected, atol=1e-11)
        assert sorted(result.order) == list(range(d))


def test_cholesky_returns_null_direction_of_dependent_column():
    X = np.random.default_rng(0).standard_normal((200, 30))
    X[:, 17] = X[:, 2] - 3 * X[:, 14]
    _, inverse_factors, pivots, _ = factorize_sum((X.T @ X)[None])
    assert (pivots[0] == 0).nonzero()[0].tolist() == [17]
    assert_allclose(inverse_factors[0, 17, [2, 14, 17]] / inverse_factors[0, 17, 17], [-1, 3, 1])
    whitened = X @ np.delete(inverse_factors[0], 17, axis=0).T
    assert_allclose(whitened.T @ whitened / 2, np.eye(29), atol=1e-11)


@pytest.mark.parametrize("d", [1, 5, 12, 37, 130, 1301])
def test_rank_check_threshold_is_minimum_eigenvalue(d):
    rng = np.random.default_rng(d)
    factors = rng.standard_normal((2, d, d + 3))
    scales = rng.uniform(1, 1e3, d)
    matrices = factors @ factors.mT
    min_eigenvalues = np.linalg.eigvalsh(matrices)[:, :1] * np.ones(d)
    terms = MatrixTerms(matrices * np.outer(scales, scales), np.ones(2), EMPTY_MATRIX, np.empty(0), EMPTY_MATRIX)
    assert call_with_jobs(2, exceeds_tolerances, terms, scales, 0.999 * min_eigenvalues)
    assert not call_with_jobs(2, exceeds_tolerances, terms, scales, [[0.999], [1.001]] * min_eigenvalues)
