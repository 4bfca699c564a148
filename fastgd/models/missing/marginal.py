"""Queries for rows with missing values, which evaluate a Gaussian model's marginal on each row's observed columns."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.caching import weak_memoize
from fastgd.models.gaussian import novelty
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.student import compute_student_normalizer
from fastgd.models.missing.constrained_precisions import ConstrainedPrecisions, build_marginal_precisions
from fastgd.models.missing.precisions import Precisions
from fastgd.scoring.missing_values import MissingValueQuery
from fastgd.scoring.queries import ChainedQuery, Query, ScoreQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction
from fastgd.scoring.student import apply_student_transform

_LOG_TWO_PI = math.log(2 * math.pi)


class _MarginalTerms(NamedTuple):
    distances: Array  # (n, K)
    log_determinants: Array  # (n, G)
    missing_dimensions: Array  # (n, 1)
    all_missing_mask: Array  # (n,)


@dataclass(eq=False)
class MarginalModel:
    """The queries of `model`, under the same names, for rows that may contain NaN."""

    model: GaussianModel

    @functools.cached_property
    def labels(self) -> Query:
        return self._marginalize_query(self.model.labels)

    @functools.cached_property
    def decision(self) -> Query:
        return self._marginalize_query(self.model.decision, subtracts_center=len(self.model.classes) > 2)

    @functools.cached_property
    def probabilities(self) -> MissingValueQuery:
        return self._marginalize_query(self.model.probabilities)

    @functools.cached_property
    def log_probabilities(self) -> Query:
        return self._marginalize_query(self.model.log_probabilities)

    def get_top_labels_query(self, count: int) -> Query:
        return self._marginalize_query(self.model.get_top_labels_query(count))

    def get_top_log_probabilities_query(self, count: int) -> Query:
        return self._marginalize_query(self.model.get_top_log_probabilities_query(count))

    @functools.cached_property
    def distances(self) -> Query:
        return MissingValueQuery(self.model.distances, lambda X: self.compute_terms(X).distances)

    @functools.cached_property
    def nearest(self) -> Query:
        return MissingValueQuery(self.model.nearest, lambda X: self.compute_terms(X).distances.min(axis=1))

    @functools.cached_property
    def log_density(self) -> Query:
        return MissingValueQuery(self.model.log_density, self._compute_log_density)

    @functools.cached_property
    def p_values(self) -> Query:
        return MissingValueQuery(novelty.build_p_value_query(self.model), self._compute_p_values)

    @weak_memoize
    def get_transform_query(self, component_count: int) -> Query:
        """Return the query for the expected discriminant coordinates, given each row's observed columns."""
        query = self.model.projection.get_transform_query(component_count)
        # The cache holds `self` weakly, so its value must refer to a copy.
        return MissingValueQuery(query, functools.partial(replace(self)._compute_coordinates, query))

    @functools.cached_property
    def precisions(self) -> Precisions | ConstrainedPrecisions:
        """The precision matrices of `model`. If they are shared, the prior-weighted mean is appended to the means."""
        model = self.model
        factors = model.factors
        if not factors.complement_terms and (factors.dimensions < factors.means.shape[1]).any():
            raise ValueError(
                'missing="marginalize" is undefined for the pseudo-inverse of a singular covariance (singular="pinv"). '
                'Use singular="floor".'
            )
        means = np.vstack([model.means, model.priors @ model.means]) if model.is_shared else model.means
        return build_marginal_precisions(model.apply_variance_scales(factors.score_function), factors, means)

    @functools.cached_property
    def _dropped_columns(self) -> tuple[Array, Array]:
        """The indices of the dropped columns, and the logarithms of their diagonal entries in each precision matrix."""
        indices = np.setdiff1d(np.arange(self.model.means.shape[1]), self.model.factors.score_function.columns)
        return indices, np.log(self.precisions.compute_diagonals()[:, indices])

    def compute_terms(self, X: Array) -> _MarginalTerms:
        """Return the distances, log determinants and dimensions of the marginals for the (n, d) rows `X`."""
        model = self.model
        distances, log_determinants, missing_counts = self.precisions.compute_marginal_terms(X)
        missing_dimensions = missing_counts[:, None]
        dropped_columns, log_precisions = self._dropped_columns
        if dropped_columns.size:
            # The determinant excludes a dropped column, so a missing value in that column must not change it.
            dropped_mask = np.isnan(X[:, dropped_columns])
            log_determinants -= dropped_mask @ log_precisions.T
            missing_dimensions = missing_dimensions - dropped_mask.sum(axis=1, keepdims=True)
        if isinstance(self.precisions, ConstrainedPrecisions):
            missing_dimensions = missing_dimensions - self.precisions.count_determined_dimensions(np.isnan(X))
        all_missing_mask = missing_counts == X.shape[1]
        log_determinants += model.log_determinants
        log_determinants[all_missing_mask] = 0
        distances = distances[:, : len(model.classes)]
        distances[:, ~model.nonempty_mask] = np.inf
        return _MarginalTerms(distances, log_determinants, missing_dimensions, all_missing_mask)

    def _transform_distances(self, terms: _MarginalTerms) -> Array:
        """Return `terms.distances`, with the Student-t transform in the observed dimensions if `model.df` is finite.

        A marginal of a Student-t is a Student-t with the same `df`.
        """
        if (df := self.model.df) == math.inf:
            return terms.distances
        dimensions = np.maximum(self.model.factors.subspace_dimension - terms.missing_dimensions, 0)
        normalizers = compute_student_normalizer(df, dimensions)
        return np.asarray(apply_student_transform(terms.distances, df, df + dimensions, normalizers, np.log1p))

    def _marginalize_query(self, query: Query, subtracts_center: bool = False) -> MissingValueQuery:
        model = self.model
        class_count = len(model.classes)
        reduction = _build_reduction(query, np.where(model.nonempty_mask, model.prior_deviances, np.inf))

        def evaluate_incomplete(X: Array) -> Array:
            if self._is_linear:
                distances = self.precisions.compute_marginal_terms(X, is_relative=True).distances
                deviances = distances[:, :class_count]
                if subtracts_center:
                    deviances -= distances[:, class_count:].copy()
            else:
                terms = self.compute_terms(X)
                deviances = self._transform_distances(terms)
                if model.includes_determinant and not model.is_shared:
                    deviances += terms.log_determinants
                deviances[:, ~model.nonempty_mask] = 0  # their offsets are infinite
            return dispatch.run_internal_query(reduction, deviances)

        return MissingValueQuery(query, evaluate_incomplete)

    @property
    def _is_linear(self) -> bool:
        """Whether the deviances of `model` are linear, and so omit the quadratic term that all classes share."""
        return self.model.deviances.score_function.means is None

    def _compute_log_density(self, X: Array) -> Array:
        from scipy.special import logsumexp

        terms = self.compute_terms(X)
        normalizers = terms.log_determinants + (self.model.factors.dimensions - terms.missing_dimensions) * _LOG_TWO_PI
        deviances = self.model.prior_deviances + normalizers + self._transform_distances(terms)
        return np.where(terms.all_missing_mask, 0, logsumexp(-deviances / 2, axis=1))

    def _compute_p_values(self, X: Array) -> Array:
        from fastgd.scoring.evaluation import compute_tail_probabilities

        query = novelty.build_p_value_query(self.model)
        terms = self.compute_terms(X)
        dimensions = np.maximum(query.dimensions - terms.missing_dimensions, 1)
        denominator_dof = None if query.denominator_dof is None else query.denominator_dof + terms.missing_dimensions
        return compute_tail_probabilities(
            replace(query, dimensions=dimensions, denominator_dof=denominator_dof), terms.distances
        )

    def _compute_coordinates(self, query: ScoreQuery, X: Array) -> Array:
        """Evaluate `query` on `X` with NaN imputed about each row's posterior-weighted class mean.

        Imputation is linear in the mean, so this equals the posterior average of the per-class imputations.
        """
        means = self.probabilities.evaluate_incomplete(X) @ self.model.means
        residuals = np.ascontiguousarray(X - means)
        self.precisions.fill_missing(residuals)
        return dispatch.compute_float64_outputs(query, residuals + means)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}


@dataclass(eq=False)
class RelativeMarginal:
    """The relative Mahalanobis distance for rows that may contain NaN."""

    marginal: MarginalModel
    relative: novelty.RelativeDistance

    @functools.cached_property
    def scores(self) -> Query:
        return MissingValueQuery(self.relative.scores, self._compute_scores)

    @functools.cached_property
    def _background_precisions(self) -> Precisions | ConstrainedPrecisions:
        background = self.relative.background
        assert background.means is not None
        return build_marginal_precisions(background, self.relative.model.factors, background.means)

    def _compute_scores(self, X: Array) -> Array:
        background_distances = self._background_precisions.compute_marginal_terms(X).distances
        return np.asarray(self.marginal.compute_terms(X).distances.min(axis=1) - background_distances[:, 0])

    def __getstate__(self) -> dict[str, Any]:
        return {"marginal": self.marginal, "relative": self.relative}


def _build_reduction(query: Query, offsets: Array) -> Query:
    """Return the query that adds `offsets` to rows of K deviances, and applies the output reduction of `query`."""
    if isinstance(query, ChainedQuery):
        return replace(query, first=_build_reduction(query.first, offsets))
    reduction = query.score_queries[0].replace_fields(
        score_function=ScoreFunction.build_identity(len(offsets)), offsets=offsets, student_transform=None
    )
    return replace(query, scores=reduction) if isinstance(query, TopKQuery) else reduction
