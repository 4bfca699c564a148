"""The Dask backend: a tree reduction of block summaries for fitting, and lazy blocks for scoring."""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.cpu import missing_values
from fastgd.chunking import iterate_chunks
from fastgd.scoring.queries import Query
from fastgd.validation.labels import check_label_vector, check_weights
from fastgd.validation.masks import check_layer_shape
from fastgd.validation.rows import to_rows

_FAN_IN = 4


def reduce_blocks[Summary](
    summarize: Callable[..., Summary], combine: Callable[[Sequence[Summary]], Summary], X: Data, y: Data, weights: Data
) -> Summary:
    """Return `summarize(X, y, weights)` of each row block, reduced by `combine` in one pass and in a fixed order."""
    y, weights = (vector.to_dask_array() if hasattr(vector, "to_dask_array") else vector for vector in (y, weights))
    X = X.rechunk({X.ndim - 1: -1})
    vectors = [y] if weights is None else [y, weights]
    if X.ndim > 2:
        X = _compute_chunk_sizes(X)
        vectors = [_align_layer(X, layer, name) for layer, name in zip(vectors, ("y", "sample_weight"), strict=False)]
        return _reduce_aligned_blocks(summarize, combine, X, vectors)

    if all(_has_unknown_blocks(array, X.numblocks[0]) for array in (X, *vectors)):
        # Arrays from the same filter have equal boundaries, and need no pass to count their rows. Each block checks
        # its length. Unequal boundaries can also raise any other ValueError first, in a block of matching length.
        try:
            return _reduce_aligned_blocks(summarize, combine, X, vectors)
        except ValueError:
            X = _compute_chunk_sizes(X)
            vectors = [_compute_chunk_sizes(vector) for vector in vectors]
            if all(vector.chunks[0] == X.chunks[0] for vector in vectors):
                raise

    X = _compute_chunk_sizes(X)
    y = vectors[0]
    aligned = [_align_vector(X, y if isinstance(y, da.Array) or np.ma.isMaskedArray(y) else check_label_vector(y), "y")]
    if weights is not None:
        weights = vectors[1] if isinstance(weights, da.Array) else check_weights(weights, X.shape[0])
        aligned.append(_align_vector(X, weights, "sample_weight"))
    return _reduce_aligned_blocks(summarize, combine, X, aligned)


def _has_unknown_blocks(array: Data, block_count: int) -> bool:
    """Return whether `array` is a Dask array of `block_count` blocks of rows, whose sizes are unknown."""
    return isinstance(array, da.Array) and array.numblocks[:1] == (block_count,) and math.isnan(array.shape[0])


def _reduce_aligned_blocks[Summary](
    summarize: Callable[..., Summary], combine: Callable[[Sequence[Summary]], Summary], X: Data, vectors: list[Data]
) -> Summary:
    # The graphs are not optimized, so that tasks which X and y share run once.
    blocks = zip(*(array.to_delayed(optimize_graph=False).ravel() for array in (X, *vectors)), strict=True)
    parts = [dask.delayed(_summarize_block)(summarize, *block) for block in blocks]
    while len(parts) > 1:
        parts = [
            dask.delayed(_combine_summaries)(combine, parts[span]) for span in iterate_chunks(len(parts), 1, _FAN_IN)
        ]
    if (total := parts[0].compute()) is None:
        raise ValueError("Found array with 0 sample(s): every block of X is empty.")
    return total


def build_zero_labels(X: Data) -> Data:
    """Return an int8 zero for each row, chunked like `X`. The result depends on `X` only if its sizes are unknown."""
    if math.isnan(math.prod(X.shape)):
        return da.zeros_like(X[..., 0], np.int8)
    return da.zeros(X.shape[:-1], dtype=np.int8, chunks=X.chunks[:-1])


def _align_layer(X: Data, layer: Data, name: str) -> Data:
    """Return `layer`, checked against the shape of the image `X` and chunked like it. `name` is used in errors."""
    if np.ndim(layer) == 0 and name != "y":
        layer = np.broadcast_to(layer, X.shape[:-1])
    layer = _compute_chunk_sizes(layer) if isinstance(layer, da.Array) else layer
    check_layer_shape(X.shape, layer, name)
    return _rechunk_array(layer if isinstance(layer, da.Array) else np.asanyarray(layer), X.chunks[:-1])


def _rechunk_array(array: Data, chunks: tuple[Any, ...]) -> Data:
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)


def _compute_chunk_sizes(array: Data) -> Data:
    return array.copy().compute_chunk_sizes() if math.isnan(array.size) else array


def _align_vector(X: Data, vector: Data, name: str) -> Data:
    """Return `vector`, checked against the row count of `X` and chunked like its rows. `name` is used in errors."""
    vector = _compute_chunk_sizes(vector) if isinstance(vector, da.Array) and vector.ndim else vector
    if vector.shape[:1] != X.shape[:1]:
        raise ValueError(f"X has {X.shape[0]} rows, but {name} has shape {vector.shape}.")
    return _rechunk_array(vector, (X.chunks[0], *vector.shape[1:]))


def _summarize_block[Summary](
    summarize: Callable[..., Summary], X: Array, y: Array, weights: Array | None = None
) -> Summary | None:
    if len(y) != len(X) or (weights is not None and len(weights) != len(X)):
        raise ValueError(f"A block of X has {len(X)} rows, but its block of y or sample_weight has a different length.")
    return summarize(X, y, weights) if X.size else None


def _combine_summaries[Summary](
    combine: Callable[[Sequence[Summary]], Summary], parts: Sequence[Summary | None]
) -> Summary | None:
    summaries = [part for part in parts if part is not None]
    return combine(summaries) if summaries else None


def run_query(get_query: Callable[[Any], Query], model: Any, X: Data) -> Data:
    """Return a Dask array of the outputs of `get_query(model)` for `X`.

    `model` is a single graph node, so each worker packs it once.
    """
    query = get_query(model)
    X = X.rechunk({X.ndim - 1: -1})
    chunks = (*X.chunks[:-1], *((size,) for size in query.shape))
    meta = np.empty((0,) * len(chunks), query.get_output_dtype(X.dtype))
    name = uuid.uuid4().hex
    return da.map_blocks(
        _evaluate_block,
        X,
        dask.delayed(model, name=f"fastgd-model-{name}", traverse=False),
        get_query=get_query,
        name=f"fastgd-output-{name}",
        chunks=chunks,
        drop_axis=[] if query.shape else X.ndim - 1,
        meta=np.ma.MaskedArray(meta) if np.ma.isMaskedArray(X._meta) else meta,
    )


def _evaluate_block(block: Array, model: Any, get_query: Callable[[Any], Query]) -> Array:
    query = get_query(model)
    if not block.size:
        return np.empty((*block.shape[:-1], *query.shape), query.get_output_dtype(block.dtype))
    # Dask already has a thread for each core.
    return missing_values.run_query(query, to_rows(block, queries=True), n_jobs=1)
