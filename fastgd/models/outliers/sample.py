"""A bounded sample of the training rows: the distinct rows with the smallest content hashes.

That choice depends neither on the row order nor on the division into batches, and it keeps all the copies of a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.fitting.moments.rounding import MIN_SCALED_WEIGHT
from fastgd.models.selection.hashing import hash_rows
from fastgd.validation.groups import encode_groups
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.rows import Rows, to_rows

_MAX_HASH = 2**64 - 1
_MIN_CAPACITY = 5000
_MAX_CAPACITY = 500_000
_TAIL_ROW_COUNT = 50  # expected above the threshold; the false-alarm rate then has a relative standard error of 14%
_ROWS_PER_FEATURE = 8  # with more rows than this, the closed form for held-out distances needs no refits
_MIN_POSITION_ROWS_PER_FEATURE = 3  # no covariance of this many rows is repaired
_MAX_ELEMENT_COUNT = 1 << 24  # in the sample of a `PerPosition` model, unless that would leave too few rows
_MAX_PART_COUNT = 256
_DEVICE_OVERSAMPLING = 4  # times the capacity: the most rows that are copied from a GPU
_MIN_RELATIVE_WEIGHT = 1e-3  # to the heaviest row; after decay, a lighter row gives way to new ones in a full sample
_WEIGHT_TOLERANCE = 1e-9  # relative; a smaller remainder of a weight is rounding error
_MAX_WEIGHT_FRACTION = 0.002  # of an incomplete sample, for one row


def compute_capacity(contamination: float, feature_count: int) -> int:
    """Return the maximum number of distinct rows in a sample for `contamination` and `feature_count`."""
    tail_capacity = min(math.ceil(_TAIL_ROW_COUNT / contamination), _MAX_CAPACITY)
    return max(_MIN_CAPACITY, tail_capacity, _ROWS_PER_FEATURE * feature_count)


def compute_position_capacity(contamination: float, feature_count: int, element_count: int) -> int:
    """Return the sample capacity, in rows, for rows of `element_count` elements with `feature_count` per position."""
    min_capacity = max(_MIN_POSITION_ROWS_PER_FEATURE * feature_count, math.ceil(2 / contamination))
    return min(compute_capacity(contamination, feature_count), max(_MAX_ELEMENT_COUNT // element_count, min_capacity))


class SampledRows(NamedTuple):
    """Sampled rows, with `weights` and `sample_counts` summed over duplicates. Each array has one entry per row."""

    X: Array
    hashes: Array
    weights: Array
    sample_counts: Array
    support: Array  # False for a row that a robust fit excluded

    def select_rows(self, mask: Array) -> SampledRows:
        """Return the rows of the boolean `mask`."""
        return self if mask.all() else SampledRows(*(values[mask] for values in self))


@dataclass(frozen=True, eq=False)
class RowSample:
    """An immutable sample. A stream's parts are merged in bulk, so that a small batch does not copy every row."""

    parts: tuple[SampledRows, ...]
    capacity: int
    total_weight: float  # of all rows, including those outside the sample
    total_count: float
    max_hash: int = _MAX_HASH  # rows with larger hashes were dropped
    groups: Array | None = None

    @classmethod
    def from_table(cls, table: Data, weights: Array | None, capacity: int, support: Array | None = None) -> Self:
        """Return a sample of up to `capacity` distinct rows, copied from `table` in host or GPU memory."""
        if not isinstance(table, Rows):
            return cls._from_device(table, weights, capacity)
        hashes = hash_rows(table)
        candidates = _find_candidate_indices(hashes, weights, capacity)
        candidate_weights = np.ones(len(candidates)) if weights is None else weights[candidates]
        candidate_support = np.ones(len(candidates), bool) if support is None else support[candidates]
        rows = SampledRows(
            candidates,
            hashes[candidates],
            candidate_weights,
            compute_sample_counts(candidate_weights),
            candidate_support,
        )
        rows, max_hash = _merge_duplicate_rows(rows, capacity)
        X = table.take_rows(rows.X).read(0, len(rows.X)) if rows.X.size else np.empty((0, table.shape[1]), table.dtype)
        return cls((rows._replace(X=X),), capacity, *_sum_weights(weights, len(table)), max_hash)

    @classmethod
    def from_groups(cls, table: Rows, weights: Array | None, groups: Array, support: Array | None) -> Self:
        """Return a sample of all rows of `table` with positive `weights`, since `groups` are held out whole."""
        totals = _sum_weights(weights, len(table))
        indices = np.arange(len(table)) if weights is None else np.flatnonzero(weights)
        if len(np.unique(encode_groups(groups[indices]))) < 2:
            raise ValueError("groups needs at least 2 distinct values with positive weight. Got only one group.")
        table = table if len(indices) == len(table) else table.take_rows(indices)
        weights = np.ones(len(table)) if weights is None else weights[indices]
        support = np.ones(len(table), bool) if support is None else support[indices]
        rows = SampledRows(
            table.read(0, len(table)), hash_rows(table), weights, compute_sample_counts(weights), support
        )
        return cls((rows,), len(table), *totals, groups=groups[indices])

    @classmethod
    def _from_device(cls, table: Data, weights: Array | None, capacity: int) -> Self:
        """Sample the GPU array `table`, copying at most `_DEVICE_OVERSAMPLING * capacity` rows to the host to hash."""
        indices = np.arange(len(table)) if weights is None else np.flatnonzero(weights)
        if len(indices) <= _DEVICE_OVERSAMPLING * capacity and (not indices.size or len(indices) == len(table)):
            return cls.from_table(dispatch.to_host_rows(table), weights, capacity)
        size = min(len(indices), _DEVICE_OVERSAMPLING * capacity)
        sampled_indices = np.sort(np.random.default_rng(0).choice(indices, size, replace=False))
        sample = cls.from_table(
            dispatch.to_host_rows(table[sampled_indices]),
            None if weights is None else weights[sampled_indices],
            capacity,
        )
        total_weight, total_count = _sum_weights(weights, len(table))
        max_hash = sample.max_hash if size == len(indices) else min(sample.max_hash, _MAX_HASH - 1)
        return replace(sample, total_weight=total_weight, total_count=total_count, max_hash=max_hash)

    @classmethod
    def from_samples(cls, samples: Sequence[RowSample]) -> RowSample:
        """Return the sample of all the rows that `samples` represent, with the capacity of the last one."""
        merged = cls(
            tuple(part for sample in samples for part in sample.parts),
            samples[-1].capacity,
            sum(sample.total_weight for sample in samples),
            sum(sample.total_count for sample in samples),
            min(sample.max_hash for sample in samples),
        )
        row_count = sum(len(part.X) for part in merged.parts)
        return (
            merged.compact_parts() if len(merged.parts) > _MAX_PART_COUNT or row_count > 2 * merged.capacity else merged
        )

    def compact_parts(self) -> RowSample:
        """Return the sample with `parts` merged into one part of at most `capacity` distinct rows."""
        if len(self.parts) == 1:
            return self
        rows = SampledRows(*map(np.concatenate, zip(*self.parts, strict=True)))
        rows, max_hash = _merge_duplicate_rows(rows, self.capacity, self.max_hash)
        return replace(self, parts=(rows,), max_hash=max_hash)

    def scale_weights(self, decay: float) -> RowSample:
        """Return the sample with every weight multiplied by `decay`, and without the rows that have become negligible.

        The hashes select rows of any age, so a long stream's sample would otherwise have few of the recent rows.
        """
        sample = self.compact_parts()
        rows = sample.rows._replace(weights=decay * sample.rows.weights)
        row_weights = rows.weights / rows.sample_counts
        is_full = not sample.is_complete
        min_weight = max(is_full * _MIN_RELATIVE_WEIGHT * row_weights.max(initial=0), MIN_SCALED_WEIGHT)
        rows = rows.select_rows(row_weights >= min_weight)
        max_hash = sample.max_hash
        if is_full and len(rows.X) < len(row_weights):
            max_hash = min(max_hash * self.capacity // max(len(rows.X), 1), _MAX_HASH - 1)
        return replace(self, parts=(rows,), total_weight=decay * self.total_weight, max_hash=max_hash)

    def remove_rows(self, removed: RowSample, weight: float, count: float, is_partial: bool) -> RowSample | None:
        """Return the sample without the rows of `removed`, or None if it would be empty.

        `weight` and `count` are the totals of all remaining rows. With `is_partial`, it represents only some of them.
        """
        sample = self.compact_parts()
        rows = sample.rows
        removed_rows = removed.compact_parts().rows
        _, indices, removed_indices = np.intersect1d(rows.hashes, removed_rows.hashes, True, return_indices=True)
        weights = rows.weights.copy()
        weights[indices] -= removed_rows.weights[removed_indices]
        counts = rows.sample_counts.copy()
        counts[indices] = np.maximum(counts[indices] - removed_rows.sample_counts[removed_indices], 1)
        rest = rows._replace(weights=weights, sample_counts=counts).select_rows(
            weights > _WEIGHT_TOLERANCE * rows.weights
        )
        if not (len(rest.X) and weight):
            return None
        if is_partial:
            weight = min(weight, self.total_weight * rest.weights.sum() / rows.weights.sum())
            count = min(count, round(self.total_count * rest.sample_counts.sum() / rows.sample_counts.sum()))
        return replace(sample, parts=(rest,), total_weight=weight, total_count=count)

    def count_other_rows(self, weight: float, count: float) -> tuple[float, float]:
        """Return the parts of the totals `weight` and `count` that the sample does not represent, or zeros."""
        has_others = count > self.total_count and weight > (1 + _WEIGHT_TOLERANCE) * self.total_weight
        return (weight - self.total_weight, count - self.total_count) if has_others else (0.0, 0.0)

    @property
    def rows(self) -> SampledRows:
        """The only element of `parts`. Call `compact_parts` first if there may be several."""
        (rows,) = self.parts
        return rows

    @property
    def is_complete(self) -> bool:
        """Whether the sample contains every training row, so that `max_hash` is still `_MAX_HASH`."""
        return self.max_hash == _MAX_HASH

    def has_all_rows(self, row_count: float) -> bool:
        """Return whether the sample is complete, and `total_count` equals the positive `row_count`."""
        return self.is_complete and self.total_count == row_count > 0

    def select_columns(self, columns: Array) -> RowSample:
        """Return a single-part sample restricted to `columns`, in which rows that become equal are merged."""
        X = self.rows.X.take(columns, axis=1)
        rows, _ = _merge_duplicate_rows(self.rows._replace(X=X, hashes=hash_rows(to_rows(X))), len(X))
        return replace(self, parts=(rows,))

    def estimate_weights(self) -> Array:
        """Return the part of `total_weight` that each row represents."""
        weights = self.rows.weights
        if not self.is_complete:
            # A row with very many copies, such as an image's background, represents only itself.
            expected_weight = self.total_weight * self.max_hash / _MAX_HASH
            weights = np.minimum(weights, _MAX_WEIGHT_FRACTION * expected_weight)
        return np.asarray(weights * (self.total_weight / weights.sum()))


def _sum_weights(weights: Array | None, row_count: int) -> tuple[float, float]:
    """Return the sum of `weights` and their total sample count, which are both `row_count` if `weights` is None."""
    if weights is None:
        return float(row_count), float(row_count)
    return float(weights.sum()), float(compute_sample_counts(weights).sum())


def _find_candidate_indices(hashes: Array, weights: Array | None, capacity: int) -> Array:
    """Return the indices of the rows with positive `weights` whose `hashes` are at most a limit.

    The limit is raised until it includes more than `capacity` distinct hashes, or all rows.
    """
    limit = _MAX_HASH * 2 * capacity // len(hashes)
    while True:
        selected = hashes <= min(limit, _MAX_HASH)
        indices = np.flatnonzero(selected if weights is None else selected & (weights > 0))
        if limit >= _MAX_HASH or np.count_nonzero(np.diff(np.sort(hashes[indices]))) >= capacity:
            return indices
        limit *= 8


def _merge_duplicate_rows(rows: SampledRows, capacity: int, max_hash: int = _MAX_HASH) -> tuple[SampledRows, int]:
    """Merge the `rows` with equal hashes, and keep those with the `capacity` smallest hashes up to `max_hash`.

    Return them in their original order, with the updated `max_hash`.
    """
    hashes, first_indices, inverse = np.unique(rows.hashes, return_index=True, return_inverse=True)
    if len(hashes) > capacity:
        max_hash = min(max_hash, int(hashes[capacity - 1]))
    retained = first_indices[hashes <= max_hash].argsort()
    indices = first_indices[retained]
    weights = np.bincount(inverse, rows.weights)[retained]
    sample_counts = np.bincount(inverse, rows.sample_counts)[retained]
    return SampledRows(rows.X[indices], hashes[retained], weights, sample_counts, rows.support[indices]), max_hash
