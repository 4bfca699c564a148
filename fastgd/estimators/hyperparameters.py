"""Validation of constructor arguments, and their conversion to a model configuration."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Literal

from fastgd.backends import dispatch
from fastgd.estimators.private import Interval, LazyAttributeEstimator, StrOptions, validate_parameter_constraints
from fastgd.models.config import ModelConfig
from fastgd.validation.nodata import NodataPolicy

MissingPolicy = Literal["raise", "marginalize"]
Constraints = dict[str, list[Any]]

UNIT_INTERVAL = Interval(Real, 0, 1, closed="both")
POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")
POSITIVE_REAL = Interval(Real, 0, None, closed="neither")
NONNEGATIVE_REAL = Interval(Real, 0, None, closed="left")
COMMON_CONSTRAINTS: Constraints = {
    "nodata": [StrOptions({"auto"}), None],
    "n_jobs": [POSITIVE_INTEGER, Interval(Integral, None, -1, closed="right"), None],
    "verbose": ["verbose"],
}
GAUSSIAN_CONSTRAINTS: Constraints = {
    "priors": ["array-like", Mapping, StrOptions({"uniform"}), None],
    "cost": ["array-like", Mapping, None],
    "ddof": [NONNEGATIVE_REAL],
    **COMMON_CONSTRAINTS,
}
MISSING_CONSTRAINT = {"missing": [StrOptions({"raise", "marginalize"})]}
SINGULAR_CONSTRAINT = {"singular": [StrOptions({"floor", "pinv", "raise"})]}
_IMMUTABLE_TYPES = frozenset([bool, int, float, str, type(None)])


class RowsRequiredError(ValueError, AttributeError):
    """An option needs all the rows in memory. As an AttributeError, it hides `partial_fit` from `hasattr`."""


class ConfigurableEstimator(LazyAttributeEstimator):
    """An estimator whose constructor arguments define a `ModelConfig`."""

    _parameter_constraints: Constraints
    nodata: NodataPolicy
    n_jobs: int | None
    verbose: bool
    # Defaults for the estimators whose constructors lack these two arguments.
    robust: bool = False
    missing: MissingPolicy = "raise"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_nan
        return tags

    @property
    def _allows_nan(self) -> bool:
        return isinstance(self.missing, str) and self.missing == "marginalize"

    @property
    def _shows_progress(self) -> bool:
        return bool(self.verbose)

    def _build_config(self) -> ModelConfig:
        """Return the `ModelConfig` for the constructor arguments, which already satisfy `_parameter_constraints`."""
        raise NotImplementedError

    def _get_validated_config(self) -> ModelConfig:
        """Validate the constructor arguments against `_parameter_constraints`, and return their `ModelConfig`."""
        cls: Any = type(self)
        overrides = {
            name: value
            for name, default in _get_defaults(cls.__init__)
            if (value := getattr(self, name)) is not default
        }
        # A user's subclass may have state that its constructor does not name, so its configuration is not cached.
        if cls.__module__.startswith("fastgd.") and _IMMUTABLE_TYPES.issuperset(map(type, overrides.values())):
            return _get_cached_config(cls, **overrides)
        return self._validate_and_build_config(overrides)

    def _validate_and_build_config(self, arguments: dict[str, Any]) -> ModelConfig:
        host_arguments = {name: dispatch.to_host(value) for name, value in arguments.items()}
        validate_parameter_constraints(self._parameter_constraints, host_arguments, type(self).__name__)
        return dataclasses.replace(self._build_config(), nodata=self.nodata)

    def _get_row_dependent_option(self) -> str | None:
        """Return an enabled option that needs the training rows in memory, such as "robust=True", or None."""
        return "robust=True" if self.robust else None

    def _check_streamable(self, operation: str) -> None:
        """Raise RowsRequiredError, naming `operation`, if an enabled option needs all the rows in memory."""
        if option := self._get_row_dependent_option():
            remedy = "Call" if self.robust else "Set shrinkage to a number, or call"
            raise RowsRequiredError(
                f"{option} needs all the rows in memory, so it cannot be used in {operation}. "
                f"{remedy} fit on a NumPy array."
            )


@functools.lru_cache(256, typed=True)
def _get_cached_config(cls: type[ConfigurableEstimator], **arguments: Any) -> ModelConfig:
    """Return the configuration of `cls(**arguments)`. Uncached, it would take a sixth of a small fit's time."""
    return cls(**arguments)._validate_and_build_config(arguments)


@functools.cache
def _get_defaults(constructor: Callable[..., None]) -> list[tuple[str, Any]]:
    _, *parameters = inspect.signature(constructor).parameters.values()
    return [(parameter.name, parameter.default) for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
