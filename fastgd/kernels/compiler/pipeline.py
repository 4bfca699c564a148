"""The choice between fastgd's compiler passes and Numba's stock pipeline.

`passes` and `lowering` depend on the details of Numba's compiler, so they are imported only on a release that has been
tested. The stock pipeline gives the same results, but compiles more slowly and has no lazily compiled routines.
"""

import os
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

TESTED_RELEASES = {(0, 68)}
USES_STOCK_PIPELINE = numba.version_info.short not in TESTED_RELEASES or os.environ.get("FASTGD_STOCK_PIPELINE") == "1"

# No fastmath: it removes NaN checks and reorders sums. No reference counts: kernels never allocate.
OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def create_dispatcher(function: Callable[..., Any], **options: bool) -> Any:
    if USES_STOCK_PIPELINE:
        return numba.jit(**OPTIONS, **options)(function)
    from fastgd.kernels.compiler.passes import Pipeline

    return numba.jit(pipeline_class=Pipeline, **OPTIONS, **options)(function)


def register_helper(function: Callable[..., Any]) -> Any:
    """Register `function` as callable from kernels, and force its inlining into each caller."""
    options = OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
    if USES_STOCK_PIPELINE:
        return register_jitable(**options)(function)
    from fastgd.kernels.compiler.passes import register_inline_function

    register_inline_function(function, options)
    return function


def get_routines(compiled: Any) -> set[Any]:
    """Return the (function, signature) pairs of the routines that `compiled` binds lazily."""
    return set() if USES_STOCK_PIPELINE else set(compiled.library.routines)
