"""Construction of a Gaussian model from class moments."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.fitting.covariance.estimator import CovarianceEstimate, CovarianceEstimator
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.covariance.spiked import SpikedCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.standardization import compute_standardization
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.labels import compute_compact_indices

_DEFAULT_CONFIG = ModelConfig()


def check_sample_counts(moments: Moments, config: ModelConfig = _DEFAULT_CONFIG) -> None:
    """Raise ValueError if `moments` has too few samples or classes for a model with `config`."""
    if not np.count_nonzero(moments.weight_sums):
        raise ValueError("Every sample weight is zero, or every row of X is masked, so there are no samples to fit.")
    config.check_class_count(moments)
    if moments.pooled_sample_counts.max() <= 1 and not _has_isotropic_term(config.method):
        raise ValueError(
            "The number of samples must be more than the number of classes. Got 1 sample in every class, so there is "
            "no spread to estimate a covariance from. Check that y contains labels, not identifiers. To classify by "
            "the nearest mean, use LDA or RDA with shrinkage > 0, or QDA with reg_param > 0."
        )


def _has_isotropic_term(estimator: CovarianceEstimator) -> bool:
    """Return whether `estimator` adds a multiple of the identity, and so can fit classes without any scatter."""
    if isinstance(estimator, SpikedCovariance):
        return estimator.residual_variance is not None
    return isinstance(estimator, RegularizedCovariance) and estimator.adds_ridge


def estimate_isotropic_covariance(estimator: CovarianceEstimator, moments: Moments) -> CovarianceEstimate | None:
    """Return a multiple of the identity if each class has one sample and `estimator` allows that, or else None.

    The multiple is the ridge if there is one, and otherwise the mean variance of the samples.
    """
    if not (isinstance(estimator, RegularizedCovariance) and estimator.adds_ridge):
        return None
    if moments.pooled_sample_counts.max() > 1:
        return None
    means = moments.drop_empty_classes().means
    variance = estimator.ridge or float(means.var(axis=0).mean()) or 1.0
    return CovarianceEstimate(
        Covariances.from_variances(np.full((1 if estimator.is_shared else len(means), means.shape[1]), variance))
    )


def estimate_gaussian_parameters(
    estimator: CovarianceEstimator, moments: Moments, ddof: float = 0
) -> GaussianParameters:
    """Return the means and covariances that `estimator` computes from `moments`, which must have no empty class."""
    return GaussianParameters.from_estimate(
        moments, estimator, estimator.estimate_covariances(moments, None, ddof), ddof
    )


def resolve_covariance_estimator(estimator: CovarianceEstimator, moments: Moments) -> CovarianceEstimator:
    """Return `estimator`, with `varying_feature_count` set from `moments` if it is a `SpikedCovariance`.

    With no `residual_variance` and a component for every nonconstant column, it is replaced by QDA's estimator.
    """
    if not isinstance(estimator, SpikedCovariance):
        return estimator
    varying_count = int(
        (
            ~compute_standardization(
                estimate_gaussian_parameters(RegularizedCovariance(pooling=1.0), moments), None
            ).constant_mask
        ).sum()
    )
    if estimator.residual_variance is None and estimator.component_count >= varying_count:
        return RegularizedCovariance()
    return replace(estimator, varying_feature_count=varying_count)


def build_gaussian_model(
    moments: Moments,
    classes: Array,
    config: ModelConfig,
    estimate: CovarianceEstimate | None = None,
    unregularized: bool = False,
) -> GaussianModel:
    """Return the model for `moments`. If `estimate` is None, the covariance estimator of `config` computes it.

    With `unregularized`, only singular covariances are repaired.
    """
    priors = check_priors(config.priors, classes, moments.weight_sums)
    cost_matrix = check_cost(config.cost, classes)
    nonempty = moments.drop_empty_classes()
    estimate = estimate or config.method.estimate_covariances(nonempty, None, config.ddof)
    gaussians = GaussianParameters.from_estimate(nonempty, config.method, estimate, config.ddof)
    factors = factorize_covariances(gaussians, "raise" if unregularized else config.singular, config.tol)
    if config.singular == "raise":
        check_full_rank(factors, factors.direction_count, classes[moments.weight_sums > 0])
    scales = None
    if isinstance(config.method, PredictiveCovariance) and not config.method.has_pooled_term:
        factors, scales = config.method.adjust_factors(factors, nonempty, config.ddof)
    if nonempty is not moments:  # an empty class reuses another class's factors, and is never predicted
        class_indices = compute_compact_indices(moments.weight_sums > 0)
        factors = factors.select_classes(class_indices)
        scales = None if scales is None else scales[class_indices]
    return GaussianModel(
        classes,
        priors,
        cost_matrix,
        factors,
        moments.weight_sums,
        *config.model_arguments,
        variance_scales=scales,
        dropped_weight_sums=moments.dropped_classes[0],
    )


def check_full_rank(factors: Factorization, full_rank: int, labels: Data) -> None:
    """Raise LinAlgError if an entry of `factors.ranks` is below `full_rank`. `labels` names the class in the error."""
    if (singular_mask := factors.ranks < full_rank).any():
        index = int(singular_mask.argmax())
        is_shared = len(singular_mask) != len(labels)
        name = "pooled covariance matrix" if is_shared else f"covariance matrix of class {labels[index]}"
        raise np.linalg.LinAlgError(
            f"The {name} is not full rank: its rank is {factors.ranks[index]} of {full_rank}. "
            'Use singular="floor", shrinkage, more samples or fewer features.'
        )
