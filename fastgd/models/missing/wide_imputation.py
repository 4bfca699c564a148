"""Imputation for data with more columns than rows, in memory proportional to n x d.

The roles of rows and columns are exchanged: each standardized column is a sample of an n-dimensional Gaussian, and a
missing value is regressed on the other rows' values in its column. So EM estimates an n x n covariance from d samples.
That covariance captures the classes. Class means of the few observed values would instead add spurious separators.

A scatter that is stored as n vectors has no term for the conditional covariances, so the variances would be too small
and new rows too distant. Each imputed value gets a pseudo-random residual instead (stochastic regression imputation).
"""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.models.missing.imputation import fit_imputation_model
from fastgd.models.missing.incomplete_sample import CompleteRows, IncompleteSample, divide_or_zero

# High enough to decorrelate similar keys, and low enough that rounding error in the keys stays negligible.
_ROW_FREQUENCY = 300.0
_ELEMENT_FREQUENCY = 1e4


def impute_wide_table(X: Array, weights: Array) -> tuple[Array, Array, float]:
    """Return `X` with NaN imputed, the (n, d) conditional variances, and the final EM step size."""
    standardized, means, scales = _standardize_columns(X, weights)
    columns = scales.nonzero()[0]
    if not np.isnan(values := standardized.take(columns, axis=1)).any():
        return np.where(np.isnan(X), means, X), np.zeros_like(X), 0.0

    # Duplicated rows would make the covariance singular.
    keys = np.where(np.isnan(values), np.inf, values).view(f"V{values[0].nbytes}")[:, 0]
    _, distinct_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    filled, row_variances, last_change = _impute_distinct_rows(values[distinct_rows])
    standardized[:] = 0
    standardized[:, columns] = filled[inverse]
    variances = np.isnan(X) * np.outer(row_variances[inverse], scales**2)
    return np.where(np.isnan(X), means + standardized * scales, X), variances, last_change


def _impute_distinct_rows(values: Array) -> tuple[Array, Array, float]:
    """Return `values` with NaN imputed, each row's mean conditional variance, and the final EM step size."""
    missing_mask = np.isnan(values)
    filled = np.where(missing_mask, 0, values)
    row_variances = np.ones(len(values))
    rows = (~missing_mask).any(axis=1).nonzero()[0]  # a row without values keeps the column means and variances
    missing_mask = missing_mask[rows]
    is_incomplete = missing_mask.any(axis=0)
    if not is_incomplete.any():
        return filled, row_variances, 0.0
    columns = is_incomplete.nonzero()[0]
    columns = columns[dispatch.sort_by_missing_pattern(missing_mask.T[columns])[0]]

    # A column is centered on its observed values only, so a constant term leaves its true mean free.
    complete_values = values[np.ix_(rows, (~is_incomplete).nonzero()[0])]
    scatter = complete_values @ complete_values.T + values.shape[1]
    count = np.array([float(complete_values.shape[1])])
    complete = CompleteRows(count, count, np.zeros((1, len(rows))), scatter)
    sample = IncompleteSample(values.T[np.ix_(columns, rows)], np.zeros_like(columns), np.ones(len(columns)), complete)
    model = fit_imputation_model(sample, zero_mean=True)
    imputation = model.impute_rows(sample, sample.codes)
    filled[np.ix_(rows, columns)] = imputation.filled.T
    row_variances[rows] = imputation.conditional_scatter.diagonal() / np.maximum(missing_mask.sum(axis=1), 1)
    return filled, row_variances, model.last_change


def generate_noise(X: Array, weights: Array) -> Array:
    """Return (n, d) uncorrelated pseudo-random values of mean 0 and variance 1, as a continuous function of `X`.

    Unlike a seeded generator's output, they are equivariant to permutations of `X`, and invariant to the scale and
    offset of its columns.
    """
    standardized = np.nan_to_num(_standardize_columns(X, weights)[0])
    row_keys = 1 + np.sqrt((standardized**2).mean(axis=1))
    column_keys = (weights * np.cos(_ROW_FREQUENCY * row_keys)) @ standardized / weights.sum()
    return np.asarray(np.sqrt(2) * np.sin(_ELEMENT_FREQUENCY * np.outer(row_keys, column_keys)))


def _standardize_columns(X: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the standardized X, and the (d,) means and standard deviations of its observed values.

    Missing values stay NaN, and the observed values of a constant column become 0.
    """
    sample = IncompleteSample(X, np.zeros(len(X), np.intp), weights, CompleteRows.create_empty(1, X.shape[1]))
    (means,), variances = sample.compute_observed_moments()
    (counts,) = sample.observed_counts
    scales = np.sqrt(variances * counts / np.maximum(counts - 1, 1))
    return divide_or_zero(X - means, scales), means, scales
