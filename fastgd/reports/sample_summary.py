"""Descriptive tables and hypothesis tests. They use the sample covariances, without the model's regularization."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.parameters import GaussianParameters
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.standardization import compute_standardization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model, estimate_gaussian_parameters
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.separability import compute_mean_deviations
from fastgd.reports.hypothesis_tests import compute_box_test, compute_f_test, compute_manova_tests
from fastgd.reports.table import (
    ReportItem,
    Table,
    build_class_columns,
    build_columns,
    build_feature_labels,
    format_names,
)

_BOX_SIGNIFICANCE_LEVEL = 0.001  # the customary level, because the test is very sensitive


@dataclass(eq=False)
class SampleSummary:
    """The moments of the non-empty classes, and the unregularized estimates that the tables share."""

    moments: Moments
    classes: Array
    feature_labels: Array
    ddof: float
    tol: float | None

    @classmethod
    def from_statistics(cls, statistics: ClassStatistics, config: ModelConfig) -> SampleSummary:
        """Return the summary of `statistics`, with the `ddof` and `tol` of `config`."""
        moments = statistics._moments
        labels = build_feature_labels(statistics._names, moments.feature_count)
        return cls(
            moments.drop_empty_classes(), statistics._classes[moments.weight_sums > 0], labels, config.ddof, config.tol
        )

    @property
    def has_frequency_weights(self) -> bool:
        """Whether each class's weight sum equals its sample count, as the tests' null distributions assume."""
        return bool(np.array_equal(self.moments.weight_sums, self.moments.sample_counts))

    @property
    def hypothesis_dof(self) -> int:
        """The between-class degrees of freedom, K - 1."""
        return len(self.classes) - 1

    @property
    def error_dof(self) -> int:
        """The within-class degrees of freedom, n - K."""
        return int(self.pooled_gaussians.degrees_of_freedom)

    @cached_property
    def pooled_gaussians(self) -> GaussianParameters:
        """The `GaussianParameters` of `moments`: the (K, d) class means and the unregularized pooled covariance."""
        return estimate_gaussian_parameters(RegularizedCovariance(pooling=1.0), self.moments)

    @cached_property
    def constant_feature_mask(self) -> Array:
        """The Boolean mask of the features with zero variance, with shape (d,)."""
        return compute_standardization(self.pooled_gaussians, self.tol).constant_mask

    @cached_property
    def lda_model(self) -> GaussianModel | None:
        """The unregularized LDA model, or None if the pooled covariance is singular."""
        config = ModelConfig(RegularizedCovariance(pooling=1.0), ddof=self.ddof, singular="raise", tol=self.tol)
        try:
            model = build_gaussian_model(self.moments, self.classes, config)
        except np.linalg.LinAlgError:
            return None
        return model if model.factors.direction_count else None


def build_group_tables(sample: SampleSummary, priors: Array | None) -> Iterator[ReportItem]:
    """Yield the tables of the class sizes and class means of `sample`. `priors`, if not None, adds a column."""
    weight_sums = sample.moments.weight_sums
    sizes = weight_sums.astype(np.int64) if sample.has_frequency_weights else weight_sums
    columns = build_columns(**{"class": sample.classes}, size=sizes)
    yield Table("groups", "Groups", columns if priors is None else columns | build_columns(prior=priors))
    columns = build_class_columns(build_columns(feature=sample.feature_labels), sample.classes, sample.moments.means)
    yield Table("means", "Group means", columns)


def build_mean_tests(sample: SampleSummary) -> Iterator[ReportItem]:
    """Yield the univariate and multivariate tests of equal class means in `sample`, or notes on omitted tests."""
    if not sample.has_frequency_weights:
        yield "All tests are omitted: their null distributions need integer weights, and sample_weight has fractions."
        return
    between_variances = (compute_mean_deviations(sample.moments) ** 2).sum(axis=0)
    within_variances = sample.pooled_gaussians.covariances.variances[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(sample.constant_feature_mask, np.nan, between_variances / within_variances)
    columns = build_columns(feature=sample.feature_labels, wilks_lambda=1 / (1 + ratios))
    columns |= compute_f_test(ratios, sample.hypothesis_dof, sample.error_dof)
    yield Table("univariate_tests", "Univariate tests of equal means", columns)

    if (model := sample.lda_model) is None:
        yield f"The multivariate tests are omitted: {describe_singularity(sample)}."
        return
    eigenvalues = model.sample_projection.eigenvalues
    columns = compute_manova_tests(eigenvalues, model.factors.direction_count, sample.hypothesis_dof, sample.error_dof)
    if np.isnan(columns["F"]).any():
        yield "The F approximation of the Hotelling-Lawley trace is omitted: it needs more error degrees of freedom."
    caption = "The tests assume Gaussian classes with a common covariance. Roy's F is an upper bound."
    yield Table("multivariate_tests", "Multivariate tests of equal means", columns, caption)


def build_box_test(sample: SampleSummary) -> ReportItem:
    """Return the table of Box's M test of equal class covariances in `sample`, or a note on why it is omitted."""
    if sample.lda_model is None:
        return f"Box's M is omitted: {describe_singularity(sample)}."
    dimension = sample.lda_model.factors.direction_count
    if (small_class_mask := sample.moments.weight_sums <= dimension).any():
        return (
            f"Box's M is omitted: every class needs more samples than the {dimension} features, "
            f"and these classes have too few: {format_names(sample.classes[small_class_mask])}."
        )
    if sample.moments.pooled:  # the training data would have supplied the class covariances
        return "Box's M is omitted: the model stores only the pooled covariance, and X is not its training data."
    class_factors = factorize_covariances(
        estimate_gaussian_parameters(RegularizedCovariance(0), sample.moments, 1), "raise", sample.tol
    )
    pooled_factors = factorize_covariances(
        estimate_gaussian_parameters(RegularizedCovariance(1), sample.moments, 1), "raise", sample.tol
    )
    if (singular_mask := class_factors.ranks < class_factors.direction_count).any():
        names = format_names(sample.classes[singular_mask])
        return f"Box's M is omitted: these classes have a singular covariance: {names}."
    columns = compute_box_test(
        class_factors.log_determinants,
        pooled_factors.log_determinants[0],
        sample.moments.weight_sums - 1,
        class_factors.direction_count,
    )
    return Table("box_m", "Box's M test of equal covariances", columns, _interpret_box_test(columns["p_value"][0]))


def describe_singularity(sample: SampleSummary) -> str:
    """Return a clause that explains why `sample.lda_model` is None."""
    varying_count = np.count_nonzero(~sample.constant_feature_mask)
    if not varying_count:
        return "every feature is constant"
    prefix = "the pooled covariance is singular"
    if sample.error_dof < varying_count:
        return f"{prefix}, with {sample.error_dof} degrees of freedom for {varying_count} features"
    return f"{prefix}, because a linear combination of the features varies only between the classes"


def _interpret_box_test(p_value: float) -> str:
    level = _BOX_SIGNIFICANCE_LEVEL
    if p_value >= level:
        return f"The covariances do not differ significantly (p >= {level}), which favors LDA."
    return (
        f"The covariances differ (p < {level}), which favors QDA over LDA. The test also rejects for heavy tails "
        "and large samples, so compare the leave-one-out errors of the two models."
    )
