"""Validated access to the arrays of a file. Kernels do not check bounds, so every array is checked here."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from fastgd.arrays import Array

Shape = tuple[int | Container[int], ...]  # for each axis, its length or the set of allowed lengths
ANY_LENGTH = range(1 << 62)
POSITIVE_LENGTH = ANY_LENGTH[1:]
MIN_POSITIVE = 1e-300  # the lower bound of a value that is used as a divisor


def check_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` if `condition` is false."""
    if not condition:
        raise ValueError(message)


def prefix_keys(prefix: str, values: Mapping[str, Any]) -> dict[str, Array]:
    """Return `values` as arrays under the file keys "`prefix`/key", omitting those that are None."""
    return {f"{prefix}/{key}": np.asarray(value) for key, value in values.items() if value is not None}


def select_arrays(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Return the `arrays` whose file keys are "`prefix`/key", under those keys. This inverts `prefix_keys`."""
    return {key.removeprefix(f"{prefix}/"): array for key, array in arrays.items() if key.startswith(f"{prefix}/")}


class ArrayReader:
    """A reader of `arrays` by key, which validates the dtype, shape and value range of each array that it returns."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays

    def __contains__(self, key: str) -> bool:
        return key in self._arrays

    def read_array(
        self, key: str, shape: Shape | None, dtype: type = np.float64, low: float = -np.inf, high: float | None = None
    ) -> Array:
        """Return the C-contiguous array `key`, or raise ValueError if it is missing or invalid.

        Values must be in [`low`, `high`], and finite if `high` is None. A `shape` of None allows any shape.
        """
        check_condition(key in self, f"array {key} is missing")
        array = self._arrays[key]
        has_dtype = array.dtype.newbyteorder("=") == dtype
        check_condition(has_dtype, f"array {key} has dtype {array.dtype}; expected {dtype.__name__}")
        has_shape = shape is None or _matches_shape(array, shape)
        check_condition(has_shape, f"array {key} has the wrong shape, {array.shape}; expected {shape}")
        in_range = (array >= low) & (np.isfinite(array) if high is None else array <= high)
        check_condition(in_range.all(), f"array {key} has values that are not finite or not in [{low}, {high}]")
        return np.asarray(array, dtype, order="C")

    def read_optional_array(
        self, key: str, shape: Shape | None, dtype: type = np.float64, low: float = -np.inf, high: float | None = None
    ) -> Array | None:
        """Return the result of `read_array`, or None if the file has no array `key`."""
        return self.read_array(key, shape, dtype, low, high) if key in self else None

    def read_integer(self, key: str, low: float = -np.inf, high: float | None = None) -> int:
        """Return the int64 scalar `key`, which must be in [`low`, `high`]."""
        return int(self.read_array(key, (), np.int64, low, high))

    def read_flag(self, key: str) -> bool:
        """Return the Boolean scalar `key`."""
        return bool(self.read_array(key, (), np.bool_))


def _matches_shape(array: Array, shape: Shape) -> bool:
    return array.ndim == len(shape) and all(
        length == allowed if isinstance(allowed, int) else length in allowed
        for length, allowed in zip(array.shape, shape, strict=True)
    )
