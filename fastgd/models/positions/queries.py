"""The outputs of per-position models as queries, for a GPU or an ONNX graph."""

import math
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.caching import weak_memoize
from fastgd.models.positions.detectors import PositionDetectors
from fastgd.models.positions.output_specs import DECISION, DISTANCES, LABELS, P_VALUES, OutputSpec
from fastgd.models.positions.position_models import PositionModels
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.positions import GroupQuery, PositionQuery
from fastgd.scoring.queries import Query, ScoreQuery, StudentTransform
from fastgd.scoring.score_function import ScoreFunction
from fastgd.validation.labels import compute_compact_indices


@weak_memoize
def get_position_query(models: PositionModels, spec: OutputSpec) -> PositionQuery:
    """Return the query that computes the output `spec` at every position."""
    groups = _build_group_queries(models)
    score_indices = compute_compact_indices(
        models.weight_sums > 0
    )  # a class without rows reuses a score, but has a zero prior
    if not isinstance(models, PositionDetectors):
        return PositionQuery(models.shape, groups, score_indices, spec.get_query(models.classifier))
    if spec != DISTANCES:
        groups = [group._replace(penalty=penalty) for group, penalty in zip(groups, models.penalties, strict=True)]
    if spec in (LABELS, DECISION):
        groups = [_subtract_thresholds(group, models.distance_thresholds) for group in groups]
    return PositionQuery(models.shape, groups, score_indices, _build_detector_query(spec))


@weak_memoize
def _build_group_queries(models: PositionModels) -> list[GroupQuery]:
    """Return the deviance queries of the groups of `models`. All outputs share them, so a device holds one copy."""
    df = float(models.config.df)
    queries = []
    for batch in models.group_models:
        solution = batch.extract_solution()
        offsets = np.where(np.isfinite(solution.offsets), solution.offsets, 0)[:, None]  # zero priors are applied later
        query = ScoreQuery(solution.score_function, offsets, OutputKind.DEVIANCES)
        if df < math.inf:
            student = StudentTransform(df, solution.direction_counts[:, None, None] + df, offsets)
            query = replace(query, offsets=np.zeros_like(offsets), student_transform=student)
        group = batch.moments.group
        queries.append(
            GroupQuery(group.positions, group.flat_indices, query, batched.supports_float32(batch.packed, len(group)))
        )
    return queries


def _subtract_thresholds(group: GroupQuery, thresholds: Array) -> GroupQuery:
    offsets = group.deviances.offsets - thresholds[group.positions, None, None]
    return group._replace(deviances=replace(group.deviances, offsets=offsets))


def _build_detector_query(spec: OutputSpec) -> Query:
    """Return the query that converts squared distances to the detector output `spec`.

    For `LABELS` and `DECISION`, its inputs are the distances minus their thresholds.
    """
    if spec == P_VALUES:
        raise TypeError("PerPosition.p_values runs on the CPU only. Pass X as a NumPy array.")
    if spec == LABELS:
        excess_and_zero = replace(ScoreFunction.build_identity(1), projection=np.array([[1.0], [0.0]]))
        return ScoreQuery(excess_and_zero, np.zeros(2), OutputKind.LABEL, labels=np.array([1, -1]))
    return ScoreQuery.from_score_function(
        ScoreFunction.build_identity(1), OutputKind.LOWEST, 1.0 if spec == DISTANCES else -1.0
    )
