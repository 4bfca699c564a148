"""The serializer of `StepwiseSelector`: the mask of selected features, and the test result of each step."""

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array
from fastgd.estimators.stepwise import StepwiseSelector
from fastgd.io.reader import ANY_LENGTH, ArrayReader, prefix_keys
from fastgd.io.values import Header
from fastgd.models.selection.stepwise import StepwiseResult


def drop_statistics(estimator: StepwiseSelector) -> StepwiseSelector:
    """Return `estimator` unchanged, because a `StepwiseSelector` stores no training statistics."""
    return estimator


def serialize_state(estimator: StepwiseSelector, arrays: dict[str, Array]) -> Header:
    """Add the selection of `estimator` to `arrays` under "steps/*", and return an empty header."""
    check_is_fitted(estimator)
    selection = estimator._selection
    values = {
        "support": selection.support,
        "features": selection.feature_indices,
        "entered": selection.is_entering,
        "wilks": selection.wilks_lambdas,
        "f": selection.f_statistics,
        "df1": selection.numerator_dofs,
        "df2": selection.denominator_dofs,
        "p_values": selection.p_values,
    }
    arrays |= prefix_keys("steps", values)
    return {}


def restore_state(
    estimator: StepwiseSelector,
    header: Header,
    arrays: dict[str, Array],
    feature_count: int,
    feature_names: Array | None,
) -> None:
    """Set the fitted state of `estimator` from `arrays`."""
    reader = ArrayReader(arrays)
    feature_indices = reader.read_array("steps/features", (ANY_LENGTH,), np.int64, 0, feature_count - 1)
    shape = feature_indices.shape
    estimator._selection = StepwiseResult(
        support=reader.read_array("steps/support", (feature_count,), np.bool_),
        feature_indices=feature_indices,
        is_entering=reader.read_array("steps/entered", shape, np.bool_),
        wilks_lambdas=reader.read_array("steps/wilks", shape, high=np.inf),
        f_statistics=reader.read_array("steps/f", shape, high=np.inf),
        numerator_dofs=reader.read_array("steps/df1", shape, np.int64),
        denominator_dofs=reader.read_array("steps/df2", shape, np.int64),
        p_values=reader.read_array("steps/p_values", shape, high=np.inf),
    )
    estimator.n_features_in_ = feature_count
    if feature_names is not None:
        estimator.feature_names_in_ = feature_names
