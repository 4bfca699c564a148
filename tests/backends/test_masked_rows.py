"""The values under a mask affect no output, whether the masked rows are skipped or scored and then overwritten."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.samples import LDA, QDA


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("masked_fraction", [0.02, 0.95])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("estimator_class", "d", "class_count"), [(LDA, 4, 3), (LDA, 128, 64), (QDA, 32, 12)])
@pytest.mark.slow
def test_masked_values_affect_no_output(estimator_class, d, class_count, dtype, masked_fraction):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % class_count
    X = (rng.normal(size=(len(y), d)) + 2 * rng.normal(size=(class_count, d))[y]).astype(dtype)
    model = estimator_class().fit(X.astype(float), np.char.add("class ", y.astype(str)))
    row_mask = rng.random(len(X)) < masked_fraction
    queries = np.ma.MaskedArray(X.copy(), row_mask[:, None] & (np.arange(d) == 1))
    queries.data[row_mask, 1] = rng.choice([np.nan, np.inf, np.finfo(dtype).min, 0], row_mask.sum())

    expected = model.predict(X)
    labels = model.predict(queries)
    assert_array_equal(labels.mask, row_mask)
    assert_array_equal(labels.data, np.where(row_mask, "", expected))
    for method in (model.predict_proba, model.mahalanobis):
        assert_allclose(method(queries).data, np.where(row_mask[:, None], 0, method(X)), rtol=1e-4, atol=1e-5)

    queries.data[row_mask.argmin(), 2] = np.nan
    with pytest.raises(ValueError, match="NaN, in column 2"):
        model.predict(queries)
