"""The fitted state of a classifier that keeps only some of its classes."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.covariance.spiked import SpikedCovariance
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.validation.class_subsets import select_cost, select_priors
from fastgd.validation.decision_parameters import check_cost, check_priors
from fastgd.validation.labels import compute_compact_indices


def select_config(config: ModelConfig, classes: Array, class_indices: Array) -> ModelConfig:
    """Return `config` for the classes `classes[class_indices]`, of which there must be at least two."""
    if len(class_indices) < 2:
        raise ValueError(f"classes must contain at least 2 distinct labels. Got {classes[class_indices].tolist()}.")
    return replace(
        config,
        priors=select_priors(config.priors, classes, class_indices),
        cost=select_cost(config.cost, classes, class_indices),
        components=config.components and min(config.components, len(class_indices) - 1),
    )


def select_state(state: FittedState, classes: Array, class_indices: Array) -> FittedState:
    """Return `state`, whose labels are `classes`, with only the classes at the ascending `class_indices`.

    The model is rebuilt if each class has its own scatter. Otherwise it keeps its factors.
    """
    config = select_config(state.config, classes, class_indices)
    statistics = state.statistics and state.statistics._take_classes(class_indices)
    if statistics is not None:
        config.check_class_count(statistics._moments)
    if config.pairwise:
        state.check_has_statistics("with_classes")
    selected = FittedState(
        statistics,
        config,
        state.n_jobs,
        has_warned=state.has_warned,
        support=state.support,
        inference_metadata=state.inference_metadata,
    )
    is_rebuilt = statistics is not None and (config.pairwise or not statistics.pooled)
    if is_rebuilt and state.support is None and isinstance(config.method, RegularizedCovariance | SpikedCovariance):
        return selected
    model: GaussianModel = state.model
    if state.estimate is not None:
        nonempty_indices = class_indices[model.nonempty_mask[class_indices]]
        estimate_indices = compute_compact_indices(model.nonempty_mask)[nonempty_indices]
        selected.estimate = _select_estimate(state.estimate, estimate_indices)
    if not is_rebuilt:
        selected.cached_model = _select_model(model, config, class_indices)
    return selected


def _select_estimate(estimate: CovarianceEstimate, indices: Array) -> CovarianceEstimate:
    return estimate._replace(
        covariances=estimate.covariances.select_classes(indices),
        means=None if estimate.means is None else estimate.means[indices],
        shrinkages=None if estimate.shrinkages is None else estimate.shrinkages[indices],
    )


def _select_model(model: GaussianModel, config: ModelConfig, class_indices: Array) -> GaussianModel:
    classes = model.classes[class_indices]
    weight_sums = None if model.weight_sums is None else model.weight_sums[class_indices]
    dropped_weight_sums = model.dropped_weight_sums
    if model.weight_sums is not None and len(model.factors.ranks) == 1:
        other_sums = np.delete(model.weight_sums, class_indices)
        dropped_weight_sums = np.append(dropped_weight_sums, other_sums[other_sums > 0])
    return replace(
        model,
        classes=classes,
        priors=check_priors(config.priors, classes, np.ones(len(classes)) if weight_sums is None else weight_sums),
        cost_matrix=check_cost(config.cost, classes),
        factors=model.factors.select_classes(class_indices),
        weight_sums=weight_sums,
        dropped_weight_sums=dropped_weight_sums,
        variance_scales=None if model.variance_scales is None else model.variance_scales[class_indices],
    )
