"""Detection of gross outliers, such as 1e12 among values near 1, which would dominate their column's variance.

A value is extreme if a gap of `_GAP_RATIO` separates its deviation from the smaller ones. A fixed distance threshold
would also flag heavy tails, which have large deviations but no such gap.
"""

import numpy as np

from fastgd.arrays import Array
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.models.selection.splits import HoldoutUnits

_GAP_RATIO = 30  # between the deviation of an extreme value from its column's median and the next smaller deviation
_ROW_GAP_RATIO = 4  # a smaller gap suffices if one row has it in many columns
_ROW_GAP_COLUMN_FRACTION = 0.25
_MIN_ROW_GAP_COLUMNS = 3
_MIN_ROWS = 20  # distinct rows; fewer can leave such a gap by chance
_ROWS_PER_EXTREME = 50
_MAX_EXTREMES = 10  # distinct rows in a column; more are a subpopulation
_MAX_CLASS_FRACTION = 1 / 3  # of a class's weight; with more, the class itself is remote
_SAMPLE_ROWS = 256


def find_extreme_rows(X: Array, codes: Array, weights: Array, units: HoldoutUnits) -> Array:
    """Return the (n,) mask of the rows of `X` that have positive `weights` and contain a gross outlier."""
    extreme = np.zeros(len(X), bool)
    distinct_rows, _ = units.merge_entries()
    if len(distinct_rows) < _MIN_ROWS:
        return extreme
    max_extremes = int(np.clip(len(distinct_rows) // _ROWS_PER_EXTREME, 1, _MAX_EXTREMES))

    # A sample gives a lower bound on each column's limit, so that ordinary columns need no sorting.
    sample = X[distinct_rows[:: max(1, len(distinct_rows) // _SAMPLE_ROWS)]].astype(np.float64)
    medians = np.median(sample, axis=0)
    scales = np.partition(np.abs(sample - medians), -max_extremes - 1, axis=0)[-max_extremes - 1]
    if not scales.any():
        return extreme
    # A sparse column has no scale of its own, and its rare values are gross only in comparison with all other columns.
    scales[scales == 0] = scales.max()
    minima, maxima = units.column_bounds
    max_deviations = np.maximum(maxima - medians, medians - minima)

    def count_gaps(ratio: float, columns: Array) -> Array:
        """Return, for each row of `X`, the number of `columns` in which its deviation is above a gap of `ratio`."""
        gap_counts = np.zeros(len(X), np.int64)
        for span in iterate_chunks(len(columns), len(X), ChunkBudget.L3_CACHE):
            chunk = columns[span]
            deviations = np.abs(X[:, chunk] - medians[chunk])
            limits = _find_gap_thresholds(deviations[distinct_rows], scales[chunk], max_extremes, ratio)
            gap_counts += (deviations >= limits).sum(axis=1)
        return gap_counts

    min_row_gap_columns = max(_MIN_ROW_GAP_COLUMNS, _ROW_GAP_COLUMN_FRACTION * X.shape[1])
    for ratio, min_columns in ((_GAP_RATIO, 1), (_ROW_GAP_RATIO, min_row_gap_columns)):
        candidate_columns = np.flatnonzero(max_deviations / ratio > scales)
        if len(candidate_columns) >= min_columns:
            extreme |= count_gaps(ratio, candidate_columns) >= min_columns
    if not extreme.any():
        return extreme
    fractions = np.bincount(codes, weights * extreme) / np.bincount(codes, weights)
    return extreme & (weights > 0) & (fractions <= _MAX_CLASS_FRACTION)[codes]


def _find_gap_thresholds(deviations: Array, scales: Array, max_extremes: int, ratio: float) -> Array:
    """Return, for each column of `deviations`, the smallest value above a gap of `ratio`, or infinity if none.

    Only the `max_extremes` largest values are candidates.
    """
    largest = np.sort(np.partition(deviations, -max_extremes - 1, axis=0)[-max_extremes - 1 :], axis=0)
    above_gap = largest[1:] / ratio > np.maximum(largest[:-1], scales)
    return np.min(largest[1:], axis=0, initial=np.inf, where=above_gap)
