"""The batched solver's configuration, derived from a model's hyperparameters."""

import math

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.fitting.covariance.estimator import CovarianceEstimator, SampleSizeScope, compute_scatter_weights
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.constants import ARITHMETIC_NOISE, COARSE_ROUNDING, MAX_POOLED_WEIGHT, VARIANCE_FLOOR
from fastgd.fitting.factorization.repair import (
    compute_regularization_weights,
    compute_sample_deficit,
    get_min_degrees_of_freedom,
)
from fastgd.models.classifier import compute_prior_deviances
from fastgd.models.config import ModelConfig
from fastgd.validation.decision_parameters import check_priors
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon
from fastgd.validation.magnitudes import NEGLIGIBLE_SCALE

_SHARED_CLASS_WEIGHTS = np.zeros(1)


def build_basic_config(
    config: ModelConfig, weight_sums: Array, input_epsilon: float | Array, priors: Array, prior_deviances: Array
) -> batched.SolverConfig:
    """Return a `SolverConfig` for `config` that regularizes and tests the rank, but never repairs or drops a column."""
    method = config.method
    regularization = (
        RegularizedCovariance(float(method.is_shared), ridge=method.ridge) if isinstance(method, LedoitWolf) else method
    )
    assert isinstance(regularization, RegularizedCovariance)
    max_epsilon = float(input_epsilon.max()) if isinstance(input_epsilon, np.ndarray) else input_epsilon
    return batched.SolverConfig(
        class_weights=_SHARED_CLASS_WEIGHTS
        if method.is_shared
        else compute_scatter_weights(weight_sums, config.ddof, False),
        pooled_weight=compute_scatter_weights(weight_sums, config.ddof, True).item(),
        pooling=float(regularization.pooling),
        shrinkage=float(regularization.shrinkage),
        has_diagonal_target=regularization.target == "diagonal",
        ridge=float(regularization.ridge),
        input_rounding=0.5 * (get_machine_epsilon(FLOAT64) if method.adds_ridge else max_epsilon),
        arithmetic_noise=max(ARITHMETIC_NOISE, float(config.tol or 0) ** 2),
        negligible_variance=NEGLIGIBLE_SCALE**2,
        priors=priors,
        prior_deviances=prior_deviances,
    )


def build_solver_config(
    config: ModelConfig,
    classes: Array,
    weight_sums: Array,
    sample_counts: Array,
    d: int,
    input_epsilon: float,
    pooled_totals: Array | None = None,
) -> batched.SolverConfig:
    """Return the `SolverConfig` for `config` and `d` features, including repairs. Every class must have rows.

    `pooled_totals`, (2, m), has the weight sums and sample counts behind a pooled scatter that includes other classes.
    """
    method = config.method
    is_classifier = len(classes) > 1
    repairs = config.singular == "floor"
    priors = check_priors(config.priors, classes, weight_sums)
    if pooled_totals is not None:
        weight_sums, sample_counts = pooled_totals
    needs_strengths = repairs and has_sample_deficit(method, sample_counts, d)
    return build_basic_config(config, weight_sums, input_epsilon, priors, compute_prior_deviances(priors))._replace(
        drops_columns=is_classifier and repairs and config.tol is None,
        degrees_of_freedom=math.fsum(sample_counts.tolist()) - len(sample_counts) if repairs else math.inf,
        repair_strengths=_tabulate_repair_strengths(method, sample_counts, d)
        if needs_strengths
        else batched.EMPTY_MATRIX,
        repair_pooling=MAX_POOLED_WEIGHT * (method.sample_size_scope is SampleSizeScope.CLASS),
        max_repair_ridge=VARIANCE_FLOOR,
        determinant_weight=float(config.determinant and is_classifier and not method.is_shared),
        is_linear=method.is_shared and config.df == math.inf and is_classifier,
        max_constraint_tolerance=COARSE_ROUNDING,
    )


def has_sample_deficit(method: CovarianceEstimator, sample_counts: Array, d: int) -> bool:
    """Return whether `sample_counts` leaves fewer degrees of freedom than `get_min_degrees_of_freedom(d)`."""
    counts = sample_counts.tolist()
    return (
        min(counts) - 1 if method.sample_size_scope is SampleSizeScope.CLASS else sum(counts) - len(counts)
    ) < get_min_degrees_of_freedom(d)


def _tabulate_repair_strengths(method: CovarianceEstimator, sample_counts: Array, d: int) -> Array:
    """Return the repair strength for each direction count and covariance, (d + 1, 1 or K)."""
    degrees_of_freedom = float(sample_counts.sum()) - len(sample_counts)
    strengths = np.zeros((d + 1, 1 if method.is_shared else len(sample_counts)))
    for direction_count in range(1, d + 1):
        if method.sample_size_scope is SampleSizeScope.CLASS:
            strengths[direction_count] = compute_regularization_weights(
                sample_counts, direction_count, degrees_of_freedom < direction_count
            )
        else:
            strengths[direction_count] = compute_sample_deficit(degrees_of_freedom, direction_count)
    return strengths
