"""Weighted k-means on the E step's kernel, and the initial moments of a Gaussian mixture."""

import math
from collections.abc import Sequence

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.expectation import ComponentDistances, SumKind, TiledRows, compute_expected_sums, draw_centers
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType
from fastgd.models.mixture.training_rows import MixtureRows
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_MIN_SAMPLE_SIZE = 2048
_SAMPLE_ROWS_PER_CENTER = 32
_CENTERS_PER_FEATURE = 8  # with more, the seeding takes most of the time of a fit
_MAX_FLOAT32_RANGE = 1e4  # of the centers, in units of the root mean squared distance from them
_MAX_LLOYD_ITERATION_COUNT = 30
_LLOYD_TOLERANCE = 2e-3  # the relative decrease of the sum of squared distances at which the iteration stops


def initialize_moments(
    rows: MixtureRows,
    component_count: int,
    covariance_type: MixtureCovarianceType,
    method: str,
    rng: np.random.Generator,
) -> ComponentMoments:
    """Return the moments of `component_count` initial components of `rows`.

    `method` is "kmeans", "k-means++" or "random_from_data", which assign each row to the nearest of their centers, or
    "random", which gives each row random responsibilities.
    """
    if method == "random":
        return _draw_random_moments(rows, component_count, covariance_type, rng)
    rows.tiled.select_dtype(rows.select_clustering_dtype(component_count))
    moments = _cluster_rows(rows, component_count, covariance_type, method, rng)
    squared_range = np.square(moments.means - rows.tiled.center).max()
    if rows.tiled.dtype == FLOAT32 and squared_range >= _MAX_FLOAT32_RANGE**2 * _get_mean_inertia(moments):
        rows.tiled.select_dtype(FLOAT64)
        return _cluster_rows(rows, component_count, covariance_type, method, rng)
    return moments


def _cluster_rows(
    rows: MixtureRows, count: int, covariance_type: MixtureCovarianceType, method: str, rng: np.random.Generator
) -> ComponentMoments:
    """Return the moments of `count` clusters, whose centers `method` seeds on a sample if that suffices."""

    def draw_seeds(points: TiledRows, candidate_factor: int = 1) -> Array:
        return draw_centers(points, (0, count), rng.random((count, candidate_factor * (2 + int(math.log(count))))))

    def refine_clusters(centers: Array, max_iterations: int) -> ComponentMoments:
        rows.sort_by_center(centers, covariance_type)
        if method == "kmeans" and max_iterations:
            centers = run_lloyd(rows.tiled, centers, max_iterations)[0]
        return rows.compute_cluster_moments(centers, covariance_type)

    if method == "random_from_data":
        return refine_clusters(rows.X[_draw_distinct_indices(rows, count, rng)].astype(np.float64), 0)
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CENTER * count)
    if rows.tiled.row_count > 2 * sample_size:
        probabilities = None if rows.weights is None else rows.weights / rows.weight_sum
        sample = TiledRows(rows.X.take(rng.choice(len(rows.X), sample_size, p=probabilities), axis=0), None)
        sample.select_dtype(rows.tiled.dtype)
        # A sample ranks the candidates less reliably, above all in many features. Twice as many compensate for that.
        seeds = draw_seeds(sample, 2 if count <= _CENTERS_PER_FEATURE * rows.X.shape[1] else 1)
        # With fewer rows per center than features, each row would hold its own center near it, in a poor local minimum.
        iterates_on_sample = method == "kmeans" and sample_size >= count * rows.X.shape[1]
        centers, inertia = run_lloyd(sample, seeds, _MAX_LLOYD_ITERATION_COUNT if iterates_on_sample else 1)
        sampling_error = count / sample_size  # the relative excess of the inertia
        is_converged = iterates_on_sample and sampling_error <= 2 * _LLOYD_TOLERANCE
        moments = refine_clusters(
            centers if iterates_on_sample else seeds, 0 if is_converged else _MAX_LLOYD_ITERATION_COUNT
        )
        # A much larger inertia than overfitting explains means that the sample missed a small, distant cluster.
        if _get_mean_inertia(moments) <= (1.15 + 8 * sampling_error) * inertia / sample_size:
            return moments
    elif rows.tiled.row_count <= 2 * _MIN_SAMPLE_SIZE:
        rows.tiled.sort_by_value()  # so that weights give the same centers as repeated rows
    return refine_clusters(draw_seeds(rows.tiled), _MAX_LLOYD_ITERATION_COUNT)


def _get_mean_inertia(moments: ComponentMoments) -> float:
    """Return the mean squared distance from the centers, for `moments` from `compute_cluster_moments`."""
    return -2 * moments.mean_log_likelihood


def run_lloyd(
    rows: TiledRows, centers: Array, max_iterations: int, component_starts: Sequence[int] | None = None
) -> tuple[Array, float]:
    """Return `centers` (K, d) after Lloyd's iteration on `rows`, and the inertia before their last update.

    The inertia is the weighted sum of squared distances. The iteration stops when it improves by `_LLOYD_TOLERANCE`.
    """
    inertia = math.inf
    for _ in range(max_iterations):
        distances = ComponentDistances.from_centers(centers)
        sums = compute_expected_sums(rows, distances, 0.0, SumKind.RESIDUALS, component_starts)
        centers = sums.means
        decrease = inertia + 2 * sums.log_likelihood
        inertia = -2 * sums.log_likelihood
        if decrease <= _LLOYD_TOLERANCE * inertia:
            break
    return centers, inertia


def _draw_distinct_indices(rows: MixtureRows, count: int, rng: np.random.Generator) -> Array:
    """Return `count` row indices in proportion to the weights, with repetition only if there are too few rows."""
    probabilities = None if rows.weights is None else rows.weights / rows.weight_sum
    return np.resize(rng.choice(len(rows.X), min(count, rows.tiled.row_count), False, probabilities), count)


def _draw_random_moments(
    rows: MixtureRows, count: int, covariance_type: MixtureCovarianceType, rng: np.random.Generator
) -> ComponentMoments:
    """Return components with the covariance of all `rows`, and the means of a sample under random responsibilities."""
    sample = rows.X[_draw_distinct_indices(rows, min(rows.tiled.row_count, _MIN_SAMPLE_SIZE), rng)].astype(np.float64)
    total = rows.compute_cluster_moments(sample.mean(axis=0, keepdims=True), covariance_type)
    responsibilities = rng.random((count, len(sample)))
    responsibilities /= responsibilities.sum(axis=0)
    sums = responsibilities.sum(axis=1)
    means = total.means + responsibilities @ (sample - sample.mean(axis=0)) / sums[:, None]
    fractions = sums / len(sample)
    scatter = total.scatter if covariance_type == "tied" else np.multiply.outer(fractions, total.scatter[0])
    return ComponentMoments(covariance_type, fractions * rows.weight_sum, means, scatter, -math.inf)
