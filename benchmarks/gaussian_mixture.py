"""`GaussianMixture` against scikit-learn, pomegranate and chunked PyTorch, on shapes that are drawn from a seed.

A fit is the library's default initialization and then `--iterations` EM iterations, or with `--iterations 0` as many
as the default tolerance needs. The last column is fastgd's mean log likelihood minus scikit-learn's. An empty cell is a
peer that was skipped, lacks the covariance type, or raised an error.
"""

import argparse
import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import fastgd
from benchmarks.mixture_peers import PomegranateMixture, TorchMixture
from benchmarks.suites.common import warm_up
from benchmarks.timing import describe_machine, format_duration, format_markdown_table, measure_min_time

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
PEERS = {"scikit-learn": GaussianMixture, "PyTorch": TorchMixture, "pomegranate": PomegranateMixture}
MAX_POMEGRANATE_COMPONENT_COUNT = 10  # it loops over them, and with more is several times slower than PyTorch
MAX_STEP_WORK = 4e9  # scikit-learn's multiply-adds in an iteration, which bounds the benchmark's duration


class Case(NamedTuple):
    """A data set of Gaussian clusters, whose means are typically `separation` standard deviations apart."""

    row_count: int
    feature_count: int
    component_count: int
    covariance_type: str
    dtype: str
    separation: float

    def __str__(self) -> str:
        return (
            f"{self.row_count:,} x {self.feature_count}, K = {self.component_count}, {self.covariance_type}, "
            f"{self.dtype}, separation {self.separation:.0f}"
        )

    def generate_rows(self, seed: int) -> np.ndarray:
        """Return rows from clusters of unequal size and variance, with correlated columns if the type models them."""
        rng = np.random.default_rng(seed)
        n, d, count = self[:3]
        labels = rng.choice(count, n, p=rng.dirichlet(np.full(count, 8)))
        X = rng.standard_normal((n, d))
        if self.covariance_type != "tied":
            X *= rng.uniform(0.7, 1.3, (count, 1 if self.covariance_type == "spherical" else d))[labels]
        if self.covariance_type in ("full", "tied"):
            X = X @ (np.eye(d) + 0.4 * rng.standard_normal((d, d)) / math.sqrt(d))
        X += (self.separation / math.sqrt(2 * d) * rng.standard_normal((count, d)))[labels]
        return X.astype(self.dtype)


def draw_cases(seed: int, count: int) -> Iterator[Case]:
    """Yield `count` cases, log-uniform in the rows, 2 to 200 features, 2 to 500 components and the separation."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        covariance_type = COVARIANCE_TYPES[index % 4]
        while True:
            n, d, component_count, separation = np.exp(rng.uniform(np.log([1e3, 2, 2, 4]), np.log([3e5, 201, 501, 60])))
            is_dense = covariance_type in ("full", "tied")
            work = n * (component_count + 4) * (1000 + 20 * d + is_dense * 2 * d * d)
            if n > component_count * max(30, 4 * d * (covariance_type == "full")) and work < MAX_STEP_WORK:
                break
        dtype = "float32" if rng.random() < 0.25 else "float64"
        yield Case(int(round(n, -2)), int(d), int(component_count), covariance_type, dtype, separation)


def measure_seconds(call: Callable[[], object]) -> float:
    return measure_min_time(call, 0.1, 1)


def measure_peer_seconds(call: Callable[[], object]) -> float:
    """Return the time on all threads, or on one if that is faster for a job of less than a second."""
    torch.set_num_threads(joblib.cpu_count())
    if (seconds := measure_seconds(call)) > 1:
        return seconds
    with threadpool_limits(1):
        torch.set_num_threads(1)
        return min(seconds, measure_seconds(call))


def measure_case(case: Case, seed: int, iteration_count: int) -> tuple[tuple[float, float, float], list[str]]:
    """Return the speedups of `fit`, `score_samples` and `predict`, and the table row."""
    X = case.generate_rows(seed)
    options = {
        "covariance_type": case.covariance_type,
        "max_iter": iteration_count or 100,
        "tol": 0.0 if iteration_count else 1e-3,
        "random_state": seed,
    }
    model = fastgd.GaussianMixture(case.component_count, **options).fit(X)  # compiles the kernels
    seconds = measure_seconds(partial(model.fit, X))
    peers = {name: peer(case.component_count, **options) for name, peer in PEERS.items()}
    peer_seconds = {}
    for name, peer in peers.items():
        if name == "pomegranate" and case.component_count > MAX_POMEGRANATE_COMPONENT_COUNT:
            continue
        with contextlib.suppress(KeyError, RuntimeError, ValueError):  # an unsupported type or a singular covariance
            peer_seconds[name] = measure_peer_seconds(partial(peer.fit, X))
    reference = peers["scikit-learn"]
    if "scikit-learn" not in peer_seconds:
        reference.fit(X.astype(np.float64))
    speedups = [min(peer_seconds.values()) / seconds]
    for method in ("score_samples", "predict"):
        call = warm_up(partial(getattr(model, method), X))
        speedups.append(measure_peer_seconds(partial(getattr(reference, method), X)) / measure_seconds(call))
    cells = [f"{peer_seconds[name] / seconds:.1f}x" if name in peer_seconds else "" for name in PEERS]
    cells += [f"{speedup:.1f}x" for speedup in speedups[1:]]
    return tuple(speedups), [str(case), format_duration(seconds), *cells, f"{model.score(X) - reference.score(X):+.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed for the shapes and the rows")
    parser.add_argument("--count", type=int, default=16, help="the number of shapes")
    parser.add_argument("--iterations", type=int, default=10, help="the number of EM iterations, or 0 to converge")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = draw_cases(options.seed, options.count)
    results = sorted(measure_case(case, options.seed, options.iterations) for case in cases)
    print(describe_machine())
    header = ["Data", "Fit", *PEERS, "score_samples", "predict", "Log likelihood"]
    print(format_markdown_table(header, [row for _, row in results]))
    names = ("fit, against the fastest peer", "score_samples", "predict")
    for name, speedups in zip(names, zip(*(speedups for speedups, _ in results), strict=True), strict=True):
        print(f"{name}: minimum {min(speedups):.1f}x, geometric mean {statistics.geometric_mean(speedups):.1f}x")


if __name__ == "__main__":
    main()
