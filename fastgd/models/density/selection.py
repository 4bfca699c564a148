"""Selection of the number of components by the Bayesian information criterion (BIC), on a sample of the rows."""

import copy
import math
from dataclasses import replace

import numpy as np

from fastgd.models.density.config import DensityConfig
from fastgd.models.density.grouping import MIN_ROWS_PER_COMPONENT, estimate_group_size
from fastgd.models.density.missing import impute_from_neighbors
from fastgd.models.density.model import compute_total_covariance, count_parameters
from fastgd.models.density.reporting import Reporter
from fastgd.models.density.restarts import run_restarts
from fastgd.models.density.rows import HostRows
from fastgd.models.density.sample import WeightedSample
from fastgd.models.density.smoothing import VariancePrior, build_diagonal_covariance, compute_quantization_variances
from fastgd.models.mixture.expectation_maximization import EMResult
from fastgd.models.mixture.parameters import MixtureParameters
from fastgd.models.selection.splits import find_holdout_units

MAX_COMPONENT_COUNT = 100
_MIN_RESTART_COUNT = 2  # after one poor initialization, a larger count would seem necessary
_GROWTH_FACTOR = 1.3  # between successive counts of the coarse search
_MIN_ROWS_FOR_VARIANCE = 3
_WEIGHT_QUANTILE = 0.99


class SelectionCriterion:
    """The BIC on a sample, corrected for duplicated rows, discrete columns and components with too few rows."""

    def __init__(self, sample: WeightedSample) -> None:
        self.weight_sum = sample.weight_sum
        units = find_holdout_units(sample.X, None, sample.compute_adjusted_weights())
        X = sample.X[units.row_indices]  # without copies and in a canonical order, so neither affects the selection
        self.rows = HostRows(X, units.weights, math.isnan(X.max()))
        self.has_all_rows = not sample.threshold
        self._observed_rows = X[sample.is_observed[units.row_indices]]
        self._quantization_variances = compute_quantization_variances(self._observed_rows)
        weights = units.weights
        # Kish's effective sample size. One very frequent row must not make the others count for nothing.
        weights = np.minimum(weights / np.quantile(weights, _WEIGHT_QUANTILE, method="lower"), 1)
        self.row_count = float(weights.sum() ** 2 / np.square(weights).sum())

    def add_variance_prior(self, config: DensityConfig) -> DensityConfig:
        """Return `config` with the prior for the discrete columns of the sample, if its component count is selected."""
        if config.component_count is not None:
            return config
        prior = VariancePrior.from_rows(self._observed_rows, self.weight_sum / self.row_count)
        return replace(config, variance_prior=prior)

    def compute_penalty(self, parameters: MixtureParameters) -> float:
        """Return the term of the BIC for the number of free `parameters`."""
        return count_parameters(parameters) * math.log(max(self.row_count, 2))

    def compute_bic(self, parameters: MixtureParameters) -> float:
        """Return the BIC of `parameters`. Lower is better."""
        log_likelihood = self.rows.compute_moments(self._correct_covariances(parameters)).log_likelihood
        return -2 * self.row_count * log_likelihood / self.weight_sum + self.compute_penalty(parameters)

    def get_max_component_count(self, covariance_type: str) -> int:
        """Return the largest count to try. A tied covariance needs more rows than components plus features."""
        available_count = self.row_count - (self.rows.X.shape[1] if covariance_type == "tied" else 0)
        return int(np.clip(available_count // _MIN_ROWS_FOR_VARIANCE, 1, MAX_COMPONENT_COUNT))

    def _correct_covariances(self, parameters: MixtureParameters) -> MixtureParameters:
        """Return `parameters` with bounded densities.

        The quantization variances are added, and a component with too few rows gets the total covariance.
        """
        covariance_type = parameters.covariance_type
        min_row_count = parameters.means.shape[1] + 2 if covariance_type == "full" else _MIN_ROWS_FOR_VARIANCE
        is_collapsed = parameters.weights * self.row_count < min_row_count
        covariances = parameters.covariances + build_diagonal_covariance(covariance_type, self._quantization_variances)
        if covariance_type != "tied" and is_collapsed.any():
            covariances[is_collapsed] = compute_total_covariance(parameters)
        return MixtureParameters.from_covariances(covariance_type, parameters.weights, parameters.means, covariances)


def select_components(
    criterion: SelectionCriterion, config: DensityConfig, rng: np.random.Generator, reporter: Reporter
) -> EMResult:
    """Return the fit to `criterion.rows` with the lowest BIC, in which each tight group of rows counts as one row."""
    results = _search_counts(criterion, config, rng, reporter)
    if (best_count := next(iter(results))) == 1:
        return results[1]
    rows = criterion.rows
    X = impute_from_neighbors(rows.X, rows.summary.observed_values, best_count, rng) if rows.has_nan else rows.X
    max_coarse_count = max(criterion.row_count / MIN_ROWS_PER_COMPONENT, 1)
    coarse_result = next(result for count, result in results.items() if count <= max_coarse_count)
    if (group_size := estimate_group_size(X, coarse_result.parameters, rng)) > 1:
        group_criterion = copy.copy(criterion)
        group_criterion.row_count /= group_size
        results = _search_counts(group_criterion, config, rng, reporter)
    return next(iter(results.values()))


def _search_counts(
    criterion: SelectionCriterion, config: DensityConfig, rng: np.random.Generator, reporter: Reporter
) -> dict[int, EMResult]:
    """Return the fits to `criterion.rows` by component count, in ascending order of their BIC.

    The counts grow geometrically until they are well past the best one, whose neighborhood is then bisected.
    """
    max_count = criterion.get_max_component_count(config.covariance_type)
    restart_count = max(config.restart_count, _MIN_RESTART_COUNT)
    scores: dict[int, float] = {}
    results: dict[int, EMResult] = {}
    count: int | None = 1
    with reporter.track_run("Selection of n_components") as report:
        while count is not None:
            candidate_config = replace(config, component_count=count, restart_count=restart_count)
            results[count] = run_restarts(criterion.rows, candidate_config, rng, Reporter())
            scores[count] = criterion.compute_bic(results[count].parameters)
            if report is not None:
                report(len(scores), (scores[1] - scores[count]) / (2 * criterion.row_count))
            count = _get_next_count(scores, max_count)
    return {count: results[count] for count in sorted(scores, key=scores.__getitem__)}


def _get_next_count(scores: dict[int, float], max_count: int) -> int | None:
    """Return the component count to try after those in `scores`, or None if the search is complete."""
    best_count = min(scores, key=scores.__getitem__)
    if (largest_count := max(scores)) < min(2 * best_count + 4, max_count):
        return min(max(largest_count + 1, round(_GROWTH_FACTOR * largest_count)), max_count)
    lower = max((count for count in scores if count < best_count), default=best_count)
    upper = min((count for count in scores if count > best_count), default=best_count)
    if best_count - lower > 1:
        return (lower + best_count) // 2
    return (best_count + upper) // 2 if upper - best_count > 1 else None
