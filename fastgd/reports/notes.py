"""Notes on the features that a fit dropped, the covariances that it repaired, and differences from other software."""

from collections.abc import Iterator

import numpy as np

from fastgd.fitting.factorization.whitening import whiten_vectors
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.models.mixture.model import MixtureModel
from fastgd.reports.sample_summary import SampleSummary
from fastgd.reports.table import format_names

_MIN_LOADING = 1e-4  # of a standardized feature in a constraint; a smaller one may be rounding error


def describe_features(sample: SampleSummary) -> Iterator[str]:
    """Yield notes that name the constant and the linearly dependent features of `sample`."""
    labels = sample.feature_labels
    if sample.constant_feature_mask.any():
        yield f"These features are constant, and were dropped: {format_names(labels[sample.constant_feature_mask])}."
    if sample.lda_model is not None and (constraints := sample.lda_model.factors.constraint_term) is not None:
        loadings = np.linalg.norm(whiten_vectors(constraints, np.diag(sample.lda_model.factors.scales)), axis=1)
        yield (
            "These features are linearly dependent, so the multivariate tests, and any model without shrinkage, "
            f"use only the subspace in which they vary: {format_names(labels[loadings > _MIN_LOADING])}."
        )


def describe_model(model: GaussianModel | PairwiseModel, sample: SampleSummary) -> Iterator[str]:
    """Yield notes on the repaired covariances of `model`, and on assumptions of the tables that `model` violates."""
    if isinstance(model, PairwiseModel):
        if model.repaired.any():
            pairs = model.classes[np.column_stack(np.triu_indices(len(model.classes), 1))[model.repaired]]
            names = format_names(f"{first} with {second}" for first, second in pairs)
            yield f"The scatter of these class pairs was singular or had too few samples, and was repaired: {names}."
        return
    if isinstance(model, MixtureModel):
        yield "The model's classes are mixtures, whereas the tests assume one Gaussian per class."
        return
    if not model.nonempty_mask.all():
        yield f"These classes have no samples yet: {format_names(model.classes[~model.nonempty_mask])}."
    yield from _describe_repairs(model)
    class_fractions = sample.moments.weight_sums / sample.moments.weight_sums.sum()
    if model.is_shared and not np.allclose(model.priors[model.nonempty_mask], class_fractions):
        yield "The discriminant functions weight the classes by their sizes, whereas LDA's transform uses the priors."


def _describe_repairs(model: GaussianModel) -> Iterator[str]:
    factors = model.factors
    singular_mask = factors.ranks < factors.direction_count
    for class_mask, outcome in (
        (singular_mask & factors.repaired, "singular, and was repaired"),
        (singular_mask & ~factors.repaired, "singular, and its pseudo-inverse is used"),
        (factors.repaired_full_rank_mask, "repaired, because there are too few samples per feature"),
    ):
        if model.is_shared and class_mask.any():
            yield f"The pooled covariance was {outcome}."
        elif (class_mask & model.nonempty_mask).any():
            names = format_names(model.classes[class_mask & model.nonempty_mask])
            yield f"The covariance of each of these classes was {outcome}: {names}."


def describe_ddof(sample: SampleSummary) -> Iterator[str]:
    """Yield a note if `sample.ddof` is not 1, which gives the unbiased covariance that other software uses."""
    if sample.ddof != 1:
        yield (
            f"With ddof={sample.ddof:g}, the raw coefficients, centroids and classification functions differ slightly "
            "from the conventional ones, which ddof=1 gives. The tests do not depend on ddof."
        )
