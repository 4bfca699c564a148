"""The permutations of a permutation test. The rows are permuted, while the labels and the splits stay fixed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastgd.arrays import Array

Split = tuple[Array, Array]  # the indices of the training rows and of the test rows
_MIN_RELABELED_FRACTION = 0.85  # of the expected label changes, which a restriction to folds must retain


@dataclass(frozen=True)
class PermutationScheme:
    """`count` row permutations within `strata`. The test is exact if rows are exchangeable within a stratum."""

    strata: Array
    preserves_folds: bool
    count: int
    seed: int

    @classmethod
    def from_splits(cls, codes: Array, groups: Array, splits: list[Split], count: int, seed: int) -> Self:
        """Return `count` permutations within `groups`, and within the folds of `splits` if enough labels still change.

        The minimum is `_MIN_RELABELED_FRACTION` of the expected label changes without that restriction.
        """
        n = len(codes)
        relabeled_count = _estimate_relabeled_count(groups, codes)
        if count and not relabeled_count:
            raise ValueError(
                f"n_permutations={count} permutes y within groups, but every group has one class only. For a test "
                "across groups, pass one row for each group, the splits as cv, and groups=None."
            )
        strata = groups
        for train, test in splits if count else ():
            memberships = np.bincount(train, minlength=n) + 1j * np.bincount(test, minlength=n)
            strata = np.unique(strata * n + np.unique(memberships, return_inverse=True)[1], return_inverse=True)[1]
        preserves_folds = _estimate_relabeled_count(strata, codes) >= _MIN_RELABELED_FRACTION * relabeled_count
        return cls(strata if preserves_folds else groups, preserves_folds, count, seed)

    def iterate_blocks(self, block_size: int) -> Iterator[tuple[slice, Array]]:
        """Yield (permutation slice, (block, n) row orders). The permutations do not depend on `block_size`."""
        rng = np.random.default_rng(self.seed)
        indices_by_stratum = self.strata.argsort(kind="stable")
        for start in range(0, self.count, block_size):
            keys = self.strata + 0.5 * rng.random((min(block_size, self.count - start), len(self.strata)))
            orders = np.empty(keys.shape, np.intp)
            orders[:, indices_by_stratum] = keys.argsort(axis=1)
            yield slice(start, start + len(orders)), orders


def _estimate_relabeled_count(strata: Array, codes: Array) -> float:
    """Return the expected number of rows whose label changes under a permutation within `strata`."""
    class_count = int(codes.max()) + 1
    keys, counts = np.unique(strata * class_count + codes, return_counts=True)
    return float((counts * (1 - counts / np.bincount(strata)[keys // class_count])).sum())


def compute_permutation_p_values(observed: Array, null_scores: Array) -> tuple[Array, Array]:
    """Return the uncorrected and maximum-statistic corrected p-values of `observed` against `null_scores`.

    The true labels count as one permutation.
    """
    thresholds = observed - 1e-12  # equal scores may differ by rounding
    total_count = len(null_scores) + 1
    exceedance_counts = sum((scores >= thresholds for scores in null_scores), np.ones(observed.shape))
    maxima = np.sort(null_scores.reshape(len(null_scores), -1).max(axis=1))
    return exceedance_counts / total_count, (total_count - maxima.searchsorted(thresholds)) / total_count
