"""Means and covariances, with the sample sizes and input precision that the rank test and the repair need."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import CovarianceEstimate, CovarianceEstimator, SampleSizeScope
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon


@dataclass(eq=False)
class GaussianParameters:
    """The parameters of K Gaussians with G covariances, where G is K or 1."""

    means: Array  # (K, d)
    covariances: Covariances
    sample_size_scope: SampleSizeScope
    sample_counts: Array  # (K,), the sample count of each class
    pooling_weights: Array  # (G,), the weight of each covariance in the pooled covariance
    magnitudes: Array  # (d,), the maximum absolute value in each column
    input_epsilon: float | Array  # the machine epsilon of the input
    has_enough_distinct_rows: bool = True  # the input is known to have at least d + K distinct rows
    # The relative error that the dtype of a user-supplied covariance leaves in its eigenvalues.
    eigenvalue_error: float = 0.0
    # After a subtraction of moments: bounds on the errors of the means (d,), and relative to the variances (G, d).
    mean_errors: Array | float = 0.0
    relative_variance_errors: Array | None = None
    dropped_degrees_of_freedom: float = 0.0  # of the classes that remain only in the pooled covariance

    @classmethod
    def from_estimate(
        cls, moments: Moments, estimator: CovarianceEstimator, estimate: CovarianceEstimate, ddof: float
    ) -> Self:
        """Return the parameters for the `estimate` that `estimator` made. `moments` must have no empty class."""
        pooling_weights = np.ones(1) if len(estimate.covariances) == 1 else np.maximum(moments.weight_sums - ddof, 0)
        if not pooling_weights.any():  # one sample per class
            pooling_weights = np.ones(len(pooling_weights))
        return cls(
            means=moments.means if estimate.means is None else estimate.means,
            covariances=estimate.covariances,
            sample_size_scope=estimator.sample_size_scope,
            sample_counts=moments.sample_counts,
            pooling_weights=pooling_weights / pooling_weights.sum(),
            magnitudes=moments.magnitudes,
            input_epsilon=get_machine_epsilon(FLOAT64) if estimator.adds_ridge else moments.input_epsilon,
            has_enough_distinct_rows=moments.has_enough_distinct_rows,
            mean_errors=moments.errors.bound_mean_errors(moments.weight_sums) if moments.errors else 0.0,
            relative_variance_errors=_compute_relative_variance_errors(moments, estimator.sample_size_scope),
            dropped_degrees_of_freedom=sum(count - 1 for count in moments.dropped_classes[1].tolist()),
        )

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of the pooled covariance."""
        return (
            np.inf
            if self.sample_size_scope is SampleSizeScope.GIVEN
            else float(self.sample_counts.sum()) - len(self.sample_counts) + self.dropped_degrees_of_freedom
        )

    @property
    def min_degrees_of_freedom(self) -> float:
        """The minimum degrees of freedom over all covariances."""
        return (
            self.sample_counts.item(self.sample_counts.argmin()) - 1
            if self.sample_size_scope is SampleSizeScope.CLASS
            else self.degrees_of_freedom
        )


def _compute_relative_variance_errors(moments: Moments, scope: SampleSizeScope) -> Array | None:
    """Return the errors of the scatter over its diagonals, for each class if `scope` is CLASS, or None if unknown."""
    if moments.errors is None:
        return None
    errors = moments.errors.bound_eigenvalue_errors()
    diagonals = moments.scatter.compute_diagonals()
    if scope is not SampleSizeScope.CLASS:
        errors = errors.sum(axis=0, keepdims=True)
        diagonals = diagonals.sum(axis=0, keepdims=True)
    return errors / np.where(diagonals > 0, diagonals, np.inf)
