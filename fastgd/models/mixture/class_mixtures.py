"""EM for a classifier's mixtures, in which each row has responsibilities only for the components of its class."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.backends.expectation import draw_centers
from fastgd.backends.progress import ProgressCallback
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.moments.scatter import DenseScatter, is_low_rank_smaller
from fastgd.models.mixture.components import Components, MixtureConfig
from fastgd.models.mixture.expectation_maximization import EMConfig
from fastgd.models.mixture.initialization import run_lloyd
from fastgd.models.mixture.parameters import ComponentMoments, MixtureCovarianceType, MixtureParameters
from fastgd.models.mixture.responsibilities import Responsibilities, SortedRows, find_retained_components
from fastgd.models.mixture.training_rows import MixtureRows
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery

_MIN_RESPONSIBILITY = 1e-3  # smaller ones are omitted from the sparse list
_MIN_FLOAT32_SHRINKAGE = 1e-6  # which hides the rounding of the scaled rows
_LLOYD_ITERATION_COUNT = 3
_CANDIDATES_PER_CENTER = 3


def fit_components(
    rows: SortedRows, config: MixtureConfig, scales: Array, schedule: EMConfig, advance: ProgressCallback
) -> tuple[Components, int]:
    """Fit `config` to `rows` by EM, and return the components and the iteration count.

    `scales` is the (d,) square root of the shrinkage target, and `schedule` has the stopping criteria.
    """
    component_counts = np.clip(np.diff(rows.class_starts) // schedule.min_rows_per_component, 1, config.component_count)
    class_count = len(component_counts)
    if component_counts.max() == 1:
        responsibilities = Responsibilities.from_assignments(rows, rows.codes, np.arange(class_count))
        return Components.from_responsibilities(rows, responsibilities, config, scales), 1
    steps = _ClassSteps(rows, config, scales)
    components = steps.cluster_classes(component_counts, schedule.seed)
    iteration = 0
    while iteration < schedule.max_iterations:
        iteration += 1
        previous_sums = components.weight_sums
        if len(previous_sums) == class_count:
            break
        components = steps.update_components(components)
        advance(1)
        if len(previous_sums) == len(components.weight_sums):
            moved_weight = np.abs(components.weight_sums - previous_sums).sum() / 2
            if moved_weight < schedule.tol * previous_sums.sum():
                break
    return components, iteration


class _ClassSteps:
    """The steps of EM on `rows`. The kernel reads them relative to their class's first row, in units of `scales`."""

    def __init__(self, rows: SortedRows, config: MixtureConfig, scales: Array) -> None:
        self._rows = rows
        self._config = config
        self._scales = scales
        self._inverse_scales = 1 / np.where(scales > 0, scales, np.inf)
        self._origins = rows.X[rows.class_starts[:-1]].astype(np.float64)
        allows_float32 = rows.X.size > ChunkBudget.L3_CACHE and config.shrinkage >= _MIN_FLOAT32_SHRINKAGE
        scaled = np.empty(rows.X.shape, np.float32 if allows_float32 else np.float64)
        for span in iterate_chunks(len(scaled), len(scales), ChunkBudget.L2_CACHE):
            np.multiply(rows.X[span] - self._origins[rows.codes[span]], self._inverse_scales, out=scaled[span])
        self._scaled_rows = MixtureRows(scaled, rows.weights, rows.class_starts)
        self._samples_per_weight = np.bincount(rows.codes, rows.sample_counts) / np.bincount(rows.codes, rows.weights)
        self._magnitudes = np.maximum(rows.X.max(axis=0), -rows.X.min(axis=0).astype(np.float64))

        # The fused E step needs dense covariances of full rank.
        self._fused_type: MixtureCovarianceType | None = None
        if config.shrinkage and config.covariance_type == "full":
            self._fused_type = "full"
        elif (
            config.shrinkage
            and config.covariance_type == "shared"
            and not is_low_rank_smaller(len(scaled), 1, len(scales))
        ):
            self._fused_type = "tied"

    def cluster_classes(self, component_counts: Array, seed: int) -> Components:
        """Return the components that k-means finds, `component_counts[k]` for class k."""
        codes = np.arange(len(component_counts)).repeat(component_counts)
        starts = [0, *component_counts.cumsum().tolist()]
        rows = self._scaled_rows
        rows.tiled.select_dtype(rows.select_clustering_dtype(len(codes)))
        centers = draw_centers(
            rows.tiled, starts, np.random.default_rng(seed).random((len(codes), _CANDIDATES_PER_CENTER))
        )
        centers = run_lloyd(rows.tiled, centers, _LLOYD_ITERATION_COUNT, starts)[0]
        if self._fused_type:
            rows.sort_by_center(centers, self._fused_type, starts)
            return self._build_components(rows.compute_cluster_moments(centers, self._fused_type, starts), codes)
        run_lloyd(rows.tiled, centers, 1, starts)
        responsibilities = Responsibilities.from_assignments(self._rows, rows.tiled.get_labels(), codes)
        del self._scaled_rows
        return Components.from_responsibilities(self._rows, responsibilities, self._config, self._scales)

    def update_components(self, components: Components) -> Components:
        """Return `components` after one iteration."""
        if not self._fused_type:
            responsibilities = _compute_responsibilities(self._rows, components, self._config, self._scales)
            return Components.from_responsibilities(self._rows, responsibilities, self._config, self._scales)
        covariances = components.compute_unshrunk_matrices(self._config)
        covariances *= np.outer(self._inverse_scales, self._inverse_scales)
        covariances += self._config.shrinkage * np.eye(len(self._scales))
        parameters = MixtureParameters.from_covariances(
            self._fused_type,
            components.mixing_weights,
            (components.means - self._origins[components.codes]) * self._inverse_scales,
            covariances[0] if self._fused_type == "tied" else covariances,
        )
        rows = self._scaled_rows
        starts = components.class_starts.tolist()
        moments = rows.approximate_moments(parameters, starts) or rows.compute_moments(parameters, starts)
        return self._build_components(moments, components.codes)

    def _build_components(self, moments: ComponentMoments, codes: Array) -> Components:
        """Return `moments` in the units of the rows, without the components that have too few samples."""
        is_retained = find_retained_components(moments.weight_sums * self._samples_per_weight[codes], codes)
        means = self._origins[codes] + moments.means * self._scales
        matrices = moments.scatter[None] if self._fused_type == "tied" else moments.scatter[is_retained]
        matrices *= np.outer(self._scales, self._scales)
        weight_sums = moments.weight_sums[is_retained]
        return Components(codes[is_retained], weight_sums, means[is_retained], self._magnitudes, DenseScatter(matrices))


def _compute_responsibilities(
    rows: SortedRows, components: Components, config: MixtureConfig, scales: Array
) -> Responsibilities:
    """Run the E step: return the weighted posteriors of each of `rows` for the `components` of its class."""
    factors = components.compute_factors(config, scales)
    offsets = factors.log_determinants - 2 * np.log(components.mixing_weights)
    pruning_margin = -2 * np.log(_MIN_RESPONSIBILITY**2)
    query = ScoreQuery(
        factors.score_function.hoist_shared_factor(),
        offsets,
        OutputKind.PROBABILITIES,
        negligible_margin=pruning_margin,
    )
    posteriors = linear_algebra.run_segmented_query(query, components.class_starts, rows.X, rows.class_starts, True)
    threshold = min(_MIN_RESPONSIBILITY, 0.5 / posteriors.shape[1])
    first_components = components.class_starts[rows.codes]
    entries = linear_algebra.sparsify_responsibilities(
        threshold, posteriors, first_components, rows.weights, rows.sample_counts, len(components.codes)
    )
    return Responsibilities(*entries, components.codes)
