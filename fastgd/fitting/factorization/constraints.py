"""Exact linear constraints among the columns, and coordinates on the subspace that satisfies them.

A row is projected orthogonally, in standardized units, onto the span of the training rows, which does not depend on
the column order. Lengths within the span weight each column by its leverage, so that m copies of a column count as
one in the ridge of a repair.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.linear_algebra import InverseCholesky
from fastgd.fitting.factorization.constants import COARSE_ROUNDING
from fastgd.fitting.factorization.inversion import compute_lower_triangular_factor


def find_constraints(pooled: InverseCholesky, mean_deviations: Array) -> tuple[Array, int]:
    """Return the (q, d) linear functions that are constant on the data, and the number of perfect separators.

    A constraint is a null direction of both the `pooled` covariance and the (K, d) `mean_deviations`. A perfect
    separator is a null direction of the pooled covariance only.
    """
    _, whiteners, pivots, pivot_tolerances = pooled
    null_mask = pivots[0] == 0
    directions = whiteners[0, null_mask]
    tolerances = pivot_tolerances[0, null_mask]
    if not null_mask.any():
        return directions, 0

    # A direction is known only to within its tolerance, and distant means amplify that error. So the offsets of the
    # means along it are reduced by the part that a perturbation within the tolerance could explain.
    whitener = whiteners[0, ~null_mask]
    left, singular_values, right = np.linalg.svd(mean_deviations @ whitener.T, full_matrices=False)
    offsets = directions @ mean_deviations.T
    offsets -= (offsets @ left * (1 - 1 / np.hypot(1, singular_values))) @ left.T

    # A direction with a remaining offset is a separator. It is retained, and eliminated from the later directions.
    constraint_mask = np.ones(len(directions), bool)
    start = 0
    while (separator_mask := (offsets[start:] ** 2).sum(axis=1) > tolerances[start:]).any():
        j = start + int(separator_mask.argmax())
        constraint_mask[j] = False
        start = j + 1
        coefficients = offsets[start:] @ offsets[j] / (offsets[j] @ offsets[j])
        offsets[start:] -= np.outer(coefficients, offsets[j])
        directions[start:] -= np.outer(coefficients, directions[j])
        tolerances[start:] += coefficients**2 * tolerances[j]

    constraints = directions[constraint_mask]
    gains = singular_values / (1 + singular_values**2)
    constraints -= (constraints @ mean_deviations.T @ left * gains) @ right @ whitener
    return constraints, int((~constraint_mask).sum())


@dataclass(eq=False)
class Span:
    """The r-dimensional span of d columns under q = d - r constraints, in standardized units."""

    basis: Array  # (r, d), the last r rows of a lower triangular matrix
    constraints: Array  # (q, d), orthonormal
    leverages: Array  # (d,), the diagonal of the projector: 1 for an unconstrained column, 1 / m for each of m copies
    scales: Array  # (d,), which standardize the columns

    @property
    def log_volume(self) -> float:
        """The term to add to a log determinant in the span's coordinates, to convert it to the input units."""
        return 2 * float(self.leverages @ np.log(self.scales))

    @cached_property
    def loadings(self) -> Array:
        """An (r, d) matrix with orthonormal rows: the loading of each span coordinate on each column."""
        inverse = np.linalg.inv(np.concatenate([self.constraints, self.basis]))
        return inverse.T[len(self.constraints) :] * np.sqrt(self.leverages)


def compute_span(constraints: Array, scales: Array, tolerance: Array) -> Span:
    """Return the span under (q, d) `constraints`: independent functions of the unscaled columns that are constant.

    `tolerance` is the standardized variance of each column's rounding error. A coarsely rounded column absorbs more of
    a constraint's residual, so that the projection does not spread its error over the precise columns.
    """
    standardized = constraints * scales
    coarseness = np.sqrt(np.maximum(tolerance / COARSE_ROUNDING, 1))
    basis = np.linalg.qr((standardized * coarseness).T, mode="complete")[0].T[len(constraints) :]
    leverages = np.maximum(np.einsum("ij,ij->j", basis, basis), np.finfo(float).eps)
    weighted = basis * (coarseness * np.sqrt(leverages))
    metric_root = np.linalg.cholesky(weighted @ weighted.T, upper=True)
    null_basis = np.linalg.qr(standardized.T)[0].T
    return Span(compute_lower_triangular_factor(metric_root @ basis / coarseness), null_basis, leverages, scales)
