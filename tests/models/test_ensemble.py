"""The parts of the ensemble: its sample, its radial regression and its pool."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import helmert
from scipy.special import log_softmax

from fastgd.models.ensemble import radial
from fastgd.models.ensemble.pooling import fit_pool
from fastgd.models.ensemble.sample import Sample
from fastgd.models.selection.splits import find_holdout_units
from tests import ensemble_reference


def build_sample(X, codes, weights=None, groups=None):
    """Return the sample of `X`, and its rows."""
    units = find_holdout_units(X, codes.astype(np.int32), weights, groups)
    sample = Sample.from_units(units, groups is not None, 0)
    return sample, X[sample.row_indices]


def test_prefix_oversamples_a_rare_class_and_reweights_it():
    codes = np.repeat([0, 1], [19_900, 100])
    sample, _ = build_sample(np.random.default_rng(0).random((20_000, 1)), codes)
    prefix = sample.take_prefix(1000)
    assert np.count_nonzero(prefix.codes) == 100
    assert_allclose(np.bincount(prefix.codes, prefix.compute_relative_weights()), [995, 5])
    assert 0.3 < np.mean(prefix.folds[prefix.codes == 1] >= 0) < 0.5  # two of five folds


@pytest.mark.parametrize("has_groups", [False, True])
def test_held_out_variates_match_refits(has_groups, monkeypatch):
    monkeypatch.setattr(radial, "_RIDGES", np.array([0.1]))
    rng = np.random.default_rng(0)
    X = rng.random((60, 2))
    groups = np.arange(60) % 10 if has_groups else None
    sample, B = build_sample(X, (3 * X[:, 0]).astype(int), rng.uniform(0.5, 2, 60), groups)
    fit = radial._Regression(B, sample).fit_projection(np.array([3.0, 1.0]), B[:12])

    weights = sample.compute_relative_weights()
    targets = helmert(3).T[sample.codes]
    features = ensemble_reference.compute_radial_features(fit.projection, B)
    penalty = 0.1 * (features[:12] + radial._JITTER * np.eye(12))
    expected = np.empty((60, 2))
    for index in range(60):
        training_weights = weights * (sample.folds != sample.folds[index] if has_groups else np.arange(60) != index)
        centered_features = features - np.average(features, 0, training_weights)
        centered_targets = targets - np.average(targets, 0, training_weights)
        coefficients = ensemble_reference.solve_ridge(centered_features, centered_targets, training_weights, penalty)
        expected[index] = centered_features[index] @ coefficients
    assert_allclose(fit.variates - np.average(features, 0, weights) @ fit.projection.coefficients, expected, atol=1e-7)


@pytest.mark.parametrize("row_count", [20, 150])
def test_held_out_variates_do_not_predict_random_labels(row_count):
    """Every row is a landmark, so a narrow bandwidth interpolates the labels."""
    X = np.random.default_rng(0).random((row_count, 8))
    sample, B = build_sample(X, np.arange(row_count) % 2)
    assert radial.fit_radial_projection(B, np.arange(8), sample, 0).loss > 0.6


def test_irrelevant_columns_get_small_scales():
    X = np.random.default_rng(0).random((300, 6))
    sample, B = build_sample(X, (X[:, 0] > 0.5) ^ (X[:, 1] > 0.5))
    fit = radial.fit_radial_projection(B, np.arange(6), sample, 0)
    assert fit.projection.scales[:2].min() > 2 * fit.projection.scales[2:].max()


def test_pool_recalibrates_the_useful_member_and_drops_the_other():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((4000, 3))
    codes = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    log_probabilities = log_softmax([rng.standard_normal(logits.shape), 2 * logits], axis=2)
    pool = fit_pool(log_probabilities, codes, np.ones(4000), np.full(3, 1 / 3))
    assert_array_equal(pool.member_indices, [1])
    assert_allclose(pool.coefficients, [0.5], atol=0.03)
