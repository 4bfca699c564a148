"""Streams, images, Dask and saved models."""

import tempfile
from pathlib import Path

import numpy as np

import fastgd

from .common import ESTIMATORS, Suite, build_problem, warm_up
from .problems import convert_to_layout, generate_gaussian_problem


class Streams(Suite):
    params = ([32, 5000],)
    param_names = ("batch",)

    def setup(self, batch: int) -> None:
        X, y, _ = generate_gaussian_problem(64, 10, 1, 20_000)
        self.batches = [(X[start : start + batch], y[start : start + batch]) for start in range(0, len(X), batch)]
        self.time_partial_fit(batch)

    def time_partial_fit(self, batch: int) -> None:
        model = ESTIMATORS["QDA"]()
        for X, y in self.batches:
            model.partial_fit(X, y)
        model.predict(X)

    def time_add_statistics(self, batch: int) -> None:
        sum(fastgd.ClassStatistics(X, y) for X, y in self.batches)


class Images(Suite):
    params = (["bands last", "bands first", "masked"],)
    param_names = ("cube",)

    def setup(self, kind: str) -> None:
        X, y, pixels = build_problem("d=64,K=10", 300 * 300)
        model = ESTIMATORS["QDA"]().fit(convert_to_layout(X, "uint8"), y)
        cube = convert_to_layout(pixels, "uint8").reshape(300, 300, 64)
        if kind == "bands first":
            cube = np.moveaxis(np.moveaxis(cube, 2, 0).copy(), 0, 2)
        elif kind == "masked":
            cube = np.ma.masked_less(cube, 50)
        self.call = warm_up(lambda: model.predict(cube))

    def time_predict(self, kind: str) -> None:
        self.call()


class Dask(Suite):
    def setup(self) -> None:
        import dask.array as da

        X, y, _ = generate_gaussian_problem(64, 10, 1, 200_000)
        self.X = da.from_array(X, (25_000, 64), name=False)
        self.y = da.from_array(y, 25_000, name=False)
        self.model = ESTIMATORS["QDA"]().fit(self.X, self.y)
        warm_up(self.time_predict)

    def time_fit(self) -> None:
        ESTIMATORS["QDA"]().fit(self.X, self.y)

    def time_predict(self) -> None:
        self.model.predict(self.X).compute()


class Storage(Suite):
    def setup(self) -> None:
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name, "model.npz")
        self.model = ESTIMATORS["QDA"]().fit(*build_problem("d=200,K=16")[:2])
        self.time_save()

    def teardown(self) -> None:
        self.directory.cleanup()

    def time_save(self) -> None:
        fastgd.save(self.model, self.path)

    def time_load(self) -> None:
        fastgd.load(self.path)
