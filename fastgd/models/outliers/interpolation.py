"""Search and interpolation in each row of a matrix: one row for each position of a `PerPosition` model."""

import numpy as np

from fastgd.arrays import Array


def search_rows(knots: Array, values: Array) -> Array:
    """Return how many of the ascending `knots` (P, m) are below each of the `values` (P, k) in the same row."""
    if len(knots) == 1:
        return np.asarray(knots[0].searchsorted(values))
    # One branch-free binary search for all rows at once.
    knot_count = knots.shape[1]
    flat_knots = knots.ravel()
    starts = np.arange(len(knots))[:, None] * knot_count
    indices = np.broadcast_to(starts, values.shape).copy()
    length = knot_count
    while length > 1:
        step = length // 2
        indices += step * (flat_knots.take(indices + step) < values)
        length -= step
    return np.asarray(indices + (flat_knots.take(indices) < values) - starts)


def interpolate_rows(values: Array, knots: Array, levels: Array) -> Array:
    """Interpolate `levels` linearly over `knots`, both (P, m), at `values` (P, k).

    The result is constant below the first knot, and follows the last segment beyond the last one.
    """
    upper = search_rows(knots, values).clip(1, knots.shape[1] - 1)
    low_knots, high_knots = (np.take_along_axis(knots, indices, 1) for indices in (upper - 1, upper))
    low_levels, high_levels = (np.take_along_axis(levels, indices, 1) for indices in (upper - 1, upper))
    widths = high_knots - low_knots
    fractions = np.maximum(values - low_knots, 0) / np.where(widths > 0, widths, np.inf)
    return np.asarray(low_levels + fractions * (high_levels - low_levels))


def sum_tails(weights: Array) -> Array:
    """Return the suffix sums of each row of the (P, m) `weights`, followed by a zero, with shape (P, m + 1)."""
    sums = np.zeros((len(weights), weights.shape[1] + 1))
    np.cumsum(weights[:, ::-1], axis=1, out=sums[:, -2::-1])
    return sums
