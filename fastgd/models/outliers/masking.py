"""Detection of outlier masking: several gross outliers in one column inflate each other's held-out variance."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.outliers.gross_outliers import MAX_GROSS_FRACTION

_MIN_GAP_RATIO = 10  # of a gross value's deviation from the median to that of every ordinary value in its column
_MIN_GROSS_COUNT = 3  # allowed in a small sample, up to a quarter of the rows


def find_masked_rows(X: Array) -> Array:
    """Return the (n,) mask of the rows of `X` that contain one of two or more gross outliers in the same column."""
    max_count = min(max(int(MAX_GROSS_FRACTION * len(X)), _MIN_GROSS_COUNT), len(X) // 4)
    if max_count < 2:
        return np.zeros(len(X), bool)
    columns = np.array(X.T, order="C")
    columns.sort()
    medians = (columns[:, (len(X) - 1) // 2] + columns[:, len(X) // 2]) / 2
    tails = np.hstack([columns[:, : max_count + 1], columns[:, -max_count - 1 :]])
    deviations = np.sort(np.abs(tails - medians[:, None]))[:, -max_count - 1 : -1]  # ascending, without the largest
    below = deviations[:, :-1]
    above = deviations[:, 1:]
    is_gap = (above > _MIN_GAP_RATIO * below) & (below > 0)  # a sparse column has no scale to compare with
    limits = above.min(axis=1, where=is_gap, initial=np.inf)
    selected = np.flatnonzero(is_gap.any(axis=1))
    mask = (np.abs(X[:, selected] - medians[selected]) >= limits[selected]).any(axis=1)
    return np.asarray(mask & (np.count_nonzero(mask) <= max_count))  # more such rows are a heavy tail
