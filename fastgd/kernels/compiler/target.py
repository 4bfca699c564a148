"""Numba's code generation utilities, and the processor that it compiles for."""

from numba.core import cgutils as cgutils
from numba.core.registry import cpu_target


def get_target() -> tuple[str, str, str]:
    """Return LLVM's target triple, processor name and features."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features
