"""The fused fit of a small table matches the unbatched fit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.positions.small_tables import fit_small_table
from tests.samples import LDA, QDA, RDA, append_columns, get_prediction_methods, make_blobs

FACTORIES = {
    "qda": QDA,
    "lda": LDA,
    "options": lambda: QDA(ddof=1, priors=[0.2, 0, 0.8], singular="raise", tol=1e-4),
    "ridge": lambda: QDA(shrinkage=0.2, reg_param=0.1, singular="pinv"),
    "rank": lambda: LDA(rank=1, shrinkage=0.3, cost=[[0, 1, 1], [5, 0, 1], [1, 1, 0]]),
    "regularized": lambda: RDA(0.4, 0.3, target="diagonal", df=5),
    "diagonal": lambda: RDA(0, 1, target="diagonal"),
    "distance": fastgd.MahalanobisClassifier,
}


def is_fused(model, X, y, weights=None):
    return fit_small_table(TrainingData.from_inputs(X, y, weights), model._get_validated_config(), False) is not None


@pytest.mark.parametrize("make_estimator", FACTORIES.values(), ids=FACTORIES)
@pytest.mark.parametrize(("sizes", "d"), [((9, 8, 17), 3), ((270, 33, 64), 5), ((41, 50, 47), 13)])
@pytest.mark.parametrize("weighted", [False, True])
def test_fused_fit_matches_unbatched_fit(make_estimator, sizes, d, weighted):
    X, y, queries = make_blobs(sizes, d)
    X, queries = ((rows + 30) * np.logspace(-1, 1, d) for rows in (X, queries))
    weights = np.random.default_rng(0).choice([0, 0.5, 2, 3], len(y), p=[0.05, 0.15, 0.4, 0.4]) if weighted else None
    assert is_fused(make_estimator(), X, y, weights)
    fused = make_estimator().fit(X, y, weights)
    unbatched = make_estimator().fit_statistics(fastgd.ClassStatistics(X, y, weights))
    for method in get_prediction_methods(unbatched):
        assert_allclose(getattr(fused, method)(queries), getattr(unbatched, method)(queries), rtol=1e-8, atol=1e-10)
    for name in ("means_", "priors_", "ranks_", "repaired_", "n_directions_"):
        assert_allclose(getattr(fused, name), getattr(unbatched, name), rtol=1e-13)
    assert_array_equal(fused._stored_state.moments.magnitudes, unbatched._stored_state.moments.magnitudes)
    assert_array_equal(fused._stored_state.moments.sample_counts, unbatched._stored_state.moments.sample_counts)
    assert_array_equal(fused._stored_state.moments.weight_sums, unbatched._stored_state.moments.weight_sums)
    assert_allclose(fused.statistics_.scatter, unbatched.statistics_.scatter, rtol=1e-10, atol=1e-10)
    assert_allclose(fused._model.factors.scales, unbatched._model.factors.scales, rtol=1e-12)


DEGRADATIONS = {
    "constant": lambda X, y: append_columns(X, 1.0),
    "redundant": lambda X, y: np.c_[X, X[:, 0] - X[:, 1]],
    "separator": lambda X, y: np.c_[X, y],
    "negligible": lambda X, y: X * [1, 1, 1, 1, 1e-25],
    "offset": lambda X, y: X + 1e9,
    "distant means": lambda X, y: X + 1e6 * y[:, None],
    "few rows": lambda X, y: np.random.default_rng(0).normal(size=(len(X), 60)),
    "nan": lambda X, y: np.where(np.arange(X.size).reshape(X.shape) == X.size - 2, np.nan, X),
}


@pytest.mark.parametrize("make_estimator", [QDA, LDA])
@pytest.mark.parametrize("degrade", DEGRADATIONS.values(), ids=DEGRADATIONS)
def test_fused_fit_falls_back_on_ill_conditioned_input(make_estimator, degrade):
    X, y, _ = make_blobs((30,) * 3, 5)
    assert is_fused(make_estimator(), X, y)
    assert not is_fused(make_estimator(), degrade(X, y), y)


@pytest.mark.slow
def test_concurrent_fits_do_not_share_buffers():
    tables = [make_blobs((40,) * 3, 6, seed=seed)[:2] for seed in range(8)]
    expected = [QDA().fit(X, y).predict_proba(X) for X, y in tables]
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda table: QDA().fit(*table), tables * 100))
    for model, (X, _), posteriors in zip(models, tables * 100, expected * 100, strict=True):
        assert_array_equal(model.predict_proba(X), posteriors)


def test_validation_cache_distinguishes_float_from_int():
    X, y, _ = make_blobs()
    LDA(n_components=1).fit(X, y)
    with pytest.raises(ValueError, match="n_components"):
        LDA(n_components=1.0).fit(X, y)


def test_subclass_forwards_keyword_parameters():
    class RidgeQDA(QDA):
        def __init__(self, strength=0.1, **parameters):
            super().__init__(reg_param=strength, **parameters)
            self.strength = strength

    X, y, _ = make_blobs()
    RidgeQDA().fit(X, y)
    assert_allclose(RidgeQDA(priors="uniform").fit(X, y).priors_, 1 / 3)


@pytest.mark.parametrize(
    "make_estimator", [QDA, LDA, lambda: fastgd.PerPosition(QDA())], ids=["qda", "lda", "positions"]
)
def test_distant_rows_with_tiny_weights_preserve_precision(make_estimator):
    X, y, queries = make_blobs()
    rows = np.r_[3e7 * X[:3], X, -1e7 * X[:3]]
    labels = np.r_[:3, y, :3]
    model = make_estimator().fit(rows, labels, np.r_[[1e-40] * 3, np.ones(len(y)), [1e-40] * 3])
    assert_allclose(model.predict_proba(queries), make_estimator().fit(X, y).predict_proba(queries), atol=1e-7)
