"""Score functions packed for this processor's kernels. A packing is derived on first use and never saved."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import precision
from fastgd.backends.blas import limit_blas_threads_if_large
from fastgd.backends.cpu.cost_model import FastPath, Stage
from fastgd.backends.cpu.float32_screening import Margin
from fastgd.caching import weak_memoize
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.direct_projection import pack_dot_product_weights
from fastgd.kernels.score.packed_model import DIRECT_COLUMNS, DIRECT_ROWS, KIND_CODES, TILED_INPUT, PackedModel
from fastgd.kernels.score.panels import Panels, get_empty_panels, pack_panels
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.projection import LowRankLinearFunction, get_input_projection
from fastgd.scoring.queries import ScoreQuery, StudentTransform
from fastgd.scoring.score_function import ScoreFunction, ScoreKind, expand_columns
from fastgd.validation.dtypes import FLOAT64

MAX_DIRECT_OUTPUT_COUNT = 48  # rows of a projection that the direct kernel applies
_NO_BLOCK_COUNTS = np.empty(0, np.int64)
_GAUSSIAN_TRANSFORM = StudentTransform(np.inf, 0, 0)
_ABSOLUTE_OUTPUTS = (
    OutputKind.DEVIANCES,
    OutputKind.LOG_SUM,
)  # in other outputs, the Student-t constant only adds rounding error


def pack_query(query: ScoreQuery, input_dtype: np.dtype, working_dtype: np.dtype, margin: Margin | None) -> PackedModel:
    """Return `query` as kernel arguments in `working_dtype`.

    With a `margin`, the kernel flags each row whose two lowest deviances differ by less than it.
    """
    score_function = query.score_function
    df, power, base = query.student_transform or _GAUSSIAN_TRANSFORM
    starts, use_logsumexp = query.segments or (np.arange(len(query.offsets) + 1), False)
    if query.labels is None:
        label_table = starts[:-1]
    else:
        label_table = query.labels.view(np.int64) if has_raw_labels(query.labels) else np.arange(len(query.labels))
        label_table = label_table.repeat(np.diff(starts)) if query.segments else label_table
    # Screening has its own error bound, so the float32 limits do not apply to it.
    limit_dtype = FLOAT64 if margin is not None and margin.weights.size else working_dtype
    center, tile_indices, projection, factors, diagonal, input_scale = _pack_matrices(score_function, working_dtype)
    return PackedModel(
        center=center,
        tile_rows=tile_indices,
        used_column_count=score_function.columns.size,
        projection=projection,
        factors=factors,
        diagonal=diagonal,
        input_scale=input_scale,
        block_counts=_NO_BLOCK_COUNTS
        if score_function.block_counts is None
        else score_function.block_counts.astype(np.int64),
        kind=KIND_CODES[score_function.kind],
        input_path=TILED_INPUT,
        offsets=query.offsets.astype(working_dtype),
        segment_starts=starts.astype(np.int64),
        use_logsumexp=use_logsumexp,
        has_margin=margin is not None,
        margin=np.empty(0, working_dtype) if margin is None else margin.to_array().astype(working_dtype),
        labels=label_table.astype(np.int64),
        labels_are_indices=label_table.tolist() == list(range(len(query.offsets))),
        output_kind=int(query.output_kind),
        output_scale=float(query.factor),
        student_df=float(df),
        student_power=float(power),
        student_base=float(base) if base and query.output_kind in _ABSOLUTE_OUTPUTS else 0.0,
        max_deviance=precision.get_deviance_limit(query, limit_dtype),
        max_diagonal_sum=precision.get_square_sum_limit(query, limit_dtype),
        max_distance_sum=precision.get_overflow_limit(input_dtype, working_dtype),
    )


def has_raw_labels(labels: Array) -> bool:
    """Return whether a kernel can write `labels` directly, as raw 8-byte values."""
    return labels.itemsize == 8 and not labels.dtype.hasobject


@weak_memoize
def _pack_matrices(score_function: ScoreFunction, dtype: np.dtype) -> tuple[Array, Array, Panels, Panels, Array, Array]:
    """Return the arrays of `score_function`, packed in `dtype`.

    They are the center, each column's row index in a tile, the projection, factors, diagonal and input scale.
    """
    d = score_function.center.size
    columns = score_function.columns
    tile_indices = (columns if columns.size == d else np.append(columns, np.delete(np.arange(d), columns))).argsort()
    center = score_function.center.astype(dtype)
    center_error = np.zeros(columns.size) if dtype == FLOAT64 else (score_function.center - center).take(columns)

    projection = factors = get_empty_panels(dtype)
    padding = 0
    if score_function.projection is not None:
        is_triangular = not score_function.has_dense_projection
        # The projection of the scaled kind gets rows that are already centered on a mean.
        origin = np.zeros(columns.size) if score_function.kind is ScoreKind.SCALED else center_error
        projection = pack_panels(get_input_projection(score_function)[None], origin[None], is_triangular, dtype)
        if score_function.bias is not None:
            projection.biases[: score_function.bias.size] += score_function.bias
        if is_triangular:
            padding = -len(score_function.projection) % PANEL_ROWS
        else:
            projection = _split_into_groups(projection)
    if isinstance(score_function, LowRankLinearFunction):
        origin = np.zeros(len(score_function.basis))
        factors = _split_into_groups(pack_panels(score_function.coefficients[None], origin[None], False, dtype))

    diagonal = input_scale = np.empty((0, 0), dtype)
    if score_function.means is not None:
        origins = _compute_origins(score_function, center_error)
        if score_function.factors is not None:
            factors = pack_panels(
                score_function.factors, score_function.repeat_per_block(origins), score_function.triangular, dtype
            )
        if score_function.diagonal is not None:
            diagonal = _pack_diagonal(score_function.diagonal, origins, padding, dtype)
        if score_function.input_scale is not None:
            input_scale = _pack_diagonal(
                score_function.input_scale, score_function.compute_centered_means() + center_error, 0, dtype
            )
    return center, tile_indices, projection, factors, diagonal, input_scale


def _split_into_groups(panels: Panels) -> Panels:
    """Return one dense matrix with a group for each panel, so that the few-sample kernel has independent sums."""
    width = panels.first_width
    return Panels(panels.weights, panels.biases, panels.panels_per_group, 1, PANEL_ROWS * width, width, 0)


def _compute_origins(score_function: ScoreFunction, center_error: Array) -> Array:
    """Return the means of `score_function` after centering and projection, with shape (K, projected features).

    `center_error`, the rounding error of the center, is added if there is no projection. The `SCALED` kind gets zeros.
    """
    if score_function.projection is None:
        return np.add(score_function.compute_projected_means(), center_error)
    if score_function.kind is ScoreKind.SCALED:
        return np.zeros((score_function.output_count, len(score_function.projection)))
    return limit_blas_threads_if_large(
        score_function.compute_projected_means, score_function.projection.size, score_function.output_count
    )()


def _pack_diagonal(diagonal: Array, origins: Array, padding: int, dtype: np.dtype) -> Array:
    """Return the interleaved slopes and intercepts of `diagonal * (u - origins)`, (K, 2 * (padding + features)).

    The first `padding` pairs are zero.
    """
    slopes = diagonal.astype(dtype)
    packed = np.zeros((len(origins), 2 * (padding + origins.shape[1])), dtype)
    packed[:, 2 * padding :: 2] = slopes
    packed[:, 2 * padding + 1 :: 2] = -slopes * origins
    return packed


class ProjectionJob(NamedTuple):
    """The inputs of `DIRECT_KERNEL`: a packed score function, and the dtypes and memory order of the data."""

    packed_model: PackedModel
    score_function: ScoreFunction
    input_dtype: np.dtype
    working_dtype: np.dtype
    is_row_major: bool


def _supports_direct_kernel(job: ProjectionJob) -> bool:
    score_function = job.score_function
    is_projection = score_function.has_dense_projection and score_function.input_scale is None
    return score_function.center.size >= 16 and is_projection and not job.packed_model.has_margin


def _estimate_direct_cost(job: ProjectionJob) -> float:
    """Return the row count of `job`'s projection relative to its break-even value, or inf if `needs_centering`."""
    # Integers are converted again for every few rows of the projection, and 64-bit integers convert slowly.
    dtype_limit = MAX_DIRECT_OUTPUT_COUNT if job.input_dtype.kind == "f" else 9 if job.input_dtype.itemsize < 8 else 0
    max_output_count = min(dtype_limit, job.score_function.center.size * job.working_dtype.itemsize // 16)
    cost = (len(get_input_projection(job.score_function)) + 1) / (max_output_count + 1)
    return np.inf if cost <= 1 and precision.needs_centering(job.score_function, job.working_dtype) else cost


def _pack_direct_model(job: ProjectionJob) -> PackedModel:
    score_function = job.score_function
    weights = expand_columns(score_function, get_input_projection(score_function))  # a zero weight still propagates NaN
    if job.is_row_major:
        projection = pack_dot_product_weights(weights, score_function.center, job.working_dtype)
    else:
        projection = pack_panels(weights[None], score_function.center[None], False, job.working_dtype)
    if score_function.bias is not None:
        projection.biases[: len(weights)] += score_function.bias
    input_path = DIRECT_ROWS if job.is_row_major else DIRECT_COLUMNS
    return job.packed_model._replace(
        center=job.packed_model.center[:0], used_column_count=0, projection=projection, input_path=input_path
    )


# This entry of `FAST_PATHS` is defined here because the scorers, which that table imports, apply it.
DIRECT_KERNEL = FastPath(Stage.PROJECTION, _supports_direct_kernel, _estimate_direct_cost, _pack_direct_model)
