"""`StepwiseSelector` against determinants and R's klaR."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import fastgd
from fastgd import ClassStatistics, StepwiseSelector
from tests.samples import LDA, append_columns, make_blobs, make_wide_data


def compute_wilks_lambda(X, y, columns):
    X = X[:, sorted(columns)]
    within = np.concatenate([X[y == k] - X[y == k].mean(axis=0) for k in np.unique(y)])
    total = X - X.mean(axis=0)
    return np.linalg.det(within.T @ within) / np.linalg.det(total.T @ total)


def compute_reference_steps(X, y, direction, p_enter, p_remove, max_features):
    """Return the steps, as (feature, enters, lambda, F, p), and the selected columns, computed from determinants."""
    n, d = X.shape
    class_count = len(np.unique(y))
    selected = set(range(d)) if direction == "backward" else set()
    steps = []

    def compute_f_test(j):
        df2 = n - class_count - len(selected - {j})
        f = (
            (compute_wilks_lambda(X, y, selected - {j}) / compute_wilks_lambda(X, y, selected | {j}) - 1)
            * df2
            / (class_count - 1)
        )
        return f, stats.f.sf(f, class_count - 1, df2)

    while True:
        worst = min(selected, key=compute_f_test, default=None)
        best = max(set(range(d)) - selected, key=compute_f_test, default=None)
        if (
            direction != "forward"
            and selected
            and (compute_f_test(worst)[1] > p_remove or len(selected) > max_features)
        ):
            j = worst
        elif direction != "backward" and len(selected) < max_features and compute_f_test(best)[1] <= p_enter:
            j = best
        else:
            return steps, sorted(selected)
        steps.append((j, j not in selected, compute_wilks_lambda(X, y, selected ^ {j}), *compute_f_test(j)))
        selected ^= {j}


def make_data_with_proxy_column(seed=0):
    """Return data whose last column is a noisy sum of the first two: it enters first, and then becomes redundant."""
    rng = np.random.default_rng(seed)
    y = np.arange(300) % 3
    X = rng.standard_normal((300, 8))
    X[:, :2] += np.array([[0, 0], [2.2, 1.0], [3.0, 4.0]])[y]
    return append_columns(X, X[:, 0] + X[:, 1] + 0.7 * rng.standard_normal(300)), y


def assert_same_steps(actual, expected, rtol=1e-9):
    assert_array_equal(actual.support_, expected.support_)
    assert_allclose(actual.steps_["F"], expected.steps_["F"], rtol=rtol)


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("p_enter", "p_remove", "max_features"), [(0.05, 0.1, 9), (0.5, 0.5, 9), (1, 1, 4)])
def test_steps_match_determinant_reference(direction, seed, p_enter, p_remove, max_features):
    X, y = make_data_with_proxy_column(seed)
    selector = StepwiseSelector(max_features, direction=direction, p_enter=p_enter, p_remove=p_remove).fit(X, y)
    steps, selected = compute_reference_steps(X, y, direction, p_enter, p_remove, max_features)
    actual = selector.steps_
    columns = actual["feature"], actual["action"] == "enter", actual["wilks_lambda"], actual["F"], actual["p_value"]
    assert_allclose(np.column_stack(columns), np.array(steps, float), rtol=1e-8)
    assert selector.get_support(indices=True).tolist() == selected


def test_feature_that_becomes_redundant_is_removed():
    steps = StepwiseSelector(p_enter=0.001).fit(*make_data_with_proxy_column()).steps_
    assert steps["action"].tolist() == ["enter", "enter", "enter", "remove"]
    assert steps["feature"][[0, 3]].tolist() == [8, 8]


def test_iris_agrees_with_klar():
    X, y = load_iris(return_X_y=True, as_frame=True)
    steps = pd.DataFrame(StepwiseSelector().fit(X, y).steps_)
    assert steps.feature.str[:-5].tolist() == ["petal length", "sepal width", "petal width", "sepal length"]
    assert_allclose(steps.wilks_lambda, [0.0586282809426, 0.0368841109856, 0.0249755381522, 0.0234386306509], 1e-10)
    assert_allclose(steps.F, [1180.16118225298, 43.03545251448, 34.56868577422, 4.72115209042], 1e-10)


def test_vowel_agrees_with_klar(load_dataset):
    steps = StepwiseSelector().fit(*load_dataset("vowel")[:2]).steps_
    assert steps["feature"].tolist() == [1, 0, 7, 4, 5, 8, 6, 2, 3, 9]
    assert_allclose([steps["wilks_lambda"][-1], steps["F"][-1]], [0.0317037868682, 5.35075489986], 1e-10)


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 0), (np.float32, 0), (np.float32, 1e4)])
def test_redundant_columns_are_skipped(direction, dtype, offset):
    X, y, _ = make_blobs()
    X = (append_columns(X, 7.0, X[:, 0], X[:, 1] - 2 * X[:, 2]) + offset).astype(dtype)
    selector = StepwiseSelector(direction=direction, p_enter=1).fit(X, y)
    assert selector.support_.sum() == 4
    assert not selector.support_[[4, 5]].any()


def test_perfect_separator_enters_once():
    X, y, _ = make_blobs()
    selector = StepwiseSelector(p_enter=1).fit(append_columns(X, y == 1, 3.0 * (y == 1)), y)
    assert (selector.steps_["feature"][0], selector.steps_["p_value"][0]) == (4, 0)
    assert selector.support_.tolist() == [True] * 5 + [False]


def test_f_statistics_are_accurate_with_mixed_scales_and_distant_class():
    X, y = make_data_with_proxy_column()
    assert_same_steps(StepwiseSelector().fit((X + 1e3) * np.logspace(-9, 9, 9), y), StepwiseSelector().fit(X, y))
    near, far = (StepwiseSelector(p_enter=1).fit(X + shift * (y == 0)[:, None], y).steps_ for shift in (1e5, 1e8))
    assert_allclose(far["F"][1:], near["F"][1:], rtol=1e-3)


def test_frames_weights_dask_and_statistics_agree():
    X, y = make_data_with_proxy_column()
    weights = np.arange(len(y)) % 4
    names = list("abcdefghi")
    expected = StepwiseSelector().fit(X.repeat(weights, axis=0), y.repeat(weights))
    for table in (np.asfortranarray(X), pd.DataFrame(X, columns=names), pl.DataFrame(X, names), da.from_array(X, 70)):
        assert_same_steps(StepwiseSelector().fit(table, y, weights), expected)
    halves = sum(ClassStatistics(X[part], y[part], weights[part]) for part in (slice(100), slice(100, None)))
    assert_same_steps(pickle.loads(pickle.dumps(StepwiseSelector().fit_statistics(halves))), expected)
    lazy = expected.transform(da.from_array(X, 70))
    assert isinstance(lazy, da.Array)
    assert_array_equal(lazy, X[:, expected.support_])


def test_wide_fit_allocates_no_dense_covariance(measure_peak_bytes):
    X, y, _ = make_wide_data(d=20_000)
    assert measure_peak_bytes(lambda: StepwiseSelector().fit(X, y)) < 10 * X.nbytes
    selector = StepwiseSelector(3, direction="forward").fit(X[:, :300], y)
    assert selector.steps_["feature"].tolist() == [
        step[0] for step in compute_reference_steps(X[:, :300], y, "forward", 1, 1, 3)[0]
    ]
    assert StepwiseSelector(p_enter=1).fit(X, y).support_.sum() <= len(y) - 3


def test_selection_inside_cross_validation_scores_noise_at_chance():
    tables = np.random.default_rng(0).standard_normal((10, 100, 1000))
    y = np.arange(100) % 2
    assert np.mean([cross_val_score(make_pipeline(StepwiseSelector(10), LDA()), X, y) for X in tables]) < 0.56
    assert np.mean([cross_val_score(LDA(), StepwiseSelector(10).fit_transform(X, y), y) for X in tables]) > 0.8


def test_invalid_arguments_raise():
    X, y, _ = make_wide_data(d=50)
    with pytest.raises(ValueError, match="support only 17"):
        StepwiseSelector(direction="backward").fit(X, y)
    with pytest.raises(ValueError, match="below p_enter"):
        StepwiseSelector(p_enter=0.2, p_remove=0.1).fit(X, y)
    with pytest.raises(ValueError, match="'direction' parameter"):
        StepwiseSelector(direction="up").fit(X, y)
    with pytest.raises(ValueError, match="1 class"):
        StepwiseSelector().fit(X, 0 * y)
    with pytest.raises(ValueError, match="expecting 50 features"):
        StepwiseSelector().fit(X, y).transform(da.from_array(X[:, :9]))


@estimator_checks.parametrize_with_checks([StepwiseSelector(), StepwiseSelector(2, direction="forward", p_enter=1)])
@pytest.mark.filterwarnings("ignore:No features were selected")
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_passes_sklearn_feature_name_and_set_output_checks():
    for check in (
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ):
        check("StepwiseSelector", StepwiseSelector(2, p_enter=1))


def test_loaded_selector_matches_original(tmp_path):
    X, y = load_iris(return_X_y=True, as_frame=True)
    selector = fastgd.StepwiseSelector(max_features=3).fit(X, y)
    fastgd.save(selector, tmp_path / "selector")
    loaded = fastgd.load(tmp_path / "selector")
    assert_array_equal(loaded.transform(X), selector.transform(X))
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.steps_), pd.DataFrame(selector.steps_))
