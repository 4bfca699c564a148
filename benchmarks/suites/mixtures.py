"""`MixtureDiscriminantAnalysis`."""

import fastgd

from .common import Suite, build_problem, warm_up


class Mixture(Suite):
    params = (["full", "low_rank"],)
    param_names = ("covariance",)

    def setup(self, covariance: str) -> None:
        self.X, self.y, self.queries = build_problem("d=16,K=26", 20_000)
        self.model = fastgd.MixtureDiscriminantAnalysis(3, covariance=covariance, rank=4)
        warm_up(self.time_fit)
        warm_up(self.time_predict)

    def time_fit(self, *case: object) -> None:
        self.model.fit(self.X, self.y)

    def time_predict(self, *case: object) -> None:
        self.model.predict(self.queries)
