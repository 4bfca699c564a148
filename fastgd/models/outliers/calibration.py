"""The distribution of a new row's squared distance, estimated from held-out distances.

Arrays have a leading axis of P positions, and P is 1 for an ordinary detector.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import elementwise
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.models.gaussian.null_distributions import NullDistribution
from fastgd.models.outliers.gross_outliers import MAX_GROSS_FRACTION, MAX_ROBUST_GROSS_FRACTION, count_inliers
from fastgd.models.outliers.interpolation import interpolate_rows, sum_tails

MIN_SAMPLE_COUNT = 10  # fewer rows are not calibrated

_PROBABILITIES = np.concatenate([np.linspace(1, 0.1, 36, endpoint=False), np.geomspace(0.1, 1e-6, 41), [1e-12]])
_DISTANCE_RANGE = 1e-30, 1e30
_TIE_MARGIN = 1e-4  # relative; a row at a quantile must not exceed it by float32 rounding
_TAIL_EXPONENT_RANGE = 0.01, 2.0
_GROSS_PROBABILITY = 1e-3  # a Gaussian row is a gross outlier with at most this probability
_MAX_RESAMPLED_COUNT = 5000


class WeightedDistances(NamedTuple):
    """Held-out squared distances with their weights."""

    distances: Array  # (P, m)
    weights: Array  # (m,)
    sample_count: float  # the number of training rows that they represent
    gap_distances: Array | None = None  # without the parts that are no evidence of a gross outlier, if there are any
    gap_weights: Array | None = None  # zero for the rows that are no evidence of one; given with `gap_distances`

    def append_distances(self, other: WeightedDistances) -> WeightedDistances:
        """Return the concatenation of `self` and `other`. Any row of `other` can count as a gross outlier."""
        return WeightedDistances(
            np.hstack([self.distances, other.distances]),
            np.concatenate([self.weights, other.weights]),
            self.sample_count + other.sample_count,
            None if self.gap_distances is None else np.hstack([self.gap_distances, other.distances]),
            None if self.gap_weights is None else np.concatenate([self.gap_weights, other.weights]),
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """A table of upper quantiles, interpolated linearly in the logarithms of both axes."""

    probabilities: Array  # (G,), descending from 1
    quantiles: Array  # (P, G), ascending: the distances that new rows exceed with these probabilities
    sample_count: float

    @classmethod
    def from_distances(
        cls, held_out: WeightedDistances, distribution: NullDistribution, contamination: float, robust: bool = False
    ) -> Self:
        """Estimate the quantiles of `held_out`, excluding gross outliers. `distribution` is the Gaussian null."""
        grid = _PROBABILITIES[~np.isclose(_PROBABILITIES, contamination, rtol=1e-3, atol=0)]
        probabilities = np.sort(np.append(grid, contamination))[::-1].copy()
        weights = held_out.weights / held_out.weights.sum()
        gap_weights = weights if held_out.gap_weights is None else held_out.gap_weights / held_out.weights.sum()
        position_count, row_count = held_out.distances.shape
        log_limits = np.broadcast_to(
            _compute_log_distances(distribution.compute_upper_quantiles(_GROSS_PROBABILITY)), position_count
        )

        # Gross outliers matter only if the threshold would be among them. Fewer count as the tail of the data.
        unit_weight = weights @ weights
        min_fraction = max(contamination * (1 + unit_weight) - unit_weight, 0)
        max_fraction = MAX_ROBUST_GROSS_FRACTION if robust else max(MAX_GROSS_FRACTION, min(2.5 * unit_weight, 0.25))

        quantiles = np.empty((position_count, len(probabilities)))
        for span in iterate_chunks(position_count, row_count, ChunkBudget.L2_CACHE):
            distances = held_out.distances[span]
            gap_distances = distances if held_out.gap_distances is None else held_out.gap_distances[span]
            order = gap_distances.argsort(axis=1)
            log_distances = _compute_log_distances(np.take_along_axis(gap_distances, order, 1))
            inlier_counts = count_inliers(
                log_distances, weights[order], gap_weights[order], log_limits[span], min_fraction, max_fraction
            )
            if held_out.gap_distances is not None:  # sort the inliers again, by their total distances
                log_distances = _compute_log_distances(np.take_along_axis(distances, order, 1))
                log_distances[np.arange(row_count) >= inlier_counts[:, None]] = np.inf
                order = np.take_along_axis(order, log_distances.argsort(axis=1), 1)
                log_distances.sort(axis=1)
            quantiles[span] = _estimate_quantiles(log_distances, weights[order], inlier_counts, probabilities)
        return cls(probabilities, quantiles * (1 + _TIE_MARGIN), held_out.sample_count)

    @classmethod
    def from_distribution(cls, distribution: NullDistribution, sample_count: float) -> Self:
        """Return a calibration with the upper quantiles of `distribution` at `_PROBABILITIES`, and `sample_count`."""
        quantiles = distribution.compute_upper_quantiles(_PROBABILITIES[:, None]).T
        return cls(_PROBABILITIES, quantiles.clip(*_DISTANCE_RANGE), sample_count)

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the (P, k) squared distances that a new row exceeds with the (k,) `probabilities`."""
        shape = len(self.quantiles), len(probabilities)
        knots = np.broadcast_to(-np.log(self.probabilities), self.quantiles.shape)
        values = np.broadcast_to(-np.log(probabilities), shape)
        return np.asarray(np.exp(interpolate_rows(values, knots, np.log(self.quantiles))))

    def compute_p_values(self, distances: Array) -> Array:
        """Return the upper-tail probability of each element of `distances`, of shape (..., P)."""
        return elementwise.interpolate_p_values(distances, self.quantiles, self.probabilities)

    def resample_distances(
        self, old_distribution: NullDistribution, new_distribution: NullDistribution, total_weight: float
    ) -> WeightedDistances:
        """Return evenly spaced quantiles, converted from `old_distribution` to `new_distribution`."""
        count = int(np.clip(self.sample_count, 1, _MAX_RESAMPLED_COUNT))
        probabilities = np.arange(1, count + 1) / (count + 1)
        ratios = self._compute_ratios(old_distribution, new_distribution)
        converted = replace(self, quantiles=self.quantiles * ratios / (1 + _TIE_MARGIN))
        weights = np.full(count, total_weight / count)
        return WeightedDistances(converted.compute_quantiles(probabilities), weights, self.sample_count)

    def convert_distribution(self, old_distribution: NullDistribution, new_distribution: NullDistribution) -> Self:
        """Return the calibration of a model with `new_distribution`, if this is that of one with `old_distribution`."""
        quantiles = self.quantiles * self._compute_ratios(old_distribution, new_distribution)
        return replace(self, quantiles=np.maximum.accumulate(quantiles, axis=1))

    def select_position(self, position: int) -> Calibration:
        """Return a copy that has only the row `position` of `quantiles`."""
        return replace(self, quantiles=self.quantiles[position, None])

    def _compute_ratios(self, old_distribution: NullDistribution, new_distribution: NullDistribution) -> Array:
        return np.asarray(self._tabulate_distribution(new_distribution) / self._tabulate_distribution(old_distribution))

    def _tabulate_distribution(self, distribution: NullDistribution) -> Array:
        """Return the upper quantiles of `distribution` at `probabilities` clipped to [0.01, 0.99].

        Real data deviates from `distribution` outside that range.
        """
        return distribution.compute_upper_quantiles(self.probabilities.clip(0.01, 0.99)[:, None]).T


def _compute_log_distances(distances: Array) -> Array:
    """Return the natural logarithms of `distances` after clipping them to `_DISTANCE_RANGE`."""
    return np.asarray(np.log(np.clip(distances, *_DISTANCE_RANGE)))


def _estimate_quantiles(log_distances: Array, weights: Array, inlier_counts: Array, probabilities: Array) -> Array:
    """Return upper quantiles, (P, G), of the first `inlier_counts` of each row of ascending `log_distances`.

    A new row exceeds the k-th largest of n exchangeable ones with probability k / (n + 1), whatever their
    distribution. Beyond the largest, the tail is a power law with Hill's exponent, fitted to the top sqrt(n) rows.
    """
    is_inlier = np.arange(weights.shape[1]) < inlier_counts[:, None]
    weights = weights * is_inlier
    weights /= weights.sum(axis=1, keepdims=True)
    unit_weights = np.square(weights).sum(axis=1, keepdims=True)  # 1 / n for equal weights
    tail_weights = sum_tails(weights)[:, :-1]

    last_indices = inlier_counts[:, None] - 1
    largest = np.take_along_axis(log_distances, last_indices, 1)
    log_distances = np.minimum(log_distances, largest)
    tail_weights = np.maximum(tail_weights, np.take_along_axis(tail_weights, last_indices, 1))
    knots = -np.log(tail_weights / (1 + unit_weights))

    in_tail = tail_weights <= np.maximum(np.sqrt(unit_weights), tail_weights[:, -1:]) * (1 + 1e-9)
    tail_start = np.take_along_axis(log_distances, np.maximum(in_tail.argmax(axis=1)[:, None] - 1, 0), 1)
    exponents = np.average(log_distances - tail_start, axis=1, weights=weights * in_tail, keepdims=True)

    values = np.broadcast_to(-np.log(probabilities), (len(weights), len(probabilities)))
    within = np.minimum(values, knots[:, -1:])
    extrapolation = exponents.clip(*_TAIL_EXPONENT_RANGE) * (values - within)
    log_quantiles = interpolate_rows(within, knots, log_distances) + extrapolation
    return np.asarray(np.exp(np.maximum.accumulate(log_quantiles, axis=1)))
