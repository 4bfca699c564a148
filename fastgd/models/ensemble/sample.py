"""The training rows in a random order, in which every prefix is a stratified sample."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastgd.arrays import Array
from fastgd.models.selection.splits import DEFAULT_FOLD_COUNT, HoldoutUnits
from fastgd.models.selection.validation_scores import reweight_classes
from fastgd.validation.rows import Rows

VALIDATION_PREFIX_SIZE = 10_000  # only these entries are scored
_MIN_SCORED_ENTRY_COUNT = 4000  # a large table needs fewer folds to reach it
_MIN_CLASS_FRACTION = 0.25  # of the mean class size; a rarer class is oversampled in a prefix


@dataclass(frozen=True, eq=False)
class Sample:
    """The entries of `HoldoutUnits`, shuffled. The order does not depend on that of the rows. Arrays are (entries,)."""

    row_indices: Array
    codes: Array
    weights: Array
    groups: Array | None
    folds: Array  # the fold that holds out each entry, or -1
    class_frequencies: Array  # (K,), in the whole table

    @classmethod
    def from_units(cls, units: HoldoutUnits, has_groups: bool, seed: int) -> Self:
        """Shuffle the entries of `units` with `seed`, and assign their folds."""
        rng = np.random.default_rng(seed)
        class_sizes = np.bincount(units.codes)
        ranks = np.concatenate([rng.permutation(size) for size in class_sizes])  # `units` is sorted by class
        sampling_sizes = np.maximum(class_sizes, _MIN_CLASS_FRACTION * class_sizes.mean())
        order = (ranks / sampling_sizes[units.codes]).argsort(kind="stable")

        folds = units.assign_folds(DEFAULT_FOLD_COUNT, seed)[order]
        if not has_groups:
            fraction = _MIN_SCORED_ENTRY_COUNT / min(len(order), VALIDATION_PREFIX_SIZE)
            folds[folds >= math.ceil(DEFAULT_FOLD_COUNT * fraction)] = -1
        weight_sums = np.bincount(units.codes, units.weights)
        return cls(
            units.row_indices[order],
            units.codes[order],
            units.weights[order],
            units.unit_indices[order] if has_groups else None,
            folds,
            weight_sums / weight_sums.sum(),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def take_prefix(self, size: int) -> Sample:
        """Return the first `size` entries, or more if those lack a class."""
        prefix = slice(max(size, 2 * len(self.class_frequencies)))
        groups = None if self.groups is None else self.groups[prefix]
        arrays = self.row_indices[prefix], self.codes[prefix], self.weights[prefix]
        return Sample(*arrays, groups, self.folds[prefix], self.class_frequencies)

    def read_rows(self, rows: Rows) -> Array:
        """Return the row of each entry in `rows`, as an array of shape (entries, d)."""
        order = self.row_indices.argsort()
        X = np.empty((len(self), rows.shape[1]))
        for span, chunk in rows.take_rows(self.row_indices[order]).read_chunks():
            X[order[span]] = chunk
        return X

    def compute_relative_weights(self) -> Array:
        """Return `weights` with a mean of 1, and with the class totals in the ratio of `class_frequencies`."""
        return len(self) * reweight_classes(self.weights, self.codes, self.class_frequencies)

    def find_scored_entries(self) -> Array:
        """Return the indices of the entries whose class is in their training fold, together with another class."""
        is_scored = np.zeros(len(self), bool)
        for fold in range(self.folds.max() + 1):
            is_held_out = self.folds == fold
            class_sizes = np.bincount(self.codes, ~is_held_out)
            if np.count_nonzero(class_sizes) > 1 and class_sizes.max() > 1:
                is_scored |= is_held_out & (class_sizes[self.codes] > 0)
        return is_scored.nonzero()[0]
