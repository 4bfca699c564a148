"""The fused fit of one small table, which takes less time than the fixed cost of the unbatched fit."""

import numpy as np

from fastgd.backends import batched, dispatch, fused_fit
from fastgd.backends.progress import track_progress
from fastgd.fitting.batched.moments import select_rows
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.positions.solver_config import build_basic_config, has_sample_deficit
from fastgd.scoring.score_function import MAX_CENTERING_DISTANCE, ScoreFunction, ScoreKind, compute_feature_range
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.distinct_rows import has_distinct_rows
from fastgd.validation.nodata import measure_extremes
from fastgd.validation.rows import Rows

_MAX_CANCELLATION_BOUND = 1e9  # the squared distance from zero above which the means need a compensation term


def fit_small_table(data: TrainingData, config: ModelConfig, verbose: bool) -> tuple[Moments, GaussianModel] | None:
    """Return the moments and model of `data` from the fused kernel, or None if the general fit is required.

    The kernel applies if `is_fused_fit_faster` holds for the table's shape and every covariance is well conditioned.
    """
    rows = data.table
    method = config.method
    class_count = len(data.classes)
    if type(method) is not RegularizedCovariance or type(rows) is not Rows or config.pairwise or class_count < 2:
        return None
    n, d = rows.shape
    if not fused_fit.is_fused_fit_faster(n, d, 1 if method.is_shared else class_count, data.weights is not None):
        return None
    selection = select_rows(data.codes, data.weights, class_count)
    weight_sums = selection.weight_sums
    if has_sample_deficit(method, selection.sample_counts, d) or min(weight_sums.tolist()) <= config.ddof:
        return None
    priors = check_priors(config.priors, data.classes, weight_sums)
    # Priors must not move the center.
    frequencies = priors if config.priors is None else weight_sums / weight_sums.sum()
    solver_config = build_basic_config(config, weight_sums, rows.input_epsilon, frequencies, np.zeros(class_count))
    result = fused_fit.fit_single_model(rows.read(0, n), selection, solver_config)
    if not _is_fused_fit_accurate(result.diagnostics):
        return None
    dispatch.check_values(rows, result.magnitudes, weight_sums)
    if verbose:
        with track_progress(verbose, n) as advance:
            advance(n)

    # An unregularized covariance of full rank already implies enough distinct rows.
    required_count = d + class_count
    has_enough_distinct_rows = method.is_unregularized or (
        n >= required_count and has_distinct_rows(rows.read_columns, data.weights, (n, d), required_count)
    )
    moments = Moments(
        weight_sums,
        selection.sample_counts,
        result.means,
        np.zeros((class_count, d)),
        result.magnitudes,
        rows.input_epsilon,
        method.is_shared,
        has_enough_distinct_rows,
        (DenseScatter(result.scatter),),
        measure_extremes(rows.read, rows.read_columns, n, data.weights, result.magnitudes),
    )
    cost_matrix = check_cost(config.cost, data.classes)
    factors = _build_factorization(result, method)
    return moments, GaussianModel(data.classes, priors, cost_matrix, factors, weight_sums, *config.model_arguments)


def _is_fused_fit_accurate(diagnostics: list[float]) -> bool:
    return (
        not diagnostics[batched.NEEDS_FALLBACK]
        and diagnostics[batched.MAX_MEAN_DISTANCE] < MAX_CENTERING_DISTANCE**2
        and diagnostics[batched.CANCELLATION_BOUND] < _MAX_CANCELLATION_BOUND
    )


def _build_factorization(result: fused_fit.FusedFit, method: RegularizedCovariance) -> Factorization:
    d = len(result.center)
    variances = result.variances
    scales = np.sqrt(
        variances
        if method.is_unregularized
        else method.shrink_covariances(Covariances.from_variances(variances[None])).variances[0]
    )
    score_function = ScoreFunction(
        ScoreKind.WHITENED,
        result.center,
        np.arange(d),
        compute_feature_range(result.center, result.means, scales),
        means=result.means,
        factors=result.inverse_factors,
        triangular=True,
    )
    ranks = result.ranks
    singularity_measure = result.diagnostics[batched.SINGULARITY_MEASURE]
    return Factorization(
        score_function, (), scales, result.log_determinants, ranks, ranks, ranks < d, d, singularity_measure
    )
