"""Compare semi-supervised learners with the search on the labeled rows alone, and evaluate `estimate_priors`."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets as sklearn_datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

import fastgd
from benchmarks.datasets import build_parser, load_dataset
from benchmarks.timing import format_markdown_table

SIGNAL_NAMES = ("letter", "optdigits", "sat", "vowel", "mnist", "indian_pines", "strawberry", "clinc150")
BUNDLED_NAMES = ("iris", "wine", "breast_cancer", "digits")
MAX_ROW_COUNT = 1500  # unlabeled rows, and as many test rows
MAX_CLASS_COUNT = 30
MAX_LEVEL_COUNT = 20

LEARNERS: dict[str, Callable[[], Any]] = {
    "fastgd": fastgd.SemiSupervisedDiscriminantAnalysis,
    "Self-training": lambda: make_pipeline(StandardScaler(), SelfTrainingClassifier(LogisticRegression(max_iter=300))),
    "Label spreading": lambda: make_pipeline(StandardScaler(), LabelSpreading("knn", n_neighbors=10, alpha=0.9)),
}


def iterate_data_sets(data_directory: Path, includes_tables: bool) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each data set's name, rows and labels. A table's text columns are one-hot encoded, and NaN is imputed."""
    if not includes_tables:
        yield from ((name, *load_dataset(data_directory, name)[:2]) for name in SIGNAL_NAMES)
        yield from ((name, *getattr(sklearn_datasets, f"load_{name}")(return_X_y=True)) for name in BUNDLED_NAMES)
        return
    for path in sorted((data_directory / "tables").glob("*.csv.gz")):
        frame = pd.read_csv(path)
        y = frame.pop("label").to_numpy()
        columns = [
            name for name in frame if frame[name].dtype.kind in "biuf" or frame[name].nunique() <= MAX_LEVEL_COUNT
        ]
        frame = pd.get_dummies(frame[columns], dtype=float)
        yield path.name.removesuffix(".csv.gz"), frame.fillna(frame.median()).to_numpy(float), y


def split_rows(X: np.ndarray, y: np.ndarray, label_count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return training rows, their labels with -1 for all but `label_count` in each class, test rows and test labels."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    classes = np.flatnonzero(counts >= 2 * label_count)[:MAX_CLASS_COUNT]
    order = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(codes, classes)))
    labeled = np.concatenate([order[codes[order] == k][:label_count] for k in classes])
    others = order[~np.isin(order, labeled)][: 2 * MAX_ROW_COUNT]
    unlabeled, test = np.array_split(others, 2)
    labels = np.concatenate([codes[labeled], np.full(len(unlabeled), -1)])
    return X[np.concatenate([labeled, unlabeled])], labels, X[test], codes[test]


def measure_gains(X: np.ndarray, y: np.ndarray, label_count: int, seed: int, names: list[str]) -> list[float]:
    """Return the search's test accuracy, and then each named learner's accuracy minus that."""
    X, y, X_test, y_test = split_rows(X, y, label_count, seed)
    baseline = fastgd.RegularizedDiscriminantAnalysisCV().fit(X[y >= 0], y[y >= 0]).score(X_test, y_test)
    return [baseline, *(LEARNERS[name]().fit(X, y).score(X_test, y_test) - baseline for name in names)]


def measure_prior_shift(data_directory: Path, name: str, seed: int) -> list[float]:
    """Return the accuracy on a shifted test set with the training, the estimated and the true priors."""
    X, y, X_test, y_test = load_dataset(data_directory, name)
    model = fastgd.RegularizedDiscriminantAnalysisCV().fit(X, y)
    rng = np.random.default_rng(seed)
    codes = model.classes_.searchsorted(y_test)
    results = []
    for proportions in rng.dirichlet(np.full(len(model.classes_), 0.5), 20):
        probabilities = (proportions / np.bincount(codes))[codes]
        rows = rng.choice(len(codes), 1000, p=probabilities / probabilities.sum())
        all_priors = model.priors_, fastgd.estimate_priors(model, X_test[rows]), proportions
        results.append([model.with_priors(priors).score(X_test[rows], y_test[rows]) for priors in all_priors])
    return np.mean(results, axis=0).tolist()


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--labels", type=int, default=4, help="the number of labeled rows in each class")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn about rows that no label reaches
    seeds = range(arguments.seed, arguments.seed + arguments.draws)
    for includes_tables in (False, True):
        results = {
            name: np.mean([measure_gains(X, y, arguments.labels, seed, arguments.learners) for seed in seeds], axis=0)
            for name, X, y in iterate_data_sets(arguments.data, includes_tables)
        }
        results |= {"Mean": np.mean(list(results.values()), axis=0), "Worst": np.min(list(results.values()), axis=0)}
        rows = [
            [name, f"{values[0]:.3f}", *(f"{gain:+.3f}" for gain in values[1:])] for name, values in results.items()
        ]
        print(format_markdown_table(["Data", "Search", *arguments.learners], rows), end="\n\n", flush=True)
    rows = [
        [name, *(f"{accuracy:.3f}" for accuracy in measure_prior_shift(arguments.data, name, arguments.seed))]
        for name in ("sat", "letter", "vowel")
    ]
    print(format_markdown_table(["Data", "Training priors", "Estimated", "True"], rows))


if __name__ == "__main__":
    main()
