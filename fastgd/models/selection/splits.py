"""Cross-validation splits that respect duplicate rows and groups.

A unit is a set of rows that is held out together: a group, or else a row with all of its duplicates. Equal rows of
discrete features are independent draws and not duplicates, so each draw is a unit. Equal rows of one class are first
merged into one weight, so the splits depend neither on the row order nor on the choice between weights and duplicates.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.selection.hashing import RowKeys, compute_row_keys, hash_row_halves, hash_rows
from fastgd.validation.groups import encode_groups
from fastgd.validation.labels import compute_sample_counts, split_by_class
from fastgd.validation.rows import Rows, to_rows

DEFAULT_FOLD_COUNT = 5
_MIN_EXPECTED_COLLISIONS = 0.25  # among the distinct rows, for equal rows to be independent draws
_SMALL_TABLE_ROWS = 32  # distinct rows; so few need not share values to be discrete
_MIN_ROWS_FOR_GCD = 8  # distinct rows in a class; the counts of fewer may have a common divisor by chance
_MAX_DRAWS = 1 << 14  # above this, independent draws are held out in batches, so large weights cost no memory


class Fold(NamedTuple):
    """Train and test row indices with positive weights. A discrete row's weight can be split between the two sets."""

    train_indices: Array
    train_weights: Array
    test_indices: Array
    test_weights: Array


@dataclass(frozen=True, eq=False)
class HoldoutUnits:
    """The training data as entries in a canonical order: by class, and then by value. Arrays are (entries,).

    An entry is a distinct row with the total weight of its copies, or one independent draw of a discrete row.
    """

    row_indices: Array  # indices into the table; the draws of one row are adjacent
    codes: Array
    weights: Array
    unit_indices: Array  # the unit of each entry, from 0; without groups, each entry is a unit
    column_bounds: tuple[Array, Array]  # the minimum and the maximum of each column, of shape (d,)

    @functools.cached_property
    def unit_count(self) -> int:
        """The number of units."""
        return int(self.unit_indices.max(initial=-1)) + 1

    @functools.cached_property
    def _class_sizes(self) -> Array:
        """The (K,) number of entries of each class."""
        return np.bincount(self.codes)

    def count_by_class(self) -> Array:
        """Return the (K,) number of units that contain a row of each class."""
        if self.unit_count == len(self.unit_indices):
            return self._class_sizes.copy()
        return np.bincount(
            np.unique(self.codes.astype(np.int64) * self.unit_count + self.unit_indices) // self.unit_count
        )

    def assign_folds(self, fold_count: int, seed: int = 0) -> Array:
        """Return each entry's stratified, shuffled test fold in `range(fold_count)`, or -1 if it is never held out.

        A unit is never held out if it is the only unit of all its classes, because none of its rows could be scored.
        """
        class_unit_counts = self.count_by_class()
        class_ranks = _narrow_integers(class_unit_counts.argsort(kind="stable").argsort())
        is_testable = (class_unit_counts > 1).take(self.codes)
        strata = class_ranks.take(self.codes)
        if self.unit_count == len(self.unit_indices):  # each entry is a unit, with the same index
            return _assign_stratified_folds(is_testable, [strata], fold_count, seed)

        # A group is stratified by its rarest class, which is the most likely to be absent from a training set.
        unit_strata = np.full(self.unit_count, class_ranks.max())
        np.minimum.at(unit_strata, self.unit_indices, strata)
        entry_counts = np.bincount(self.unit_indices)
        sort_keys = [_narrow_integers(entry_counts.max() - entry_counts), unit_strata]
        is_testable_unit = np.bincount(self.unit_indices, is_testable) > 0
        return _assign_stratified_folds(is_testable_unit, sort_keys, fold_count, seed)[self.unit_indices]

    def make_stratified_folds(self, fold_count: int, seed: int = 0) -> list[Fold]:
        """Return up to `fold_count` stratified folds, shuffled with `seed`, or none if no class has two units."""
        return [self.make_fold(*test_set) for test_set in self.iterate_test_sets(fold_count, seed)]

    def iterate_test_sets(self, fold_count: int, seed: int = 0) -> Iterator[tuple[Array, Array]]:
        """Yield, for each stratified fold, the mask of its held-out entries and the indices of those that it tests.

        A class that is held out completely is not tested.
        """
        if fold_count < 2:
            raise ValueError(f"cv must be at least 2. Got cv={fold_count}.")
        if not self.unit_count:
            return
        assigned = self.assign_folds(fold_count, seed)
        for index in range(assigned.max() + 1):
            held_out = assigned == index
            entries = np.flatnonzero(held_out)
            codes = self.codes[entries]
            is_trained = np.bincount(codes, minlength=len(self._class_sizes)) < self._class_sizes
            if (test_entries := entries[is_trained.take(codes)]).size:
                yield held_out, test_entries

    def sample_folds(self, sample_size: float, seed: int = 0) -> list[Fold]:
        """Return folds that train on every class, and together test a stratified sample of about `sample_size` entries.

        Each fold holds out at most about `1 / DEFAULT_FOLD_COUNT` of the units. Draws of one row are not merged in the
        test sets, so that each can be left out separately. The list is empty if no class has two units.
        """
        class_unit_counts = self.count_by_class()
        class_entries = split_by_class(self.codes, len(class_unit_counts))
        testable = [entries for entries, count in zip(class_entries, class_unit_counts, strict=True) if count > 1]
        if not testable:
            return []
        sample = _sample_entries(testable, sample_size, seed)
        if self.unit_count < len(self.unit_indices):
            assigned = self.assign_folds(DEFAULT_FOLD_COUNT, seed)
        else:  # a small sample of independent units needs fewer folds, and so fewer fits
            assigned = np.full(len(self.unit_indices), -1)
            assigned[sample] = np.arange(len(sample)) % -(-DEFAULT_FOLD_COUNT * len(sample) // len(self.unit_indices))

        folds = []
        for index in range(assigned.max() + 1):
            held_out = assigned == index
            held_out &= np.bincount(self.codes, ~held_out)[self.codes] > 0
            if (test := sample[held_out[sample]]).size:
                folds.append(Fold(*self.merge_entries(~held_out), self.row_indices[test], self.weights[test]))
        return folds

    def make_fold(self, held_out: Array, test_entries: Array) -> Fold:
        """Return the fold that trains on the entries outside the mask `held_out`, and tests `test_entries`."""
        return Fold(*self.merge_entries(~held_out), *self.merge_entries(test_entries))

    def merge_entries(self, selected: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return the unique row indices of the `selected` entries, and the total weight of each of those rows."""
        rows = self.row_indices[selected]
        starts = np.flatnonzero(np.diff(rows, prepend=-1) != 0)
        if len(starts) == len(rows):
            return rows.copy(), self.weights[selected].copy()
        return rows[starts], np.add.reduceat(self.weights[selected], starts)


def find_holdout_units(
    X: Rows | Array, codes: Array | None = None, weights: Array | None = None, groups: Array | None = None
) -> HoldoutUnits:
    """Partition the rows of `X` into units: the sets of rows that are held out together.

    Parameters
    ----------
    X : Rows or array of shape (n, d)
        May hold NaN.
    codes : array of shape (n,), optional
        Class indices. By default all rows are of one class.
    weights : array of shape (n,), optional
        Rows of zero weight are in no unit.
    groups : array of shape (n,), optional
        Labels from `check_groups`.

    Returns
    -------
    HoldoutUnits
    """
    table = to_rows(X)
    codes = np.zeros(len(table), np.int32) if codes is None else codes
    weights = np.ones(len(table)) if weights is None else weights
    group_codes = None if groups is None else encode_groups(groups)
    keys = compute_row_keys(table, codes, weights)

    rows, is_first = _sort_rows(table, keys, codes, weights != 0, group_codes)
    totals = weights[rows]
    sample_counts = compute_sample_counts(totals)
    if not is_first.all():
        starts = np.flatnonzero(is_first)
        rows = rows[starts]
        totals = np.add.reduceat(totals, starts)
        sample_counts = np.add.reduceat(sample_counts, starts)
    if group_codes is not None:
        # Groups are numbered by their first entries, so that the type and the order of their labels cannot matter.
        _, first_entries, inverse = np.unique(group_codes[rows], return_index=True, return_inverse=True)
        return HoldoutUnits(rows, codes[rows], totals, first_entries.argsort().argsort()[inverse], keys.bounds)

    if (sample_counts > 1).any():
        half_hashes = hash_row_halves(table, keys.column_ranks)[rows]
        draw_counts = _count_independent_draws(half_hashes, codes[rows], sample_counts)
        rows = rows.repeat(draw_counts)
        totals = _divide_weights(totals, sample_counts, draw_counts)
    return HoldoutUnits(rows, codes[rows], totals, np.arange(len(rows)), keys.bounds)


def make_folds(
    data: TrainingData, cv: Any, groups: Array | None = None, units: HoldoutUnits | None = None
) -> list[Fold]:
    """Return the folds of `data` for `cv`, which is a fold count, a splitter, or an iterable of splits.

    Only an integer `cv` keeps holdout units together; other splits are used as given. No fold has an empty test set or
    tests a class that is absent from its training set, so the list is empty if no row can be scored. Pass `units` to
    avoid recomputing them.
    """
    if isinstance(cv, Integral):
        return (units or find_holdout_units(data.table, data.codes, data.weights, groups)).make_stratified_folds(
            int(cv)
        )

    from sklearn.model_selection import check_cv

    indices = np.arange(len(data.codes))
    weights = np.ones(len(indices)) if data.weights is None else data.weights
    splits = list(check_cv(cv).split(indices[:, None], data.classes[data.codes], groups))
    if not splits:
        raise ValueError(f"cv={cv!r} yielded no splits. A generator may be exhausted: pass a list.")
    folds = []
    for train_selector, test_selector in splits:
        train = indices[train_selector]
        train = train[weights[train] > 0]
        test = indices[test_selector]
        test = test[(weights[test] > 0) & np.isin(data.codes[test], data.codes[train])]
        if test.size:
            folds.append(Fold(train, weights[train], test, weights[test]))
    return folds


def _assign_stratified_folds(is_testable: Array, sort_keys: list[Array], fold_count: int, seed: int) -> Array:
    """Return a fold for each unit, or -1 outside `is_testable`: round-robin in `np.lexsort` order with random ties."""
    order = np.flatnonzero(is_testable)
    np.random.default_rng(seed).shuffle(order)
    order = order[np.lexsort([keys[order] for keys in sort_keys])]
    folds = np.full(len(is_testable), -1, np.int32)
    fold_indices = np.arange(min(fold_count, len(order)), dtype=np.int32)
    folds[order] = np.tile(fold_indices, len(order) // fold_count + 1)[: len(order)]
    return folds


def _sample_entries(class_entries: list[Array], sample_size: float, seed: int) -> Array:
    """Return a stratified sample of about `sample_size` indices from `class_entries`, oversampling rare classes."""
    rng = np.random.default_rng(seed)
    fraction = sample_size / sum(map(len, class_entries))
    min_size = sample_size / (4 * len(class_entries))
    samples = []
    for entries in class_entries:
        size = max(fraction * len(entries), min(min_size, len(entries) / 2)) + rng.random()
        samples.append(rng.permutation(entries)[: int(size)])
    return np.concatenate(samples)


def _sort_rows(
    table: Rows, keys: RowKeys, codes: Array, is_used: Array, group_codes: Array | None
) -> tuple[Array, Array]:
    """Return the indices of the rows in the mask `is_used`, sorted by class, projection, hash and group.

    Also return the mask of the indices whose row, class or group differs from the previous one.
    """
    order, tie_positions = _sort_by_packed_keys(codes, keys.projections, is_used)
    is_first = np.ones(len(order), bool)
    if tie_positions.size:  # equal rows have equal projections, so only these need a hash
        tied_rows = np.sort(order[tie_positions])
        hashes = hash_rows(table.take_rows(tied_rows), keys.column_ranks)
        hashes_and_groups = [hashes] if group_codes is None else [group_codes[tied_rows], hashes]
        tied_codes = _narrow_integers(codes[tied_rows])
        tie_order = np.lexsort([*hashes_and_groups, keys.projections[tied_rows], tied_codes])
        order[tie_positions] = tied_rows[tie_order]
        differences = [np.diff(values[tie_order]) != 0 for values in (*hashes_and_groups, tied_codes)]
        is_first[tie_positions[1:]] = np.any(differences, axis=0)
    return order, is_first


def _sort_by_packed_keys(codes: Array, projections: Array, is_used: Array) -> tuple[Array, Array]:
    """Return the indices of the mask `is_used`, sorted by `codes` and the leading bits of non-negative `projections`.

    Also return the positions of the ties in that order. `np.sort` is several times as fast as `np.argsort`, so each
    uint64 key packs the code, the projection's bits (which order as the floats do) and the index.
    """
    code_bit_count = int(codes.max(initial=1)).bit_length()
    index_bit_count = len(codes).bit_length()
    keys = projections.view(np.uint64) >> (code_bit_count + index_bit_count)
    keys |= np.left_shift(codes, 64 - code_bit_count - index_bit_count, dtype=np.uint64, casting="unsafe")
    keys <<= index_bit_count
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys = keys[is_used]
    keys.sort()
    order = (keys & ((1 << index_bit_count) - 1)).view(np.int64)

    keys >>= index_bit_count
    equals_next = keys[:-1] == keys[1:]
    is_tied = np.zeros(len(keys), bool)
    is_tied[:-1] = equals_next
    is_tied[1:] |= equals_next
    return order, np.flatnonzero(is_tied)


def _narrow_integers(values: Array) -> Array:
    """Return the non-negative `values` in the smallest unsigned dtype, because NumPy radix-sorts up to 16 bits."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _count_independent_draws(half_hashes: Array, codes: Array, sample_counts: Array) -> Array:
    """Return the number of holdout units for each distinct row, at most its `sample_counts`. `codes` is sorted."""
    counts = np.minimum(sample_counts, 2**53).astype(np.int64)
    # A divisor of all the counts in a class shows that the class was replicated as a whole.
    _, starts, class_sizes = np.unique(codes, return_index=True, return_counts=True)
    replication = np.where(class_sizes >= _MIN_ROWS_FOR_GCD, np.gcd.reduceat(counts, starts), 1)
    counts //= replication.repeat(class_sizes)
    if class_sizes.max() > 1:  # otherwise the class determines every feature, and so all of them are discrete
        counts[_estimate_collisions(half_hashes, counts) < _MIN_EXPECTED_COLLISIONS] = 1
    batch_size = max(1.0, (counts - 1).sum(dtype=np.float64) / _MAX_DRAWS)
    return np.ceil(counts / batch_size).astype(np.int64)


def _divide_weights(totals: Array, sample_counts: Array, draw_counts: Array) -> Array:
    """Split each weight `totals[i]` into `draw_counts[i]` parts, and return the concatenated parts.

    Integer weights are split into integers, since a fractional weight counts as one sample.
    """
    row_indices = np.arange(len(totals)).repeat(draw_counts)
    positions = np.arange(len(row_indices)) - (draw_counts.cumsum() - draw_counts)[row_indices]
    quotients, remainders = np.divmod(sample_counts, draw_counts)
    return (quotients[row_indices] + (positions < remainders[row_indices])) * (totals / sample_counts)[row_indices]


def _estimate_collisions(half_hashes: Array, counts: Array) -> Array:
    """Return the expected number of chance occurrences of each distinct row in `len(counts)` independent draws.

    A row's probability is estimated as the product of the frequencies of its two `half_hashes`. Halves, unlike single
    columns, capture most of the correlation between columns. With more than `_SMALL_TABLE_ROWS` rows, a unique half
    hash indicates a continuous column, and has probability zero.
    """
    distinct_count = len(counts)
    collisions = np.full(distinct_count, float(distinct_count))
    for hashes in half_hashes.T:
        _, inverse, occurrences = np.unique(hashes, return_inverse=True, return_counts=True)
        frequencies = np.bincount(inverse, counts) / counts.sum(dtype=np.float64)
        if distinct_count > _SMALL_TABLE_ROWS:
            frequencies[occurrences == 1] = 0
        collisions *= frequencies[inverse]
    return collisions
