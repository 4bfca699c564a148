"""Threads, memory and start-up."""

import tracemalloc

from .common import ESTIMATORS, Suite, warm_up
from .problems import convert_to_layout, generate_gaussian_problem


class Threads(Suite):
    params = (["fit", "predict_proba"], [1, -1])
    param_names = ("method", "n_jobs")

    def setup(self, method: str, n_jobs: int) -> None:
        X, y, queries = generate_gaussian_problem(200, 8, 10_000, 40_000)
        model = ESTIMATORS["QDA"](n_jobs=n_jobs).fit(X, y)
        self.call = warm_up(lambda: model.fit(X, y) if method == "fit" else model.predict_proba(queries))

    def time_qda(self, *case: object) -> None:
        self.call()


class Memory(Suite):
    params = (["QDA", "LDA"], [50_000, 500_000])
    param_names = ("estimator", "rows")

    def setup(self, name: str, rows: int) -> None:
        X, y, _ = generate_gaussian_problem(100, 8, 1, 10_000)
        repeat_count = rows // len(X)
        X = convert_to_layout(X, "uint8").repeat(repeat_count, axis=0)
        y = y.repeat(repeat_count)
        self.call = warm_up(lambda: ESTIMATORS[name]().fit(X, y).predict(X))

    def peakmem_fit_and_predict(self, *case: object) -> None:
        self.call()

    def track_allocated(self, *case: object) -> int:
        """Return the peak bytes allocated beyond the input. The peak of the process is dominated by imports."""
        tracemalloc.start()
        self.call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    track_allocated.unit = "bytes"


class StartUp(Suite):
    params = (["cached", "first time"],)
    param_names = ("kernels",)
    repeat = (2, 3, 20.0)

    def timeraw_import_fit_predict(self, kernels: str) -> tuple[str, str]:
        program = (
            "import numpy, fastgd; X = numpy.random.default_rng(0).normal(size=(300, 8)); "
            "fastgd.QuadraticDiscriminantAnalysis().fit(X, numpy.arange(300) % 3).predict(X)"
        )
        empty_cache = (
            "import os, tempfile; cache = tempfile.TemporaryDirectory(); os.environ['NUMBA_CACHE_DIR'] = cache.name"
        )
        return program, empty_cache if kernels == "first time" else ""
