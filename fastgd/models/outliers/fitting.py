"""Fitting a detector: its null distribution, constraints and calibrated threshold."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.rounding import MIN_SCALED_WEIGHT
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.null_distributions import (
    DistanceDowndate,
    NullDistribution,
    build_hotelling_distribution,
    build_null_distribution,
    count_rows,
    has_exact_distribution,
)
from fastgd.models.gaussian.robust import apply_consistency_factor, compute_scatter_factor
from fastgd.models.outliers.calibration import MIN_SAMPLE_COUNT, Calibration, WeightedDistances
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.constraint_groups import restrict_term, select_stable_columns
from fastgd.models.outliers.constraints import (
    CONSTRAINT_KINDS,
    ConstraintTerms,
    compute_constraint_terms,
    enforce_constraints,
    enforce_groups,
    find_constraints,
    get_dependency_term,
)
from fastgd.models.outliers.gross_outliers import MAX_GROSS_FRACTION, compute_indicator_terms
from fastgd.models.outliers.held_out_distances import (
    MAX_VIOLATION_FRACTION,
    HeldOutEntries,
    downdate_distances,
    needs_refits,
)
from fastgd.models.outliers.masking import find_masked_rows
from fastgd.models.outliers.model import DetectorModel, DistanceLookup
from fastgd.models.outliers.sample import RowSample, compute_capacity
from fastgd.models.outliers.tails import apply_gaussian_tail
from fastgd.validation.rows import to_rows

# Rows of unseen categories have nearly equal distances, a few percent smaller in a fold than in the full fit.
_SINGULAR_MARGIN = 1.05
_MAX_MASKING_ROWS_PER_FEATURE = 16  # a masked row's distance is of the order of n, which then far exceeds d
_LOOKUP_TOLERANCE = 0.01  # relative error of the closed form, above which a held-out distance is stored


class Checkpoint(NamedTuple):
    """The summary of the rows that precede the sample. `distribution` is None if they were too few for a model."""

    moments: Moments
    distribution: NullDistribution | None = None
    calibration: Calibration | None = None
    violation_rates: Array = np.zeros(len(CONSTRAINT_KINDS))
    group_columns: Array | None = None  # whose dependencies are enforced, if only some are

    def resize_rows(self, weight: float, count: float) -> Checkpoint | None:
        """Return the checkpoint with the total `weight` and sample `count`, or None if `weight` is negligible."""
        if weight < MIN_SCALED_WEIGHT:
            return None
        moments = self.moments.scale_weights(weight / self.moments.weight_sums[0])
        return self._replace(moments=replace(moments, sample_counts=np.array([count])))


class HeldOutScores(NamedTuple):
    """The held-out distance and constraint terms of each entry of a sample."""

    distances: Array  # without enforced constraints
    terms: ConstraintTerms


def build_gaussian_detector(
    model: GaussianModel, moments: Moments, config: DetectorConfig, row_count: float, robust: bool
) -> DetectorModel:
    """Return an uncalibrated detector for `model`, with the Gaussian null distributions for `row_count` rows."""
    estimator = config.method
    distribution = build_null_distribution(model, moments, estimator, row_count)
    training_distribution = distribution
    downdate = DistanceDowndate.from_model(model, estimator, row_count)
    if has_exact_distribution(model, estimator, row_count - 1) and not robust:
        training_distribution = build_hotelling_distribution(row_count - 1, model.factors.direction_count)
    elif robust or has_exact_distribution(
        model, estimator, row_count
    ):  # outliers are excluded already, or n - 1 rows are singular
        downdate = DistanceDowndate()
    return DetectorModel(model, config.contamination, distribution, training_distribution, downdate)


def fit_detector(
    model: GaussianModel,
    moments: Moments,
    config: DetectorConfig,
    sample: RowSample | None = None,
    checkpoint: Checkpoint | None = None,
    robust: bool = False,
) -> DetectorModel:
    """Return the detector for `model`, calibrated if `sample` is given and has enough rows.

    `moments` are the statistics of the rows that `sample` represents, plus those of `checkpoint`.
    """
    sample = sample.compact_parts() if sample is not None and sample.total_count else None
    if sample is not None and checkpoint is None and _is_duplicated_wide_data(moments, sample):
        rows = sample.rows
        moments = _compute_row_moments(rows.X, rows.weights * rows.support, moments)
        moments = apply_consistency_factor(moments)[0] if robust else moments
        model = build_gaussian_model(moments, model.classes, config)
    detector = build_gaussian_detector(
        model, moments, config, count_rows(moments.weight_sums, moments.sample_counts), robust
    )
    has_constraints = find_constraints(model)
    if sample is not None:
        entries = HeldOutEntries.from_sample(sample)
        if can_calibrate(entries, None if checkpoint is None else checkpoint.moments.sample_counts[0]):
            return _calibrate_detector(detector, moments, config, entries, checkpoint, robust)
    elif (
        checkpoint and checkpoint.calibration and checkpoint.distribution and config.is_calibrated
    ):  # rows were removed
        calibration = checkpoint.calibration.convert_distribution(checkpoint.distribution, detector.distribution)
        columns = np.empty(0, np.int64) if checkpoint.group_columns is None else checkpoint.group_columns
        return restore_detector(model, moments, config, calibration, checkpoint.violation_rates, columns)
    has_enough_rows = moments.sample_counts[0] >= MIN_SAMPLE_COUNT and not model.factors.repaired.any()
    return replace(detector, model=enforce_constraints(model, moments, has_constraints & has_enough_rows))


def restore_detector(
    model: GaussianModel,
    moments: Moments,
    config: DetectorConfig,
    calibration: Calibration,
    violation_rates: Array,
    group_columns: Array,
) -> DetectorModel:
    """Return the detector for `model` with a saved `calibration`, which was estimated for the same `moments`."""
    detector = build_gaussian_detector(
        model, moments, config, count_rows(moments.weight_sums, moments.sample_counts), robust=False
    )
    if (term := get_dependency_term(model)) is not None:
        term = restrict_term(term, model.factors.scales, group_columns)
    model = enforce_constraints(model, moments, select_constraints(model, violation_rates, config))
    model = model if term is None else enforce_groups(model, moments, term)
    return replace(detector, model=model, calibration=calibration, violation_rates=violation_rates)


def select_constraints(model: GaussianModel, violation_rates: Array, config: DetectorConfig) -> Array:
    """Return the mask of the `CONSTRAINT_KINDS` of `model` to enforce.

    A kind is enforced if its entry of `violation_rates` is at most `MAX_VIOLATION_FRACTION * config.contamination`.
    """
    return np.asarray(find_constraints(model) & (violation_rates <= MAX_VIOLATION_FRACTION * config.contamination))


def can_calibrate(entries: HeldOutEntries, previous_count: float | None) -> bool:
    """Return whether `entries` and the `previous_count` earlier rows total at least `MIN_SAMPLE_COUNT`.

    Without earlier rows, `entries` must also have at least two holdout units.
    """
    entry_count = len(entries.weights)
    if previous_count:
        return entry_count + previous_count >= MIN_SAMPLE_COUNT
    return entry_count >= MIN_SAMPLE_COUNT and entries.units.unit_count > 1


def resample_checkpoint(checkpoint: Checkpoint, distribution: NullDistribution, sample: RowSample) -> WeightedDistances:
    """Return distances resampled from `checkpoint.calibration` and converted to `distribution`.

    Their weight is multiplied by the checkpoint's fraction of the total weight including `sample`, because a model
    fitted to fewer rows has different tails.
    """
    old_moments, old_distribution, calibration, *_ = checkpoint
    old_weight = old_moments.weight_sums[0]
    old_count = old_moments.sample_counts[0]
    if calibration is None or old_distribution is None:
        old_distribution = distribution
        calibration = Calibration.from_distribution(distribution, min(old_count, MIN_SAMPLE_COUNT))
    discount = old_weight / (old_weight + sample.total_weight)
    return calibration.resample_distances(
        old_distribution, distribution, discount * old_weight * min(calibration.sample_count / old_count, 1)
    )


def _is_duplicated_wide_data(moments: Moments, sample: RowSample) -> bool:
    """Return whether `moments.scatter` is dense although the complete `sample` has at most d distinct rows."""
    is_wide = int(np.count_nonzero(sample.rows.support)) <= moments.feature_count
    return sample.is_complete and is_wide and isinstance(moments.scatter, DenseScatter)


def _compute_row_moments(X: Array, weights: Array, total: Moments) -> Moments:
    """Return the single-class `Moments` of `X` with `weights`, using `total.input_epsilon` as the input precision."""
    table = replace(to_rows(X), input_epsilon=total.input_epsilon)
    return Moments.from_table(table, np.zeros(len(X), np.int32), weights, 1, pooled=False)


def _calibrate_detector(
    detector: DetectorModel,
    moments: Moments,
    config: DetectorConfig,
    entries: HeldOutEntries,
    checkpoint: Checkpoint | None,
    robust: bool,
) -> DetectorModel:
    """Return `detector` with its enforced constraints, calibration and lookup estimated from the held-out `entries`."""
    model = detector.model
    sample = entries.sample
    X = sample.rows.X.astype(np.float64, copy=False)
    fitted_distances = dispatch.compute_float64_outputs(model.nearest, X)[entries.units.row_indices]
    scatter_factor = compute_scatter_factor(moments) if robust else 1.0
    weight_fractions = entries.held_out_weights / moments.weight_sums[0]
    downdated = downdate_distances(fitted_distances, weight_fractions, config.method, scatter_factor)
    terms = ConstraintTerms(*compute_constraint_terms(model, moments, X)[:, :, entries.units.row_indices])
    scores = HeldOutScores(downdated, terms)
    repaired = model.factors.repaired[0]
    # With dependent columns, a fold's fewer rows can cross into the much stronger repair of wide data.
    shares_repair = bool(repaired) and sample.groups is None and get_dependency_term(model) is not None
    if needs_refits(entries, downdated, repaired, config.contamination):
        selected = None if repaired or sample.groups is not None else np.isinf(downdated)
        _refit_folds(
            scores, entries.iterate_folds(selected), moments, config, entries, X, checkpoint, robust, shares_repair
        )
        if selected is not None:
            scores.distances[selected] *= _SINGULAR_MARGIN
    if sample.is_complete and len(X) <= _MAX_MASKING_ROWS_PER_FEATURE * moments.feature_count:
        is_masked = find_masked_rows(X)
        if (is_masked & sample.rows.support).any():
            weights = sample.rows.weights * sample.rows.support * ~is_masked
            masked_entries = np.flatnonzero(is_masked[entries.units.row_indices])
            _refit_folds(
                scores, [(weights, masked_entries)], moments, config, entries, X, checkpoint, robust, shares_repair
            )

    violation_rates = entries.compute_rates(terms.find_violations() | np.isinf(scores.distances))
    previous = None
    if checkpoint is not None:
        previous = resample_checkpoint(checkpoint, detector.distribution, sample)
        both_rates = [violation_rates, checkpoint.violation_rates]
        violation_rates = np.average(both_rates, axis=0, weights=[sample.total_weight, previous.weights.sum()])
    enforced = select_constraints(model, violation_rates, config)
    distances = scores.distances + (scores.terms.enforced - scores.terms.default)[enforced].sum(axis=0)
    if (
        not model.factors.direction_count
    ):  # all rows are equal, so only the scale of the constraints can set a threshold
        distances = np.maximum(distances, 1)

    exempt_terms = scores.terms.default[violation_rates > MAX_GROSS_FRACTION].sum(axis=0)
    gap_distances = distances - exempt_terms
    if len(distances) >= MIN_SAMPLE_COUNT:
        indicator_terms = compute_indicator_terms(X, model)[entries.units.row_indices]
        gap_distances *= np.maximum(1 - indicator_terms / np.maximum(fitted_distances, 1e-30), 1e-30)
    gap_distances = np.maximum(gap_distances, np.minimum(distances, detector.distribution.compute_upper_quantiles(0.5)))
    is_robust_inlier = sample.rows.support[entries.units.row_indices] & robust
    gap_weights = entries.weights * ~is_robust_inlier  # only the rows that the MCD excluded can be gross outliers
    held_out = WeightedDistances(distances[None], entries.weights, sample.total_count, gap_distances[None], gap_weights)
    held_out = held_out if previous is None else held_out.append_distances(previous)
    expected = detector.downdate.to_held_out_distances(fitted_distances)
    calibration = Calibration.from_distances(held_out, detector.distribution, config.contamination, robust)
    return replace(
        detector,
        model=_enforce_stable_constraints(model, moments, config, enforced, entries, X, checkpoint),
        calibration=apply_gaussian_tail(calibration, detector.distribution, config.contamination, held_out.weights),
        lookup=_build_lookup(
            entries, distances, expected, compute_capacity(config.contamination, moments.feature_count)
        ),
        violation_rates=violation_rates,
    )


def _enforce_stable_constraints(
    model: GaussianModel,
    moments: Moments,
    config: DetectorConfig,
    enforced: Array,
    entries: HeldOutEntries,
    X: Array,
    checkpoint: Checkpoint | None,
) -> GaussianModel:
    """Return `model` with the `enforced` constraint kinds, and the column groups that no held-out row violates.

    Those groups add nothing to a held-out distance, so they do not affect the calibration.
    """
    result = enforce_constraints(model, moments, enforced)
    rows = entries.sample.rows
    has_relaxed_dependencies, has_relaxed_constants = find_constraints(model) & ~enforced
    if not rows.support.all() and (has_relaxed_dependencies or has_relaxed_constants):
        # The inliers of a robust fit satisfy further constraints, which the other rows violate.
        moments = _compute_row_moments(X, rows.weights, moments)
        model = build_gaussian_model(moments, model.classes, config)
    elif not has_relaxed_dependencies:
        return result
    if (term := get_dependency_term(model)) is not None:
        previous_columns = None if checkpoint is None else checkpoint.group_columns
        columns = select_stable_columns(term, model.factors.scales, X, entries, config.contamination, previous_columns)
        term = restrict_term(term, model.factors.scales, columns)
    return result if term is None else enforce_groups(result, moments, term)


def _refit_folds(
    scores: HeldOutScores,
    folds: Iterable[tuple[Array, Array]],
    moments: Moments,
    config: DetectorConfig,
    entries: HeldOutEntries,
    X: Array,
    checkpoint: Checkpoint | None,
    robust: bool,
    shares_repair: bool,
) -> None:
    """Refit a model to each `(weights, held_out)` pair in `folds`, and overwrite `scores` at the indices `held_out`.

    Each fold is summed from its rows: subtracting statistics would leave rounding error in the null directions.
    With `shares_repair`, a fold is regularized as if it had all the rows of `moments`.
    """
    for weights, held_out in folds:
        parts = [] if checkpoint is None else [checkpoint.moments]
        if weights.any():
            parts.append(_compute_row_moments(X, weights, moments))
        fold_moments = sum(parts[1:], parts[0]) if parts else moments  # a robust fit may keep only one group
        if robust and parts:
            fold_moments = apply_consistency_factor(fold_moments)[0]
        if shares_repair:
            fold_moments = replace(
                fold_moments,
                sample_counts=moments.sample_counts,
                has_enough_distinct_rows=moments.has_enough_distinct_rows,
            )
        fold_model = build_gaussian_model(fold_moments, np.zeros(1, np.int64), config)
        fold_rows = X[entries.units.row_indices[held_out]]
        scores.distances[held_out] = dispatch.compute_float64_outputs(fold_model.nearest, fold_rows)
        default_terms, enforced_terms = compute_constraint_terms(fold_model, fold_moments, fold_rows)
        scores.terms.default[:, held_out] = default_terms
        scores.terms.enforced[:, held_out] = enforced_terms


def _build_lookup(entries: HeldOutEntries, distances: Array, expected: Array, capacity: int) -> DistanceLookup | None:
    """Return a lookup of the `capacity` largest `distances` that differ from `expected`, or None if none does.

    A distance differs if its relative error exceeds `_LOOKUP_TOLERANCE`.
    """
    indices = np.flatnonzero(np.abs(distances - expected) > _LOOKUP_TOLERANCE * expected)
    if not indices.size:
        return None
    indices = indices[np.argsort(-distances[indices])[:capacity]]
    hashes, first_indices = np.unique(entries.sample.rows.hashes[entries.units.row_indices[indices]], return_index=True)
    return DistanceLookup(hashes, distances[indices[first_indices]].clip(0, np.finfo(np.float32).max))
