"""Validation of the `categorical_features` parameter."""

from typing import Any

import numpy as np

from fastgd.arrays import Array, Data


def check_categorical_features(categorical_features: Data, feature_count: int, names: Array | None) -> Array:
    """Return the (`feature_count`,) mask of the columns that `categorical_features` declares categorical.

    It may be a Boolean mask, column indices or column `names`. None and "from_dtype" declare no column.
    """
    mask = np.zeros(feature_count, bool)
    if categorical_features is None or (isinstance(categorical_features, str) and categorical_features == "from_dtype"):
        return mask
    selector = np.asarray(categorical_features, object)
    items: list[Any] = selector.tolist() if selector.ndim == 1 else [None]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != feature_count:
            raise ValueError(
                f"categorical_features is a Boolean mask of length {len(items)}, but X has {feature_count} features."
            )
        return selector.astype(bool)
    if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items):
        if invalid_indices := [int(item) for item in items if not 0 <= item < feature_count]:
            raise ValueError(
                f"categorical_features has the indices {invalid_indices}, which are not in [0, {feature_count - 1}]."
            )
        mask[items] = True
        return mask
    if not all(isinstance(item, str) for item in items):
        raise ValueError(
            'categorical_features must be "from_dtype", None, a Boolean mask, a list of column indices or a list of '
            f"column names. Got {categorical_features!r}."
        )
    if names is None:
        raise ValueError(f"categorical_features has the names {items}, but X has no feature names. Pass indices.")
    if unknown_names := sorted(set(items) - set(names)):
        raise ValueError(f"categorical_features has the names {unknown_names}, which are not columns of X.")
    return np.isin(names, selector)
