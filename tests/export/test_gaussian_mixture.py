"""`GaussianMixture` in ONNX and in PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastgd import GaussianMixture, to_onnx, to_torch
from tests.export.runtime import run_graph
from tests.mixture_reference import COVARIANCE_TYPES
from tests.samples import make_blobs

X, _, QUERIES = make_blobs(spread=2)
for_each_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


def assert_outputs_match(outputs, model, queries, tolerance):
    labels, probabilities, log_densities = outputs
    assert_array_equal(labels, model.predict(queries))
    assert_allclose(probabilities, model.predict_proba(queries), atol=tolerance)
    assert_allclose(log_densities, model.score_samples(queries), rtol=tolerance, strict=True)


@for_each_type
@pytest.mark.parametrize("component_count", [1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 1e-3)])
def test_graph_matches_model(covariance_type, component_count, dtype, tolerance):
    model = GaussianMixture(component_count, covariance_type=covariance_type, random_state=0).fit(X.astype(dtype))
    queries = np.vstack([QUERIES, 30 * QUERIES]).astype(dtype)
    assert_outputs_match(run_graph(to_onnx(model), queries), model, queries, tolerance)


def test_pipeline_is_exported_with_skl2onnx_outputs():
    skl2onnx = pytest.importorskip("skl2onnx", reason="needs the onnx extra", exc_type=ImportError)
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(3, random_state=0)).fit(X)
    assert_outputs_match(run_graph(to_onnx(pipeline), QUERIES), pipeline, QUERIES, 1e-9)
    assert len(run_graph(skl2onnx.to_onnx(pipeline, QUERIES), QUERIES)) == 2
    graph = skl2onnx.to_onnx(pipeline, QUERIES, options={GaussianMixture: {"score_samples": True}})
    assert_outputs_match(run_graph(graph, QUERIES), pipeline, QUERIES, 1e-6)


@for_each_type
def test_torch_module_matches_model(covariance_type):
    torch = pytest.importorskip("torch")
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    module = to_torch(model)
    for method in ("predict_log_proba", "score_samples", "mahalanobis"):
        assert_allclose(getattr(module, method)(torch.tensor(QUERIES)), getattr(model, method)(QUERIES), atol=1e-9)
