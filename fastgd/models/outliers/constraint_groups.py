"""Selection of the column groups whose linear constraints are enforced, when inliers violate other constraints.

A group is a set of columns that linear dependencies connect, such as the one-hot columns of one variable.
"""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.models.outliers.held_out_distances import MAX_VIOLATION_FRACTION, HeldOutEntries
from fastgd.scoring.score_function import ScoreFunction

_MIN_COUPLING = 1e-5  # a smaller entry of the projector onto the constraints is rounding error
_MIN_RETAINED_VARIANCE = 1e-6  # a fold that leaves less of some direction's variance makes the covariance singular


@limit_blas_threads
def select_stable_columns(
    term: ScoreFunction,
    scales: Array,
    X: Array,
    entries: HeldOutEntries,
    contamination: float,
    previous_columns: Array | None = None,
) -> Array:
    """Return the columns of the groups in `term` whose constraints no held-out row violates.

    `term` holds constraints that all the sample's rows X satisfy, and `scales` are the (d,) standard deviations.
    `previous_columns` are those that were selected for the rows before the sample.
    """
    from scipy.sparse.csgraph import connected_components

    projector = _compute_projector(term, scales)
    group_indices = connected_components(np.abs(projector) > _MIN_COUPLING)[1]
    folds = [held_out for _, held_out in entries.iterate_folds()]

    is_stable = np.isin(term.columns, [] if previous_columns is None else previous_columns)
    is_stable_indicator = np.zeros_like(is_stable)
    single_violation_count = 0
    for group_index in np.flatnonzero(np.bincount(group_indices) > 1):
        mask = group_indices == group_index
        if is_stable[mask].all():
            continue
        columns = term.columns[mask]
        values = X[np.ix_(entries.units.row_indices, columns)] / scales[columns]
        rank = len(columns) - round(projector.diagonal()[mask].sum())
        singular_count = _count_singular_folds(values, rank, folds)
        is_indicator = ((values == values.min(axis=0)) | (values == values.max(axis=0))).all()
        is_stable[mask] = not singular_count and not is_indicator
        is_stable_indicator[mask] = not singular_count and is_indicator
        single_violation_count += is_indicator and singular_count == 1

    # A one-hot group with one violation would look stable without that row. So the number of such groups estimates
    # how often a new row has an unseen category in a group that looks stable (Good-Turing).
    if single_violation_count <= MAX_VIOLATION_FRACTION * contamination * len(entries.weights):
        is_stable |= is_stable_indicator
    return np.asarray(term.columns[is_stable])


@limit_blas_threads
def restrict_term(term: ScoreFunction, scales: Array, columns: Array) -> ScoreFunction | None:
    """Return `term` restricted to the constraints that involve only `columns`, or None if there are none."""
    assert term.factors is not None
    mask = np.isin(term.columns, columns)
    columns = term.columns[mask]
    eigenvalues, vectors = np.linalg.eigh(_compute_projector(term, scales)[np.ix_(mask, mask)])
    constraints = vectors[:, eigenvalues > 1 - _MIN_COUPLING].T
    if not len(constraints):
        return None
    inverse_deviation = np.linalg.norm(term.factors[0] * scales[term.columns]) / term.factors.shape[1] ** 0.5
    factors = np.ascontiguousarray(inverse_deviation * constraints[None] / scales[columns])
    return replace(term, columns=columns, feature_range=term.feature_range[mask], factors=factors)


def _compute_projector(term: ScoreFunction, scales: Array) -> Array:
    """Return the orthogonal projector onto the constraints of `term`, in standardized units."""
    assert term.factors is not None
    basis = np.linalg.qr((term.factors[0] * scales[term.columns]).T)[0]
    return np.asarray(basis @ basis.T)


def _count_singular_folds(values: Array, rank: int, folds: list[Array]) -> int:
    """Return the number of `folds` whose removal reduces the rank of the centered `values` below `rank`."""
    vectors = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)[0][:, :rank]
    basis = np.column_stack([vectors, np.full(len(values), len(values) ** -0.5)])
    return sum(bool(1 - np.linalg.norm(basis[fold], 2) ** 2 < _MIN_RETAINED_VARIANCE) for fold in folds)
