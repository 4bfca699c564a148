"""The disk cache of compiled kernels. A corrupt, stale or unwritable cache causes recompilation, not an error."""

import contextlib
import contextvars
import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching
from numba.core.runtime import rtsys

from fastgd.kernels.compiler.pipeline import get_routines
from fastgd.scoring import outputs, regularization, student

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The modules outside `fastgd.kernels` whose code or constants are compiled into kernels.
_EXTERNAL_MODULES = (outputs, regularization, student)

_may_compile = contextvars.ContextVar("may_compile", default=True)


class NotCachedError(Exception):
    """Raised on a cache miss while compilation is disabled."""


@contextlib.contextmanager
def disable_compilation() -> Iterator[None]:
    """Disable compilation in this context, so that a cache miss raises `NotCachedError`."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def can_cache(builder: Any) -> bool:
    """Return whether the kernels in the module of `builder` have a writable cache directory."""
    return _open_cache(builder.__wrapped__) is not None


def attach_cache(dispatcher: Any) -> None:
    if cache := _open_cache(dispatcher.py_func):
        dispatcher._cache = cache
    elif not _may_compile.get():
        raise NotCachedError


def _open_cache(function: Callable[..., Any]) -> _KernelCache | None:
    try:
        return _KernelCache(function)
    except RuntimeError, OSError:  # no directory is writable
        return None


class _Locator(caching.InTreeCacheLocator):
    """A cache locator with Numba's directory search order that also supports read-only caches and zip archives."""

    def __init__(self, function: Callable[..., Any], source_path: str, directory: str) -> None:
        super().__init__(function, source_path)
        self._cache_path = directory

    def get_source_stamp(self) -> str:
        return compute_source_digest()

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self | None:
        locator_types = [caching.UserWideCacheLocator]
        if Path(source_path).exists():  # false inside a zip archive
            locator_types.insert(0, caching.InTreeCacheLocator)
        if numba.config.CACHE_DIR:
            locator_types.insert(0, caching.UserProvidedCacheLocator)
        directories = [locator_type(function, source_path).get_cache_path() for locator_type in locator_types]
        # A precompiled cache need not be writable.
        if any(Path(directories[0]).glob(f"*.{function.__qualname__}-*.nbi")):
            return cls(function, source_path, directories[0])
        for directory in directories:
            locator = cls(function, source_path, directory)
            with contextlib.suppress(OSError):
                locator.ensure_cache_path()
                return locator
        return None


class _ChecksummedFiles(caching.IndexDataCacheFile):
    """Index and data files that begin with a SHA-256 checksum, which is verified before anything is unpickled."""

    def _load_index(self) -> dict[Any, str]:
        return self._load_data(self._index_name) or {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        self._save_data(self._index_name, overloads)

    def _load_data(self, name: str) -> Any:
        try:
            content = Path(self._data_path(name)).read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != self._compute_checksum(name, payload):
            return None
        return pickle.loads(payload)

    def _save_data(self, name: str, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(self._compute_checksum(name, payload) + payload)

    def _compute_checksum(self, name: str, payload: bytes) -> bytes:
        # An intact file of another kernel, Numba release or source version must fail too.
        identity = repr((name, self._version, self._source_stamp))
        return hashlib.sha256(identity.encode() + payload).digest()


class _KernelSerializer(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]

    def reduce(self, compiled: Any) -> Any:
        return super().reduce(compiled), get_routines(compiled)

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        compiled = super().rebuild(target_context, payload[0])
        compiled.library.routines = payload[1]
        return compiled


class _KernelCache(caching.FunctionCache):
    """A Numba function cache that treats an unloadable entry as a cache miss, and ignores write errors."""

    _impl_class = _KernelSerializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedFiles(self.cache_path, self._impl.filename_base, compute_source_digest())

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba would first import its whole library of implementations, which only compiling needs.
        rtsys.initialize(target_context)
        compiled = None
        try:
            compiled = self._load_overload(signature, target_context)
        except Exception:  # an intact pickle can still refer to an object that no longer exists
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None and not _may_compile.get():
            raise NotCachedError
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # saving unpickles the index too
            super().save_overload(signature, compiled)


@functools.cache
def compute_source_digest() -> str:
    """Return the SHA-256 digest of all code that kernels are compiled from, in a directory or a zip archive."""
    digest = hashlib.sha256()
    for file in _list_modules(resources.files("fastgd.kernels")):
        digest.update(file.read_bytes())
    for module in _EXTERNAL_MODULES:
        digest.update(resources.files(module.__package__).joinpath(Path(inspect.getfile(module)).name).read_bytes())
    return digest.hexdigest()


def _list_modules(directory: Traversable) -> list[Traversable]:
    modules = []
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):  # an archive may hold only bytecode
            modules.append(entry)
        elif entry.is_dir() and entry.name != "__pycache__":
            modules += _list_modules(entry)
    return modules
