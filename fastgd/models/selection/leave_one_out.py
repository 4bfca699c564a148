"""Leave-one-out cross-validation by rank-one downdates.

Removing row x of weight w from class a subtracts c v v' from that class's scatter, where v = x - mean_a,
g = n_a / (n_a - w) and c = w g, and it moves the mean so that x - mean_a becomes g v. A covariance that includes
the scatter t times then has its determinant multiplied by h = 1 - t c v' C^-1 v, and the Sherman-Morrison
formula gives its distances.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.special import softmax

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.backends.blas import limit_blas_threads
from fastgd.caching import weak_memoize
from fastgd.fitting.covariance.estimator import compute_scatter_weights
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.predictive import MeanPosterior, PredictiveCovariance, center_means
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.repair import get_min_degrees_of_freedom
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DiagonalScatter, LowRankScatter, Scatter
from fastgd.models.classifier import compute_prior_deviances
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.selection.coordinates import Coordinates, InputCoordinates, Precisions, QuadraticForms
from fastgd.models.selection.cross_validation import CrossValidation
from fastgd.models.selection.pooled_axes import AxisCoordinates, PooledAxes
from fastgd.models.selection.splits import DEFAULT_FOLD_COUNT, Fold
from fastgd.models.selection.validation_scores import DevianceTerms
from fastgd.scoring.outputs import OutputKind
from fastgd.validation.decision_parameters import check_priors
from fastgd.validation.rows import Rows

_MIN_DETERMINANT_RATIO = 1e-5  # below this h, removing the row may lower the rank of an unshrunk covariance
_MIN_SHRUNK_DETERMINANT_RATIO = 1e-10  # below this, h is mostly rounding error
_MIN_RELATIVE_DEVIATION = 1e-13  # of a column, to its magnitude; a smaller one may be the rounding error of a constant


class LeaveOneOutTerms(NamedTuple):
    """The deviance terms of the test rows, and the (n,) mask of the rows for which the downdate is invalid."""

    terms: DevianceTerms
    needs_refit: Array


class _TestRows(NamedTuple):
    residuals: Array  # from each row's class mean
    codes: Array
    weights: Array


def compute_unregularized_posteriors(
    model: GaussianModel, rows: Rows, codes: Array, repairs: bool
) -> tuple[Array, Array]:
    """Return the (n, K) leave-one-out posteriors of `rows` under `model`, and the row indices that need a refit.

    `model` is unregularized, so a smaller divisor only rescales a covariance, and the full-fit distances suffice.
    """
    assert model.weight_sums is not None
    weight_sums = model.weight_sums
    factors = model.factors
    class_count = len(model.classes)
    with np.errstate(divide="ignore", invalid="ignore"):
        divisors = np.resize(1 / compute_scatter_weights(weight_sums, model.ddof, model.is_shared), class_count)
        log_determinant_changes = -factors.direction_count * np.log1p(-1 / divisors)
    degrees_of_freedom = weight_sums.sum() - class_count - 1 if model.is_shared else weight_sums - 2
    has_enough_rows = degrees_of_freedom >= get_min_degrees_of_freedom(factors.direction_count) if repairs else True
    is_valid = (divisors > 1) & (factors.ranks == factors.direction_count) & has_enough_rows
    min_ratios = np.where(is_valid, np.maximum(2 * factors.singularity_measure, _MIN_DETERMINANT_RATIO), np.inf)
    query = model.build_subspace_query(OutputKind.DEVIANCES)
    mean_distances = dispatch.compute_float64_outputs(query, model.means) if model.is_shared else np.empty((0, 0))
    offsets = model.prior_deviances + (0 if model.is_shared else model.includes_determinant * factors.log_determinants)
    terms = (
        weight_sums,
        divisors,
        min_ratios,
        log_determinant_changes,
        mean_distances,
        float(model.includes_determinant),
    )
    return dispatch.compute_downdated_posteriors(query, offsets, terms, rows, codes)


def compute_regularized_posteriors(
    data: TrainingData, moments: Moments, config: ModelConfig
) -> tuple[Array, Array] | None:
    """Return the (n, K) leave-one-out posteriors of `data` under `config`, and the row indices that need a refit.

    The result is None if a covariance needs repair.
    """
    validation = CrossValidation(data, _split_single_rows(data.codes), moments.sample_counts)
    if (update := compute_leave_one_out_terms(moments, config, validation)) is None:
        return None
    deviances = np.where(update.needs_refit[:, None], 0, update.terms.compute_deviances(config.df))
    posteriors = np.empty(deviances.shape)
    posteriors[validation.test_indices] = softmax(deviances * (-0.5 / config.temperature), axis=1)
    return posteriors, np.sort(validation.test_indices[update.needs_refit])


def _split_single_rows(codes: Array) -> list[Fold]:
    """Return up to `DEFAULT_FOLD_COUNT` folds stratified by `codes`. Each row is a unit, as leave-one-out requires."""
    order = codes.argsort(kind="stable")
    folds = []
    for index in range(min(DEFAULT_FOLD_COUNT, len(codes))):
        test = order[index::DEFAULT_FOLD_COUNT]
        train = np.delete(np.arange(len(codes)), test)
        folds.append(Fold(train, np.ones(len(train)), test, np.ones(len(test))))
    return folds


@limit_blas_threads
def compute_leave_one_out_terms(
    moments: Moments, config: ModelConfig, validation: CrossValidation, allow_float32: bool = False
) -> LeaveOneOutTerms | None:
    """Return the `LeaveOneOutTerms` of the test rows of `validation`, or None if a covariance needs repair.

    A repair has no rank-one downdate. The downdate keeps the shrinkage target constant, so a diagonal target is
    estimated from the other folds; otherwise it would overfit the held-out row in every column.
    """
    estimator = cast(RegularizedCovariance, config.method)
    has_fold_targets = bool(estimator.shrinkage) and estimator.target == "diagonal"
    parts = []
    for fold_index in range(len(validation.folds)) if has_fold_targets else [None]:
        loading = _compute_loading(moments, config, validation, fold_index)
        rows = _get_test_rows(validation, moments, fold_index)
        coordinates: Coordinates = InputCoordinates(moments, rows.residuals, rows.codes)
        if loading is not None and _supports_pooled_axes(moments, config, loading):
            axis_coordinates = _get_axis_coordinates(validation, moments, fold_index, config.ddof)
            coordinates = axis_coordinates if axis_coordinates.axes.is_accurate(loading) else coordinates
        if (part := _downdate_rows(moments, config, loading, rows, coordinates, validation, allow_float32)) is None:
            return None
        parts.append(part)
    terms = DevianceTerms.from_parts([part.terms for part in parts])
    return LeaveOneOutTerms(terms, np.concatenate([part.needs_refit for part in parts]))


class _SharedTerms(NamedTuple):
    """What all candidates need of the moments."""

    diagonal_moments: Moments
    pooled_scatter: Scatter
    pooled_diagonal: Array  # (d,)
    varying_columns: Array


@weak_memoize
def _get_shared_terms(moments: Moments) -> _SharedTerms:
    scatter = moments.scatter
    diagonals = scatter.compute_diagonals()
    pooled_diagonal = diagonals.sum(axis=0)
    varying_columns = np.flatnonzero((pooled_diagonal > 0) | (moments.means != moments.means[0]).any(axis=0))
    diagonal_moments = replace(moments, parts=(DiagonalScatter(diagonals),))
    return _SharedTerms(diagonal_moments, scatter.sum_groups(np.ones(len(scatter))), pooled_diagonal, varying_columns)


@weak_memoize
def _get_test_rows(validation: CrossValidation, moments: Moments, fold_index: int | None) -> _TestRows:
    """Return the test rows of the fold at `fold_index`, or of all folds if that is None."""
    fold = validation if fold_index is None else validation.folds[fold_index]
    codes = validation.data.codes[fold.test_indices]
    return _TestRows(validation.X[fold.test_indices] - moments.means[codes], codes, fold.test_weights)


def _compute_loading(moments: Moments, config: ModelConfig, validation: CrossValidation, fold_index: int | None) -> Any:
    """Return the (G, d) diagonal loading of `config`, or None if it has none.

    It is estimated from the training rows of the fold at `fold_index`, or from all rows where that is None or gives 0.
    """
    estimator = cast(RegularizedCovariance, config.method)

    def estimate_loading(diagonal_moments: Moments) -> Any:
        return estimator.shrink_covariances(estimator.pool_covariances(diagonal_moments, config.ddof)).diagonal_loading

    all_diagonals = _get_shared_terms(moments).diagonal_moments
    if fold_index is None:
        return estimate_loading(all_diagonals)
    loading = estimate_loading(validation.get_training_diagonals(fold_index))
    return loading if loading.all() else np.where(loading > 0, loading, estimate_loading(all_diagonals))


def _supports_pooled_axes(moments: Moments, config: ModelConfig, loading: Array) -> bool:
    """Return whether `AxisCoordinates` apply to `config` with the (G, d) `loading`, and are likely to be faster."""
    estimator = cast(RegularizedCovariance, config.method)
    shared = _get_shared_terms(moments)
    scatter = moments.scatter
    if estimator.ridge or config.tol or config.singular != "floor" or not shared.pooled_diagonal.any():
        return False
    if estimator.target == "identity":
        return isinstance(scatter, LowRankScatter) and scatter.max_row_count <= moments.feature_count
    # A variance near the input's rounding error may count as zero, and need a repair.
    rounding_errors = np.maximum(moments.input_epsilon, _MIN_RELATIVE_DEVIATION) * moments.magnitudes
    is_resolved = (loading[0] > rounding_errors**2)[shared.varying_columns].all()
    return bool(estimator.is_shared and isinstance(shared.pooled_scatter, LowRankScatter) and is_resolved)


@weak_memoize
def _get_identity_axes(moments: Moments) -> PooledAxes:
    shared = _get_shared_terms(moments)
    scales = np.full(moments.feature_count, np.sqrt(shared.pooled_diagonal.mean() / moments.weight_sums.sum()))
    # The cache holds `moments` weakly, so its value must refer to a copy.
    return PooledAxes.from_moments(replace(moments), shared.pooled_scatter, np.arange(len(scales)), scales)


@weak_memoize
def _get_axis_coordinates(
    validation: CrossValidation, moments: Moments, fold_index: int | None, ddof: float
) -> AxisCoordinates:
    """Return the coordinates for the diagonal target of the fold at `fold_index`, or if None, the identity target."""
    rows = _get_test_rows(validation, moments, fold_index)
    if fold_index is None:
        axes = _get_identity_axes(moments)
    else:
        shared = _get_shared_terms(moments)
        diagonal_config = ModelConfig(RegularizedCovariance(1, 1, "diagonal"), ddof=ddof)
        scales = np.sqrt(_compute_loading(moments, diagonal_config, validation, fold_index)[0, shared.varying_columns])
        axes = PooledAxes.from_moments(moments, shared.pooled_scatter, shared.varying_columns, scales)
    return AxisCoordinates(axes, axes.project_residuals(rows.residuals), rows.codes)


def _downdate_rows(
    moments: Moments,
    config: ModelConfig,
    loading: Array | None,
    rows: _TestRows,
    coordinates: Coordinates,
    validation: CrossValidation,
    allow_float32: bool,
) -> LeaveOneOutTerms | None:
    """Return the `LeaveOneOutTerms` of `rows` by rank-one downdates, or None if a covariance is singular or repaired.

    `loading` is the diagonal loading of each covariance. The module docstring has the formulas.
    """
    _, codes, weights = rows
    n = len(codes)
    class_count = len(moments.weight_sums)
    is_shared = config.method.is_shared
    weight_sums = moments.weight_sums[codes]
    empties_class = ~(weight_sums - weights > 1e-9 * weight_sums)
    residual_scales = weight_sums / np.where(empties_class, weight_sums, weight_sums - weights)  # g
    downdate_weights = weights * residual_scales  # c

    prior_variances = None
    if isinstance(config.method, PredictiveCovariance):
        prior_variances = coordinates.fit_prior_variances(config)
    reduce_classes = functools.partial(
        _reduce_classes, moments, config, loading, validation.unit_counts, prior_variances
    )

    # The divisor of each row's true class decreases too.
    true = reduce_classes(is_true_class=True)
    if (precisions := coordinates.invert_covariances(true.covariances, true.sample_counts, config)) is None:
        return None
    true_log_determinants = precisions.log_determinants + precisions.dimension * np.log(true.variance_scales)
    true_forms = None
    if true.posterior is not None:
        mean_weights = true.posterior.weights[codes]
        true_forms = _compute_predictive_forms(precisions, coordinates, codes, residual_scales, mean_weights)
    elif not is_shared:
        true_forms = _scale_residual_forms(precisions.compute_true_class_norms(coordinates.residuals), residual_scales)

    # The other classes depend on the row only through the pooled covariance.
    other = true if is_shared and true.posterior is None else reduce_classes(is_true_class=False)
    if not is_shared:
        del precisions
        if (precisions := coordinates.invert_covariances(other.covariances, other.sample_counts, config)) is None:
            return None
    centers = coordinates.means if other.posterior is None else other.posterior.shrink_means(coordinates.means)
    forms = precisions.compute_forms(centers, allow_float32)
    distances, ratios = _apply_downdate(forms, downdate_weights[:, None] * other.multiplicities)
    distances /= other.variance_scales
    log_determinants = np.log(ratios) + (
        precisions.log_determinants + precisions.dimension * np.log(other.variance_scales)
    )

    true_forms = true_forms or _scale_residual_forms(forms.norms[:, 0], residual_scales)
    true_coefficients = downdate_weights * np.resize(true.multiplicities, class_count)[codes]
    true_distances, true_ratios = _apply_downdate(true_forms, true_coefficients)
    distances[np.arange(n), codes] = true_distances / true.variance_scales[codes]
    log_determinants[np.arange(n), codes] = true_log_determinants[codes] + np.log(true_ratios)

    prior_deviances = compute_prior_deviances(check_priors(config.priors, validation.data.classes, moments.weight_sums))
    offsets = prior_deviances + config.determinant * log_determinants
    min_ratio = _MIN_DETERMINANT_RATIO if loading is None else _MIN_SHRUNK_DETERMINANT_RATIO
    needs_refit = empties_class | (np.minimum(ratios.min(axis=1), true_ratios) < min_ratio)
    return LeaveOneOutTerms(DevianceTerms(distances, offsets, np.full(n, precisions.dimension)), needs_refit)


def _apply_downdate(forms: QuadraticForms, coefficients: Array) -> tuple[Array, Array]:
    """Return the distances and the ratios h after `coefficients` times v v' is subtracted from the covariances."""
    ratios = np.maximum(1 - coefficients * forms.norms, 1e-300)
    return forms.distances + coefficients / ratios * forms.products**2, ratios


def _scale_residual_forms(norms: Array, residual_scales: Array) -> QuadraticForms:
    """Return the (n,) forms of the rows' true classes, from which they differ by `residual_scales` times v."""
    return QuadraticForms(residual_scales**2 * norms, residual_scales * norms, norms)


def _compute_predictive_forms(
    precisions: Precisions, coordinates: Coordinates, codes: Array, residual_scales: Array, mean_weights: Array
) -> QuadraticForms:
    """Return the (n,) forms of the rows' true classes, whose downdated means are shrunk by `mean_weights`."""
    residuals = coordinates.residuals
    mean_offsets = center_means(coordinates.means)[codes]
    differences = (1 + mean_weights * (residual_scales - 1))[:, None] * residuals
    differences += (1 - mean_weights[:, None]) * mean_offsets
    distances, norms, remainders = map(
        precisions.compute_true_class_norms, (differences, residuals, differences - residuals)
    )
    return QuadraticForms(distances, 0.5 * (distances + norms - remainders), norms)


class _ReducedClasses(NamedTuple):
    covariances: Covariances
    sample_counts: Array  # (K,), which decide the repair
    multiplicities: Array  # (G,): each covariance's scatter coefficient, t in the module docstring
    posterior: MeanPosterior | None  # of a predictive model
    variance_scales: Array  # (K,)


def _reduce_classes(
    moments: Moments,
    config: ModelConfig,
    loading: Array | None,
    unit_counts: Array,
    prior_variances: Array | None,
    is_true_class: bool,
) -> _ReducedClasses:
    """Return the covariances of `moments` with each divisor reduced by the mean weight of one holdout unit.

    The class divisors are reduced only if `is_true_class`; the pooled divisor always is. `prior_variances`
    is None unless `config` is predictive.
    """
    estimator = cast(RegularizedCovariance, config.method)
    pooled_scatter = _get_shared_terms(moments).pooled_scatter
    unit_weights = moments.weight_sums / unit_counts
    scatter_fraction = (1 - estimator.shrinkage) * (1 - estimator.ridge)
    pooled_divisor = max(
        1 / compute_scatter_weights(moments.weight_sums, config.ddof, shared=True)[0] - unit_weights.mean(), 1e-300
    )
    divisors = moments.weight_sums - config.ddof - is_true_class * unit_weights
    divisors = np.where(divisors > 1e-9 * unit_weights, divisors, np.inf)
    poolings = np.ones(1) if estimator.is_shared else estimator.compute_class_poolings(moments)
    class_weights = scatter_fraction * (1 - poolings) / divisors[: len(poolings)]
    pooled_weights = scatter_fraction * poolings / pooled_divisor
    posterior = None
    variance_scales = np.ones(len(unit_counts))
    if prior_variances is not None:
        remaining_counts = np.maximum(moments.sample_counts * (1 - is_true_class / unit_counts), 1)
        posterior = MeanPosterior.from_prior(prior_variances, remaining_counts)
        if cast(PredictiveCovariance, estimator).has_pooled_term:
            pooled_weights += posterior.variances / pooled_divisor
        else:
            variance_scales += posterior.variances
    if not scatter_fraction and loading is not None:
        covariances = Covariances.from_variances(loading)
    elif estimator.is_shared:
        covariances = Covariances(pooled_scatter, pooled_weights, loading)
    elif estimator.pooling:
        covariances = Covariances(moments.scatter, class_weights, loading, pooled_scatter, pooled_weights)
    else:
        covariances = Covariances(moments.scatter, class_weights, loading)
    sample_counts = moments.sample_counts
    if is_true_class or estimator.pooling:
        is_reduced = np.arange(len(unit_counts)) == sample_counts.argmax() if estimator.pooling else True
        sample_counts = np.maximum(sample_counts - is_reduced * sample_counts / unit_counts, 1)
    multiplicities = pooled_weights + is_true_class * class_weights
    return _ReducedClasses(covariances, sample_counts, multiplicities, posterior, variance_scales)
