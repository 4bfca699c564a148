"""The minimum of many deviances that are linear, or that are distances under one shared covariance.

Linear scores identify the class with the minimum, in the time of a label. Only that class's deviance is computed.
"""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer, to_c_order
from fastgd.backends.precision import get_overflow_limit, select_working_dtype
from fastgd.caching import weak_memoize
from fastgd.chunking import iterate_chunks
from fastgd.kernels.score.residuals import get_linear_score_kernel, get_residual_kernel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import MAX_CENTERING_DISTANCE, ScoreFunction, ScoreKind, expand_columns
from fastgd.validation.columns import Matrix

_RESIDUAL_BYTES = 384 << 10  # for one block, which stays in cache


class NearestClassPlan(NamedTuple):
    """A minimum-deviance query split in two: find the nearest class, then compute only that class's deviance."""

    label_query: ScoreQuery  # gives the index of the nearest class
    distance_query: ScoreQuery | None  # for a row minus that class's mean; None if the deviances are linear
    vectors: Array  # (K, d): the means, or the linear weights


class NearestClassScorer:
    """A `NearestClassPlan` packed for one input dtype, with the call signature of `Scorer`."""

    def __init__(self, query: ScoreQuery, plan: NearestClassPlan, label_scorer: Scorer) -> None:
        d = query.score_function.center.size
        self._query = query
        self._vectors = plan.vectors
        self._label_scorer = label_scorer
        self._input_dtype = label_scorer.input_dtype
        self._working_dtype = select_working_dtype(query, self._input_dtype)
        self._distance_scorer = plan.distance_query and get_general_scorer(plan.distance_query, self._working_dtype)
        distance_cycles = self._distance_scorer.cycles_per_row if self._distance_scorer else d
        self.cycles_per_row = label_scorer.cycles_per_row + distance_cycles
        tile_bytes = label_scorer.lane_count * d * self._working_dtype.itemsize
        self.block_row_count = label_scorer.lane_count * max(3, _RESIDUAL_BYTES // tile_bytes)

    def __call__(self, X: Matrix, out: Array) -> None:
        """Write the minimum deviance of each row of `X` (n, d) to `out` (n,)."""
        codes = np.empty(len(X), np.int64)
        self._label_scorer(X, codes)
        if self._distance_scorer:
            deviances = self._compute_distances(X, codes, self._distance_scorer)
        else:
            deviances = self._compute_linear_deviances(X, codes)
        if np.abs(deviances).max() < get_overflow_limit(self._input_dtype, self._working_dtype):
            out[...] = deviances
        else:  # the general path raises ValueError if they overflow the output dtype
            get_general_scorer(self._query, self._input_dtype)(X, out)

    def _compute_distances(self, X: Matrix, codes: Array, distance_scorer: Scorer) -> Array:
        residuals = np.empty((min(self.block_row_count, len(X)), X.shape[1]), self._working_dtype)
        distances = np.empty(len(X), self._working_dtype)
        subtract_means = get_residual_kernel(self._input_dtype, self._working_dtype)
        for span in iterate_chunks(len(X), 1, self.block_row_count):
            subtract_means(to_c_order(X[span]), self._vectors, codes[span], residuals)
            distance_scorer(residuals[: span.stop - span.start], distances[span])
        return distances

    def _compute_linear_deviances(self, X: Matrix, codes: Array) -> Array:
        query = self._query
        values = np.empty(len(X))
        apply_weights = get_linear_score_kernel(self._input_dtype)
        for span in iterate_chunks(len(X), 1, self.block_row_count):
            apply_weights(
                to_c_order(X[span]), query.score_function.center[None], self._vectors, codes[span], values[span]
            )
        return np.multiply(values + query.offsets[codes], query.factor)


def supports_nearest_class(query: ScoreQuery) -> bool:
    """Return whether `query` is the minimum of linear scores, or of distances after one shared projection."""
    score_function = query.score_function
    if query.output_kind != OutputKind.LOWEST or query.segments or query.student_transform:
        return False
    if score_function.projection is None or score_function.bias is not None:
        return False
    return score_function.kind is ScoreKind.LINEAR or (
        score_function.kind is ScoreKind.DIAGONAL and score_function.factors is None
    )


@weak_memoize
@limit_blas_threads
def get_nearest_class_plan(query: ScoreQuery) -> NearestClassPlan | None:
    """Return the plan for a `query` that satisfies `supports_nearest_class`, or None if it would be inaccurate.

    Distances need a unit diagonal, zero offsets, and means within `MAX_CENTERING_DISTANCE` of the center.
    """
    score_function = query.score_function
    projection = score_function.projection
    codes = np.arange(score_function.output_count)
    assert projection is not None
    if score_function.kind is ScoreKind.LINEAR:
        label_query = ScoreQuery(score_function, query.offsets, OutputKind.LABEL, labels=codes)
        return NearestClassPlan(label_query, None, expand_columns(score_function, projection))

    assert score_function.means is not None and score_function.diagonal is not None
    origins = score_function.compute_projected_means()
    squared_norms = np.einsum("ij,ij->i", origins, origins)
    has_offsets = query.offsets[np.isfinite(query.offsets)].any()
    if (score_function.diagonal != 1).any() or has_offsets or not squared_norms.max() < MAX_CENTERING_DISTANCE**2:
        return None
    columns = score_function.columns
    feature_range = score_function.feature_range
    zeros = np.zeros((1, score_function.center.size))
    linear = ScoreFunction(
        ScoreKind.LINEAR, score_function.center, columns, feature_range, projection=-2 * origins @ projection
    )
    whitened = ScoreFunction(
        ScoreKind.WHITENED,
        zeros[0],
        columns,
        feature_range,
        means=zeros,
        factors=projection[None],
        triangular=score_function.triangular,
    )
    return NearestClassPlan(
        label_query=ScoreQuery(linear, query.offsets + squared_norms, OutputKind.LABEL, labels=codes),
        distance_query=ScoreQuery.from_score_function(whitened, OutputKind.LOWEST, query.factor),
        vectors=np.ascontiguousarray(score_function.means),
    )
