"""The scoring kernels against the reference, at every tile boundary."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from fastgd.backends.cpu import scheduler
from fastgd.kernels.compiler.processor import TILE
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction
from tests import reference
from tests.samples import LDA, MQDF, QDA, make_blobs

LANE_COUNT = TILE.get_lane_count(8)
TOLERANCES = {"float64": 1e-10, "float32": 2e-4}


def make_parameters(d, class_count, seed=0):
    rng = np.random.default_rng(seed)
    factors = np.eye(d) + rng.standard_normal((class_count, d, d)) / (4 * np.sqrt(d))
    return (
        rng.dirichlet(np.full(class_count, 5.0)),
        rng.standard_normal((class_count, d)) / np.sqrt(d),
        factors @ factors.mT,
    )


def check_against_reference(d, class_count, n, dtype):
    priors, means, covariances = make_parameters(d, class_count)
    X = np.random.default_rng(1).standard_normal((n, d)).astype(dtype)
    tolerance = {"rtol": TOLERANCES[dtype], "atol": TOLERANCES[dtype]}
    for estimator_class, covariance in ((QDA, covariances), (LDA, covariances[0])):
        model = estimator_class.from_parameters(means, covariance, priors)
        joint = reference.compute_log_joint(X, priors, means, covariance)
        for rows in (X, np.asfortranarray(X)):
            assert_allclose(model.mahalanobis(rows), reference.compute_distances(X, means, covariance), **tolerance)
            assert_allclose(model.predict_proba(rows), reference.compute_softmax(joint), **tolerance)
            assert_allclose(model.predict_log_proba(rows), joint - logsumexp(joint, axis=1)[:, None], **tolerance)
            assert_allclose(model.score_samples(rows), logsumexp(joint, axis=1), **tolerance)
            assert_array_equal(model.predict(rows), joint.argmax(axis=1))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_scores_match_reference_for_small_feature_counts(dtype):
    for d in range(1, 71):
        check_against_reference(d, 2 + d % 7, 4 * LANE_COUNT + 3, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("d", [127, 256, 513])
def test_scores_match_reference_for_large_feature_counts(d, dtype):
    check_against_reference(d, 3, 150, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_scores_match_reference_at_tile_boundaries(dtype):
    for n in [
        *range(1, 8),
        *(tile_count * LANE_COUNT + offset for tile_count in (1, 2, 4) for offset in (-1, 0, 1)),
        64 * LANE_COUNT + 1,
    ]:
        check_against_reference(19, 4, n, dtype)


@pytest.mark.parametrize("class_count", [2, 3, 4, 5, 8, 13, 49, 301])
def test_scores_match_reference_for_each_class_count(class_count):
    check_against_reference(9, class_count, 50, "float64")
    check_against_reference(66, min(class_count, 60), 50, "float64")


@pytest.mark.parametrize("make_model", [QDA, LDA, lambda: MQDF(5)])
def test_scores_are_independent_of_batch_size(make_model):
    X, y, queries = make_blobs((90,) * 6, d=37, queries=60)
    model = make_model().fit(X, y)
    for method in (model.mahalanobis, model.predict_proba):
        for batch_size in (1, 3, 7):
            batch_outputs = [method(queries[start : start + batch_size]) for start in range(0, 60, batch_size)]
            assert_array_equal(np.concatenate(batch_outputs), method(queries))


def test_ties_select_lowest_class_index():
    _, means, covariances = make_parameters(5, 2)
    model = QDA.from_parameters(means[[0, 1, 1, 0]], covariances[[0, 1, 1, 0]])
    assert set(model.predict(np.random.default_rng(0).standard_normal((100, 5)))) == {0, 1}


@pytest.mark.parametrize(("dtype", "minimum"), [("float64", -700), ("float32", -85)])
def test_exp_is_accurate_over_full_range(dtype, minimum):
    x = np.linspace(minimum, 0, 20_001).astype(dtype)
    softmax = ScoreQuery(ScoreFunction.build_identity(2), np.zeros(2), OutputKind.PROBABILITIES)
    actual = scheduler.run_array_query(softmax, np.column_stack([-2 * x, 0 * x]), 1)[:, 0]
    odds = np.exp(x.astype(np.longdouble))
    assert_allclose(actual, odds / (1 + odds), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("class_count", [2, 3, 8])
def test_direct_projection_handles_weights_that_exceed_l2_cache(class_count):
    rng = np.random.default_rng(0)
    y = np.arange(24) % class_count
    rows = rng.normal(size=(2 * LANE_COUNT + 7, 40_001))
    model = LDA(shrinkage=0.5).fit(rng.normal(size=(24, 40_001)), y)
    expected = rows @ model.coef_.T + model.intercept_
    assert_allclose(model.decision_function(rows), expected.squeeze(), rtol=1e-9, atol=1e-8)
