"""Every use of scikit-learn's private API, so that a change there affects one file."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils._param_validation import HasMethods as HasMethods
from sklearn.utils._param_validation import Interval as Interval
from sklearn.utils._param_validation import StrOptions as StrOptions
from sklearn.utils._param_validation import validate_parameter_constraints as validate_parameter_constraints
from sklearn.utils._set_output import _get_output_config

_DISPLAYED_ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_")


class SampleWeightRequestMixin:
    """With metadata routing on, request `sample_weight` in every method that takes it, as scikit-learn's estimators do.

    This is scikit-learn 1.10's `AutoRequestMixin`, which 1.9 lacks. There the attribute has no effect.
    """

    _auto_request_sample_weight = True


class LazyAttributeEstimator(SampleWeightRequestMixin, BaseEstimator):
    """Prevents `dir` and the HTML representation from evaluating fitted attributes that are computed on demand."""

    def __dir__(self) -> list[str]:
        return [name for name in object.__dir__(self) if name.endswith("_") or hasattr(self, name)]

    def _get_fitted_attr_html(self, doc_link: str = "") -> Any:
        attributes = {name: getattr(self, name) for name in _DISPLAYED_ATTRIBUTES if hasattr(self, name)}
        table = BaseEstimator._get_fitted_attr_html(SimpleNamespace(**attributes), doc_link)
        table.estimator_class = type(self)
        return table


def take_rows(X: Any, row_indices: Any) -> Any:
    """Return the rows `row_indices` of the array or data frame `X`, in the same container type."""
    return _safe_indexing(X, row_indices)


def has_frame_output(transformer: Any) -> bool:
    """Return whether `set_output` or the global configuration converts the result of `transform` to a data frame."""
    return bool(_get_output_config("transform", transformer)["dense"] != "default")


def get_output_config(estimator: Any) -> dict[str, str] | None:
    """Return the arguments of `estimator.set_output`, or None if it was never called."""
    return vars(estimator).get("_sklearn_output_config")


def check_mixture_parameters(
    weights: Any, means: Any, precisions: Any, covariance_type: str, component_count: int, feature_count: int
) -> list[Any]:
    """Return float64 copies of `weights`, `means` and `precisions`, or raise scikit-learn's error. None is allowed."""
    from sklearn.mixture import _gaussian_mixture as checks  # slow to import, and few fits need it

    if weights is not None:
        weights = checks._check_weights(weights, component_count, np)
    if means is not None:
        means = checks._check_means(means, component_count, feature_count, np)
    if precisions is not None:
        precisions = checks._check_precisions(precisions, covariance_type, component_count, feature_count, np)
    return [
        None if values is None else np.array(values, np.float64, order="C") for values in (weights, means, precisions)
    ]
