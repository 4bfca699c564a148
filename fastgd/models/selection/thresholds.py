"""A distribution-free threshold: the distance that new rows exceed at a given rate."""

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.labels import compute_sample_counts


def estimate_threshold(distances: Array, weights: Array, rate: float) -> float:
    """Return the upper `rate` quantile for a new row, from held-out `distances` with these `weights`, both (n,).

    A new row is exchangeable with n held-out rows, so it exceeds the k-th smallest with probability 1 - k / (n + 1).
    """
    order = distances.argsort()
    sample_count = float(compute_sample_counts(weights).sum())
    ranks = np.cumsum(weights[order] * (sample_count / weights.sum()))
    target_rank = min((1 - rate) * (sample_count + 1), sample_count)
    neighbors = ranks.searchsorted(np.floor(target_rank) + np.array([0, 1]) - 1e-6).clip(max=len(order) - 1)
    lower, upper = distances[order[neighbors]]
    return float(lower + target_rank % 1 * (upper - lower))
