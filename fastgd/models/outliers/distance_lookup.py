"""A detector's outputs for the training rows whose held-out distances it has stored."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.models.outliers.model import DistanceLookup
from fastgd.models.selection.hashing import hash_rows
from fastgd.validation.rows import is_tensor, to_rows


def apply_lookup(outputs: Data, X: Data, lookup: DistanceLookup, convert: Callable[[Array], Array]) -> Data:
    """Return `outputs`, one for each row of X, with `convert(distance)` for the rows that are in `lookup`."""
    if dispatch.is_dask(outputs):
        import dask.array as da

        axes = tuple(range(X.ndim))
        row_axes = axes[:-1]
        X = X.rechunk({X.ndim - 1: -1})
        apply_to_block = functools.partial(_apply_to_block, lookup=lookup, convert=convert)
        return da.blockwise(apply_to_block, row_axes, outputs, row_axes, X, axes, concatenate=True, meta=outputs._meta)
    if not dispatch.is_on_gpu(outputs):
        return _apply_to_block(outputs, X, lookup, convert)
    result = _apply_to_block(dispatch.to_host(outputs), X, lookup, convert)
    return outputs.new_tensor(result) if is_tensor(outputs) else sys.modules["cupy"].asarray(result)


def _apply_to_block(outputs: Array, X: Data, lookup: DistanceLookup, convert: Callable[[Array], Array]) -> Array:
    if not outputs.size:
        return outputs
    table = dispatch.to_host_rows(X.reshape(-1, X.shape[-1])) if dispatch.is_on_gpu(X) else to_rows(X, queries=True)
    distances = lookup.find_distances(hash_rows(table)).reshape(outputs.shape)
    is_stored = ~np.isnan(distances) & ~np.isnan(np.ma.getdata(outputs))
    result = outputs.copy()
    np.ma.getdata(result)[is_stored] = convert(distances[is_stored])
    return result
