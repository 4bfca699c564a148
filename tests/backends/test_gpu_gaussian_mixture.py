"""`GaussianMixture` on GPU arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd import GaussianMixture
from tests.backends.device import pytestmark as pytestmark
from tests.backends.device import to_tensor
from tests.mixture_reference import COVARIANCE_TYPES
from tests.samples import make_blobs

X, _, QUERIES = make_blobs(spread=2)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_matches_cpu(covariance_type):
    weights = np.arange(90) % 3
    expected = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X, sample_weight=weights)
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    model.fit(to_tensor(X.reshape(9, 10, 4)), sample_weight=to_tensor(weights.reshape(9, 10)))
    for method in ("predict", "predict_proba", "score_samples", "mahalanobis"):
        assert_allclose(getattr(model, method)(to_tensor(QUERIES)).cpu(), getattr(expected, method)(QUERIES), atol=1e-9)
    assert_allclose(model.bic(to_tensor(QUERIES)), expected.bic(QUERIES))
