"""Estimates of the rounding error in moments. Subtraction reduces the moments, but not their absolute error."""

from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.scatter import DiagonalScatter

FLOAT64_EPSILON = 2.0**-52
ERROR_MARGIN = 32  # a value within this many estimated errors of zero is indistinguishable from zero
MIN_SCALED_WEIGHT = 1e-250  # below it, the scatter of a decayed class would underflow
_MAX_UNCOMPENSATED_MEAN = 3e4  # in standard deviations; the fused fit omits the compensation only for smaller means


class RoundingErrors(NamedTuple):
    """The typical absolute errors of the moments of K classes. Independent errors add in quadrature."""

    weight_sums: Array  # (K,)
    sums: Array  # (K, d): of each mean times its weight sum
    scatter: DiagonalScatter  # of the diagonals; that of element (i, j) is the geometric mean of entries i and j

    @classmethod
    def from_summation(
        cls, weight_sums: Array, sample_counts: Array, uncompensated_means: Array, diagonals: Array
    ) -> Self:
        """Return the errors of moments that were summed from rows in float64.

        `uncompensated_means` broadcasts to (K, d), and is zero for compensated means. `diagonals` is (K, d) or (1, d).
        """
        relative_errors = FLOAT64_EPSILON * (4 + 0.25 * np.sqrt(sample_counts))
        spreads = np.sqrt(weight_sums)[:, None] * np.sqrt(diagonals)
        rounded_sums = np.minimum(weight_sums[:, None] * np.abs(uncompensated_means), _MAX_UNCOMPENSATED_MEAN * spreads)
        group_errors = (
            relative_errors if len(diagonals) == len(weight_sums) else np.linalg.norm([relative_errors], 2, 1)
        )
        return cls(
            relative_errors * weight_sums,
            relative_errors[:, None] * spreads + FLOAT64_EPSILON * rounded_sums,
            DiagonalScatter(group_errors[:, None] * diagonals),
        )

    def combine_errors(self, other: RoundingErrors | None) -> RoundingErrors:
        """Return the errors of the sum or difference of moments with these errors and with `other`."""
        if other is None:
            return self
        return RoundingErrors(
            np.hypot(self.weight_sums, other.weight_sums),
            np.hypot(self.sums, other.sums),
            DiagonalScatter(np.hypot(self.scatter.diagonals, other.scatter.diagonals)),
        )

    def scale_weights(self, factor: float) -> RoundingErrors:
        """Return the errors after every weight is multiplied by `factor`."""
        return RoundingErrors(factor * self.weight_sums, factor * self.sums, self.scatter.scale_weights(factor))

    def take_classes(self, class_indices: Array, pooled: bool) -> RoundingErrors:
        """Return the errors of the classes `class_indices`."""
        scatter = self.scatter if pooled else self.scatter.take_groups(class_indices)
        return RoundingErrors(self.weight_sums[class_indices], self.sums[class_indices], scatter)

    def select_columns(self, columns: Array) -> RoundingErrors:
        """Return the errors of the features with the indices `columns`."""
        return RoundingErrors(self.weight_sums, self.sums[:, columns], self.scatter.select_columns(columns))

    def bound_mean_errors(self, weight_sums: Array) -> Array:
        """Return a (d,) bound on the error of any class's mean."""
        divisors = np.where(weight_sums > 0, weight_sums, np.inf)
        return np.asarray(ERROR_MARGIN * (self.sums / divisors[:, None]).max(axis=0, initial=0))

    def bound_eigenvalue_errors(self) -> Array:
        """Return B, of shape (groups, d), such that the error of the scatter along a direction u is below u**2 @ B."""
        return np.asarray(ERROR_MARGIN / 4 * np.sqrt(self.scatter.feature_count) * self.scatter.diagonals)
