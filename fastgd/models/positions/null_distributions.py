"""The Gaussian null distribution of a detector's distances at every position of a group."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.backends.blas import limit_blas_threads
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.null_distributions import (
    DistanceDowndate,
    build_hotelling_distribution,
    build_null_distribution,
    count_rows,
    find_exact_models,
    match_distribution_moments,
)
from fastgd.models.positions.group_models import GroupModels


@limit_blas_threads
def compute_null_distributions(models: GroupModels) -> Array:
    """Return the `NullDistribution` fields of each position of `models`, with shape (P, 3)."""
    method = models.config.method
    assert isinstance(method, RegularizedCovariance)
    row_count = count_rows(models.moments.weight_sums, models.moments.sample_counts)
    repaired = models.get_diagnostic(batched.REPAIRED) > 0
    direction_counts = models.get_diagnostic(batched.DIRECTION_COUNT)
    parameters = np.column_stack(np.broadcast_arrays(*build_hotelling_distribution(row_count, direction_counts)))
    if not (is_exact := find_exact_models(repaired, direction_counts, method, row_count)).all():
        holdout = DistanceDowndate.from_dimension(repaired, direction_counts, method, row_count)
        traces, squared_traces = _compute_traces(models)
        approximation = match_distribution_moments(
            traces, squared_traces, holdout, row_count, models.moments.group.feature_counts
        )
        parameters[~is_exact] = np.column_stack(approximation)[~is_exact]
    # The factors of these positions include dropped directions, so their traces do not apply.
    for index in np.flatnonzero(models.get_diagnostic(batched.NEEDS_FALLBACK)).tolist():
        moments = models.moments.extract_moments(index)
        parameters[index] = build_null_distribution(
            build_gaussian_model(moments, models.classes, models.config), moments, method, row_count
        )
    return parameters


def _compute_traces(models: GroupModels) -> tuple[Array, Array]:
    """Return the traces of each position's whitened sample covariance and of its square, each (P,)."""
    moments = models.moments
    d = moments.feature_count
    traces = []
    squared_traces = []
    for vectors in iterate_chunks(len(models.packed.center), batched.LANE_COUNT * d**2, ChunkBudget.L2_CACHE):
        group = moments.group.take_positions(
            slice(vectors.start * batched.LANE_COUNT, vectors.stop * batched.LANE_COUNT)
        )
        packed_moments = batched.BatchedMoments._make(array[vectors] for array in moments.packed)
        packed_model = batched.BatchedModel._make(array[vectors] for array in models.packed)
        scatter = replace(moments, group=group, packed=packed_moments).compute_total_scatter()
        factors = batched.unpack_score_function(packed_model, len(group), d).factors
        assert factors is not None
        whitened = factors[:, 0] @ scatter @ factors[:, 0].mT / moments.weight_sums[0]
        traces.append(np.einsum("pii->p", whitened))
        squared_traces.append(np.einsum("pij,pij->p", whitened, whitened))
    return np.concatenate(traces), np.concatenate(squared_traces)
