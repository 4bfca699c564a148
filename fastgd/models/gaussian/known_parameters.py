"""Models and distances from user-supplied means and covariances."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.external import check_known_parameters, check_semidefinite
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import SingularPolicy, factorize_covariances
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.distances import add_complement_terms
from fastgd.models.gaussian.estimation import check_full_rank
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.queries import Query, ScoreQuery
from fastgd.validation import rasters
from fastgd.validation.bands import NO_BANDS
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.gaussian_parameters import align_parameters


def build_known_model(
    gaussians: GaussianParameters, classes: Array, config: ModelConfig
) -> tuple[GaussianModel, CovarianceEstimate]:
    """Return the model for the known parameters `gaussians`, and its covariances after any shrinkage."""
    assert isinstance(config.method, RegularizedCovariance)
    priors = check_priors(config.priors, classes, np.ones(len(classes)))
    cost_matrix = check_cost(config.cost, classes)
    covariances = config.method.shrink_covariances(gaussians.covariances)
    if covariances is not gaussians.covariances:  # shrinkage would hide a negative eigenvalue
        check_semidefinite(gaussians, np.arange(len(covariances)))
    factors = _factorize_and_validate(replace(gaussians, covariances=covariances), config, classes)
    return GaussianModel(classes, priors, cost_matrix, factors, None, *config.model_arguments), CovarianceEstimate(
        covariances
    )


def mahalanobis(
    X: Data, means: Data, covariances: Data, *, singular: SingularPolicy = "floor", n_jobs: int | None = -1
) -> Data:
    """Compute the squared Mahalanobis distance from each row of `X` to each mean.

    Parameters
    ----------
    X : array-like of shape (..., n_features)
        The query rows: an array, a data frame, a raster, or a Dask or GPU array.
    means : array-like of shape (n_classes, n_features) or (n_features,)
        The mean of each class, or a single mean.
    covariances : array-like of shape (n_classes, n_features, n_features) or (n_features, n_features)
        The covariance of each class, or one shared covariance. Each must be symmetric and positive semi-definite.
    singular : {"floor", "pinv", "raise"}, default="floor"
        The policy for a singular covariance: give its null directions a variance floor, use its pseudo-inverse, or
        raise `LinAlgError`.
    n_jobs : int or None, default=-1
        The number of threads. -1 uses all cores.

    Returns
    -------
    distances : array of shape (..., n_classes) or (...,)
        The squared distances, without the last axis if `means` is a vector. The dtype is float32 for float32 `X`,
        and float64 otherwise.

    Raises
    ------
    ValueError
        If the shapes do not match, a value is not finite, or a covariance is asymmetric or indefinite.

    Notes
    -----
    Named columns are matched by name. Each call factorizes the covariances. To factorize them once for many calls,
    use an estimator's `from_parameters`.

    Examples
    --------
    >>> import fastgd
    >>> covariance = [[4.0, 0.0], [0.0, 1.0]]
    >>> fastgd.mahalanobis([[2.0, 0.0], [0.0, 3.0]], [0.0, 0.0], covariance).round(6)
    array([1., 9.])
    >>> fastgd.mahalanobis([[2.0, 0.0]], [[0.0, 0.0], [2.0, 2.0]], covariance).round(6)
    array([[1., 4.]])
    """
    if singular not in ("floor", "pinv", "raise"):
        raise ValueError(f'singular must be "floor", "pinv" or "raise". Got {singular!r}.')
    if rasters.is_raster(X):
        names, means, covariances = align_parameters(None, dispatch.to_host(means), dispatch.to_host(covariances))
        raster = rasters.open_raster(X).align_bands(NO_BANDS, names, np.atleast_2d(means))
        distances = mahalanobis(raster.read_pixels(), means, covariances, singular=singular, n_jobs=n_jobs)
        return raster.wrap_outputs(distances)
    table = dispatch.to_table(X, queries=True)
    _, means, covariances = align_parameters(X, dispatch.to_host(means), dispatch.to_host(covariances))
    is_single_mean = np.ndim(means) == 1
    gaussians = check_known_parameters(np.asanyarray(means)[None] if is_single_mean else means, covariances)
    class_count, d = gaussians.means.shape
    if table.shape[-1] != d:
        raise ValueError(f"X has {table.shape[-1]} features, but the means have {d}.")
    factors = call_with_jobs(
        n_jobs, _factorize_and_validate, gaussians, ModelConfig(singular=singular), range(class_count)
    )
    distances = dispatch.run_query(_build_distance_query, factors, table, n_jobs)
    return distances[..., 0] if is_single_mean else distances


def _factorize_and_validate(gaussians: GaussianParameters, config: ModelConfig, labels: Data) -> Factorization:
    d = gaussians.means.shape[1]
    factors = factorize_covariances(gaussians, config.singular, config.tol)
    check_semidefinite(gaussians, (factors.ranks < d).nonzero()[0])  # full rank implies positive definite
    if config.singular == "raise":  # a redundant column counts as singular in a user-supplied covariance
        check_full_rank(factors, d, labels)
    return factors


def _build_distance_query(factors: Factorization) -> Query:
    return add_complement_terms(
        ScoreQuery.from_score_function(factors.score_function.hoist_shared_factor()), factors.complement_terms
    )
