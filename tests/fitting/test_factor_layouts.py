"""Compact factor formats for wide data: row blocks for imbalanced classes, and shared vectors for partial pooling."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd.fitting.factorization import layouts, rank
from fastgd.scoring.evaluation import compute_scores
from fastgd.scoring.score_function import ScoreKind
from fastgd.validation import memory
from tests.samples import (
    INPUT_SCALE_CLASSIFIERS,
    LONG_TAILED_CLASS_SIZES,
    MQDF,
    QDA,
    RDA,
    RDACV,
    Distance,
    append_columns,
    get_prediction_methods,
    make_wide_data,
    parametrize_estimators,
)

ROW_BLOCK_ESTIMATORS = {
    "qda": QDA,
    "distance": Distance,
    "pinv": lambda: QDA(singular="pinv"),
    "auto": lambda: QDA(shrinkage="auto"),
    "pooled": lambda: RDA(0.5),
    "identity": lambda: RDA(0, 0.5),
    "diagonal": lambda: RDA(0, 0.5, "diagonal"),
    "pooled identity": lambda: RDA(0.5, 0.5),
    "pooled pinv": lambda: RDA(0.5, singular="pinv"),
    "pooled identity pinv": lambda: RDA(0.5, 0.5, singular="pinv"),
    "student": lambda: RDA(0.2, df=5),
    "mqdf": lambda: MQDF(30, residual_variance=0.5),
}


def assert_matches_dense_factors(model, X, y, queries, monkeypatch):
    actual = {name: getattr(model, name)(queries) for name in get_prediction_methods(model)}
    assert_array_equal(model.predict_top_k(queries, 2)[:, 0], actual["predict"])
    assert_array_equal(model.mahalanobis(queries[:1]), actual["mahalanobis"][:1])
    assert_allclose(model.predict_proba(queries.astype("f4")), actual["predict_proba"], atol=2e-3)

    monkeypatch.setattr(rank, "LOW_RANK_RATIO", 1000)
    dense = model.fit(X, y)
    for name, values in actual.items():
        expected = getattr(dense, name)(queries)
        assert_allclose(values, expected, rtol=1e-7, atol=1e-7 * np.abs(expected).max(), err_msg=name)


@parametrize_estimators(ROW_BLOCK_ESTIMATORS)
@pytest.mark.parametrize("sizes", [LONG_TAILED_CLASS_SIZES, (40, 2, 2, 35) + (2, 3, 1) * 25], ids=["one", "two"])
def test_row_block_factors_match_dense_factors(make, sizes, monkeypatch):
    X, y, queries = make_wide_data(sizes, 250)
    X = X.cumsum(axis=1)
    queries = queries[::4].cumsum(axis=1)
    model = make().fit(X, y)
    assert (
        model._model.distance_function.multiply_add_count
        < layouts.to_padded_factors(model._model.factors.score_function).multiply_add_count / 2
    )
    assert_matches_dense_factors(model, X, y, queries, monkeypatch)


@pytest.mark.slow
@parametrize_estimators(INPUT_SCALE_CLASSIFIERS)
@pytest.mark.parametrize("scales", [1, np.geomspace(1e-6, 1e6, 1100)], ids=["equal scales", "unequal scales"])
def test_shared_vector_factors_match_dense_factors(make, scales, monkeypatch):
    X, y, queries = make_wide_data((6, 1, 19, 5), 1100)
    X, queries = (rows.cumsum(axis=1) * scales for rows in (X, queries))
    X[:, 3] = 2
    X[:, 5] = y
    queries[:, 5] = y
    if make().singular == "pinv":
        X = np.delete(X, 5, axis=1)
        queries = np.delete(queries, 5, axis=1)
    model = make().fit(X, y)
    assert model._model.factors.score_function.kind is ScoreKind.SCALED
    assert_matches_dense_factors(model, X, y, queries, monkeypatch)


@parametrize_estimators(ROW_BLOCK_ESTIMATORS | INPUT_SCALE_CLASSIFIERS)
def test_compact_factors_survive_save_and_pickle(make, tmp_path):
    X, y, queries = make_wide_data(LONG_TAILED_CLASS_SIZES, 500)
    model = make().fit(X, y)
    fastgd.save(model, tmp_path / "model.npz")
    for copy in (fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.mahalanobis(queries), model.mahalanobis(queries))
    assert (tmp_path / "model.npz").stat().st_size < 8 * X.nbytes


def test_shared_vectors_are_invariant_to_row_order():
    """This shows that the stored vectors reveal no more about the training rows than the scatter does."""
    X, y, _ = make_wide_data(d=200)
    first, second = (
        RDA(0.5, 0.5, "diagonal").fit(X[::s], y[::s])._model.factors.score_function.projection for s in (1, -1)
    )
    assert_allclose(np.abs(first), np.abs(second), atol=1e-9)


@pytest.mark.parametrize("singular", ["floor", "pinv"])
def test_derived_outputs_of_pooled_small_classes_match_dense_factors(singular, monkeypatch):
    X, y, queries = make_wide_data((4,) * 30, 30)
    X = X.cumsum(axis=1)
    queries = queries.cumsum(axis=1)
    incomplete = np.where(np.arange(30) == 3, np.nan, queries[:5])

    def compute_outputs():
        model = RDA(0.5, singular=singular, missing="marginalize").fit(X, y)
        rows, labels = model.sample(4000, random_state=0)
        assert_allclose(model.mahalanobis(rows)[np.arange(4000), labels].mean(), 30, rtol=0.02)
        return fastgd.separability(model), model.mahalanobis(incomplete), fastgd.leave_one_out(model, X, y)

    actual = compute_outputs()
    monkeypatch.setattr(rank, "LOW_RANK_RATIO", 1000)
    for output, expected in zip(actual, compute_outputs(), strict=True):
        assert_allclose(output, expected, rtol=1e-7, atol=1e-7)


@parametrize_estimators({"qda": QDA, "identity": lambda: RDA(0, 0.5), "pooled identity": lambda: RDA(0.5, 0.5)})
def test_derived_outputs_of_row_block_factors_match_padded_factors(make, monkeypatch):
    X, y, queries = make_wide_data((2, 2, 3) * 8 + (40,), 120)
    incomplete = np.where(np.arange(120) == 3, np.nan, queries[:5])

    def compute_outputs():
        model = make().set_params(missing="marginalize").fit(X, y)
        stream = make()
        stream.partial_fit(X, y, classes=np.arange(y.max() + 3))
        separations = fastgd.separability(model, "bhattacharyya")
        return (
            model.sample(50, random_state=0)[0],
            separations,
            model.mahalanobis(incomplete),
            stream.predict_proba(queries),
        )

    actual = compute_outputs()
    monkeypatch.setattr(layouts, "MAX_PADDING_RATIO", 1000)
    for output, expected in zip(actual, compute_outputs(), strict=True):
        assert_allclose(output, expected, rtol=1e-7, atol=1e-7)


def test_derived_outputs_of_shared_vector_factors_match_dense_factors(monkeypatch):
    X, y, queries = make_wide_data(d=90)
    X = X.cumsum(axis=1)
    queries = queries.cumsum(axis=1)
    incomplete = np.where(np.arange(90) == 3, np.nan, queries[:5])

    def compute_outputs():
        model = RDA(0.5, 0.3, "diagonal", missing="marginalize").fit(X, y)
        stream = RDA(0.5, 0.3, "diagonal").partial_fit(X, y, classes=np.arange(-1, 4))
        rows, labels = model.sample(2000, random_state=0)
        assert_allclose(model.mahalanobis(rows)[np.arange(2000), labels].mean(), 90, rtol=0.02)
        measures = [fastgd.separability(model, name) for name in ("bhattacharyya", "divergence")]
        return *measures, model.mahalanobis(incomplete), stream.predict_log_proba(queries)

    actual = compute_outputs()
    monkeypatch.setattr(rank, "LOW_RANK_RATIO", 1000)
    for output, expected in zip(actual, compute_outputs(), strict=True):
        assert_allclose(output, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poolings", "format_constant"), [((0.0, 0.5), (layouts, "MAX_PADDING_RATIO")), ((0.5,), (rank, "LOW_RANK_RATIO"))]
)
def test_search_scores_match_dense_factors(poolings, format_constant, monkeypatch):
    X, y, _ = make_wide_data((3,) * 20 + (40,), 300)
    search = RDACV(poolings, (0.1, 0.6), scoring="neg_log_loss")
    actual = search.fit(5 * X[::-1] + X, y).cv_results_["mean_test_score"]
    monkeypatch.setattr(*format_constant, 1000)
    assert_allclose(actual, search.fit(5 * X[::-1] + X, y).cv_results_["mean_test_score"], rtol=1e-3)


@pytest.mark.slow
@parametrize_estimators(ROW_BLOCK_ESTIMATORS)
@pytest.mark.parametrize("sizes", [(150,) + (2,) * 150, (40,) * 10 + (2,) * 200], ids=["one", "ten"])
def test_memory_is_linear_with_imbalanced_classes(make, sizes, measure_peak_bytes):
    X, y, queries = make_wide_data(sizes, 2000)
    assert measure_peak_bytes(lambda: make().set_params(n_jobs=2).fit(X, y).predict(queries[:20])) < 12 * X.nbytes


@pytest.mark.parametrize("pooling", [1e-3, 0.5, 0.999])
def test_pooling_with_many_small_classes_matches_dense_factors(pooling, monkeypatch):
    X, y, queries = make_wide_data((3, 1, 5) * 40, 60)
    X, queries = (append_columns(rows.cumsum(axis=1), rows[:, 0]) for rows in (X, queries))
    assert_matches_dense_factors(RDA(pooling).fit(X, y), X, y, queries, monkeypatch)


@pytest.mark.parametrize("singular", ["floor", "pinv"])
def test_pooling_with_many_small_classes_allocates_no_matrix_per_class(singular, measure_peak_bytes):
    X, y, queries = make_wide_data((4,) * 400, 200)
    assert (
        measure_peak_bytes(lambda: RDA(0.5, singular=singular, n_jobs=2).fit(X, y).predict(queries[:20]))
        < 12 * X.nbytes
    )


@pytest.mark.parametrize("pooling", [1e-30, 0.01, 0.9])
@pytest.mark.parametrize("sizes", [(6, 1, 9, 5), (3,) * 50], ids=["wide", "many classes"])
def test_partially_pooled_pseudo_inverses_match_dense_factors(sizes, pooling, monkeypatch):
    X, y, queries = make_wide_data(sizes, 60)
    X, queries = (append_columns(rows * np.geomspace(0.01, 100, 60), rows[:, 0], 3.0) for rows in (X, queries))
    model = RDA(pooling, singular="pinv", df=7).fit(X, y)
    ranks = model.ranks_
    rows, labels = model.sample(200, random_state=0)
    residuals = X - model.means_[y]
    sample_residuals = rows - model.means_[labels]
    assert_allclose(sample_residuals @ np.linalg.pinv(residuals, 1e-12) @ residuals, sample_residuals, atol=1e-7)
    assert_matches_dense_factors(model, X, y, queries, monkeypatch)
    assert_array_equal(model.ranks_, ranks)


def test_separability_raises_on_singular_pseudo_inverse():
    with pytest.raises(ValueError, match="is singular under"):
        fastgd.separability(RDA(0.5, singular="pinv").fit(*make_wide_data(d=60)[:2]))


@pytest.mark.slow
@parametrize_estimators(INPUT_SCALE_CLASSIFIERS | {"search": lambda: RDACV([0.5], [0.5], targets=["diagonal"])})
def test_partial_pooling_does_not_copy_data_per_class(make, measure_peak_bytes):
    X, y, queries = make_wide_data((5,) * 30, 8000)
    assert measure_peak_bytes(lambda: make().set_params(n_jobs=2).fit(X, y).predict(queries[:20])) < 12 * X.nbytes


@pytest.mark.slow
@parametrize_estimators(
    {"fit": lambda: RDA(0.5, 0.5, "diagonal"), "search": lambda: RDACV([0.5], [0.5], targets=["diagonal"])}
)
def test_fit_raises_memory_error_before_allocating_factors(make, measure_peak_bytes, monkeypatch):
    X, y, _ = make_wide_data((3,) * 200, 2000)
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 40 * X.nbytes)

    def assert_fit_raises():
        with pytest.raises(MemoryError, match=r"Factors of shape 200 x 400 x 400.*toward the identity"):
            make().fit(X, y)

    assert measure_peak_bytes(assert_fit_raises) < 10 * X.nbytes


@pytest.mark.slow
@parametrize_estimators(ROW_BLOCK_ESTIMATORS | INPUT_SCALE_CLASSIFIERS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fast_paths_match_padded_factors(make, dtype):
    X, y, queries = make_wide_data((2, 2, 3) * 20 + (70,), 500)
    queries = np.tile(queries + 2 * queries[::-1], (20, 1)).astype(dtype)
    model = make().fit(X, y)
    distances = compute_scores(
        layouts.to_padded_factors(model._model.factors.score_function), queries[: len(X)].astype("f8")
    )
    assert_allclose(
        compute_scores(model._model.distance_function, queries[: len(X)].astype("f8")), distances, rtol=1e-9
    )
    assert_array_equal(model.predict(queries), model.decision_function(queries.astype("f8")).argmax(axis=1))


def test_search_candidates_are_invariant_to_scatter_format(monkeypatch):
    X, y, _ = make_wide_data((5,) * 6, 40)
    actual = RDACV().fit(X, y).cv_results_["params"]
    monkeypatch.setattr("fastgd.fitting.moments.accumulation.is_low_rank_smaller", lambda *sizes: False)
    assert RDACV().fit(X, y).cv_results_["params"] == actual


@pytest.mark.parametrize("target", ["identity", "diagonal"])
@pytest.mark.parametrize("df", [np.inf, 5])
def test_shared_factor_is_applied_once_per_row(target, df, monkeypatch):
    X, y, queries = make_wide_data((3,) * 40, 500)
    X = X.cumsum(axis=1)
    queries = queries.cumsum(axis=1)
    model = RDA(1, 0.2, target, df=df).fit(X, y)
    assert model._model.distance_function.multiply_add_count < 2 * X.size
    assert_matches_dense_factors(model, X, y, queries, monkeypatch)
