"""`SemiSupervisedDiscriminantAnalysis` and `estimate_priors`."""

import numpy as np

import fastgd

from .common import Suite, build_problem, warm_up


class SemiSupervised(Suite):
    def setup(self) -> None:
        self.X, y, self.queries = build_problem("d=16,K=26", 20_000)
        self.partial_labels = np.where(np.arange(len(y)) < 200, y, -1)
        self.model = fastgd.SemiSupervisedDiscriminantAnalysis(cautious=False)
        warm_up(self.time_fit)
        warm_up(self.time_estimate_priors)

    def time_fit(self) -> None:
        self.model.fit(self.X, self.partial_labels)

    def time_estimate_priors(self) -> None:
        fastgd.estimate_priors(self.model, self.queries)
