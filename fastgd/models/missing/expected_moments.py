"""Class statistics of rows with missing values.

Missing values are replaced by their conditional means under an imputation model, and their conditional covariances are
added to the scatter. The result is the expected statistics of the complete rows, from which any model can be built.
The imputation model's priors act through the missing values only, so their effect vanishes with the missing fraction.
"""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch, linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DenseScatter, is_low_rank_smaller, sum_scatters
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.missing.constraints import restore_constraints
from fastgd.models.missing.imputation import (
    MAX_ITERATIONS,
    ImputationModel,
    compute_fallback_weights,
    fit_imputation_model,
    impute_sample,
)
from fastgd.models.missing.incomplete_sample import CompleteRows, IncompleteSample, divide_or_zero
from fastgd.models.missing.wide_imputation import generate_noise, impute_wide_table
from fastgd.validation.feature_names import ColumnError, name_error_columns
from fastgd.validation.labels import split_by_class
from fastgd.validation.rows import check_finite, to_rows

_WARNING_CHANGE = 1e-2  # of a mean or a log covariance in the last iteration, in standardized units


def has_missing_values(data: TrainingData) -> bool:
    """Return whether a row of `data` with positive weight contains NaN. `data.table` must be in memory."""
    if data.table.dtype.kind != "f":
        return False
    for rows, chunk in data.table.read_chunks():
        if np.isnan(chunk.max()) and (
            data.weights is None or data.weights[rows][dispatch.find_incomplete_rows(chunk)].any()
        ):
            return True
    return False


@limit_blas_threads
def estimate_expected_moments(data: TrainingData, config: ModelConfig) -> Moments:
    """Return the expected class statistics of `data`, whose table is in memory and contains NaN."""
    with name_error_columns(data.table.names):
        problem = _ImputationProblem(data, config.method.is_shared)
        problem.check_values(config)
        if problem.is_wide:
            moments, last_change = problem.estimate_wide_moments()
        elif problem.pooled or problem.is_low_rank:
            moments, last_change = problem.estimate_pooled_moments()
        else:
            moments, last_change = problem.estimate_per_class_moments()
    if last_change > _WARNING_CHANGE:
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(
            f"EM for the missing values did not converge in {MAX_ITERATIONS} iterations: the last one changed a "
            f"standardized mean or log covariance by {last_change:.1g}. Drop the columns with the most missing values.",
            ConvergenceWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )
    return replace(moments, is_imputed=True)


class _ImputationProblem:
    """The inputs of EM: `complete_moments` for the complete rows, and `sample`, a copy of the incomplete rows.

    If `is_low_rank`, `sample` holds all rows.
    """

    def __init__(self, data: TrainingData, pooled: bool) -> None:
        table = data.table
        d = table.shape[1]
        self.data = data
        self.pooled = pooled
        self.class_count = len(data.classes)
        weights = np.ones(len(table)) if data.weights is None else data.weights
        vector_count = int(np.count_nonzero(weights)) - self.class_count
        self.is_wide = is_low_rank_smaller(vector_count, 1, d)
        self.is_low_rank = is_low_rank_smaller(vector_count, 1 if pooled else self.class_count, d)

        is_copied = np.concatenate([dispatch.find_incomplete_rows(chunk) for _, chunk in table.read_chunks()])
        is_copied |= self.is_low_rank
        complete_weights = weights * ~is_copied
        self.complete_moments = None
        if complete_weights.any():
            self.complete_moments = Moments.from_table(table, data.codes, complete_weights, self.class_count, pooled)

        indices = (is_copied & (weights > 0)).nonzero()[0]
        X = table.take_rows(indices).read(0, len(indices)).astype(np.float64, order="C")
        missing_mask = np.isnan(X)
        check_finite(np.where(missing_mask, 0, X))
        order = dispatch.sort_by_missing_pattern(missing_mask)[0]
        indices = indices[order]
        self.sample = IncompleteSample(X[order], data.codes[indices], weights[indices], self._get_complete_rows())

    def check_values(self, config: ModelConfig) -> None:
        """Raise ValueError for an all-NaN column, out-of-range values, or too few rows or classes for `config`."""
        sample = self.sample
        if not (value_counts := sample.observed_counts.sum(axis=0)).all():
            raise ColumnError(
                "Column {column} of X contains only NaN, so its parameters cannot be estimated. Drop it.",
                value_counts.argmin(),
            )
        check_sample_counts(self._compute_moments(np.where(sample.missing_mask, 0, sample.X)), config)

    def estimate_wide_moments(self) -> tuple[Moments, float]:
        """Return the expected moments and the final EM step size, for data with more columns than rows."""
        filled, variances, last_change = impute_wide_table(self.sample.X, self.sample.weights)
        return self._compute_low_rank_moments(filled, variances), last_change

    def estimate_pooled_moments(self) -> tuple[Moments, float]:
        """Return the expected moments and the final EM step size, imputing with one covariance for all classes.

        This applies if `pooled`, or if the classes have too few rows for a dense covariance each (`is_low_rank`).
        """
        (filled, scatter), last_change = impute_sample(self.sample, self._fit_class_free_model())
        if self.pooled:
            return self._add_scatter(self._compute_moments(filled), scatter[None]), last_change
        variances = divide_or_zero(scatter.diagonal(), self.sample.missing_weights.sum(axis=0))
        return self._compute_low_rank_moments(filled, self.sample.missing_mask * variances), last_change

    def estimate_per_class_moments(self) -> tuple[Moments, float]:
        """Return the expected moments and the largest final EM step size, imputing with one covariance per class."""
        sample = self.sample
        d = sample.X.shape[1]
        class_free_model = self._fit_class_free_model()
        class_rows = split_by_class(sample.codes, self.class_count)
        complete_scatter = None if self.complete_moments is None else self.complete_moments.scatter
        filled = sample.X.copy()
        scatters = np.zeros((self.class_count, d, d))

        def impute_class(k: int) -> float:
            rows = class_rows[k]
            scatter = sample.complete.scatter
            if complete_scatter is not None:
                (scatter,) = complete_scatter.take_groups(np.array([k])).to_matrices()
            weight_sums, sample_counts, means, _ = sample.complete
            complete = CompleteRows(weight_sums[[k]], sample_counts[[k]], means[[k]], scatter)
            class_sample = IncompleteSample(sample.X[rows], np.zeros_like(rows), sample.weights[rows], complete)
            (filled[rows], scatters[k]), last_change = impute_sample(class_sample, class_free_model)
            return last_change

        last_changes = linear_algebra.map_matrices(impute_class, np.unique(sample.codes).tolist(), d)
        return self._add_scatter(self._compute_moments(filled), scatters), max(last_changes)

    def _fit_class_free_model(self) -> ImputationModel | None:
        if not compute_fallback_weights(self.sample).any():
            return None
        return fit_imputation_model(self.sample.merge_classes())

    def _get_complete_rows(self) -> CompleteRows:
        d = self.data.table.shape[1]
        if (moments := self.complete_moments) is None:
            return CompleteRows.create_empty(self.class_count, d)
        (scatter,) = moments.scatter.sum_groups(np.ones(len(moments.scatter))).to_matrices()
        return CompleteRows(moments.weight_sums, moments.sample_counts, moments.means, scatter)

    def _compute_moments(self, filled: Array) -> Moments:
        """Return the class moments of the complete rows merged with those of `filled`, the imputed `sample.X`."""
        rows = replace(to_rows(filled), input_epsilon=self.data.table.input_epsilon)
        moments = Moments.from_table(rows, self.sample.codes, self.sample.weights, self.class_count, self.pooled)
        return moments if self.complete_moments is None else self.complete_moments + moments

    def _compute_low_rank_moments(self, filled: Array, variances: Array) -> Moments:
        """Return the means of `filled`, and a scatter that includes the (n, d) conditional `variances`."""
        residuals = np.sqrt(variances) * generate_noise(self.sample.X, self.sample.weights)
        return replace(self._compute_moments(filled), parts=self._compute_moments(filled + residuals).parts)

    def _add_scatter(self, moments: Moments, conditional_scatters: Array) -> Moments:
        scatter = sum_scatters([moments.scatter, DenseScatter(conditional_scatters)])
        return restore_constraints(replace(moments, parts=(scatter,)), self.complete_moments)
