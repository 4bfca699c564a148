"""Loading a saved model, and one-row requests."""

import tempfile
from pathlib import Path

import pandas as pd
import polars as pl

import fastgd

from .common import ESTIMATORS, Suite, build_problem, warm_up


class SavedModel(Suite):
    params = (["QDA", "LDA"], [True, False])
    param_names = ("estimator", "statistics")

    def setup(self, name: str, statistics: bool) -> None:
        X, y, self.row = build_problem("d=64,K=10")
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name, "model.npz")
        fastgd.save(ESTIMATORS[name]().fit(X, y), self.path, statistics=statistics)
        self.call = warm_up(lambda: fastgd.load(self.path).predict(self.row))

    def teardown(self, *case: object) -> None:
        self.directory.cleanup()

    def time_load_and_predict(self, *case: object) -> None:
        self.call()

    def track_size(self, *case: object) -> int:
        return self.path.stat().st_size

    track_size.unit = "bytes"


class OneRowFrame(Suite):
    params = (["pandas", "polars"],)
    param_names = ("library",)

    def setup(self, library: str) -> None:
        X, y, row = build_problem("d=16,K=26")
        frame_class = pd.DataFrame if library == "pandas" else pl.DataFrame
        X, row = (frame_class({f"x{j}": column for j, column in enumerate(array.T)}) for array in (X, row))
        model = ESTIMATORS["QDA"]().fit(X, y)
        self.call = warm_up(lambda: model.predict(row))

    def time_predict(self, library: str) -> None:
        self.call()
