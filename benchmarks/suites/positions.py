"""`PerPosition` and `decode`."""

import numpy as np

import fastgd

from .common import Suite, warm_up


def generate_trials(
    n: int, d: int, position_count: int, class_count: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return X (n, d, position_count) with a noise component common to all features, and labels (n,)."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % class_count
    X = rng.standard_normal((n, d, position_count))
    X += rng.standard_normal((n, 1, position_count))
    X[:, 0] += 0.5 * y[:, None]
    return X, y


class PerPosition(Suite):
    params = (["200 x 8 x 5000", "128 x 32 x 78", "300 x 100 x 100"], ["LDA", "QDA", "detector"])
    param_names = ("data", "estimator")

    def setup(self, data: str, name: str) -> None:
        n, d, position_count = map(int, data.split(" x "))
        self.X, self.y = generate_trials(n, d, position_count, 2)
        estimators = {
            "LDA": fastgd.LinearDiscriminantAnalysis(shrinkage=0.1),
            "QDA": fastgd.QuadraticDiscriminantAnalysis(shrinkage=0.1),
            "detector": fastgd.MahalanobisDetector(),
        }
        self.model = fastgd.PerPosition(estimators[name])
        warm_up(self.time_fit)
        warm_up(self.time_predict)

    def time_fit(self, *case: object) -> None:
        self.model.fit(self.X, self.y)

    def time_predict(self, *case: object) -> None:
        self.model.predict(self.X)


class Decode(Suite):
    params = ([0.1, "auto"],)
    param_names = ("shrinkage",)

    def setup(self, shrinkage: float | str) -> None:
        self.estimator = fastgd.LinearDiscriminantAnalysis(shrinkage=shrinkage)
        self.X, self.y = generate_trials(160, 32, 78, 2)
        warm_up(self.time_generalize)

    def time_permutations(self, *case: object) -> None:
        fastgd.decode(self.estimator, self.X, self.y, n_permutations=100, random_state=0)

    def time_generalize(self, *case: object) -> None:
        fastgd.decode(self.estimator, self.X, self.y, generalize=True)
