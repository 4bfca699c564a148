"""`GaussianMixture`."""

import fastgd

from .common import Suite, build_problem, warm_up


class UnlabeledMixture(Suite):
    params = (["full", "diag"],)
    param_names = ("covariance_type",)

    def setup(self, covariance_type: str) -> None:
        _, _, self.X = build_problem("d=16,K=26", 20_000)
        self.model = fastgd.GaussianMixture(10, covariance_type=covariance_type, tol=0.01, random_state=0)
        warm_up(self.time_fit)
        warm_up(self.time_score_samples)

    def time_fit(self, *case: object) -> None:
        self.model.fit(self.X)

    def time_score_samples(self, *case: object) -> None:
        self.model.score_samples(self.X)
