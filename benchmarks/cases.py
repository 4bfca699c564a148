"""The cases that `benchmarks.compare` runs. Each has a call to fastgd and the equivalent call to every peer."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as SklearnLDA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis as SklearnQDA

from benchmarks import datasets
from benchmarks.loops import PerSampleLoop
from benchmarks.peers import (
    Output,
    build_linear_calls,
    build_mqdf_calls,
    build_quadratic_calls,
    build_scalib_calls,
    build_top_k_calls,
    compute_quadratic_terms,
    fit_whiteners,
)
from benchmarks.suites.imperfect import remove_values
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.suites.projections import generate_sparse_rows, generate_traces
from fastgd import LinearDiscriminantAnalysis as LDA
from fastgd import ModifiedQuadraticDiscriminant as MQDF
from fastgd import QuadraticDiscriminantAnalysis as QDA
from fastgd.fitting.factorization.layouts import to_padded_factors
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.score_function import expand_columns

Shape = tuple[int, int, str]  # d, K, dtype
_SLOW_PEER_ROW_COUNT = 40  # the slowest peers process only this many rows, and their time is extrapolated


class Case(NamedTuple):
    """One comparison of fastgd with its peers."""

    name: str
    calls: dict[str, Callable[[], Any]]  # "fastgd" and the peers
    flop_count: float = 0  # the minimum floating-point operations
    byte_count: float = 0  # the minimum memory traffic
    dtype: str = "float64"
    row_fractions: dict[str, float] = {}  # for the peers that process only a fraction of the rows
    unchecked_peers: tuple[str, ...] = ()  # the peers whose result is not comparable


def draw_shapes(rng: np.random.Generator, count: int, max_feature_count: int, max_class_count: int) -> Iterator[Shape]:
    """Yield `count` shapes that are log-uniform in d and K, stratified by d so that every draw covers its range."""
    edges = np.geomspace(4, max_feature_count, count + 1)
    for index in range(count):
        d = round(np.exp(rng.uniform(*np.log(edges[index : index + 2]))))
        class_limit = min(max_class_count, max(4, 8_000_000 // d**2))
        yield d, round(np.exp(rng.uniform(np.log(3), np.log(class_limit)))), _choose_dtype(index)


def _choose_dtype(index: int) -> str:
    return "float32" if index % 3 == 1 else "float64"


def _choose_row_count(flops_per_row: float, d: int) -> int:
    return int(np.clip(1e10 / flops_per_row, 1500, min(500_000, 25_000_000 // d)))


def _format_name(prefix: str, X: np.ndarray, class_count: int) -> str:
    return f"{prefix}, {len(X):,} x {X.shape[1]}, K = {class_count}" + (", float32" if X.dtype == np.float32 else "")


def _count_bytes(queries: np.ndarray, output: Output, column_count: int) -> int:
    """Return the size of `queries` plus that of an output with `column_count` columns."""
    return queries.nbytes + len(queries) * (8 if output == "labels" else column_count * queries.itemsize)


def _get_gaussian_model(estimator: QDA | MQDF) -> GaussianModel:
    return estimator._fitted_state.model


def generate_qda_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for d, class_count, dtype in draw_shapes(rng, count, 784, 500):
        row_count = _choose_row_count(class_count * d * d, d)
        X, y, queries = generate_gaussian_problem(d, class_count, row_count, seed=rng.integers(1 << 30))
        yield from _generate_qda_method_cases(X.astype(dtype), y, queries.astype(dtype))


def _generate_qda_method_cases(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> Iterator[Case]:
    model = QDA(store_covariance=True).fit(X, y)
    peer = SklearnQDA(solver="eigen").fit(X, y)
    loop = PerSampleLoop(hoisted=True).fit(X, y)
    n, d = queries.shape
    class_count = len(model.classes_)
    covariances = np.array(model.covariance_)
    whiteners, offsets = compute_quadratic_terms(covariances, model.priors_)
    means_and_precisions = list(zip(model.means_, np.linalg.inv(covariances), strict=True))
    subset = queries[:_SLOW_PEER_ROW_COUNT]

    def compute_scipy_distances() -> np.ndarray:
        return np.hstack([cdist(subset, [m], "mahalanobis", VI=p) for m, p in means_and_precisions]) ** 2

    for method, output, slow_calls in (
        ("predict", "labels", {"loop": partial(loop.predict, subset)}),
        ("predict_proba", "probabilities", {}),
        ("mahalanobis", "raw", {"cdist": compute_scipy_distances}),
    ):
        calls = {"fastgd": partial(getattr(model, method), queries)}
        calls |= build_quadratic_calls(queries, model.means_, whiteners, offsets, output) | slow_calls
        if hasattr(peer, method):
            calls["scikit-learn"] = partial(getattr(peer, method), queries)
        yield Case(
            _format_name(method, queries, class_count),
            calls,
            flop_count=n * class_count * d * (d + 1),
            byte_count=_count_bytes(queries, output, class_count),
            dtype=queries.dtype.name,
            row_fractions=dict.fromkeys(slow_calls, len(subset) / n),
        )


def generate_real_qda_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    X, y = load_digits(return_X_y=True)
    problems = {"digits": (X[::2], y[::2], X[1::2])}
    if data_directory:
        problems |= {
            name: datasets.load_dataset(data_directory, name)[:3] for name in ("optdigits", "indian_pines", "mnist")
        }
    for name, (X, y, queries) in problems.items():
        y = np.unique(y, return_inverse=True)[1]
        for shrinkage in (None, 0.05):
            model = QDA(shrinkage=shrinkage).fit(X, y)
            # scikit-learn cannot fit the default, singular model, so the other peers use fastgd's factors.
            factors = _get_gaussian_model(model).factors
            whiteners = np.array(
                [expand_columns(factors.score_function, factor) for factor in factors.score_function.factors]
            )
            offsets = np.log(model.priors_) - 0.5 * factors.log_determinants
            calls = {"fastgd": partial(model.predict, queries)}
            calls |= build_quadratic_calls(queries, model.means_, whiteners, offsets, "labels")
            if shrinkage:
                peer = SklearnQDA(solver="eigen", shrinkage=shrinkage).fit(X, y)
                calls["scikit-learn"] = partial(peer.predict, queries)
            title = _format_name(name + (", shrunk" if shrinkage else ""), queries, len(offsets))
            yield Case(title, calls, len(queries) * whiteners.size, queries.nbytes)


def generate_lda_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for d, class_count, dtype in draw_shapes(rng, count, 2048, 1000):
        row_count = _choose_row_count(8 * class_count * d + 200 * class_count, d)
        training_count = 3 * d + 20 * class_count
        X, y, queries = generate_gaussian_problem(d, class_count, row_count, training_count, seed=rng.integers(1 << 30))
        X = X.astype(dtype)
        queries = queries.astype(dtype)
        model = LDA().fit(X, y)
        for method, output, solver, weights, bias in (
            ("predict", "labels", "lsqr", model.coef_.T, model.intercept_),
            ("predict_proba", "probabilities", "lsqr", model.coef_.T, model.intercept_),
            ("transform", "raw", "svd", model.scalings_, -model.xbar_ @ model.scalings_),
        ):
            calls = {"fastgd": partial(getattr(model, method), queries)}
            calls |= build_linear_calls(queries, weights, bias, output)
            calls["scikit-learn"] = partial(getattr(SklearnLDA(solver=solver).fit(X, y), method), queries)
            yield Case(
                _format_name(method, queries, class_count),
                calls,
                flop_count=2 * row_count * weights.size,
                byte_count=_count_bytes(queries, output, weights.shape[1]),
                dtype=dtype,
                unchecked_peers=("scikit-learn",) if method == "transform" else (),  # the signs are arbitrary
            )


def _fit_embedding_models(rng: np.random.Generator, count: int) -> Iterator[tuple[LDA, np.ndarray]]:
    """Yield LDA models with the dimensions of text embeddings and hundreds of classes, and float32 queries."""
    for d, class_count in rng.integers([384, 150], [769, 1001], (max(1, count // 2), 2)).tolist():
        training_count = 3 * d + 20 * class_count
        X, y, queries = generate_gaussian_problem(d, class_count, 10_000, training_count, 8, seed=rng.integers(1 << 30))
        yield LDA().fit(X.astype(np.float32), y), queries.astype(np.float32)


def _build_linear_case(name: str, model: LDA, queries: np.ndarray, calls: dict[str, Callable[[], Any]]) -> Case:
    title = _format_name(name, queries, len(model.classes_))
    return Case(title, calls, 2 * len(queries) * model.coef_.size, queries.nbytes, queries.dtype.name)


def generate_embedding_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for model, queries in _fit_embedding_models(rng, count):
        peer_calls = build_linear_calls(queries, model.coef_.T, model.intercept_, "labels")
        yield _build_linear_case("predict", model, queries, {"fastgd": partial(model.predict, queries), **peer_calls})


def generate_top_k_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for model, queries in _fit_embedding_models(rng, count):
        calls = {"fastgd": partial(model.predict_top_k, queries, 5)}
        calls |= build_top_k_calls(queries, model.coef_.T, model.intercept_, 5)
        yield _build_linear_case("top 5", model, queries, calls)


def generate_wide_lda_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    feature_counts = np.geomspace(500, 20_000, count) * rng.uniform(0.8, 1.2, count)
    for index, d in enumerate(map(int, feature_counts)):
        class_count = (2, 3, 2, 5, 2, 8)[index % 6]
        dtype = _choose_dtype(index)
        y = np.arange(80) % class_count
        queries = rng.standard_normal((30_000_000 // d, d), dtype)
        model = LDA(shrinkage=0.5).fit((rng.standard_normal((80, d)) + 0.1 * y[:, None]).astype(dtype), y)
        weights = model.coef_.T
        bias = model.intercept_
        if class_count == 2:  # there is one hyperplane, and BLAS's matrix-vector product is faster
            peer_calls = {"numpy": lambda queries=queries, weights=weights, bias=bias: queries @ weights[:, 0] > -bias}
        else:
            peer_calls = build_linear_calls(queries, weights, bias, "labels")
        yield _build_linear_case("predict", model, queries, {"fastgd": partial(model.predict, queries), **peer_calls})


def generate_sparse_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for index, class_count in enumerate(np.geomspace(2, 100, count).round().astype(int).tolist()):
        d, entries_per_row = np.exp(rng.uniform(np.log([500, 5]), np.log([20_000, 100]))).astype(int).tolist()
        dtype = ("float64", "float32", "int64")[index % 3]
        y = np.arange(3 * class_count + 50) % class_count
        X = generate_sparse_rows(len(y), d, d // 4, dtype).toarray()
        model = LDA(shrinkage=0.5).fit(X, y)
        peer = SklearnLDA().fit(X[:, :2], y)  # its shrinkage needs a d x d matrix, so it gets fastgd's hyperplanes
        peer.coef_, peer.intercept_, peer.n_features_in_ = model.coef_, model.intercept_, d
        rows = generate_sparse_rows(20_000, d, entries_per_row, dtype, seed=rng.integers(1 << 30))
        for sparse_format, method in (("csr", "predict"), ("csr", "decision_function"), ("csc", "predict_proba")):
            queries = rows.asformat(sparse_format)
            calls = {"fastgd": partial(getattr(model, method), queries)}
            calls["scikit-learn"] = partial(getattr(peer, method), queries)
            name = f"{method}, {sparse_format}, 20,000 x {d}, {entries_per_row} a row, K = {class_count}, {dtype}"
            yield Case(name, calls, dtype=dtype)


def generate_trace_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for d in np.geomspace(150, 1500, max(1, count // 2)) * rng.uniform(0.8, 1.2):
        rank = int(rng.integers(2, 17))
        X, y, queries = generate_traces(int(d), 10_000, seed=rng.integers(1 << 30))
        model = LDA(rank=rank, ddof=1).fit(X, y)
        calls = {"fastgd": partial(model.predict_proba, queries), **build_scalib_calls(X, y, queries, rank)}
        calls["numpy"] = lambda model=model, queries=queries: softmax(queries @ model.coef_.T + model.intercept_, 1)
        yield Case(_format_name(f"rank {rank}", queries, 256), calls)


def generate_missing_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for d, class_count, dtype in draw_shapes(rng, count, 200, 30):
        X, y, queries = generate_gaussian_problem(d, class_count, 4_000_000 // d, seed=rng.integers(1 << 30))
        queries = queries.astype(dtype)
        incomplete = remove_values(queries, 0.001)
        for kind, estimator_class in (("QDA", QDA), ("LDA", LDA)):
            model = estimator_class(missing="marginalize").fit(X, y)
            calls = {"fastgd": partial(model.predict, incomplete), "complete rows": partial(model.predict, queries)}
            yield Case(_format_name(kind, queries, class_count), calls, unchecked_peers=("complete rows",))


def _build_fit_case(kind: str, X: np.ndarray, y: np.ndarray, against_numpy: bool) -> Case:
    def fit_and_predict(estimator_class: type, **options: str) -> np.ndarray:
        return estimator_class(**options).fit(X, y).predict(X[:1])

    pooled = kind == "LDA"
    calls = {"fastgd": partial(fit_and_predict, LDA if pooled else QDA)}
    if against_numpy:
        calls["numpy"] = partial(fit_whiteners, X, y, pooled)
    else:
        for solver in ("svd", "eigen", "lsqr") if pooled else ("svd", "eigen"):
            calls[solver] = partial(fit_and_predict, SklearnLDA if pooled else SklearnQDA, solver=solver)
    n, d = X.shape
    class_count = y.max() + 1
    flop_count = n * d * (d + 1) + (1 if pooled else class_count) * 2 * d**3 / 3
    return Case(_format_name(kind, X, class_count), calls, flop_count, X.nbytes, unchecked_peers=("numpy",))


def generate_fit_cases(
    rng: np.random.Generator, count: int, data_directory: Path | None, against_numpy: bool = False
) -> Iterator[Case]:
    for d, class_count, _ in draw_shapes(rng, count, 1024, 300):
        row_count = max(_choose_row_count(4 * d * d, d) // 2, 3 * d * class_count)
        X, y, _ = generate_gaussian_problem(d, class_count, 1, row_count, seed=rng.integers(1 << 30))
        yield from (_build_fit_case(kind, X, y, against_numpy) for kind in ("QDA", "LDA"))


def generate_small_fit_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for d, class_count, _ in draw_shapes(rng, max(1, count // 2), 24, 5):
        X, y, _ = generate_gaussian_problem(d, class_count, 1, int(rng.integers(150, 600)))
        yield from (_build_fit_case(kind, X, y, against_numpy=False) for kind in ("QDA", "LDA"))


def generate_one_row_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for class_count in (3, 26):
        X, y, query = generate_gaussian_problem(int(rng.integers(13, 20)), class_count, 1)
        for kind, model, peer in (("QDA", QDA(), SklearnQDA()), ("LDA", LDA(), SklearnLDA())):
            calls = {
                "fastgd": partial(model.fit(X, y).predict, query),
                "scikit-learn": partial(peer.fit(X, y).predict, query),
            }
            yield Case(_format_name(kind, query, class_count), calls)


def generate_mqdf_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    shapes = [(16 * d, class_count, dtype) for d, class_count, dtype in draw_shapes(rng, max(1, count // 2), 50, 200)]
    for d, class_count, dtype in [*shapes, (256, 3000, "float64")]:
        row_count = _choose_row_count(40 * class_count * d, d)
        X, y, queries = generate_gaussian_problem(d, class_count, row_count, 40 * class_count, separation=8)
        model = MQDF().fit(X, y)
        for method, output in (("predict", "labels"), ("predict_proba", "probabilities")):
            yield _build_mqdf_case(method, model, queries.astype(dtype), method, output)


def generate_float32_mqdf_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    problems = {
        f"drawn {index}": generate_gaussian_problem(16 * d, class_count, 10_000, 40 * class_count, separation=8)
        for index, (d, class_count, _) in enumerate(draw_shapes(rng, max(1, count // 2), 50, 200), 1)
    }
    if data_directory:
        names = ("optdigits", "indian_pines", "strawberry", "mnist", "clinc150")
        problems |= {name: datasets.load_dataset(data_directory, name)[:3] for name in names}
    for name, (X, y, queries) in problems.items():
        model = MQDF().fit(X, np.unique(y, return_inverse=True)[1])
        queries = np.resize(queries, (10_000, queries.shape[1])).astype(np.float32)
        yield _build_mqdf_case(name, model, queries, "predict", "labels")


def _build_mqdf_case(name: str, model: MQDF, queries: np.ndarray, method: str, output: Output) -> Case:
    factors = _get_gaussian_model(model).factors
    axes = np.array(
        [expand_columns(factors.score_function, factor) for factor in to_padded_factors(factors.score_function).factors]
    )
    offsets = np.log(model.priors_) - 0.5 * factors.log_determinants
    center = model.means_.mean(axis=0)  # without centering, the peers' float32 labels for spectra are wrong
    centered = (queries - center).astype(queries.dtype)
    calls = {"fastgd": partial(getattr(model, method), queries)}
    calls |= build_mqdf_calls(centered, model.means_ - center, axes, model.residual_variance_, offsets, output)
    title = _format_name(name, queries, len(axes))
    return Case(title, calls, 2 * len(queries) * axes.size, queries.nbytes, queries.dtype.name)


def _run_process(module: str, use_empty_cache: bool = False) -> None:
    """Import QDA from `module`, fit and predict, in a new process."""
    program = (
        f"import numpy as np; from {module} import QuadraticDiscriminantAnalysis as Model; "
        "X = np.random.default_rng(0).normal(size=(300, 8)); Model().fit(X, np.arange(300) % 3).predict(X)"
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"NUMBA_CACHE_DIR": cache_directory} if use_empty_cache else {}
        subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | environment)


def generate_startup_cases(rng: np.random.Generator, count: int, data_directory: Path | None) -> Iterator[Case]:
    for name, use_empty_cache in (("kernels cached", False), ("empty kernel cache", True)):
        calls = {
            "fastgd": partial(_run_process, "fastgd", use_empty_cache),
            "scikit-learn": partial(_run_process, "sklearn.discriminant_analysis"),
        }
        yield Case(name, calls, unchecked_peers=("scikit-learn",))


CASE_GROUPS = {
    "real": ("QDA labels on real data", generate_real_qda_cases),
    "qda": ("QDA scores, and labels on overlapping classes", generate_qda_cases),
    "lda": ("LDA labels, probabilities and transform", generate_lda_cases),
    "embeddings": ("LDA labels for embeddings of many classes", generate_embedding_cases),
    "top": ("Their top five", generate_top_k_cases),
    "long": ("LDA labels for few classes and long rows", generate_wide_lda_cases),
    "sparse": ("LDA on sparse rows, against scikit-learn", generate_sparse_cases),
    "traces": ("Reduced-rank LDA probabilities for 256 classes of int16 traces", generate_trace_cases),
    "missing": ("Labels with 0.1% of the values missing, against complete rows", generate_missing_cases),
    "mqdf": ("MQDF labels and probabilities", generate_mqdf_cases),
    "mqdf32": ("MQDF labels in float32", generate_float32_mqdf_cases),
    "fit": ("Fit and first prediction, against scikit-learn's fastest solver", generate_fit_cases),
    "bare": ("Fit and first prediction, against a bare NumPy fit", partial(generate_fit_cases, against_numpy=True)),
    "small": ("Fit and first prediction on 150 to 600 rows", generate_small_fit_cases),
    "row": ("One-row predict", generate_one_row_cases),
    "start": ("A new process that imports, fits and predicts", generate_startup_cases),
}
