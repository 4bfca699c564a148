"""The compilation policy: kernel signatures, and when kernels and their routines are compiled."""

import contextlib
import functools
import gc
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from llvmlite.binding import ffi
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from numpy.typing import DTypeLike

from fastgd.kernels.compiler import processor
from fastgd.kernels.compiler.cache import attach_cache, compute_source_digest
from fastgd.kernels.compiler.emitter import register_function
from fastgd.kernels.compiler.pipeline import OPTIONS, USES_STOCK_PIPELINE, create_dispatcher, get_routines


def make_input_type(dtype: DTypeLike, ndim: int = 1, layout: str = "C") -> Any:
    """Return the read-only Numba array type for `dtype`, `ndim` and `layout`. It also accepts writable arrays."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, layout, readonly=True)


def make_row_types(dtype: DTypeLike) -> tuple[Any, Any]:
    """Return the Numba types of the input matrix `X`, of `dtype`, and of its int64 column `displacements`."""
    return make_input_type(dtype, 2, "A"), make_input_type(np.int64, 1, "A")


def make_output_type(dtype: DTypeLike, ndim: int = 1) -> Any:
    """Return the writable, C-contiguous Numba array type for `dtype` and `ndim`."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")


def compile_kernel(function: Callable[..., Any], *argument_types: Any) -> Callable[..., Any]:
    """Compile `function` for exactly `argument_types`, or load it from the disk cache."""
    return _compile_function(function, argument_types, nogil=True)


@functools.cache
def get_unchecked_entry_point(kernel: Any) -> Callable[..., Any]:
    """Return the entry point of `kernel` without its argument type check, which takes 0.1 us per array."""
    (compiled,) = kernel.overloads.values()
    return kernel if numba.config.BOUNDSCHECK else compiled.entry_point


def register_routine(infer_result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for a function that is compiled, or loaded, only when a running kernel first calls it.

    Unexecuted branches are then never compiled, and kernels share their routines. `infer_result_type` maps argument
    types to the return type. Each array argument adds a few nanoseconds per call, so a routine should take few arrays.
    """
    if USES_STOCK_PIPELINE:
        return cast(Callable[..., Any], register_jitable(no_cpython_wrapper=True, **OPTIONS))

    def decorate_function(function: Callable[..., Any]) -> Any:
        def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.active_code_library.routines.add((function, signature))
            pointer_type = context.call_conv.get_function_type(signature.return_type, signature.args).as_pointer()
            callee = _emit_lazy_binding(
                context, builder, functools.partial(_resolve_routine_address, function, signature), pointer_type
            )
            status, value = context.call_conv.call_function(
                builder, callee, signature.return_type, signature.args, values
            )
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return value

        register_function(function, infer_result_type, lower_call)
        return function

    return decorate_function


def compile_routines(kernel: Any) -> None:
    """Compile every routine that `kernel` can call, recursively."""
    (compiled,) = kernel.overloads.values()
    for function, signature in get_routines(compiled):
        compile_routines(_compile_routine(function, signature))


def _emit_lazy_binding(context: Any, builder: Any, resolve_address: Callable[[], int], pointer_type: Any) -> Any:
    """Emit a load of a function pointer that is initialized on first use by calling `resolve_address`.

    The call holds the GIL, and its exceptions propagate.
    """
    slot = cgutils.add_global_variable(builder.module, pointer_type, builder.module.get_unique_name("routine"))
    slot.linkage, slot.initializer = "internal", pointer_type(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        python_api = context.get_python_api(builder)
        gil_state = python_api.gil_ensure()
        resolver = python_api.unserialize(python_api.serialize_object(resolve_address))
        address = python_api.call_function_objargs(resolver, [])
        python_api.decref(resolver)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            python_api.gil_release(gil_state)
            context.call_conv.return_exc(builder)
        builder.store(builder.bitcast(python_api.long_as_voidptr(address), pointer_type), slot)
        python_api.decref(address)
        python_api.gil_release(gil_state)
    return builder.load(slot)


def _resolve_routine_address(function: Callable[..., Any], signature: Any) -> int:
    with global_compiler_lock:  # several threads can call this concurrently
        (compiled,) = _compile_routine(function, signature).overloads.values()
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@functools.cache
def _compile_routine(function: Callable[..., Any], signature: Any) -> Any:
    return _compile_function(function, signature, no_cpython_wrapper=True)


def _compile_function(function: Callable[..., Any], signature: Any, **options: bool) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "fastgd cannot run while NUMBA_DISABLE_JIT is set, because its kernels emit LLVM IR and have no "
            "interpreted version. Unset NUMBA_DISABLE_JIT, or set it to 0."
        )
    # Numba's cache checks only the defining file, and variants race for entries in a shared index file. So each variant
    # gets a unique name, and therefore a separate index file.
    config = numba.config
    versions = (numba.__version__, sys.version_info[:2], USES_STOCK_PIPELINE)
    variant = (
        signature,
        processor.TILE,
        processor.TARGET,
        config.BOUNDSCHECK,
        config.OPT,
        versions,
        compute_source_digest(),
    )
    renamed = FunctionType(function.__code__, function.__globals__, function.__name__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    dispatcher = create_dispatcher(renamed, **options)
    attach_cache(dispatcher)
    with _disable_garbage_collection():
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector in this context. It would take a sixth of the compilation time."""
    with global_compiler_lock:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


if hasattr(os, "register_at_fork"):  # a child that inherited either lock from another thread could never compile
    for _lock in (
        ffi.lib._lock._lock,
        global_compiler_lock,
    ):  # acquired in reverse, so LLVM's is last, as in compilation
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
