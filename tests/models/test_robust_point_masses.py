"""Robust fits to columns with a point mass, and their invariance to row order and duplication."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import MahalanobisDetector as Detector
from fastgd.models.gaussian.order_statistics import compute_quantile
from tests.samples import LDA, QDA

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def draw_mixed_rows(row_count, seed=0):
    """Return 3 Gaussian columns, a zero-inflated one, an ordinal one and a one-hot block with rare categories."""
    rng = np.random.default_rng(seed)
    amounts = (rng.random(row_count) < 0.2) * rng.lognormal(7, 0.7, row_count).round(-1)
    counts = rng.poisson(0.4, row_count)
    categories = rng.choice(5, row_count, p=[0.8, 0.12, 0.05, 0.02, 0.01])
    return np.column_stack([rng.standard_normal((row_count, 3)), amounts, counts, np.eye(5)[categories]])


def shift_cluster(X, seed):
    """Return X with a third of the columns of its first fifth shifted by 20 standard deviations, and that mask."""
    n, d = X.shape
    is_cluster = np.arange(n) < n // 5
    columns = np.random.default_rng(seed).choice(d, max(1, d // 3), replace=False)
    shift = np.zeros(d)
    shift[columns] = 20 * X.std(axis=0)[columns]
    return X + np.outer(is_cluster, shift), is_cluster


def compute_alarm_rate(model, X):
    return np.mean(model.predict(X) < 0)


def test_inliers_keep_the_variance_of_point_mass_columns():
    X = draw_mixed_rows(3000)
    model = Detector(robust=True).fit(X)
    assert model.support_.mean() > 0.95
    assert (X[model.support_].std(axis=0) > 0.6 * X.std(axis=0)).all()
    assert compute_alarm_rate(model, draw_mixed_rows(5000, seed=1)) < 0.02


@pytest.mark.parametrize("seed", range(6))
def test_cluster_is_flagged_among_point_mass_columns(seed):
    X, is_cluster = shift_cluster(draw_mixed_rows(3000, seed), seed)
    model = Detector(robust=True)
    assert (model.fit_predict(X)[is_cluster] < 0).all()
    assert not model.support_[is_cluster].any()
    assert compute_alarm_rate(model, draw_mixed_rows(5000, seed=9)) < 0.03


def test_gap_among_the_inliers_does_not_lower_the_threshold():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.random(2000) < 0.04, rng.integers(4, size=2000)]).astype(float)
    contaminated = X.copy()
    contaminated[:400, 0] += 5
    model = Detector(robust=True)
    assert (model.fit_predict(contaminated)[:400] < 0).all()
    assert compute_alarm_rate(model, X) < 0.025


@pytest.mark.parametrize("column", [3, 4, 9])
def test_gross_values_in_a_point_mass_column_are_excluded(column):
    X = draw_mixed_rows(3000)
    X[:600, column] += 50 * X[:, column].std()
    assert not Detector(robust=True).fit(X).support_[:600].any()


@pytest.mark.parametrize("value", [-9999, -3.4e38, 1e300])
def test_sentinel_is_no_category_of_a_constant_column(value):
    X = draw_mixed_rows(600)[:, :3]
    y = np.arange(600) % 2
    X[y == 0, 1] = 0
    X[:20:2, 1] = value
    assert not QDA(robust=True).fit(X, y).support_[:20:2].any()


@pytest.mark.parametrize("estimator_class", [Detector, QDA, LDA])
def test_subsampled_fit_ignores_row_order_and_treats_copies_as_weights(estimator_class):
    rng = np.random.default_rng(0)
    X = draw_mixed_rows(5000)
    X[:, :3] = rng.standard_t(2, (5000, 3)) + 4 * rng.integers(2, size=(5000, 1))
    y = np.arange(5000) % 2
    counts = rng.integers(1, 4, 5000)
    indices = rng.permutation(np.arange(5000).repeat(counts))
    weighted = estimator_class(robust=True).fit(X, y, sample_weight=counts)
    repeated = estimator_class(robust=True).fit(X[indices], y[indices])
    assert_array_equal(repeated.support_, weighted.support_[indices])
    assert_allclose(repeated.decision_function(X), weighted.decision_function(X), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 1])
def test_weighted_quantile_matches_numpy(fraction):
    X = draw_mixed_rows(50)
    counts = np.arange(50) % 3 + 1
    expected = np.quantile(X.repeat(counts, axis=0), fraction, axis=0, method="inverted_cdf")
    assert_array_equal(compute_quantile(X, counts, fraction), expected)
    assert_array_equal(compute_quantile(X.repeat(counts, axis=0), None, fraction), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["credit", "hpc_jobs", "lending", "marketing", "titanic"])
def test_rates_and_row_order_on_real_tables(name, data_directory):
    frame = pd.read_csv(data_directory / "tables" / f"{name}.csv.gz").dropna().drop(columns="label")
    rows = pd.get_dummies(frame).to_numpy(float)
    rates = []
    for seed in range(8):
        shuffled = np.random.default_rng(seed).permutation(rows)[:5000]
        X, queries = np.split(shuffled, [len(shuffled) * 3 // 5])
        model = Detector(robust=True).fit(X)
        rates.append(compute_alarm_rate(model, queries))
        assert_array_equal(Detector(robust=True).fit(X[::-1]).predict(queries), model.predict(queries))

        contaminated, is_cluster = shift_cluster(X, seed)
        assert (model.fit_predict(contaminated)[is_cluster] < 0).all()
        assert not model.support_[is_cluster].any()
        rates.append(compute_alarm_rate(model, queries))
    assert np.median(rates) <= 0.03
    assert max(rates) <= 0.15
