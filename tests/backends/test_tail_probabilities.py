"""The tabulated p-values, against mpmath's."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.backends.cpu.tail_probabilities import convert_to_p_values, interpolate_p_values
from fastgd.estimators.queries import get_p_values
from fastgd.models.outliers.interpolation import interpolate_rows
from fastgd.scoring.evaluation import compute_tail_probabilities
from fastgd.scoring.queries import PValueQuery, ScoreQuery
from fastgd.scoring.score_function import ScoreFunction
from tests.samples import LDA, QDA, make_blobs


def compute_p_values(distances, numerator_dof, denominator_dof):
    """Return the backend's p-values. With `denominator_dof`, `distances` are ratios of two chi-squared variables."""
    query = PValueQuery(ScoreQuery.from_score_function(ScoreFunction.build_identity(1)), numerator_dof)
    if denominator_dof is not None:
        query.denominator_dof = np.array([denominator_dof])
        query.scales = np.ones(1)
    values = np.array(distances, float)[:, None]
    convert_to_p_values(query, values)
    return values[:, 0]


def compute_exact_p_value(distance, numerator_dof, denominator_dof):
    b = mpmath.mpf(numerator_dof) / 2
    with mpmath.workdps(40):
        if denominator_dof is None:
            return float(mpmath.gammainc(b, distance / 2, regularized=True))
    with mpmath.workdps(360):
        a = mpmath.mpf(denominator_dof) / 2
        x = 1 / (1 + mpmath.mpf(distance))
        if x < 0.5:
            return float(mpmath.betainc(a, b, 0, x, regularized=True))
        # mpmath's betainc converges slowly for a large `a`. The lower tail's series has only positive terms.
        series = mpmath.hyp2f1(a + b, 1, b + 1, 1 - x, maxterms=10**5)
        return float(1 - series * x**a * (1 - x) ** b / (b * mpmath.beta(a, b)))


@pytest.mark.parametrize(
    ("numerator_dof", "denominator_dof"),
    [
        *((1, 1), (1, 1e7), (2, 0.05), (4, 46), (17, 600.5), (16, 1e5), (57, 1e10), (384, 7000), (600, 80)),
        *((2001, 1e6), (1, None), (6, None), (785, None)),
    ],
)
def test_p_values_have_small_relative_error_down_to_underflow(numerator_dof, denominator_dof):
    grid = np.geomspace(1e-40, 1e300, 100_000)
    grid_values = compute_p_values(grid, numerator_dof, denominator_dof)
    assert (np.diff(grid_values) <= 1e-12 * grid_values[1:]).all()
    assert grid_values.max() <= 1
    targets = np.array([1 - 1e-9, 0.99, 0.7, 0.4, 0.05, 1e-4, 1e-12, 1e-50, 1e-200, 1e-295, 1e-307])
    distances = grid[np.unique(np.searchsorted(-grid_values, -targets) - 1)]
    expected = [compute_exact_p_value(distance, numerator_dof, denominator_dof) for distance in distances]
    assert_allclose(compute_p_values(distances, numerator_dof, denominator_dof), expected, rtol=2e-11)
    assert_allclose(compute_p_values([0, -0.0, np.inf], numerator_dof, denominator_dof), [1, 1, 0], rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("make", [QDA, LDA, None], ids=["qda", "lda", "known"])
def test_p_values_match_reference_and_do_not_depend_on_batch(make, dtype):
    X, y, queries = make_blobs((20, 700, 20), 5, queries=1500, spread=2)
    queries = queries.astype(dtype)
    model = make().fit(X, y) if make else QDA.from_parameters(np.eye(3, 5), np.stack([np.eye(5)] * 3))
    actual = model.p_values(queries)
    distances = model.mahalanobis(queries).astype(float)
    expected = compute_tail_probabilities(get_p_values(model._model), distances).astype(dtype)
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=1e-10 if dtype == np.float64 else 1e-5, atol=np.finfo(dtype).tiny)
    assert_array_equal(model.p_values(queries[7:8]), actual[7:8])


@pytest.mark.parametrize("position_count", [1, 5])
def test_interpolated_p_values_match_interpolation_of_logarithms(position_count):
    rng = np.random.default_rng(0)
    probabilities = np.geomspace(1, 1e-12, 78)
    quantiles = np.exp(rng.uniform(0, 0.2, (position_count, 78)).cumsum(axis=1))
    quantiles[:, 10:15] = quantiles[:, 10:11]
    distances = np.vstack([np.exp(rng.uniform(-1, 10, (300, position_count))), quantiles.T])
    levels = np.broadcast_to(np.log(probabilities), quantiles.shape)
    expected = np.exp(interpolate_rows(np.log(distances.T), np.log(quantiles), levels)).T
    assert_allclose(interpolate_p_values(distances, quantiles, probabilities), expected, rtol=1e-10)
    limits = np.repeat([[0], [np.inf], [np.nan]], position_count, axis=1)
    assert_array_equal(interpolate_p_values(limits, quantiles, probabilities)[:, -1], [1, 0, np.nan])
