"""LDA's scores after a few rows are added or removed, without a new factorization.

Up to a factor, the new covariance is C + t I + U' diag(w) U, where C is that of an earlier model, each row of U comes
from one changed row, and t is the change of the shrinkage term. The Woodbury identity inverts the last term. The
inverse of C + t I is a power series in t, whose terms are multiplied by each mean and each row of U only once.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.estimator import compute_scatter_weights
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.repair import compute_sample_deficit
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.changes import Change, RankOneTerms, match_labels
from fastgd.models.classifier import BayesClassifier, compute_prior_deviances
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import MAX_CENTERING_DISTANCE, ScoreFunction, ScoreKind
from fastgd.validation.decision_parameters import check_cost, check_priors

_MIN_FEATURE_COUNT = 128  # with fewer features, a factorization takes less time than the interpreter does
_FEATURES_PER_TERM = 8  # with more terms of rank one, a new factorization is faster
_MIN_BATCH_COUNT = 6  # that the series must be able to serve, to repay its computation
_SERIES_LENGTH = 5
_MAX_SHRINKAGE_CHANGE = 0.01  # relative; its power `_SERIES_LENGTH` is the relative error of the series
_MIN_RELATIVE_SCALE = 1e-10  # to a shrunk column's magnitude; such a column is far from constant
_MAX_CONDITION = 1e4  # of the updated covariance relative to the earlier one
_MAX_SINGULARITY_MEASURE = 0.5
_MIN_DECAY = 1e-3  # in total, since the last factorization


@dataclass(eq=False)
class LinearClassifier(BayesClassifier):
    """A classifier with the linear scores of a `GaussianModel`, but without its distances and densities."""

    query: ScoreQuery

    @cached_property
    def deviances(self) -> ScoreQuery:
        return self.query


@dataclass(eq=False)
class _Origin:
    """The last `model` that was factorized, with its `moments` and `shrinkage`."""

    model: GaussianModel
    moments: Moments
    shrinkage: float

    @property
    def columns(self) -> Array:
        return self.model.factors.score_function.columns

    @cached_property
    def constant_columns(self) -> Array:
        return np.delete(np.arange(self.moments.feature_count), self.columns)

    @cached_property
    def scatter_weight(self) -> float:
        return float(compute_scatter_weights(self.moments.pooled_weight_sums, self.model.ddof, shared=True)[0])

    @cached_property
    def variances(self) -> Array:
        """The pooled variances before shrinkage, of shape (d,)."""
        return np.asarray(self.scatter_weight * self.moments.scatter.compute_diagonals()[0])

    @cached_property
    def mean_series(self) -> Array:
        """The result of `compute_series` for each class mean minus the first."""
        return self.compute_series(self.moments.means - self.moments.means[0])

    def compute_series(self, vectors: Array) -> Array:
        """Return s^j C^-(j + 1) v, of shape (terms, n, columns), for the rows v of `vectors`. s is C's ridge."""
        series = np.empty((_SERIES_LENGTH if self.shrinkage else 1, len(vectors), self.columns.size))
        series[0] = vectors.take(self.columns, axis=1) @ self._whitener.T @ self._whitener
        for j in range(1, len(series)):
            np.matmul(series[j - 1], self._scaled_precision, out=series[j])
        return series

    @property
    def _whitener(self) -> Array:
        factors = self.model.factors.score_function.factors
        assert factors is not None
        return np.asarray(factors[0])

    @cached_property
    def _scaled_precision(self) -> Array:
        whitener = math.sqrt(self.shrinkage * self.variances.mean()) * self._whitener
        return np.asarray(whitener.T @ whitener)


@dataclass(frozen=True, eq=False)
class LinearUpdate:
    """The current scatter and means: those of `origin` plus `terms`, with the scatter then multiplied by `decay`."""

    origin: _Origin
    is_repeated: bool  # whether `origin` itself followed a small update, so that more are likely
    terms: RankOneTerms
    decay: float = 1.0
    series: Array | None = None  # the result of `origin.compute_series` for the terms up to the last prediction

    @classmethod
    def from_model(cls, model: GaussianModel, moments: Moments, config: ModelConfig, is_repeated: bool) -> Self | None:
        """Return the empty update of `model`, which has one covariance, or None if it cannot be updated."""
        method = config.method
        factors = model.factors
        distance = factors.score_function
        d = moments.feature_count
        if type(method) is not RegularizedCovariance or method.ridge or not moments.weight_sums.all():
            return None
        if method.shrinkage and (method.target != "identity" or distance.columns.size < d):
            return None
        if distance.kind is not ScoreKind.WHITENED or distance.projection is not None or factors.repaired[0]:
            return None
        has_known_rank = np.all(factors.singularity_measure)  # a loaded model lacks the measure
        if not (has_known_rank and factors.ranks[0] == distance.columns.size >= _MIN_FEATURE_COUNT):
            return None
        terms = RankOneTerms(np.empty((0, d)), np.empty(0), np.empty(0), model.classes[:0])
        return cls(_Origin(model, moments, method.shrinkage), is_repeated, terms)

    @property
    def is_in_use(self) -> bool:
        """Whether a classifier has been built from `origin`."""
        return self.series is not None

    def record_change(self, change: Change) -> LinearUpdate | None:
        """Return the update that includes `change`, or None if a new factorization is preferable."""
        origin = self.origin
        decay = self.decay * change.decay
        if decay < _MIN_DECAY or (new_terms := change.compute_terms(origin.moments.means[0])) is None:
            return None
        terms = self.terms.append_terms(new_terms._replace(weights=new_terms.weights * (origin.scatter_weight / decay)))
        term_count = max(len(terms.vectors), _MIN_BATCH_COUNT * len(new_terms.vectors))
        if _FEATURES_PER_TERM * term_count > origin.columns.size or new_terms.vectors[:, origin.constant_columns].any():
            return None
        return replace(self, terms=terms, decay=decay)

    @limit_blas_threads
    def build_classifier(
        self, moments: Moments, classes: Array, config: ModelConfig
    ) -> tuple[LinearClassifier, LinearUpdate] | None:
        """Return the classifier for the current `moments`, and this update with the `series` of all its terms.

        Return None unless it is certain that a new factorization would drop and repair nothing more.
        """
        origin = self.origin
        check_sample_counts(moments, config)
        (scatter_weight,) = compute_scatter_weights(moments.pooled_weight_sums, config.ddof, shared=True)
        covariance_factor = self.decay * scatter_weight / origin.scatter_weight
        variance_changes = np.einsum("i,ij,ij->j", self.terms.weights, self.terms.vectors, self.terms.vectors)
        shrinkage_change = variance_changes.sum() / origin.variances.sum() if origin.shrinkage else 0.0
        variances = covariance_factor * np.maximum(origin.variances + variance_changes, 0)
        scales = np.sqrt((1 - origin.shrinkage) * variances + origin.shrinkage * variances.mean())
        if not self._is_applicable(moments, config, shrinkage_change, scales):
            return None

        known_count = 0 if self.series is None else self.series.shape[1]
        series = origin.compute_series(self.terms.vectors[known_count:])
        series = series if self.series is None else np.concatenate([self.series, series], axis=1)
        coefficients = self._solve_means(series, shrinkage_change, moments, classes)
        if coefficients is None:
            return None
        priors = check_priors(config.priors, classes, moments.weight_sums)
        coefficients -= priors @ coefficients
        coefficients *= -2 / covariance_factor
        center = priors @ moments.means
        deviations = moments.means - center
        if origin.constant_columns.size:
            deviations = deviations.take(origin.columns, axis=1)
        squared_norms = -0.5 * np.vecdot(coefficients, deviations)
        if not squared_norms.max() < MAX_CENTERING_DISTANCE**2:
            return None

        if len(classes) == 2:  # as in `build_posterior_scores`
            coefficients = coefficients - coefficients[1]
        feature_range = scales[origin.columns] + np.abs(deviations, out=deviations).max(axis=0)
        score_function = ScoreFunction(ScoreKind.LINEAR, center, origin.columns, feature_range, coefficients)
        offsets = compute_prior_deviances(priors) + squared_norms
        query = ScoreQuery(score_function, offsets, OutputKind.DEVIANCES, 1 / config.temperature)
        return LinearClassifier(classes, priors, check_cost(config.cost, classes), query), replace(self, series=series)

    def _is_applicable(self, moments: Moments, config: ModelConfig, shrinkage_change: float, scales: Array) -> bool:
        origin = self.origin
        if config.rank is not None or config.df < math.inf or not moments.weight_sums.all():
            return False
        if origin.shrinkage:
            max_change = _MAX_SHRINKAGE_CHANGE if self.is_in_use else _MAX_SHRINKAGE_CHANGE / _MIN_BATCH_COUNT
            is_resolved = (scales > _MIN_RELATIVE_SCALE * moments.magnitudes).all()
            return bool(self.is_repeated and abs(shrinkage_change) <= max_change and is_resolved)
        counts = moments.pooled_sample_counts
        has_deficit = compute_sample_deficit(counts.sum() - len(counts), origin.columns.size) > 0
        return bool(not has_deficit and np.all(moments.input_epsilon == origin.moments.input_epsilon))

    def _solve_means(self, series: Array, shrinkage_change: float, moments: Moments, classes: Array) -> Array | None:
        """Return the new precision matrix times each mean minus the origin's first, or None if that is inaccurate."""
        origin = self.origin
        powers = (-shrinkage_change) ** np.arange(len(series))
        solved_vectors = np.tensordot(powers, series, 1)
        solved_means = np.tensordot(powers, origin.mean_series, 1)
        sources, is_known = match_labels(origin.model.classes, classes)
        if len(classes) != len(solved_means) or not is_known.all():
            solved_means = solved_means[np.where(is_known, sources, 0)]  # a new class starts at the first mean

        vectors = self.terms.vectors.take(origin.columns, axis=1)
        weights = (1 - origin.shrinkage) * self.terms.weights
        gram = solved_vectors @ vectors.T
        try:
            inverse = np.linalg.inv(np.eye(len(gram)) + gram * weights)
        except np.linalg.LinAlgError:
            return None
        # Bounds on the factors by which the variance along any direction has grown and has shrunk.
        growth = 1 + np.maximum(weights, 0) @ gram.diagonal()
        reduction = 1 + np.abs(1 - inverse.diagonal()[weights < 0]).sum()
        if not self._keeps_full_rank(growth * reduction, moments):
            return None
        shifts = np.zeros((len(classes), len(gram)))
        shifts[classes.searchsorted(self.terms.labels), np.arange(len(gram))] = self.terms.shifts
        products = solved_means @ vectors.T + shifts @ gram
        solved_means += (shifts - products * weights @ inverse) @ solved_vectors
        return solved_means

    def _keeps_full_rank(self, condition: float, moments: Moments) -> bool:
        """Return whether a covariance with this `condition` relative to the origin's passes the rank test."""
        origin = self.origin
        if origin.shrinkage or not condition < _MAX_CONDITION:
            return bool(condition < _MAX_CONDITION)
        magnitude_growth = (moments.magnitudes[origin.columns] / origin.moments.magnitudes[origin.columns]).max()
        weight_growth = moments.pooled_weight_sums.sum() / (self.decay * origin.moments.pooled_weight_sums.sum())
        tolerance_growth = condition * max(weight_growth, 1) * max(magnitude_growth, 1) ** 2
        return bool(np.max(origin.model.factors.singularity_measure) * tolerance_growth < _MAX_SINGULARITY_MEASURE)
