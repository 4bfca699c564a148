"""A detector at every position, with each threshold calibrated like that of an unbatched detector."""

import contextlib
import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.batched.moments import GroupMoments, merge_group_moments, select_rows
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.null_distributions import NullDistribution
from fastgd.models.outliers.calibration import Calibration, WeightedDistances
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.constraints import CONSTRAINT_KINDS, get_group_columns
from fastgd.models.outliers.fitting import Checkpoint, can_calibrate, fit_detector, resample_checkpoint
from fastgd.models.outliers.held_out_distances import HeldOutEntries, downdate_distances, needs_refits
from fastgd.models.outliers.model import DetectorModel
from fastgd.models.outliers.sample import RowSample
from fastgd.models.outliers.saturation import compute_limit, saturate_values
from fastgd.models.outliers.sentinels import build_position_penalty
from fastgd.models.outliers.tails import apply_gaussian_tail
from fastgd.models.positions.group_models import GroupModels
from fastgd.models.positions.null_distributions import compute_null_distributions
from fastgd.models.positions.output_specs import OutputSpec
from fastgd.models.positions.position_models import PositionModels, Solution
from fastgd.scoring.positions import HingePenalty
from fastgd.validation.magnitudes import ScoreOverflowError
from fastgd.validation.positions import PositionArray, PositionGroup


class Thresholds(NamedTuple):
    """The null distribution, calibration and constraint violation rates of the distances, indexed by position."""

    null_distribution: NullDistribution
    calibration: Calibration | None
    violation_rates: Array
    group_masks: Array  # (P, d) or (P, 0): the features whose dependencies are enforced, if only some are


@dataclass(eq=False)
class DetectorSolution(Solution):
    """A `Solution` with the detectors' `thresholds` and `nodata_limits`."""

    thresholds: Thresholds
    nodata_limits: Array | None = None


class PositionCheckpoint(NamedTuple):
    """The `group_moments` and `thresholds` of the rows fitted before `PositionDetectors.sample` was started."""

    group_moments: list[GroupMoments]
    thresholds: Thresholds | None

    def extract_checkpoint(self, group_index: int, index: int) -> Checkpoint:
        """Return the unbatched `Checkpoint` of position `index` in group `group_index`."""
        moments = self.group_moments[group_index].extract_moments(index)
        if self.thresholds is None:
            return Checkpoint(moments)
        null_distribution, calibration, violation_rates, group_masks = self.thresholds
        position = self.group_moments[group_index].group.positions[index]
        return Checkpoint(
            moments,
            NullDistribution._make(np.asarray(values)[position] for values in null_distribution),
            None if calibration is None else calibration.select_position(position),
            violation_rates[position],
            np.flatnonzero(group_masks[position]),
        )


@dataclass(eq=False)
class PositionDetectors(PositionModels):
    """One outlier detector per position. `sample` holds flattened rows, and is set only during `partial_fit`."""

    config: DetectorConfig
    sample: RowSample | None = None  # of the rows since `checkpoint`
    checkpoint: PositionCheckpoint | None = None
    nodata_limits: Array | None = None  # (2, elements of a row): the innermost sentinels of the excluded rows

    @functools.cached_property
    def _calibrated_models(self) -> tuple[list[GroupModels], Thresholds]:
        group_models = self._build_models()
        return group_models, _fit_thresholds(self, group_models)

    @functools.cached_property
    def group_models(self) -> list[GroupModels]:
        return self._calibrated_models[0]

    @property
    def thresholds(self) -> Thresholds:
        """The distributions that convert distances to p-values and decisions."""
        return self._calibrated_models[1]

    @functools.cached_property
    def distance_thresholds(self) -> Array:
        """The squared distance above which a row is an outlier, for each position."""
        null_distribution, calibration, *_ = self.thresholds
        if calibration is None:
            return null_distribution.compute_upper_quantiles(self.config.contamination)
        return calibration.compute_quantiles(np.array([self.config.contamination]))[:, 0]

    @functools.cached_property
    def penalties(self) -> list[HingePenalty | None]:
        """The penalty for no-data sentinels in each group of positions, or None if the fit found no sentinel."""
        if (limits := self.nodata_limits) is None:
            return [None] * len(self.group_moments)
        return [build_position_penalty(_gather_nodata_limits(limits, moments.group)) for moments in self.group_moments]

    def extract_limits(self, position: int) -> Array | None:
        """Return the (2, d) `nodata_limits` of the features of `position`, or None if it has no sentinel."""
        if self.nodata_limits is None:
            return None
        group = next(moments.group for moments in self.group_moments if position in moments.group.positions)
        index = group.positions.tolist().index(position)
        limits = self.nodata_limits[:, group.flat_indices[index, : group.feature_counts[index]]]
        return None if np.isnan(limits).all() else limits

    def get_checkpoint(self) -> PositionCheckpoint | None:
        """Return the checkpoint of the rows that `sample` does not represent."""
        return self.checkpoint if self.sample is not None else self.checkpoint or self.build_checkpoint()

    def build_checkpoint(self) -> PositionCheckpoint | None:
        """Return a checkpoint of `group_moments` and `thresholds`, or None if `weight_sums` is all zero."""
        if not self.weight_sums.any():
            return None
        with contextlib.suppress(ValueError):  # a stream may have too few rows for a model
            return PositionCheckpoint(self.group_moments, self.thresholds)
        return PositionCheckpoint(self.group_moments, None)

    def extract_solution(self) -> DetectorSolution:
        return DetectorSolution(super().extract_solution().groups, self.thresholds, self.nodata_limits)

    def restore_solution(self, solution: Solution) -> None:
        assert isinstance(solution, DetectorSolution)
        super().restore_solution(solution)
        self._calibrated_models = self.group_models, solution.thresholds
        self.nodata_limits = solution.nodata_limits
        self.sample = None
        self.checkpoint = None

    def _get_pickled_solution(self) -> Solution | None:
        with contextlib.suppress(ValueError):  # a stream may have too few rows for a model
            return self.extract_solution()
        return None

    def _compute_output(self, spec: OutputSpec, data: PositionArray) -> Array:
        try:
            distances = self.score_rows(self.group_models, data)[:, :, 0]
        except ScoreOverflowError:
            data = replace(data, X=saturate_values(data.X, self._value_limits))
            distances = self.score_rows(self.group_models, data)[:, :, 0]
        if spec.name != "distances":
            self._add_penalties(distances, data.X)
        if spec.name == "p_values":
            null_distribution, calibration, *_ = self.thresholds
            return (calibration or null_distribution).compute_p_values(distances).astype(distances.dtype)
        if spec.name in ("distances", "scores"):
            return distances if spec.name == "distances" else -distances
        margins = (self.distance_thresholds - distances).astype(distances.dtype)
        return margins if spec.name == "decision" else np.where(margins < 0, -1, 1)

    def _add_penalties(self, distances: Array, X: Array) -> None:
        """Add the no-data sentinel `penalties` of the rows `X` to their (n, positions) `distances`, in place."""
        for moments, penalty in zip(self.group_moments, self.penalties, strict=True):
            if penalty is None:
                continue
            group = moments.group
            for span in iterate_chunks(len(X), group.flat_indices.size, ChunkBudget.L2_CACHE):
                rows = X[span].reshape(-1, math.prod(self.row_shape))[:, group.flat_indices]
                distances[span, group.positions] += penalty.compute_penalties(rows.swapaxes(0, 1)).T

    @functools.cached_property
    def _value_limits(self) -> Array:
        """The magnitudes, with shape `row_shape`, at which inputs are saturated to prevent overflow of the scores."""
        limits = np.full(math.prod(self.row_shape), np.inf)
        for batch in self.group_models:
            score_function = batch.extract_solution().score_function
            assert score_function.factors is not None
            with np.errstate(divide="ignore"):
                scales = 1 / np.linalg.norm(score_function.factors[:, 0], axis=1)
            np.minimum.at(limits, batch.moments.group.flat_indices, compute_limit(scales, score_function.center))
        return limits.reshape(self.row_shape)


def _gather_nodata_limits(limits: Array, group: PositionGroup) -> Array:
    """Return the (2, P, d) `limits` of the elements that the positions of `group` read, with NaN for padding."""
    is_feature = np.arange(group.flat_indices.shape[1]) < group.feature_counts[:, None]
    return np.where(is_feature, limits[:, group.flat_indices], np.nan)


def _fit_thresholds(detectors: PositionDetectors, group_models: list[GroupModels]) -> Thresholds:
    """Return the `Thresholds` of `detectors`, and write the enforced constraints into `group_models`."""
    parameters = detectors.concatenate_groups([compute_null_distributions(batch) for batch in group_models])
    null_distribution = NullDistribution._make(parameters.T)
    violation_rates = np.zeros((len(parameters), len(CONSTRAINT_KINDS)))
    entries = _build_held_out_entries(detectors)
    unbatched = _fit_constrained_positions(detectors, group_models, None if entries is None else entries.sample)
    max_feature_count = max(moments.feature_count for moments in detectors.group_moments)
    group_masks = np.zeros((len(parameters), max_feature_count if unbatched else 0), bool)
    checkpoint = detectors.checkpoint
    old_distribution, old_calibration, *_ = (checkpoint and checkpoint.thresholds) or (None, None)
    config = detectors.config
    if entries is not None:
        held_out = _compute_held_out_distances(detectors, group_models, entries, list(unbatched))
        if checkpoint is not None:
            previous = Checkpoint(checkpoint.group_moments[0].extract_moments(0), old_distribution, old_calibration)
            held_out = held_out.append_distances(resample_checkpoint(previous, null_distribution, entries.sample))
        calibration = Calibration.from_distances(held_out, null_distribution, config.contamination)
        calibration = apply_gaussian_tail(calibration, null_distribution, config.contamination, held_out.weights)
    elif old_calibration and old_distribution and config.is_calibrated:  # rows were removed
        calibration = old_calibration.convert_distribution(old_distribution, null_distribution)
    else:
        return Thresholds(null_distribution, None, violation_rates, group_masks)
    for position, detector in unbatched.items():
        violation_rates[position] = detector.violation_rates
        if (columns := get_group_columns(detector.model)) is not None:
            group_masks[position, columns] = True
        source = detector.calibration or Calibration.from_distribution(detector.distribution, calibration.sample_count)
        calibration.quantiles[position] = source.compute_quantiles(calibration.probabilities)
    return Thresholds(null_distribution, calibration, violation_rates, group_masks)


def _build_held_out_entries(detectors: PositionDetectors) -> HeldOutEntries | None:
    """Return the `HeldOutEntries` of `detectors.sample`, or None if calibration is disabled or lacks rows."""
    if not detectors.config.is_calibrated or detectors.sample is None or not detectors.sample.total_count:
        return None
    entries = HeldOutEntries.from_sample(detectors.sample.compact_parts())
    previous_count = None if detectors.checkpoint is None else detectors.checkpoint.group_moments[0].sample_counts[0]
    return entries if can_calibrate(entries, previous_count) else None


def _fit_constrained_positions(
    detectors: PositionDetectors, group_models: list[GroupModels], sample: RowSample | None
) -> dict[int, DetectorModel]:
    """Return an unbatched detector for each position with constant or dependent columns, keyed by position.

    Each detector's model is also written into `group_models`.
    """
    unbatched = {}
    checkpoint = detectors.checkpoint
    for group_index, batch in enumerate(group_models):
        group = batch.moments.group
        for index in np.flatnonzero(batch.get_diagnostic(batched.DIRECTION_COUNT) < group.feature_counts).tolist():
            moments = batch.moments.extract_moments(index)
            detector = fit_detector(
                build_gaussian_model(moments, detectors.classes, detectors.config),
                moments,
                detectors.config,
                None
                if sample is None
                else sample.select_columns(group.flat_indices[index, : group.feature_counts[index]]),
                None if checkpoint is None else checkpoint.extract_checkpoint(group_index, index),
            )
            batch.write_model(index, detector.model)
            unbatched[int(group.positions[index])] = detector
    return unbatched


def _compute_held_out_distances(
    detectors: PositionDetectors, group_models: list[GroupModels], entries: HeldOutEntries, skipped_positions: list[int]
) -> WeightedDistances:
    """Return the (positions, entries) squared distances of `entries`, each under a model fitted without it."""
    config = detectors.config
    X = entries.sample.rows.X.reshape(-1, *detectors.row_shape)
    data = PositionArray(X, detectors.group_moments[0].input_epsilon)
    fitted_distances = detectors.score_rows(group_models, data)[entries.units.row_indices, :, 0].T.astype(
        np.float64, order="C"
    )
    distances = downdate_distances(fitted_distances, entries.held_out_weights / detectors.weight_sums[0], config.method)
    repaired = detectors.concatenate_groups([batch.get_diagnostic(batched.REPAIRED) > 0 for batch in group_models])
    is_refitted = needs_refits(entries, distances, repaired, config.contamination)
    is_refitted[skipped_positions] = False
    if is_refitted.any():
        is_replaced = is_refitted[:, None] & (repaired[:, None] | np.isinf(distances))
        for weights, held_out in entries.iterate_folds():
            fold_data = replace(data, X=X[entries.units.row_indices[held_out]])
            fold_distances = detectors.score_rows(_fit_fold(detectors, data, weights), fold_data)[:, :, 0]
            distances[:, held_out] = np.where(is_replaced[:, held_out], fold_distances.T, distances[:, held_out])
    return WeightedDistances(distances, entries.weights, entries.sample.total_count)


def _fit_fold(detectors: PositionDetectors, data: PositionArray, weights: Array) -> list[GroupModels]:
    """Return models fitted to `data` with row `weights`, merged with the moments of any `detectors.checkpoint`."""
    selection = select_rows(np.zeros(len(weights), np.int32), weights, 1)
    config = detectors.config
    if detectors.checkpoint is None:
        group_models = [
            GroupModels.from_rows(data, part.group, selection, config, detectors.classes)
            for part in detectors.group_moments
        ]
    else:
        parts = detectors.checkpoint.group_moments
        if weights.any():
            parts = [
                merge_group_moments([part, GroupMoments.from_rows(data, part.group, selection, pooled=False)[0]])
                for part in parts
            ]
        group_models = [GroupModels.from_moments(part, config, detectors.classes) for part in parts]
    return [batch.finalize_models() for batch in group_models]
