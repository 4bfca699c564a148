"""Functions that the kernel tests run in child processes, and that print their results."""

import contextlib
import runpy
import sys
import tempfile

import numpy as np
import pytest
from numba import njit

import fastgd
from fastgd.backends import precompilation
from fastgd.kernels import catalog
from fastgd.kernels.batched.fitting import build_fitting_kernel
from fastgd.kernels.compiler import cache, compilation
from fastgd.kernels.score import panels
from fastgd.kernels.score.evaluation import get_scoring_kernel
from fastgd.kernels.simd.lanes import load_lanes, store_lanes, view_tiles


def format_call(function, *arguments):
    """Return the source of a program that calls `function(*arguments)`."""
    return f"\nfrom {__name__} import {function.__name__}\n{function.__name__}(*{arguments!r})\n"


def print_cache_hits(dtypes=("f4", "f8")):
    """Run the packing kernel, which is the fastest to compile, and print how many variants came from the cache."""
    hit_count = 0
    for dtype in map(np.dtype, dtypes):
        packed = panels.pack_panels(np.arange(8.0).reshape(1, 4, 2) / 3, np.ones((1, 2)), False, dtype)
        assert packed.weights.tolist() == (np.array([0, 2, 4, 6, 1, 3, 5, 7]) / 3).astype(dtype).tolist()
        hit_count += len(panels.get_packing_kernel(dtype).stats.cache_hits)
    print(hit_count)


def check_import_location(directory):
    assert cache.__file__.startswith(directory)
    assert len(catalog.find_builders()) > 10


def check_vector_bounds_check():
    @njit
    def load_out_of_bounds(scratch):
        tiles = view_tiles(scratch, 0, 1, 2)
        store_lanes(tiles, 0, 0, load_lanes(tiles, 0, 2))

    with pytest.raises(IndexError):
        load_out_of_bounds(np.zeros(1000))


def fit_small_model():
    X = np.random.default_rng(0).normal(size=(90, 5))
    return fastgd.QuadraticDiscriminantAnalysis().fit(X, np.arange(90) % 3), X


def call_fitted_method(method_name):
    model, X = fit_small_model()
    getattr(model, method_name)(X)


def check_recovery_from_interrupted_compilation():
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    model, X = fit_small_model()
    labels = model.predict(X)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compilation, "_compile_routine", raise_interrupt)
        model.predict_proba(X)
    print(np.array_equal(model.predict_proba(X).argmax(axis=1), labels))


def run_precompile_command(is_read_only):
    """Run `python -m fastgd precompile` for the packing kernels only."""

    def raise_permission_error(*arguments, **options):
        raise PermissionError

    if is_read_only:  # permission bits do not apply to root, so make Numba's write test fail instead
        tempfile.TemporaryFile = raise_permission_error
    catalog.find_builders = lambda: [panels.get_packing_kernel]
    sys.argv = ["fastgd", "precompile", "--jobs", "2"]
    with contextlib.redirect_stderr(sys.stdout):
        try:
            runpy.run_module("fastgd", run_name="__main__")
        except SystemExit as error:
            print("exit", error.code)


def precompile_float64_kernels():
    float64 = np.dtype("f8")
    precompilation.list_variants = lambda source_dtypes: [
        catalog.KernelVariant(panels.get_packing_kernel, (float64,)),
        catalog.KernelVariant(build_fitting_kernel, (float64,)),
        catalog.KernelVariant(get_scoring_kernel, (float64, float64)),
    ]
    fastgd.precompile(n_jobs=1)


def predict_without_compiling():
    X = np.random.default_rng(0).normal(size=(300, 20))
    y = np.arange(300) % 3
    with cache.disable_compilation():
        for model in (fastgd.LinearDiscriminantAnalysis(), fastgd.RegularizedDiscriminantAnalysis(df=4)):
            print([model.fit(X, y).predict_proba(rows).shape for rows in (X[:1], np.asfortranarray(X))])


PRINT_CACHE_HITS = format_call(print_cache_hits)
