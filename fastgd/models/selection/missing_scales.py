"""Estimation of the rejection threshold as a function of a row's number of non-NaN values.

The chi-squared distribution would give this for Gaussian rows, but real tails shrink differently as columns are
removed. So values are removed from held-out rows, and the threshold is measured again for several observed counts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.models.missing.scaled_distances import count_observed
from fastgd.models.selection.hashing import hash_rows
from fastgd.models.selection.thresholds import estimate_threshold
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.rows import to_rows

_OBSERVED_FRACTIONS = np.array([0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1])
_PERMUTATION_COUNT = 8  # column orders for each fold; rows that share a pattern share its factorization
_SAMPLE_TAIL_COUNT = 100  # sampled rows that are expected beyond the threshold
_MIN_TAIL_COUNT = 1.5  # the same for the rows that measure one observed count
_MIN_OBSERVED_RATIO = 0.75  # a row with this fraction of a count's values is extrapolated to that count
_SLOPE_RATE = 0.1  # a quantile that is less noisy than the threshold's
_SLOPE_LIMITS = 0.5, 2.0


class ThinnedDistances(NamedTuple):
    """Distances of held-out rows with values set to NaN, at each of the L counts of `get_observed_levels`."""

    distances: Array  # (n, L); a row with fewer values than a level keeps all that it has
    observed_counts: Array  # (n,), before any removal
    weights: Array  # (n,)


def get_observed_levels(feature_count: int) -> Array:
    """Return the ascending observed counts at which the threshold is measured, from 1 to `feature_count`."""
    return np.unique(np.maximum(np.round(_OBSERVED_FRACTIONS * feature_count), 1).astype(np.intp))


def get_sample_size(rate: float) -> int:
    """Return the number of held-out rows of which `_SAMPLE_TAIL_COUNT` are expected to be rejected at `rate`."""
    return math.ceil(_SAMPLE_TAIL_COUNT / rate)


def measure_thinned_distances(
    compute_distances: Callable[[Array], Array], X: Array, weights: Array, levels: Array, max_row_count: int, seed: int
) -> ThinnedDistances:
    """Return the distances of up to `max_row_count` distinct rows of `X`, keeping `levels[i]` values of each row.

    The other values are set to NaN. The rows and columns are selected by row hash, so row order has no effect.
    """
    hashes = hash_rows(to_rows(X))
    sampled_mask = np.isin(hashes, np.unique(hashes)[:max_row_count])
    X = X[sampled_mask]
    permutations = np.random.default_rng(seed).random((_PERMUTATION_COUNT, X.shape[1])).argsort(axis=1)
    column_orders = permutations[hashes[sampled_mask] % _PERMUTATION_COUNT]
    ordered_ranks = np.take_along_axis(~np.isnan(X), column_orders, axis=1).cumsum(axis=1)
    ranks = np.empty_like(ordered_ranks)
    np.put_along_axis(ranks, column_orders, ordered_ranks, axis=1)
    distances = [compute_distances(np.where(ranks <= level, X, np.nan)) for level in levels]
    return ThinnedDistances(np.column_stack(distances), count_observed(X), weights[sampled_mask])


def estimate_missing_scales(folds: list[ThinnedDistances], levels: Array, rate: float) -> Array:
    """Return the (d + 1,) thresholds at `rate` for 0 to d observed values, divided by the threshold for d."""
    distances, observed_counts, weights = map(np.concatenate, zip(*folds, strict=True))
    sample = ThinnedDistances(distances, observed_counts, weights)
    supported_count = _find_supported_count(sample, rate)
    cutoffs = np.minimum(_MIN_OBSERVED_RATIO * levels, supported_count)
    slope = _estimate_slope(sample, levels, observed_counts >= cutoffs[-1])
    thresholds = np.empty(len(levels))
    for index, (level, cutoff) in enumerate(zip(levels, cutoffs, strict=True)):
        mask = observed_counts >= cutoff
        extrapolation = np.maximum(level / observed_counts[mask], 1) ** slope
        thresholds[index] = estimate_threshold(distances[mask, index] * extrapolation, weights[mask], rate)
    if not thresholds.all():  # nearly every row equals its class mean
        thresholds = levels.astype(np.float64)
    counts = np.arange(levels[-1] + 1).clip(min=1)
    return np.exp(np.interp(np.log(counts), np.log(levels), np.log(thresholds / thresholds[-1])))


def _find_supported_count(sample: ThinnedDistances, rate: float) -> int:
    """Return the largest observed count that `_MIN_TAIL_COUNT / rate` rows of `sample` reach, or half if fewer."""
    order = sample.observed_counts.argsort()[::-1]
    cumulative_rows = compute_sample_counts(sample.weights[order]).cumsum()
    required_rows = min(_MIN_TAIL_COUNT / rate, cumulative_rows[-1] / 2)
    return int(sample.observed_counts[order[cumulative_rows.searchsorted(required_rows)]])


def _estimate_slope(sample: ThinnedDistances, levels: Array, mask: Array) -> float:
    """Return the log-log slope of the `_SLOPE_RATE` upper distance quantile against the observed count.

    It is estimated from the rows of `sample` in `mask`, and clipped to `_SLOPE_LIMITS`.
    """
    weights = sample.weights[mask]
    observed_counts = sample.observed_counts[mask]
    lower_index = max(int(levels.searchsorted(_MIN_OBSERVED_RATIO * observed_counts.min(), "right")) - 1, 0)
    count_ratio = np.average(observed_counts, weights=weights) / levels[lower_index]
    lower, upper = (
        estimate_threshold(sample.distances[mask, index], weights, _SLOPE_RATE) for index in (lower_index, -1)
    )
    if count_ratio <= 1 or min(lower, upper) <= 0:
        return 1.0
    return float(np.clip(math.log(upper / lower) / math.log(count_ratio), *_SLOPE_LIMITS))
