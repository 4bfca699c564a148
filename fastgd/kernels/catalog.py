"""The catalog of compilable kernels, discovered by introspection.

A builder is a cached function that calls `compile_kernel`. Its parameter names define its variants: `source_dtype` is
the dtype of the input rows, and `working_dtype` or `dtype` is float32 or float64.
"""

import importlib
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from fastgd import kernels
from fastgd.kernels.compiler.compilation import compile_kernel
from fastgd.validation.dtypes import FLOAT32, FLOAT64


class KernelVariant(NamedTuple):
    """A kernel builder and the dtypes to call it with."""

    builder: Callable[..., Any]
    dtypes: tuple[np.dtype, ...]

    def __str__(self) -> str:
        module = self.builder.__module__.removeprefix(f"{kernels.__name__}.")
        return f"{module}.{self.builder.__name__}({', '.join(dtype.name for dtype in self.dtypes)})"


def find_builders() -> list[Callable[..., Any]]:
    """Import every module of `fastgd.kernels` and return the builders that they define."""
    module_names = [module.name for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    return [
        member
        for module_name in module_names
        for member in vars(importlib.import_module(module_name)).values()
        if hasattr(member, "cache_info")
        and member.__module__ == module_name
        and compile_kernel.__name__ in member.__wrapped__.__code__.co_names
    ]


def list_variants(source_dtypes: Collection[np.dtype]) -> list[KernelVariant]:
    """Return a `KernelVariant` for each builder and dtype combination, with inputs of `source_dtypes`.

    float32 and float64 inputs are always included, because fitting uses them internally.
    """
    floats: list[np.dtype] = [FLOAT32, FLOAT64]
    choices = {"source": sorted({*source_dtypes, *floats}, key=str), "working": floats, "dtype": floats}
    return [
        KernelVariant(builder, dtypes)
        for builder in find_builders()
        for dtypes in itertools.product(
            *(choices[name.removesuffix("_dtype")] for name in inspect.signature(builder).parameters)
        )
    ]
