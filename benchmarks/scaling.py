"""Scaling of fastgd with input layout, thread count, row count, feature count and class overlap."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgd
from benchmarks import timing
from benchmarks.suites.problems import convert_to_layout, generate_gaussian_problem
from benchmarks.timing import format_duration, format_markdown_table

ESTIMATORS = {"QDA": fastgd.QuadraticDiscriminantAnalysis, "LDA": fastgd.LinearDiscriminantAnalysis}
Table = tuple[list[str], list[list[str]]]


def measure_seconds(call: Callable[..., Any], *arguments: Any) -> float:
    """Return the minimum time of `call(*arguments)` in seconds, after two warm-up calls."""
    call(*arguments)
    call(*arguments)
    return timing.measure_min_times({"": lambda: call(*arguments)}, 0.15)[""]


def measure_layouts() -> Table:
    """Time fit and predict for each input layout, relative to C-ordered float64."""
    layouts = [("float64", layout) for layout in ("C", "F", "pandas", "pandas columns", "polars")]
    rows = []
    layouts.insert(2, ("uint8", "C"))
    for d, class_count, n in ((12, 5, 400_000), (100, 8, 60_000), (600, 4, 12_000)):
        X, y, _ = generate_gaussian_problem(d, class_count, 1, n)
        inputs = [convert_to_layout(X, *layout) for layout in layouts]
        for name, estimator_type in ESTIMATORS.items():
            fit_times = [measure_seconds(estimator_type().fit, data, y) for data in inputs]
            predict_times = [measure_seconds(estimator_type().fit(data, y).predict, data) for data in inputs]
            for method, (baseline, *other_times) in (("fit", fit_times), ("predict", predict_times)):
                rows.append(
                    [
                        f"{name} {method}, {n:,} x {d}",
                        format_duration(baseline),
                        *(f"{t / baseline:.2f}" for t in other_times),
                    ]
                )
    return ["Case", "C order", "Fortran", "uint8", "pandas", "pandas, a block a column", "Polars"], rows


def measure_threads() -> Table:
    """Measure the speedup over one thread."""
    from joblib import cpu_count

    counts = sorted({min(2**power, cpu_count()) for power in range(8)})
    rows = []
    X, y, _ = generate_gaussian_problem(256, 10, 1, 20_000 * counts[-1])
    for (name, estimator_type), method in itertools.product(ESTIMATORS.items(), ("fit", "predict_proba")):
        arguments = (X, y) if method == "fit" else [X[: len(X) // 4] if name == "QDA" else X]
        baseline, *other_times = (
            measure_seconds(getattr(estimator_type(n_jobs=count).fit(X, y), method), *arguments) for count in counts
        )
        label = f"{name} {method}, {len(arguments[0]):,} x 256"
        rows.append([label, format_duration(baseline), *(f"{baseline / t:.2f}x" for t in other_times)])
    return ["Case", "1 thread", *(f"{count} threads" for count in counts[1:])], rows


def measure_row_counts() -> Table:
    """Time QDA's predict_proba for each row count."""
    counts = (1, 2, 4, 5, 8, 13, 25, 64, 1000, 10_000, 100_000)
    rows = []
    for d, class_count in ((16, 26), (100, 10)):
        X, y, queries = generate_gaussian_problem(d, class_count, counts[-1])
        model = ESTIMATORS["QDA"]().fit(X, y)
        rows.append(
            [
                f"d = {d}, K = {class_count}",
                *(format_duration(measure_seconds(model.predict_proba, queries[:n])) for n in counts),
            ]
        )
    return ["Rows", *(f"{n:,}" for n in counts)], rows


def measure_widths() -> Table:
    """Measure QDA's predict_proba as a fraction of the matrix-product rate, counting only the triangle."""
    cases = ((32, 10), (33, 10), (63, 10), (64, 10), (65, 10), (64, 500), (257, 100), (784, 10), (2047, 3))
    fractions = []
    for d, class_count in cases:
        X, y, queries = generate_gaussian_problem(
            d, class_count, max(2000, 5_000_000_000 // (class_count * d * d)), class_count * 2 * d
        )
        rate = (
            len(queries)
            * class_count
            * d
            * (d + 1)
            / measure_seconds(ESTIMATORS["QDA"]().fit(X, y).predict_proba, queries)
        )
        fractions.append(f"{rate / timing.measure_matmul_rate('float64'):.0%}")
    return ["d, K", *(f"{d}, {class_count}" for d, class_count in cases)], [["Fraction", *fractions]]


def measure_overlap() -> Table:
    """Time predict relative to the full scores, on classes that overlap too much for pruning."""
    rows = []
    for d, class_count, n in ((30, 4, 100_000), (64, 10, 2000), (300, 10, 5000)):
        X, y, queries = generate_gaussian_problem(d, class_count, n, 20 * d * class_count, separation=0.5)
        model = ESTIMATORS["QDA"]().fit(X, y)
        ratios = (
            measure_seconds(model.predict, T) / measure_seconds(model.nearest_distance, T)
            for T in (queries, np.float32(queries))
        )
        rows.append([f"{n:,} x {d}, K = {class_count}", *(f"{ratio:.2f}" for ratio in ratios)])
    return ["Case", "float64", "float32"], rows


def measure_leave_one_out() -> Table:
    """Time leave_one_out relative to one fit and predict_proba."""

    def iterate_ratios(X: np.ndarray, y: np.ndarray) -> Iterator[str]:
        for estimator_type in ESTIMATORS.values():
            baseline_seconds = measure_seconds(lambda model: model.fit(X, y).predict_proba(X), estimator_type())
            yield f"{measure_seconds(fastgd.leave_one_out, estimator_type(), X, y) / baseline_seconds:.2f}"

    cases = ((150, 4, 3), (300_000, 5, 3), (20_000, 16, 26), (20_000, 200, 5))
    return ["Case", *ESTIMATORS], [
        [f"{n:,} x {d}, K = {K}", *iterate_ratios(*generate_gaussian_problem(d, K, 1, n)[:2])] for n, d, K in cases
    ]


TABLES = {
    "layouts": measure_layouts,
    "threads": measure_threads,
    "row_counts": measure_row_counts,
    "widths": measure_widths,
    "overlap": measure_overlap,
    "leave_one_out": measure_leave_one_out,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    for name in parser.parse_args().tables:
        title = name.replace("_", " ").capitalize()
        print(
            f"### {title}",
            TABLES[name].__doc__,
            format_markdown_table(*TABLES[name]()),
            sep="\n\n",
            end="\n\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
