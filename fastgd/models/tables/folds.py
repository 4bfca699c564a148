"""The folds of the cross-fitted target encodings."""

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.selection.hashing import hash_rows
from fastgd.models.selection.splits import HoldoutUnits
from fastgd.models.tables.categorical_features import FOLD_COUNT
from fastgd.validation.groups import encode_groups
from fastgd.validation.rows import to_rows

_MIN_MEAN_OCCURRENCE_COUNT = 4  # of a distinct row; a bootstrap has 1.6, and oversampling leaves one class at 1


def assign_row_folds(data: TrainingData, units: HoldoutUnits, groups: Array | None, splits_equal_rows: bool) -> Array:
    """Return the (n,) fold of each row. A holdout unit's rows share their fold, unless `splits_equal_rows` is True."""
    keys = _hash_labeled_rows(data)
    if groups is not None:
        keys += encode_groups(groups).astype(np.uint64) << np.uint64(32)
    row_order = keys.argsort(kind="stable")
    sorted_keys = keys[row_order]
    occurrences = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    folds = np.empty(len(keys), np.int64)
    if splits_equal_rows:
        folds[row_order] = (sorted_keys % FOLD_COUNT).astype(np.int64) + occurrences
        return folds % FOLD_COUNT

    # Equal rows have one entry in `units` if they are duplicates, and several if they are independent draws.
    entry_keys = keys[units.row_indices]
    entry_order = entry_keys.argsort(kind="stable")
    first_entries = entry_keys[entry_order].searchsorted(sorted_keys)
    entry_counts = entry_keys[entry_order].searchsorted(sorted_keys, "right") - first_entries
    entries = first_entries + occurrences % entry_counts.clip(1)  # a row of zero weight has no entry
    folds[row_order] = units.assign_folds(FOLD_COUNT)[entry_order].take(entries, mode="clip")
    return folds % FOLD_COUNT


def has_category_draws(data: TrainingData, units: HoldoutUnits, high_cardinality_columns: list[int]) -> bool:
    """Return whether equal rows are independent draws of a category, even if `units` treats them as duplicates.

    That is so if one column varies. It is also so if rows recur often in every class, and differ mainly in the
    `high_cardinality_columns`, as with a city and its state.
    """
    minima, maxima = units.column_bounds
    if np.count_nonzero(minima < maxima) == 1:
        return True
    if not high_cardinality_columns:
        return False
    _, row_indices, counts = np.unique(_hash_labeled_rows(data), return_index=True, return_counts=True)
    if counts.mean() < _MIN_MEAN_OCCURRENCE_COUNT:
        return False
    order = row_indices.argsort()
    counts = counts[order] // np.gcd.reduce(counts)  # a common divisor shows that the table was replicated
    codes = data.codes[row_indices[order]]
    rows = np.array(data.table.take_rows(row_indices[order]).read(0, len(order)))
    is_unknown = np.isnan(rows[:, high_cardinality_columns]).all(axis=1)  # such rows differed before the encoding
    distinct_counts = np.bincount(codes, np.where(is_unknown, counts, 1))
    if (np.bincount(codes, counts) < _MIN_MEAN_OCCURRENCE_COUNT * distinct_counts).any():
        return False
    rows[:, high_cardinality_columns] = 0
    return 2 * len(np.unique(hash_rows(to_rows(rows)))) <= len(rows)


def _hash_labeled_rows(data: TrainingData) -> Array:
    return hash_rows(data.table) + data.codes.astype(np.uint64)
