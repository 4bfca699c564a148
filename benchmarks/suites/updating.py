"""One changed row and the next prediction, and the fit of the diagonal model."""

import itertools

import numpy as np

from .common import ESTIMATORS, Suite, build_problem, warm_up


class OneRowUpdate(Suite):
    params = (["LDA", "shrunk LDA", "QDA"],)
    param_names = ("estimator",)

    def setup(self, name: str) -> None:
        X, y, _ = build_problem("d=128,K=20")
        options = {"solver": "eigen", "shrinkage": 0.1} if name == "shrunk LDA" else {}
        self.model = ESTIMATORS[name.removeprefix("shrunk ")](**options).fit(np.tile(X, (2, 1)), np.tile(y, 2))
        self.rows = itertools.cycle(zip(X[:, None], y[:, None], strict=True))
        warm_up(self.time_add_and_remove)

    def time_add_and_predict(self, *case: object) -> None:
        row, label = next(self.rows)
        self.model.partial_fit(row, label).predict(row)

    def time_add_and_remove(self, *case: object) -> None:
        row, label = next(self.rows)
        self.model.partial_fit(row, label).remove_samples(row, label).predict(row)


class DiagonalFit(Suite):
    def setup(self) -> None:
        X = np.random.default_rng(0).standard_normal((5000, 1000))
        y = np.arange(len(X)) % 10
        self.call = warm_up(lambda: ESTIMATORS["diagonal"]().fit(X, y))

    def time_fit(self) -> None:
        self.call()
