"""Packing of one SIMD vector of Cholesky factors into the weights, biases and offsets of a `BatchedModel`."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.batched.cholesky import locate_inverse_entry, solve_transposed_factor, solve_triangular
from fastgd.kernels.batched.constraints import orthogonalize_vector, project_factor
from fastgd.kernels.batched.vectors import (
    PANEL_SIZE,
    clear_vectors,
    get_vector_width,
    load_vector,
    locate_entry,
    locate_panel_entry,
    make_zero_vector,
    store_vector,
)
from fastgd.kernels.compiler.compilation import register_routine
from fastgd.kernels.compiler.emitter import infer_void_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.simd.lanes import multiply_add, select_less

# The indices of each model's diagnostics.
NEEDS_FALLBACK = 0  # non-zero if the unbatched code must fit the model
DIRECTION_COUNT = 1
REPAIRED = 2
SINGULARITY_MEASURE = 3
MAX_MEAN_DISTANCE = 4  # the largest squared distance of a class mean from the center
CANCELLATION_BOUND = 5  # the squared magnitude of the terms that cancel in a score
DIAGNOSTIC_COUNT = 6


class BatchedModel(NamedTuple):
    """The lane-interleaved packing of a batch of score functions, with one row for each vector of models.

    With u = x - center, deviance k is offsets_k + |weights_k @ u + biases_k|^2, or offsets_k + weights_k @ u if
    `biases` is empty.
    """

    center: np.ndarray
    weights: np.ndarray  # a triangle for each covariance, or a matrix with a row for each class
    biases: np.ndarray
    offsets: np.ndarray
    diagnostics: np.ndarray


@register_routine(infer_void_type)
def write_linear_model(
    means: np.ndarray,
    factor: np.ndarray,
    scales: np.ndarray,
    variances: np.ndarray,
    constraints: np.ndarray,
    d: int,
    prior_deviances: np.ndarray,
    model: BatchedModel,
    v: int,
    vector: np.ndarray,
) -> None:
    """Write the linear weights and offsets for `means` and the Cholesky `factor` to row `v` of `model`.

    The weights are orthogonal to `constraints`. `vector` is scratch memory.
    """
    center = model.center[v]
    weights = model.weights[v]
    size = center.size // get_vector_width(center)
    cancellation_bound = make_zero_vector(means)
    clear_vectors(weights, 0, weights.size // get_vector_width(center))
    for k in range(prior_deviances.size):
        for j in range(d):
            store_vector(vector, j, load_vector(means, k * size + j) - load_vector(center, j))
        mean_distance = solve_triangular(factor, scales, d, vector)
        solve_transposed_factor(factor, scales, d, vector)
        if constraints.size:
            orthogonalize_vector(vector, constraints, variances, d)
        for j in range(d):
            cancellation_bound = _add_squared_term(cancellation_bound, load_vector(vector, j), center, variances, j)
            store_vector(weights, locate_panel_entry(k, j, size), load_vector(vector, j) * -2.0)
        store_vector(model.offsets[v], k, mean_distance + prior_deviances[k])
        update_maximum(model.diagnostics[v], MAX_MEAN_DISTANCE, mean_distance)
    update_maximum(model.diagnostics[v], CANCELLATION_BOUND, cancellation_bound)


@register_routine(infer_void_type)
def write_quadratic_model(
    means: np.ndarray,
    inverse: np.ndarray,
    scales: np.ndarray,
    variances: np.ndarray,
    constraints: np.ndarray,
    d: int,
    prior_deviances: np.ndarray,
    log_determinant: Any,
    model: BatchedModel,
    v: int,
    class_range: tuple[int, int],
    scratch: np.ndarray,
) -> None:
    """Write the weights, biases and offsets of the classes in `class_range` to row `v` of `model`.

    These classes share the inverse Cholesky factor `inverse`.
    """
    center = model.center[v]
    size = center.size // get_vector_width(center)
    weights = model.weights[v][class_range[0] * locate_entry(size, 0) * get_vector_width(center) :]
    clear_vectors(weights, 0, locate_entry(size, 0))
    for i in range(d):
        for j in range(i + 1):
            weight = load_vector(inverse, locate_inverse_entry(i, j, size))
            store_vector(weights, locate_entry(i, j), select_less(0.0, load_vector(scales, i), weight, 0.0))
    if constraints.size:
        project_factor(weights, constraints, variances, d, scratch)
    cancellation_bound = make_zero_vector(means)
    for i in range(d):
        for j in range(i + 1):
            cancellation_bound = _add_squared_term(
                cancellation_bound, load_vector(weights, locate_entry(i, j)), center, variances, j
            )
    update_maximum(model.diagnostics[v], CANCELLATION_BOUND, cancellation_bound)
    for k in range(class_range[0], class_range[1]):
        mean_distance = make_zero_vector(center)
        for i in range(size):
            bias = make_zero_vector(center)
            row_start = locate_entry(i, 0)
            for j in range(i + 1):
                bias = multiply_add(
                    load_vector(weights, row_start + PANEL_SIZE * j),
                    load_vector(center, j) - load_vector(means, k * size + j),
                    bias,
                )
            mean_distance = multiply_add(bias, bias, mean_distance)
            store_vector(model.biases[v], k * size + i, bias)
        store_vector(model.offsets[v], k, log_determinant + prior_deviances[k])
        update_maximum(model.diagnostics[v], MAX_MEAN_DISTANCE, mean_distance)


@register_helper
def _add_squared_term(total: Any, weight: Any, center: np.ndarray, variances: np.ndarray, j: int) -> Any:
    """Return `total + weight ** 2 * (center[j] ** 2 + variances[j])`."""
    return multiply_add(
        weight * multiply_add(load_vector(center, j), load_vector(center, j), load_vector(variances, j)), weight, total
    )


@register_helper
def update_maximum(array: np.ndarray, index: int, value: Any) -> None:
    """Replace vector `index` of `array` with its elementwise maximum with `value`."""
    store_vector(array, index, select_less(value, load_vector(array, index), load_vector(array, index), value))
