"""Encoding of long label vectors in linear time.

Equal labels are first grouped, by hashing or by their container's own codes. One label of each group then goes
through `validation.labels.encode_labels`, so the classes, their dtype and the errors are the same as without grouping.
"""

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.threads import allowed_jobs, get_thread_count, map_threads
from fastgd.chunking import iterate_chunks
from fastgd.kernels.fit.labels import get_encoding_kernel, get_string_address_kernel
from fastgd.validation import labels
from fastgd.validation.label_containers import compute_label_keys, has_key_collision, take_labels

_MIN_GROUPED_ROW_COUNT = 512  # fewer labels are faster to sort
_CHUNK_ROW_COUNT = 1 << 15
_PROBE_ROW_COUNT = 256


def encode_labels(y: Data, row_count: int) -> tuple[Array, Array]:
    """Return the sorted classes (K,) in the dtype of `y`, and the int32 class index of each row (`row_count`,)."""
    if row_count < _MIN_GROUPED_ROW_COUNT:
        return labels.encode_labels(y, row_count)
    if type(y) is not np.ndarray and (keys := compute_label_keys(y)) is not None:
        distinct_keys, group_indices = encode_labels(keys, row_count)
        group_rows = _find_group_rows(group_indices, len(distinct_keys))
        if not has_key_collision(y, group_rows, group_indices):
            return _encode_groups(y, group_rows, group_indices)
    is_string_list = isinstance(y, list | tuple) and len(y) > 0 and isinstance(y[0], str)
    if not (is_string_list or (type(y) is np.ndarray and y.ndim == 1)):
        y = labels.check_label_vector(y)
    labels.check_label_count(y, row_count)
    return (not is_string_list and labels.encode_by_lookup(y)) or _encode_groups(y, *_group_labels(y))


def _encode_groups(y: Data, group_rows: Array, group_indices: Array) -> tuple[Array, Array]:
    """Return the encoding of `y`, whose label i equals the label at `group_rows[group_indices[i]]`."""
    classes, group_codes = labels.encode_labels(take_labels(y, group_rows), len(group_rows))
    is_identity = np.array_equal(group_codes, np.arange(len(group_codes)))
    return classes, group_indices if is_identity else labels.remap_codes(group_indices, group_codes)


def _find_group_rows(group_indices: Array, group_count: int) -> Array:
    """Return the index of one row of each group. Every group must have a row."""
    group_rows = np.full(group_count, -1)
    start = 0
    while group_rows.min() < 0:
        stop = min(2 * start + _PROBE_ROW_COUNT, len(group_indices))
        group_rows[group_indices[start:stop]] = np.arange(start, stop)
        start = stop
    return group_rows


def _group_labels(y: Array | list[object] | tuple[object, ...]) -> tuple[Array, Array]:
    """Return a row of each group of equal labels, and each row's group index. Several groups can have equal labels."""
    group_indices = np.empty(len(y), np.int32)
    spans = list(iterate_chunks(len(y), 1, _CHUNK_ROW_COUNT))

    def group_span(span: slice) -> Array:
        return span.start + _group_chunk(y[span], group_indices[span]).astype(np.int64)

    chunk_rows = map_threads(group_span, spans, get_thread_count(allowed_jobs.get()))
    for span, previous_count in zip(spans[1:], np.cumsum(list(map(len, chunk_rows))).tolist(), strict=False):
        group_indices[span] += previous_count
    return np.concatenate(chunk_rows), group_indices


def _group_chunk(chunk: Array | list[object] | tuple[object, ...], group_indices: Array) -> Array:
    """Write the group index of each label of `chunk` to `group_indices`, and return the first row of each group."""
    addresses = np.empty(len(chunk), np.int64)
    lengths = np.empty(len(chunk), np.int64)
    # This list keeps the strings alive while their addresses are in use.
    items = _read_distinct_objects(chunk)
    if items is None or not get_string_address_kernel()(id(items), addresses, lengths):
        # An array's elements are compared as bytes, so objects are compared by identity.
        is_array = isinstance(chunk, np.ndarray) and chunk.dtype.kind != "T"
        array = np.ascontiguousarray(chunk) if is_array else np.fromiter(chunk, object, len(chunk))
        addresses = np.arange(array.ctypes.data, array.ctypes.data + array.nbytes, array.itemsize)
        lengths[:] = array.itemsize
    slots = np.zeros(2 << (len(chunk) - 1).bit_length(), np.int32)
    first_rows = np.empty(len(chunk), np.int32)
    return first_rows[: get_encoding_kernel()(addresses, lengths, slots, group_indices, first_rows)]


def _read_distinct_objects(chunk: Array | list[object] | tuple[object, ...]) -> list[object] | None:
    """Return `chunk` as a list, or None if it is an array whose equal labels mostly have equal bytes."""
    if not isinstance(chunk, np.ndarray):
        return chunk if type(chunk) is list else list(chunk)
    if chunk.dtype.kind == "O":
        has_shared_objects = len(set(map(id, chunk[:_PROBE_ROW_COUNT]))) < _PROBE_ROW_COUNT // 2
        return None if has_shared_objects else chunk.tolist()
    return chunk.tolist() if chunk.dtype.kind == "T" else None
