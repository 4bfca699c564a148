"""Class moments for every position of a `PositionGroup`, packed for the batched kernels."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.rounding import ERROR_MARGIN, RoundingErrors
from fastgd.fitting.moments.scatter import DenseScatter, DiagonalScatter
from fastgd.validation.distinct_rows import has_distinct_rows
from fastgd.validation.feature_names import ColumnError
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.magnitudes import check_magnitudes
from fastgd.validation.nodata import (
    MIN_SCANNED_MAGNITUDE,
    ColumnExtremes,
    NodataPolicy,
    check_extremes,
    get_extremes,
    measure_extremes,
)
from fastgd.validation.positions import PositionArray, PositionGroup, build_position_groups, format_flat_index
from fastgd.validation.rows import check_finite


def select_rows(
    codes: Array, weights: Array | None, class_count: int, row_indices: Array | None = None
) -> batched.RowSelection:
    """Return `row_indices` (all rows if None) sorted by `codes`, without the rows where `weights` is 0."""
    if weights is not None:
        row_indices = weights.nonzero()[0] if row_indices is None else row_indices[weights[row_indices] > 0]
        # A class's first row is its reference point, and a row of tiny weight may be far from the mean.
        row_indices = row_indices[np.argsort(-weights[row_indices], kind="stable")]
    key_dtype = np.min_scalar_type(class_count)  # small enough for a radix sort
    keys = (codes if row_indices is None else codes[row_indices]).astype(key_dtype)
    order = keys.argsort(kind="stable")
    class_bounds = keys.take(order).searchsorted(np.arange(class_count + 1, dtype=key_dtype))
    order = order if row_indices is None else row_indices[order]
    if weights is None:
        sample_counts = (class_bounds[1:] - class_bounds[:-1]).astype(np.float64)
        return batched.RowSelection(order, class_bounds, np.empty(0), sample_counts, sample_counts)
    weights = weights[order]
    weight_sums = np.bincount(codes[order], weights, class_count).astype(float)
    sample_counts = np.bincount(codes[order], compute_sample_counts(weights), class_count).astype(float)
    return batched.RowSelection(order, class_bounds, np.sqrt(weights), weight_sums, sample_counts)


@dataclass(eq=False)
class GroupMoments:
    """The batched counterpart of `Moments`, for the P positions of `group`."""

    group: PositionGroup
    weight_sums: Array
    sample_counts: Array
    input_epsilon: float
    pooled: bool
    has_enough_distinct_rows: bool
    packed: batched.BatchedMoments
    extremes: ColumnExtremes | None = None  # of the columns of all positions
    errors: RoundingErrors | None = None  # with P * d columns, in the order of the positions
    dropped_classes: Array = field(default_factory=lambda: np.empty((2, 0)))

    @classmethod
    def from_rows(
        cls,
        data: PositionArray,
        group: PositionGroup,
        selection: batched.RowSelection,
        pooled: bool,
        uses_ledoit_wolf: bool = False,
        config: batched.SolverConfig | None = None,
    ) -> tuple[Self, batched.BatchedModel]:
        """Return the moments of the `selection` rows of `data`, and their models (empty if `config` is None)."""
        scatter_count = 1 if pooled else len(selection.weight_sums)
        packed, model = batched.fit_batch(data, group, selection, scatter_count, uses_ledoit_wolf, config)
        is_distinct = _has_enough_distinct_rows(data, group, selection)
        return cls(
            group, selection.weight_sums, selection.sample_counts, data.input_epsilon, pooled, is_distinct, packed
        ), model

    @classmethod
    def from_arrays(
        cls,
        group: PositionGroup,
        weight_sums: Array,
        sample_counts: Array,
        input_epsilon: float,
        pooled: bool,
        has_enough_distinct_rows: bool,
        arrays: list[Array],
    ) -> Self:
        """Return moments whose `packed` field is rebuilt from `arrays`, a result of `to_arrays`."""
        layouts = get_layouts(group.flat_indices.shape[1], len(weight_sums), pooled)
        packed = [layout.pack_array(array) for layout, array in zip(layouts, arrays, strict=False)]
        packed += [batched.EMPTY_MATRIX] * (len(layouts) - len(packed))
        return cls(
            group,
            weight_sums,
            sample_counts,
            input_epsilon,
            pooled,
            has_enough_distinct_rows,
            batched.BatchedMoments._make(packed),
        )

    def to_arrays(self) -> list[Array]:
        """Return the non-empty arrays of `packed`, unpacked by `get_layouts`."""
        layouts = get_layouts(self.feature_count, len(self.weight_sums), self.pooled)
        pairs = zip(layouts, self.packed, strict=True)
        return [layout.unpack_array(array, len(self.group)) for layout, array in pairs if array.size]

    def __reduce__(self) -> Any:
        totals = self.group, self.weight_sums, self.sample_counts, self.input_epsilon, self.pooled
        state = {"extremes": self.extremes, "errors": self.errors, "dropped_classes": self.dropped_classes}
        return GroupMoments.from_arrays, (*totals, self.has_enough_distinct_rows, self.to_arrays()), state

    @property
    def feature_count(self) -> int:
        """The maximum feature count d over the positions of `group`."""
        return int(self.group.flat_indices.shape[1])

    @property
    def means(self) -> Array:
        """The class means, (P, K, d)."""
        means = batched.deinterleave_lanes(self.packed.means, len(self.group))
        return means.reshape(len(self.group), len(self.weight_sums), -1)[:, :, : self.feature_count]

    @property
    def pooled_totals(self) -> Array:
        """The weight sums and sample counts, (2, m), of all classes that contribute to the pooled scatter."""
        return np.hstack([[self.weight_sums, self.sample_counts], self.dropped_classes])

    def bound_relative_error(self) -> float:
        """Return a bound on the error that subtraction has left in a pooled variance, relative to that variance."""
        if self.errors is None or not self.packed.means.size:
            return 0.0
        diagonals = self.to_arrays()[1][:, :, np.arange(1, self.feature_count + 1).cumsum() - 1].sum(axis=1).ravel()
        errors = ERROR_MARGIN / 4 * self.errors.scatter.diagonals.sum(axis=0)
        return float((errors / np.where(diagonals > 0, diagonals, np.inf)).max())

    def scale_weights(self, factor: float) -> GroupMoments:
        """Return the moments of the same rows with every weight multiplied by `factor`, and the same sample counts."""
        return replace(
            self,
            weight_sums=factor * self.weight_sums,
            packed=self.packed._replace(scatter=factor * self.packed.scatter),
            extremes=self.extremes and self.extremes.scale_weights(factor),
            errors=self.errors and self.errors.scale_weights(factor),
            dropped_classes=self.dropped_classes * [[factor], [1]],
        )

    def take_classes(self, class_indices: Array) -> GroupMoments:
        """Return the moments of the ascending `class_indices`. If `pooled`, the others join `dropped_classes`."""
        new_indices = np.full(len(self.weight_sums), -1)
        new_indices[class_indices] = np.arange(len(class_indices))
        is_dropped = (new_indices < 0) & (self.weight_sums > 0) & self.pooled
        totals = [self.weight_sums[is_dropped], self.sample_counts[is_dropped]]
        selected = self.reindex_classes(new_indices, len(class_indices))
        return replace(selected, dropped_classes=np.hstack([self.dropped_classes, totals]))

    def drop_arrays(self) -> Self:
        """Return a copy whose `packed` arrays are empty, as for a model file saved without statistics."""
        return self.from_arrays(
            self.group, self.weight_sums, self.sample_counts, self.input_epsilon, self.pooled, False, []
        )

    def compute_total_scatter(self) -> Array:
        """Return each position's within-class plus between-class scatter matrix, of shape (P, d, d)."""
        means = self.means
        triangles = batched.deinterleave_lanes(self.packed.scatter, len(means)).reshape(
            len(means), self._scatter_count, -1
        )
        within_scatter = triangles.sum(axis=1).take(batched.get_symmetric_indices(self.feature_count), axis=1)
        differences = means - np.average(means, axis=1, weights=self.weight_sums, keepdims=True)
        differences *= np.sqrt(self.weight_sums)[:, None]
        return np.asarray(within_scatter + differences.mT @ differences)

    def can_merge(self, other: GroupMoments) -> bool:
        """Return whether `merge_group_moments` accepts these moments together with `other`."""
        is_same_group = self.group is other.group or np.array_equal(self.group.flat_indices, other.group.flat_indices)
        return is_same_group and self.pooled == other.pooled and not self.packed.shrinkages.size

    def extract_moments(self, index: int) -> Moments:
        """Return the unbatched moments of position `index` of the group."""
        d = self.group.feature_counts[index]
        means = batched.get_model_view(self.packed.means, index).reshape(len(self.weight_sums), -1)[:, :d].copy()
        columns = index * self.feature_count + np.arange(d)
        return Moments(
            self.weight_sums,
            self.sample_counts,
            means,
            0 * means,
            batched.get_model_view(self.packed.magnitudes, index)[:d].copy(),
            self.input_epsilon,
            self.pooled,
            self.has_enough_distinct_rows,
            (self._extract_scatter(self.packed.scatter, index),),
            errors=self.errors and self.errors.select_columns(columns),
            dropped_classes=self.dropped_classes,
        )

    def extract_ledoit_wolf(self, index: int, scatter_weights: Array) -> CovarianceEstimate:
        """Return the Ledoit-Wolf estimate of position `index`, with its scatter multiplied by `scatter_weights`."""
        loading = batched.get_model_view(self.packed.diagonal_loading, index).reshape(len(scatter_weights), -1)
        loading = scatter_weights[:, None] * loading[:, : self.group.feature_counts[index]]
        covariances = Covariances(self._extract_scatter(self.packed.shrunk_scatter, index), scatter_weights, loading)
        return CovarianceEstimate(covariances, shrinkages=batched.get_model_view(self.packed.shrinkages, index).copy())

    def _extract_scatter(self, packed_scatter: Array, index: int) -> DenseScatter:
        triangles = batched.get_model_view(packed_scatter, index).reshape(self._scatter_count, -1)
        return DenseScatter(
            triangles.take(batched.get_symmetric_indices(int(self.group.feature_counts[index])), axis=1)
        )

    def reindex_classes(self, new_indices: Array, class_count: int) -> GroupMoments:
        """Return the moments with class k at `new_indices[k]`. A negative index drops a class."""
        if class_count == len(new_indices):
            return self

        def reindex_array(array: Array) -> Array:
            if not array.size:
                return array
            by_class = array.reshape(len(array), len(new_indices), -1)
            result = np.zeros((len(array), class_count, by_class.shape[2]))
            result[:, new_indices[new_indices >= 0]] = by_class[:, new_indices >= 0]
            return result.reshape(len(array), -1)

        def reindex_rows(array: Array) -> Array:
            return reindex_array(array[None]).reshape(class_count, *array.shape[1:])

        names = ["means", "shrinkages"] + ([] if self.pooled else ["scatter", "shrunk_scatter", "diagonal_loading"])
        errors = self.errors and RoundingErrors(
            reindex_rows(self.errors.weight_sums),
            reindex_rows(self.errors.sums),
            self.errors.scatter if self.pooled else DiagonalScatter(reindex_rows(self.errors.scatter.diagonals)),
        )
        return replace(
            self,
            weight_sums=reindex_rows(self.weight_sums),
            sample_counts=reindex_rows(self.sample_counts),
            packed=self.packed._replace(**{name: reindex_array(getattr(self.packed, name)) for name in names}),
            errors=errors,
        )

    def inspect_rows(self, data: PositionArray, weights: Array | None) -> None:
        """Raise ValueError if `data` has NaN, infinity or out-of-range magnitudes, and set `extremes`.

        Rows where `weights` is 0 are ignored. `extremes` is unchanged if no value reaches `MIN_SCANNED_MAGNITUDE`.
        """
        magnitudes = self.packed.magnitudes
        has_no_tiny_column = np.count_nonzero(magnitudes > 1e-100) == np.count_nonzero(magnitudes)
        is_in_range = has_no_tiny_column and magnitudes.item(magnitudes.argmax()) < MIN_SCANNED_MAGNITUDE
        if is_in_range and math.isfinite(np.add.reduce(self.packed.means, None)):
            return
        row_count = len(data.X)
        flat_indices = self.group.flat_indices[self._column_mask]
        magnitudes = self._magnitudes
        if not (is_finite := np.isfinite(self.means.sum(axis=1))[self._column_mask]).all():
            invalid_indices = flat_indices[~is_finite][:1]
            is_used = np.broadcast_to(weights is None or weights > 0, row_count)
            with translate_column_errors(invalid_indices, data.X.shape[1:]):
                check_finite(np.concatenate(list(data.read_chunks(invalid_indices, row_count)))[is_used])
        with translate_column_errors(flat_indices, data.X.shape[1:]):
            check_magnitudes(magnitudes, self.weight_sums.sum())
        self.extremes = measure_extremes(
            lambda start, stop: data.take_elements(slice(start, stop), flat_indices),
            lambda columns, stop: data.read_chunks(flat_indices[columns], stop),
            row_count,
            weights,
            magnitudes,
        )

    def check_nodata(self, policy: NodataPolicy, row_shape: tuple[int, ...]) -> None:
        """Raise ValueError if `policy` is "auto" and the rows contain a no-data sentinel."""
        if policy is not None and self.extremes is not None:
            means = self.means.transpose(1, 0, 2)[:, self._column_mask]
            with translate_column_errors(self.group.flat_indices[self._column_mask], row_shape):
                check_extremes(self.extremes, self.sample_counts.sum(), means, self.weight_sums[:, None])

    def get_column_extremes(self) -> tuple[Array, ColumnExtremes]:
        """Return the `flat_indices` of `group` without padding, and the `ColumnExtremes` of those columns."""
        return self.group.flat_indices[self._column_mask], get_extremes(self.extremes, self._magnitudes)

    @property
    def _scatter_count(self) -> int:
        return 1 if self.pooled else len(self.weight_sums)

    @property
    def _column_mask(self) -> Array:
        """A (P, d) mask that is False for the padding columns of positions with fewer than d features."""
        return np.arange(self.feature_count) < self.group.feature_counts[:, None]

    @property
    def _magnitudes(self) -> Array:
        """The largest absolute value of each column that `_column_mask` selects."""
        magnitudes = batched.deinterleave_lanes(self.packed.magnitudes, len(self.group))
        return magnitudes[:, : self.feature_count][self._column_mask]


@contextlib.contextmanager
def translate_column_errors(flat_indices: Array, row_shape: tuple[int, ...]) -> Iterator[None]:
    """Replace a ColumnError's index into `flat_indices` with that element's column and position."""
    try:
        yield
    except ColumnError as error:
        message, index = error.args
        error.args = message, format_flat_index(flat_indices[index], row_shape)
        raise


def _has_enough_distinct_rows(data: PositionArray, group: PositionGroup, selection: batched.RowSelection) -> bool:
    """Return whether `selection` has at least d + K distinct rows of `data`.

    At most four positions of `group` are compared, since a duplicate row is a duplicate at every position.
    """
    row_count = len(data.X)
    required_count = group.flat_indices.shape[1] + len(selection.weight_sums)
    if len(selection.row_indices) < required_count:
        return False
    if len(set(data.first_elements[selection.row_indices[: required_count + 2]].tolist())) >= required_count:
        return True
    flat_indices = group.flat_indices[:: -(-len(group) // 4)].ravel()
    return has_distinct_rows(
        lambda columns, stop: data.read_chunks(flat_indices[columns], stop),
        np.bincount(selection.row_indices, minlength=row_count),
        (row_count, len(flat_indices)),
        required_count,
    )


def get_layouts(d: int, class_count: int, pooled: bool) -> list[batched.Layout]:
    """Return the `Layout` of each `BatchedMoments` field, for `d` features and `class_count` classes."""
    scatter_count = 1 if pooled else class_count
    triangles = batched.Layout.from_triangles(scatter_count, d)
    return [
        batched.Layout.from_vectors(class_count, d),
        triangles,
        batched.Layout.from_vectors(1, d),
        triangles,
        batched.Layout.from_vectors(scatter_count, d),
        batched.Layout(1, class_count, np.arange(class_count)),
    ]


def merge_group_moments(parts: Sequence[GroupMoments]) -> GroupMoments:
    """Return the moments of the union of the rows of `parts`, which have the same group and classes.

    The kernel sums the parts' means as weighted rows, which gives the scatter between the parts in its own packing.
    """
    first = parts[0]
    class_count = len(first.weight_sums)
    weights = np.concatenate([part.weight_sums for part in parts])
    means = np.concatenate([part.means.transpose(1, 2, 0) for part in parts])
    data = PositionArray(means, max(part.input_epsilon for part in parts))
    selection = select_rows(np.arange(len(weights)) % class_count, weights, class_count)
    (group,) = build_position_groups(means.shape[1:], None)[1]
    total = GroupMoments.from_rows(data, group, selection, first.pooled)[0]
    total.packed.magnitudes[...] = 0
    for part in parts:
        np.add(total.packed.scatter, part.packed.scatter, out=total.packed.scatter)
        np.maximum(total.packed.magnitudes, part.packed.magnitudes, out=total.packed.magnitudes)
    if any(part.extremes for part in parts):
        total.extremes = functools.reduce(operator.add, (part.get_column_extremes()[1] for part in parts))
    for part in parts:
        total.errors = part.errors.combine_errors(total.errors) if part.errors else total.errors
    total.dropped_classes = np.hstack([part.dropped_classes for part in parts])
    total.group = first.group
    total.has_enough_distinct_rows = any(part.has_enough_distinct_rows for part in parts)
    total.sample_counts = np.sum([part.sample_counts for part in parts], axis=0)
    return total
