"""An ONNX graph under construction."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from fastgd.arrays import Array

MIN_OPSET = 13
OPSET = 17
ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 3
Operand = str | Array | float  # a value's name, or a constant


class Node(NamedTuple):
    """One operator call. It is hashable, so duplicates can be eliminated."""

    operator: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


class TensorSpec(NamedTuple):
    """An input or an output of a graph. Its shape is `(n, *row_shape)`."""

    value_name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]


class Graph:
    """Nodes and constants, referenced by value name. Duplicates are merged, so outputs share subexpressions."""

    def __init__(self, compute_dtype: np.dtype, opset: int = OPSET, prefix: str = "fastgd") -> None:
        if opset < MIN_OPSET:
            raise ValueError(f"fastgd's models need opset {MIN_OPSET} or later. Got {opset}.")
        self.compute_dtype = compute_dtype
        self.opset = opset
        self._prefix = prefix
        self.nodes: dict[Node, str] = {}
        self.constants: dict[str, Array] = {}

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Add an `operator` node, and return its output name. Float `operands` are rounded to `compute_dtype`."""
        inputs = tuple(value if isinstance(value, str) else self._add_numeric_constant(value) for value in operands)
        node = Node(operator, inputs, tuple(attributes.items()))
        return self.nodes.setdefault(node, f"{self._prefix}_{operator}_{len(self.nodes)}")

    @contextlib.contextmanager
    def use_dtype(self, compute_dtype: np.dtype) -> Iterator[None]:
        """Round constants to `compute_dtype` within this context."""
        original = self.compute_dtype
        self.compute_dtype = compute_dtype
        try:
            yield
        finally:
            self.compute_dtype = original

    def add_constant(self, values: Array) -> str:
        """Add `values` as a constant, without rounding, and return its name."""
        content = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
        digest = hashlib.sha256(content)
        digest.update(repr((values.dtype, values.shape)).encode())
        name = f"{self._prefix}_{digest.hexdigest()[:16]}"
        self.constants.setdefault(name, values)
        return name

    def add_reduction(self, operator: str, values: str, axis: int, keepdims: bool = False) -> str:
        """Add the reduction `operator` along `axis`."""
        if operator == "ReduceSum" or self.opset >= 18:  # axes is an input here, and otherwise an attribute
            return self.add_node(operator, values, np.array([axis], np.int64), keepdims=int(keepdims))
        return self.add_node(operator, values, axes=(axis,), keepdims=int(keepdims))

    def add_gather(self, values: str, indices: Array | int, axis: int = 1) -> str:
        """Add a node that selects `indices` along `axis`."""
        return self.add_node("Gather", values, np.asarray(indices, np.int64), axis=axis)

    def add_reshape(self, values: str, *shape: int) -> str:
        """Add a Reshape node. A zero in `shape` preserves the length of that axis."""
        return self.add_node("Reshape", values, np.array(shape, np.int64))

    def add_cast(self, values: str, dtype: np.dtype) -> str:
        """Add a node that converts `values` to `dtype`."""
        return self.add_node("Cast", values, to=get_tensor_type(dtype))

    def _add_numeric_constant(self, values: Array | float) -> str:
        array = np.asarray(values)
        return self.add_constant(array.astype(self.compute_dtype, copy=False) if array.dtype.kind == "f" else array)


def get_tensor_type(dtype: np.dtype) -> int:
    """Return the ONNX element type for `dtype`."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))
