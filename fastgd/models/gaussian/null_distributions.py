"""Null distributions of the squared Mahalanobis distance from the mean of a Gaussian sample.

Parameters of type `Any` take a scalar for one model, or an array with one entry for each position.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import elementwise
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.whitening import whiten_vectors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import LowRankScatter
from fastgd.models.gaussian.model import GaussianModel

_INFINITE_DOF = 1e7  # a chi-squared denominator with this many degrees of freedom is effectively constant


class NullDistribution(NamedTuple):
    """The distribution of a new row's squared distance D, where `scale` * D is a ratio of two chi-squared variables."""

    numerator_dof: float  # degrees of freedom of the numerator
    denominator_dof: float  # degrees of freedom of the denominator
    scale: float

    def compute_upper_quantiles(self, probabilities: Array | float) -> Array:
        """Return the distances that are exceeded with these `probabilities`: the inverse survival function."""
        from scipy.special import betainccinv, betaincinv

        a = self.numerator_dof / 2
        b = self.denominator_dof / 2
        scale = np.broadcast_arrays(self.scale, a, b)[0]
        if np.size(a) > 1 and np.ptp(a) == np.ptp(b) == 0:  # the models of a batch usually share these slow inversions
            a = np.ravel(a)[0]
            b = np.ravel(b)[0]
        return np.asarray(betainccinv(a, b, probabilities) / betaincinv(b, a, probabilities) / scale)

    def compute_p_values(self, distances: Array) -> Array:
        """Return the survival function at `distances`: the probability of an equal or larger squared distance."""
        if np.broadcast(*self).size == 1:
            return elementwise.compute_ratio_p_values(distances, *(np.asarray(value).item() for value in self))
        # A table for each position of a batch would take longer to build than to use.
        from scipy.special import betainc

        return np.asarray(
            betainc(self.denominator_dof / 2, self.numerator_dof / 2, 1 / (1 + distances * np.asarray(self.scale)))
        )


class DistanceDowndate(NamedTuple):
    """The Sherman-Morrison conversion of a training row's in-sample squared distance to its leave-one-out value."""

    scale_factor: float = 1.0  # the factor for a small distance
    leverage: float = 0.0  # the row's fraction of the covariance in its direction, per unit of distance

    @classmethod
    def from_model(cls, model: GaussianModel, estimator: RegularizedCovariance, row_count: float) -> Self:
        """Return the downdate for a one-class `model` that `estimator` fitted to `row_count` rows."""
        return cls.from_dimension(model.factors.repaired[0], model.factors.direction_count, estimator, row_count)

    @classmethod
    def from_dimension(cls, repaired: Any, dimension: Any, estimator: RegularizedCovariance, row_count: Any) -> Self:
        """Return the downdate for a covariance of rank `dimension` that `estimator` fitted to `row_count` rows."""
        # The variances that a repair adds depend on the row too, in proportion to the sample deficit.
        sample_deficit = repaired * np.minimum(1, dimension / (row_count - 1))
        factor = row_count / (row_count - 1) * (1 + 2 * sample_deficit / np.maximum(row_count - 3, 1))
        return cls(factor, (1 - estimator.shrinkage) * (1 - estimator.ridge) / (row_count - 1))

    def to_held_out_distances(self, distances: Array) -> Array:
        """Return the held-out distances for these in-sample `distances`."""
        return np.asarray(
            self.scale_factor * distances / np.maximum(1 - self.leverage * distances, np.finfo(float).eps)
        )

    def to_in_sample(self, distance: float) -> float:
        """Return the in-sample distance for this held-out `distance`."""
        return distance / (self.scale_factor + self.leverage * distance)


def build_hotelling_distribution(row_count: float, dimension: Any) -> NullDistribution:
    """Return Hotelling's distribution in `dimension` dimensions, for a sample covariance with divisor `row_count`."""
    return NullDistribution(dimension, row_count - dimension, 1 / (row_count + 1))


def has_exact_distribution(model: GaussianModel, estimator: RegularizedCovariance, row_count: float) -> bool:
    """Return whether Hotelling's distribution holds for `model`, fitted to `row_count` rows."""
    return bool(find_exact_models(model.factors.repaired.any(), model.factors.direction_count, estimator, row_count))


def find_exact_models(repaired: Any, dimension: Any, estimator: RegularizedCovariance, row_count: float) -> Array:
    """Return a mask, true where `estimator` is unregularized, `repaired` is false and 0 < `dimension` < `row_count`."""
    return np.asarray(estimator.is_unregularized & ~repaired & (dimension > 0) & (dimension < row_count))


def count_rows(weight_sums: Array, sample_counts: Array) -> float:
    """Return the sample size of a one-class model: the larger of `weight_sums[0]` and `sample_counts[0]`."""
    return float(max(weight_sums[0], sample_counts[0]))


def build_null_distribution(
    model: GaussianModel, moments: Moments, estimator: RegularizedCovariance, row_count: float
) -> NullDistribution:
    """Return the null distribution of a one-class `model` that was fitted to `row_count` rows."""
    if has_exact_distribution(model, estimator, row_count):
        return build_hotelling_distribution(row_count, model.factors.direction_count)
    return _approximate_distribution(model, moments, estimator, row_count)


@limit_blas_threads
def _approximate_distribution(
    model: GaussianModel, moments: Moments, estimator: RegularizedCovariance, row_count: float
) -> NullDistribution:
    """Return a moment-matched chi-squared null distribution for `model`, whose covariance is shrunk or repaired."""
    score_function = model.factors.score_function
    scatter = moments.scatter
    if isinstance(scatter, LowRankScatter):
        vectors = whiten_vectors(score_function, scatter.vectors)
        whitened = vectors @ vectors.T
    else:
        whitened = whiten_vectors(score_function, whiten_vectors(score_function, scatter.to_matrices()[0]).T)
    whitened = whitened / float(moments.weight_sums[0])
    square_trace = np.einsum("ij,ij->", whitened, whitened)
    downdate = DistanceDowndate.from_model(model, estimator, row_count)
    return NullDistribution(
        *map(
            float,
            match_distribution_moments(np.trace(whitened), square_trace, downdate, row_count, moments.feature_count),
        )
    )


@np.errstate(divide="ignore", invalid="ignore")
def match_distribution_moments(
    trace: Array, square_trace: Array, downdate: DistanceDowndate, row_count: float, feature_count: Any
) -> list[Array]:
    """Return the fields of a scaled chi-squared `NullDistribution` with a held-out distance's mean and variance.

    For a regularized covariance C and the sample covariance S, `trace` is tr(C^-1 S) and `square_trace` is
    tr((C^-1 S)^2). Holding out a row of average distance converts them to the traces with the true covariance for S.
    """
    mean = downdate.to_held_out_distances(trace)
    has_variance = trace > 0
    half_variance = (square_trace - trace**2 / (row_count - 1)) * (mean / trace) ** 4 / downdate.scale_factor**2
    numerator_dof = np.clip(mean**2 / half_variance, 1, feature_count)
    numerator_dof = np.where(has_variance & (half_variance > 0), numerator_dof, 1.0)
    mean = mean * (1 + 2 * downdate.leverage * trace / numerator_dof)  # the downdate is convex in the distance
    scale = np.where(has_variance, numerator_dof / mean / _INFINITE_DOF, 1.0)
    return [numerator_dof, np.full_like(numerator_dof, _INFINITE_DOF), scale]
