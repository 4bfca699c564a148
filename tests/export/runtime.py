"""Running a graph in ONNX Runtime."""

import numpy as np
import onnx
import pytest

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for this Python")


def run_graph(graph, X):
    """Validate the ONNX model `graph`, and return its outputs for the input `X`, or a dict of inputs."""
    onnx.checker.check_model(graph, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, X if isinstance(X, dict) else {"X": np.ascontiguousarray(X)})
