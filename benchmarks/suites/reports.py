"""`report`, `StepwiseSelector` and `separability`."""

import fastgd

from .common import ESTIMATORS, Suite, build_problem, warm_up
from .problems import generate_gaussian_problem


class Tables(Suite):
    params = (["QDA", "LDA"], ["d=4,K=2", "d=16,K=26", "d=64,K=10"])
    param_names = ("estimator", "shape")

    def setup(self, name: str, shape: str) -> None:
        self.X, self.y, _ = build_problem(shape)
        self.model = ESTIMATORS[name]().fit(self.X, self.y)
        warm_up(self.time_report)

    def time_report(self, *case: object) -> None:
        str(fastgd.report(self.model, self.X, self.y))

    def time_separability(self, *case: object) -> None:
        fastgd.separability(self.model, "bhattacharyya")


class Stepwise(Suite):
    params = (["both: 1000 x 200", "backward: 1000 x 200", "both: 200 x 20000"],)
    param_names = ("case",)

    def setup(self, case: str) -> None:
        direction, data = case.split(": ")
        n, d = map(int, data.split(" x "))
        X, y, _ = generate_gaussian_problem(d, 4, 1, n)
        self.call = warm_up(lambda: fastgd.StepwiseSelector(20, direction=direction, p_enter=1).fit(X, y))

    def time_fit(self, *case: object) -> None:
        self.call()
