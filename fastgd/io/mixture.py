"""The serializer of the mixture classifier: the arrays of a Gaussian classifier, with one Gaussian per component."""

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.mixture import MixtureDiscriminantAnalysis
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.io.classifiers import drop_statistics as drop_statistics
from fastgd.io.classifiers import read_inference_metadata
from fastgd.io.classifiers import serialize_state as serialize_classifier_state
from fastgd.io.model_arrays import read_factors, read_moments, read_priors_and_cost
from fastgd.io.reader import ArrayReader, check_condition, prefix_keys
from fastgd.io.settings import read_config
from fastgd.io.values import Header, decode_classes, decode_mapping, encode_mapping
from fastgd.models.mixture.model import MixtureModel


def serialize_state(estimator: MixtureDiscriminantAnalysis, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    model: MixtureModel = estimator._fitted_state.model
    values = {"sizes": np.diff(model.class_starts), "proportions": model.component_weights, "steps": estimator.n_iter_}
    arrays |= prefix_keys("mixture", values)
    return serialize_classifier_state(estimator, arrays) | {"chosen": encode_mapping(estimator.best_params_, arrays)}


def restore_state(
    estimator: MixtureDiscriminantAnalysis,
    header: Header,
    arrays: dict[str, Array],
    feature_count: int,
    feature_names: Array | None,
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    reader = ArrayReader(arrays)
    config = read_config(header, arrays)
    classes = decode_classes(header, arrays)
    check_condition(len(classes) > 1, f"a classifier needs 2 classes; got {len(classes)}")
    moments = read_moments(reader, len(classes), feature_count)
    weight_sums = reader.read_array("model/counts", classes.shape, low=0) if moments is None else moments.weight_sums
    priors, cost_matrix = read_priors_and_cost(reader, len(classes), config)
    starts = np.append(0, reader.read_array("mixture/sizes", classes.shape, np.int64, 1).cumsum())
    component_count = int(starts[-1])
    factors = read_factors(reader, component_count, feature_count)
    proportions = reader.read_array("mixture/proportions", (component_count,), low=0, high=1)
    model = MixtureModel(
        classes,
        priors,
        cost_matrix,
        factors,
        weight_sums,
        *config.model_arguments,
        class_starts=starts,
        component_weights=proportions,
    )
    check_condition(
        abs(model.component_priors.sum() - 1) < 1e-9, "array mixture/proportions does not sum to 1 in each class"
    )
    statistics = None if moments is None else ClassStatistics._from_parts(moments, classes, feature_names)
    metadata = read_inference_metadata(reader)
    is_consistent = (statistics is None) != (metadata is None)
    check_condition(is_consistent, "exactly one of the arrays statistics/counts and remnant/float32 is required")
    state = FittedState(statistics, config, estimator.n_jobs, cached_model=model, inference_metadata=metadata)
    estimator._set_fitted_state(state, feature_count, feature_names)
    estimator.best_params_ = decode_mapping(header["chosen"], arrays)
    estimator.cv_results_ = decode_mapping(header["search"], arrays)
    estimator.n_iter_ = reader.read_integer("mixture/steps", 0)
