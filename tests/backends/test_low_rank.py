"""Reduced-rank LDA projects a row first, and gives the outputs of its hyperplanes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import fastgd
from fastgd.scoring.evaluation import evaluate_reference
from fastgd.scoring.projection import LowRankLinearFunction
from tests.samples import LDA, append_columns, make_blobs


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
@pytest.mark.parametrize(("rank", "d", "class_count"), [(1, 9, 7), (3, 61, 50), (10, 90, 63)])
def test_outputs_match_hyperplanes(rank, d, class_count, dtype, order):
    X, y, queries = make_blobs((20,) * class_count, d, queries=333, spread=0.3)
    priors = np.arange(class_count) / np.arange(class_count).sum()  # the first is 0
    model = LDA(rank=rank, priors=priors).fit(append_columns(50 * X + 900, 3.0), y)
    assert isinstance(model._model.deviances.score_function, LowRankLinearFunction)
    rows = np.asarray(append_columns(50 * queries + 900, 3.0), dtype, order)
    scores = rows @ model.coef_.T + model.intercept_
    tolerance = 1e-4 if dtype == "f4" else 1e-10
    assert_allclose(model.decision_function(rows), scores, rtol=tolerance, atol=tolerance)
    assert_allclose(model.predict_proba(rows), softmax(scores, axis=1), atol=tolerance)
    assert_allclose(model.predict_proba(rows[:1]), softmax(scores[:1], axis=1), atol=tolerance)
    ranking = np.argsort(-model.decision_function(rows), axis=1, kind="stable")
    for _ in range(2):  # the second call may select a fast path
        assert_array_equal(model.predict(rows), ranking[:, 0])
        assert_array_equal(model.predict_top_k(rows, 3), ranking[:, :3])


def test_copies_keep_the_outputs(tmp_path):
    X, y, queries = make_blobs((20,) * 50, 61, queries=30, spread=0.3)
    model = LDA(rank=3).fit(X, y)
    expected = model.predict_proba(queries)
    fastgd.save(model, tmp_path / "model.npz")
    for copy in (fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)), model.with_priors("uniform")):
        assert_allclose(copy.predict_proba(queries), expected, atol=1e-12)
    assert_allclose(evaluate_reference(model._model.probabilities, queries), expected, atol=1e-12)


def test_torch_module_keeps_the_outputs():
    torch = pytest.importorskip("torch")
    X, y, queries = make_blobs((20,) * 50, 61, queries=30, spread=0.3)
    model = LDA(rank=3).fit(X, y)
    assert_allclose(fastgd.to_torch(model)(torch.tensor(queries)), model.predict_log_proba(queries), atol=1e-10)


def test_rank_above_that_of_the_means_changes_no_output():
    rng = np.random.default_rng(0)
    y = np.arange(2400) % 60
    noise = rng.normal(size=(40, 80)).repeat(60, axis=0)  # equal in every class
    X = noise + (rng.normal(size=(60, 2)) @ rng.normal(size=(2, 80)))[y]
    reduced = LDA(rank=5, shrinkage=0.1).fit(X, y)
    assert isinstance(reduced._model.deviances.score_function, LowRankLinearFunction)
    assert_allclose(reduced.predict_proba(X), LDA(shrinkage=0.1).fit(X, y).predict_proba(X), atol=1e-10)


@pytest.mark.parametrize("column", [3, 61], ids=["used", "dropped"])
def test_nan_raises_with_its_column(column):
    X, y, queries = make_blobs((20,) * 50, 61, queries=100)
    rows = append_columns(queries, 0.0)
    rows[77, column] = np.nan
    with pytest.raises(ValueError, match=f"column {column}"):
        LDA(rank=3).fit(append_columns(X, 0.0), y).predict_proba(rows)
