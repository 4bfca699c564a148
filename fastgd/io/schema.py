"""The header entries that all estimators share, and the dispatch to the serializer of each state kind."""

from typing import Any, Protocol

import fastgd
from fastgd.arrays import Array
from fastgd.estimators.private import get_output_config
from fastgd.io.bands import restore_bands, serialize_bands
from fastgd.io.reader import check_condition
from fastgd.io.values import Header, decode_mapping, decode_value, encode_mapping, encode_value
from fastgd.registry import ESTIMATORS, StateKind, get_state_kind, import_estimator


class Serializer(Protocol):
    """A module that saves and loads the fitted state of one `StateKind`."""

    def drop_statistics(self, estimator: Any) -> Any:
        """Return a version of `estimator` without the training statistics. `estimator` is not modified."""

    def serialize_state(self, estimator: Any, arrays: dict[str, Array]) -> Header:
        """Add the fitted state of `estimator` to `arrays`, and return its header entries."""

    def restore_state(
        self, estimator: Any, header: Header, arrays: dict[str, Array], feature_count: int, feature_names: Array | None
    ) -> None:
        """Set the fitted state of the unfitted `estimator` from `header` and `arrays`."""


def serialize_estimator(estimator: Any) -> tuple[Header, dict[str, Array]]:
    """Return the header and the arrays of a fitted `estimator`."""
    arrays: dict[str, Array] = {}
    header = _import_serializer(estimator).serialize_state(estimator, arrays) | {
        "estimator": type(estimator).__name__,
        "written_by": fastgd.__version__,
        "arguments": encode_mapping(estimator.get_params(deep=False), arrays),
        "features": estimator.n_features_in_,
        "feature_names": encode_value(vars(estimator).get("feature_names_in_"), "feature_names_in_", arrays),
        "output": get_output_config(estimator),
        "bands": serialize_bands(estimator),
    }
    return header, arrays


def read_estimator(header: Header, arrays: dict[str, Array]) -> Any:
    """Return the fitted estimator in `header` and `arrays`. Missing constructor arguments take their defaults."""
    name = header["estimator"]
    check_condition(name in ESTIMATORS, f"estimator {name!r} is not registered")
    estimator = import_estimator(name)(**decode_mapping(header["arguments"], arrays))
    feature_count = header["features"]
    feature_names = decode_value(header["feature_names"], arrays)
    check_condition(type(feature_count) is int and feature_count > 0, f"features={feature_count!r} is invalid")
    has_valid_names = feature_names is None or feature_names.shape == (feature_count,)
    check_condition(has_valid_names, f"feature_names must have shape ({feature_count},)")
    _import_serializer(estimator).restore_state(estimator, header, arrays, feature_count, feature_names)
    restore_bands(estimator, header, feature_count)
    if header["output"]:
        estimator.set_output(**header["output"])
    return estimator


def build_inference_estimator(estimator: Any) -> Any:
    """Return a version of `estimator` without the training statistics."""
    return _import_serializer(estimator).drop_statistics(estimator)


def _import_serializer(estimator: object) -> Serializer:
    """Import only the serializer of `estimator`, so that loading one model does not import every estimator."""
    match get_state_kind(estimator):
        case StateKind.GAUSSIAN:
            from fastgd.io import classifiers

            return classifiers
        case StateKind.DETECTOR:
            from fastgd.io import detectors

            return detectors
        case StateKind.MIXTURE:
            from fastgd.io import mixture

            return mixture
        case StateKind.DENSITY:
            from fastgd.io import density

            return density
        case StateKind.REJECTION:
            from fastgd.io import rejecting

            return rejecting
        case StateKind.POSITIONS:
            from fastgd.io import positions

            return positions
        case StateKind.ENSEMBLE:
            from fastgd.io import ensemble

            return ensemble
        case StateKind.SELECTION:
            from fastgd.io import stepwise

            return stepwise
        case None:
            raise TypeError(f"model must be a fastgd estimator, and not a subclass. Got {type(estimator).__name__}.")
