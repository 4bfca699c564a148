"""Hashes and sort keys that depend on the values of a row, and not on its index, dtype or memory layout."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import hashing
from fastgd.validation.rows import Rows

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
_HALF_WORD = np.uint64(32)


class RowKeys(NamedTuple):
    """Row sort keys that are invariant to column order, unless some columns are interchangeable."""

    column_ranks: Array  # (d,), the canonical order of the columns
    projections: Array  # (n,); unlike that of hashes, their order survives a change of the columns' units
    bounds: tuple[Array, Array]  # the minimum and maximum of each column, which the projections are scaled by


def hash_rows(table: Rows, column_ranks: Array | slice = slice(None)) -> Array:
    """Return the (n,) uint64 hashes of the rows of `table`. All NaNs hash equally, as do 0.0 and -0.0.

    With `column_ranks` (d,), each column is hashed as if it had that index.
    """
    return _mix_bits(hashing.sum_mixed_words(table, _draw_multipliers(table.shape[1])[column_ranks]))


def hash_row_halves(table: Rows, column_ranks: Array) -> Array:
    """Return (n, 2) uint64 row hashes of `table`: over the columns with even `column_ranks`, and over the others."""
    multipliers = _draw_multipliers(len(column_ranks))[column_ranks]
    return np.column_stack(
        [hashing.sum_mixed_words(table, multipliers * (column_ranks % 2 == half)) for half in range(2)]
    )


def compute_row_keys(table: Rows, codes: Array, weights: Array) -> RowKeys:
    """Return the `RowKeys` of `table`. They depend on all its rows, so keys of two tables are not comparable."""
    weights = np.ascontiguousarray(weights, np.float64)
    minima, maxima = hashing.compute_column_bounds(table, weights)
    with np.errstate(all="ignore"):  # a column may hold only NaN, or values whose range overflows
        slopes = 1 / np.where(maxima > minima, maxima - minima, np.inf)
        column_ranks = _rank_columns(table, codes, weights, minima, slopes)
    direction = np.random.default_rng(0).uniform(1, 2, len(slopes))[column_ranks] * slopes
    projections = hashing.project_shifted_rows(table, minima, direction)
    return RowKeys(column_ranks, projections, (minima, maxima))


def _rank_columns(table: Rows, codes: Array, weights: Array, minima: Array, slopes: Array) -> Array:
    """Return the (d,) rank of each column of `table` in a canonical order that depends only on the values.

    Columns are sorted by their inner product with a nonlinear function of the row sums and the labels. A column mean
    would not separate columns with equal value frequencies. Constant columns come last, so that they do not shift
    the ranks of the others.
    """
    signatures = hashing.compute_column_signatures(table, weights, np.pi * codes + 1, minima, slopes)
    return np.where(slopes > 0, signatures * slopes, np.inf).argsort(kind="stable").argsort()


def _draw_multipliers(feature_count: int) -> Array:
    """Return `feature_count` odd uint64 multipliers. Saved detectors store hashes, so these must not change."""
    return np.random.default_rng(0).integers(2**64, size=feature_count, dtype=np.uint64) | np.uint64(1)


def _mix_bits(words: Array) -> Array:
    """Apply a bijective xorshift-multiply hash finalizer to the uint64 array `words` in place, and return it."""
    words ^= words >> _HALF_WORD
    words *= _MULTIPLIER
    words ^= words >> _HALF_WORD
    return words
