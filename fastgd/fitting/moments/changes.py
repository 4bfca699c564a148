"""One update of class statistics, described so that a model can be updated instead of rebuilt."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.fitting.moments.scatter import LowRankScatter


class RankOneTerms(NamedTuple):
    """For each i, the pooled scatter gains `weights[i] * outer(v, v)` and a class mean moves by `shifts[i] * v`."""

    vectors: Array  # (r, d): v
    weights: Array  # (r,)
    shifts: Array  # (r,)
    labels: Array  # (r,): of the class whose mean moves

    def append_terms(self, other: RankOneTerms) -> RankOneTerms:
        """Return the terms of `self` followed by those of `other`."""
        return RankOneTerms(*map(np.concatenate, zip(self, other, strict=True)))


class Change(NamedTuple):
    """The addition or removal of a `batch`, after the earlier weights were multiplied by `decay`."""

    rest: ClassStatistics  # the rows without `batch`: before an addition, or after a removal
    batch: ClassStatistics
    is_removal: bool
    decay: float = 1.0

    def compute_terms(self, initial_mean: Array) -> RankOneTerms | None:
        """Return the change as terms of rank one. The mean of a new class moves from the (d,) `initial_mean`.

        Return None if `batch` has no low-rank scatter, or a class without weight. No class may have been removed.
        """
        batch = self.batch._moments
        rest = self.rest._moments
        labels = self.batch._classes
        if not (isinstance(batch.scatter, LowRankScatter) and labels.size and batch.weight_sums.all()):
            return None
        k, is_known = match_labels(self.rest._classes, labels)
        rest_weights = rest.weight_sums[k] * is_known
        differences = batch.means - np.where(is_known[:, None], rest.means[k], initial_mean)
        differences += batch.mean_compensation - rest.mean_compensation[k] * is_known[:, None]
        sign = -1 if self.is_removal else 1
        shifts = sign * batch.weight_sums / (rest_weights + batch.weight_sums)
        terms = RankOneTerms(differences, shifts * rest_weights, shifts, labels)
        if not (count := len(batch.scatter.vectors)):
            return terms
        return terms.append_terms(
            RankOneTerms(batch.scatter.vectors, np.full(count, sign), np.zeros(count), labels[:1].repeat(count))
        )


def match_labels(classes: Array, labels: Array) -> tuple[Array, Array]:
    """Return the index of each of `labels` in the sorted, nonempty `classes`, and whether it was found there."""
    indices = np.minimum(classes.searchsorted(labels), len(classes) - 1)
    return indices, classes[indices] == labels
