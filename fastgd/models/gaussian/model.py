"""The Gaussian classifier. The deviance of class k is an offset plus the squared Mahalanobis distance to its mean."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.models.classifier import BayesClassifier, compute_prior_deviances
from fastgd.models.gaussian import linear
from fastgd.models.gaussian.distances import add_complement_terms
from fastgd.models.gaussian.student import build_student_query, scale_distances
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ComponentSegments, Query, ScoreQuery
from fastgd.scoring.score_function import ScoreFunction


@dataclass(eq=False)
class GaussianModel(BayesClassifier):
    """A fitted classifier with a Gaussian or Student-t distribution for each class."""

    factors: Factorization
    weight_sums: Array | None  # (K,) weight sums; None for known parameters, and 0 for a declared class without samples
    ddof: float = 0
    includes_determinant: bool = True  # whether the scores include the log determinant
    df: float = math.inf
    temperature: float = 1.0
    rank: int | None = None  # the number of discriminant directions that predictions use
    variance_scales: Array | None = field(default=None, kw_only=True)  # (K,) multipliers of the class covariances
    # The weight sums of any former classes that still contribute to a shared covariance.
    dropped_weight_sums: Array = field(default_factory=lambda: np.empty(0), kw_only=True)

    @property
    def means(self) -> Array:
        return self.factors.means

    @property
    def is_shared(self) -> bool:
        """Whether all classes share one covariance."""
        return self._has_one_covariance

    @property
    def log_determinants(self) -> Array:
        """The log determinants of the covariances with their `variance_scales`, of shape (1,) or (K,)."""
        factors = self.factors
        if self.variance_scales is None:
            return factors.log_determinants
        dimensions = np.minimum(factors.dimensions, factors.subspace_dimension)
        return factors.log_determinants + dimensions * np.log(self.variance_scales)

    @property
    def pooled_weight_sums(self) -> Array:
        """The positive weight sums of all classes that contribute to a shared covariance. It must be estimated."""
        assert self.weight_sums is not None
        return np.append(self.weight_sums[self.weight_sums > 0], self.dropped_weight_sums)

    @property
    def nonempty_mask(self) -> Array:
        """A (K,) mask of the classes that have samples."""
        return np.ones(len(self.classes), bool) if self.weight_sums is None else self.weight_sums > 0

    @property
    def component_priors(self) -> Array:
        """The prior probability of each Gaussian component. With one component per class, it equals `priors`."""
        return self.priors

    @property
    def component_segments(self) -> ComponentSegments | None:
        """The mixture components of each class, or None if each class is one Gaussian."""
        return None

    def with_priors(self, priors: Array) -> GaussianModel:
        """Return a copy with the (K,) `priors`, which reuses the factors and their cached kernel arguments."""
        model = replace(self, priors=priors)
        model.distance_function = self.distance_function
        return model

    @cached_property
    def deviances(self) -> ScoreQuery:
        offsets = self.prior_deviances
        if self._has_one_covariance and self.df == math.inf:
            score_function, squared_norms = linear.build_posterior_scores(
                self.factors, self.component_priors, self.rank
            )
            offsets = offsets + squared_norms
        else:
            score_function = self.distance_function
            if self.includes_determinant and not self._has_one_covariance:
                offsets = offsets + self.log_determinants
        query = ScoreQuery(
            score_function, offsets, OutputKind.DEVIANCES, 1 / self.temperature, segments=self.component_segments
        )
        return build_student_query(query, self.df, self.factors.subspace_dimension)

    @cached_property
    def prior_deviances(self) -> Array:
        """-2 log(prior) for each Gaussian."""
        return compute_prior_deviances(self.component_priors)

    @cached_property
    def distances(self) -> Query:
        """The query for the (n, K) squared Mahalanobis distances."""
        return add_complement_terms(self.build_subspace_query(OutputKind.DEVIANCES), self.factors.complement_terms)

    @cached_property
    def nearest(self) -> Query:
        """The query for the (n,) squared distances to the nearest class."""
        return add_complement_terms(self.build_subspace_query(OutputKind.LOWEST), self.factors.complement_terms)

    @cached_property
    def log_density(self) -> Query:
        """The query for the (n,) log densities of the mixture of all classes."""
        normalizers = self.log_determinants + self.factors.dimensions * np.log(2 * np.pi)
        query = ScoreQuery(self.distance_function, self.prior_deviances + normalizers, OutputKind.LOG_SUM)
        return add_complement_terms(
            build_student_query(query, self.df, self.factors.subspace_dimension), self.factors.complement_terms, -0.5
        )

    def build_subspace_query(self, output_kind: OutputKind) -> ScoreQuery:
        """Return the `output_kind` query for squared distances without dropped directions (inf for an empty class)."""
        return ScoreQuery(self.distance_function, np.where(self.nonempty_mask, 0.0, np.inf), output_kind)

    @cached_property
    def hyperplanes(self) -> tuple[Array, Array]:
        """The coefficients and intercepts of the decision function. The covariance must be shared."""
        return linear.compute_hyperplanes(self.factors, self.priors, -0.5 * self.prior_deviances, self.rank)

    @cached_property
    def projection(self) -> linear.DiscriminantProjection:
        """Fisher's projection, with the classes weighted by their priors. The covariance must be shared."""
        return self._compute_projection(self.priors)

    @cached_property
    def sample_projection(self) -> linear.DiscriminantProjection:
        """Fisher's projection, with the classes weighted by `weight_sums`, or by `priors` if that is None."""
        return (
            self.projection
            if self.weight_sums is None
            else self._compute_projection(self.weight_sums / self.weight_sums.sum())
        )

    @cached_property
    def distance_function(self) -> ScoreFunction:
        """`factors.score_function` with `variance_scales`, rearranged to apply a shared factor once per row."""
        distance = self.factors.score_function
        hoisted = (
            distance.hoist_shared_factor()
            if distance.projection is None
            else limit_blas_threads(distance.hoist_shared_factor)()
        )
        return self.apply_variance_scales(hoisted)

    def apply_variance_scales(self, distance: ScoreFunction) -> ScoreFunction:
        """Return `distance` with output k divided by `variance_scales[k]`, or unchanged if that is None."""
        return distance if self.variance_scales is None else scale_distances(distance, self.variance_scales**-0.5)

    @property
    def _has_one_covariance(self) -> bool:
        return len(self.factors.ranks) == 1 and self.variance_scales is None

    def _compute_projection(self, class_weights: Array) -> linear.DiscriminantProjection:
        weight_sum = np.inf if self.weight_sums is None else self.weight_sums.sum()
        ddof_correction = 1 / (1 - self.ddof * self.nonempty_mask.sum() / weight_sum)
        return linear.compute_projection(self.factors, class_weights, ddof_correction)
