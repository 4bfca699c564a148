"""The integer kernels: prediction with many classes, and fits to uint8 data."""

import numpy as np

from .common import ESTIMATORS, Suite, warm_up
from .problems import convert_to_layout, generate_gaussian_problem


class ManyClasses(Suite):
    params = (["LDA", "MQDF"], [(384, 150), (128, 1000)], ["predict", "top 5", "nearest_distance", "relative_distance"])
    param_names = ("estimator", "d, K", "call")

    def setup(self, name: str, shape: tuple[int, int], call: str) -> None:
        d, class_count = shape
        X, y, queries = generate_gaussian_problem(d, class_count, 4000, 40 * class_count, separation=8)
        model = ESTIMATORS[name]().fit(X, y)
        rows = queries.astype("float32")
        self.call = warm_up(lambda: model.predict_top_k(rows, 5) if call == "top 5" else getattr(model, call)(rows))

    def time_answer(self, *case: object) -> None:
        self.call()


class Spectra(Suite):
    """MQDF labels of float32 rows whose scores need float64, because a few directions have most of the variance."""

    def setup(self) -> None:
        X, y, queries = generate_gaussian_problem(200, 16, 10_000, 4000, separation=8)
        mixing = np.eye(200) + np.cos(np.outer(np.arange(200), np.arange(200)) / 64) * (np.arange(200) < 5)[:, None] * 2
        model = ESTIMATORS["MQDF"]().fit(X @ mixing, y)
        rows = (queries @ mixing).astype("float32")
        self.call = warm_up(lambda: model.predict(rows))

    def time_predict(self) -> None:
        self.call()


class FitBytes(Suite):
    params = (["LDA", "QDA"], [(16, 5), (256, 10)], ["uint8", "float64"])
    param_names = ("estimator", "d, K", "dtype")

    def setup(self, name: str, shape: tuple[int, int], dtype: str) -> None:
        X, y, _ = generate_gaussian_problem(*shape, query_count=1, training_count=50_000)
        model = ESTIMATORS[name]()
        rows = convert_to_layout(X, "uint8").astype(dtype)
        self.call = warm_up(lambda: model.fit(rows, y))

    def time_fit(self, *case: object) -> None:
        self.call()
