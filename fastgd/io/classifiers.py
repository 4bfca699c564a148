"""The serializer of the estimators whose fitted state is class statistics and a model built from them."""

import copy

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.classifier import Estimator
from fastgd.estimators.state import FittedState, InferenceMetadata
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.covariance.spiked import SpikedCovariance
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.io.model_arrays import (
    read_estimate,
    read_gaussian_model,
    read_moments,
    read_pairwise_model,
    serialize_estimate,
    serialize_gaussian_model,
    serialize_moments,
    serialize_pairwise_model,
)
from fastgd.io.reader import ArrayReader, check_condition, prefix_keys
from fastgd.io.settings import read_config, serialize_config
from fastgd.io.values import Header, decode_classes, decode_mapping, encode_mapping, encode_value
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.models.outliers.config import DetectorConfig
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_SEMI_SUPERVISED_ATTRIBUTES = ("n_iter_", "transduction_")


def drop_statistics(estimator: Estimator) -> Estimator:
    """Return a shallow copy of `estimator` whose fitted state has the model but no training statistics."""
    inference_estimator = copy.copy(estimator)
    inference_estimator._stored_state = estimator._fitted_state.to_inference_state()
    inference_estimator.__dict__.pop("transduction_", None)  # it has a label for each training row
    return inference_estimator


def serialize_state(estimator: Estimator, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    results = {key: values for key, values in vars(estimator).get("cv_results_", {}).items() if key != "params"}
    header = serialize_gaussian_state(estimator._fitted_state.try_build_model(), arrays)
    if attributes := {name: vars(estimator)[name] for name in _SEMI_SUPERVISED_ATTRIBUTES if name in vars(estimator)}:
        header["attributes"] = encode_mapping(attributes, arrays)
    return header | {"search": encode_mapping(results, arrays)}


def restore_state(
    estimator: Estimator, header: Header, arrays: dict[str, Array], feature_count: int, feature_names: Array | None
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    config = read_config(header, arrays)
    has_probabilities = hasattr(type(estimator), "predict_proba")  # only a pairwise model has none
    is_compatible = config.pairwise != has_probabilities and not isinstance(config, DetectorConfig)
    check_condition(is_compatible, f"setting pairwise or contamination is invalid for {header['estimator']}")
    classes = decode_classes(header, arrays)
    state = read_gaussian_state(ArrayReader(arrays), config, classes, feature_count, feature_names, estimator.n_jobs)
    check_condition(state.cached_model is None or len(classes) > 1, f"a classifier needs 2 classes; got {len(classes)}")
    estimator._set_fitted_state(state, feature_count, feature_names)
    attributes = decode_mapping(header.get("attributes", {}), arrays)
    check_condition(attributes.keys() <= {*_SEMI_SUPERVISED_ATTRIBUTES}, f"attributes {list(attributes)} are invalid")
    estimator.__dict__.update(attributes)
    if results := decode_mapping(header["search"], arrays):
        from fastgd.models.selection.grid_search import add_params_column

        estimator.__dict__["cv_results_"] = add_params_column(results)


def serialize_gaussian_state(state: FittedState, arrays: dict[str, Array]) -> Header:
    """Add the statistics and the model of `state` to `arrays`, and return the entries "settings" and "classes"."""
    model: GaussianModel | PairwiseModel | None = state.cached_model
    if isinstance(model, PairwiseModel):
        arrays |= serialize_pairwise_model(model)
    elif model is not None:
        arrays |= serialize_gaussian_model(model)
    if state.statistics is None:
        assert model is not None
        classes = model.classes
    else:
        classes = state.statistics._classes
        arrays |= serialize_moments(state.moments)
    if state.estimate is not None:
        arrays |= serialize_estimate(state.estimate)
    if state.inference_metadata is not None:
        arrays |= prefix_keys("remnant", {"float32": state.inference_metadata.dtype == FLOAT32})
    arrays |= prefix_keys("robust", {"support": state.support})
    return {"settings": serialize_config(state.config, arrays), "classes": encode_value(classes, "classes_", arrays)}


def read_gaussian_state(
    reader: ArrayReader, config: ModelConfig, classes: Array, d: int, feature_names: Array | None, n_jobs: int | None
) -> FittedState:
    """Return the `FittedState` that `serialize_gaussian_state` wrote to the arrays in `reader`, for `d` features."""
    moments = read_moments(reader, len(classes), d)
    model: GaussianModel | PairwiseModel | None = None
    if config.pairwise and "pairs/biases" in reader:
        model = read_pairwise_model(reader, classes, d)
    elif not config.pairwise and "model/priors" in reader:
        model = read_gaussian_model(reader, classes, d, config)
    check_condition(moments is not None or model is not None, "the file has neither statistics nor a model")
    if moments is None and (metadata := read_inference_metadata(reader)):
        return FittedState(None, config, n_jobs, cached_model=model, has_warned=True, inference_metadata=metadata)
    observed_class_count = len(classes) if moments is None else int(np.count_nonzero(moments.weight_sums))
    estimate = read_estimate(reader, observed_class_count, d)
    is_derivable = moments is not None and isinstance(config.method, RegularizedCovariance | SpikedCovariance)
    check_condition(estimate is not None or is_derivable, "array estimate/weights is missing")
    statistics = None if moments is None else ClassStatistics._from_parts(moments, classes, feature_names)
    inlier_mask = reader.read_optional_array("robust/support", None, np.bool_)
    return FittedState(
        statistics, config, n_jobs, estimate, cached_model=model, has_warned=model is not None, support=inlier_mask
    )


def read_inference_metadata(reader: ArrayReader) -> InferenceMetadata | None:
    """Return the training dtype in `reader` if the file was saved with `statistics=False`, and otherwise None."""
    if "remnant/float32" not in reader:
        return None
    return InferenceMetadata(FLOAT32 if reader.read_flag("remnant/float32") else FLOAT64)
