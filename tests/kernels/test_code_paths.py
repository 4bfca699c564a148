"""Rarely used kernel code paths. test_builds.py reruns them with bounds checks and other vector widths."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastgd import leave_one_out
from fastgd.scoring.evaluation import evaluate_reference
from tests import reference
from tests.samples import LDA, MDA, QDA, RDA, Fisher, make_blobs, make_wide_data


@pytest.mark.parametrize("order", ["C", "F"])
def test_uint8_input_matches_reference(order):
    for d in (3, 17, 70):
        X, y, _ = make_blobs((150, 151), d, spread=0.1)
        pixels = np.asarray(np.clip(128 + 25 * X, 0, 255), np.uint8, order)
        for estimator_class, pooling in ((QDA, 0), (LDA, 1)):
            expected = reference.compute_posteriors(pixels, y, pixels, pooling)
            assert_allclose(estimator_class().fit(pixels, y).predict_proba(pixels), expected, atol=1e-9)


def test_separately_allocated_columns_match_reference():
    X, y, _ = make_blobs((2500, 2501), 33, spread=0.2)
    frame = pd.DataFrame({f"x{j}": X[:, j].copy() for j in range(33)}, copy=False)
    for estimator_class, pooling in ((QDA, 0), (LDA, 1)):
        assert_allclose(
            estimator_class().fit(frame, y).predict_proba(frame),
            reference.compute_posteriors(X, y, X, pooling),
            atol=1e-9,
        )


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (Fisher(), make_blobs((30,) * 6, 19, 131)),
        (RDA(0.5, 0.3, df=4), make_wide_data(d=61)),
        (MDA(3, covariance="full", df=4), make_blobs((60, 5, 70), 7, 131)),
    ],
    ids=["votes", "nested", "mixture"],
)
def test_score_kinds_match_numpy_evaluator(estimator, data):
    X, y, queries = data
    expected = evaluate_reference(estimator.fit(X, y)._model.decision, queries)
    assert_allclose(estimator.decision_function(queries), expected, atol=1e-9)


@pytest.mark.parametrize(("estimator_class", "pooling"), [(QDA, 0), (LDA, 1)])
def test_leave_one_out_matches_refit(estimator_class, pooling):
    X, y, _ = make_blobs()
    expected = reference.compute_posteriors(X[:-1], y[:-1], X[-1:], pooling, priors=np.bincount(y) / len(y))
    assert_allclose(leave_one_out(estimator_class(), X, y, max_refits=0)[-1:], expected, atol=1e-10)
