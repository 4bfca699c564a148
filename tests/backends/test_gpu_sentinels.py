"""The penalty for no-data sentinels on the GPU backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from tests.backends.device import pytestmark as pytestmark
from tests.backends.device import to_tensor


@pytest.mark.slow
@pytest.mark.parametrize("positions", [(), (2,)])
def test_sentinel_penalty_matches_cpu(positions):
    X = np.random.default_rng(0).uniform(0, 20_000, (120, 3, *positions))
    X[::20, 1] = -999
    model = fastgd.MahalanobisDetector()
    model = fastgd.PerPosition(model).fit(X) if positions else model.fit(to_tensor(X))
    assert (model.predict(to_tensor(X))[::20] == -1).all()
    for method in ("predict", "mahalanobis", "decision_function"):
        assert_allclose(getattr(model, method)(to_tensor(X)).cpu(), getattr(model, method)(X), rtol=1e-6)
