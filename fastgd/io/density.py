"""The serializer of `GaussianMixture`: its parameters, and the moments from which `partial_fit` continues."""

import copy

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.density_state import DensityState
from fastgd.estimators.gaussian_mixture import GaussianMixture
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.io.model_arrays import pack_triangles, read_extremes, serialize_extremes, unpack_triangles
from fastgd.io.reader import ANY_LENGTH, MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.values import Header
from fastgd.models.config import ModelConfig
from fastgd.models.density.model import get_covariance_shape, has_matrices
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType, MixtureParameters
from fastgd.validation.bands import NO_BANDS
from fastgd.validation.dtypes import FLOAT32, FLOAT64


def drop_statistics(estimator: GaussianMixture) -> GaussianMixture:
    """Return a copy of `estimator` without the moments of its training rows."""
    state = estimator._fitted_state
    inference_estimator = copy.copy(estimator)
    inference_estimator._stored_state = state.to_inference_state()
    return inference_estimator


def serialize_state(estimator: GaussianMixture, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    state = estimator._fitted_state
    parameters = state.parameters
    is_matrix = has_matrices(parameters.covariance_type)
    whiteners = parameters.precisions_cholesky.mT if is_matrix else parameters.precisions_cholesky
    values = {
        "weights": parameters.weights,
        "means": parameters.means,
        "covariances": _pack_covariances(parameters.covariances, is_matrix),
        "whiteners": _pack_covariances(whiteners, is_matrix),
        "log_determinants": np.resize(parameters.log_determinants, len(parameters.weights)),
        "float32": state.dtype == FLOAT32,
        "lower_bounds": np.array(vars(estimator).get("lower_bounds_", []), np.float64),
        "converged": vars(estimator).get("converged_", False),
    }
    arrays |= prefix_keys("density", values)
    if (moments := state.component_moments) is not None and state.history is not None:
        values = {
            "weight_sums": moments.weight_sums,
            "means": moments.means,
            "scatter": _pack_covariances(moments.scatter, is_matrix),
            "log_likelihood": float(moments.log_likelihood),
            "row_count": float(state.history.row_count),
        }
        arrays |= prefix_keys("moments", values) | serialize_extremes(state.history.extremes)
    return {"covariance_type": parameters.covariance_type}


def restore_state(
    estimator: GaussianMixture,
    header: Header,
    arrays: dict[str, Array],
    feature_count: int,
    feature_names: Array | None,
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    reader = ArrayReader(arrays)
    parameters = _read_parameters(reader, header["covariance_type"], feature_count)
    dtype = FLOAT32 if reader.read_flag("density/float32") else FLOAT64
    state = DensityState(None, ModelConfig(), estimator.n_jobs, parameters=parameters, attribute_dtype=dtype)
    if "moments/weight_sums" in reader:
        state.component_moments = _read_moments(reader, parameters)
        extremes = read_extremes(reader, feature_count)
        check_condition(extremes is not None, "array extremes/values is missing")
        assert extremes is not None
        state.history = ValueHistory(extremes, float(reader.read_array("moments/row_count", (), low=1)))
    lower_bounds = reader.read_array("density/lower_bounds", (ANY_LENGTH,), high=np.inf).tolist()
    estimator._store_state(state, lower_bounds, reader.read_flag("density/converged"), feature_names, NO_BANDS)


def _read_parameters(reader: ArrayReader, covariance_type: MixtureCovarianceType, d: int) -> MixtureParameters:
    is_known = covariance_type in ("full", "tied", "diag", "spherical")
    check_condition(is_known, f"covariance_type={covariance_type!r} is unknown")
    weights = reader.read_array("density/weights", (POSITIVE_LENGTH,), low=0)
    check_condition(abs(weights.sum() - 1) < 1e-6, f"array density/weights sums to {weights.sum()}; expected 1")
    means = reader.read_array("density/means", (len(weights), d))
    covariances = _read_covariances(reader, "density/covariances", covariance_type, means.shape, True, MIN_POSITIVE)
    whiteners = _read_covariances(reader, "density/whiteners", covariance_type, means.shape, False, MIN_POSITIVE)
    return MixtureParameters(
        covariance_type=covariance_type,
        weights=weights,
        means=means,
        covariances=covariances,
        precisions_cholesky=np.ascontiguousarray(whiteners.mT) if has_matrices(covariance_type) else whiteners,
        log_determinants=reader.read_array("density/log_determinants", weights.shape),
    )


def _read_moments(reader: ArrayReader, parameters: MixtureParameters) -> ComponentMoments:
    shape = parameters.means.shape
    weight_sums = reader.read_array("moments/weight_sums", shape[:1], low=0)
    check_condition(weight_sums.any(), "array moments/weight_sums has only zeros")
    return ComponentMoments(
        parameters.covariance_type,
        weight_sums,
        reader.read_array("moments/means", shape),
        _read_covariances(reader, "moments/scatter", parameters.covariance_type, shape, True, -np.inf),
        float(reader.read_array("moments/log_likelihood", ())),
    )


def _pack_covariances(values: Array, is_matrix: bool) -> Array:
    """Return the lower triangles of `values` if `is_matrix`, and otherwise `values`."""
    return pack_triangles(values.reshape(-1, *values.shape[-2:])) if is_matrix else values


def _read_covariances(
    reader: ArrayReader,
    key: str,
    covariance_type: str,
    means_shape: tuple[int, ...],
    symmetric: bool,
    min_diagonal: float,
) -> Array:
    """Return the array `key` in the shape of `covariances_`. Its diagonal elements must be at least `min_diagonal`."""
    component_count, d = means_shape
    shape = get_covariance_shape(covariance_type, component_count, d)
    if not has_matrices(covariance_type):
        return reader.read_array(key, shape, low=min_diagonal)
    triangles = reader.read_array(key, (component_count if covariance_type == "full" else 1, d * (d + 1) // 2))
    matrices = unpack_triangles(triangles, d, symmetric)
    check_condition(matrices.diagonal(0, 1, 2).min() >= min_diagonal, f"array {key} has a non-positive diagonal")
    return matrices.reshape(shape)
