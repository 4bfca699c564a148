"""The predictive distribution of a class, which allows for the uncertainty of its mean as probabilistic LDA does.

The true class means have the prior N(m, t S), where m is the mean of the sample means and S the pooled covariance.
Given n samples with mean m_k, and r = n t / (n t + 1), a class's mean has the posterior N(m + r (m_k - m), (r / n) S).
A new sample has that mean, and that covariance plus the class's own, C. If C has no separate pooled term, it stands in
for S, so that a shared or diagonal covariance is only scaled.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.estimator import CovarianceEstimate, compute_scatter_weights
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.repair import get_min_degrees_of_freedom
from fastgd.fitting.factorization.whitening import Factorization, whiten_vectors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import LowRankScatter, Scatter
from fastgd.scoring.score_function import ScoreFunction

_MAX_SMALL_SAMPLE_COUNT = 20


class MeanPosterior(NamedTuple):
    """The (K,) coefficients of the posterior in the module docstring."""

    weights: Array  # r
    variances: Array  # r / n

    @classmethod
    def from_prior(cls, prior_variances: Array, sample_counts: Array) -> Self:
        """Return the coefficients for t = `prior_variances`, which may be infinite, and n = `sample_counts`."""
        variances = 1 / (sample_counts + 1 / prior_variances)
        return cls(sample_counts * variances, variances)

    def shrink_means(self, means: Array) -> Array:
        """Return the (K, d) posterior means for the sample `means`."""
        return means - (1 - self.weights[:, None]) * center_means(means)


@dataclass(frozen=True)
class PredictiveCovariance(RegularizedCovariance):
    """The estimator for `predictive=True`. The weight of a small class's S_k is proportional to its degrees of freedom.

    A class of one sample has S_k = 0, so with a common `pooling` it would be narrower than every other class.
    """

    @property
    def is_unregularized(self) -> bool:
        return False

    @property
    def has_pooled_term(self) -> bool:
        """Whether `estimate_covariances` includes the posterior of the means. If not, `adjust_factors` must add it."""
        return 0 < self.pooling < 1 and self.shrinkage < 1

    def compute_class_poolings(self, moments: Moments) -> Array:
        if not self.pooling:  # the repair regularizes the small classes
            return super().compute_class_poolings(moments)
        return 1 - (1 - self.pooling) * _compute_relative_class_sizes(moments)

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        estimate = super().estimate_covariances(moments, data, ddof)
        if not self.has_pooled_term:
            return estimate
        posterior = MeanPosterior.from_prior(self.fit_prior_variances(moments, ddof), moments.sample_counts)
        added_weights = posterior.variances * compute_scatter_weights(moments.weight_sums, ddof, shared=True)
        covariances = replace(estimate.covariances, pooled_weights=added_weights + estimate.covariances.pooled_weights)
        return CovarianceEstimate(covariances, posterior.shrink_means(moments.means))

    def adjust_factors(self, factors: Factorization, moments: Moments, ddof: float) -> tuple[Factorization, Array]:
        """Return `factors` with the posterior means, and the (K,) multipliers of their covariances."""
        prior_variances = self.fit_prior_variances(moments, ddof, factors if self.is_shared else None)
        posterior = MeanPosterior.from_prior(prior_variances, moments.sample_counts)
        score_function = replace(factors.score_function, means=posterior.shrink_means(factors.means))
        return replace(factors, score_function=score_function), 1 + posterior.variances

    @limit_blas_threads
    def fit_prior_variances(self, moments: Moments, ddof: float, factors: Factorization | None = None) -> Array:
        """Return the (K,) values of t, measured under the shrunk pooled covariance, whose `factors` may be passed."""
        if moments.pooled_sample_counts.max() <= 1:
            return np.full(len(moments.means), np.inf)
        if factors is None:
            estimator = replace(self, pooling=1.0)
            estimate = estimator.estimate_covariances(moments, None, ddof)
            factors = factorize_covariances(GaussianParameters.from_estimate(moments, estimator, estimate, ddof))
        whitened_means = whiten_vectors(factors.score_function, center_means(moments.means))
        scatter_distance = _sum_scatter_distances(factors.score_function, moments.scatter)
        return estimate_prior_variances((whitened_means**2).sum(axis=1), scatter_distance, moments)


def has_small_classes(moments: Moments) -> bool:
    """Return whether a class has so few samples, both absolutely and relative to the others, that it is underscored."""
    is_small = moments.sample_counts <= _MAX_SMALL_SAMPLE_COUNT
    is_smaller = 2 * moments.sample_counts <= np.average(moments.sample_counts, weights=moments.sample_counts)
    return bool((is_small & is_smaller & (_compute_relative_class_sizes(moments) < 0.5)).any())


def center_means(means: Array) -> Array:
    """Return the (K, d) `means` minus m, which is exactly 0 in a constant column."""
    differences = means - means[0]
    return np.asarray(differences - differences.mean(axis=0))


def estimate_prior_variances(mean_distances: Array, scatter_distance: float, moments: Moments) -> Array:
    """Return the (K,) values of t, by the method of moments.

    `mean_distances`, of shape (K,), has the squared distances of the class means from m. `scatter_distance` is the sum
    of those of the samples from their class means, under the same covariance.
    """
    class_count = len(mean_distances)
    sample_counts = moments.sample_counts
    divisor = moments.pooled_weight_sums.sum() * (1 - 1 / moments.pooled_sample_counts.mean())
    if not (scatter_distance > 0 and divisor > 0 and class_count > 1):
        return np.full(class_count, np.inf)
    ratios = mean_distances * class_count / (class_count - 1) / (scatter_distance / divisor)
    estimates = ratios - 1 / sample_counts
    # A distant class keeps its own estimate, so that no mean moves further than its standard error.
    return np.maximum(estimates, max(estimates.mean(), 1 / sample_counts.max()))


def _compute_relative_class_sizes(moments: Moments) -> Array:
    """Return each class's degrees of freedom as a fraction of a sufficient number, in [0, 1], with shape (K,).

    That number is the degrees of freedom of the average sample's class, or those that need no repair if fewer.
    """
    degrees_of_freedom = np.maximum(moments.sample_counts - 1, 0)
    typical = np.average(degrees_of_freedom, weights=moments.sample_counts)
    sufficient = min(typical, get_min_degrees_of_freedom(moments.feature_count))
    return np.minimum(degrees_of_freedom / sufficient, 1) if sufficient else degrees_of_freedom


def _sum_scatter_distances(distance: ScoreFunction, scatter: Scatter) -> float:
    """Return the trace of the total `scatter` times the single precision matrix of `distance`."""
    total = scatter.sum_groups(np.ones(len(scatter)))
    if distance.projection is None and distance.factors is None:
        return float((whiten_vectors(distance, np.sqrt(total.compute_diagonals())) ** 2).sum())
    if isinstance(total, LowRankScatter):
        return float((whiten_vectors(distance, total.vectors) ** 2).sum())
    return float(whiten_vectors(distance, whiten_vectors(distance, total.to_matrices()[0]).T).trace())
