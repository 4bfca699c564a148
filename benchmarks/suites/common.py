"""Helpers for all suites. Shapes are strings of the form "d=..,K=..", which the dashboard displays unchanged."""

from collections.abc import Callable
from typing import Any

import fastgd

from .problems import Problem, generate_gaussian_problem

ESTIMATORS: dict[str, Callable[..., Any]] = {
    "QDA": lambda **options: fastgd.QuadraticDiscriminantAnalysis(**options),
    "LDA": lambda **options: fastgd.LinearDiscriminantAnalysis(**options),
    "Mahalanobis": lambda **options: fastgd.MahalanobisClassifier(**options),
    "Fisher": lambda **options: fastgd.FisherDiscriminant(**options),
    "RDA": lambda **options: fastgd.RegularizedDiscriminantAnalysis(0.5, 0.1, **options),
    "diagonal": lambda **options: fastgd.RegularizedDiscriminantAnalysis(0, 1, "diagonal", **options),
    "MQDF": lambda **options: fastgd.ModifiedQuadraticDiscriminant(**options),
}
SHAPES = ["d=4,K=2", "d=16,K=26", "d=64,K=10", "d=32,K=1000", "d=2048,K=2"]


class Suite:
    """Settings for short runs. Each benchmark runs in a separate process, whose time is dominated by imports."""

    rounds = 1
    repeat = (3, 10, 1.0)
    warmup_time = 0.05


def build_problem(shape: str, rows: int | str = 1, separation: float = 2.0) -> Problem:
    """Return a problem with `rows` queries. `rows="bulk"` gives about 0.1 s of QDA prediction."""
    d, class_count = (int(part.split("=")[1]) for part in shape.split(","))
    query_count = min(500_000, max(500, 5_000_000_000 // (class_count * d * d))) if rows == "bulk" else int(rows)
    return generate_gaussian_problem(d, class_count, query_count, max(5000, class_count * (d + 20)), separation)


def warm_up(call: Callable[[], Any]) -> Callable[[], Any]:
    """Run `call` twice, to compile its kernels and pack its model, and return it."""
    call()
    call()
    return call
