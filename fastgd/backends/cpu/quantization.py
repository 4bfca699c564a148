"""Score functions quantized for the integer screen, with a proven bound on its error.

Columns are scaled so that a row u and the weights w have similar dynamic ranges. Each is rounded to integer multiples
of its own step, u = uq + du and w = wq + dw, and by Cauchy-Schwarz

    |w . u - wq . uq| <= |w| |du| + |dw| (|u| + |du|).

The same holds for the norm of the error in several products at once, with the spectral norms of their matrices.

The error of a float32 sum of n products is at most n 2^-24 times its largest partial sum, which is at most |w| |u|.
That is added twice: for the deviances that the screen computes, and for those of the general path. For quadratic
scores, the float32 margin covers both, unless the general path is in float64 and only the screen's error counts.
A ranking that holds under all these errors equals the general path's.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array, allocate_aligned
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.cpu.float32_screening import FLOAT32_ROUNDOFF, get_float32_margin
from fastgd.backends.cpu.packing import MAX_DIRECT_OUTPUT_COUNT
from fastgd.backends.precision import select_working_dtype
from fastgd.caching import weak_memoize
from fastgd.kernels.compiler.processor import TILE, IntegerProduct
from fastgd.kernels.score.integer_screening import MIN_WEIGHT_NORM, QuantizedModel
from fastgd.kernels.simd.integer_products import (
    INTEGER_BLOCK_COLUMNS,
    WORDS_PER_VECTOR,
    compute_narrow_magnitudes,
    pack_words,
)
from fastgd.kernels.simd.lanes import CACHE_LINE_BYTES
from fastgd.kernels.simd.quantization import (
    TABLE_OFFSET,
    TABLE_RESIDUAL_NORM,
    TABLE_SLACK,
    TABLE_STEP,
    TABLE_WEIGHT_NORM,
    pack_fractions,
)
from fastgd.scoring.projection import LowRankLinearFunction
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.dtypes import FLOAT32, get_result_dtype

INT32 = np.dtype(np.int32)
_SCALAR_ROUNDING_COUNT = 40  # over twice the number of roundings outside the long sums
_SECOND_ORDER_FACTOR = 1.1  # covers products of two errors, and the general path's float64 rounding
_MIN_FEATURE_COUNT = 48
_MAX_DIMENSION = 1 << 15  # of features, and of classes
_MIN_SPIKED_CLASS_COUNT = 2
_MAX_SPIKED_WEIGHT_COUNT = 1 << 25


class _Expansion(NamedTuple):
    """The coefficients of each class's deviance as a quadratic function of the scaled row u.

    deviance_k = offset_k + z_0k + curvatures_k |u|^2 - z_1k^2 - z_2k^2 - ..., with z = weights @ u + biases.
    """

    gains: Array  # u = (x - center)[columns] * gains
    weights: Array  # (layers, K, columns)
    biases: Array  # (layers, K)
    curvatures: Array  # (K,)
    constant_error: Array  # (K,); with the next, the rounding error that the first layer's weights do not bound
    quadratic_error: float  # the coefficient of |u|^2


def supports_integer_screen(query: ScoreQuery, input_dtype: np.dtype) -> bool:
    """Return whether the integer screen has an error bound for `query`, and can be faster for `input_dtype` rows."""
    score_function = query.score_function
    if query.segments or query.student_transform or (TILE.integer_product.speedup <= 1 and input_dtype == FLOAT32):
        return False
    max_dimension = max(score_function.center.size, score_function.output_count)
    if score_function.columns.size < _MIN_FEATURE_COUNT or max_dimension > _MAX_DIMENSION:
        return False
    if isinstance(score_function, LowRankLinearFunction):  # the bound does not cover two products in sequence
        return False
    if score_function.kind is ScoreKind.LINEAR:  # the bound does not cover the direct kernel, whose rows are uncentered
        return score_function.projection is not None and score_function.output_count > MAX_DIRECT_OUTPUT_COUNT
    return _has_spiked_covariances(score_function) and get_float32_margin(query) is not None


@weak_memoize
def _has_spiked_covariances(score_function: ScoreFunction) -> bool:
    """Return whether each distance of `score_function` is an isotropic term minus a low-rank term, as in MQDF."""
    factors = score_function.factors
    diagonal = score_function.diagonal
    if score_function.kind is not ScoreKind.DIAGONAL or score_function.projection is not None:
        return False
    if factors is None or diagonal is None or not 0 < factors.size <= _MAX_SPIKED_WEIGHT_COUNT:
        return False
    return len(factors) == score_function.output_count >= _MIN_SPIKED_CLASS_COUNT and bool(
        (diagonal == diagonal[:, :1]).all()
    )


@weak_memoize
@limit_blas_threads
def get_integer_screen(query: ScoreQuery, input_dtype: np.dtype, product: IntegerProduct) -> QuantizedModel | None:
    """Return `query` quantized for `product` and rows of `input_dtype`, or None if it risks float32 overflow.

    `query` must satisfy `supports_integer_screen`.
    """
    score_function = query.score_function
    dtype = get_result_dtype(input_dtype)
    d = pad_to_panels(score_function.center.size)
    working_dtype = select_working_dtype(query, input_dtype)
    rounding_count = d // WORDS_PER_VECTOR + _SCALAR_ROUNDING_COUNT + d * (working_dtype == FLOAT32)
    safety_factor = 1.001 + 2 * d * FLOAT32_ROUNDOFF  # the bounds are rounded too
    relative_error = safety_factor * rounding_count * FLOAT32_ROUNDOFF
    has_prior = np.isfinite(query.offsets)
    offset_magnitudes = np.abs(np.where(has_prior, query.offsets, 0))
    with np.errstate(all="ignore"):
        center = _build_padded_array(score_function.center, slice(score_function.center.size), dtype, d)
        center_error = (center[: score_function.center.size] - score_function.center)[score_function.columns]
        if score_function.kind is ScoreKind.LINEAR:
            expansion = _expand_linear_scores(score_function, center_error, dtype, relative_error)
        else:
            expansion = _expand_spiked_distances(query, center_error, dtype, relative_error, working_dtype)
        max_weights = np.abs(expansion.weights).max(axis=2)
    bounded_arrays = max_weights, offset_magnitudes, expansion.biases, expansion.constant_error
    if not all((np.abs(array) < 1e12).all() for array in bounded_arrays):
        return None
    if not np.finfo(dtype).tiny < expansion.gains.min() <= expansion.gains.max() < np.inf:
        return None

    level_count = min(2 ** (product.element_bits - 1) - 1, math.isqrt((2**31 - 1) // d))
    steps = np.maximum(max_weights, 1e-12) / level_count
    if product.narrow_step_count:
        level_count = product.left_offset
        steps = np.maximum(steps, _compute_narrow_steps(expansion.weights, score_function.columns, d, product))
    steps = steps.astype(FLOAT32)
    integer_weights = np.rint(expansion.weights / steps[..., None])
    constants = _compute_quantization_table(query, expansion, offset_magnitudes, steps, integer_weights, safety_factor)

    # The first layer's outputs are padded to whole panels. The others follow, and are read in whole vectors.
    class_count = score_function.output_count
    padded_class_count = output_count = pad_to_panels(class_count)
    if spike_count := (len(steps) - 1) * class_count:
        output_count = pad_to_panels(padded_class_count + spike_count + -class_count % WORDS_PER_VECTOR)
    output_indices = np.r_[:class_count, padded_class_count : padded_class_count + spike_count]
    table = _build_padded_array(constants.reshape(5, -1), (slice(None), output_indices), FLOAT32, 5, output_count)
    table[TABLE_OFFSET, class_count:padded_class_count] = np.inf
    weight_indices = np.ix_(output_indices, score_function.columns)
    quantized = _build_padded_array(np.concatenate(integer_weights), weight_indices, INT32, output_count, d)
    words = pack_words(quantized, product)
    weights = _build_padded_array(np.concatenate(expansion.weights), weight_indices, FLOAT32, output_count, d)
    fractions = np.empty((0, 0), INT32)
    if not spike_count:
        fractions = pack_fractions(weights[:class_count] / table[TABLE_WEIGHT_NORM, :class_count, None])
    possible_count = has_prior.sum()
    return QuantizedModel(
        center=center,
        scales=_build_padded_array(
            expansion.gains, score_function.columns, dtype, d
        ),  # a zero gain still propagates NaN
        weights=weights,
        fractions=_build_padded_array(fractions, slice(None), INT32, *fractions.shape),
        words=_build_padded_array(words, slice(None), INT32, words.size),
        offset_sums=(product.left_offset * quantized.sum(axis=1)).astype(INT32),
        table=table,
        curvatures=_build_padded_array(expansion.curvatures, slice(class_count), FLOAT32, padded_class_count),
        max_level=np.float32(level_count),
        relative_error=np.float32(relative_error),
        relative_slack=np.float32(expansion.quadratic_error),
        class_count=class_count,
        spike_count=spike_count,
        class_mask=(1 << (padded_class_count - 1).bit_length()) - 1,
        max_evaluation_count=int(max(possible_count // 3, min(possible_count - 1, 2))),
        is_narrow=bool(product.narrow_step_count),
    )


def _compute_narrow_steps(weights: Array, columns: Array, d: int, product: IntegerProduct) -> Array:
    """Return quantization steps for `weights` (..., columns) with which no 16-bit sum of `product` overflows.

    The left bytes are at most twice the offset. Rounding adds at most 1/2 to each weight, and float32 rounds the steps.
    """
    padded = np.zeros((*weights.shape[:-1], d))
    padded[..., columns] = weights
    max_total = np.iinfo(np.int16).max // (2 * product.left_offset) - product.narrow_step_count
    return compute_narrow_magnitudes(padded, product) / max_total


def _compute_quantization_table(
    query: ScoreQuery,
    expansion: _Expansion,
    offset_magnitudes: Array,
    steps: Array,
    integers: Array,
    safety_factor: float,
) -> Array:
    """Return the quantization `steps`, offsets and error bounds of the outputs of `expansion`, as (5, layers, K)."""
    constants = np.zeros((5, *steps.shape))
    constants[TABLE_STEP] = steps
    constants[TABLE_OFFSET] = expansion.biases
    constants[TABLE_OFFSET, 0] += query.offsets
    scalar_error = _SCALAR_ROUNDING_COUNT * FLOAT32_ROUNDOFF * (offset_magnitudes + np.abs(expansion.biases[0]))
    constants[TABLE_SLACK, 0] = expansion.constant_error + scalar_error + 1e-20
    residuals = expansion.weights - integers * steps[..., None]
    for layer, span in enumerate([slice(1), slice(1, None)][: len(steps)]):  # layer 1 holds the norm of all spikes
        constants[TABLE_WEIGHT_NORM, layer] = (
            safety_factor * _compute_spectral_norms(expansion.weights[span]) + MIN_WEIGHT_NORM
        )
        constants[TABLE_RESIDUAL_NORM, layer] = safety_factor * _compute_spectral_norms(residuals[span])
    return constants


def _expand_linear_scores(
    score_function: ScoreFunction, center_error: Array, dtype: np.dtype, relative_error: float
) -> _Expansion:
    projection = score_function.projection
    assert projection is not None
    column_weights = np.sqrt(np.square(projection * score_function.feature_range).mean(axis=0))
    gains = (np.sqrt(column_weights + 1e-6) / score_function.feature_range).astype(dtype)
    biases = projection @ center_error + (0 if score_function.bias is None else score_function.bias)
    initial_sums = np.abs(projection) @ np.abs(center_error) + np.abs(biases)  # of the general path's accumulators
    return _Expansion(
        gains=gains,
        weights=(projection / gains)[None],
        biases=biases[None],
        curvatures=np.zeros(score_function.output_count),
        constant_error=relative_error * initial_sums,
        quadratic_error=0,
    )


def _expand_spiked_distances(
    query: ScoreQuery, center_error: Array, dtype: np.dtype, relative_error: float, working_dtype: np.dtype
) -> _Expansion:
    score_function = query.score_function
    assert score_function.diagonal is not None and score_function.factors is not None
    gain = float(dtype.type(score_function.diagonal.max()))
    curvatures = np.square(score_function.diagonal[:, 0] / gain)
    origins = (score_function.compute_projected_means() - center_error) * gain
    axes = score_function.factors.swapaxes(0, 1) / gain
    spike_biases = -np.einsum("rkj,kj->rk", axes, origins)
    if working_dtype == FLOAT32:
        margin = get_float32_margin(query)
        assert margin is not None
        constant_error = np.full(score_function.output_count, margin.constant)
        quadratic_error = float(margin.weights.max() / gain) ** 2
    else:
        constant_error, quadratic_error = _bound_spike_errors(axes, spike_biases, relative_error)
    return _Expansion(
        gains=np.full(center_error.size, gain),
        weights=np.concatenate([[-2 * curvatures[:, None] * origins], axes]),
        biases=np.vstack([curvatures * np.square(origins).sum(axis=1), spike_biases]),
        curvatures=curvatures,
        constant_error=constant_error,
        quadratic_error=quadratic_error,
    )


def _bound_spike_errors(axes: Array, biases: Array, relative_error: float) -> tuple[Array, float]:
    """Return (K,) constants and a slope that bound the screen's float32 error in c |u|^2 - |z|^2, for c <= 1.

    The bound is constant + slope * |u|^2, and z = A u + b for `axes` (spikes, K, columns) and `biases` (spikes, K).
    With e = `relative_error`, s the spectral and f the Frobenius norm of A, the error of z is at most e (f |u| + |b|),
    and |z| <= s |u| + |b|. Twice their product is bounded by 2 |u| |b| <= |u|^2 + |b|^2. Summing the squares adds
    one rounding for each spike.
    """
    spectral = _compute_spectral_norms(axes)
    frobenius = np.sqrt(np.einsum("rkj,rkj->k", axes, axes))
    cross_term = spectral + frobenius
    sum_error = 2 * (len(axes) + _SCALAR_ROUNDING_COUNT) * FLOAT32_ROUNDOFF
    slopes = relative_error * (1 + 2 * spectral * frobenius + cross_term) + sum_error * spectral**2
    constants = (relative_error * (2 + cross_term) + sum_error) * np.square(biases).sum(axis=0)
    return _SECOND_ORDER_FACTOR * constants, float(_SECOND_ORDER_FACTOR * slopes.max())


def _compute_spectral_norms(layers: Array) -> Array:
    """Return the spectral norm of each class's matrix in `layers` (layers, K, columns), with shape (K,)."""
    matrices = layers.swapaxes(0, 1)
    return np.asarray(np.sqrt(np.linalg.eigvalsh(matrices @ matrices.mT)[:, -1]))


def pad_to_panels(size: int) -> int:
    """Return `size` rounded up to a multiple of `INTEGER_BLOCK_COLUMNS`."""
    return -(-size // INTEGER_BLOCK_COLUMNS) * INTEGER_BLOCK_COLUMNS


def allocate_cache_aligned(dtype: np.dtype, *shape: int) -> Array:
    """Return an uninitialized array of `shape` and `dtype`, aligned to `CACHE_LINE_BYTES`."""
    return allocate_aligned(math.prod(shape), dtype, CACHE_LINE_BYTES).reshape(shape)


def _build_padded_array(values: Array, index: Any, dtype: np.dtype, *shape: int) -> Array:
    """Return a cache-aligned array that holds `values` at `index`, and zeros elsewhere."""
    array = allocate_cache_aligned(dtype, *shape)
    array.fill(0)
    array[index] = values
    return array
