"""Columns with a point mass at the median: indicators, zero-inflated amounts and coarse ordinal scales.

A subset that has only the repeated value has a determinant of zero, so the MCD would exclude every other value of the
column. The inliers then give no scale by which to judge those values. Each such column therefore gets an additional
variance while the inliers are selected, which follows from its nonzero deviations from the median.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.gaussian.order_statistics import compute_nonzero_quantile

_MIN_MASS_FRACTION = 0.25  # of the rows, which is half of a raw subset
_INITIAL_QUANTILE = 0.1  # of all nonzero deviations, most of which may be those of outliers
_INLIER_QUANTILE = 0.9  # of the inliers' nonzero deviations


class PointMasses(NamedTuple):
    """The `columns` with a point mass at the median, and their `steps`: deviations from it that count as inliers."""

    columns: Array  # (m,)
    steps: Array  # (m,)

    @classmethod
    def from_rows(cls, X: Array, weights: Array | None) -> Self:
        """Return the nonconstant columns of the median-centered `X` in which over `_MIN_MASS_FRACTION` of rows are 0.

        With at most 2 d rows no column is returned: a half-sample is singular anyway, and its covariance is repaired
        instead.
        """
        is_median = X == 0
        mass_fractions = np.average(is_median, axis=0, weights=weights)
        columns = np.flatnonzero((mass_fractions > _MIN_MASS_FRACTION + 1e-12) & ~is_median.all(axis=0))
        if (len(X) if weights is None else weights.sum()) <= 2 * X.shape[1]:
            columns = columns[:0]
        return cls(columns, np.array([_compute_initial_step(np.abs(X[:, j]), weights) for j in columns]))

    def update_steps(self, X: Array, weights: Array | None, support: Array) -> Self:
        """Return a copy with `steps` raised to the `_INLIER_QUANTILE` of the nonzero `abs(X[support])`.

        Repeated updates extend along a continuous tail, and stop at a gap in the values.
        """
        inlier_weights = None if weights is None else weights[support]
        steps = [
            compute_nonzero_quantile(np.abs(X[support, j]), inlier_weights, _INLIER_QUANTILE) for j in self.columns
        ]
        return self._replace(steps=np.maximum(self.steps, steps))

    def add_variances(self, moments: Moments) -> Moments:
        """Return the one-class `moments` with `(steps / 2) ** 2` added to the variances of `columns`."""
        if not self.columns.size:
            return moments
        stack = moments.scatter.to_matrices().copy()
        stack[0, self.columns, self.columns] += moments.weight_sums[0] * np.square(self.steps / 2)
        return replace(moments, parts=(DenseScatter(stack),))


def _compute_initial_step(deviations: Array, weights: Array | None) -> float:
    """Return the smaller `_INITIAL_QUANTILE` of the nonzero `deviations` and of their distinct values.

    Outliers raise it only if they are both numerous and distinct.
    """
    return min(
        compute_nonzero_quantile(deviations, weights, _INITIAL_QUANTILE),
        compute_nonzero_quantile(np.unique(deviations), None, _INITIAL_QUANTILE),
    )
