"""The BLAS limit covers worker threads, overlapping callers and libraries that load late."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

from fastgd.backends import blas
from fastgd.backends.threads import map_threads
from tests.backends.test_concurrency import interrupt_at_every_line

TIMEOUT = 30


class PerThreadLibrary(threading.local):
    """A mock of OpenBLAS built with OpenMP."""

    internal_api = "openblas"
    threading_layer = "openmp"
    filepath = "libopenblas.so"
    num_threads = 2

    def set_num_threads(self, thread_count):
        self.num_threads = thread_count


@pytest.fixture(params=["installed", "per_thread"])
def thread_count_reader(request, monkeypatch):
    """A function that returns the calling thread's BLAS thread counts, which start at {2}."""
    blas.limit_blas_threads(int)()
    controller = ThreadpoolController().select(user_api="blas")
    if request.param == "per_thread":
        controller.lib_controllers = [PerThreadLibrary()]
        monkeypatch.setattr(blas, "_find_libraries", lambda: controller)
    elif any(blas._get_limit_scope(library) for library in controller.lib_controllers) or not controller:
        pytest.skip("needs a BLAS with a process-wide limit")
    # An open limit context would keep other threads from setting OpenBLAS's limit.
    limiter = threadpool_limits(2, "blas")
    OpenBLASController.clear_controlling_thread()
    yield lambda: {library.num_threads for library in controller.lib_controllers}
    limiter.restore_original_limits()
    OpenBLASController.clear_controlling_thread()


def test_worker_threads_inherit_limit(thread_count_reader):
    barrier = threading.Barrier(2, timeout=TIMEOUT)

    def read_counts_concurrently(index):
        barrier.wait()
        return thread_count_reader()

    assert blas.limit_blas_threads(map_threads)(read_counts_concurrently, range(2), 2) == [{1}, {1}]
    assert map_threads(read_counts_concurrently, range(2), 2) == [{2}, {2}]


def test_limit_lasts_until_last_overlapping_call_returns(thread_count_reader):
    second_started = threading.Event()
    first_returned = threading.Event()

    @blas.limit_blas_threads
    def run_second_call():
        second_started.set()
        assert first_returned.wait(TIMEOUT)
        return thread_count_reader()

    @blas.limit_blas_threads
    def run_first_call():
        future = pool.submit(run_second_call)
        assert second_started.wait(TIMEOUT)
        return future

    with ThreadPoolExecutor(1) as pool:
        future = run_first_call()
        first_returned.set()
        assert future.result() == {1}
        assert pool.submit(thread_count_reader).result() == thread_count_reader() == {2}


def test_limit_works_after_interrupt_at_any_line(thread_count_reader):
    with ThreadPoolExecutor(1) as pool:
        for _ in interrupt_at_every_line(blas.limit_blas_threads(int)):
            assert thread_count_reader() == {2}
            assert blas.limit_blas_threads(thread_count_reader)() == {1}
            assert pool.submit(blas.limit_blas_threads(thread_count_reader)).result(TIMEOUT) == {1}


def test_application_limit_that_ends_during_call_is_not_reinstated():
    controller = ThreadpoolController().select(user_api="blas")
    barrier = threading.Barrier(2, timeout=TIMEOUT)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        expected = controller.info()
        with threadpool_limits(3, "blas"):
            future = pool.submit(blas.limit_blas_threads(lambda: (barrier.wait(), barrier.wait())))
            barrier.wait()
        OpenBLASController.clear_controlling_thread()
        barrier.wait()
        future.result()
        assert controller.info() == expected


@pytest.mark.slow
def test_scipy_blas_is_limited_when_imported_during_call(run_python):
    program = """
        import numpy
        from threadpoolctl import threadpool_info
        from fastgd.backends.blas import limit_blas_threads

        @limit_blas_threads
        def read_thread_counts():
            import scipy.linalg
            return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
        print(read_thread_counts() - {1})
    """
    assert run_python(program, OPENBLAS_NUM_THREADS="2") == "set()\n"
