"""Work that is split into tiles of rows, and row-wise host functions of Dask and GPU arrays."""

import uuid
from collections.abc import Callable, Iterable

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.cpu import scheduler
from fastgd.backends.threads import allowed_jobs, get_thread_count, map_threads
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.scoring.queries import Query
from fastgd.validation.dtypes import get_result_dtype
from fastgd.validation.rows import Rows

type RowTransform = Callable[[Data, int | None], Rows]  # (a host table, n_jobs) to lazy output rows


def map_tiles[Tile, Result](
    function: Callable[[Tile], Result], tiles: Iterable[Tile], n_jobs: int | None = 0
) -> list[Result]:
    """Return `[function(tile) for tile in tiles]`, on `n_jobs` threads. 0 selects the context's `allowed_jobs`."""
    tile_list = list(tiles)
    if len(tile_list) < 2:
        return [function(tile) for tile in tile_list]
    return map_threads(function, tile_list, get_thread_count(allowed_jobs.get() if n_jobs == 0 else n_jobs))


def score_tile(query: Query, tile: Array) -> Array:
    """Return the outputs of `query` for the kernel-ready array `tile`, computed on the calling thread."""
    return scheduler.run_array_query(query, tile, 1)


def transform_table(transform: RowTransform, table: Data, output_count: int, n_jobs: int | None) -> Data:
    """Return the `output_count` outputs of `transform` for each row of `table`, as a table of the same backend.

    A Dask array stays lazy. A GPU array is copied to the host one chunk at a time.
    """
    if dispatch.is_dask(table):
        return _transform_dask_array(transform, table, output_count)
    if dispatch.is_on_gpu(table):
        return _transform_gpu_array(transform, table, output_count, n_jobs)
    return transform(table, n_jobs)


def _transform_dask_array(transform: RowTransform, X: Data, output_count: int) -> Data:
    import dask

    X = X.rechunk({X.ndim - 1: -1})
    meta = np.empty((0,) * X.ndim, get_result_dtype(X.dtype))
    name = uuid.uuid4().hex
    return X.map_blocks(
        _transform_block,
        dask.delayed(transform, name=f"fastgd-transform-{name}", traverse=False),
        output_count,
        name=f"fastgd-transformed-{name}",
        chunks=(*X.chunks[:-1], (output_count,)),
        meta=np.ma.MaskedArray(meta) if np.ma.isMaskedArray(X._meta) else meta,
    )


def _transform_block(block: Array, transform: RowTransform, output_count: int) -> Array:
    shape = (*block.shape[:-1], output_count)
    dtype = get_result_dtype(block.dtype)
    if not block.size:
        return np.empty(shape, dtype)
    rows = transform(block, 1)  # Dask already has a thread for each core
    outputs = rows.read(0, len(rows)).astype(dtype, copy=False)
    if rows.read_mask is not None:
        outputs = np.ma.MaskedArray(outputs, rows.read_mask(0, len(rows))[:, None].repeat(output_count, axis=1))
    return outputs.reshape(shape)


def _transform_gpu_array(transform: RowTransform, X: Data, output_count: int, n_jobs: int | None) -> Data:
    import torch

    from fastgd.backends.gpu import arrays

    with arrays.use_array_device(X):
        tensor = arrays.as_real_tensor(X).reshape(-1, X.shape[-1])
        is_narrow = tensor.is_floating_point() and tensor.itemsize < 8
        outputs = tensor.new_empty((len(tensor), output_count), dtype=torch.float32 if is_narrow else torch.float64)
        for span in iterate_chunks(len(tensor), X.shape[-1] + output_count, ChunkBudget.HOST_MEMORY):
            rows = transform(tensor[span].double().cpu().numpy(), n_jobs)
            outputs[span] = torch.from_numpy(rows.read(0, len(rows)))
        return arrays.convert_to_array_library(X, outputs.reshape(*X.shape[:-1], output_count))
