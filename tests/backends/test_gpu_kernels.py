"""Components of the GPU backend: tiles, split products, the epilogue kernel, chunks and row segments."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import ClassStatistics
from fastgd.scoring import evaluation
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.dtypes import FLOAT32
from tests.backends.device import DEVICE, to_tensor
from tests.backends.device import pytestmark as pytestmark
from tests.samples import LDA, MQDF, QDA, make_blobs

TOLERANCES = {"float32": 2e-6, "float64": 1e-13}


def build_whitened_function(class_count, height, d, triangular=False, shared=False):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((1 if shared else class_count, height, d)) / d**0.5
    if triangular:
        factors = np.tril(factors, d - height)
    means = rng.standard_normal((class_count, d))
    return ScoreFunction.from_means(
        ScoreKind.WHITENED, means, np.ones(d), np.arange(d), factors=factors, triangular=triangular
    )


def compute_device_scores(score_function, X):
    from fastgd.backends.gpu.packing import DeviceScoreFunction

    return DeviceScoreFunction(score_function, DEVICE, X.dtype)(to_tensor(X))[0].cpu().numpy()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 70, 70, True),
        (1, 3, 3, True),
        (3, 33, 33, True),
        (35, 50, 50, True),
        (5, 200, 200, True),
        (11, 9, 40),
        (1, 3, 61, True),
        (3, 70, 150, True),
        (34, 20, 20, True, True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_tiled_distances_match_reference(shape, dtype):
    score_function = build_whitened_function(*shape)
    X = np.random.default_rng(1).standard_normal((150, shape[2])).astype(dtype)
    assert_allclose(
        compute_device_scores(score_function, X), evaluation.compute_scores(score_function, X), rtol=TOLERANCES[dtype]
    )


@pytest.mark.slow
def test_distances_match_reference_across_swizzle_groups():
    score_function = build_whitened_function(3, 5, 5)
    X = np.random.default_rng(1).standard_normal((4500, 5))
    assert_allclose(compute_device_scores(score_function, X), evaluation.compute_scores(score_function, X), rtol=1e-12)


@pytest.mark.slow
def test_float32_is_accurate_at_any_column_scale():
    score_function = build_whitened_function(4, 24, 24, True)
    column_scales = np.logspace(-18, 18, 24)
    class_scales = np.array([1e-3, 1, 1e5, 1e12])[:, None, None]
    score_function = replace(
        score_function,
        factors=score_function.factors / column_scales / class_scales,
        center=score_function.center * column_scales,
        feature_range=score_function.feature_range * column_scales,
        means=score_function.means * column_scales,
    )
    X = (np.random.default_rng(1).standard_normal((60, 24)) * column_scales).astype(np.float32)
    assert_allclose(compute_device_scores(score_function, X), evaluation.compute_scores(score_function, X), rtol=2e-6)


@pytest.mark.parametrize("make", [QDA, lambda: MQDF(2)], ids=["qda", "mqdf"])
@pytest.mark.slow
def test_rows_that_overflow_float16_are_recomputed(make):
    X, y, queries = make_blobs(queries=40)
    model = make().fit(X, y)
    rows = (queries * np.logspace(0, 8, 40)[:, None]).astype(np.float32)
    assert_allclose(model.mahalanobis(to_tensor(rows)).cpu(), model.mahalanobis(rows.astype(float)), rtol=1e-4)


@pytest.mark.slow
def test_compilation_failure_falls_back_to_pytorch(monkeypatch):
    from triton.runtime import OutOfResources

    from fastgd.backends.gpu.products import FusedDistances

    def raise_out_of_resources(*arguments):
        raise OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(FusedDistances, "__call__", raise_out_of_resources)
    X, y, queries = make_blobs()
    for model in (QDA().fit(X, y), MQDF(2).fit(X, y)):
        assert_allclose(model.mahalanobis(to_tensor(queries)).cpu(), model.mahalanobis(queries))


@pytest.mark.parametrize("class_count", [2, 17, 300])
@pytest.mark.parametrize("output_kind", OutputKind, ids=lambda output_kind: output_kind.name)
@pytest.mark.slow
def test_every_output_kind_matches_reference(output_kind, class_count):
    from fastgd.backends.gpu import scoring

    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, (70, class_count)).astype(float)
    offsets = np.zeros(class_count)  # with ties
    offsets[2::5] = np.inf
    labels = np.arange(class_count) + 5 if output_kind == OutputKind.LABEL else None
    query = ScoreQuery(ScoreFunction.build_identity(class_count), offsets, output_kind, 1 / 3, labels)
    rows = to_tensor(X.copy())
    assert_allclose(
        scoring.evaluate_query(query, rows).cpu(), evaluation.evaluate_reference(query, X), rtol=1e-13, atol=1e-14
    )
    assert_array_equal(rows.cpu(), X)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("make", [LDA, lambda: MQDF(3)], ids=["lda", "mqdf"])
@pytest.mark.slow
def test_diagonal_distances_match_cpu_with_many_classes(make, dtype):
    X, y, queries = make_blobs((25,) * 70, 11, queries=50)
    model = make().fit(X, y)
    actual = model.mahalanobis(to_tensor(queries.astype(dtype))).cpu()
    assert_allclose(actual, model.mahalanobis(queries), rtol=100 * TOLERANCES[dtype])


@pytest.mark.parametrize(("offset", "in_place"), [(0, True), (3e4, False)])
def test_linear_model_centers_rows_only_if_required(offset, in_place):
    from fastgd.backends.gpu.packing import DeviceScoreFunction

    X, y, queries = make_blobs()
    model = LDA().fit(X + offset, y)
    rows = (queries + offset).astype(np.float32)
    assert DeviceScoreFunction(model._model.deviances.score_function, DEVICE, FLOAT32).reads_in_place == in_place
    assert_allclose(model.predict_proba(to_tensor(rows)).cpu(), model.predict_proba(rows.astype(float)), atol=1e-5)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.slow
def test_inexact_rows_are_recomputed_in_every_chunk(make, monkeypatch):
    from fastgd.backends.gpu import scoring

    monkeypatch.setattr(scoring, "_CHUNK_ELEMENT_COUNT", 64)
    X, y, queries = make_blobs(queries=40)
    queries[::3] *= 1e6
    model = make().fit(X, y)
    rows = queries.astype(np.float32)
    assert_array_equal(model.predict(to_tensor(rows)).cpu(), model.predict(rows))
    rows[-2, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.predict(to_tensor(rows))


def test_elements_per_row_includes_padding():
    from fastgd.backends.gpu.packing import DeviceScoreFunction

    assert (
        DeviceScoreFunction(
            QDA().fit(*make_blobs((9, 9), 2)[:2])._model.deviances.score_function, DEVICE, FLOAT32
        ).elements_per_row
        == 16
    )


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("element_count", [50, 2000])
@pytest.mark.slow
def test_segmented_statistics_match_cpu_deterministically(pooled, element_count, monkeypatch):
    from fastgd.backends.gpu import accumulation

    monkeypatch.setattr(accumulation, "_CHUNK_ELEMENT_COUNT", element_count)
    X, y, _ = make_blobs((2, 400, 30, 7, 90))
    weights = np.arange(len(y)) % 4 / 2
    X[weights == 0] = np.nan
    actual, repeated = (ClassStatistics(to_tensor(X), y, weights, pooled=pooled) for _ in range(2))
    expected = ClassStatistics(X, y, weights, pooled=pooled)
    for name in ("counts", "means", "scatter"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-11, atol=1e-12)
        assert_array_equal(getattr(actual, name), getattr(repeated, name))
    assert not ClassStatistics(to_tensor(X), y, 0 * weights, pooled=pooled).counts.size


def compile_all_kernels():
    """Compile every kernel for NVIDIA and AMD targets, and print whether each tiling uses matrix instructions."""
    import itertools

    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from fastgd.backends.gpu import kernels, products
    from fastgd.backends.gpu.epilogue import reduce_scores
    from fastgd.scoring.outputs import OutputKind

    def compile_kernel(kernel, pointers, constants, **options):
        signature = {
            parameter.name: "constexpr"
            if parameter.is_constexpr
            else "i32"
            if parameter.annotation != "tensor"
            else pointer_type
            for parameter in kernel.params
        }
        source = ASTSource(kernel, signature | pointers, constants)
        compiled = triton.compile(source, target, options | kernels.LAUNCH_OPTIONS)
        assert compiled.metadata.shared < 160_000
        return compiled.asm.get("ptx") or compiled.asm["amdgcn"]

    for target in (GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)):  # noqa: B007 (compile_kernel reads it)
        for pointer_type, dtype in (("*fp32", torch.float32), ("*fp64", torch.float64)):
            compile_kernel(
                kernels.center_rows, {"X": "*fp16", "columns": "*i64"}, {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 64}
            )
            compile_kernel(kernels.compute_diagonal_distances, {}, {"BLOCK_ROWS": 128, "BLOCK_CLASSES": 16, "WIDTH": 8})
            for output_kind in OutputKind:
                outputs = {"recompute_mask": "*i1", "out": "*i64" if output_kind == OutputKind.LABEL else "*fp32"}
                compile_kernel(
                    reduce_scores, outputs, {"OUTPUT_KIND": int(output_kind), "BLOCK_ROWS": 64, "BLOCK_CLASSES": 16}
                )
            for *blocks, warp_count, stage_count, accumulator_count in set(itertools.chain(*products.TILINGS[dtype])):
                constants = dict(
                    zip(("BLOCK_ROWS", "BLOCK_CLASSES", "HEIGHT", "WIDTH"), blocks, strict=True),
                    ACCUMULATORS=accumulator_count,
                )
                tiles = {"tiles": "*fp16" if dtype == torch.float32 else pointer_type}
                assembly = compile_kernel(
                    kernels.compute_whitened_distances, tiles, constants, num_warps=warp_count, num_stages=stage_count
                )
                print("mma" in assembly or "mfma" in assembly)


@pytest.mark.slow
def test_kernels_compile_for_nvidia_and_amd(run_python):
    """Check what the interpreter accepts but the compiler may reject. This needs no GPU, and launches no kernel."""
    program = inspect.getsource(compile_all_kernels) + "compile_all_kernels()"
    assert set(run_python(program, TRITON_INTERPRET="0").split()) == {"True"}
