"""Label containers, p-values, sampling, the float32 fit and the folds of `RejectingClassifier`."""

import numpy as np
import pandas as pd

import fastgd

from .common import ESTIMATORS, Suite, warm_up
from .problems import generate_gaussian_problem


class Labels(Suite):
    params = (["strings", "objects", "categorical"],)
    param_names = ("labels",)

    def setup(self, kind: str) -> None:
        self.X, y, _ = generate_gaussian_problem(16, 10, 1, 100_000)
        names = np.array([f"class {k}" for k in range(10)])[y]
        self.y = pd.Categorical(names) if kind == "categorical" else names.astype(object if kind == "objects" else str)
        self.model = ESTIMATORS["LDA"]()
        warm_up(self.time_fit_and_score)

    def time_fit_and_score(self, *case: object) -> None:
        self.model.fit(self.X, self.y).score(self.X, self.y)


class Densities(Suite):
    def setup(self) -> None:
        self.X, self.y, _ = generate_gaussian_problem(32, 10, 1, 20_000)
        self.model = ESTIMATORS["QDA"]().fit(self.X, self.y)
        for call in (self.time_p_values, self.time_sample, self.time_rejecting_fit):
            call()

    def time_p_values(self) -> None:
        self.model.p_values(self.X)

    def time_sample(self) -> None:
        self.model.sample(20_000, random_state=0)

    def time_rejecting_fit(self) -> None:
        fastgd.RejectingClassifier(ESTIMATORS["QDA"]()).fit(self.X, self.y)


class Embeddings(Suite):
    def setup(self) -> None:
        X, self.y, _ = generate_gaussian_problem(384, 50, 1, 10_000)
        self.X = X.astype(np.float32)
        warm_up(self.time_float32_fit)

    def time_float32_fit(self) -> None:
        ESTIMATORS["LDA"]().fit(self.X, self.y)
