"""The ONNX graph of `AutoDiscriminantAnalysis`, with its encoder and bases."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from fastgd import AutoDiscriminantAnalysis, to_onnx
from fastgd.backends import radial
from fastgd.models.ensemble import model as ensemble_model
from tests.export.runtime import run_graph
from tests.table_samples import fit_ensemble_of_all_members, make_mixed_table


def build_inputs(graph, X, dtype=np.float64):
    """Return the columns of `X` under the names of the inputs of `graph`, with missing values as "" or NaN."""
    columns = [
        column.to_numpy(object, na_value="") if column.dtype == "str" else column.to_numpy(dtype, na_value=np.nan)
        for _, column in X.items()
    ]
    return {spec.name: column[:, None] for spec, column in zip(graph.graph.input, columns, strict=True)}


def assert_outputs_match(model, outputs, X, tolerance=1e-9):
    """Compare with `model` as it is, and to within `tolerance` when its radial kernel runs in float64 too."""
    assert_array_equal(outputs[0], model.predict(X))
    assert_allclose(outputs[1], model.predict_proba(X), rtol=0, atol=1e-3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensemble_model, "project_radial", lambda *args: radial.project_radial(*args[:2], np.dtype(float)))
        assert_allclose(outputs[1], model.predict_proba(X), rtol=0, atol=tolerance)


@functools.cache
def fit_coded_model():
    rng = np.random.default_rng(0)
    codes = rng.integers(6, size=200)
    X = np.column_stack([rng.normal(size=200), np.array([-3, 0.1, 2, 10, 100, np.nan])[codes], np.arange(200)])
    y = (codes % 2) ^ (X[:, 0] > 1)
    queries = np.vstack([X, [[0, 7, 1e9], [np.nan, np.inf, np.nan], [0, -5, 0]]])
    return AutoDiscriminantAnalysis(categorical_features=[1, 2]).fit(X, y), queries


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
def test_graph_encodes_missing_unseen_and_extreme_values(dtype, tolerance):
    model = fit_ensemble_of_all_members()
    X = make_mixed_table(200, seed=1)[0]
    X.loc[:3, "size"] = [np.inf, -np.inf, 1e30, 0]
    X.loc[2:9, ["color", "city"]] = "unseen"
    graph = to_onnx(model, dtype)
    assert [spec.name for spec in graph.graph.input] == X.columns.tolist()
    for queries in (X, X[:1]):
        outputs = run_graph(graph, build_inputs(graph, queries, dtype))
        assert outputs[1].dtype == dtype
        assert_outputs_match(model, outputs, queries, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
def test_numeric_table_has_one_input(dtype, tolerance):
    model, X = fit_coded_model()
    assert_outputs_match(model, run_graph(to_onnx(model, dtype), X.astype(dtype)), X, tolerance)


def test_graph_applies_priors_and_cost():
    X, y = make_mixed_table(100)
    cost = [[0, 1, 1], [1, 0, 1], [9, 9, 0]]
    model = AutoDiscriminantAnalysis(priors=[0, 0.6, 0.4], cost=cost).fit(X, np.array(["a", "b", "c"])[y])
    graph = to_onnx(model)
    labels, probabilities = run_graph(graph, build_inputs(graph, X))
    assert_outputs_match(model, (labels, probabilities), X)
    assert (labels != model.classes_[probabilities.argmax(axis=1)]).any()


@pytest.mark.parametrize(
    ("names", "expected"), [(["label", "label_", ""], ["label__", "label_", "_"]), ([0, 1, 2], ["x0", "x1", "x2"])]
)
def test_input_names_of_model_without_members(names, expected):
    X = pd.DataFrame([["same", 1.0, 2.0]] * 8, columns=names)
    model = AutoDiscriminantAnalysis().fit(X, [0, 1, 1, 1] * 2)
    graph = to_onnx(model)
    assert not model.estimators_
    assert [spec.name for spec in graph.graph.input] == expected
    assert_outputs_match(model, run_graph(graph, build_inputs(graph, X)), X)


def test_categories_that_the_dtype_merges_are_rejected():
    X = pd.DataFrame({"account": [2**24, 2**24 + 1] * 10})
    model = AutoDiscriminantAnalysis(categorical_features=["account"]).fit(X, [0, 1] * 10)
    with pytest.raises(ValueError, match="Column 'account' has categories that are equal in float32"):
        to_onnx(model, "float32")
    assert_outputs_match(model, run_graph(to_onnx(model), X.to_numpy(float)), X)


def test_pipeline_needs_numeric_columns():
    X = np.random.default_rng(0).normal(size=(100, 2))
    pipeline = make_pipeline(MaxAbsScaler(), AutoDiscriminantAnalysis()).fit(X, X.prod(axis=1) > 0)
    assert_outputs_match(pipeline, run_graph(to_onnx(pipeline), X), X)
    with pytest.raises(ValueError, match="with text columns cannot be exported as a step"):
        to_onnx(make_pipeline(fit_ensemble_of_all_members()))
