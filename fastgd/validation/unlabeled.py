"""The label -1, which marks an unlabeled row."""

import numpy as np

from fastgd.arrays import Array, Data

_MARKERS = (-1, "-1", b"-1")  # NumPy converts the -1 in a list of strings to a string


def convert_marker_to_string(y: Data) -> Data:
    """Return `y` with "-1" for -1 if its other labels are strings, since labels must be of one type."""
    if not isinstance(y, list | tuple) and getattr(getattr(y, "dtype", None), "kind", None) != "O":
        return y
    labels = np.array(y, dtype=object, subok=True)
    if not any(isinstance(label, str) for label in labels.flat):
        return y
    is_marker = [isinstance(label, int | np.integer) and label == -1 for label in labels.flat]
    labels[np.reshape(is_marker, labels.shape)] = "-1"
    return labels


def separate_unlabeled(classes: Array, codes: Array) -> tuple[Array, Array]:
    """Return `classes` without the marker of unlabeled rows, and `codes` (n,) with -1 for those rows."""
    is_class = np.array([label not in _MARKERS for label in classes.tolist()], bool)
    if np.count_nonzero(is_class) < 2:
        raise ValueError(
            f"y must label rows of at least 2 classes; got {np.count_nonzero(is_class)} class. "
            "The label -1 marks an unlabeled row, so it cannot be a class."
        )
    return classes[is_class], np.where(is_class, is_class.cumsum() - 1, -1).astype(np.int32)[codes]
