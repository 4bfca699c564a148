"""Dask arrays, on a local cluster of worker processes."""

import os
import pickle
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import ClassStatistics
from fastgd.backends.cpu.scorer import Scorer
from fastgd.models.gaussian.model import GaussianModel
from tests.samples import (
    LDA,
    MQDF,
    QDA,
    RDACV,
    STREAMING_CLASSIFIERS,
    compute_scores,
    get_prediction_methods,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(processes=True, n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        yield client


@pytest.mark.slow
@parametrize_estimators({**STREAMING_CLASSIFIERS, "mqdf": lambda: MQDF(2)})
def test_fit_and_outputs_match_numpy(client, make):
    X, y, queries = make_blobs((100, 80, 120), 6, queries=50)
    X = X[np.argsort(y)] + 1e3  # most blocks contain one class
    y = np.array(["ash", "elm", "oak"])[np.sort(y)]
    weights = np.arange(300) % 3
    queries = queries + 1e3
    model = make().fit(da.from_array(X, (35, 4)), da.from_array(y, 77), weights)
    assert_allclose(compute_scores(model, queries), compute_scores(make().fit(X, y, weights), queries), atol=1e-9)
    for method in get_prediction_methods(model):
        lazy = getattr(model, method)(da.from_array(queries, (16, 2)))
        eager = getattr(model, method)(queries)
        assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, eager.shape, eager.dtype)
        assert_array_equal(lazy.compute(), eager)


@pytest.mark.slow
def test_fit_accepts_unknown_and_empty_chunks(client):
    X, y, _ = make_blobs((100, 80, 120))
    row_mask = (np.arange(300) >= 60) & (X[:, 0] > -1)
    rows, lazy_labels = (da.from_array(array, chunks=30)[da.from_array(row_mask, 30)] for array in (X, y))
    expected = QDA().fit(X[row_mask], y[row_mask]).predict_proba(X[row_mask])
    for labels in (lazy_labels, y[row_mask], da.from_array(y[row_mask], 41)):
        assert_allclose(QDA().fit(rows, labels).predict_proba(rows).compute(), expected, atol=1e-10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_wide_blocks_and_masked_images_match_numpy(client):
    X, y, queries = make_wide_data(d=300)
    model = LDA().fit(da.from_array(X, (3, 100)), y)
    assert_allclose(model.transform(queries), LDA().fit(X, y).transform(queries), atol=1e-8)
    image = np.ma.masked_array(queries.reshape(4, 5, 300))
    image[1, 2, 7] = np.ma.masked
    labels = model.predict(da.from_array(image, (2, 3, 150))).compute()
    assert labels.tolist() == model.predict(image).tolist()
    assert labels[1, 2] is np.ma.masked


@pytest.mark.slow
def test_fit_recovers_from_worker_failure(client, tmp_path):
    def exit_worker_once(block, flag_path, block_id=None):
        if block_id[0] == 5 and not Path(flag_path).exists():
            Path(flag_path).touch()
            os._exit(1)
        return block

    X, y, queries = make_blobs((300, 300, 400))
    rows = da.from_array(X, (100, 4))
    flag_path = tmp_path / "exited"
    model = QDA().fit(rows.map_blocks(exit_worker_once, str(flag_path), meta=X[:0]), y)
    assert flag_path.exists()
    assert_array_equal(model.predict_proba(queries), QDA().fit(rows, y).predict_proba(queries))
    client.wait_for_workers(2)


@pytest.mark.slow
def test_workers_start_no_pool_threads(client):
    def list_pool_threads():
        import threading

        return [thread.name for thread in threading.enumerate() if thread.name.startswith("fastgd")]

    X, y, _ = make_blobs((5000,) * 4, 60)
    rows = da.from_array(X, 10_000)
    QDA(n_jobs=4).fit(rows, y).predict_proba(rows).compute()
    assert list(client.run(list_pool_threads).values()) == [[], []]


def test_fit_reads_each_block_once_and_predict_is_lazy():
    X, y, _ = make_blobs((100, 80, 120))
    reads = []
    table = da.from_array(np.column_stack([X, y]), (50, 5))
    table = table.map_blocks(lambda block: reads.append(1) or block, meta=X[:0])
    with dask.config.set(scheduler="synchronous"):
        model = QDA().fit(table[:, :4], table[:, 4].astype(int))
        model.predict(table[:, :4])
    assert len(reads) == 6


def test_model_is_one_graph_node_and_is_packed_once(monkeypatch):
    X, y, queries = make_blobs((200,) * 3, 40, queries=400)
    model = QDA().fit(X, y)
    packings = []
    initialize_scorer = Scorer.__init__
    monkeypatch.setattr(Scorer, "__init__", lambda *arguments: packings.append(1) or initialize_scorer(*arguments))
    lazy = model.predict_proba(da.from_array(queries, (10, 40)))
    tasks = dict(lazy.__dask_graph__()).values()
    assert sum(GaussianModel.__name__.encode() in pickle.dumps(task) for task in tasks) == 1
    lazy.compute(scheduler="synchronous")
    assert len(packings) == 1


@pytest.mark.slow
def test_unsupported_options_and_invalid_input_raise(client):
    X, y, _ = make_blobs()
    rows = da.from_array(X, 20)
    with pytest.raises(ValueError, match='shrinkage="auto"'):
        LDA(shrinkage="auto").fit(rows, y)
    with pytest.raises(TypeError, match="rows in memory"):
        RDACV().fit(rows, y)
    with pytest.raises(ValueError, match="90 rows, but y"):
        ClassStatistics(rows, y[:-1])
    with pytest.raises(ValueError, match="NaN"):
        QDA().fit(da.where(rows > 2, np.nan, rows), y)
    with pytest.raises(ValueError, match="3 features"):
        QDA().fit(X, y).predict(rows[:, :3])
