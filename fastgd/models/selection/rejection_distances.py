"""The distances that `RejectingClassifier` measures through the public methods of any classifier."""

import functools
import warnings
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import elementwise
from fastgd.models.missing.scaled_distances import DistanceScaling, count_observed
from fastgd.models.selection.missing_scales import get_observed_levels, measure_thinned_distances
from fastgd.models.selection.rejection import HeldOutDistances
from fastgd.validation.rows import to_rows


def compute_nearest_distance(classifier: Any, X: Data, scaling: DistanceScaling) -> Data:
    """Return the distance of each row of `X` to the nearest class of `classifier`, after applying `scaling`."""
    if scaling.class_scales is not None:
        distances = scaling.reduce_classes(classifier.mahalanobis(X))
    elif hasattr(classifier, "nearest_distance"):
        distances = classifier.nearest_distance(X)
    else:
        distances = elementwise.compute_class_minimum(classifier.mahalanobis(X))
    if scaling.missing_scales is None:
        return distances
    return scaling.adjust_for_missing(distances, count_observed(_read_float64_array(X)))


def append_distances(
    held_out: HeldOutDistances, classifier: Any, X: Data, codes: Array, weights: Array, per_class: bool
) -> None:
    """Append to `held_out` the distances of one fold's test rows `X` under that fold's `classifier`."""
    held_out.codes.append(codes)
    held_out.weights.append(weights)
    held_out.nearest_distances.append(compute_nearest_distance(classifier, X, held_out.active_scaling))
    if per_class:
        held_out.class_distances.append(classifier.mahalanobis(X))


def append_thinned_distances(
    held_out: HeldOutDistances, classifier: Any, X: Data, weights: Array, max_row_count: int
) -> None:
    """Append to `held_out` the distances of up to `max_row_count` rows of `X` with values randomly set to NaN."""
    compute_distances = functools.partial(compute_nearest_distance, classifier, scaling=held_out.active_scaling)
    values = _read_float64_array(X)
    levels = get_observed_levels(held_out.feature_count)
    seed = len(held_out.thinned_distances)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        thinned = measure_thinned_distances(compute_distances, values, weights, levels, max_row_count, seed)
    held_out.observed_counts.append(count_observed(values))
    held_out.thinned_distances.append(thinned)


def _read_float64_array(X: Data) -> Array:
    """Return `X` as a float64 array of shape (..., d), with NaN for a data frame's nulls."""
    table = to_rows(X, queries=True)
    return table.read(0, len(table)).astype(np.float64).reshape(*(table.leading_shape or (len(table),)), -1)
