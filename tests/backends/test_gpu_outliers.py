"""Outliers, unknown classes, missing values and rasters on the GPU backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests.backends.device import pytestmark as pytestmark
from tests.backends.device import to_tensor
from tests.samples import QDA, make_blobs

X, Y, QUERIES = make_blobs((40, 40, 40), spread=2)
QUERIES[:5] += 30


@pytest.mark.slow
def test_detector_matches_cpu():
    model = fastgd.MahalanobisDetector().fit(to_tensor(X.reshape(10, 12, 4)))
    expected = fastgd.MahalanobisDetector().fit(X)
    for method in ("predict", "mahalanobis", "score_samples", "decision_function", "contributions"):
        assert_allclose(getattr(model, method)(to_tensor(QUERIES)).cpu(), getattr(expected, method)(QUERIES), atol=1e-9)


@pytest.mark.slow
def test_fit_skips_masked_labels_in_raster():
    model = QDA().fit(to_tensor(X.reshape(10, 12, 4)), np.ma.masked_equal(Y, 1).reshape(10, 12))
    assert_allclose(model.means_, QDA().fit(X, Y).means_[[0, 2]])


@pytest.mark.slow
def test_rejection_matches_cpu():
    model = fastgd.RejectingClassifier(QDA(), unknown=-1).fit(X, Y)
    assert_array_equal(model.predict(to_tensor(QUERIES)).cpu(), model.predict(QUERIES))
    string_model = fastgd.RejectingClassifier(QDA()).fit(X, Y.astype(str))
    assert string_model.predict(to_tensor(QUERIES)).tolist() == string_model.predict(QUERIES).tolist()
    with pytest.raises(TypeError, match="no mask"):
        model.set_params(unknown=None).predict(to_tensor(QUERIES))


def test_cpu_only_options_raise_on_gpu():
    model = QDA(missing="marginalize").fit(to_tensor(X), Y)
    incomplete = to_tensor(np.where(X > 3, np.nan, X))
    assert_array_equal(model.predict(to_tensor(X)).cpu(), model.predict(X))
    for call in (
        lambda: model.predict(incomplete),
        lambda: model.fit(incomplete, Y),
        lambda: QDA(robust=True).fit(to_tensor(X), Y),
    ):
        with pytest.raises(ValueError, match="on a GPU"):
            call()


@pytest.mark.slow
def test_per_class_rejection_matches_cpu():
    model = fastgd.RejectingClassifier(QDA(priors=[0.5, 0, 0.5]), 0.1, -1, per_class=True).fit(X, Y)
    assert_array_equal(model.predict(to_tensor(QUERIES)).cpu(), model.predict(QUERIES))
