"""Regularization of small-sample and singular covariances."""

import warnings

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.factorization import rank
from fastgd.fitting.moments import accumulation, scatter
from tests import reference
from tests.samples import (
    LDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    Distance,
    Fisher,
    append_columns,
    compute_scores,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")

sizes = st.lists(st.sampled_from([1, 2, 3, 5, 9, 14, 22, 40, 130, 300]), min_size=2, max_size=6)


@given(sizes.filter(lambda counts: max(counts) > 2), st.sampled_from([2, 5, 8, 13, 30, 70]), st.integers(0, 99))
def test_repaired_scores_match_reference(sizes, d, seed):
    X, y, queries = make_blobs(sizes, d, seed=seed)
    X = X.cumsum(axis=1)
    queries = queries.cumsum(axis=1)
    priors, means, _, _ = reference.compute_class_moments(X, y)
    for pooling in (0, 0.3, 1):
        model = RDA(pooling).fit(X, y)
        covariances = reference.compute_repaired_covariances(X, y, pooling)
        joint = reference.compute_log_joint(queries, priors, means, covariances)
        assert_allclose(model.mahalanobis(queries), reference.compute_distances(queries, means, covariances), rtol=1e-7)
        assert_allclose(model.predict_proba(queries), reference.compute_softmax(joint), atol=1e-7)
        assert_allclose(model.score_samples(queries), np.logaddexp.reduce(joint, axis=1), rtol=1e-7)


def test_ridge_matches_reference_with_many_columns():
    """Above 200 columns, the eigenvalues that exceed the floor are counted before any are computed."""
    X, y, queries = make_blobs((200, 210), 210)
    for rows, points in ((X, queries), (X.cumsum(axis=1), queries.cumsum(axis=1))):
        expected = reference.compute_distances(
            points, LDA().fit(rows, y).means_, reference.compute_repaired_covariances(rows, y, 1)
        )
        assert_allclose(LDA().fit(rows, y).mahalanobis(points), expected)


@pytest.mark.parametrize("large_count", [40, 104, 106, 120, 200])
def test_median_eigenvalue_by_inertia_matches_eigendecomposition(large_count):
    """For `large_count` near 105, the submatrix bound is inconclusive and the full matrix is factorized."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(210, 210)))[0]
    values = np.where(np.arange(210) < large_count, 1.0, 0.1)
    pooled = rank.ScaledCovariances(
        Covariances.from_matrices((axes * values @ axes.T)[None]), np.ones(210), np.zeros((1, 210))
    )
    assert_allclose(pooled.compute_median_eigenvalue(0.3), min(np.median(values), 0.3))


def add_zero_variance_columns(X, y, queries):
    X[y == 0, :2] = 1
    return append_columns(X, 3.0, y), y, append_columns(queries, 3.5, 1.0)


@pytest.mark.parametrize(
    "estimator",
    [
        *(QDA(), LDA(), RDA(0.3), QDA(singular="pinv"), QDA(shrinkage="auto"), LDA(shrinkage="auto"), MQDF(3)),
        *(RDA(pooling, 0.2, target) for pooling in (0, 0.4, 1) for target in ("identity", "diagonal")),
        RDA(0, 0.2, "diagonal", singular="pinv"),
        Fisher(),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    "problem",
    [
        make_wide_data(d=90),
        make_blobs((1, 2, 4, 5) * 6, 20),
        add_zero_variance_columns(*make_wide_data(d=90)),
        add_zero_variance_columns(*make_blobs((4,) * 20, 20)),
    ],
    ids=["wide", "many small classes", "wide, zero variance", "small, zero variance"],
)
@pytest.mark.parametrize("weight", [None, 40])
def test_outputs_are_invariant_to_storage_format(estimator, problem, weight, monkeypatch):
    X, y, queries = problem
    methods = [name for name in ("decision_function", "mahalanobis", "relative_distance") if hasattr(estimator, name)]
    low_rank_outputs = [getattr(estimator.fit(X, y, weight), name)(queries) for name in methods]
    for module in (accumulation, scatter):
        monkeypatch.setattr(module, "is_low_rank_smaller", lambda *sizes: False)
    monkeypatch.setattr(rank, "LOW_RANK_RATIO", 1000)
    for name, expected in zip(methods, low_rank_outputs, strict=True):
        actual = getattr(estimator.fit(X, y, weight), name)(queries)
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max(), err_msg=name)


@parametrize_estimators({"qda": QDA, "distance": Distance, "lda": LDA, "fisher": Fisher})
def test_repair_warns_once_and_singular_option_disables_it(make):
    X, y, queries = make_blobs((12, 200, 40) if make in (QDA, Distance) else (7, 7, 3), 10)
    with pytest.warns(
        fastgd.RepairWarning, match=r'(Class 0 has 12|Class 2 has 3|has 17) rows.*singular="pinv"'
    ) as records:
        model = make().fit(X, y)
        model.partial_fit(X[:1], y[:1]).predict(queries)
    assert [warning.filename for warning in records] == [__file__]
    assert model.repaired_.tolist() == [True, make in (LDA, Fisher), True]
    with warnings.catch_warnings(action="error"):
        unregularized = make(singular="pinv").fit(X, y)
    assert not unregularized.repaired_.any()
    if make in (QDA, LDA):
        for model in (unregularized, make(singular="raise").fit(X, y)):
            assert_allclose(
                model.predict_proba(queries), reference.compute_posteriors(X, y, queries, make is LDA), atol=1e-9
            )


def test_fit_does_not_warn_if_singular_or_unrepaired():
    with warnings.catch_warnings(action="error"):
        assert QDA().fit(*make_wide_data()[:2]).repaired_.all()
        assert not QDA().fit(*make_blobs((17, 17), 10)[:2]).repaired_.any()
        assert not QDA().fit(*make_blobs((5, 5), 4)[:2]).repaired_.any()
        assert not QDA(shrinkage=0.1).fit(*make_blobs((12, 12), 10)[:2]).repaired_.any()


def test_p_values_of_repaired_model_use_unregularized_distribution():
    X, y, queries = make_blobs((13, 14), 10)
    assert_array_equal(QDA().fit(X, y).p_values(queries), QDA(singular="raise").fit(X, y).p_values(queries))


@pytest.mark.parametrize("singular", ["floor", "pinv"])
@pytest.mark.parametrize(
    "problem",
    [
        make_blobs((12, 300, 3), 10),
        make_wide_data(d=90),
        make_blobs((3,) * 20, 20),
        add_zero_variance_columns(*make_blobs((200,) * 3)),
    ],
    ids=["few samples", "wide", "many small classes", "zero variance"],
)
def test_scalings_and_rotations_reproduce_posteriors(problem, singular):
    X, y, queries = problem
    X = append_columns(X, X[:, 0])
    queries = append_columns(queries, queries[:, 0] + 0.1)
    model = QDA(singular=singular).fit(X, y)
    deviances = [
        np.square((queries - mean) @ rotation / np.sqrt(scaling)).sum(axis=1) + np.log(scaling).sum()
        for mean, rotation, scaling in zip(model.means_, model.rotations_, model.scalings_, strict=True)
    ]
    expected = reference.compute_softmax(np.log(model.priors_) - np.transpose(deviances) / 2)
    assert_allclose(model.predict_proba(queries), expected, atol=1e-6)


def test_ridge_preserves_weak_signal_under_strong_baseline():
    rng = np.random.default_rng(1)
    y = np.arange(460) % 4
    wavelengths = np.linspace(-1, 1, 250)
    peaks = np.exp(-np.square((wavelengths - rng.uniform(-1, 1, (6, 1))) / 0.1))
    amounts = 2e-3 * rng.normal(size=(4, 6))[y] + 3e-4 * rng.normal(size=(460, 6))
    X = (
        0.05 * rng.normal(size=(460, 2)) @ [wavelengths**0, wavelengths]
        + amounts @ peaks
        + 2e-5 * rng.normal(size=(460, 250))
    )
    for make in (LDA, QDA, Distance, Fisher):
        assert make().fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.95


@pytest.mark.parametrize("rotated", [False, True])
def test_singular_low_variance_class_has_high_recall(rotated):
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 3
    X = rng.normal(size=(6000, 5)) * np.array([1, 3, 40])[y, None] + np.array([0, 4, 150])[y, None]
    X[y == 0, 4] = 0
    X = X @ np.linalg.qr(rng.normal(size=(5, 5)))[0] if rotated else X
    assert QDA().fit(X[:1500], y[:1500]).score(X[1500::3], y[1500::3]) > 0.97


@parametrize_estimators({"qda": QDA, "lda": LDA, "fisher": Fisher, "diagonal": lambda: RDA(0, 1, "diagonal")})
@pytest.mark.parametrize(("size", "dtype"), [(1e-33, "f4"), (1e-22, "f8"), (1e-200, "f8")])
def test_negligible_column_is_treated_as_constant(make, size, dtype):
    X, y, queries = make_blobs((60,) * 3, 6)
    negligible = size * np.random.default_rng(0).standard_normal(len(X))
    actual = compute_scores(make().fit(append_columns(X, negligible).astype(dtype), y), append_columns(queries, 1e-9))
    assert_allclose(
        actual, compute_scores(make().fit(append_columns(X, 0).astype(dtype), y), append_columns(queries, 0)), atol=1e-9
    )


def test_auto_shrinkage_ignores_negligible_column():
    X, y, queries = make_blobs((60,) * 3, 6)
    model = LDA(shrinkage="auto").fit(append_columns(X, 1e-33 * X[::-1, 0]), y)
    assert_array_equal(
        model.predict_proba(append_columns(queries, 1e-9)), model.predict_proba(append_columns(queries, 0))
    )


def test_fractional_weights_do_not_reduce_sample_deficit():
    X, y, _ = make_blobs((12, 300), 10)
    assert QDA().fit(X, y, len(y) / (2 * np.bincount(y)[y]) + 0.01).repaired_.tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "max_memory_ratio"),
    [
        (QDA, (400, 1000, 100), 12),
        (QDA, (3000, 300, 750), 12),
        (lambda: RDA(0.5, 0.5), (400, 1000, 100), 12),
        (lambda: RDA(0.5, 0.5), (200, 10_000, 4), 6),
        (lambda: RDA(0.5), (200, 10_000, 4), 6),
        (lambda: RDACV(targets=["identity"]), (100, 10_000, 10), 14),
        (LDA, (4050, 64, 4000), 12),
    ],
)
def test_fit_memory_is_linear_in_input_size(make, shape, max_memory_ratio, measure_peak_bytes):
    n, d, classes = shape
    X = np.random.default_rng(0).standard_normal((n, d))
    y = np.arange(n) % classes
    assert measure_peak_bytes(lambda: make().set_params(n_jobs=2).fit(X, y)) < max_memory_ratio * X.nbytes


@pytest.mark.slow
@parametrize_estimators({"lda": LDA, "qda": QDA})
def test_separator_memory_is_linear_with_many_classes(make, measure_peak_bytes):
    y = np.arange(80_000) % 20_000
    X = append_columns(np.random.default_rng(0).standard_normal((80_000, 15)), y)
    assert measure_peak_bytes(lambda: assert_array_equal(make().fit(X, y).predict(X[:50]), y[:50])) < 12 * X.nbytes


@pytest.mark.slow
def test_mqdf_on_dask_allocates_no_matrix_per_class(measure_peak_bytes):
    X = np.random.default_rng(0).standard_normal((3000, 300))
    y = np.arange(3000) % 300
    rows = da.from_array(X, (500, 300))
    assert measure_peak_bytes(lambda: MQDF(5).fit(rows, y)) < 10 * X.nbytes


def test_mqdf_limits_components_by_class_size():
    X, y, _ = make_wide_data((8, 23, 12, 400), 500)
    assert (MQDF().fit(X, y)._fitted_state.estimate.covariances.scatter.row_counts == [7, 2, 4, 20]).all()


@pytest.mark.parametrize(
    ("make", "name", "min_accuracy"),
    [
        *((LDA, "coffee", 0.97), (LDA, "beef", 0.9), (LDA, "khan_srbct", 0.95), (QDA, "strawberry", 0.89)),
        *((Distance, "indian_pines", 0.73), (MQDF, "khan_srbct", 0.9), (MQDF, "coffee", 0.9)),
    ],
)
def test_accuracy_on_real_data_exceeds_minimum(load_dataset, make, name, min_accuracy):
    X, y, queries, y_test = load_dataset(name)
    assert make().fit(X, y).score(queries, y_test) >= min_accuracy


@pytest.mark.slow
@parametrize_estimators({"qda": QDA, "lda": LDA, "distance": Distance})
@pytest.mark.parametrize("name", ["letter", "sat"])
def test_accuracy_does_not_drop_abruptly_with_more_samples(load_dataset, make, name):
    X, y, queries, y_test = load_dataset(name)
    class_rows = [np.random.default_rng(0).permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
    subsets = (np.concatenate([rows[:count] for rows in class_rows]) for count in range(2, 5 * X.shape[1] + 1))
    accuracies = np.array([make().fit(X[rows], y[rows]).score(queries, y_test) for rows in subsets])
    assert -np.diff(accuracies).min() < 0.1
    if (make, name) != (Distance, "sat"):  # its unregularized accuracy at 2 d rows is that much lower
        assert (np.maximum.accumulate(accuracies) - accuracies).max() < 0.15


def test_repaired_distance_classifier_is_no_worse_than_unregularized_on_sat(load_dataset):
    X, y, queries, y_test = load_dataset("sat")
    class_rows = [np.random.default_rng(0).permutation(np.flatnonzero(y == label)) for label in np.unique(y)]

    def compute_accuracy(count, **options):
        rows = np.concatenate([rows[:count] for rows in class_rows])
        return Distance(**options).fit(X[rows], y[rows]).score(queries, y_test)

    d = X.shape[1]
    assert compute_accuracy(2 * d) == compute_accuracy(2 * d, singular="raise")
    assert all(compute_accuracy(count) >= compute_accuracy(count, singular="raise") for count in range(d + 1, 2 * d))
    assert min(compute_accuracy(count) for count in range(d // 3, d + d // 3)) > 0.8
