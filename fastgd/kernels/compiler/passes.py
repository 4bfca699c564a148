"""A reduced Numba pipeline, which shortens the compilation on first use.

Numba would optimize each helper three times and generate its machine code, and then repeat that in the kernel that
inlines it. Here helpers remain unoptimized LLVM IR, and the linked kernel is optimized once.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from fastgd.kernels.compiler.emitter import register_function
from fastgd.kernels.compiler.lowering import MinimalLowering, ReplaceMinMax

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    ReplaceMinMax,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    MinimalLowering,
    typed_passes.NoPythonBackend,
)


class _Library(JITCodeLibrary):
    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.routines: set[Any] = set()  # the (function, signature) pairs that it binds lazily
        self._entry_points: set[str] = set()

    def add_llvm_module(self, module: Any) -> None:
        self._entry_points = {function.name for function in module.functions if not function.is_declaration}
        self._final_module.link_in(module)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:  # the last module has the entry points
            if not (function.is_declaration or function.name in self._entry_points):
                function.linkage = "internal"
        builder = self._codegen._pass_builder()
        builder.getModulePassManager().run(self._final_module, builder)


class _HelperLibrary(_Library):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        passes = PassManager("fastgd")
        library_class = _HelperLibrary if state.flags.no_compile else _Library
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        for pass_class in _PASSES:
            passes.add_pass(pass_class)
        passes.finalize()
        return [passes]


def register_inline_function(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Register `function` as callable from kernels, compiled with `options` to unoptimized LLVM IR for inlining."""

    @functools.cache
    def compile_helper(*argument_types: Any) -> Any:
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        return compiler.compile_extra(
            typingctx=cpu_target.typing_context,
            targetctx=cpu_target.target_context,
            func=function,
            args=argument_types,
            return_type=None,
            flags=flags,
            locals={},
            pipeline_class=Pipeline,
        )

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = compile_helper(*signature.args)
        context.add_linking_libs([callee.library])
        context.active_code_library.routines |= callee.library.routines
        return context.call_internal(builder, callee.fndesc, signature, values)

    register_function(
        function, lambda *argument_types: compile_helper(*argument_types).signature.return_type, lower_call
    )
