"""Reruns of the kernel tests in processes that compile for other processors, or with bounds checks."""

import pickle
import platform

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.kernels.compiler.processor import TARGET, TILE_SHAPES, get_processor_family
from tests.kernels.programs import check_vector_bounds_check, format_call
from tests.samples import QDA, make_blobs

TEST_PATHS = [
    "tests/kernels/test_products.py",
    "tests/kernels/test_scoring.py",
    "tests/kernels/test_fitting.py",
    "tests/kernels/test_code_paths.py",
    "tests/kernels/test_integers.py",
    "tests/kernels/test_irregular_rows.py",
    "tests/kernels/test_lowering.py",
    "tests/estimators/test_top_k.py",
    "tests/backends/test_nearest_class.py",
    "tests/backends/test_fast_paths.py",
    "tests/scoring/test_evaluation.py",
    "tests/models/test_fused_fit.py",
    "tests/models/test_per_position.py",
]
PYTEST_OPTIONS = ["-qx", "-p", "no:cacheprovider", "--slow", "-k", "not large and not several and not real"]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
requires_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="requires an x86 processor")


def build_test_program(shape, setup="", paths=TEST_PATHS):
    """Return a program that runs `setup`, asserts that the tile shape is `shape`, and runs the tests in `paths`."""
    return f"""
import pytest
import {get_processor_family.__module__} as processor
{setup}
assert processor.TILE == processor.TILE_SHAPES[{shape!r}], processor.TILE
raise SystemExit(pytest.main({PYTEST_OPTIONS + paths!r}))
"""


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in TARGET[2], reason="requires AVX2")
def test_kernel_tests_pass_in_avx2_build(run_python):
    assert "passed" in run_python(build_test_program("avx2"), **AVX2)


@pytest.mark.slow
@pytest.mark.skipif("+avxvnni" not in TARGET[2].split(","), reason="requires AVX-VNNI")
def test_integer_tests_pass_in_avxvnni_build(run_python):
    program = build_test_program("avxvnni", paths=["tests/kernels/test_integers.py"])
    assert "passed" in run_python(program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+avxvnni")


@pytest.mark.slow
@requires_x86
def test_kernel_tests_pass_in_generic_build(run_python):
    assert "passed" in run_python(build_test_program("generic"), **GENERIC)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["avx512", "neon"])
def test_kernel_tests_pass_with_overridden_tile_shape(run_python, shape):
    """LLVM splits vectors that are wider than the processor's, so every shape runs on every processor."""
    assert "passed" in run_python(build_test_program(shape, f"processor.TILE = processor.TILE_SHAPES[{shape!r}]"))


@pytest.mark.slow
def test_integer_tests_pass_with_emulated_vnni(run_python):
    """Without its intrinsic, the 8-bit product is emitted as portable code, which runs on every processor."""
    setup = """
shape = processor.TILE_SHAPES["avx512vnni"]
shape = shape._replace(integer_product=shape.integer_product._replace(instruction=None))
processor.TILE = processor.TILE_SHAPES["avx512vnni"] = shape
"""
    paths = ["tests/kernels/test_integers.py", "tests/estimators/test_top_k.py", "tests/backends/test_fast_paths.py"]
    assert "passed" in run_python(build_test_program("avx512vnni", setup, paths))


@pytest.mark.slow
def test_kernel_tests_pass_with_bounds_checks(run_python):
    program = build_test_program(get_processor_family(TARGET[0], TARGET[2]), format_call(check_vector_bounds_check))
    assert "passed" in run_python(program, NUMBA_BOUNDSCHECK="1")


@pytest.mark.slow
@requires_x86
def test_pickled_model_predicts_with_another_vector_width(run_python, tmp_path):
    X, y, queries = make_blobs((80,) * 4, d=21, queries=200)
    model = QDA().fit(X, y)
    expected_labels = model.predict(queries)
    expected_posteriors = model.predict_proba(queries)
    path = tmp_path / "model.pickle"
    path.write_bytes(pickle.dumps((model, queries)))
    program = f"""
        import pathlib, pickle
        path = pathlib.Path({str(path)!r})
        model, queries = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps((model.predict(queries), model.predict_proba(queries))))
    """
    run_python(program, **GENERIC)
    labels, posteriors = pickle.loads(path.read_bytes())
    assert_array_equal(labels, expected_labels)
    assert_allclose(posteriors, expected_posteriors, atol=1e-12)


def test_selected_tile_shape_fits_in_registers():
    assert get_processor_family("x86_64-unknown-linux-gnu", "+avx2,+avx512f") == "avx512"
    assert get_processor_family("x86_64-unknown-linux-gnu", "+avx2,-avx512f") == "avx2"
    assert get_processor_family("x86_64-unknown-linux-gnu", "+avx2,+avx512f,+avx512vnni") == "avx512vnni"
    assert get_processor_family("x86_64-unknown-linux-gnu", "+avx2,-avxvnni,+avxvnniint8") == "avx2"
    assert get_processor_family("arm64-apple-darwin", "") == "neon"
    for name, register_count in {"avx512": 32, "avx2": 16, "neon": 32, "generic": 16}.items():
        assert 5 * TILE_SHAPES[name].vector_count + 1 <= register_count
