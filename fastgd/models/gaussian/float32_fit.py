"""A fit of a shared covariance to float32 rows with float32 products, and the check of its posteriors' accuracy."""

import functools

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch, linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.whitening import apply_transposed_whitener, whiten_vectors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DiagonalScatter, check_covariance_memory
from fastgd.fitting.moments.subtraction import PrecisionLossError
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model, check_sample_counts
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.score_function import ScoreKind, expand_columns
from fastgd.validation.rows import Rows

# Errors of the scatter, relative to its diagonal.
_TYPICAL_SCATTER_ERROR = 1e-7
_MAX_SCATTER_ERROR = 1e-6  # with outliers or few distinct values, whose rounding errors do not average out
_MEASURED_ERROR_MARGIN = 1.5
_MIN_EFFECTIVE_CORRELATION = 0.09  # the partial sums of two uncorrelated columns over a batch still have this size
_MAX_LOG_ODDS_ERROR = 3e-3  # a posterior changes by at most a quarter of this
_MAX_REMAINDER_ERROR = 4e-3  # the same after a removal; higher, so that an accepted fit can lose a few rows
_MIN_HEAD_EIGENVALUE = 2e-3  # of the first rows' correlation matrix; below it, the final check usually fails
_PROBE_COUNT = 8


def fit_in_float32(data: TrainingData, config: ModelConfig, verbose: bool) -> tuple[Moments, GaussianModel] | None:
    """Return the moments and the model of `data`, or None if float32 products are inapplicable or too inaccurate."""
    method = config.method
    if not (
        type(method) is RegularizedCovariance
        and method.is_shared
        and isinstance(data.table, Rows)
        and data.weights is None
        and dispatch.prefers_float32_products(data.table, len(data.classes))
        # A reduced rank amplifies errors by the inverse of a gap between eigenvalues.
        and (method.shrinkage < 1 and config.rank is None and not config.pairwise)
    ):
        return None
    check_covariance_memory(1, data.table.shape[1])
    is_promising = functools.partial(_is_well_conditioned, method)
    sums = dispatch.sum_in_float32(data.table, data.codes, len(data.classes), is_promising, verbose)
    if sums is None:
        return None
    moments = Moments.from_sums(sums, data.table, data.codes, None, pooled=True)
    scatter_errors = DiagonalScatter(_TYPICAL_SCATTER_ERROR * moments.scatter.compute_diagonals())
    moments.errors = moments.estimate_errors()._replace(scatter=scatter_errors)
    try:
        check_sample_counts(moments, config)
        model = build_gaussian_model(moments, data.classes, config, None)
    except ValueError:  # the float64 fit decides whether the error is real
        return None
    if model.factors.repaired.any() or not _has_full_rank(model):
        return None
    gain = _estimate_error_gain(model, sums.scatter[0])
    is_accurate = (
        gain * _MAX_SCATTER_ERROR <= _MAX_LOG_ODDS_ERROR
        or gain * _MEASURED_ERROR_MARGIN * _measure_error(data, moments, model) <= _MAX_LOG_ODDS_ERROR
    )
    return (moments, model) if is_accurate else None


def check_remainder_accuracy(moments: Moments, model: GaussianModel) -> None:
    """Raise PrecisionLossError if the float32 errors in `moments` could move a posterior of their `model` by 1e-3.

    A removal leaves those errors in a smaller scatter, whose condition number is usually higher.
    """
    assert moments.errors is not None
    if _has_full_rank(model):
        (scatter,) = moments.scatter.to_matrices()
        diagonal = scatter.diagonal()
        error_roots = np.sqrt(moments.errors.scatter.diagonals[0] / np.where(diagonal > 0, diagonal, np.inf))
        if _estimate_error_gain(model, scatter * np.outer(error_roots, error_roots)) <= _MAX_REMAINDER_ERROR:
            return
    raise PrecisionLossError(
        "fit summed these float32 rows in float32, and that precision is too low for the rows that would remain. Fit "
        "the remaining rows instead, or start with partial_fit, which sums in float64."
    )


def _measure_error(data: TrainingData, moments: Moments, model: GaussianModel) -> float:
    """Return the maximum relative error on the diagonal of the pooled scatter, by another pass over `data`."""
    exact = dispatch.compute_class_sums(data.table, data.codes, None, len(data.classes), 1, False, True).scatter[0, 0]
    actual = moments.scatter.compute_diagonals()[0]
    columns = model.factors.score_function.columns
    columns = columns[exact[columns] > 0]
    return float(np.abs(actual[columns] / exact[columns] - 1).max(initial=0))


@limit_blas_threads
def _estimate_error_gain(model: GaussianModel, scatter: Array) -> float:
    """Return the maximum error in a log odds of `model`, per unit of relative error in the pooled `scatter` (d, d).

    An error E in the covariance C changes the log odds of two classes by a'Eb, where a is C^-1 times the difference of
    their means, and b is C^-1 times the row's offset from their midpoint. This simulates E b for random rows near the
    class means, with independent errors that are proportional to the partial sums of each element of `scatter`.
    """
    distance = model.factors.score_function
    d = len(scatter)
    rng = np.random.default_rng(0)
    offsets = model.means - model.means.mean(axis=0)

    def apply_precision(vectors: Array) -> Array:
        return expand_columns(distance, apply_transposed_whitener(distance, whiten_vectors(distance, vectors)))

    noise = rng.standard_normal((_PROBE_COUNT, distance.columns.size))
    squares = expand_columns(distance, apply_transposed_whitener(distance, noise)) ** 2
    # Rows at the mean of a distant class.
    distant_classes = np.square(offsets / model.factors.scales).sum(axis=1).argsort()[-_PROBE_COUNT:]
    squares = squares.mean(axis=0) + (apply_precision(offsets[distant_classes]) ** 2).max(axis=0)

    assert model.weight_sums is not None
    variances = scatter.diagonal()
    square_sums = np.square(scatter) @ squares
    square_sums += _MIN_EFFECTIVE_CORRELATION**2 * variances * (variances @ squares)
    error_scales = np.sqrt(square_sums) / (model.weight_sums.sum() + model.dropped_weight_sums.sum())
    score_errors = offsets @ apply_precision(error_scales * rng.standard_normal((_PROBE_COUNT, d))).T
    return float(np.ptp(score_errors, axis=0).max() / model.temperature)


def _has_full_rank(model: GaussianModel) -> bool:
    """Return whether `model` has a plain Cholesky factor, so that no rank decision depends on rounding."""
    factors = model.factors
    distance = factors.score_function
    is_plain = distance.kind is ScoreKind.WHITENED and distance.projection is None
    return bool(is_plain and factors.ranks[0] == factors.direction_count == distance.columns.size)


def _is_well_conditioned(method: RegularizedCovariance, scatter: Array) -> bool:
    """Return whether the correlation matrix of `scatter` (d, d), after shrinkage, has no tiny eigenvalue."""
    variances = scatter.diagonal()
    loading = method.shrinkage * (variances if method.target == "diagonal" else np.full(len(scatter), variances.mean()))
    loading[variances == 0] = variances.max() or 1  # a constant column is dropped
    weights = np.array([1 - method.shrinkage])
    terms = linear_algebra.MatrixTerms(scatter[None], weights, np.empty((0, 0)), np.empty(0), loading[None])
    scales = np.sqrt(weights * variances + loading)
    return linear_algebra.exceeds_tolerances(terms, scales, np.full((1, len(scatter)), _MIN_HEAD_EIGENVALUE))
