"""Tensors, sparse queries, masked predictions and the memory limit."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from fastgd.validation.memory import read_cgroup_limits
from tests.samples import (
    ALL_ESTIMATORS,
    LDA,
    QDA,
    get_prediction_methods,
    make_blobs,
    omit_factories,
    parametrize_estimators,
)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_cpu_tensors_with_gradients_match_arrays(dtype, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the gpu extra")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    X, y, _ = make_blobs((200,) * 3, spread=0.3)
    rows = torch.tensor(X).to(getattr(torch, dtype)).requires_grad_()
    priors = torch.tensor([0.25, 0.25, 0.5]).requires_grad_()
    values = rows.detach().double().numpy()
    weights = torch.ones(600, dtype=torch.bfloat16, requires_grad=True)
    actual = QDA(priors=priors).fit(rows, torch.tensor(y), weights).predict_proba(rows)
    assert_allclose(actual, QDA(priors=[0.25, 0.25, 0.5]).fit(values, y).predict_proba(values), atol=1e-5)


def test_jax_bfloat16_matches_float64():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    X, y, _ = make_blobs()
    rows = X.astype(bfloat16)
    assert_array_equal(
        LDA().fit(rows, y).predict_proba(rows), LDA().fit(rows.astype("f8"), y).predict_proba(rows.astype("f8"))
    )


# The first raises, and the second returns sparse columns.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "positions", "stepwise"))
@pytest.mark.parametrize("sparse_type", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_sparse_queries_match_dense_queries(make, sparse_type):
    X, y, queries = make_blobs()
    model = make().fit(X, y)
    queries = queries * (queries > 0)
    for method in get_prediction_methods(model):
        assert_allclose(getattr(model, method)(sparse_type(queries)), getattr(model, method)(queries), atol=1e-12)


def test_sparse_queries_are_densified_in_chunks(measure_peak_bytes):
    X, y, _ = make_blobs((30, 30), 2000)
    queries = scipy.sparse.eye_array(50_000, 2000).tocsr()
    model = LDA(n_jobs=2).fit(X, y)
    assert measure_peak_bytes(lambda: model.predict(queries)) < 50e6


@pytest.mark.parametrize(
    "labels",
    [
        np.uint8([0, 63, 255]),
        np.int8([-128, 63, 127]),
        np.array([0, 1, 999_999]),
        np.array(["N", "S", "?"]),
        np.array([0.0, 1, 1e20]),
    ],
    ids=repr,
)
def test_fill_value_of_masked_prediction_is_not_a_class(labels):
    X, y, _ = make_blobs()
    actual = QDA().fit(X, labels[y]).predict(np.ma.masked_where(np.arange(360).reshape(90, 4) == 0, X))
    assert actual.filled()[0] not in labels
    assert actual.data[0] not in labels


def test_output_above_memory_limit_raises():
    X, y, _ = make_blobs((3,) * 1000, 2)
    with pytest.raises(MemoryError, match=r"Results of shape 1000000000 x 1000 take 8,000\.0 GB"):
        LDA().fit(X, y).predict_proba(np.broadcast_to(X[0], (10**9, 2)))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/job1", {"jobs/memory.max": "700", "jobs/job1/memory.max": "max"}),
        ("0::/unmounted", {"memory.max": "700\n"}),
        (
            "5:cpu:/other\n4:cpuset,memory:/a/b",
            {"memory/a/memory.limit_in_bytes": "700", "memory/other/memory.limit_in_bytes": "1"},
        ),
    ],
    ids=["nested", "container", "version 1"],
)
def test_cgroup_limits_include_ancestors(membership, files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(read_cgroup_limits(membership, tmp_path)) == [700]
