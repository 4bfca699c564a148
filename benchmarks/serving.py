"""The time and memory for a new process to load a model and predict one row, and the one-row latency."""

import pickle
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn import discriminant_analysis

import fastgd
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import time_call

FEATURE_COUNT = 16
CLASS_COUNT = 26
ROUND_COUNT = 9
LOADERS = {
    "fastgd": "import fastgd; predict = fastgd.load('model.npz').predict",
    "scikit-learn": "import pickle; predict = pickle.load(open('model.pickle', 'rb')).predict",
    "ONNX Runtime": "import onnxruntime; session = onnxruntime.InferenceSession('model.onnx')\n"
    "predict = lambda X: session.run(None, {'X': X})",
}
# Linux only. getrusage would report the parent's peak, if that is higher.
REQUEST = f"""
import numpy, re
predict(numpy.zeros((1, {FEATURE_COUNT})))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure_new_process(loader: str, directory: str) -> tuple[float, float]:
    """Return the seconds and the peak resident megabytes of a process that runs `loader` and `REQUEST`."""
    command = [sys.executable, "-c", loader + REQUEST]
    seconds, kibibytes = time_call(lambda: subprocess.check_output(command, cwd=directory))
    return seconds, int(kibibytes) * 1024 / 1e6


def main() -> None:
    X, y, row = generate_gaussian_problem(FEATURE_COUNT, CLASS_COUNT, 1, 5000)
    model = fastgd.QuadraticDiscriminantAnalysis()
    peer = discriminant_analysis.QuadraticDiscriminantAnalysis()
    with tempfile.TemporaryDirectory() as directory:
        fastgd.save(model.fit(X, y), Path(directory, "model.npz"), statistics=False)
        Path(directory, "model.pickle").write_bytes(pickle.dumps(peer.fit(X, y)))
        Path(directory, "model.onnx").write_bytes(fastgd.to_onnx(model).SerializeToString())
        runs = [[measure_new_process(loader, directory) for loader in LOADERS.values()] for _ in range(ROUND_COUNT)]
    for name, (seconds, megabytes) in zip(LOADERS, np.min(runs, axis=0), strict=True):
        print(f"new process, {name}: {seconds:.2f} s, {megabytes:.0f} MB")

    names = [f"x{j}" for j in range(FEATURE_COUNT)]
    converters = {
        "array": np.asarray,
        "pandas": lambda X: pd.DataFrame(X, columns=names),
        "Polars": lambda X: pl.DataFrame(X, schema=names),
    }
    for name, convert in converters.items():
        namespace = {"predict": model.fit(convert(X), y).predict, "row": convert(row)}
        seconds = min(timeit.repeat("predict(row)", globals=namespace, number=100, repeat=50)) / 100
        print(f"one row, {name}: {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main()
