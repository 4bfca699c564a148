"""The fused E step and k-means++, against dense responsibilities."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from fastgd.backends.expectation import (
    ComponentDistances,
    DistanceKind,
    SumKind,
    TiledRows,
    compute_expected_sums,
    draw_centers,
)

ROW_STARTS = np.array([0, 1500, 1503, 2300])
COMPONENT_STARTS = [0, 70, 71, 80]


def build_distances(kind, means, rng):
    """Return random distances of `kind` from `means`, and the (K, d, d) matrices that whiten each component."""
    count, d = means.shape
    shape = (1 if kind == DistanceKind.PROJECTED else count, d, d)
    scales = rng.uniform(0.5, 2, (count, 1, 1) if kind == DistanceKind.SPHERICAL else shape)
    whiteners = np.eye(d) * (1 if kind == DistanceKind.EUCLIDEAN else scales) + np.zeros(shape)
    factors = np.empty((0, 0))
    if kind >= DistanceKind.WHITENED:
        whiteners += np.tril(rng.normal(0, 0.3 / d**0.5, shape), -1)
        factors = whiteners[0] if kind == DistanceKind.PROJECTED else whiteners
    variances = (np.linalg.inv(whiteners) ** 2).sum(axis=2)
    return ComponentDistances(kind, means, rng.uniform(0.1, 1, count), rng.random(count), variances, factors), whiteners


@pytest.mark.parametrize("kind", DistanceKind)
@pytest.mark.parametrize("d", [1, 3, 6, 21])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-8), ("f4", 2e-3)])
def test_sums_match_dense_responsibilities(kind, d, dtype, tolerance):
    rng = np.random.default_rng(d)
    means = 1e6 + rng.normal(0, 10 / d**0.5, (80, d))
    segments = np.arange(3).repeat(np.diff(ROW_STARTS))
    is_member = segments[:, None] == np.arange(3).repeat(np.diff(COMPONENT_STARTS))
    X = means[(rng.random(is_member.shape) * is_member).argmax(axis=1)] + rng.standard_normal((2300, d))
    weights = rng.uniform(0.5, 3, 2300)
    distances, whiteners = build_distances(kind, means, rng)
    residuals = X - means[:, None]
    deviances = ((residuals @ whiteners.mT) ** 2).sum(axis=2).T + distances.log_determinants
    scores = np.where(is_member, np.log(distances.weights) - deviances / 2, -np.inf)
    log_densities = logsumexp(scores, axis=1)
    responsibilities = (np.exp(scores - log_densities[:, None]) * weights[:, None]).T[:, :, None]
    weight_sums = responsibilities.sum(axis=1)
    shifts = (responsibilities * residuals).sum(axis=1) / weight_sums
    residuals -= shifts[:, None]
    scatter = (responsibilities * residuals).mT @ residuals

    rows = TiledRows(X, weights, ROW_STARTS)
    rows.select_dtype(np.dtype(dtype))
    tolerances = {"rtol": tolerance, "atol": tolerance}
    for sum_kind in (SumKind.RESIDUALS, SumKind.SQUARES, SumKind.PRODUCTS):
        sums = compute_expected_sums(rows, distances, 70.0, sum_kind, COMPONENT_STARTS)
        assert_allclose(sums.log_likelihood, weights @ log_densities, rtol=tolerance / 100)
        assert_allclose(sums.weight_sums, weight_sums[:, 0], **tolerances)
        assert_allclose(sums.means - means, shifts, **tolerances)
        if sum_kind == SumKind.SQUARES:
            assert_allclose(sums.scatter[:, 0], scatter.diagonal(0, 1, 2), **tolerances)
        assert_allclose(scores[np.arange(2300), rows.get_labels()], scores.max(axis=1), **tolerances)
        rows.sort_by_label()  # later steps skip most components
    assert_allclose(sums.scatter, scatter, **tolerances)


@pytest.mark.parametrize("d", [1, 6, 21, 70])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-8), ("f4", 1e-4)])
def test_k_means_step_matches_nearest_centers(d, dtype, tolerance):
    rng = np.random.default_rng(d)
    X = 1e6 + rng.standard_normal((2300, d))
    centers = 1e6 + rng.standard_normal((80, d))
    weights = rng.uniform(0.5, 3, 2300)
    is_member = np.arange(3).repeat(np.diff(ROW_STARTS))[:, None] == np.arange(3).repeat(np.diff(COMPONENT_STARTS))
    distances = np.where(is_member, ((X[:, None] - centers) ** 2).sum(axis=2), np.inf)
    rows = TiledRows(X, weights, ROW_STARTS)
    rows.select_dtype(np.dtype(dtype))
    for _ in range(2):  # sorted rows can select another kernel
        center_distances = ComponentDistances.from_centers(centers)
        sums = compute_expected_sums(rows, center_distances, 0.0, SumKind.RESIDUALS, COMPONENT_STARTS)
        labels = rows.get_labels()
        assert_allclose(distances[np.arange(2300), labels], distances.min(axis=1), atol=tolerance)
        assert_allclose(-2 * sums.log_likelihood, weights @ distances.min(axis=1), rtol=tolerance)
        memberships = np.eye(80)[labels].T * weights
        assert_allclose(sums.weight_sums, memberships.sum(axis=1), rtol=tolerance)
        shifts = memberships @ (X - centers[labels]) / np.maximum(sums.weight_sums, 1e-300)[:, None]
        assert_allclose(sums.means - centers, shifts, atol=tolerance)
        rows.sort_by_label()


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_seeding_selects_each_distinct_row_of_a_segment(dtype):
    values = np.concatenate([np.arange(1500) % 70, [100] * 3, 200 + np.arange(797) % 9])
    rows = TiledRows(np.outer(values, [1.0, -2.0]), np.linspace(1, 5, 2300), ROW_STARTS)
    rows.select_dtype(np.dtype(dtype))
    centers = draw_centers(rows, COMPONENT_STARTS, np.random.default_rng(0).random((80, 3)))
    sorted_centers = [np.sort(centers[start:stop, 0]) for start, stop in itertools.pairwise(COMPONENT_STARTS)]
    assert_array_equal(np.concatenate(sorted_centers), np.unique(values))
