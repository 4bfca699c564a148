"""The training rows of a mixture, in host memory or in the blocks of a Dask array, behind one interface."""

import functools
import math
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.models.density.config import DensityConfig
from fastgd.models.density.missing import IncompleteRows, impute_from_neighbors
from fastgd.models.density.sample import WeightedSample
from fastgd.models.mixture.parameters import ComponentMoments, MixtureParameters
from fastgd.models.mixture.training_rows import MixtureRows, compute_block_moments
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_machine_epsilon
from fastgd.validation.feature_names import ColumnError
from fastgd.validation.labels import check_weights
from fastgd.validation.magnitudes import MIN_MAGNITUDE, check_magnitudes
from fastgd.validation.masks import select_labeled_rows
from fastgd.validation.memory import get_memory_limit
from fastgd.validation.nodata import (
    MIN_SCANNED_MAGNITUDE,
    ColumnExtremes,
    check_extremes,
    get_extremes,
    measure_extremes,
)
from fastgd.validation.rows import Rows, check_finite, to_rows

_MAX_COPIED_FRACTION = 0.25  # of the memory limit; EM reads a larger array in place


class RowSummary(NamedTuple):
    """What the checks of the training data need to know about a set of rows. Summaries can be merged."""

    history: ValueHistory
    weight_sum: float
    observed_values: Array  # (d,): a value of each column, or NaN if it has none
    dtype: np.dtype  # of the fitted attributes

    def merge_summary(self, other: RowSummary) -> RowSummary:
        """Return the summary of the rows of `self` and `other`."""
        return RowSummary(
            self.history.merge_history(other.history),
            self.weight_sum + other.weight_sum,
            np.fmax(self.observed_values, other.observed_values),
            np.promote_types(self.dtype, other.dtype),
        )

    def check_columns(self, config: DensityConfig) -> None:
        """Raise ColumnError for a column that holds only NaN or, unless `config.nodata` is None, a no-data value."""
        if config.allows_nan and (is_unobserved := np.isnan(self.observed_values)).any():
            raise ColumnError(
                "Column {column} of X contains only NaN, so its parameters cannot be estimated. Drop it.",
                is_unobserved.argmax(),
            )
        if config.nodata is not None:
            no_class_means = np.empty((0, len(self.observed_values)))
            check_extremes(self.history.extremes, self.history.row_count, no_class_means, np.empty((0, 1)))


class HostRows:
    """The rows of positive weight `X` (n, d), with `weights` (n,) or None. They contain NaN only if `has_nan`."""

    def __init__(self, X: Array, weights: Array | None, has_nan: bool, dtype: np.dtype = FLOAT64) -> None:
        self.X = X
        self.weights = weights
        self.has_nan = has_nan
        self.dtype = dtype
        self.is_copied = 8 * X.size < _MAX_COPIED_FRACTION * get_memory_limit()

    @classmethod
    def from_table(cls, table: Data, weights: Data, allows_nan: bool) -> HostRows | None:
        """Return the unmasked rows of `table` that have a positive weight and a value, or None if there are none."""
        if not isinstance(table, Rows) or table.leading_shape or table.read_mask:
            shape = table.leading_shape or len(table) if isinstance(table, Rows) else table.shape[:-1]
            table, _, weights = select_labeled_rows(table, np.zeros(shape, np.int8), dispatch.to_host(weights))
        weights = check_weights(dispatch.to_host(weights), table.shape[0])
        is_float32 = np.all(dispatch.get_input_epsilon(table) == get_machine_epsilon(FLOAT32))
        X = dispatch.to_host_rows(table).read(0, table.shape[0])
        if weights is not None and not weights.all():
            X, weights = _select_rows(X, weights, weights > 0)
        has_nan = allows_nan and X.size > 0 and math.isnan(X.max())
        if has_nan:
            X, weights = _select_rows(X, weights, ~np.isnan(X).all(axis=1))
        return cls(X, weights, has_nan, FLOAT32 if is_float32 else FLOAT64) if X.size else None

    @classmethod
    def from_sample(cls, sample: WeightedSample) -> HostRows:
        """Return the rows of `sample`, weighted to represent all rows."""
        return cls(sample.X, sample.compute_adjusted_weights(), math.isnan(sample.X.max()))

    @functools.cached_property
    def summary(self) -> RowSummary:
        """The summary of the rows. Raises ColumnError for a value that is not finite or whose square overflows."""
        X = self.X
        weight_sum = float(len(X) if self.weights is None else self.weights.sum())
        lower = float(X.min())
        upper = float(X.max())
        is_bounded = lower > -MIN_SCANNED_MAGNITUDE and upper < MIN_SCANNED_MAGNITUDE  # false for NaN
        if is_bounded and max(-lower, upper) > MIN_MAGNITUDE and weight_sum < 1e200:
            extremes = ColumnExtremes.from_bounds(np.full(X.shape[1], lower), np.full(X.shape[1], upper))
        else:
            table = to_rows(X)
            magnitudes = self._compute_magnitudes(table, weight_sum)
            measured = measure_extremes(table.read, table.read_columns, len(X), self.weights, magnitudes)
            extremes = get_extremes(measured, magnitudes)
        observed_values = np.fmax.reduce(X) if self.has_nan else X[0]
        return RowSummary(ValueHistory(extremes, len(X)), weight_sum, observed_values.astype(FLOAT64), self.dtype)

    def _compute_magnitudes(self, table: Rows, weight_sum: float) -> Array:
        if not self.has_nan:
            codes = np.zeros(len(table), np.int32)
            return dispatch.compute_class_sums(table, codes, self.weights, 1, 0, False).magnitudes
        magnitudes = np.fmax(-np.fmin.reduce(self.X, initial=0), np.fmax.reduce(self.X, initial=0)).astype(FLOAT64)
        check_finite(magnitudes[None])
        check_magnitudes(magnitudes, weight_sum)
        return magnitudes

    def draw_sample(self, capacity: int, rng: np.random.Generator) -> WeightedSample:
        """Return a sample of at most `capacity` rows."""
        return WeightedSample.from_rows(self.X, self.weights, capacity, rng)

    def get_initialization_rows(self, config: DensityConfig, rng: np.random.Generator) -> MixtureRows:
        """Return the rows from which EM is initialized: all of them if possible, or else an imputed sample."""
        if self.is_copied and not self.has_nan:
            return self._tiled_rows
        return _build_initialization_rows(self, config, rng)

    def compute_moments(self, parameters: MixtureParameters) -> ComponentMoments:
        """Run the E step for `parameters`. The rows are rearranged once for all calls."""
        if self.has_nan:
            return functools.reduce(operator.add, (part.compute_moments(parameters) for part in self._parts))
        if self.is_copied:
            return self._tiled_rows.compute_moments(parameters)
        return compute_block_moments(self.X, self.weights, parameters)

    def approximate_moments(self, parameters: MixtureParameters) -> ComponentMoments | None:
        """Run the E step for `parameters` in float32, or return None unless that is accurate and faster."""
        return self._tiled_rows.approximate_moments(parameters) if self.is_copied and not self.has_nan else None

    @functools.cached_property
    def _tiled_rows(self) -> MixtureRows:
        return MixtureRows(self.X, self.weights)

    @functools.cached_property
    def _parts(self) -> list[HostRows | IncompleteRows]:
        """The complete rows and the rows with NaN, where there are any."""
        is_incomplete = dispatch.find_incomplete_rows(self.X)
        parts: list[HostRows | IncompleteRows] = []
        if not is_incomplete.all():
            parts.append(HostRows(*_select_rows(self.X, self.weights, ~is_incomplete), has_nan=False))
        if is_incomplete.any():
            parts.append(IncompleteRows(*_select_rows(self.X, self.weights, is_incomplete)))
        return parts


class DaskRows:
    """The rows of a Dask array. One pass computes their `summary` and a `sample`, and each E step takes another."""

    def __init__(self, blocks: _Blocks, summary: RowSummary, sample: WeightedSample) -> None:
        self.blocks = blocks
        self.summary = summary
        self.sample = sample

    def draw_sample(self, capacity: int, rng: np.random.Generator) -> WeightedSample:
        """Return a sample of at most `capacity` rows, without another pass."""
        return WeightedSample.from_samples([self.sample], capacity)

    def get_initialization_rows(self, config: DensityConfig, rng: np.random.Generator) -> MixtureRows:
        """Return the sample from which EM is initialized, with any NaN imputed."""
        return _build_initialization_rows(self, config, rng)

    def compute_moments(self, parameters: MixtureParameters) -> ComponentMoments:
        """Run the E step for `parameters`, in one pass over the blocks."""
        moments = self.blocks.reduce_rows(functools.partial(_compute_block_moments, parameters), operator.add)
        assert moments is not None
        return moments


TrainingRows = HostRows | DaskRows


class _Blocks:
    """A Dask array `X` (..., d) and its `weights`, with known chunk sizes so that no reduction counts rows again."""

    def __init__(self, X: Data, weights: Data, allows_nan: bool) -> None:
        weights = weights.to_dask_array() if hasattr(weights, "to_dask_array") else weights
        self.X, self.weights = (
            array.copy().compute_chunk_sizes() if dispatch.is_dask(array) and math.isnan(array.size) else array
            for array in (X, weights)
        )
        self.allows_nan = allows_nan

    def reduce_rows[Result](
        self, function: Callable[[HostRows], Result], merge: Callable[[Result, Result], Result]
    ) -> Result | None:
        """Return `function` of each block's rows, reduced by `merge`, or None if no block has a valid row."""
        from fastgd.backends.dask_arrays import build_zero_labels, reduce_blocks

        map_block = functools.partial(_map_block, function, self.allows_nan)
        merge_results = functools.partial(_merge_results, merge)
        results = reduce_blocks(map_block, merge_results, self.X, build_zero_labels(self.X), self.weights)
        return results[0] if results else None


def read_training_rows(table: Data, weights: Data, config: DensityConfig, seed: int) -> TrainingRows | None:
    """Return the rows of a `table` from `dispatch.to_table`, or None if all are masked or have zero `weights`."""
    if not dispatch.is_dask(table):
        return HostRows.from_table(table, weights, config.allows_nan)
    blocks = _Blocks(table, weights, config.allows_nan)
    capacity = config.compute_sample_capacity(table.shape[-1])
    summarize = functools.partial(_summarize_block, capacity, seed)
    result = blocks.reduce_rows(summarize, functools.partial(_merge_summaries, capacity))
    return None if result is None else DaskRows(blocks, *result)


def sum_row_scores(scores: Data, weights: Data) -> tuple[float, float]:
    """Return the weighted sum of the unmasked `scores` (...), and the sum of their `weights`."""
    scores = dispatch.to_host(scores)[..., None]
    if dispatch.is_dask(scores):
        sums = _Blocks(scores, weights, False).reduce_rows(_sum_scores, operator.add)
    else:
        rows = HostRows.from_table(to_rows(scores, queries=True), weights, False)
        sums = None if rows is None else _sum_scores(rows)
    if sums is None:
        raise build_no_rows_error()
    return float(sums[0]), float(sums[1])


def build_no_rows_error() -> ValueError:
    """Return the error for an X without any usable row."""
    return ValueError("X has no usable row: every row is masked, holds only NaN, or has a sample_weight of zero.")


def _sum_scores(rows: HostRows) -> Array:
    weights = np.ones(len(rows.X)) if rows.weights is None else rows.weights
    return np.array([(weights * rows.X[:, 0]).sum(), weights.sum()])


def _select_rows(X: Array, weights: Array | None, mask: Array) -> tuple[Array, Array | None]:
    return (X, weights) if mask.all() else (X[mask], None if weights is None else weights[mask])


def _build_initialization_rows(rows: TrainingRows, config: DensityConfig, rng: np.random.Generator) -> MixtureRows:
    observed_values = rows.summary.observed_values
    sample = HostRows.from_sample(rows.draw_sample(config.compute_sample_capacity(len(observed_values)), rng))
    X = (
        impute_from_neighbors(sample.X, observed_values, config.component_count or 1, rng)
        if sample.has_nan
        else sample.X
    )
    return MixtureRows(X, sample.weights)


def _map_block[Result](
    function: Callable[[HostRows], Result], allows_nan: bool, X: Array, labels: Array, weights: Array | None
) -> list[Result]:
    """Return a list of `function` of the block `X`, which is empty if `X` has no valid row."""
    rows = HostRows.from_table(to_rows(X, queries=True), weights, allows_nan)
    return [] if rows is None else [call_with_jobs(1, function, rows)]  # Dask already has a thread for each core


def _merge_results[Result](merge: Callable[[Result, Result], Result], parts: Sequence[list[Result]]) -> list[Result]:
    results = [result for part in parts for result in part]
    return [functools.reduce(merge, results)] if results else []


def _summarize_block(capacity: int, seed: int, rows: HostRows) -> tuple[RowSummary, WeightedSample]:
    # A block does not know its index, so its content selects its random numbers.
    checksum = zlib.crc32(rows.X[:: max(len(rows.X) // 64, 1)].tobytes())
    return rows.summary, rows.draw_sample(capacity, np.random.default_rng([seed, checksum]))


def _merge_summaries(
    capacity: int, first: tuple[RowSummary, WeightedSample], second: tuple[RowSummary, WeightedSample]
) -> tuple[RowSummary, WeightedSample]:
    return first[0].merge_summary(second[0]), WeightedSample.from_samples([first[1], second[1]], capacity)


def _compute_block_moments(parameters: MixtureParameters, rows: HostRows) -> ComponentMoments:
    return rows.compute_moments(parameters) if rows.has_nan else compute_block_moments(rows.X, rows.weights, parameters)
