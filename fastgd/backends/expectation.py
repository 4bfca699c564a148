"""The fused E step and k-means++ on several threads. Tasks depend only on the shape, so threads change no result."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.cpu.row_tiles import TiledRows as TiledRows
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    get_thread_count,
    run_interruptible_tasks,
)
from fastgd.chunking import iterate_chunks
from fastgd.kernels.compiler.compilation import get_unchecked_entry_point
from fastgd.kernels.fit.assignment import get_assignment_kernel
from fastgd.kernels.fit.cholesky import (
    CHOLESKY_BLOCK_SIZE,
    CholeskyOutput,
    MatrixTerms,
    allocate_cholesky_scratch,
    get_cholesky_kernel,
)
from fastgd.kernels.fit.component_sums import SumKind as SumKind
from fastgd.kernels.fit.component_sums import get_centering_kernel, get_sums_shape
from fastgd.kernels.fit.expectation import allocate_expectation_scratch, get_expectation_kernel
from fastgd.kernels.fit.packed_components import DistanceKind as DistanceKind
from fastgd.kernels.fit.packed_components import PackedComponents, get_component_packing_kernel
from fastgd.kernels.fit.row_tiles import RowTiles
from fastgd.kernels.fit.seeding import get_seeding_kernel
from fastgd.kernels.score.panels import get_empty_panels, get_packing_kernel, pack_panels
from fastgd.kernels.simd.lanes import TILE_ROW_BYTES
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_MAX_TASK_COUNT = 16
_MAX_PARTIAL_SUM_BYTES = 128 << 20
_MIN_TASK_TILE_COUNT = 32  # so that a partial sum takes much less time to merge than to compute
_BLOCK_BYTES = 24 << 10  # of the rows in a block, which each component reads
_MIN_BLOCK_SIZE = 16  # tiles
_MAX_BLOCK_SIZE = 32
_MAX_DIRECT_CHOLESKY_SIZE = 1 << 15  # elements
# Break-even values of the assignment kernel. On sorted rows, the general kernel excludes most centers by their bounds.
_MIN_ASSIGNMENT_CENTER_COUNT = 6
_MAX_SORTED_CENTERS_PER_FEATURE = 24
_NO_MATRIX = np.empty((0, 0))


class ComponentDistances(NamedTuple):
    """The deviances of K components: the squared distance of `kind`, plus the log determinant, minus 2 log weight."""

    kind: DistanceKind
    means: Array  # (K, d)
    weights: Array  # (K,)
    log_determinants: Array  # (K or 1,)
    variances: Array  # (K or 1, d or 1): the diagonal of each covariance
    # `WHITENED`: (K or 1, d, d), lower triangular. `PROJECTED`: (m, d), lower triangular if m = d. Otherwise empty.
    factors: Array = _NO_MATRIX

    @classmethod
    def from_centers(cls, centers: Array) -> Self:
        """Return the squared Euclidean distances from `centers` (K, d)."""
        return cls(DistanceKind.EUCLIDEAN, centers, _get_ones(len(centers)), np.zeros(1), _get_ones(1)[None])


class ExpectedSums(NamedTuple):
    """The result of an E step. The mean of a component with no weight is unchanged."""

    weight_sums: Array
    means: Array
    scatter: Array  # (K, d, d) for `SumKind.PRODUCTS`, (K, 1, d) for `SumKind.SQUARES`, and otherwise empty
    log_likelihood: float  # the weighted sum of log sum exp(-deviance / 2)


def compute_expected_sums(
    rows: TiledRows,
    distances: ComponentDistances,
    margin: float,
    sum_kind: SumKind,
    component_starts: Sequence[int] | None = None,
) -> ExpectedSums:
    """Run an E step on `rows`, which ignores deviances that exceed a row's minimum by `margin`.

    With a `margin` of 0, each row belongs to its best component. Segment s of `rows` belongs only to the components
    from `component_starts[s]` to `component_starts[s + 1]`.
    """
    component_starts = component_starts or (0, len(distances.means))
    key = distances.kind, distances.factors.shape, margin, sum_kind, component_starts
    if rows.plan is None or rows.plan[0] != key:
        rows.plan = key, _ExpectationPlan(rows, distances, margin, sum_kind, component_starts)
    plan: _ExpectationPlan = rows.plan[1]
    return plan.compute_sums(-0.5 * rows.weight_sum * plan.pack_components(distances))


class _Task(NamedTuple):
    """A range of tiles, which has its own partial sums for the range of `components`."""

    calls: list[Array]  # the segments of each kernel call
    components: slice
    scratch: tuple[Array, Array]


class _ExpectationPlan:
    """The buffers and the tasks for E steps with the arguments of `compute_expected_sums`, up to their values."""

    def __init__(
        self,
        rows: TiledRows,
        distances: ComponentDistances,
        margin: float,
        sum_kind: SumKind,
        component_starts: Sequence[int],
    ) -> None:
        self._tiles = rows.load_tiles()
        self._center = rows.center
        self._weight_scale = rows.weight_scale
        self._sum_kind = int(sum_kind)
        self._components = _allocate_components(distances, margin, self._tiles)
        self._pack_components = get_component_packing_kernel(rows.dtype)
        self._pack_factors = get_packing_kernel(rows.dtype)
        count, d = distances.means.shape
        self._origins = np.zeros((self._components.factors.group_count, d))
        self._sums_shape = get_sums_shape(sum_kind, d)
        self._scatter_shape = count, d if sum_kind == SumKind.PRODUCTS else int(sum_kind == SumKind.SQUARES), d
        self._epsilon = 1e-6 if rows.dtype == FLOAT32 else 2e-15  # bounds the relative error of a sum

        tile_starts = rows.tile_starts
        tile_count = tile_starts[-1]
        max_count = max(stop - start for start, stop in itertools.pairwise(component_starts))
        uses_assignment = _is_assignment_faster(rows, distances.kind, margin, sum_kind, max_count)
        get_kernel = get_assignment_kernel if uses_assignment else get_expectation_kernel
        self._kernel = get_unchecked_entry_point(get_kernel(rows.dtype))
        cycles_per_tile = _estimate_tile_cycles(self._components, max_count, sum_kind)
        # Bounds exclude most components, and a second thread would then slow a short step.
        scored_count = min(max_count, 4 + max_count // 4) if self._components.marginals.size else max_count
        typical_cycles = _estimate_tile_cycles(self._components, scored_count, sum_kind)
        task_count = _choose_task_count(tile_count, typical_cycles, 8 * max_count * math.prod(self._sums_shape))
        block_size = min(max(_BLOCK_BYTES // (d * TILE_ROW_BYTES), _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE, tile_count)
        call_size = block_size * (MAX_KERNEL_CALL_CYCLES // (block_size * cycles_per_tile) + 1)
        self._block_size = block_size
        self._tasks = []
        for index in range(task_count):
            stop = tile_count * (index + 1) // task_count
            calls = [
                _clip_segments(tile_starts, component_starts, start, min(start + call_size, stop))
                for start in range(tile_count * index // task_count, stop, call_size)
            ]
            scratch = allocate_expectation_scratch(self._components, block_size, max_count)
            self._tasks.append(_Task(calls, slice(calls[0].item(0, 2), calls[-1].item(-1, 3)), scratch))

    def pack_components(self, distances: ComponentDistances) -> float:
        """Copy `distances` to the kernel's layout, and return the constant that is omitted from each deviance."""
        kind, means, weights, log_determinants, variances, factors = distances
        components = self._components
        if factors.size:
            matrices = np.ascontiguousarray(factors if factors.ndim == 3 else factors[None])
            self._pack_factors(matrices, self._origins, components.factors)
        if kind == DistanceKind.PROJECTED:  # any padding precedes the rows of a triangular matrix
            components.scales[:, -len(factors) :] = (means - self._center) @ factors.T
        return self._pack_components(means, weights, log_determinants, variances, self._center, components)

    def compute_sums(self, log_likelihood_offset: float) -> ExpectedSums:
        """Run the E step for the packed components, and add `log_likelihood_offset` to its log likelihood."""
        means = self._components.means + self._center
        sums = np.zeros((len(means), *self._sums_shape))
        log_likelihood = 0.0
        if len(self._tasks) == 1:
            for segments in self._tasks[0].calls:
                log_likelihood += self._call_kernel(self._tasks[0], segments, sums)
        else:
            log_likelihood = self._run_tasks(sums)
        if self._weight_scale != 1:
            sums *= self._weight_scale
        weight_sums = np.empty(len(means))
        scatter = np.empty(self._scatter_shape)
        get_centering_kernel()(sums, self._sum_kind, self._epsilon, weight_sums, means, scatter)
        return ExpectedSums(weight_sums, means, scatter, log_likelihood * self._weight_scale + log_likelihood_offset)

    def _run_tasks(self, sums: Array) -> float:
        """Add the rows to `sums` on several threads, and return the log likelihood."""
        tasks = self._tasks
        partial_sums = [sums, *(np.zeros(sums[task.components].shape) for task in tasks[1:])]
        log_likelihoods = [0.0] * len(tasks)

        def run_task(index: int) -> Iterator[None]:
            for segments in tasks[index].calls:
                log_likelihoods[index] += self._call_kernel(tasks[index], segments, partial_sums[index])
                yield

        run_interruptible_tasks([run_task(index) for index in range(len(tasks))], get_thread_count(allowed_jobs.get()))
        for task, partial in zip(tasks[1:], partial_sums[1:], strict=True):
            sums[task.components] += partial
        return sum(log_likelihoods)

    def _call_kernel(self, task: _Task, segments: Array, sums: Array) -> float:
        arguments = self._tiles, self._components, segments, self._sum_kind, task.components.start, sums
        return float(self._kernel(*arguments, *task.scratch, self._block_size))


def _is_assignment_faster(
    rows: TiledRows, kind: DistanceKind, margin: float, sum_kind: SumKind, component_count: int
) -> bool:
    """Return whether the step is one of k-means, for which scoring every center is faster than excluding some."""
    if kind != DistanceKind.EUCLIDEAN or margin or sum_kind > SumKind.RESIDUALS:
        return False
    if not rows.is_sorted_by_label:
        return sum_kind == SumKind.WEIGHTS or component_count >= _MIN_ASSIGNMENT_CENTER_COUNT
    d = rows.X.shape[1]
    min_count = max(_MIN_ASSIGNMENT_CENTER_COUNT, d // 2)
    return min_count <= component_count <= _MAX_SORTED_CENTERS_PER_FEATURE * d


def _allocate_components(distances: ComponentDistances, margin: float, tiles: RowTiles) -> PackedComponents:
    """Return packed components for `tiles`, with the shapes of `distances`, for `pack_components` to fill."""
    kind, means, *_, factors = distances
    count, d = means.shape
    dtype = tiles.values.dtype
    lane_count = tiles.values.shape[2]
    panels = get_empty_panels(dtype)
    scale_count = d
    has_bounds = tiles.boxes.size > 0
    if kind == DistanceKind.WHITENED:
        panels = pack_panels(factors, np.zeros((count, d)), True, dtype)
    elif kind == DistanceKind.PROJECTED:
        panels = pack_panels(factors[None], np.zeros((1, d)), len(factors) == d, dtype)
        scale_count = len(panels.biases) if len(factors) == d else len(factors)
        has_bounds &= len(factors) == d  # the variances do not bound a distance within a subspace
    scales = np.zeros((count, scale_count), dtype)
    marginals = np.zeros((-(-count // lane_count) * has_bounds, 2 * d + 1, lane_count), dtype)
    offsets = np.empty(count, dtype)
    return PackedComponents(int(kind), np.empty((count, d), dtype), scales, panels, offsets, margin, marginals)


def _estimate_tile_cycles(components: PackedComponents, component_count: int, sum_kind: SumKind) -> int:
    """Return the cycles for one tile and `component_count` components, none of which is abandoned."""
    d = components.means.shape[1]
    cycles = 100 + component_count * (20 + 3 * components.scales.shape[1])
    if components.distance_kind == DistanceKind.WHITENED:
        cycles += component_count * d * d * 3 // 4
    elif components.distance_kind == DistanceKind.PROJECTED:
        cycles += components.factors.weights.size * 3 // 2
    return cycles + 4 * d + (d * d * 3 // 4 if sum_kind == SumKind.PRODUCTS else 0)


def _choose_task_count(tile_count: int, cycles_per_tile: int, partial_bytes: int) -> int:
    """Return the number of tile ranges that have their own sums of `partial_bytes`, as a power of two.

    It grows with the square root of the cycles, which abandoned components make an overestimate.
    """
    if (task_count := math.isqrt(2 * tile_count * cycles_per_tile // MIN_CYCLES_PER_THREAD)) < 2:
        return 1
    size_limit = min(tile_count // _MIN_TASK_TILE_COUNT, _MAX_PARTIAL_SUM_BYTES // partial_bytes)
    return 1 << int(math.log2(min(task_count, max(2, size_limit), tile_count, _MAX_TASK_COUNT)))


def _clip_segments(tile_starts: Sequence[int], component_starts: Sequence[int], start: int, stop: int) -> Array:
    """Return the kernel's description of the segments, restricted to the tiles from `start` to `stop`."""
    indices = range(bisect.bisect_right(tile_starts, start) - 1, bisect.bisect_left(tile_starts, stop))
    return np.array(
        [(max(tile_starts[s], start), min(tile_starts[s + 1], stop), *component_starts[s : s + 2]) for s in indices]
    )


def draw_centers(rows: TiledRows, component_starts: Sequence[int], uniforms: Array) -> Array:
    """Return (K, d) greedy k-means++ centers, of which those in range s of `component_starts` are rows of segment s.

    `uniforms` has a random number in [0, 1) for each center and each of its candidates.
    """
    all_tiles = rows.load_tiles()
    tile_starts = rows.tile_starts
    kernel = get_seeding_kernel(rows.dtype)
    center_count, candidate_count = uniforms.shape
    _, d, lane_count = all_tiles.values.shape
    centers = np.empty((center_count, d), rows.dtype)

    def seed_segment(segment: int) -> Iterator[None]:
        tiles = RowTiles(*(array[tile_starts[segment] : tile_starts[segment + 1]] for array in all_tiles))
        tile_count = len(tiles.values)
        span = slice(component_starts[segment], component_starts[segment + 1])
        candidates = np.empty((candidate_count, d), rows.dtype)
        distances = np.empty((tile_count + 1, candidate_count + 1, lane_count), rows.dtype)
        potentials = np.zeros(tile_count + 1)
        cycles_per_center = tile_count * candidate_count * (10 + 2 * d)
        for call in iterate_chunks(span.stop - span.start, cycles_per_center, MAX_KERNEL_CALL_CYCLES):
            kernel(tiles, uniforms[span], call.start, call.stop, centers[span], candidates, distances, potentials)
            yield

    segment_count = len(component_starts) - 1
    cycles_per_segment = tile_starts[-1] * uniforms.size * 2 * d // segment_count**2
    max_threads = get_thread_count(allowed_jobs.get()) if cycles_per_segment > MIN_CYCLES_PER_THREAD else 1
    run_interruptible_tasks([seed_segment(segment) for segment in range(segment_count)], max_threads)
    return centers + rows.center


def invert_covariances(matrices: Array, tolerances: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factors of `matrices` (m, d, d), and their pivots, which are 0 within `tolerances`.

    Small matrices skip the general scheduling, which would take longer than the factorization in each step of EM.
    """
    count, d, _ = matrices.shape
    matrices = matrices if matrices.flags.carray and matrices.dtype == FLOAT64 else matrices.astype(FLOAT64, "C")
    terms = MatrixTerms(matrices, _get_ones(count), _NO_MATRIX, _get_ones(0), _NO_MATRIX)
    if matrices.size > _MAX_DIRECT_CHOLESKY_SIZE:
        return linear_algebra.compute_inverse_cholesky(terms, _get_ones(d), tolerances)[1:3]
    output = CholeskyOutput(np.empty((count, d, d)), np.empty((count, d)), np.empty((count, d)), True)
    ranges = (0, count), (0, -(-d // CHOLESKY_BLOCK_SIZE))
    tolerances = np.ascontiguousarray(tolerances, FLOAT64)
    kernel = get_unchecked_entry_point(get_cholesky_kernel())
    kernel(terms, np.arange(d), _get_ones(d), tolerances, output, *ranges, allocate_cholesky_scratch(d))
    return output.inverse_factors, output.pivots


@functools.lru_cache(32)
def _get_ones(size: int) -> Array:
    """Return a shared vector of `size` ones, which must not be modified."""
    return np.ones(size)
