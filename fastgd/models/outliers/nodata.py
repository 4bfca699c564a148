"""Exclusion of the training rows that contain a no-data sentinel, by setting their weights to zero."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.fitting.moments.nodata import ValueHistory, find_sentinel_rows
from fastgd.validation.feature_names import ColumnError
from fastgd.validation.rows import MissingValueError


class NodataFilter[Statistics](NamedTuple):
    """A sentinel filter for the rows of `table`.

    `summarize` maps row weights to statistics, and `get_history` extracts the `ValueHistory` from those statistics.
    """

    table: Data
    summarize: Callable[[Array | None], Statistics]
    get_history: Callable[[Statistics], ValueHistory | None]

    def summarize_valid_rows(
        self, weights: Array | None, history: ValueHistory | None = None
    ) -> tuple[Statistics, Array | None, Array | None]:
        """Return the statistics of the rows without a sentinel, their weights, and the sentinels' (2, d) limits.

        `history` describes other batches. The rows are searched only if their statistics show a sentinel or overflow.
        """
        try:
            statistics = self.summarize(weights)
        except MissingValueError:
            raise
        except ColumnError:
            if (rows := find_sentinel_rows(self.table, weights, history)) is None:
                raise
        else:
            batch_history = self.get_history(statistics)
            if batch_history is None or not batch_history.merge_history(history).has_sentinel():
                return statistics, weights, None
            if (rows := find_sentinel_rows(self.table, weights, history)) is None:
                return statistics, weights, None
        weights = np.where(rows.mask, 0.0, 1.0 if weights is None else weights)
        return self.summarize(weights), weights, rows.limits
