"""Shape calculators and converters that register fastgd's estimators with skl2onnx."""

import functools
from typing import Any

import numpy as np
import skl2onnx
from onnx import numpy_helper
from skl2onnx.common import data_types
from sklearn.base import is_classifier

from fastgd.export.graph import Graph, get_tensor_type
from fastgd.export.outputs import CLASSIFIER_KINDS, ExportPlan, build_export_plan, build_graph
from fastgd.export.tables import describe_text_inputs
from fastgd.registry import ESTIMATORS, StateKind, import_estimator
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_CLASSIFIER_OPTIONS = {"zipmap": [True, False, "columns"], "output_class_labels": [False, True], "nocl": [False]}
_MIXTURE_OPTIONS = {"score_samples": [True, False]}


def register_converters() -> None:
    """Register a shape calculator and a converter with skl2onnx for each of `ESTIMATORS` except `PerPosition`."""
    for name, entry in ESTIMATORS.items():
        register = functools.partial(skl2onnx.update_registered_converter, import_estimator(name), f"Fastgd{name}")
        if entry.state_kind is StateKind.SELECTION:
            register(_set_selector_output_type, _convert_selector)
        elif entry.state_kind is StateKind.DENSITY:
            register(_set_predictor_output_types, _convert_predictor, parser=_parse_mixture, options=_MIXTURE_OPTIONS)
        elif entry.state_kind is not StateKind.POSITIONS:
            options = _CLASSIFIER_OPTIONS if entry.state_kind in CLASSIFIER_KINDS else None
            register(_set_predictor_output_types, _convert_predictor, options=options)


def check_final_step(plan: ExportPlan) -> None:
    """Raise ValueError if `plan` has a mask output or text inputs, which a pipeline cannot pass."""
    if plan.ensemble is not None and describe_text_inputs(plan.ensemble.encoder, FLOAT64):
        raise ValueError(
            "AutoDiscriminantAnalysis with text columns cannot be exported as a step of a Pipeline, or by skl2onnx. "
            "Pass the estimator itself to fastgd.to_onnx."
        )
    if plan.has_mask_output:
        raise ValueError("RejectingClassifier needs a label for `unknown` to be exported as a step of a Pipeline.")


def _create_tensor_type(dtype: np.dtype, shape: list[int | None]) -> Any:
    """Return skl2onnx's tensor type for `dtype` and `shape`."""
    for tensor_class in vars(data_types).values():
        is_tensor_class = isinstance(tensor_class, type) and data_types.TensorType in tensor_class.__bases__
        if is_tensor_class and tensor_class(shape).to_onnx_type().tensor_type.elem_type == get_tensor_type(dtype):
            return tensor_class(shape)
    raise TypeError(f"skl2onnx has no tensor type for dtype {dtype}. Use int64 or strings for labels.")


def _parse_mixture(scope: Any, model: Any, inputs: list[Any], custom_parsers: Any = None) -> Any:
    """Declare the outputs that skl2onnx gives scikit-learn's `GaussianMixture`."""
    operator = scope.declare_local_operator(skl2onnx.get_model_alias(type(model)), model)
    operator.inputs = inputs
    has_densities = scope.get_options(model, {"score_samples": False})["score_samples"]
    for name in ["label", "probabilities"] + ["score_samples"] * has_densities:
        operator.outputs.append(scope.declare_local_variable(name, data_types.FloatTensorType()))
    return operator.outputs


def _build_operator_plan(operator: Any) -> tuple[ExportPlan, np.dtype]:
    """Return the plan and the floating-point dtype for an skl2onnx `operator`."""
    estimator = operator.raw_operator
    plan = build_export_plan(estimator)
    check_final_step(plan)
    if len(operator.outputs) < 3:
        plan = plan._replace(density_query=None)
    uses_zipmap = is_classifier(estimator) and operator.scope_inst.get_options(estimator, {"zipmap": True})["zipmap"]
    if uses_zipmap and not plan.labels.dtype.hasobject:  # ZipMap's keys are int64 or strings
        plan = plan._replace(labels=plan.labels.astype(np.int64))
    input_dtype = np.dtype(data_types.guess_numpy_type(operator.inputs[0].type))
    return plan, FLOAT32 if input_dtype == FLOAT32 else FLOAT64


def _set_predictor_output_types(operator: Any) -> None:
    plan, dtype = _build_operator_plan(operator)
    row_count = operator.inputs[0].get_first_dimension()
    operator.outputs[0].set_type(_create_tensor_type(plan.labels.dtype, [row_count]))
    operator.outputs[1].set_type(_create_tensor_type(dtype, [row_count, *plan.score_query.shape]))
    if plan.density_query is not None:
        operator.outputs[2].set_type(_create_tensor_type(dtype, [row_count]))


def _convert_predictor(scope: Any, operator: Any, container: Any) -> None:
    plan, dtype = _build_operator_plan(operator)
    X = scope.get_unique_variable_name("rows")
    container.add_node("Cast", operator.inputs[0].full_name, X, name=X, to=get_tensor_type(dtype))  # may be integer
    graph, outputs = build_graph(plan, X, dtype, functools.partial(Graph, opset=container.target_opset, prefix=X))
    _add_graph(container, graph, [output.value_name for output in outputs.values()], operator)


def _set_selector_output_type(operator: Any) -> None:
    (X,) = operator.inputs
    selected_count = int(operator.raw_operator.support_.sum())
    operator.outputs[0].set_type(type(X.type)([X.get_first_dimension(), selected_count]))


def _convert_selector(scope: Any, operator: Any, container: Any) -> None:
    graph = Graph(FLOAT64, container.target_opset, scope.get_unique_variable_name("selection"))
    selected_columns = graph.add_gather(operator.inputs[0].full_name, operator.raw_operator.get_support(indices=True))
    _add_graph(container, graph, [selected_columns], operator)


def _add_graph(container: Any, graph: Graph, value_names: list[str], operator: Any) -> None:
    """Copy `graph` into skl2onnx's `container`, and connect `value_names` to the outputs of `operator`."""
    for name, values in graph.constants.items():
        content = [text.encode() for text in values] if values.dtype.hasobject else numpy_helper.from_array(values)
        container.add_initializer(name, get_tensor_type(values.dtype), values.shape, content)
    for node, name in graph.nodes.items():
        attributes = {key: list(value) if isinstance(value, tuple) else value for key, value in node.attributes}
        container.add_node(node.operator, list(node.inputs), name, name=name, **attributes)
    for name, output in zip(value_names, operator.outputs, strict=True):
        container.add_node("Identity", name, output.full_name, name=f"{name}_output")
