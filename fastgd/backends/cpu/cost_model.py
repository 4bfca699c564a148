"""Time estimates for scheduling, and the entry type of the table of fast paths."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from fastgd.kernels.compiler.processor import TILE
from fastgd.scoring.queries import Query


class Stage(IntEnum):
    """The dispatch point at which a `FastPath` is selected. The comments list the arguments of its functions."""

    CALL = auto()  # see `run_array_query`, which applies the three functions inline
    INPUT = auto()  # (query, rows)
    QUERY = auto()  # (query)
    LABELS = auto()  # (job), a `ScoringJob`
    VALUES = auto()  # (job), a `ScoringJob`
    RANKING = auto()  # (job), a `RankingJob`
    PROJECTION = auto()  # (job), a `ProjectionJob`
    STATISTICS = auto()  # (X, weights, class_count)
    POOLED_FIT = auto()  # (rows, class_count)


@dataclass
class FastPath:
    """An alternative to the general path.

    `supports` is its precondition. `estimate_cost` returns the quantity that decides its speed, divided by that
    quantity's break-even value, so the path is faster up to a cost of 1. `build` returns the object that runs it.
    """

    stage: Stage
    supports: Callable[..., bool]
    estimate_cost: Callable[..., float]
    build: Callable[..., Any]

    def is_faster(self, *job: Any) -> bool:
        """Return whether this path supports `job` and is estimated to be faster for it."""
        return self.supports(*job) and self.estimate_cost(*job) <= 1


def estimate_cycles(query: Query) -> int:
    """Return the estimated CPU cycles per row of `query` on the general path, on one core and in float64."""
    avx2_cycles = 0
    for score_query in query.score_queries:
        avx2_cycles += (
            score_query.score_function.multiply_add_count // 8
            + score_query.score_function.center.size
            + 3 * len(score_query.offsets)
            + 5
        )
    return avx2_cycles * 256 // max(TILE.vector_bits, 256)
