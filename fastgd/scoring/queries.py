"""The queries that a backend evaluates for each row: a reduction of one score function, or a combination of several."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.dtypes import get_result_dtype

_SCALAR_OUTPUTS = (OutputKind.LABEL, OutputKind.LOG_SUM, OutputKind.LOWEST, OutputKind.DIFFERENCE)


class Query:
    """The base class of queries, which map each row to an output of a fixed shape."""

    labels: Array | None = None  # the possible outputs, if they are labels

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        """The score queries that this query consists of."""
        raise NotImplementedError

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's output."""
        return self.score_queries[0].shape

    def get_output_dtype(self, input_dtype: np.dtype) -> np.dtype:
        """Return the output dtype for rows of `input_dtype`."""
        return get_result_dtype(input_dtype) if self.labels is None else self.labels.dtype


class StudentTransform(NamedTuple):
    """Maps a deviance c to base + power * log(1 + c / df). With a scalar base, this preserves the class order."""

    df: float
    power: Any  # a float, or (P, 1, 1) in a batch
    base: Any  # a float, or (P, 1, K) in a batch


class ComponentSegments(NamedTuple):
    """Ranges of component deviances, `starts[k]:starts[k + 1]`, that are each reduced to the deviance of class k."""

    starts: Array  # (K + 1,), ending with the total number of deviances
    use_logsumexp: bool = True  # whether to take -2 log sum exp(-deviance / 2), or else the minimum


@dataclass(eq=False)
class ScoreQuery(Query):
    """Adds `offsets` to the scores, applies any `student_transform` and `segments`, and reduces by `output_kind`."""

    score_function: ScoreFunction
    offsets: Array  # (K,), or (P, 1, K) in a batch
    output_kind: OutputKind
    factor: float = 1.0
    labels: Array | None = None
    student_transform: StudentTransform | None = None
    segments: ComponentSegments | None = None
    is_relative: bool = False  # whether the output depends only on differences between the deviances
    negligible_margin: float = np.inf  # a deviance that exceeds the minimum by this much may be treated as infinite

    @classmethod
    def from_score_function(
        cls, score_function: ScoreFunction, output_kind: OutputKind = OutputKind.DEVIANCES, factor: float = 1.0
    ) -> ScoreQuery:
        """Return the query of `score_function` with `output_kind`, `factor` and zero offsets."""
        return cls(score_function, np.zeros(score_function.output_count), output_kind, factor)

    def replace_fields(self, **changes: Any) -> ScoreQuery:
        """Return `dataclasses.replace(self, **changes)`, in a third of the time."""
        query = ScoreQuery(
            self.score_function,
            self.offsets,
            self.output_kind,
            self.factor,
            self.labels,
            self.student_transform,
            self.segments,
            self.is_relative,
            self.negligible_margin,
        )
        query.__dict__.update(changes)
        return query

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return (self,)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.output_kind in _SCALAR_OUTPUTS:
            return ()
        return (self.score_function.output_count if self.segments is None else len(self.segments.starts) - 1,)


@dataclass(eq=False)
class SumQuery(Query):
    """The sum of the outputs of the queries in `terms` for the same rows, in the output shape of `terms[0]`."""

    terms: tuple[ScoreQuery, ...]

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return self.terms


@dataclass(eq=False)
class ChainedQuery(Query):
    """The composition of two queries: the outputs of `first` are the input rows of `second`."""

    first: Query
    second: ScoreQuery
    requires_float64: bool = False  # whether outputs of `first` that underflow in float32 can affect the result

    def __post_init__(self) -> None:
        self.labels = self.second.labels

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return *self.first.score_queries, self.second

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.second.shape


@dataclass(eq=False)
class TopKQuery(Query):
    """The `count` highest scores of a row in descending order, or their `labels`. Ties go to the lower class index."""

    scores: ScoreQuery
    count: int
    labels: Array | None = None

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return (self.scores,)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.count,)

    def select_outputs(self, scores: Array, top_indices: Array) -> Array:
        """Return the `scores` (..., K) at `top_indices` (..., count), or `labels[top_indices]` if `labels` is set."""
        return np.take_along_axis(scores, top_indices, -1) if self.labels is None else self.labels[top_indices]


@dataclass(eq=False)
class PValueQuery(Query):
    """The upper-tail probability of a squared distance, which is chi-squared on `dimensions` degrees of freedom.

    If the denominator's degrees of freedom are given, the distance times `scales` is instead a ratio of two chi-squared
    variables.
    """

    distances: Query
    dimensions: float | Array
    denominator_dof: Array | None = None
    scales: Array | None = None

    @property
    def score_queries(self) -> tuple[ScoreQuery, ...]:
        return self.distances.score_queries
