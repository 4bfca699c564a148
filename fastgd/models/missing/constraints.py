"""Exact linear constraints in imputed statistics, such as one-hot columns that sum to 1.

EM approaches a variance of 0 without reaching it. The remainder is removed here, so that the rules for singular
covariances apply as they do to complete data.
"""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import DenseScatter

# In standardized units
_NEGLIGIBLE_VARIANCE = 1e-6
_NEGLIGIBLE_CONFIRMED_VARIANCE = 1e-3  # along a constraint that enough complete rows satisfy
_NEGLIGIBLE_MEAN_VARIANCE = 1e-3  # between the class means; more makes the direction a perfect separator

_CONFIRMING_ROWS_PER_FEATURE = 2
_RANK_TOLERANCE = 1e-11  # relative to the largest eigenvalue of the complete rows' scatter


def restore_constraints(moments: Moments, complete_moments: Moments | None) -> Moments:
    """Return `moments` with negligible variances set to 0 along directions in which `complete_moments` is constant."""
    stack = moments.scatter.to_matrices().copy()
    complete_stack = np.zeros_like(stack) if complete_moments is None else complete_moments.scatter.to_matrices()
    complete_dof = (
        np.zeros(len(stack)) if complete_moments is None else np.maximum(complete_moments.sample_counts - 1, 0)
    )
    if moments.pooled:
        complete_dof = complete_dof.sum(keepdims=True)

    # A constraint that holds in all classes must hold for their means too, or it would separate them.
    directions, scales = _find_null_directions(stack.sum(axis=0), complete_stack.sum(axis=0), complete_dof.sum())
    weight_sum = moments.weight_sums.sum()
    offsets = (moments.means - moments.weight_sums @ moments.means / weight_sum) @ directions * np.sqrt(weight_sum)
    mean_variances, rotation = np.linalg.eigh(offsets.T * moments.weight_sums @ offsets / weight_sum)
    rotation = rotation[:, mean_variances < _NEGLIGIBLE_MEAN_VARIANCE]
    directions = directions @ rotation
    loadings = directions.T * scales**2
    means = moments.means - offsets @ rotation @ loadings / np.sqrt(weight_sum)

    for scatter, complete_scatter, dof in zip(stack, complete_stack, complete_dof, strict=True):
        _remove_directions(scatter, directions, scales)
        _remove_directions(scatter, *_find_null_directions(scatter, complete_scatter, dof))
    return replace(moments, means=means, parts=(DenseScatter(stack),))


def _find_null_directions(scatter: Array, complete_scatter: Array, complete_dof: float) -> tuple[Array, Array]:
    """Return the (d, r) directions that are null in `complete_scatter` and negligible in `scatter`, and (d,) scales.

    The directions are orthonormal after multiplication by the scales.
    """
    scales = np.sqrt(np.maximum(scatter.diagonal(), 0))
    varying = scales.nonzero()[0]
    block = np.ix_(varying, varying)
    scale_products = np.outer(scales[varying], scales[varying])
    values, vectors = np.linalg.eigh(complete_scatter[block] / scale_products)
    candidates = vectors[:, values <= _RANK_TOLERANCE * values.max(initial=0)]
    variances, rotation = np.linalg.eigh(candidates.T @ (scatter[block] / scale_products) @ candidates)
    is_confirmed = complete_dof >= _CONFIRMING_ROWS_PER_FEATURE * len(varying)
    is_null = variances < (_NEGLIGIBLE_CONFIRMED_VARIANCE if is_confirmed else _NEGLIGIBLE_VARIANCE)
    directions = np.zeros((len(scales), is_null.sum()))
    directions[varying] = candidates @ rotation[:, is_null] / scales[varying, None]
    return directions, scales


def _remove_directions(scatter: Array, directions: Array, scales: Array) -> None:
    """Project the variance along `directions` out of `scatter`, in place. Constant columns remain constant."""
    loadings = directions.T * scales**2 * (scatter.diagonal() > 0)
    # Without the constant columns, the loadings are no longer dual to the directions.
    overlaps, rotation = np.linalg.eigh(loadings @ directions)
    is_retained = overlaps > _NEGLIGIBLE_VARIANCE
    loadings = rotation[:, is_retained] / overlaps[is_retained] @ rotation[:, is_retained].T @ loadings
    scatter -= scatter @ directions @ loadings
    scatter -= loadings.T @ (directions.T @ scatter)
