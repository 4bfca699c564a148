"""`python -m fastgd`: classify a million handwritten digits, and compare the throughput with three baselines."""

import timeit
from collections.abc import Callable, Iterable

import numpy as np
from sklearn import discriminant_analysis
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastgd import QuadraticDiscriminantAnalysis
from fastgd.arrays import Array

ROW_COUNT = 1_000_000
Inverse = tuple[Array, float]  # a precision matrix, and the log determinant of the covariance


def invert_covariance(covariance: Array) -> Inverse:
    """Return the pseudo-inverse of `covariance` (d, d), and its log pseudo-determinant."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    nonzero_mask = eigenvalues > 1e-12 * eigenvalues[-1]
    basis = eigenvectors[:, nonzero_mask]
    return basis / eigenvalues[nonzero_mask] @ basis.T, np.log(eigenvalues[nonzero_mask]).sum()


def predict_per_sample(X: Array, means: Array, priors: Array, get_inverses: Callable[[], Iterable[Inverse]]) -> Array:
    """Return QDA's class index for each row of `X`, by a Python loop that calls `get_inverses` for every row."""
    prior_deviances = -2 * np.log(priors)
    class_indices = []
    for row in X:
        deviances = []
        for mean, (precision, log_determinant) in zip(means, get_inverses(), strict=True):
            difference = row - mean
            deviances.append(difference @ precision @ difference + log_determinant)
        class_indices.append(np.argmin(deviances + prior_deviances))
    return np.array(class_indices)


def measure_throughput(predict: Callable[[Array], Array], X: Array) -> float:
    """Return the rows per second of `predict(X)` in the fastest of three runs, which excludes compilation."""
    return len(X) / min(timeit.repeat(lambda: predict(X), number=1, repeat=3))


def run_demo() -> None:
    """Fit QDA to scikit-learn's digits, and print its accuracy and its throughput relative to each baseline."""
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.25, random_state=0)
    print("Fitting QDA to the digits. The first run ever compiles the kernels, which takes some seconds.")
    model = QuadraticDiscriminantAnalysis(store_covariance=True).fit(X, y)
    singular_count = np.count_nonzero(model.ranks_ < model.n_directions_)
    print(
        f"{len(X):,} rows of {X.shape[1]} features; {singular_count} of the {len(model.means_)} classes are singular."
    )
    print(f"Accuracy on {len(X_test)} held-out rows: {model.score(X_test, y_test):.3f}")

    queries = np.resize(X_test.astype(np.uint8), (ROW_COUNT, X.shape[1]))
    throughput = measure_throughput(model.predict, queries)
    print(f"{'fastgd:':24}{throughput:11,.0f} rows a second, on {ROW_COUNT:,} rows")

    def build_loop(get_inverses: Callable[[], Iterable[Inverse]]) -> Callable[[Array], Array]:
        return lambda rows: predict_per_sample(rows, model.means_, model.priors_, get_inverses)

    covariances = model.covariance_
    inverses = [invert_covariance(covariance) for covariance in covariances]
    # Without `reg_param`, scikit-learn raises an error for the singular classes.
    sklearn_model = discriminant_analysis.QuadraticDiscriminantAnalysis(reg_param=0.1).fit(X, y)
    for name, predict, row_count in (
        ("scikit-learn:", sklearn_model.predict, 20_000),
        ("loop, inverses hoisted:", build_loop(lambda: inverses), 2000),
        ("naive loop:", build_loop(lambda: map(invert_covariance, covariances)), 30),
    ):
        baseline = measure_throughput(predict, queries[:row_count])
        speedup = throughput / baseline
        print(f"{name:24}{baseline:11,.0f} rows a second, on {row_count:,}; fastgd is {speedup:,.1f} times as fast")
