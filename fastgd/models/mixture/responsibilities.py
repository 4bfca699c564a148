"""The training rows, sorted by class, and their responsibilities for the components."""

from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.labels import compute_sample_counts

_MIN_COMPONENT_SAMPLE_COUNT = 1.5


def compute_segment_starts(codes: Array) -> Array:
    """Return the (K + 1,) offsets of each class's first entry in the sorted `codes`, ending with `len(codes)`."""
    return codes.searchsorted(np.arange(codes[-1] + 2))


def find_retained_components(sample_counts: Array, codes: Array) -> Array:
    """Return the mask of the components with more than `_MIN_COMPONENT_SAMPLE_COUNT` of `sample_counts`.

    The largest component of each class in `codes` is always kept. The others' weights are omitted from one M step.
    """
    max_counts = np.maximum.reduceat(sample_counts, compute_segment_starts(codes)[:-1])
    return np.asarray((sample_counts > _MIN_COMPONENT_SAMPLE_COUNT) | (sample_counts == max_counts[codes]))


class SortedRows(NamedTuple):
    """Training rows in the canonical order of their holdout units, in which `codes` ascend."""

    X: Array
    codes: Array
    weights: Array
    sample_counts: Array  # (n,), the number of samples that each row represents
    class_starts: Array  # (K + 1,)

    @classmethod
    def from_indices(cls, X: Array, codes: Array, row_indices: Array, weights: Array) -> Self:
        """Return a contiguous copy of `X[row_indices]`, with `codes[row_indices]` and one of `weights` per row."""
        codes = codes[row_indices]
        starts = compute_segment_starts(codes)
        return cls(np.ascontiguousarray(X[row_indices]), codes, weights, compute_sample_counts(weights), starts)


class Responsibilities(NamedTuple):
    """A sparse matrix: row `row_indices[i]` has the weight `weights[i]` in component `component_indices[i]`."""

    row_indices: Array
    component_indices: Array
    weights: Array
    sample_counts: Array  # (components,)
    component_classes: Array  # (components,), ascending

    @classmethod
    def from_assignments(cls, rows: SortedRows, assignments: Array, component_classes: Array) -> Self:
        """Return hard responsibilities, in which row i of `rows` has all its weight in component `assignments[i]`."""
        sample_counts = np.bincount(assignments, rows.sample_counts, len(component_classes))
        return cls(np.arange(len(assignments)), assignments, rows.weights, sample_counts, component_classes)

    def drop_empty_components(self) -> Responsibilities:
        """Return the responsibilities of the components that `find_retained_components` keeps."""
        is_retained = find_retained_components(self.sample_counts, self.component_classes)
        if is_retained.all():
            return self
        entry_mask = is_retained[self.component_indices]
        return Responsibilities(
            self.row_indices[entry_mask],
            (is_retained.cumsum() - 1)[self.component_indices[entry_mask]],
            self.weights[entry_mask],
            self.sample_counts[is_retained],
            self.component_classes[is_retained],
        )
