"""The fits of `RejectingClassifier`: one to all the rows, and one for each cross-validation fold."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.estimators.band_alignment import BandAligner
from fastgd.estimators.columns import set_bands
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.meta_estimators import find_fit_keywords, get_final_estimator, transform_for_final_estimator
from fastgd.estimators.private import take_rows
from fastgd.estimators.rejection_statistics import StatisticsDowndater
from fastgd.estimators.state import RepairWarning
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.missing.scaled_distances import DistanceScaling
from fastgd.models.selection.missing_scales import get_sample_size
from fastgd.models.selection.rejection import EffectiveSampleSize, HeldOutDistances
from fastgd.models.selection.rejection_distances import (
    append_distances,
    append_thinned_distances,
    compute_nearest_distance,
)
from fastgd.models.selection.splits import Fold, find_holdout_units, make_folds
from fastgd.validation.feature_names import get_column_labels
from fastgd.validation.groups import check_groups, encode_groups
from fastgd.validation.rows import Rows


class _TestSet(NamedTuple):
    """The rows that a fold tests. Its training set is built only if it is needed."""

    indices: Array
    weights: Array
    build_fold: Callable[[], Fold]


@dataclass(frozen=True, eq=False)
class FoldFitter:
    """Fits clones of `estimator` to subsets of the rows of `table`, and computes their held-out distances."""

    estimator: Any
    table: Data  # a frame, which keeps its column names, or else an array
    data: TrainingData
    weights: Array
    groups: Array | None
    is_weighted: bool  # whether the caller passed `sample_weight`

    @classmethod
    def from_inputs(cls, estimator: Any, X: Data, data: TrainingData, groups: Data, is_weighted: bool) -> Self:
        """Return the fitter for the arguments of `fit`, after validating them. `data` is the validated form of `X`."""
        if not isinstance(data.table, Rows):
            raise TypeError("RejectingClassifier needs the rows in memory. Pass X as a NumPy array or a data frame.")
        if is_weighted and not find_fit_keywords(estimator, "sample_weight"):
            raise TypeError(f"sample_weight was given, but {estimator!r} does not take or request it.")
        weights = np.ones(len(data.codes)) if data.weights is None else data.weights
        if not weights.any():
            raise ValueError(
                "Every row is masked or has a sample_weight of zero. At least one weight must be positive."
            )
        groups = check_groups(dispatch.to_host(groups), X, data.table, data.weights)
        table = data.table.read(0, len(data.table)) if get_column_labels(X) is None else X
        return cls(estimator, table, data, weights, groups, is_weighted)

    def fit_all_rows(self) -> Any:
        """Return a clone of `estimator` that is fitted to every row of `table` with a positive weight."""
        row_indices = np.flatnonzero(self.weights != 0)
        return self._fit_rows(clone(self.estimator), row_indices, self.weights[row_indices])

    def compute_held_out_distances(
        self, fitted_model: Any, cv: Any, rate: float, per_class: bool
    ) -> tuple[Any, HeldOutDistances]:
        """Return the first fold's model and all held-out distances. `fitted_model` is the result of `fit_all_rows`."""
        held_out = HeldOutDistances(self._find_active_classes(get_final_estimator(fitted_model)))
        folds = self._select_test_sets(cv, held_out, rate, per_class)
        if not folds:
            raise ValueError(
                "No row can be held out to set a threshold: every class has 1 sample or lies in 1 group, or cv tests "
                "no class that it trains on. Add rows, or use smaller groups."
            )
        # Only the folds of an integer `cv` are known to train on all the rows that they do not test.
        downdater = StatisticsDowndater.from_model(fitted_model) if isinstance(cv, Integral) else None
        max_thinned_count = math.ceil(get_sample_size(rate) / len(folds))
        first_model = None
        for fold in folds:
            X = self._take_rows(fold.indices)
            model = downdater and downdater.fit_without_rows(X, self.data.codes[fold.indices], fold.weights)
            if model is None:
                model = self._fit_fold(fold.build_fold())
            if first_model is None:
                first_model = model
                first_row = self._take_rows(fold.indices[:1])
                held_out.feature_count = np.shape(transform_for_final_estimator(model, first_row))[1]
            self._append_fold_distances(model, X, fold, held_out, per_class, max_thinned_count)
        return first_model, held_out

    def compute_max_distance(self, model: Any, active_mask: Array, scaling: DistanceScaling) -> float:
        """Return the largest scaled distance under `model` of any training row whose class is in `active_mask`."""
        row_indices = np.flatnonzero(active_mask[self.data.codes] & (self.weights > 0))
        X = transform_for_final_estimator(model, self._take_rows(row_indices))
        return float(compute_nearest_distance(get_final_estimator(model), X, scaling).max())

    def record_bands(self, *models: Any) -> BandAligner | None:
        """Store `data.bands` on `models`. If any is not a fastgd `Estimator`, return a `BandAligner` instead."""
        bands = self.data.bands
        if not bands.is_raster:
            return None
        receivers = [getattr(model, "best_estimator_", model) for model in models]
        if not all(isinstance(receiver, Estimator) for receiver in receivers):
            center = np.ma.masked_invalid(self.table[self.weights > 0]).mean(axis=0).filled(0)
            return BandAligner(bands, center)
        for receiver in receivers:
            set_bands(receiver, bands)
        return None

    def _find_active_classes(self, final_estimator: Any) -> Array:
        if hasattr(final_estimator, "priors_") and hasattr(final_estimator, "mahalanobis"):
            return np.asarray(final_estimator.priors_) > 0
        return np.ones(len(self.data.classes), bool)

    def _select_test_sets(self, cv: Any, held_out: HeldOutDistances, rate: float, per_class: bool) -> list[_TestSet]:
        """Return the folds of `cv` that test an active class, or only the first ones if their rows are sufficient."""
        # Only then is each fold a random sample of independent rows.
        allows_early_stop = isinstance(cv, Integral) and self.groups is None
        sample_size = EffectiveSampleSize(held_out.active_mask, self.weights.max())
        folds = []
        for fold in self._iterate_test_sets(cv):
            if not self._get_active_mask(fold, held_out).any():
                continue
            folds.append(fold)
            sample_size.add_rows(self.data.codes[fold.indices], fold.weights)
            if allows_early_stop and sample_size.is_sufficient(rate, per_class):
                break
        return folds

    def _iterate_test_sets(self, cv: Any) -> Iterator[_TestSet]:
        if not isinstance(cv, Integral):
            for fold in make_folds(self.data, cv, self.groups):
                yield _TestSet(fold.test_indices, fold.test_weights, functools.partial(Fold, *fold))
            return
        units = find_holdout_units(self.data.table, self.data.codes, self.data.weights, self.groups)
        for mask, entries in units.iterate_test_sets(int(cv)):
            yield _TestSet(*units.merge_entries(entries), functools.partial(units.make_fold, mask, entries))

    def _get_active_mask(self, fold: _TestSet, held_out: HeldOutDistances) -> Array:
        return np.asarray(held_out.active_mask.take(self.data.codes[fold.indices]))

    def _take_rows(self, row_indices: Array) -> Data:
        is_row_major = type(self.table) is np.ndarray and self.table.flags.c_contiguous
        return self.table.take(row_indices, axis=0) if is_row_major else take_rows(self.table, row_indices)

    def _fit_fold(self, fold: Fold) -> Any:
        # The fold tests no class that it lacks. Adding those gives every model the same classes, priors and costs.
        codes = self.data.codes
        absent_indices = np.flatnonzero(~np.isin(codes, codes[fold.train_indices]) & (self.weights > 0))
        model = clone(self.estimator)
        if hasattr(final_estimator := get_final_estimator(model), "nodata"):
            final_estimator.set_params(nodata=None)  # all the rows have passed this check, which a subset might fail
        row_indices = np.concatenate([fold.train_indices, absent_indices])
        weights = np.concatenate([fold.train_weights, self.weights[absent_indices]])
        # The warning would cite the fold's row count, and a `repaired_` that `estimator_` does not have.
        with warnings.catch_warnings(action="ignore", category=RepairWarning):
            return self._fit_rows(model, row_indices, weights)

    def _fit_rows(self, model: Any, row_indices: Array, weights: Array) -> Any:
        options: dict[str, Array] = {}
        if self.is_weighted:
            options |= dict.fromkeys(find_fit_keywords(model, "sample_weight"), weights)
        elif (weights != 1).any():  # the weights count copies, and the estimator may not take weights
            row_indices = row_indices.repeat(np.round(weights).astype(np.intp))
        if self.groups is not None and encode_groups(self.groups[row_indices]).any():  # one group alone cannot be split
            options |= dict.fromkeys(find_fit_keywords(model, "groups"), self.groups[row_indices])
        # Only fastgd's estimators are known not to modify X.
        if isinstance(model, Estimator) and np.array_equal(row_indices, np.arange(len(self.weights))):
            return model.fit(self.table, self.data.classes.take(self.data.codes), **options)
        return model.fit(self._take_rows(row_indices), self.data.classes[self.data.codes[row_indices]], **options)

    def _append_fold_distances(
        self, model: Any, X: Data, fold: _TestSet, held_out: HeldOutDistances, per_class: bool, max_thinned_count: int
    ) -> None:
        """Append to `held_out` the distances under `model` of `X`, the rows of `fold`."""
        active_mask = self._get_active_mask(fold, held_out)
        row_indices = fold.indices[active_mask]
        weights = fold.weights[active_mask]
        final_estimator = get_final_estimator(model)
        X = transform_for_final_estimator(model, X if active_mask.all() else self._take_rows(row_indices))
        append_distances(held_out, final_estimator, X, self.data.codes[row_indices], weights, per_class)
        if get_tags(final_estimator).input_tags.allow_nan:
            append_thinned_distances(held_out, final_estimator, X, weights, max_thinned_count)
