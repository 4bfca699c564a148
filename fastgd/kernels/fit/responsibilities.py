"""Conversion of dense component posteriors to a sparse list of weighted responsibilities."""

import functools
from collections.abc import Callable

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type


@functools.cache
def get_responsibility_kernel() -> Callable[..., int]:
    inputs = [
        make_input_type(np.float64, 2),
        make_input_type(np.int64),
        make_input_type(np.float64),
        make_input_type(np.float64),
        types.float64,
    ]
    outputs = [
        make_output_type(np.int64),
        make_output_type(np.int32),
        make_output_type(np.float64),
        make_output_type(np.float64),
    ]
    return compile_kernel(list_responsibilities, *inputs, *outputs)


def list_responsibilities(
    posteriors: np.ndarray,
    first_components: np.ndarray,
    weights: np.ndarray,
    multiplicities: np.ndarray,
    min_posterior: float,
    row_indices: np.ndarray,
    components: np.ndarray,
    responsibilities: np.ndarray,
    sample_counts: np.ndarray,
) -> int:
    """Split weights[i] among the components first_components[i] + j with posteriors[i, j] > `min_posterior`.

    multiplicities[i] is split in the same proportions and added to `sample_counts`. Return the length of the lists
    `row_indices`, `components` and `responsibilities`, whose capacity must exceed that length by 1.
    """
    length = 0
    for i in range(len(posteriors)):
        start = length
        total = 0.0
        for j in range(posteriors.shape[1]):  # branchless, because the condition is unpredictable
            is_retained = posteriors[i, j] > min_posterior
            row_indices[length] = i
            components[length] = first_components[i] + j
            responsibilities[length] = posteriors[i, j]
            total += posteriors[i, j] * is_retained
            length += is_retained
        multiplicity = multiplicities[i] / total
        weight = weights[i] / total
        for index in range(start, length):
            sample_counts[components[index]] += responsibilities[index] * multiplicity
            responsibilities[index] *= weight
    return length
