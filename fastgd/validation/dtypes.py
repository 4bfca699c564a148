"""The dtypes that the kernels read, and the machine epsilon of input dtypes."""

import functools
from typing import NoReturn

import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
KERNEL_DTYPES = frozenset(map(np.dtype, ["f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_FRACTION_BITS = {"float8_e5": 2, "float8_e4": 3, "bfloat16": 7, "float16": 10, "float32": 23}


def get_result_dtype(input_dtype: np.dtype) -> np.dtype:
    """Return float32 if `input_dtype` is float32, and float64 otherwise."""
    return FLOAT32 if input_dtype.char == "f" else FLOAT64


@functools.cache
def get_machine_epsilon(dtype: object) -> float:
    """Return the machine epsilon of a floating-point `dtype` of any library, or that of float64 for other dtypes."""
    name = getattr(dtype, "name", str(dtype)).lower().removeprefix("torch.")
    return 2.0 ** -next((bits for prefix, bits in _FRACTION_BITS.items() if name.startswith(prefix)), 52)


def raise_unsupported_dtype(dtype: object, column: object = None) -> NoReturn:
    """Raise ValueError for an unsupported `dtype` of X, and name the `column` if it is given."""
    location = "" if column is None else f" in column {column!r}"
    if "complex" in str(dtype):
        raise ValueError(
            f"Complex data not supported: X has dtype {dtype}{location}. Pass the real and imaginary parts as "
            "separate columns."
        )
    raise ValueError(
        f"X must hold numbers of at most 64 bits. Got dtype {dtype}{location}. Encode or convert such columns first."
    )
