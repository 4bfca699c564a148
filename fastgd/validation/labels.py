"""Validation and encoding of class labels and sample weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.chunking import ChunkBudget, iterate_chunks

_MAX_LOOKUP_RANGE = 1 << 16  # integer labels within a smaller range are encoded by table lookup, without a sort
_PROBE_ROW_COUNT = 1 << 10  # this many rows usually contain every class
_FILL_VALUES: dict[str, list[Any]] = {"f": [np.nan], "U": ["", "?"], "S": [b"", b"?"], "T": ["", "?"], "O": ["?", ""]}


def encode_labels(y: Data, row_count: int) -> tuple[Array, Array]:
    """Return the sorted classes (K,) in the dtype of `y`, and the int32 class index of each row (`row_count`,)."""
    if type(y) is not np.ndarray or y.ndim != 1:
        y = check_label_vector(y)
    check_label_count(y, row_count)
    if encoding := encode_by_lookup(y):
        return encoding
    classes = _find_classes(y)
    codes = np.empty(row_count, np.int32)
    for chunk in iterate_chunks(row_count, 1, ChunkBudget.L2_CACHE):
        codes[chunk] = classes.searchsorted(y[chunk])
    return classes, codes


def check_label_count(y: Data, row_count: int) -> None:
    """Raise ValueError unless `y` has `row_count` labels."""
    if len(y) != row_count:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: X has {row_count}, y {len(y)}.")


def split_by_class(codes: Array, class_count: int, weights: Array | None = None) -> list[Array]:
    """Return the row indices of each class, excluding the rows whose entry in `weights` is 0."""
    class_rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=class_count).cumsum()[:-1])
    return class_rows if weights is None else [indices[weights[indices] > 0] for indices in class_rows]


def merge_labels(first: Array, second: Array) -> Array:
    """Return the sorted union of the sorted, distinct labels `first` and `second`, or `first` if they are equal."""
    if first.dtype == second.dtype and np.array_equal(first, second):
        return first
    if not (first.size and second.size):
        return first if first.size else second
    if isinstance(first[0], str | bytes) != isinstance(second[0], str | bytes):
        raise TypeError(f"The labels {second[:3]} are not of the same type as the previous labels {first[:3]}.")
    if first.dtype.kind in "iu" and second.dtype.kind in "iu":  # NumPy would promote uint64 and int64 to float64
        is_in_range = np.iinfo(first.dtype).min <= int(second[0]) and int(second[-1]) <= np.iinfo(first.dtype).max
        dtype = first.dtype if is_in_range else np.result_type(first, second)
        dtype = dtype if dtype.kind in "iu" else np.dtype(object)
        return np.union1d(first.astype(dtype), second.astype(dtype))
    return np.union1d(first, second)


def find_class_indices(classes: Array, labels: Array) -> Array:
    """Return the index of each of `labels` in the sorted `classes`, which must contain them all."""
    return classes.searchsorted(labels.astype(classes.dtype))


def check_label_vector(y: Data) -> Array:
    """Return the labels `y` as an array of shape (n,). Raise ValueError if `y` is None or has masked elements."""
    from sklearn.utils.validation import column_or_1d

    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    if np.ma.isMaskedArray(y) and np.ma.is_masked(y):
        raise ValueError(f"y has {np.ma.count_masked(y)} masked labels. Drop those rows.")
    vector = np.asarray(y)
    if vector.dtype.kind == "f" and isinstance(y, list | tuple) and (np.abs(vector) > 2**53).any():
        vector = np.array(y, dtype=object)  # float64 would merge distinct integers
    if vector.dtype.kind in "US" and isinstance(y, list | tuple):
        _find_classes(np.array(y, dtype=object).ravel())  # raises for a NaN or number that NumPy converted to a string
    return vector if vector.ndim == 1 else column_or_1d(vector, warn=True)


def encode_by_lookup(y: Array) -> tuple[Array, Array] | None:
    """Return the result of `encode_labels` for integers or characters within a small range, and None for other `y`."""
    if y.dtype.kind == "U" and y.dtype == "U1":
        encoding = encode_by_lookup(y.view(np.uint32))
        return encoding and (encoding[0].view(y.dtype), encoding[1])
    if y.dtype.kind not in "iu":
        return None
    min_label = y.item(y.argmin())
    max_label = y.item(y.argmax())
    if max_label - min_label >= _MAX_LOOKUP_RANGE or max_label >= 2**63:
        return None
    codes = np.empty(len(y), np.int32)
    if min_label:
        np.subtract(y, min_label, out=codes, dtype=np.int64, casting="unsafe")
    else:
        codes[...] = y
    is_present = np.zeros(max_label - min_label + 1, bool)
    start = 0
    while start < len(y):
        stop = start + min(start + _PROBE_ROW_COUNT, ChunkBudget.L2_CACHE)
        is_present[codes[start:stop].astype(np.intp)] = True
        if np.count_nonzero(is_present) == is_present.size:
            return np.arange(min_label, max_label + 1, dtype=y.dtype), codes
        start = stop
    classes = (is_present.nonzero()[0] + min_label).astype(y.dtype)
    return classes, remap_codes(codes, compute_compact_indices(is_present).astype(np.int32))


def remap_codes(codes: Array, new_codes: Array) -> Array:
    """Overwrite `codes` with `new_codes[codes]`, and return it. Both are int32."""
    for chunk in iterate_chunks(len(codes), 4, ChunkBudget.L2_CACHE):
        new_codes.take(codes[chunk], out=codes[chunk], mode="clip")  # the default mode would buffer `out`
    return codes


def _find_classes(y: Array) -> Array:
    """Return the sorted distinct labels of `y`. Raise for missing, continuous, complex or unorderable labels."""
    if y.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: y has dtype {y.dtype}. Use integers or strings as labels.")
    labels = list(set(y.tolist())) if y.dtype == object else np.unique(y)
    if any(map(is_missing_label, labels)):
        raise ValueError("Input y contains NaN or another missing label. Drop those rows.")
    if any(isinstance(label, float | np.floating) and not label.is_integer() for label in labels):
        raise ValueError(
            "Unknown label type: continuous. y contains non-integer or infinite values, like a regression target. "
            "If they are class labels, convert them to strings."
        )
    try:
        return np.sort(np.fromiter(labels, object)) if y.dtype == object else np.asarray(labels)
    except TypeError:
        type_names = sorted({type(label).__name__ for label in labels})
        raise TypeError(f"y mixes labels of the types {type_names}. Convert them to one type.") from None


def is_missing_label(label: object) -> bool:
    """Return whether `label` is None, NaN, NaT or pandas' NA."""
    return label is None or str(label != label) != "False"  # NA != NA is NA, which has no truth value


def check_weights(sample_weight: Data, row_count: int) -> Array | None:
    """Return `sample_weight` as float64 frequencies of shape (`row_count`,), or None if it is None."""
    if sample_weight is None:
        return None
    if np.iscomplexobj(np.asanyarray(sample_weight)):
        raise ValueError("Complex data not supported: sample_weight must be real.")
    weights = np.ma.filled(np.ma.asarray(sample_weight, dtype=np.float64), np.nan)
    weights = np.full(row_count, weights) if weights.ndim == 0 else np.ascontiguousarray(weights)
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X requires ({row_count},): one weight per row.")
    if not (weights.min() >= 0 and np.isfinite(weights.sum())):
        raise ValueError(
            "sample_weight must be finite and non-negative, because weights are frequencies. "
            f"Got values from {weights.min():g} to {weights.max():g}."
        )
    return weights


def compute_compact_indices(is_present: Array) -> Array:
    """Return each class's index among those where `is_present` is True. An absent class gets an adjacent index."""
    return np.maximum(is_present.cumsum() - 1, 0)


def drop_zero_weight_classes(classes: Array, codes: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return `classes` and `codes` without the classes whose `weights` sum to 0, unless all weights are 0."""
    if weights is None or not weights.any() or (is_present := np.bincount(codes, weights, len(classes)) > 0).all():
        return classes, codes
    return classes[is_present], compute_compact_indices(is_present).astype(np.int32)[codes]


def compute_sample_counts(weights: Array) -> Array:
    """Return the sample count for each of `weights`: an integer weight is a frequency, and any other counts as 1."""
    return np.where(weights == np.floor(weights), weights, 1)


def find_unused_label(labels: Array) -> Any:
    """Return a fill value for masked predictions that is not in `labels`, or None if there is no candidate.

    NumPy's default fill value can be truncated to a value that equals a class label.
    """
    candidates: Iterable[Any] = _FILL_VALUES.get(labels.dtype.kind, [])
    if labels.dtype.kind in "iu":
        limits = np.iinfo(labels.dtype)
        candidates = range(min(limits.max, int(np.ma.default_fill_value(0))), limits.min - 1, -1)
    used_labels = set(labels.tolist())
    return next((candidate for candidate in candidates if candidate not in used_labels), None)
