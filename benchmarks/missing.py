"""Accuracy of missing="marginalize" and of mean imputation, with values removed from the training rows."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_markdown_table

ESTIMATORS = {"QDA": fastgd.QuadraticDiscriminantAnalysis, "LDA": fastgd.LinearDiscriminantAnalysis}
NAMES = ("breast_cancer", "sat", "letter", "optdigits", "vowel", "coffee", "beef")
MAX_TRAINING_ROW_COUNT = 1500
SPLIT_COUNT = 3

MaskGenerator = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]


def mask_at_random(fraction: float) -> MaskGenerator:
    return lambda rng, y, d: rng.random((len(y), d)) < fraction


def mask_disjoint_blocks(rng: np.random.Generator, y: np.ndarray, d: int) -> np.ndarray:
    """Return a mask of the first or the second third of the columns, chosen for each row."""
    return rng.integers(2, size=(len(y), 1)) == 3 * np.arange(d) // d


def mask_rare_column(rng: np.random.Generator, y: np.ndarray, d: int) -> np.ndarray:
    """Return a mask of the middle column in all but five rows."""
    return np.outer(rng.permutation(len(y)) >= 5, np.arange(d) == d // 2)


def mask_one_class(rng: np.random.Generator, y: np.ndarray, d: int) -> np.ndarray:
    """Return a mask of the first third of the columns in one class."""
    return np.outer(y == rng.choice(y), np.arange(d) < d // 3)


MISSINGNESS_PATTERNS = {
    "5%": mask_at_random(0.05),
    "20%": mask_at_random(0.2),
    "50%": mask_at_random(0.5),
    "Disjoint blocks": mask_disjoint_blocks,
    "Rare column": mask_rare_column,
    "One class": mask_one_class,
}


def load_rows(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "breast_cancer":
        return load_breast_cancer(return_X_y=True)
    split = datasets.load_dataset(data_directory, name)
    return np.r_[split.X, split.X_test], np.r_[split.y, split.y_test]


def measure_accuracies(estimator_class: type, X: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    """Return the accuracy of a fit to complete rows, then those of EM and mean imputation for each pattern."""
    row_count = min(MAX_TRAINING_ROW_COUNT, int(0.6 * len(y)))
    X, X_test, y, y_test = train_test_split(X, y, train_size=row_count, stratify=y, random_state=seed)
    models = [estimator_class().fit(X, y)]
    for generate_mask in MISSINGNESS_PATTERNS.values():
        incomplete = np.where(generate_mask(np.random.default_rng(seed), y, X.shape[1]), np.nan, X)
        models.append(estimator_class(missing="marginalize").fit(incomplete, y))
        models.append(estimator_class().fit(SimpleImputer().fit_transform(incomplete), y))
    return [model.score(X_test, y_test) for model in models]


def main() -> None:
    options = datasets.build_parser(__doc__).parse_args()
    warnings.simplefilter("ignore", fastgd.RepairWarning)
    rows = []
    for name in NAMES:
        X, y = load_rows(options.data, name)
        for label, estimator_class in ESTIMATORS.items():
            accuracies = [measure_accuracies(estimator_class, X, y, seed) for seed in range(SPLIT_COUNT)]
            complete, *incomplete = np.mean(accuracies, axis=0)
            cells = [f"{em:.2f} / {imputed:.2f}" for em, imputed in np.reshape(incomplete, (-1, 2))]
            rows.append([name, label, f"{complete:.2f}", *cells])
    print(format_markdown_table(["Data", "Model", "Complete", *MISSINGNESS_PATTERNS], rows))


if __name__ == "__main__":
    main()
