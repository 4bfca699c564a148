"""Robust fits by the reweighted minimum covariance determinant (MCD; Rousseeuw and Van Driessen 1999).

The raw estimate is the subset of about half the rows whose covariance has the minimum determinant. The search starts
from a few deterministic robust estimates (after Hubert, Rousseeuw and Verdonck 2012), instead of hundreds of random
ones. Reweighting then adds every row that is within a quantile of that subset's Gaussian.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.nodata import find_nodata_rows
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.null_distributions import build_null_distribution
from fastgd.models.gaussian.order_statistics import (
    compute_medians_and_scales,
    compute_nonzero_quantile,
    compute_quantile,
    draw_systematic_sample,
)
from fastgd.models.gaussian.point_masses import PointMasses
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.labels import compute_sample_counts, split_by_class
from fastgd.validation.rows import check_finite, to_rows

_INLIER_FRACTION = 0.975  # of Gaussian rows, after reweighting
_MIN_SAMPLE_COUNT = 5  # a smaller class has no reliable majority
_MIN_SUBSAMPLE_SIZE = 1000  # the initial estimates are compared on a subsample
_SUBSAMPLE_ROWS_PER_FEATURE = 20
_TRIAL_ITERATION_COUNT = 3
_MAX_ITERATION_COUNT = 50
_CONVERGENCE_TOLERANCE = 1e-3  # for the decrease of the log determinant, or the fraction of reassigned rows
_SKEWNESS_ITERATION_COUNT = 15
# These three are in median absolute deviations, of which a standard deviation is 1.5.
_PROJECTION_CUTOFF = 4.5
_WINSORIZING_LIMIT = 15
_MAX_STANDARDIZED_VALUE = 1e30  # its square does not overflow float64


@limit_blas_threads
def find_robust_support(data: TrainingData) -> Array:
    """Return the (n,) mask of the rows of `data` that are reweighted-MCD inliers of their class."""
    support = np.zeros(len(data.codes), bool)
    is_nodata = find_nodata_rows(data.table, data.weights)
    for indices in split_by_class(data.codes, len(data.classes), data.weights):
        if indices.size:
            X = data.table.take_rows(indices).read(0, len(indices)).astype(np.float64, order="C", copy=False)
            if not np.isfinite(X).all():
                with name_error_columns(data.table.names):
                    check_finite(X)
            weights = None if data.weights is None else data.weights[indices]
            if weights is not None:  # they must sum to the number of samples
                weights = weights * (compute_sample_counts(weights).sum() / weights.sum())
            support[indices] = _find_class_support(X, weights, None if is_nodata is None else is_nodata[indices])
    return support


def compute_scatter_factor(moments: Moments) -> float:
    """Return the factor that corrects the scatter of the inlier `moments` for truncation at `_INLIER_FRACTION`."""
    return _compute_consistency_factor(_INLIER_FRACTION, int(moments.scatter.compute_diagonals().any(axis=0).sum()))


def apply_consistency_factor(moments: Moments) -> tuple[Moments, float]:
    """Return the inliers' `moments` with the scatter multiplied by the consistency factor, and that factor."""
    factor = compute_scatter_factor(moments)
    return replace(moments, parts=(moments.scatter.scale_weights(factor),)), factor


def _compute_consistency_factor(fraction: float, dimension: int) -> float:
    """Return the ratio of a Gaussian's covariance to that of the `fraction` of its rows nearest to the mean."""
    from scipy.special import chdtr, chdtri

    if not dimension or fraction >= 1:
        return 1.0
    return float(fraction / chdtr(dimension + 2, chdtri(dimension, 1 - fraction)))


class _SubsetFit(NamedTuple):
    """The `moments` and Gaussian `model` of a row subset, and the (n,) squared `distances` of all rows under it."""

    moments: Moments
    model: GaussianModel
    distances: Array

    @property
    def log_determinant(self) -> float:
        return float(self.model.factors.log_determinants[0])


class _StandardizedRows(NamedTuple):
    X: Array  # standardized by `_standardize_rows`
    weights: Array | None
    is_excluded: Array  # from every raw subset
    point_masses: PointMasses

    @property
    def weight_sum(self) -> float:
        return len(self.X) if self.weights is None else float(self.weights.sum())

    @property
    def subset_fraction(self) -> float:
        """The MCD subset size (n + d + 1) // 2 as a fraction of n, capped at 0.75 so that wide data excludes rows."""
        return min((self.weight_sum + self.X.shape[1] + 1) // 2 / self.weight_sum, 0.75)

    def fit_subset(self, mask: Array) -> _SubsetFit:
        """Fit one Gaussian to the rows in `mask`."""
        weights = mask.astype(np.float64) if self.weights is None else mask * self.weights
        moments = Moments.from_table(to_rows(self.X), np.zeros(len(mask), np.int32), weights, 1, pooled=False)
        moments = self.point_masses.add_variances(moments)
        model = build_gaussian_model(moments, np.zeros(1, np.int64), ModelConfig())
        return _SubsetFit(moments, model, dispatch.compute_float64_outputs(model.nearest, self.X))

    def run_concentration_steps(self, distances: Array, max_iterations: int) -> _SubsetFit:
        """Refit repeatedly to the subset with the smallest `distances`. No step increases the determinant."""
        previous_log_determinant = np.inf
        for _ in range(max_iterations):
            eligible_distances = np.where(self.is_excluded, np.inf, distances)
            cutoff = compute_quantile(eligible_distances, self.weights, self.subset_fraction)
            fit = self.fit_subset((distances <= cutoff * (1 + 1e-9)) & ~self.is_excluded)
            if previous_log_determinant - fit.log_determinant < _CONVERGENCE_TOLERANCE:
                break
            distances = fit.distances
            previous_log_determinant = fit.log_determinant
        return fit

    def reweight_subset(self, fit: _SubsetFit) -> Array:
        """Return the (n,) inlier mask from the raw MCD `fit`. Reweighting iterates, because a small subset overfits."""
        fraction = fit.moments.weight_sums[0] / self.weight_sum
        support = np.zeros(len(self.X), bool)
        for _ in range(_MAX_ITERATION_COUNT):
            distribution = build_null_distribution(
                fit.model, fit.moments, RegularizedCovariance(), float(fit.moments.weight_sums[0])
            )
            factor = _compute_consistency_factor(fraction, fit.model.factors.direction_count)
            previous_support = support
            support = fit.distances <= distribution.compute_upper_quantiles(1 - _INLIER_FRACTION) * factor
            support |= fit.distances <= compute_quantile(fit.distances, self.weights, 0.5)
            if np.average(support != previous_support, weights=self.weights) <= _CONVERGENCE_TOLERANCE:
                break
            fraction = _INLIER_FRACTION
            point_masses = self.point_masses.update_steps(self.X, self.weights, support)
            fit = self._replace(point_masses=point_masses).fit_subset(support)
        return support


def _find_class_support(X: Array, weights: Array | None, is_nodata: Array | None) -> Array:
    """Return the (n,) inlier mask for `X`, the rows of one class. `X` is standardized in place."""
    n, d = X.shape
    if (n if weights is None else weights.sum()) < _MIN_SAMPLE_COUNT:
        return np.ones(n, bool)
    rows = _standardize_rows(X, weights, is_nodata)
    indices: Array | slice = slice(None)
    sample_weights = weights
    sample_size = max(_MIN_SUBSAMPLE_SIZE, _SUBSAMPLE_ROWS_PER_FEATURE * d)
    if rows.weight_sum > 2 * sample_size:
        indices, sample_weights = draw_systematic_sample(X, weights, sample_size)
    sample = _StandardizedRows(X[indices], sample_weights, rows.is_excluded[indices], rows.point_masses)
    if sample.weight_sum > 2 * d:
        rows = rows._replace(is_excluded=_find_projection_outliers(sample, X))
        sample = sample._replace(is_excluded=rows.is_excluded[indices])
    initial_distances = _iterate_initial_distances(sample)
    fits = [sample.run_concentration_steps(distances, _TRIAL_ITERATION_COUNT) for distances in initial_distances]
    best_fit = min(fits, key=lambda fit: round(fit.log_determinant, 9))
    raw_fit = rows.run_concentration_steps(
        dispatch.compute_float64_outputs(best_fit.model.nearest, X), _MAX_ITERATION_COUNT
    )
    return rows.reweight_subset(raw_fit)


def _standardize_rows(X: Array, weights: Array | None, is_nodata: Array | None) -> _StandardizedRows:
    """Center `X` in place on its medians, and divide by the larger of the MAD and the point-mass step per column."""
    # A sentinel in a column that is otherwise constant must not count as its second category.
    valid = slice(None) if is_nodata is None or is_nodata.all() else ~is_nodata
    with np.errstate(over="ignore"):
        X -= compute_quantile(X, weights, 0.5)
        point_masses = PointMasses.from_rows(X[valid], None if weights is None else weights[valid])
        columns, steps = point_masses
        scales = compute_quantile(np.abs(X), weights, 0.5)
        scales[columns] = np.maximum(scales[columns], steps)
        for j in np.flatnonzero(scales == 0):
            scales[j] = compute_nonzero_quantile(np.abs(X[:, j]), weights, 0.5) or 1
        X /= scales
    X.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=X)
    return _StandardizedRows(X, weights, np.zeros(len(X), bool), point_masses._replace(steps=steps / scales[columns]))


def _find_projection_outliers(sample: _StandardizedRows, X: Array) -> Array:
    """Return the mask of the outliers of X along the most skewed direction of `sample` (after Pena and Prieto 2001).

    A cluster can be masked in a direction of low variance, and a tight one lowers the determinant of a subset.
    """
    fractions = (np.ones(len(sample.X)) if sample.weights is None else sample.weights) / sample.weight_sum
    centered = np.clip(sample.X, -_WINSORIZING_LIMIT, _WINSORIZING_LIMIT)
    centered -= fractions @ centered
    eigenvalues, axes = np.linalg.eigh(centered.T * fractions @ centered)
    whitener = axes[:, eigenvalues > 1e-10] / np.sqrt(eigenvalues[eigenvalues > 1e-10])
    whitened = centered @ whitener
    squares = np.einsum("ij,ij->i", whitened, whitened)
    for _ in range(_SKEWNESS_ITERATION_COUNT):
        direction = (fractions * squares) @ whitened
        direction /= np.linalg.norm(direction) or 1
        squares = np.square(whitened @ direction)
    direction = whitener @ direction
    projections = sample.X @ direction
    median, scale = compute_medians_and_scales(projections[:, None], sample.weights)
    min_cutoff = compute_quantile(np.abs(projections - median), sample.weights, min(sample.subset_fraction + 0.05, 1))
    return np.asarray(np.abs(X @ direction - median) > max(_PROJECTION_CUTOFF * scale[0], min_cutoff * (1 + 1e-9)))


def _iterate_initial_distances(rows: _StandardizedRows) -> Iterator[Array]:
    """Yield three initial (n,) squared distances of `rows.X` for the MCD search, or only the first if n <= 2 d.

    They are the squared norms, and robust distances in the eigenbases of the tanh and spatial sign covariances.
    """
    X = rows.X
    weights = rows.weights
    squared_norms = np.einsum("ij,ij->i", X, X)
    yield squared_norms
    if rows.weight_sum > 2 * X.shape[1]:
        for bounded in (np.tanh(X), X / np.sqrt(np.where(squared_norms > 0, squared_norms, 1))[:, None]):
            axes = np.linalg.eigh((bounded.T if weights is None else bounded.T * weights) @ bounded)[1]
            # The lower median depends on each axis's sign, which LAPACK derives from the column order.
            axes *= np.copysign(1, np.average((bounded @ axes) ** 3, axis=0, weights=weights))
            scores = X @ axes
            medians, scales = compute_medians_and_scales(scores, weights)
            yield np.square((scores - medians) / np.maximum(scales, 1e-6)).sum(axis=1)
