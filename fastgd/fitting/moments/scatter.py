"""Stacks of scatter matrices, stored as dense matrices, as low-rank factors where that is smaller, or as diagonals.

All three classes have the same methods. A group is a class, or all classes if the scatter is pooled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.validation.memory import check_memory


@dataclass(eq=False)
class DenseScatter:
    """One dense scatter matrix for each group."""

    stack: Array  # (groups, d, d)

    def __len__(self) -> int:
        return len(self.stack)

    @property
    def feature_count(self) -> int:
        """The feature count d."""
        return self.stack.shape[1]

    @property
    def max_row_count(self) -> int:
        """The largest row count of a group's factor, which is d for dense matrices."""
        return self.stack.shape[1]

    @property
    def row_counts(self) -> Array:
        """The row count of each group's factor, of shape (groups,)."""
        return np.full(len(self), self.feature_count)

    def compute_diagonals(self) -> Array:
        """Return the diagonal of each matrix, of shape (groups, d)."""
        return self.stack.diagonal(0, 1, 2)

    def to_matrices(self) -> Array:
        """Return the matrices, of shape (groups, d, d), without a copy."""
        return self.stack

    def sum_groups(self, weights: Array) -> Scatter:
        """Return the sum of the matrices times `weights`, of shape (groups,), as a single group."""
        return DenseScatter(np.einsum("g,gij->ij", weights, self.stack)[None])

    def take_groups(self, groups: Array) -> Scatter:
        """Return the scatter of the groups with the indices `groups`."""
        return DenseScatter(self.stack[groups])

    def select_columns(self, columns: Array) -> Scatter:
        """Return the scatter of the features with the indices `columns`."""
        # One gather, with no intermediate stack.
        flat_indices = (columns[:, None] * self.feature_count + columns).ravel()
        selected = self.stack.reshape(len(self), -1).take(flat_indices, axis=1)
        return DenseScatter(selected.reshape(len(self), len(columns), len(columns)))

    def project_onto(self, basis: Array) -> Scatter:
        """Return the scatter of the data's projection onto the rows of `basis`, of shape (m, d)."""
        return DenseScatter(basis @ self.stack @ basis.T)

    def remap_groups(self, target_groups: Array, group_count: int) -> Scatter:
        """Return `group_count` groups, with group g added to `target_groups[g]`, which is ascending or all zero."""
        if group_count == len(self):
            return self
        if group_count == 1:
            return self.sum_groups(np.ones(len(self)))
        stack = allocate_zero_stack(group_count, self.feature_count)
        stack[target_groups] = self.stack
        return DenseScatter(stack)

    def scale_weights(self, factor: float) -> Scatter:
        """Return the matrices times `factor`."""
        return DenseScatter(factor * self.stack)


@dataclass(eq=False)
class LowRankScatter:
    """Scatter matrices as factors: matrix g is V'V, where V is the block of the rows of `vectors` in group g."""

    vectors: Array  # (m, d)
    groups: Array  # (m,): the group of each row, ascending
    group_count: int  # the number of groups

    @classmethod
    def from_blocks(cls, blocks: Sequence[Array]) -> LowRankScatter:
        """Concatenate `blocks`, which holds one factor of shape (m_g, d) for each group."""
        return cls(np.concatenate(blocks), np.repeat(np.arange(len(blocks)), list(map(len, blocks))), len(blocks))

    @classmethod
    def create_empty(cls, group_count: int, feature_count: int) -> LowRankScatter:
        """Return `group_count` zero matrices, whose factors have no rows."""
        return cls(np.empty((0, feature_count)), np.empty(0, np.int64), group_count)

    def __len__(self) -> int:
        return self.group_count

    @property
    def feature_count(self) -> int:
        """The feature count d."""
        return self.vectors.shape[1]

    @cached_property
    def starts(self) -> Array:
        """The index of each group's first row, followed by the total row count, of shape (groups + 1,)."""
        return self.groups.searchsorted(np.arange(self.group_count + 1))

    @cached_property
    def row_counts(self) -> Array:
        """The row count of each group's factor, of shape (groups,)."""
        return np.diff(self.starts)

    @property
    def max_row_count(self) -> int:
        """The largest row count of a group's factor."""
        return int(self.row_counts.max())

    def get_block(self, group: int) -> Array:
        """Return a view of the factor of `group`, of shape (m_g, d)."""
        return self.vectors[self.starts[group] : self.starts[group + 1]]

    def pad_blocks(self, groups: slice, row_count: int) -> Array:
        """Return the factors of a range of `groups`, padded with zero rows to shape (groups, `row_count`, d)."""
        stack = np.zeros((groups.stop - groups.start, row_count, self.feature_count))
        rows = slice(self.starts[groups.start], self.starts[groups.stop])
        stack[np.arange(row_count) < self.row_counts[groups, None]] = self.vectors[rows]
        return stack

    def compute_diagonals(self) -> Array:
        """Return the diagonal of each matrix, of shape (groups, d)."""
        diagonals = np.zeros((self.group_count, self.feature_count))
        for group in self.row_counts.nonzero()[0].tolist():
            np.einsum("ij,ij->j", self.get_block(group), self.get_block(group), out=diagonals[group])
        return diagonals

    def to_matrices(self) -> Array:
        """Return the matrices as a new array of shape (groups, d, d)."""
        stack = allocate_zero_stack(self.group_count, self.feature_count)
        linear_algebra.add_outer_products(stack, self.vectors, self.groups)
        return stack

    def sum_groups(self, weights: Array) -> Scatter:
        """Return the sum of the matrices times `weights`, of shape (groups,), as a single group."""
        vectors = self.vectors if (weights == 1).all() else self.vectors * np.sqrt(weights)[self.groups, None]
        return sum_scatters([LowRankScatter(vectors, np.zeros_like(self.groups), 1)])

    def take_groups(self, groups: Array) -> Scatter:
        """Return the scatter of the groups with the indices `groups`."""
        if not len(groups):
            return LowRankScatter.create_empty(0, self.feature_count)
        return LowRankScatter.from_blocks([self.get_block(group) for group in groups])

    def select_columns(self, columns: Array) -> Scatter:
        """Return the scatter of the features with the indices `columns`."""
        return LowRankScatter(self.vectors.take(columns, axis=1), self.groups, self.group_count)

    def project_onto(self, basis: Array) -> Scatter:
        """Return the scatter of the data's projection onto the rows of `basis`, of shape (m, d)."""
        return LowRankScatter(self.vectors @ basis.T, self.groups, self.group_count)

    def remap_groups(self, target_groups: Array, group_count: int) -> Scatter:
        """Return `group_count` groups, with group g added to `target_groups[g]`, which is ascending or all zero."""
        return LowRankScatter(self.vectors, target_groups[self.groups], group_count)

    def scale_weights(self, factor: float) -> Scatter:
        """Return the matrices times `factor`."""
        return LowRankScatter(factor**0.5 * self.vectors, self.groups, self.group_count)

    def rotate_to_principal_axes(self) -> LowRankScatter:
        """Return each factor rotated to its principal axes, which preserves V'V but hides the training rows."""
        vectors = np.empty_like(self.vectors)

        def rotate_factors(row_count: int) -> None:
            row_mask = (self.row_counts == row_count)[self.groups]
            principal = compute_principal_vectors(self.vectors[row_mask].reshape(-1, row_count, self.feature_count))[1]
            padded = np.pad(principal, [(0, 0), (0, row_count - principal.shape[1]), (0, 0)])
            vectors[row_mask] = padded.reshape(-1, self.feature_count)

        linear_algebra.map_matrices(
            rotate_factors, np.unique(self.row_counts[self.row_counts > 0]).tolist(), self.feature_count
        )
        return LowRankScatter(vectors, self.groups, self.group_count)

    def __reduce__(self) -> tuple[Any, ...]:
        return LowRankScatter, (self.rotate_to_principal_axes().vectors, self.groups, self.group_count)


@dataclass(eq=False)
class DiagonalScatter:
    """Only the diagonal of each group's scatter matrix, which is sufficient for a model with diagonal covariances."""

    diagonals: Array  # (groups, d)

    def __len__(self) -> int:
        return len(self.diagonals)

    @property
    def feature_count(self) -> int:
        """The feature count d."""
        return self.diagonals.shape[1]

    @property
    def max_row_count(self) -> int:
        """The largest row count of a group's factor, which is d."""
        return self.feature_count

    @property
    def row_counts(self) -> Array:
        """The row count of each group's factor, of shape (groups,)."""
        return np.full(len(self), self.feature_count)

    def compute_diagonals(self) -> Array:
        """Return the diagonal of each matrix, of shape (groups, d), without a copy."""
        return self.diagonals

    def to_matrices(self) -> Array:
        """Raise ValueError, since the other elements are unknown."""
        raise build_diagonal_error()

    def project_onto(self, basis: Array) -> Scatter:
        """Raise ValueError, since the other elements are unknown."""
        raise build_diagonal_error()

    def sum_groups(self, weights: Array) -> DiagonalScatter:
        """Return the sum of the diagonals times `weights`, of shape (groups,), as a single group."""
        return DiagonalScatter(np.einsum("g,gj->j", weights, self.diagonals)[None])

    def take_groups(self, groups: Array) -> DiagonalScatter:
        """Return the scatter of the groups with the indices `groups`."""
        return DiagonalScatter(self.diagonals[groups])

    def select_columns(self, columns: Array) -> DiagonalScatter:
        """Return the scatter of the features with the indices `columns`."""
        return DiagonalScatter(self.diagonals.take(columns, axis=1))

    def remap_groups(self, target_groups: Array, group_count: int) -> DiagonalScatter:
        """Return `group_count` groups, with group g added to `target_groups[g]`, which is ascending or all zero."""
        if group_count == 1:
            return self.sum_groups(np.ones(len(self)))
        diagonals = np.zeros((group_count, self.feature_count))
        diagonals[target_groups] = self.diagonals
        return DiagonalScatter(diagonals)

    def scale_weights(self, factor: float) -> DiagonalScatter:
        """Return the diagonals times `factor`."""
        return DiagonalScatter(factor * self.diagonals)


Scatter = DenseScatter | LowRankScatter | DiagonalScatter


def build_diagonal_error() -> ValueError:
    """Return the error for an operation that needs more than a `DiagonalScatter`."""
    return ValueError(
        "This needs whole scatter matrices, but the statistics have diagonal=True, as those of a model with "
        'shrinkage=1 and target="diagonal" do. Compute them from the rows with diagonal=False, or call fit.'
    )


def is_low_rank_smaller(vector_count: int, group_count: int, feature_count: int) -> bool:
    """Return whether `vector_count` factor rows are fewer than half the rows of `group_count` dense matrices.

    A single group is compared with all `feature_count` rows. This selects the storage format, and affects no result.
    """
    return vector_count < max(group_count // 2, 1) * feature_count


def sum_scatters(parts: Sequence[Scatter]) -> Scatter:
    """Return the sum of `parts`, which have equal group and feature counts, in the smaller representation.

    The sum is diagonal if any part is.
    """
    if any(isinstance(part, DiagonalScatter) for part in parts):
        return DiagonalScatter(np.sum([part.compute_diagonals() for part in parts], axis=0))
    group_count = len(parts[0])
    feature_count = parts[0].feature_count
    stacks = [part.stack for part in parts if isinstance(part, DenseScatter)]
    low_rank_parts = [part for part in parts if isinstance(part, LowRankScatter)]
    low_rank_sum = low_rank_parts[0] if low_rank_parts else LowRankScatter.create_empty(group_count, feature_count)
    if len(low_rank_parts) > 1:
        groups = np.concatenate([part.groups for part in low_rank_parts])
        order = groups.argsort(kind="stable")
        low_rank_sum = LowRankScatter(
            np.concatenate([part.vectors for part in low_rank_parts])[order], groups[order], group_count
        )
    if not stacks:
        is_smaller = is_low_rank_smaller(len(low_rank_sum.vectors), group_count, feature_count)
        return low_rank_sum if is_smaller else DenseScatter(low_rank_sum.to_matrices())
    stack = stacks[0] + stacks[1] if len(stacks) > 1 else stacks[0].copy()
    for other in stacks[2:]:
        stack += other
    linear_algebra.add_outer_products(stack, low_rank_sum.vectors, low_rank_sum.groups)
    return DenseScatter(stack)


def compute_principal_vectors(factors: Array, out: Array | None = None) -> tuple[Array, Array]:
    """Return the principal components of V'V for each V in `factors`, of shape (..., m, d).

    They are the r = min(m, d) largest eigenvalues, descending, of shape (..., r), and the eigenvectors times the square
    roots of those eigenvalues, of shape (..., r, d).
    """
    if factors.shape[-2] > factors.shape[-1]:
        return compute_dense_principal_vectors(factors.mT @ factors, out)
    rotations = np.ascontiguousarray(np.linalg.eigh(factors @ factors.mT)[1].mT[..., ::-1, :])
    vectors = np.matmul(rotations, factors, out=out)
    return np.einsum("...ij,...ij->...i", vectors, vectors), vectors


def compute_dense_principal_vectors(matrices: Array, out: Array | None = None) -> tuple[Array, Array]:
    """Return the result of `compute_principal_vectors` for dense `matrices` of shape (..., d, d)."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    eigenvalues = np.maximum(eigenvalues[..., ::-1], 0)
    return eigenvalues, np.multiply(eigenvectors.mT[..., ::-1, :], np.sqrt(eigenvalues)[..., None], out=out)


def allocate_zero_stack(group_count: int, feature_count: int) -> Array:
    """Return zeros of shape (`group_count`, d, d), after checking the memory limit."""
    check_covariance_memory(group_count, feature_count)
    return np.zeros((group_count, feature_count, feature_count))


def check_covariance_memory(group_count: int, feature_count: int) -> None:
    """Raise MemoryLimitError if fitting `group_count` dense (d, d) covariances exceeds the memory limit."""
    remedy = "Use fewer features, or a model with fewer parameters: LDA or ModifiedQuadraticDiscriminant."
    check_memory((group_count, feature_count, feature_count), "Covariances", remedy, copies=3)
