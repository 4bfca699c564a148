"""The serializer of `PerPosition`: the statistics and solved models of each position group. A file may lack either."""

import contextlib
import copy
import math

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.positions import PerPosition
from fastgd.fitting.batched.moments import GroupMoments, get_layouts
from fastgd.fitting.batched.solution import GroupSolution
from fastgd.io.detectors import (
    read_calibration,
    read_nodata_limits,
    restore_threshold_argument,
    serialize_calibration,
    serialize_nodata_limits,
)
from fastgd.io.reader import MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.removals import read_dropped_classes, read_rounding_errors, serialize_rounding_errors
from fastgd.io.settings import read_config, serialize_config
from fastgd.io.values import Header, decode_classes, encode_value
from fastgd.models.gaussian.null_distributions import NullDistribution
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.positions.detectors import DetectorSolution, PositionDetectors, Thresholds
from fastgd.models.positions.position_models import PositionModels, Solution
from fastgd.validation.positions import PositionGroup

# In the order of `GroupMoments.to_arrays`. Only Ledoit-Wolf shrinkage has the last three.
_MOMENT_KEYS = "means", "triangles", "magnitudes", "kept", "added", "shrinkages"
_DISTRIBUTION_KEYS = "dimensions", "freedom", "scale"


def drop_statistics(estimator: PerPosition) -> PerPosition:
    """Return a shallow copy of `estimator` that has the per-position models but no training statistics."""
    models = estimator._apply_to_models(
        PositionModels.to_inference_state
    )  # before the copy, so that a repair warns only once
    inference_estimator = copy.copy(estimator)
    inference_estimator._stored_state = models
    return inference_estimator


def serialize_state(estimator: PerPosition, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    models = estimator._fitted_state
    first = models.group_moments[0]
    totals = {"counts": first.weight_sums, "sizes": first.sample_counts, "resolution": first.input_epsilon}
    arrays |= prefix_keys("statistics" if models.has_statistics else "remnant", totals)
    if first.dropped_classes.size:
        arrays["statistics/dropped_classes"] = first.dropped_classes
    for index, moments in enumerate(models.group_moments):
        prefix = f"patch{index}"
        group = moments.group
        arrays |= prefix_keys(
            prefix, {"positions": group.positions, "cells": group.flat_indices, "widths": group.feature_counts}
        )
        if models.has_statistics:
            arrays |= prefix_keys(prefix, dict(zip(_MOMENT_KEYS, moments.to_arrays(), strict=False)))
            arrays |= prefix_keys(prefix, {"varied": moments.has_enough_distinct_rows})
            arrays |= serialize_rounding_errors(f"{prefix}/rounding", moments.errors)
    with contextlib.suppress(ValueError):  # a stream may have no models yet
        solution = estimator._apply_to_models(type(models).extract_solution)
        for index, group_solution in enumerate(solution.groups):
            arrays |= prefix_keys(f"solved{index}", group_solution.to_arrays())
        if isinstance(models, PositionDetectors):
            distribution, calibration, violation_rates, group_masks = models.thresholds
            arrays |= prefix_keys("law", dict(zip(_DISTRIBUTION_KEYS, distribution, strict=True)))
            arrays |= serialize_calibration(calibration, violation_rates)
            arrays |= serialize_nodata_limits(models.nodata_limits)
            if group_masks.any():
                arrays["calibration/group_masks"] = group_masks
    return {
        "settings": serialize_config(models.config, arrays),
        "classes": encode_value(models.classes, "classes_", arrays),
        "positions": models.shape,
        "row_shape": models.row_shape,
        "patches": len(models.group_moments),
    }


def restore_state(
    estimator: PerPosition, header: Header, arrays: dict[str, Array], feature_count: int, feature_names: Array | None
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    reader = ArrayReader(arrays)
    config = read_config(header, arrays)
    classes = decode_classes(header, arrays)
    shape = tuple(header["positions"])
    row_shape = tuple(header["row_shape"])
    is_valid = all(type(length) is int and length > 0 for length in shape + row_shape) and row_shape[0] == feature_count
    check_condition(is_valid, f"positions={shape} or row_shape={row_shape} is invalid for {feature_count} features")
    if isinstance(config, DetectorConfig):
        models: PositionModels = PositionDetectors(shape, row_shape, classes, config, [])
        restore_threshold_argument(estimator.estimator, header)
    else:
        models = PositionModels(shape, row_shape, classes, config, [])
    models.group_moments = [_read_group_moments(reader, f"patch{index}", models) for index in range(header["patches"])]
    positions = np.sort(np.concatenate([moments.group.positions for moments in models.group_moments]))
    is_partition = len(positions) == math.prod(shape) and (positions == np.arange(len(positions))).all()
    check_condition(is_partition, "arrays patch*/positions must contain each position exactly once")
    is_solved = "solved0/centre" in reader
    check_condition(is_solved or models.has_statistics, "the file has neither statistics nor a model")
    if is_solved:
        models.restore_solution(_read_solution(reader, models))
    estimator._stored_state = models
    estimator._has_warned = is_solved
    estimator._is_repair_check_pending = not is_solved
    estimator.n_features_in_ = feature_count
    if feature_names is not None:
        estimator.feature_names_in_ = feature_names


def _read_group_moments(reader: ArrayReader, prefix: str, models: PositionModels) -> GroupMoments:
    has_statistics = "remnant/counts" not in reader
    totals_prefix = "statistics" if has_statistics else "remnant"
    weight_sums = reader.read_array(f"{totals_prefix}/counts", models.classes.shape, low=0)
    sample_counts = reader.read_array(f"{totals_prefix}/sizes", models.classes.shape, low=0)
    input_epsilon = float(reader.read_array(f"{totals_prefix}/resolution", (), low=0))
    max_index = math.prod(models.row_shape) - 1
    flat_indices = reader.read_array(f"{prefix}/cells", (POSITIVE_LENGTH,) * 2, np.int64, 0, max_index)
    position_count, d = flat_indices.shape
    feature_counts = reader.read_array(f"{prefix}/widths", (position_count,), np.int64, 1, d)
    group = PositionGroup(
        reader.read_array(f"{prefix}/positions", (position_count,), np.int64), flat_indices, feature_counts
    )
    pooled = models.config.method.is_shared
    sums = []
    if has_statistics:
        keys = _MOMENT_KEYS if models.config.has_automatic_shrinkage else _MOMENT_KEYS[:3]
        for key, layout in zip(keys, get_layouts(d, len(models.classes), pooled), strict=False):
            sums.append(reader.read_array(f"{prefix}/{key}", (position_count, layout.block_count, len(layout.indices))))
    has_enough_rows = has_statistics and reader.read_flag(f"{prefix}/varied")
    moments = GroupMoments.from_arrays(group, weight_sums, sample_counts, input_epsilon, pooled, has_enough_rows, sums)
    moments.errors = read_rounding_errors(reader, f"{prefix}/rounding", len(weight_sums), pooled, flat_indices.size)
    moments.dropped_classes = read_dropped_classes(reader)
    return moments


def _read_solution(reader: ArrayReader, models: PositionModels) -> Solution:
    class_count = np.count_nonzero(models.weight_sums)
    is_valid = class_count == len(models.classes) == 1 if isinstance(models, PositionDetectors) else class_count > 1
    check_condition(is_valid, f"the model has the wrong number of classes with positive weight, {class_count}")
    groups = [
        _read_group_solution(reader, f"solved{i}", part.group, models) for i, part in enumerate(models.group_moments)
    ]
    if not isinstance(models, PositionDetectors):
        return Solution(groups)
    position_count = math.prod(models.shape)
    parameters = (reader.read_array(f"law/{key}", (position_count,), low=MIN_POSITIVE) for key in _DISTRIBUTION_KEYS)
    masks_shape = position_count, max(moments.feature_count for moments in models.group_moments)
    if (group_masks := reader.read_optional_array("calibration/group_masks", masks_shape, np.bool_)) is None:
        group_masks = np.zeros((position_count, 0), bool)
    thresholds = Thresholds(NullDistribution._make(parameters), *read_calibration(reader, position_count), group_masks)
    return DetectorSolution(groups, thresholds, read_nodata_limits(reader, math.prod(models.row_shape)))


def _read_group_solution(
    reader: ArrayReader, prefix: str, group: PositionGroup, models: PositionModels
) -> GroupSolution:
    position_count, d = group.flat_indices.shape
    positive_prior_mask = models.classifier.priors[models.weight_sums > 0] > 0
    class_count = len(positive_prior_mask)
    shared = models.config.method.is_shared
    offsets = reader.read_array(
        f"{prefix}/offsets", (position_count, class_count), low=np.finfo(float).min, high=np.inf
    )
    matches_priors = (np.isfinite(offsets) == positive_prior_mask).all()
    check_condition(matches_priors, f"array {prefix}/offsets must be finite exactly where the prior is positive")
    arrays = {
        "offsets": offsets,
        "centre": reader.read_array(f"{prefix}/centre", (position_count, d)),
        "directions": reader.read_array(f"{prefix}/directions", (position_count,), np.int64, 0, d),
        "repaired": reader.read_array(f"{prefix}/repaired", (position_count,), np.bool_),
        "farthest": reader.read_array(f"{prefix}/farthest", (position_count,), low=0, high=np.inf),
        "terms": reader.read_array(f"{prefix}/terms", (position_count,), low=0, high=np.inf),
    }
    is_linear = shared and class_count > 1 and models.config.df == math.inf and f"{prefix}/biases" not in reader
    if is_linear:
        arrays["weights"] = reader.read_array(f"{prefix}/weights", (position_count, class_count, d))
    else:
        triangles_shape = position_count, 1 if shared else class_count, d * (d + 1) // 2
        arrays["biases"] = reader.read_array(f"{prefix}/biases", (position_count, class_count, d))
        arrays["triangles"] = reader.read_array(f"{prefix}/triangles", triangles_shape)
    return GroupSolution.from_arrays(arrays)
