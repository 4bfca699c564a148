"""Runs of EM for a fixed number of components: from given parameters, or from several initializations."""

import math
from dataclasses import replace

import numpy as np

from fastgd.models.density.config import DensityConfig
from fastgd.models.density.reporting import IterationCallback, Reporter
from fastgd.models.density.rows import HostRows, TrainingRows
from fastgd.models.mixture.expectation_maximization import EMResult, run_em
from fastgd.models.mixture.initialization import initialize_moments
from fastgd.models.mixture.parameters import ComponentMoments, MixtureParameters, estimate_parameters


def refine_parameters(
    rows: TrainingRows,
    parameters: MixtureParameters,
    config: DensityConfig,
    report: IterationCallback | None = None,
    lower_bound: float = -math.inf,
    history: ComponentMoments | None = None,
) -> EMResult:
    """Run EM on `rows` from `parameters`, whose previous mean log likelihood is `lower_bound`.

    The moments `history`, of earlier rows, are added to those of each E step. They already include any prior.
    """
    prior = config.variance_prior

    def run_e_step(current: MixtureParameters) -> ComponentMoments:
        moments = rows.compute_moments(current)
        if history is not None:
            return history + moments
        return moments if prior is None else prior.smooth_moments(moments)

    def run_m_step(moments: ComponentMoments) -> MixtureParameters:
        return estimate_parameters(moments, config.covariance_type, config.reg_covar)

    adds_moments = history is not None or prior is not None
    approximate_e_step = rows.approximate_moments if isinstance(rows, HostRows) and not adds_moments else None
    tol = config.convergence_tolerance
    return run_em(
        run_e_step, run_m_step, parameters, config.max_iterations, tol, lower_bound, report, approximate_e_step
    )


def run_restarts(rows: TrainingRows, config: DensityConfig, rng: np.random.Generator, reporter: Reporter) -> EMResult:
    """Return the run with the highest lower bound among `config.restart_count` initializations."""

    def run_restart(index: int) -> EMResult:
        with reporter.track_run(f"Initialization {index}") as report:
            return refine_parameters(rows, _initialize_parameters(rows, config, rng), config, report)

    return max(map(run_restart, range(config.restart_count)), key=_get_lower_bound)


def _get_lower_bound(result: EMResult) -> float:
    """Return the mean log likelihood of the last E step of `result`, or -inf if there was none."""
    return result.lower_bounds[-1] if result.lower_bounds else -math.inf


def _initialize_parameters(rows: TrainingRows, config: DensityConfig, rng: np.random.Generator) -> MixtureParameters:
    """Return `config.initial_values`, with those that are None estimated by `config.initialization`."""
    weights, means, precisions = config.initial_values
    if weights is None or means is None or precisions is None:
        assert config.component_count is not None
        initialization_rows = rows.get_initialization_rows(config, rng)
        moments = initialize_moments(
            initialization_rows, config.component_count, config.covariance_type, config.initialization, rng
        )
        parameters = estimate_parameters(moments, config.covariance_type, config.reg_covar)
        weights = parameters.weights if weights is None else weights
        means = parameters.means if means is None else means
        if precisions is None:
            return replace(parameters, weights=weights, means=means)
    return MixtureParameters.from_precisions(config.covariance_type, weights, means, precisions)
