"""A query with a fallback for rows that have missing values, and the operands of marginal distances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fastgd.arrays import Array
from fastgd.scoring.queries import Query, ScoreQuery

# Marginal distances are computed from those of filled rows, except for rows that reach one of these limits.
MISSING_COUNT_LIMIT = 16  # rows with this many NaN are faster when they share a factorization by their missing pattern
MAX_CANCELLATION = 1e5  # of the terms that cancel, relative to 1 + the marginal distance; it leaves 11 digits


class PrecisionArrays(NamedTuple):
    """K Gaussians with G precision matrices, where G is 1 or K."""

    precisions: Array  # (G, d, d)
    centers: Array  # (G, d)
    means: Array  # (K, d)
    mean_gradients: Array  # (d, K): column k is mean k minus its center, times its precision matrix


class MarginalDistances(NamedTuple):
    """The terms of each Gaussian's marginal on the observed columns of n rows."""

    distances: Array  # (n, K), squared
    log_determinants: Array  # (n, G), of each precision matrix restricted to a row's missing columns
    missing_counts: Array  # (n,)


@dataclass(eq=False)
class MissingValueQuery(Query):
    """Evaluates rows without NaN by `complete_query`, and rows with NaN by `evaluate_incomplete`."""

    complete_query: Query
    evaluate_incomplete: Callable[[Array], Array]  # maps a float64 matrix of rows with NaN to their outputs

    def __post_init__(self) -> None:
        self.labels = self.complete_query.labels

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return self.complete_query.score_queries

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.complete_query.shape
