"""Corrections for discrete columns, which keep a selected mixture from collapsing onto their values.

A component whose rows all have one value in a column gets a variance of `reg_covar` there. That is rewarded on the
training rows, but a new row with another value then has a log density near -1 / `reg_covar`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.models.density.model import has_matrices
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType


class VariancePrior(NamedTuple):
    """One virtual row of weight `row_weight` in each component, with the squared deviations `variances` (d,)."""

    variances: Array
    row_weight: float

    @classmethod
    def from_rows(cls, X: Array, row_weight: float) -> VariancePrior | None:
        """Return the prior for the independent rows `X`, which may hold NaN, or None if no column repeats a value."""
        variances = np.array([_compute_prior_variance(column[~np.isnan(column)]) for column in X.T])
        return cls(variances, row_weight) if variances.any() else None

    def smooth_moments(self, moments: ComponentMoments) -> ComponentMoments:
        """Return `moments` with the scatter of the virtual rows added."""
        # The weight falls to 0 with that of the component, whose variances would otherwise be unbounded.
        weights = self.row_weight * (moments.weight_sums / (moments.weight_sums + self.row_weight))
        match moments.covariance_type:
            case "tied":
                scatter = weights.sum() * np.diag(self.variances)
            case "spherical":
                scatter = weights * self.variances.sum()
            case covariance_type:
                scatter = np.multiply.outer(weights, build_diagonal_covariance(covariance_type, self.variances))
        return replace(moments, scatter=moments.scatter + scatter)


def build_diagonal_covariance(covariance_type: MixtureCovarianceType, variances: Array) -> Array:
    """Return the covariance with the (d,) `variances`, in the shape of one component's for `covariance_type`."""
    if has_matrices(covariance_type):
        return np.diag(variances)
    return variances if covariance_type == "diag" else np.asarray(variances.mean())


def compute_quantization_variances(X: Array) -> Array:
    """Return the (d,) variances at which a Gaussian's peak density is that of one step of each column, or 0.

    The step is the median difference between adjacent values, if the average value occurs at least twice in `X`.
    """
    steps = np.zeros(X.shape[1])
    for index, column in enumerate(X.T):
        values = column[~np.isnan(column)]
        levels = np.unique(values).astype(np.float64)
        if 1 < len(levels) <= len(values) / 2:
            steps[index] = np.median(np.diff(levels))
    return np.asarray(steps**2 / (2 * np.pi))


def _compute_prior_variance(values: Array) -> float:
    """Return the variance of `values` times the squared probability that two of them are equal."""
    if len(values) < 2:
        return 0.0
    _, counts = np.unique(values, return_counts=True)
    collision_probability = counts @ (counts - 1) / (len(values) * (len(values) - 1))
    return float(collision_probability**2 * values.var(dtype=np.float64))
