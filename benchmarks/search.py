"""`RegularizedDiscriminantAnalysisCV` against `GridSearchCV` over scikit-learn's QDA, with equal candidate counts.

Both use five folds. The default configuration, which uses leave-one-out and also calibrates, is timed as well.
With `--large`, only the default is timed, on data with many features.
"""

from functools import partial
from pathlib import Path

import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_duration, format_markdown_table, measure_min_times, time_call

LARGE_NAMES = ("clinc150", "indian_pines", "khan_srbct", "coffee")
WIDE_SHAPES = ((350, 4300, 70), (985, 2700, 195))


def measure_searches(data_directory: Path, name: str) -> list[str]:
    """Return a table row with the search times on the data set `name`."""
    X, y, *_ = datasets.load_dataset(data_directory, name)
    default = fastgd.RegularizedDiscriminantAnalysisCV().fit(X, y)
    five_fold = fastgd.RegularizedDiscriminantAnalysisCV(dfs=(np.inf,), temperatures=(1,), cv=5).fit(X, y)
    calls = {"default": partial(default.fit, X, y), "five_fold": partial(five_fold.fit, X, y)}
    default_seconds, seconds = measure_min_times(calls).values()
    candidate_count = len(five_fold.cv_results_["params"])
    grid = {"shrinkage": np.geomspace(1e-3, 1, candidate_count)}
    cells = [name, format_duration(default_seconds), str(candidate_count), format_duration(seconds)]
    for n_jobs in (None, -1):
        peer = GridSearchCV(QuadraticDiscriminantAnalysis(solver="eigen"), grid, cv=5, n_jobs=n_jobs)
        peer_seconds, _ = time_call(partial(peer.fit, X, y))
        cells.append(f"{format_duration(peer_seconds)} ({peer_seconds / seconds:.1f}x)")
    return cells


def make_wide_problem(row_count: int, feature_count: int, class_count: int) -> datasets.Split:
    """Return `row_count` training rows and 1,000 test rows of classes that share 20 latent factors."""
    rng = np.random.default_rng(0)
    loadings = 0.5 * rng.normal(size=(20, feature_count))
    means = 0.25 * rng.normal(size=(class_count, feature_count))
    y = np.arange(row_count + 1000) % class_count
    X = means[y] + rng.normal(size=(len(y), 20)) @ loadings + rng.normal(size=(len(y), feature_count))
    return datasets.Split(X[:row_count], y[:row_count], X[row_count:], y[row_count:])


def measure_default_search(name: str, split: datasets.Split) -> list[str]:
    """Return a table row with the shape of `split`, and the fit time and test accuracy of the default search."""
    search = fastgd.RegularizedDiscriminantAnalysisCV()
    seconds = min(time_call(partial(search.fit, split.X, split.y))[0] for _ in range(2))
    shape = f"{split.X.shape[0]:,} x {split.X.shape[1]:,}, {len(search.classes_)}"
    return [name, shape, format_duration(seconds), f"{search.score(split.X_test, split.y_test):.3f}"]


def main() -> None:
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=datasets.UCI_NAMES)
    parser.add_argument("--large", action="store_true", help="time the default search on data with many features")
    options = parser.parse_args()
    if options.large:
        rows = [measure_default_search(name, datasets.load_dataset(options.data, name)) for name in LARGE_NAMES]
        rows += [measure_default_search("synthetic", make_wide_problem(*shape)) for shape in WIDE_SHAPES]
        print(format_markdown_table(["Data", "Rows x features, classes", "Fit", "Accuracy"], rows))
        return
    header = ["Data", "fastgd's default", "Candidates", "fastgd, `cv=5`", "`GridSearchCV`", "`GridSearchCV(n_jobs=-1)`"]
    print(format_markdown_table(header, [measure_searches(options.data, name) for name in options.sets]))


if __name__ == "__main__":
    main()
