"""A distance penalty that makes a detector flag the no-data sentinels found by `fit`, whatever their distance.

`limits` is a (2, d) array of each column's innermost negative and positive sentinel, with NaN where there is none.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.positions import HingePenalty
from fastgd.scoring.queries import ComponentSegments, Query, ScoreQuery, SumQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

_PENALTY = 1e12  # added to the squared distance at a sentinel
_RAMP_WIDTH = 1e-4  # relative to the sentinel; far above the rounding error of float32
_BLOCK_SIZE = 64  # sentinels in one dense projection, so that memory is linear in their number


def merge_limits(all_limits: Iterable[Array | None]) -> Array | None:
    """Return the elementwise limits nearest to zero among the (2, d) `all_limits`, or None if all are None."""
    present = np.array([limits for limits in all_limits if limits is not None])
    return np.array([np.fmax.reduce(present[:, 0]), np.fmin.reduce(present[:, 1])]) if len(present) else None


def drop_exceeded_limits(limits: Array | None, history: ValueHistory) -> Array | None:
    """Return `limits` with NaN for each one that `history.extremes.bounds` reaches, or None if all are NaN."""
    if limits is None:
        return None
    lower, upper = history.extremes.bounds
    limits = np.where([limits[0] >= lower, limits[1] <= upper], np.nan, limits)
    return None if np.isnan(limits).all() else limits


def add_penalty(query: Query, limits: Array | None, factor: float = 1.0) -> Query:
    """Return `query`, which has one output for each row, plus `factor` times the penalty for `limits`.

    The penalty is a hinge function: zero up to `1 - _RAMP_WIDTH` times a sentinel, and then linear, with the value
    `_PENALTY` at the sentinel.
    """
    if limits is None:
        return query
    sides, columns = np.nonzero(~np.isnan(limits))
    terms = list(query.score_queries)
    for start in range(0, len(columns), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        term = _build_hinge_query(limits[sides[block], columns[block]], columns[block], limits.shape[1], factor)
        if query.shape:
            segments = ComponentSegments(np.array([0, len(term.offsets)]), use_logsumexp=False)
            term = replace(term, output_kind=OutputKind.DEVIANCES, segments=segments)
        terms.append(term)
    return SumQuery(tuple(terms))


def build_position_penalty(limits: Array) -> HingePenalty:
    """Return the penalty of `add_penalty` for P positions, whose `limits` have shape (2, P, d)."""
    return HingePenalty(np.nan_to_num(1 / limits[:, :, None]), 1 - _RAMP_WIDTH, _PENALTY / _RAMP_WIDTH)


def _build_hinge_query(sentinels: Array, columns: Array, feature_count: int, factor: float) -> ScoreQuery:
    """Return the query for `factor` times the largest penalty among the `sentinels` of these `columns`."""
    unique_columns, column_indices = np.unique(columns, return_inverse=True)
    projection = np.zeros((len(sentinels) + 1, len(unique_columns)))  # the last score is the constant zero
    projection[np.arange(len(sentinels)), column_indices] = -1 / sentinels
    offsets = np.append(np.full(len(sentinels), 1 - _RAMP_WIDTH), 0)
    score_function = ScoreFunction(
        ScoreKind.LINEAR, np.zeros(feature_count), unique_columns, np.ones(len(unique_columns)), projection
    )
    return ScoreQuery(score_function, offsets, OutputKind.LOWEST, -factor * _PENALTY / _RAMP_WIDTH)
