"""Duplicate rows, as after oversampling. A fold must not train on a duplicate of a test row."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.selection.hashing import hash_rows
from fastgd.models.selection.splits import find_holdout_units
from fastgd.validation.positions import PositionArray
from fastgd.validation.rows import to_rows


def find_copy_ids(data: PositionArray, codes: Array) -> Array | None:
    """Return (n,) IDs that are equal for duplicate rows of `data`, or None if the rows are independent draws."""
    row_count = len(codes)
    # One element of each row rules out duplicates in most continuous data.
    if len(np.unique(data.first_elements)) == row_count:
        return None
    table = to_rows(data.X.reshape(row_count, -1))
    distinct_hashes, copy_ids = np.unique(hash_rows(table), return_inverse=True)
    if len(distinct_hashes) == row_count:
        return None
    # Equal rows of discrete features are independent draws, and count as units of their own.
    merged_count = row_count - find_holdout_units(table, codes).unit_count
    return copy_ids if 2 * merged_count > row_count - len(distinct_hashes) else None
