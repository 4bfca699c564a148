"""`MixtureDiscriminantAnalysis` against one scikit-learn `GaussianMixture` per class, and against tuned classifiers."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.svm import SVC

import fastgd
from benchmarks import datasets
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import format_duration, format_markdown_table, measure_min_time, measure_min_times, time_call

DEFAULT_DATASETS = ("letter", "sat", "optdigits", "mnist")
EM_ITERATION_COUNT = 10
TUNING_ROW_COUNT = 4000


class MixturePerClass:
    """The baseline classifier: one scikit-learn `GaussianMixture` per class."""

    def __init__(self, component_count: int, ridge: float) -> None:
        self.template = GaussianMixture(
            component_count, max_iter=EM_ITERATION_COUNT, tol=0, reg_covar=ridge, random_state=0
        )

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.classes, sample_counts = np.unique(y, return_counts=True)
        self.mixtures = [clone(self.template).fit(X[y == label]) for label in self.classes]
        self.offsets = np.log(sample_counts)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        scores = np.column_stack([mixture.score_samples(X) for mixture in self.mixtures])
        return self.classes[(scores + self.offsets).argmax(axis=1)]


def measure_speed(name: str, split: datasets.Split, component_count: int) -> list[str]:
    """Return a table row of times, for full covariances, equal ridges and iteration counts, and no model selection."""
    X, y, X_test, y_test = split
    fixed = {"covariance": "full", "pooling": 0, "shrinkage": 0.1, "target": "identity", "df": np.inf, "temperature": 1}
    ridge = 0.1 * np.mean([X[y == label].var(axis=0).mean() for label in np.unique(y)])
    models = {
        "fastgd": fastgd.MixtureDiscriminantAnalysis(component_count, max_iter=EM_ITERATION_COUNT, tol=0, **fixed),
        "scikit-learn": MixturePerClass(component_count, ridge),
    }
    models["fastgd"].fit(X, y).predict(X_test)  # compiles the kernels
    cells = [f"{name}, {component_count} per class"]
    for calls in (
        {library: partial(model.fit, X, y) for library, model in models.items()},
        {library: partial(model.predict, X_test) for library, model in models.items()},
    ):
        seconds, peer_seconds = measure_min_times(calls, 0.5, 1 if X.size > 1e7 else 2).values()
        cells.append(f"{format_duration(seconds)} ({peer_seconds / seconds:.1f}x)")
    return [*cells, " / ".join(f"{np.mean(model.predict(X_test) == y_test):.3f}" for model in models.values())]


def build_peer_grids(X: np.ndarray) -> dict[str, tuple[Any, dict[str, list[Any]]]]:
    """Return each peer classifier and its parameter grid for `X`."""
    gamma = 1 / (X.shape[1] * X.var())
    return {
        "SVC": (SVC(), {"C": [1, 10, 100], "gamma": [gamma / 2, gamma, 2 * gamma, 4 * gamma]}),
        "RandomForest": (RandomForestClassifier(300, n_jobs=-1, random_state=0), {"max_features": ["sqrt", "log2"]}),
        "HistGradientBoosting": (HistGradientBoostingClassifier(random_state=0), {"learning_rate": [0.1, 0.2]}),
    }


def measure_accuracy(name: str, split: datasets.Split) -> list[list[str]]:
    """Return a table row per model. The fit time includes fastgd's model selection, but not the peers' tuning."""
    X, y, X_test, y_test = split
    tuning_count = min(TUNING_ROW_COUNT, len(y) - 100)
    X_tuning, _, y_tuning, _ = train_test_split(X, y, train_size=tuning_count, stratify=y, random_state=0)
    models = {"fastgd": fastgd.MixtureDiscriminantAnalysis()}
    for model_name, (model, grid) in build_peer_grids(X).items():
        search = GridSearchCV(model, grid, cv=2, refit=False).fit(X_tuning, y_tuning)
        models[model_name] = model.set_params(**search.best_params_)
    rows = []
    for model_name, model in models.items():
        fit_seconds, _ = time_call(partial(model.fit, X, y))
        predict_seconds = measure_min_time(partial(model.predict, X_test), 1.0, 1)
        accuracy = f"{model.score(X_test, y_test):.3f}"
        loss = f"{log_loss(y_test, model.predict_proba(X_test)):.3f}" if hasattr(model, "predict_proba") else ""
        rows.append([name, model_name, accuracy, loss, format_duration(fit_seconds), format_duration(predict_seconds)])
    return rows


def main() -> None:
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=DEFAULT_DATASETS)
    parser.add_argument("--tables", nargs="+", choices=["speed", "accuracy"], default=["speed", "accuracy"])
    parser.add_argument("--seed", type=int, default=0, help="the seed for the generated shapes")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    splits = {name: datasets.load_dataset(options.data, name) for name in options.sets}
    fastgd.MixtureDiscriminantAnalysis().fit(*generate_gaussian_problem(100, 3, 1, 3000)[:2])  # compiles the kernels
    if "speed" in options.tables:
        rows = [measure_speed(name, split, 4 if name == "mnist" else 16) for name, split in splits.items()]
        shapes = np.random.default_rng(options.seed).integers([4, 2, 2], [60, 12, 12], (3, 3))
        for d, class_count, component_count in shapes:
            X, component_indices, _ = generate_gaussian_problem(
                d, class_count * component_count, 1, 40_000, separation=6
            )
            y = component_indices % class_count
            split = datasets.Split(X[:20_000], y[:20_000], X[20_000:], y[20_000:])
            rows.append(measure_speed(f"20,000 x {d}, K = {class_count}", split, component_count))
        print(
            format_markdown_table(["Data and components", "Fit", "Predict", "Accuracy, fastgd / scikit-learn"], rows),
            end="\n\n",
        )
    if "accuracy" in options.tables:
        rows = [row for name, split in splits.items() for row in measure_accuracy(name, split)]
        print(format_markdown_table(["Data", "Model", "Accuracy", "Log loss", "Fit", "Predict"], rows))


if __name__ == "__main__":
    main()
