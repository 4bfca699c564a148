"""The hashing kernel against the same formula in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd.models.selection.hashing import hash_rows
from fastgd.validation.rows import to_rows


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
@pytest.mark.parametrize("order", "CF")
def test_kernel_hashes_of_large_table_match_numpy_hashes_of_batches(dtype, order):
    X = np.random.default_rng(0).normal(0, 100, (40_000, 11)).astype(dtype, order)
    if dtype is not np.int16:
        X[0, :3] = -np.nan, -0.0, np.inf
    expected = np.concatenate([hash_rows(to_rows(batch)) for batch in np.split(X, 40)])
    assert_array_equal(hash_rows(to_rows(X)), expected)
