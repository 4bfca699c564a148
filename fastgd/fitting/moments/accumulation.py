"""Weight sums, means and scatter of the classes with the codes 0 to K - 1."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.moments.rounding import RoundingErrors
from fastgd.fitting.moments.scatter import (
    DenseScatter,
    DiagonalScatter,
    LowRankScatter,
    Scatter,
    check_covariance_memory,
    is_low_rank_smaller,
    sum_scatters,
)
from fastgd.validation.distinct_rows import has_distinct_rows
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_machine_epsilon
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.memory import check_memory
from fastgd.validation.nodata import ColumnExtremes, get_extremes, measure_extremes
from fastgd.validation.rows import Rows

_MAX_PART_COUNT = 256
_MAX_GATHERED_PART_COUNT = 32  # from more parts, it is faster to select classes after their addition
_MIN_SPARSE_MERGE_SIZE = 4096  # of the means, from which a batch with few classes updates only those
_NO_CLASSES = np.empty((2, 0))


@dataclass(eq=False)
class Moments:
    """The sufficient statistics of K classes in d features.

    Their value is immutable, so threads can share them, and an interrupted addition leaves its operands intact.
    """

    weight_sums: Array  # (K,): the sum of the weights
    # (K,): the sample count, in which an integer weight is a frequency and any other weight counts as 1.
    sample_counts: Array
    means: Array  # (K, d)
    mean_compensation: Array  # (K, d): the rounding error of `means`
    magnitudes: Array  # (d,): the largest absolute value of each column
    input_epsilon: float | Array  # the machine epsilon of the input dtype: a scalar, or one for each column
    pooled: bool
    has_enough_distinct_rows: bool  # whether some batch had at least d + K distinct rows
    parts: tuple[Scatter, ...]  # the summands of `scatter`, whose addition is deferred for small batches
    extremes: ColumnExtremes | None = None  # None if only `magnitudes` bound the values
    errors: RoundingErrors | None = None  # None while `estimate_errors` applies, as it does without any subtraction
    # (2, m): the weight sums and sample counts of classes that remain only in the pooled scatter.
    dropped_classes: Array = field(default_factory=lambda: _NO_CLASSES)
    is_imputed: bool = False  # whether the moments are expectations over missing values
    has_exact_compensation: bool = False  # false if a mean may have been rounded without it, as in the fused fit

    @classmethod
    def from_table(
        cls,
        table: Data,
        codes: Array,
        weights: Array | None,
        class_count: int,
        pooled: bool,
        verbose: bool = False,
        diagonal: bool = False,
    ) -> Self:
        """Compute the moments of an (n, d) `table` in memory or on a GPU, with `codes` and `weights` of shape (n,)."""
        n, d = table.shape
        group_count = 1 if pooled else class_count
        used_row_count = n if weights is None else int(np.count_nonzero(weights))
        is_low_rank = not diagonal and is_low_rank_smaller(used_row_count - class_count, group_count, d)
        if is_low_rank:
            check_memory((n, d), "Residuals", "Use fewer rows or features.", copies=3)
            table = dispatch.to_host_rows(table)
        elif not diagonal:
            check_covariance_memory(group_count, d)
        sums = dispatch.compute_class_sums(
            table, codes, weights, class_count, 0 if is_low_rank else group_count, verbose, diagonal
        )
        moments = cls.from_sums(sums, table, codes, weights, pooled, diagonal)
        if is_low_rank:
            moments.parts = (moments.compute_scatter_factors(table, codes, np.ones(n) if weights is None else weights),)
        return moments

    @classmethod
    def from_sums(
        cls,
        sums: tuple[Array, ...],
        table: Data,
        codes: Array,
        weights: Array | None,
        pooled: bool,
        diagonal: bool = False,
    ) -> Self:
        """Return the moments for the `sums` that a backend accumulated from `table`, `codes` and `weights`."""
        weight_sums, reference_points, mean_offsets, magnitudes, stack = sums
        n, d = table.shape
        class_count = len(weight_sums)
        means, mean_compensation = compute_compensated_means(reference_points, mean_offsets)
        read_columns = dispatch.build_column_reader(table)
        return cls(
            weight_sums=weight_sums,
            sample_counts=weight_sums
            if weights is None
            else np.bincount(codes, compute_sample_counts(weights), class_count),
            means=means,
            mean_compensation=mean_compensation,
            magnitudes=magnitudes,
            input_epsilon=dispatch.get_input_epsilon(table),
            pooled=pooled,
            has_enough_distinct_rows=n >= d + class_count
            and has_distinct_rows(read_columns, weights, table.shape, d + class_count),
            parts=(DiagonalScatter(stack[:, 0]) if diagonal else DenseScatter(stack),),
            extremes=measure_extremes(dispatch.build_row_reader(table), read_columns, n, weights, magnitudes),
            has_exact_compensation=True,
        )

    @classmethod
    def create_empty(cls, feature_count: int, pooled: bool) -> Self:
        """Return the moments of zero classes in `feature_count` features, which are the additive identity."""
        return cls(
            weight_sums=np.empty(0),
            sample_counts=np.empty(0),
            means=np.empty((0, feature_count)),
            mean_compensation=np.empty((0, feature_count)),
            magnitudes=np.zeros(feature_count),
            input_epsilon=get_machine_epsilon(FLOAT64),
            pooled=pooled,
            has_enough_distinct_rows=False,
            parts=(LowRankScatter.create_empty(int(pooled), feature_count),),
            has_exact_compensation=True,
        )

    @property
    def feature_count(self) -> int:
        """The feature count d."""
        return self.magnitudes.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the fitted attributes: float32 if every input column was float32, and float64 otherwise."""
        return FLOAT32 if np.all(self.input_epsilon == get_machine_epsilon(FLOAT32)) else FLOAT64

    @property
    def scatter(self) -> Scatter:
        """The scatter matrix of each class, or their sum if `pooled`."""
        parts = self.parts  # read once, since another thread may replace it
        if len(parts) > 1:
            parts = (sum_scatters(parts),)
            self.parts = parts
        return parts[0]

    @property
    def is_diagonal(self) -> bool:
        """Whether only the diagonals of the scatter matrices are stored."""
        return isinstance(self.parts[0], DiagonalScatter)

    @property
    def pooled_weight_sums(self) -> Array:
        """The weight sums of all classes that contribute to the pooled scatter, including `dropped_classes`."""
        return np.append(self.weight_sums, self.dropped_classes[0]) if self.dropped_classes.size else self.weight_sums

    @property
    def pooled_sample_counts(self) -> Array:
        """The sample counts of the classes of `pooled_weight_sums`."""
        dropped_counts = self.dropped_classes[1]
        return np.append(self.sample_counts, dropped_counts) if dropped_counts.size else self.sample_counts

    def estimate_errors(self) -> RoundingErrors:
        """Return the rounding errors of summing these moments from rows in float64."""
        uncompensated_means = np.zeros(1) if self.has_exact_compensation else self.means
        return RoundingErrors.from_summation(
            self.weight_sums, self.sample_counts, uncompensated_means, self.scatter.compute_diagonals()
        )

    def tighten_magnitudes(self) -> Moments:
        """Return the moments with `magnitudes` and `extremes` limited to the values that the scatter allows.

        Rows that are gone would otherwise still set the rank tolerances and fail the no-data check.
        """
        weights = np.where(self.weight_sums > 0, self.weight_sums, np.inf)
        inverse_row_weights = np.maximum(self.sample_counts / weights, 1)[:, None]
        deviations = np.sqrt(inverse_row_weights * self.scatter.compute_diagonals())
        bounds = (1 + 1e-6) * (np.abs(self.means) + deviations).max(axis=0, initial=0)
        extremes = self.extremes and self.extremes.keep_candidates(np.abs(self.extremes.candidates) <= bounds)
        return replace(self, magnitudes=np.minimum(self.magnitudes, bounds), extremes=extremes)

    def scale_weights(self, factor: float) -> Moments:
        """Return the moments of the same rows with every weight multiplied by the positive `factor`."""
        weight_sums = factor * self.weight_sums
        are_frequencies = factor % 1 == 0 and np.array_equal(self.weight_sums, self.sample_counts)
        extremes = self.extremes and self.extremes.scale_weights(factor)
        return replace(
            self,
            weight_sums=weight_sums,
            sample_counts=weight_sums if are_frequencies else self.sample_counts,
            parts=(self.scatter.scale_weights(factor),),
            extremes=extremes,
            errors=self.errors and self.errors.scale_weights(factor),
            dropped_classes=self.dropped_classes * [[factor], [factor if are_frequencies else 1]],
        )

    def compute_residuals(self, X: Array, class_index: int, weights: Array | None) -> Array:
        """Return `X`, of shape (m, d), minus the mean of `class_index`, times the square roots of `weights`."""
        residuals = X - self.means[class_index]
        residuals -= self.mean_compensation[class_index]
        if weights is not None:
            residuals *= np.sqrt(weights)[:, None]
        return residuals

    def regroup_classes(self, target_indices: Array, class_count: int, pooled: bool) -> Moments:
        """Return moments of `class_count` classes with class k at `target_indices[k]`, and pooled if `pooled`."""
        if class_count == len(target_indices) and pooled == self.pooled:
            return self

        def expand_classes(values: Array) -> Array:
            expanded = np.zeros((class_count, *values.shape[1:]))
            expanded[target_indices] = values
            return expanded

        target_groups = np.zeros_like(target_indices) if pooled else target_indices
        group_count = 1 if pooled else class_count
        parts = tuple(part.remap_groups(target_groups, group_count) for part in self.parts)
        errors = self.errors and RoundingErrors(
            expand_classes(self.errors.weight_sums),
            expand_classes(self.errors.sums),
            self.errors.scatter.remap_groups(target_groups, group_count),
        )
        return replace(
            self,
            weight_sums=expand_classes(self.weight_sums),
            sample_counts=expand_classes(self.sample_counts),
            means=expand_classes(self.means),
            mean_compensation=expand_classes(self.mean_compensation),
            pooled=pooled,
            parts=parts if pooled == self.pooled else (sum_scatters(parts),),
            errors=errors,
        )

    def take_classes(self, class_indices: Array) -> Moments:
        """Return the moments of the ascending `class_indices`. If `pooled`, the others join `dropped_classes`."""
        dropped_classes = self.dropped_classes
        parts = self.parts
        if self.pooled or len(parts) > _MAX_GATHERED_PART_COUNT:
            parts = (self.scatter,)
        if self.pooled:
            other_classes = np.delete([self.weight_sums, self.sample_counts], class_indices, axis=1)
            dropped_classes = np.hstack([dropped_classes, other_classes[:, other_classes[0] > 0]])
        else:
            parts = tuple(part.take_groups(class_indices) for part in parts)
        return replace(
            self,
            weight_sums=self.weight_sums[class_indices],
            sample_counts=self.sample_counts[class_indices],
            means=self.means[class_indices],
            mean_compensation=self.mean_compensation[class_indices],
            parts=parts,
            errors=self.errors and self.errors.take_classes(class_indices, self.pooled),
            dropped_classes=dropped_classes,
        )

    def drop_empty_classes(self) -> Moments:
        """Return the moments without the classes of zero weight, such as those only declared to `partial_fit`."""
        return self if self.weight_sums.all() else self.take_classes(self.weight_sums.nonzero()[0])

    def __add__(self, other: Moments) -> Moments:
        """Return the moments of the union of the rows. `other` must have the same classes and `pooled`."""
        merged = merge_means(
            self.weight_sums,
            self.means,
            other.weight_sums,
            other.means,
            self.mean_compensation,
            other.mean_compensation,
        )
        new_parts = (*other.parts, self.wrap_factors(merged.scatter_factors, merged.shared_classes))
        parts = (*self.parts, *(part for part in new_parts if not isinstance(part, LowRankScatter) or part.groups.size))
        vector_count = sum(len(part.vectors) for part in parts if isinstance(part, LowRankScatter))
        can_defer = sum(isinstance(part, DenseScatter) for part in parts) < 2 and len(parts) < _MAX_PART_COUNT
        can_defer = can_defer and not (self.is_diagonal or other.is_diagonal)
        if not (can_defer and is_low_rank_smaller(vector_count, len(parts[0]), self.feature_count)):
            parts = (sum_scatters(parts),)
        extremes = None
        if self.extremes or other.extremes:
            extremes = get_extremes(self.extremes, self.magnitudes) + get_extremes(other.extremes, other.magnitudes)
        return Moments(
            weight_sums=self.weight_sums + other.weight_sums,
            sample_counts=self.sample_counts + other.sample_counts,
            means=merged.means,
            mean_compensation=merged.compensation,
            magnitudes=np.maximum(self.magnitudes, other.magnitudes),
            input_epsilon=np.maximum(self.input_epsilon, other.input_epsilon),
            pooled=self.pooled,
            has_enough_distinct_rows=self.has_enough_distinct_rows or other.has_enough_distinct_rows,
            parts=parts,
            extremes=extremes,
            errors=self.errors.combine_errors(other.errors) if self.errors else other.errors,
            dropped_classes=np.concatenate([self.dropped_classes, other.dropped_classes], axis=1),
            is_imputed=self.is_imputed or other.is_imputed,
            has_exact_compensation=self.has_exact_compensation and other.has_exact_compensation,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, parts=(self.scatter,)))

    def wrap_factors(self, vectors: Array, codes: Array) -> LowRankScatter:
        """Return the scatter of the factor rows `vectors`, of shape (m, d), whose classes are the ascending `codes`."""
        return (
            LowRankScatter(vectors, np.zeros_like(codes), 1)
            if self.pooled
            else LowRankScatter(vectors, codes, len(self.weight_sums))
        )

    def compute_scatter_factors(self, rows: Rows, codes: Array, weights: Array) -> LowRankScatter:
        """Return the scatter of `rows` about `means` as factors, with n_k - 1 rows for a class of n_k rows.

        The weighted residuals of a class sum to zero, so a Householder reflection eliminates the first of them.
        """
        if len(codes) == 1:
            return self.wrap_factors(np.empty((0, self.feature_count)), np.empty(0, np.int64))
        X = rows.read(0, len(rows))
        order = np.argsort(codes, kind="stable")
        order = order[weights[order] > 0]
        is_first = np.ones(len(order), bool)
        is_first[1:] = codes[order[1:]] != codes[order[:-1]]
        first_rows = order[is_first]
        other_rows = order[~is_first]

        k = codes[first_rows]
        sqrt_fractions = np.sqrt(weights[first_rows] / self.weight_sums[k])[:, None]
        offsets = self.mean_compensation.copy()
        offsets[k] += (X[first_rows] - self.means[k] - self.mean_compensation[k]) * (
            sqrt_fractions / (1 + sqrt_fractions)
        )

        vectors = np.empty((len(other_rows), self.feature_count))
        for chunk in iterate_chunks(len(other_rows), self.feature_count, ChunkBudget.L2_CACHE):
            row_indices = other_rows[chunk]
            block = np.subtract(X[row_indices], self.means[codes[row_indices]], out=vectors[chunk])
            block -= offsets[codes[row_indices]]
            block *= np.sqrt(weights[row_indices, None])
        return self.wrap_factors(vectors, codes[other_rows].astype(np.int64))


class MergedMeans(NamedTuple):
    """The class `means` of the union of two row sets, and the factors of the between-set scatter."""

    means: Array  # (..., K, d)
    compensation: Array  # (..., K, d): the rounding error of `means`
    shared_classes: Array  # (m,): the indices of the classes that have weight in both sets
    scatter_factors: Array  # (..., m, d): each row's outer product adds to the scatter of its shared class


def merge_means(
    first_weight_sums: Array,
    first_means: Array,
    second_weight_sums: Array,
    second_means: Array,
    first_compensation: Array | None = None,
    second_compensation: Array | None = None,
) -> MergedMeans:
    """Merge the class means of two sets of rows by the pairwise update of Chan, Golub and LeVeque.

    The weight sums have shape (K,). The means and their compensations have shape (..., K, d), where the leading axes
    index a batch of models that share the weights. A compensation of None is zero.
    """
    first_compensation = np.zeros_like(first_means) if first_compensation is None else first_compensation
    second_compensation = np.zeros_like(second_means) if second_compensation is None else second_compensation
    if first_means.size >= _MIN_SPARSE_MERGE_SIZE and 2 * np.count_nonzero(second_weight_sums) < len(first_weight_sums):
        k = second_weight_sums.nonzero()[0]
        arrays = (first_means, second_means, first_compensation, second_compensation)
        first, second, *compensations = (array.take(k, -2) for array in arrays)
        merged = merge_means(first_weight_sums[k], first, second_weight_sums[k], second, *compensations)
        means = first_means.copy()
        means[..., k, :] = merged.means
        compensation = first_compensation.copy()
        compensation[..., k, :] = merged.compensation
        return MergedMeans(means, compensation, k[merged.shared_classes], merged.scatter_factors)
    is_in_first = first_weight_sums > 0
    shared = (is_in_first & (second_weight_sums > 0)).nonzero()[0]
    reference_points = np.where(is_in_first[:, None], first_means, second_means)
    mean_offsets = np.where(is_in_first[:, None], first_compensation, second_compensation)
    differences = second_means.take(shared, -2) - first_means.take(shared, -2)
    differences += second_compensation.take(shared, -2) - first_compensation.take(shared, -2)
    fractions = second_weight_sums[shared, None] / (first_weight_sums + second_weight_sums)[shared, None]
    mean_offsets[..., shared, :] += fractions * differences
    differences *= np.sqrt(fractions * first_weight_sums[shared, None])
    means, compensation = compute_compensated_means(reference_points, mean_offsets)
    return MergedMeans(means, compensation, shared, differences)


def compute_compensated_means(reference_points: Array, mean_offsets: Array) -> tuple[Array, Array]:
    """Return `reference_points + mean_offsets` and its rounding error.

    The operands are not retained, because a reference point may be a training row.
    """
    means = reference_points + mean_offsets
    return means, mean_offsets - (means - reference_points)
