"""The E step for rows with NaN, and an imputation from which EM can be initialized."""

import functools
import math
import operator

import numpy as np
from scipy.special import logsumexp

from fastgd.arrays import Array
from fastgd.backends import dispatch, linear_algebra
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.models.density.model import build_density_model, compute_precisions, has_matrices
from fastgd.models.missing.marginal import MarginalModel
from fastgd.models.mixture.parameters import ComponentMoments, MixtureParameters

_MIN_RESPONSIBILITY = 1e-12  # smaller ones are omitted from the moments
_MIN_DONOR_COUNT = 256
_DONORS_PER_COMPONENT = 8


class IncompleteRows:
    """A float64 copy of rows with NaN, sorted by their missing-value pattern so that they share factorizations."""

    def __init__(self, X: Array, weights: Array | None) -> None:
        order, starts = dispatch.sort_by_missing_pattern(np.isnan(X))
        self.X = np.ascontiguousarray(X[order], np.float64)
        self.weights = np.ones(len(X)) if weights is None else weights[order]
        self.pattern_indices = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(X)))

    def compute_moments(self, parameters: MixtureParameters) -> ComponentMoments:
        """Return the expected moments under `parameters`, and the log likelihood of the observed values."""
        marginal = MarginalModel(build_density_model(parameters))
        precisions = compute_precisions(parameters.covariance_type, parameters.precisions_cholesky)
        spans = iterate_chunks(len(self.X), sum(parameters.means.shape), ChunkBudget.L3_CACHE)
        parts = (self._compute_span_moments(span, parameters, marginal, precisions) for span in spans)
        return functools.reduce(operator.add, parts)

    def _compute_span_moments(
        self, span: slice, parameters: MixtureParameters, marginal: MarginalModel, precisions: Array
    ) -> ComponentMoments:
        X = self.X[span]
        row_weights = self.weights[span]
        covariance_type = parameters.covariance_type
        component_count, d = parameters.means.shape
        terms = marginal.compute_terms(X)
        normalizers = terms.log_determinants + (d - terms.missing_dimensions) * math.log(2 * math.pi)
        log_scores = -0.5 * (marginal.model.prior_deviances + normalizers + terms.distances)
        log_densities = logsumexp(log_scores, axis=1)
        responsibilities = np.exp(log_scores.T - log_densities)

        def compute_component(k: int) -> tuple[float, Array, Array]:
            indices = np.flatnonzero(responsibilities[k] > _MIN_RESPONSIBILITY)
            weights = responsibilities[k, indices] * row_weights[indices]
            residuals = X[indices] - parameters.means[k]
            if has_matrices(covariance_type):
                precision = precisions[k] if covariance_type == "full" else precisions
                pattern_weights = _sum_by_run(weights, self.pattern_indices[span][indices])
                scatter = dispatch.impute_conditional_means(residuals, precision, pattern_weights)
            else:
                missing_mask = np.isnan(residuals)
                scatter = weights @ missing_mask / precisions[k]
                residuals[missing_mask] = 0
            offset = weights @ residuals / (weights.sum() or 1)
            residuals -= offset
            residuals *= np.sqrt(weights)[:, None]
            scatter += residuals.T @ residuals if scatter.ndim == 2 else np.square(residuals).sum(axis=0)
            return weights.sum(), parameters.means[k] + offset, scatter

        components = linear_algebra.map_matrices(compute_component, range(component_count), d)
        weight_sums, means, scatters = zip(*components, strict=True)
        scatter = functools.reduce(operator.add, scatters) if covariance_type == "tied" else np.array(scatters)
        scatter = scatter.sum(axis=1) if covariance_type == "spherical" else scatter
        log_likelihood = float(row_weights @ log_densities)
        return ComponentMoments(covariance_type, np.array(weight_sums), np.array(means), scatter, log_likelihood)


def _sum_by_run(weights: Array, keys: Array) -> Array:
    """Return the sum of `weights` over each run of equal `keys` at the run's first index, and 0 elsewhere."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    sums = np.zeros_like(weights)
    sums[starts] = np.add.reduceat(weights, starts)
    return sums


def impute_from_neighbors(X: Array, column_values: Array, component_count: int, rng: np.random.Generator) -> Array:
    """Return `X` with each NaN replaced by the value of the nearest row that has one, among random donor rows.

    Column means would form clusters of their own. `column_values` (d,) fills the columns that have no value in `X`.
    """
    X = np.where(np.isnan(X).all(axis=0), column_values, X).astype(np.float64)
    is_observed = ~np.isnan(X)
    scales = np.nanstd(X, axis=0)
    standardized = np.where(is_observed, (X - np.nanmean(X, axis=0)) / np.where(scales > 0, scales, 1), 0)
    donor_count = max(_MIN_DONOR_COUNT, _DONORS_PER_COMPONENT * component_count)
    donors = np.union1d(rng.permutation(len(X))[:donor_count], is_observed.argmax(axis=0))
    # The expected square of a missing value is 1, which favors the donors that can be compared in every column.
    donor_squares = np.where(is_observed[donors], standardized[donors] ** 2, 1)
    for span in iterate_chunks(len(X), len(donors), ChunkBudget.L3_CACHE):
        distances = is_observed[span] @ donor_squares.T - 2 * standardized[span] @ standardized[donors].T
        for column in np.flatnonzero(~is_observed[span].all(axis=0)):
            rows = np.flatnonzero(~is_observed[span, column])
            nearest = np.where(is_observed[donors, column], distances[rows], np.inf).argmin(axis=1)
            X[span.start + rows, column] = X[donors[nearest], column]
    return X
