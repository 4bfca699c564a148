"""Total squared distances: the distance within the subspace, plus the terms for the dropped directions."""

from collections.abc import Sequence
from dataclasses import replace

from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ChainedQuery, Query, ScoreQuery, SumQuery
from fastgd.scoring.score_function import ScoreFunction


def add_complement_terms(query: ScoreQuery, complement_terms: Sequence[ScoreFunction], factor: float = 1.0) -> Query:
    """Return a query for `query` plus `factor` times `complement_terms`, the distances along dropped directions."""
    if not complement_terms:
        return query
    if query.shape or query.student_transform or all(term.output_count == 1 for term in complement_terms):
        output_kind = OutputKind.DEVIANCES if query.shape else OutputKind.LOWEST
        return SumQuery(
            (query, *(ScoreQuery.from_score_function(term, output_kind, factor) for term in complement_terms))
        )
    # A term that is centered on each mean is accurate only for the nearest one, so it is added before the reduction.
    distances = SumQuery(tuple(map(ScoreQuery.from_score_function, (query.score_function, *complement_terms))))
    return ChainedQuery(
        distances, replace(query, score_function=ScoreFunction.build_identity(query.score_function.output_count))
    )
