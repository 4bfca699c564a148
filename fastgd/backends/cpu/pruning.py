"""Scorers that drop a class once its partial distance can no longer affect the output."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.float32_screening import Margin
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer, recompute_rows
from fastgd.chunking import iterate_chunks
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.pruning import PruningWorkspace, allocate_pruning_workspace, get_pruning_kernel
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.columns import Matrix, get_kernel_operands

_MIN_FEATURE_COUNT = 24  # below this, regrouping a row costs as much as scoring it
_STAGE_END_FRACTIONS = (0.26, 0.36, 0.5, 0.68)  # of the factor's rows
_PRUNED_DEVIANCE = 1e30  # large enough to have no effect on the output
_MAX_BLOCK_BYTES = 8 << 20


class PrunedScorer(Scorer):
    """A `Scorer` for label queries, which skips a class once its partial distance exceeds the best complete one."""

    def __init__(
        self, query: ScoreQuery, input_dtype: np.dtype, working_dtype: np.dtype, margin: Margin | None
    ) -> None:
        super().__init__(query, input_dtype, working_dtype, margin)
        class_count = query.score_function.output_count
        feature_count = query.score_function.columns.size
        self._stage_ends = _compute_stage_ends(self.packed_model.factors.panels_per_group)
        self.cycles_per_row = self.cycles_per_row // 3 + 3 * feature_count
        # Surviving rows must fill tiles, so a block holds several tiles for each class.
        max_tile_count = _MAX_BLOCK_BYTES // ((feature_count + class_count) * working_dtype.itemsize * self.lane_count)
        self.block_tile_count = max(1, min(class_count * (4 if feature_count < 128 else 12), max_tile_count))

    def run_kernel(self, X: Matrix, values: Array, labels: Array, flagged: Array) -> int:
        tile_count = -(-len(X) // self.lane_count)
        block_count = -(-tile_count // self.block_tile_count)
        workspace = self._allocate_workspace(self.lane_count * -(-tile_count // block_count), stores_deviances=False)
        return self._call_pruning_kernel(X, labels, flagged, workspace)

    def _allocate_workspace(self, block_row_count: int, stores_deviances: bool) -> PruningWorkspace:
        batch_tile_count = min(self.max_block_tile_count, 4)
        return allocate_pruning_workspace(self.packed_model, block_row_count, batch_tile_count, stores_deviances)

    def _call_pruning_kernel(self, X: Matrix, labels: Array, flagged: Array, workspace: PruningWorkspace) -> int:
        kernel = get_pruning_kernel(self.input_dtype, self.working_dtype)
        return kernel(*get_kernel_operands(X), self.packed_model, self._stage_ends, labels, flagged, workspace)


class PrunedDevianceScorer(PrunedScorer):
    """A scorer for outputs that depend only on the deviances within `margin` of the minimum."""

    def __init__(
        self, query: ScoreQuery, input_dtype: np.dtype, working_dtype: np.dtype, margin: Margin | None
    ) -> None:
        super().__init__(query, input_dtype, working_dtype, margin)
        class_count = query.score_function.output_count
        reduction_query = replace(
            query, score_function=ScoreFunction.build_identity(class_count), offsets=np.zeros(class_count)
        )
        self._reduction_scorer = Scorer(reduction_query, working_dtype, working_dtype)

    def run_kernel(self, X: Matrix, values: Array, labels: Array, flagged: Array) -> int:
        block_row_count = min(self.block_tile_count, -(-len(X) // self.lane_count)) * self.lane_count
        workspace = self._allocate_workspace(block_row_count, stores_deviances=True)
        unused_output = np.empty(block_row_count, np.int64)
        block_values = np.empty((block_row_count, values.shape[1]), self.working_dtype)
        flagged_count = 0
        for span in iterate_chunks(len(X), 1, block_row_count):
            row_count = span.stop - span.start
            workspace.deviances.fill(_PRUNED_DEVIANCE)
            new_count = self._call_pruning_kernel(X[span], unused_output, flagged[flagged_count:], workspace)
            flagged[flagged_count : flagged_count + new_count] += span.start
            flagged_count += new_count
            self._reduction_scorer.run_kernel(workspace.deviances.T[:row_count], block_values, labels, unused_output)
            values[span] = block_values[:row_count]
        return flagged_count

    def _resolve_flagged_rows(self, X: Matrix, out: Array, row_indices: Array) -> None:
        recompute_rows(get_general_scorer(self.query, self.input_dtype, self.working_dtype), X, out, row_indices)


def supports_pruning(score_function: ScoreFunction) -> bool:
    """Return whether `score_function` has one triangular factor per class and `_MIN_FEATURE_COUNT` or more features."""
    is_triangular = (
        score_function.kind is ScoreKind.WHITENED and score_function.triangular and score_function.projection is None
    )
    return is_triangular and score_function.columns.size >= _MIN_FEATURE_COUNT


def compute_pruning_order(separation: Array) -> Array:
    """Return a (d,) column order in which wrong classes are pruned early. The order affects only rounding.

    Columns with a high `separation` of the means come first. A golden-ratio sequence spreads them out, since
    adjacent columns tend to be correlated.
    """
    if separation.size < _MIN_FEATURE_COUNT:
        return np.arange(separation.size)
    divisors = np.arange(1, separation.size + 1) * 0.6180339887 % 1
    return np.argsort(-separation / divisors, kind="stable")


def compute_halfway_deviances(scorer: Scorer, X: Array) -> Array:
    """Return the (n, K) partial deviances of `X` over the first half of the rows of each factor of `scorer`.

    The factors are triangular, so this is a quarter of the multiply-adds.
    """
    factors = scorer.packed_model.factors
    panel_count = factors.panels_per_group // 2
    biases = factors.biases.reshape(factors.group_count, -1)[:, : panel_count * PANEL_ROWS]
    return scorer.compute_deviances(X, factors._replace(panels_per_group=panel_count, biases=biases.flatten()))


def _compute_stage_ends(panel_count: int) -> Array:
    """Return the panel index at which each pruning stage ends, for a factor of `panel_count` panels.

    The first stage must be long enough to predict the best class, and each later one to amortize its regrouping.
    """
    ends = [max(round(0.18 * panel_count), min(6, round(0.36 * panel_count)))]
    for fraction in _STAGE_END_FRACTIONS:
        if (end := round(fraction * panel_count)) >= ends[-1] + 3:
            ends.append(end)
    return np.array([*ends, panel_count])
