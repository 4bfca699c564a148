"""The prediction and scoring methods of fitted models."""

import numpy as np

import fastgd

from .common import ESTIMATORS, SHAPES, Suite, build_problem, warm_up
from .imperfect import remove_values
from .problems import convert_to_layout


class Sizes(Suite):
    params = (
        ["QDA.predict", "QDA.predict_proba", "QDA.mahalanobis", "LDA.predict", "LDA.transform"],
        SHAPES,
        [1, 100, "bulk"],
    )
    param_names = ("call", "shape", "rows")

    def setup(self, call: str, shape: str, rows: int | str) -> None:
        X, y, queries = build_problem(shape, rows)
        name, method = call.split(".")
        bound_method = getattr(ESTIMATORS[name]().fit(X, y), method)
        self.call = warm_up(lambda: bound_method(queries))

    def time_answer(self, *case: object) -> None:
        self.call()


class Methods(Suite):
    params = (list(ESTIMATORS), ["predict", "predict_proba", "mahalanobis", "transform"])
    param_names = ("estimator", "method")

    def setup(self, name: str, method: str) -> None:
        if not hasattr(model := ESTIMATORS[name](), method):
            raise NotImplementedError  # makes asv skip this combination
        X, y, queries = build_problem("d=64,K=10", "bulk")
        bound_method = getattr(model.fit(X, y), method)
        self.call = warm_up(lambda: bound_method(queries))

    def time_answer(self, *case: object) -> None:
        self.call()


class Inputs(Suite):
    params = (["QDA", "LDA"], ["float64", "float32", "uint8"], ["C", "F", "pandas", "polars"])
    param_names = ("estimator", "dtype", "layout")

    def setup(self, name: str, dtype: str, layout: str) -> None:
        X, self.y, queries = build_problem("d=64,K=10", "bulk")
        self.X = convert_to_layout(X, dtype, layout)
        self.queries = convert_to_layout(queries, dtype, layout)
        self.model = ESTIMATORS[name]().fit(self.X, self.y)
        warm_up(self.time_predict)

    def time_predict(self, *case: object) -> None:
        self.model.predict(self.queries)

    def time_fit(self, *case: object) -> None:
        self.model.fit(self.X, self.y)


class Pruning(Suite):
    params = (["d=64,K=10", "d=200,K=16"], [2, 30])
    param_names = ("shape", "separation")

    def setup(self, shape: str, separation: float) -> None:
        X, y, queries = build_problem(shape, "bulk", separation)
        model = ESTIMATORS["QDA"]().fit(X, y)
        self.call = warm_up(lambda: model.predict(queries))

    def time_predict(self, *case: object) -> None:
        self.call()


class FewMissingValues(Suite):
    params = (["LDA", "QDA"],)
    param_names = ("estimator",)

    def setup(self, name: str) -> None:
        X, y, queries = build_problem("d=64,K=10", 50_000)
        model = ESTIMATORS[name](missing="marginalize").fit(X, y)
        rows = remove_values(queries, 0.001)
        self.call = warm_up(lambda: model.predict(rows))

    def time_predict(self, *case: object) -> None:
        self.call()


class Function(Suite):
    params = (["own", "shared"], [1, 100, "bulk"])
    param_names = ("covariance", "rows")

    def setup(self, covariance: str, rows: int | str) -> None:
        X, y, queries = build_problem("d=64,K=10", rows)
        means = [X[y == k].mean(axis=0) for k in range(10)]
        class_covariances = np.array([np.cov(X[y == k].T) for k in range(10)])
        covariances = class_covariances if covariance == "own" else class_covariances[0]
        self.call = warm_up(lambda: fastgd.mahalanobis(queries, means, covariances))

    def time_mahalanobis(self, *case: object) -> None:
        self.call()


class Decisions(Suite):
    params = (["nearest_distance", "relative_distance", "p_values", "score_samples", "cost", "with_priors"],)
    param_names = ("query",)

    def setup(self, query: str) -> None:
        X, y, queries = build_problem("d=64,K=10", 20_000)
        model = ESTIMATORS["QDA"](cost=1 - np.eye(10) if query == "cost" else None).fit(X, y)
        if query == "with_priors":
            self.call = warm_up(lambda: model.with_priors("uniform").predict(queries[:1]))
        else:
            self.call = warm_up(lambda: getattr(model, query.replace("cost", "predict"))(queries))

    def time_answer(self, query: str) -> None:
        self.call()
