"""The functions of a numeric column: the value itself or a spline of its rank, and an indicator of missing values."""

from typing import Literal, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.basis import ColumnFunction

type BasisKind = Literal["identity", "standard", "spline"]

_QUANTILE_LEVELS = np.linspace(0, 1, 61)  # they include the ends of the segments of a spline of up to 6 segments
_MAX_EXTRAPOLATION = 10  # in multiples of the training range, beyond which values are clipped
_MAX_MAGNITUDE = 1e100  # values are clipped here, so that sums of their squares are finite
_MIN_MISSING_SAMPLE_COUNT = 2  # for an indicator


class NumericSummary(NamedTuple):
    """The weighted distribution of one column. An infinite value counts as the nearest finite one."""

    quantiles: Array  # distinct and ascending, from the minimum to the maximum
    ranks: Array  # the empirical CDF at each quantile, with half of its ties
    median: float
    standard_deviation: float
    bounds: tuple[float, float]  # the interval to which the identity basis clips new values
    has_missing_values: bool


def summarize_numbers(values: Array, weights: Array | None) -> NumericSummary | None:
    """Return the summary of the (n,) float64 `values` with positive `weights`, or None if none of them is finite."""
    distinct_values, masses, missing_mass = _sum_weights_by_value(values, weights)
    finite_values = distinct_values[np.isfinite(distinct_values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    if not finite_values.size:
        return None
    minimum = finite_values[0]
    maximum = finite_values[-1]
    margin = _MAX_EXTRAPOLATION * (maximum - minimum)
    lower_bound = minimum - margin * (distinct_values[0] == minimum)
    upper_bound = maximum + margin * (distinct_values[-1] == maximum)
    distinct_values = distinct_values.clip(minimum, maximum)

    cumulative_masses = masses.cumsum()
    total_mass = cumulative_masses[-1]
    # The tolerance makes the choice at an exact tie independent of the scale of the weights.
    level_indices = cumulative_masses.searchsorted(_QUANTILE_LEVELS * total_mass * (1 - 1e-12))
    is_short = len(distinct_values) <= len(_QUANTILE_LEVELS)
    quantiles = np.unique(distinct_values if is_short else np.append(distinct_values[level_indices], maximum))
    cumulative_masses = np.append(0, cumulative_masses)
    masses_below = cumulative_masses[distinct_values.searchsorted(quantiles)]
    masses_through = cumulative_masses[distinct_values.searchsorted(quantiles, "right")]

    median = distinct_values[level_indices[len(_QUANTILE_LEVELS) // 2]]
    scale = (maximum - minimum) or 1.0  # it prevents underflow of the squares
    offsets = (distinct_values - median) / scale
    mean_offset = (offsets * masses).sum() / total_mass
    variance = ((offsets - mean_offset) ** 2 * masses).sum() / total_mass
    return NumericSummary(
        quantiles=quantiles,
        ranks=(masses_below + masses_through) / (2 * total_mass),
        median=median,
        standard_deviation=scale * np.sqrt(variance),
        bounds=(lower_bound, upper_bound),
        has_missing_values=missing_mass >= _MIN_MISSING_SAMPLE_COUNT,
    )


def fit_numeric_function(column: int, summary: NumericSummary, kind: BasisKind, segment_count: int) -> ColumnFunction:
    """Return the function of `column` in a basis of `kind`. A missing value has the outputs of the median."""
    if len(summary.quantiles) == 1:
        knots = summary.quantiles
        values = np.empty((2, 0))
    elif kind == "spline":
        knots = summary.quantiles
        values = _compute_spline_values(summary.ranks, segment_count)
        values = np.vstack([values, values[knots.searchsorted(summary.median)]])
    else:
        knots = np.array(sorted({summary.median, *summary.bounds}))
        values = np.append(knots, summary.median)[:, None]
        if kind == "standard":  # subtracting a mean that an outlier dominates would round all other values to one
            values = (values - summary.median) / (summary.standard_deviation or 1.0)
    if summary.has_missing_values:
        values = np.column_stack([values, np.arange(len(values)) == len(knots)])
    return ColumnFunction(column, knots, values)


def _compute_spline_values(ranks: Array, segment_count: int) -> Array:
    """Return clip(`segment_count` * `ranks` - i, 0, 1) for each segment i that is independent of the earlier ones."""
    if len(ranks) == 2:
        return np.array([[0.0], [1.0]])
    values = (segment_count * ranks[:, None] - np.arange(segment_count)).clip(0, 1).round(12)
    # A segment adds a dimension only if it varies between a pair of adjacent knots that no earlier segment has used.
    segments = []
    next_pair = 0
    for segment, increments in enumerate(np.diff(values, axis=0).T):
        if (pairs := increments[next_pair:].nonzero()[0]).size:
            segments.append(segment)
            next_pair += pairs[0] + 1
    return values[:, segments]


def _sum_weights_by_value(values: Array, weights: Array | None) -> tuple[Array, Array, float]:
    """Return the ascending distinct `values` other than NaN, the sum of the `weights` of each, and that of NaN."""
    is_missing = np.isnan(values)
    observed_values = values[~is_missing]
    if weights is None:
        distinct_values, counts = np.unique(observed_values, return_counts=True)
        return distinct_values, counts.astype(np.float64), len(values) - len(observed_values)
    distinct_values, indices = np.unique(observed_values, return_inverse=True)
    return distinct_values, np.bincount(indices, weights[~is_missing]), weights[is_missing].sum()
