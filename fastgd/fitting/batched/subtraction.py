"""Subtraction of the moments of a group of positions, by the functions for one model."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.batched.moments import GroupMoments
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.rounding import FLOAT64_EPSILON
from fastgd.fitting.moments.scatter import DiagonalScatter
from fastgd.fitting.moments.subtraction import subtract_columns, subtract_extremes, subtract_matrices


def subtract_group_moments(total: GroupMoments, part: GroupMoments) -> GroupMoments:
    """Return the counterpart of `subtract_moments` for `total` and `part`, which have the same group and classes."""
    position_count = len(total.group)
    d = total.feature_count

    def split_positions(values: Array) -> Array:
        return values.reshape(len(values), position_count, d).swapaxes(0, 1)

    remainder, class_indices, between_factors, tolerances = subtract_columns(
        _to_column_moments(total), _to_column_moments(part)
    )
    groups = np.zeros(1, np.int64) if total.pooled else class_indices
    between_factors = split_positions(between_factors).reshape(position_count, len(groups), -1, d)
    varying_mask = split_positions(remainder.scatter.compute_diagonals()[groups] > 0)
    tolerances = split_positions(tolerances[groups])
    triangles = total.to_arrays()[1]
    part_triangles = part.to_arrays()[1]
    lower_mask = np.tri(d, dtype=bool)
    indices = np.zeros((d, d), np.int64)
    indices[lower_mask] = indices.T[lower_mask] = np.arange(triangles.shape[2])
    for span in iterate_chunks(position_count, len(groups) * d * d, ChunkBudget.L3_CACHE):
        removed = part_triangles[span, groups][..., indices] + between_factors[span].mT @ between_factors[span]
        matrices = subtract_matrices(
            triangles[span, groups][..., indices].reshape(-1, d, d),
            removed.reshape(-1, d, d),
            varying_mask[span].reshape(-1, d),
            tolerances[span].reshape(-1, d),
        )
        triangles[span, groups] = matrices[:, lower_mask].reshape(len(removed), len(groups), -1)

    required_count = d + np.count_nonzero(remainder.weight_sums)
    result = GroupMoments.from_arrays(
        total.group,
        remainder.weight_sums,
        remainder.sample_counts,
        total.input_epsilon,
        total.pooled,
        total.has_enough_distinct_rows and bool(remainder.sample_counts.sum() >= required_count),
        [split_positions(_equalize_constant_means(remainder)), triangles, split_positions(remainder.magnitudes[None])],
    )
    extremes = subtract_extremes(total.extremes, part.extremes)
    return replace(result, extremes=extremes, errors=remainder.errors, dropped_classes=total.dropped_classes)


def _to_column_moments(moments: GroupMoments) -> Moments:
    """Return diagonal `Moments` whose P * d columns are the features of all positions."""
    d = moments.feature_count
    means, triangles, magnitudes = moments.to_arrays()
    diagonals = triangles[:, :, np.arange(1, d + 1).cumsum() - 1]
    means, diagonals, magnitudes = (
        array.swapaxes(0, 1).reshape(array.shape[1], -1) for array in (means, diagonals, magnitudes)
    )
    columns = Moments(
        moments.weight_sums,
        moments.sample_counts,
        means,
        np.zeros_like(means),
        magnitudes[0],
        moments.input_epsilon,
        moments.pooled,
        moments.has_enough_distinct_rows,
        (DiagonalScatter(diagonals),),
        dropped_classes=moments.dropped_classes,
    )
    # These means have no compensation term, so every update rounds them again.
    errors = moments.errors or columns.estimate_errors()
    rounded_sums = (FLOAT64_EPSILON * moments.weight_sums * (moments.sample_counts > 1))[:, None] * means
    columns.errors = errors._replace(sums=np.hypot(errors.sums, rounded_sums))
    return columns


def _equalize_constant_means(moments: Moments) -> Array:
    """Return `moments.means`, made equal in each constant column. The batched solver would see a perfect separator."""
    assert moments.errors is not None
    is_present = moments.weight_sums > 0
    if not is_present.any():
        return moments.means
    means = moments.means[is_present]
    is_constant = np.ptp(means, axis=0) <= moments.errors.bound_mean_errors(moments.weight_sums)
    is_constant &= ~moments.scatter.compute_diagonals().any(axis=0)
    return np.where(is_constant & is_present[:, None], means[0], moments.means)
