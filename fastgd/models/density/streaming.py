"""Incremental EM, in which the moments of earlier batches stay fixed while the responsibilities of a new one converge.

That alone cannot move a component to a cluster that first appears in a late batch. So a stream also retains a sample
of its rows, on which the mixture is fitted again when the stream has grown or its log likelihood has drifted.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.models.density.config import DensityConfig
from fastgd.models.density.fitting import fit_density
from fastgd.models.density.model import build_density_model, compute_total_variances
from fastgd.models.density.reporting import Reporter
from fastgd.models.density.restarts import refine_parameters, run_restarts
from fastgd.models.density.rows import RowSummary, TrainingRows
from fastgd.models.density.sample import WeightedSample
from fastgd.models.density.selection import SelectionCriterion, select_components
from fastgd.models.gaussian.sampling import draw_samples
from fastgd.models.mixture.expectation_maximization import EMResult
from fastgd.models.mixture.parameters import ComponentMoments, MixtureParameters

_MAX_GROWTH = 0.5  # in rows since the last refit, relative to the rows before it
_MAX_DRIFT = 0.02  # of the mean log likelihood since the last refit


class Stream(NamedTuple):
    """A `sample` of all rows of a stream, and the changes since the mixture was last fitted to it."""

    sample: WeightedSample
    row_count: float
    refit_row_count: float  # the row count at the last refit
    drift: float  # the log likelihood of the later batches before their updates, minus that of as many earlier rows


def start_stream(
    rows: TrainingRows, config: DensityConfig, rng: np.random.Generator, reporter: Reporter
) -> tuple[EMResult, Stream | None]:
    """Fit the first batch `rows`. The stream is None if the updates are exact without one."""
    result = fit_density(rows, config, rng, reporter)
    if _has_exact_updates(config):
        return result, None
    sample = rows.draw_sample(config.compute_sample_capacity(result.parameters.means.shape[1]), rng)
    row_count = rows.summary.history.row_count
    return result, Stream(sample, row_count, row_count, 0.0)


def resume_stream(
    parameters: MixtureParameters, summary: RowSummary, config: DensityConfig, rng: np.random.Generator
) -> Stream | None:
    """Return a stream for the rows of `summary`, which were not retained, with a sample drawn from `parameters`."""
    if _has_exact_updates(config):
        return None
    row_count = summary.history.row_count
    size = min(int(row_count), config.compute_sample_capacity(parameters.means.shape[1]))
    X, _ = draw_samples(build_density_model(parameters), size, int(rng.integers(2**31)))
    weight = summary.weight_sum / size
    sample = WeightedSample.from_rows(X, np.full(size, weight), size, rng)
    return Stream(sample._replace(threshold=weight, is_observed=np.zeros(size, bool)), row_count, row_count, 0.0)


def _has_exact_updates(config: DensityConfig) -> bool:
    return config.component_count == 1 and not config.allows_nan


def add_batch(
    parameters: MixtureParameters,
    moments: ComponentMoments,
    stream: Stream | None,
    rows: TrainingRows,
    decay: float,
    config: DensityConfig,
    rng: np.random.Generator,
    reporter: Reporter,
) -> tuple[EMResult, Stream | None]:
    """Return the fit and the `stream` after adding `rows` to the earlier `moments`, which are weighted by `decay`."""
    with reporter.track_run("Batch") as report:
        result = refine_parameters(rows, parameters, config, report, history=moments.scale(decay))
    if stream is None:
        return result, None

    capacity = config.compute_sample_capacity(parameters.means.shape[1])
    samples = [stream.sample.scale_weights(decay), rows.draw_sample(capacity, rng)]
    sample = WeightedSample.from_samples(samples, capacity)
    expected_lower_bound = moments.log_likelihood / moments.weight_sums.sum()
    drift = decay * stream.drift + (result.lower_bounds[0] - expected_lower_bound) * sample.weight_sum
    row_count = stream.row_count + rows.summary.history.row_count
    if row_count < (1 + _MAX_GROWTH) * stream.refit_row_count and abs(drift) < _MAX_DRIFT * sample.weight_sum:
        return result, Stream(sample, row_count, stream.refit_row_count, drift)
    return _refit_sample(result, sample, config, rng), Stream(sample, row_count, row_count, 0.0)


def _refit_sample(
    current: EMResult, sample: WeightedSample, config: DensityConfig, rng: np.random.Generator
) -> EMResult:
    """Return the better fit to `sample`, continued from `current` or newly initialized, if it is worth adopting.

    If `sample` lacks some rows, `current` has the more precise moments, and stays unless it is clearly worse.
    """
    criterion = SelectionCriterion(sample)
    config = criterion.add_variance_prior(config)
    continued = refine_parameters(criterion.rows, current.parameters, config)
    if config.component_count is None:
        restarted = select_components(criterion, config, rng, Reporter())
    else:
        restarted = run_restarts(criterion.rows, config, rng, Reporter())
    continued_bic = criterion.compute_bic(continued.parameters)
    restarted_bic = criterion.compute_bic(restarted.parameters)
    if sample.threshold:
        required_bic = criterion.compute_bic(current.parameters) - criterion.compute_penalty(current.parameters)
        if min(continued_bic, restarted_bic) > required_bic:
            return current
    if continued_bic <= restarted_bic:
        return continued
    reordered = _match_components(restarted.parameters, current.parameters)
    return refine_parameters(criterion.rows, reordered, config)


def _match_components(parameters: MixtureParameters, previous: MixtureParameters) -> MixtureParameters:
    """Return `parameters` reordered so that its means are near those of the same index in `previous`."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    distances = cdist(previous.means, parameters.means, "seuclidean", V=compute_total_variances(parameters))
    matched = linear_sum_assignment(distances)[1]
    order = np.concatenate([matched, np.setdiff1d(np.arange(len(parameters.weights)), matched)])
    names = ["weights", "means"]
    if parameters.covariance_type != "tied":
        names += ["covariances", "precisions_cholesky", "log_determinants"]
    return replace(parameters, **{name: getattr(parameters, name)[order] for name in names})
