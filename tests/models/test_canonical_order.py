"""The sort by packed keys that puts holdout units in their canonical order."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd.models.selection.hashing import compute_row_keys, hash_rows
from fastgd.models.selection.splits import find_holdout_units
from fastgd.validation.rows import to_rows


@pytest.mark.parametrize("class_count", [1, 3, 70_000])
@pytest.mark.parametrize("offset", [0, 1e9, 1e14])  # the larger it is, the more projections share their leading bits
@pytest.mark.parametrize("row_count", [1, 1024])
def test_entries_are_distinct_rows_in_lexicographic_order(class_count, offset, row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 6)) + offset * rng.integers(2, size=(row_count, 1))
    codes = rng.integers(class_count, size=row_count, dtype=np.int32)
    copy_counts = rng.integers(1, 4, size=row_count)
    source_indices = rng.permutation(np.arange(row_count).repeat(copy_counts))
    table = to_rows(X[source_indices])
    units = find_holdout_units(table, codes[source_indices], groups=source_indices)

    keys = compute_row_keys(table, codes[source_indices], np.ones(len(table)))
    order = np.lexsort((hash_rows(table, keys.column_ranks), keys.projections, codes[source_indices]))
    expected = list(dict.fromkeys(source_indices[order]))
    assert_array_equal(source_indices[units.row_indices], expected)
    assert_array_equal(units.weights, copy_counts[expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("feature_count", [1, 3, 8, 17, 33, 301])
def test_copies_have_identical_projections_at_any_index(feature_count, dtype):
    """Only rows with tied projections are compared, so rounding must not depend on a row's alignment or chunk."""
    table = to_rows(np.tile(np.random.default_rng(0).normal(size=(7, feature_count)).astype(dtype), (203, 1)))
    projections = compute_row_keys(table, np.zeros(len(table), np.int32), np.ones(len(table))).projections
    assert_array_equal(projections, np.tile(projections[:7], 203))
