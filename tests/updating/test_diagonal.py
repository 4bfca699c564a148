"""The diagonal model stores only the diagonals of its scatter matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.naive_bayes import GaussianNB

import fastgd
from fastgd import ClassStatistics
from tests.samples import QDA, RDA, get_prediction_methods, make_blobs


def make_diagonal(pooling=0.0):
    return RDA(pooling, 1, "diagonal")


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
@pytest.mark.parametrize("order", "CF")
def test_diagonal_model_equals_naive_bayes(dtype, order):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=20_000)
    X = np.asarray(rng.integers(200, size=(len(y), 45)) + y[:, None], dtype, order=order)
    model = make_diagonal().fit(X, y)
    expected = GaussianNB(var_smoothing=0).fit(X.astype(np.float64), y)
    assert model.statistics_.scatter.shape == (3, 45)
    assert_allclose(model.statistics_.scatter, expected.var_ * expected.class_count_[:, None], 1e-11)
    queries = X[:50].astype(np.float64)
    assert_allclose(model.predict_proba(queries), expected.predict_proba(queries), 1e-9)


@pytest.mark.parametrize("pooling", [0, 0.5, 1])
def test_diagonal_statistics_stream_subtract_and_save(pooling, tmp_path):
    X, y, queries = make_blobs((30, 40, 50), d=50, spread=0.3)
    X += 1e6
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    model = make_diagonal(pooling).partial_fit(X[:1], y[:1], sample_weight=2 * weights[:1])
    model.partial_fit(X[1:].tolist(), y[1:], sample_weight=weights[1:], decay=0.5)
    fastgd.save(model, tmp_path / "model.npz")
    model = fastgd.load(tmp_path / "model.npz").remove_samples(X[:20], y[:20], weights[:20])
    assert model.statistics_.diagonal
    expected = make_diagonal(pooling).fit_statistics(ClassStatistics(X[20:], y[20:], weights[20:]))
    for method in get_prediction_methods(model):
        assert_allclose(getattr(model, method)(queries + 1e6), getattr(expected, method)(queries + 1e6), 1e-7, 1e-7)


def test_diagonal_fit_holds_no_matrix(measure_peak_bytes):
    X = np.random.default_rng(0).normal(size=(3000, 1000))
    y = np.arange(len(X)) % 2
    make_diagonal().fit(X[:50], y[:50])
    assert measure_peak_bytes(lambda: make_diagonal().fit(X, y)) < 8 * 1000**2


def test_other_models_refuse_diagonal_statistics():
    X, y, _ = make_blobs(d=40)
    model = make_diagonal().fit(X, y)
    with pytest.raises(ValueError, match="diagonal=True"):
        QDA().fit_statistics(model.statistics_)
    with pytest.raises(ValueError, match="diagonal=True"):
        model.set_params(shrinkage=0.5).partial_fit(X, y)


def test_tools_accept_a_model_with_diagonal_statistics():
    X, y, _ = make_blobs((60, 60, 60), d=34, spread=0.2)
    model = make_diagonal().fit(X[:150], y[:150])
    assert "stores only variances" in str(fastgd.report(model, X[150:], y[150:]))
    expected = RDA(0, 1 - 1e-12, "diagonal")
    assert_allclose(fastgd.leave_one_out(model, X, y), fastgd.leave_one_out(expected, X, y), atol=1e-8)
    assert fastgd.RejectingClassifier(make_diagonal(), 0.1, cv=3).fit(X, y).predict(X).shape == y.shape


@pytest.mark.parametrize("pooling", [0, 1])
@pytest.mark.parametrize("library", ["pandas", "polars", "dask.array", "torch"])
def test_every_container_gives_diagonal_statistics(pooling, library, monkeypatch):
    module = pytest.importorskip(library)
    X, y, _ = make_blobs(d=40)
    if library == "torch":
        monkeypatch.setenv("TRITON_INTERPRET", "1")  # selects the GPU's accumulation for any tensor
    convert = getattr(module, {"dask.array": "from_array", "torch": "as_tensor"}.get(library, "DataFrame"))
    model = make_diagonal(pooling).fit(convert(X), y).remove_samples(convert(X[:20]), y[:20])
    assert_allclose(model.statistics_.scatter, ClassStatistics(X[20:], y[20:], pooled=pooling, diagonal=True).scatter)
