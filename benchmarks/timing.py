"""Timing that tolerates noise, the machine's peak rates, and formatting of results."""

import functools
import math
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_IDLE_SECONDS = 0.15  # lets the previous library's worker threads stop spinning


def time_call[Result](call: Callable[[], Result]) -> tuple[float, Result]:
    """Return the seconds that one run of `call` takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure_min_times(
    calls: Mapping[str, Callable[[], object]], budget: float = 0.25, rounds: int = 2
) -> dict[str, float]:
    """Return the minimum seconds of each of `calls`, repeated for `budget` seconds in each of `rounds` rounds.

    The calls are interleaved. A peer that is 1.6x slower than the second fastest call skips the later rounds.
    """
    min_seconds = dict.fromkeys(calls, math.inf)
    for round_index in range(rounds):
        cutoff = 1.6 * sorted(min_seconds.values())[min(1, len(calls) - 1)]
        for name, call in calls.items():
            if round_index and min_seconds[name] > cutoff and name != "fastgd":
                continue
            time.sleep(_IDLE_SECONDS)
            deadline = time.perf_counter() + budget
            while (start := time.perf_counter()) < deadline:
                call()
                min_seconds[name] = min(min_seconds[name], time.perf_counter() - start)
    return min_seconds


def measure_min_time(call: Callable[[], object], budget: float = 0.25, rounds: int = 2) -> float:
    """Return the minimum seconds of `call`, repeated for `budget` seconds in each of `rounds` rounds."""
    return measure_min_times({"": call}, budget, rounds)[""]


@functools.cache
def measure_matmul_rate(dtype: str) -> float:
    """Return the floating-point operations per second of BLAS on large square matrices of `dtype`."""
    size = 2000
    left = np.random.default_rng(0).standard_normal((size, size)).astype(dtype)
    right = left.copy()
    out = np.empty_like(left)
    return 2 * size**3 / measure_min_time(lambda: np.matmul(left, right, out=out), 1.0)


@functools.cache
def measure_memory_bandwidth() -> float:
    """Return the bytes per second that all cores together read from main memory, by the faster of NumPy and BLAS."""
    core_count = os.cpu_count() or 1
    values = np.ones(1 << 26)
    with ThreadPoolExecutor(core_count) as pool:
        readers = {
            "max": lambda: list(pool.map(np.max, np.array_split(values, core_count))),
            "dot": lambda: values @ values,
        }
        return values.nbytes / min(measure_min_times(readers, 0.5).values())


def describe_machine() -> str:
    """Return the processor model, the kernel family and the core count."""
    from fastgd.kernels.compiler.processor import TARGET, get_processor_family

    name = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].split(":")[1].strip() if lines else name
    return f"{name} ({TARGET[1]}, {get_processor_family(TARGET[0], TARGET[2])} kernels), {os.cpu_count()} cores"


def format_duration(seconds: float) -> str:
    """Return `seconds` with three significant digits, in s, ms or µs."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
