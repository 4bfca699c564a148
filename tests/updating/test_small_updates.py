"""A small update reuses the earlier factors, and equals a model that is built from the same statistics."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastgd
from fastgd.estimators import state
from tests.samples import LDA, QDA, RDA, Distance, append_columns, make_blobs, parametrize_estimators

LINEAR_CLASSIFIERS = {
    "lda": LDA,
    "shrunk": lambda: LDA("eigen", 0.1, ddof=1, priors="uniform"),
    "rda": lambda: RDA(1, 0.5, temperature=3),
    "distance": lambda: Distance("pooled"),
}


@pytest.fixture
def full_builds(monkeypatch):
    """Provide a list that gains an element for each model that is built from its statistics alone."""
    calls = []
    build_model = state.build_gaussian_model
    monkeypatch.setattr(state, "build_gaussian_model", lambda *arguments: calls.append(1) or build_model(*arguments))
    return calls


def assert_equals_rebuilt(model, queries, methods=("decision_function", "predict_log_proba")):
    """Compare `model` with one that is built from its statistics, which adds one element to `full_builds`."""
    expected = clone(model).fit_statistics(model.statistics_)
    for method in methods:
        assert_allclose(getattr(model, method)(queries), getattr(expected, method)(queries), 1e-8, 1e-7)
    assert_array_equal(model.predict_top_k(queries, 2), expected.predict_top_k(queries, 2))


def apply_updates(model, X, y, new_rows):
    """Yield `model` after each kind of small update."""
    yield model.remove_samples(X[:1], y[:1])
    yield model.partial_fit(new_rows[:1], [1], sample_weight=[1.5])
    yield model.partial_fit(new_rows[1:3], [0, 0])
    yield model.remove_samples(X[1:2], y[1:2]).partial_fit(new_rows[3:4], [1], decay=0.9995)


@parametrize_estimators(LINEAR_CLASSIFIERS)
@pytest.mark.parametrize(("sizes", "offset"), [((1500, 1500), 0), ((1000, 1000, 1000), 1e6)])
def test_linear_updates_need_no_factorization(make, sizes, offset, full_builds):
    X, y, queries = make_blobs(sizes, d=128, spread=0.2)
    X, queries = (append_columns(rows + offset, 7.0) for rows in (X, queries))
    model = make().fit(X, y)
    model.partial_fit(queries[-1:], [0]).predict(queries)
    full_builds.clear()
    for updated in apply_updates(model, X, y, queries):
        assert_equals_rebuilt(updated, queries)
    for label in (-1, -1, 9):  # new classes
        assert_equals_rebuilt(model.partial_fit(queries[5:6] + np.eye(1, 129) * label, [label]), queries)
    assert len(full_builds) == 7
    assert_equals_rebuilt(model, queries, ["mahalanobis"])


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("make", [LDA, lambda: LDA("eigen", 0.01), QDA])
def test_updates_that_change_the_rank_or_the_repair_equal_a_rebuilt_model(make):
    X, y, queries = make_blobs((400, 400, 400), d=128, spread=0.2)
    X = append_columns(X, np.arange(len(X)) < 12, *([0.0] if make is LDA else []))
    queries = np.pad(queries, [(0, 0), (0, X.shape[1] - 128)], constant_values=0.1)
    model = make().fit(X, y)
    for i in range(12):  # a column becomes constant
        model.remove_samples(X[i : i + 1], y[i : i + 1]).predict(queries)
    assert_equals_rebuilt(model, queries)
    for row in (queries[0], queries[1], 1e4 * queries[2]):  # it varies again, and an outlier follows
        assert_equals_rebuilt(model.partial_fit([row], [0]), queries)


@pytest.mark.parametrize(
    ("make", "size"), [(QDA, 200), (lambda: RDA(0, 0.2, df=4), 200), (lambda: QDA(reg_param=0.1), 9)]
)
def test_only_changed_classes_are_factorized(make, size, full_builds, tmp_path):
    X, y, queries = make_blobs((size,) * 10, d=64, spread=0.3)
    model = make().fit(X, y)
    model.predict(queries)
    full_builds.clear()
    methods = ("predict_log_proba", "mahalanobis", "score_samples")
    for updated in apply_updates(model, X, y, queries):
        assert_equals_rebuilt(updated, queries, methods)
    assert_equals_rebuilt(model.partial_fit(X[y == 3] + 0.5, [-1] * size), queries, methods)
    assert len(full_builds) == 5
    assert_allclose(model.predict_proba(queries.astype(np.float32)), model.predict_proba(queries), atol=1e-3)
    fastgd.save(model, tmp_path / "model.npz")
    assert_allclose(fastgd.load(tmp_path / "model.npz").mahalanobis(queries), model.mahalanobis(queries), 1e-12)


def test_small_class_repairs_the_unchanged_classes_too():
    X, y, queries = make_blobs((200,) * 10, d=64)
    model = QDA().fit(X, y).remove_samples(X[y == 0][:100], y[y == 0][:100])
    with pytest.warns(fastgd.RepairWarning):
        assert_equals_rebuilt(model, queries)
    assert model.repaired_.all()


def test_copies_and_new_arguments_do_not_share_an_update():
    X, y, queries = make_blobs((500, 500, 500), d=128, spread=0.2)
    model = LDA("eigen").fit(X, y)
    model.partial_fit(queries[:1], [0]).predict(queries)
    branch = copy.copy(model).partial_fit(queries[1:2], [1])
    model.partial_fit(queries[2:3], [2])
    for estimator in (branch, model, pickle.loads(pickle.dumps(model)), model.with_priors([0.1, 0.2, 0.7])):
        assert_equals_rebuilt(estimator, queries)
        assert_equals_rebuilt(copy.copy(estimator).partial_fit(queries[3:4], [0]), queries)
    assert_equals_rebuilt(model.set_params(shrinkage=0.5).partial_fit(queries[4:5], [0]), queries)
