"""An encoded training table, and the bases that are fitted to it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import is_lazy, to_host, to_host_rows
from fastgd.backends.interpolation import expand_basis
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.selection.splits import HoldoutUnits, find_holdout_units
from fastgd.models.tables.categorical_features import (
    MIN_RARE_SAMPLE_COUNT,
    TargetEncoding,
    fit_one_hot_function,
    fit_target_encoding,
)
from fastgd.models.tables.encoding import (
    MAX_ONE_HOT_CATEGORY_COUNT,
    TableEncoder,
    Vocabulary,
    fit_encoder,
    fit_vocabulary,
)
from fastgd.models.tables.folds import assign_row_folds, has_category_draws
from fastgd.models.tables.numeric_features import BasisKind, NumericSummary, fit_numeric_function, summarize_numbers
from fastgd.scoring.basis import Basis
from fastgd.validation.categorical_features import check_categorical_features
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon
from fastgd.validation.feature_names import get_feature_names
from fastgd.validation.groups import check_groups
from fastgd.validation.labels import compute_sample_counts
from fastgd.validation.rows import Rows, to_rows
from fastgd.validation.table_columns import NumericColumn, name_table_errors, open_columns

_MAX_INDICATOR_COUNT = 512  # beyond this, the columns with the most categories are target-encoded


@dataclass(eq=False)
class TrainingTable:
    """Validated training data whose table is encoded. Its bases share the summaries of its columns."""

    encoder: TableEncoder
    data: TrainingData
    groups: Array | None
    _target_encodings: dict[int, TargetEncoding | None] = field(default_factory=dict, init=False)

    @cached_property
    def units(self) -> HoldoutUnits:
        """The sets of encoded rows that are held out together."""
        return find_holdout_units(self.data.table, self.data.codes, self.data.weights, self.groups)

    def fit_basis(
        self, kind: BasisKind, segment_count: int = 3, max_levels: int = MAX_ONE_HOT_CATEGORY_COUNT
    ) -> tuple[Basis, Rows]:
        """Return a basis, and the training rows on it. Those are expanded when they are read.

        Target encodings in the returned rows are cross-fitted: unlike `expand_basis`, they do not depend on the labels
        of the row's own holdout unit. Models must be fitted and validated on these rows.

        Parameters
        ----------
        kind : {"identity", "standard", "spline"}
            Whether a numeric column is unchanged, is standardized, or becomes a linear spline of its rank.
        segment_count : int, default=3
            The number of segments of the spline. 1 gives the ranks.
        max_levels : int, default=32
            A column with more categories is target-encoded, and not one-hot encoded.
        """
        functions = []
        target_encodings = {}  # by the index of their first output
        output_count = 0
        one_hot_columns = self._select_one_hot_columns(max_levels)
        for column in range(self.encoder.feature_count):
            if (summary := self._summaries.get(column)) is not None:
                function = fit_numeric_function(column, summary, kind, segment_count)
            elif column in one_hot_columns:
                level_weights = np.bincount(self._levels[column], self._frequencies, self._get_level_count(column))
                function = fit_one_hot_function(column, level_weights)
            elif column in self._levels and (encoding := self._get_target_encoding(column)) is not None:
                target_encodings[output_count] = encoding
                function = encoding.function
            else:
                continue
            if width := function.values.shape[1]:
                functions.append(function)
                output_count += width
        basis = Basis.from_functions(functions)
        return basis, self._build_expanded_rows(basis, target_encodings)

    def prune_vocabularies(self) -> dict[int, Vocabulary]:
        """Return each vocabulary that has categories of only one row and its duplicates, without those categories.

        Otherwise an identifier would be known exactly if its row is oversampled or weighted, which reveals the class.
        """
        vocabularies = {}
        for column in self._high_cardinality_columns:
            levels = self._levels[column]
            vocabulary = self.encoder.vocabularies[column]
            entry_counts = np.bincount(levels[self.units.row_indices], minlength=self._get_level_count(column))
            is_repeated = entry_counts[:-1] > 1
            if not is_repeated.all() and not self._has_category_draws:
                categories = tuple(itertools.compress(vocabulary.categories, is_repeated))
                vocabularies[column] = replace(vocabulary, categories=categories)
        return vocabularies

    def _build_expanded_rows(self, basis: Basis, target_encodings: dict[int, TargetEncoding]) -> Rows:
        table = self.data.table

        def read_rows(start: int, stop: int) -> Array:
            expanded = expand_basis(basis, table.read(start, stop))
            for first_output, (function, fold_values) in target_encodings.items():
                outputs = slice(first_output, first_output + fold_values.shape[2])
                expanded[:, outputs] = fold_values[self._folds[start:stop], self._levels[function.column][start:stop]]
            return expanded

        shape = len(table), basis.output_count
        return Rows(read_rows, shape, FLOAT64, get_machine_epsilon(FLOAT64), basis.output_count + table.shape[1])

    def _select_one_hot_columns(self, max_levels: int) -> set[int]:
        """Return the columns of at most `max_levels` categories, a limit that `_MAX_INDICATOR_COUNT` can lower."""
        counts = np.array([self._get_level_count(column) - 1 for column in self._levels])
        while max_levels > 2 and counts[counts <= max_levels].sum() > _MAX_INDICATOR_COUNT:
            max_levels = int(counts[counts <= max_levels].max()) - 1
        return {column for column, count in zip(self._levels, counts, strict=True) if count <= max(max_levels, 2)}

    def _get_level_count(self, column: int) -> int:
        return len(self.encoder.vocabularies[column].categories) + 1

    def _get_target_encoding(self, column: int) -> TargetEncoding | None:
        if column not in self._target_encodings:
            weights = np.ones(len(self.data.codes)) if self._frequencies is None else self._frequencies
            self._target_encodings[column] = fit_target_encoding(
                column, self._levels[column], self._get_level_count(column), self.data.codes, weights, self._folds
            )
        return self._target_encodings[column]

    @cached_property
    def _frequencies(self) -> Array | None:
        """The weights, scaled so that their sum is the sample count. Integer weights are unchanged."""
        weights = self.data.weights
        return None if weights is None else weights * (compute_sample_counts(weights).sum() / weights.sum())

    @cached_property
    def _summaries(self) -> dict[int, NumericSummary]:
        """The summary of each numeric column that has a finite value."""
        columns = [column for column in range(self.encoder.feature_count) if column not in self.encoder.vocabularies]
        rows = slice(None) if self._frequencies is None else self._frequencies > 0
        weights = None if self._frequencies is None else self._frequencies[rows]
        summaries = {
            column: summarize_numbers(np.asarray(values[rows], FLOAT64), weights)
            for column, values in _iterate_columns(self.data.table, columns)
        }
        return {column: summary for column, summary in summaries.items() if summary is not None}

    @cached_property
    def _levels(self) -> dict[int, Array]:
        """The (n,) level of each row, for each column that has a known category."""
        columns = [column for column, vocabulary in self.encoder.vocabularies.items() if vocabulary.categories]
        levels = {}
        for column, codes in _iterate_columns(self.data.table, columns):
            last_level = self._get_level_count(column) - 1
            levels[column] = np.fmin(codes, last_level).astype(np.min_scalar_type(last_level))
        return levels

    @cached_property
    def _folds(self) -> Array:
        """The (n,) cross-fitting fold of each row."""
        return assign_row_folds(self.data, self.units, self.groups, self._has_category_draws)

    @cached_property
    def _has_category_draws(self) -> bool:
        return self.groups is None and has_category_draws(self.data, self.units, self._high_cardinality_columns)

    @cached_property
    def _high_cardinality_columns(self) -> list[int]:
        """The columns that may be identifiers: those with many known categories, or with several rare ones."""
        return [
            column
            for column, levels in self._levels.items()
            if (category_count := self._get_level_count(column) - 1) > MAX_ONE_HOT_CATEGORY_COUNT
            or np.count_nonzero(levels == category_count) >= MIN_RARE_SAMPLE_COUNT
        ]


def read_training_table(
    X: Data, y: Data, sample_weight: Data = None, groups: Data = None, categorical_features: Data = None
) -> TrainingTable:
    """Validate the arguments of `fit`, and encode `X`."""
    if is_lazy(X):
        raise TypeError("Cross-validation needs the rows in memory, but X is a Dask array. Pass X.compute().")
    with name_table_errors(X):
        columns = open_columns(X)
    if columns is None:
        data = TrainingData.from_inputs(X, y, sample_weight, allows_nan=True)
        data = data._replace(table=to_host_rows(data.table))
    else:  # the labels and weights are validated against the shape alone, since the encoding depends on them
        placeholder = to_rows(np.broadcast_to(0.0, (len(columns[0].values), len(columns))))
        data = TrainingData.from_inputs(placeholder, y, sample_weight)._replace(names=get_feature_names(X))
    if data.weights is not None and not data.weights.any():
        raise ValueError("sample_weight is zero for every row. At least one weight must be non-zero.")
    groups = check_groups(to_host(groups), X, data.table, data.weights)

    feature_count = data.table.shape[1]
    is_declared = check_categorical_features(categorical_features, feature_count, data.names)
    if columns is None:
        declared_columns = _iterate_columns(data.table, is_declared.nonzero()[0].tolist())
        vocabularies = {
            index: fit_vocabulary(NumericColumn(values), data.weights) for index, values in declared_columns
        }
        encoder = TableEncoder(feature_count, data.names, vocabularies)
    else:
        with name_table_errors(X):
            encoder = fit_encoder(columns, data.names, is_declared, data.weights)

    def build_table(encoder: TableEncoder) -> TrainingTable:
        rows = encoder.encode_rows(data.table) if columns is None else encoder.encode_columns(columns)
        return TrainingTable(encoder, data._replace(table=rows), groups)

    table = build_table(encoder)
    if pruned_vocabularies := table.prune_vocabularies():
        return build_table(replace(encoder, vocabularies=encoder.vocabularies | pruned_vocabularies))
    return table


def _iterate_columns(table: Rows, columns: list[int]) -> Iterator[tuple[int, Array]]:
    """Yield each of `columns` with its (n,) values in `table`. Each pass over the table copies a bounded number."""
    budget = max(ChunkBudget.L3_CACHE, len(table) * table.shape[1] // 4)
    for batch in iterate_chunks(len(columns), len(table), budget):
        values = np.empty((len(columns[batch]), len(table)), table.dtype)
        for span in iterate_chunks(len(table), table.shape[1], ChunkBudget.L3_CACHE):
            values[:, span] = table.read(span.start, span.stop).T[columns[batch]]
        yield from zip(columns[batch], values, strict=True)
