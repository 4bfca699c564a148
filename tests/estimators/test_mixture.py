"""`MixtureDiscriminantAnalysis`: EM, scores and the hyperparameter search."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.utils import estimator_checks

import fastgd
from fastgd.backends.cpu.fast_paths import select_scorer
from fastgd.backends.cpu.pruning import PrunedDevianceScorer, PrunedScorer
from fastgd.fitting.factorization.whitening import whiten_vectors
from fastgd.validation.rows import to_rows
from tests import reference
from tests.samples import MDA, QDA, append_columns, get_prediction_methods, make_blobs, make_wide_data

FIXED_PARAMS = {"pooling": 0.2, "shrinkage": 0.05, "target": "identity", "df": np.inf, "temperature": 1, "tol": 0}


def make_clusters(sizes=(150,) * 6, d=4, spread=2.0, class_count=2, query_count=300):
    X, y, queries = make_blobs(sizes, d, query_count, spread)
    return X, y % class_count, queries, np.arange(query_count) % len(sizes) % class_count


def compute_component_covariances(model):
    """Return each component's covariance, recovered from its whitening factor."""
    score_function = model._model.factors.score_function
    d = model.n_features_in_
    whiteners = [
        whiten_vectors(score_function.select_means(np.array([m])), np.eye(d))
        for m in range(score_function.output_count)
    ]
    return np.linalg.inv([whitener @ whitener.T for whitener in whiteners])


@pytest.mark.parametrize("covariance", ["full", "shared", "low_rank"])
@pytest.mark.parametrize("target", ["identity", "diagonal"])
def test_em_step_matches_reference(covariance, target):
    X, y, _, _ = make_clusters(d=7, spread=1.5)
    X = X * np.arange(1, 8)
    options = FIXED_PARAMS | {"covariance": covariance, "target": target, "rank": 2}
    before, after = (MDA(3, max_iter=steps, **options).fit(X, y) for steps in (2, 3))
    parts = before.component_weights_, before.component_means_, np.split(compute_component_covariances(before), 2)
    weights, means, covariances = reference.run_em_step(X, y, *parts, options)
    assert_allclose(after.component_weights_, weights, atol=1e-3)
    assert_allclose(after.component_means_, means, atol=0.02)
    assert_allclose(compute_component_covariances(after), covariances, atol=0.003 * covariances.max())


@pytest.mark.parametrize("covariance", ["full", "shared", "low_rank"])
@pytest.mark.parametrize(("df", "temperature"), [(np.inf, 1), (4, 2.5)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 1e-3)])
def test_outputs_match_reference_sum_over_components(covariance, df, temperature, dtype, tolerance):
    X, y, queries, _ = make_clusters((80, 80, 5, 80, 80, 80), 9, 1, class_count=3)
    y[(y == 2) & (np.cumsum(y == 2) > 4)] = 0
    options = FIXED_PARAMS | {"covariance": covariance, "rank": 2, "df": df, "temperature": temperature}
    model = MDA(5, **options).fit(X, y)
    queries = queries.astype(dtype)
    assert model.n_components_[2] < model.n_components_[0]
    means = np.concatenate(model.component_means_)
    covariances = compute_component_covariances(model)
    ends = model.n_components_.cumsum()[:-1]
    component_priors = np.concatenate(
        [prior * weights for prior, weights in zip(model.priors_, model.component_weights_, strict=True)]
    )
    joint = np.column_stack(
        [
            logsumexp(part, 1)
            for part in np.split(
                reference.compute_log_joint(queries, component_priors, means, covariances, df), ends, 1
            )
        ]
    )
    nearest = np.column_stack(
        [part.min(1) for part in np.split(reference.compute_distances(queries, means, covariances), ends, 1)]
    )
    tolerances = {"atol": tolerance, "rtol": tolerance}
    assert_allclose(model.predict_proba(queries), reference.compute_softmax(joint / temperature), **tolerances)
    assert_allclose(model.score_samples(queries), logsumexp(joint, 1), **tolerances)
    assert_allclose(model.mahalanobis(queries), nearest, **tolerances)
    assert_allclose(model.nearest_distance(queries), nearest.min(1), **tolerances)
    assert_array_equal(model.predict(queries), joint.argmax(1))
    assert_array_equal(
        model.with_priors([0, 0.5, 0.5]).predict(queries), 1 + (joint - np.log(model.priors_))[:, 1:].argmax(1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("df", [np.inf, 5])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_pruning_components_preserves_outputs(df, dtype):
    X, y, queries, _ = make_clusters((300,) * 12, 60, 2.5, class_count=3, query_count=3000)
    queries[::20] = (queries[::20] + queries[1::20]) / 2  # some rows on the boundaries
    model = MDA(8, covariance="full", **FIXED_PARAMS | {"df": df}).fit(X, y)
    queries = queries.astype(dtype)
    expected = [
        np.concatenate([method(part) for part in np.split(queries, 30)])
        for method in (model.predict, model.nearest_distance, model.score_samples)
    ]
    for _ in range(2):
        assert_array_equal(model.predict(queries), expected[0])
        assert_array_equal(model.nearest_distance(queries), expected[1])
        assert_allclose(model.score_samples(queries), expected[2], rtol=8 * np.finfo(dtype).eps)
    scorer_types = [
        type(select_scorer(query, to_rows(queries))) for query in (model._model.labels, model._model.nearest)
    ]
    assert scorer_types == [PrunedScorer, PrunedDevianceScorer]


def test_default_search_recovers_clusters_and_reports_best_params(capsys):
    X, y, queries, y_test = make_clusters((200,) * 10 + (15,), 3, 6, query_count=1100)
    y[make_blobs((200,) * 10 + (15,), 3, 1, 6)[1] == 10] = 2
    model = MDA(verbose=True).fit(X, y)
    query_mask = np.arange(1100) % 11 < 10
    assert "candidates" in capsys.readouterr().err
    mixture_error, qda_error = (
        1 - fitted.score(queries[query_mask], y_test[query_mask]) for fitted in (model, QDA().fit(X, y))
    )
    assert mixture_error < qda_error / 3
    assert (model.n_components_ >= [4, 4, 1]).all()
    assert model.n_components_[2] == 1
    assert (
        model.best_params_["n_components"]
        == model.cv_results_["param_n_components"][model.cv_results_["log_loss"].argmin()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_gaussian_classes_get_one_component(seed):
    X, y, _ = make_blobs((500, 400, 700), 2 + 3 * seed, spread=0.6, seed=seed)
    assert MDA().fit(X, y).n_components_.tolist() == [1, 1, 1]


@pytest.mark.slow
def test_fit_depends_on_random_state_but_not_threads_or_row_order():
    X, y, queries, _ = make_clusters((2000,) * 6, 30, 0.5)
    order = np.random.default_rng(0).permutation(len(y))
    expected = MDA(4, n_jobs=1).fit(X, y).predict_proba(queries)
    assert_array_equal(MDA(4, n_jobs=3).fit(X, y).predict_proba(queries), expected)
    assert_allclose(MDA(4).fit(pd.DataFrame(X[order]), y[order]).predict_proba(queries), expected, atol=1e-8)
    assert not np.allclose(MDA(4, random_state=1).fit(X, y).predict_proba(queries), expected)


@pytest.mark.parametrize("covariance", ["full", "shared", "low_rank"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda X: X.round() // 2,
        lambda X: append_columns(X, 1.0, X[:, 0]),
        lambda X: 0 * X,
        lambda X: X * 1e-9 + 1,
        lambda X: np.where(X > 4, 1e4, X),
    ],
    ids=["few distinct rows", "redundant", "constant", "offset", "outliers"],
)
def test_degenerate_components_keep_probabilities_normalized(covariance, transform):
    X, y, _, _ = make_clusters((40, 40, 1, 2), class_count=4)
    model = MDA(30, covariance=covariance).fit(transform(X), y)
    assert_allclose([weights.sum() for weights in model.component_weights_], 1)
    assert_allclose(model.predict_proba(transform(X)).sum(axis=1), 1)


@pytest.mark.slow
def test_wide_fit_allocates_no_dense_covariance(measure_peak_bytes):
    X, y, queries = make_wide_data((15, 15), 20_000)
    assert measure_peak_bytes(lambda: assert_array_equal(MDA(2).fit(X, y).predict(queries), y)) < 30 * X.nbytes


def test_prediction_memory_is_independent_of_component_count(measure_peak_bytes):
    X, y, queries, _ = make_clusters((300,) * 6)
    model = MDA(50, covariance="full", **FIXED_PARAMS).fit(X, y)
    repeated_queries = np.tile(queries, (1000, 1))
    assert measure_peak_bytes(lambda: model.predict_proba(repeated_queries)) < len(repeated_queries) * 8 * 4


def test_outputs_agree_across_images_dask_and_saved_files(tmp_path):
    X, y, queries, _ = make_clusters()
    model = MDA(cost=[[0, 1], [3, 0]]).fit(append_columns(X, 1.0), np.array(["a", "b"])[y])
    fastgd.save(model, tmp_path / "model")
    loaded = fastgd.load(tmp_path / "model")
    queries = append_columns(queries, 1.5)
    assert (loaded.best_params_, loaded.n_iter_) == (model.best_params_, model.n_iter_)
    for method in get_prediction_methods(model):
        expected = getattr(model, method)(queries)
        assert_array_equal(getattr(loaded, method)(queries), expected)
        assert_array_equal(getattr(model, method)(da.from_array(queries, (70, 5))).compute(), expected)
        assert_array_equal(getattr(model, method)(queries.reshape(30, 10, 5)).reshape(expected.shape), expected)
    assert_allclose(
        clone(model).set_params(**model.best_params_).fit(append_columns(X, 1.0), y).mahalanobis(queries),
        model.mahalanobis(queries),
    )
    with pytest.raises(ValueError, match="exact null distribution"):
        model.p_values(queries)


def test_single_gaussian_statistics_raise_for_mixture():
    X, y, _ = make_blobs()
    model = MDA(2).fit(X, y)
    assert "classes are mixtures" in str(fastgd.report(model, X, y))
    with pytest.raises(TypeError, match="classes are mixtures"):
        fastgd.separability(model)
    with pytest.raises(ValueError, match="not Gaussian"):
        model.p_values(X)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([MDA(), MDA(2, covariance="low_rank", rank=1)])
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("letter", 0.975), ("sat", 0.905), ("optdigits", 0.98), ("khan_srbct", 0.95)]
)
def test_default_model_reaches_accuracy_on_real_data(load_dataset, name, min_accuracy):
    X, y, queries, y_test = load_dataset(name)
    assert MDA().fit(X, y).score(queries, y_test) >= min_accuracy
