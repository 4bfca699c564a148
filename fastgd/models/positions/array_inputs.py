"""Fitting and evaluating per-position models on the user's arrays: NumPy, Dask or GPU."""

import functools
import math
import uuid
from collections.abc import Callable, Sequence

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.label_encoding import encode_labels
from fastgd.fitting.batched.moments import select_rows
from fastgd.models.config import ModelConfig
from fastgd.models.positions.output_specs import OutputSpec
from fastgd.models.positions.position_models import PositionModels
from fastgd.models.positions.queries import get_position_query
from fastgd.validation.labels import check_weights, drop_zero_weight_classes
from fastgd.validation.positions import PositionArray, build_position_groups


def fit_position_models(
    X: Data, y: Data, weights: Data, neighborhoods: Data, config: ModelConfig, solve: bool
) -> PositionModels:
    """Return the per-position class moments of `X` and `y`. With `solve`, also build the models, raising any error."""
    if dispatch.is_dask(X):
        summarize = functools.partial(_summarize_array, neighborhoods=neighborhoods, config=config, solve=False)
        models = reduce_row_blocks(summarize, PositionModels.merge_batches, X, y, weights)
    else:
        models = _summarize_array(X, y, weights, neighborhoods, config, solve)
    if solve:
        models.check_nodata()
        _ = models.group_models
        if config.cost is not None:
            _ = models.classifier
    return models


def _summarize_array(
    X: Data, y: Data, weights: Data, neighborhoods: Data, config: ModelConfig, solve: bool
) -> PositionModels:
    return summarize_rows(PositionArray.from_input(X), dispatch.to_host(y), weights, neighborhoods, config, solve)


def summarize_rows(
    data: PositionArray, y: Data, weights: Data, neighborhoods: Data, config: ModelConfig, solve: bool
) -> PositionModels:
    """Return the class moments of `data` at every position. With `solve`, solve the models in the same pass."""
    classes, codes = encode_labels(y, len(data.X))
    weights = check_weights(dispatch.to_host(weights), len(data.X))
    classes, codes = drop_zero_weight_classes(classes, codes, weights)
    shape, groups = build_position_groups(data.X.shape[1:], neighborhoods)
    models = PositionModels.from_rows(
        data, shape, groups, select_rows(codes, weights, len(classes)), classes, config, solve
    )
    for moments in models.group_moments:
        moments.inspect_rows(data, weights)
    return models


def reduce_row_blocks[Summary](
    summarize: Callable[..., Summary],
    combine: Callable[[Sequence[Summary]], Summary],
    X: Data,
    y: Data,
    weights: Data,
    labeled: bool = True,
) -> Summary:
    """Call `summarize(X, y, weights)` on each row block of the Dask array `X`, and reduce the results by `combine`."""
    from fastgd.backends import dask_arrays

    X = _merge_row_chunks(X)
    chunks = (X.chunks[0], np.prod(X.shape[1:]))
    flat = X.map_blocks(_flatten_block, drop_axis=range(2, X.ndim), chunks=chunks, dtype=X.dtype)
    summarize_block = functools.partial(_summarize_flat_block, summarize, X.shape[1:])
    return dask_arrays.reduce_blocks(
        summarize_block, combine, flat, y if labeled else dask_arrays.build_zero_labels(flat), weights
    )


def _merge_row_chunks(X: Data) -> Data:
    return X.rechunk(dict.fromkeys(range(1, X.ndim), -1))


def _flatten_block(block: Array) -> Array:
    return block.reshape(len(block), math.prod(block.shape[1:]))


def _summarize_flat_block[Summary](
    summarize: Callable[..., Summary], row_shape: tuple[int, ...], X: Array, y: Array, weights: Data
) -> Summary:
    return summarize(X.reshape(len(X), *row_shape), y, weights)


def evaluate_on_device(models: PositionModels, spec: OutputSpec, X: Data) -> Data:
    """Return the output `spec` on the GPU of `X`. An invalid row is reevaluated on the CPU to raise its error."""
    return dispatch.run_position_query(
        get_position_query(models, spec), X, lambda row: models.evaluate_output(spec, PositionArray.from_input(row))
    )


def evaluate_lazily(models: PositionModels, spec: OutputSpec, X: Data) -> Data:
    """Return the output `spec` of `models` for the Dask array `X`, as an uncomputed Dask array."""
    import dask

    X = _merge_row_chunks(X)
    token = uuid.uuid4().hex
    meta = _evaluate_block(np.empty((0, *models.row_shape), X.dtype), models, spec)
    return X.map_blocks(
        _evaluate_block,
        dask.delayed(models, name=f"fastgd-model-{token}", traverse=False),
        spec=spec,
        name=f"fastgd-output-{token}",
        drop_axis=range(1, X.ndim),
        new_axis=range(1, meta.ndim),
        chunks=(X.chunks[0], *meta.shape[1:]),
        meta=meta,
    )


def _evaluate_block(block: Array, models: PositionModels, spec: OutputSpec) -> Array:
    rows = block if len(block) else np.zeros((1, *block.shape[1:]), block.dtype)  # to get the output's shape and dtype
    return models.evaluate_output(spec, PositionArray.from_input(rows))[: len(block)]
