"""The prediction model of a fitted mixture, and the quantities that follow from its parameters."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.mixture.parameters import MixtureParameters
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

_COMMON_TOLERANCE = 1e-9  # relative; smaller differences between the components are rounding errors


def has_matrices(covariance_type: str) -> bool:
    """Return whether the covariances of `covariance_type` are stored as d x d matrices."""
    return covariance_type in ("full", "tied")


def get_covariance_shape(covariance_type: str, component_count: int, d: int) -> tuple[int, ...]:
    """Return the shape of `covariances_` for `covariance_type`, `component_count` components and `d` features."""
    shapes = {"full": (component_count, d, d), "tied": (d, d), "diag": (component_count, d)}
    return shapes.get(covariance_type, (component_count,))


@dataclass(eq=False)
class DensityModel(GaussianModel):
    """A Gaussian classifier whose classes are the components of a mixture, and whose priors are their weights.

    Components may coincide, so a tie between two of them is a valid result, and their queries are not `is_relative`.
    """

    # The distances without the columns that add the same term to each, which could hide their differences.
    contrast_function: ScoreFunction | None = field(default=None, kw_only=True)

    @cached_property
    def deviances(self) -> ScoreQuery:
        query = super().deviances
        return query if self.contrast_function is None else replace(query, score_function=self.contrast_function)

    @cached_property
    def labels(self) -> ScoreQuery:
        return self.deviances.replace_fields(output_kind=OutputKind.LABEL, labels=self.classes)

    @cached_property
    def probabilities(self) -> ScoreQuery:
        return self.deviances.replace_fields(output_kind=OutputKind.PROBABILITIES)

    @cached_property
    def log_probabilities(self) -> ScoreQuery:
        return self.deviances.replace_fields(output_kind=OutputKind.LOG_PROBABILITIES)


def build_density_model(parameters: MixtureParameters) -> DensityModel:
    """Return the prediction model of `parameters`."""
    component_count, d = parameters.means.shape
    scales = np.sqrt(_compute_within_variances(parameters))
    distance = _build_distance_function(parameters, scales, np.arange(d))
    columns = np.flatnonzero(~_find_common_columns(parameters, scales))
    contrast_function = _build_distance_function(parameters, scales, columns) if 0 < len(columns) < d else None
    covariance_count = 1 if parameters.covariance_type == "tied" else component_count
    dimensions = np.full(covariance_count, d)
    factors = Factorization(
        score_function=distance,
        complement_terms=(),
        scales=scales,
        log_determinants=np.resize(parameters.log_determinants, covariance_count),
        dimensions=dimensions,
        ranks=dimensions,
        repaired=np.zeros(covariance_count, bool),
        direction_count=d,
    )
    classes = np.arange(component_count)
    return DensityModel(classes, parameters.weights, None, factors, None, contrast_function=contrast_function)


def _build_distance_function(parameters: MixtureParameters, scales: Array, columns: Array) -> ScoreFunction:
    """Return the squared distances in `columns`, which must be uncorrelated with the other columns."""
    means = parameters.means
    component_count, d = means.shape
    if has_matrices(parameters.covariance_type):
        whiteners = parameters.precisions_cholesky.reshape(-1, d, d).mT
        whiteners = np.ascontiguousarray(whiteners[:, columns[:, None], columns] if len(columns) < d else whiteners)
        return ScoreFunction.from_means(ScoreKind.WHITENED, means, scales, columns, factors=whiteners, triangular=True)
    whiteners = (np.ones(d) * parameters.precisions_cholesky.reshape(component_count, -1)).take(columns, axis=1)
    return ScoreFunction.from_means(ScoreKind.DIAGONAL, means, scales, columns, diagonal=whiteners)


def _find_common_columns(parameters: MixtureParameters, scales: Array) -> Array:
    """Return a (d,) mask of the columns that are independent of the component and of the other columns.

    They are those that were constant in the training rows. The mask is empty if the covariance is shared, since the
    linear scores then omit them.
    """
    means = parameters.means
    covariances = parameters.covariances
    if parameters.covariance_type not in ("full", "diag") or len(means) == 1:
        return np.zeros(means.shape[1], bool)
    is_common = np.ptp(means, axis=0) <= _COMMON_TOLERANCE * scales
    if not is_common.any():
        return is_common
    variances = covariances.diagonal(0, 1, 2) if parameters.covariance_type == "full" else covariances
    is_common &= np.ptp(variances, axis=0) <= _COMMON_TOLERANCE * scales**2
    if parameters.covariance_type == "full":
        deviations = np.sqrt(variances)
        correlations = covariances[:, is_common] / deviations[:, is_common, None] / deviations[:, None]
        is_common[is_common] = (np.abs(correlations).sum(axis=2) <= 1 + _COMMON_TOLERANCE).all(axis=0)
    return is_common


@limit_blas_threads
def compute_precisions(covariance_type: str, precisions_cholesky: Array) -> Array:
    """Return the precisions whose factors are `precisions_cholesky`, in the same shape."""
    if has_matrices(covariance_type):
        return np.asarray(precisions_cholesky @ precisions_cholesky.mT)
    return precisions_cholesky**2


def count_parameters(parameters: MixtureParameters) -> int:
    """Return the number of free parameters: those of the weights, the means and the covariances."""
    component_count, d = parameters.means.shape
    covariance_count = parameters.covariances.size
    if has_matrices(parameters.covariance_type):  # they are symmetric
        covariance_count = covariance_count * (d + 1) // (2 * d)
    return int(component_count - 1 + component_count * d + covariance_count)


def compute_total_variances(parameters: MixtureParameters) -> Array:
    """Return the (d,) variances of the whole mixture."""
    offsets = parameters.means - parameters.weights @ parameters.means
    return np.asarray(_compute_within_variances(parameters) + parameters.weights @ offsets**2)


def find_dominated_columns(parameters: MixtureParameters, reg_covar: float) -> Array:
    """Return the indices of the columns that are not constant, but had a variance below the added `reg_covar`."""
    covariances = parameters.covariances
    if (
        covariances.diagonal(0, -2, -1) if has_matrices(parameters.covariance_type) else covariances
    ).min() > 2 * reg_covar:
        return np.empty(0, np.intp)
    variances = compute_total_variances(parameters) - reg_covar
    rounding_errors = 1e-12 * reg_covar + np.square(1e-14 * parameters.means).max(axis=0)
    return np.flatnonzero((variances < reg_covar) & (variances > rounding_errors))


def compute_total_covariance(parameters: MixtureParameters) -> Array:
    """Return the covariance of the whole mixture, in the shape of one component's. The type must not be "tied"."""
    if parameters.covariance_type != "full":
        variances = compute_total_variances(parameters)
        return variances if parameters.covariance_type == "diag" else np.asarray(variances.mean())
    weights = parameters.weights
    offsets = parameters.means - weights @ parameters.means
    return np.asarray(np.tensordot(weights, parameters.covariances, 1) + offsets.T * weights @ offsets)


def _compute_within_variances(parameters: MixtureParameters) -> Array:
    """Return the (d,) weighted mean of the components' variances."""
    covariances = parameters.covariances
    if parameters.covariance_type == "tied":
        return covariances.diagonal()
    variances = covariances.diagonal(0, 1, 2) if parameters.covariance_type == "full" else covariances
    return np.asarray(parameters.weights @ variances * np.ones(parameters.means.shape[1]))
