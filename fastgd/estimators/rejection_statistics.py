"""Fits to cross-validation folds that subtract the held-out rows from the statistics of all the rows."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import clone

from fastgd.arrays import Array, Data
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.state import RepairWarning
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.fitting.moments.scatter import LowRankScatter
from fastgd.fitting.moments.subtraction import subtract_moments
from fastgd.registry import get_state_kind
from fastgd.validation.rows import to_rows


@dataclass(frozen=True, eq=False)
class StatisticsDowndater:
    """Fits copies of the unfitted `estimator` to the `statistics` of all the rows, minus those of some rows."""

    estimator: IncrementalDiscriminant
    statistics: ClassStatistics

    @classmethod
    def from_model(cls, model: Any) -> Self | None:
        """Return the downdater of the fitted `model`, or None if its statistics cannot replace the rows."""
        # A subclass is not registered, and may override `fit`.
        if get_state_kind(model) is None or not isinstance(model, IncrementalDiscriminant):
            return None
        if model._get_row_dependent_option():
            return None
        moments = model._fitted_state.moments
        # Low-rank factors are the rows themselves, which are faster to fit again.
        if moments.is_imputed or isinstance(moments.scatter, LowRankScatter):
            return None
        if moments.pooled and not model._get_validated_config().method.is_shared:
            return None
        estimator = clone(model)
        estimator.nodata = None  # all the rows have passed this check, which a subset might fail
        return cls(estimator, model.statistics_)

    def fit_without_rows(self, X: Data, codes: Array, weights: Array) -> IncrementalDiscriminant | None:
        """Return the fit without the rows `X` of the class indices `codes`, or None if subtraction is inaccurate."""
        try:
            moments = call_with_jobs(self.estimator.n_jobs, self._subtract_rows, X, codes, weights)
        except ValueError:  # the remainder is imprecise, or indefinite within its rounding error
            return None
        total = self.statistics
        remainder = ClassStatistics._from_parts(moments, total._classes, total._names)
        with warnings.catch_warnings(action="ignore", category=RepairWarning):  # the fit to all the rows has warned
            model = copy.copy(self.estimator).fit_statistics(remainder)
        # The errors only serve to tell a zero variance from rounding, so a regular model's file need not store them.
        if total._moments.errors is None and _is_regular(model):
            moments.errors = None
        return model

    def _subtract_rows(self, X: Data, codes: Array, weights: Array) -> Moments:
        total = self.statistics._moments
        class_count = len(total.weight_sums)
        row_weights = None if (weights == 1).all() else weights
        part = Moments.from_table(to_rows(X), codes, row_weights, class_count, total.pooled, diagonal=total.is_diagonal)
        return subtract_moments(total, part)


def _is_regular(model: Any) -> bool:
    """Return whether the fitted `model` is unshrunk and every class has full rank."""
    return bool(model._fitted_state.config.method.is_unregularized and (model.ranks_ == model.n_features_in_).all())
