"""Support for models saved by 0.2.0 or earlier, which drop one column per linear constraint instead of projecting.

A model that is derived from a loaded one must drop the same columns, or their distances would not match.
"""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import build_gaussian_model
from fastgd.models.gaussian.model import GaussianModel


def zero_dropped_columns(moments: Moments, factors: Factorization) -> Moments:
    """Return `moments` with zero mean and scatter in the columns that `factors` drops, so that a fit drops them too."""
    dropped_columns = _get_dropped_columns(factors)
    if not dropped_columns.size:
        return moments
    mask = np.ones(moments.feature_count)
    mask[dropped_columns] = 0
    scatter = moments.scatter.project_onto(np.diag(mask))
    return replace(
        moments, means=moments.means * mask, mean_compensation=moments.mean_compensation * mask, parts=(scatter,)
    )


def build_unregularized_model(model: GaussianModel, moments: Moments, config: ModelConfig) -> GaussianModel:
    """Return a model of `moments` on the same columns as `model`, repairing only singular covariances."""
    result = build_gaussian_model(
        zero_dropped_columns(moments, model.factors), model.classes, config, unregularized=True
    )
    if _get_dropped_columns(model.factors).size:
        result.factors.complement_terms = model.factors.complement_terms
    return result


def _get_dropped_columns(factors: Factorization) -> Array:
    constrained_columns = (
        factors.score_function.columns if factors.constraint_term is None else factors.constraint_term.columns
    )
    return np.setdiff1d(constrained_columns, factors.score_function.columns)
