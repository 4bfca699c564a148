"""Splitting long loops into chunks whose temporary arrays have a bounded size."""

from collections.abc import Iterator
from enum import IntEnum


class ChunkBudget(IntEnum):
    """The maximum number of elements in one temporary array."""

    L2_CACHE = 1 << 17  # for several passes over the same chunk
    L3_CACHE = 1 << 19  # for matrix products, which need more rows to reach full speed
    HOST_MEMORY = 1 << 21  # for conversions and other work with a high fixed cost per chunk
    DEVICE_MEMORY = 1 << 26  # for a GPU, where each chunk costs kernel launches


def compute_chunk_size(elements_per_item: int, budget: int) -> int:
    """Return the number of items of `elements_per_item` elements that fit in `budget` elements, and at least 1."""
    return max(1, budget // max(elements_per_item, 1))


def iterate_chunks(item_count: int, elements_per_item: int, budget: int) -> Iterator[slice]:
    """Yield consecutive slices that cover `range(item_count)`, each within `budget` elements."""
    chunk_size = compute_chunk_size(elements_per_item, budget)
    return (slice(start, min(start + chunk_size, item_count)) for start in range(0, item_count, chunk_size))
