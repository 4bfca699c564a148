"""Lock-free memoization by object lifetime, and per-object locks that are safe across forks."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast


def weak_memoize[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, memoized until its first argument is collected. Results must not reference that argument."""
    # Keyed by id, since a WeakKeyDictionary takes a tenth of a small model's first prediction.
    entries: dict[int, tuple[dict[Any, Any], Any]] = {}

    @functools.wraps(function)
    def get_cached_result(owner: Any, *key: Any) -> Any:
        if (entry := entries.get(id(owner))) is None:
            finalizer = weakref.ref(owner, functools.partial(entries.pop, id(owner)))
            entry = entries.setdefault(id(owner), ({}, finalizer))
        results = entry[0]
        return results[key] if key in results else results.setdefault(key, function(owner, *key))

    return cast(Function, get_cached_result)


def get_lock(owner: object) -> contextlib.AbstractContextManager[bool]:
    """Return the reentrant lock of `owner`. A forked child gets a new one, since it lacks the thread that held it."""
    return _get_process_lock(owner, os.getpid())


@weak_memoize
def _get_process_lock(owner: object, process_id: int) -> contextlib.AbstractContextManager[bool]:
    return threading.RLock()
