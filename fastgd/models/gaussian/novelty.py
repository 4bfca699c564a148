"""Novelty scores of a classifier: the relative Mahalanobis distance, and p-values."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.caching import weak_memoize
from fastgd.fitting.covariance.estimator import CovarianceEstimate, SampleSizeScope, compute_scatter_weights
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.inversion import compute_lower_triangular_factor
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.whitening import Factorization, apply_transposed_whitener, whiten_vectors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian import linear
from fastgd.models.gaussian.dropped_columns import zero_dropped_columns
from fastgd.models.gaussian.estimation import estimate_gaussian_parameters
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import PValueQuery, Query, ScoreQuery, SumQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

_MAX_EXPANDED_DISTANCE = 1e3  # of a class mean from the center; beyond it, the expansion cancels too much for float32


@dataclass(eq=False)
class RelativeDistance:
    """Relative Mahalanobis distance (Ren et al. 2021): the nearest-class distance minus the `background` distance."""

    model: GaussianModel
    background: ScoreFunction
    # A shared precision minus the background's, at the background's mean.
    precision_difference: ScoreFunction | None = None

    @cached_property
    def scores(self) -> Query:
        """The query for the (n,) relative Mahalanobis distances."""
        if (difference := self.precision_difference) is not None:
            # The quadratic terms of the two distances combine into one, and the remainder is linear for each class.
            linear_terms, squared_norms = linear.build_relative_scores(self.model.factors, difference.center)
            if squared_norms.max() < _MAX_EXPANDED_DISTANCE:
                nearest = ScoreQuery(
                    linear_terms, np.where(self.model.nonempty_mask, squared_norms, np.inf), OutputKind.LOWEST
                )
                return SumQuery((nearest, ScoreQuery.from_score_function(difference, OutputKind.LOWEST)))
        # The terms for the dropped directions are equal in both distances, so they are omitted.
        return SumQuery(
            (
                self.model.build_subspace_query(OutputKind.LOWEST),
                ScoreQuery.from_score_function(self.background, OutputKind.LOWEST, -1.0),
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@limit_blas_threads
def fit_relative_distance(
    model: GaussianModel, moments: Moments, config: ModelConfig, estimate: CovarianceEstimate | None
) -> RelativeDistance:
    """Return the `RelativeDistance` of `model`, with a background Gaussian fitted to `moments`.

    The background covariance is the mean of the regularized class covariances plus the covariance of the class means.
    """
    moments = zero_dropped_columns(moments, model.factors).drop_empty_classes()
    estimator = config.method
    within = _pool_gaussians(moments, config, estimate)
    divisor = moments.weight_sums.sum() - config.ddof
    center = np.average(within.means, axis=0, weights=moments.weight_sums)
    within_weight = 1 / (divisor * compute_scatter_weights(moments.weight_sums, config.ddof, shared=True)[0])
    between = (within.means - center) * np.sqrt(moments.weight_sums / divisor)[:, None]
    # A diagonal model has a diagonal background.
    if isinstance(estimator, RegularizedCovariance) and estimator.shrinkage == 1:
        pooled_variances = estimate_gaussian_parameters(
            RegularizedCovariance(pooling=1.0), moments, config.ddof
        ).covariances.variances
        variances = within_weight * pooled_variances + (between**2).sum(axis=0)
        within.covariances = estimator.shrink_covariances(Covariances.from_variances(variances))
        within_weight = 1.0
        between = between[:0]
    factors = (
        model.factors
        if model.is_shared and between.size
        else factorize_covariances(within, config.singular, config.tol)
    )
    _, singular_values, axes = np.linalg.svd(whiten_vectors(factors.score_function, between), full_matrices=False)
    difference = None
    if (
        factors is model.factors
        and config.ddof == 0
        and factors.score_function.kind is not ScoreKind.NESTED
        and axes.size
    ):
        difference = _build_precision_difference(factors, center, singular_values, axes)
    return RelativeDistance(
        model, _build_background_distance(factors, center, singular_values, axes, within_weight), difference
    )


def _pool_gaussians(moments: Moments, config: ModelConfig, estimate: CovarianceEstimate | None) -> GaussianParameters:
    """Return the class means of `moments` with one covariance: the weighted mean of the regularized covariances."""
    if isinstance(config.method, RegularizedCovariance):
        return estimate_gaussian_parameters(replace(config.method, pooling=1.0), moments, config.ddof)
    assert estimate is not None
    gaussians = GaussianParameters.from_estimate(moments, config.method, estimate, config.ddof)
    scope = SampleSizeScope.GIVEN if gaussians.sample_size_scope is SampleSizeScope.GIVEN else SampleSizeScope.POOLED
    covariances = gaussians.covariances.compute_weighted_mean(gaussians.pooling_weights)
    return replace(gaussians, covariances=covariances, pooling_weights=np.ones(1), sample_size_scope=scope)


def _build_precision_difference(
    within: Factorization, center: Array, singular_values: Array, axes: Array
) -> ScoreFunction:
    """Return the quadratic form of S^-1 - (S + B'B)^-1 about `center`, which has rank at most K.

    S is the covariance of `within`, and B'B the between-class covariance. `singular_values` and `axes` are the SVD of
    the whitened B.
    """
    scaled_axes = (singular_values / np.hypot(1, singular_values))[:, None] * axes
    factors = np.ascontiguousarray(
        compute_lower_triangular_factor(apply_transposed_whitener(within.score_function, scaled_axes))[None]
    )
    scales = within.scales + np.ptp(within.means, axis=0)
    return ScoreFunction.from_means(
        ScoreKind.WHITENED, center[None], scales, within.score_function.columns, factors=factors, triangular=True
    )


def _build_background_distance(
    within: Factorization, center: Array, singular_values: Array, axes: Array, weight: float
) -> ScoreFunction:
    """Return the squared distance from `center` under the covariance `weight` * S + B'B.

    S is the covariance of `within`, and `singular_values` and `axes` are the SVD of the whitened between-class
    deviations B. Forming the sum would lose S to rounding error if one class mean is distant.
    """
    function = within.score_function
    scales = within.scales + np.ptp(within.means, axis=0)
    precision_fractions = weight / (weight + singular_values**2)  # that remain along each axis
    if function.projection is None and function.diagonal is not None:
        corrections = np.sqrt(1 - precision_fractions)[:, None] * apply_transposed_whitener(function, axes)
        rows = np.concatenate([corrections, *([] if function.factors is None else function.factors)]) / weight**0.5
        diagonal = function.diagonal / weight**0.5
        factors = rows[None] if rows.size else None
        return ScoreFunction.from_means(
            ScoreKind.DIAGONAL, center[None], scales, function.columns, diagonal=diagonal, factors=factors
        )
    contraction = np.eye(axes.shape[1]) - axes.T * (1 - np.sqrt(precision_fractions)) @ axes
    rows = apply_transposed_whitener(function, contraction / weight**0.5)
    triangular = function.triangular and function.projection is None
    factors = (compute_lower_triangular_factor(rows) if triangular else rows)[None]
    return ScoreFunction.from_means(
        ScoreKind.WHITENED, center[None], scales, function.columns, factors=factors, triangular=triangular
    )


def _find_degenerate_classes(model: GaussianModel) -> Array:
    """Return the (K,) mask of the nonempty classes of an unregularized `model` that have no null distribution."""
    is_degenerate = model.factors.ranks < model.factors.direction_count
    if model.weight_sums is not None:
        is_degenerate = is_degenerate | (_compute_denominator_dof(model, model.weight_sums) <= 0)
    return np.asarray(model.nonempty_mask & is_degenerate)


def check_exact_distribution(model: GaussianModel, is_unregularized: bool) -> None:
    """Raise ValueError if no class of `model` has an exact null distribution, and warn if only some have one."""
    if model.df < np.inf:
        reason = f"its classes are not Gaussian (df={model.df:g})"
    elif len(model.means) > len(model.classes):
        reason = f"its classes are not Gaussian ({len(model.means)} components in {len(model.classes)} classes)"
    elif not is_unregularized:
        reason = "its covariances are shrunk or partially pooled"
    elif ((is_degenerate := _find_degenerate_classes(model)) != model.nonempty_mask).any():
        if is_degenerate.any():
            warnings.warn(
                f"The p-values of the classes {model.classes[is_degenerate].tolist()} are NaN, because their "
                "covariances are singular or sum(sample_weight) is too small. Use np.nanmax for a row's maximum.",
                stacklevel=5,
            )
        return
    elif (model.factors.ranks < model.factors.direction_count).any():
        reason = "the pooled covariance is singular" if model.is_shared else "every class is singular"
    else:
        reason = f"sum(sample_weight) leaves fewer degrees of freedom than the rank, {model.factors.direction_count}"
    raise ValueError(
        f"p_values needs an exact null distribution, which this model lacks because {reason}. "
        "Use RejectingClassifier, which estimates its threshold from held-out rows."
    )


@weak_memoize
def build_p_value_query(model: GaussianModel) -> PValueQuery:
    """Return the query for the probability that a new row of each class has at least the observed distance.

    With scatter S on v degrees of freedom, q = (x - mean)' S^-1 (x - mean) n / (n + 1) is r / (v - r + 1)
    times an F(r, v - r + 1) variable (Hotelling). With known parameters the distance is chi-squared.
    """
    dimensions = np.where(_find_degenerate_classes(model), np.nan, model.factors.direction_count)
    if (weight_sums := model.weight_sums) is None:
        return PValueQuery(model.distances, dimensions)
    positive_sums = model.pooled_weight_sums if model.is_shared else np.maximum(weight_sums, 1)
    scales = weight_sums / (weight_sums + 1) * compute_scatter_weights(positive_sums, model.ddof, model.is_shared)
    return PValueQuery(model.distances, dimensions, _compute_denominator_dof(model, weight_sums), scales)


def _compute_denominator_dof(model: GaussianModel, weight_sums: Array) -> Array:
    """Return the denominator degrees of freedom of each class's F distribution, with shape (K,)."""
    scatter_dof = (model.pooled_weight_sums - 1).sum() if model.is_shared else weight_sums - 1
    return np.broadcast_to(scatter_dof - model.factors.direction_count + 1, weight_sums.shape)
