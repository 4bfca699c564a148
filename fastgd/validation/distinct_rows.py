"""Counting of distinct rows. The rank of the scatter is no substitute, since duplicate columns also lower it."""

import zlib

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.rows import ReadColumns, drop_zero_weight_rows


def has_distinct_rows(read_columns: ReadColumns, weights: Array | None, shape: tuple[int, int], min_count: int) -> bool:
    """Return whether a table of `shape` has at least `min_count` distinct rows of positive weight."""
    n, d = shape
    # Cheapest first: one column of the first rows, all columns of the first rows, and the full table.
    for columns, row_count in (
        (np.array([d // 2]), min_count + 8 + min_count // 8),
        (np.arange(d), 2 * min_count),
        (np.arange(d), n),
    ):
        keys = set[float]()
        for chunk in drop_zero_weight_rows(read_columns(columns, min(row_count, n)), weights):
            keys.update(chunk[:, 0].tolist() if columns.size == 1 else map(zlib.crc32, np.ascontiguousarray(chunk)))
            if len(keys) >= min_count:
                return True
    return False
