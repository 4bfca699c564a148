"""The models of all positions, over all groups, and their outputs in the shape of the user's positions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched, dispatch
from fastgd.fitting.batched.moments import GroupMoments, merge_group_moments
from fastgd.fitting.batched.solution import GroupSolution
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.classifier import BayesClassifier
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.positions.group_models import GroupModels
from fastgd.models.positions.output_specs import OutputSpec
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.labels import compute_compact_indices, find_class_indices, merge_labels
from fastgd.validation.positions import PositionArray, PositionGroup


@dataclass(eq=False)
class DevianceClassifier(BayesClassifier):
    """A classifier whose input rows are precomputed deviances."""

    temperature: float

    @functools.cached_property
    def deviances(self) -> ScoreQuery:
        offsets = np.where(self.priors > 0, 0, np.inf)
        return ScoreQuery(
            ScoreFunction.build_identity(len(self.classes)), offsets, OutputKind.DEVIANCES, 1 / self.temperature
        )


@dataclass(eq=False)
class Solution:
    """The solved model parameters of each position group, which suffice for prediction without the moments."""

    groups: list[GroupSolution]


@dataclass(eq=False)
class PositionModels:
    """The class moments at every position, and models solved from them on first use. A class may have no rows."""

    shape: tuple[int, ...]  # of the positions
    row_shape: tuple[int, ...]
    classes: Array
    config: ModelConfig
    group_moments: list[GroupMoments]

    def __post_init__(self) -> None:
        self.pending_models: list[list[GroupModels]] = []  # at most one list, which `pop` removes atomically
        self._is_restored = False

    @classmethod
    def from_rows(
        cls,
        data: PositionArray,
        shape: tuple[int, ...],
        groups: list[PositionGroup],
        selection: batched.RowSelection,
        classes: Array,
        config: ModelConfig,
        solve: bool,
    ) -> Self:
        """Return the moments of the `selection` of `data`. With `solve` and enough rows, also solve the models."""
        models = cls(shape, data.X.shape[1:], classes, config, [])
        weight_sums = selection.weight_sums.tolist()
        has_enough_classes = len(weight_sums) > 1 or isinstance(config, DetectorConfig)
        has_enough_rows = min(weight_sums) > 0 and min(max(weight_sums), max(selection.sample_counts.tolist())) > 1
        if solve and has_enough_classes and has_enough_rows:
            group_models = [GroupModels.from_rows(data, group, selection, config, classes) for group in groups]
            models.pending_models.append(group_models)
            models.group_moments = [batch.moments for batch in group_models]
        else:
            pooled = config.method.is_shared
            models.group_moments = [
                GroupMoments.from_rows(data, group, selection, pooled, config.has_automatic_shrinkage)[0]
                for group in groups
            ]
        return models

    @property
    def weight_sums(self) -> Array:
        """The sum of the row weights of each class, (K,)."""
        return self.group_moments[0].weight_sums

    @property
    def has_statistics(self) -> bool:
        """Whether `group_moments` holds the means and scatter. A file saved without statistics omits them."""
        return bool(self.group_moments[0].packed.means.size)

    @functools.cached_property
    def group_models(self) -> list[GroupModels]:
        """The models of each group of positions."""
        return self._build_models()

    @functools.cached_property
    def classifier(self) -> DevianceClassifier:
        """The classifier that converts deviances to labels and probabilities, shared by all positions."""
        priors = check_priors(self.config.priors, self.classes, self.weight_sums)
        return DevianceClassifier(
            self.classes, priors, check_cost(self.config.cost, self.classes), self.config.temperature
        )

    def _build_models(self) -> list[GroupModels]:
        try:
            group_models = self.pending_models.pop()  # finalizing mutates them, so only one thread may get them
        except IndexError:
            group_models = []
        return [batch.finalize_models() for batch in group_models or self._solve_moments()]

    def _solve_moments(self) -> list[GroupModels]:
        if np.count_nonzero(self.weight_sums) > 1 and self.group_moments[0].pooled_totals[1].max() <= 1:
            raise ValueError("Cannot estimate a covariance at any position: every class of y has only 1 sample.")
        check_sample_counts(self.group_moments[0].extract_moments(0), self.config)
        return self._build_nonempty_class_models([None] * len(self.group_moments))

    def _build_nonempty_class_models(self, solutions: Sequence[GroupSolution | None]) -> list[GroupModels]:
        """Return each group's nonempty-class models, from its entry in `solutions`, or from its moments if None."""
        has_rows = self.weight_sums > 0
        config = self.config
        if not has_rows.all():
            config = replace(config, priors=self.classifier.priors[has_rows], cost=None)
        classes = self.classes[has_rows]
        new_indices = np.where(has_rows, compute_compact_indices(has_rows), -1)
        return [
            GroupModels.from_moments(moments.reindex_classes(new_indices, len(classes)), config, classes, solution)
            for moments, solution in zip(self.group_moments, solutions, strict=True)
        ]

    def extract_solution(self) -> Solution:
        """Return `group_models` as a `Solution`, whose layout is independent of the SIMD lane count."""
        _ = self.classifier  # raises while a stream's classes do not match its cost matrix
        return Solution([batch.extract_solution() for batch in self.group_models])

    def restore_solution(self, solution: Solution) -> None:
        """Set `group_models` from `solution`, without solving `group_moments` again."""
        self.group_models = self._build_nonempty_class_models(solution.groups)
        self._is_restored = True

    def to_inference_state(self) -> Self:
        """Return a copy with the solved models, but without the means and scatter."""
        models = replace(self, group_moments=[moments.drop_arrays() for moments in self.group_moments])
        models.restore_solution(self.extract_solution())
        return models

    def _get_pickled_solution(self) -> Solution | None:
        """Return the `Solution` to pickle if `restore_solution` set it, or None if the moments determine it."""
        return self.extract_solution() if self._is_restored else None

    def __reduce__(self) -> Any:
        return (
            type(self),
            (self.shape, self.row_shape, self.classes, self.config, self.group_moments),
            self._get_pickled_solution(),
        )

    def __setstate__(self, solution: Solution) -> None:
        self.restore_solution(solution)

    def check_nodata(self) -> None:
        """Raise ValueError if `group_moments` recorded a no-data sentinel, unless `config.nodata` is None."""
        for moments in self.group_moments:
            moments.check_nodata(self.config.nodata, self.row_shape)

    def check_row_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ValueError unless `shape` is the shape of a training row."""
        if shape != self.row_shape:
            raise ValueError(
                f"X has rows of shape {shape}, but PerPosition was fitted to rows of shape {self.row_shape}."
            )

    def add_classes(self, labels: Array) -> PositionModels:
        """Return a copy whose classes include `labels`."""
        classes = merge_labels(self.classes, labels)
        new_indices = find_class_indices(classes, self.classes)
        return replace(
            self,
            classes=classes,
            group_moments=[moments.reindex_classes(new_indices, len(classes)) for moments in self.group_moments],
        )

    @staticmethod
    def merge_batches(batches: Sequence[PositionModels]) -> PositionModels:
        """Return the merged moments of `batches`, with the `config` of the last batch."""
        if len(batches) == 1:
            return batches[0]
        classes = functools.reduce(merge_labels, (batch.classes for batch in batches))
        batches = [batch.add_classes(classes) for batch in batches]
        PositionModels.check_batches(batches)
        by_group = zip(*(batch.group_moments for batch in batches), strict=True)
        return replace(batches[-1], group_moments=[merge_group_moments(parts) for parts in by_group])

    @staticmethod
    def check_batches(batches: Sequence[PositionModels]) -> None:
        """Raise ValueError unless the moments of `batches` have the same positions and layout."""
        by_group = list(zip(*(batch.group_moments for batch in batches), strict=False))
        is_same_shape = all(batch.shape == batches[-1].shape for batch in batches)
        if not (is_same_shape and all(part.can_merge(parts[0]) for parts in by_group for part in parts)):
            raise ValueError(
                "`estimator` or `neighborhoods` has changed since the first batch. Call fit, or call "
                "partial_fit on a clone."
            )

    def evaluate_output(self, spec: OutputSpec, data: PositionArray) -> Array:
        """Return the output `spec` at every position, with shape (n, *positions) or (n, *positions, K)."""
        self.check_row_shape(data.X.shape[1:])
        output = self._compute_output(spec, data)
        return output.reshape(len(output), *self.shape, *output.shape[2:])

    def _compute_output(self, spec: OutputSpec, data: PositionArray) -> Array:
        if spec.name == "labels" and self.config.cost is None:
            class_indices = self.score_rows(self.group_models, data, returns_labels=True)
            classes = self.group_models[0].classes
            labels_are_indices = classes.dtype == np.int64 and classes[0] == 0 and classes[-1] == len(classes) - 1
            return class_indices if labels_are_indices else classes[class_indices]
        deviances = self.score_rows(self.group_models, data)
        if not (has_prior := self.classifier.priors > 0).all():
            finite_deviances = deviances[:, :, has_prior[self.weight_sums > 0]]
            deviances = np.zeros((*deviances.shape[:2], len(has_prior)), deviances.dtype)
            deviances[:, :, has_prior] = finite_deviances
        output = dispatch.run_internal_query(spec.get_query(self.classifier), deviances.reshape(-1, len(has_prior)))
        return output.reshape(*deviances.shape[:2], *output.shape[1:])

    def score_rows(self, group_models: list[GroupModels], data: PositionArray, returns_labels: bool = False) -> Array:
        """Return the class indices, (n, positions), or the deviances, (n, positions, K), under `group_models`."""
        return self.concatenate_groups([batch.score_rows(data, returns_labels) for batch in group_models], axis=1)

    def extract_position(self, position: int) -> tuple[Moments, CovarianceEstimate | None]:
        """Return the moments and covariance estimate for an unbatched model at the flat index `position`."""
        group_index, index = self._position_locations[position].tolist()
        return self.group_moments[group_index].extract_moments(index), self.group_models[group_index].extract_estimate(
            index
        )

    def get_diagnostic(self, diagnostic_index: int) -> Array:
        """Return the solver diagnostic `diagnostic_index` of all positions, with shape (positions,)."""
        return self.concatenate_groups([batch.get_diagnostic(diagnostic_index) for batch in self.group_models])

    def concatenate_groups(self, arrays: list[Array], axis: int = 0) -> Array:
        """Concatenate `arrays`, one per position group, along `axis`, and sort that axis by position."""
        if len(arrays) == 1:
            return arrays[0]
        order = np.concatenate([moments.group.positions for moments in self.group_moments]).argsort()
        return np.concatenate(arrays, axis).take(order, axis)

    @functools.cached_property
    def _position_locations(self) -> Array:
        """The index of each position's group and its index within the group, (positions, 2)."""
        sizes = enumerate(len(moments.group) for moments in self.group_moments)
        return self.concatenate_groups([np.column_stack([np.full(size, i), np.arange(size)]) for i, size in sizes])
