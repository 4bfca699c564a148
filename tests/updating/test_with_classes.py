"""`with_classes` equals a refit to those classes, or keeps a shared covariance."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.covariance import OAS

import fastgd
from tests.samples import LDA, MQDF, QDA, RDA, Distance, Fisher, compute_scores, make_blobs, parametrize_estimators

PER_CLASS_CLASSIFIERS = {
    "qda": QDA,
    "rda": lambda: RDA(0.4, 0.1, df=5),
    "mqdf": lambda: MQDF(2),
    "predictive": lambda: RDA(0.4, 0.1, predictive=True),
    "distance": Distance,
    "fisher": Fisher,
    "auto": lambda: QDA(solver="eigen", shrinkage="auto"),
    "external": lambda: QDA(solver="eigen", covariance_estimator=OAS()),
}
SHARED_CLASSIFIERS = {
    "lda": lambda: LDA(ddof=1),
    "shrunk": lambda: LDA("eigen", 0.3),
    "rda": lambda: RDA(1, 0.2, "diagonal"),
    "distance": lambda: Distance("pooled"),
    "auto": lambda: LDA("eigen", "auto"),
    "predictive": lambda: RDA(1, 0.1, predictive=True),
    "robust": lambda: LDA(robust=True),
}


def save_and_load(model, directory, statistics=True):
    fastgd.save(model, directory / "model.npz", statistics=statistics)
    return fastgd.load(directory / "model.npz")


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@parametrize_estimators(PER_CLASS_CLASSIFIERS)
@pytest.mark.parametrize("d", [4, 100])
def test_per_class_model_equals_refit(make, d, tmp_path):
    X, y, queries = make_blobs((30, 4, 36, 25), d, spread=0.3)
    model = make().fit(X + 1e6, y)
    original_scores = compute_scores(model, queries + 1e6)
    selected = model.with_classes([3, 0, 2])
    expected = compute_scores(make().fit(X[y != 1] + 1e6, y[y != 1]), queries + 1e6)
    for actual in (selected, save_and_load(selected, tmp_path), save_and_load(model, tmp_path).with_classes({0, 2, 3})):
        assert_array_equal(actual.classes_, [0, 2, 3])
        assert_allclose(compute_scores(actual, queries + 1e6), expected, atol=1e-7)
    assert_array_equal(compute_scores(model, queries + 1e6), original_scores)


@parametrize_estimators(SHARED_CLASSIFIERS)
def test_shared_covariance_is_kept(make, tmp_path):
    X, y, queries = make_blobs((30, 40, 36, 25))
    model = make().fit(X, y)
    probabilities = model.predict_proba(queries)[:, [0, 3]]
    selected = model.with_classes([0, 3])
    inference_model = save_and_load(model, tmp_path, statistics=False).with_classes([0, 3])
    for actual in (selected, save_and_load(selected, tmp_path), save_and_load(inference_model, tmp_path, False)):
        assert_allclose(actual.mahalanobis(queries), model.mahalanobis(queries)[:, [0, 3]])
        assert_allclose(actual.predict_proba(queries), probabilities / probabilities.sum(axis=1, keepdims=True))
        assert_allclose(actual.means_, model.means_[[0, 3]])


@pytest.mark.parametrize("ddof", [0, 1])
def test_updates_after_selection_keep_the_pooled_degrees_of_freedom(ddof, tmp_path):
    X, y, queries = make_blobs((1, 60, 1), d=8)
    model = LDA(ddof=ddof).fit(X, y)
    selected = save_and_load(model.with_classes([0, 2]), tmp_path)
    for estimator in (model, selected):
        estimator.partial_fit(queries[:3], [0, 2, 2], decay=0.9).remove_samples(queries[:1], [0])
    assert_allclose(selected.mahalanobis(queries), model.mahalanobis(queries)[:, ::2])
    assert_allclose(LDA(ddof=ddof).fit_statistics(model.statistics_[[0, 2]]).coef_, selected.coef_)


def test_p_values_keep_the_pooled_degrees_of_freedom(tmp_path):
    X, y, queries = make_blobs((3, 60, 4), d=8)
    model = LDA().fit(X, y)
    selected = model.with_classes([0, 2])
    rebuilt = LDA().fit_statistics(selected.statistics_)
    for actual in (selected, rebuilt, save_and_load(selected, tmp_path, statistics=False)):
        assert_allclose(actual.p_values(queries), model.p_values(queries)[:, ::2], 1e-6)


def test_arguments_are_restricted_to_the_classes():
    X, y, queries = make_blobs()
    cost = np.array([[0, 1, 9], [1, 0, 2], [3, 1, 0]])
    expected = QDA(priors=[0.4, 0.6], cost=cost[::2, ::2]).fit(X[y != 1], y[y != 1])
    for priors, class_cost in [([0.2, 0.5, 0.3], cost.tolist()), ({0: 0.2, 1: 0.5, 2: 0.3}, pd.DataFrame(cost))]:
        selected = QDA(priors=priors, cost=class_cost).fit(X, y).with_classes([0, 2])
        for actual in (selected, clone(selected).fit(X[y != 1], y[y != 1])):
            assert_allclose(actual.predict_proba(queries), expected.predict_proba(queries))
            assert_array_equal(actual.predict(queries), expected.predict(queries))
    assert LDA(n_components=2).fit(X, y).with_classes([0, 1]).transform(queries).shape == (25, 1)


def test_known_parameters_and_feature_names_are_selected():
    means = pd.DataFrame(np.eye(3), columns=list("abc"))
    model = QDA.from_parameters(means, [np.eye(3), 2 * np.eye(3), 3 * np.eye(3)], classes=list("xyz"))
    selected = model.with_classes(["z", "x"])
    assert_allclose(selected.mahalanobis(means), model.mahalanobis(means)[:, ::2])
    assert_allclose(selected.priors_, 0.5)
    assert selected.feature_names_in_.tolist() == list("abc")


@pytest.mark.parametrize(("classes", "message"), [([0, 5], "label 5"), ([1, 1], "at least 2"), ([0, 3], "one")])
def test_invalid_classes_raise(classes, message):
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match=message):
        LDA().partial_fit(X, y, classes=[0, 1, 2, 3]).with_classes(classes)
