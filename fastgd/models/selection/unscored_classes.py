"""The classes that no validation split scores, and their effect on a held-out score."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.models.selection.splits import Fold, HoldoutUnits
from fastgd.models.selection.validation_scores import ValidationResult


class UnscoredClasses(NamedTuple):
    """Disjoint (K,) masks of the classes without a held-out row."""

    single_row_mask: Array  # these are predicted poorly, so omitting them would inflate a score
    omitted_mask: Array


def find_unscored_classes(units: HoldoutUnits, folds: list[Fold] | None, codes: Array) -> UnscoredClasses:
    """Return the classes without a test row in `folds`, or if that is None, those with only one of `units`."""
    unit_counts = units.count_by_class()
    unscored_mask = unit_counts == 1
    if folds is not None:
        test_codes = np.concatenate([codes[fold.test_indices] for fold in folds])
        unscored_mask = np.bincount(test_codes, minlength=len(unit_counts)) == 0
    single_row_mask = np.bincount(units.codes) == 1
    return UnscoredClasses(unscored_mask & single_row_mask, unscored_mask & ~single_row_mask)


def include_unscored_classes(result: ValidationResult, unscored_priors: Array) -> ValidationResult:
    """Return `result` with classes of `unscored_priors` added, as if their features were uninformative.

    Their rows count as misclassified, and their posteriors as equal to their priors.
    """
    priors = unscored_priors[unscored_priors > 0]
    scored_fraction = 1 - priors.sum()
    losses = scored_fraction * result.losses - priors @ np.log(priors)
    return result._replace(accuracies=scored_fraction * result.accuracies, losses=losses)
