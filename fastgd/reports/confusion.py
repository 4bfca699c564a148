"""Confusion tables, from a model's predictions and from leave-one-out cross-validation."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import to_host
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.leave_one_out import leave_one_out
from fastgd.estimators.regularized import RegularizedDiscriminantAnalysis
from fastgd.estimators.regularized_cv import RegularizedDiscriminantAnalysisCV
from fastgd.estimators.state import RepairWarning
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.classifier import compute_regret_matrix
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.selection.splits import find_holdout_units
from fastgd.reports.table import ReportItem, Table, build_class_columns, build_columns
from fastgd.validation.labels import check_weights, encode_labels, find_class_indices

_MAX_DUPLICATE_FRACTION = 0.1  # of the rows; a few equal measurements, as in iris, hardly bias leave-one-out
_OMISSION_PREFIX = "The leave-one-out table is omitted"


class GroundTruth(NamedTuple):
    """The true labels, as (n,) indices `codes` into `classes`, and the (n,) sample `weights` or None."""

    classes: Array
    codes: Array
    weights: Array | None

    @classmethod
    def from_labels(cls, classes: Array, y: Data, sample_weight: Data, row_count: int) -> GroundTruth:
        """Validate `y` and `sample_weight`, and encode `y` against `classes`."""
        weights = check_weights(to_host(sample_weight), row_count)
        return cls(classes, encode_known_labels(classes, to_host(y), row_count, weights), weights)


def encode_known_labels(classes: Array, y: Data, row_count: int, weights: Array | None = None) -> Array:
    """Return the index in `classes` of each label of `y`, with shape (n,). Rows of weight zero may have any label."""
    labels, codes = encode_labels(y, row_count)
    index_by_label = {label: k for k, label in enumerate(classes.tolist())}
    class_indices = np.array([index_by_label.get(label, -1) for label in labels.tolist()])
    if (unknown_mask := (class_indices < 0) & (np.bincount(codes, weights) > 0)).any():
        raise ValueError(f"y contains labels that are not in estimator.classes_: {labels[unknown_mask]}.")
    return np.maximum(class_indices, 0)[codes]


def build_prediction_table(predicted_labels: Array, truth: GroundTruth, is_training: bool) -> Table:
    """Return the confusion table of `predicted_labels` against `truth`, titled "resubstitution" if `is_training`."""
    predicted_codes = find_class_indices(truth.classes, predicted_labels)
    if is_training:
        return _build_confusion_table("resubstitution", "by resubstitution", truth, predicted_codes)
    return _build_confusion_table("given_rows", "of the given samples", truth, predicted_codes)


def build_leave_one_out_table(
    estimator: Discriminant, X: Data, truth: GroundTruth, max_refits: int | None
) -> Iterator[ReportItem]:
    """Yield the leave-one-out confusion table for the training data `X`, or a note on why it is omitted."""
    if not isinstance(estimator, GaussianDiscriminant):
        yield f"{_OMISSION_PREFIX}: {type(estimator).__name__} has no closed form for it. Use cross_val_predict."
        return
    model: GaussianModel = estimator._fitted_state.model
    if truth.weights is not None or not model.nonempty_mask.all():
        yield f"{_OMISSION_PREFIX}: it needs sample_weight=None, and samples of every class."
        return
    if isinstance(estimator, RegularizedDiscriminantAnalysisCV):
        yield "The hyperparameters were selected on all samples, so the leave-one-out table is optimistically biased."
        estimator = RegularizedDiscriminantAnalysis(
            **estimator.best_params_, priors=model.priors, ddof=estimator.ddof, n_jobs=estimator.n_jobs
        )
    y = truth.classes[truth.codes]
    try:
        with warnings.catch_warnings(action="ignore", category=RepairWarning):  # the notes describe the repairs
            posteriors = leave_one_out(estimator, X, y, max_refits=max_refits)
    except (TypeError, ValueError) as error:
        yield f"{_OMISSION_PREFIX}. {error}"
        return
    data = TrainingData.from_inputs(X, y, None)
    duplicate_count = len(y) - find_holdout_units(data.table, data.codes).unit_count
    if duplicate_count > _MAX_DUPLICATE_FRACTION * len(y):
        yield (
            f"{_OMISSION_PREFIX}: {duplicate_count} of {len(y)} rows are duplicates of others, which would stay in "
            "the training set. Pass X and y without the resampling."
        )
        return
    risks = -posteriors if model.cost_matrix is None else posteriors @ compute_regret_matrix(model.cost_matrix)
    yield _build_confusion_table("leave_one_out", "by leave-one-out", truth, risks.argmin(axis=1))


def _build_confusion_table(name: str, title: str, truth: GroundTruth, predicted_codes: Array) -> Table:
    class_count = len(truth.classes)
    flat_indices = predicted_codes * class_count + truth.codes
    matrix = np.bincount(flat_indices, truth.weights, class_count**2).reshape(class_count, class_count)
    weight_sums = matrix.sum(axis=0)
    recalls = matrix.diagonal() / np.where(weight_sums > 0, weight_sums, np.nan)
    labels = build_columns(**{"class": truth.classes})
    columns = build_class_columns(labels, truth.classes, matrix, build_columns(recall=recalls))
    correct_weight = matrix.trace()
    total_weight = weight_sums.sum()
    caption = (
        "Rows are true classes and columns are predicted classes. "
        f"{correct_weight:.12g} of {total_weight:.12g} are correct ({correct_weight / total_weight:.1%})."
    )
    return Table(f"confusion_{name}", f"Classification {title}", columns, caption)
