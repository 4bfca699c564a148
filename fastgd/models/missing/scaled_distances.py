"""The scaled distance that `RejectingClassifier` compares with its threshold."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.models.missing.marginal import MarginalModel
from fastgd.scoring.missing_values import MissingValueQuery
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ChainedQuery, Query, ScoreQuery
from fastgd.scoring.score_function import ScoreFunction


@dataclass(frozen=True, eq=False)
class DistanceScaling:
    """Distance divisors by class and by observed-value count, so that one threshold applies to all. None means 1."""

    class_scales: Array | None = None  # (K,); zero for a class that accepts no row
    missing_scales: Array | None = None  # (d + 1,), indexed by the number of observed values

    @property
    def is_identity(self) -> bool:
        """Whether `class_scales` and `missing_scales` are both None, so that distances are unchanged."""
        return self.class_scales is None and self.missing_scales is None

    def reduce_classes(self, distances: Array) -> Array:
        """Return the minimum of `distances / class_scales` over the last axis, skipping classes with scale 0."""
        if self.class_scales is None:
            return np.asanyarray(distances.min(axis=-1))
        active_mask = self.class_scales > 0
        return np.asanyarray((distances[..., active_mask] / self.class_scales[active_mask]).min(axis=-1))

    def adjust_for_missing(self, distances: Array, observed_counts: Array) -> Array:
        """Return `distances / missing_scales[observed_counts]`, the complete-row distances at the same quantiles."""
        if self.missing_scales is None:
            return distances
        return np.asanyarray(distances / self.missing_scales.take(observed_counts, mode="clip"))


def count_observed(X: Array) -> Array:
    """Return the number of values other than NaN in each row of X, which has shape (..., d)."""
    return np.asarray(np.count_nonzero(~np.isnan(X), axis=-1))


@dataclass(eq=False)
class ScaledDistance:
    """Queries for the minimum class distance of `marginal.model`, divided by the divisors in `scaling`."""

    marginal: MarginalModel
    scaling: DistanceScaling

    @cached_property
    def complete_query(self) -> Query:
        """The query for the (n,) minimum scaled distances of rows without NaN."""
        model = self.marginal.model
        if (scales := self.scaling.class_scales) is None:
            return model.nearest
        active_mask = scales > 0
        division = np.eye(len(scales))[active_mask] / scales[active_mask, None]
        score_function = replace(ScoreFunction.build_identity(len(scales)), projection=division)
        return ChainedQuery(model.distances, ScoreQuery.from_score_function(score_function, OutputKind.LOWEST))

    @cached_property
    def incomplete_query(self) -> Query:
        """The query for the (n,) minimum scaled distances of rows that may contain NaN."""
        return MissingValueQuery(self.complete_query, self._evaluate_incomplete)

    def _evaluate_incomplete(self, X: Array) -> Array:
        query = self.marginal.distances
        assert isinstance(query, MissingValueQuery)
        return self.scaling.adjust_for_missing(
            self.scaling.reduce_classes(query.evaluate_incomplete(X)), count_observed(X)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
