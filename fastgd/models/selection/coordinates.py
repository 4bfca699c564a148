"""The quadratic forms that a leave-one-out downdate needs, and their general computation in the input coordinates.

For a row of class a, v is its residual from the mean of a, and e_k its difference from the center of class k. P_k is
the precision matrix of class k. `pooled_axes` has a faster implementation for classes with few rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, cast

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.caching import weak_memoize
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig
from fastgd.scoring.evaluation import compute_scores
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.labels import split_by_class

_LOOP_OVERHEAD = 1_000_000  # multiply-adds that take as long as one iteration of a loop over the classes
_PROJECTION_READ_COST = 30  # multiply-adds that take as long as reading one element of a projection from memory


class QuadraticForms(NamedTuple):
    """The quadratic forms of n rows under each class's precision matrix."""

    distances: Array  # (n, K): e_k' P_k e_k
    products: Array  # (n, K): v' P_k e_k
    norms: Array  # (n, G): v' P_k v


class Precisions(Protocol):
    """The inverses of G covariances, where G is K or 1."""

    @property
    def log_determinants(self) -> Array:
        """The (G,) log determinants of the covariances, up to a common constant."""

    @property
    def dimension(self) -> int:
        """The dimension of the space on which the densities are defined."""

    def compute_forms(self, centers: Array, allow_float32: bool) -> QuadraticForms:
        """Return the quadratic forms of the test rows, for the (K, r) class `centers`."""

    def compute_true_class_norms(self, vectors: Array) -> Array:
        """Return the (n,) values of u' P_a u, for each row u of `vectors` and the class a of the same test row."""


class Coordinates(Protocol):
    """The class means and the test rows' residuals in some basis of r dimensions."""

    @property
    def means(self) -> Array:
        """The class means, of shape (K, r)."""

    @property
    def residuals(self) -> Array:
        """The residuals v of the test rows, of shape (n, r)."""

    def invert_covariances(
        self, covariances: Covariances, sample_counts: Array, config: ModelConfig
    ) -> Precisions | None:
        """Return the inverses of `covariances`, or None if one is singular or needs a repair for `sample_counts`."""

    def fit_prior_variances(self, config: ModelConfig) -> Array:
        """Return the (K,) relative prior variances of the class means, for a predictive `config`."""


@dataclass(eq=False)
class InputCoordinates:
    """The `Coordinates` of the input columns, in which each covariance is factorized as in a fit."""

    moments: Moments
    residuals: Array
    codes: Array

    @property
    def means(self) -> Array:
        return self.moments.means

    def invert_covariances(
        self, covariances: Covariances, sample_counts: Array, config: ModelConfig
    ) -> Precisions | None:
        estimate = CovarianceEstimate(covariances)
        gaussians = GaussianParameters.from_estimate(self.moments, config.method, estimate, config.ddof)
        gaussians.sample_counts = sample_counts
        factors = factorize_covariances(gaussians, config.singular, config.tol)
        if factors.repaired.any() or (factors.ranks != factors.direction_count).any():
            return None
        distance = factors.score_function.hoist_shared_factor()
        return _FactorizedPrecisions(self, distance, factors.log_determinants, factors.subspace_dimension)

    def fit_prior_variances(self, config: ModelConfig) -> Array:
        estimator = replace(cast(PredictiveCovariance, config.method), pooling=1.0)
        return _get_prior_variances(self.moments, estimator, config.ddof)


@weak_memoize
def _get_prior_variances(moments: Moments, estimator: PredictiveCovariance, ddof: float) -> Array:
    """Return the prior variances, which all folds and poolings share."""
    return estimator.fit_prior_variances(moments, ddof)


@dataclass(eq=False)
class _FactorizedPrecisions:
    """The `Precisions` of a score function, which the scoring kernels evaluate."""

    coordinates: InputCoordinates
    distance: ScoreFunction
    log_determinants: Array
    dimension: int

    def compute_forms(self, centers: Array, allow_float32: bool) -> QuadraticForms:
        residuals = self.coordinates.residuals
        codes = self.coordinates.codes
        n = len(codes)
        is_shared = len(self.log_determinants) == 1
        allow_float32 = allow_float32 and not is_shared
        means = self.coordinates.means - self.distance.center
        points = means[np.append(codes, np.arange(len(means)))]
        points[:n] += residuals
        all_distances = self._compute_distances(points, centers - self.distance.center, allow_float32)
        distances, mean_distances = np.split(all_distances, [n])
        if is_shared and centers is self.coordinates.means:
            norms = distances[np.arange(n), codes, None]
        else:
            norms = self._compute_distances(residuals, 0 * means[: len(self.log_determinants)], allow_float32)
        return QuadraticForms(distances, 0.5 * (distances + norms - mean_distances[codes]), norms)

    def compute_true_class_norms(self, vectors: Array) -> Array:
        codes = self.coordinates.codes
        origins = 0 * self.coordinates.means
        if len(self.log_determinants) == 1:
            return self._compute_distances(vectors, origins[:1])[:, 0]
        distance = replace(self.distance, center=origins[0], means=origins)
        projection = distance.projection
        class_overhead = _LOOP_OVERHEAD + (0 if projection is None else _PROJECTION_READ_COST * projection.size)
        if len(codes) * distance.multiply_add_count < class_overhead * len(origins):
            return self._compute_distances(vectors, origins)[np.arange(len(codes)), codes]
        norms = np.empty(len(codes))
        for k, row_indices in enumerate(split_by_class(codes, len(origins))):
            if row_indices.size:
                norms[row_indices] = compute_scores(distance.select_means(slice(k, k + 1)), vectors[row_indices])[:, 0]
        return norms

    def _compute_distances(self, points: Array, centers: Array, allow_float32: bool = False) -> Array:
        distance = replace(self.distance, center=0 * self.distance.center, means=centers)
        return dispatch.compute_float64_outputs(ScoreQuery.from_score_function(distance), points, allow_float32)
