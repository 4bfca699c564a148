"""The accuracy that a classifier's `score` returns, and the rows that it includes."""

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.label_encoding import encode_labels
from fastgd.validation import rasters
from fastgd.validation.labels import check_weights, remap_codes


def compute_accuracy(X: Data, predictions: Data, y: Data, weights: Data, labels: Array | None = None) -> float:
    """Return the weighted fraction of the unmasked `predictions` for `X` that equal `y`.

    If `labels` is given, `predictions` are indices into it.
    """
    predictions, y, weights = select_unmasked_rows(X, predictions, y, weights)
    return average_matches(match_labels(predictions, y, labels), weights)


def match_labels(predictions: Array, y: Data, labels: Array | None) -> Array:
    """Return the (n,) mask of the `predictions` that equal `y`. Raise ValueError if only one of them has strings."""
    if not len(predictions):
        raise ValueError("score needs at least 1 sample, but every row of X is masked or X has no rows.")
    is_integer_vector = type(y) is np.ndarray and y.shape == predictions.shape and y.dtype.kind in "biu"
    if is_integer_vector and labels is None and predictions.dtype.kind in "biu":
        return np.equal(predictions, y)
    true_classes, true_codes = encode_labels(y, len(predictions))
    predicted_classes, predicted_codes = (
        encode_labels(predictions, len(predictions)) if labels is None else (labels, predictions.astype(np.int32))
    )
    if any(isinstance(true_classes[0], kind) != isinstance(predicted_classes[0], kind) for kind in (str, bytes)):
        raise ValueError(
            f"Mix of label input types: y has labels such as {true_classes[:3].tolist()}, but the classifier predicts "
            f"{predicted_classes[:3].tolist()}. Pass labels of the same type as in fit."
        )
    return np.equal(remap_codes(predicted_codes, _find_labels(true_classes, predicted_classes)), true_codes)


def average_matches(correct_mask: Array, weights: Data) -> float:
    """Return the fraction of `correct_mask` that is true, weighted by the unvalidated `weights`."""
    weights = check_weights(weights, len(correct_mask))
    if weights is None:
        return int(np.count_nonzero(correct_mask)) / len(correct_mask)
    if not weights.any():
        raise ValueError("Every sample_weight is zero. At least one weight must be positive.")
    return float((weights * correct_mask).sum() / weights.sum())


def select_unmasked_rows(X: Data, outputs: Data, y: Data, weights: Data) -> tuple[Array, Data, Data]:
    """Return the `outputs` for `X`, `y` and `weights` in memory, without the rows masked in `outputs` or `y`."""
    y, weights = dispatch.align_layers(X, y, weights)
    outputs = dispatch.load_to_host(rasters.align_layer(X, outputs, "the predictions"))
    y = dispatch.load_to_host(y)
    weights = dispatch.load_to_host(weights)
    if np.ndim(outputs) == 1 and not np.ma.isMaskedArray(outputs) and not np.ma.isMaskedArray(y):
        return outputs, y, weights
    y = np.asanyarray(y)
    if y.shape not in (outputs.shape, (outputs.size,), (outputs.size, 1)):
        raise ValueError(f"y has shape {y.shape}, but X needs {outputs.shape}: one label per row.")
    outputs = outputs.ravel()
    y = y.ravel()
    valid_mask = ~(np.ma.getmaskarray(outputs) | np.ma.getmaskarray(y))
    weights = check_weights(None if weights is None else np.ravel(weights), len(y))
    return np.asarray(outputs)[valid_mask], np.asarray(y)[valid_mask], None if weights is None else weights[valid_mask]


def _find_labels(classes: Array, labels: Array) -> Array:
    """Return the int32 index in `classes` of each of `labels`, or -1. Their dtypes may differ."""
    if classes.dtype.kind in "mM":  # `tolist` gives a type that depends on the unit
        labels = labels.astype(np.result_type(classes, labels))
        classes = classes.astype(labels.dtype)
    indices = {label: index for index, label in enumerate(classes.tolist())}
    return np.array([indices.get(label, -1) for label in labels.tolist()], np.int32)
