"""The content hash of each row, in one pass. `fastgd.models.selection.hashing` has the same formula in NumPy."""

import functools
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = np.uint64(32)


@functools.cache
def get_hash_kernel(source_dtype: np.dtype) -> Callable[..., None]:
    return compile_kernel(
        sum_mixed_words, make_input_type(source_dtype, 2), make_input_type(np.uint64), make_output_type(np.uint64)
    )


def sum_mixed_words(X: np.ndarray, multipliers: np.ndarray, sums: np.ndarray) -> None:
    """Set sums[i] = (mixed float64 bits of X[i]) @ multipliers, modulo 2**64. NaN and -0.0 are normalized first."""
    for i in range(len(X)):
        total = np.uint64(0)
        for j in range(X.shape[1]):
            value = np.float64(X[i, j]) + 0.0
            word = np.float64(value if value == value else np.nan).view(np.uint64)
            word = (word ^ (word >> _HALF_WORD)) * _MULTIPLIER
            total += (word ^ (word >> _HALF_WORD)) * multipliers[j]
        sums[i] = total
