"""Models that change: update times, accuracy under drift and new classes, and the error of a sliding window."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import SGDClassifier
from sklearn.naive_bayes import GaussianNB

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_duration, format_markdown_table, measure_min_times, time_call
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.subtraction import subtract_moments

BATCH_SIZE = 200
WINDOW_BATCH_COUNT = 10
TASK_CLASS_COUNT = 15
make_shrunk_lda = partial(fastgd.LinearDiscriminantAnalysis, "eigen", 0.3)


def measure_median_time(call: Callable[[int], object], call_count: int) -> tuple[float, float]:
    """Return the median and the mean seconds of `call(i)`, after three calls that are not timed."""
    seconds = [time_call(partial(call, i))[0] for i in range(call_count + 3)][3:]
    return float(np.median(seconds)), float(np.mean(seconds))


def measure_update(model: Any, split: datasets.Split, call_count: int) -> list[str]:
    """Return the times of one more row and its prediction: median, mean, and with a model built from the statistics."""
    X, y, X_test, y_test = split
    order = np.random.default_rng(0).permutation(len(y_test))[:, None]
    model.fit(X, y)

    def update_model(i: int) -> object:
        return model.partial_fit(X_test[order[i]], y_test[order[i]]).predict(X_test[order[i]])

    def rebuild_model(i: int) -> object:
        model.partial_fit(X_test[order[i]], y_test[order[i]])
        return clone(model).fit_statistics(model.statistics_).predict(X_test[order[i]])

    seconds = [*measure_median_time(update_model, call_count), measure_median_time(rebuild_model, 5)[0]]
    return list(map(format_duration, seconds))


def tabulate_updates(data_directory: Path) -> str:
    """Return the table of update times."""
    embeddings = datasets.load_dataset(data_directory, "clinc150")
    X = np.random.default_rng(0).standard_normal((20_000, 256))
    y = np.arange(len(X)) % 20
    cases = {
        "LDA with shrinkage, CLINC150": (make_shrunk_lda(), embeddings, 200),
        "LDA, CLINC150": (fastgd.LinearDiscriminantAnalysis(), embeddings, 200),
        "QDA with `reg_param`, CLINC150": (fastgd.QuadraticDiscriminantAnalysis(reg_param=0.1), embeddings, 30),
        "QDA, d=256, K=20": (fastgd.QuadraticDiscriminantAnalysis(), datasets.Split(X, y, X, y), 30),
    }
    rows = [[name, *measure_update(*case)] for name, case in cases.items()]
    matrix = np.cov(embeddings.X.T) + np.eye(embeddings.X.shape[1])
    cholesky_seconds = measure_median_time(lambda _: np.linalg.cholesky(matrix), 200)
    rows.append(["`np.linalg.cholesky`, d=384", *map(format_duration, cholesky_seconds), ""])
    return format_markdown_table(["One row and one prediction", "Median", "Mean", "Rebuilt from statistics"], rows)


def tabulate_diagonal_fits(data_directory: Path) -> str:
    """Return the table of fit times of the diagonal model and `GaussianNB`, on random rows."""
    rows = []
    for n, d, class_count in [(20_000, 1000, 10), (1000, 1000, 100), (200, 20_000, 4), (200_000, 50, 10)]:
        X = np.random.default_rng(0).standard_normal((n, d))
        y = np.arange(n) % class_count
        model = fastgd.RegularizedDiscriminantAnalysis(0, 1, "diagonal").fit(X, y)
        calls = {"fastgd": partial(model.fit, X, y), "peer": partial(GaussianNB().fit, X, y)}
        seconds, peer_seconds = measure_min_times(calls, 0.1).values()
        times = format_duration(seconds), format_duration(peer_seconds), f"{peer_seconds / seconds:.1f}x"
        rows.append([f"{n:,} x {d:,}, K={class_count}", *times])
    return format_markdown_table(["Diagonal fit", "fastgd", "`GaussianNB`", "Ratio"], rows)


def build_drifting_batches(split: datasets.Split) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return all rows, shuffled and in batches, while the space turns through 180 degrees in each of d / 2 planes."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(split.y) + len(split.y_test))
    X = np.vstack([split.X, split.X_test])[order]
    y = np.concatenate([split.y, split.y_test])[order]
    pairs = np.ascontiguousarray(X[:, rng.permutation(X.shape[1])]).view(np.complex128)
    X = (pairs * np.exp(1j * np.linspace(0, np.pi, len(y)))[:, None]).view(np.float64)
    return [(X[start : start + BATCH_SIZE], y[start : start + BATCH_SIZE]) for start in range(0, len(y), BATCH_SIZE)]


def tabulate_drift(data_directory: Path) -> str:
    """Return the table of accuracies on the second half of a stream. Each batch is scored before it is added."""
    batches = build_drifting_batches(datasets.load_dataset(data_directory, "clinc150"))
    policies: dict[str, Callable[[Any, int], object]] = {
        "No updates": lambda model, i: None,
        "`partial_fit`": lambda model, i: model.partial_fit(*batches[i]),
        "`partial_fit(..., decay=0.9)`": lambda model, i: model.partial_fit(*batches[i], decay=0.9),
        "`partial_fit`, and `remove_samples` after 10 batches": lambda model, i: model.partial_fit(
            *batches[i]
        ).remove_samples(*batches[i - WINDOW_BATCH_COUNT]),
    }
    rows = []
    for name, update_model in policies.items():
        model = make_shrunk_lda().fit(*map(np.concatenate, zip(*batches[:WINDOW_BATCH_COUNT], strict=True)))
        accuracies = []
        for i in range(WINDOW_BATCH_COUNT, len(batches)):
            if 2 * i >= len(batches):
                accuracies.append(model.score(*batches[i]))
            update_model(model, i)
        rows.append([name, f"{np.mean(accuracies):.3f}"])
    return format_markdown_table(["Policy", "Accuracy"], rows)


def tabulate_class_increments(data_directory: Path) -> str:
    """Return the table of accuracies on all classes seen so far, when each task's rows are seen once."""
    X, y, X_test, y_test = datasets.load_dataset(data_directory, "clinc150")
    rng = np.random.default_rng(0)
    classes = rng.permutation(np.unique(y))
    models = {
        "fastgd's LDA": make_shrunk_lda(),
        "`GaussianNB`": GaussianNB(),
        "`SGDClassifier`": SGDClassifier(random_state=0),
    }
    class_counts = (15, 75, 150)
    rows = {name: [name] for name in models}
    for stop in range(TASK_CLASS_COUNT, len(classes) + 1, TASK_CLASS_COUNT):
        task_rows = rng.permutation(np.flatnonzero(np.isin(y, classes[stop - TASK_CLASS_COUNT : stop])))
        is_seen = np.isin(y_test, classes[:stop])
        for name, model in models.items():
            model.partial_fit(X[task_rows], y[task_rows], classes=np.sort(classes))
            if stop in class_counts:
                with np.errstate(divide="ignore"):  # GaussianNB takes the logarithm of an empty class's prior
                    rows[name].append(f"{model.score(X_test[is_seen], y_test[is_seen]):.3f}")
    joint_row = ["fastgd's LDA, one `fit`", "", "", f"{make_shrunk_lda().fit(X, y).score(X_test, y_test):.3f}"]
    return format_markdown_table(
        ["Model", *(f"{count} classes" for count in class_counts)], [*rows.values(), joint_row]
    )


def tabulate_window_errors(update_count: int, window_size: int = 250) -> str:
    """Return the table of differences from a refit, as single rows enter and leave one class `update_count` times.

    It calls the arithmetic behind `partial_fit` and `remove_samples`, whose input checks would triple the time.
    """
    step_count = update_count // 2
    X = np.random.default_rng(0).standard_normal((step_count + window_size, 4))
    X += np.linspace(1e6, 1e6 + 100, len(X))[:, None]

    def compute_moments(rows: np.ndarray) -> Moments:
        return replace(fastgd.ClassStatistics(rows, np.zeros(len(rows)))._moments, extremes=None)

    moments = compute_moments(X[:window_size])
    one_row = compute_moments(X[:1])
    rows = []
    for start, stop in itertools.pairwise([0, step_count // 100, step_count // 10, step_count]):
        for i in range(start, stop):
            moments += replace(one_row, means=X[i + window_size, None])
            moments = subtract_moments(moments, replace(one_row, means=X[i, None]))
        expected = compute_moments(X[stop : stop + window_size])
        scatter = expected.scatter.to_matrices()
        scatter_error = np.abs(moments.scatter.to_matrices() - scatter).max() / scatter.max()
        mean_error = np.abs(moments.means - expected.means + moments.mean_compensation - expected.mean_compensation)
        assert moments.errors is not None
        estimate = moments.errors.scatter.diagonals.max() / scatter.max()
        rows.append([f"{2 * stop:,}", *(f"{error:.0e}" for error in (mean_error.max(), scatter_error, estimate))])
    return format_markdown_table(
        ["Updates", "Error of the mean", "Relative error of the scatter", "Its estimate"], rows
    )


def main() -> None:
    tables = {
        "times": tabulate_updates,
        "diagonal": tabulate_diagonal_fits,
        "drift": tabulate_drift,
        "classes": tabulate_class_increments,
    }
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=[*tables, "window"], default=[*tables, "window"])
    parser.add_argument("--updates", type=int, default=100_000, help="of the sliding window; a million take minutes")
    options = parser.parse_args()
    for name in options.tables:
        print(tabulate_window_errors(options.updates) if name == "window" else tables[name](options.data), end="\n\n")


if __name__ == "__main__":
    main()
