"""Time fastgd and every peer in one run, on shapes drawn from a seed, and check that their results agree."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import CASE_GROUPS, Case
from benchmarks.timing import (
    describe_machine,
    format_duration,
    format_markdown_table,
    measure_matmul_rate,
    measure_memory_bandwidth,
    measure_min_times,
)


class Result(NamedTuple):
    """The times of one case. Results sort by `speedup`."""

    speedup: float
    name: str
    seconds: float
    peer_name: str
    peer_seconds: float
    roofline_fraction: float  # the time at the machine's peak arithmetic or memory rate, over `seconds`


def check_agreement(case: Case) -> None:
    """Run each call of `case` once, which also warms it up, and exit if a peer's result differs from fastgd's."""
    actual = case.calls["fastgd"]()
    for peer_name, call in case.calls.items():
        expected = call()
        if peer_name in case.unchecked_peers or actual is None:
            continue
        if not _is_close(actual[: len(expected)], expected, case.dtype):
            raise SystemExit(f"{case.name}: the results of fastgd and {peer_name} differ.")


def _is_close(actual: np.ndarray, expected: np.ndarray, dtype: str) -> bool:
    if actual.dtype.kind != "f":  # float32 rounding may change the label of a near tie
        return bool(np.mean(actual != expected) <= (1e-3 if dtype == "float32" else 0))
    tolerance = 2e-3 if dtype == "float32" else 1e-7
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance)


def run_case(case: Case, budget: float) -> Result:
    """Time fastgd and the fastest peer of `case`, with `budget` seconds per call and round."""
    check_agreement(case)
    times = measure_min_times(case.calls, budget)
    seconds = times.pop("fastgd")
    peer_seconds, peer_name = min((time / case.row_fractions.get(name, 1), name) for name, time in times.items())
    min_seconds = 0.0
    if case.flop_count:
        min_seconds = max(
            case.flop_count / measure_matmul_rate(case.dtype), case.byte_count / measure_memory_bandwidth()
        )
    return Result(peer_seconds / seconds, case.name, seconds, peer_name, peer_seconds, min_seconds / seconds)


def format_report(results: dict[str, list[Result]], seed: int) -> str:
    """Return Markdown with the machine's rates, a summary of `results`, and one table per group."""
    rates = ", ".join(f"{measure_matmul_rate(dtype) / 1e9:.0f} GFLOP/s in {dtype}" for dtype in ("float64", "float32"))
    bandwidth = f"{measure_memory_bandwidth() / 1e9:.0f} GB/s"
    summary = []
    tables = []
    for title, group in results.items():
        speedups = [result.speedup for result in group]
        summary.append([title, len(group), f"{min(speedups):.2f}x", f"{statistics.geometric_mean(speedups):.2f}x"])
        header = ["Case", "fastgd", "Fastest peer", "Speedup", "Fraction of limit"]
        tables += [f"### {title}", format_markdown_table(header, map(_format_result, sorted(group)))]
    heading = f"{describe_machine()}. Matrix product: {rates}. Memory: {bandwidth}. Seed {seed}."
    return "\n\n".join([heading, format_markdown_table(["Path", "Cases", "Worst", "Geometric mean"], summary), *tables])


def _format_result(result: Result) -> list[str]:
    peer = f"{format_duration(result.peer_seconds)} ({result.peer_name})"
    fraction = f"{result.roofline_fraction:.0%}" if result.roofline_fraction else ""
    return [result.name, format_duration(result.seconds), peer, f"{result.speedup:.2f}x", fraction]


def draw_chart(results: dict[str, list[Result]]) -> Any:
    """Return a Matplotlib figure of the speedups in `results`, with one row per group."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.45 * len(results) + 1), layout="constrained")
    ax = figure.subplots()
    for index, group in enumerate(results.values()):
        speedups = [result.speedup for result in group]
        ax.plot(speedups, [index] * len(group), "o", color="C0", alpha=0.5, label=None if index else "one case")
        mean = statistics.geometric_mean(speedups)
        ax.plot(mean, index, "|", color="black", markersize=18, label=None if index else "geometric mean")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50]
    ax.axvline(1, color="gray", linewidth=1)
    ax.set(xscale="log", xlabel="fastest peer's time / fastgd's time", ylim=(len(results) - 0.5, -0.5))
    ax.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    ax.set_yticks(range(len(results)), list(results))
    ax.grid(axis="x", alpha=0.3)
    ax.legend(loc="upper left", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=6, help="the number of shapes to draw for each path")
    parser.add_argument("--paths", nargs="+", choices=CASE_GROUPS, default=list(CASE_GROUPS))
    parser.add_argument("--budget", type=float, default=0.25, help="seconds for each call in each round")
    parser.add_argument("--chart", type=Path, help="the output path for a chart of the speedups")
    options = parser.parse_args()

    results: dict[str, list[Result]] = {}
    for group_name in options.paths:
        title, generate_cases = CASE_GROUPS[group_name]
        for case in generate_cases(np.random.default_rng(options.seed), options.shapes, options.data):
            result = run_case(case, options.budget)
            results.setdefault(title, []).append(result)
            print(*_format_result(result), sep="; ", file=sys.stderr)
    print(format_report(results, options.seed))
    if options.chart:
        draw_chart(results).savefig(options.chart, dpi=110)


if __name__ == "__main__":
    main()
