import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import load, save, to_onnx
from tests.export.runtime import run_graph
from tests.models.position_cases import CASES


def assert_graph_matches(graph, model, queries):
    labels, output_scores = run_graph(graph, queries)
    expected = getattr(model, "predict_proba", model.decision_function)(queries)
    assert labels.tolist() == model.predict(queries).tolist()
    tolerance = 1e-3 if queries.dtype == np.float32 else 1e-6
    assert_allclose(output_scores, expected, tolerance, tolerance, strict=True)
    declared_shapes = [
        [size.dim_value for size in output.type.tensor_type.shape.dim[1:]] for output in graph.graph.output
    ]
    assert declared_shapes == [list(labels.shape[1:]), list(output_scores.shape[1:])]


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name != "float32 far from zero"])
def test_graph_outputs_match_estimator(name):
    model, queries = CASES[name]()
    graph = to_onnx(model)
    for rows in (queries, queries[:1]):
        assert_graph_matches(graph, model, rows)


def test_graph_computes_in_float64_when_float32_is_insufficient():
    model, queries = CASES["float32 far from zero"]()
    with pytest.warns(UserWarning, match="computes in float64") as caught:
        graph = to_onnx(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert_graph_matches(graph, model, queries)


def test_inference_only_model_exports_same_graph(tmp_path):
    model, _ = CASES["float32 detector"]()
    save(model, tmp_path / "model", statistics=False)
    assert to_onnx(load(tmp_path / "model")) == to_onnx(model)


def test_graph_accepts_empty_input():
    model, queries = CASES["tails"]()
    assert_array_equal([output.shape[:3] for output in run_graph(to_onnx(model), queries[:0])], [(0, 3, 7)] * 2)
