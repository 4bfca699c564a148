"""`PerPosition` and `decode` against batched NumPy and PyTorch, MNE and nilearn."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fastgd
from benchmarks.suites.positions import generate_trials
from benchmarks.timing import format_duration, format_markdown_table, measure_min_time, measure_min_times, time_call

SHRINKAGE = 0.1
RIDGE = 0.01
SHAPES = [  # rows, features, positions, classes
    (100, 4, 50, 2),
    (60, 4, 50_000, 2),
    (200, 8, 5000, 2),
    (300, 13, 700, 4),
    (128, 32, 78, 2),
    (90, 27, 6000, 3),
    (300, 64, 250, 2),
    (80, 120, 100, 2),
    (400, 200, 50, 2),
]


def predict_with_fastgd(X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Fit one LDA per position, and return the labels of `queries`."""
    return fastgd.PerPosition(fastgd.LinearDiscriminantAnalysis(shrinkage=SHRINKAGE)).fit(X, y).predict(queries)


def move_positions_first(xp: Any, X: np.ndarray) -> Any:
    """Return a contiguous copy of `X` (n, d, positions) in the namespace `xp`, with shape (positions, n, d)."""
    return xp.asarray(X.transpose(2, 0, 1).copy())


def build_batched_lda_call(xp: Any, X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> Callable[[], Any]:
    """Return the equivalent of `predict_with_fastgd` in the namespace `xp`. Transposing the inputs is not timed."""
    one_hot = (y[:, None] == np.unique(y)).astype(X.dtype)
    batched_rows = move_positions_first(xp, X)
    batched_queries = move_positions_first(xp, queries)
    averaging_weights = xp.asarray((one_hot / one_hot.sum(axis=0)).T.copy())
    indicators = xp.asarray(one_hot)
    log_priors = xp.log(indicators.mean(0))
    n, d, _ = X.shape

    def fit_and_predict() -> Any:
        means = averaging_weights @ batched_rows
        residuals = batched_rows - indicators @ means
        covariances = residuals.mT @ residuals
        diagonal_loading = xp.einsum("pjj->p", covariances) * (SHRINKAGE / (d * n))
        covariances *= (1 - SHRINKAGE) / n
        covariances.reshape(-1, d * d)[:, :: d + 1] += diagonal_loading[:, None]
        weights = xp.linalg.solve(covariances, means.mT)
        biases = log_priors - 0.5 * xp.einsum("pkj,pjk->pk", means, weights)
        return (batched_queries @ weights + biases[:, None]).argmax(2).T

    return fit_and_predict


def measure_fits() -> str:
    """Return a table of the times to fit and predict with LDA, for each of `SHAPES`."""
    rows = []
    speedups = []
    for n, d, position_count, class_count in SHAPES:
        X, y = generate_trials(n, d, position_count, class_count)
        queries, _ = generate_trials(n // 4, d, position_count, class_count, seed=1)
        calls = {"fastgd": partial(predict_with_fastgd, X, y, queries)}
        calls |= {xp.__name__: build_batched_lda_call(xp, X, y, queries) for xp in (np, torch)}
        assert all(np.array_equal(call(), calls["fastgd"]()) for call in calls.values())
        seconds, *peer_times = measure_min_times(calls).values()
        speedups.append(min(peer_times) / seconds)
        rows.append(
            [f"{n} x {d} x {position_count}, {class_count} classes", format_duration(seconds), f"{speedups[-1]:.1f}x"]
        )
    rows.append(["geometric mean", "", f"{np.exp(np.log(speedups).mean()):.1f}x"])
    return format_markdown_table(["fit and predict", "fastgd", "against the faster of NumPy and PyTorch"], rows)


def measure_patch_detectors() -> str:
    """Return a table of the times to fit and score one detector per image patch."""
    X, queries = (generate_trials(n, 100, 784, 1, seed=n)[0].astype(np.float32) for n in (200, 80))
    # The peer sets no threshold, so it does no calibration.
    model = fastgd.PerPosition(fastgd.MahalanobisDetector(reg_param=RIDGE, threshold="gaussian")).fit(X)
    batched_rows = move_positions_first(torch, X)
    batched_queries = move_positions_first(torch, queries)
    single_query = batched_queries[:, :1].contiguous()

    def fit_with_torch() -> tuple[Any, Any]:
        means = batched_rows.mean(1, keepdim=True)
        residuals = batched_rows - means
        covariances = torch.baddbmm(torch.eye(100), residuals.mT, residuals, beta=RIDGE, alpha=(1 - RIDGE) / len(X))
        return means, torch.cholesky_inverse(torch.linalg.cholesky(covariances)).contiguous()

    def score_with_torch(images: Any) -> Any:
        differences = images - means
        return (differences @ precisions * differences).sum(2).T

    means, precisions = fit_with_torch()
    np.testing.assert_allclose(model.mahalanobis(queries), score_with_torch(batched_queries), rtol=1e-3)
    rows = []
    for name, call, peer_call in (
        ("fit", lambda: fastgd.PerPosition(model.estimator).fit(X), fit_with_torch),
        ("80 images", lambda: model.mahalanobis(queries), lambda: score_with_torch(batched_queries)),
        ("one image", lambda: model.mahalanobis(queries[:1]), lambda: score_with_torch(single_query)),
    ):
        seconds, peer_seconds = measure_min_times({"fastgd": call, "torch": peer_call}, 0.6).values()
        rows.append([name, format_duration(seconds), f"{peer_seconds / seconds:.1f}x"])
    return format_markdown_table(["200 x 100 x 784, float32", "fastgd", "against PyTorch"], rows)


def measure_permutations() -> str:
    """Return a table of permutation test times. MNE's is that of its fastest cross-validation, times 501."""
    from mne.decoding import SlidingEstimator, cross_val_multiscore

    X, y = generate_trials(160, 32, 78, 2)
    rows = []
    for shrinkage in (SHRINKAGE, "auto"):
        model = fastgd.LinearDiscriminantAnalysis(shrinkage=shrinkage)
        peer = SlidingEstimator(LinearDiscriminantAnalysis("lsqr", shrinkage), scoring="accuracy", verbose=False)
        calls = {"fastgd": partial(fastgd.decode, model, X, y, n_permutations=500)}
        for n_jobs in (1, -1):
            calls[f"MNE {n_jobs}"] = partial(cross_val_multiscore, peer, X, y, cv=5, n_jobs=n_jobs, verbose=False)
        np.testing.assert_allclose(calls["fastgd"]().scores, calls["MNE -1"]())
        seconds, *peer_times = measure_min_times(calls, 1.0).values()
        rows.append([f"shrinkage={shrinkage!r}", format_duration(seconds), f"{501 * min(peer_times) / seconds:.0f}x"])
    return format_markdown_table(["5 folds and 500 permutations of 160 x 32 x 78", "fastgd", "against MNE"], rows)


def measure_searchlight() -> str:
    """Return a table of the time of a searchlight analysis on a cube of 12 x 12 x 12 voxels."""
    from nilearn.decoding.searchlight import search_light
    from sklearn.model_selection import StratifiedKFold
    from sklearn.neighbors import radius_neighbors_graph

    spheres = radius_neighbors_graph(np.argwhere(np.ones((12, 12, 12))), 2, include_self=True).tolil()
    X, y = generate_trials(120, spheres.shape[1], 1, 2)
    X = X[:, :, 0]
    cv = StratifiedKFold(5)
    peer = LinearDiscriminantAnalysis("lsqr", SHRINKAGE)
    peer_seconds, expected = time_call(lambda: search_light(X, y, peer, spheres, cv=cv, n_jobs=-1))
    model = fastgd.PerPosition(fastgd.LinearDiscriminantAnalysis(shrinkage=SHRINKAGE), spheres)
    np.testing.assert_allclose(fastgd.decode(model, X, y, cv).scores.mean(axis=0), expected)
    seconds = measure_min_time(lambda: fastgd.decode(model, X, y, cv), 1.0)
    row = [
        "1,728 spheres of up to 33 voxels, 120 rows, 5 folds",
        format_duration(seconds),
        f"{peer_seconds / seconds:.0f}x",
    ]
    return format_markdown_table(["searchlight", "fastgd", "against nilearn"], [row])


def main() -> None:
    tables = {
        "fits": measure_fits,
        "patches": measure_patch_detectors,
        "permutations": measure_permutations,
        "searchlight": measure_searchlight,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=f"any of {', '.join(tables)}")
    for name in parser.parse_args().tables:
        print(tables[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
