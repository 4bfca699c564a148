"""The one representation of a basis expansion: piecewise-linear functions of single columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array


class ColumnFunction(NamedTuple):
    """A vector-valued function of one column. It interpolates between its knots, and is constant beyond them.

    With a knot at each category code it is a lookup table, so it also represents one-hot and target encodings.
    """

    column: int
    knots: Array  # (m,), strictly ascending
    values: Array  # (m + 1, width): the outputs at each knot, and then those for NaN


@dataclass(frozen=True, eq=False)
class Basis:
    """The arrays of B `ColumnFunction`s, concatenated. Its outputs are theirs, in order."""

    columns: Array  # (B,) int64
    knot_counts: Array  # (B,) int64
    widths: Array  # (B,) int64
    knots: Array
    values: Array  # each function's `values`, in C order

    @classmethod
    def from_functions(cls, functions: list[ColumnFunction]) -> Self:
        """Return the basis whose outputs are those of `functions`."""
        return cls(
            columns=np.array([function.column for function in functions], np.int64),
            knot_counts=np.array([len(function.knots) for function in functions], np.int64),
            widths=np.array([function.values.shape[1] for function in functions], np.int64),
            knots=np.concatenate([np.empty(0), *(function.knots for function in functions)]),
            values=np.concatenate([np.empty(0), *(function.values.ravel() for function in functions)]),
        )

    @cached_property
    def output_count(self) -> int:
        """The number of outputs."""
        return int(self.widths.sum())

    @property
    def source_columns(self) -> Array:
        """The input column of each output, of shape (output_count,)."""
        return self.columns.repeat(self.widths)
