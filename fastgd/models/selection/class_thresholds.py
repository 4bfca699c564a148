"""A rejection threshold for each class, where a row is accepted if it is within the threshold of any class."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.selection.thresholds import estimate_threshold
from fastgd.validation.labels import compute_sample_counts, split_by_class

_FLOOR_RATE_FACTOR = 5  # a class's own threshold excludes at most this multiple of `rate` of its rows
_ITERATION_COUNT = 5  # odd; see `estimate_class_thresholds`


def estimate_class_thresholds(distances: Array, codes: Array, weights: Array, defaults: Array, rate: float) -> Array:
    """Return the (K,) thresholds at which each class rejects at most the fraction `rate` of its held-out rows.

    `distances` has shape (n, K). A class without held-out rows, or without any spread, keeps its entry of `defaults`.

    A row that another class accepts does not constrain the threshold of its true class. So each threshold decreases
    with the others, and updates that start from a lower bound alternate between upper and lower bounds.
    """
    class_indices = split_by_class(codes, len(defaults))
    true_class_distances = distances[np.arange(len(codes)), codes]
    lower_bounds = _estimate_lower_bounds(true_class_distances, codes, weights, class_indices, rate)
    lower_bounds = np.where(lower_bounds > 0, lower_bounds, defaults)
    thresholds = lower_bounds
    for _ in range(_ITERATION_COUNT):
        accepted = (distances <= thresholds) & (thresholds > 0)
        accepted[np.arange(len(codes)), codes] = False
        required = np.where(accepted.any(axis=1), 0, true_class_distances)
        quantiles = [
            estimate_threshold(required[rows], weights[rows], rate) if rows.size else 0 for rows in class_indices
        ]
        thresholds = np.maximum(lower_bounds, quantiles)
    return thresholds


def _estimate_lower_bounds(
    true_class_distances: Array, codes: Array, weights: Array, class_indices: list[Array], rate: float
) -> Array:
    """Return the (K,) lower bounds of the class thresholds, with zero for a class whose `class_indices` are empty.

    A class with fewer than `1 / rate - 1` rows uses its own mean and the relative quantile of all classes. Both are
    computed on the cube roots of `true_class_distances`, which are nearly Gaussian (Wilson and Hilferty 1931).
    """
    cube_roots = np.cbrt(true_class_distances)
    root_means = np.array(
        [np.average(cube_roots[rows], weights=weights[rows]) if rows.size else 0 for rows in class_indices]
    )
    relative_roots = np.divide(cube_roots, root_means[codes], out=np.ones(len(cube_roots)), where=root_means[codes] > 0)
    relative_excess = estimate_threshold(relative_roots, weights, rate) - 1
    lower_bounds = np.zeros(len(class_indices))
    for code, rows in enumerate(class_indices):
        row_count = compute_sample_counts(weights[rows]).sum()
        if (row_count + 1) * rate >= 1:
            lower_bounds[code] = estimate_threshold(
                true_class_distances[rows], weights[rows], min(_FLOOR_RATE_FACTOR * rate, 0.5)
            )
        elif row_count:
            inflation = np.sqrt(1 + 1 / row_count)  # for the error in the class's own mean
            lower_bounds[code] = (root_means[code] * (1 + inflation * relative_excess)) ** 3
    return lower_bounds
