"""The parameters of a Gaussian mixture, its sufficient statistics, and the M step from the latter to the former."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.expectation import invert_covariances
from fastgd.fitting.moments.accumulation import merge_means

MixtureCovarianceType = Literal["full", "tied", "diag", "spherical"]

_EPSILON = float(np.finfo(np.float64).eps)
_EMPTY_WEIGHT = 1e-16  # the mixing weight of a component without rows
_MIN_RELATIVE_LOADING = 1e-12  # of a variance; a smaller eigenvalue would be mostly rounding error
_PIVOT_TOLERANCE = 1e-14  # relative to the variances
_MIN_VARIANCE = 1e-280


@dataclass(frozen=True, eq=False)
class MixtureParameters:
    """A mixture of K Gaussians in d features.

    `covariances` and `precisions_cholesky` have the shape (K, d, d), (d, d), (K, d) or (K,), for the `covariance_type`
    "full", "tied", "diag" or "spherical".
    """

    covariance_type: MixtureCovarianceType
    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array
    precisions_cholesky: Array  # upper triangular U with U U' = precision, or the inverse standard deviations
    log_determinants: Array  # of the covariances: (K,), or (1,) if tied

    @classmethod
    def from_covariances(
        cls, covariance_type: MixtureCovarianceType, weights: Array, means: Array, covariances: Array
    ) -> Self:
        """Return the mixture with `covariances`, whose variances must be positive.

        The variances of a matrix that is not numerically positive definite are increased until it is.
        """
        d = means.shape[1]
        if covariance_type in ("diag", "spherical"):
            logarithms = np.log(covariances)
            log_determinants = logarithms.sum(axis=1) if covariance_type == "diag" else d * logarithms
            return cls(covariance_type, weights, means, covariances, 1 / np.sqrt(covariances), log_determinants)
        matrices, factors, pivots = _factorize_matrices(covariances.reshape(-1, d, d))
        shape = covariances.shape
        log_determinants = np.log(pivots).sum(axis=1)
        return cls(
            covariance_type, weights, means, matrices.reshape(shape), factors.reshape(shape).mT, log_determinants
        )

    @classmethod
    def from_precisions(
        cls, covariance_type: MixtureCovarianceType, weights: Array, means: Array, precisions: Array
    ) -> Self:
        """Return the mixture with the positive definite `precisions`, which have the shape of its covariances."""
        if covariance_type in ("diag", "spherical"):
            return cls.from_covariances(covariance_type, weights, means, 1 / precisions)
        factors = np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]
        roots = np.linalg.inv(factors)
        log_determinants = -2 * np.log(np.linalg.diagonal(factors)).sum(axis=-1).reshape(-1)
        return cls(covariance_type, weights, means, roots.mT @ roots, factors, log_determinants)


def _factorize_matrices(matrices: Array) -> tuple[Array, Array, Array]:
    """Return `matrices` (m, d, d), loaded where they are singular, with their inverse Cholesky factors and pivots."""
    tolerances = _PIVOT_TOLERANCE * matrices.diagonal(0, 1, 2)
    loading = 100 * _MIN_RELATIVE_LOADING
    while loading < 1e6:
        factors, pivots = invert_covariances(matrices, tolerances)
        if np.count_nonzero(pivots) == pivots.size:
            return matrices, factors, pivots
        matrices = matrices * (1 + loading * np.eye(matrices.shape[1]) * ~pivots.all(axis=1)[:, None, None])
        loading *= 100
    raise ValueError("The covariances of the components must be finite, and their variances must be positive.")


@dataclass(frozen=True, eq=False)
class ComponentMoments:
    """The sufficient statistics of K components, from an E step on some rows."""

    covariance_type: MixtureCovarianceType
    weight_sums: Array  # (K,)
    means: Array  # (K, d)
    scatter: Array  # about `means`, in the shape of the covariances; the spherical scatter is a sum over the columns
    log_likelihood: float  # the weighted sum over the rows

    @property
    def weight_sum(self) -> float:
        """The total weight of the rows."""
        return math.fsum(self.weight_sums.tolist())

    @property
    def mean_log_likelihood(self) -> float:
        """The log likelihood per unit of weight."""
        return self.log_likelihood / self.weight_sum

    def __add__(self, other: ComponentMoments) -> ComponentMoments:
        """Return the moments of the union of the rows."""
        merged = merge_means(self.weight_sums, self.means, other.weight_sums, other.means)
        vectors = merged.scatter_factors
        scatter = self.scatter + other.scatter
        if self.covariance_type == "tied":
            scatter += vectors.T @ vectors
        elif self.covariance_type == "full":
            scatter[merged.shared_classes] += vectors[:, :, None] * vectors[:, None]
        else:
            scatter[merged.shared_classes] += vectors**2 if self.covariance_type == "diag" else (vectors**2).sum(axis=1)
        weight_sums = self.weight_sums + other.weight_sums
        log_likelihood = self.log_likelihood + other.log_likelihood
        return ComponentMoments(self.covariance_type, weight_sums, merged.means, scatter, log_likelihood)

    def scale(self, factor: float) -> ComponentMoments:
        """Return the moments of the same rows with each weight multiplied by `factor`."""
        return replace(
            self,
            weight_sums=self.weight_sums * factor,
            scatter=self.scatter * factor,
            log_likelihood=self.log_likelihood * factor,
        )


def estimate_parameters(
    moments: ComponentMoments, covariance_type: MixtureCovarianceType, reg_covar: float
) -> MixtureParameters:
    """Run the M step: return the maximum likelihood parameters for `moments`, with `reg_covar` added to each variance.

    More than `reg_covar` is added where that is within the rounding error of the component's mean or variances.
    """
    means = moments.means
    d = means.shape[1]
    weight_sum = moments.weight_sum
    weight_sums = moments.weight_sums + _EMPTY_WEIGHT * weight_sum
    loading = np.maximum(np.square(_EPSILON * means), max(reg_covar, _MIN_VARIANCE))
    if covariance_type == "diag":
        covariances = moments.scatter / weight_sums[:, None] + loading
    elif covariance_type == "spherical":
        covariances = moments.scatter / (d * weight_sums) + loading.max(axis=1)
    else:
        is_tied = covariance_type == "tied"
        covariances = np.divide(moments.scatter, weight_sum if is_tied else weight_sums[:, None, None], order="C")
        variances = covariances.reshape(-1, d * d)[:, :: d + 1]
        variances += np.maximum(loading.min(axis=0) if is_tied else loading, _MIN_RELATIVE_LOADING * variances)
    return MixtureParameters.from_covariances(
        covariance_type, weight_sums / math.fsum(weight_sums.tolist()), means, covariances
    )
