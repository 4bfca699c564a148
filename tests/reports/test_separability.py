"""`separability`, against direct implementations of its formulas."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from fastgd import separability
from tests import reference
from tests.samples import (
    LDA,
    MQDF,
    PROBABILISTIC_CLASSIFIERS,
    QDA,
    RDA,
    Fisher,
    append_columns,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

MEASURES = ("mahalanobis", "bhattacharyya", "jeffries_matusita", "divergence", "transformed_divergence")


def compute_reference_measures(means, covariances):
    """Return each of `MEASURES` from its definition, with shape (5, K, K)."""
    distances = np.zeros((len(MEASURES), len(means), len(means)))
    log_determinants = np.linalg.slogdet(covariances).logabsdet
    precisions = np.linalg.inv(covariances)
    for i, j in itertools.permutations(range(len(means)), 2):
        difference = means[i] - means[j]
        mean_covariance = (covariances[i] + covariances[j]) / 2
        mahalanobis = difference @ np.linalg.solve(mean_covariance, difference)
        log_ratio = np.linalg.slogdet(mean_covariance).logabsdet - log_determinants[[i, j]].mean()
        bhattacharyya = mahalanobis / 8 + log_ratio / 2
        trace = np.trace((covariances[i] - covariances[j]) @ (precisions[j] - precisions[i]))
        divergence = (trace + difference @ (precisions[i] + precisions[j]) @ difference) / 2
        jeffries_matusita = 2 - 2 * np.exp(-bhattacharyya)
        distances[:, i, j] = mahalanobis, bhattacharyya, jeffries_matusita, divergence, 2 - 2 * np.exp(-divergence / 8)
    return distances


def compute_all_measures(model):
    return np.array([separability(model, measure) for measure in MEASURES])


def recover_covariances(model):
    """Yield each class's covariance, recovered from `model.mahalanobis` by the polarization identity."""
    basis = np.eye(model.n_features_in_)
    for k, mean in enumerate(model.means_):
        diagonal = model.mahalanobis(mean + basis)[:, k]
        pair_distances = model.mahalanobis(mean + basis + basis[:, None])[..., k]
        yield np.linalg.inv((pair_distances - diagonal - diagonal[:, None]) / 2)


def test_measures_match_reference_formulas():
    X, y, _ = make_blobs()
    _, means, class_covariances, pooled = reference.compute_class_moments(X, y, ddof=1)
    assert_allclose(
        compute_all_measures(QDA(ddof=1).fit(X, y)), compute_reference_measures(means, class_covariances), rtol=1e-10
    )
    assert_allclose(
        compute_all_measures(LDA(ddof=1).fit(X, y)), compute_reference_measures(means, [pooled] * 3), rtol=1e-10
    )


def test_measures_match_numerical_integration():
    model = QDA.from_parameters([[0], [1.5]], [[[1]], [[4]]])
    p = stats.norm(0, 1)
    q = stats.norm(1.5, 2)
    hellinger = integrate.quad(lambda x: (p.pdf(x) ** 0.5 - q.pdf(x) ** 0.5) ** 2, -30, 30)[0]
    divergence = integrate.quad(lambda x: (p.pdf(x) - q.pdf(x)) * (p.logpdf(x) - q.logpdf(x)), -30, 30)[0]
    assert separability(model, "Jeffries-Matusita")[0, 1] == pytest.approx(hellinger)
    assert separability(model, "divergence")[0, 1] == pytest.approx(divergence)


@parametrize_estimators(PROBABILISTIC_CLASSIFIERS)
@pytest.mark.parametrize(
    "data", [make_blobs(), make_blobs((30, 3, 30)), make_wide_data(d=80)], ids=["full rank", "singular", "wide"]
)
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_measures_use_regularized_covariances(make, data):
    model = make().fit(*data[:2])
    actual = compute_all_measures(model)
    assert_allclose(actual, compute_reference_measures(model.means_, list(recover_covariances(model))), rtol=1e-6)
    assert np.isfinite(actual).all()
    assert_array_equal(actual, actual.mT)


def test_measures_are_invariant_to_scale_and_redundant_columns():
    X, y, _ = make_blobs()
    transformed = append_columns(X * [1e-9, 1, 1e9, 5], 3.0, X[:, 0] + X[:, 1])
    assert_allclose(compute_all_measures(QDA().fit(transformed, y)), compute_all_measures(QDA().fit(X, y)), rtol=1e-9)


@pytest.mark.parametrize("model", [QDA(), LDA(), RDA(0, 1, "diagonal"), RDA(0, 0.1), RDA(0.5, 0.1), MQDF(3)], ids=repr)
def test_wide_data_allocates_no_dense_covariance(model, measure_peak_bytes):
    X, y, _ = make_wide_data(d=3000)
    model.fit(X, y)
    assert measure_peak_bytes(lambda: compute_all_measures(model)) < 8 * 3000**2 / 5


def test_empty_class_has_nan_distances():
    X, y, _ = make_blobs()
    actual = compute_all_measures(QDA().partial_fit(X, 2 * y, classes=[0, 1, 2, 4]))
    assert np.isnan(actual[:, 1]).all()
    assert_allclose(np.delete(np.delete(actual, 1, 1), 1, 2), compute_all_measures(QDA().fit(X, y)))


def test_separability_raises_on_invalid_arguments():
    X, y, _ = make_blobs((30, 3, 30))
    with pytest.raises(ValueError, match="one of"):
        separability(LDA().fit(X, y), "euclid")
    with pytest.raises(ValueError, match="class 1 is singular"):
        separability(QDA(singular="pinv").fit(X, y))
    with pytest.raises(TypeError, match="not FisherDiscriminant"):
        separability(Fisher().fit(X, y))
    with pytest.raises(ValueError, match="not fitted"):
        separability(LDA())
