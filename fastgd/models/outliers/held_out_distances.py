"""The holdout units of a detector's sample, and their leave-one-out distances in closed form."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.models.gaussian.null_distributions import DistanceDowndate
from fastgd.models.outliers.sample import RowSample
from fastgd.models.selection.splits import HoldoutUnits, find_holdout_units

_FOLD_COUNT = 10
_SELECTED_FOLD_COUNT = 4
_MAX_LEAVE_ONE_OUT_COUNT = 64  # up to this many units, each is a fold: a model of so few rows depends on every one
_MAX_DISCRETE_COLUMN_COUNT = 1024  # wider rows are equal only if they are copies
_MIN_DETERMINANT_RATIO = 1e-6  # below this, removing a unit makes the covariance singular
MAX_VIOLATION_FRACTION = 0.5  # of `contamination`, that is allotted to rows which violate a constraint


class HeldOutEntries(NamedTuple):
    """One entry for each row of a sample with its copies, or for each independent draw of a discrete row."""

    sample: RowSample
    units: HoldoutUnits
    fractions: Array  # of its row's weight
    weights: Array  # in the distribution of the distances

    @classmethod
    def from_sample(cls, sample: RowSample) -> Self:
        """Return the entries of `sample`, which must have one part, with their holdout units and weights."""
        rows = sample.rows
        X = rows.X
        if X.shape[1] > _MAX_DISCRETE_COLUMN_COUNT:  # the hashes identify the rows as well, and are quicker to read
            X = np.column_stack(np.divmod(rows.hashes, 2**32)).astype(np.float64)
        units = find_holdout_units(X, weights=rows.sample_counts, groups=sample.groups)
        fractions = units.weights / rows.sample_counts[units.row_indices]
        return cls(sample, units, fractions, fractions * sample.estimate_weights()[units.row_indices])

    @property
    def fitted_weights(self) -> Array:
        """The training weight of each entry, which is zero for a row outside `sample.rows.support`."""
        rows = self.sample.rows
        return np.asarray(self.fractions * (rows.weights * rows.support)[self.units.row_indices])

    def compute_rates(self, mask: Array) -> Array:
        """Return the weighted fraction of the entries in `mask`, along its last axis."""
        return np.asarray(mask @ self.weights / self.weights.sum())

    @property
    def held_out_weights(self) -> Array:
        """The training weight that is subtracted when each entry is left out.

        If rows that are split into draws hold over half of the samples, an unsplit row also loses only one sample.
        """
        sample_counts = self.units.weights
        is_discrete = sample_counts[self.fractions < 1].sum() > sample_counts.sum() / 2
        return self.fitted_weights / np.where(is_discrete & (self.fractions == 1), sample_counts, 1)

    def iterate_folds(self, selected: Array | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield each fold's training weights for the sample's rows, and the indices of its held-out entries.

        With the mask `selected`, only those entries are held out, which needs fewer folds.
        """
        unit_count = self.units.unit_count
        fold_count = _FOLD_COUNT if selected is None else _SELECTED_FOLD_COUNT
        folds = self.units.assign_folds(unit_count if unit_count <= _MAX_LEAVE_ONE_OUT_COUNT else fold_count) + 1
        if selected is not None:
            folds[~selected] = -1
        fitted_weights = self.fitted_weights
        for fold in np.unique(folds[folds >= 0]):
            weights = np.bincount(self.units.row_indices, fitted_weights * (folds != fold), len(self.sample.rows.X))
            yield weights, np.flatnonzero(folds == fold)


def downdate_distances(
    distances: Array, weight_fractions: Array, estimator: RegularizedCovariance, scatter_factor: float = 1.0
) -> Array:
    """Return the leave-one-out `distances` after removing `weight_fractions` of the total weight (Sherman-Morrison).

    The result is infinite where the covariance would become singular. `scatter_factor` is the consistency factor of
    a robust fit.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        downdate = DistanceDowndate.from_dimension(False, 0, estimator, 1 / weight_fractions.clip(1e-300, 1 - 1e-12))
        determinant_ratios = 1 - downdate.leverage * scatter_factor * distances
        held_out = downdate.scale_factor * distances / determinant_ratios
    return np.where(determinant_ratios < _MIN_DETERMINANT_RATIO, np.inf, held_out)


def needs_refits(entries: HeldOutEntries, downdated: Array, repaired: Array, contamination: float) -> Array:
    """Return, for each row of `downdated`, whether the held-out distances must be computed by refitting.

    That holds if `entries.sample` is complete and the closed form is invalid: the covariance is `repaired`, the sample
    has groups, or more than `MAX_VIOLATION_FRACTION * contamination` of the distances are infinite. A repair depends on
    every row, and a singular downdate on the variance that the model assigns to a null direction.
    """
    often_singular = entries.compute_rates(np.isinf(downdated)) > MAX_VIOLATION_FRACTION * contamination
    return np.asarray((repaired | often_singular | (entries.sample.groups is not None)) & entries.sample.is_complete)
