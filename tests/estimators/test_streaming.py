"""`ClassStatistics`, `fit_statistics` and `partial_fit`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import OAS

from fastgd import ClassStatistics
from fastgd.estimators import state
from tests import reference
from tests.samples import (
    LDA,
    QDA,
    STREAMING_CLASSIFIERS,
    append_columns,
    compute_scores,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)


def split_batches(n, size):
    return [slice(start, start + size) for start in range(0, n, size)]


@pytest.mark.parametrize("size", [1, 7, 200])
@pytest.mark.parametrize("pooled", [False, True])
def test_summed_batch_statistics_match_reference(size, pooled):
    X, y, _ = make_blobs()
    X = X[np.argsort(-y)] + 1e6
    y = np.array(["a", "bb", "ccc"])[-np.sort(-y)]
    weights = np.arange(90) % 3
    total = sum(
        ClassStatistics(X[batch], y[batch].tolist(), weights[batch], pooled=pooled) for batch in split_batches(90, size)
    )
    priors, means, class_covariances, pooled_covariance = reference.compute_class_moments(
        X.repeat(weights, 0), y.repeat(weights)
    )
    assert total.classes.tolist() == ["a", "bb", "ccc"]
    assert_allclose(total.counts, 90 * priors)
    assert_allclose(total.means, means, rtol=1e-14)
    assert_allclose(
        total.scatter, 90 * pooled_covariance if pooled else class_covariances * total.counts[:, None, None], atol=1e-7
    )


def test_addition_preserves_operands_and_propagates_pooling():
    X, y, _ = make_blobs()
    first = ClassStatistics(X[:40], y[:40])
    second = ClassStatistics(X[40:], y[40:], pooled=True)
    before = first.scatter
    for total in (first + second, second + first):
        assert_allclose(total.scatter, ClassStatistics(X, y, pooled=True).scatter)
    QDA().fit_statistics(first).partial_fit(X, y).partial_fit(X, y)
    assert_array_equal(first.scatter, before)
    with pytest.raises(ValueError, match="pooled=False"):
        QDA().fit_statistics(first + second)


def test_adding_incompatible_statistics_raises():
    X, y, _ = make_blobs()
    frame = pd.DataFrame(X, columns=list("abcd"))
    total = ClassStatistics(frame, y)
    assert LDA().fit_statistics(total).feature_names_in_.tolist() == list("abcd")
    for rows, labels, message in (
        (X[:, :3], y, "3 features"),
        (frame[list("bacd")], y, "names"),
        (X, y.astype(str), "same type"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            total + ClassStatistics(rows, labels)


@parametrize_estimators(STREAMING_CLASSIFIERS)
@pytest.mark.parametrize("size", [1, 4, 37])
@pytest.mark.parametrize(
    "problem", [make_blobs(), make_blobs((30, 3, 20), 6), make_wide_data(d=30)], ids=["regular", "singular", "wide"]
)
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_any_batch_size_matches_single_fit(make, size, problem):
    X, y, queries = problem
    X = append_columns(X, 0.1)[np.argsort(-y)] + 1e6
    y = -np.sort(-y)
    queries = append_columns(queries, 0.1) + 1e6
    expected = compute_scores(make().fit(X, y), queries)
    streamed = make()
    for batch in split_batches(len(y), size):
        streamed.partial_fit(X[batch], y[batch])
    assert_allclose(compute_scores(streamed, queries), expected, atol=1e-7)
    total = pickle.loads(
        pickle.dumps(sum(ClassStatistics(X[batch], y[batch]) for batch in split_batches(len(y), size)))
    )
    assert_allclose(compute_scores(make().fit_statistics(total), queries), expected, atol=1e-7)


@parametrize_estimators(STREAMING_CLASSIFIERS)
def test_partial_fit_supports_late_and_declared_classes(make):
    X, y, queries = make_blobs()
    model = make().partial_fit(X[y == 2], y[y == 2], classes=[0, 1, 2])
    assert not hasattr(model, "ranks_")
    with pytest.raises(ValueError, match="got 1 class"):
        model.predict(queries)

    two_class_model = make().fit(X[y != 1], y[y != 1])
    assert_array_equal(model.partial_fit(X[y == 0], y[y == 0]).predict(queries), two_class_model.predict(queries))
    if hasattr(model, "predict_proba"):
        assert_allclose(
            model.predict_proba(queries), np.insert(two_class_model.predict_proba(queries), 1, 0, axis=1), atol=1e-12
        )
        assert_allclose(model.mahalanobis(queries), np.insert(two_class_model.mahalanobis(queries), 1, np.inf, axis=1))
    assert_allclose(
        compute_scores(model.partial_fit(X[y == 1], y[y == 1]), queries),
        compute_scores(make().fit(X, y), queries),
        atol=1e-12,
    )


def test_invalid_batch_leaves_model_unchanged():
    X, y, queries = make_blobs()
    model = QDA().partial_fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])
    before = model.predict_proba(queries)
    invalid_rows = X.copy()
    invalid_rows[-1, 2] = np.nan
    for batch in (
        (invalid_rows, y + 1),
        (X[:, :2], y),
        (X, y.astype(str)),
        (X * 1e200, y),
        (X, y, None, -np.ones(90)),
        (X, y, ["a"]),
    ):
        with pytest.raises((ValueError, TypeError)):
            model.partial_fit(*batch)
    assert_array_equal(model.statistics_.counts, np.bincount(y))
    assert_array_equal(QDA().fit_statistics(model.statistics_).predict_proba(queries), before)


def test_partial_fit_does_not_modify_copies():
    X, y, queries = make_blobs()
    model = QDA().partial_fit(X[:30], y[:30]).partial_fit(X[30:60], y[30:60])
    copies = [model.with_priors(None), copy.copy(model), copy.deepcopy(model)]
    before = model.predict_proba(queries)
    model.partial_fit(X[60:], y[60:])
    for model_copy in copies:
        assert_array_equal(model_copy.predict_proba(queries), before)
        assert model_copy.statistics_.counts.sum() == 60


def test_partial_fit_defers_factorization(monkeypatch):
    X, y, queries = make_blobs()
    builds = []
    build = state.build_gaussian_model
    model = QDA()
    monkeypatch.setattr(state, build.__name__, lambda *arguments: builds.append(1) or build(*arguments))
    for batch in split_batches(90, 5):
        model.partial_fit(X[batch], y[batch])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model.predict, [queries] * 16))
    assert len(builds) == 1


def test_concurrent_predictions_see_complete_batches():
    X, y, queries = make_blobs((2000,) * 3, 30, queries=5)
    expected_distances = [QDA().fit(X[:stop], y[:stop]).mahalanobis(queries) for stop in range(600, 6001, 100)]
    model = QDA().fit(X[:600], y[:600])
    with ThreadPoolExecutor(4) as pool:
        futures = []
        for batch in split_batches(6000, 100)[6:]:
            futures += [pool.submit(model.mahalanobis, queries) for _ in range(4)]
            model.partial_fit(X[batch], y[batch])
    for future in futures:
        assert np.abs(future.result() - expected_distances).max(axis=(1, 2)).min() < 1e-9


@pytest.mark.parametrize(
    ("options", "name"),
    [({"shrinkage": "auto"}, "shrinkage"), ({"covariance_estimator": OAS()}, "covariance_estimator")],
)
def test_row_based_options_raise_in_partial_fit(options, name):
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match=name):
        LDA(**options).partial_fit(X, y)
    with pytest.raises(ValueError, match=name):
        QDA(**options).fit_statistics(ClassStatistics(X, y))


def test_partial_fit_memory_is_bounded(measure_peak_bytes):
    def fit_in_batches(model, X, y):
        for batch in split_batches(len(y), len(y) // 4):
            model.partial_fit(X[batch], y[batch])
        model.predict(X[:1])

    X, y, _ = make_wide_data((8, 8), 40_000)
    assert measure_peak_bytes(lambda: fit_in_batches(QDA(), X, y)) < 20 * X.nbytes
    X, y, _ = make_blobs((4,) * 400, 100)
    assert measure_peak_bytes(lambda: fit_in_batches(LDA(), X, y)) < 400 * 100 * 100 * 8 / 6


def test_tiny_weights_are_preserved_by_pickling():
    X, y, queries = make_blobs((100,) * 3, 20)
    weights = np.where(np.arange(300) % 7, 1, 1e-40)
    batch_statistics = (
        pickle.loads(pickle.dumps(ClassStatistics(X[batch], y[batch], weights[batch])))
        for batch in split_batches(300, 15)
    )
    assert_allclose(
        compute_scores(QDA().fit_statistics(sum(batch_statistics)), queries),
        compute_scores(QDA().fit(X, y, weights), queries),
        atol=1e-9,
    )


def test_partial_fit_validates_priors_and_cost():
    X, y, queries = make_blobs()
    for name, value in (("priors", [-1, 2, 0]), ("cost", [[1]])):
        with pytest.raises(ValueError, match=name):
            QDA(**{name: value}).partial_fit(X, y)
    model = QDA(priors=[0.2, 0.3, 0.5]).partial_fit(X[y < 2], y[y < 2]).partial_fit(X[y == 2], y[y == 2])
    with pytest.raises(ValueError, match="priors"):
        model.partial_fit(X[:1], [7])
    assert model.predict_proba(queries).shape == (25, 3)


def test_large_integer_labels_remain_distinct():
    X, y, _ = make_blobs(spread=20)
    labels = y.astype(np.uint64) + 2**60
    model = QDA().partial_fit(X, labels, classes=[2**60 + k for k in range(3)])
    assert_array_equal(model.predict(X), labels, strict=True)
    assert QDA().fit(X, [[1, 2**63, 2**63 + 1][k] for k in y]).classes_.tolist() == [1, 2**63, 2**63 + 1]
