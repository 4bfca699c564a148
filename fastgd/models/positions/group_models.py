"""The models of every position of a group."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.batched.moments import GroupMoments, translate_column_errors
from fastgd.fitting.batched.solution import GroupSolution
from fastgd.fitting.covariance.estimator import CovarianceEstimate, apply_ridge, compute_scatter_weights
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.factorization.inversion import compute_lower_triangular_factor
from fastgd.fitting.factorization.layouts import extract_class_distance
from fastgd.fitting.factorization.whitening import whiten_vectors
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.student import compute_student_normalizer
from fastgd.models.positions.solver_config import build_solver_config
from fastgd.scoring.score_function import MAX_CENTERING_DISTANCE
from fastgd.validation.dtypes import FLOAT32, get_result_dtype
from fastgd.validation.magnitudes import ScoreOverflowError
from fastgd.validation.positions import PositionArray, PositionGroup
from fastgd.validation.rows import check_finite


@dataclass(eq=False)
class GroupModels:
    """One model at each position, for the classes that have rows. With one class, deviances are squared distances."""

    moments: GroupMoments
    config: ModelConfig
    classes: Array
    solver_config: batched.SolverConfig
    packed: batched.BatchedModel

    @classmethod
    def from_rows(
        cls,
        data: PositionArray,
        group: PositionGroup,
        selection: batched.RowSelection,
        config: ModelConfig,
        classes: Array,
    ) -> GroupModels:
        """Return the batched solver's models for the `selection` of `data`. The caller must call `finalize_models`."""
        d = group.flat_indices.shape[1]
        solver_config = build_solver_config(
            config, classes, selection.weight_sums, selection.sample_counts, d, data.input_epsilon
        )
        moments, packed = GroupMoments.from_rows(
            data, group, selection, config.method.is_shared, config.has_automatic_shrinkage, solver_config
        )
        return cls(moments, config, classes, solver_config, packed)

    @classmethod
    def from_moments(
        cls, moments: GroupMoments, config: ModelConfig, classes: Array, solution: GroupSolution | None = None
    ) -> GroupModels:
        """Return the models of `solution`, or if None, models solved from `moments` that need `finalize_models`."""
        solver_config = build_solver_config(
            config,
            classes,
            moments.weight_sums,
            moments.sample_counts,
            moments.feature_count,
            moments.input_epsilon,
            moments.pooled_totals if moments.dropped_classes.size else None,
        )
        if moments.errors is not None:
            noise = max(solver_config.arithmetic_noise, moments.bound_relative_error())
            solver_config = solver_config._replace(arithmetic_noise=noise)
        packed = solution.to_packed() if solution else batched.solve_batch(moments.group, moments.packed, solver_config)
        return cls(moments, config, classes, solver_config, packed)

    def extract_solution(self) -> GroupSolution:
        """Return `packed` as a `GroupSolution`, whose layout is independent of the SIMD lane count."""
        return GroupSolution.from_packed(self.packed, len(self.moments.group), self.moments.feature_count)

    def get_diagnostic(self, diagnostic_index: int) -> Array:
        """Return the solver diagnostic `diagnostic_index` of each position, with shape (P,)."""
        return self._get_diagnostic_lanes(diagnostic_index).ravel()[: len(self.moments.group)]

    def _get_diagnostic_lanes(self, diagnostic_index: int) -> Array:
        """Return a view of the solver diagnostic `diagnostic_index`, with shape (SIMD vectors, `LANE_COUNT`)."""
        return self.packed.diagnostics[
            :, diagnostic_index * batched.LANE_COUNT : (diagnostic_index + 1) * batched.LANE_COUNT
        ]

    def extract_estimate(self, index: int) -> CovarianceEstimate | None:
        """Return the covariance estimate of position `index`, or None if the moments alone determine it."""
        if not isinstance(method := self.config.method, LedoitWolf):
            return None
        scatter_weights = compute_scatter_weights(self.moments.pooled_totals[0], self.config.ddof, method.is_shared)
        estimate = self.moments.extract_ledoit_wolf(index, scatter_weights)
        return estimate._replace(covariances=apply_ridge(estimate.covariances, method.ridge))

    def score_rows(self, data: PositionArray, returns_labels: bool) -> Array:
        """Return the (n, P) class indices of `data` if `returns_labels`, and otherwise its (n, P, K) deviances."""
        group = self.moments.group
        float32_model = self._float32_model if data.X.dtype == FLOAT32 else None
        for model in filter(None, (float32_model, self.packed)):
            if (output := batched.score_batch(data, group, model, float(self.config.df), returns_labels)) is not None:
                return output
        flat_indices = np.unique(group.flat_indices)
        with translate_column_errors(flat_indices, data.X.shape[1:]):
            for chunk in data.read_chunks(flat_indices, len(data.X)):
                check_finite(chunk)
        raise ScoreOverflowError(
            f"The scores of some rows of X overflow {get_result_dtype(data.X.dtype)}. "
            "Remove the rows with no-data values."
        )

    @cached_property
    def _float32_model(self) -> batched.BatchedModel | None:
        position_count = len(self.moments.group)
        is_supported = batched.supports_float32(self.packed, position_count)
        return batched.convert_to_float32(self.packed, position_count) if is_supported else None

    def finalize_models(self) -> GroupModels:
        """Refit the positions flagged `NEEDS_FALLBACK` and add the Student-t normalizers, in place.

        Return `self`, or a copy with quadratic scores if linear scores would lose precision.
        """
        df = self.config.df
        needs_fallback = self._get_diagnostic_lanes(batched.NEEDS_FALLBACK)
        if df < math.inf and not self.config.method.adds_ridge:  # the t's dimension is limited to the span of the rows
            needs_fallback += (
                self._get_diagnostic_lanes(batched.DIRECTION_COUNT) > self.solver_config.degrees_of_freedom
            )
        if np.count_nonzero(needs_fallback):
            self._refit_fallback_positions()
        if df < math.inf:
            offsets = self.packed.offsets.reshape(len(needs_fallback), -1, batched.LANE_COUNT)
            offsets += compute_student_normalizer(df, self._get_diagnostic_lanes(batched.DIRECTION_COUNT)[:, None])
        is_multiclass_linear = self.solver_config.is_linear and len(self.classes) > 2
        if (
            not is_multiclass_linear
            or self._get_diagnostic_lanes(batched.MAX_MEAN_DISTANCE).max() < MAX_CENTERING_DISTANCE**2
        ):
            return self
        # With a distant class, linear scores would lose the differences between nearby classes.
        solver_config = self.solver_config._replace(is_linear=False)
        packed = batched.solve_batch(self.moments.group, self.moments.packed, solver_config)
        quadratic_models = replace(self, solver_config=solver_config, packed=packed)
        quadratic_models._refit_fallback_positions()
        return quadratic_models

    @limit_blas_threads
    def _refit_fallback_positions(self) -> None:
        for index in np.flatnonzero(self.get_diagnostic(batched.NEEDS_FALLBACK)).tolist():
            moments = self.moments.extract_moments(index)
            self.write_model(
                index, build_gaussian_model(moments, self.classes, self.config, self.extract_estimate(index))
            )

    def write_model(self, index: int, model: GaussianModel) -> None:
        """Overwrite the packed arrays at position `index` with `model`."""
        solver_config = self.solver_config
        factors = model.factors
        class_count, d = model.means.shape
        center, weights, biases, offsets, diagnostics = (
            batched.get_model_view(array, index) if array.size else array for array in self.packed
        )
        triangles = _compute_triangular_factors(model)
        whitened_means = (triangles @ (model.means - center[:d])[:, :, None])[:, :, 0]
        mean_distances = np.square(whitened_means).sum(axis=1)
        weights[...] = 0
        if solver_config.is_linear:
            weight_indices = batched.Layout.from_matrix(class_count, self.moments.feature_count).indices
            weights[weight_indices[:, :d]] = -2 * whitened_means @ triangles[0]
            offsets[...] = mean_distances + solver_config.prior_deviances
        else:
            weight_indices = batched.Layout.from_triangles(len(triangles), d).indices
            weights.reshape(len(triangles), -1)[:, weight_indices] = triangles[:, np.tri(d, dtype=bool)]
            biases[...] = 0
            biases.reshape(class_count, -1)[:, :d] = -whitened_means
            offsets[...] = solver_config.determinant_weight * factors.log_determinants + solver_config.prior_deviances
        squared_terms = (np.square(triangles) * (factors.scales**2 + center[:d] ** 2)).sum()
        diagnostics[batched.DIRECTION_COUNT] = factors.subspace_dimension
        diagnostics[batched.REPAIRED] = factors.repaired.any()
        diagnostics[batched.MAX_MEAN_DISTANCE] = mean_distances.max()
        diagnostics[batched.CANCELLATION_BOUND] = squared_terms * (1 + solver_config.is_linear * mean_distances.max())


def _compute_triangular_factors(model: GaussianModel) -> Array:
    """Return a lower-triangular whitening factor for each covariance of `model`, with shape (1 or K, d, d)."""
    class_count, d = model.means.shape
    complement_terms = model.factors.complement_terms if class_count == 1 else ()  # they are equal for all classes
    triangles = np.zeros((len(model.factors.ranks), d, d))
    for g, triangle in enumerate(triangles):
        terms = (extract_class_distance(model.factors.score_function, g), *complement_terms)
        factor = np.hstack([whiten_vectors(term, np.eye(d)) for term in terms]).T
        triangle[d - min(len(factor), d) :] = compute_lower_triangular_factor(factor)
    return triangles
