"""A `Pipeline` as one ONNX model. Each transformer is converted separately, so that an error can name it."""

from typing import Any

import numpy as np
import onnx
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from fastgd.export.model_builder import INPUT_NAME, ModelBuilder
from fastgd.export.outputs import CLASSIFIER_KINDS, ExportPlan
from fastgd.export.skl2onnx_converters import check_final_step
from fastgd.export.transformers import CONVERTERS
from fastgd.export.verification import convert_with_skl2onnx
from fastgd.registry import get_state_kind


def convert_pipeline(pipeline: Pipeline, plan: ExportPlan, dtype: np.dtype) -> onnx.ModelProto:
    """Return `pipeline` as an ONNX model with input type `dtype`. `plan` describes its final estimator."""
    check_final_step(plan)
    steps = _flatten_steps(pipeline, "")
    builder = ModelBuilder(dtype)
    X = INPUT_NAME
    for path, step in steps[:-1]:
        X = _convert_step(builder, step, path, X)
    feature_count = next(step.n_features_in_ for _, step in steps if hasattr(step, "n_features_in_"))
    return builder.build_model(plan, X, (feature_count,))


def _flatten_steps(step: Any, path: str) -> list[tuple[str, Any]]:
    """Return the `(path, estimator)` pairs of the leaf steps of `step`, with paths in `set_params` syntax."""
    if step is None or step == "passthrough":
        return []
    if isinstance(step, FrozenEstimator):
        return _flatten_steps(step.estimator, path)
    if not isinstance(step, Pipeline):
        return [(path, step)]
    prefix = f"{path}__" if path else ""
    return [leaf for name, child in step.steps for leaf in _flatten_steps(child, prefix + name)]


def _convert_step(builder: ModelBuilder, step: Any, path: str, X: str) -> str:
    if type(step) in (ColumnTransformer, FeatureUnion):
        return _convert_branches(builder, step, path, X)
    step_type = type(step)
    description = f"The Pipeline step {path!r} ({step_type.__name__}) cannot be exported to ONNX as {builder.dtype}"
    if get_state_kind(step) in CLASSIFIER_KINDS:
        raise TypeError(f"{description}: {step_type.__name__} can be exported to ONNX only as the last step.")
    try:
        if step_type not in CONVERTERS:
            return builder.add_model(convert_with_skl2onnx(step, builder.dtype), X)
        graph = builder.create_graph(builder.dtype)
        result = CONVERTERS[step_type](graph, step, X)
    except Exception as error:  # skl2onnx and the runtimes raise exceptions of many unrelated types
        raise ValueError(f"{description}: {error}") from error
    builder.add_graph(graph)
    return result


def _convert_branches(builder: ModelBuilder, union: Any, path: str, X: str) -> str:
    """Add `union`, a `ColumnTransformer` or `FeatureUnion` applied to `X`, to `builder`. Return its output name."""
    if isinstance(union, FeatureUnion):
        branches = [(name, branch, None) for name, branch in union.transformer_list]
    else:  # only this private attribute has names, masks and callables resolved to column indices
        indices = union._transformer_to_input_indices
        branches = [(name, branch, indices[name]) for name, branch, _ in union.transformers_ if len(indices[name])]
    weights = union.transformer_weights or {}
    output_graph = builder.create_graph(builder.dtype)
    results = []
    for name, branch, columns in branches:
        if branch == "drop":
            continue
        input_graph = builder.create_graph(builder.dtype)
        result = X if columns is None else input_graph.add_gather(X, np.array(columns))
        builder.add_graph(input_graph)
        for step_path, step in _flatten_steps(branch, f"{path}__{name}"):
            result = _convert_step(builder, step, step_path, result)
        if weights.get(name) is not None:
            result = output_graph.add_node("Mul", result, np.asarray(weights[name], float))
        results.append(result)
    concatenated = output_graph.add_node("Concat", *results, axis=1)
    builder.add_graph(output_graph)
    return concatenated
