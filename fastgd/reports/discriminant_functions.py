"""Tables of the canonical discriminant functions and of the classification functions."""

from collections.abc import Iterator

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.factorization.whitening import apply_transposed_whitener, whiten_vectors
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.separability import multiply_by_scatter
from fastgd.reports.hypothesis_tests import compute_bartlett_tests
from fastgd.reports.sample_summary import SampleSummary, describe_singularity
from fastgd.reports.table import Columns, ReportItem, Table, build_class_columns, build_columns
from fastgd.scoring.score_function import expand_columns

_INTERCEPT_LABEL = "(constant)"


def build_canonical_tables(
    sample: SampleSummary, linear_model: GaussianModel | None, is_unregularized: bool
) -> Iterator[ReportItem]:
    """Yield the tables of the canonical functions of `linear_model`, or of unregularized LDA if it is None."""
    if (model := linear_model or sample.lda_model) is None:
        yield f"The discriminant functions are omitted: {describe_singularity(sample)}."
        return
    if linear_model is None:
        yield "The discriminant functions are those of LDA on the same sample. This model does not use them to predict."
    projection = model.sample_projection
    dimension = model.factors.direction_count
    if not (function_count := min(sample.hypothesis_dof, dimension)):
        return
    eigenvalues = projection.eigenvalues[:function_count]
    columns = build_columns(
        function=np.arange(1, function_count + 1),
        eigenvalue=eigenvalues,
        share=projection.variance_ratios[:function_count],
        canonical_correlation=projection.canonical_correlations[:function_count],
    )
    caption = ""
    if linear_model is not None and not (is_unregularized and sample.lda_model):
        yield (
            "Bartlett's tests are omitted: "
            "their null distribution does not hold for a regularized, repaired or singular covariance."
        )
    elif sample.has_frequency_weights:
        columns |= compute_bartlett_tests(eigenvalues, dimension, sample.hypothesis_dof, sample.error_dof)
        caption = "Each row has Bartlett's test that neither this function nor a later one separates the classes."
    yield Table("functions", "Canonical discriminant functions", columns, caption)
    yield from _build_coefficient_tables(sample, model, function_count)


def _build_coefficient_tables(sample: SampleSummary, model: GaussianModel, function_count: int) -> Iterator[Table]:
    """Yield the coefficient and centroid tables of the first `function_count` discriminant functions of `model`."""
    center = model.sample_projection.center
    scalings = model.sample_projection.scalings[:, :function_count]
    labels = np.append(sample.feature_labels, _INTERCEPT_LABEL)
    columns = _build_function_columns("feature", labels, np.vstack([scalings, -center @ scalings]))
    yield Table("raw_coefficients", "Raw coefficients", columns)

    pooled = sample.pooled_gaussians.covariances
    weight_sums = sample.moments.weight_sums
    deviations = np.sqrt(pooled.variances[0] / (1 - sample.ddof * len(weight_sums) / weight_sums.sum()))
    columns = _build_function_columns("feature", sample.feature_labels, scalings * deviations[:, None])
    caption = "The coefficients for features with unit within-class variance."
    yield Table("standardized_coefficients", "Standardized coefficients", columns, caption)

    correlations = compute_structure_coefficients(pooled, scalings)
    correlations[sample.constant_feature_mask] = np.nan
    columns = _build_function_columns("feature", sample.feature_labels, correlations)
    caption = "The within-class correlation of each feature with each function."
    yield Table("structure_coefficients", "Structure coefficients", columns, caption)

    centroids = (model.means[model.nonempty_mask] - center) @ scalings
    yield Table("centroids", "Group centroids", _build_function_columns("class", sample.classes, centroids))


def build_classification_table(sample: SampleSummary, model: GaussianModel) -> Table:
    """Return the table of Fisher's linear classification functions for a `model` with a shared covariance."""
    if model.rank is not None and len(model.classes) > 2:  # defined only up to a function common to all classes
        coefficients = np.column_stack(model.hyperplanes)[model.nonempty_mask]
    else:
        score_function = model.factors.score_function
        whitened_means = whiten_vectors(score_function, model.means[model.nonempty_mask])
        intercepts = -0.5 * (model.prior_deviances[model.nonempty_mask] + (whitened_means**2).sum(axis=1))
        slopes = expand_columns(score_function, apply_transposed_whitener(score_function, whitened_means))
        coefficients = np.column_stack([slopes, intercepts])
    labels = build_columns(feature=np.append(sample.feature_labels, _INTERCEPT_LABEL))
    columns = build_class_columns(labels, sample.classes, coefficients)
    caption = "The class with the largest value is the most probable. Each constant includes the log prior."
    return Table("classification_functions", "Classification functions", columns, caption)


def compute_structure_coefficients(pooled: Covariances, scalings: Array) -> Array:
    """Return the within-class correlation of each feature with each column of `scalings`, with shape (d, m).

    An entry is NaN if the feature or the projection has zero variance.
    """
    products = multiply_by_scatter(pooled.scatter, scalings.T).T
    variances = np.outer(pooled.scatter.compute_diagonals()[0], (scalings * products).sum(axis=0))
    return np.divide(products, np.sqrt(np.where(variances > 0, variances, np.nan)))


def _build_function_columns(key: str, labels: Array, values: Array) -> Columns:
    return build_columns(**{key: labels}, **{f"LD{j + 1}": column for j, column in enumerate(values.T)})
