"""Linear models on sparse rows and at reduced rank, and the generators of their data."""

from typing import Any

import numpy as np
from scipy import sparse

from .common import ESTIMATORS, Suite, warm_up
from .problems import Problem, generate_gaussian_problem


def generate_sparse_rows(n: int, d: int, entries_per_row: int, dtype: str = "float64", seed: int = 0) -> Any:
    """Return a CSR array (n, d) of counts from 1 to 3, with `entries_per_row` stored entries per row on average."""
    rng = np.random.default_rng(seed)
    rows = sparse.random_array((n, d), density=entries_per_row / d, format="csr", rng=rng)
    rows.data = np.ceil(3 * rows.data)
    return rows.astype(dtype)


def generate_traces(d: int, query_count: int, seed: int = 0) -> Problem:
    """Return int16 rows of `d` samples in 256 equally large classes, as in a side-channel template attack."""
    X, y, queries = generate_gaussian_problem(d, 256, query_count, 256 * (8 + d // 100), separation=4, seed=seed)
    return Problem((50 * X + 900).astype(np.int16), y, (50 * queries + 900).astype(np.int16))


class SparseRows(Suite):
    params = (["csr", "csc"],)
    param_names = ("format",)

    def setup(self, sparse_format: str) -> None:
        X = generate_sparse_rows(100, 5000, 500).toarray()
        model = ESTIMATORS["LDA"](shrinkage=0.5).fit(X, np.arange(100) % 10)
        rows = generate_sparse_rows(20_000, 5000, 30).asformat(sparse_format)
        self.call = warm_up(lambda: model.predict(rows))

    def time_predict(self, *case: object) -> None:
        self.call()


class ReducedRank(Suite):
    def setup(self) -> None:
        X, y, queries = generate_traces(500, 5000)
        model = ESTIMATORS["LDA"](rank=8).fit(X, y)
        self.call = warm_up(lambda: model.predict_proba(queries))

    def time_predict_proba(self) -> None:
        self.call()
