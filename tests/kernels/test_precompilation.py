"""`precompile` covers every kernel, and a process without write access can read its cache."""

import ast
from pathlib import Path

import numpy as np
import pytest

import fastgd
from fastgd.backends import precompilation
from fastgd.kernels import catalog
from fastgd.kernels.batched.scoring import build_scoring_kernel
from fastgd.kernels.compiler.compilation import compile_kernel
from fastgd.kernels.compiler.pipeline import create_dispatcher
from fastgd.validation.dtypes import KERNEL_DTYPES
from tests.kernels.programs import (
    format_call,
    precompile_float64_kernels,
    predict_without_compiling,
    run_precompile_command,
)

PACKAGE = Path(fastgd.__file__).parent


def test_catalog_lists_every_caller_of_compiler():
    callers = set()
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for statement in ast.parse(path.read_text("utf-8")).body:
            names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(statement)}
            calls_compiler = names & {"compile_kernel", "njit"} or {"numba", "jit"} <= names  # Triton also has `jit`
            if calls_compiler and module not in (
                compile_kernel.__module__,
                create_dispatcher.__module__,
                catalog.__name__,
            ):
                callers.add((module, getattr(statement, "name", None)))
    builders = {variant.builder for variant in catalog.list_variants(KERNEL_DTYPES)}
    assert callers == {(builder.__module__, builder.__name__) for builder in builders}
    assert build_scoring_kernel in builders


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [("uint8", {"u1"}), (np.int16, {"i2"}), (["bool", ">i4", "float16"], {"u1", "i4"}), (np.dtype("f4"), set())],
    ids=["uint8", "int16", "several", "float32"],
)
def test_variants_cover_only_requested_dtypes_and_floats(dtypes, expected):
    selected = catalog.list_variants(precompilation._get_kernel_dtypes(dtypes))
    assert {dtype for variant in selected for dtype in variant.dtypes} == set(map(np.dtype, {"f4", "f8", *expected}))


@pytest.mark.parametrize("name", ["float33", "complex64", "U3"])
def test_precompile_raises_on_unsupported_dtype(name):
    with pytest.raises(ValueError, match=f"'{name}'"):
        fastgd.precompile([name])


@pytest.mark.slow
def test_precompiled_cache_is_readable_without_write_access(run_python, tmp_path):
    def run_command(is_read_only):
        return run_python(format_call(run_precompile_command, is_read_only), NUMBA_CACHE_DIR=str(tmp_path))

    output = run_command(is_read_only=True)
    assert "NUMBA_CACHE_DIR" in output and output.endswith("exit 2\n")
    output = run_command(is_read_only=False)
    assert "[2/2] " in output and "panels.get_packing_kernel(float" in output
    assert output.endswith("2 had to be compiled.\n")
    assert run_command(is_read_only=True) == "2 kernels are ready; 0 had to be compiled.\n"


@pytest.mark.slow
def test_load_and_predict_import_no_compilation_or_search_modules(run_python, tmp_path):
    path = str(tmp_path / "model.npz")
    fastgd.save(fastgd.QuadraticDiscriminantAnalysis().fit([[0.0], [1], [4], [6]], [0, 0, 1, 1]), path)
    program = f"""
        import sys, fastgd
        print(fastgd.load({path!r}).predict([[5.0]]))
        print(sorted({{"numba.np.arrayobj", "sklearn.model_selection", "sklearn.covariance"}} & sys.modules.keys()))
    """
    run_python(program)  # populates the cache
    assert run_python(program) == "[1]\n[]\n"


@pytest.mark.slow
def test_precompile_includes_routines(run_python, tmp_path):
    run_python(format_call(precompile_float64_kernels), NUMBA_CACHE_DIR=str(tmp_path))
    output = run_python(format_call(predict_without_compiling), NUMBA_CACHE_DIR=str(tmp_path))
    assert output == "[(1, 3), (300, 3)]\n" * 2
