"""Dictionary encoding of byte strings by a hash table. Strings are read in place, through their addresses."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.emitter import INDEX, INT32, Buffer, Emitter, Value, infer_void_type, register_primitive
from fastgd.kernels.compiler.pipeline import register_helper

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = np.uint64(32)
_POINTER = ir.IntType(8).as_pointer()


@functools.cache
def get_encoding_kernel() -> Callable[..., int]:
    """Return `encode_byte_strings`, compiled."""
    inputs = [make_input_type(np.int64)] * 2
    return compile_kernel(encode_byte_strings, *inputs, *[make_output_type(np.int32)] * 3)


@functools.cache
def get_string_address_kernel() -> Callable[..., bool]:
    """Return `find_string_addresses`, compiled."""
    return compile_kernel(find_string_addresses, types.int64, *[make_output_type(np.int64)] * 2)


def encode_byte_strings(
    addresses: np.ndarray, lengths: np.ndarray, slots: np.ndarray, codes: np.ndarray, first_rows: np.ndarray
) -> int:
    """Number the distinct strings in order of appearance, and return their count.

    String i is the `lengths[i]` bytes at `addresses[i]`. Its number is written to `codes[i]`, and the first i with each
    number to `first_rows`. `slots` must be zeroed, and its size must be a power of two above the number of strings.
    """
    distinct_count = 0
    for i in range(codes.size):
        address = addresses[i]
        length = lengths[i]
        slot = _hash_bytes(address, length) & (slots.size - 1)
        while slots[slot]:
            row = first_rows[slots[slot] - 1]
            if lengths[row] == length and _has_equal_bytes(address, addresses[row], length):
                break
            slot = (slot + 1) & (slots.size - 1)
        if not slots[slot]:
            first_rows[distinct_count] = i
            distinct_count += 1
            slots[slot] = distinct_count
        codes[i] = slots[slot] - 1
    return distinct_count


def find_string_addresses(list_address: int, addresses: np.ndarray, lengths: np.ndarray) -> bool:
    """Write the address and length of the UTF-8 bytes of each item of the list whose `id` is `list_address`.

    Return False if an item is not a str, or has no UTF-8 encoding. The addresses are valid while the items exist.
    """
    gil_state = _acquire_gil()
    is_complete = True
    for i in range(addresses.size):
        addresses[i] = _get_utf8_address(list_address, i, lengths)
        if not addresses[i]:
            _clear_python_error()
            is_complete = False
            break
    _release_gil(gil_state)
    return is_complete


@register_helper
def _hash_bytes(address: int, length: int) -> Any:
    state = _load_last_word(address, length)
    for offset in range(0, length - 8, 8):
        state = state * _MULTIPLIER
        state = state ^ (state >> _HALF_WORD) ^ _load_word(address + offset)
    state = (state ^ (state >> _HALF_WORD)) * _MULTIPLIER
    return np.int64(state >> _HALF_WORD)


@register_helper
def _has_equal_bytes(first: int, second: int, length: int) -> Any:
    difference = _load_last_word(first, length) ^ _load_last_word(second, length)
    for offset in range(0, length - 8, 8):
        difference |= _load_word(first + offset) ^ _load_word(second + offset)
    return not difference


@register_helper
def _load_last_word(address: int, length: int) -> Any:
    """Return a word that contains each of the last 8 bytes of a string. No byte outside the string is read."""
    if length >= 8:
        return _load_word(address + length - 8)
    if length >= 4:
        return _load_half_word(address) << _HALF_WORD | _load_half_word(address + length - 4)
    word = np.uint64(0)
    for offset in range(length):
        word = word << np.uint64(8) | _load_byte(address + offset)
    return word


def _build_load_primitive(bit_count: int) -> Any:
    """Return a primitive that loads the unsigned integer of `bit_count` bits at an unaligned address, as uint64."""

    def load_integer(emitter: Emitter, address: Value) -> Value:
        integer_type = ir.IntType(bit_count)
        pointer = emitter.builder.inttoptr(address, integer_type.as_pointer())
        return emitter.builder.zext(emitter.builder.load(pointer, align=1, typ=integer_type), INDEX)

    return register_primitive(lambda address: types.uint64)(load_integer)


_load_byte = _build_load_primitive(8)
_load_half_word = _build_load_primitive(32)
_load_word = _build_load_primitive(64)


# These call functions of CPython's stable ABI.
@register_primitive(lambda: types.int32)
def _acquire_gil(emitter: Emitter) -> Value:
    return emitter.call_function("PyGILState_Ensure", INT32, [])


@register_primitive(infer_void_type)
def _release_gil(emitter: Emitter, gil_state: Value) -> None:
    emitter.call_function("PyGILState_Release", ir.VoidType(), [emitter.builder.trunc(gil_state, INT32)])


@register_primitive(infer_void_type)
def _clear_python_error(emitter: Emitter) -> None:
    emitter.call_function("PyErr_Clear", ir.VoidType(), [])


@register_primitive(lambda list_address, index, lengths: types.int64)
def _get_utf8_address(emitter: Emitter, list_address: Value, index: Value, lengths: Buffer) -> Value:
    """Return the address of the UTF-8 bytes of a list's item `index`, or 0. Write their count to `lengths[index]`."""
    builder = emitter.builder
    item = emitter.call_function("PyList_GetItem", _POINTER, [builder.inttoptr(list_address, _POINTER), index])
    pointer = emitter.call_function("PyUnicode_AsUTF8AndSize", _POINTER, [item, lengths.get_address(index)])
    return builder.ptrtoint(pointer, INDEX)
