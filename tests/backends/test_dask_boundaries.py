"""Dask arrays whose block sizes are unknown, and whose block counts are equal."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from tests.samples import QDA, make_blobs

X, Y, _ = make_blobs((100, 100, 100))
WEIGHTS = np.arange(300) % 3.0


def build_unsized_array(values, sizes):
    array = da.from_array(values, (sizes, *values.shape[1:]))
    return array[da.ones(len(values), chunks=(sizes,), dtype=bool)]


@pytest.mark.parametrize("label_sizes", [(100, 100, 100), (90, 100, 110), (0, 150, 150)])
@pytest.mark.parametrize("weight_sizes", [(100, 100, 100), (101, 100, 99)])
def test_different_boundaries_match_in_memory_result(label_sizes, weight_sizes):
    rows = build_unsized_array(X, (100, 100, 100))
    labels = build_unsized_array(Y, label_sizes)
    weights = build_unsized_array(WEIGHTS, weight_sizes)
    expected = QDA().fit(X, Y, WEIGHTS)
    assert_allclose(QDA().fit(rows, labels, weights).means_, expected.means_)
    assert_allclose(QDA().partial_fit(rows, labels, sample_weight=weights).means_, expected.means_)
    assert_allclose(expected.score(rows, labels, weights), expected.score(X, Y, WEIGHTS))
    detector = fastgd.MahalanobisDetector().fit(rows, sample_weight=weights)
    assert_allclose(detector.location_, np.average(X, axis=0, weights=WEIGHTS))


def test_shifted_block_of_equal_size_raises_no_spurious_error():
    rows = build_unsized_array(np.where(WEIGHTS[:, None] > 0, X, np.nan), (100, 100, 100))
    model = QDA().fit(rows, build_unsized_array(Y, (100, 100, 100)), build_unsized_array(WEIGHTS, (101, 100, 99)))
    assert_allclose(model.means_, QDA().fit(X, Y, WEIGHTS).means_)


def test_fit_accepts_image_with_unknown_block_sizes():
    model = QDA().fit(
        build_unsized_array(X.reshape(15, 20, 4), (5, 10)), build_unsized_array(Y.reshape(15, 20), (8, 7))
    )
    assert_allclose(model.means_, QDA().fit(X, Y).means_)


def test_different_row_counts_raise():
    with pytest.raises(ValueError, match=r"X has 300 rows, but y has shape \(299,\)"):
        QDA().fit(build_unsized_array(X, (150, 150)), build_unsized_array(Y[1:], (150, 149)))
