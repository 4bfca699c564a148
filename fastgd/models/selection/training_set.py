"""Preparation of the training data for the estimators that select hyperparameters on held-out rows."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import to_host
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.selection.extreme_values import find_extreme_rows
from fastgd.models.selection.splits import HoldoutUnits, find_holdout_units
from fastgd.validation.groups import check_groups
from fastgd.validation.nodata import NodataPolicy
from fastgd.validation.rows import Rows


class TrainingSet(NamedTuple):
    """Validated training data, in which rows that contain a gross outlier have zero weight."""

    data: TrainingData
    statistics: ClassStatistics
    groups: Array | None
    units: HoldoutUnits


def prepare_training_set(
    X: Data, y: Data, sample_weight: Data, groups: Data, nodata: NodataPolicy, pooled: bool
) -> TrainingSet:
    """Validate `X`, `y`, `sample_weight` and `groups`, and compute the class statistics and the holdout units."""
    data = TrainingData.from_inputs(X, y, sample_weight)
    if not isinstance(data.table, Rows):
        raise TypeError("Cross-validation needs the rows in memory. Pass X as a NumPy array or a data frame.")
    groups = check_groups(to_host(groups), X, data.table, data.weights)
    statistics = ClassStatistics._from_training_data(data, pooled)
    statistics._check_nodata(nodata)
    check_sample_counts(statistics._moments)
    units = find_holdout_units(data.table, data.codes, data.weights, groups)

    weights = np.ones(len(data.codes)) if data.weights is None else data.weights
    outlier_mask = find_extreme_rows(data.table.read(0, len(data.table)), data.codes, weights, units)
    if outlier_mask.any():
        data = data._replace(weights=np.where(outlier_mask, 0, weights))
        statistics = ClassStatistics._from_training_data(data, pooled)
        units = find_holdout_units(data.table, data.codes, data.weights, groups)
    return TrainingSet(data, statistics, groups, units)
