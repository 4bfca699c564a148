"""How the test folds of `decode` are combined, so that the score has a known chance level."""

from dataclasses import dataclass

import numpy as np

from fastgd.arrays import Array
from fastgd.models.positions.permutations import Split


@dataclass(frozen=True)
class ScoringPlan:
    """The splits to evaluate, and the chance level of the resulting score."""

    splits: list[Split]
    chance: float
    pooled: bool = False  # whether one score is computed from the predictions of all the test folds

    def get_used_mask(self, row_count: int) -> Array:
        """Return the (`row_count`,) mask of the rows in any training or test fold of `splits`."""
        used_mask = np.zeros(row_count, bool)
        for train, test in self.splits:
            used_mask[train] = True
            used_mask[test] = True
        return used_mask


def build_accuracy_plan(codes: Array, splits: list[Split]) -> ScoringPlan:
    """Return a plan that scores each of `splits` separately.

    Its chance level is the higher accuracy of two baselines: the best constant class, and each training fold's majority
    class.
    """
    train_counts, test_counts = _count_classes(codes, splits)
    baseline_scores = (train_counts > 0) * test_counts / test_counts.sum(axis=1, keepdims=True)
    if np.count_nonzero(baseline_scores.any(axis=0)) < 2:
        raise _build_untestable_error()
    fixed_class_score = baseline_scores.mean(axis=0).max()
    largest_mask = train_counts == train_counts.max(axis=1, keepdims=True)
    largest_class_score = np.mean(baseline_scores, axis=1, where=largest_mask).mean()
    return ScoringPlan(splits, float(max(fixed_class_score, largest_class_score)))


def build_balanced_accuracy_plan(codes: Array, splits: list[Split]) -> ScoringPlan:
    """Return a plan with chance level 1 / K, which pools the test folds of `splits` if one lacks a class.

    A baseline has a mean recall of 1 / K only over all K classes.
    """
    splits, fold_class_counts, class_count = _restrict_to_testable_classes(codes, splits)
    return ScoringPlan(splits, 1 / class_count, pooled=bool(fold_class_counts.min() < class_count))


def build_roc_auc_plan(codes: Array, splits: list[Split]) -> ScoringPlan:
    """Return a plan with chance level 0.5, which pools `splits` if a test fold has one class and so no ROC curve."""
    splits, fold_class_counts, _ = _restrict_to_testable_classes(codes, splits)
    return ScoringPlan(splits, 0.5, pooled=bool(fold_class_counts.min() < 2))


def _restrict_to_testable_classes(codes: Array, splits: list[Split]) -> tuple[list[Split], Array, int]:
    """Return splits that all train on the same classes, each test fold's class count, and the total class count.

    A class is testable if some split both trains on it and tests it. The rows of other classes are removed, and so
    are the splits whose training fold lacks a testable class.
    """
    while splits:
        train_counts, test_counts = _count_classes(codes, splits)
        testable_mask = ((train_counts > 0) & (test_counts > 0)).any(axis=0)
        if np.count_nonzero(testable_mask) < 2:
            break
        usable_mask = train_counts[:, testable_mask].all(axis=1) & test_counts[:, testable_mask].any(axis=1)
        if usable_mask.all():
            row_mask = testable_mask[codes]
            restricted = [(train[row_mask[train]], test[row_mask[test]]) for train, test in splits]
            return restricted, np.count_nonzero(test_counts[:, testable_mask], axis=1), int(testable_mask.sum())
        splits = [splits[index] for index in np.flatnonzero(usable_mask)]
    raise _build_untestable_error()


def _count_classes(codes: Array, splits: list[Split]) -> tuple[Array, Array]:
    """Return the class counts of the training folds and of the test folds, each of shape (splits, K)."""
    class_count = int(codes.max()) + 1
    counts = np.array([[np.bincount(codes[rows], minlength=class_count) for rows in split] for split in splits])
    return counts[:, 0], counts[:, 1]


def _build_untestable_error() -> ValueError:
    return ValueError(
        "decode needs at least 2 classes that are in both the training rows and the test rows of a split. "
        "Use a stratified cv, and make sure that each class of y has rows in at least 2 groups."
    )
