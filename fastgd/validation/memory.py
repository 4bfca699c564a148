"""The memory limit, which is checked before a large array is allocated."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MAX_UNCHECKED_BYTES = 1 << 26


class MemoryLimitError(MemoryError, ValueError):
    """The shape of the input requires more memory than the machine has."""


def check_memory(shape: tuple[int, ...], description: str, remedy: str, copies: int = 1, itemsize: int = 8) -> None:
    """Raise MemoryLimitError if `copies` arrays of `shape` and `itemsize` exceed `get_memory_limit()` bytes.

    The message begins with `description`, a plural noun for the arrays, and ends with `remedy`.
    """
    byte_count = itemsize * math.prod(shape)
    total_bytes = copies * byte_count
    if total_bytes > _MAX_UNCHECKED_BYTES and total_bytes > get_memory_limit():
        total_clause = f", and fitting requires {total_bytes / 1e9:,.1f} GB in total" if copies > 1 else ""
        raise MemoryLimitError(
            f"{description} of shape {' x '.join(map(str, shape))} take {byte_count / 1e9:,.1f} GB{total_clause}, "
            f"but this machine has {get_memory_limit() / 1e9:,.1f} GB of memory. {remedy}"
        )


@functools.cache
def get_memory_limit() -> float:
    """Return the minimum of the physical memory and the cgroup limits, in bytes.

    It is infinite on Windows, which reports neither but does not overcommit.
    """
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        limits.extend(read_cgroup_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup")))
    return min(limits)


def read_cgroup_limits(membership: str, mount_point: Path) -> Iterator[int]:
    """Yield the memory limits of the cgroups (v1 or v2) in `membership` and of their ancestors, in bytes.

    `membership` is the content of /proc/self/cgroup. psutil and joblib ignore these limits, and Dask reads only the
    root cgroup's.
    """
    for _, controllers, cgroup in (line.split(":", 2) for line in membership.splitlines()):
        if controllers and "memory" not in controllers.split(","):
            continue
        root = mount_point / "memory" if controllers else mount_point
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup_path = Path(cgroup.lstrip("/"))
        for directory in (cgroup_path, *cgroup_path.parents):
            with contextlib.suppress(OSError, ValueError):  # a container mounts only some, and "max" means no limit
                yield int((root / directory / file_name).read_text())
