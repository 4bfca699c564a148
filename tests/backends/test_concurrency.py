"""Threads, forks, worker processes and interrupts."""

import copy
import gc
import itertools
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from joblib import Parallel, cpu_count, delayed, parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from fastgd.backends.threads import get_thread_count, map_threads
from tests.samples import (
    DISCRIMINANT_CLASSIFIERS,
    QDA,
    append_columns,
    get_prediction_methods,
    make_blobs,
    parametrize_estimators,
)

ROOT = str(Path(__file__).parents[2])
SETUP_PROGRAM = """
        import numpy as np
        from fastgd import QuadraticDiscriminantAnalysis as QDA
        from tests.samples import make_blobs
        X, y, queries = make_blobs((200,) * 8, 40, queries=20_000)
        model = QDA().fit(X, y)
        expected = model.predict_proba(queries)
"""
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
allow_repair = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def interrupt_at_every_line(job):
    """Call `job` repeatedly, raising KeyboardInterrupt at each fastgd line in turn. Yield after each interrupt."""

    def trace_line(frame, event, _):
        if "fastgd" not in frame.f_code.co_filename.replace(ROOT, ""):
            return None
        if event == "line" and next(line_indices) == interrupt_index:
            raise KeyboardInterrupt
        return trace_line

    interrupt_index = -1
    while True:
        line_indices = itertools.count()
        interrupt_index += 1
        sys.settrace(trace_line)
        try:
            job()
        except KeyboardInterrupt:
            yield
        else:
            return
        finally:
            sys.settrace(None)


@pytest.mark.slow
@requires_posix
def test_forked_child_fits_and_predicts_on_new_threads(run_python):
    program = """
        import multiprocessing, threading
        def run_child(_):
            is_equal = np.array_equal(QDA(n_jobs=2).fit(X, y).predict_proba(queries), expected)
            return is_equal, any(thread.name.startswith("fastgd") for thread in threading.enumerate())
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(run_child, range(2)).get(120))
    """
    assert run_python(SETUP_PROGRAM + program) == "[(True, True), (True, True)]\n"


@pytest.mark.slow
def test_predict_works_in_atexit_handler(run_python):
    program = """
        import atexit
        atexit.register(lambda: print(np.array_equal(model.predict_proba(queries), expected)))
    """
    assert run_python(SETUP_PROGRAM + program) == "True\n"


@pytest.mark.slow
@requires_posix
def test_sigint_stops_within_few_kernel_calls_and_leaves_model_usable(run_python):
    """Count the kernel calls after the signal, out of about a thousand, so that the test does not depend on timing."""
    program = """
        import os, signal
        from fastgd.backends.cpu.scorer import Scorer
        from fastgd.backends.threads import MAX_KERNEL_CALL_CYCLES, get_thread_count
        call_scorer = Scorer.__call__
        cycles = []
        def record_cycles(scorer, rows, out):
            cycles.append(len(rows) * scorer.cycles_per_row)
            if len(cycles) == 3:
                os.kill(os.getpid(), signal.SIGINT)
            call_scorer(scorer, rows, out)
        Scorer.__call__ = record_cycles
        try:
            model.score_samples(np.broadcast_to(queries[0], (10**8, 40)))
        except KeyboardInterrupt:
            Scorer.__call__ = call_scorer
            print(max(cycles) < 1.1 * MAX_KERNEL_CALL_CYCLES, len(cycles) <= 3 + 4 * get_thread_count(-1))
            print(np.array_equal(model.predict_proba(queries), expected))
    """
    assert run_python(SETUP_PROGRAM + program) == "True True\nTrue\n"


def test_concurrent_predictions_match_serial_predictions():
    X, y, queries = make_blobs((200,) * 8, 40, queries=8000)
    batches = np.split(queries, 8) * 3
    model = QDA().fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda batch: (model.predict(batch), model.predict_proba(batch)), batches))
    serial_model = QDA(n_jobs=1).fit(X, y)
    for batch, (labels, posteriors) in zip(batches, results, strict=True):
        assert_array_equal(labels, serial_model.predict(batch))
        assert_array_equal(posteriors, serial_model.predict_proba(batch))


@pytest.mark.slow
def test_joblib_workers_do_not_oversubscribe():
    with parallel_config("loky"):
        thread_counts = Parallel(n_jobs=2)(delayed(get_thread_count)(-1) for _ in range(2))
    assert thread_counts == [max(1, cpu_count() // 2)] * 2


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_negative_n_jobs_respects_environment_limit(monkeypatch, variable):
    monkeypatch.setitem(os.environ, variable, "1")
    assert [get_thread_count(n_jobs) for n_jobs in (-1, -2, None, 3)] == [1, 1, 1, 3]


@allow_repair
@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_results_are_identical_for_any_thread_count(make):
    X, y, queries = make_blobs((5000, 9000, 150), 90, queries=3001)
    X = append_columns(X, X[:, 0] * (y > 0))
    queries = append_columns(queries, queries[:, 0])
    with threadpool_limits(1):
        serial_model = make().set_params(n_jobs=1).fit(X, y)
    for n_jobs in (2, 7):
        model = make().set_params(n_jobs=n_jobs).fit(X, y)
        for method in get_prediction_methods(model):
            assert_array_equal(getattr(model, method)(queries), getattr(serial_model, method)(queries))


@allow_repair
def test_fit_restores_blas_thread_counts():
    X, y, _ = make_blobs((5, 5), 30)
    QDA().fit(X, y)
    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        QDA().fit(X, y)
        assert threadpool_info() == expected


def test_map_threads_propagates_task_exception():
    with pytest.raises(ZeroDivisionError):
        map_threads(lambda i: sum(range(10_000)) / (i - 13), range(40), 3)


def test_deleting_model_frees_packed_factors_without_garbage_collection():
    X, y, queries = make_blobs((100,) * 4, 30, queries=3000)
    model = QDA().fit(X, y)
    for _ in range(2):  # the second call may select a fast path
        model.predict(queries)
    score_function_reference = weakref.ref(model._model.labels.score_function)
    gc.disable()
    try:
        del model
        assert score_function_reference() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_working_memory_is_independent_of_row_count(measure_peak_bytes):
    X, y, queries = make_blobs((100,) * 6, 30, queries=1000)
    model = QDA(n_jobs=2).fit(append_columns(X, 0.0), y)
    rows = np.tile(append_columns(queries, 0.0).astype(np.float32), (3000, 1))  # 372 MB
    assert measure_peak_bytes(lambda: model.predict(rows)) - 8 * len(rows) < 12e6
    assert measure_peak_bytes(lambda: model.score_samples(rows)) - 4 * len(rows) < 12e6


def test_verbose_prints_progress_bars(capsys):
    X, y, queries = make_blobs()
    model = QDA(verbose=True).fit(X, y)
    assert "90/90" in capsys.readouterr().err
    model.predict(queries)
    assert "25/25" in capsys.readouterr().err


def test_concurrent_first_partial_fits_lose_no_batch():
    X, y, _ = make_blobs((20_000,) * 4, 30)
    for _ in range(5):
        model = QDA()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(model.partial_fit, np.split(X, 4), np.split(y, 4)))
        assert_allclose(model.statistics_.scatter, QDA().fit(X, y).statistics_.scatter, atol=1e-8)


@pytest.mark.parametrize("row_count", [3, 60], ids=["low-rank scatter", "dense scatter"])
def test_interrupted_partial_fit_is_atomic(row_count):
    X, y, _ = make_blobs()
    initial_model = QDA().fit(X[y < 2], y[y < 2])
    models = []

    def add_batch():
        models.append(copy.copy(initial_model))
        return models[-1].partial_fit(X[:row_count], y[:row_count])

    valid_scatters = [initial_model.statistics_.scatter, add_batch().statistics_.scatter]
    for _ in interrupt_at_every_line(add_batch):
        assert any(np.array_equal(models[-1].statistics_.scatter, scatter) for scatter in valid_scatters)
        assert_array_equal(models[-1].classes_, models[-1].statistics_.classes)
    assert len(models) > 101


@pytest.mark.slow
def test_blas_thread_counts_are_restored_after_interrupts_and_concurrent_fits(run_python):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info, threadpool_limits
        from fastgd import LinearDiscriminantAnalysis as LDA
        from fastgd.backends.blas import limit_blas_threads
        from tests.backends.test_concurrency import interrupt_at_every_line
        from tests.samples import make_blobs

        def get_counts():
            return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        def get_counts_under_limit():
            with threadpool_limits(3):
                return get_counts()

        X, y, _ = make_blobs((300,) * 3, 100)
        print(get_counts(), limit_blas_threads(get_counts)())
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: LDA(shrinkage="auto").fit(X, y).predict(X), range(40)))
        print(get_counts())
        print({count for _ in interrupt_at_every_line(limit_blas_threads(int)) for count in get_counts()})
        print(ThreadPoolExecutor(1).submit(get_counts_under_limit).result())
    """
    before, during, *after, under_limit = run_python(program).split()
    assert (during, after, under_limit) == ("{1}", [before] * 2, "{3}")


@pytest.mark.slow
@requires_posix
def test_child_forked_during_partial_fit_has_consistent_statistics(run_python):
    program = """
        import os, signal, threading
        def fit_forever():
            while True:
                model.partial_fit(X, y).predict(X[:1])
                QDA(shrinkage="auto").fit(X, y)
        threading.Thread(target=fit_forever, daemon=True).start()
        for _ in range(20):
            if not (child_id := os.fork()):
                signal.alarm(60)
                model.partial_fit(X, y).predict(X)
                os._exit(int(model.statistics_.counts.sum() % len(X) > 0))
            assert os.waitpid(child_id, 0)[1] == 0
        os._exit(0)
    """
    run_python(SETUP_PROGRAM + program)


@pytest.mark.slow
@requires_posix
def test_child_compiles_after_fork_while_another_thread_holds_llvm_lock(run_python):
    program = """
        import os, signal, threading, time
        from llvmlite.binding import ffi
        import fastgd.kernels.compiler.compilation

        acquired = threading.Event()
        def hold_llvm_lock():
            with ffi.lib._lock:
                acquired.set()
                time.sleep(0.3)
        threading.Thread(target=hold_llvm_lock).start()
        acquired.wait()
        if not (child_id := os.fork()):
            signal.alarm(60)
            os._exit(int(fastgd.mahalanobis([[3.0]], [[0.0]], [[1.0]]).item() != 9))
        assert os.waitpid(child_id, 0)[1] == 0
    """
    run_python(program)
