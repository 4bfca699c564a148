"""The state of a fitted `GaussianMixture`, and its parameter attributes, which users may assign."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.caching import get_lock
from fastgd.estimators.private import check_mixture_parameters
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.nodata import ValueHistory
from fastgd.models.density.model import build_density_model, compute_precisions
from fastgd.models.density.rows import RowSummary
from fastgd.models.density.streaming import Stream
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType, MixtureParameters

# In order of precedence, if several are assigned. scikit-learn predicts from the first.
COVARIANCE_ATTRIBUTES = ("precisions_cholesky_", "covariances_", "precisions_")
PARAMETER_ATTRIBUTES = frozenset(["weights_", "means_", *COVARIANCE_ATTRIBUTES])


@dataclass(eq=False, kw_only=True)
class DensityState(FittedState):
    """The `parameters` of a mixture, and what `partial_fit` needs to continue from them."""

    parameters: MixtureParameters
    attribute_dtype: np.dtype
    component_moments: ComponentMoments | None = None
    history: ValueHistory | None = None  # for the no-data check of later batches
    stream: Stream | None = None
    attribute_values: dict[str, Array] = field(default_factory=dict)  # with which the estimator's are compared

    @property
    def dtype(self) -> np.dtype:
        return self.attribute_dtype

    def to_inference_state(self) -> DensityState:
        return replace(self, component_moments=None, history=None, stream=None)

    @property
    def summary(self) -> RowSummary:
        """The summary of the training rows. It needs `component_moments`."""
        assert self.history is not None and self.component_moments is not None
        weight_sum = float(self.component_moments.weight_sums.sum())
        return RowSummary(self.history, weight_sum, self.parameters.means[0], self.dtype)

    def get_attribute(self, name: str) -> Array:
        """Return the value of `name`, one of `PARAMETER_ATTRIBUTES`. The caller must not modify it."""
        if name not in self.attribute_values:
            if name == "precisions_":
                values = compute_precisions(self.parameters.covariance_type, self.parameters.precisions_cholesky)
            else:
                values = getattr(self.parameters, name.removesuffix("_"))
            self.attribute_values[name] = values.astype(self.dtype, copy=False)
        return self.attribute_values[name]

    def find_assigned_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters among an estimator's `attributes` whose values differ from those of this state."""
        return {
            name: attributes[name]
            for name in PARAMETER_ATTRIBUTES.intersection(attributes)
            if not np.array_equal(attributes[name], self.get_attribute(name))
        }

    def _build_model(self) -> GaussianModel:
        return build_density_model(self.parameters)


class ParameterAttribute:
    """A fitted array that is stored on the estimator when it is first read, so it can be modified or assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        with get_lock(estimator):
            if self._name not in vars(estimator):
                # Assignments take effect at the next prediction, since they may be inconsistent until the last one.
                state = estimator._stored_state or estimator._fitted_state
                vars(estimator)[self._name] = state.get_attribute(self._name).copy()
            return vars(estimator)[self._name]

    def __set__(self, estimator: Any, value: Any) -> None:
        with get_lock(estimator):
            vars(estimator)[self._name] = value

    def __delete__(self, estimator: Any) -> None:
        with get_lock(estimator):
            vars(estimator).pop(self._name, None)


def has_all_parameters(attributes: dict[str, Any]) -> bool:
    """Return whether an estimator's `attributes` include weights, means and covariances in some form."""
    return (
        "weights_" in attributes and "means_" in attributes and not attributes.keys().isdisjoint(COVARIANCE_ATTRIBUTES)
    )


def build_assigned_parameters(
    assigned: dict[str, Any], previous: MixtureParameters | None, covariance_type: MixtureCovarianceType
) -> MixtureParameters:
    """Return the parameters with the `assigned` attributes, and otherwise those of `previous`. They are validated."""
    values = {} if previous is None else {"weights_": previous.weights, "means_": previous.means}
    values |= {name: np.array(value, np.float64) for name, value in assigned.items()}
    weights = values["weights_"]
    means = values["means_"]
    if means.ndim != 2:
        raise ValueError(f"means_ must have shape (n_components, n_features). Got {means.shape}.")
    if weights.sum() > 0:  # they may be rounded, or those of a subset of the components
        weights = weights / weights.sum()
    name = next((name for name in COVARIANCE_ATTRIBUTES if name in assigned), None)
    if name is None:
        assert previous is not None
        matrices = previous.covariances
        covariance_type = previous.covariance_type
    elif name == "precisions_cholesky_":
        matrices = compute_precisions(covariance_type, values[name])
    else:
        matrices = values[name]
    try:  # covariances must satisfy the same conditions as precisions
        check_mixture_parameters(weights, means, matrices, covariance_type, *means.shape)
    except ValueError as error:
        raise ValueError(f"The attributes weights_, means_ and {name or 'covariances_'} are invalid: {error}") from None
    if name in (None, "covariances_"):
        return MixtureParameters.from_covariances(covariance_type, weights, means, matrices)
    return MixtureParameters.from_precisions(covariance_type, weights, means, matrices)
