"""Weighted quantiles, and the robust scales and subsamples that follow from them. A weight is a frequency."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.selection.hashing import hash_rows
from fastgd.validation.rows import to_rows


def compute_quantile(values: Array, weights: Array | None, fraction: float) -> Array:
    """Return the minimum of each column of `values` at which the empirical CDF under `weights` reaches `fraction`."""
    fraction -= 1e-12
    columns = values.T.copy()
    if weights is None:
        rank = int(fraction * len(values))
        columns.partition(rank)
        return columns[..., rank].copy()
    # `np.quantile` accepts weights too, but sorts strided columns, which is several times slower.
    order = columns.argsort()
    cumulative_weights = weights[order].cumsum(axis=-1)
    ranks = (cumulative_weights >= fraction * cumulative_weights[..., -1:]).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(columns, np.take_along_axis(order, ranks, -1), -1)[..., 0]


def compute_nonzero_quantile(deviations: Array, weights: Array | None, fraction: float) -> float:
    """Return the weighted `fraction` quantile of the positive elements of `deviations`, or 0 if there are none."""
    mask = deviations > 0
    if not mask.any():
        return 0.0
    return float(compute_quantile(deviations[mask], None if weights is None else weights[mask], fraction))


def compute_medians_and_scales(X: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return the weighted median and median absolute deviation (MAD) of each column of `X`.

    A MAD of 0 is replaced by the median of the nonzero deviations, or by 1 for a constant column.
    """
    medians = compute_quantile(X, weights, 0.5)
    deviations = np.abs(X - medians)
    scales = compute_quantile(deviations, weights, 0.5)
    for j in np.flatnonzero(scales == 0):
        scales[j] = compute_nonzero_quantile(deviations[:, j], weights, 0.5) or 1
    return medians, scales


def draw_systematic_sample(X: Array, weights: Array | None, size: int) -> tuple[Array, Array]:
    """Return the indices of the rows of `X` at `size` evenly spaced quantiles of the norm, and their draw counts.

    The sample depends on neither the row order nor on whether copies are given as weights. Content hashes only break
    ties, because they change with the units and the order of the columns, and the norm of standardized rows does not.
    """
    squared_norms = np.einsum("ij,ij->i", X, X)
    order = np.lexsort((hash_rows(to_rows(X)), squared_norms))
    cumulative_weights = np.arange(1, len(X) + 1) if weights is None else weights[order].cumsum()
    ranks = np.searchsorted(cumulative_weights / cumulative_weights[-1], (np.arange(size) + 0.5) / size - 1e-12)
    ranks, counts = np.unique(ranks, return_counts=True)
    return order[ranks], counts.astype(np.float64)
