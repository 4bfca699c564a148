"""The predictive distribution of a class: `RegularizedDiscriminantAnalysis(predictive=True)`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests import reference
from tests.predictive_reference import compute_predictive_parameters
from tests.samples import RDA, append_columns, get_prediction_methods, make_blobs

SIZES = (30, 1, 24, 2, 5)
PROBLEMS = {"tall": make_blobs(SIZES), "low rank": make_blobs(SIZES, 40), "wide": make_blobs((9, 1, 8, 2, 3), 90)}
SETTINGS = [(1, 0.2, "identity"), (1, 0.2, "diagonal"), (0.4, 0.2, "identity"), (0.4, 0.2, "diagonal")]
parametrize_settings = pytest.mark.parametrize(
    "settings", [*SETTINGS, (1, 1, "diagonal"), (0.4, 1, "identity")], ids=str
)
parametrize_problems = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@parametrize_problems
@parametrize_settings
@pytest.mark.parametrize("df", [np.inf, 6])
def test_outputs_match_reference(problem, settings, df):
    X, y, queries = problem
    priors, means, covariances = compute_predictive_parameters(X, y, *settings)
    model = RDA(*settings, df=df, temperature=3, predictive=True).fit(X, y)
    joint = reference.compute_log_joint(queries, priors, means, covariances, df)
    assert_allclose(model.means_, means, atol=1e-10)
    assert_allclose(model.covariance_, covariances, atol=1e-10)
    assert_allclose(model.mahalanobis(queries), reference.compute_distances(queries, means, covariances))
    assert_allclose(model.score_samples(queries), np.logaddexp.reduce(joint, axis=1))
    assert_allclose(model.predict_proba(queries), reference.compute_softmax(joint / 3), atol=1e-9)
    assert_allclose(model.predict_proba(queries.astype("f4")), reference.compute_softmax(joint / 3), atol=1e-3)
    assert_array_equal(model.predict(queries), joint.argmax(axis=1))


@parametrize_problems
@parametrize_settings
def test_missing_values_are_marginalized(problem, settings):
    X, y, queries = problem
    priors, means, covariances = compute_predictive_parameters(X, y, *settings)
    model = RDA(*settings, predictive=True, missing="marginalize").fit(X, y)
    incomplete = np.where(np.arange(X.shape[1]) == 0, np.nan, queries)
    joint = reference.compute_log_joint(queries[:, 1:], priors, means[:, 1:], covariances[:, 1:, 1:])
    assert_allclose(model.predict_proba(incomplete), reference.compute_softmax(joint), atol=1e-8)
    assert_allclose(model.score_samples(incomplete), np.logaddexp.reduce(joint, axis=1))


@pytest.mark.parametrize("pooling", [0, 0.4, 1])
def test_weights_batches_and_statistics_equal_fit(pooling):
    X, y, queries = PROBLEMS["tall"]
    weights = 1 + np.arange(len(y)) % 3
    expected = RDA(pooling, 0.2, predictive=True).fit(X.repeat(weights, axis=0), y.repeat(weights))
    streamed = RDA(pooling, 0.2, predictive=True)
    for rows in np.array_split(np.arange(len(y)), 4):
        streamed.partial_fit(X[rows], y[rows], sample_weight=weights[rows], classes=np.arange(-1, 5))
    assert_allclose(streamed.predict_proba(queries)[:, 1:], expected.predict_proba(queries), atol=1e-10)
    weighted = RDA(pooling, 0.2, predictive=True).fit_statistics(fastgd.ClassStatistics(X, y, weights))
    assert_allclose(weighted.predict_proba(queries), expected.predict_proba(queries), atol=1e-10)


@pytest.mark.parametrize("pooling", [0, 0.4, 1])
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_unshrunk_model_ignores_units_and_redundant_columns(pooling):
    X, y, queries = PROBLEMS["tall"]

    def transform_rows(rows):
        return append_columns(rows * [1e-4, 1, 1e4, 1] + 100, 0.1, rows[:, 0] + rows[:, 1])

    expected = RDA(pooling, predictive=True).fit(X, y).predict(queries)
    model = RDA(pooling, predictive=True).fit(transform_rows(X), y)
    assert_array_equal(model.predict(transform_rows(queries)), expected)


def test_distant_small_class_keeps_its_mean():
    X, y, _ = make_blobs((20,) * 30 + (1,), spread=0.3)
    X[y == 30] += 100
    assert_allclose(RDA(1, predictive=True).fit(X, y).means_[30], X[y == 30][0], atol=1)


def test_one_row_in_every_class_gives_nearest_mean():
    X, _, queries = make_blobs((1, 1, 1))
    expected = RDA(1, 0.5).fit(X, range(3)).predict(queries)
    assert_array_equal(RDA(1, 0.5, predictive=True).fit(X, range(3)).predict(queries), expected)


@pytest.mark.parametrize("pooling", [0.4, 1])
def test_samples_have_predictive_moments(pooling):
    X, y, _ = PROBLEMS["tall"]
    model = RDA(pooling, 0.2, predictive=True, priors="uniform").fit(X, y)
    _, means, covariances, _ = reference.compute_class_moments(*model.sample(100_000, random_state=0))
    assert_allclose(means, model.means_, atol=0.05)
    assert_allclose(covariances, model.covariance_, atol=0.06)


@pytest.mark.parametrize("settings", SETTINGS[1:3], ids=str)
@pytest.mark.parametrize("statistics", [True, False])
def test_copies_keep_outputs(settings, statistics, tmp_path):
    X, y, queries = PROBLEMS["wide"]
    model = RDA(*settings, predictive=True).fit(X, y)
    fastgd.save(model, tmp_path / "model", statistics)
    for copy in (fastgd.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model.with_priors(None)):
        assert_allclose(copy.means_, model.means_)
        for method in set(get_prediction_methods(model)) - (set() if statistics else {"relative_distance"}):
            assert_allclose(getattr(copy, method)(queries), getattr(model, method)(queries), atol=1e-9)


@parametrize_problems
@pytest.mark.parametrize("settings", SETTINGS[1:3], ids=str)
def test_onnx_graph_matches_estimator(problem, settings):
    from tests.export.runtime import run_graph

    X, y, queries = problem
    model = RDA(*settings, df=9, predictive=True).fit(X, y)
    assert_allclose(run_graph(fastgd.to_onnx(model), queries)[1], model.predict_proba(queries), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("problem", "settings"), [("tall", SETTINGS[0]), ("wide", SETTINGS[1])], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_gpu_matches_cpu(problem, settings):
    from tests.backends.device import to_tensor

    X, y, queries = PROBLEMS[problem]
    model = RDA(*settings, predictive=True).fit(X, y)
    assert_allclose(model.predict_proba(to_tensor(queries)).cpu().numpy(), model.predict_proba(queries), atol=1e-9)


def test_unsupported_uses_raise():
    X, y, queries = PROBLEMS["tall"]
    with pytest.raises(ValueError, match="predictive=True is not supported per position"):
        fastgd.PerPosition(RDA(1, predictive=True)).fit(X[:, :, None], y)
    with pytest.raises(ValueError, match="exact"):
        RDA(1, predictive=True).fit(X, y).p_values(queries)


@pytest.mark.parametrize("settings", SETTINGS[1:3], ids=str)
def test_removal_equals_refit(settings):
    X, y, queries = PROBLEMS["tall"]
    model = RDA(*settings, predictive=True).fit(np.vstack([X, queries]), np.append(y, np.arange(25) % 5))
    expected = RDA(*settings, predictive=True).fit(X, y).predict_proba(queries)
    assert_allclose(model.remove_samples(queries, np.arange(25) % 5).predict_proba(queries), expected, atol=1e-9)
    subset = model.with_classes([0, 1, 3])
    joint = reference.compute_log_joint(queries, subset.priors_, subset.means_, subset.covariance_)
    assert_allclose(subset.predict_proba(queries), reference.compute_softmax(joint), atol=1e-9)


@pytest.mark.parametrize("pooling", [0.4, 1])
def test_report_includes_leave_one_out_table(pooling):
    X, y, _ = PROBLEMS["tall"]
    tables = fastgd.report(RDA(pooling, 0.2, predictive=True).fit(X, y), X, y).tables
    assert tables["confusion_leave_one_out"]["recall"][1] == 0  # the class of one row


@pytest.mark.parametrize("name", ["pooled", "pooled_bare", "search"])
def test_frozen_file_reproduces_recorded_posteriors(name):
    directory = Path(__file__).parents[1] / "storage" / "format3_predictive"
    expected = json.loads((directory / "answers.json").read_text())[name]
    assert_allclose(fastgd.load(directory / f"{name}.npz").predict_proba(PROBLEMS["tall"][2][:4]), expected, rtol=1e-9)
