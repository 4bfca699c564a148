"""Detection of no-data sentinels, such as -9999 or -3.4e38, in training rows. They would dominate a covariance.

Each batch of rows is reduced to `ColumnExtremes`, which can be added. So a stream, a Dask array and a single fit
compare a sentinel with the same values: those of all the rows so far.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.feature_names import ColumnError
from fastgd.validation.rows import ReadColumns

NodataPolicy = Literal["auto"] | None
ReadRows = Callable[[int, int], Array]  # (start, stop) to those rows

MIN_SENTINEL = 999
MIN_SCANNED_MAGNITUDE = MIN_SENTINEL / 2  # smaller values are no evidence for or against any sentinel

_INTEGER_LIMITS = np.array([2.0**bits - offset for bits in (15, 16, 31, 32) for offset in (0, 1, 2)])
_NINES = np.array([10.0**digits - offset for digits in range(3, 10) for offset in (1, 0.1, 0.01, 0.001)])
# -999.25 is the null value of LAS well logs. float32 rounds some of these to a power of ten, which is no sentinel.
_DECIMAL_SENTINELS = np.array([999.25, *_NINES])
_FLOAT32_SENTINELS = _DECIMAL_SENTINELS.astype(np.float32).astype(np.float64)
_KNOWN_SENTINELS = np.unique([*_INTEGER_LIMITS, *_DECIMAL_SENTINELS, *_FLOAT32_SENTINELS[_FLOAT32_SENTINELS % 10 > 0]])

_UNKNOWN_SENTINEL_RATIO = 1e6
_MAX_CHANCE = 1 / 1000  # that the other rows are so much smaller than a real value
_MIN_RANGE_ROW_COUNT = 20  # the minimum and maximum of fewer rows underestimate a column's range
_PROBE_ELEMENT_COUNT = 1 << 17
_PROBE_BLOCK_COUNT = 8
_MIN_PROBE_BLOCK_SIZE = 2


@dataclass(frozen=True, eq=False)
class ColumnExtremes:
    """The sentinel candidates of each column, and the range of its other values.

    Each array has shape (2, d), for the lowest and the highest value. NaN means that there is no such value.
    """

    bounds: Array
    candidates: Array
    candidate_weights: Array  # the total weight of the rows that hold each candidate

    @classmethod
    def from_bounds(cls, lower: Array, upper: Array) -> Self:
        """Return extremes with the (d,) bounds `lower` and `upper`, and no sentinel candidates."""
        bounds = np.array([lower, upper], np.float64)
        return cls(bounds, np.full_like(bounds, np.nan), np.zeros_like(bounds))

    @classmethod
    def from_values(cls, values: Array, weights: Array) -> Self:
        """Return the extremes of (n, d) `values`, ignoring NaN. A candidate needs a positive entry in `weights`."""
        magnitudes = np.abs(values)
        largest = np.fmax.reduce(magnitudes, axis=0, initial=0)
        second_largest = magnitudes.max(axis=0, initial=0, where=magnitudes < largest)
        is_isolated = (largest >= MIN_SENTINEL) & (largest / _UNKNOWN_SENTINEL_RATIO >= second_largest)
        is_candidate = (_is_known_sentinel(magnitudes) | (is_isolated & (magnitudes == largest))) & (weights > 0)
        candidates = _compute_range(values, is_candidate)
        candidate_weights = np.array([((values == candidate) * weights).sum(axis=0) for candidate in candidates])
        return cls(_compute_range(values, ~is_candidate), candidates, candidate_weights)

    def __add__(self, other: ColumnExtremes) -> ColumnExtremes:
        if np.isnan(self.candidates).all() and np.isnan(other.candidates).all():
            lower = np.fmin(self.bounds[0], other.bounds[0])
            upper = np.fmax(self.bounds[1], other.bounds[1])
            return self.from_bounds(lower, upper)
        values = []
        weights = []
        for extremes in (self, other):
            lowest, highest = extremes.candidates
            highest = np.where(highest == lowest, np.nan, highest)  # a single candidate is stored twice
            values += [*extremes.bounds, lowest, highest]
            weights += [*np.zeros_like(extremes.bounds), *extremes.candidate_weights]
        return self.from_values(np.array(values), np.array(weights))

    def scale_weights(self, factor: float) -> ColumnExtremes:
        """Return the extremes of the same rows with every weight multiplied by `factor`."""
        return ColumnExtremes(self.bounds, self.candidates, factor * self.candidate_weights)

    def keep_candidates(self, mask: Array) -> ColumnExtremes:
        """Return the extremes with only the candidates in the (2, d) `mask`."""
        return ColumnExtremes(
            self.bounds, np.where(mask, self.candidates, np.nan), np.where(mask, self.candidate_weights, 0)
        )

    @np.errstate(over="ignore")
    def find_sentinels(self, row_count: float) -> Array:
        """Return a (2, d) mask of the `candidates` that are no-data sentinels, by their magnitude relative to `bounds`.

        The required ratio is larger for a small `row_count`, and `_UNKNOWN_SENTINEL_RATIO` for unconventional values.
        """
        lower, upper = self.bounds
        magnitudes = np.abs(self.candidates)
        ordinary_magnitudes = np.maximum(-lower, upper)
        is_negative = self.candidates < 0

        # Real data is often top-coded at 99999, but hardly ever ends at -9999 or at the limit of an integer type.
        known_ratios = np.where(is_negative | np.isin(magnitudes, _INTEGER_LIMITS), 2, 8)
        # Among few rows, a real value is often several times the others: by ratio r with a chance of about r^(1 - n).
        known_ratios = np.maximum(known_ratios, _MAX_CHANCE ** (-1 / max(row_count - 1, 1)))
        is_known = _is_known_sentinel(magnitudes)
        is_sentinel = magnitudes >= np.where(is_known, known_ratios, _UNKNOWN_SENTINEL_RATIO) * ordinary_magnitudes
        if row_count >= _MIN_RANGE_ROW_COUNT:
            is_far_below = is_negative & (self.candidates <= 2 * lower)
            is_far_above = self.candidates >= np.maximum(2 * ordinary_magnitudes, upper + 8 * (upper - lower))
            is_sentinel |= is_known & (is_far_below | is_far_above)
        return np.asarray(is_sentinel & (upper > lower))  # a column with two distinct values is an indicator


def get_extremes(extremes: ColumnExtremes | None, magnitudes: Array) -> ColumnExtremes:
    """Return `extremes`, or if it is None, extremes with the bounds -`magnitudes` and `magnitudes`."""
    return ColumnExtremes.from_bounds(-magnitudes, magnitudes) if extremes is None else extremes


def measure_extremes(
    read_rows: ReadRows, read_columns: ReadColumns, row_count: int, weights: Array | None, magnitudes: Array
) -> ColumnExtremes | None:
    """Return the extremes of the rows with positive `weights`, or None if all `magnitudes` < `MIN_SCANNED_MAGNITUDE`.

    A row sample excludes most columns, and `scan_extremes` reads the others in full. A sentinel that is neither in
    the sample nor its column's maximum absolute value is undetected: it is too rare and too small to bias the model.
    """
    if not magnitudes.max() >= MIN_SCANNED_MAGNITUDE:
        return None
    probe = _read_row_sample(read_rows, row_count, weights, len(magnitudes))
    lower = np.fmin.reduce(probe, axis=0, initial=np.nan)
    extremes = ColumnExtremes.from_bounds(lower, magnitudes)

    first_rows = np.abs(probe[:16])
    has_near_value = ((first_rows < magnitudes) & (first_rows > magnitudes / _UNKNOWN_SENTINEL_RATIO)).any(axis=0)
    is_suspect = _is_known_sentinel(magnitudes) | _is_known_sentinel(-lower) | ~has_near_value
    if (columns := (is_suspect & (magnitudes >= MIN_SENTINEL)).nonzero()[0]).size:
        scanned = scan_extremes(read_columns, columns, row_count, weights)
        extremes.bounds[:, columns] = scanned.bounds
        extremes.candidates[:, columns] = scanned.candidates
        extremes.candidate_weights[:, columns] = scanned.candidate_weights
    return extremes


def scan_extremes(read_columns: ReadColumns, columns: Array, row_count: int, weights: Array | None) -> ColumnExtremes:
    """Return the exact extremes of `columns`, over all rows of positive weight."""
    chunk_extremes = []
    start = 0
    for chunk in read_columns(columns, row_count):
        chunk_weights = np.ones(len(chunk)) if weights is None else weights[start : start + len(chunk)]
        start += len(chunk)
        is_used = chunk_weights > 0
        values = np.asfortranarray(chunk[is_used], np.float64)  # NumPy reduces contiguous columns fastest
        chunk_extremes.append(ColumnExtremes.from_values(values, chunk_weights[is_used, None]))
    return functools.reduce(operator.add, chunk_extremes)


def check_extremes(extremes: ColumnExtremes | None, row_count: float, means: Array, class_weights: Array) -> None:
    """Raise ColumnError if `extremes` has a no-data sentinel that occurs in a class together with other values.

    `means` is (K, d), and `class_weights` broadcasts to it. A class that contains only the sentinel is accepted as an
    intentional no-data class, since its covariance is not inflated.
    """
    if extremes is None or np.isnan(extremes.candidates).all():
        return
    for column, side in np.argwhere(extremes.find_sentinels(row_count).T).tolist():
        value = extremes.candidates[side, column]
        is_constant_class = np.isclose(means[:, column], value, rtol=1e-12, atol=0)
        constant_weight = np.broadcast_to(class_weights, means.shape)[is_constant_class, column].sum()
        if not np.isclose(constant_weight, extremes.candidate_weights[side, column], rtol=1e-10, atol=0):
            lower, upper = extremes.bounds[:, column]
            raise ColumnError(
                f"The training rows contain {value:.9g} in column {{column}}, whose other values lie between "
                f"{lower:.4g} and {upper:.4g}. It looks like a no-data value, which would dominate the covariance. "
                "Remove those rows, or set nodata=None on the estimator if the value is real.",
                column,
            )


def _read_row_sample(read_rows: ReadRows, row_count: int, weights: Array | None, feature_count: int) -> Array:
    """Return a float64 sample of about `_PROBE_ELEMENT_COUNT` elements, from evenly spaced blocks of rows.

    A smaller table is read in full. Rows where `weights` is 0 are excluded.
    """
    block_size = max(_PROBE_ELEMENT_COUNT // (_PROBE_BLOCK_COUNT * feature_count), _MIN_PROBE_BLOCK_SIZE)
    if row_count <= _PROBE_BLOCK_COUNT * block_size:
        block_size = row_count
        starts = [0]
    else:
        starts = np.linspace(0, row_count - block_size, _PROBE_BLOCK_COUNT, dtype=np.int64).tolist()
    blocks = []
    for start in starts:
        block = read_rows(start, start + block_size)
        blocks.append(block if weights is None else block[weights[start : start + block_size] > 0])
    return np.concatenate(blocks, dtype=np.float64)


def _is_known_sentinel(magnitudes: Array) -> Array:
    return np.asarray(_KNOWN_SENTINELS.take(_KNOWN_SENTINELS.searchsorted(magnitudes), mode="clip") == magnitudes)


def _compute_range(values: Array, mask: Array) -> Array:
    """Return the (2, d) minimum and maximum of the values that `mask` selects, ignoring NaN."""
    return np.array([reducer.reduce(values, axis=0, initial=np.nan, where=mask) for reducer in (np.fmin, np.fmax)])
