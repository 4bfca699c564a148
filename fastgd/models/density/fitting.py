"""A complete fit of a mixture to the rows of an array."""

import numpy as np

from fastgd.models.density.config import DensityConfig
from fastgd.models.density.reporting import Reporter
from fastgd.models.density.restarts import refine_parameters, run_restarts
from fastgd.models.density.rows import TrainingRows
from fastgd.models.density.selection import SelectionCriterion, select_components
from fastgd.models.mixture.expectation_maximization import EMResult
from fastgd.models.mixture.parameters import MixtureParameters


def fit_density(rows: TrainingRows, config: DensityConfig, rng: np.random.Generator, reporter: Reporter) -> EMResult:
    """Fit `config` to `rows`. If its component count is None, that is selected on a sample."""
    if config.component_count is not None:
        return run_restarts(rows, config, rng, reporter)
    criterion = _build_criterion(rows, config, rng)
    config = criterion.add_variance_prior(config)
    result = select_components(criterion, config, rng, reporter)
    if criterion.has_all_rows:
        return result
    with reporter.track_run("Initialization 0") as report:
        return refine_parameters(rows, result.parameters, config, report)


def resume_fit(
    rows: TrainingRows,
    parameters: MixtureParameters,
    config: DensityConfig,
    rng: np.random.Generator,
    reporter: Reporter,
    lower_bound: float,
) -> EMResult:
    """Run EM on `rows` from `parameters`, whose previous mean log likelihood is `lower_bound`."""
    if config.component_count is None:
        config = _build_criterion(rows, config, rng).add_variance_prior(config)
    with reporter.track_run("Initialization 0") as report:
        return refine_parameters(rows, parameters, config, report, lower_bound)


def _build_criterion(rows: TrainingRows, config: DensityConfig, rng: np.random.Generator) -> SelectionCriterion:
    capacity = config.compute_sample_capacity(len(rows.summary.observed_values))
    return SelectionCriterion(rows.draw_sample(capacity, rng.spawn(1)[0]))
