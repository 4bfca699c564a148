"""Fitting including the first prediction, leave-one-out, and the hyperparameter search."""

import numpy as np

import fastgd

from .common import ESTIMATORS, SHAPES, Suite, build_problem, warm_up
from .problems import generate_gaussian_problem


class Sizes(Suite):
    params = (["QDA", "LDA"], SHAPES)
    param_names = ("estimator", "shape")

    def setup(self, name: str, shape: str) -> None:
        X, y, query = build_problem(shape)
        self.call = warm_up(lambda: ESTIMATORS[name]().fit(X, y).predict(query))

    def time_fit(self, *case: object) -> None:
        self.call()


class Estimators(Suite):
    params = (list(ESTIMATORS), ["300 x 8", "50000 x 64", "60 x 5000"])
    param_names = ("estimator", "data")

    def setup(self, name: str, data: str) -> None:
        n, d = map(int, data.split(" x "))
        X, y, query = generate_gaussian_problem(d, 4, 1, n)
        self.call = warm_up(lambda: ESTIMATORS[name]().fit(X, y).predict(query))

    def time_fit(self, *case: object) -> None:
        self.call()


class Wide(Suite):
    """Data with d > n, and a few large classes among many small ones."""

    params = (["QDA", "RDA", "diagonal target"],)
    param_names = ("estimator",)

    def setup(self, name: str) -> None:
        self.X, y, _ = generate_gaussian_problem(4000, 100, 1, 400)
        self.y = np.where(np.arange(400) < 200, y % 4, y)
        if name == "diagonal target":
            self.model = ESTIMATORS["RDA"]().set_params(target="diagonal")
        else:
            self.model = ESTIMATORS[name]()
        self.time_fit(name)
        warm_up(self.time_predict)

    def time_fit(self, *case: object) -> None:
        self.model.fit(self.X, self.y).predict(self.X[:1])

    def time_predict(self, *case: object) -> None:
        self.model.predict(self.X[:100])


class WideSearch(Suite):
    def setup(self) -> None:
        rng = np.random.default_rng(0)
        self.y = np.arange(150) % 30
        self.X = rng.normal(size=(150, 2000)) + 0.2 * rng.normal(size=(30, 2000))[self.y]
        warm_up(self.time_search)

    def time_search(self) -> None:
        fastgd.RegularizedDiscriminantAnalysisCV().fit(self.X, self.y)


class Validation(Suite):
    params = (["d=16,K=26", "d=64,K=10"],)
    param_names = ("shape",)

    def setup(self, shape: str) -> None:
        self.X, self.y, _ = build_problem(shape)
        warm_up(self.time_leave_one_out_qda)

    def time_search(self, shape: str) -> None:
        fastgd.RegularizedDiscriminantAnalysisCV().fit(self.X, self.y)

    def time_leave_one_out_qda(self, *case: object) -> None:
        fastgd.leave_one_out(ESTIMATORS["QDA"](), self.X, self.y)

    def time_leave_one_out_lda(self, shape: str) -> None:
        fastgd.leave_one_out(ESTIMATORS["LDA"](), self.X, self.y)
