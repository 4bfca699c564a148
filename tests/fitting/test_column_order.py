"""No result depends on the order of the columns, also where some are redundant."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastgd
from tests.samples import (
    LDA,
    MDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    Distance,
    Fisher,
    append_columns,
    make_blobs,
    parametrize_estimators,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")

ESTIMATORS = {
    "qda": QDA,
    "lda": LDA,
    "distance": Distance,
    "fisher": Fisher,
    "qda pinv": lambda: QDA(singular="pinv"),
    "lda pinv": lambda: LDA(singular="pinv"),
    "lda auto": lambda: LDA(shrinkage="auto"),
    "pooled": lambda: RDA(0.4),
    "student": lambda: RDA(0.0, df=5),
    "diagonal": lambda: RDA(0.3, 0.2, "diagonal"),
    "mqdf": lambda: MQDF(2),
}
METHODS = ("predict_proba", "decision_function", "mahalanobis", "score_samples", "relative_distance")
CLASS_SIZES = [(60, 50, 70), (12, 14, 13), (7, 8, 6), (40, 3, 1), (5, 60, 200), (4, 4, 3), (3, 4), (2, 3) * 12]
REDUNDANCIES = ["copy", "sum", "one-hot", "rare category", "separator", "constant"]


def make_problem(sizes, redundancies, seed):
    """Return X with redundant columns, y, and queries whose second half violates every constraint."""
    X, y, queries = make_blobs(sizes, d=4, queries=12, seed=seed)
    rng = np.random.default_rng(seed)
    rows = np.concatenate([X, queries])
    labels = np.append(y, np.arange(len(queries)) % len(sizes))
    for redundancy in redundancies:
        match redundancy:
            case "copy":
                columns = [-3 * rows[:, 1]]
            case "sum":
                columns = [rows[:, :3] @ rng.normal(size=3) + 7]
            case "one-hot":
                columns = np.eye(3)[:, rng.integers(3, size=len(rows))]
            case "rare category":
                columns = np.eye(3)[:, rng.integers(2 + (labels == 0))]
            case "separator":
                columns = [rows[:, 0] + labels]
            case "constant":
                columns = [0.1]
        rows = append_columns(rows, *columns)
    rows[-6:] += 0.5 * rng.normal(size=(6, rows.shape[1]))
    return rows[: len(y)], y, rows[len(y) :]


problems = st.builds(
    make_problem,
    st.sampled_from(CLASS_SIZES),
    st.lists(st.sampled_from(REDUNDANCIES), min_size=1, max_size=3),
    st.integers(0, 999),
)
deterministic_settings = settings(max_examples=25, derandomize=True, deadline=None)


def assert_order_invariant(make, problem, seed, methods=METHODS):
    X, y, queries = problem
    order = np.random.default_rng(seed).permutation(X.shape[1])
    model = make().fit(X, y)
    permuted = make().fit(X[:, order], y)
    for name in methods:
        if hasattr(model, name):
            expected = getattr(model, name)(queries)
            assert_allclose(getattr(permuted, name)(queries[:, order]), expected, rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.slow
@parametrize_estimators(ESTIMATORS)
@deterministic_settings
@given(problem=problems, seed=st.integers(0, 999))
def test_classifiers_are_invariant_to_column_order(make, problem, seed):
    assert_order_invariant(make, problem, seed)


@deterministic_settings
@given(problems, st.integers(0, 999))
def test_detector_is_invariant_to_column_order(problem, seed):
    assert_order_invariant(fastgd.MahalanobisDetector, problem, seed, ["score_samples", "decision_function"])


@deterministic_settings
@given(problems, st.integers(0, 999))
def test_mahalanobis_function_is_invariant_to_column_order(problem, seed):
    X, _, queries = problem
    order = np.random.default_rng(seed).permutation(X.shape[1])
    covariance = np.cov((X - X[0]).T)
    expected = fastgd.mahalanobis(queries, X[:2], covariance)
    actual = fastgd.mahalanobis(queries[:, order], X[:2, order], covariance[np.ix_(order, order)])
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.slow
@parametrize_estimators({"search": RDACV, "mixture": MDA, "low rank": lambda: MDA(2, covariance="low_rank", rank=1)})
@pytest.mark.parametrize("sizes", CLASS_SIZES[:3], ids=str)
def test_cross_validating_estimators_are_invariant_to_column_order(make, sizes):
    assert_order_invariant(make, make_problem(sizes, ["sum", "one-hot", "copy"], 0), 0, ["predict_proba"])


@parametrize_estimators({name: ESTIMATORS[name] for name in ("qda", "lda", "pooled", "student")})
@pytest.mark.parametrize("sizes", CLASS_SIZES, ids=str)
def test_per_position_matches_separate_fits_in_any_order(make, sizes):
    cases = [["copy"] * 3, ["sum", "sum", "copy"], ["one-hot"], ["rare category"], ["constant", "sum", "constant"]]
    positions = [make_problem(sizes, redundancies, 0) for redundancies in cases]
    expected = np.stack([make().fit(X, y).decision_function(queries) for X, y, queries in positions], axis=1)
    X, labels, queries = (np.stack(arrays, axis=-1) for arrays in zip(*positions, strict=True))
    for order in (np.arange(7), np.array([6, 2, 4, 0, 5, 3, 1])):
        model = fastgd.PerPosition(make()).fit(X[:, order], labels[:, 0])
        assert_allclose(model.decision_function(queries[:, order]), expected, atol=1e-7)


@pytest.mark.parametrize("sizes", [*CLASS_SIZES[:4], CLASS_SIZES[-1]], ids=str)
@pytest.mark.parametrize("copy_count", [1, 12])
def test_samples_satisfy_the_constraints(sizes, copy_count):
    X, y, _ = make_blobs([2 * size for size in sizes], d=6)
    model = QDA().fit(append_columns(X, X.sum(axis=1), *[100 * X[:, 0]] * copy_count), y)
    samples, labels = model.sample(4000, random_state=0)
    assert_allclose(samples[:, 6], samples[:, :6].sum(axis=1), atol=1e-9)
    assert_allclose(samples[:, -1], 100 * samples[:, 0], atol=1e-9)
    assert_allclose(model.mahalanobis(samples)[np.arange(4000), labels].mean(), 6, rtol=0.05)


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0]], ids=str)
def test_coarsely_rounded_redundant_column_preserves_low_variance_direction(make, order):
    first, second, noise = np.random.default_rng(0).standard_normal((3, 600))
    y = np.arange(600) % 2
    X = np.column_stack([first, second, first + 1e-3 * (noise + 10 * y), first + second + 1e6])
    X = X.astype(np.float32)[:, order]
    model = make().fit(X, y)
    assert model.n_directions_ == 3
    assert model.score(X, y) == 1
    assert (fastgd.PerPosition(make()).fit(X[:, :, None], y).predict(X[:, :, None])[:, 0] == y).all()


@pytest.mark.parametrize("redundancies", [[], ["rare category"], ["one-hot"]], ids=str)
@pytest.mark.parametrize("sizes", [(60, 50, 70), (5, 60, 200)], ids=str)
def test_robust_fit_is_invariant_to_column_order(sizes, redundancies):
    for seed in range(6):
        problem = make_problem(sizes, redundancies, seed)
        assert_order_invariant(lambda: QDA(robust=True), problem, seed, ["predict_proba"])


@parametrize_estimators(ESTIMATORS)
@pytest.mark.parametrize("row_count", [12, 20, 30])
def test_repeated_eigenvalues_are_invariant_to_column_order(make, row_count):
    replicates, y = np.divmod(np.arange(row_count), 4)
    for seed in range(10):
        noisy_labels = y + np.random.default_rng(seed).integers(2, size=row_count)
        X = np.hstack([np.eye(3)[codes % 3] for codes in (replicates, replicates // 3, noisy_labels)])
        assert_order_invariant(make, (X, y, X[::-1] + 0.1 * X), seed, ["predict_proba"])


@parametrize_estimators({"qda": QDA, "lda": LDA})
@pytest.mark.parametrize(
    ("missing_columns", "equivalent_columns"),
    [([5], []), ([3], []), ([3, 5], [3]), ([0], []), ([4], []), ([0, 1, 2, 4], [0, 1, 2]), ([0, 1, 4], [0, 1])],
    ids=str,
)
def test_constraints_restore_missing_values(make, missing_columns, equivalent_columns):
    X, y, queries = make_blobs()
    extended_X, extended_queries = (
        append_columns(rows, rows[:, :3].sum(axis=1), 50 * rows[:, 3]) for rows in (X, queries)
    )
    model = make(missing="marginalize").fit(extended_X, y)
    reference = make(missing="marginalize").fit(X, y)
    complete_log_density = model.score_samples(extended_queries)
    extended_queries[:, missing_columns] = np.nan
    queries[:, equivalent_columns] = np.nan
    for name in ("predict_proba", "mahalanobis", "p_values", "relative_distance"):
        expected = getattr(reference, name)(queries)
        assert_allclose(getattr(model, name)(extended_queries), expected, rtol=1e-5, atol=1e-6, err_msg=name)
    if not equivalent_columns:
        assert_allclose(model.score_samples(extended_queries), complete_log_density, atol=1e-5)
    extended_queries[:, [0, 1, 2, 4]] = np.nan
    queries[:, :3] = np.nan
    offsets = model.score_samples(extended_queries) - reference.score_samples(queries)
    assert_allclose(offsets, 0 if 3 in equivalent_columns else -np.log(50) / 2, atol=1e-5)


def test_violation_among_observed_columns_has_the_same_distance_as_in_a_complete_row():
    X, y, queries = make_blobs()
    model = QDA(missing="marginalize").fit(append_columns(X, X[:, 0], X[:, 1]), y)
    queries = append_columns(queries, queries[:, 0] + 3, queries[:, 1])
    expected = model.mahalanobis(queries)
    queries[:, 1] = np.nan
    assert_allclose(model.mahalanobis(queries), expected, rtol=1e-6)
