"""Array type aliases, and aligned allocation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Data = Any  # any user input: an array, a data frame, a Dask array or a tensor


def allocate_aligned(size: int, dtype: np.dtype, alignment: int) -> Array:
    """Return an uninitialized (size,) array of `dtype`, aligned and padded to multiples of `alignment` bytes."""
    buffer = np.empty(size + 2 * alignment // dtype.itemsize, dtype)
    return buffer[-buffer.ctypes.data % alignment // dtype.itemsize :][:size]
