"""The pairwise update of class means and scatter, with and without batch axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd.fitting.moments.accumulation import merge_means


def compute_moments(X, y):
    """Return the counts (3,), means (..., 3, d) and scatter (..., 3, d, d) of the classes of X (..., n, d)."""
    counts = np.bincount(y, minlength=3).astype(float)
    indicators = np.eye(3)[y].T
    means = indicators @ X / np.maximum(counts, 1)[:, None]
    residuals = X - means[..., y, :]
    return counts, means, np.einsum("kn,...ni,...nj->...kij", indicators, residuals, residuals)


@pytest.mark.parametrize("batch_shape", [(), (5,), (2, 3)])
def test_merged_moments_equal_moments_of_all_rows(batch_shape):
    X = np.random.default_rng(0).normal(size=(*batch_shape, 30, 4))
    y = np.arange(30) // 10
    first_counts, first_means, first_scatter = compute_moments(X[..., :13, :], y[:13])
    second_counts, second_means, second_scatter = compute_moments(X[..., 13:, :], y[13:])
    _, expected_means, expected_scatter = compute_moments(X, y)

    merged = merge_means(first_counts, first_means, second_counts, second_means)
    scatter = first_scatter + second_scatter
    factors = merged.scatter_factors
    scatter[..., merged.shared_classes, :, :] += factors[..., :, None] * factors[..., None, :]
    assert merged.shared_classes.tolist() == [1]
    assert_allclose(merged.means, expected_means, atol=1e-14)
    assert_allclose(scatter, expected_scatter, atol=1e-13)
