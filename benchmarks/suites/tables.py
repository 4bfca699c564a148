"""`AutoDiscriminantAnalysis` on a data frame with text columns and missing values."""

import numpy as np
import pandas as pd

import fastgd

from .common import Suite, warm_up


def generate_table(row_count: int) -> pd.DataFrame:
    """Return a table of 16 numeric and 4 text columns, with missing values and a nonlinear binary label."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((row_count, 16))
    level_counts = (3, 8, 30, 1000)
    codes = [rng.integers(count, size=row_count) for count in level_counts]
    logits = values[:, 0] + np.sin(2 * values[:, 1]) + values[:, 2] * values[:, 3] + (values[:, 4] > 1)
    logits += np.abs(values[:, 5]) * (codes[0] - 1) + 0.2 * values[:, 6:10].sum(axis=1)
    for count, column in zip(level_counts, codes, strict=True):
        logits += 0.5 * rng.standard_normal(count)[column]
    values[:, ::4] = np.exp(values[:, ::4])
    values[:, :3][rng.random((row_count, 3)) < 0.05] = np.nan
    table = pd.DataFrame(values).add_prefix("number")
    for index, column in enumerate(codes):
        table[f"text{index}"] = pd.Series(column).astype(str)
    return table.assign(label=logits + rng.logistic(size=row_count) > 0)


class Table(Suite):
    def setup(self) -> None:
        self.queries = generate_table(20_000)
        self.y = self.queries.pop("label")[:500]
        self.X = self.queries[:500]
        self.model = fastgd.AutoDiscriminantAnalysis()
        warm_up(self.time_fit)
        warm_up(self.time_predict_proba)

    def time_fit(self) -> None:
        self.model.fit(self.X, self.y)

    def time_predict_proba(self) -> None:
        self.model.predict_proba(self.queries)
