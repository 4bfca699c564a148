"""Lowering of loops and indexing to minimal LLVM IR. Numba's general lowering is much longer, and slow to compile.

In kernels, an index is therefore never negative, a slice has no step, and the step of a range is never zero.
"""

from typing import Any

from numba import types
from numba.core import cgutils, ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.typed_passes import NativeLowering

from fastgd.kernels.compiler.emitter import INDEX, Buffer, Emitter, Value, register_function

_ARRAY_FIELDS = {"size": "nitems", "itemsize": "itemsize", "shape": "shape", "strides": "strides"}


class _MinimalLower(Lower):
    """A Numba lowering that emits minimal LLVM IR for array indexing, array attributes and `range` loops.

    Each `_lower_<operation>` method returns None to fall back on Numba's lowering.
    """

    def lower_expr(self, result_type: Any, expression: Any) -> Value:
        value = None
        match expression.op:
            case "getitem" | "static_getitem":
                value = self._lower_getitem(result_type, expression)
            case "getattr":
                value = self._lower_getattr(expression)
            case "call":
                value = self._lower_builtin_call(expression)
            case "getiter":
                value = self._lower_getiter(result_type, expression)
            case "iternext":
                value = self._lower_iternext(expression)
            case "pair_first" | "pair_second":
                pair = self.loadvar(expression.value.name)
                value = self.builder.extract_value(pair, int(expression.op == "pair_second"))
        return super().lower_expr(result_type, expression) if value is None else value

    def lower_inst(self, statement: Any) -> None:
        super().lower_inst(statement)
        if isinstance(statement, ir.Jump) and self.blkmap[statement.target].is_terminated:  # a loop's back edge
            Emitter(self.context, self.builder).disable_unrolling(self.builder.block, runtime_only=True)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> None:
        if isinstance(signature.args[1], types.SliceType):
            super().lower_setitem(target, index, value, signature)
            return
        array: Buffer = self._load_operand(target)
        scalar = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), array.dtype)
        self.context.pack_value(
            self.builder, array.dtype, scalar, array.get_address(*self._load_index(index), tiled=False)
        )

    def _load_operand(self, variable: Any) -> Any:
        emitter = Emitter(self.context, self.builder)
        return emitter.unwrap_value(self.typeof(variable.name), self.loadvar(variable.name))

    def _load_index(self, variable: Any) -> list[Value]:
        index = self._load_operand(variable)
        return index if isinstance(index, list) else [index]

    def _lower_getitem(self, result_type: Any, expression: Any) -> Value:
        if not isinstance(self.typeof(expression.value.name), types.Array):
            return None
        array: Buffer = self._load_operand(expression.value)
        index = self._load_index(expression.index if expression.op == "getitem" else expression.index_var)
        if isinstance(result_type, types.Array):
            return array.make_slice(result_type, index)
        scalar = self.context.unpack_value(self.builder, array.dtype, array.get_address(*index, tiled=False))
        return self.context.cast(self.builder, scalar, array.dtype, result_type)

    def _lower_getattr(self, expression: Any) -> Value:
        if isinstance(self.typeof(expression.value.name), types.Array) and expression.attr in _ARRAY_FIELDS:
            return self._load_operand(expression.value).get_field(_ARRAY_FIELDS[expression.attr])
        return None

    def _lower_builtin_call(self, expression: Any) -> Value:
        function = getattr(self.typeof(expression.func.name), "typing_key", None)
        if function is len:
            return self._load_operand(expression.args[0]).shape[0]
        if function is not range:
            return None
        arguments = list(map(self._load_operand, expression.args))
        bounds = [INDEX(0), *arguments, INDEX(1)] if len(arguments) == 1 else [*arguments, INDEX(1)][:3]
        return cgutils.make_anonymous_struct(self.builder, bounds)

    def _lower_getiter(self, result_type: Any, expression: Any) -> Value:
        if not isinstance(result_type, types.RangeIteratorType):
            return None
        start, stop, step = cgutils.unpack_tuple(self.builder, self.loadvar(expression.value.name), 3)
        counter = cgutils.alloca_once_value(self.builder, start)
        return cgutils.make_anonymous_struct(self.builder, [counter, stop, step, counter])

    def _lower_iternext(self, expression: Any) -> Value:
        if not isinstance(self.typeof(expression.value.name), types.RangeIteratorType):
            return None
        builder = self.builder
        counter, stop, step = cgutils.unpack_tuple(builder, self.loadvar(expression.value.name), 3)
        index = builder.load(counter)
        builder.store(builder.add(index, step, flags=["nsw"]), counter)
        is_below = builder.icmp_signed("<", index, stop)
        is_above = builder.icmp_signed(">", index, stop)
        is_valid = builder.select(builder.icmp_signed("<", step, INDEX(0)), is_above, is_below)
        return cgutils.make_anonymous_struct(builder, [index, is_valid])


@register_pass(mutates_CFG=True, analysis_only=False)
class MinimalLowering(NativeLowering):
    _name = "fastgd_lowering"
    lowering_class = _MinimalLower


def _build_min_max_function(comparison: str) -> Any:
    """Return a two-argument `min` if `comparison` is "<", or `max` if it is ">", that is lowered inline.

    Numba's builtins would compile a separate function for each pair of types.
    """

    def select_operand(first: Any, second: Any) -> None:
        pass

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        result_type = signature.return_type
        first = context.cast(builder, values[0], signature.args[0], result_type)
        second = context.cast(builder, values[1], signature.args[1], result_type)
        compare = builder.icmp_signed if isinstance(result_type, types.Integer) else builder.fcmp_ordered
        return builder.select(compare(comparison, second, first), second, first)

    register_function(select_operand, cpu_target.typing_context.unify_types, lower_call)
    return select_operand


_SELECTORS = {min: _build_min_max_function("<"), max: _build_min_max_function(">")}


@register_pass(mutates_CFG=False, analysis_only=False)
class ReplaceMinMax(FunctionPass):
    _name = "fastgd_replace_min_max"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for statement in block.find_insts(ir.Assign):
                if isinstance(reference := statement.value, ir.Global) and callable(reference.value):
                    reference.value = _SELECTORS.get(reference.value, reference.value)
        return True
