"""Class statistics of the inliers of the reweighted minimum covariance determinant estimator."""

from dataclasses import replace

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import CovarianceEstimate, apply_ridge
from fastgd.fitting.covariance.external import ExternalCovariance
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts
from fastgd.models.gaussian.robust import apply_consistency_factor, find_robust_support
from fastgd.validation.masks import expand_row_flags


def compute_robust_statistics(
    data: TrainingData, config: ModelConfig
) -> tuple[ClassStatistics, CovarianceEstimate | None, Array]:
    """Return the consistency-corrected statistics of the inliers of `data`, a covariance estimate and the inlier mask.

    The estimate is None if it follows from the statistics. The mask has the shape of the training labels.
    """
    inlier_mask = find_robust_support(data)
    method = config.method
    data = data._replace(weights=inlier_mask.astype(float) if data.weights is None else inlier_mask * data.weights)
    inlier_moments = ClassStatistics._from_training_data(data, method.is_shared)._moments
    check_sample_counts(inlier_moments, config)
    moments, consistency_factor = apply_consistency_factor(inlier_moments)
    estimate = None
    if isinstance(
        method, LedoitWolf | ExternalCovariance
    ):  # these read the rows, so their result lacks the consistency factor
        estimate = replace(method, ridge=0.0).estimate_covariances(inlier_moments, data, config.ddof)
        covariances = apply_ridge(estimate.covariances.scale_and_load(consistency_factor), method.ridge)
        estimate = estimate._replace(covariances=covariances)
    return (
        ClassStatistics._from_parts(moments, data.classes, data.names),
        estimate,
        expand_row_flags(data.table, inlier_mask),
    )
