"""The classical discriminant functions on public data: their published results, and times against the loop baseline."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

import fastgd
from benchmarks import datasets
from benchmarks.datasets import Split
from benchmarks.loops import PerSampleLoop
from benchmarks.timing import format_duration, format_markdown_table, measure_min_time, time_call

make_qdf = partial(fastgd.QuadraticDiscriminantAnalysis, priors="uniform", ddof=1, singular="pinv")
make_ldf = partial(fastgd.MahalanobisClassifier, ddof=1, singular="pinv")
make_fisher = fastgd.FisherDiscriminant
CLASSIFIERS = {
    "QDF": (make_qdf, {"priors": False}),
    "LDF": (make_ldf, {"determinant": False}),
}  # with `PerSampleLoop` options


def count_correct_predictions(model: Any, split: Split) -> int:
    """Fit `model` to the training set of `split`, and return the number of correct test predictions."""
    return int(np.count_nonzero(model.fit(split.X, split.y).predict(split.X_test) == split.y_test))


def compute_iris_quantities(data_directory: Path) -> dict[str, Any]:
    """Return the quantities that have published values on iris, by description."""
    iris = datasets.load_dataset(data_directory, "iris")
    codes = np.unique(iris.y, return_inverse=True)[1]
    X, X_test, y, y_test = train_test_split(iris.X, codes, test_size=0.2, random_state=42, stratify=codes)
    lda = fastgd.LinearDiscriminantAnalysis().fit(X, y)
    pairwise = make_fisher().fit(X, y)
    return {
        "QDA errors on all 150 rows": 150 - count_correct_predictions(fastgd.QuadraticDiscriminantAnalysis(), iris),
        "first row of S_w": lda.within_scatter_[0],
        "first row of S_b": lda.between_scatter_[0],
        "generalised eigenvalues": lda.eigenvalues_,
        "line between classes 0 and 1": np.append(pairwise.coef_[0], pairwise.intercept_[0]),
        "LDA and one-against-one accuracy": [lda.score(X_test, y_test), pairwise.score(X_test, y_test)],
    }


def load_sixes_and_eights(data_directory: Path) -> Split:
    """Return the MNIST images of the digits 6 and 8, each standardized to zero mean and unit variance."""
    mnist = datasets.load_dataset(data_directory, "mnist")
    arrays = []
    for X, y in (mnist[:2], mnist[2:]):
        mask = np.isin(y, (6, 8))
        images = X[mask]
        arrays += [(images - images.mean(axis=1, keepdims=True)) / images.std(axis=1, keepdims=True), y[mask]]
    return Split(*arrays)


def compute_max_difference_from_r(data_directory: Path) -> float:
    """Return the maximum difference, up to sign, from the LDA scalings and scores of R's MASS on vowel."""
    X, y, X_test, _ = datasets.load_dataset(data_directory, "vowel")
    model = fastgd.LinearDiscriminantAnalysis(ddof=1).fit(X, y)
    differences = []
    for name, actual in {"scaling": model.scalings_, "test_scores": model.transform(X_test)}.items():
        expected = np.loadtxt(data_directory / "r_reference" / f"vowel_lda_{name}.csv", delimiter=",", skiprows=1)
        differences.append(np.abs(np.abs(actual) - np.abs(expected)).max())
    return max(differences)


def _time_fit_and_predict(make_estimator: Callable[[], Any], split: Split) -> float:
    return measure_min_time(lambda: count_correct_predictions(make_estimator(), split))


def _compare_with_loops(data_directory: Path, classifier_name: str) -> list[list[object]]:
    """Return a table row for each UCI data set, and one with the total times."""
    make_estimator, loop_options = CLASSIFIERS[classifier_name]
    rows = []
    total_times = np.zeros(3)
    for name in datasets.UCI_NAMES:
        split = datasets.load_dataset(data_directory, name)
        correct_count = count_correct_predictions(make_estimator(), split)
        times = [_time_fit_and_predict(make_estimator, split)]
        for hoisted in (False, True):
            seconds, loop_count = time_call(
                partial(count_correct_predictions, PerSampleLoop(hoisted, ddof=1, **loop_options), split)
            )
            if loop_count != correct_count:
                raise SystemExit(f"{classifier_name} on {name}: {correct_count=} differs from {loop_count=}.")
            times.append(seconds)
        total_times += times
        rows.append([name, classifier_name, f"{correct_count} of {len(split.y_test)}", *map(format_duration, times)])
    loop_cells = (f"{format_duration(seconds)} ({seconds / total_times[0]:,.0f}x)" for seconds in total_times[1:])
    return [*rows, ["all four", classifier_name, "", format_duration(total_times[0]), *loop_cells]]


def main() -> None:
    data_directory = datasets.build_parser(__doc__).parse_args().data
    header = ["Data", "Classifier", "Correct test rows", "fastgd", "Per-sample loop", "Loop, inverses hoisted"]
    rows = [row for name in CLASSIFIERS for row in _compare_with_loops(data_directory, name)]
    print(format_markdown_table(header, rows), end="\n\n")

    quantities = {
        f"iris: {name}": ", ".join(f"{value:.8g}" for value in np.ravel(values))
        for name, values in compute_iris_quantities(data_directory).items()
    }
    difference = compute_max_difference_from_r(data_directory)
    quantities["vowel: maximum difference from MASS's scalings and scores"] = f"{difference:.1e}"
    split = load_sixes_and_eights(data_directory)
    error_count = len(split.y_test) - count_correct_predictions(make_fisher(), split)
    seconds = _time_fit_and_predict(make_fisher, split)
    quantities["MNIST 6 against 8, Fisher"] = f"{error_count} errors in {len(split.y_test)}, {format_duration(seconds)}"
    print(format_markdown_table(["Quantity", "Value"], quantities.items()))


if __name__ == "__main__":
    main()
