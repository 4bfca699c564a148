"""The fused kernel of the radial projection."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastgd.backends.radial import project_radial
from fastgd.scoring.radial import RadialProjection


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-13)])
@pytest.mark.parametrize(("feature_count", "landmark_count", "output_count"), [(1, 1, 1), (7, 30, 4), (40, 129, 9)])
def test_projection_matches_formula_in_any_batch(dtype, tolerance, feature_count, landmark_count, output_count):
    rng = np.random.default_rng(0)
    X = 100 + rng.random((150, feature_count))
    scales = rng.uniform(1, 3, feature_count) / np.sqrt(feature_count)
    scales[3::4] = 0  # these columns are skipped
    radial = RadialProjection(scales, X[:landmark_count] * scales, rng.normal(size=(landmark_count, output_count)))
    expected = np.exp(-cdist(X * scales, radial.landmarks, "sqeuclidean")) @ radial.coefficients
    actual = project_radial(radial, X, np.dtype(dtype))
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.sqrt(landmark_count))
    assert_array_equal(project_radial(radial, X[77:78], np.dtype(dtype)), actual[77:78])
