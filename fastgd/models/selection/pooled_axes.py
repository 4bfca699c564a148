"""Leave-one-out quadratic forms on the principal axes of the pooled scatter, which all candidates of a search share.

If the shrinkage target is a multiple of the identity after scaling the columns, a covariance is diagonal on these axes,
except for its class's own scatter. That has few rows, so the Woodbury identity inverts it. Only the axes that the
training rows span are kept, so no candidate does any work in proportion to the number of features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.predictive import estimate_prior_variances
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.rank import ScaledCovariances
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import LowRankScatter, Scatter
from fastgd.models.config import ModelConfig
from fastgd.models.selection.coordinates import Precisions, QuadraticForms
from fastgd.validation.dtypes import FLOAT32, FLOAT64
from fastgd.validation.labels import split_by_class

_MIN_RELATIVE_EIGENVALUE = 1e-14  # to the largest; the axis of a smaller one is mostly rounding error
# Limits on the squared norm of the expanded terms, relative to the smallest variance.
_MAX_FLOAT32_CONDITION = 1e5
_MAX_FLOAT64_CONDITION = 1e12


@dataclass(eq=False)
class PooledAxes:
    """Orthonormal axes of the `columns` divided by `scales`, which span the pooled scatter and the class means."""

    moments: Moments
    columns: Array
    scales: Array
    eigenvalues: Array  # (r,), of the pooled scatter; 0 where only the means vary
    basis: Array  # (at most r, len(columns)): the leading axes, divided by `scales`
    means: Array  # (K, r), centered

    @classmethod
    def from_moments(cls, moments: Moments, pooled_scatter: Scatter, columns: Array, scales: Array) -> Self:
        """Return the axes of `pooled_scatter`, which is the sum of the scatter of `moments`."""
        scatter = pooled_scatter.select_columns(columns)
        differences = (moments.means - np.median(moments.means, axis=0))[:, columns] / scales
        if not isinstance(scatter, LowRankScatter):
            eigenvalues, vectors = np.linalg.eigh(scatter.to_matrices()[0] / np.outer(scales, scales))
            return cls(moments, columns, scales, eigenvalues.clip(0), vectors.T / scales, differences @ vectors)
        roots = scatter.vectors / scales
        eigenvalues, vectors = _decompose_gram_matrix(roots)
        basis = (vectors / np.sqrt(eigenvalues)).T @ roots
        means = differences @ basis.T
        remainder_values, remainder_vectors = _decompose_gram_matrix(differences - means @ basis)
        means = np.hstack([means, remainder_vectors * np.sqrt(remainder_values)])
        return cls(moments, columns, scales, np.pad(eigenvalues, (0, len(remainder_values))), basis / scales, means)

    def project_residuals(self, residuals: Array) -> Array:
        """Return the (n, r) coordinates of the (n, d) `residuals` of training rows from their class means."""
        selected = residuals if len(self.columns) == residuals.shape[1] else residuals.take(self.columns, axis=1)
        return np.pad(selected @ self.basis.T, [(0, 0), (0, len(self.eigenvalues) - len(self.basis))])

    def get_scaled_loading(self, loading: Array) -> Array:
        """Return the (G,) variances that the (G, d) diagonal `loading` adds along every axis."""
        return np.asarray(loading[:, self.columns[0]] / self.scales[0] ** 2)

    def is_accurate(self, loading: Array, max_condition: float = _MAX_FLOAT64_CONDITION) -> bool:
        """Return whether distances under the (G, d) `loading` can be expanded with little cancellation."""
        return bool(self._max_squared_norm < max_condition * self.get_scaled_loading(loading).min())

    @cached_property
    def class_batches(self) -> list[tuple[Array, Array]]:
        """The classes with scatter, in batches: their (B,) indices and the (B, m, r) coordinates of their factors."""
        scatter = cast(LowRankScatter, self.moments.scatter)
        vectors = self.project_residuals(scatter.vectors)
        batches = []
        for row_count in np.unique(scatter.row_counts[scatter.row_counts > 0]).tolist():
            classes = np.flatnonzero(scatter.row_counts == row_count)
            for span in iterate_chunks(len(classes), row_count * vectors.shape[1], 2 * ChunkBudget.L2_CACHE):
                batches.append((classes[span], vectors[scatter.starts[classes[span], None] + np.arange(row_count)]))
        return batches

    @cached_property
    def _max_squared_norm(self) -> float:
        return float(self.eigenvalues.sum() / self.moments.weight_sums.sum() + (self.means**2).sum(axis=1).max())


def _decompose_gram_matrix(rows: Array) -> tuple[Array, Array]:
    """Return the nonzero eigenvalues of `rows @ rows.T`, and their eigenvectors in columns."""
    values, vectors = np.linalg.eigh(rows @ rows.T)
    nonzero_mask = values > _MIN_RELATIVE_EIGENVALUE * values.max(initial=0)
    return values[nonzero_mask], vectors[:, nonzero_mask]


@dataclass(eq=False)
class AxisCoordinates:
    """The `Coordinates` on `axes`, for shrunk covariances for which `axes.is_accurate` holds."""

    axes: PooledAxes
    residuals: Array
    codes: Array

    @property
    def means(self) -> Array:
        return self.axes.means

    def invert_covariances(self, covariances: Covariances, sample_counts: Array, config: ModelConfig) -> Precisions:
        axes = self.axes
        assert covariances.diagonal_loading is not None
        loading = axes.get_scaled_loading(covariances.diagonal_loading)
        is_shared = len(covariances) == 1
        pooled_weights = covariances.weights if is_shared else covariances.pooled_weights
        variances = np.outer(0 * loading if pooled_weights is None else pooled_weights, axes.eigenvalues)
        variances += loading[:, None]
        dimension = len(axes.columns)
        log_determinants = np.log(variances).sum(axis=1) + (dimension - variances.shape[1]) * np.log(loading)
        diagonals = 1 / variances

        def invert_batch(batch: tuple[Array, Array]) -> _LowRankTerm:
            classes, vectors = batch
            weighted = vectors * (covariances.weights[classes, None] * diagonals[classes])[:, None]
            ones = np.ones((len(classes), vectors.shape[1]))
            capacitances = Covariances.from_matrices(weighted @ vectors.mT).scale_and_load(1.0, ones)
            _, whiteners, pivots, _ = ScaledCovariances(capacitances, ones[0], 0 * ones).cholesky
            log_determinants[classes] += np.log(pivots).sum(axis=1)
            gains = np.where(covariances.weights[classes] > 0, covariances.weights[classes], 1) ** -0.5
            return _LowRankTerm(classes, gains[:, None, None] * whiteners, weighted)

        batches = [] if is_shared or not covariances.weights.any() else axes.class_batches
        terms = linear_algebra.map_matrices(invert_batch, batches, variances.shape[1])
        supports_float32 = axes.is_accurate(covariances.diagonal_loading, _MAX_FLOAT32_CONDITION)
        return _WoodburyPrecisions(self, diagonals, terms, log_determinants, dimension, supports_float32)

    def fit_prior_variances(self, config: ModelConfig) -> Array:
        axes = self.axes
        shrinkage = cast(RegularizedCovariance, config.method).shrinkage
        mean_eigenvalue = axes.eigenvalues.sum() / len(axes.columns)
        variances = (1 - shrinkage) * axes.eigenvalues + shrinkage * mean_eigenvalue
        mean_distances = (axes.means - axes.means.mean(axis=0)) ** 2 @ (1 / variances)
        return estimate_prior_variances(mean_distances, (axes.eigenvalues / variances).sum(), axes.moments)


class _LowRankTerm(NamedTuple):
    """The term F'F that is subtracted from the precision matrices of `classes`, where F = `whiteners @ vectors`."""

    classes: Array  # (B,)
    whiteners: Array  # (B, m, m)
    vectors: Array  # (B, m, r)


@dataclass(eq=False)
class _WoodburyPrecisions:
    """`Precisions` that are `diagonals`, of shape (G, r), minus low-rank `terms`."""

    coordinates: AxisCoordinates
    diagonals: Array
    terms: list[_LowRankTerm]
    log_determinants: Array
    dimension: int
    supports_float32: bool

    def compute_forms(self, centers: Array, allow_float32: bool) -> QuadraticForms:
        dtype: np.dtype[Any] = FLOAT32 if allow_float32 and self.supports_float32 and self.terms else FLOAT64
        codes = self.coordinates.codes
        residuals = self.coordinates.residuals.astype(dtype, copy=False)
        means = self.coordinates.means.astype(dtype, copy=False)
        centers = centers.astype(dtype, copy=False)
        diagonals = self.diagonals.astype(dtype, copy=False)

        # With u_k the difference of the row's class mean from center k, e_k = v + u_k. These arrays have classes first.
        weighted_centers = diagonals * centers
        norms = diagonals @ (residuals**2).T
        mean_products = diagonals @ (residuals * means[codes]).T - weighted_centers @ residuals.T  # v' P_k u_k
        mean_distances = diagonals @ (means**2).T - 2 * weighted_centers @ means.T  # u_k' P_k u_k, for each mean
        mean_distances += np.vecdot(weighted_centers, centers)[:, None]

        def subtract_term(term: _LowRankTerm) -> None:
            factors = term.whiteners.astype(dtype, copy=False) @ term.vectors.astype(dtype, copy=False)
            stacked = factors.reshape(-1, factors.shape[2])
            projected_means = (stacked @ means.T).reshape(*factors.shape[:2], -1)
            projected_means -= factors @ centers[term.classes, :, None]
            projected = (stacked @ residuals.T).reshape(*factors.shape[:2], -1)
            norms[term.classes] -= _sum_products(projected, projected)
            mean_products[term.classes] -= _sum_products(projected, projected_means.take(codes, axis=2))
            mean_distances[term.classes] -= _sum_products(projected_means, projected_means)

        linear_algebra.map_matrices(subtract_term, self.terms, means.shape[1])
        products = np.add(norms, mean_products, dtype=np.float64)
        distances = products + mean_products + mean_distances.take(codes, axis=1)
        return QuadraticForms(distances.clip(0).T, products.T, norms.T.astype(np.float64, copy=False))

    def compute_true_class_norms(self, vectors: Array) -> Array:
        codes = self.coordinates.codes
        norms = np.vecdot(vectors**2, self.diagonals if len(self.diagonals) == 1 else self.diagonals[codes])
        class_rows = split_by_class(codes, len(self.coordinates.means)) if self.terms else []
        for term in self.terms:
            for k, whitener, class_vectors in zip(*term, strict=True):
                projected = vectors[class_rows[k]] @ class_vectors.T @ whitener.T
                norms[class_rows[k]] -= np.vecdot(projected, projected)
        return np.asarray(norms)


def _sum_products(first: Array, second: Array) -> Array:
    """Return the (B, n) sums over the middle axis of the product of two (B, m, n) arrays."""
    return np.asarray(np.einsum("bmn,bmn->bn", first, second))
