"""The functions of a categorical column: its one-hot encoding, or a cross-fitted target encoding.

A column with L known categories has L + 1 levels. The last stands for all rare and unseen categories.
"""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.basis import ColumnFunction

FOLD_COUNT = 5
MIN_RARE_SAMPLE_COUNT = 5  # for the rare categories to share an indicator
_MAX_TARGET_WIDTH = 32
_MAX_TARGET_ELEMENT_COUNT = 1 << 19  # in the table of one fold
_SMOOTHING_CANDIDATES = (0.5, 2.0, 8.0, 32.0, 128.0)  # in samples
_MIN_RELATIVE_GAIN = 1.0  # the required decrease of the held-out squared error, in units of one sample's


class TargetEncoding(NamedTuple):
    """The smoothed mean of the centered class indicators in each level."""

    function: ColumnFunction  # fitted to all rows
    fold_values: Array  # (FOLD_COUNT, L + 1, width): the function's values, fitted without the rows of each fold


def fit_one_hot_function(column: int, level_weights: Array) -> ColumnFunction:
    """Return the indicators of the levels of `column`, whose weight sums are the (L + 1,) `level_weights`.

    Two levels have one indicator. If the last level is too rare for its own, it has the mean of the others' outputs.
    """
    category_count = len(level_weights) - 1
    has_rare_level = level_weights[-1] >= MIN_RARE_SAMPLE_COUNT
    values = np.eye(category_count + 1, category_count + int(has_rare_level))
    if not has_rare_level:
        values[-1] = level_weights[:-1] / level_weights[:-1].sum()
    if values.shape[1] <= 2:
        values = values[:, 1:]
    return ColumnFunction(column, np.arange(category_count, dtype=np.float64), values)


def fit_target_encoding(
    column: int, levels: Array, level_count: int, class_codes: Array, weights: Array, folds: Array
) -> TargetEncoding | None:
    """Return the target encoding of `column`, or None if it does not predict the classes of held-out rows.

    `levels`, `class_codes`, `weights` and `folds` have shape (n,). The smoothing minimizes the held-out squared error.
    """
    class_weights = np.bincount(class_codes, weights)
    priors = class_weights / class_weights.sum()
    class_targets = _build_class_targets(priors, max(1, _MAX_TARGET_ELEMENT_COUNT // level_count))
    cells = folds * level_count + levels

    def sum_by_cell(row_values: Array) -> Array:
        return np.bincount(cells, row_values, FOLD_COUNT * level_count).reshape(FOLD_COUNT, level_count)

    fold_weights = sum_by_cell(weights)[..., None]
    fold_sums = np.stack([sum_by_cell(weights * targets[class_codes]) for targets in class_targets.T], axis=-1)
    total_weights = fold_weights.sum(axis=0)
    total_sums = fold_sums.sum(axis=0)

    def compute_fold_values(smoothing: float) -> Array:
        return (total_sums - fold_sums) / (total_weights - fold_weights + smoothing)

    def compute_gain(smoothing: float) -> float:
        predictions = compute_fold_values(smoothing)
        return float((predictions * (2 * fold_sums - fold_weights * predictions)).sum())

    smoothing = max(_SMOOTHING_CANDIDATES, key=compute_gain)
    sample_error = priors @ (class_targets**2).sum(axis=1)
    if compute_gain(smoothing) <= _MIN_RELATIVE_GAIN * sample_error:
        return None
    knots = np.arange(level_count - 1, dtype=np.float64)
    # A level within one fold, such as a group, is 0 in the training rows, so no model could interpret another value.
    is_validated = np.count_nonzero(fold_weights, axis=0) > 1
    function = ColumnFunction(column, knots, is_validated * total_sums / (total_weights + smoothing))
    return TargetEncoding(function, compute_fold_values(smoothing))


def _build_class_targets(priors: Array, max_width: int) -> Array:
    """Return a (K, width) target for each class, with mean 0: its indicators, or a fixed random projection of them."""
    class_count = len(priors)
    width = min(max(class_count - 1, 1), max_width, _MAX_TARGET_WIDTH)
    if width >= class_count - 1:
        targets = np.eye(class_count)[:, priors.argsort(kind="stable")[:width]]  # the omitted indicator is redundant
    else:
        targets = np.random.default_rng(0).normal(size=(class_count, width)) / np.sqrt(width)
    return targets - priors @ targets
