"""`sample` draws from the same density that the model scores with."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from tests.samples import LDA, MDA, MQDF, QDA, RDA, append_columns, make_blobs, make_wide_data

REGULAR = make_blobs()
WIDE = make_wide_data(d=70)


@pytest.mark.parametrize(
    ("estimator", "problem"),
    [
        *((make(), problem) for make in (QDA, LDA) for problem in (REGULAR, WIDE, make_blobs((3,) * 20, 20))),
        *((RDA(0.5, 0.3), WIDE), (RDA(0, 1, "diagonal"), REGULAR), (MQDF(3), WIDE), (QDA(singular="pinv"), WIDE)),
        *((RDA(0.5, 0.3, df=7), WIDE), (RDA(df=3), REGULAR)),
    ],
)
def test_sample_distances_follow_null_distribution(estimator, problem):
    X, y, _ = problem
    model = estimator.fit(X * np.linspace(1, 5, X.shape[1]), y)
    rows, labels = model.sample(4000, random_state=0)
    distances = model.mahalanobis(rows)[np.arange(4000), labels]
    dimensions = np.resize(model._model.factors.dimensions, y.max() + 1)[labels]
    df = getattr(model, "df", np.inf)
    cdf_values = (
        stats.chi2.cdf(distances, dimensions) if df == np.inf else stats.f.cdf(distances / dimensions, dimensions, df)
    )
    assert stats.kstest(cdf_values, "uniform").pvalue > 1e-3
    assert_allclose(np.bincount(labels) / 4000, model.priors_, atol=0.03)


def test_samples_reproduce_covariances_and_constraints():
    X, y, _ = REGULAR
    X = append_columns(X, 7.0, X[:, 0] - 2 * X[:, 1])
    model = QDA(store_covariance=True).fit(X, np.array(["a", "b", "c"])[y])
    rows, labels = model.sample(90_000, random_state=1)
    assert_allclose(rows[:, 4:], append_columns(rows, 7.0, rows[:, 0] - 2 * rows[:, 1])[:, 6:], atol=1e-9)
    assert_allclose(QDA(store_covariance=True).fit(rows, labels).covariance_, model.covariance_, atol=0.15)
    assert_array_equal(model.sample(5, random_state=2)[0], model.sample(5, random_state=2)[0])
    with pytest.raises(ValueError, match="n_samples"):
        model.sample(0)


def test_mixture_samples_stay_near_components():
    X, y, _ = make_blobs((300,) * 4, 2, spread=30)
    model = MDA(2, df=np.inf).fit(X, y % 2)
    rows, labels = model.sample(2000, random_state=0)
    assert_array_equal(QDA().fit(X, y).predict(rows) % 2, labels)
    assert np.median(QDA().fit(X, y).nearest_distance(rows)) < 5


@pytest.mark.parametrize("estimator", [QDA(), LDA(), RDA(0, 1, "diagonal"), MQDF(3)])
def test_blocks_are_independent_and_do_not_depend_on_thread_count(estimator):
    X, y, _ = make_blobs((400, 500, 300), 140)
    model = estimator.fit(X, y)
    rows, labels = model.set_params(n_jobs=1).sample(3000, random_state=0)
    assert_array_equal(model.set_params(n_jobs=2).sample(3000, random_state=0)[0], rows)
    assert len(np.unique(rows[:, 0])) == len(rows)
    assert stats.kstest(model.mahalanobis(rows)[np.arange(3000), labels], stats.chi2(140).cdf).pvalue > 1e-3
    assert stats.chi2_contingency(stats.contingency.crosstab(labels[1:], labels[:-1]).count).pvalue > 1e-3
