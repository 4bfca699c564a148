"""Ahead-of-time compilation. Numba compiles one function at a time in a process, so this uses several processes."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import as_completed

import numpy as np
from numpy.typing import DTypeLike

from fastgd.backends.threads import get_thread_count
from fastgd.kernels.catalog import KernelVariant, list_variants
from fastgd.kernels.compiler.cache import NotCachedError, can_cache, disable_compilation
from fastgd.kernels.compiler.compilation import compile_routines
from fastgd.validation.dtypes import KERNEL_DTYPES
from fastgd.validation.rows import to_rows


class NoCacheWarning(RuntimeWarning):
    """Compiled kernels cannot be written to the disk cache."""


def precompile(
    dtypes: DTypeLike | Iterable[DTypeLike] | None = None, *, n_jobs: int | None = -1, verbose: bool = True
) -> None:
    """Compile all kernels for fitting and prediction into the disk cache, and load them into this process.

    Kernels that are already in the cache are only loaded.

    Parameters
    ----------
    dtypes : dtype or iterable of dtypes, default=None
        The dtypes that `X` will have. None selects all supported dtypes. float32 and float64 are always included,
        since fitting uses them internally.
    n_jobs : int or None, default=-1
        The number of compiling processes. -1 uses all cores, and None means 1.
    verbose : bool, default=True
        Whether to print progress to standard error.

    Raises
    ------
    ValueError
        If an entry of `dtypes` is not a supported input dtype.

    Warns
    -----
    RuntimeWarning
        If no cache directory is writable.
    """
    required = list_variants(_get_kernel_dtypes(dtypes))
    process_count = get_thread_count(n_jobs)
    uncached = [variant for variant in required if not _load_cached_variant(variant)]
    if not all(can_cache(variant.builder) for variant in uncached):
        warnings.warn(
            "No cache directory is writable, so compiled kernels cannot be saved. Set NUMBA_CACHE_DIR to one that is.",
            NoCacheWarning,
            stacklevel=2,
        )
        process_count = 1
    for index, variant in enumerate(_compile_variants_in_processes(uncached, min(process_count, len(uncached))), 1):
        _compile_variant(variant)
        if verbose:
            print(f"[{index}/{len(uncached)}] {variant}", file=sys.stderr, flush=True)
    if verbose:
        print(f"{len(required)} kernels are ready; {len(uncached)} had to be compiled.", file=sys.stderr)


def _get_kernel_dtypes(dtypes: DTypeLike | Iterable[DTypeLike] | None) -> set[np.dtype]:
    """Return the dtypes in which the kernels read input of `dtypes`."""
    if dtypes is None:
        return set(KERNEL_DTYPES)
    kernel_dtypes = set()
    for dtype in dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]:
        try:
            kernel_dtypes.add(to_rows(np.zeros((1, 1), dtype)).dtype)
        except TypeError, ValueError:
            raise ValueError(f"dtypes must be real numeric dtypes, such as float32 or uint8, got {dtype!r}.") from None
    return kernel_dtypes


def _load_cached_variant(variant: KernelVariant) -> bool:
    """Load `variant` from the disk cache without compiling, and return whether it was there."""
    try:
        with disable_compilation():
            _compile_variant(variant)
    except NotCachedError:
        return False
    return True


def _compile_variants_in_processes(uncached: list[KernelVariant], process_count: int) -> Iterator[KernelVariant]:
    """Yield each variant in `uncached` once a worker has cached it, or uncompiled if `process_count` <= 1."""
    if process_count <= 1:
        yield from uncached
        return
    from joblib.externals.loky import ProcessPoolExecutor  # its workers do not rerun the user's script

    with ProcessPoolExecutor(process_count) as pool:
        futures = [pool.submit(_compile_variant, variant) for variant in uncached]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:  # after an exception, wait only for the running compilations
            for future in futures:
                future.cancel()


def _compile_variant(variant: KernelVariant) -> KernelVariant:
    compile_routines(variant.builder(*variant.dtypes))
    return variant
