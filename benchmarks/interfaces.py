"""The time of labels, p-values, sampling, a float32 fit and rejection, relative to the work that each cannot avoid."""

import argparse
import functools
from collections.abc import Callable, Iterator

import numpy as np

import fastgd
from benchmarks import peers
from benchmarks.method_cases import LABEL_KINDS
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import describe_machine, format_duration, format_markdown_table, measure_min_time

type Call = Callable[[], object]
type Comparison = tuple[str, Call, str, Call]  # a call and its reference, each with a name

LDA = fastgd.LinearDiscriminantAnalysis
QDA = fastgd.QuadraticDiscriminantAnalysis
SHAPES = [(200_000, 8, 4), (100_000, 32, 10), (20_000, 128, 20)]
EMBEDDING_SHAPES = [(10_000, 384, 150), (20_000, 768, 20)]


def list_comparisons(X: np.ndarray, y: np.ndarray) -> Iterator[Comparison]:
    """Yield the comparisons for one training set."""
    for kind in ("string labels", "object labels", "polars labels", "categorical labels"):
        labels = LABEL_KINDS[kind](y)
        yield f"LDA `fit`, {kind}", functools.partial(LDA().fit, X, labels), "integers", lambda: LDA().fit(X, y)
        model = LDA().fit(X, labels)
        predict = functools.partial(model.predict, X)
        yield f"LDA `score`, {kind}", functools.partial(model.score, X, labels), "`predict`", predict
    draw_normals = functools.partial(np.random.default_rng(0).standard_normal, X.shape)
    for name, make in {"LDA": LDA, "QDA": QDA}.items():
        model = make().fit(X, y)
        compute_distances = functools.partial(model.mahalanobis, X)
        yield f"{name} `p_values`", functools.partial(model.p_values, X), "`mahalanobis`", compute_distances
        yield f"{name} `sample`", functools.partial(model.sample, len(X)), "normal draws", draw_normals
        fit = functools.partial(fastgd.RejectingClassifier(make()).fit, X, y)
        yield f"Rejecting {name} `fit`", fit, "`fit`, `mahalanobis`", lambda make=make: make().fit(X, y).mahalanobis(X)


def measure_comparison(shape: tuple[int, int, int], comparison: Comparison) -> list[str]:
    """Return the table row of `comparison` for the (n, d, K) `shape`."""
    name, call, reference_name, reference = comparison
    call()
    reference()
    seconds, reference_seconds = (measure_min_time(function, 0.1, 1) for function in (call, reference))
    ratio = f"{seconds / reference_seconds:.2f}"
    return [name, "{:,} x {}, K = {}".format(*shape), format_duration(seconds), reference_name, ratio]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = []
    for n, d, class_count in SHAPES:
        X, y, _ = generate_gaussian_problem(d, class_count, 1, n)
        table += [measure_comparison((n, d, class_count), comparison) for comparison in list_comparisons(X, y)]
    for n, d, class_count in EMBEDDING_SHAPES:
        X, y, _ = generate_gaussian_problem(d, class_count, 1, n, separation=8)
        X = X.astype(np.float32)
        fit_with_numpy = functools.partial(peers.fit_whiteners, X, y, pooled=True)
        comparison = "LDA `fit`, float32", functools.partial(LDA().fit, X, y), "float32 NumPy", fit_with_numpy
        table.append(measure_comparison((n, d, class_count), comparison))
    table.sort(key=lambda row: row[0])
    print(f"{describe_machine()}\n\n{format_markdown_table(['Call', 'Shape', 'Time', 'Reference', 'Ratio'], table)}")


if __name__ == "__main__":
    main()
