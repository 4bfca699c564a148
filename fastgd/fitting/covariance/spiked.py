"""The spiked covariances of MQDF: the leading eigenvectors of each class, and one residual variance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.covariance.estimator import (
    CovarianceEstimate,
    CovarianceEstimator,
    compute_scatter_weights,
    map_classes,
)
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import LowRankScatter, compute_dense_principal_vectors, compute_principal_vectors
from fastgd.validation.memory import check_memory

_MIN_RESIDUAL_RATIO = 1e-10  # to the largest eigenvalue; the relative error of a distance is eps over this ratio
_TIE_TOLERANCE = 1e-9  # relative, between eigenvalues
_SAMPLES_PER_COMPONENT = 10


class _TruncatedSpectrum(NamedTuple):
    values: Array  # the leading eigenvalues, in descending order
    vectors: Array  # in rows, scaled by sqrt(`values`); fewer than `values` after a tie
    trace: float


@dataclass(frozen=True)
class SpikedCovariance(CovarianceEstimator):
    """The covariance estimator of the modified quadratic discriminant function."""

    component_count: int = 20
    residual_variance: float | None = None
    varying_feature_count: int = 1  # the number of columns that are not constant
    is_shared = False

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        class_count, d = moments.means.shape
        spectra = self._compute_spectra(moments, data, ddof)
        min_variance = _MIN_RESIDUAL_RATIO * max(spectrum.values.max(initial=0) for spectrum in spectra)
        variance = max(
            self.residual_variance or self._estimate_residual_variance(spectra, moments.weight_sums, min_variance),
            min_variance,
        )
        factors = []
        for values, vectors, _ in spectra:
            values = values[: len(vectors)]
            factors.append(vectors[values > variance] * np.sqrt(1 - variance / values[values > variance, None]))
        return CovarianceEstimate(
            Covariances(LowRankScatter.from_blocks(factors), np.ones(class_count), np.full((class_count, d), variance))
        )

    def _compute_spectra(self, moments: Moments, data: TrainingData | None, ddof: float) -> list[_TruncatedSpectrum]:
        """Return each class's leading eigenvalues, eigenvectors and trace, for at most `component_count` components.

        If `moments` is pooled, they are computed from the rows of `data`, without a (K, d, d) scatter array.
        """
        class_count, d = moments.means.shape
        weights = compute_scatter_weights(moments.weight_sums, ddof, shared=False)
        limits = self._compute_component_limits(moments.sample_counts)
        check_memory((class_count, min(int(limits.max()), d), d), "Eigenvectors", "Lower n_components.", 4)

        def truncate_spectrum(k: int, values: Array, vectors: Array) -> _TruncatedSpectrum:
            # If the limit splits a repeated eigenvalue, the choice of its vectors would depend on the column order.
            leading_values = values[: limits[k]]
            count = np.count_nonzero(leading_values > (1 + _TIE_TOLERANCE) * values[limits[k] :].max(initial=0))
            weight = weights[k]
            return _TruncatedSpectrum(weight * leading_values, np.sqrt(weight) * vectors[:count], weight * values.sum())

        def decompose_rows(k: int, X: Array, row_indices: Array) -> _TruncatedSpectrum:
            assert data is not None
            budget = max(d * d, ChunkBudget.L3_CACHE)
            chunks = [row_indices[chunk] for chunk in iterate_chunks(len(row_indices), d, budget)]
            blocks = (
                moments.compute_residuals(X[rows], k, None if data.weights is None else data.weights[rows])
                for rows in chunks
            )
            if len(chunks) == 1:
                return truncate_spectrum(k, *compute_principal_vectors(next(blocks)))
            matrix = sum((block.T @ block for block in blocks), np.zeros((d, d)))
            return truncate_spectrum(k, *compute_dense_principal_vectors(matrix))

        def decompose_scatter(k: int) -> _TruncatedSpectrum:
            if isinstance(scatter, LowRankScatter):
                return truncate_spectrum(k, *compute_principal_vectors(scatter.get_block(k)))
            return truncate_spectrum(k, *compute_dense_principal_vectors(scatter.to_matrices()[k]))

        if moments.pooled and data is not None:
            return list(map_classes(decompose_rows, data, parallel=True))
        scatter = RegularizedCovariance().pool_covariances(moments, ddof).scatter
        return linear_algebra.map_matrices(decompose_scatter, range(class_count), d)

    def _compute_component_limits(self, sample_counts: Array) -> Array:
        """Return the (K,) maximum component counts for classes with `sample_counts`, at most `component_count`.

        A class of n_k samples has n_k - 1 components. More components reduce the distance of any row, which would
        favor larger classes. So a larger class retains fewer than the smallest class, until it has
        `_SAMPLES_PER_COMPONENT` samples per component. A given `residual_variance` disables this reduction.
        """
        min_count = sample_counts.min()
        limits = np.maximum((min_count - 1) * min_count // sample_counts, sample_counts // _SAMPLES_PER_COMPONENT)
        return np.minimum(sample_counts - 1 if self.residual_variance else limits, self.component_count).astype(
            np.int64
        )

    def _estimate_residual_variance(
        self, spectra: list[_TruncatedSpectrum], weight_sums: Array, min_variance: float
    ) -> float:
        """Return the smaller of the mean eigenvalue of `spectra` and the median of their last retained eigenvalues.

        The mean is weighted by `weight_sums`. The median ignores eigenvalues of at most `min_variance`.
        """
        mean = (
            float(np.average([spectrum.trace for spectrum in spectra], weights=weight_sums))
            / self.varying_feature_count
        )
        last_values = [values[-1] for values, _, _ in spectra if len(values) and values[-1] > min_variance]
        return min(mean, float(np.median(last_values))) if last_values else mean
