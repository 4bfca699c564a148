"""Composition of estimator graphs and converted pipeline steps into one `onnx.ModelProto`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fastgd
from fastgd.export.graph import ML_DOMAIN, ML_OPSET, OPSET, Graph, TensorSpec, get_tensor_type
from fastgd.export.outputs import ExportPlan, build_graph
from fastgd.export.tables import describe_text_inputs

INPUT_NAME = "X"


class ModelBuilder:
    """The nodes and constants of a model whose input and floating-point outputs have the given `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._opsets = {"": OPSET}
        self._prefix_count = 0

    def create_graph(self, compute_dtype: np.dtype) -> Graph:
        """Return an empty graph whose value names are unique within the model."""
        return Graph(compute_dtype, prefix=self._create_prefix())

    def add_graph(self, graph: Graph) -> None:
        """Append the nodes and constants of `graph` to the model."""
        for node, name in graph.nodes.items():
            self._nodes.append(helper.make_node(node.operator, node.inputs, [name], **dict(node.attributes)))
            if self._nodes[-1].domain == ML_DOMAIN:
                self._opsets.setdefault(ML_DOMAIN, ML_OPSET)
        self._initializers += [numpy_helper.from_array(values, name) for name, values in graph.constants.items()]

    def add_model(self, model: onnx.ModelProto, X: str) -> str:
        """Append the nodes of the single-input `model` applied to `X`, and return the name of its last output."""
        prefix = self._create_prefix()
        body = onnx.compose.add_prefix_graph(model.graph, f"{prefix}_")
        self._nodes.append(helper.make_node("Identity", [X], [body.input[0].name]))
        self._nodes += body.node
        self._nodes.append(helper.make_node("Cast", [body.output[-1].name], [prefix], to=get_tensor_type(self.dtype)))
        self._initializers += body.initializer
        for opset in model.opset_import:
            self._opsets[opset.domain] = max(opset.version, self._opsets.get(opset.domain, 1))
        return prefix

    def build_model(self, plan: ExportPlan, X: str, row_shape: tuple[int, ...]) -> onnx.ModelProto:
        """Append the graph of `plan` applied to `X`, and return the model.

        Its input has shape `(n, *row_shape)`, except that a table with text columns has an input for each column.
        """
        text_inputs = [] if plan.ensemble is None else describe_text_inputs(plan.ensemble.encoder, self.dtype)
        inputs = text_inputs or [TensorSpec(INPUT_NAME, self.dtype, row_shape)]
        graph, outputs = build_graph(plan, X, self.dtype, self.create_graph)
        self.add_graph(graph)
        self._nodes += [helper.make_node("Identity", [output.value_name], [name]) for name, output in outputs.items()]
        body = helper.make_graph(
            self._nodes,
            plan.estimator_name,
            [_describe_tensor(*spec) for spec in inputs],
            [_describe_tensor(name, output.dtype, output.row_shape) for name, output in outputs.items()],
            self._initializers,
        )
        # Use the lowest IR version that has these opsets, since a runtime rejects versions newer than its own.
        return helper.make_model_gen_version(
            body,
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in self._opsets.items()],
            producer_name="fastgd",
            producer_version=fastgd.__version__,
        )

    def _create_prefix(self) -> str:
        self._prefix_count += 1
        return f"fastgd{self._prefix_count}"


def _describe_tensor(name: str, dtype: np.dtype, row_shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, get_tensor_type(dtype), ["rows", *row_shape])
