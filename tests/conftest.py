"""Command-line options and fixtures for all tests."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from benchmarks import datasets

REPOSITORY_ROOT = Path(__file__).parent.parent
COMMITTED_DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"
PUBLIC_DATA_DIRECTORY = Path(os.environ.get("FASTGD_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or config.getoption("markexpr")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def require_data_directory():
    """Return the directory of the public data sets. If it does not exist, skip the test, or fail it in CI."""
    if not PUBLIC_DATA_DIRECTORY.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI must not skip the tests on public data, but {PUBLIC_DATA_DIRECTORY} is not a directory.")
        pytest.skip("the public data sets are not in ../shared/data or $FASTGD_DATA")
    return PUBLIC_DATA_DIRECTORY


@pytest.fixture(scope="session")
def data_directory():
    """Provide the directory of the public data sets."""
    return require_data_directory()


@pytest.fixture(scope="session")
def load_dataset():
    """Provide a function that loads a public data set by name. "bezdekIris", which is R's iris, needs no files."""

    def load_split(name):
        if name != "bezdekIris":
            return datasets.load_dataset(require_data_directory(), name)
        from sklearn.datasets import load_iris

        X, y = load_iris(return_X_y=True)
        return datasets.Split(X, y, X, y)

    return load_split


@pytest.fixture(scope="session")
def load_r_result():
    """Provide a function that loads a result of R's MASS or klaR by name. The results on iris are committed."""

    def load_table(name):
        directory = COMMITTED_DATA_DIRECTORY if name.startswith("iris_") else require_data_directory()
        return np.loadtxt(directory / "r_reference" / f"{name}.csv", delimiter=",", skiprows=1, ndmin=2)

    return load_table


@pytest.fixture(scope="session")
def run_python():
    """Provide a function that runs Python source in a new process, and returns its standard output."""

    def run_program(program, **environment):
        process = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env=os.environ | environment,
            cwd=REPOSITORY_ROOT,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_program


@pytest.fixture
def measure_peak_bytes():
    """Provide a function that returns the peak allocation of a call in bytes. A first call excludes compilation."""

    def measure_allocation(function):
        function()
        tracemalloc.start()
        try:
            function()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure_allocation
