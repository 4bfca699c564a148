"""`GaussianMixture(n_components="auto")` on discrete columns and grouped rows, scored on new rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd import GaussianMixture
from tests.mixture_reference import COVARIANCE_TYPES

for_each_type = pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)


def make_flagged_clusters():
    """Return two clusters with a binary column that is constant in the first."""
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    return np.column_stack([rng.normal(size=(300, 2)) + 8 * labels[:, None], labels * rng.integers(2, size=300)])


@for_each_type
def test_rounded_values_get_no_components_of_their_own(covariance_type):
    rng = np.random.default_rng(0)
    rows = rng.normal([0, 12], 2, (300, 2)).round().reshape(-1, 1)
    model = GaussianMixture("auto", covariance_type=covariance_type, random_state=0).fit(rows)
    assert model.n_components_ == 2
    assert_allclose(model.covariances_, 4, rtol=0.2)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_unseen_value_of_discrete_column_has_moderate_score(covariance_type):
    rows = make_flagged_clusters()
    model = GaussianMixture("auto", covariance_type=covariance_type, warm_start=True, random_state=0)
    for method in (model.partial_fit, model.partial_fit, model.fit, model.partial_fit):
        assert method(rows).mahalanobis([[0, 0, 1]])[0, model.predict([[0, 0, 0]])[0]] < 1e4  # 1e6 if collapsed


def test_continuous_columns_get_maximum_likelihood_fit():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(0, 0.01, (100, 2)), rng.normal(100, 10, (100, 2))])
    model = GaussianMixture("auto", random_state=0).fit(rows)
    assert_allclose(model.score(rows), GaussianMixture(2, random_state=0).fit(rows).score(rows))


@pytest.mark.parametrize("missing_fraction", [0, 0.002])
def test_repeated_measurements_count_once(missing_fraction):
    rng = np.random.default_rng(0)
    subjects = rng.normal(size=(80, 6)) + 8 * (np.arange(80)[:, None] % 2)
    rows = subjects.repeat(6, axis=0) + rng.normal(0, 0.05, (480, 6))
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    assert GaussianMixture("auto", missing="marginalize", random_state=0).fit(rows).n_components_ == 2


@pytest.mark.parametrize(("cluster_count", "cluster_size"), [(12, 8), (32, 15)])
def test_small_clusters_are_not_groups(cluster_count, cluster_size):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 30, (cluster_count, 4)).repeat(cluster_size, axis=0)
    model = GaussianMixture("auto", covariance_type="spherical", random_state=0).fit(rng.normal(centers))
    assert model.n_components_ == cluster_count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vowel", "optdigits", "sat"])
def test_new_rows_score_no_worse_than_with_one_gaussian(load_dataset, name):
    rows, _, test_rows, _ = load_dataset(name)
    rows = rows[:: max(len(rows) // 1000, 1)]
    model = GaussianMixture("auto", random_state=0).fit(rows)
    assert model.score(test_rows) > GaussianMixture().fit(rows).score(test_rows) - 0.01
