"""Coarse-to-fine grid search over pooling, shrinkage and target."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.progress import ProgressCallback, track_progress
from fastgd.caching import weak_memoize
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import LowRankScatter
from fastgd.models.config import ModelConfig
from fastgd.models.selection.cross_validation import CrossValidation
from fastgd.models.selection.leave_one_out import compute_leave_one_out_terms
from fastgd.models.selection.splits import Fold, HoldoutUnits
from fastgd.models.selection.unscored_classes import find_unscored_classes, include_unscored_classes
from fastgd.models.selection.validation_scores import (
    DevianceTerms,
    ValidationResult,
    ValidationScorer,
    reweight_classes,
)
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.labels import compute_sample_counts

PARAMETER_NAMES = ("pooling", "shrinkage", "target", "df", "temperature")
_MAX_EXHAUSTIVE_CANDIDATE_COUNT = 48
_COARSE_SHRINKAGE_COUNT = 4
_SAMPLE_SIZE_RANGE = 1500, 5000
_MIN_SAMPLE_SIZE = 100  # even with very many classes
_SAMPLE_MULTIPLY_ADDS = 1e10  # for scoring the sample once
_MAX_SAMPLE_DISTANCE_COUNT = 1 << 21
_SCREENING_FRACTION = 1 / 8  # of the test rows
_MIN_SCREENING_SIZE = 400
_MIN_SCREENED_MULTIPLY_ADDS = 1.5e8  # for each candidate; with fewer, its fixed costs dominate
_CALIBRATION_MULTIPLY_ADDS = 6000  # that take as long as the downdate and the calibration of one distance
_FINALIST_COUNT = 3

GridIndex = tuple[int, int, int]  # into the poolings, shrinkages and targets


class ParameterGrid(NamedTuple):
    """The candidate values of each hyperparameter. Numeric sequences are sorted in ascending order."""

    poolings: Sequence[float]
    shrinkages: Sequence[float]
    targets: Sequence[Any]
    dfs: Sequence[float]
    temperatures: Sequence[float]


class _CachingScatter(LowRankScatter):
    """A low-rank scatter that computes its dense matrices once for all candidates."""

    @weak_memoize
    def to_matrices(self) -> Array:
        return super().to_matrices()


@limit_blas_threads
def search_grid(
    data: TrainingData,
    moments: Moments,
    units: HoldoutUnits,
    folds: list[Fold] | None,
    grid: ParameterGrid,
    config: ModelConfig,
    by_loss: bool,
    verbose: bool,
) -> dict[str, Array]:
    """Search `grid`, and return the evaluated candidates in the layout of `GridSearchCV.cv_results_`.

    If `folds` is None, one unit is left out at a time. `by_loss` ranks by log loss first, and not by accuracy.
    """
    if isinstance(scatter := moments.scatter, LowRankScatter):
        moments = replace(moments, parts=(_CachingScatter(scatter.vectors, scatter.groups, scatter.group_count),))
    class_count, feature_count = moments.means.shape
    is_leave_one_out = folds is None
    test_folds = units.sample_folds(_get_sample_size(class_count, feature_count)) if folds is None else folds
    _check_folds(test_folds, units, class_count)

    with track_progress(verbose, None, "candidates") as advance:

        def build_evaluator(splits: list[Fold]) -> _Evaluator:
            validation = CrossValidation(data, splits, units.count_by_class())
            return _Evaluator(validation, moments, config, grid, is_leave_one_out, advance)

        evaluator = build_evaluator(test_folds)
        degrees_of_freedom = len(units.row_indices) - class_count
        is_affordable = _build_cost_filter(grid, degrees_of_freedom < feature_count)
        coarse_indices = _get_coarse_indices(grid, 2 * degrees_of_freedom < class_count * feature_count)
        screening_size = _get_screening_size(len(evaluator.validation.test_indices), class_count, feature_count)
        if screening_size and is_leave_one_out and not _is_exhaustive(grid):
            screener = build_evaluator(units.sample_folds(screening_size))
            _search_coarse_to_fine(screener, coarse_indices, is_affordable, by_loss)
            results = _evaluate_finalists(evaluator, screener.results, by_loss)
        else:
            _search_coarse_to_fine(evaluator, coarse_indices, is_affordable, by_loss)
            results = evaluator.results

    finalists = _rank_candidates(evaluator.results, by_loss)
    ranking = list(dict.fromkeys([finalists[0], *_rank_candidates(results, by_loss)]))
    single_row_mask = find_unscored_classes(units, folds, data.codes).single_row_mask
    unscored_priors = check_priors(config.priors, data.classes, moments.weight_sums)[single_row_mask]
    results = {index: include_unscored_classes(results[index], unscored_priors) for index in ranking}
    columns = _tabulate_results(results, grid, by_loss, set(finalists))
    if isinstance(config.method, PredictiveCovariance):
        columns["param_predictive"] = np.ones(len(results), bool)
    return columns


@dataclass
class _Evaluator:
    """Scores the candidates of `grid` on the test rows of `validation`, and keeps their `results`."""

    validation: CrossValidation
    moments: Moments
    config: ModelConfig
    grid: ParameterGrid
    is_leave_one_out: bool
    advance: ProgressCallback

    def __post_init__(self) -> None:
        self.results: dict[GridIndex, ValidationResult] = {}
        self._scorer = _build_scorer(self.validation, self.moments, self.config, self.grid, self.is_leave_one_out)

    def evaluate_candidates(self, indices: Iterable[GridIndex]) -> None:
        """Add each of `indices` to `results`, unless it is there."""
        for index in itertools.filterfalse(self.results.__contains__, indices):
            self.results[index] = self._scorer.score_predictions(self._compute_terms(index))
            self.advance(1)

    def _compute_terms(self, index: GridIndex) -> DevianceTerms:
        pooling, shrinkage, target = (axis[i] for axis, i in zip(self.grid, index, strict=False))
        estimator = cast(RegularizedCovariance, self.config.method)
        config = replace(self.config, method=replace(estimator, pooling=pooling, shrinkage=shrinkage, target=target))
        if self.is_leave_one_out:
            update = compute_leave_one_out_terms(self.moments, config, self.validation, allow_float32=True)
            if update is not None and not update.needs_refit.any():
                return update.terms
        return self.validation.refit_folds(config)


def _search_coarse_to_fine(
    evaluator: _Evaluator, coarse_indices: list[GridIndex], is_affordable: Callable[[GridIndex], bool], by_loss: bool
) -> None:
    """Evaluate `coarse_indices`, and then the affordable neighbors of the best candidate until none is better."""
    grid = evaluator.grid
    evaluator.evaluate_candidates(coarse_indices)
    # Log loss is smooth where accuracy is piecewise constant, so it is minimized first.
    for loss_first in dict.fromkeys([True, by_loss]):
        step = max(_get_coarse_stride(grid) // (2 if loss_first else 4), 1)
        best_index = _rank_candidates(evaluator.results, loss_first)[0]
        while step:
            center = best_index
            evaluator.evaluate_candidates(filter(is_affordable, _get_neighbor_indices(center, step, grid)))
            best_index = _rank_candidates(evaluator.results, loss_first)[0]
            step = step // 2 if best_index == center else step


def _evaluate_finalists(
    evaluator: _Evaluator, screened: dict[GridIndex, ValidationResult], by_loss: bool
) -> dict[GridIndex, ValidationResult]:
    """Evaluate the best candidates of `screened`, and return their results together with estimates for the others.

    An estimate is the result of the screening's winner, plus the candidate's difference from it in the screening.
    """
    ranking = _rank_candidates(screened, by_loss)
    # Adjacent shrinkages score almost alike, so each pair of a pooling and a target contributes one alternative.
    alternatives: dict[tuple[int, int], GridIndex] = {}
    for index in _rank_candidates(screened, by_loss=True):
        alternatives.setdefault((index[0], index[2]), index)
    evaluator.evaluate_candidates(list(dict.fromkeys([ranking[0], *alternatives.values()]))[:_FINALIST_COUNT])
    winner = evaluator.results[ranking[0]]
    accuracy_offset = winner.accuracies - screened[ranking[0]].accuracies
    loss_offset = winner.losses - screened[ranking[0]].losses
    estimates = {
        index: result._replace(
            accuracies=np.maximum(result.accuracies + accuracy_offset, 0), losses=result.losses + loss_offset
        )
        for index, result in screened.items()
    }
    return estimates | evaluator.results


def add_params_column(columns: dict[str, Array]) -> dict[str, Any]:
    """Return `columns` with the added key "params": one dictionary of hyperparameters for each candidate."""
    names = [key.removeprefix("param_") for key in columns if key.startswith("param_")]
    rows = zip(*(columns[f"param_{name}"].tolist() for name in names), strict=True)
    return {**columns, "params": [dict(zip(names, row, strict=True)) for row in rows]}


def _rank_candidates(results: dict[GridIndex, ValidationResult], by_loss: bool) -> list[GridIndex]:
    """Return the keys of `results` from best to worst: by log loss first if `by_loss`, else by accuracy first.

    Scores are rounded, so that rounding error does not break ties.
    """

    def compute_sort_key(index: GridIndex) -> tuple[float, ...]:
        negative_accuracy = -statistics.fmean(results[index].accuracies.tolist())
        loss = statistics.fmean(results[index].losses.tolist())
        primary, secondary = (loss, negative_accuracy) if by_loss else (negative_accuracy, loss)
        return round(primary, 10), round(secondary, 6), *index

    return sorted(results, key=compute_sort_key)


def _tabulate_results(
    results: dict[GridIndex, ValidationResult], grid: ParameterGrid, by_loss: bool, finalists: set[GridIndex]
) -> dict[str, Array]:
    """Return `results`, which are in rank order, as the columns of `cv_results_`.

    The rows are sorted by pooling, target and shrinkage. The scores of all but the `finalists` are estimates.
    """
    indices = sorted(results, key=lambda index: (index[0], index[2], index[1]))
    ranks = {index: rank for rank, index in enumerate(results, 1)}
    scores = np.array([-results[index].losses if by_loss else results[index].accuracies for index in indices]).T
    columns = {
        "param_pooling": np.array([grid.poolings[i] for i, _, _ in indices]),
        "param_shrinkage": np.array([grid.shrinkages[j] for _, j, _ in indices]),
        "param_target": np.array([grid.targets[k] for _, _, k in indices]),
        "param_df": np.array([results[index].df for index in indices]),
        "param_temperature": np.array([results[index].temperature for index in indices]),
        **{f"split{split}_test_score": row for split, row in enumerate(scores)},
        "mean_test_score": scores.mean(axis=0),
        "std_test_score": scores.std(axis=0),
        "rank_test_score": np.array([ranks[index] for index in indices]),
    }
    if len(finalists) < len(results):
        columns["is_estimated"] = np.array([index not in finalists for index in indices])
    return columns


def _get_coarse_indices(grid: ParameterGrid, has_few_rows: bool) -> list[GridIndex]:
    """Return the indices of `grid` to evaluate first: all, if there are at most `_MAX_EXHAUSTIVE_CANDIDATE_COUNT`.

    Otherwise they cover up to `_COARSE_SHRINKAGE_COUNT` shrinkages at the middle pooling and the last pooling.
    """
    poolings, shrinkages, targets = (range(len(axis)) for axis in grid[:3])
    if _is_exhaustive(grid):
        return list(itertools.product(poolings, shrinkages, targets))
    last = poolings[-1]
    stride = _get_coarse_stride(grid)
    indices = itertools.product(sorted({last // 2, last}), shrinkages[stride // 2 :: stride], targets)
    # With few rows, partial pooling with a diagonal target costs as much as all other candidates together. It is
    # evaluated only as a neighbor of the best candidate.
    return [(i, j, k) for i, j, k in indices if i == last or not (has_few_rows and grid.targets[k] == "diagonal")]


def _build_cost_filter(grid: ParameterGrid, is_wide: bool) -> Callable[[GridIndex], bool]:
    """Return a predicate for the candidates of `grid` that are worth their time. All are, unless `is_wide`.

    Then partial pooling is rejected without shrinkage, where it needs a repair and a refit for each fold. So it is with
    a diagonal target, where each class in each fold factorizes an (n, n) matrix.
    """

    def is_affordable(index: GridIndex) -> bool:
        i, j, k = index
        is_partially_pooled = grid.poolings[i] < grid.poolings[-1] == 1
        return not (is_wide and is_partially_pooled and (grid.targets[k] == "diagonal" or not grid.shrinkages[j]))

    return is_affordable


def _is_exhaustive(grid: ParameterGrid) -> bool:
    return len(grid.poolings) * len(grid.shrinkages) * len(grid.targets) <= _MAX_EXHAUSTIVE_CANDIDATE_COUNT


def _get_coarse_stride(grid: ParameterGrid) -> int:
    return -(-len(grid.shrinkages) // _COARSE_SHRINKAGE_COUNT)


def _get_neighbor_indices(center: GridIndex, step: int, grid: ParameterGrid) -> list[GridIndex]:
    """Return the indices of `grid` that differ from `center` by `step` in shrinkage index or 1 in pooling index."""
    neighbors = np.array([[0, -step, 0], [0, step, 0], [-1, 0, 0], [1, 0, 0]]) + center
    return [(i, j, k) for i, j, k in neighbors.clip(0, [len(axis) - 1 for axis in grid[:3]]).tolist()]


def _get_sample_size(class_count: int, feature_count: int) -> float:
    """Return `_SAMPLE_MULTIPLY_ADDS / (K d^2)`, clipped to `_SAMPLE_SIZE_RANGE` and reduced for a large K."""
    sample_size = float(np.clip(_SAMPLE_MULTIPLY_ADDS / (class_count * feature_count**2), *_SAMPLE_SIZE_RANGE))
    return min(sample_size, max(_MAX_SAMPLE_DISTANCE_COUNT / class_count, _MIN_SAMPLE_SIZE))


def _get_screening_size(row_count: int, class_count: int, feature_count: int) -> float | None:
    """Return how many of `row_count` test rows to screen the candidates on, or None if that would save little time."""
    screening_size = max(_SCREENING_FRACTION * row_count, _MIN_SCREENING_SIZE)
    multiply_adds = row_count * class_count * (feature_count**2 + _CALIBRATION_MULTIPLY_ADDS)
    return screening_size if row_count > 2 * screening_size and multiply_adds > _MIN_SCREENED_MULTIPLY_ADDS else None


def _check_folds(folds: list[Fold], units: HoldoutUnits, class_count: int) -> None:
    """Raise ValueError if `folds` is empty."""
    if not folds:
        raise ValueError(
            "No row can be held out and scored: no split of cv has a class with positive sample_weight in both its "
            "training set and its test set. At least one class needs 2 rows, in 2 different groups if groups is "
            f"given. Got {units.unit_count} distinct rows or groups in {class_count} classes."
        )


def _build_scorer(
    validation: CrossValidation, moments: Moments, config: ModelConfig, grid: ParameterGrid, is_leave_one_out: bool
) -> ValidationScorer:
    """Return the `ValidationScorer` for the test rows of `validation`.

    Class weights are scaled to the priors if `config.priors` is set or `is_leave_one_out` is true.
    """
    classes = validation.data.classes
    codes = validation.data.codes[validation.test_indices]
    weights = validation.test_weights
    if is_leave_one_out:
        split_indices = np.zeros(len(codes), np.intp)
        sample_count = float(len(codes))
    else:
        split_indices = np.arange(len(validation.folds)).repeat([len(fold.test_indices) for fold in validation.folds])
        sample_count = compute_sample_counts(weights).sum()
    if is_leave_one_out or config.priors is not None:
        weights = reweight_classes(weights, codes, check_priors(config.priors, classes, moments.weight_sums))
    weights = weights / np.maximum(np.bincount(split_indices, weights), 1e-300)[split_indices]
    cost_matrix = check_cost(config.cost, classes)
    return ValidationScorer(codes, weights, split_indices, sample_count, cost_matrix, grid.dfs, grid.temperatures)
