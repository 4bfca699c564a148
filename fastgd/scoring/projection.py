"""Score functions and queries that depend on a row only through a linear projection of it."""

from dataclasses import dataclass, replace

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.queries import ChainedQuery, PValueQuery, Query, ScoreQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction


@dataclass(eq=False, kw_only=True)
class LowRankLinearFunction(ScoreFunction):
    """A `LINEAR` function without a bias, whose `projection` equals `coefficients @ basis`.

    A backend may apply `basis` and then `coefficients`, or treat this as any other linear function.
    """

    basis: Array  # (rank, len(columns))
    coefficients: Array  # (K, rank)

    @property
    def multiply_add_count(self) -> int:
        return self.basis.size + self.coefficients.size


def get_input_projection(score_function: ScoreFunction) -> Array:
    """Return the first matrix that is applied to a centered row. `score_function` must have a projection."""
    assert score_function.projection is not None
    return score_function.basis if isinstance(score_function, LowRankLinearFunction) else score_function.projection


def find_projected_query(query: Query) -> ScoreQuery | None:
    """Return the part of `query` that reads the rows, if it depends on them only through its projection."""
    match query:
        case TopKQuery(scores=inner) | ChainedQuery(first=inner) | PValueQuery(distances=inner):
            return find_projected_query(inner)
        case ScoreQuery(score_function=function) if function.projection is not None and function.input_scale is None:
            return query
    return None


def remove_projection(query: Query) -> Query:
    """Return the query that maps u = projection @ (x - center)[columns] + bias to the output of `query` for x.

    The projection is that of `get_input_projection`, and `find_projected_query(query)` must not be None.
    """
    match query:
        case TopKQuery():
            return replace(query, scores=_remove_score_projection(query.scores))
        case ChainedQuery():
            return replace(query, first=remove_projection(query.first))
        case PValueQuery():
            return replace(query, distances=remove_projection(query.distances))
    assert isinstance(query, ScoreQuery)
    return _remove_score_projection(query)


def _remove_score_projection(query: ScoreQuery) -> ScoreQuery:
    function = query.score_function
    projection = get_input_projection(function)
    size = len(projection)
    remainder = ScoreFunction(
        function.kind,
        center=np.zeros(size),
        columns=np.arange(size),
        feature_range=np.sqrt(np.einsum("ij,ij,j->i", projection, projection, function.feature_range**2)),
        projection=function.coefficients if isinstance(function, LowRankLinearFunction) else None,
        means=None if function.means is None else function.compute_projected_means(),
        diagonal=function.diagonal,
        factors=function.factors,
        triangular=function.triangular and function.factors is not None,
        block_counts=function.block_counts,
    )
    return query.replace_fields(score_function=remainder)
