"""The gain of each fast path over the general path, in CPU time on one thread.

`--comparisons` adds the tables for distances, uint8 fits and compile times.
"""

import argparse
import contextlib
import functools
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy import sparse

import fastgd
from benchmarks import datasets
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import format_duration, format_markdown_table
from fastgd.backends.cpu.fast_paths import FAST_PATHS

ESTIMATORS = {
    "QDA": fastgd.QuadraticDiscriminantAnalysis,
    "LDA": fastgd.LinearDiscriminantAnalysis,
    "MQDF": fastgd.ModifiedQuadraticDiscriminant,
}
_MIN_TIMED_SECONDS = 0.03


class Case(NamedTuple):
    """One call to time. `data` is a public data set's name, or the (d, K) of a seeded problem."""

    estimator: str
    method: str
    data: str | tuple[int, int]
    dtype: str = "float64"
    row_count: int = 4000
    is_sparse: bool = False

    def __str__(self) -> str:
        data = self.data if isinstance(self.data, str) else "d = {}, K = {}".format(*self.data)
        layout = ", CSR" if self.is_sparse else ""
        return f"{self.estimator} `{self.method}`, {data}, n = {self.row_count:,}, {self.dtype}{layout}"


# Every key of FAST_PATHS needs an entry.
CASES = {
    "small_call": [Case("QDA", "predict", "letter", row_count=1), Case("LDA", "predict_proba", "sat", row_count=100)],
    "sparse_projection": [Case("LDA", method, "mnist", is_sparse=True) for method in ("predict", "transform")],
    "nearest_class": [
        Case("LDA", "nearest_distance", "clinc150", "float32"),
        Case("LDA", "nearest_distance", (64, 100)),
        Case("LDA", "relative_distance", "clinc150", "float32"),
        Case("LDA", "relative_distance", (256, 1000)),
    ],
    "integer_labels": [
        Case("LDA", "predict", "clinc150", "float32"),
        Case("LDA", "predict", (256, 1000)),
        Case("MQDF", "predict", "mnist"),
        Case("MQDF", "predict", "indian_pines", "float32"),
    ],
    "integer_top_k": [
        Case("LDA", "predict_top_k", "clinc150"),
        Case("LDA", "predict_top_k", (256, 1000), "float32"),
        Case("LDA", "predict_top_k", (256, 1000)),
    ],
    "pruned_float32_labels": [Case("QDA", "predict", name) for name in ("sat", "optdigits", "indian_pines")],
    "pruned_labels": [Case("QDA", "predict", name, "float32") for name in ("optdigits", "indian_pines")],
    "float32_labels": [Case("QDA", "predict", data) for data in ("letter", (64, 10))],
    "pruned_distances": [
        Case("QDA", method, name)
        for method in ("nearest_distance", "score_samples")
        for name in ("optdigits", "indian_pines")
    ],
    "direct_kernel": [
        Case("LDA", "predict_proba", data, dtype)
        for data, dtype in (("strawberry", "float64"), ("indian_pines", "float64"), ("mnist", "float32"))
    ],
    "float32_statistics": [
        Case("LDA", "fit", "clinc150", "float32", 7500),
        Case("LDA", "fit", (512, 10), "float32", 10_000),
    ],
    "uint8_statistics": [
        Case("LDA", "fit", "mnist", "uint8", 10_000),
        Case("QDA", "fit", "sat", "uint8", 100_000),
        Case("QDA", "fit", "letter", "uint8", 16_000),
    ],
}

_COMPILE_PROGRAM = """
import time, numpy as np, fastgd
X = np.random.default_rng(0).normal(100, 9, ({n}, 8))
y = np.arange({n}) % 3
Model = fastgd.QuadraticDiscriminantAnalysis
for rows in [X.astype(dtype) for dtype in {dtypes}]:
    start = time.perf_counter()
    Model().fit(rows, y).predict(rows)
    print(time.perf_counter() - start)
"""


def measure_cpu_time(call: Callable[..., Any], *arguments: Any) -> float:
    """Return the minimum CPU seconds of `call(*arguments)`, after two calls that compile it and select its path."""
    for _ in range(2):
        call(*arguments)
    min_seconds = math.inf
    deadline = time.process_time() + _MIN_TIMED_SECONDS
    while (start := time.process_time()) < deadline:
        call(*arguments)
        min_seconds = min(min_seconds, time.process_time() - start)
    return min_seconds


@functools.cache
def load_problem(data_directory: Path, data: str | tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Return the training rows, labels and test rows for `data`, with at most 10,000 training rows."""
    if not isinstance(data, str):
        return generate_gaussian_problem(
            *data, query_count=4000, training_count=10_000, separation=8 if data[1] > 10 else 2
        )
    X, y, X_test, _ = datasets.load_dataset(data_directory, data)
    return X[:10_000], y[:10_000], X_test


def build_call(data_directory: Path, case: Case) -> Callable[[], object]:
    """Return the call of `case` on a newly fitted model, which has cached no choice of path."""
    X, y, X_test = load_problem(data_directory, case.data)
    model = ESTIMATORS[case.estimator](n_jobs=1)
    if case.method == "fit":
        indices = np.arange(case.row_count) % len(X)
        return functools.partial(model.fit, X[indices].astype(case.dtype), y[indices])
    rows = X_test[np.arange(case.row_count) % len(X_test)].astype(case.dtype)
    if case.is_sparse:
        rows = sparse.csr_array(rows)
    k = (5,) if case.method == "predict_top_k" else ()
    return functools.partial(getattr(model.fit(X, y), case.method), rows, *k)


@contextlib.contextmanager
def disable_paths(names: list[str]) -> Iterator[None]:
    """Make the precondition of each path in `names` false."""
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(FAST_PATHS[name], "supports", lambda *job: False))
        yield


def is_path_selected(data_directory: Path, name: str, case: Case) -> bool:
    """Return whether the path `name` is built for `case` on this processor."""
    call = build_call(data_directory, case)
    with mock.patch.object(FAST_PATHS[name], "build", wraps=FAST_PATHS[name].build) as build:
        for _ in range(2):
            call()
    return build.called


def measure_fast_paths(data_directory: Path) -> str:
    """Return a table of each path's gain over the general path of its stage, and over the next path in the table."""
    table = []
    for name, path in FAST_PATHS.items():
        stage_names = [key for key, entry in FAST_PATHS.items() if entry.stage is path.stage]
        for case in CASES[name]:
            if not is_path_selected(data_directory, name, case):
                table.append([name, case, "not selected", ""])
                continue
            disabled_sets = [[], stage_names, [name]] if len(stage_names) > 1 else [[], stage_names]
            calls = [build_call(data_directory, case) for _ in disabled_sets]
            seconds = [math.inf] * len(calls)
            for _ in range(3):  # the variants alternate, so that they share any change in load
                for i, disabled_names in enumerate(disabled_sets):
                    with disable_paths(disabled_names):
                        seconds[i] = min(seconds[i], measure_cpu_time(calls[i]))
            table.append([name, case, f"{seconds[1] / seconds[0]:.2f}x", f"{seconds[-1] / seconds[0]:.2f}x"])
    return format_markdown_table(["Fast path", "Call", "Over the general path", "Over the next best"], table)


def measure_pruned_distances(data_directory: Path) -> str:
    """Return a table of the gain of QDA's pruned outputs over `mahalanobis`, which computes all distances."""
    table = []
    for name in ("letter", "sat", "optdigits", "indian_pines", "mnist"):
        X, y, X_test, _ = datasets.load_dataset(data_directory, name)
        model = ESTIMATORS["QDA"](n_jobs=1).fit(X, y)
        baseline = measure_cpu_time(model.mahalanobis, X_test)
        gains = (baseline / measure_cpu_time(call, X_test) for call in (model.nearest_distance, model.score_samples))
        table.append([name, format_duration(baseline), *(f"{gain:.1f}x" for gain in gains)])
    return format_markdown_table(["QDA", "`mahalanobis`", "`nearest_distance`", "`score_samples`"], table)


def measure_linear_distances(data_directory: Path) -> str:
    """Return a table of LDA's distance times, relative to `predict` plus one class's triangular product."""
    problems = [datasets.load_dataset(data_directory, "clinc150")[:3]]
    problems += [generate_gaussian_problem(d, k, 10_000, 3 * d + 20 * k, 8) for d, k in ((450, 330), (700, 900))]
    table = []
    for X, y, X_test in problems:
        model = ESTIMATORS["LDA"](shrinkage=0.1, n_jobs=1).fit(X, y)
        detector = fastgd.MahalanobisDetector(shrinkage=0.1, n_jobs=1).fit(X)
        rows = X_test.astype(np.float32)
        baseline = measure_cpu_time(model.predict, rows) + measure_cpu_time(detector.mahalanobis, rows)
        ratios = (measure_cpu_time(call, rows) / baseline for call in (model.nearest_distance, model.relative_distance))
        shape = f"{len(rows):,} x {rows.shape[1]}, K = {len(model.classes_)}"
        table.append([shape, format_duration(baseline), *(f"{ratio:.2f}" for ratio in ratios)])
    return format_markdown_table(
        ["LDA, float32", "`predict` and one triangle", "`nearest_distance`", "`relative_distance`"], table
    )


def measure_uint8_fits(data_directory: Path) -> str:
    """Return a table of the time of a uint8 fit, relative to a fit to the same rows in float64."""
    rng = np.random.default_rng(0)
    problems = {"mnist": datasets.load_dataset(data_directory, "mnist")[:2]}
    for n, d, k in ((500_000, 4, 5), (200_000, 36, 7), (50_000, 200, 16), (100_000, 64, 500)):
        problems[f"{n:,} x {d}, K = {k}"] = rng.integers(0, 256, (n, d)).astype(float), rng.integers(0, k, n)
    table = []
    for name, (X, y) in problems.items():
        fits = (ESTIMATORS[estimator](n_jobs=1).fit for estimator in ("QDA", "LDA"))
        ratios = (measure_cpu_time(fit, X.astype(np.uint8), y) / measure_cpu_time(fit, X, y) for fit in fits)
        table.append([name, *(f"{ratio:.2f}" for ratio in ratios)])
    return format_markdown_table(["Time of a uint8 fit, over float64's", "QDA", "LDA"], table)


def measure_compile_times() -> str:
    """Return a table of the time of the first fit and prediction for each dtype, from an empty cache."""
    dtypes = ["float64", "float32", "int16", "int64"]
    table = []
    for n in (300, 300_000):
        with tempfile.TemporaryDirectory() as cache_directory:
            command = [sys.executable, "-c", _COMPILE_PROGRAM.format(n=n, dtypes=dtypes)]
            output = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})
        table.append([f"{n:,} x 8", *(f"{float(seconds):.1f} s" for seconds in output.split())])
    return format_markdown_table(
        ["First fit and prediction", dtypes[0], *(f"then {name}" for name in dtypes[1:])], table
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of public data sets")
    parser.add_argument("--comparisons", action="store_true", help="also print the three slower tables")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fastgd.RepairWarning)
    print(measure_fast_paths(arguments.data_directory), flush=True)
    if arguments.comparisons:
        for measure in (measure_pruned_distances, measure_linear_distances, measure_uint8_fits):
            print(f"\n{measure(arguments.data_directory)}", flush=True)
        print(f"\n{measure_compile_times()}")


if __name__ == "__main__":
    main()
