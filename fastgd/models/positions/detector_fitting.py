"""Fitting per-position detectors: the moments and a sample of the user's rows, excluding rows with no-data values."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.nodata import NodataFilter
from fastgd.models.outliers.sample import RowSample, compute_position_capacity
from fastgd.models.outliers.sentinels import drop_exceeded_limits, merge_limits
from fastgd.models.outliers.summary import merge_samples
from fastgd.models.positions.array_inputs import reduce_row_blocks, summarize_rows
from fastgd.models.positions.detectors import PositionDetectors
from fastgd.models.positions.position_models import PositionModels
from fastgd.validation.labels import check_weights
from fastgd.validation.nodata import ColumnExtremes
from fastgd.validation.positions import PositionArray
from fastgd.validation.rows import Rows


class _DetectorSummary(NamedTuple):
    """The moments in `models` and a row `sample`. Unlike `PositionDetectors`, it is pickled without calibration."""

    models: PositionModels
    sample: RowSample | None
    nodata_limits: Array | None

    def to_detectors(self, config: DetectorConfig) -> PositionDetectors:
        models = self.models
        detectors = PositionDetectors(
            models.shape, models.row_shape, models.classes, config, models.group_moments, self.sample
        )
        detectors.nodata_limits = self.nodata_limits
        detectors.pending_models = models.pending_models
        return detectors


@dataclass(frozen=True)
class _Summarizer:
    """Computes the `_DetectorSummary` of a NumPy or Dask array, for fixed `neighborhoods` and `config`."""

    neighborhoods: Data
    config: DetectorConfig
    history: ValueHistory | None  # of the earlier rows, for recognizing a no-data sentinel
    is_stream: bool

    def summarize_data(self, X: Data, weights: Data) -> _DetectorSummary:
        if not dispatch.is_dask(X):
            return self.summarize_array(X, None, weights, solve=not self.is_stream)
        summary = self._summarize_blocks(X, weights)
        total_history = _build_value_history(summary.models).merge_history(self.history)
        if self.config.nodata is None or not total_history.has_sentinel():
            return summary
        # A block in which a column holds only the sentinel cannot distinguish it from a constant, but the total can.
        return replace(self, history=total_history)._summarize_blocks(X, weights)

    def _summarize_blocks(self, X: Data, weights: Data) -> _DetectorSummary:
        return reduce_row_blocks(self.summarize_array, _merge_summaries, X, None, weights, labeled=False)

    def summarize_array(self, X: Data, y: Data, weights: Data, solve: bool = False) -> _DetectorSummary:
        """Return the moments and row sample of `X`. `y` is ignored. With `solve`, solve the models in the same pass."""
        config = self.config
        data = PositionArray.from_input(X)
        table = _flatten_rows(data)
        weights = check_weights(dispatch.to_host(weights), len(table))
        codes = np.zeros(len(table), np.int8)
        summarize = functools.partial(
            summarize_rows, data, codes, neighborhoods=self.neighborhoods, config=config, solve=solve
        )
        limits = None
        if config.nodata is None:
            models = summarize(weights)
        else:
            nodata_filter = NodataFilter(table, summarize, _build_history_if_extreme)
            models, weights, limits = nodata_filter.summarize_valid_rows(weights, self.history)
        if not (self.is_stream or config.is_calibrated):
            return _DetectorSummary(models, None, limits)
        feature_count = max(moments.feature_count for moments in models.group_moments)
        capacity = compute_position_capacity(config.contamination, feature_count, table.shape[1])
        return _DetectorSummary(models, RowSample.from_table(table, weights, capacity), limits)


def fit_detectors(X: Data, weights: Data, neighborhoods: Data, config: DetectorConfig) -> PositionDetectors:
    """Return calibrated detectors for `X`, without the row sample. Raise ValueError if no model can be fitted."""
    summarizer = _Summarizer(neighborhoods, config, history=None, is_stream=False)
    detectors = summarizer.summarize_data(X, weights).to_detectors(config)
    _ = detectors.thresholds
    detectors.sample = None
    return detectors


def summarize_batch(
    X: Data, weights: Data, neighborhoods: Data, config: DetectorConfig, earlier: PositionModels | None
) -> PositionDetectors:
    """Return the moments and row sample of the `partial_fit` batch `X`. `earlier` summarizes the previous batches."""
    history = None
    if earlier is not None and earlier.row_shape == tuple(np.shape(X)[1:]):
        history = _build_value_history(earlier)
    return _Summarizer(neighborhoods, config, history, is_stream=True).summarize_data(X, weights).to_detectors(config)


def add_batch(earlier: PositionDetectors, batch: PositionDetectors, neighborhoods: Data) -> PositionDetectors:
    """Return the detectors for the rows of both `earlier` and `batch`."""
    config = batch.config
    limits = merge_limits([earlier.nodata_limits, batch.nodata_limits])
    if not batch.weight_sums.any():
        return earlier if batch.nodata_limits is None else _replace_nodata_limits(earlier, limits)
    total = PositionModels.merge_batches([earlier, batch])
    history = None if config.nodata is None else _build_history_if_extreme(total)
    if earlier.sample is not None and history is not None and history.has_sentinel():
        # The first rows of a stream had no other values to compare a sentinel with, so they are summarized again.
        sample = earlier.sample.compact_parts()
        if sample.has_all_rows(earlier.group_moments[0].sample_counts.sum()):
            X = sample.rows.X.reshape(-1, *earlier.row_shape)
            summarizer = _Summarizer(neighborhoods, config, history, is_stream=True)
            earlier = summarizer.summarize_data(X, sample.rows.weights).to_detectors(config)
            total = PositionModels.merge_batches([earlier, batch])
            limits = merge_limits([limits, earlier.nodata_limits])
    if limits is not None:
        limits = drop_exceeded_limits(limits, _build_value_history(total))
    detectors = _DetectorSummary(total, merge_samples([earlier.sample, batch.sample]), limits).to_detectors(config)
    detectors.checkpoint = earlier.get_checkpoint()
    return detectors


def _replace_nodata_limits(detectors: PositionDetectors, limits: Array | None) -> PositionDetectors:
    """Return a shallow copy of `detectors` with `nodata_limits` set to `limits`, keeping any solved models."""
    result = replace(detectors)
    vars(result).update(vars(detectors), nodata_limits=limits)
    vars(result).pop("penalties", None)
    return result


def _merge_summaries(summaries: Sequence[_DetectorSummary]) -> _DetectorSummary:
    models, samples, limits = zip(*summaries, strict=True)
    return _DetectorSummary(PositionModels.merge_batches(models), merge_samples(samples), merge_limits(limits))


def _flatten_rows(data: PositionArray) -> Rows:
    X = data.X
    element_count = math.prod(X.shape[1:])

    def read_rows(start: int, stop: int) -> Array:
        return X[start:stop].reshape(-1, element_count)

    return Rows(read_rows, (len(X), element_count), X.dtype, data.input_epsilon, element_count)


def _build_history_if_extreme(models: PositionModels) -> ValueHistory | None:
    return _build_value_history(models) if any(moments.extremes for moments in models.group_moments) else None


def _build_value_history(models: PositionModels) -> ValueHistory:
    """Return the `ValueHistory` of each flattened input column of `models`. Unused columns have NaN extremes."""
    missing = np.full(math.prod(models.row_shape), np.nan)
    total = ColumnExtremes.from_bounds(missing, missing)
    for moments in models.group_moments:
        flat_indices, extremes = moments.get_column_extremes()
        total.bounds[:, flat_indices] = extremes.bounds
        total.candidates[:, flat_indices] = extremes.candidates
        total.candidate_weights[:, flat_indices] = extremes.candidate_weights
    return ValueHistory(total, float(models.group_moments[0].sample_counts.sum()))
