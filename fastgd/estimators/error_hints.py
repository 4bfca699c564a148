"""Suggestions in error messages that apply only to some estimators and inputs."""

import functools
from collections.abc import Callable
from typing import Any, cast

from fastgd.arrays import Data
from fastgd.backends.dispatch import is_dask, is_on_gpu
from fastgd.estimators.estimator import Estimator
from fastgd.validation.rows import MissingValueError


def suggest_nan_remedies[Function: Callable[..., Any]](method: Function) -> Function:
    """Decorate an estimator's `method`, so that its error for NaN in `X` names the options that the call supports."""
    argument_index = method.__code__.co_varnames.index("X") - 1

    @functools.wraps(method)
    def call_method(self: Estimator, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except MissingValueError as error:
            append_nan_remedies(error, self, keywords["X"] if "X" in keywords else arguments[argument_index])
            raise

    return cast(Function, call_method)


def append_nan_remedies(error: MissingValueError, estimator: Estimator, X: Data) -> None:
    """Append to the message of `error` the ways in which `estimator` can accept the NaN in `X`."""
    if is_on_gpu(X) or is_dask(X):
        return
    remedies = " To skip such rows, pass np.ma.masked_invalid(X)."
    parameters = estimator.get_params(deep=False)
    is_compatible = estimator._get_row_dependent_option() is None and parameters.get("singular") != "pinv"
    if "missing" in parameters and is_compatible and parameters.get("rank") is None:
        remedies += ' To use their observed values, set missing="marginalize".'
    error.args = error.args[0] + remedies, *error.args[1:]
