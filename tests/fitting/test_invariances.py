"""Invariances, on seeded random problems that may be regular, singular or wide."""

import mpmath
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.samples import LDA, QDA, RDA, Distance, append_columns, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")

seeds = st.integers(0, 2**31)
models = st.sampled_from([QDA, LDA, Distance, lambda: RDA(0.3, 0.2, "diagonal")])


def build_problem_strategy(size_range=(2, 25), max_feature_count=9):
    sizes = st.lists(st.integers(*size_range), min_size=2, max_size=5)
    return st.builds(make_blobs, sizes, st.integers(1, max_feature_count), st.just(8), st.floats(0, 3), seeds)


def compute_posteriors(make, X, y, queries, weights=None):
    return make().fit(X, y, weights).predict_proba(queries)


@given(models, build_problem_strategy(), seeds)
def test_posteriors_are_invariant_to_scales_and_offsets(make, problem, seed):
    X, y, queries = problem
    rng = np.random.default_rng(seed)
    shift = rng.uniform(-100, 100, X.shape[1])
    scales = 10 ** rng.uniform(-9, 9, X.shape[1]) * rng.choice([-1, 1], X.shape[1])
    assert_allclose(
        compute_posteriors(make, (X + shift) * scales, y, (queries + shift) * scales),
        compute_posteriors(make, *problem),
        atol=1e-7,
    )


@given(models, build_problem_strategy(), seeds)
def test_posteriors_are_invariant_to_row_order_and_relabeling(make, problem, seed):
    X, y, queries = problem
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    new_labels = rng.permutation(y.max() + 1)
    assert_allclose(
        compute_posteriors(make, X[order], new_labels[y[order]], queries)[:, new_labels],
        compute_posteriors(make, *problem),
        atol=1e-8,
    )


@given(st.sampled_from([QDA, LDA, Distance]), build_problem_strategy(), seeds)
def test_posteriors_are_invariant_to_redundant_columns(make, problem, seed):
    X, y, queries = problem
    assume(len(y) - y.max() - 1 >= X.shape[1] + 2)
    coefficients = np.random.default_rng(seed).standard_normal(X.shape[1])
    if make().fit(X, y).repaired_.any():  # a repair is invariant to a scaled copy, but not to a sum
        coefficients[1:] = 0
    redundant_problem = (
        append_columns(X, X @ coefficients, coefficients[0]),
        y,
        append_columns(queries, queries @ coefficients, coefficients[0]),
    )
    assert_allclose(compute_posteriors(make, *redundant_problem), compute_posteriors(make, *problem), atol=1e-7)


@given(models, build_problem_strategy(), seeds)
def test_integer_weights_equal_repeated_rows(make, problem, seed):
    X, y, queries = problem
    weights = np.random.default_rng(seed).integers(0, 4, len(y))
    assume(np.count_nonzero(np.bincount(y, weights) > 1) > 1)
    repeated = compute_posteriors(make, X.repeat(weights, 0), y.repeat(weights), queries)
    X[weights == 0] = 1e200  # a row of weight 0 must not affect the range checks
    assert_allclose(compute_posteriors(make, X, y, queries, weights), repeated, atol=1e-8)


@given(models, build_problem_strategy(), st.sampled_from(["f8", "f4"]), st.sampled_from([1, 30, 1000]))
def test_labels_probabilities_and_log_probabilities_are_consistent(make, problem, dtype, scale):
    X, y, queries = problem
    model = make().fit(X, y)
    queries = (scale * queries).astype(dtype)
    probabilities = model.predict_proba(queries)
    log_scores = model.predict_log_proba(queries)
    assert_allclose(probabilities.sum(axis=1), 1, rtol=8 * np.finfo(dtype).eps)
    assert_allclose(np.exp(log_scores), probabilities, atol=8 * np.finfo(dtype).eps)
    assert_array_equal(model.predict(queries), log_scores.argmax(axis=1))


@given(st.booleans(), build_problem_strategy(size_range=(6, 9), max_feature_count=3))
def test_log_probabilities_match_50_digit_reference(shared, problem):
    X, y, queries = problem
    with mpmath.workdps(50):
        class_rows = [[mpmath.matrix(row.tolist()) for row in X[y == k]] for k in range(y.max() + 1)]
        means = [sum(rows[1:], rows[0]) / len(rows) for rows in class_rows]
        zero = mpmath.zeros(X.shape[1])
        scatters = [sum(((x - m) * (x - m).T for x in rows), zero) for rows, m in zip(class_rows, means, strict=True)]
        expected = []
        for query in queries[:3]:
            log_scores = []
            for rows, mean, scatter in zip(class_rows, means, scatters, strict=True):
                covariance = sum(scatters, zero) / len(X) if shared else scatter / len(rows)
                difference = mpmath.matrix(query.tolist()) - mean
                squared_distance = (difference.T * covariance**-1 * difference)[0]
                log_scores.append(mpmath.log(len(rows)) - (squared_distance + mpmath.log(mpmath.det(covariance))) / 2)
            expected.append([float(log - mpmath.log(sum(map(mpmath.exp, log_scores)))) for log in log_scores])
    assert_allclose(
        (LDA if shared else QDA)().fit(X, y).predict_log_proba(queries[:3]), expected, rtol=1e-10, atol=1e-12
    )
