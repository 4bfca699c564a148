"""The argument of the scoring kernels: a packed score function and the output to compute."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import make_output_type
from fastgd.kernels.score.panels import Panels, make_panels_type
from fastgd.scoring.score_function import ScoreKind

# A class whose deviance exceeds the minimum by this much has a posterior below 1e-8.
NEGLIGIBLE_DEVIANCE_DIFFERENCE = 40.0

TILED_INPUT, DIRECT_ROWS, DIRECT_COLUMNS = range(3)
LINEAR, VOTES, WHITENED, DIAGONAL, NESTED, SCALED = range(6)
KIND_CODES = {
    ScoreKind.LINEAR: LINEAR,
    ScoreKind.VOTES: VOTES,
    ScoreKind.WHITENED: WHITENED,
    ScoreKind.DIAGONAL: DIAGONAL,
    ScoreKind.NESTED: NESTED,
    ScoreKind.SCALED: SCALED,
}


class PackedModel(NamedTuple):
    """A packed score function: deviance_k = offsets[k] + distance_k(u), where `kind` selects the distance.

    u is projection(x - center), or x - center if `projection` has no rows. Arrays that `kind` does not use are empty.
    """

    kind: int  # a value of KIND_CODES
    input_path: int  # DIRECT_ROWS and DIRECT_COLUMNS project the uncentered input, and need an empty `center`
    center: np.ndarray
    tile_rows: np.ndarray  # the tile row of each input column
    used_column_count: int  # later tile rows are only checked for NaN and infinity
    projection: Panels
    factors: Panels  # for the LINEAR kind, a second projection that maps u to the scores
    diagonal: np.ndarray  # (K, 2 * len(u)): the slope and intercept that standardize each element of u
    input_scale: np.ndarray  # the same layout, for x - center
    block_counts: np.ndarray  # the number of groups of `factors` per class; empty if each class has one
    offsets: np.ndarray
    segment_starts: np.ndarray  # the index of each class's first deviance, followed by the number of deviances
    use_logsumexp: bool  # combine a class's deviances by log-sum-exp, instead of by their minimum
    has_margin: bool
    margin: np.ndarray  # (constant, fraction, *weights) of the smallest deviance difference that proves a label
    labels: np.ndarray  # the 8-byte label of each deviance, equal within a class
    labels_are_indices: bool  # `labels` is range(K), so no lookup is needed
    output_kind: int
    output_scale: float
    student_df: float  # infinity disables the Student-t transform
    student_power: float
    student_base: float
    max_deviance: float  # a row is recomputed if the magnitude of its minimum deviance reaches this,
    max_distance_sum: float  # or the sum of its distances reaches this,
    max_diagonal_sum: float  # or the diagonal sum of squares exceeds this for a class with a non-negligible posterior


def make_model_type(dtype: np.dtype) -> Any:
    """Return the Numba type of a packed model whose working precision is `dtype`."""
    vector = make_output_type(dtype)
    matrix = make_output_type(dtype, 2)
    indices = make_output_type(np.int64)
    panels = make_panels_type(dtype)
    modes = [types.int64, types.int64]
    distance_fields = [vector, indices, types.int64, panels, panels, matrix, matrix, indices]
    class_fields = [vector, indices, types.boolean, types.boolean, vector, indices, types.boolean]
    return types.NamedTuple([*modes, *distance_fields, *class_fields, types.int64, *[types.float64] * 7], PackedModel)
