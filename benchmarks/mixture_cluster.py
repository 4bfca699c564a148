"""`GaussianMixture` on ten million generated rows, on a local Dask cluster whose workers have 1 GB each."""

import argparse
import os
import resource

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fastgd
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import format_duration, format_markdown_table, time_call

FEATURE_COUNT = 32
COMPONENT_COUNT = 10
BLOCK_ROW_COUNT = 100_000


def generate_sample() -> np.ndarray:
    """Return one block of rows from overlapping Gaussians."""
    return generate_gaussian_problem(FEATURE_COUNT, COMPONENT_COUNT, 1, BLOCK_ROW_COUNT, separation=6)[0]


def generate_rows(block_count: int) -> da.Array:
    """Return the rows. Each block is the same seeded sample plus a small shift, which is about as cheap as a read."""
    sample = dask.delayed(generate_sample)()
    blocks = [dask.delayed(np.add)(sample, 1e-4 * index) for index in range(block_count)]
    return da.concatenate([da.from_delayed(block, (BLOCK_ROW_COUNT, FEATURE_COUNT), np.float64) for block in blocks])


def get_peak_bytes() -> int:
    """Return the peak resident memory of this process, on Linux."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100, help=f"the number of blocks of {BLOCK_ROW_COUNT:,} rows")
    block_count = parser.parse_args().blocks
    worker_count = os.process_cpu_count() or 1
    options = {"threads_per_worker": 1, "memory_limit": "1GB", "host": "127.0.0.1", "dashboard_address": None}
    model = fastgd.GaussianMixture(COMPONENT_COUNT, random_state=0)
    with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster) as client:
        small_X = generate_rows(2 * worker_count)
        model.fit(small_X).score(small_X)  # compiles the kernels on the workers
        X = generate_rows(block_count)
        fit_seconds, _ = time_call(lambda: model.fit(X))
        score_seconds, score = time_call(lambda: model.score(X))
        peak_bytes = max(client.run(get_peak_bytes).values())
    pass_count = model.n_iter_ + 1
    print(f"{len(X):,} x {FEATURE_COUNT}, K = {COMPONENT_COUNT}: {X.nbytes / 1e9:.1f} GB, on {worker_count} workers.\n")
    rows = [
        [f"fit, {pass_count} passes", format_duration(fit_seconds)],
        ["mean time of a pass", format_duration(fit_seconds / pass_count)],
        [f"score, which is {score:.3f}", format_duration(score_seconds)],
        ["peak memory of a worker", f"{peak_bytes / 1e6:.0f} MB"],
    ]
    print(format_markdown_table(["Measurement", "Result"], rows))


if __name__ == "__main__":
    main()
