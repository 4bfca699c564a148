"""The one representation of a score function, for a single model or a batch of models."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

import numpy as np

from fastgd.arrays import Array

# In standard deviations; centering on a more distant mean would cost the other classes their precision.
MAX_CENTERING_DISTANCE = 1e4


class ScoreKind(Enum):
    """The formula for a row's scores. u is the projected row, and e_k is u minus its value at mean k."""

    LINEAR = "linear"  # u
    VOTES = "votes"  # -2 times each class's votes, where u holds the margins of the pairs (0, 1), (0, 2), ...
    WHITENED = "whitened"  # |factors_k @ e_k|^2, or |factors_k @ u + factor_biases_k|^2 if there are no means
    DIAGONAL = "diagonal"  # |diagonal_k * e_k|^2, minus |factors_k @ e_k|^2 if there are factors
    # In these two, s_k = input_scale_k * (x - mean_k)[columns].
    NESTED = "nested"  # |s_k|^2 - |diagonal_k * e_k|^2 - |factors_k @ e_k|^2
    SCALED = "scaled"  # |s_k|^2 - |factors_k @ projection @ (input_scale_k * s_k)|^2


@dataclass(eq=False)
class ScoreFunction:
    """Maps a row x to K scores, by the formula of `kind` and u = projection @ (x - center)[columns] + bias.

    A projection of None is the identity. The input scale, `diagonal` and `factors` have one entry for each mean, or one
    shared entry. Factors with very unequal row counts are split into blocks of equal size, whose squared norms add up.

    In a batch of P models, every floating-point array has a leading axis of length P. A batch is `LINEAR`, or
    `WHITENED` with `factor_biases`.
    """

    kind: ScoreKind
    center: Array
    columns: Array
    feature_range: Array  # the typical distance of a row from the center, in each of `columns`; empty in a batch
    projection: Array | None = None
    bias: Array | None = None
    means: Array | None = None
    input_scale: Array | None = None
    diagonal: Array | None = None
    factors: Array | None = None
    triangular: bool = False  # of `factors`, or else of the projection: each row is one element shorter than the next
    block_counts: Array | None = None  # the number of blocks of `factors` for each mean
    factor_biases: Array | None = None  # in place of `means`, which a singular factor's biases do not determine

    @classmethod
    def build_identity(cls, feature_count: int) -> Self:
        """Return the linear score function that maps a row of `feature_count` features to itself."""
        return cls(ScoreKind.LINEAR, np.zeros(feature_count), np.arange(feature_count), np.ones(feature_count))

    @classmethod
    def from_means(cls, kind: ScoreKind, means: Array, scales: Array, columns: Array, **fields: Any) -> Self:
        """Return the score function of squared distances to `means` (K, d), for standard deviations `scales` (d,)."""
        center = compute_center(means, scales)
        return cls(kind, center, columns, compute_feature_range(center, means, scales)[columns], means=means, **fields)

    @classmethod
    def from_batch(cls, center: Array, weights: Array, biases: Array | None = None) -> Self:
        """Return a batch of P score functions with the centers `center`, (P, d).

        Without `biases`, `weights` is a linear projection, (P, K, d). With `biases`, (P, K, d), it holds
        lower-triangular factors in the format of `extract_triangles`.
        """
        model_count, d = center.shape
        if biases is None:
            return cls(ScoreKind.LINEAR, center, np.arange(d), np.empty((model_count, 0)), weights)
        factors = np.zeros((*weights.shape[:2], d, d))
        factors[:, :, np.tri(d, dtype=bool)] = weights
        return cls(
            ScoreKind.WHITENED, center, np.arange(d), np.empty((model_count, 0)), factors=factors, factor_biases=biases
        )

    @property
    def output_count(self) -> int:
        """The number of scores for each row, K."""
        if self.means is not None:
            return len(self.means)
        if self.factor_biases is not None:
            return int(self.factor_biases.shape[-2])
        size = len(self.columns) if self.projection is None else int(self.projection.shape[-2])
        return (1 + math.isqrt(1 + 8 * size)) // 2 if self.kind is ScoreKind.VOTES else size

    @property
    def has_dense_projection(self) -> bool:
        """Whether there is a projection that is not triangular."""
        return self.projection is not None and not (self.triangular and self.factors is None)

    @property
    def uses_all_columns(self) -> bool:
        """Whether `columns` selects every input column, in order."""
        return np.array_equal(self.columns, np.arange(self.center.shape[-1]))

    @property
    def multiply_add_count(self) -> int:
        """The number of multiply-adds for one row of a single model."""
        count = self.output_count
        projection_work = (
            0 if self.projection is None else self.projection.size * (count if self.kind is ScoreKind.SCALED else 1)
        )
        factor_work = 0 if self.factors is None else self.factors.size * (count if len(self.factors) == 1 else 1)
        diagonal_work = sum(
            2 * count * array.shape[1] for array in (self.input_scale, self.diagonal) if array is not None
        )
        if self.triangular and factor_work:
            factor_work //= 2
        elif self.triangular:
            projection_work //= 2
        return projection_work + factor_work + diagonal_work

    def compute_centered_means(self) -> Array:
        """Return `(means - center)[:, columns]`."""
        assert self.means is not None
        return (self.means - self.center).take(self.columns, axis=1)

    def compute_projected_means(self) -> Array:
        """Return the projection of each centered mean, with one row for each mean."""
        return (
            self.compute_centered_means()
            if self.projection is None
            else self.compute_centered_means() @ self.projection.T
        )

    def repeat_per_block(self, values: Array) -> Array:
        """Return `values`, with each mean's entry repeated for each of its factor blocks."""
        return values if self.block_counts is None else values.repeat(self.block_counts, axis=0)

    def select_means(self, mean_indices: Array | slice) -> ScoreFunction:
        """Return the score function of the distances to `means[mean_indices]`."""

        def select_entries(array: Array | None) -> Array | None:
            return array if array is None or len(array) <= 1 else array[mean_indices]

        if self.factors is None or self.block_counts is None:
            factors = select_entries(self.factors)
        elif isinstance(mean_indices, slice):
            start = sum(self.block_counts[: mean_indices.start or 0])
            factors = self.factors[start : start + sum(self.block_counts[mean_indices])]
        else:
            block_ranges = zip(self.block_counts[mean_indices], self.block_counts.cumsum()[mean_indices], strict=True)
            factors = np.concatenate([self.factors[stop - block_count : stop] for block_count, stop in block_ranges])
        return replace(
            self,
            means=select_entries(self.means),
            input_scale=select_entries(self.input_scale),
            diagonal=select_entries(self.diagonal),
            factors=factors,
            block_counts=select_entries(self.block_counts),
        )

    def extract_triangles(self) -> Array:
        """Return the lower triangles of a batch's factors in row-major order, (P, 1 or K, d (d + 1) / 2)."""
        assert self.factors is not None
        flat_indices = np.flatnonzero(np.tri(len(self.columns)))
        return self.factors.reshape(*self.factors.shape[:2], -1).take(flat_indices, axis=2)

    def map_arrays(self, function: Callable[[Any], Any]) -> ScoreFunction:
        """Return a copy with `function` applied to each floating-point array, to slice a batch or change its device."""
        arrays = {
            name: function(value)
            for name, value in vars(self).items()
            if getattr(value, "ndim", 0) and value is not self.columns and value is not self.block_counts
        }
        return replace(self, **arrays)

    def hoist_shared_factor(self) -> ScoreFunction:
        """Return an equivalent score function with a shared entry of `factors` moved into `projection`, or `self`."""
        if self.factors is None or not self.factors.size or not len(self.factors) == 1 < self.output_count:
            return self
        if self.kind is not ScoreKind.WHITENED and (self.kind is not ScoreKind.DIAGONAL or self.projection is not None):
            return self
        projection = self.factors[0] if self.projection is None else self.factors[0] @ self.projection
        return replace(
            self,
            kind=ScoreKind.DIAGONAL if self.kind is ScoreKind.WHITENED else ScoreKind.NESTED,
            projection=projection,
            input_scale=None if self.kind is ScoreKind.WHITENED else self.diagonal,
            diagonal=np.ones((1, len(projection))),
            factors=None,
            triangular=self.triangular and self.projection is None,
        )


def expand_columns(score_function: ScoreFunction, vectors: Array) -> Array:
    """Expand `vectors` from (m, len(columns)) to (m, d), with zeros in the unused columns."""
    expanded = np.zeros((len(vectors), score_function.center.size))
    expanded[:, score_function.columns] = vectors
    return expanded


def compute_center(means: Array, scales: Array) -> Array:
    """Return the point, (d,), that is subtracted from rows before any matrix product.

    It is the midrange of `means`. In a column with a distant mean, it is the point of their range that is nearest zero,
    so that centering never increases a value's magnitude or its rounding error.
    """
    minimum = means.min(axis=0)
    maximum = means.max(axis=0)
    half_range = 0.5 * (maximum - minimum)
    is_distant = half_range > MAX_CENTERING_DISTANCE * scales
    midrange = minimum + half_range
    return np.where(is_distant, np.clip(0, minimum, maximum), midrange) if is_distant.any() else midrange


def compute_feature_range(center: Array, means: Array, scales: Array) -> Array:
    """Return `scales` plus the largest absolute offset of `means` (K, d) from `center`, with shape (d,)."""
    return np.add(scales, np.maximum.reduce(np.abs(means - center)))
