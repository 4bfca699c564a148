"""A bounded, weighted sample of rows that can be merged across blocks and batches.

This is priority sampling. A row's priority is its weight divided by a uniform random number, and the highest
priorities are retained. Raising each retained weight to the highest dropped priority makes weighted sums unbiased.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array


class WeightedSample(NamedTuple):
    """The sampled rows `X` in their original order, with their original `weights`."""

    X: Array
    weights: Array
    priorities: Array
    is_observed: Array  # false for a row that was drawn from a model
    threshold: float  # the highest priority of a dropped row, or 0 if the sample has every row
    weight_sum: float  # of all rows, including those that were dropped

    @classmethod
    def from_rows(cls, X: Array, weights: Array | None, capacity: int, rng: np.random.Generator) -> WeightedSample:
        """Return a copy of at most `capacity` rows of `X`, whose `weights` are positive or None."""
        weights = np.ones(len(X)) if weights is None else weights
        priorities = weights / (1 - rng.random(len(X)))
        return cls(X, weights, priorities, np.ones(len(X), bool), 0.0, float(weights.sum()))._truncate(capacity)

    @classmethod
    def from_samples(cls, samples: Sequence[Self], capacity: int) -> WeightedSample:
        """Return a sample of at most `capacity` rows for the union of the rows of `samples`."""
        *arrays, thresholds, weight_sums = zip(*samples, strict=True)
        X, weights, priorities, is_observed = map(np.concatenate, arrays)
        return cls(X, weights, priorities, is_observed, max(thresholds), sum(weight_sums))._truncate(capacity)

    def scale_weights(self, factor: float) -> WeightedSample:
        """Return the sample of the same rows, with all weights multiplied by `factor`."""
        return self._replace(
            weights=factor * self.weights,
            priorities=factor * self.priorities,
            threshold=factor * self.threshold,
            weight_sum=factor * self.weight_sum,
        )

    def compute_adjusted_weights(self) -> Array:
        """Return the weights with which `X` represents all rows. They sum to `weight_sum`."""
        if not self.threshold:
            return self.weights
        weights = np.maximum(self.weights, self.threshold)
        return np.asarray(weights * (self.weight_sum / weights.sum()))

    def _truncate(self, capacity: int) -> WeightedSample:
        threshold = self.threshold
        if (excess_count := len(self.X) - capacity) > 0:
            threshold = max(threshold, np.partition(self.priorities, excess_count - 1)[excess_count - 1])
        indices = np.flatnonzero(self.priorities > threshold)
        X, weights, priorities, is_observed = (array[indices] for array in self[:4])
        return WeightedSample(X, weights, priorities, is_observed, float(threshold), self.weight_sum)
