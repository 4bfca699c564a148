"""The detector, robust fits, rejection, missing values and label rasters."""

import numpy as np

import fastgd

from .common import ESTIMATORS, Suite, build_problem, warm_up
from .imperfect import generate_contaminated_rows, remove_values


class Detector(Suite):
    params = (["2000 x 8", "100000 x 50"], [False, True])
    param_names = ("data", "robust")

    def setup(self, data: str, robust: bool) -> None:
        self.X, _ = generate_contaminated_rows(*map(int, data.split(" x ")))
        self.detector = fastgd.MahalanobisDetector(robust=robust)
        warm_up(self.time_fit_predict)

    def time_fit_predict(self, *case: object) -> None:
        self.detector.fit_predict(self.X)


class Imperfect(Suite):
    params = (["QDA", "LDA"],)
    param_names = ("estimator",)

    def setup(self, name: str) -> None:
        self.X, self.y, queries = build_problem("d=16,K=26", 50_000)
        self.incomplete_rows = remove_values(self.X, 0.1)
        self.incomplete_queries = remove_values(queries, 0.1)
        self.labels = np.ma.masked_array(self.y, np.arange(len(self.y)) % 3 == 0).reshape(50, -1)
        self.make_estimator = ESTIMATORS[name]
        self.model = self.make_estimator(missing="marginalize").fit(self.X, self.y)
        for call in (self.time_em, self.time_predict_with_gaps, self.time_fit_rejecting):
            warm_up(call)

    def time_em(self, *case: object) -> None:
        self.make_estimator(missing="marginalize").fit(self.incomplete_rows, self.y)

    def time_predict_with_gaps(self, *case: object) -> None:
        self.model.predict(self.incomplete_queries)

    def time_fit_rejecting(self, *case: object) -> None:
        fastgd.RejectingClassifier(self.make_estimator()).fit(self.X, self.y)

    def time_fit_label_raster(self, *case: object) -> None:
        self.make_estimator().fit(self.X.reshape(*self.labels.shape, -1), self.labels)
