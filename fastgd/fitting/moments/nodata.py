"""No-data checks for rows that have no moments yet: rows with NaN, and rows that a detector must exclude."""

from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.nodata import MIN_SENTINEL, ColumnExtremes, check_extremes, get_extremes, measure_extremes
from fastgd.validation.rows import drop_zero_weight_rows


class ValueHistory(NamedTuple):
    """The column `extremes` and `row_count` of a set of rows, from which no-data sentinels are identified."""

    extremes: ColumnExtremes
    row_count: float

    @classmethod
    def from_moments(cls, moments: Moments) -> Self:
        return cls(get_extremes(moments.extremes, moments.magnitudes), float(moments.sample_counts.sum()))

    def merge_history(self, other: ValueHistory | None) -> ValueHistory:
        return self if other is None else ValueHistory(self.extremes + other.extremes, self.row_count + other.row_count)

    def has_sentinel(self) -> bool:
        return not np.isnan(self.extremes.candidates).all() and bool(self.extremes.find_sentinels(self.row_count).any())

    def find_sentinel_values(self, X: Array) -> Array:
        """Return the mask of the entries of X, of shape (n, d), that equal a sentinel of their column."""
        sentinels = np.where(self.extremes.find_sentinels(self.row_count), self.extremes.candidates, np.nan)
        return np.asarray(np.isclose(X[:, None], sentinels, rtol=1e-12, atol=0).any(axis=1))


class NodataRows(NamedTuple):
    """The `mask` of the rows that contain a no-data sentinel, and each column's sentinel `limits`."""

    mask: Array  # (n,)
    limits: Array  # (2, d): each column's innermost negative and positive sentinel, or NaN


def check_incomplete_rows(data: TrainingData) -> None:
    """Raise ValueError if `data.table` contains a no-data sentinel. NaN elements are ignored."""
    if (extremes := _measure_table_extremes(data.table, data.weights)) is None or np.isnan(extremes.candidates).all():
        return
    weights = np.ones(len(data.codes)) if data.weights is None else data.weights
    sums = np.zeros((len(data.classes), data.table.shape[1]))
    observed_weights = np.zeros_like(sums)
    for span, chunk in data.table.read_chunks():
        chunk_weights = np.where(np.isnan(chunk), 0, weights[span, None])
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(sums, data.codes[span], np.where(chunk_weights > 0, chunk, 0) * chunk_weights)
        np.add.at(observed_weights, data.codes[span], chunk_weights)
    with name_error_columns(data.names), np.errstate(invalid="ignore"):
        check_extremes(extremes, int(np.count_nonzero(weights)), sums / observed_weights, observed_weights)


def find_nodata_rows(table: Data, weights: Array | None) -> Array | None:
    """Return an (n,) mask of the rows of `table` that contain a no-data sentinel, or None if none does."""
    rows = find_sentinel_rows(table, weights)
    return None if rows is None else rows.mask


def find_sentinel_rows(table: Data, weights: Array | None, history: ValueHistory | None = None) -> NodataRows | None:
    """Return the `NodataRows` of `table`, or None if no row contains a no-data sentinel.

    `table` is in memory or on a GPU. `history` has the extremes of a stream's earlier batches, which are included.
    """
    if (extremes := _measure_table_extremes(table, weights)) is None:
        return None
    row_count = table.shape[0] if weights is None else int(np.count_nonzero(weights))
    total = ValueHistory(extremes, row_count).merge_history(history)
    extremes = total.extremes
    is_sentinel = extremes.find_sentinels(total.row_count)
    if not (columns := is_sentinel.any(axis=0).nonzero()[0]).size:
        return None
    # A column can hold several sentinels, such as -9999 and -999, of which only the outermost is a candidate.
    lower, upper = extremes.bounds[:, columns]
    limits = np.full((2, table.shape[1]), np.nan)
    masks = []
    start = 0
    for chunk in dispatch.build_column_reader(table)(columns, table.shape[0]):
        is_nodata = ((chunk < lower) | (chunk > upper)) & (np.abs(chunk, dtype=float) >= MIN_SENTINEL)
        masks.append(is_nodata.any(axis=1))
        if weights is not None:  # the bounds do not cover rows of weight zero, whose values may be real
            is_nodata &= weights[start : start + len(chunk), None] > 0
        start += len(chunk)
        values = np.vstack([limits[:, columns], np.where(is_nodata, chunk, np.nan)[masks[-1]]])
        limits[0, columns] = np.fmax.reduce(values, initial=np.nan, where=values < 0)
        limits[1, columns] = np.fmin.reduce(values, initial=np.nan, where=values > 0)
    mask = np.concatenate(masks)
    return NodataRows(mask, limits) if mask.any() else None


def _measure_table_extremes(table: Data, weights: Array | None) -> ColumnExtremes | None:
    row_count, feature_count = table.shape
    read_columns = dispatch.build_column_reader(table)
    magnitudes = np.zeros(feature_count)
    for rows in drop_zero_weight_rows(read_columns(np.arange(feature_count), row_count), weights):
        magnitudes = np.fmax(magnitudes, np.fmax.reduce(np.abs(rows, dtype=float), axis=0, initial=0))
    magnitudes[np.isinf(magnitudes)] = 0  # the fit reports infinity
    return measure_extremes(dispatch.build_row_reader(table), read_columns, row_count, weights, magnitudes)
