"""Time fastgd against PyTorch at the same accuracy, on a CUDA GPU."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton

import fastgd
from benchmarks.timing import format_duration, format_markdown_table

Tensor = Any
Call = Callable[[], Any]
Job = tuple[str, Call, list[Call]]  # the name, fastgd's call and the PyTorch versions

QDA = fastgd.QuadraticDiscriminantAnalysis
LDA = fastgd.LinearDiscriminantAnalysis
DEVICE = "cuda"
SHAPES = ((16, 10), (16, 1000), (64, 100), (128, 1000), (256, 10), (384, 100), (768, 10), (768, 1000))
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}


def measure_device_seconds(call: Call, budget: float = 0.15) -> float:
    """Return the median device time of at least three calls, after a warm-up call that compiles and packs."""
    call()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < budget and len(times) < 50):
        start = torch.cuda.Event(enable_timing=True)
        stop = torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1000)
    return statistics.median(times)


@functools.cache
def measure_peak_flops(dtype: Any) -> float:
    """Return PyTorch's FLOP/s on large matrices. For float32, it is a third of the float16 rate."""
    product_dtype, product_count = (torch.float16, 3) if dtype == torch.float32 else (dtype, 1)
    matrix = torch.randn(8192, 8192, device=DEVICE, dtype=product_dtype)
    return 2 * 8192**3 / measure_device_seconds(lambda: matrix @ matrix) / product_count


def draw_normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.float64)


def compute_whitening(means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    identity = torch.eye(means.shape[-1], device=DEVICE, dtype=means.dtype)
    whiteners = torch.linalg.solve_triangular(torch.linalg.cholesky(covariances), identity, upper=False).contiguous()
    return whiteners, -(whiteners @ means[..., None])[..., 0]


@functools.cache
def build_qda(d: int, class_count: int) -> tuple[Any, Tensor, Tensor]:
    """Return a QDA model with correlated, overlapping classes, and its whitening matrices and biases."""
    means = draw_normal(class_count, d) / d**0.5
    factors = draw_normal(class_count, d, 8) / 4
    covariances = torch.eye(d, device=DEVICE) + factors @ factors.mT
    return QDA.from_parameters(means, covariances), *compute_whitening(means, covariances)


def compute_distances_by_product(x: Tensor, whiteners: Tensor, biases: Tensor) -> Tensor:
    whitened = torch.addmm(biases.ravel(), x, whiteners.flatten(0, 1).T)
    return torch.linalg.vector_norm(whitened.view(len(x), *biases.shape), dim=2).square_()


def apply_in_chunks(product: Callable[..., Tensor], X: Tensor, whiteners: Tensor, biases: Tensor) -> Tensor:
    """Apply `product` to chunks of X. Their size is a power of two, so that all have the compiled shape."""
    chunk_size = 1 << (max(1024, 2**27 // biases.numel()).bit_length() - 1)
    outputs = [product(x, whiteners, biases) for x in X.split(chunk_size)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def compute_distances_by_class(X: Tensor, whiteners: Tensor, biases: Tensor) -> Tensor:
    return torch.stack([torch.addmm(b, X, w.T).square_().sum(1) for w, b in zip(whiteners, biases, strict=True)], 1)


def choose_row_count(d: int, class_count: int) -> int:
    return 1 << int(np.log2(np.clip(1e12 / (class_count * d * d), 2048, 2**28 / max(class_count, 4 * d))))


def benchmark_distances(shapes: Iterable[tuple[int, int]], dtype: Any) -> Iterator[str]:
    """Yield a summary and a table for QDA's `mahalanobis`, with maximum relative errors against float64."""
    rows = []
    ratios = []
    for d, class_count in shapes:
        model, *float64_parameters = build_qda(d, class_count)
        X = draw_normal(n := choose_row_count(d, class_count), d).to(dtype)
        parameters = [array.to(dtype) for array in float64_parameters]
        torch.compiler.reset()
        calls = {
            "fastgd": functools.partial(model.mahalanobis, X),
            "One product": functools.partial(apply_in_chunks, compute_distances_by_product, X, *parameters),
            "Compiled": functools.partial(
                apply_in_chunks, torch.compile(compute_distances_by_product, dynamic=False), X, *parameters
            ),
            "Class loop": functools.partial(compute_distances_by_class, X, *parameters),
        }
        expected = apply_in_chunks(compute_distances_by_product, X[:2048].double(), *float64_parameters)
        errors = [float((call()[:2048] / expected - 1).abs().max()) for call in calls.values()]
        if not all(error < TOLERANCES[dtype] for error in errors):
            raise SystemExit(f"d = {d}, K = {class_count}: the errors of {list(calls)} are {errors}.")
        fastgd_seconds, eager_seconds, compiled_seconds, _ = times = [
            measure_device_seconds(call) for call in calls.values()
        ]
        ratios.append(min(eager_seconds, compiled_seconds) / fastgd_seconds)
        peak_fraction = n * class_count * d * (d + 1) / fastgd_seconds / measure_peak_flops(dtype)
        summary_columns = f"{ratios[-1]:.2f}x", f"{peak_fraction:.0%}", f"{errors[0]:.1e}", f"{errors[1]:.1e}"
        rows.append([f"{n:,}", d, class_count, *map(format_duration, times), *summary_columns])
    mean = statistics.geometric_mean(ratios)
    peak_tflops = measure_peak_flops(dtype) / 1e12
    yield f"{dtype}: worst {min(ratios):.2f}x, geometric mean {mean:.2f}x, peak {peak_tflops:.0f} TFLOP/s."
    yield format_markdown_table(
        ["n", "d", "K", *calls, "Ratio", "Fraction of peak", "Error", "One product's error"], rows
    )


def fit_by_class(X: Tensor, y: Tensor, class_count: int, pooled: bool) -> tuple[Tensor, Tensor]:
    """Fit in float64 with one product per class and no input checks."""
    class_rows = X[y.argsort()].double().split(torch.bincount(y, minlength=class_count).tolist())
    means = torch.stack([rows.mean(0) for rows in class_rows])
    scatter = torch.stack(
        [(residuals := rows - mean).T @ residuals for rows, mean in zip(class_rows, means, strict=True)]
    )
    return compute_whitening(means, (scatter.sum(0) if pooled else scatter * class_count) / len(X))


def fit_batched(X: Tensor, y: Tensor, class_count: int, pooled: bool) -> tuple[Tensor, Tensor]:
    """Fit in float64 with one product in all. The classes must have equal sizes."""
    class_rows = X[y.argsort()].double().view(class_count, -1, X.shape[1])
    means = class_rows.mean(1)
    residuals = class_rows.sub_(means[:, None])
    if pooled:
        return compute_whitening(means, residuals.flatten(0, 1).T @ residuals.flatten(0, 1) / len(X))
    return compute_whitening(means, residuals.mT @ residuals * (class_count / len(X)))


def iterate_estimator_jobs(n: int, d: int, class_count: int) -> Iterator[Job]:
    """Yield each job as a fastgd call, and as the same arithmetic in PyTorch without input checks."""
    y = torch.arange(max(n, 3 * d * class_count), device=DEVICE) % class_count
    train = (draw_normal(len(y), d) + draw_normal(class_count, d)[y] / d**0.5).float()
    X = train[:n]
    axis_count = min(d // 2, 16)
    qda, lda, mqdf = (model.fit(train, y) for model in (QDA(), LDA(), fastgd.ModifiedQuadraticDiscriminant(axis_count)))
    W, b = (array.float() for array in fit_by_class(train, y, class_count, pooled=False))
    offsets = -2 * W.diagonal(0, 1, 2).log().sum(1)
    pooled = W.mean(0)
    coef, intercept, means = (
        torch.tensor(array, device=DEVICE).float() for array in (lda.coef_, lda.intercept_, lda.means_)
    )
    subspace_parameters = W[:, :axis_count].contiguous(), b[:, :axis_count].contiguous()

    def bind_products(function: Callable[..., Tensor]) -> list[Call]:
        products = compute_distances_by_product, torch.compile(compute_distances_by_product, dynamic=False)
        return [functools.partial(function, product) for product in products]

    def score_qda(product: Callable[..., Tensor]) -> Tensor:
        return apply_in_chunks(product, X, W, b).add_(offsets)

    def score_mqdf(product: Callable[..., Tensor]) -> Tensor:
        return (
            torch.cdist(X, means)
            .square_()
            .mul_(offsets)
            .sub_(apply_in_chunks(product, X, *subspace_parameters))
            .add_(offsets)
        )

    def score_lda() -> Tensor:
        return torch.addmm(intercept, X, coef.T)

    yield "QDA predict", lambda: qda.predict(X), bind_products(lambda product: score_qda(product).argmin(1))
    yield (
        "QDA predict_proba",
        lambda: qda.predict_proba(X),
        bind_products(lambda product: score_qda(product).mul_(-0.5).softmax(1)),
    )
    yield (
        "QDA predict_top_k, k = 5",
        lambda: qda.predict_top_k(X, 5),
        bind_products(lambda product: score_qda(product).topk(5, largest=False)),
    )
    yield "LDA predict", lambda: lda.predict(X), add_compiled(lambda: score_lda().argmax(1))
    yield "LDA predict_proba", lambda: lda.predict_proba(X), add_compiled(lambda: score_lda().softmax(1))
    yield "LDA mahalanobis", lambda: lda.mahalanobis(X), add_compiled(lambda: torch.cdist(X @ pooled.T, b).square_())
    yield "MQDF predict", lambda: mqdf.predict(X), bind_products(lambda product: score_mqdf(product).argmin(1))
    for name, model in (("QDA", QDA()), ("LDA", LDA())):
        baselines = [
            functools.partial(fit, train, y, class_count, name == "LDA") for fit in (fit_by_class, fit_batched)
        ]
        yield f"{name} fit", functools.partial(model.fit, train, y), baselines


def add_compiled(call: Call) -> list[Call]:
    return [call, torch.compile(call, dynamic=False)]


def iterate_position_jobs(n: int, d: int, class_count: int, position_count: int = 200) -> Iterator[Job]:
    y = np.arange(4 * d * class_count) % class_count
    train = draw_normal(len(y), d, position_count).float()
    X = draw_normal(n, d, position_count).float()
    qda, lda = (fastgd.PerPosition(model).fit(train, y) for model in (QDA(), LDA()))
    W = draw_normal(position_count, class_count * d, d).float()
    b = draw_normal(position_count, class_count * d, 1).float()

    def predict_quadratic() -> Tensor:
        whitened = torch.baddbmm(b, W, X.permute(2, 1, 0)).unflatten(1, (class_count, d))
        return torch.linalg.vector_norm(whitened, dim=2).square_().add_(b[:, :class_count]).argmin(1).T

    def predict_linear() -> Tensor:
        return torch.baddbmm(b[:, :class_count], W[:, :class_count], X.permute(2, 1, 0)).argmin(1).T

    yield (
        f"PerPosition QDA predict, {position_count} positions",
        lambda: qda.predict(X),
        add_compiled(predict_quadratic),
    )
    yield f"PerPosition LDA predict, {position_count} positions", lambda: lda.predict(X), add_compiled(predict_linear)


JOB_CASES = (
    *((iterate_estimator_jobs, shape) for shape in ((1000, 32, 10), (1_000_000, 128, 10), (200_000, 64, 500))),
    *((iterate_position_jobs, shape) for shape in ((100, 32, 4), (20_000, 32, 4))),
)


def benchmark_jobs() -> str:
    """Time each job in float32 against the fastest of its PyTorch versions."""
    rows = []
    for iterate_jobs, (n, d, class_count) in JOB_CASES:
        torch.compiler.reset()
        for name, call, baselines in iterate_jobs(n, d, class_count):
            fastgd_seconds = measure_device_seconds(call)
            pytorch_seconds = min(map(measure_device_seconds, baselines))
            rows.append(
                [
                    name,
                    f"{n:,}",
                    d,
                    class_count,
                    format_duration(fastgd_seconds),
                    format_duration(pytorch_seconds),
                    f"{pytorch_seconds / fastgd_seconds:.2f}x",
                ]
            )
    return format_markdown_table(["Job", "n", "d", "K", "fastgd", "PyTorch", "Ratio"], rows)


def draw_shapes(seed: int, count: int = 6) -> list[tuple[int, int]]:
    """Return `count` pairs (d, K), drawn log-uniformly."""
    sizes = np.exp(np.random.default_rng(seed).uniform(np.log([16, 10]), np.log([768, 1000]), (count, 2)))
    return sorted((d, class_count) for d, class_count in sizes.round().astype(int).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="draw QDA's shapes from this seed, instead of the fixed ones")
    parser.add_argument("--tables", nargs="+", choices=("distances", "others"), default=("distances", "others"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark requires a CUDA GPU. Without one, the GPU tests use Triton's interpreter.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}", end="\n\n")
    shapes = SHAPES if arguments.seed is None else draw_shapes(arguments.seed)
    for dtype in TOLERANCES if "distances" in arguments.tables else ():
        print(*benchmark_distances(shapes, dtype), sep="\n\n", end="\n\n", flush=True)
    if "others" in arguments.tables:
        print(benchmark_jobs())


if __name__ == "__main__":
    main()
