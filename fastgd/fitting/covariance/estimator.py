"""The `CovarianceEstimator` interface, with shared functions for scatter weights, ridge and per-class mapping."""

import itertools
import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.chunking import ChunkBudget, compute_chunk_size
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.validation.labels import split_by_class

_MAX_SMALL_FEATURE_COUNT = 32  # up to which whole scatter matrices cost little, and serve reports and other models


class SampleSizeScope(Enum):
    """The sample size that decides whether a covariance needs small-sample regularization."""

    CLASS = "class"
    POOLED = "pooled"
    GIVEN = "given"  # none: a user-supplied covariance is treated as exact


class CovarianceEstimate(NamedTuple):
    """The `covariances` from `estimate_covariances`, with optional `means` and shrinkage intensities."""

    covariances: Covariances
    means: Array | None = None  # (K, d), if they differ from the sample means
    shrinkages: Array | None = None  # (K,), if the estimator selected them


class CovarianceEstimator:
    """A strategy that computes covariances from class moments."""

    if TYPE_CHECKING:

        @property
        def is_shared(self) -> bool:
            """Whether all classes share one covariance."""

    @property
    def is_unregularized(self) -> bool:
        """Whether the result is the unregularized sample covariance, whose null distributions are known exactly."""
        return False

    @property
    def is_diagonal(self) -> bool:
        """Whether the covariances are diagonal, so that they need only the diagonals of the scatter matrices."""
        return False

    def uses_diagonal_scatter(self, feature_count: int) -> bool:
        """Return whether a fit to `feature_count` features stores only the diagonals of the scatter matrices."""
        return self.is_diagonal and feature_count > _MAX_SMALL_FEATURE_COUNT

    @property
    def adds_ridge(self) -> bool:
        """Whether the estimator adds variance to every column, which the input's rounding error does not affect."""
        return True

    @property
    def sample_size_scope(self) -> SampleSizeScope:
        return SampleSizeScope.POOLED if self.is_shared else SampleSizeScope.CLASS

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        """Return the covariances for `moments`, which must have no empty class. Some estimators also need `data`."""
        raise NotImplementedError


def compute_scatter_weights(weight_sums: Array, ddof: float, shared: bool) -> Array:
    """Return the factors that convert scatter to covariance, with shape (K,), or (1,) if `shared`.

    The factor is 0 for a class whose entry in `weight_sums` is at most `ddof`.
    """
    totals = weight_sums.tolist()
    divisor = math.fsum(totals) - ddof * len(totals)
    if not divisor > 0:
        raise ValueError(
            f"With ddof={ddof}, n_samples or sum(sample_weight) in a fit or fold must exceed {ddof * len(totals)}. "
            f"Got {weight_sums.sum():g}. Add samples, scale sample_weight up, or use ddof=0."
        )
    return np.array([1 / divisor] if shared else [1 / (total - ddof) if total > ddof else 0.0 for total in totals])


def apply_ridge(covariances: Covariances, ridge: float) -> Covariances:
    """Return (1 - `ridge`) times `covariances`, plus `ridge` times the identity."""
    return covariances.scale_and_load(1 - ridge, np.full(covariances.variances.shape, ridge)) if ridge else covariances


def map_classes[Result](
    function: Callable[[int, Array, Array], Result], data: TrainingData, parallel: bool
) -> Iterator[Result]:
    """Yield `function(k, X, row_indices)` for each class k, in batches that bound the memory of (d, d) results."""
    X = data.table.read(0, len(data.table))
    d = X.shape[1]
    class_rows = split_by_class(data.codes, len(data.classes), data.weights)
    batch_size = max(linear_algebra.get_allowed_thread_count(), compute_chunk_size(d * d, ChunkBudget.L2_CACHE))
    for batch in itertools.batched(range(len(class_rows)), batch_size, strict=False):
        yield from linear_algebra.map_matrices(lambda k: function(k, X, class_rows[k]), batch, d * parallel)
