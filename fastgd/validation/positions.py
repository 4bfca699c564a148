"""Arrays with one table for each position: (n, d, *positions), or (n, voxels) with a neighborhood for each position."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.validation.dtypes import FLOAT64, KERNEL_DTYPES, get_machine_epsilon, raise_unsupported_dtype
from fastgd.validation.frames import is_frame
from fastgd.validation.rows import check_shape, from_tensor, is_tensor, to_rows


@dataclass(eq=False)
class PositionArray:
    """A validated array of shape (n, ...), and its machine epsilon. A flat index addresses one element of a row."""

    X: Array
    input_epsilon: float

    @classmethod
    def from_input(cls, X: Data) -> Self:
        """Validate `X`, and convert it to an aligned array of a dtype that the kernels read."""
        if type(X) is np.ndarray and X.dtype == FLOAT64 and X.flags.aligned and X.size and X.ndim > 1:
            return cls(X, get_machine_epsilon(FLOAT64))
        if is_frame(X):
            rows = to_rows(X)
            return cls(rows.read(0, len(rows)), float(np.min(rows.input_epsilon)))
        if hasattr(type(X), "tocsr"):
            raise TypeError("X is sparse, but dense data is required. Convert it with X.toarray().")
        if np.ma.is_masked(X):
            raise ValueError(
                f"X has {np.ma.count_masked(X)} masked elements. Drop those rows or positions, or fill them with "
                "X.filled(value)."
            )
        array = np.asarray(from_tensor(X))
        check_shape(array.shape, queries=True)
        input_epsilon = get_machine_epsilon(X.dtype if is_tensor(X) else array.dtype)
        if array.dtype.kind not in "biufO" and input_epsilon == get_machine_epsilon(FLOAT64):
            raise_unsupported_dtype(array.dtype)
        return cls(np.require(array, array.dtype if array.dtype in KERNEL_DTYPES else FLOAT64, "A"), input_epsilon)

    @functools.cached_property
    def first_elements(self) -> Array:
        """A view of the first element of each row, of shape (n,)."""
        index: Any = slice(None), *[0] * (self.X.ndim - 1)
        return np.asarray(self.X[index])

    def take_elements(self, rows: slice, flat_indices: Array) -> Array:
        """Return a copy of the elements at `flat_indices` in `rows`, of shape (m, *flat_indices.shape)."""
        index: Any = rows, *np.unravel_index(flat_indices, self.X.shape[1:])
        return np.asarray(self.X[index])

    def read_chunks(self, flat_indices: Array, row_count: int) -> Iterator[Array]:
        """Yield the elements at `flat_indices` of the first `row_count` rows, in chunks of rows."""
        chunks = iterate_chunks(row_count, flat_indices.size, ChunkBudget.L3_CACHE)
        return (self.take_elements(rows, flat_indices) for rows in chunks)


def format_flat_index(flat_index: int, row_shape: tuple[int, ...]) -> str:
    """Return the column and position of `flat_index` in a row of `row_shape`, for an error message."""
    column, *position = map(int, np.unravel_index(flat_index, row_shape))
    return f"{column} at position {tuple(position)}" if position else str(column)


@dataclass(eq=False)
class PositionGroup:
    """Positions with similar `feature_counts`. Each row of `flat_indices` is padded to d with its first index."""

    positions: Array
    flat_indices: Array  # (positions, d): the flat index of each feature
    feature_counts: Array  # (positions,): the feature counts, without padding

    def __len__(self) -> int:
        return len(self.positions)

    def take_positions(self, indices: slice | Array) -> PositionGroup:
        """Return the subgroup of the positions that `indices` selects."""
        return PositionGroup(self.positions[indices], self.flat_indices[indices], self.feature_counts[indices])


@functools.lru_cache(4)
def _build_dense_group(feature_count: int, position_count: int) -> PositionGroup:
    """Return one group of `position_count` positions with `feature_count` features each.

    The result is cached, so that fits of the same shape reuse the offsets that the backend caches for it.
    """
    flat_indices = np.arange(feature_count * position_count).reshape(feature_count, position_count).T
    return PositionGroup(np.arange(position_count), flat_indices, np.full(position_count, feature_count))


def build_position_groups(
    row_shape: tuple[int, ...], neighborhoods: Data
) -> tuple[tuple[int, ...], list[PositionGroup]]:
    """Return the shape of the positions and the groups that partition them, for rows of `row_shape`."""
    if neighborhoods is None:
        return row_shape[1:], [_build_dense_group(row_shape[0], math.prod(row_shape[1:]))]
    from scipy import sparse

    adjacency = sparse.csr_array(neighborhoods, copy=True)
    adjacency.sum_duplicates()
    adjacency.eliminate_zeros()
    if adjacency.ndim != 2 or row_shape != adjacency.shape[1:]:
        raise ValueError(
            f"neighborhoods has shape {adjacency.shape}, with a column for each voxel, so X must be (n, "
            f"{adjacency.shape[-1]}). Got rows of shape {row_shape}."
        )
    feature_counts = np.diff(adjacency.indptr).astype(np.int64)
    if not feature_counts.size or not feature_counts.all():
        empty_rows = np.flatnonzero(feature_counts == 0)[:5]
        raise ValueError(f"neighborhoods must have a nonzero element in every row, but rows {empty_rows} are empty.")
    size_bins = np.ceil(3 * np.log2((feature_counts + 3) // 4))  # three bins for each doubling of the feature count
    groups = []
    for size_bin in np.unique(size_bins):
        positions = np.flatnonzero(size_bins == size_bin)
        slots = np.arange(feature_counts[positions].max())
        offsets = slots * (slots < feature_counts[positions, None])
        flat_indices = adjacency.indices[adjacency.indptr[positions, None] + offsets]
        groups.append(PositionGroup(positions, flat_indices.astype(np.int64), feature_counts[positions]))
    return (len(feature_counts),), groups
