"""The EM engine of Gaussian mixtures, against scikit-learn's."""

import functools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture

import fastgd
from fastgd.backends.threads import call_with_jobs
from fastgd.models.mixture.expectation_maximization import run_em
from fastgd.models.mixture.initialization import initialize_moments
from fastgd.models.mixture.parameters import MixtureParameters, estimate_parameters
from fastgd.models.mixture.training_rows import MixtureRows, compute_block_moments
from fastgd.models.mixture.unlabeled import compute_expected_moments

for_each_type = pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])


def draw_clusters(n, d, component_count, separation=2.0):
    rng = np.random.default_rng(0)
    means = separation * rng.standard_normal((component_count, d))
    mixing = np.eye(d) + 0.5 * rng.standard_normal((d, d)) / d**0.5
    return means[rng.integers(component_count, size=n)] + rng.standard_normal((n, d)) @ mixing


def initialize_parameters(X, component_count, covariance_type, method="kmeans", weights=None, reg_covar=1e-6):
    rng = np.random.default_rng(0)
    moments = initialize_moments(MixtureRows(X, weights), component_count, covariance_type, method, rng)
    return estimate_parameters(moments, covariance_type, reg_covar)


def fit_engine(X, parameters, weights=None, iteration_count=5, reg_covar=1e-6):
    m_step = functools.partial(estimate_parameters, covariance_type=parameters.covariance_type, reg_covar=reg_covar)
    return run_em(MixtureRows(X, weights).compute_moments, m_step, parameters, iteration_count, 0.0)


def fit_scikit_learn(X, parameters, iteration_count=5):
    factors = parameters.precisions_cholesky
    model = GaussianMixture(
        len(parameters.means),
        covariance_type=parameters.covariance_type,
        weights_init=parameters.weights,
        means_init=parameters.means,
        precisions_init=factors @ factors.mT if parameters.covariance_type in ("full", "tied") else factors**2,
        max_iter=iteration_count,
        tol=0,
    )
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X)


@for_each_type
@pytest.mark.parametrize(
    ("n", "d", "component_count"), [(50, 1, 2), (301, 2, 7), (700, 7, 3), (3000, 61, 3), (6000, 3, 30)]
)
def test_iterations_match_scikit_learn(covariance_type, n, d, component_count):
    X = draw_clusters(n, d, component_count, (3 + component_count // 2) / d**0.5) + 10
    parameters = initialize_parameters(X, component_count, covariance_type, "random_from_data")
    result = fit_engine(X, parameters)
    expected = fit_scikit_learn(X, parameters)
    assert_allclose(result.lower_bounds, expected.lower_bounds_, atol=1e-7)
    for name in ("weights", "means", "covariances", "precisions_cholesky"):
        assert_allclose(getattr(result.parameters, name), getattr(expected, f"{name}_"), rtol=1e-5, atol=1e-6)


@for_each_type
@pytest.mark.parametrize(("offset", "separation"), [(0, 1), (1e5, 1), (0, 1e5)])
def test_float32_matches_float64(covariance_type, offset, separation):
    X = (draw_clusters(4000, 9, 4, separation) + offset).astype(np.float32)
    parameters = initialize_parameters(X, 4, covariance_type)
    result = fit_engine(X, parameters)
    expected = fit_engine(X.astype(np.float64), parameters)
    assert_allclose(result.lower_bounds, expected.lower_bounds, rtol=0, atol=1e-5)
    assert_allclose(result.parameters.covariances, expected.parameters.covariances, atol=1e-4)


@for_each_type
def test_distant_clusters_keep_their_covariances(covariance_type):
    X = draw_clusters(20_000, 3, 1)
    shifts = np.arange(20_000)[:, None] % 2 * np.array([1, 1, -1])
    near, far = (X + distance * shifts for distance in (1e2, 1e10))
    results = [fit_engine(rows, initialize_parameters(rows, 2, covariance_type)) for rows in (near, far)]
    assert_allclose(results[1].lower_bounds[-1], results[0].lower_bounds[-1], rtol=0, atol=1e-5)


@for_each_type
def test_integer_weights_equal_repeated_rows(covariance_type):
    X = draw_clusters(400, 5, 3, 1)
    weights = np.random.default_rng(1).integers(4, size=400)
    parameters = initialize_parameters(X, 3, covariance_type)
    expected = fit_engine(X.repeat(weights, axis=0), parameters)
    X[weights == 0] = np.nan
    result = fit_engine(X, parameters, weights.astype(float))
    assert_allclose(result.lower_bounds, expected.lower_bounds)
    assert_allclose(result.moments.scatter, expected.moments.scatter)


@for_each_type
def test_block_moments_add_up(covariance_type):
    X = draw_clusters(500, 4, 3, 5) + 1e6
    X = X[X[:, 0].argsort()]
    weights = np.linspace(0, 1, 500).round(1)
    parameters = initialize_parameters(X, 3, covariance_type)
    blocks = [compute_block_moments(X[i : i + 20], weights[i : i + 20], parameters) for i in range(0, 500, 20)]
    merged = sum(blocks[1:], blocks[0])
    expected = MixtureRows(X, weights).compute_moments(parameters)
    for name in ("weight_sums", "means", "scatter", "log_likelihood"):
        assert_allclose(getattr(merged, name), getattr(expected, name), rtol=1e-7, atol=1e-5)


@for_each_type
@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
@pytest.mark.parametrize(("scale", "reg_covar"), [(1, 1e-6), (1e9, 1e-6), (1, 0)])
def test_collapsed_components_have_finite_parameters(covariance_type, method, scale, reg_covar):
    X = scale * np.tile([[0, 0, 0], [0.1, 0.2, 0], [0.7, 1.4, 0]], (20, 1))
    parameters = initialize_parameters(X, 5, covariance_type, method, reg_covar=reg_covar)
    result = fit_engine(X, parameters, reg_covar=reg_covar)
    assert np.isfinite(result.lower_bounds).all()
    assert np.isfinite(result.parameters.precisions_cholesky).all()
    assert_allclose(result.parameters.weights @ result.parameters.means, X.mean(axis=0), atol=1e-9 * scale)


def test_component_with_tiny_responsibilities_recovers():
    X = draw_clusters(200, 1, 1)
    means = np.array([[0.0], [X.max() + 7]])
    parameters = MixtureParameters.from_precisions("full", np.array([0.5, 0.5]), means, np.ones((2, 1, 1)))
    assert_allclose(fit_engine(X, parameters).parameters.means, fit_scikit_learn(X, parameters).means_, rtol=1e-3)


@for_each_type
def test_thread_count_changes_no_result(covariance_type):
    X = draw_clusters(20_000, 12, 12, 1)

    def fit_means():
        return fit_engine(X, initialize_parameters(X, 12, covariance_type), iteration_count=2).parameters.means

    assert_array_equal(call_with_jobs(1, fit_means), call_with_jobs(3, fit_means))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e200, "overflow")])
def test_invalid_values_raise(value, message):
    X = draw_clusters(100, 3, 2)
    X[37, 1] = value
    with pytest.raises(ValueError, match=message):
        initialize_parameters(X, 2, "diag")


@pytest.mark.parametrize("df", [np.inf, 5.0])
def test_unlabeled_moments_match_posterior_weighted_sums(df):
    X = draw_clusters(300, 3, 3, 1)
    weights = np.arange(300) % 3.0
    model = fastgd.RegularizedDiscriminantAnalysis(df=df).fit(X, np.arange(300) % 4)
    responsibilities = model.predict_proba(X) * weights[:, None]
    moments = compute_expected_moments(model._model.probabilities, X, weights, pooled=False)
    assert_allclose(moments.weight_sums, responsibilities.sum(axis=0))
    assert_allclose(moments.sample_counts, responsibilities.sum(axis=0))
    expected = [np.cov(X.T, aweights=column, ddof=0) * column.sum() for column in responsibilities.T]
    assert_allclose(moments.scatter.to_matrices(), expected)


@for_each_type
@pytest.mark.parametrize("tol", [1e-3, 1e-8])
def test_float32_steps_change_neither_iteration_count_nor_likelihood(covariance_type, tol):
    X = draw_clusters(6000, 9, 5, 1.5) + 1e7
    parameters = initialize_parameters(X, 5, covariance_type)
    m_step = functools.partial(estimate_parameters, covariance_type=covariance_type, reg_covar=1e-6)
    expected = run_em(MixtureRows(X, None).compute_moments, m_step, parameters, 100, tol)
    rows = MixtureRows(X, None)
    result = run_em(rows.compute_moments, m_step, parameters, 100, tol, approximate_e_step=rows.approximate_moments)
    assert result.lower_bounds[0] != expected.lower_bounds[0]
    assert_allclose(result.lower_bounds, expected.lower_bounds, rtol=0, atol=1e-5)
    assert_allclose(result.lower_bounds[-1], expected.lower_bounds[-1], rtol=0, atol=tol / 10)


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
def test_kmeans_finds_small_distant_cluster(scale):
    X = draw_clusters(60_000, 2, 2, 10)
    X[100:103] += 1e4
    parameters = initialize_parameters(X * scale, 3, "diag", reg_covar=0)
    assert_allclose(parameters.weights.min(), 3 / 60_000)
