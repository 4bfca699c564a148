"""Dask on generated data that is larger than the workers' memory, against scikit-learn under `map_blocks`."""

import argparse
import os
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import fastgd
from benchmarks.suites.problems import generate_gaussian_problem
from benchmarks.timing import format_duration, format_markdown_table, time_call

FEATURE_COUNT = 64
CLASS_COUNT = 10
BLOCK_ROW_COUNT = 50_000


def generate_blocks(block_count: int) -> tuple[da.Array, da.Array]:
    """Return X and y. Each block is the same seeded sample plus a small shift, which is about as cheap as a read."""
    X, y, _ = generate_gaussian_problem(FEATURE_COUNT, CLASS_COUNT, 1, BLOCK_ROW_COUNT)
    rows = dask.delayed(X, name="rows")
    labels = da.from_delayed(dask.delayed(y, name="labels"), y.shape, y.dtype)
    blocks = [da.from_delayed(dask.delayed(np.add)(rows, 1e-4 * i), X.shape, X.dtype) for i in range(block_count)]
    return da.concatenate(blocks), da.concatenate([labels] * block_count)


def build_jobs(model: Any, delayed_peer: Any, X: da.Array) -> dict[str, list[da.Array]]:
    """Return, for each method, lazy checksums of the outputs of `model` and of `delayed_peer` on `X`."""

    def map_peer(method: str, **options: Any) -> da.Array:
        return da.map_blocks(lambda block, peer: getattr(peer, method)(block), X, delayed_peer, **options)

    peer_labels = map_peer("predict", drop_axis=1, meta=np.empty(0, int))
    peer_posteriors = map_peer("predict_proba", chunks=(BLOCK_ROW_COUNT, CLASS_COUNT), meta=np.empty((0, 0)))
    return {
        "predict": [model.predict(X).sum(), peer_labels.sum()],
        "predict_proba": [model.predict_proba(X)[:, 0].sum(), peer_posteriors[:, 0].sum()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=200, help=f"the number of blocks of {BLOCK_ROW_COUNT:,} rows")
    block_count = parser.parse_args().blocks
    worker_count = os.cpu_count() or 1
    options = {"threads_per_worker": 1, "memory_limit": "1GB", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster):
        X, y = generate_blocks(block_count)
        # scikit-learn cannot fit Dask arrays, so both models are fitted to the same small sample.
        X_small, y_small = generate_blocks(4 * worker_count)
        model = fastgd.QuadraticDiscriminantAnalysis().fit(X_small, y_small)
        peer = dask.delayed(QuadraticDiscriminantAnalysis(solver="eigen").fit(*dask.compute(X_small, y_small)))
        dask.compute(build_jobs(model, peer, X_small))  # compiles the kernels on the workers
        rows = []
        for name, (job, peer_job) in build_jobs(model, peer, X).items():
            seconds, actual = time_call(job.compute)
            peer_seconds, expected = time_call(peer_job.compute)
            if not np.isclose(actual, expected, rtol=1e-9):
                raise SystemExit(f"{name}: fastgd's checksum {actual} differs from scikit-learn's {expected}.")
            rows.append(
                [name, format_duration(seconds), format_duration(peer_seconds), f"{peer_seconds / seconds:.1f}x"]
            )
        rows.append(["fit", format_duration(time_call(lambda: model.fit(X, y))[0]), "unsupported", ""])
    size = f"{len(X):,} x {FEATURE_COUNT}, K = {CLASS_COUNT}: {X.nbytes / 1e9:.1f} GB"
    print(f"{size}, on {worker_count} workers of 1 GB each.\n")
    print(format_markdown_table(["Job", "fastgd", "scikit-learn", "Speedup"], rows))


if __name__ == "__main__":
    main()
