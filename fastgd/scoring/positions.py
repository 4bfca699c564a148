"""A query that applies a separate model at each position of a row."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.queries import Query, ScoreQuery


class HingePenalty(NamedTuple):
    """The penalty `gain * max(0, max(slopes * x) - onset)` for the features x at each of P positions."""

    slopes: Array  # (2, P, 1, d): one for negative and one for positive values of each element
    onset: float
    gain: float

    def compute_penalties(self, X: Any, xp: ModuleType = np) -> Any:
        """Return the (P, n) penalties of the rows X, (P, n, d). X and `slopes` are arrays of the library `xp`."""
        ratios = xp.amax(xp.maximum(X * self.slopes[0], X * self.slopes[1]), -1)
        return self.gain * (ratios - self.onset).clip(min=0)


class GroupQuery(NamedTuple):
    """The query for the deviances at P `positions`, each of which reads the d row elements in `flat_indices`."""

    positions: Array  # (P,), as flat indices among all positions
    flat_indices: Array  # (P, d), into the flattened row
    deviances: ScoreQuery  # a batch of P models, with finite offsets
    supports_float32: bool
    penalty: HingePenalty | None = None  # added to every deviance


@dataclass(eq=False)
class PositionQuery(Query):
    """Computes the deviances at every position by `groups`, and applies `output_query` to each position's deviances."""

    position_shape: tuple[int, ...]
    groups: list[GroupQuery]  # they cover every position once
    score_indices: Array  # for each class, the index of its deviance in the output of a `GroupQuery`
    output_query: Query

    def __post_init__(self) -> None:
        self.labels = self.output_query.labels

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return self.output_query.score_queries

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return *self.position_shape, *self.output_query.shape
