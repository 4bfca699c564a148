"""Classification metrics for many models at once. Rows lie along the last axis, and the true classes broadcast."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.models.positions.permutations import Split
from fastgd.models.positions.scoring_plan import (
    ScoringPlan,
    build_accuracy_plan,
    build_balanced_accuracy_plan,
    build_roc_auc_plan,
)


class Metric(NamedTuple):
    """A scoring function, `compute_score`, and `build_plan`, which decides how its test folds are combined.

    `compute_score` takes predicted class indices. With `needs_scores` it takes decision values instead, whose first
    axis has one entry for each class, or for two classes only that of the second.
    """

    compute_score: Callable[[Array, Array], Array]
    build_plan: Callable[[Array, list[Split]], ScoringPlan]
    needs_scores: bool = False


def _compute_accuracy(y_predicted: Array, y_true: Array) -> Array:
    return np.asarray(np.count_nonzero(y_predicted == y_true, axis=-1) / y_true.shape[-1])


def _compute_balanced_accuracy(y_predicted: Array, y_true: Array) -> Array:
    class_counts = _count_classes(y_true)
    recall_sums = np.einsum("...i,...i->...", y_predicted == y_true, 1 / class_counts[y_true])
    return np.asarray(recall_sums / np.count_nonzero(class_counts))


def _compute_roc_auc(y_score: Array, y_true: Array) -> Array:
    """Return the Mann-Whitney ROC AUC of `y_score` against `y_true`, or the one-vs-rest mean for over 2 classes."""
    from scipy.stats import rankdata

    class_counts = _count_classes(y_true)
    areas = []
    for k in [1] if len(y_score) == 1 else class_counts.nonzero()[0]:
        positive_count = class_counts[k]
        negative_count = y_true.shape[-1] - positive_count
        rank_sum = np.einsum("...i,...i->...", rankdata(y_score[min(k, len(y_score) - 1)], axis=-1), y_true == k)
        areas.append((rank_sum - positive_count * (positive_count + 1) / 2) / (positive_count * negative_count))
    return np.asarray(np.mean(areas, axis=0))


def _count_classes(y_true: Array) -> Array:
    """Return the class counts of the first permutation in `y_true`, which are equal for all permutations."""
    return np.bincount(y_true.reshape(-1, y_true.shape[-1])[0])


METRICS = {
    "accuracy": Metric(_compute_accuracy, build_accuracy_plan),
    "balanced_accuracy": Metric(_compute_balanced_accuracy, build_balanced_accuracy_plan),
    "roc_auc": Metric(_compute_roc_auc, build_roc_auc_plan, needs_scores=True),
}
