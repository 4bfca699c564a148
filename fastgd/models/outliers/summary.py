"""A detector's summary of a batch of rows. Summaries can be added, in any order."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.nodata import NodataFilter
from fastgd.models.outliers.sample import RowSample, compute_capacity
from fastgd.models.outliers.sentinels import merge_limits
from fastgd.validation.rows import to_rows


class Summary(NamedTuple):
    """The `statistics` of a batch of rows, and a `sample` of them if the threshold is calibrated."""

    statistics: ClassStatistics
    sample: RowSample | None
    nodata_limits: Array | None = None  # (2, d): the innermost sentinels of the rows that were excluded


def summarize_valid_rows(
    data: TrainingData, config: DetectorConfig, history: ValueHistory | None = None, verbose: bool = False
) -> tuple[ClassStatistics, Array | None, Array | None]:
    """Return the statistics of the rows of `data` without a sentinel, the row weights, and the (2, d) limits."""

    def compute_statistics(weights: Array | None) -> ClassStatistics:
        return ClassStatistics._from_training_data(data._replace(weights=weights), False, verbose)

    if config.nodata is None:
        return compute_statistics(data.weights), data.weights, None
    return NodataFilter(data.table, compute_statistics, _get_history).summarize_valid_rows(data.weights, history)


def sample_rows(table: Data, weights: Array | None, config: DetectorConfig, support: Array | None = None) -> RowSample:
    """Return a sample of `table` with the capacity that `config.contamination` needs."""
    return RowSample.from_table(table, weights, compute_capacity(config.contamination, table.shape[1]), support)


def summarize_batch(
    X: Data, y: Data, weights: Data, config: DetectorConfig, history: ValueHistory | None, with_sample: bool = True
) -> Summary:
    """Return the `Summary` of `X`, an in-memory batch or a Dask array. `history` describes the earlier batches."""
    if not dispatch.is_dask(X):
        data = TrainingData.from_inputs(X, y, weights)
        statistics, weights, limits = summarize_valid_rows(data, config, history)
        return Summary(statistics, sample_rows(data.table, weights, config) if with_sample else None, limits)

    from fastgd.backends.dask_arrays import reduce_blocks

    def summarize_blocks(history: ValueHistory | None) -> Summary:
        summarize = functools.partial(summarize_batch, config=config, history=history, with_sample=with_sample)
        return reduce_blocks(summarize, _add_summaries, dispatch.to_table(X, queries=True), y, weights)

    summary = summarize_blocks(history)
    total_history = ValueHistory.from_moments(summary.statistics._moments).merge_history(history)
    # A block that holds only the sentinel in some column cannot tell it from a constant, but the total can.
    return summarize_blocks(total_history) if config.nodata is not None and total_history.has_sentinel() else summary


def remove_nodata_rows(earlier: Summary, history: ValueHistory, config: DetectorConfig) -> Summary:
    """Return the summary `earlier` without the rows that contain a sentinel according to the updated `history`.

    A stream's first batches have no reference values to detect a sentinel, so they are summarized again from
    `earlier.sample`.
    """
    statistics, sample, earlier_limits = earlier
    moments = statistics._moments
    if (is_sentinel := history.find_sentinel_values(moments.means)).any():  # every earlier row holds one
        empty = ClassStatistics._from_parts(
            moments.create_empty(moments.feature_count, False), statistics.classes[:0], None
        )
        sentinels = np.where(is_sentinel & (moments.means * [[-1], [1]] > 0), moments.means, np.nan)
        return Summary(empty, None, merge_limits([earlier_limits, sentinels]))
    if sample is None or not (sample := sample.compact_parts()).has_all_rows(moments.sample_counts.sum()):
        return earlier
    rows = sample.rows
    table = replace(to_rows(rows.X), input_epsilon=moments.input_epsilon)
    data = TrainingData(table, statistics.classes, np.zeros(len(table), np.int32), rows.weights, statistics._names)
    statistics, weights, limits = summarize_valid_rows(data, config, history)
    return Summary(statistics, sample_rows(table, weights, config), merge_limits([earlier_limits, limits]))


def _get_history(statistics: ClassStatistics) -> ValueHistory | None:
    return None if statistics._moments.extremes is None else ValueHistory.from_moments(statistics._moments)


def _add_summaries(summaries: Sequence[Summary]) -> Summary:
    statistics = functools.reduce(operator.add, (summary.statistics for summary in summaries))
    limits = merge_limits(summary.nodata_limits for summary in summaries)
    return Summary(statistics, merge_samples([summary.sample for summary in summaries]), limits)


def merge_samples(samples: Sequence[RowSample | None]) -> RowSample | None:
    """Merge the `samples` that are not None, or return None if there are none."""
    present = [sample for sample in samples if sample is not None]
    return RowSample.from_samples(present) if present else None
