"""Templates of queries whose numbers are a module's buffers. They hold no arrays, so PyTorch can trace through them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastgd.scoring.score_function import ScoreFunction

_SHAPE_FIELDS = ("block_counts", "starts")  # they determine the shapes of tensors, so they must be Python integers
_BACKEND_FIELDS = ("feature_range", "negligible_margin")  # the reference evaluator does not read them


class TensorScoreFunction(ScoreFunction):
    """A score function of tensors. Its `columns` is None if all columns are used in order."""

    @property
    def uses_all_columns(self) -> bool:
        return self.columns is None


@dataclass(frozen=True)
class BufferReference:
    """The name of one of a module's buffers."""

    name: str


@dataclass(frozen=True)
class ObjectTemplate:
    """A dataclass or a named tuple, with a template for each field."""

    object_type: type
    fields: dict[str, Any]


class TemplateBuilder:
    """Registers the numbers of queries as buffers of `module`. An array that several queries share is one buffer."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._references: dict[int, BufferReference] = {}

    def build_template(self, value: Any, name: str) -> Any:
        """Return the template of `value`, a query or one of its fields. The names of its buffers start with `name`."""
        if isinstance(value, np.ndarray | float):
            if id(value) not in self._references or isinstance(value, float):
                self._module.register_buffer(name, torch.from_numpy(np.array(value, order="C")))
                self._references[id(value)] = BufferReference(name)
            return self._references[id(value)]
        if dataclasses.is_dataclass(value):
            # A subclass of ScoreFunction adds only fields for the backends.
            fields = dataclasses.fields(ScoreFunction if isinstance(value, ScoreFunction) else value)
            return self._build_object_template(value, [field.name for field in fields], name)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._build_object_template(value, value._fields, name)
        if isinstance(value, tuple):
            return tuple(self.build_template(item, f"{name}_{index}") for index, item in enumerate(value))
        return value

    def _build_object_template(self, value: Any, field_names: Any, name: str) -> ObjectTemplate:
        fields: dict[str, Any] = {}
        for field_name in field_names:
            field = getattr(value, field_name)
            if field is None or field_name in _BACKEND_FIELDS or (field_name == "columns" and value.uses_all_columns):
                fields[field_name] = None
            elif field_name in _SHAPE_FIELDS:
                fields[field_name] = tuple(field.tolist())
            else:
                is_scalar = type(field) is int or isinstance(field, np.number)
                fields[field_name] = self.build_template(float(field) if is_scalar else field, f"{name}_{field_name}")
        return ObjectTemplate(TensorScoreFunction if isinstance(value, ScoreFunction) else type(value), fields)


def instantiate_template(template: Any, module: Any) -> Any:
    """Return the object that `template` describes, with the current buffers of `module` as its arrays."""
    if isinstance(template, BufferReference):
        return getattr(module, template.name)
    if isinstance(template, ObjectTemplate):
        fields = {name: instantiate_template(field, module) for name, field in template.fields.items()}
        return template.object_type(**fields)
    if isinstance(template, tuple):
        return tuple([instantiate_template(item, module) for item in template])
    return template
