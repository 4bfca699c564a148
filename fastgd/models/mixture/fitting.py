"""Fitting a mixture model: the hyperparameter search, and then EM on all rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.progress import track_progress
from fastgd.fitting.covariance.regularized import RegularizedCovariance, ShrinkageTarget
from fastgd.fitting.factorization.standardization import compute_standardization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import estimate_gaussian_parameters
from fastgd.models.mixture.class_mixtures import fit_components
from fastgd.models.mixture.components import Components, MixtureConfig
from fastgd.models.mixture.expectation_maximization import EMConfig
from fastgd.models.mixture.model import MixtureModel
from fastgd.models.mixture.responsibilities import SortedRows
from fastgd.models.mixture.search import SAMPLE_SIZE, MixtureGrid, MixtureSearch, Trial
from fastgd.models.selection.splits import HoldoutUnits
from fastgd.models.selection.unscored_classes import find_unscored_classes, include_unscored_classes
from fastgd.models.selection.validation_scores import find_nearest_index
from fastgd.validation.decision_parameters import check_cost, check_priors


class MixtureFitResult(NamedTuple):
    """A fitted mixture, with its configuration, its number of EM iterations and the trials of the search."""

    model: MixtureModel
    config: MixtureConfig
    iteration_count: int
    trials: list[Trial]

    @property
    def best_params(self) -> dict[str, Any]:
        """The estimator's `best_params_`."""
        return _to_estimator_params(self.config, self.model.df, self.model.temperature)

    @property
    def cv_results(self) -> dict[str, Array]:
        """The estimator's `cv_results_`."""
        rows = [_to_estimator_params(config, result.df, result.temperature) for config, result, _ in self.trials]
        return {
            **{f"param_{name}": np.array([row[name] for row in rows]) for name in self.best_params},
            "accuracy": np.array([trial.result.accuracies.sum() for trial in self.trials]),
            "log_loss": np.array([trial.loss for trial in self.trials]),
        }

    @property
    def background_estimator(self) -> RegularizedCovariance:
        """The pooled estimator for the background Gaussian, with shrinkage s / (1 + s) for s = `config.shrinkage`."""
        return RegularizedCovariance(1.0, self.config.shrinkage / (1 + self.config.shrinkage), self.config.target)


def _to_estimator_params(config: MixtureConfig, df: float, temperature: float) -> dict[str, Any]:
    names = ("n_components", "covariance", "target", "shrinkage", "pooling", "rank", "df", "temperature")
    return dict(zip(names, (*config, df, temperature), strict=True))


def _compute_target_scales(moments: Moments) -> dict[ShrinkageTarget, Array]:
    """Return the (d,) square root of each shrinkage target of `moments`, with zero for constant columns."""
    standardization = compute_standardization(
        estimate_gaussian_parameters(RegularizedCovariance(pooling=1.0), moments), None
    )
    deviations = standardization.scales * ~standardization.constant_mask
    rms_deviation = np.sqrt((deviations**2).sum() / max(np.count_nonzero(deviations), 1))
    return {"identity": rms_deviation * ~standardization.constant_mask, "diagonal": deviations}


@limit_blas_threads
def fit_mixture(
    data: TrainingData,
    moments: Moments,
    units: HoldoutUnits,
    model_config: ModelConfig,
    grid: MixtureGrid,
    schedule: EMConfig,
    verbose: bool,
) -> MixtureFitResult:
    """Select a configuration from `grid` on held-out `units`, and fit it to all rows of `data`."""
    priors = check_priors(model_config.priors, data.classes, moments.weight_sums)
    cost_matrix = check_cost(model_config.cost, data.classes)
    X = data.table.read(0, len(data.table))
    target_scales = _compute_target_scales(moments)

    def build_model(components: Components, config: MixtureConfig) -> MixtureModel:
        return MixtureModel(
            data.classes,
            priors,
            cost_matrix,
            components.compute_factors(config, target_scales[config.target]),
            moments.weight_sums,
            class_starts=components.class_starts,
            component_weights=components.mixing_weights,
        )

    config = grid.get_initial_config(grid.covariance_types[0], grid.targets[0])
    df = grid.dfs[-1]
    temperature = grid.temperatures[find_nearest_index(grid.temperatures, 1.0)]
    trials = []
    has_alternatives = max(map(len, grid[:-1])) > 1
    if has_alternatives and (folds := units.sample_folds(min(SAMPLE_SIZE, len(units.row_indices)), schedule.seed)):
        with track_progress(verbose, None, "candidates") as advance:
            search = MixtureSearch(X, data.codes, folds, grid, schedule, target_scales, build_model, priors)
            config, result, _ = search.run_search(advance)
        df = result.df
        temperature = result.temperature
        unscored_priors = priors[find_unscored_classes(units, None, data.codes).single_row_mask]
        for trial in search.trials:
            trials.append(trial._replace(result=include_unscored_classes(trial.result, unscored_priors)))
    rows = SortedRows.from_indices(X, data.codes, *units.merge_entries())
    with track_progress(verbose, schedule.max_iterations, "steps") as advance:
        components, iteration_count = fit_components(rows, config, target_scales[config.target], schedule, advance)
    model = replace(build_model(components, config), df=df, temperature=temperature)
    return MixtureFitResult(model, config, iteration_count, trials)
