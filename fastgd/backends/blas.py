"""Limiting BLAS to one thread for the duration of a call.

BLAS rounds differently with each thread count, and its idle workers spin on the cores that our kernels need next.
Independent matrices are spread over our own pool instead.

A library's limit applies to the whole process or to the calling thread. Every thread that runs a limited call sets
it. A per-thread limit is restored by its own thread, and a process-wide one by the last thread to finish.
"""

import _thread
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, cast

_MIN_THREADED_PRODUCTS = 8192  # multiply-adds


class _DecoratorLock(_thread.RLock, contextlib.ContextDecorator):  # type: ignore[misc]
    """A lock that is held while a function decorated with it runs."""


_synchronized = _DecoratorLock()
_limited_threads: set[int] = set()
_original_counts: dict[tuple[str, int | None], int] = {}  # by library path and thread id, or None if process-wide


def limit_blas_threads[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, wrapped so that BLAS uses one thread while it runs."""

    @functools.wraps(function)
    def call_with_blas_limit(*arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() in _limited_threads:
            return function(*arguments, **keywords)
        try:
            _acquire_blas_thread_limit()
            result = function(*arguments, **keywords)
            _release_blas_thread_limit()
        except BaseException:  # unlike `finally`, this also completes a release that KeyboardInterrupt aborted
            _release_blas_thread_limit()
            raise
        return result

    return cast(Function, call_with_blas_limit)


def limit_blas_threads_if_large[Function: Callable[..., Any]](
    function: Function, matrix_size: int, vector_count: int
) -> Function:
    """Return `function`, limited to one BLAS thread only if its product size reaches `_MIN_THREADED_PRODUCTS`.

    The matrix has `matrix_size` elements and multiplies `vector_count` vectors. Setting the limit would be a
    measurable part of a small fit.
    """
    product_count = matrix_size * max(1, vector_count // 16)  # BLAS has a higher threshold for matrix-matrix products
    return function if product_count < _MIN_THREADED_PRODUCTS else limit_blas_threads(function)


def inherit_blas_limit[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` for a worker thread, wrapped in `limit_blas_threads` if the calling thread is limited."""
    return limit_blas_threads(function) if threading.get_ident() in _limited_threads else function


@_synchronized
def _acquire_blas_thread_limit() -> None:
    _limited_threads.add(threading.get_ident())
    for library in _find_libraries().lib_controllers:
        thread_count = library.num_threads
        if thread_count != 1:
            _original_counts[library.filepath, _get_limit_scope(library)] = thread_count
            library.set_num_threads(1)
    _release_openblas_control()


@_synchronized
def _release_blas_thread_limit() -> None:
    """Remove this thread from `_limited_threads`, and restore the BLAS thread counts in `_original_counts`.

    A process-wide count is restored only once `_limited_threads` is empty. This function is idempotent.
    """
    _limited_threads.discard(threading.get_ident())
    for library in _find_libraries().lib_controllers:
        scope = _get_limit_scope(library)
        key = library.filepath, scope
        if key not in _original_counts or (scope is None and _limited_threads):
            continue
        if library.num_threads == 1:  # any other count was set by the application meanwhile
            library.set_num_threads(_original_counts[key])
        del _original_counts[key]
    _release_openblas_control()


def _get_limit_scope(library: Any) -> int | None:
    """Return the calling thread's id if threadpoolctl limits `library` per thread, or None if per process."""
    uses_openmp = library.internal_api == "openblas" and library.threading_layer == "openmp"
    is_per_thread = library.internal_api == "mkl" or (uses_openmp and sys.platform != "win32")
    return threading.get_ident() if is_per_thread else None


def _release_openblas_control() -> None:
    # threadpoolctl ignores all other threads once one has set OpenBLAS's process-wide limit, until that thread exits
    # its outermost limit context. An empty context releases the control, unless the application holds it.
    _build_noop_limit_call()()


@functools.cache
def _build_noop_limit_call() -> Any:
    return _find_libraries().select(user_api=[]).wrap()(int)


@functools.cache
def _find_libraries() -> Any:
    import scipy.linalg  # noqa: F401 - only loaded libraries are found, and SciPy has its own BLAS beside NumPy's
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _reset_blas_state_after_fork() -> None:
    _synchronized.release()
    if _limited_threads:  # a child has none of its parent's other threads
        _limited_threads.clear()
        _release_blas_thread_limit()
    _original_counts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_synchronized.acquire, after_in_parent=_synchronized.release, after_in_child=_reset_blas_state_after_fork
    )
