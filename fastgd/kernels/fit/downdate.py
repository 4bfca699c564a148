"""Leave-one-out deviances from the full model's distances, by the Sherman-Morrison formula.

Removing row x from class a, which has n rows, subtracts c v v' from the scatter and shifts the mean so that x - mean
becomes c v, where v = x - mean_a and c = n / (n - 1). With q = v' S^-1 v, the determinant ratio is h = 1 - c q.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type


class DowndateTerms(NamedTuple):
    """The per-class constants for `downdate_deviances`. The 1-D arrays have shape (K,)."""

    weight_sums: np.ndarray
    divisors: np.ndarray  # covariance = scatter / divisor
    min_determinant_ratios: np.ndarray  # removing a row with h at or below this may reduce the rank
    log_determinant_offsets: np.ndarray  # the change in the log determinant due to the smaller divisor
    mean_distances: np.ndarray  # (K, K) squared distances between the means; read only if `is_pooled`
    determinant_weight: float
    is_pooled: bool


def downdate_deviances(
    distances: np.ndarray, codes: np.ndarray, terms: DowndateTerms, deviances: np.ndarray, unsafe_mask: np.ndarray
) -> None:
    """Write the (n, K) leave-one-out `deviances`, computed from the full model's `distances` and the class `codes`.

    A row whose removal may reduce the rank is flagged in `unsafe_mask`, and gets placeholder deviances.
    """
    _get_downdate_kernel()(distances, codes, *terms, deviances, unsafe_mask)


@functools.cache
def _get_downdate_kernel() -> Callable[..., None]:
    matrix = make_input_type(np.float64, 2)
    terms = [*[make_input_type(np.float64)] * 4, matrix, types.float64, types.boolean]
    return compile_kernel(
        _downdate_rows,
        matrix,
        make_input_type(np.int32),
        *terms,
        make_output_type(np.float64, 2),
        make_output_type(np.bool_),
    )


def _downdate_rows(
    distances: np.ndarray,
    codes: np.ndarray,
    weight_sums: np.ndarray,
    divisors: np.ndarray,
    min_determinant_ratios: np.ndarray,
    log_determinant_offsets: np.ndarray,
    mean_distances: np.ndarray,
    determinant_weight: float,
    is_pooled: bool,
    deviances: np.ndarray,
    unsafe_mask: np.ndarray,
) -> None:
    class_count = deviances.shape[1]
    for i in range(len(distances)):
        a = codes[i]
        class_distance = distances[i, a]
        divisor = divisors[a]
        c = weight_sums[a] / (weight_sums[a] - 1)
        h = 1 - c * class_distance / divisor
        unsafe_mask[i] = not h > min_determinant_ratios[a]
        if unsafe_mask[i]:
            for k in range(class_count):
                deviances[i, k] = k
            continue
        scale = (divisor - 1) / divisor
        class_deviance = scale * c * c * class_distance / h
        if is_pooled:
            cross_weight = 0.25 * c / (divisor * h)
            for k in range(class_count):
                twice_cross_term = distances[i, k] + class_distance - mean_distances[a, k]
                deviances[i, k] = scale * (distances[i, k] + cross_weight * twice_cross_term**2)
            deviances[i, a] = class_deviance
        else:
            for k in range(class_count):
                deviances[i, k] = distances[i, k]
            deviances[i, a] = class_deviance + determinant_weight * (math.log(h) + log_determinant_offsets[a])
