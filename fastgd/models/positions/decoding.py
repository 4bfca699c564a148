"""Cross-validated scores for the true labels and for permutations, computed in blocks of positions."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.batched import map_tasks
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.progress import ProgressCallback
from fastgd.chunking import ChunkBudget, compute_chunk_size
from fastgd.fitting.batched.moments import GroupMoments, select_rows
from fastgd.models.config import ModelConfig
from fastgd.models.positions.metrics import Metric
from fastgd.models.positions.output_specs import DECISION, LABELS, LOG_PROBABILITIES
from fastgd.models.positions.permutations import PermutationScheme, Split
from fastgd.models.positions.permuted_lda import PermutedLDA
from fastgd.models.positions.position_models import PositionModels
from fastgd.validation.memory import check_memory
from fastgd.validation.positions import PositionArray, PositionGroup, build_position_groups

_BLOCK_BUDGET = 4 * ChunkBudget.HOST_MEMORY  # for all the arrays of a block of positions together
_BLOCK_ALIGNMENT = 16  # in positions, so that a block fills its SIMD vectors
_MIN_MERGED_FOLD_WORK = 3e7  # multiply-adds in the scatter of all rows, below which merging fold moments is slower


@dataclass(eq=False)
class DecodingTask:
    """The data and the settings of one call of `decode`."""

    data: PositionArray
    codes: Array
    classes: Array
    config: ModelConfig
    splits: list[Split]
    metric: Metric
    permutations: PermutationScheme
    generalize: bool
    pooled: bool  # as in `ScoringPlan`

    @limit_blas_threads
    def compute_scores(
        self, groups: list[PositionGroup], advance: ProgressCallback, inspect_models: Callable[[PositionModels], None]
    ) -> tuple[Array, Array]:
        """Return the (splits, positions, tested positions) scores of `groups`, and each permutation's mean over splits.

        Pooled splits count as one. `inspect_models` receives every model that is fitted to the true labels.
        """
        X = self.data.X
        position_count = sum(map(len, groups))
        tested_count = position_count if self.generalize else 1
        score_count = 1 if self.pooled else len(self.splits)
        shape = (score_count + self.permutations.count, position_count, tested_count)
        check_memory(shape, "Scores", "Use fewer positions or a lower n_permutations.")
        scores = np.empty((score_count, position_count, tested_count))
        null_scores = np.empty((self.permutations.count, position_count, tested_count))
        all_positions = X.reshape(*X.shape[:2], position_count) if self.generalize else None
        for group in self._iterate_blocks(groups, tested_count):
            self._check_values(group)
            block = _Block.from_group(self, group, all_positions)
            scores[:, group.positions] = block.compute_scores(np.arange(len(X)), inspect_models)
            advance(len(group))
            for permutation_slice, block_scores in block.iterate_null_scores():
                null_scores[permutation_slice, group.positions] = block_scores
                advance(len(group) * len(block_scores))
        return scores, null_scores

    def score_predictions(self, predictions: Iterable[Array], codes: Array) -> Array:
        """Return `metric` of each split's `predictions` against `codes`, or of their concatenation if `pooled`.

        The last axis of both arguments indexes the rows.
        """
        tests = [test for _, test in self.splits]
        if self.pooled:
            predictions = [np.concatenate(list(predictions), axis=-1)]
            tests = [np.concatenate(tests)]
        pairs = zip(predictions, tests, strict=True)
        return np.array([self.metric.compute_score(predicted, codes[..., test]) for predicted, test in pairs])

    @property
    def scored_row_count(self) -> int:
        """The largest number of test rows whose predictions are in memory at once."""
        sizes = [len(test) for _, test in self.splits]
        return sum(sizes) if self.pooled else max(sizes)

    def _iterate_blocks(self, groups: list[PositionGroup], tested_count: int) -> Iterator[PositionGroup]:
        n = max(len(self.codes), self.scored_row_count)
        class_count = len(self.classes)
        covariance_count = 1 if self.config.method.is_shared else class_count
        for group in groups:
            d = group.flat_indices.shape[1]
            split_size = d * (covariance_count * d + n * bool(self.permutations.count))
            position_size = n * (tested_count * class_count + d) + len(self.splits) * split_size
            step = _BLOCK_ALIGNMENT * compute_chunk_size(_BLOCK_ALIGNMENT * position_size, _BLOCK_BUDGET)
            yield from (group.take_positions(slice(start, start + step)) for start in range(0, len(group), step))

    def _check_values(self, group: PositionGroup) -> None:
        selection = select_rows(self.codes, None, len(self.classes))
        moments = GroupMoments.from_rows(self.data, group, selection, pooled=True)[0]
        moments.inspect_rows(self.data, None)
        moments.check_nodata(self.config.nodata, self.data.X.shape[1:])


@dataclass(eq=False)
class _Block:
    """A contiguous copy, `data`, of the features of P positions, which every split and permutation reads."""

    task: DecodingTask
    data: PositionArray
    group: PositionGroup
    all_positions: Array | None  # (n, d, positions), to test each model at every position

    @classmethod
    def from_group(cls, task: DecodingTask, group: PositionGroup, all_positions: Array | None) -> _Block:
        X = np.ascontiguousarray(task.data.take_elements(slice(None), group.flat_indices.T))
        (dense_group,) = build_position_groups(X.shape[1:], None)[1]
        block_group = PositionGroup(dense_group.positions, dense_group.flat_indices, group.feature_counts)
        return cls(task, PositionArray(X, task.data.input_epsilon), block_group, all_positions)

    def compute_scores(self, order: Array, inspect_models: Callable[[PositionModels], None] | None = None) -> Array:
        """Return the scores, (splits, P, tested positions), of the rows `X[order]` under the original labels."""
        return self.task.score_predictions(self._predict_splits(order, inspect_models), self.task.codes)

    def _predict_splits(self, order: Array, inspect_models: Callable[[PositionModels], None] | None) -> Iterator[Array]:
        task = self.task
        for models, (_, test) in zip(self._fit_splits(order), task.splits, strict=True):
            if inspect_models:
                inspect_models(models)
            score_spec = DECISION if len(models.classes) == 2 else LOG_PROBABILITIES
            test_data = PositionArray(self._get_test_rows(order[test]), self.data.input_epsilon)
            output = models.evaluate_output(score_spec if task.metric.needs_scores else LABELS, test_data)
            output = output.reshape(len(test), -1, len(self.group), math.prod(output.shape[2:])).T
            yield output if task.metric.needs_scores else task.classes.searchsorted(output[0])

    def _get_test_rows(self, row_indices: Array) -> Array:
        """Return `data.X[row_indices]`. If `all_positions` is set, return one broadcast row per row and position."""
        if self.all_positions is None:
            return np.asarray(self.data.X[row_indices])
        rows = self.all_positions[row_indices].mT.reshape(-1, self.data.X.shape[1], 1)
        return np.broadcast_to(rows, (len(rows), *self.data.X.shape[1:]))

    def iterate_null_scores(self) -> Iterator[tuple[slice, Array]]:
        """Yield (permutation slice, scores averaged over splits), with scores of shape (block, P, tested positions)."""
        task = self.task
        X = self.data.X
        if not task.permutations.count:
            return

        def prepare_split(split: Split) -> PermutedLDA | None:
            return PermutedLDA.from_split(
                X, self.group.feature_counts, task.codes, task.classes, split, task.config, self.all_positions
            )

        def score_by_refits(block: tuple[slice, Array]) -> tuple[slice, Array]:
            permutation_slice, orders = block
            return permutation_slice, np.array([self.compute_scores(order).mean(axis=0) for order in orders])

        def score_by_updates(block: tuple[slice, Array]) -> tuple[slice, Array]:
            permutation_slice, orders = block
            labelings = task.codes[orders.argsort(axis=1)]
            predictions = (fold.predict_labelings(labelings, task.metric) for fold in folds)
            return permutation_slice, task.score_predictions(predictions, labelings[:, None]).mean(axis=0).swapaxes(
                0, 1
            )

        folds = list(filter(None, map_tasks(prepare_split, task.splits))) if task.permutations.preserves_folds else []
        if len(folds) < len(task.splits):
            yield from map_tasks(score_by_refits, task.permutations.iterate_blocks(1))
            return
        prediction_count = task.scored_row_count * (1 if self.all_positions is None else self.all_positions.shape[2])
        permutation_size = len(task.classes) * max(len(self.group) * max(X.shape[1], prediction_count), 8 * len(X))
        block_size = compute_chunk_size(permutation_size, 2 * ChunkBudget.L2_CACHE)
        yield from map_tasks(score_by_updates, task.permutations.iterate_blocks(block_size))

    def _fit_splits(self, order: Array) -> Iterator[PositionModels]:
        """Return an iterator over the models fitted to the rows `order[train]` of each split."""
        task = self.task
        n, d, position_count = self.data.X.shape
        codes = task.codes[order.argsort()]

        def fit_rows(indices: Array, solve: bool) -> PositionModels:
            selection = select_rows(codes, None, len(task.classes), order[indices])
            return PositionModels.from_rows(
                self.data, (position_count,), [self.group], selection, task.classes, task.config, solve
            )

        is_small = n * d * d * position_count < _MIN_MERGED_FOLD_WORK
        if task.config.has_automatic_shrinkage or is_small or not _is_partition(task.splits, n):
            return (fit_rows(train, solve=True) for train, _ in task.splits)
        return _merge_complements([fit_rows(test, solve=False) for _, test in task.splits], [])


def _is_partition(splits: list[Split], n: int) -> bool:
    """Return whether `splits` is a k-fold partition of `n` rows, with k > 2 and complementary training sets."""
    tests = [test for _, test in splits]
    return len(splits) > 2 and all(
        np.array_equal(np.sort(np.concatenate(indices)), np.arange(n)) for indices in (tests, *splits)
    )


def _merge_complements(folds: list[PositionModels], shared: list[PositionModels]) -> Iterator[PositionModels]:
    """Yield, for each of `folds`, the merged moments of `shared` and all the other folds.

    Bisection needs only additions. Subtracting a fold from the total would lose precision.
    """
    if len(folds) == 1:
        yield PositionModels.merge_batches(shared)
        return
    first_half = folds[: len(folds) // 2]
    second_half = folds[len(folds) // 2 :]
    yield from _merge_complements(first_half, [PositionModels.merge_batches(shared + second_half)])
    yield from _merge_complements(second_half, [PositionModels.merge_batches(shared + first_half)])
