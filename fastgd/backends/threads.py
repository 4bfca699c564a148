"""One lazy thread pool for all kernels. Numba's `parallel=True` is unsafe after a fork and with concurrent callers."""

import contextlib
import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from fastgd.backends.blas import inherit_blas_limit

MIN_CYCLES_PER_THREAD = 250_000  # cycles; waking a worker costs about half of this
MAX_KERNEL_CALL_CYCLES = 100_000_000  # cycles; KeyboardInterrupt is delayed until the running kernel returns

allowed_jobs: contextvars.ContextVar[int | None] = contextvars.ContextVar("n_jobs", default=1)


def call_with_jobs[Result](n_jobs: int | None, function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, called in a context where the backends may use `n_jobs` threads."""
    if allowed_jobs.get() == n_jobs:
        return function(*arguments)
    context = contextvars.copy_context()
    context.run(allowed_jobs.set, n_jobs)
    return context.run(function, *arguments)


@functools.cache
def _get_core_count() -> int:
    from joblib import cpu_count  # it respects affinity masks and container quotas

    return int(cpu_count())


def get_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`, as in joblib. Negative values respect joblib's and Dask's worker limits."""
    if n_jobs is None or n_jobs > 0:
        return n_jobs or 1
    if n_jobs == 0:
        raise ValueError("n_jobs must be a nonzero integer or None, got n_jobs=0. Use 1 for one thread or -1 for all.")
    limits = (os.environ.get(name, "").split(",")[0] for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    available_count = min([_get_core_count(), *(int(limit) for limit in limits if limit.isdigit())])
    return max(1, available_count + 1 + n_jobs)


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, _get_core_count() - 1), thread_name_prefix="fastgd")


def run_interruptible_tasks(tasks: Sequence[Iterable[Any]], max_threads: int) -> None:
    """Exhaust each iterable in `tasks` on up to `max_threads` threads. An exception stops all at their next step."""
    pending = deque(tasks)
    stopped = threading.Event()

    def run_pending_tasks() -> None:
        try:
            while (task := _pop_task(pending)) is not None:
                for _ in task:
                    if stopped.is_set():
                        return
        except BaseException:
            pending.clear()
            stopped.set()
            raise

    futures = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, so the calling thread runs all tasks
            for _ in range(min(max_threads, len(tasks)) - 1):
                futures.append(_get_thread_pool().submit(inherit_blas_limit(run_pending_tasks)))
        run_pending_tasks()
        # A future that has not started has no task left. Canceling it also prevents deadlock in nested calls.
        for future in futures:
            if not future.cancel():
                future.result()
    except BaseException:
        pending.clear()
        stopped.set()
        wait([future for future in futures if not future.cancel()])
        raise


def _pop_task[Task](pending: deque[Task]) -> Task | None:
    try:
        return pending.popleft()
    except IndexError:
        return None


def map_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_threads: int
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on up to `max_threads` threads."""
    results: list[Any] = list(items)
    if max_threads == 1 or len(results) == 1:
        return [function(item) for item in results]

    def map_item(index: int) -> Iterator[None]:
        results[index] = function(results[index])
        yield

    run_interruptible_tasks([map_item(index) for index in range(len(results))], max_threads)
    return results


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
