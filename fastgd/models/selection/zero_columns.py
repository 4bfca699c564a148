"""The inverse of a column selection, for arrays in memory, on a GPU or in Dask."""

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import is_dask


def insert_zero_columns(X: Data, support: Array) -> Data:
    """Return an array of shape (..., d) that is `X` in the columns of the (d,) mask `support`, and zero elsewhere."""
    if is_dask(X):
        blocks = X.rechunk({X.ndim - 1: -1})
        return blocks.map_blocks(insert_zero_columns, support, chunks=(*X.chunks[:-1], support.shape), meta=X._meta)
    expanded = X[..., np.maximum(support.cumsum() - 1, 0)]
    expanded[..., np.flatnonzero(~support)] = 0
    return expanded
