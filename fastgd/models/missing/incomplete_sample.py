"""Training rows with missing values, and the statistics of their observed values."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.labels import compute_sample_counts


class CompleteRows(NamedTuple):
    """The class weights, counts and means, and the pooled scatter, of the rows without missing values."""

    weight_sums: Array  # (K,)
    sample_counts: Array  # (K,)
    means: Array  # (K, d)
    scatter: Array  # (d, d), pooled within the classes

    @classmethod
    def create_empty(cls, class_count: int, d: int) -> CompleteRows:
        """Return all-zero statistics for `class_count` classes and `d` columns, without allocating a d x d matrix."""
        zeros = np.zeros(class_count)
        return cls(zeros, zeros, np.zeros((class_count, d)), np.broadcast_to(0.0, (d, d)))


@dataclass(eq=False)
class IncompleteSample:
    """The rows `X`, with NaN, of K classes that share a covariance. Rows with equal NaN patterns should be adjacent."""

    X: Array  # (n, d), with NaN for missing values
    codes: Array
    weights: Array
    complete: CompleteRows  # the remaining rows of the same classes

    @cached_property
    def missing_mask(self) -> Array:
        return np.asarray(np.isnan(self.X))

    @cached_property
    def pattern_weights(self) -> Array:
        """The (n,) total `weights` of each run of rows with equal NaN patterns at its first row, and 0 elsewhere."""
        is_start = np.ones(len(self.X), bool)
        is_start[1:] = (self.missing_mask[1:] != self.missing_mask[:-1]).any(axis=1)
        pattern_weights = np.zeros(len(self.X))
        pattern_weights[is_start] = np.add.reduceat(self.weights, is_start.nonzero()[0])
        return pattern_weights

    @cached_property
    def weight_sums(self) -> Array:
        """The (K,) sum of the row weights of each class, including the `complete` rows."""
        return np.asarray(self.complete.weight_sums + self.sum_by_class(self.weights[:, None])[:, 0])

    @cached_property
    def sample_counts(self) -> Array:
        """The (K,) number of rows in each class, including the `complete` rows."""
        return np.asarray(
            self.complete.sample_counts + self.sum_by_class(compute_sample_counts(self.weights)[:, None])[:, 0]
        )

    @cached_property
    def missing_weights(self) -> Array:
        """The (K, d) sum of `weights` over the NaN elements of `X`, by class and column."""
        return self.sum_by_class(self.missing_mask * self.weights[:, None])

    @cached_property
    def observed_counts(self) -> Array:
        """The (K, d) number of non-NaN values by class and column, including the `complete` rows."""
        counts = self.sum_by_class(~self.missing_mask * compute_sample_counts(self.weights)[:, None])
        return np.asarray(counts + self.complete.sample_counts[:, None])

    @cached_property
    def missing_fractions(self) -> Array:
        """The (d,) fraction of all rows in which each column is NaN."""
        return np.asarray(1 - self.observed_counts.sum(axis=0) / self.sample_counts.sum())

    @cached_property
    def pair_counts(self) -> Array:
        """The (d,) number of rows in which column j and column k are both observed, averaged over k != j."""
        observed_mask = ~self.missing_mask
        partner_fractions = (observed_mask.sum(axis=1) - 1) / max(self.X.shape[1] - 1, 1)
        counts = (compute_sample_counts(self.weights) * partner_fractions) @ observed_mask
        return np.asarray(counts + self.complete.sample_counts.sum())

    def sum_by_class(self, values: Array) -> Array:
        """Sum (n, m) `values` over the rows of each class, to shape (K, m)."""
        class_count = len(self.complete.weight_sums)
        if class_count == 1:
            return np.asarray(values.sum(axis=0, keepdims=True))
        column_count = values.shape[1]
        flat_indices = self.codes[:, None].astype(np.intp) * column_count + np.arange(column_count)
        sums = np.bincount(flat_indices.ravel(), values.ravel(), class_count * column_count)
        return sums.reshape(class_count, column_count)

    def compute_observed_moments(self) -> tuple[Array, Array]:
        """Return the (K, d) means of the observed values, and their (d,) variances pooled within the classes.

        A class without an observed value has the mean 0. Variances that are rounding error are 0.
        """
        complete = self.complete
        complete_weights = complete.weight_sums[:, None]
        value_weights = ~self.missing_mask * self.weights[:, None]
        observed_weights = self.sum_by_class(value_weights) + complete_weights
        means = np.zeros_like(observed_weights)
        for _ in range(2):  # the second pass corrects the rounding of the first
            residuals = np.where(self.missing_mask, 0, self.X - means[self.codes])
            sums = self.sum_by_class(value_weights * residuals) + complete_weights * (complete.means - means)
            means += divide_or_zero(sums, observed_weights)
        residuals = np.where(self.missing_mask, 0, self.X - means[self.codes])
        squares = self.weights @ residuals**2 + complete.scatter.diagonal()
        squares += complete.weight_sums @ (complete.means - means) ** 2
        variances = divide_or_zero(squares, observed_weights.sum(axis=0))
        return means, variances * (variances > (1e-15 * np.abs(means).max(axis=0)) ** 2)

    def merge_classes(self) -> IncompleteSample:
        """Return a copy with all `codes` set to 0, and the `complete` statistics merged into one class."""
        weight_sums, sample_counts, means, scatter = self.complete
        total_weight = weight_sums.sum(keepdims=True)
        reference = means[weight_sums.argmax()]
        mean = reference + weight_sums @ (means - reference) / (total_weight.item() or 1)
        total_scatter = scatter + (means - mean).T * weight_sums @ (means - mean)
        complete = CompleteRows(total_weight, sample_counts.sum(keepdims=True), mean[None], total_scatter)
        return replace(self, codes=np.zeros_like(self.codes), complete=complete)


def divide_or_zero(values: Array, divisors: Array) -> Array:
    """Return `values / divisors`, with 0 where a divisor is 0. NaN values stay NaN."""
    return np.asarray(values / np.where(divisors > 0, divisors, np.inf))
