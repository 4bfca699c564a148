"""Stepwise feature selection by Wilks' lambda, with the sweep operator.

Sweeping a column of the within-class covariance regresses all the others on it, and sweeping it again undoes that.
Only the rows of the selected columns are stored, so with q of them a step costs (q + K) d.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.linalg.blas import dger
from scipy.special import fdtrc

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.standardization import compute_standardization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.gaussian.estimation import check_sample_counts, estimate_gaussian_parameters
from fastgd.models.gaussian.separability import compute_mean_deviations, multiply_by_scatter

Direction = Literal["forward", "backward", "both"]

_TIE_TOLERANCE = 1e-9  # relative; among tied statistics the earlier column is preferred
_MIN_SEPARATION_RATIO = 1e3  # to a column's variance floor; a smaller between-class variance may be an artifact of it
_MIN_RATIO = 2.0**-53


class StepwiseCriteria(NamedTuple):
    """The p-values at which a feature enters or is removed, and the maximum number of features."""

    p_enter: float
    p_remove: float
    max_features: int


class StepwiseResult(NamedTuple):
    """The (d,) mask of the selected columns, followed by arrays with one entry for each step."""

    support: Array
    feature_indices: Array
    is_entering: Array
    wilks_lambdas: Array  # of all the columns that are selected after the step
    f_statistics: Array
    numerator_dofs: Array
    denominator_dofs: Array
    p_values: Array


class _Step(NamedTuple):
    feature: int
    is_entering: bool
    f_statistic: float
    numerator_dof: int
    denominator_dof: int
    p_value: float


class _SweepState:
    """The within-class covariance and the class means, in standardized units, swept on the `selected` columns.

    For an unselected column, `pivots` holds its residual variance given the selected ones, and `mean_residuals` the
    residuals of its class means. For a selected column `pivots` holds minus the reciprocal of that variance. In both
    cases, sweeping column j divides Wilks' lambda by 1 + |mean_residuals[:, j]|^2 / pivots[j].
    """

    def __init__(self, moments: Moments, tol: float) -> None:
        gaussians = estimate_gaussian_parameters(RegularizedCovariance(pooling=1.0), moments)
        standardization = compute_standardization(gaussians, None)
        self.within = gaussians.covariances
        self.scales = standardization.scales
        self.rounding_errors = standardization.pooled_tolerance
        self.is_constant = standardization.constant_mask
        self.tol = tol
        self.pivots = self.within.variances[0] / self.scales**2
        self.mean_residuals = compute_mean_deviations(moments) / self.scales
        self.selected: list[int] = []
        self.wilks_lambda = 1.0
        self.numerator_dof = len(moments.weight_sums) - 1
        self.within_dof = int(gaussians.degrees_of_freedom)
        self._rows = np.empty((1, moments.feature_count))  # one for each selected column, then unused capacity

    @property
    def denominator_dof(self) -> int:
        """The denominator degrees of freedom of the F test for an entering column."""
        return self.within_dof - len(self.selected)

    def compute_entry_ratios(self, columns: Array) -> Array:
        """Return the partial ratio of between-class to within-class variance of `columns`, or NaN if redundant."""
        between = self._compute_between_variances(columns)
        floors = self._compute_variance_floors(columns)
        pivots = self.pivots[columns]
        # A column that varies only between the classes is not redundant: it separates them perfectly.
        is_informative = ((pivots > floors) | (between > _MIN_SEPARATION_RATIO * floors)) & ~self.is_constant[columns]
        return np.where(is_informative, between / np.maximum(pivots, floors), np.nan)

    def compute_removal_ratios(self, columns: Array) -> Array:
        """Return the entry ratio that each of the selected `columns` would have as the last one to enter."""
        explained = self._compute_between_variances(columns) / -self.pivots[columns]
        return np.divide(explained, np.maximum(1 - explained, _MIN_RATIO))

    def add_column(self, j: int) -> None:
        """Sweep on column `j`, and append it to `selected` and its swept row to `_rows`."""
        count = len(self.selected)
        columns = np.array([j])
        row = multiply_by_scatter(self.within.scatter, np.ones((1, 1)), columns)[0]
        row *= self.within.weights[0] / (self.scales[j] * self.scales)
        row -= row[self.selected] @ self._rows[:count]
        row[self.selected] = self._rows[:count, j]
        pivot = max(self.pivots[j], self._compute_variance_floors(columns)[0])
        self._sweep_column(j, row, pivot)
        if count == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows[: len(row) - count])])
        self._rows[count] = row / pivot
        self._rows[count, j] = -1 / pivot
        self.selected.append(j)

    def remove_column(self, j: int) -> None:
        """Remove column `j` from `selected` and `_rows` by swapping in the last entry, and reverse its sweep."""
        index = self.selected.index(j)
        row = self._rows[index].copy()
        self._rows[index] = self._rows[len(self.selected) - 1]
        self.selected[index] = self.selected[-1]
        self.selected.pop()
        self._sweep_column(j, row, self.pivots[j])

    def _sweep_column(self, j: int, row: Array, pivot: float) -> None:
        residuals = self.mean_residuals[:, j].copy()
        for block, column in ((self._rows[: len(self.selected)], row[self.selected]), (self.mean_residuals, residuals)):
            if len(block):
                dger(-1 / pivot, row, column, a=block.T, overwrite_a=True)
                block[:, j] = column / abs(pivot)
        self.pivots -= row * row / pivot
        self.pivots[j] = -1 / pivot

        # Deflating the explained separation, instead of sweeping the total covariance too, avoids catastrophic
        # cancellation when the classes are far apart.
        ratio = max(1 + float(residuals @ residuals) / pivot, _MIN_RATIO)
        self.mean_residuals -= np.outer(residuals / (pivot * (ratio + ratio**0.5)), residuals @ self.mean_residuals)
        self.wilks_lambda /= ratio

    def _compute_between_variances(self, columns: Array) -> Array:
        return np.asarray(np.einsum("kj,kj->j", self.mean_residuals, self.mean_residuals)[columns])

    def _compute_variance_floors(self, columns: Array) -> Array:
        """Return the minimum residual variance of `columns`: `tol`, or the rounding error along the residual."""
        slopes = self._rows[: len(self.selected)].take(columns, axis=1)
        propagated_errors = np.einsum("i,ij,ij->j", self.rounding_errors[self.selected], slopes, slopes)
        return np.maximum(self.rounding_errors[columns] + propagated_errors, self.tol)


@limit_blas_threads
def select_features(moments: Moments, direction: Direction, thresholds: StepwiseCriteria, tol: float) -> StepwiseResult:
    """Add and remove features until no F test passes `thresholds`. `tol` is the minimum residual variance fraction."""
    check_sample_counts(moments)
    state = _SweepState(moments.drop_empty_classes(), tol)
    if direction == "backward":
        _add_all_columns(state)
    support = np.isin(np.arange(moments.feature_count), state.selected)
    visited = {frozenset(state.selected)}
    steps = []
    wilks_lambdas = []
    while step := _find_next_step(state, direction, thresholds):
        subset = frozenset(state.selected) ^ {step.feature}
        if subset in visited:  # only rounding error at a threshold can cause a cycle
            break
        visited.add(subset)
        (state.add_column if step.is_entering else state.remove_column)(step.feature)
        support[step.feature] = step.is_entering
        steps.append(step)
        wilks_lambdas.append(state.wilks_lambda)
    return StepwiseResult(
        support=support,
        feature_indices=np.array([step.feature for step in steps], int),
        is_entering=np.array([step.is_entering for step in steps], bool),
        wilks_lambdas=np.array(wilks_lambdas),
        f_statistics=np.array([step.f_statistic for step in steps], float),
        numerator_dofs=np.array([step.numerator_dof for step in steps], int),
        denominator_dofs=np.array([step.denominator_dof for step in steps], int),
        p_values=np.array([step.p_value for step in steps], float),
    )


def _add_all_columns(state: _SweepState) -> None:
    """Add every column that is neither constant nor redundant to `state.selected`."""
    for j in (~state.is_constant).nonzero()[0].tolist():
        if state.denominator_dof < 1:
            raise ValueError(
                f'direction="backward" starts from all n_features={len(state.pivots)}, but the degrees of freedom '
                f'(n_samples - n_classes) support only {state.within_dof}. Use direction="forward" or "both".'
            )
        if not np.isnan(state.compute_entry_ratios(np.array([j]))[0]):
            state.add_column(j)


def _find_next_step(state: _SweepState, direction: Direction, thresholds: StepwiseCriteria) -> _Step | None:
    """Return the next removal that `direction` allows, else the next entry, or None if none passes `thresholds`."""
    if direction != "forward" and state.selected:
        columns = np.sort(state.selected)[::-1]
        step = _test_best_column(state, columns, -state.compute_removal_ratios(columns), is_entering=False)
        if step.p_value > thresholds.p_remove or len(state.selected) > thresholds.max_features:
            return step
    if direction != "backward" and len(state.selected) < thresholds.max_features and state.denominator_dof > 0:
        columns = np.delete(np.arange(len(state.pivots)), state.selected)
        if not np.isnan(ratios := state.compute_entry_ratios(columns)).all():
            step = _test_best_column(state, columns, ratios, is_entering=True)
            if step.p_value <= thresholds.p_enter:
                return step
    return None


def _test_best_column(state: _SweepState, columns: Array, signed_ratios: Array, is_entering: bool) -> _Step:
    """Return the F test of the first of `columns` that has the maximum of `signed_ratios`."""
    maximum = np.nanmax(signed_ratios)
    index = (signed_ratios >= maximum - _TIE_TOLERANCE * abs(maximum)).argmax()
    denominator_dof = state.denominator_dof + (not is_entering)
    f_statistic = abs(signed_ratios[index]) * denominator_dof / state.numerator_dof
    p_value = fdtrc(state.numerator_dof, denominator_dof, f_statistic)
    return _Step(int(columns[index]), is_entering, f_statistic, state.numerator_dof, denominator_dof, p_value)
