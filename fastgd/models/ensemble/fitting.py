"""Selection and fitting of the members of an ensemble.

| Member | Basis | Model |
| --- | --- | --- |
| linear | the columns | regularized discriminant analysis (RDA) |
| spline | a linear spline of each column's ranks | RDA |
| radial | Gaussian radial functions of the spline basis | flexible discriminant analysis |
| mixture | the columns | a Gaussian mixture for each class |
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.progress import track_progress
from fastgd.models.config import ModelConfig
from fastgd.models.ensemble.model import MIN_LOG_PROBABILITY, Ensemble, Member
from fastgd.models.ensemble.pooling import Pool, fit_pool
from fastgd.models.ensemble.radial import fit_radial_projection
from fastgd.models.ensemble.sample import VALIDATION_PREFIX_SIZE, Sample
from fastgd.models.selection.training_set import prepare_training_set
from fastgd.models.selection.validation_scores import reweight_classes
from fastgd.models.tables.training import TrainingTable
from fastgd.scoring.basis import Basis
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.rows import Rows

_MEMBER_COUNT = 4
_MAX_ENTRY_COUNT = 200_000  # a member that needs its rows in memory is fitted to a sample
_MAX_LINEAR_ELEMENT_COUNT = 1 << 26
_MAX_SPLINE_ELEMENT_COUNT = 1 << 22
_SEGMENT_COUNT = 3
_MAX_SPLINE_COLUMN_COUNT = 200  # numeric columns; a wider table gets its ranks
_MAX_RANK_COLUMN_COUNT = 512  # more are pixels, spectra or embeddings, whose common unit the ranks would discard
_MIN_ENTRIES_PER_RANK_COLUMN = 3
_MAX_RADIAL_WIDTH = 1024
_MAX_RADIAL_CLASS_COUNT = 100
_MIN_MIXTURE_ENTRY_COUNT = 400  # with fewer, the radial basis is already as flexible as the rows allow
# Relative decreases of the held-out log loss, either of which calls for a mixture.
_MIN_RADIAL_GAIN = 0.05  # by the radial member, from the linear and the spline member
_MIN_NONLINEAR_GAIN = 0.2  # by the spline or the radial member, from the linear member
_MAX_FOLD_ITERATIONS = 4  # of EM
# Indicator columns are collinear, so a shrinkage of 0 would need a repair.
_LINEAR_GRID = {"shrinkages": (1e-6, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95, 1.0)}
_SPLINE_GRID = {**_LINEAR_GRID, "targets": ("identity",)}  # its columns have one scale
_VARIATE_GRID = {"poolings": (1.0,), "shrinkages": (0.01, 0.1, 0.5), "targets": ("identity",)}


class EstimatorFactories(NamedTuple):
    """Constructors of the members' estimators, which take their hyperparameters as keyword arguments."""

    search: Callable[..., Any]
    regularized: Callable[..., Any]
    mixture: Callable[..., Any]


class _Candidate(NamedTuple):
    member: Member
    log_probabilities: Array  # (scored entries, K), held out


@limit_blas_threads
def fit_ensemble(
    table: TrainingTable, config: ModelConfig, factories: EstimatorFactories, seed: int, verbose: bool
) -> Ensemble:
    """Fit the members that suit `table`, and pool those that help on held-out rows. `config` has priors and cost."""
    classes = table.data.classes
    if len(classes) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class with positive weight in y.")
    sample = Sample.from_units(table.units, table.groups is not None, seed)
    priors = check_priors(config.priors, classes, sample.class_frequencies)
    cost_matrix = check_cost(config.cost, classes)

    fitter = _MemberFitter(table, sample, factories, seed)
    candidates = []
    with track_progress(verbose, _MEMBER_COUNT, "members") as advance:
        for candidate in fitter.generate_candidates():
            candidates += [] if candidate is None else [candidate]
            advance(1)
    pool = fitter.pool_candidates(candidates)
    total = pool.coefficients.sum() or 1.0
    return Ensemble(
        classes=classes,
        priors=priors,
        cost_matrix=cost_matrix,
        encoder=table.encoder,
        members=tuple(candidates[index].member for index in pool.member_indices),
        weights=pool.coefficients / total,
        temperature=float(1 / total),
        offsets=pool.offsets,
        class_frequencies=sample.class_frequencies,
    )


def _select_segment_count(numeric_count: int, entry_count: int) -> int:
    """Return the number of spline segments for `numeric_count` columns, or 0 if the spline basis cannot help."""
    if numeric_count <= _MAX_SPLINE_COLUMN_COUNT:
        return _SEGMENT_COUNT
    return int(numeric_count <= min(_MAX_RANK_COLUMN_COUNT, entry_count / _MIN_ENTRIES_PER_RANK_COLUMN))


class _MemberFitter:
    """Fits members to prefixes of `sample`, and scores all of them on the same held-out entries."""

    def __init__(self, table: TrainingTable, sample: Sample, factories: EstimatorFactories, seed: int) -> None:
        self._table = table
        self._sample = sample
        self._factories = factories
        self._seed = seed
        self._priors = dict(enumerate(sample.class_frequencies.tolist()))  # a prefix oversamples rare classes
        self._scored_indices = sample.take_prefix(VALIDATION_PREFIX_SIZE).find_scored_entries()
        self._scored_codes = sample.codes[self._scored_indices]
        weights = reweight_classes(sample.weights[self._scored_indices], self._scored_codes, sample.class_frequencies)
        self._scored_weights = weights * len(weights) / (weights.sum() or 1)

    def generate_candidates(self) -> Iterator[_Candidate | None]:
        """Yield each of the `_MEMBER_COUNT` candidates, or None if it is skipped."""
        table = self._table
        numeric_count = table.encoder.feature_count - len(table.encoder.vocabularies)
        # Numbers without categories may share a unit, as pixels do. The diagonal target covers the other case.
        linear_basis, linear_rows = table.fit_basis("standard" if table.encoder.vocabularies else "identity")
        if not linear_basis.output_count:
            return
        yield (linear := self._fit_linear_member(linear_basis, linear_rows))
        if not self._scored_indices.size:
            return

        spline = radial = None
        tries_radial = False
        if segment_count := _select_segment_count(numeric_count, len(self._sample)):
            basis, rows = table.fit_basis("spline", segment_count)
            size = max(_MAX_SPLINE_ELEMENT_COUNT // basis.output_count, VALIDATION_PREFIX_SIZE)
            sample = self._sample.take_prefix(min(size, _MAX_ENTRY_COUNT))
            B = sample.read_rows(rows)
            if basis.output_count > linear_basis.output_count or segment_count == 1:  # else all columns are indicators
                spline = self._fit_spline_member(basis, rows, B, sample)
            tries_radial = basis.output_count <= _MAX_RADIAL_WIDTH and len(self._priors) <= _MAX_RADIAL_CLASS_COUNT
        yield spline
        if tries_radial:
            radial = self._fit_radial_member(basis, B, sample)
            del B  # before the mixture allocates its rows
        yield radial

        # The mixture is the slowest member, so a narrow table gets it only on evidence of complex classes.
        needs_mixture = segment_count < _SEGMENT_COUNT or not tries_radial
        if radial is not None and len(self._sample) >= _MIN_MIXTURE_ENTRY_COUNT:
            needs_mixture |= self._has_complex_classes(linear, spline or linear, radial)
        yield self._fit_mixture_member(linear_basis, linear_rows) if needs_mixture and numeric_count else None

    def pool_candidates(self, candidates: list[_Candidate]) -> Pool:
        """Return the pool of `candidates` that fits the held-out entries best."""
        frequencies = self._sample.class_frequencies
        shape = len(candidates), len(self._scored_indices), len(frequencies)
        log_probabilities = np.reshape([candidate.log_probabilities for candidate in candidates], shape)
        return fit_pool(log_probabilities, self._scored_codes, self._scored_weights, frequencies)

    def _has_complex_classes(self, linear: _Candidate, spline: _Candidate, radial: _Candidate) -> bool:
        """Return whether the held-out losses show that one Gaussian is a poor model of a class."""
        linear_loss, spline_loss, radial_loss = map(self._compute_loss, (linear, spline, radial))
        has_radial_gain = radial_loss < (1 - _MIN_RADIAL_GAIN) * min(linear_loss, spline_loss)
        return has_radial_gain or min(spline_loss, radial_loss) < (1 - _MIN_NONLINEAR_GAIN) * linear_loss

    def _fit_linear_member(self, basis: Basis, rows: Rows) -> _Candidate:
        sample = self._take_linear_sample(basis)
        X = sample.read_rows(rows)
        search = self._fit_search(X, sample, _LINEAR_GRID)
        # The search gives gross outliers zero weight, so the fits to the folds must too.
        weights = prepare_training_set(X, sample.codes, sample.weights, sample.groups, None, True).data.weights
        log_probabilities = self._predict_held_out(self._build_regularized(search), X, sample, weights)
        return _Candidate(Member("linear", basis, None, search), log_probabilities)

    def _fit_spline_member(self, basis: Basis, rows: Rows, B: Array, sample: Sample) -> _Candidate:
        estimator = self._fit_search(B, sample, _SPLINE_GRID)
        log_probabilities = self._predict_held_out(self._build_regularized(estimator), B, sample)
        if len(sample) < len(self._sample):  # the final fit needs only sums, so it streams over all the rows
            data = self._table.data
            estimator = self._build_regularized(estimator).fit(rows, data.codes, data.weights)
        return _Candidate(Member("spline", basis, None, estimator), log_probabilities)

    def _fit_radial_member(self, basis: Basis, B: Array, sample: Sample) -> _Candidate | None:
        fit = fit_radial_projection(B, basis.source_columns, sample, self._seed)
        if not fit.loss < 1:  # its held-out variates could then predict the labels only with the wrong sign
            return None
        # Training variates are overfitted, and held-out ones are distributed as those of new rows are.
        sample = sample.take_prefix(len(fit.variates))
        search = self._fit_search(fit.variates, sample, _VARIATE_GRID)
        log_probabilities = self._predict_held_out(self._build_regularized(search), fit.variates, sample)
        return _Candidate(Member("radial", basis, fit.projection, search), log_probabilities)

    def _fit_mixture_member(self, basis: Basis, rows: Rows) -> _Candidate | None:
        if self._table.encoder.vocabularies:  # indicators would multiply the size of every component's covariance
            basis, rows = self._table.fit_basis("standard", max_levels=2)
        if not basis.output_count:
            return None
        sample = self._take_linear_sample(basis)
        X = sample.read_rows(rows)
        options = {"priors": self._priors, "random_state": self._seed}
        mixture = self._factories.mixture(**options).fit(X, sample.codes, sample.weights, sample.groups)
        fold_estimator = self._factories.mixture(**options, **mixture.best_params_, max_iter=_MAX_FOLD_ITERATIONS)
        return _Candidate(Member("mixture", basis, None, mixture), self._predict_held_out(fold_estimator, X, sample))

    def _take_linear_sample(self, basis: Basis) -> Sample:
        size = np.clip(_MAX_LINEAR_ELEMENT_COUNT // basis.output_count, VALIDATION_PREFIX_SIZE, _MAX_ENTRY_COUNT)
        return self._sample.take_prefix(int(size))

    def _fit_search(self, X: Array, sample: Sample, grid: dict[str, Any]) -> Any:
        search = self._factories.search(priors=self._priors, scoring="neg_log_loss", **grid)
        return search.fit(X, sample.codes, sample.weights, sample.groups)

    def _build_regularized(self, search: Any) -> Any:
        return self._factories.regularized(priors=self._priors, **search.best_params_)

    def _predict_held_out(self, estimator: Any, X: Array, sample: Sample, weights: Array | None = None) -> Array:
        """Fit `estimator` to each training fold of `X`, and return the clipped log posteriors of the scored entries."""
        weights = sample.weights if weights is None else weights
        scored_folds = sample.folds[self._scored_indices]
        log_probabilities = np.full((len(scored_folds), len(self._priors)), MIN_LOG_PROBABILITY)
        for fold in np.unique(scored_folds):
            estimator.fit(X, sample.codes, weights * (sample.folds != fold))
            is_in_fold = scored_folds == fold
            predictions = estimator.predict_log_proba(X[self._scored_indices[is_in_fold]])
            log_probabilities[np.ix_(is_in_fold, estimator.classes_)] = predictions.clip(MIN_LOG_PROBABILITY)
        return log_probabilities

    def _compute_loss(self, candidate: _Candidate) -> float:
        true_class = np.arange(len(self._scored_codes)), self._scored_codes
        return float(-self._scored_weights @ candidate.log_probabilities[true_class])
