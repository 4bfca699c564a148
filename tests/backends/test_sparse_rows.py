"""Sparse queries give the outputs of their dense rows, and linear models never densify them."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastgd
from benchmarks.suites.projections import generate_sparse_rows
from fastgd.validation.sparse import SparseReader
from tests.samples import LDA, QDA, RDA


@pytest.fixture
def forbid_densifying(monkeypatch):
    monkeypatch.setattr(SparseReader, "__call__", lambda *arguments: pytest.fail("the rows were densified"))


def fit_counts(model, class_count, d=40):
    """Fit `model` to sparse counts whose column 7 is constant."""
    X = generate_sparse_rows(60 * class_count + 3 * d, d, d // 4).toarray()
    y = np.arange(len(X)) % class_count
    X[np.arange(len(X)), y % d] += 1
    X[:, 7] = 0
    return model.fit(X, y)


def check_methods(model, rows, methods=("predict", "predict_proba", "decision_function", "transform"), tolerance=1e-10):
    for method in methods:
        actual = getattr(model, method)(rows)
        assert actual.dtype == getattr(model, method)(rows.toarray()).dtype
        expected = getattr(model, method)(rows.toarray().astype(float))
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("class_count", [2, 3, 5, 17, 32, 33, 70])
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_matrix])
def test_linear_outputs_match_dense_rows(container, class_count, forbid_densifying):
    model = fit_counts(LDA(), class_count)
    rows = container(generate_sparse_rows(300, 40, 7, seed=1))
    check_methods(model, rows)
    assert_array_equal(model.predict_top_k(rows, 2), model.predict_top_k(rows.toarray(), 2))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1", "bool"])
@pytest.mark.slow
def test_any_dtype_matches_dense_rows(dtype, sparse_format, forbid_densifying):
    rows = generate_sparse_rows(300, 40, 7, dtype, seed=1).asformat(sparse_format)
    check_methods(fit_counts(LDA(), 3), rows, tolerance=1e-6 if dtype == "f4" else 1e-10)


@pytest.mark.parametrize("dtype", ["f8", "bool"])
@pytest.mark.parametrize("index_dtype", ["i4", "i8"])
def test_unsorted_and_duplicate_entries_match_dense_rows(index_dtype, dtype):
    rng = np.random.default_rng(0)
    indices = rng.integers(40, size=360).astype(index_dtype)
    starts = np.r_[0, np.arange(0, 360, 9)[1:].clip(max=350), 360].astype(index_dtype)
    starts[5] = starts[4]  # an empty row
    components = np.ones(360, dtype), indices, starts
    model = fit_counts(LDA(), 3)
    for rows in (sparse.csr_array(components, shape=(40, 40)), sparse.csc_array(components, shape=(40, 40))):
        check_methods(model, rows)
        check_methods(model, rows.tocoo())
    check_methods(model, sparse.csr_array((3, 40), dtype=dtype))


@pytest.mark.parametrize(
    "model",
    [
        LDA(rank=2),
        LDA(cost=1 - np.eye(30)),
        LDA(missing="marginalize"),
        LDA(shrinkage=0.2),
        fastgd.FisherDiscriminant(),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_options_match_dense_rows(model, forbid_densifying):
    check_methods(fit_counts(model, 30), generate_sparse_rows(300, 40, 4, seed=1), ["predict", "decision_function"])


@pytest.mark.parametrize("make_model", [LDA, QDA, lambda: RDA(1, 0.1, df=5)])
def test_distances_match_dense_rows(make_model):
    X = generate_sparse_rows(900, 40, 15).toarray()
    model = make_model().fit(X, np.arange(900) % 3)
    methods = ["mahalanobis", "nearest_distance", "relative_distance", "score_samples", "predict_proba"]
    methods += ["p_values"] * (make_model in (LDA, QDA))
    check_methods(model, generate_sparse_rows(300, 40, 4, seed=1), methods)


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_column_with_large_offset_loses_no_precision(sparse_format, forbid_densifying):
    X = generate_sparse_rows(600, 40, 6).toarray()
    y = np.arange(600) % 3
    X[:, 3] += 1e13 + y
    model = LDA().fit(X, y)
    X[0, 3] = 0
    check_methods(model, sparse.csr_array(X).asformat(sparse_format), ["decision_function", "transform"])


def test_class_constant_column_matches_dense_rows():
    X = generate_sparse_rows(600, 40, 6).toarray()
    y = np.arange(600) % 3
    X[:, 3] = (y == 2) * 1e6 + 1e-2 * X[:, 3]
    check_methods(LDA().fit(X, y), sparse.csr_array(X), ["predict", "predict_proba"], tolerance=1e-6)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("column", [7, 20], ids=["dropped", "used"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_entry_raises_with_its_column(value, name, column, sparse_format):
    X = generate_sparse_rows(300, 40, 7).toarray()
    X[123, column] = value
    with pytest.raises(ValueError, match=f"{name}, in column {column}"):
        fit_counts(LDA(), 3).predict(sparse.csr_array(X).asformat(sparse_format))


def test_float32_overflow_raises():
    rows = generate_sparse_rows(300, 40, 7, "f4") * np.float32(1e38)
    with pytest.raises(ValueError, match="overflow float32"):
        fit_counts(LDA(), 3).decision_function(rows)


def test_stored_nan_is_marginalized():
    rows = generate_sparse_rows(300, 40, 7)
    rows.data[::50] = np.nan
    check_methods(fit_counts(LDA(missing="marginalize"), 3), rows)


def test_memory_is_proportional_to_stored_entries():
    model = LDA(shrinkage=0.5).fit(generate_sparse_rows(12, 20_000, 5000).toarray(), np.arange(12) % 3)
    rows = generate_sparse_rows(5000, 20_000, 3)
    model.predict(rows)
    tracemalloc.start()
    labels = model.predict(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1 << 20
    assert_array_equal(labels, (rows @ model.coef_.T + model.intercept_).argmax(axis=1))
