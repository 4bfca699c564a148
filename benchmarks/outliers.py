"""Outliers, missing values and rasters: false alarms, accuracy, and times against MinCovDet and Spectral Python."""

import argparse
import logging
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.covariance import MinCovDet
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline

import fastgd
from benchmarks import datasets
from benchmarks.suites.imperfect import generate_contaminated_rows, remove_values
from benchmarks.timing import (
    describe_machine,
    format_duration,
    format_markdown_table,
    measure_min_time,
    measure_min_times,
    time_call,
)

CLASSIFIERS = {"QDA": fastgd.QuadraticDiscriminantAnalysis, "LDA": fastgd.LinearDiscriminantAnalysis}
Table = Iterator[list[str]]  # the first row is the header

_ARRAY_NAMES = ("letter", "optdigits", "sat", "mnist", "indian_pines", "clinc150")
_TABLE_NAMES = ("banana", "chess", "credit", "hpc_jobs", "lending", "marketing", "ring", "splice", "titanic")
_MAX_TRAINING_ROW_COUNT = 3000
_MAX_TEST_ROW_COUNT = 4000
_SHIFT = 10  # standard deviations


def _iterate_splits(data_directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each data set's name, training rows and test rows, with the classes pooled and the rows shuffled."""
    import pandas as pd

    for name in _ARRAY_NAMES + _TABLE_NAMES:
        if name in _ARRAY_NAMES:
            split = datasets.load_dataset(data_directory, name)
            X = split.X_test if name == "mnist" else np.vstack([split.X, split.X_test])
        else:
            frame = pd.read_csv(data_directory / "tables" / f"{name}.csv.gz").drop(columns="label")
            frame = pd.get_dummies(frame).astype(float)
            X = frame.fillna(frame.median()).to_numpy()
        X = np.random.default_rng(0).permutation(X)
        training_count = min(len(X) // 2, _MAX_TRAINING_ROW_COUNT)
        yield name, X[:training_count], X[training_count:][:_MAX_TEST_ROW_COUNT]


def measure_false_alarms(options: argparse.Namespace) -> Table:
    """Yield the flagged fraction of new rows, and of the same rows with one random varying column shifted."""
    settings = {
        "Default": {},
        '`"gaussian"`': {"threshold": "gaussian"},
        "`robust=True`": {"robust": True},
        "Both": {"robust": True, "threshold": "gaussian"},
    }
    yield ["Data", "Rows x features", *settings]
    for name, X, X_test in _iterate_splits(options.data):
        deviations = X.std(axis=0)
        columns = np.random.default_rng(0).choice(np.flatnonzero(deviations), len(X_test))
        corrupted = X_test.copy()
        corrupted[np.arange(len(X_test)), columns] += _SHIFT * deviations[columns]
        cells = []
        for arguments in settings.values():
            detector = fastgd.MahalanobisDetector(**arguments).fit(X)
            cells.append(f"{np.mean(detector.predict(X_test) < 0):.1%}, {np.mean(detector.predict(corrupted) < 0):.0%}")
        yield [name, f"{len(X):,} x {X.shape[1]}", *cells]


def measure_shifted_clusters(options: argparse.Namespace) -> Table:
    """Yield the flagged fractions for a robust fit to real rows, a fifth of which are shifted in every column."""
    yield ["Data", "Cluster flagged", "New rows flagged"]
    for name, X, X_test in _iterate_splits(options.data):
        is_shifted = np.arange(len(X)) % 5 == 0
        signs = np.random.default_rng(0).choice([-1, 1], X.shape[1])
        detector = fastgd.MahalanobisDetector(robust=True)
        labels = detector.fit_predict(X + np.outer(is_shifted, _SHIFT * signs * X.std(axis=0)))
        yield [name, f"{np.mean(labels[is_shifted] < 0):.1%}", f"{np.mean(detector.predict(X_test) < 0):.1%}"]


def measure_robust_fits(options: argparse.Namespace) -> Table:
    """Yield the times and the flagged fractions of robust fits to contaminated Gaussian rows."""
    yield ["Rows x features", "fastgd", "`MinCovDet`", "Cluster flagged", "Others flagged", "The same by `MinCovDet`"]
    for n, d in ((2000, 8), (2000, 50), (20_000, 20), (100_000, 50)):
        X, outlier_mask = generate_contaminated_rows(n, d)
        detector = fastgd.MahalanobisDetector(robust=True)
        flags = detector.fit_predict(X) < 0
        seconds = measure_min_time(partial(detector.fit, X))
        peer = MinCovDet(random_state=0)
        peer_seconds = min(time_call(partial(peer.fit, X))[0] for _ in range(3 if n < 10_000 else 1))
        peer_flags = peer.dist_ > -detector.offset_
        yield [
            f"{n:,} x {d}",
            format_duration(seconds),
            f"{format_duration(peer_seconds)} ({peer_seconds / seconds:.0f}x)",
            f"{flags[outlier_mask].mean():.1%}",
            f"{flags[~outlier_mask].mean():.1%}",
            f"{peer_flags[outlier_mask].mean():.1%}, {peer_flags[~outlier_mask].mean():.1%}",
        ]


def measure_robust_accuracy(options: argparse.Namespace) -> Table:
    """Yield the accuracy of QDA with and without `robust`, for clean and for noisy labels."""
    yield ["Data", "Rows excluded", "QDA", "Robust QDA", "QDA, a tenth of the labels shuffled", "Robust QDA, likewise"]
    for name in ("sat", "letter", "optdigits"):
        X, y, X_test, y_test = datasets.load_dataset(options.data, name)
        rng = np.random.default_rng(0)
        y_noisy = np.where(rng.random(len(y)) < 0.1, rng.permutation(y), y)
        models = [
            fastgd.QuadraticDiscriminantAnalysis(robust=robust).fit(X, labels)
            for labels in (y, y_noisy)
            for robust in (False, True)
        ]
        accuracies = (f"{model.score(X_test, y_test):.3f}" for model in models)
        yield [name, f"{1 - models[1].support_.mean():.0%}", *accuracies]


def measure_missing_value_accuracy(options: argparse.Namespace) -> Table:
    """Yield the accuracy of `missing="marginalize"` and of three imputers."""
    imputers = {"Means": SimpleImputer(), "Neighbors": KNNImputer(), "Iterative": IterativeImputer(random_state=0)}
    yield ["Data", "Model", "`marginalize`", *imputers]
    sat = datasets.load_dataset(options.data, "sat")
    incomplete_sat = sat._replace(X=remove_values(sat.X, 0.2), X_test=remove_values(sat.X_test, 0.2, 1))
    problems = {
        "penguins": _load_penguin_folds(options.data, 0),
        "penguins, a fifth removed": _load_penguin_folds(options.data, 0.2),
        "sat, a fifth removed": [incomplete_sat],
    }
    for name, splits in problems.items():
        for model_name, estimator_class in CLASSIFIERS.items():
            models = [estimator_class(missing="marginalize")]
            models += [make_pipeline(imputer, estimator_class()) for imputer in imputers.values()]
            yield [name, model_name, *(_evaluate_model(model, splits) for model in models)]


def measure_missing_value_times(options: argparse.Namespace) -> Table:
    """Yield the time of `predict` for increasing fractions of missing values."""
    fractions = (0, 0.0001, 0.01, 0.2)
    yield ["100,000 rows of sat", "Default", *(f"{100 * fraction:g}% of the values missing" for fraction in fractions)]
    X, y, X_test, _ = datasets.load_dataset(options.data, "sat")
    queries = np.tile(X_test, (50, 1))
    for model_name, estimator_class in CLASSIFIERS.items():
        calls = [partial(estimator_class().fit(X, y).predict, queries)]
        model = estimator_class(missing="marginalize").fit(X, y)
        calls += [partial(model.predict, remove_values(queries, fraction)) for fraction in fractions]
        yield [model_name, *(format_duration(measure_min_time(call)) for call in calls)]


def _load_penguin_folds(data_directory: Path, missing_fraction: float) -> list[datasets.Split]:
    import pandas as pd

    frame = pd.read_csv(data_directory / "frames" / "penguins.csv")
    X = remove_values(frame.filter(regex="_mm|_g").to_numpy(float), missing_fraction)
    y = frame["species"].to_numpy(str)
    folds = StratifiedKFold(10, shuffle=True, random_state=0).split(X, y)
    return [datasets.Split(X[train], y[train], X[test], y[test]) for train, test in folds]


def _evaluate_model(model: Any, splits: list[datasets.Split]) -> str:
    """Return the pooled test accuracy over `splits`, and for a single split also the time."""
    seconds, masks = time_call(lambda: [model.fit(X, y).predict(X_test) == y_test for X, y, X_test, y_test in splits])
    accuracy = f"{np.concatenate(masks).mean():.3f}"
    return f"{accuracy} ({format_duration(seconds)})" if len(splits) == 1 else accuracy


def measure_rasters(options: argparse.Namespace) -> Table:
    """Yield the times on a GeoTIFF scene. Accuracy is irrelevant, so the labels are k-means clusters of 10% of it."""
    import rioxarray
    import spectral
    from sklearn.cluster import KMeans

    logging.getLogger("spectral").setLevel(logging.ERROR)
    spectral.settings.show_progress = False
    scene = rioxarray.open_rasterio(options.geotiff).load()
    cube = np.ascontiguousarray(np.moveaxis(scene.values, 0, -1))  # the fastest layout for Spectral Python
    labels = np.zeros(cube.shape[:2], np.int16)
    labeled_mask = np.random.default_rng(0).random(cube.shape[:2]) < 0.1
    labels[labeled_mask] = 1 + KMeans(8, random_state=0).fit_predict(cube[labeled_mask])
    masked_labels = np.ma.masked_equal(labels, 0)

    def fit_peer() -> Any:
        return spectral.GaussianClassifier(spectral.create_training_classes(cube, labels))

    model = fastgd.QuadraticDiscriminantAnalysis(priors="uniform", ddof=1).fit(scene, masked_labels)
    detector = fastgd.MahalanobisDetector(threshold="gaussian")  # the peer does no calibration
    peer = fit_peer()
    agreement = np.mean(model.predict(scene).values == peer.classify_image(cube))
    yield [f"{' x '.join(map(str, cube.shape))}; {agreement:.3%} of the labels agree", "fastgd", "Spectral Python"]
    for name, call, peer_call in (
        ("Fit", lambda: model.fit(scene, masked_labels), fit_peer),
        ("Classify", lambda: model.predict(scene), lambda: peer.classify_image(cube)),
        ("RX", lambda: detector.fit(scene).mahalanobis(scene), lambda: spectral.rx(cube)),
    ):
        seconds, peer_seconds = measure_min_times({"fastgd": call, "spectral": peer_call}).values()
        yield [name, format_duration(seconds), f"{format_duration(peer_seconds)} ({peer_seconds / seconds:.1f}x)"]


def main() -> None:
    tables = {
        "alarms": measure_false_alarms,
        "clusters": measure_shifted_clusters,
        "robust": measure_robust_fits,
        "robust_accuracy": measure_robust_accuracy,
        "gaps": measure_missing_value_accuracy,
        "gap_times": measure_missing_value_times,
        "rasters": measure_rasters,
    }
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--geotiff", type=Path, help="a multiband scene; without it, the rasters table is skipped")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    for name in options.tables:
        if name != "rasters" or options.geotiff:
            header, *rows = tables[name](options)
            print(f"\n{format_markdown_table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
