"""`RejectingClassifier` gets the same thresholds by subtracting each fold's statistics as by fitting its rows."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastgd import MahalanobisDetector, RejectingClassifier
from fastgd.estimators.rejection_folds import FoldFitter
from fastgd.estimators.rejection_statistics import StatisticsDowndater
from fastgd.estimators.saturated_queries import evaluate_with_saturation
from tests.samples import LDA, MQDF, QDA, RDA, Distance, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def compare_with_refits(estimator, X, y, **options):
    """Assert that subtraction does not change the result, and return the number of folds that were fitted to rows."""
    with mock.patch.object(FoldFitter, "_fit_fold", autospec=True, side_effect=FoldFitter._fit_fold) as fit_fold:
        actual = RejectingClassifier(estimator, 0.05, cv=4, per_class=True).fit(X, y, **options)
    with mock.patch.object(StatisticsDowndater, "from_model", return_value=None):
        expected = RejectingClassifier(estimator, 0.05, cv=4, per_class=True).fit(X, y, **options)
    assert_allclose(actual.class_thresholds_, expected.class_thresholds_, rtol=1e-7)
    assert_allclose(actual.nearest_distance(X[:200]), expected.nearest_distance(X[:200]), rtol=1e-7, atol=1e-20)
    return fit_fold.call_count


@pytest.mark.parametrize("name", ["vowel", "sat", "optdigits"])
@pytest.mark.parametrize("estimator", [QDA(), LDA(), MQDF(3), RDA(0.3, 0.2), RDA(0, 1, "diagonal"), Distance()])
def test_subtraction_matches_refits_on_real_data(load_dataset, name, estimator):
    X, y, _, _ = load_dataset(name)
    assert compare_with_refits(estimator, X[:1500], y[:1500]) == 0


@pytest.mark.parametrize("estimator", [QDA(), LDA(missing="marginalize")])
def test_subtraction_matches_refits_with_weights_copies_and_groups(estimator):
    X, y, _ = make_blobs((90, 70, 1, 8))
    rng = np.random.default_rng(0)
    assert compare_with_refits(estimator, X, y, sample_weight=rng.uniform(0.2, 3, len(y)) * (X[:, 0] < 2)) == 0
    assert compare_with_refits(estimator, X, y, groups=np.where(y == 3, 0, np.arange(len(y)) % 9)) == 0
    copies = rng.integers(len(y), size=300)
    assert compare_with_refits(estimator, pd.DataFrame(X[copies], columns=list("abcd")), y[copies]) == 0
    assert compare_with_refits(estimator, np.round(X[y < 2, :2]), y[y < 2]) == 0  # discrete rows


def test_fold_with_gross_outlier_is_fitted_to_rows():
    X, y, _ = make_blobs((90, 70))
    X[0, 0] = 1e7
    assert compare_with_refits(LDA(nodata=None), X, y) == 1


def test_saturation_does_not_retry_after_another_error():
    method = mock.Mock(side_effect=ValueError("not an overflow"))
    with pytest.raises(ValueError, match="not an overflow"):
        evaluate_with_saturation(method, None, None, None, None, np.zeros((1, 1)))


def test_estimator_without_classes_raises():
    with pytest.raises(TypeError, match="must be a classifier"):
        RejectingClassifier(MahalanobisDetector()).fit(*make_blobs()[:2])
