"""Zero-copy conversion between CuPy arrays and PyTorch tensors, on the caller's device and stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastgd.arrays import Array, Data
from fastgd.validation.dtypes import FLOAT32, FLOAT64, raise_unsupported_dtype

Tensor = Any

TENSOR_DTYPES = {FLOAT32: torch.float32, FLOAT64: torch.float64}
_INTEGER_DTYPES_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_tensor(array: Data) -> Tensor:
    """Return a PyTorch or CuPy `array` as a detached tensor. Only negative strides require a copy."""
    if isinstance(array, torch.Tensor):
        return array.detach().resolve_neg()
    # DLPack rejects managed memory and the per-thread stream. `use_array_device` has selected CuPy's stream.
    return torch.as_tensor(
        array.copy() if min(array.strides, default=0) < 0 else array, device=f"cuda:{array.device.id}"
    )


def as_real_tensor(array: Data) -> Tensor:
    """Return `array` as a tensor, with bool viewed as uint8. Raise an error if it is sparse or complex."""
    tensor = as_tensor(array)
    if tensor.layout != torch.strided:
        raise TypeError("X is sparse, but dense data is required. Convert it with X.to_dense().")
    if tensor.is_complex():
        raise_unsupported_dtype(tensor.dtype)
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def convert_to_array_library(original: Data, tensor: Tensor) -> Data:
    """Return `tensor` as an array of the same library as `original`."""
    if isinstance(original, torch.Tensor):
        return tensor
    import cupy

    return cupy.asarray(tensor)


def to_device(values: Array, device: Any, dtype: Any = None) -> Tensor:
    """Return a copy of the host array `values` on `device`, optionally converted to `dtype`."""
    return torch.from_numpy(values.copy()).to(device=device, dtype=dtype)


def take_rows(X: Tensor, indices: Tensor) -> Tensor:
    """Return `X[indices]`, also for the unsigned and float8 dtypes that PyTorch cannot index."""
    return X.view(_INTEGER_DTYPES_BY_ITEMSIZE[X.itemsize])[indices].view(X.dtype)


def pad_with_zeros(tensor: Tensor, *shape: int) -> Tensor:
    """Return a copy of `tensor` that is zero-padded to `shape` at the end of each axis."""
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def count_blocks(size: int, block_size: int) -> int:
    """Return the number of blocks of `block_size` that cover `size`, and at least 1."""
    return max(1, -(-size // block_size))


def choose_block_size(size: int, max_size: int) -> int:
    """Return the smallest power of four that is at least 4 and `min(size, max_size)`.

    Each distinct block size compiles another kernel, so the choices are few.
    """
    block_size = 4
    while block_size < min(size, max_size):
        block_size *= 4
    return block_size


@contextlib.contextmanager
def use_array_device(array: Data) -> Iterator[None]:
    """Make PyTorch and Triton use the device and current stream of `array`, with autocast disabled."""
    with contextlib.ExitStack() as stack:
        if isinstance(array, torch.Tensor):
            if array.is_cuda:
                stack.enter_context(torch.cuda.device(array.device))
        else:
            import cupy

            stack.enter_context(array.device)
            stack.enter_context(torch.cuda.device(array.device.id))
            pointer = cupy.cuda.get_current_stream().ptr
            stream = torch.cuda.ExternalStream(pointer) if pointer else torch.cuda.default_stream()
            stack.enter_context(torch.cuda.stream(stream))
        for device_type in ("cuda", "cpu"):
            if torch.is_autocast_enabled(device_type):  # autocast would run the products in half precision
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
