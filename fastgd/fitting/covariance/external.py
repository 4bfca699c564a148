"""User-supplied covariances: the output of a `covariance_estimator`, and known parameters."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.fitting.covariance.estimator import (
    CovarianceEstimate,
    CovarianceEstimator,
    SampleSizeScope,
    apply_ridge,
    compute_scatter_weights,
    map_classes,
)
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DenseScatter, allocate_zero_stack
from fastgd.validation.dtypes import FLOAT64, get_machine_epsilon

_MIN_TOLERANCE = 1e-8  # for the asymmetry and the negative eigenvalues of a correlation matrix


@dataclass(frozen=True)
class ExternalCovariance(CovarianceEstimator):
    """The `covariance_` and `location_` of a scikit-learn covariance estimator, fitted to each class separately."""

    estimator: Any = None
    is_shared: bool = False
    ridge: float = 0.0

    @property
    def adds_ridge(self) -> bool:
        return self.ridge > 0

    @property
    def sample_size_scope(self) -> SampleSizeScope:
        return SampleSizeScope.GIVEN

    def estimate_covariances(self, moments: Moments, data: TrainingData | None, ddof: float) -> CovarianceEstimate:
        assert data is not None
        if data.weights is not None and (fractional_weights := data.weights[data.weights % 1 > 0]).size:
            raise ValueError(
                "covariance_estimator does not accept weights, so sample_weight must contain integers. "
                f"Got {fractional_weights[0]:g}."
            )
        d = moments.feature_count
        weights = compute_scatter_weights(moments.weight_sums, ddof, self.is_shared)
        means = moments.means.copy()
        scatter = allocate_zero_stack(len(weights), d)
        estimator = self.estimator

        def fit_class(k: int, X: Array, row_indices: Array) -> None:
            if data.weights is not None:
                row_indices = row_indices.repeat(data.weights[row_indices].astype(np.int64))
            if len(row_indices) == 1:
                return
            estimator.fit(X[row_indices].astype(np.float64))
            if not hasattr(estimator, "covariance_"):
                raise ValueError(f"covariance_estimator={type(estimator).__name__} has no covariance_ attribute.")
            (covariance,) = _check_covariances(np.atleast_2d(estimator.covariance_), 1, d)
            scatter[k % len(scatter)] += len(row_indices) * covariance
            if hasattr(estimator, "location_") and not getattr(estimator, "assume_centered", False):
                varying_mask = np.ptp(X[row_indices], axis=0) > 0  # `moments.means` is exact in a constant column
                means[k, varying_mask] = _check_finite_array(estimator.location_, "location_").reshape(d)[varying_mask]

        list(map_classes(fit_class, data, parallel=False))
        return CovarianceEstimate(apply_ridge(Covariances(DenseScatter(scatter), weights), self.ridge), means)


def check_known_parameters(means: Data, covariances: Data) -> GaussianParameters:
    """Validate `means` of shape (K, d), and `covariances` of shape (K, d, d) or (d, d) if shared."""
    mean_array = _check_finite_array(means, "means")
    if mean_array.ndim != 2 or not mean_array.size:
        raise ValueError(f"means must have shape (K, d), with one row for each class. Got shape {mean_array.shape}.")
    class_count, d = mean_array.shape
    matrices = _check_covariances(covariances, class_count, d)
    return GaussianParameters(
        means=mean_array,
        covariances=Covariances.from_matrices(matrices),
        sample_size_scope=SampleSizeScope.GIVEN,
        sample_counts=np.ones(class_count),
        pooling_weights=np.full(len(matrices), 1 / len(matrices)),
        magnitudes=np.abs(mean_array).max(axis=0),
        input_epsilon=get_machine_epsilon(FLOAT64),
        eigenvalue_error=_estimate_eigenvalue_error(covariances, d),
    )


def check_semidefinite(gaussians: GaussianParameters, indices: Array) -> None:
    """Raise ValueError if a covariance at `indices` has a negative eigenvalue beyond rounding error."""
    for index in indices:
        (matrix,) = gaussians.covariances.select_class(index).to_matrices()
        scales = np.sqrt(matrix.diagonal())
        varying = scales.nonzero()[0]
        correlations = matrix[np.ix_(varying, varying)] / scales[varying] / scales[varying, None]
        min_eigenvalue = np.linalg.eigvalsh(correlations).min(initial=0)
        if matrix[scales == 0].any() or min_eigenvalue < -max(_MIN_TOLERANCE, 4 * gaussians.eigenvalue_error):
            _raise_indefinite_error(index)


def _check_covariances(covariances: Data, class_count: int, d: int) -> Array:
    """Return `covariances` as symmetric float64 matrices of shape (K, d, d) or (1, d, d), with variances >= 0."""
    matrices = _check_finite_array(covariances, "covariances")
    if matrices.shape not in ((d, d), (class_count, d, d)):
        raise ValueError(
            f"covariances must have shape ({class_count}, {d}, {d}), or ({d}, {d}) if shared. "
            f"Got shape {matrices.shape}."
        )
    matrices = matrices.reshape(-1, d, d)
    tolerance = max(_MIN_TOLERANCE, _estimate_eigenvalue_error(covariances, d))
    for index, matrix in enumerate(matrices):
        if matrix.diagonal().min() < 0:
            _raise_indefinite_error(index)
        if np.array_equal(matrix, matrix.T):
            continue
        scales = np.sqrt(matrix.diagonal())
        if (np.abs(matrix - matrix.T) > tolerance * np.outer(scales, scales)).any():
            raise ValueError(f"Covariance {index} is not symmetric. Pass the covariance matrix, not a Cholesky factor.")
        matrix[...] = 0.5 * (matrix + matrix.T)
    return matrices


def _raise_indefinite_error(index: int) -> NoReturn:
    raise ValueError(
        f"Covariance {index} is not positive semi-definite: it has a negative eigenvalue. "
        "Estimate it from complete rows, or clip its eigenvalues at 0."
    )


def _estimate_eigenvalue_error(covariances: Data, d: int) -> float:
    """Return 2 sqrt(`d`) times the machine epsilon of `covariances`: a correlation matrix's eigenvalue error."""
    first = covariances[0] if isinstance(covariances, list | tuple) else covariances
    return float(get_machine_epsilon(np.asarray(first).dtype) * 2 * d**0.5)


def _check_finite_array(values: Data, name: str) -> Array:
    """Return a float64 copy of `values`. Raise ValueError for complex, non-finite or masked elements."""
    if np.iscomplexobj(values):
        raise ValueError(f"Complex data not supported: {name} must be real.")
    array = np.array(values, dtype=np.float64, order="C")
    if not np.isfinite(array).all() or np.ma.is_masked(values):
        raise ValueError(f"{name} contains NaN, infinity or masked elements. Every element must be finite.")
    return array
