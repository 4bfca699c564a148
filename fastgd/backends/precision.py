"""The working precision that a query needs, and the limits that flag a row for recomputation. All backends use them."""

import numpy as np

from fastgd.arrays import Array
from fastgd.caching import weak_memoize
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.projection import LowRankLinearFunction
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_result_dtype
from fastgd.validation.magnitudes import ScoreOverflowError
from fastgd.validation.rows import check_finite

# The error of a float32 deviance is about 1e-7 times the size of the terms that cancel in it. Up to this size,
# posteriors stay well within 1e-3.
MAX_FLOAT32_TERM_SIZE = 5000.0
MAX_BATCHED_FLOAT32_TERM_SIZE = 0.4 * MAX_FLOAT32_TERM_SIZE  # the batched kernels keep a larger safety margin
MAX_FLOAT32_MAGNITUDE = 1e25  # of a center, scale or weight
_MAX_FLOAT32_SQUARING_ERROR = 1e4  # of term size * sqrt(distance), since squaring multiplies the error by that root
_MAX_FLOAT32_SQUARE_SUM = 6e4  # of a sum * sqrt(its length), whose error matters once another sum is subtracted
_MAX_FLOAT64_DEVIANCE = 1e12  # above this, rounding error can exceed the difference between two classes


def select_working_dtype(query: ScoreQuery, input_dtype: np.dtype) -> np.dtype:
    """Return float32 if `input_dtype` is float32 and `query` is within the `MAX_FLOAT32_*` limits, else float64."""
    if (
        input_dtype.char != "f"
        or _get_max_offset(query) >= 4 * MAX_FLOAT32_TERM_SIZE
        or not is_in_float32_range(query.score_function)
    ):
        return FLOAT64
    max_term_size = min(MAX_FLOAT32_TERM_SIZE / _compute_error_gain(query), 1.5 * get_square_sum_limit(query, FLOAT32))
    return FLOAT32 if _get_typical_term_size(query.score_function) < max_term_size else FLOAT64


def is_in_float32_range(score_function: ScoreFunction) -> bool:
    """Return whether the center and feature ranges of `score_function` are below `MAX_FLOAT32_MAGNITUDE`.

    The feature ranges must also exceed its reciprocal, to avoid underflow.
    """
    magnitudes = np.concatenate([score_function.feature_range, np.abs(score_function.center) + 1])
    return bool(magnitudes.min() > 1 / MAX_FLOAT32_MAGNITUDE and magnitudes.max() < MAX_FLOAT32_MAGNITUDE)


def needs_centering(score_function: ScoreFunction, working_dtype: np.dtype) -> bool:
    """Return whether `score_function` would lose significant digits on uncentered rows in `working_dtype`."""
    if working_dtype == FLOAT32:
        center_magnitudes = np.abs(score_function.center.take(score_function.columns))
        return (
            not _compute_term_size(score_function, score_function.feature_range + center_magnitudes)
            < MAX_FLOAT32_TERM_SIZE
        )
    return bool(np.count_nonzero(find_offset_columns(score_function)))


def find_offset_columns(score_function: ScoreFunction) -> Array:
    """Return a mask of the entries of `score_function.columns` that need centering even in float64."""
    return np.greater(np.abs(score_function.center.take(score_function.columns)), 1000 * score_function.feature_range)


def get_deviance_limit(query: ScoreQuery, working_dtype: np.dtype) -> float:
    """Return the deviance at which a row is flagged: recomputed if `working_dtype` is float32, else checked."""
    return _MAX_FLOAT64_DEVIANCE if working_dtype == FLOAT64 else _get_float32_deviance_limit(query)


@weak_memoize
def _get_float32_deviance_limit(query: ScoreQuery) -> float:
    score_function = query.score_function
    max_distance = MAX_FLOAT32_TERM_SIZE
    if score_function.means is not None:
        term_size = max(_get_typical_term_size(score_function), 1)
        max_distance = min(max_distance, (_MAX_FLOAT32_SQUARING_ERROR / term_size) ** 2)
    return max_distance / _compute_error_gain(query) + 2 * score_function.columns.size + _get_max_offset(query)


def get_square_sum_limit(query: ScoreQuery, working_dtype: np.dtype) -> float:
    """Return the sum of squares above which subtracting a term from it is too inaccurate in `working_dtype`.

    It is infinite in float64, or if `query` has no such subtraction. A row is flagged if a class near its minimum
    deviance exceeds the limit.
    """
    score_function = query.score_function
    has_corrected_diagonal = score_function.diagonal is not None and score_function.factors is not None
    if (score_function.input_scale is not None or has_corrected_diagonal) and working_dtype == FLOAT32:
        return float(_MAX_FLOAT32_SQUARE_SUM / (_compute_error_gain(query) * (score_function.columns.size + 1) ** 0.5))
    return np.inf


def get_overflow_limit(input_dtype: np.dtype, working_dtype: np.dtype) -> float:
    """Return the sum of distances that flags a row for possible overflow: 1e37 if a dtype is float32, else 1e307."""
    return 1e37 if input_dtype.char == "f" or working_dtype.char == "f" else 1e307


def check_precision(query: ScoreQuery, X: Array, distances: Array, input_dtype: np.dtype) -> None:
    """Raise ValueError if the flagged rows `X` (n, d) are not finite, overflow, or have a tie due to rounding error.

    `distances` (n, K) holds the values of the score function in float64.
    """
    check_finite(X)
    returns_scores = query.labels is None and query.output_kind != OutputKind.PROBABILITIES
    max_value = np.finfo(get_result_dtype(input_dtype) if returns_scores else FLOAT64).max
    if not (np.abs(distances) < max_value).all():
        problem = f"their scores overflow {max_value.dtype}"
    elif query.is_relative and _has_unresolved_tie(query, distances + query.offsets):
        problem = "float64 rounding hides the difference between their two highest class scores"
    else:
        return
    raise ScoreOverflowError(
        f"X has rows so far from the training data (max(abs(X))={np.abs(X).max():.3g}) that {problem}. "
        "If these values are no-data markers, drop those rows."
    )


def reduce_components(query: ScoreQuery, deviances: Array) -> Array:
    """Return the minimum of `deviances` (n, components) over each class's components, with shape (n, K)."""
    return deviances if query.segments is None else np.minimum.reduceat(deviances, query.segments.starts[:-1], axis=1)


def _has_unresolved_tie(query: ScoreQuery, deviances: Array) -> bool:
    """Return whether a row's two lowest class `deviances` reach `_MAX_FLOAT64_DEVIANCE` and differ only by rounding."""
    deviances = reduce_components(query, deviances)
    if deviances.shape[1] < 2:
        return False
    lowest, second = np.partition(deviances, 1, axis=1)[:, :2].T
    return bool(((np.abs(lowest) >= _MAX_FLOAT64_DEVIANCE) & (second - lowest < 1e-13 * np.abs(lowest))).any())


def _compute_error_gain(query: ScoreQuery) -> float:
    """Return the maximum factor by which the output of `query` amplifies an error in a deviance."""
    max_slope = 1 if query.student_transform is None else query.student_transform.power / query.student_transform.df
    return max(1.0, abs(query.factor) * max_slope)


def _get_max_offset(query: ScoreQuery) -> float:
    return float(np.abs(query.offsets[np.isfinite(query.offsets)]).max())


@weak_memoize
def _get_typical_term_size(score_function: ScoreFunction) -> float:
    return _compute_term_size(score_function, score_function.feature_range)


def _compute_term_size(score_function: ScoreFunction, feature_range: Array) -> float:
    """Return the magnitude of the canceling terms of `score_function` for rows within `feature_range` of its center."""
    squares = feature_range**2
    projection = score_function.projection
    factors = score_function.factors
    # Its factors cancel most of its projection, which float32 cannot resolve.
    if score_function.kind is ScoreKind.SCALED:
        return np.inf
    if score_function.input_scale is not None:  # here the squares themselves cancel
        return float((score_function.input_scale**2 * squares).sum(axis=1).max())
    if isinstance(score_function, LowRankLinearFunction):
        squares = np.einsum("ij,ij,j->i", score_function.basis, score_function.basis, squares)
        projection = score_function.coefficients
    if projection is not None:
        squares = np.einsum("ij,ij,j->i", projection, projection, squares)
    if score_function.diagonal is not None:
        squared_size = (score_function.diagonal**2 * squares).sum(axis=1).max()
        if factors is not None:  # the squares cancel here too
            squared_size **= 2
    elif factors is not None:
        squared_size = (np.einsum("kij,kij->kj", factors, factors) * squares).sum(axis=1).max()
    else:
        squared_size = squares.max(initial=0)
    return float(np.sqrt(squared_size))
