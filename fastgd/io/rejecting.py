"""The serializer of `RejectingClassifier`: a threshold, and two estimators whose arrays have separate key prefixes."""

import copy

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array
from fastgd.estimators.rejection import RejectingClassifier
from fastgd.io.reader import ArrayReader, check_condition, prefix_keys, select_arrays
from fastgd.io.schema import build_inference_estimator, read_estimator, serialize_estimator
from fastgd.io.values import Header
from fastgd.models.missing.scaled_distances import DistanceScaling


def drop_statistics(estimator: RejectingClassifier) -> RejectingClassifier:
    """Return a shallow copy of `estimator` whose `estimator_` and `distance_estimator_` have no statistics."""
    check_is_fitted(estimator)
    label_estimator = build_inference_estimator(estimator.estimator_)
    distance_estimator = build_inference_estimator(estimator.distance_estimator_)
    return copy.copy(estimator)._set_fitted_state(
        label_estimator, distance_estimator, estimator.threshold_, estimator._scaling
    )


def serialize_state(estimator: RejectingClassifier, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    check_is_fitted(estimator)
    header = {}
    for prefix, nested_estimator in (("labels", estimator.estimator_), ("distances", estimator.distance_estimator_)):
        header[prefix], nested_arrays = serialize_estimator(nested_estimator)
        arrays |= prefix_keys(prefix, nested_arrays)
    arrays["threshold"] = np.array(estimator.threshold_)
    scales = {"class_scales": estimator._scaling.class_scales, "missing_scales": estimator._scaling.missing_scales}
    arrays |= {key: values for key, values in scales.items() if values is not None}
    return header


def restore_state(
    estimator: RejectingClassifier,
    header: Header,
    arrays: dict[str, Array],
    feature_count: int,
    feature_names: Array | None,
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    label_estimator = read_estimator(header["labels"], select_arrays(arrays, "labels"))
    distance_estimator = read_estimator(header["distances"], select_arrays(arrays, "distances"))
    is_consistent = label_estimator.n_features_in_ == distance_estimator.n_features_in_ == feature_count
    check_condition(is_consistent, f"both nested estimators must have n_features_in_={feature_count}")
    reader = ArrayReader(arrays)
    class_scales = reader.read_optional_array("class_scales", distance_estimator.classes_.shape, low=0)
    missing_scales = reader.read_optional_array("missing_scales", (feature_count + 1,), low=np.finfo(np.float64).tiny)
    check_condition(class_scales is None or class_scales.any(), "array class_scales is zero for every class")
    threshold = float(reader.read_array("threshold", ()))
    estimator._set_fitted_state(
        label_estimator, distance_estimator, threshold, DistanceScaling(class_scales, missing_scales)
    )
