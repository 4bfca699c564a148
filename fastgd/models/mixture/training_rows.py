"""The E step of a Gaussian mixture, which returns moments and never holds the responsibilities of all rows."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.expectation import (
    ComponentDistances,
    DistanceKind,
    ExpectedSums,
    SumKind,
    TiledRows,
    compute_expected_sums,
)
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.moments.scatter import check_covariance_memory
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType, MixtureParameters
from fastgd.validation.dtypes import FLOAT32, FLOAT64, KERNEL_DTYPES

# Smaller responsibilities are omitted, relative to a row's largest.
_MIN_RESPONSIBILITY = 1e-9
_MIN_FLOAT32_RESPONSIBILITY = 1e-6
_MIN_VANISHING_RESPONSIBILITY = 1e-25  # in a step in which a component loses nearly all its weight
_VANISHING_WEIGHT = 100  # times the minimum responsibility: a mixing weight to which the omitted ones can matter
_MIN_FLOAT32_WORK = 400_000  # with less, the precision check takes longer than float32 saves
# The distance of the means from the center, in conditional standard deviations: the largest, and the root mean square.
_MAX_FLOAT32_DISTANCE = 5e4
_MAX_TYPICAL_FLOAT32_DISTANCE = 1e3
_MAX_CANCELLATION = {FLOAT32: 1e3, FLOAT64: 1e8}  # the ratio of a sum of squares to a variance derived from it
_MIN_SORTED_WORK = 1 << 17
_SORTING_STEPS = (1, 16, 256)  # the first is skipped after a clustering, which has sorted the rows
_MIN_REDUCED_WORK = 1 << 22  # multiply-adds that a QR decomposition must save


class MixtureRows:
    """The rows `X` (n, d) with `weights` (n,), prepared for repeated E steps.

    With `segment_starts` (S + 1,), each segment of the rows belongs to its own range of the components. Methods then
    take the first component of each segment, `component_starts` (S + 1,).
    """

    def __init__(self, X: Array, weights: Array | None, segment_starts: Array | None = None) -> None:
        self.X = X if X.dtype in KERNEL_DTYPES and X.flags.aligned else X.astype(FLOAT64)
        self.weights = weights
        self.tiled = TiledRows(self.X, weights, segment_starts)
        self.weight_sum = self.tiled.weight_sum
        self._segment_count = len(self.tiled.lane_starts) - 1
        self._allows_float32 = True  # until parameters need more precision
        self._step_count = 0

    def compute_moments(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None = None
    ) -> ComponentMoments:
        """Run the E step for `parameters`, in float64 or else in the float32 of the rows if that is accurate."""
        if self.X.dtype == FLOAT32 and (moments := self._run_float32_step(parameters, component_starts)):
            return moments
        self.tiled.select_dtype(FLOAT64)
        moments = self._run_checked_step(parameters, component_starts, _MIN_RESPONSIBILITY)
        if not math.isfinite(moments.log_likelihood):
            raise ValueError(
                "X has rows so far from every component that their squared distances overflow float64. If these values "
                "are no-data markers, drop those rows. Otherwise, rescale X or increase reg_covar."
            )
        return moments

    def approximate_moments(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None = None
    ) -> ComponentMoments | None:
        """Run the E step in float32, or return None unless that is accurate and faster than `compute_moments`."""
        return None if self.X.dtype == FLOAT32 else self._run_float32_step(parameters, component_starts)

    def select_clustering_dtype(self, component_count: int) -> np.dtype:
        """Return the faster dtype for k-means with `component_count` centers."""
        return FLOAT32 if self._estimate_work(component_count) >= _MIN_FLOAT32_WORK else FLOAT64

    def sort_by_center(
        self, centers: Array, covariance_type: MixtureCovarianceType, component_starts: Sequence[int] | None = None
    ) -> None:
        """Sort the rows by the nearest of `centers` (K, d), if that makes E steps for `covariance_type` faster."""
        if self._is_sort_faster(len(centers), covariance_type):
            distances = ComponentDistances.from_centers(centers)
            compute_expected_sums(self.tiled, distances, 0.0, SumKind.WEIGHTS, component_starts)
            self.tiled.sort_by_label()

    def compute_cluster_moments(
        self, centers: Array, covariance_type: MixtureCovarianceType, component_starts: Sequence[int] | None = None
    ) -> ComponentMoments:
        """Return the moments for `covariance_type` if each row belongs to the nearest of `centers` (K, d).

        Their log likelihood is -1/2 times the weighted sum of the squared distances. This starts a new fit.
        """
        self._allows_float32 = True
        self._step_count = _SORTING_STEPS[0] + 1
        distances = ComponentDistances.from_centers(centers)
        return self._accumulate_moments(distances, 0.0, covariance_type, component_starts)

    @functools.cached_property
    def total_moments(self) -> tuple[Array, Array]:
        """The (d,) mean and the (d, d) scatter of all rows."""
        n, d = self.X.shape
        check_covariance_memory(1, d)
        weights = np.ones(n) if self.weights is None else self.weights
        sums = linear_algebra.compute_indexed_sums(self.X, None, np.zeros(n, np.int32), weights, 1, 1)
        return sums.reference_points[0] + sums.mean_offsets[0], sums.scatter[0]

    def _estimate_work(self, component_count: int, covariance_type: MixtureCovarianceType = "diag") -> int:
        """Return the approximate number of multiply-adds in an E step that abandons no component."""
        d = self.X.shape[1]
        work_per_pair = 8 + d + (d * d // 2 if covariance_type == "full" else 0)
        return self.tiled.row_count * component_count * work_per_pair // self._segment_count

    def _is_sort_faster(self, component_count: int, covariance_type: MixtureCovarianceType) -> bool:
        """Return whether sorting the rows by component is likely to save more time than it takes."""
        min_count = 2 if covariance_type != "tied" and self.X.shape[1] >= 8 else 4
        has_enough_work = self._estimate_work(component_count, covariance_type) >= _MIN_SORTED_WORK
        return has_enough_work and component_count >= min_count * self._segment_count

    def _run_float32_step(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None
    ) -> ComponentMoments | None:
        """Run the E step in float32, or return None if that is too inaccurate or saves no time."""
        if self._estimate_work(len(parameters.means), parameters.covariance_type) < _MIN_FLOAT32_WORK:
            return None
        if self._allows_float32 and _is_float32_accurate(parameters, self.tiled.center):
            self.tiled.select_dtype(FLOAT32)
            moments = self._run_checked_step(parameters, component_starts, _MIN_FLOAT32_RESPONSIBILITY)
            if math.isfinite(moments.log_likelihood):
                return moments
        self._allows_float32 = False
        return None

    def _run_checked_step(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None, min_responsibility: float
    ) -> ComponentMoments:
        """Run the E step with `min_responsibility`, or with a smaller one if a component would then lose its weight."""
        is_sort_due = self._step_count in _SORTING_STEPS
        if is_sort_due and self._is_sort_faster(len(parameters.means), parameters.covariance_type):
            self.tiled.sort_by_label()
        self._step_count += 1
        moments = self._run_step(parameters, component_starts, min_responsibility)
        min_weight = _VANISHING_WEIGHT * min_responsibility
        if moments.weight_sums.item(moments.weight_sums.argmin()) < min_weight * self.weight_sum:
            expected_sums = self.weight_sum / self._segment_count * parameters.weights * (parameters.weights > 1e-12)
            if (moments.weight_sums < min_weight * expected_sums).any():
                return self._run_step(parameters, component_starts, _MIN_VANISHING_RESPONSIBILITY)
        return moments

    def _run_step(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None, min_responsibility: float
    ) -> ComponentMoments:
        covariance_type = parameters.covariance_type
        means = parameters.means
        d = means.shape[1]
        constant = self.weight_sum * d * math.log(2 * math.pi)
        fields = means, parameters.weights, parameters.log_determinants
        if covariance_type in ("diag", "spherical"):
            kind = DistanceKind.SCALED if covariance_type == "diag" else DistanceKind.SPHERICAL
            distances = ComponentDistances(kind, *fields, parameters.covariances.reshape(len(means), -1))
        else:
            variances = parameters.covariances.reshape(-1, d, d).diagonal(0, 1, 2)
            whiteners = parameters.precisions_cholesky.mT.reshape(-1, d, d)
            distances = ComponentDistances(DistanceKind.WHITENED, *fields, variances, whiteners)
            if covariance_type == "tied" and self._can_share_projection(whiteners[0], len(means)):
                projection, residual_sum = self._reduce_projection(whiteners[0], means)
                distances = ComponentDistances(DistanceKind.PROJECTED, *fields, variances, projection)
                constant += residual_sum
        margin = -2 * math.log(min_responsibility)
        return self._accumulate_moments(distances, margin, covariance_type, component_starts, -0.5 * constant)

    def _is_small(self, component_count: int) -> bool:
        """Return whether a tied covariance is faster as `component_count` full ones, which have less overhead."""
        return self._estimate_work(component_count, "full") < _MIN_FLOAT32_WORK

    def _can_share_projection(self, whitener: Array, component_count: int) -> bool:
        """Return whether it is accurate and faster to apply the tied `whitener` before subtracting the means."""
        if self._is_small(component_count):
            return False
        whitened_scatter = np.vdot(whitener * self.total_moments[1].diagonal(), whitener)
        return bool(whitened_scatter < _MAX_CANCELLATION[FLOAT64] * self.weight_sum)

    def _reduce_projection(self, whitener: Array, means: Array) -> tuple[Array, float]:
        """Return `whitener` (d, d), restricted to the span of `means` if that is faster.

        The second result is the weighted sum of the rows' squared distances from that span.
        """
        count, d = means.shape
        if 2 * (count + 2) > d or len(self.X) * d * (d // 2 - count) < _MIN_REDUCED_WORK:
            return whitener, 0.0
        total_mean, total_scatter = self.total_moments
        basis = np.linalg.qr(whitener @ (means - total_mean).T)[0]
        projection = basis.T @ whitener
        complement = whitener - basis @ projection
        return projection, float(np.vdot(complement @ total_scatter, complement))

    def _accumulate_moments(
        self,
        distances: ComponentDistances,
        margin: float,
        covariance_type: MixtureCovarianceType,
        component_starts: Sequence[int] | None,
        log_likelihood_offset: float = 0.0,
    ) -> ComponentMoments:
        def compute_sums(sum_kind: SumKind) -> ExpectedSums:
            if sum_kind == SumKind.PRODUCTS:
                check_covariance_memory(*distances.means.shape)
            return compute_expected_sums(self.tiled, distances, margin, sum_kind, component_starts)

        scatter = None
        if covariance_type in ("diag", "spherical"):
            sums = compute_sums(SumKind.SQUARES)
            scatter = sums.scatter[:, 0] if covariance_type == "diag" else sums.scatter.sum(axis=(1, 2))
        elif covariance_type == "tied" and not self._is_small(len(distances.means)):
            # The scatter within the components is the total minus that between them, unless too many digits cancel.
            sums = compute_sums(SumKind.RESIDUALS)
            total_mean, total_scatter = self.total_moments
            vectors = (sums.means - total_mean) * np.sqrt(sums.weight_sums)[:, None]
            scatter = total_scatter - vectors.T @ vectors
            if np.count_nonzero(total_scatter.diagonal() > _MAX_CANCELLATION[self.tiled.dtype] * scatter.diagonal()):
                scatter = None
        if scatter is None:
            sums = compute_sums(SumKind.PRODUCTS)
            scatter = sums.scatter if covariance_type == "full" else sums.scatter.sum(axis=0)
        log_likelihood = float(sums.log_likelihood + log_likelihood_offset)
        return ComponentMoments(covariance_type, sums.weight_sums, sums.means, scatter, log_likelihood)


def _is_float32_accurate(parameters: MixtureParameters, center: Array) -> bool:
    """Return whether float32 resolves the components of `parameters`, for rows that are centered on `center`."""
    factors = parameters.precisions_cholesky
    weights = parameters.weights / parameters.weights.sum()  # they sum to 1 in each segment
    squared_offsets = np.square(parameters.means - center)
    if parameters.covariance_type in ("diag", "spherical"):
        precisions = np.square(factors).reshape(len(factors), -1)
    else:
        precisions = np.einsum("...ij,...ij->...i", factors, factors)
        variances = parameters.covariances.diagonal(0, -2, -1)
        if parameters.covariance_type == "tied":  # its scatter is a difference from the total
            variances = variances + weights @ squared_offsets / 4
        if (precisions * variances).max() > _MAX_CANCELLATION[FLOAT32]:
            return False
    squared_distances = precisions * squared_offsets
    return bool(
        precisions.max() < 1e30
        and squared_distances.max() < _MAX_FLOAT32_DISTANCE**2
        and (weights @ squared_distances).max() < _MAX_TYPICAL_FLOAT32_DISTANCE**2
    )


class _RowBlock(MixtureRows):
    """A block of the rows. It cannot detect that a component vanishes, so it keeps smaller responsibilities."""

    def _run_checked_step(
        self, parameters: MixtureParameters, component_starts: Sequence[int] | None, min_responsibility: float
    ) -> ComponentMoments:
        return self._run_step(parameters, component_starts, min_responsibility**2)


def compute_block_moments(X: Array, weights: Array | None, parameters: MixtureParameters) -> ComponentMoments:
    """Run the E step for `parameters` on `X` (n, d) with `weights` (n,), copying only one chunk of rows at a time."""
    budget = max(2 * ChunkBudget.HOST_MEMORY, 4 * parameters.covariances.size)
    parts = (
        _RowBlock(X[span], None if weights is None else weights[span]).compute_moments(parameters)
        for span in iterate_chunks(len(X), X.shape[1], budget)
        if weights is None or weights[span].any()
    )
    scatter = np.zeros(parameters.covariances.shape)
    empty = ComponentMoments(
        parameters.covariance_type, np.zeros(len(parameters.means)), parameters.means, scatter, 0.0
    )
    return functools.reduce(operator.add, parts, next(parts, empty))
