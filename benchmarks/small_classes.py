"""Accuracy when a third of the classes have only a few training rows, with and without the predictive distribution.

Each cell has the test accuracy and the recall of the small classes, averaged over random draws of classes and rows.
"""

import warnings

import numpy as np

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_markdown_table

MAX_CLASS_SIZE = 150


def draw_training_rows(y: np.ndarray, row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into `y` that leave `row_count` rows in a random third of the classes, and those classes."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.unique(y))
    small_classes = classes[: len(classes) // 3]
    sizes = np.where(np.isin(classes, small_classes), row_count, MAX_CLASS_SIZE)
    rows = [rng.permutation(np.flatnonzero(y == label))[:size] for label, size in zip(classes, sizes, strict=True)]
    return np.concatenate(rows), small_classes


def predict_by_cosine(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the class whose mean has the highest cosine similarity to each of `queries`."""
    statistics = fastgd.ClassStatistics(X, y, pooled=True)
    directions = statistics.means / np.linalg.norm(statistics.means, axis=1, keepdims=True)
    return statistics.classes[(queries @ directions.T).argmax(axis=1)]


def measure_draw(split: datasets.Split, row_count: int, seed: int) -> np.ndarray:
    """Return the accuracy and the recall of the default search, that with `predictive=False` and cosine similarity."""
    rows, small_classes = draw_training_rows(split.y, row_count, seed)
    X = split.X[rows]
    y = split.y[rows]
    searches = [fastgd.RegularizedDiscriminantAnalysisCV(predictive=predictive) for predictive in ("auto", False)]
    predictions = [search.fit(X, y).predict(split.X_test) for search in searches]
    is_correct = np.array([*predictions, predict_by_cosine(X, y, split.X_test)]) == split.y_test
    return np.column_stack([is_correct.mean(axis=1), is_correct[:, np.isin(split.y_test, small_classes)].mean(axis=1)])


def main() -> None:
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=["clinc150", "optdigits", "letter"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 5], help="in each small class")
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*cannot be held out")
    table = []
    for name in options.sets:
        split = datasets.load_dataset(options.data, name)
        for row_count in options.rows:
            scores = np.mean([measure_draw(split, row_count, seed) for seed in range(options.draws)], axis=0)
            table.append([name, str(row_count), *(f"{accuracy:.3f} / {recall:.2f}" for accuracy, recall in scores)])
    print(format_markdown_table(["Data", "Rows", "RDA-CV", "`predictive=False`", "Cosine similarity"], table))


if __name__ == "__main__":
    main()
