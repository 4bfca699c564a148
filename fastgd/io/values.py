"""Type-preserving encoding of constructor arguments and class labels as JSON and NumPy arrays."""

import inspect
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.dispatch import to_host
from fastgd.io.reader import check_condition
from fastgd.registry import ESTIMATORS, import_estimator
from fastgd.validation.decision_parameters import convert_to_label_mapping

Header = dict[str, Any]


def _find_allowed_class(name: str) -> Any:
    """Return the fastgd estimator, scikit-learn covariance estimator or splitter called `name`, or None.

    This allowlist prevents a file from instantiating any other class.
    """
    if name in ESTIMATORS:
        return import_estimator(name)
    from sklearn import covariance, model_selection  # slow to import, and few files need them

    candidate = vars(covariance).get(name) or vars(model_selection).get(name)
    if not isinstance(candidate, type):
        return None
    return candidate if issubclass(candidate, covariance.EmpiricalCovariance) or hasattr(candidate, "split") else None


def encode_value(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """Return `value` as JSON data, and add its arrays to `arrays`. `name` identifies it in error messages."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if (mapping := convert_to_label_mapping(value)) is not None:
        return {"dict": [[encode_value(item, name, arrays) for item in pair] for pair in mapping.items()]}
    if isinstance(value, list | tuple | range):
        return {"list" if isinstance(value, list) else "tuple": [encode_value(item, name, arrays) for item in value]}
    if _find_allowed_class(type(value).__name__) is type(value):
        attributes = {**getattr(value, "cvargs", {}), **vars(value)}  # repeated splitters store some in `cvargs`
        arguments = {
            key: encode_value(attributes[key], name, arrays) for key in inspect.signature(type(value)).parameters
        }
        return {"object": [type(value).__name__, arguments]}
    if hasattr(value, "tocsr"):
        matrix = value.tocsr()
        components = matrix.data, matrix.indices, matrix.indptr, matrix.shape
        return {"sparse": [encode_value(item, name, arrays) for item in components]}
    if not hasattr(value, "__array__"):
        raise TypeError(
            f"{name} contains a {type(value).__name__}, which cannot be saved without pickle. Use numbers or strings "
            "for labels. Reset an argument with set_params, which preserves the fitted state."
        )
    array = np.asarray(to_host(value))
    if array.dtype.hasobject:
        items = [encode_value(item, name, arrays) for item in array.ravel()]
        return {"objects": [array.dtype.kind, list(array.shape), items]}
    key = f"value/{len(arrays)}"
    arrays[key] = array
    return {"scalar" if isinstance(value, np.generic) else "array": key}


def decode_value(encoded: Any, arrays: dict[str, Array]) -> Any:
    """Return the value that `encode_value` converted to `encoded`, looking up its array keys in `arrays`."""
    match encoded:
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"list": items}:
            return [decode_value(item, arrays) for item in items]
        case {"dict": pairs}:
            return {decode_value(label, arrays): decode_value(item, arrays) for label, item in pairs}
        case {"tuple": items}:
            return tuple(decode_value(item, arrays) for item in items)
        case {"object": [name, arguments]}:
            return _find_allowed_class(name)(**{key: decode_value(value, arrays) for key, value in arguments.items()})
        case {"objects": [kind, shape, items]}:
            check_condition(kind in ("O", "T"), f"an object array has the dtype {kind!r}")
            return np.fromiter((decode_value(item, arrays) for item in items), object).astype(kind).reshape(shape)
        case {"sparse": [*components, shape]}:
            from scipy import sparse

            matrix = sparse.csr_array(
                tuple(decode_value(item, arrays) for item in components), decode_value(shape, arrays)
            )
            matrix.check_format()
            return matrix
        case {"scalar": key}:
            return arrays[key][()]
        case {"array": key}:
            return arrays[key]
        case dict() | list():
            raise ValueError(f"header value {encoded!r} has an unknown encoding")
    return encoded


def encode_mapping(values: dict[str, Any], arrays: dict[str, Array]) -> Header:
    """Return `values` with `encode_value` applied to each value. Their arrays are added to `arrays`."""
    return {name: encode_value(value, name, arrays) for name, value in values.items()}


def decode_mapping(encoded: Header, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return `encoded` with `decode_value` applied to each value, looking up array keys in `arrays`."""
    return {name: decode_value(value, arrays) for name, value in encoded.items()}


def decode_classes(header: Header, arrays: dict[str, Array]) -> Array:
    """Return the (K,) class labels in `header`, which must be sorted and unique."""
    classes = decode_value(header["classes"], arrays)
    check_condition(
        classes.ndim == 1 and np.array_equal(classes, np.unique(classes)), "classes must be sorted and unique"
    )
    return classes
