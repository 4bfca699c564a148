"""Hyperparameter search for a mixture, by the calibrated log loss of held-out rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.backends.progress import ProgressCallback, ignore_progress
from fastgd.fitting.covariance.regularized import ShrinkageTarget
from fastgd.models.mixture.class_mixtures import fit_components
from fastgd.models.mixture.components import Components, CovarianceType, MixtureConfig
from fastgd.models.mixture.expectation_maximization import EMConfig
from fastgd.models.mixture.model import MixtureModel
from fastgd.models.mixture.responsibilities import SortedRows
from fastgd.models.selection.splits import Fold
from fastgd.models.selection.validation_scores import (
    ValidationResult,
    ValidationScorer,
    find_local_minimum,
    find_nearest_index,
    reweight_classes,
)

DEFAULT_COMPONENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)
DEFAULT_SHRINKAGES = (1e-6, 1e-5, 1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
DEFAULT_POOLINGS = (0.0, 0.01, 0.03, 0.1, 0.25, 0.5, 0.8)
SAMPLE_SIZE = 3000  # held-out rows
_PILOT_COMPONENT_COUNT = 4  # at which the covariance types and targets are compared
_MAX_FULL_FEATURE_COUNT = 128
_MAX_INITIAL_LOSS_RATIO = 2  # to the best loss with one component; a worse covariance type or target is discarded
_MAX_TRIAL_ITERATIONS = 4  # of EM

ModelBuilder = Callable[[Components, MixtureConfig], MixtureModel]


class MixtureGrid(NamedTuple):
    """The candidate values of each hyperparameter. Numeric sequences are sorted in ascending order."""

    component_counts: Sequence[int]
    covariance_types: Sequence[CovarianceType]
    targets: Sequence[ShrinkageTarget]
    shrinkages: Sequence[float]
    poolings: Sequence[float]
    dfs: Sequence[float]
    temperatures: Sequence[float]
    rank: int

    def get_initial_config(self, covariance_type: CovarianceType, target: ShrinkageTarget) -> MixtureConfig:
        """Return the first config to evaluate for `covariance_type` and `target`, with `component_counts[0]`.

        It has the shrinkage nearest to 0.03 (0.3 for "low_rank"), and for "full" the pooling nearest to 0.1.
        """
        shrinkage = self.shrinkages[find_nearest_index(self.shrinkages, 0.3 if covariance_type == "low_rank" else 0.03)]
        pooling = min(self.poolings, key=lambda value: abs(value - 0.1)) if covariance_type == "full" else 0.0
        return MixtureConfig(self.component_counts[0], covariance_type, target, shrinkage, pooling, self.rank)


def select_covariance_types(feature_count: int, sample_counts: Array, rank: int) -> tuple[CovarianceType, ...]:
    """Return the covariance types to evaluate for `feature_count` and the (K,) `sample_counts`."""
    allows_low_rank = feature_count > 4 * rank and bool(np.median(sample_counts) >= 2 * rank)
    allows_full = feature_count <= _MAX_FULL_FEATURE_COUNT
    candidates: dict[CovarianceType, bool] = {"full": allows_full, "shared": True, "low_rank": allows_low_rank}
    return tuple(covariance_type for covariance_type, is_allowed in candidates.items() if is_allowed)


class Trial(NamedTuple):
    """An evaluated configuration. A lower `sort_key` is better."""

    config: MixtureConfig
    result: ValidationResult
    sort_key: tuple[bool, float]

    @property
    def loss(self) -> float:
        """The held-out log loss."""
        return float(self.result.losses.sum())


def _find_best_trial(trials: Iterable[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.sort_key)


class _FoldPredictions(NamedTuple):
    """The `(model, test_rows)` pair of each fold, as an implementation of `HeldOutPredictions`."""

    folds: list[tuple[MixtureModel, Array]]

    def compute_deviances(self, df: float) -> Array:
        """Return the (n, K) deviances under Student's t distribution with `df` degrees of freedom."""
        return np.concatenate(
            [dispatch.compute_float64_outputs(replace(model, df=df).deviances, X, True) for model, X in self.folds]
        )

    def compute_negative_log_likelihood(self) -> float:
        """Return minus the total log density of the test rows."""
        return -sum(dispatch.compute_float64_outputs(model.log_density, X).sum() for model, X in self.folds)


class MixtureSearch:
    """A greedy search of `grid`. `target_scales` has the (d,) square root of each shrinkage target."""

    def __init__(
        self,
        X: Array,
        codes: Array,
        folds: list[Fold],
        grid: MixtureGrid,
        schedule: EMConfig,
        target_scales: dict[ShrinkageTarget, Array],
        build_model: ModelBuilder,
        priors: Array,
    ) -> None:
        self.trials: list[Trial] = []
        self._grid = grid
        self._target_scales = target_scales
        self._build_model = build_model
        self._schedule = schedule._replace(max_iterations=min(schedule.max_iterations, _MAX_TRIAL_ITERATIONS))
        self._training_sets = [
            SortedRows.from_indices(X, codes, fold.train_indices, fold.train_weights) for fold in folds
        ]
        self._test_sets = [X[fold.test_indices] for fold in folds]
        test_codes = np.concatenate([codes[fold.test_indices] for fold in folds])
        weights = reweight_classes(np.concatenate([fold.test_weights for fold in folds]), test_codes, priors)
        weights /= weights.sum() or 1
        self._scorer = ValidationScorer(
            test_codes, weights, np.zeros_like(test_codes), len(test_codes), None, grid.dfs, grid.temperatures
        )

    def run_search(self, advance: ProgressCallback) -> Trial:
        """Return the selected trial, calling `advance` after each trial.

        Covariance types and targets are compared at up to `_PILOT_COMPONENT_COUNT` components, and the component count
        of the best one is then varied.
        """
        grid = self._grid
        initial_configs = itertools.starmap(
            grid.get_initial_config, itertools.product(grid.covariance_types, grid.targets)
        )
        initial_trials = [self._run_trial(config, advance) for config in initial_configs]
        max_class_size = max(np.diff(rows.class_starts).max() for rows in self._training_sets)
        counts = [
            count
            for count in grid.component_counts[1:]
            if count < 2 * (max_class_size // self._schedule.min_rows_per_component)
        ]
        if counts:
            pilot_count = max(count for count in counts if count <= _PILOT_COMPONENT_COUNT)
            max_loss = _MAX_INITIAL_LOSS_RATIO * _find_best_trial(initial_trials).loss
            pilot_trial = _find_best_trial(
                self._run_trial(trial.config._replace(component_count=pilot_count), advance)
                for trial in initial_trials
                if trial.loss <= max_loss
            )
            pilot_index = counts.index(pilot_count)
            if self._vary_component_count(pilot_trial, counts[pilot_index + 1 :], advance) is pilot_trial:
                self._vary_component_count(pilot_trial, counts[:pilot_index][::-1], advance)
        return self._select_trial()

    def _vary_component_count(self, best: Trial, counts: Sequence[int], advance: ProgressCallback) -> Trial:
        """Evaluate `counts` in order until one does not improve on `best`, and return the best trial."""
        for count in counts:
            trial = self._run_trial(best.config._replace(component_count=count), advance)
            if trial.sort_key >= best.sort_key:
                break
            best = trial
        return best

    def _run_trial(self, config: MixtureConfig, advance: ProgressCallback) -> Trial:
        """Run EM with `config` on each fold, tune shrinkage and pooling for those components, and return the trial."""
        scales = self._target_scales[config.target]
        fold_components = [
            fit_components(rows, config, scales, self._schedule, ignore_progress)[0] for rows in self._training_sets
        ]

        @functools.cache
        def evaluate_config(candidate: MixtureConfig) -> Trial:
            models = [self._build_model(components, candidate) for components in fold_components]
            predictions = _FoldPredictions(list(zip(models, self._test_sets, strict=True)))
            result = self._scorer.score_predictions(predictions)
            # Without errors, the labels cannot rank the candidates, but the densities can.
            has_errors = result.accuracies.sum() < 1 - 1e-9
            loss = result.losses.sum() if has_errors else predictions.compute_negative_log_likelihood()
            return Trial(candidate, result, (has_errors, loss))

        def tune_config(start: MixtureConfig, candidates: list[MixtureConfig]) -> MixtureConfig:
            start_index = candidates.index(start)
            index = find_local_minimum(lambda i: evaluate_config(candidates[i]).sort_key, start_index, len(candidates))
            return candidates[index]

        config = tune_config(config, [config._replace(shrinkage=value) for value in self._grid.shrinkages])
        if config.covariance_type == "full" and config.component_count > 1:
            config = tune_config(config, [config._replace(pooling=value) for value in self._grid.poolings])
        self.trials.append(evaluate_config(config))
        advance(1)
        return self.trials[-1]

    def _select_trial(self) -> Trial:
        """Return the best of `trials`, or the best with `component_counts[0]` if within 2 standard errors in loss."""
        best = _find_best_trial(self.trials)
        min_count = self._grid.component_counts[0]
        simplest = _find_best_trial(trial for trial in self.trials if trial.config.component_count == min_count)
        weights = self._scorer.weights
        gains = simplest.result.row_losses - best.result.row_losses
        mean_gain = weights @ gains
        standard_error = np.sqrt(weights**2 @ (gains - mean_gain) ** 2)
        return best if mean_gain > max(2 * standard_error, 1e-4) else simplest
