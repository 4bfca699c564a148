"""Utilities for primitives: functions that kernels call, and that emit LLVM vector code at the call site."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from fastgd.kernels.compiler import processor

Value = Any  # an LLVM value
INDEX = ir.IntType(64)
INT32 = ir.IntType(32)


class Lanes(types.Type):
    """The Numba type of `vector_count` vector registers. The default is one tile row."""

    def __init__(self, dtype: Any, vector_count: int | None = None) -> None:
        self.dtype = dtype
        self.vector_count = vector_count or processor.TILE.vector_count
        super().__init__(f"Lanes({dtype}, {self.vector_count})")


def make_vector_type(dtype: Any) -> Any:
    """Return the LLVM type of one vector register of the Numba float type `dtype`."""
    scalar_type = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    return ir.VectorType(scalar_type, processor.TILE.vector_bits // dtype.bitwidth)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: Lanes) -> None:
        super().__init__(manager, lanes_type, ir.ArrayType(make_vector_type(lanes_type.dtype), lanes_type.vector_count))


class Emitter:
    """An LLVM builder with the vector operations that the primitives share."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder

    def call_intrinsic(self, name: str, *operands: Value) -> Value:
        """Call the overloaded intrinsic `llvm.<name>`, whose result has the type of its first operand."""
        result_type = operands[0].type
        if isinstance(result_type, ir.VectorType):
            suffix = f"v{result_type.count}{result_type.element.intrinsic_name}"
        else:
            suffix = result_type.intrinsic_name
        return self.call_function(f"llvm.{name}.{suffix}", result_type, operands)

    def call_function(self, name: str, result_type: Any, operands: Sequence[Value]) -> Value:
        """Declare the LLVM function `name` if necessary, and call it."""
        signature = ir.FunctionType(result_type, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call_intrinsic("fmuladd", a, b, c)

    def shuffle_vectors(self, a: Value, b: Value, indices: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(indices))(list(indices)))

    def broadcast_scalar(self, scalar: Value, length: int) -> Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, length)(None), scalar, INT32(0))
        return self.shuffle_vectors(vector, vector, [0] * length)

    def reduce_lanes(self, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce all lanes of `vectors` to one scalar with `combine`."""
        return self.builder.extract_element(self.reduce_halves(functools.reduce(combine, vectors), combine), INT32(0))

    def reduce_halves(self, vector: Value, combine: Callable[[Value, Value], Value], length: int = 1) -> Value:
        """Combine the two halves of `vector` repeatedly, until `length` lanes remain."""
        while (half := vector.type.count // 2) >= length:
            vector = combine(*(self.shuffle_vectors(vector, vector, range(start, start + half)) for start in (0, half)))
        return vector

    def offset_pointer(self, pointer: Value, element_count: Value | int) -> Value:
        return self.builder.gep(pointer, [INDEX(element_count) if isinstance(element_count, int) else element_count])

    def load_vector(self, pointer: Value, element_type: Any, length: int) -> Value:
        result_type = ir.VectorType(element_type, length)
        return self.builder.load(self.builder.bitcast(pointer, result_type.as_pointer()), align=1, typ=result_type)

    def store_vector(self, pointer: Value, vector: Value) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def load_masked_vector(self, pointer: Value, mask: Value, element_type: Any) -> Value:
        """Load a vector with zeros where `mask` is false. The masked memory is not accessed."""
        zeros = ir.VectorType(element_type, mask.type.count)(None)
        name = f"llvm.masked.load.v{mask.type.count}{element_type.intrinsic_name}.p0"
        return self.call_function(name, zeros.type, [pointer, INT32(1), mask, zeros])

    def store_masked_vector(self, pointer: Value, mask: Value, vector: Value) -> None:
        name = f"llvm.masked.store.v{mask.type.count}{vector.type.element.intrinsic_name}.p0"
        self.call_function(name, ir.VoidType(), [vector, pointer, INT32(1), mask])

    def disable_unrolling(self, latch_block: Any, runtime_only: bool = False) -> None:
        """Disable unrolling of the loop that ends in `latch_block`, because it only adds overhead to vector code."""
        module = self.builder.module
        option = "llvm.loop.unroll.runtime.disable" if runtime_only else "llvm.loop.unroll.disable"
        loop_id = module.add_metadata([module.get_unique_name("loop")])
        loop_id.operands = (loop_id, module.add_metadata([option]))  # LLVM requires the self-reference
        latch_block.terminator.set_metadata("llvm.loop", loop_id)

    def insert_load_barrier(self, vectors: Sequence[Value]) -> None:
        """Emit a compiler barrier that forces `vectors` to be computed before any later load.

        On x86-64 with 16 vector registers, LLVM would otherwise hoist loads and spill accumulators.
        """
        if processor.TARGET[0].startswith("x86_64") and processor.TILE.vector_count < 4:
            signature = ir.FunctionType(ir.VoidType(), [vector.type for vector in vectors])
            self.builder.asm(signature, "", "x," * len(vectors) + "~{memory}", vectors, side_effect=True)

    def convert_vector(self, vector: Value, source_type: Any, target_type: Any) -> Value:
        """Convert `vector` from the Numba numeric type `source_type` to the float type `target_type`."""
        if source_type == target_type:
            return vector
        result_type = ir.VectorType(make_vector_type(target_type).element, vector.type.count)
        if isinstance(source_type, types.Integer):
            return (self.builder.sitofp if source_type.signed else self.builder.uitofp)(vector, result_type)
        is_widening = source_type.bitwidth < target_type.bitwidth
        return (self.builder.fpext if is_widening else self.builder.fptrunc)(vector, result_type)

    def unwrap_value(self, numba_type: Any, value: Value) -> Any:
        """Convert `value` of `numba_type` to an operand: an array to `Buffer`, and lanes or a tuple to a list."""
        if isinstance(numba_type, types.Array):
            return Buffer(self, numba_type, value)
        if isinstance(numba_type, Lanes):
            return cgutils.unpack_tuple(self.builder, value, numba_type.vector_count)
        if isinstance(numba_type, types.BaseTuple):
            members = cgutils.unpack_tuple(self.builder, value, len(numba_type))
            return list(map(self.unwrap_value, numba_type, members, strict=True))
        if isinstance(numba_type, types.Integer):
            return self.context.cast(self.builder, value, numba_type, types.int64)
        return None if isinstance(numba_type, types.NoneType) else value

    def wrap_value(self, result: Any) -> Value:
        """Convert a primitive's `result` to a Numba value: a list to an LLVM array, and None to Numba's dummy value."""
        if isinstance(result, list):
            return cgutils.pack_array(self.builder, [self.wrap_value(member) for member in result])
        return self.context.get_dummy_value() if result is None else result


class Buffer:
    """An array operand of a primitive. Its addresses are bounds-checked when NUMBA_BOUNDSCHECK is set."""

    def __init__(self, emitter: Emitter, array_type: Any, value: Value) -> None:
        self._emitter = emitter
        self._value = value
        self.array_type = array_type
        self.dtype = array_type.dtype
        self.ndim = array_type.ndim
        self.element_type = emitter.context.get_data_type(array_type.dtype)

    def get_field(self, name: str) -> Value:
        """Return the field `name` of Numba's array struct: nitems, itemsize, data, shape or strides."""
        data_model = self._emitter.context.data_model_manager[self.array_type]
        return data_model.get(self._emitter.builder, self._value, name)

    @property
    def data(self) -> Value:
        return self.get_field("data")

    @property
    def shape(self) -> list[Value]:
        return list(cgutils.unpack_tuple(self._emitter.builder, self.get_field("shape"), self.ndim))

    @property
    def strides(self) -> list[Value]:
        return list(cgutils.unpack_tuple(self._emitter.builder, self.get_field("strides"), self.ndim))

    @property
    def vector_length(self) -> int:
        """The number of elements in one vector register."""
        return make_vector_type(self.dtype).count

    @property
    def lane_count(self) -> int:
        """The number of elements in one tile row."""
        return self.vector_length * processor.TILE.vector_count

    def get_address(self, *index: Value, span: int = 1, axis: int = -1, tiled: bool = True) -> Value:
        """Return the address of `span` elements that start at `index` and extend along `axis`.

        If `tiled` is true, a C-ordered 3-D array is assumed to be a stack of tiles.
        """
        context = self._emitter.context
        builder = self._emitter.builder
        if context.enable_boundscheck:
            last_index = builder.add(index[axis], INDEX(span - 1))
            for position, size in zip([*index, last_index], [*self.shape, self.shape[axis]], strict=True):
                cgutils.do_boundscheck(context, builder, position, size)
        if self.array_type.layout == "C" and self.ndim < 3:
            flat_index = index[0] if self.ndim == 1 else builder.add(builder.mul(index[0], self.shape[1]), index[1])
            return builder.gep(self.data, [flat_index])
        strides = self.strides
        if self.array_type.layout == "C":
            strides[-1] = INDEX(self.dtype.bitwidth // 8)
            if tiled:  # a constant row stride saves a multiplication
                strides[-2] = INDEX(processor.TILE.vector_bits // 8 * processor.TILE.vector_count)
        byte_offset = functools.reduce(builder.add, map(builder.mul, index, strides, strict=True))
        return cgutils.pointer_add(builder, self.data, byte_offset)

    def make_view(self, view_type: Any, data: Value, shape: list[Value], strides: list[Value]) -> Value:
        """Return an array of the Numba type `view_type` over the memory at `data`."""
        context = self._emitter.context
        builder = self._emitter.builder
        data_model = context.data_model_manager[view_type]
        size = functools.reduce(builder.mul, shape)
        itemsize = INDEX(context.get_abi_sizeof(self.element_type))
        fields = {"nitems": size, "itemsize": itemsize, "data": data, "shape": shape, "strides": strides}
        struct = data_model.get_value_type()(None)
        for name, value in fields.items():
            struct = data_model.set(builder, struct, self._emitter.wrap_value(value), name)
        return struct

    def make_slice(self, view_type: Any, index: list[Value]) -> Value:
        """Return array[index], where each entry of `index` is an integer or a Numba slice with a step of 1."""
        emitter = self._emitter
        builder = emitter.builder
        data = self.data
        shape = self.shape
        strides = self.strides
        for axis, start in reversed(list(enumerate(index))):
            stride = strides[axis]
            if start.type == INDEX:
                if emitter.context.enable_boundscheck:
                    cgutils.do_boundscheck(emitter.context, builder, start, shape[axis])
                del shape[axis], strides[axis]
            else:
                start, stop, _ = cgutils.unpack_tuple(builder, start, 3)
                stop = emitter.call_intrinsic("smin", stop, shape[axis])
                start = emitter.call_intrinsic("smin", start, stop)
                shape[axis] = builder.sub(stop, start)
            data = cgutils.pointer_add(builder, data, builder.mul(start, stride))
        return self.make_view(view_type, data, shape, strides)

    def load_scalar(self, *index: Value) -> Value:
        return self._emitter.builder.load(self.get_address(*index), typ=self.element_type)


def register_function(
    function: Any, infer_result_type: Callable[..., Any], lower_call: Callable[..., Value], *patterns: Any
) -> None:
    """Register `function` with Numba. `infer_result_type` returns the return type, or None for no match."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, argument_types: Any, keyword_types: Any) -> Any:
            argument_types = [types.unliteral(argument_type) for argument_type in argument_types]
            result_type = infer_result_type(*argument_types)
            return None if result_type is None else result_type(*argument_types)

    infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower_call)


def register_primitive(infer_result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that lets kernels call `function(emitter, *operands)` as `function(*operands)`."""

    def decorate_function(function: Callable[..., Any]) -> Any:
        def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            emitter = Emitter(context, builder)
            operands = map(emitter.unwrap_value, signature.args, values, strict=True)
            return emitter.wrap_value(function(emitter, *operands))

        register_function(function, infer_result_type, lower_call)
        return function

    return decorate_function


def infer_void_type(*argument_types: Any) -> Any:
    return types.void
