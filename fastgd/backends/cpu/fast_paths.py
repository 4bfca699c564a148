"""The table of fast paths, with their preconditions and cost estimates.

Within a stage, the first entry of `FAST_PATHS` that is faster for a job is used, and otherwise the general path.
A choice that depends on the rows to be scored never changes a label. `python -m benchmarks.fast_paths` measures
every entry against the general path.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.cpu.cost_model import FastPath, Stage
from fastgd.backends.cpu.float32_screening import ZERO_MARGIN, Margin, get_float32_margin
from fastgd.backends.cpu.integer_screening import QuantizedRanker, QuantizedScorer
from fastgd.backends.cpu.nearest_class import get_nearest_class_plan, supports_nearest_class
from fastgd.backends.cpu.packing import DIRECT_KERNEL, MAX_DIRECT_OUTPUT_COUNT
from fastgd.backends.cpu.pruning import PrunedDevianceScorer, PrunedScorer, compute_halfway_deviances, supports_pruning
from fastgd.backends.cpu.quantization import pad_to_panels, supports_integer_screen
from fastgd.backends.cpu.scorer import Scorer, get_general_scorer
from fastgd.backends.cpu.sparse_projection import build_projected_job, estimate_sparse_cost, supports_sparse_projection
from fastgd.backends.cpu.top_k import Ranker
from fastgd.backends.precision import reduce_components
from fastgd.backends.threads import MAX_KERNEL_CALL_CYCLES, MIN_CYCLES_PER_THREAD
from fastgd.caching import weak_memoize
from fastgd.kernels.compiler.processor import TILE, IntegerProduct
from fastgd.kernels.fit.byte_moments import allocate_byte_scratch, get_byte_moments_kernel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import Query, ScoreQuery, TopKQuery
from fastgd.scoring.score_function import ScoreKind
from fastgd.validation.columns import Matrix
from fastgd.validation.dtypes import FLOAT32, FLOAT64
from fastgd.validation.rows import Rows

_MIN_SAMPLED_ROW_COUNT = 256  # a smaller call skips the paths whose cost is estimated from a sample
_MIN_RESAMPLED_ROW_COUNT = 10_000  # a smaller call reuses the previous choice, since sampling would slow it measurably

# Break-even values.
_MAX_SURVIVOR_FRACTION = 0.55  # of the classes, after half of the factor's rows
_MAX_RECOMPUTE_FRACTION = 0.35  # of the rows
_MAX_PRUNED_RECOMPUTE_FRACTION = 0.1  # a row is recomputed without pruning, so it costs more relative to a pruned row
_MAX_INTEGER_TIME_RATIO = 0.85
_MIN_PRUNED_LABEL_BYTES = 24_000  # of factors; with fewer, regrouping the rows costs as much as it saves
_MIN_PRUNED_VALUE_BYTES = 40_000
_MIN_NEAREST_CLASS_COUNT = 24  # with fewer classes or features, a second pass over the rows costs more than it saves
_MIN_NEAREST_FEATURE_COUNT = 32
_MIN_UINT8_ROWS_PER_CLASS = 24  # each run of a class's rows costs a pass over a matrix
_MIN_FLOAT32_FEATURE_COUNT = 96  # with fewer, centering the rows takes most of a fit
_MIN_FLOAT32_ROWS_PER_FEATURE = 6  # with fewer, the accuracy checks cost as much as float32 saves


class _ProductChoice(NamedTuple):
    """An integer product, and the estimated time of screening with it, relative to the break-even time."""

    cost: float
    product: IntegerProduct


@dataclass
class RankingJob:
    """A top-k `query` and its input `rows`."""

    query: TopKQuery
    rows: Rows

    @functools.cached_property
    def product_choice(self) -> _ProductChoice:
        scorer = get_general_scorer(self.query.scores, self.rows.dtype)
        return _select_integer_product(self.query, scorer, _sample_rows(self.rows))


@dataclass
class ScoringJob:
    """A general `scorer` and its input `rows`, with cached cost statistics that are measured on a sample of `rows`."""

    scorer: Scorer
    rows: Rows

    @functools.cached_property
    def required_gap(self) -> float:
        """The maximum difference from a row's minimum deviance at which a deviance can affect the query's output."""
        query = self.scorer.query
        if query.output_kind == OutputKind.LABEL:
            # The deviance of a class with M components is at most 2 log M below that of its best component.
            return 0.0 if query.segments is None else float(2 * np.log(np.diff(query.segments.starts).max()))
        if query.output_kind == OutputKind.LOG_SUM:
            return float(2 * np.log(query.score_function.output_count / np.finfo(self.scorer.working_dtype).eps))
        is_minimum = query.output_kind == OutputKind.LOWEST and not (query.segments and query.segments.use_logsumexp)
        return 0.0 if is_minimum else query.negligible_margin

    @functools.cached_property
    def sample(self) -> Array:
        return _sample_rows(self.rows)

    @functools.cached_property
    def deviances(self) -> Array:
        return self.scorer.compute_deviances(self.sample, self.scorer.packed_model.factors)

    @functools.cached_property
    def survivor_fraction(self) -> float:
        """The fraction of (row, class) pairs in `sample` that are not pruned after half of each factor's rows."""
        halfway_deviances = compute_halfway_deviances(self.scorer, self.sample)
        return float(1 - np.mean(halfway_deviances > self._compute_thresholds(is_screened=False)))

    @functools.cached_property
    def tie_fraction(self) -> float:
        """The fraction of rows in `sample` with a second class within `required_gap`; 0 except for mixture labels."""
        is_mixture_label = self.scorer.query.output_kind == OutputKind.LABEL and self.required_gap > 0
        return self._compute_ambiguous_fraction(is_screened=False) if is_mixture_label else 0.0

    @functools.cached_property
    def recompute_fraction(self) -> float:
        """The fraction of rows in `sample` with a second class within the float32 margin, minus `tie_fraction`."""
        return self._compute_ambiguous_fraction(is_screened=True) - self.tie_fraction

    @functools.cached_property
    def product_choice(self) -> _ProductChoice:
        """The fastest integer product for a label query, as measured on `sample`."""
        query = self.scorer.query
        can_screen = _supports_screening(self) and get_float32_margin(query) is not None
        float64_fraction = self.recompute_fraction if can_screen else 1.0
        return _select_integer_product(TopKQuery(query, 1, query.labels), self.scorer, self.sample, float64_fraction)

    def get_scorer(self, scorer_class: type[Scorer], is_screened: bool) -> Scorer:
        """Return the cached `scorer_class` instance for the query. It works in float32 if `is_screened`."""
        return _get_margin_scorer(self.scorer, scorer_class, is_screened, self.required_gap)

    def _compute_thresholds(self, is_screened: bool) -> Array:
        """Return the deviance above which a class cannot affect the output for each sampled row, with shape (n, 1)."""
        score_function = self.scorer.query.score_function
        margin = _build_margin(self.scorer.query, is_screened, self.required_gap)
        thresholds = margin.constant + (1 + margin.relative) * self.deviances.min(axis=1)
        if margin.weights.size:
            centered = (self.sample - score_function.center)[:, score_function.columns]
            thresholds += np.square(centered * margin.weights).sum(axis=1)
        return thresholds[:, None]

    def _compute_ambiguous_fraction(self, is_screened: bool) -> float:
        class_deviances = reduce_components(self.scorer.query, self.deviances)
        return float(np.mean((class_deviances < self._compute_thresholds(is_screened)).sum(axis=1) > 1))


def _supports_small_call(query: Query) -> bool:
    if type(query) is TopKQuery:
        return True
    # The nearest-class path rounds differently, and a row's output must not depend on the size of the call.
    return type(query) is ScoreQuery and (
        query.output_kind != OutputKind.LOWEST or select_fast_path(Stage.QUERY, query) is None
    )


def _build_small_call(query: ScoreQuery | TopKQuery, input_dtype: np.dtype) -> Scorer | Ranker:
    return Ranker(query, input_dtype) if isinstance(query, TopKQuery) else get_general_scorer(query, input_dtype)


def _estimate_nearest_class_cost(query: ScoreQuery) -> float:
    class_count = query.score_function.output_count
    feature_count = query.score_function.columns.size
    # Only the integer screen finds a label faster than all the deviances.
    if query.score_function.kind is ScoreKind.LINEAR:
        return (MAX_DIRECT_OUTPUT_COUNT + 1) / max(min(class_count, feature_count), 1)
    return max(_MIN_NEAREST_CLASS_COUNT / class_count, _MIN_NEAREST_FEATURE_COUNT / max(feature_count, 1))


def _supports_integer_top_k(job: RankingJob) -> bool:
    return job.query.labels is not None and supports_integer_screen(job.query.scores, job.rows.dtype)


def _select_integer_product(
    query: TopKQuery, scorer: Scorer, sample: Array, float64_fraction: float = 1.0
) -> _ProductChoice:
    """Return the integer product with which screening is estimated to rank the rows `sample` fastest.

    The alternative is the general `scorer`, or float32 screening if that recomputes `float64_fraction` of the rows.
    """
    score_function = query.scores.score_function
    layer_count = 1 if score_function.factors is None else 1 + score_function.factors.shape[1]
    d = pad_to_panels(score_function.center.size)
    class_count = pad_to_panels(score_function.output_count)
    output_count = class_count + pad_to_panels((layer_count - 1) * score_function.output_count)

    # Times are for one row, in float32 multiply-adds.
    float32_time = score_function.multiply_add_count + 16 * d + (16 if query.count == 1 else 46) * class_count
    general_time = float32_time + score_function.multiply_add_count * (scorer.working_dtype == FLOAT64)
    break_even_time = _MAX_INTEGER_TIME_RATIO * min(general_time, float32_time + float64_fraction * general_time)
    bounding_time = 2000 + 12 * (d + output_count) + 250 * (layer_count - 1)
    candidate_time = layer_count * (4 * d + 300) + 2 * class_count + 700
    min_candidate_count = query.count if query.count > 1 else 0

    best = _ProductChoice(np.inf, TILE.integer_product)
    for product in filter(None, (TILE.narrow_product, TILE.integer_product)):
        screen_time = output_count * d / product.speedup + bounding_time
        # Quantizing a model is slow, so a product is skipped if it would lose even with exact bounds.
        if (screen_time + min_candidate_count * candidate_time) / break_even_time >= min(best.cost, 1):
            continue
        ranker = QuantizedRanker(query, scorer.input_dtype, product)
        if ranker.screen is not None and query.count <= ranker.screen.max_evaluation_count:
            recompute_fraction, candidates_per_row = ranker.measure_screening_rates(sample)
            total_time = screen_time + candidates_per_row * candidate_time + recompute_fraction * general_time
            if (cost := total_time / break_even_time) < best.cost:
                best = _ProductChoice(cost, product)
    return best


def _supports_pruning(job: ScoringJob) -> bool:
    return supports_pruning(job.scorer.query.score_function) and job.required_gap < np.inf


def _estimate_pruning_cost(job: ScoringJob) -> float:
    query = job.scorer.query
    min_bytes = _MIN_PRUNED_LABEL_BYTES if query.output_kind == OutputKind.LABEL else _MIN_PRUNED_VALUE_BYTES
    if query.score_function.multiply_add_count * job.scorer.working_dtype.itemsize < min_bytes:
        return np.inf
    return max(job.survivor_fraction / _MAX_SURVIVOR_FRACTION, job.tie_fraction / _MAX_RECOMPUTE_FRACTION)


def _supports_screening(job: ScoringJob) -> bool:
    return job.scorer.working_dtype == FLOAT64


def _estimate_screening_cost(job: ScoringJob, max_recompute_fraction: float = _MAX_RECOMPUTE_FRACTION) -> float:
    query = job.scorer.query
    d = query.score_function.center.size
    # Screening adds about ten operations for each feature and class, and halves the products. Long rows need more
    # products still, since they would otherwise use the direct kernel.
    min_product_count = d * (16 if d < 64 else 24) + 4 * query.score_function.output_count
    if query.score_function.multiply_add_count <= min_product_count or get_float32_margin(query) is None:
        return np.inf
    return max(job.recompute_fraction / max_recompute_fraction, job.tie_fraction / _MAX_RECOMPUTE_FRACTION)


def _supports_uint8_statistics(X: Matrix, weights: Array, class_count: int) -> bool:
    has_byte_rows = isinstance(X, np.ndarray) and X.dtype == np.uint8 and X.strides[1] == 1
    return has_byte_rows and not weights.size and TILE.integer_product.speedup > 1


FAST_PATHS = {
    # One kernel call on the calling thread, with no chunking and no scheduling.
    "small_call": FastPath(
        Stage.CALL,
        supports=_supports_small_call,
        estimate_cost=lambda scorer, row_count: row_count * scorer.cycles_per_row / MIN_CYCLES_PER_THREAD,
        build=_build_small_call,
    ),
    # A projection is applied to the stored entries of sparse rows, which are never densified.
    "sparse_projection": FastPath(
        Stage.INPUT, supports=supports_sparse_projection, estimate_cost=estimate_sparse_cost, build=build_projected_job
    ),
    # Linear scores find the nearest class, and only that class's distance is computed.
    "nearest_class": FastPath(
        Stage.QUERY,
        supports=supports_nearest_class,
        estimate_cost=_estimate_nearest_class_cost,
        build=get_nearest_class_plan,
    ),
    # Quantized scores select candidate classes, which are then scored in floating point.
    "integer_labels": FastPath(
        Stage.LABELS,
        supports=lambda job: supports_integer_screen(job.scorer.query, job.rows.dtype),
        estimate_cost=lambda job: job.product_choice.cost,
        build=lambda job: _get_quantized_scorer(job.scorer, job.product_choice.product),
    ),
    "integer_top_k": FastPath(
        Stage.RANKING,
        supports=_supports_integer_top_k,
        estimate_cost=lambda job: job.product_choice.cost,
        build=lambda job: QuantizedRanker(job.query, job.rows.dtype, job.product_choice.product),
    ),
    # The next two paths combined.
    "pruned_float32_labels": FastPath(
        Stage.LABELS,
        supports=lambda job: _supports_pruning(job) and _supports_screening(job),
        estimate_cost=lambda job: max(
            _estimate_pruning_cost(job), _estimate_screening_cost(job, _MAX_PRUNED_RECOMPUTE_FRACTION)
        ),
        build=lambda job: job.get_scorer(PrunedScorer, is_screened=True),
    ),
    # A class is dropped once its partial distance exceeds the best complete one.
    "pruned_labels": FastPath(
        Stage.LABELS,
        supports=_supports_pruning,
        estimate_cost=_estimate_pruning_cost,
        build=lambda job: job.get_scorer(PrunedScorer, is_screened=False),
    ),
    # Labels are computed in float32, and recomputed in float64 where the error bound does not prove them.
    "float32_labels": FastPath(
        Stage.LABELS,
        supports=_supports_screening,
        estimate_cost=_estimate_screening_cost,
        build=lambda job: job.get_scorer(Scorer, is_screened=True),
    ),
    # Pruning for outputs that depend only on the deviances near a row's minimum.
    "pruned_distances": FastPath(
        Stage.VALUES,
        supports=_supports_pruning,
        estimate_cost=_estimate_pruning_cost,
        build=lambda job: job.get_scorer(PrunedDevianceScorer, is_screened=False),
    ),
    # A short projection reads the input without tiling it. Each scorer applies this entry to a chunk's memory order.
    "direct_kernel": DIRECT_KERNEL,
    # The scatter of uint8 rows is summed exactly, in integers.
    "uint8_statistics": FastPath(
        Stage.STATISTICS,
        supports=_supports_uint8_statistics,
        estimate_cost=lambda X, weights, class_count: _MIN_UINT8_ROWS_PER_CLASS * class_count / max(len(X), 1),
        build=lambda X, weights, class_count: (get_byte_moments_kernel(), allocate_byte_scratch),
    ),
    # The products of float32 rows are computed in float32. The fit is repeated in float64 unless it is accurate.
    "float32_statistics": FastPath(
        Stage.POOLED_FIT,
        supports=lambda rows, class_count: rows.dtype == FLOAT32,
        estimate_cost=lambda rows, class_count: max(
            _MIN_FLOAT32_FEATURE_COUNT / rows.shape[1],
            (_MIN_FLOAT32_ROWS_PER_FEATURE * rows.shape[1] + 2 * class_count) / len(rows),
        ),
        build=lambda rows, class_count: FLOAT32,
    ),
}
_PATHS_BY_STAGE = {stage: [path for path in FAST_PATHS.values() if path.stage is stage] for stage in Stage}


def select_fast_path(stage: Stage, *job: Any) -> Any:
    """Return `path.build(*job)` for the first path of `stage` that is faster for `job`, or None if there is none."""
    for path in _PATHS_BY_STAGE[stage]:
        if path.is_faster(*job):
            return path.build(*job)
    return None


def select_scorer(query: ScoreQuery, rows: Rows) -> Scorer:
    """Return the scorer of `query` that is estimated to be fastest for `rows`."""
    scorer = get_general_scorer(query, rows.dtype)
    n = len(rows)
    if n < _MIN_SAMPLED_ROW_COUNT:
        return scorer
    stage = Stage.LABELS if query.output_kind == OutputKind.LABEL else Stage.VALUES
    history = _get_history(query, rows.dtype, stage)
    if (history.scorer is None or n >= _MIN_RESAMPLED_ROW_COUNT) and history.register_call(n * scorer.cycles_per_row):
        with np.errstate(all="ignore"):  # invalid rows raise ValueError when they are scored
            history.scorer = select_fast_path(stage, ScoringJob(scorer, rows)) or scorer
    return history.scorer or scorer


def select_ranker(query: TopKQuery, rows: Rows) -> Callable[[Matrix, Array], None]:
    """Return the function `(X, out)` that is estimated to evaluate `query` fastest for `rows`."""
    ranker = None
    if len(rows) >= _MIN_SAMPLED_ROW_COUNT:
        cycles = len(rows) * get_general_scorer(query.scores, rows.dtype).cycles_per_row
        if _get_history(query.scores, rows.dtype, Stage.RANKING).register_call(cycles):
            ranker = select_fast_path(Stage.RANKING, RankingJob(query, rows))
    return ranker or Ranker(query, rows.dtype)


@dataclass
class _CallHistory:
    """Whether a query has been evaluated, and the scorer that was last selected for it."""

    was_called: bool = False
    scorer: Scorer | None = None

    def register_call(self, cycles: int) -> bool:
        """Record a call, and return whether to compile a fast path for it.

        That requires an earlier call, or `cycles` of at least `MAX_KERNEL_CALL_CYCLES`.
        """
        is_justified = self.was_called or cycles >= MAX_KERNEL_CALL_CYCLES
        self.was_called = True
        return is_justified


@weak_memoize
def _get_history(query: ScoreQuery, input_dtype: np.dtype, stage: Stage) -> _CallHistory:
    return _CallHistory()


def _sample_rows(rows: Rows) -> Array:
    """Return 12 to 48 evenly spaced `rows`, from the first `_MIN_SAMPLED_ROW_COUNT` if reading them makes a copy."""
    sample_size = min(max(len(rows) // 600, 1), 4) * 12
    population = rows.get_view(0, _MIN_SAMPLED_ROW_COUNT if rows.copied_element_count else len(rows))
    return population[np.arange(sample_size) * (len(population) // sample_size)]


def _build_margin(query: ScoreQuery, is_screened: bool, required_gap: float) -> Margin:
    return ((get_float32_margin(query) if is_screened else None) or ZERO_MARGIN).add_gap(query, required_gap)


@weak_memoize
def _get_quantized_scorer(scorer: Scorer, product: IntegerProduct) -> QuantizedScorer:
    return QuantizedScorer(scorer.query, scorer.input_dtype, scorer.working_dtype, product)


@weak_memoize
def _get_margin_scorer(scorer: Scorer, scorer_class: type[Scorer], is_screened: bool, required_gap: float) -> Scorer:
    margin = _build_margin(scorer.query, is_screened, required_gap) if is_screened or required_gap else None
    return scorer_class(scorer.query, scorer.input_dtype, FLOAT32 if is_screened else scorer.working_dtype, margin)
