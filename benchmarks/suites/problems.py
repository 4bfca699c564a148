"""Seeded Gaussian classification problems, shared by the asv suites and the other benchmarks."""

from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    """A training set, and unlabeled query rows."""

    X: np.ndarray
    y: np.ndarray
    queries: np.ndarray


def generate_gaussian_problem(
    d: int,
    class_count: int,
    query_count: int,
    training_count: int | None = None,
    separation: float = 2.0,
    seed: int = 0,
) -> Problem:
    """Return samples from correlated Gaussians whose means are about `separation` standard deviations apart."""
    rng = np.random.default_rng(seed)
    means = rng.standard_normal((class_count, d)) * separation / np.sqrt(2 * d)
    deviations = 1 + rng.uniform(-1, 1, (class_count, d)) / (2 * np.sqrt(d))

    def draw_rows(y: np.ndarray) -> np.ndarray:
        rows = rng.standard_normal((len(y), d))
        rows *= deviations[y]
        rows += means[y]
        rows[:, 1:] += 0.4 * rows[:, :-1]
        return rows

    y = rng.permutation(training_count or class_count * (3 * d + 20)) % class_count
    return Problem(draw_rows(y), y, draw_rows(rng.integers(class_count, size=query_count)))


def convert_to_layout(X: np.ndarray, dtype: str = "float64", layout: str = "C") -> Any:
    """Return `X` as `dtype` in `layout`: "C", "F", "polars", "pandas", or "pandas columns" (one block per column)."""
    X = np.clip(128 + 24 * X, 0, 255).astype(dtype) if dtype == "uint8" else X.astype(dtype)
    if layout in ("C", "F"):
        return np.asarray(X, order=layout)
    names = [f"x{j}" for j in range(X.shape[1])]
    columns = {name: X[:, j].copy() for j, name in enumerate(names)}
    if layout == "polars":
        import polars as pl

        return pl.DataFrame(columns)
    import pandas as pd

    return pd.DataFrame(columns, copy=layout == "pandas")
