"""`StepwiseSelector` against `SequentialFeatureSelector` over scikit-learn's LDA, for 20 of 200 features."""

import argparse

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector

import fastgd
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import describe_machine, format_duration, format_markdown_table, measure_min_time, time_call

FEATURE_COUNT = 200
SELECTED_COUNT = 20
CLASS_COUNT = 4
TEST_ROW_COUNT = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=-1, help="n_jobs for both selectors")
    options = parser.parse_args()
    X, y, _ = generate_gaussian_problem(FEATURE_COUNT, CLASS_COUNT, 1, options.rows + TEST_ROW_COUNT, separation=4.0)
    X, X_test = np.split(X, [options.rows])
    y, y_test = np.split(y, [options.rows])

    model = fastgd.StepwiseSelector(SELECTED_COUNT, p_enter=1, n_jobs=options.jobs).fit(X, y)
    peer = SequentialFeatureSelector(
        LinearDiscriminantAnalysis(), n_features_to_select=SELECTED_COUNT, n_jobs=options.jobs
    )
    times = [measure_min_time(lambda: model.fit(X, y)), time_call(lambda: peer.fit(X, y))[0]]

    rows = []
    for selector, seconds in zip((model, peer), times, strict=True):
        accuracy = LinearDiscriminantAnalysis().fit(selector.transform(X), y).score(selector.transform(X_test), y_test)
        ratio = f"{seconds / times[0]:,.0f}x"
        rows.append([f"`{type(selector).__name__}`", format_duration(seconds), ratio, f"{accuracy:.3f}"])
    print(describe_machine())
    print(format_markdown_table(["Selector", "Time", "Ratio", "LDA's held-out accuracy"], rows))


if __name__ == "__main__":
    main()
