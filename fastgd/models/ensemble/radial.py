"""Flexible discriminant analysis on Gaussian radial basis functions.

Kernel ridge regression of the class indicators on a few landmark rows (the Nystrom method) gives K - 1 discriminant
variates. One generalized eigendecomposition gives their leave-one-out values for every ridge, and those select the
ridge, the bandwidth, the column scales and the number of landmarks. A column's scale follows the mean squared gradient
of the fitted function, so irrelevant columns contribute little to the distances.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, helmert

from fastgd.arrays import Array
from fastgd.backends.tiles import map_tiles
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.models.ensemble.sample import VALIDATION_PREFIX_SIZE, Sample
from fastgd.scoring.radial import RadialProjection

_LANDMARK_COUNTS = (192, 512, 1024)
_MIN_GROWTH_GAIN = 0.02  # the decrease of the loss that justifies more landmarks, as a fraction of the loss
_NEGLIGIBLE_LOSS = 0.005
_TUNING_ENTRY_COUNT = 2000  # or an eighth of a large sample
_RIDGES = np.logspace(-3, 2, 11)
_JITTER = 1e-5  # added to the landmarks' kernel matrix, which is numerically singular at a wide bandwidth
_MAX_LEVERAGE = 1 - 1e-9
_SCALE_RANGE = 0.2, 9.0  # of the root mean squared distance between rows
_MIN_COLUMN_VARIANCE = 0.25  # that of a balanced indicator; a rare category is not scaled up
_MAX_RELEVANCE_STEPS = 4
_MIN_GAIN_PER_COLUMN = 0.25  # in deviance; the scales are fitted to the rows that evaluate them
_MIN_PRUNING_ENTRY_COUNT = 1000  # with fewer, the selection of columns would overfit
_MIN_PRUNING_COLUMN_COUNT = 12
_GRADIENT_ROW_COUNT = 500
_MAX_GRADIENT_VARIATE_COUNT = 6
_MAX_PARTIAL_SUM_COUNT = 4  # each is an (L, L) matrix; a fixed count keeps the sum independent of the thread count
_MIN_PARTIAL_SUM_ROW_COUNT = 1024
_MIN_UNCERTAINTY = 0.03  # so that every row can become a landmark


class RadialFit(NamedTuple):
    """A projection, its held-out variates for the first entries of the sample, and their relative squared error."""

    projection: RadialProjection
    variates: Array  # (m, K - 1)
    loss: float  # 1 for a constant prediction
    fitted_targets: Array  # (m, K - 1): `variates`, shifted to estimate the targets


class _RidgePath(NamedTuple):
    """The ridge regressions for all of `_RIDGES`, in the eigenvector basis of the centered kernel features."""

    feature_means: Array  # (L,)
    target_means: Array  # (r,)
    eigenvectors: Array  # (L, L)
    gains: Array  # (L, ridges): 1 / (eigenvalue + ridge)
    coefficients: Array  # (L, ridges, r)


def fit_radial_projection(B: Array, source_columns: Array, sample: Sample, seed: int) -> RadialFit:
    """Return the `RadialFit` to the rows `B` of `sample`. `source_columns` has the table column of each column."""
    rng = np.random.default_rng(seed)
    tuning = _Regression(B, sample.take_prefix(max(_TUNING_ENTRY_COUNT, len(sample) // 8)))
    candidates = _find_distinct_rows(B[:VALIDATION_PREFIX_SIZE], rng)
    landmark_indices = candidates[: _LANDMARK_COUNTS[0]]
    fit = tuning.tune_scales(B[landmark_indices], source_columns)

    regression = _Regression(B, sample)
    if len(regression.B) > len(tuning.B):
        fit = regression.fit_projection(fit.projection.scales, B[landmark_indices])
    min_gain = _MIN_GROWTH_GAIN * min(1, VALIDATION_PREFIX_SIZE / len(sample))  # a large table rewards small gains
    bandwidth_factors: tuple[float, ...] = (1.5,)  # more landmarks can support narrower functions
    for landmark_count in _LANDMARK_COUNTS[1:]:
        unused = np.setdiff1d(candidates, landmark_indices)
        if not (_NEGLIGIBLE_LOSS < fit.loss < 1 and unused.size):
            break
        # Rows of uncertain class are near a boundary, where the function needs the most resolution.
        uncertainties = regression.compute_uncertainties(fit)[unused]
        additions = unused[(rng.exponential(size=len(unused)) / uncertainties).argsort()]
        landmark_indices = np.append(landmark_indices, additions)[:landmark_count]
        larger_fit = regression.fit_projection(fit.projection.scales, B[landmark_indices])
        if fit.loss - larger_fit.loss < max(min_gain * fit.loss, _NEGLIGIBLE_LOSS):
            break
        fit = regression.tune_bandwidth(larger_fit, B[landmark_indices], bandwidth_factors)
        if fit is larger_fit:
            bandwidth_factors = ()
    return fit


class _Regression:
    """The regression of the class contrasts of `sample` on radial functions of the leading rows of `B`."""

    def __init__(self, B: Array, sample: Sample) -> None:
        self.B = B[: len(sample)]
        self._sample = sample
        self._weights = sample.compute_relative_weights()
        self._contrasts = helmert(len(sample.class_frequencies)).T  # (K, K - 1), orthonormal and orthogonal to 1
        self._variances = B[:_TUNING_ENTRY_COUNT].var(axis=0)
        self._scored_count = min(len(sample), VALIDATION_PREFIX_SIZE)

    def tune_scales(self, landmarks: Array, source_columns: Array) -> RadialFit:
        """Return the fit on the rows `landmarks`, with its bandwidth and then its column scales tuned."""
        column_variances = np.bincount(source_columns, self._variances)
        scales = 1 / np.sqrt(np.maximum(column_variances, _MIN_COLUMN_VARIANCE))[source_columns]
        fit = self.fit_projection(scales / self._compute_distance(scales), landmarks)
        fit = self.tune_bandwidth(fit, landmarks, (2.0, 0.5))
        min_loss_ratio = np.exp(_MIN_GAIN_PER_COLUMN * np.count_nonzero(column_variances) / len(self.B))
        for _ in range(_MAX_RELEVANCE_STEPS):
            # Half of an output's relevance is the mean for its column, which is a less noisy estimate.
            relevances = self._compute_squared_gradients(fit.projection)
            column_relevances = np.bincount(source_columns, relevances * self._variances) / column_variances.clip(1e-12)
            candidate = self._refit_scales(fit, (relevances + column_relevances[source_columns]) ** 0.25, landmarks)
            if candidate.loss * min_loss_ratio >= fit.loss:
                break
            fit = candidate
        return self._prune_columns(fit, landmarks) if len(self.B) >= _MIN_PRUNING_ENTRY_COUNT else fit

    def _prune_columns(self, fit: RadialFit, landmarks: Array) -> RadialFit:
        """Give the least relevant third of the columns a scale of zero, repeatedly while the loss does not increase."""
        while (column_count := np.count_nonzero(fit.projection.scales)) >= _MIN_PRUNING_COLUMN_COUNT:
            relevances = self._compute_squared_gradients(fit.projection) * self._variances
            threshold = np.sort(relevances)[-(2 * column_count // 3)]
            scales = fit.projection.scales * (relevances >= threshold)
            candidate = self._refit_scales(fit, scales, landmarks)
            if candidate.loss > fit.loss or np.count_nonzero(scales) == column_count:
                break
            fit = candidate
        return fit

    def _refit_scales(self, fit: RadialFit, scales: Array, landmarks: Array) -> RadialFit:
        """Return the fit with the relative column `scales`, at the bandwidth of `fit`."""
        factor = self._compute_distance(fit.projection.scales) / self._compute_distance(scales)
        return self.fit_projection(factor * scales, landmarks)

    def tune_bandwidth(self, initial: RadialFit, landmarks: Array, factors: tuple[float, ...]) -> RadialFit:
        """Multiply the scales of `initial` by powers of the first of `factors` that helps, while the loss decreases."""
        best = initial
        for factor in factors:
            while _SCALE_RANGE[0] < factor * self._compute_distance(best.projection.scales) < _SCALE_RANGE[1]:
                candidate = self.fit_projection(factor * best.projection.scales, landmarks)
                if candidate.loss >= best.loss:
                    break
                best = candidate
            if best is not initial:
                break
        return best

    def fit_projection(self, scales: Array, landmarks: Array) -> RadialFit:
        """Return the fit with `scales` on the unscaled `landmarks`, at the ridge with the lowest held-out loss."""
        projection = RadialProjection(scales, landmarks * scales, np.empty((len(landmarks), 0)))
        targets = self._contrasts[self._sample.codes[: self._scored_count]]
        weights = self._weights[: self._scored_count]
        fold_sums = self._sum_products_by_fold(projection)
        penalty = _compute_kernel(projection, landmarks) + _JITTER * np.eye(len(landmarks))
        path = _solve_ridge_path(functools.reduce(np.add, fold_sums.values()), penalty)

        predictions = self._predict_leave_one_out(projection, path)
        for fold in fold_sums.keys() - {-1}:
            training_sums = functools.reduce(np.add, (sums for index, sums in fold_sums.items() if index != fold))
            is_held_out = self._sample.folds[: self._scored_count] == fold
            features = _compute_kernel(projection, self.B[: self._scored_count][is_held_out])
            predictions[is_held_out] = _predict_ridge_path(_solve_ridge_path(training_sums, penalty), features)[0]

        losses = weights @ ((predictions + path.target_means - targets[:, None]) ** 2).sum(axis=2)
        ridge_index = losses.argmin()
        coefficients = path.eigenvectors @ path.coefficients[:, ridge_index]
        return RadialFit(
            RadialProjection(scales, projection.landmarks, coefficients),
            predictions[:, ridge_index] + path.feature_means @ coefficients,
            losses[ridge_index] / (weights @ ((targets - path.target_means) ** 2).sum(axis=1)),
            predictions[:, ridge_index] + path.target_means,
        )

    def compute_uncertainties(self, fit: RadialFit) -> Array:
        """Return one minus the largest estimated class probability of each scored entry, within a positive range."""
        probabilities = fit.fitted_targets @ self._contrasts.T + 1 / len(self._contrasts)
        return np.clip(1 - probabilities.max(axis=1), _MIN_UNCERTAINTY, 0.5)

    def _sum_products_by_fold(self, projection: RadialProjection) -> dict[int, Array]:
        """Return the weighted Gram matrix of (1, features, targets) for each fold. Without groups, -1 has all rows."""
        sample = self._sample
        has_folds = sample.groups is not None and np.ptp(sample.folds) > 0
        folds = sample.folds if has_folds else np.full(len(sample), -1)

        def sum_products(indices: Array) -> Array:
            total = np.zeros((len(projection.landmarks) + len(self._contrasts),) * 2)
            for span in iterate_chunks(len(indices), len(projection.landmarks), ChunkBudget.L3_CACHE):
                features = _compute_kernel(projection, self.B[indices[span]])
                rows = np.column_stack([np.ones(len(features)), features, self._contrasts[sample.codes[indices[span]]]])
                rows *= np.sqrt(self._weights[indices[span], None])
                total += rows.T @ rows
            return total

        sums = {}
        for fold in np.unique(folds).tolist():
            indices = np.flatnonzero(folds == fold)
            parts = np.array_split(indices, min(_MAX_PARTIAL_SUM_COUNT, -(-len(indices) // _MIN_PARTIAL_SUM_ROW_COUNT)))
            sums[fold] = functools.reduce(np.add, map_tiles(sum_products, parts))
        return sums

    def _predict_leave_one_out(self, projection: RadialProjection, path: _RidgePath) -> Array:
        """Return the centered leave-one-out predictions of the scored entries, of shape (m, ridges, r).

        Each is centered on the mean of the other targets. Otherwise a constant model would reveal the held-out label.
        """

        def predict_span(span: slice) -> Array:
            predictions, leverages = _predict_ridge_path(path, _compute_kernel(projection, self.B[span]))
            weights = self._weights[span, None, None]
            intercept_leverages = np.minimum(weights / len(self.B), _MAX_LEVERAGE)
            leverages = np.minimum(weights * leverages[:, :, None] + intercept_leverages, _MAX_LEVERAGE)
            targets = (self._contrasts[self._sample.codes[span]] - path.target_means)[:, None]
            other_target_means = -intercept_leverages * targets / (1 - intercept_leverages)
            return np.asarray((predictions - leverages * targets) / (1 - leverages) - other_target_means)

        spans = iterate_chunks(self._scored_count, len(projection.landmarks), ChunkBudget.L2_CACHE * 2)
        return np.concatenate(map_tiles(predict_span, spans))

    def _compute_squared_gradients(self, projection: RadialProjection) -> Array:
        """Return the mean squared gradient of the leading variates, for each column of `B`, up to a common factor."""
        rows = self.B[:_GRADIENT_ROW_COUNT]
        features = _compute_kernel(projection, rows)
        variates = features @ projection.coefficients
        axes = np.linalg.svd(variates - variates.mean(axis=0), full_matrices=False).Vh[:_MAX_GRADIENT_VARIATE_COUNT]
        total = np.full(rows.shape[1], 1e-100)
        for coefficients in axes @ projection.coefficients.T:
            terms = features * coefficients
            gradients = terms @ projection.landmarks - terms.sum(axis=1, keepdims=True) * rows * projection.scales
            total += ((gradients * projection.scales) ** 2).mean(axis=0)
        return total

    def _compute_distance(self, scales: Array) -> float:
        """Return the root mean squared distance between two rows under `scales`."""
        return float(np.sqrt(2 * self._variances @ scales**2)) or 1.0


def _compute_kernel(projection: RadialProjection, B: Array) -> Array:
    """Return the (m, L) radial functions of `projection` at the rows `B`."""
    points = B * projection.scales
    landmarks = projection.landmarks
    left = np.column_stack([points, (points**2).sum(axis=1), np.ones(len(points))])
    right = np.column_stack([2 * landmarks, np.full(len(landmarks), -1.0), -(landmarks**2).sum(axis=1)])
    exponents = left @ right.T
    return np.asarray(np.exp(exponents.clip(-100, 0, out=exponents), out=exponents))  # subnormal products are slow


def _solve_ridge_path(products: Array, penalty: Array) -> _RidgePath:
    """Return the path for the Gram matrix `products` of (1, features, targets), and the (L, L) `penalty` matrix."""
    landmark_count = len(penalty)
    means = products[0, 1:] / products[0, 0]
    scatter = products[1 : landmark_count + 1, 1:] - np.outer(products[0, 1 : landmark_count + 1], means)
    eigenvalues, eigenvectors = eigh(scatter[:, :landmark_count], penalty, driver="gvd", check_finite=False)
    gains = 1 / (eigenvalues.clip(0)[:, None] + _RIDGES)
    coefficients = gains[:, :, None] * (eigenvectors.T @ scatter[:, landmark_count:])[:, None]
    return _RidgePath(means[:landmark_count], means[landmark_count:], eigenvectors, gains, coefficients)


def _predict_ridge_path(path: _RidgePath, features: Array) -> tuple[Array, Array]:
    """Return the (m, ridges, r) centered predictions for `features`, and their (m, ridges) leverages at weight 1."""
    coordinates = (features - path.feature_means) @ path.eigenvectors
    return np.tensordot(coordinates, path.coefficients, 1), coordinates**2 @ path.gains


def _find_distinct_rows(B: Array, rng: np.random.Generator) -> Array:
    """Return the ascending index of the first occurrence of each distinct row of `B`."""
    keys = (B * rng.standard_normal(B.shape[1])).sum(axis=1)
    return np.sort(np.unique(keys.round(10), return_index=True)[1])
