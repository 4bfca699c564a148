"""`RejectingClassifier` on public data: the rejection rates for known and for unknown classes."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_markdown_table

LDA = fastgd.LinearDiscriminantAnalysis
QDA = fastgd.QuadraticDiscriminantAnalysis
MQDF = fastgd.ModifiedQuadraticDiscriminant
Table = Iterator[list[str]]  # the first row is the header
_OMITTED_CLASS_COUNT = 3


def split_without_class(data_directory: Path, name: str, class_index: int) -> tuple[np.ndarray, ...]:
    """Return X, y, X_test, y_test and the rows of the omitted class, from at most 6,000 shuffled rows."""
    X, y, X_test, y_test = datasets.load_dataset(data_directory, name)
    rows = np.random.default_rng(class_index).permutation(len(y) + len(y_test))[:6000]
    X = np.vstack([X, X_test])[rows]
    y = np.r_[y, y_test][rows]
    known_mask = y != np.unique(y)[class_index]
    return X[known_mask][::2], y[known_mask][::2], X[known_mask][1::2], y[known_mask][1::2], X[~known_mask]


def format_rates(rates: np.ndarray) -> str:
    return ", ".join(f"{rate:.1%}" for rate in rates)


def measure_embeddings(data_directory: Path) -> Table:
    yield ["Model", "Accuracy", "`rate=0.01`", "`rate=0.05`", "`rate=0.05`, split at random"]
    X, y, X_test, y_test = datasets.load_dataset(data_directory, "clinc150")
    unknown = datasets.load_out_of_scope_rows(data_directory)
    shuffled = train_test_split(np.vstack([X, X_test]), np.r_[y, y_test], train_size=len(y), random_state=0)
    for name, estimator in {"LDA": LDA(), "QDA": QDA(), "MQDF": MQDF()}.items():
        cells = []
        for rate, training, known in (
            (0.01, (X, y), X_test),
            (0.05, (X, y), X_test),
            (0.05, shuffled[::2], shuffled[1]),
        ):
            model = fastgd.RejectingClassifier(estimator, rate).fit(*training)
            cells.append(format_rates(np.array([model.predict(rows).mask.mean() for rows in (known, unknown)])))
        yield [name, f"{estimator.fit(X, y).score(X_test, y_test):.3f}", *cells]
    rates = [(LDA().fit(X, y).p_values(rows).max(axis=1) < 0.01).mean() for rows in (X_test, unknown)]
    yield ["LDA's largest `p_values` below the rate", "", format_rates(np.array(rates)), "", ""]


def measure_omitted_classes(data_directory: Path) -> Table:
    yield ["Data", "Model", "One threshold", "Its worst class", "`per_class=True`", "Its worst class"]
    for name in ("sat", "letter", "optdigits"):
        for model_name, estimator in {"LDA": LDA(), "QDA": QDA()}.items():
            cells = []
            for per_class in (False, True):
                rates = []
                for class_index in range(_OMITTED_CLASS_COUNT):
                    X, y, X_test, y_test, unknown = split_without_class(data_directory, name, class_index)
                    model = fastgd.RejectingClassifier(estimator, per_class=per_class).fit(X, y)
                    rejected = model.predict(X_test).mask
                    worst_rate = max(rejected[y_test == label].mean() for label in model.classes_)
                    rates.append([rejected.mean(), model.predict(unknown).mask.mean(), worst_rate])
                means = np.mean(rates, axis=0)
                cells += [format_rates(means[:2]), format_rates(means[2:])]
            yield [name, model_name, *cells]


def remove_values(X: np.ndarray, pattern: str) -> np.ndarray:
    columns = np.arange(X.shape[1])
    draws = np.random.default_rng(len(X)).random(X.shape)
    masks = {
        "none": columns < 0,
        "20% of values": draws < 0.2,
        "60% of values": draws < 0.6,
        "last half of columns": columns >= len(columns) // 2,
        "every other column": columns % 2 == 0,
    }
    return np.where(masks[pattern], np.nan, X)


def measure_missing_values(data_directory: Path) -> Table:
    patterns = ["none", "20% of values", "60% of values", "last half of columns", "every other column"]
    yield ["Data", "Model", "Missing in training", *(f"Missing: {pattern}" for pattern in patterns)]
    for name in ("sat", "letter"):
        for model_name, make_estimator in {"LDA": LDA, "QDA": QDA}.items():
            for training_pattern in patterns[:2]:
                rates = []
                for class_index in range(_OMITTED_CLASS_COUNT):
                    X, y, X_test, _, unknown = split_without_class(data_directory, name, class_index)
                    model = fastgd.RejectingClassifier(make_estimator(missing="marginalize"), cv=5)
                    model.fit(remove_values(X, training_pattern), y)
                    queries = [remove_values(rows, pattern) for pattern in patterns for rows in (X_test, unknown)]
                    rates.append([model.predict(rows).mask.mean() for rows in queries])
                yield [name, model_name, training_pattern, *map(format_rates, np.mean(rates, axis=0).reshape(-1, 2))]


def main() -> None:
    tables = {"embeddings": measure_embeddings, "classes": measure_omitted_classes, "missing": measure_missing_values}
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.tables:
        header, *rows = tables[name](options.data)
        print(f"\n{format_markdown_table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
