"""AutoDiscriminantAnalysis against CatBoost, a random forest and histogram gradient boosting on public tables.

Every model has its default hyperparameters. With `--results`, measurements accumulate in a JSON file, so that a later
run can repeat only some `--models` or `--tables` and still print the whole comparison.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits

import fastgd
from benchmarks import datasets
from benchmarks.suites.tables import generate_table
from benchmarks.timing import describe_machine, format_duration, format_markdown_table

MODEL_NAMES = ("fastgd", "CatBoost", "RandomForest", "HistGradientBoosting")
SYNTHETIC_TABLE = "million"
QUICK_TABLES = ("bupa", "contraceptive", "credit", "ring", "tic-tac-toe")
_TRAINING_FRACTION = 0.6
_LARGE_TABLE_ROW_COUNT = 1000
_WARM_UP_ROW_COUNT = 600


class Measurement(NamedTuple):
    """The test scores of one model on one table, and its times in seconds."""

    accuracy: float
    log_loss: float
    fit_seconds: float
    predict_seconds: float
    training_row_count: int


type Results = dict[str, dict[str, Measurement]]  # by table, and then by model


def list_tables(data_directory: Path) -> list[str]:
    """Return the names of the public tables in alphabetical order."""
    return sorted(path.name.removesuffix(".csv.gz") for path in (data_directory / "tables").glob("*.csv.gz"))


def list_held_out_tables(data_directory: Path) -> list[str]:
    """Return every third table from the second. These were not used to develop the estimator."""
    return list_tables(data_directory)[1::3]


def load_table(data_directory: Path, name: str, seed: int = 0) -> tuple[pd.DataFrame, Any, pd.DataFrame, Any]:
    """Return the training frame and labels of the table `name`, and then those for the test, stratified by `seed`."""
    if name == SYNTHETIC_TABLE:
        table = generate_table(1_200_000)
        is_training = np.arange(len(table)) < 1_000_000
    else:
        table = pd.read_csv(data_directory / "tables" / f"{name}.csv.gz").sample(frac=1, random_state=seed)
        classes = table.groupby("label")["label"]
        is_training = (classes.cumcount() < _TRAINING_FRACTION * classes.transform("size")).to_numpy()
    labels = pd.factorize(table.pop("label"), sort=True)[0]
    return table[is_training], labels[is_training], table[~is_training], labels[~is_training]


def build_model(name: str, X: pd.DataFrame, thread_count: int) -> tuple[Any, Callable[[pd.DataFrame], pd.DataFrame]]:
    """Return the model `name` for the frame `X`, and the untimed conversion that it needs for text columns."""
    text_columns = list(X.select_dtypes(exclude=["number", "bool"]))
    if name == "fastgd":
        return fastgd.AutoDiscriminantAnalysis(n_jobs=thread_count), lambda frame: frame
    if name == "CatBoost":
        from catboost import CatBoostClassifier

        model = CatBoostClassifier(
            cat_features=text_columns, thread_count=thread_count, verbose=False, allow_writing_files=False
        )
        return model, lambda frame: frame.fillna(dict.fromkeys(text_columns, "missing"))
    if name == "RandomForest":
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=64)
        encoder = make_column_transformer((one_hot, text_columns), remainder="passthrough")
        return make_pipeline(encoder, RandomForestClassifier(n_jobs=thread_count, random_state=0)), lambda frame: frame
    # This model allows 255 levels in a column, so the rarer ones become missing values.
    dtypes = {column: pd.CategoricalDtype(X[column].value_counts().index[:255]) for column in text_columns}
    return HistGradientBoostingClassifier(random_state=0), lambda frame: frame.assign(
        **{
            column: frame[column].where(frame[column].isin(dtype.categories)).astype(dtype)
            for column, dtype in dtypes.items()
        }
    )


def measure_model(name: str, split: tuple[pd.DataFrame, Any, pd.DataFrame, Any], thread_count: int) -> Measurement:
    """Fit the model `name` once, and predict three times. One thread is timed in CPU seconds, and more by the clock."""
    X, y, X_test, y_test = split
    model, convert_frame = build_model(name, X, thread_count)
    X = convert_frame(X)
    X_test = convert_frame(X_test)
    predict_options = {"thread_count": thread_count} if name == "CatBoost" else {}
    read_clock = time.process_time if thread_count == 1 else time.perf_counter
    with threadpool_limits(thread_count):
        if name == "fastgd":  # loads the compiled kernels
            model.fit(X[:_WARM_UP_ROW_COUNT], y[:_WARM_UP_ROW_COUNT])
        times = [read_clock()]
        model.fit(X, y)
        for _ in range(3):
            times.append(read_clock())
            probabilities = model.predict_proba(X_test, **predict_options)
        times.append(read_clock())
    fit_seconds, *predict_seconds = np.diff(times).tolist()
    accuracy = float(np.mean(model.classes_[probabilities.argmax(axis=1)] == y_test))
    loss = float(log_loss(y_test, probabilities, labels=model.classes_))
    return Measurement(accuracy, loss, fit_seconds, min(predict_seconds), len(X))


def format_scores(measurements: list[Measurement]) -> str:
    """Return the mean accuracy and the mean log loss of `measurements`."""
    accuracy, loss, *_ = np.mean(measurements, axis=0)
    return f"{accuracy:.3f} / {loss:.3f}"


def print_comparison(results: Results, held_out_tables: list[str]) -> None:
    """Print each table's scores and times, and the mean scores of the tables that have every model's results."""
    models = [model for model in MODEL_NAMES if any(model in row for row in results.values())]
    rows = []
    for table, row in sorted(results.items()):
        cells = [format_scores([row[model]]) if model in row else "" for model in models]
        for field in ("fit_seconds", "predict_seconds"):
            times = [getattr(row[model], field) for model in MODEL_NAMES[:2] if model in row]
            cells.append(" / ".join(map(format_duration, times)))
        row_count = next(iter(row.values())).training_row_count
        rows.append([f"{table} (held out)" if table in held_out_tables else table, f"{row_count:,}", *cells])
    time_headers = [f"{method}, fastgd / CatBoost" for method in ("Fit", "`predict_proba`")]
    print(format_markdown_table(["Table", "Training rows", *models, *time_headers], rows), end="\n\n")

    complete = [table for table, row in results.items() if len(row) == len(models) and table != SYNTHETIC_TABLE]
    subsets = {
        "all": complete,
        "development": [table for table in complete if table not in held_out_tables],
        "held out": [table for table in complete if table in held_out_tables],
        "1,000 training rows or more": [
            table for table in complete if results[table][models[0]].training_row_count >= _LARGE_TABLE_ROW_COUNT
        ],
    }
    rows = [
        [f"{name} ({len(tables)})", *(format_scores([results[table][model] for table in tables]) for model in models)]
        for name, tables in subsets.items()
        if tables
    ]
    print(format_markdown_table(["Tables", *models], rows), end="\n\n")

    if complete and "fastgd" in models:
        rows = []
        for peer in models[1:]:
            ratios = np.array([np.divide(results[table][peer], results[table]["fastgd"]) for table in complete])
            speedups = (f"{np.median(column):.1f}x ({column.min():.1f}x)" for column in ratios.T[2:4])
            rows.append([peer, *speedups])
        print(format_markdown_table(["Median (minimum) speedup over", "Fit", "`predict_proba`"], rows))


def main() -> None:
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--models", nargs="*", choices=MODEL_NAMES, default=MODEL_NAMES)
    parser.add_argument("--tables", nargs="+", help=f'the default is every public table; "{SYNTHETIC_TABLE}" is extra')
    parser.add_argument("--quick", action="store_true", help="use five small tables")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, help="a JSON file to read and update")
    options = parser.parse_args()
    results: Results = {}
    if options.results and options.results.exists():
        for table, row in json.loads(options.results.read_text()).items():
            results[table] = {model: Measurement(*values) for model, values in row.items()}
    for table in options.tables or (QUICK_TABLES if options.quick else list_tables(options.data)):
        split = load_table(options.data, table)
        for model in options.models:
            results.setdefault(table, {})[model] = measure_model(model, split, options.threads)
            if options.results:
                options.results.write_text(json.dumps(results))
    print(f"{describe_machine()}; threads: {options.threads}\n")
    print_comparison(results, list_held_out_tables(options.data))


if __name__ == "__main__":
    main()
