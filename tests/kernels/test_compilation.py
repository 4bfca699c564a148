"""The compilation cache never raises an error and never returns a stale kernel, and routines are compiled lazily."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastgd
from fastgd.kernels.batched.fitting import build_fitting_kernel
from fastgd.kernels.compiler.pipeline import USES_STOCK_PIPELINE
from fastgd.kernels.score import panels
from fastgd.kernels.simd import lanes
from fastgd.scoring import student
from tests.kernels.programs import (
    PRINT_CACHE_HITS,
    call_fitted_method,
    check_recovery_from_interrupted_compilation,
    format_call,
    print_cache_hits,
)

pytestmark = pytest.mark.slow
PACKAGE = Path(fastgd.__file__).parent
requires_lazy_routines = pytest.mark.skipif(USES_STOCK_PIPELINE, reason="the stock pipeline compiles routines eagerly")


def test_truncated_or_corrupt_cache_is_rebuilt(run_python, tmp_path):
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "0\n"
    for pattern, content in (("*.nbi", b""), ("*.nbc", b"corrupt")):
        for path in tmp_path.rglob(pattern):
            path.write_bytes(content)
        assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "0\n"
        assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "2\n"


def test_concurrent_compilation_writes_consistent_cache(run_python, tmp_path):
    programs = [format_call(print_cache_hits, dtypes) for dtypes in (["f4", "f8"], ["f8", "f4"]) * 2]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda program: run_python(program, NUMBA_CACHE_DIR=str(tmp_path)), programs))
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "2\n"
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def copy_package(directory):
    """Copy fastgd to `directory`, and return a program that prints the cache hits of the copy."""
    shutil.copytree(PACKAGE, directory / "fastgd", ignore=shutil.ignore_patterns("__pycache__"))
    return f"import sys; sys.path.insert(0, {str(directory)!r})" + PRINT_CACHE_HITS


def get_copied_path(directory, module):
    return directory / Path(module.__file__).relative_to(PACKAGE.parent)


def test_kernels_run_without_writable_cache_directory(run_python, tmp_path):
    program = copy_package(tmp_path)
    blocked_path = get_copied_path(tmp_path, panels).with_name("__pycache__")
    blocked_path.touch()  # a regular file prevents creating the directory, even for root
    environment = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked_path))
    assert [run_python(program, **environment) for _ in range(2)] == ["0\n", "0\n"]


def test_change_to_compiled_source_invalidates_cache(run_python, tmp_path):
    program = copy_package(tmp_path)
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert [run_python(program, **environment) for _ in range(2)] == ["0\n", "2\n"]
    for module in (lanes, student):
        with get_copied_path(tmp_path, module).open("a") as source:
            source.write("# changed\n")
        assert run_python(program, **environment) == "0\n"


@requires_lazy_routines
def test_only_executed_routines_are_compiled(run_python, tmp_path):
    def list_compiled_functions(method_name):
        run_python(format_call(call_fitted_method, method_name), NUMBA_CACHE_DIR=str(tmp_path))
        return {path.name.split(".")[1].rsplit("_", 1)[0] for path in tmp_path.rglob("*.nbi")}

    compiled = list_compiled_functions("predict")
    assert {build_fitting_kernel(np.dtype("f8")).__name__, "score_rows", "_load_rows"} <= compiled
    assert not compiled & {"add_rows", "_load_columns", "project_rows", "write_values"}
    assert not any("ridge" in name for name in compiled)
    assert list_compiled_functions("predict_proba") - compiled == {"write_values"}


@requires_lazy_routines
def test_error_during_routine_compilation_affects_only_current_call(run_python):
    assert run_python(format_call(check_recovery_from_interrupted_compilation)) == "True\n"
