"""The search's shared pooled axes, its screening, and its treatment of small and unscored classes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

import fastgd
from benchmarks.small_classes import draw_training_rows
from fastgd.models.selection import grid_search, leave_one_out
from tests import predictive_reference, reference
from tests.samples import RDA, RDACV, append_columns, make_blobs

SIZES = (12, 2, 9, 3, 5, 9)


def make_problem(name):
    X, y, _ = make_blobs(SIZES, 25 if name == "low rank" else 70, spread=0.3)
    if name == "mixed scales":
        X = append_columns(X * np.geomspace(1e-3, 1e3, 70) + 1e4, 7.0, X[:, 0])
    return X, y


@pytest.mark.parametrize("name", ["low rank", "wide", "mixed scales"])
@pytest.mark.parametrize("predictive", [False, True])
def test_pooled_axes_match_input_coordinates(name, predictive, monkeypatch):
    X, y = make_problem(name)
    weights = 1 + np.arange(len(y)) % 2
    # The prior variances follow the fold's diagonal target on the axes, and the full one otherwise.
    targets = ["identity"] if predictive else ["identity", "diagonal"]
    search = RDACV((0, 0.3, 1), (1e-3, 0.5, 1), targets, predictive=predictive, scoring="neg_log_loss")
    actual = search.fit(X, y, weights).cv_results_["mean_test_score"]
    monkeypatch.setattr(leave_one_out, "_supports_pooled_axes", lambda *_: False)
    assert_allclose(actual, search.fit(X, y, weights).cv_results_["mean_test_score"], rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_wide_search_is_invariant_to_a_common_scale(scale):
    X, y = make_problem("wide")
    search = RDACV((0.3,), (0.5, 0.9), ["identity"])
    expected = search.fit(X, y).predict_log_proba(X)
    assert_allclose(search.fit(scale * X, y).predict_log_proba(scale * X), expected, atol=1e-6)


def test_wide_search_factorizes_only_the_selected_model(monkeypatch):
    monkeypatch.delattr(leave_one_out.InputCoordinates, "invert_covariances")
    search = RDACV(shrinkages=np.geomspace(1e-4, 1, 32)).fit(*make_problem("wide"))
    assert set(search.cv_results_["param_target"]) == {"identity", "diagonal"}


@pytest.mark.parametrize("d", [4, 70])
@pytest.mark.parametrize("pooling", [0.4, 1])
def test_predictive_leave_one_out_matches_reference(d, pooling):
    """The reference refits the moments, and keeps the poolings, the target and the prior of the full data."""
    X, y, _ = make_blobs(SIZES, d, spread=0.3)
    priors, all_means, all_covariances, all_pooled = reference.compute_class_moments(X, y)
    poolings = predictive_reference.compute_class_poolings(np.array(SIZES), d, pooling)[:, None, None]
    variances = np.einsum("kii->k", (1 - poolings) * all_covariances + poolings * all_pooled) / d
    prior_variances = predictive_reference.compute_prior_variances(X, y, 0.3, "identity")
    expected = []
    for i in range(len(y)):
        labels = np.delete(y, i)
        _, means, class_covariances, pooled = reference.compute_class_moments(np.delete(X, i, axis=0), labels)
        C = 0.7 * ((1 - poolings) * class_covariances + poolings * pooled) + 0.3 * np.multiply.outer(
            variances, np.eye(d)
        )
        ratios = np.bincount(labels) * prior_variances
        C += (prior_variances / (1 + ratios))[:, None, None] * (C if pooling == 1 else pooled)
        means = (all_means.mean(axis=0) + ratios[:, None] * means) / (1 + ratios[:, None])
        expected.append(reference.compute_log_joint(X[[i]], priors, means, C)[0])
    actual = fastgd.leave_one_out(RDA(pooling, 0.3, predictive=True), X, y, max_refits=0)
    assert_allclose(actual, reference.compute_softmax(np.array(expected)), atol=1e-9)


@pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss"])
def test_screening_scores_its_finalists_on_all_rows(scoring, monkeypatch, tmp_path):
    X, y, _ = make_blobs((60,) * 20, 6)
    search = RDACV(scoring=scoring).fit(X, y)
    monkeypatch.setattr(grid_search, "_MIN_SCREENED_MULTIPLY_ADDS", 0)
    screened = RDACV(scoring=scoring).fit(X, y)
    results = screened.cv_results_
    assert np.count_nonzero(~results["is_estimated"]) == 3
    assert not results["is_estimated"][screened.best_index_]
    assert screened.best_score_ == pytest.approx(results["mean_test_score"].max())
    exact = RDACV([screened.pooling_], [screened.shrinkage_], [screened.target_], scoring=scoring).fit(X, y)
    assert screened.best_score_ == pytest.approx(exact.best_score_)
    assert screened.best_score_ == pytest.approx(search.best_score_, abs=0.015)
    fastgd.save(screened, tmp_path / "model")
    assert_array_equal(fastgd.load(tmp_path / "model").cv_results_["is_estimated"], results["is_estimated"])


@pytest.mark.parametrize(("sizes", "expected"), [((30, 30, 3), True), ((4, 4, 5), False), ((300, 300, 30), False)])
def test_only_small_classes_select_predictive(sizes, expected, tmp_path):
    X, y, queries = make_blobs(sizes, 10)
    fastgd.save(RDACV((0.5, 1), (0.1,)).fit(X, y), tmp_path / "model")
    search = fastgd.load(tmp_path / "model")
    assert search.predictive_ is expected
    assert search.cv_results_["params"][search.best_index_] == search.best_params_
    assert_allclose(search.predict_proba(queries), RDA(**search.best_params_).fit(X, y).predict_proba(queries))
    assert RDACV((1,), (0.1,), predictive=not expected).fit(X, y).predictive_ is not expected


@pytest.mark.parametrize("pooling", [0.5, 1])
def test_predictive_split_scores_match_refits(pooling):
    X, y, _ = make_blobs((30, 30, 4))
    train, test = y.argsort().reshape(-1, 2).T
    search = RDACV([pooling], [0.1], cv=[(train, test)], predictive=True, scoring="neg_log_loss").fit(X, y)
    posteriors = RDA(**search.best_params_).fit(X[train], y[train]).predict_proba(X[test])
    assert search.best_score_ == pytest.approx(-log_loss(y[test], posteriors), rel=1e-5)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize(("priors", "expected"), [(None, 40 / 42), ("uniform", 0.5)])
def test_single_row_classes_count_as_misclassified(cv, priors, expected):
    X, y, _ = make_blobs((20, 1, 20, 1), spread=30)
    with pytest.warns(UserWarning, match=r"2 of 4 classes \(1, 3\) have only one distinct row"):
        search = RDACV((1,), (0.1,), cv=cv, priors=priors).fit(X, y)
    assert search.best_score_ == pytest.approx(expected)


def test_mixture_counts_single_row_classes_as_misclassified():
    X, y, _ = make_blobs((20, 1, 20, 1), spread=30)
    with pytest.warns(UserWarning, match="2 of 4 classes"):
        results = fastgd.MixtureDiscriminantAnalysis(priors="uniform").fit(X, y).cv_results_
    assert results["accuracy"].max() == pytest.approx(0.5)
    assert results["log_loss"].min() >= 0.5 * np.log(4)


def test_omitted_classes_are_named():
    X, y, _ = make_blobs(spread=30)
    with pytest.warns(UserWarning, match=r"1 of 3 classes \(2\) .* omit them"):
        RDACV((1,), (0.1,)).fit(X, y, groups=np.where(y == 2, 0, np.arange(90) % 6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot be held out")
@pytest.mark.parametrize(
    ("name", "row_count", "accuracy", "recall"), [("clinc150", 1, 0.77, 0.45), ("optdigits", 2, 0.85, 0.6)]
)
def test_search_recalls_small_classes_on_real_data(load_dataset, name, row_count, accuracy, recall):
    X, y, queries, y_test = load_dataset(name)
    rows, small_classes = draw_training_rows(y, row_count, seed=0)
    is_correct = RDACV().fit(X[rows], y[rows]).predict(queries) == y_test
    assert is_correct.mean() >= accuracy
    assert is_correct[np.isin(y_test, small_classes)].mean() >= recall
