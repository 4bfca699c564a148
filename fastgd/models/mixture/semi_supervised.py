"""EM on labeled and unlabeled rows, which starts from a supervised model and is rejected if it appears to do harm."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.progress import track_progress
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.external import ExternalCovariance
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.mixture.label_smoothing import smooth_posteriors
from fastgd.models.mixture.responsibilities import SortedRows
from fastgd.models.mixture.unlabeled import compute_expected_moments
from fastgd.models.selection.training_set import TrainingSet
from fastgd.scoring.outputs import OutputKind
from fastgd.validation.rows import to_rows

_MIN_LABELED_WEIGHT_RATIO = 0.5  # to the unlabeled rows' weight, so that the labels keep their influence on EM
_MAX_GRAPH_ROW_COUNT = 4000  # labeled, and as many unlabeled, since the neighbor search takes quadratic time
_SUPERVISED_LABEL_WEIGHT = 0.15  # of the supervised posteriors in the neighbor graph, relative to a true label
_BALANCING_POWER = 0.8  # 1 would scale each class's total posterior to its prior
_ROWS_PER_FEATURE = 3  # the number of unlabeled rows for which the automatic shrinkage is a half
_MIN_AUTOMATIC_SHRINKAGE = 0.02
_MIN_AGREEMENT = 0.6
_BREAK_EVEN_LABEL_COUNT = 12  # for each class; with more labels, EM does harm on average


class UnlabeledRows(NamedTuple):
    X: Array
    weights: Array


class PartiallyLabeledRows(NamedTuple):
    """Distinct rows with their total weights, in a canonical order."""

    labeled: SortedRows
    unlabeled: UnlabeledRows
    column_ranges: Array  # (d,): the maximum minus the minimum
    input_epsilon: float | Array

    @classmethod
    def from_training_set(cls, training_set: TrainingSet, codes: Array) -> PartiallyLabeledRows:
        """Split `training_set` by `codes` (n,), which holds each row's class index, or -1 for an unlabeled row."""
        table = training_set.data.table
        X = table.read(0, len(table))
        row_indices, weights = training_set.units.merge_entries()
        is_labeled = codes[row_indices] >= 0
        minima, maxima = training_set.units.column_bounds
        return cls(
            SortedRows.from_indices(X, codes, row_indices[is_labeled], weights[is_labeled]),
            UnlabeledRows(np.ascontiguousarray(X[row_indices[~is_labeled]]), weights[~is_labeled]),
            maxima - minima,
            table.input_epsilon,
        )


class SemiSupervisedConfig(NamedTuple):
    """The hyperparameters of EM. A `shrinkage` of None is computed from the numbers of rows and features."""

    pooling: float
    shrinkage: float | None
    iteration_count: int
    is_cautious: bool


class SemiSupervisedResult(NamedTuple):
    """The statistics and the model after `iteration_count` iterations of EM."""

    moments: Moments
    config: ModelConfig
    mean_estimate: CovarianceEstimate  # the mean of the class covariances, which `relative_distance` needs
    model: GaussianModel
    iteration_count: int


class SupervisedBaseline(NamedTuple):
    """The model that is fitted to the labeled rows alone, and its held-out accuracy if there is one."""

    model: GaussianModel
    accuracy: float | None


@limit_blas_threads
def run_semi_supervised_em(
    rows: PartiallyLabeledRows,
    baseline: SupervisedBaseline,
    config: ModelConfig,
    em_config: SemiSupervisedConfig,
    verbose: bool,
) -> SemiSupervisedResult | None:
    """Return the result of EM, or None if `baseline` should be used instead.

    If it is cautious, EM stops before it disagrees with `baseline` on too many unlabeled rows. That bounds the loss
    of accuracy where the clusters are not the classes. The result must also pass `_is_validated`.
    """
    labeled = rows.labeled
    unlabeled = rows.unlabeled
    if not (len(unlabeled.X) and rows.column_ranges.any()):
        return None
    classes = baseline.model.classes
    pooled = em_config.pooling == 1
    config = replace(config, method=ExternalCovariance(is_shared=pooled), priors=baseline.model.priors)
    label_gain = max(1, _MIN_LABELED_WEIGHT_RATIO * unlabeled.weights.sum() / labeled.weights.sum())
    labeled_moments = replace(
        Moments.from_table(to_rows(labeled.X), labeled.codes, label_gain * labeled.weights, len(classes), pooled),
        sample_counts=np.bincount(labeled.codes, labeled.sample_counts),
        input_epsilon=rows.input_epsilon,
    )
    baseline_codes = _predict_codes(baseline.model, unlabeled.X)

    accepted_iterate = None
    unlabeled_moments = _initialize_moments(rows, baseline.model, pooled)
    with track_progress(verbose, em_config.iteration_count, "steps") as advance:
        for iteration in range(1, em_config.iteration_count + 1):
            moments = labeled_moments + unlabeled_moments
            estimate = _estimate_covariances(moments, rows, em_config)
            model = build_gaussian_model(moments, classes, config, estimate)
            if em_config.is_cautious and _compute_agreement(model, baseline_codes, unlabeled) < _MIN_AGREEMENT:
                break
            accepted_iterate = moments, model, iteration
            unlabeled_moments = compute_expected_moments(model.probabilities, unlabeled.X, unlabeled.weights, pooled)
            advance(1)
    if accepted_iterate is None:
        return None
    if em_config.is_cautious and not _is_validated(unlabeled_moments, rows, baseline, config, em_config):
        return None
    moments, model, iteration = accepted_iterate
    mean_estimate = _estimate_covariances(moments, rows, em_config._replace(pooling=1))
    return SemiSupervisedResult(moments, config, mean_estimate, model, iteration)


def complete_labels(model: GaussianModel, training_set: TrainingSet, codes: Array) -> Array:
    """Return the (n,) labels of `codes`, with the prediction of `model` for a row that has the code -1 or no weight."""
    data = training_set.data
    labels = model.classes[codes]
    indices = np.flatnonzero(codes < 0 if data.weights is None else (codes < 0) | (data.weights == 0))
    if indices.size:
        minima, maxima = training_set.units.column_bounds
        rows = data.table.take_rows(indices).read(0, len(indices))
        clipped_rows = np.fmin(np.fmax(rows, minima), maxima)  # a row of zero weight may hold any value, or NaN
        labels[indices] = dispatch.run_internal_query(model.labels, clipped_rows)
    return labels


def _estimate_covariances(
    moments: Moments, rows: PartiallyLabeledRows, em_config: SemiSupervisedConfig
) -> CovarianceEstimate:
    """Return the pooled and shrunk covariances of `moments`.

    The target is spherical in units of the column ranges. Unlike a class's variances, those are not small for a pixel
    or an indicator that is rarely set, and unlike the identity they do not depend on the columns' units.
    """
    squared_ranges = rows.column_ranges**2
    is_varying = squared_ranges > 0
    shrinkage = em_config.shrinkage
    if shrinkage is None:
        prior_row_count = _ROWS_PER_FEATURE * np.count_nonzero(is_varying)
        shrinkage = max(_MIN_AUTOMATIC_SHRINKAGE, prior_row_count / (prior_row_count + len(rows.unlabeled.X)))
    covariances = RegularizedCovariance(em_config.pooling).pool_covariances(moments.drop_empty_classes(), 0)
    scales = (covariances.variances[:, is_varying] / squared_ranges[is_varying]).mean(axis=1, keepdims=True)
    scales[scales == 0] = scales.max() or 1  # for classes without any scatter
    return CovarianceEstimate(covariances.scale_and_load(1 - shrinkage, shrinkage * scales * squared_ranges))


def _is_validated(
    unlabeled_moments: Moments,
    rows: PartiallyLabeledRows,
    baseline: SupervisedBaseline,
    config: ModelConfig,
    em_config: SemiSupervisedConfig,
) -> bool:
    """Return whether a model of `unlabeled_moments` classifies the labeled rows well enough to replace `baseline`.

    With four labels for each class it may be two standard errors less accurate. With many, it must be more accurate.
    """
    if baseline.accuracy is None:
        return True
    weight_sums = unlabeled_moments.weight_sums
    priors = baseline.model.priors * (weight_sums > 0)
    if np.count_nonzero(priors) < 2 or unlabeled_moments.sample_counts.max() <= 1:
        return False
    estimate = _estimate_covariances(unlabeled_moments, rows, em_config)
    config = replace(config, priors=priors / priors.sum())
    model = build_gaussian_model(unlabeled_moments, baseline.model.classes, config, estimate)
    labeled = rows.labeled
    label_count = len(labeled.X)
    # The baseline's accuracy also weights the classes by their priors.
    class_weights = baseline.model.priors / np.bincount(labeled.codes, labeled.weights)
    is_correct = _predict_codes(model, labeled.X) == labeled.codes
    accuracy = np.average(is_correct, weights=labeled.weights * class_weights[labeled.codes])
    smoothed_accuracy = (baseline.accuracy * label_count + 2) / (label_count + 4)  # Agresti and Coull (1998)
    standard_error = np.sqrt(smoothed_accuracy * (1 - smoothed_accuracy) / label_count)
    tolerance = standard_error * (_BREAK_EVEN_LABEL_COUNT * len(priors) / label_count - 1)
    return bool(accuracy >= baseline.accuracy - tolerance)


def _initialize_moments(rows: PartiallyLabeledRows, model: GaussianModel, pooled: bool) -> Moments:
    """Return the class moments of the unlabeled rows, from a sample that `model` and a neighbor graph label."""
    labeled = rows.labeled
    unlabeled = rows.unlabeled
    class_count = len(model.classes)
    labeled_sample = slice(None, None, -(-len(labeled.X) // _MAX_GRAPH_ROW_COUNT))
    sample = slice(None, None, -(-len(unlabeled.X) // _MAX_GRAPH_ROW_COUNT))
    X = np.ascontiguousarray(unlabeled.X[sample])
    weights = unlabeled.weights[sample]
    graph_rows = np.concatenate([X, labeled.X[labeled_sample]], dtype=np.float64)
    graph_rows = (graph_rows - graph_rows[0]) / np.where(rows.column_ranges > 0, rows.column_ranges, 1)
    graph_weights = np.concatenate([weights, labeled.weights[labeled_sample]])
    indicators = labeled.codes[labeled_sample, None] == np.arange(class_count)
    posteriors = np.concatenate(
        [_SUPERVISED_LABEL_WEIGHT * dispatch.run_internal_query(model.probabilities, X), indicators]
    )
    posteriors = smooth_posteriors(graph_rows, graph_weights, posteriors, np.arange(len(graph_rows)) >= len(X))
    # Class mass normalization (Zhu, Ghahramani and Lafferty 2003) keeps one class from absorbing the others.
    class_gains = (model.priors / (graph_weights @ posteriors + np.finfo(float).tiny)) ** _BALANCING_POWER
    codes = (posteriors[: len(X)] * class_gains).argmax(axis=1).astype(np.int32)
    return Moments.from_table(
        to_rows(X), codes, weights * (unlabeled.weights.sum() / weights.sum()), class_count, pooled
    )


def _predict_codes(model: GaussianModel, X: Array) -> Array:
    """Return the index of the most probable class of each row of `X`, regardless of any cost."""
    query = model.deviances.replace_fields(
        output_kind=OutputKind.LABEL, is_relative=True, labels=np.arange(len(model.classes))
    )
    return dispatch.run_internal_query(query, X)


def _compute_agreement(model: GaussianModel, codes: Array, rows: UnlabeledRows) -> float:
    """Return the fraction of `rows` for which `model` predicts `codes`, rescaled so that guessing gives 0."""
    chance = 1 / len(model.classes)
    return (float(np.average(_predict_codes(model, rows.X) == codes, weights=rows.weights)) - chance) / (1 - chance)
