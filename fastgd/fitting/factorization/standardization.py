"""Column standardization, and the variance tolerances that rounding error implies."""

from dataclasses import dataclass

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import SampleSizeScope
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.factorization.constants import ARITHMETIC_NOISE, MIN_VARIANCE, SEPARATOR_SCALE
from fastgd.validation.magnitudes import NEGLIGIBLE_SCALE, compute_lower_median


@dataclass
class Standardization:
    """Column scales and tolerances. A standardized direction u is null if its variance is <= `u**2 @ tolerance`."""

    scales: Array  # (d,)
    constant_mask: Array  # (d,), a mask of the constant and negligible columns
    pooled_tolerance: Array  # (d,), for the pooled covariance
    tolerances: Array  # (G, d), for each covariance
    between_variances: Array  # (d,), the standardized variance between the class means
    mean_deviations: Array  # (K, d), the centered means, times the square root of each class's sample fraction
    arithmetic_error: float  # the relative arithmetic error of a variance


def compute_standardization(gaussians: GaussianParameters, tol: float | None) -> Standardization:
    """Return the standardization for `gaussians`. If `tol` is given, `tol**2` replaces the input's rounding error."""
    fractions = gaussians.sample_counts / gaussians.sample_counts.sum()
    deviations = gaussians.means - gaussians.means[0]  # exactly 0 in a constant column
    deviations -= np.einsum("k,kj->j", fractions, deviations)
    deviations *= np.sqrt(fractions)[:, None]
    between_variances = np.einsum("kj,kj->j", deviations, deviations)
    class_variances = gaussians.covariances.variances
    variances = np.einsum("g,gj->j", gaussians.pooling_weights, class_variances)

    thresholds = (2.0**-53 * gaussians.magnitudes + gaussians.mean_errors) ** 2
    totals = variances + between_variances
    if totals.min() <= NEGLIGIBLE_SCALE**2 * totals.max():
        thresholds = np.where(
            totals <= NEGLIGIBLE_SCALE**2 * compute_lower_median(totals[totals > thresholds]), np.inf, thresholds
        )
    zero_variance_mask = variances <= thresholds
    constant_mask = zero_variance_mask
    if zero_variance_mask.any():
        constant_mask = zero_variance_mask & (between_variances <= thresholds)
        separator_variances = np.minimum(SEPARATOR_SCALE**2 * totals, (0.1 * _compute_min_mean_spacing(gaussians)) ** 2)
        variances = np.where(zero_variance_mask, separator_variances, variances)
        # A constant column needs a scale for queries that deviate from its value.
        default_variance = 1.0 if constant_mask.all() else min(np.median(variances[~constant_mask]), 1.0)
        min_variances = (1e3 * gaussians.input_epsilon * gaussians.magnitudes) ** 2
        variances = np.where(constant_mask, np.maximum(default_variance, min_variances), variances)
    scales = np.sqrt(variances)
    noise = max(ARITHMETIC_NOISE * len(variances), gaussians.eigenvalue_error)

    if tol is None:
        pooled_error, class_errors = _estimate_rounding_variances(gaussians, scales)
    else:
        pooled_error = class_errors = np.full(len(scales), tol**2)
    if gaussians.relative_variance_errors is not None:
        subtraction_errors = gaussians.relative_variance_errors * class_variances / variances
        class_errors = class_errors + subtraction_errors
        pooled_error = pooled_error + np.einsum("g,gj->j", gaussians.pooling_weights, subtraction_errors)
    tolerances = class_variances * (noise / variances)
    tolerances += class_errors + (noise * zero_variance_mask + MIN_VARIANCE)
    separation = between_variances / variances
    return Standardization(scales, constant_mask, pooled_error + noise, tolerances, separation, deviations, noise)


def _estimate_rounding_variances(gaussians: GaussianParameters, scales: Array) -> tuple[Array, Array]:
    """Return the variance of the input's rounding error over `scales**2`: pooled (d,), and per class (G, d) or (d,)."""
    unit_error = 0.5 * gaussians.input_epsilon / scales
    errors = unit_error * gaussians.magnitudes
    if errors.max() < MIN_VARIANCE**0.5:
        return (errors**2,) * 2
    mean_magnitudes = np.abs(gaussians.means)
    if errors.max() > 0.1:  # if one distant class is the cause, the other classes still resolve the column
        nearest_class_errors = 1e4 * unit_error * (mean_magnitudes.min(axis=0) + scales)
        errors = np.where(errors > 0.1, np.minimum(errors, nearest_class_errors), errors)
    if gaussians.sample_size_scope is not SampleSizeScope.CLASS:
        return (errors**2,) * 2
    # The values of one class can be much smaller than the column's maximum.
    class_magnitudes = mean_magnitudes + np.sqrt(gaussians.sample_counts[:, None] * gaussians.covariances.variances)
    return errors**2, np.minimum(errors, unit_error * class_magnitudes) ** 2


def _compute_min_mean_spacing(gaussians: GaussianParameters) -> Array:
    """Return each column's minimum difference between adjacent class means of `gaussians`, of shape (d,).

    Differences below 1000 * `input_epsilon` relative to the mean are rounding error, and are ignored.
    """
    means = np.sort(gaussians.means, axis=0)
    differences = np.diff(means, axis=0)
    distinct_mask = differences > 1e3 * gaussians.input_epsilon * np.abs(means[1:]) + gaussians.mean_errors
    return np.min(differences, axis=0, initial=1e150, where=distinct_mask)
