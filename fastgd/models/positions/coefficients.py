"""The coefficients and activation patterns of a linear model at every position."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.models.positions.group_models import GroupModels
from fastgd.models.positions.position_models import PositionModels


def compute_coefficients(models: PositionModels) -> Array:
    """Return the linear coefficients of `models`, with shape (K, d, *positions), or (1, d, *positions) if K is 2."""
    return _move_positions_last(models, [_compute_hyperplanes(models, batch)[0] for batch in models.group_models])


def compute_intercepts(models: PositionModels) -> Array:
    """Return the intercepts of `models`, with shape (K, *positions), or (1, *positions) if K is 2."""
    return _move_positions_last(models, [_compute_hyperplanes(models, batch)[1] for batch in models.group_models])


@limit_blas_threads
def compute_patterns(models: PositionModels) -> Array:
    """Return the covariance of each feature with each decision value of `models`, shaped like the coefficients."""
    arrays = [_compute_hyperplanes(models, batch)[0] for batch in models.group_models]
    for array, moments in zip(arrays, models.group_moments, strict=True):
        unpadded = array[:, :, : moments.feature_count]
        unpadded[...] = unpadded @ moments.compute_total_scatter() / (moments.weight_sums.sum() - 1)
    return _move_positions_last(models, arrays)


@limit_blas_threads
def _compute_hyperplanes(models: PositionModels, batch: GroupModels) -> tuple[Array, Array]:
    """Return the (P, K, largest d) coefficients and (P, K) intercepts of `batch`, or their differences if K is 2."""
    solution = batch.extract_solution()
    score_function = solution.score_function
    weights = score_function.projection
    offsets = solution.offsets
    if weights is None:  # squared distances, whose quadratic term is the same for all classes
        assert score_function.factors is not None and score_function.factor_biases is not None
        weights = 2 * score_function.factor_biases @ score_function.factors[:, 0]
        offsets = offsets + np.square(score_function.factor_biases).sum(axis=2)
    has_rows = models.weight_sums > 0
    position_count, _, d = weights.shape
    slopes = np.zeros((position_count, len(has_rows), max(moments.feature_count for moments in models.group_moments)))
    slopes[:, has_rows, :d] = -weights / 2
    biases = np.full((position_count, len(has_rows)), -np.inf)
    biases[:, has_rows] = (np.einsum("pkj,pj->pk", weights, score_function.center) - offsets) / 2
    return (np.diff(slopes, axis=1), np.diff(biases, axis=1)) if len(has_rows) == 2 else (slopes, biases)


def _move_positions_last(models: PositionModels, arrays: list[Array]) -> Array:
    result = np.moveaxis(models.concatenate_groups(arrays), 0, -1)
    return result.reshape(*result.shape[:-1], *models.shape)
