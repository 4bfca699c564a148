"""Detection of gross outliers by a gap in the sorted distances, so that they do not raise the threshold."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.outliers.interpolation import search_rows, sum_tails

MAX_GROSS_FRACTION = 0.1  # more rows than this inflate a covariance so much that they look like a mode of the data
MAX_ROBUST_GROSS_FRACTION = 0.45
_PROBE_ROW_COUNT = 16
_LOG_GAP_RATIO = np.log(2)  # between the squared distances at the two ends of a gap
_MAX_GAP_OCCUPANCY = 0.03  # weight in a gap, over the weight beyond it; a power-law tail of index 1 has 1.0


def compute_indicator_terms(X: Array, model: GaussianModel) -> Array:
    """Return each row's sum of squared standardized values over the binary columns of `X`, with shape (n,).

    A rare category causes a gap in the distances, but is not a gross outlier.
    """
    first_rows = np.sort(X[:_PROBE_ROW_COUNT], axis=0)
    columns = np.flatnonzero(np.count_nonzero(np.diff(first_rows, axis=0), axis=0) <= 1)
    values = X.take(columns, axis=1)
    is_indicator = ((values == values.min(axis=0)) | (values == values.max(axis=0))).all(axis=0)
    columns = columns[is_indicator]
    standardized = (values[:, is_indicator] - model.means[0, columns]) / model.factors.scales[columns]
    return np.asarray(np.einsum("ij,ij->i", standardized, standardized))


def count_inliers(
    log_distances: Array,
    weights: Array,
    gap_weights: Array,
    log_limits: Array,
    min_fraction: float,
    max_fraction: float,
) -> Array:
    """Return the (P,) number of elements in each row of `log_distances` that are below the gross outliers.

    Parameters
    ----------
    log_distances, weights : arrays of shape (P, m)
        Each row of `log_distances` ascends, and each row of `weights` sums to one.
    gap_weights : array of shape (P, m)
        `weights`, with zero for a row that does not count as a gross outlier.
    log_limits : array of shape (P,)
        A gross outlier has a larger log distance than this.
    min_fraction, max_fraction : float
        The range of the gross outliers' total weight.
    """
    row_count = log_distances.shape[1]
    tail_weights = sum_tails(weights)
    start = int((tail_weights[:, 1:] <= max_fraction).any(axis=0).argmax())

    # Every distance is tried as the lower end of a gap.
    gap_ends = np.maximum(log_distances[:, start:] + _LOG_GAP_RATIO, log_limits[:, None])
    inlier_counts = search_rows(log_distances, gap_ends)
    weight_above = tail_weights[:, start + 1 :]
    weight_inside = weight_above - np.take_along_axis(tail_weights, inlier_counts, 1)
    weight_beyond = np.take_along_axis(sum_tails(gap_weights), inlier_counts, 1)
    margins = weight_beyond - weight_inside / _MAX_GAP_OCCUPANCY
    margins[(weight_above > max_fraction) | (weight_beyond <= min_fraction)] = 0

    # Of two gaps with the same evidence beyond them, the upper one excludes fewer rows.
    best = margins.shape[1] - 1 - margins[:, ::-1].argmax(axis=1)[:, None]
    has_gap = np.take_along_axis(margins, best, 1) > 1e-12
    return np.where(has_gap, np.take_along_axis(inlier_counts, best, 1), row_count)[:, 0]
