"""P-values of squared distances, from a table of the log survival function of each class's F distribution.

A table is computed by integrating the density in log space. So its relative error is about 1e-11 (1e-5 for float32)
down to the smallest normal number, and a p-value's cost does not depend on the degrees of freedom.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.caching import weak_memoize
from fastgd.kernels.score.power_laws import allocate_power_law_scratch, get_power_law_kernel
from fastgd.kernels.score.tail_probabilities import allocate_tail_scratch, get_tail_kernel
from fastgd.scoring.queries import PValueQuery

CYCLES_PER_P_VALUE = 10
_CHI_SQUARED_DOF = 1e30  # with this denominator, an F distribution equals a scaled chi-squared one in float64
_MANTISSA_BIT_COUNT = 52
_EXPONENT_BIAS = 1023
_EXPONENTS = np.arange(-1000, 1001)  # of the octaves that a table can cover
# A table ends where the log density has decreased to these values: p rounds to 1 on the left, and to 0 on the right.
_MIN_LEFT_LOG_DENSITY = -40
_MIN_RIGHT_LOG_DENSITY = -900


class _TailTable(NamedTuple):
    """Polynomials for the log survival function on consecutive intervals. The last one gives a p-value of 0."""

    first_interval: int
    coefficients: Array  # (intervals, coefficient_count)


class _TailTables(NamedTuple):
    """The arguments of `apply_tail_tables` for one query."""

    scales: Array
    intervals: Array
    coefficients: Array
    position_bit_count: int


def convert_to_p_values(query: PValueQuery, distances: Array) -> None:
    """Overwrite the C-contiguous squared `distances` (n, K) with their p-values under `query`."""
    tables, undefined_classes = _get_tables(query, distances.itemsize)
    # A class without a distribution has the p-value NaN, or 0 if it has no rows and so an infinite distance.
    undefined_values = np.where(np.isinf(distances[:, undefined_classes]), 0, np.nan) if undefined_classes.size else 0
    get_tail_kernel(distances.dtype)(distances, *tables, allocate_tail_scratch(distances.shape[1]))
    distances[:, undefined_classes] = undefined_values


def compute_ratio_p_values(distances: Array, numerator_dof: float, denominator_dof: float, scale: float) -> Array:
    """Return the float64 probabilities that a ratio of two chi-squared variables exceeds `scale` times `distances`."""
    p_values = np.array(distances, np.float64, order="C")
    tables, undefined_classes = _get_single_table(numerator_dof, denominator_dof, scale)
    get_tail_kernel(p_values.dtype)(p_values.reshape(-1, 1), *tables, allocate_tail_scratch(1))
    p_values[np.isnan(distances) | bool(undefined_classes.size)] = np.nan
    return p_values


def interpolate_p_values(distances: Array, quantiles: Array, probabilities: Array) -> Array:
    """Return the float64 p-values of `distances` (..., P), by linear interpolation of logarithms.

    Each row of the positive `quantiles` (P, m) is exceeded with the descending `probabilities` (m,). The result is
    constant below the first quantile, and follows the last segment beyond the last one.
    """
    log_levels = np.log(probabilities)
    widths = np.diff(np.log(quantiles))
    exponents = np.diff(log_levels) / np.where(widths > 0, widths, np.inf)
    segments = quantiles[:, :-1].ravel(), exponents.ravel(), np.tile(log_levels[:-1], len(quantiles))
    values = np.asarray(distances, np.float64).ravel()
    p_values = np.empty(distances.shape)
    get_power_law_kernel()(values, *segments, widths.shape[1], p_values.reshape(-1), *allocate_power_law_scratch())
    return p_values


@functools.lru_cache(16)
def _get_single_table(numerator_dof: float, denominator_dof: float, scale: float) -> tuple[_TailTables, Array]:
    parameters = np.array([[numerator_dof], [denominator_dof], [scale]], np.float64)
    return _build_tables(parameters[0], parameters[1], parameters[2], parameters.itemsize)


@weak_memoize
def _get_tables(query: PValueQuery, coefficient_count: int) -> tuple[_TailTables, Array]:
    """Return the tables of `query`, and the indices of the classes that have no distribution."""
    numerator_dof, denominator_dof, scales = np.broadcast_arrays(
        np.broadcast_to(query.dimensions, query.shape),
        _CHI_SQUARED_DOF if query.denominator_dof is None else query.denominator_dof,
        1 / _CHI_SQUARED_DOF if query.scales is None else query.scales,
    )
    return _build_tables(numerator_dof, denominator_dof, scales, coefficient_count)


def _build_tables(
    numerator_dof: Array, denominator_dof: Array, scales: Array, coefficient_count: int
) -> tuple[_TailTables, Array]:
    """Return the result of `_get_tables` for the (K,) parameters of the classes' distributions."""
    is_defined = (numerator_dof > 0) & (denominator_dof > 0)
    numerator_dof = np.where(is_defined, numerator_dof, 100.0)  # any distribution whose table is short
    denominator_dof = np.where(is_defined, denominator_dof, 100.0)

    # An interval must be narrower than a third of the standard deviation, which decreases with the degrees of freedom.
    interval_bit_count = max(4, math.ceil(math.log2(3 * math.sqrt(numerator_dof.max() / 2))))
    dof_pairs, table_indices = np.unique(numerator_dof + 1j * denominator_dof, return_inverse=True)
    tables = [_build_table(pair.real, pair.imag, interval_bit_count, coefficient_count) for pair in dof_pairs.tolist()]
    first_intervals = np.array([table.first_interval for table in tables])
    sizes = np.array([len(table.coefficients) for table in tables])
    intervals = np.stack([first_intervals, first_intervals + sizes - 1, sizes.cumsum() - sizes - first_intervals], 1)
    return _TailTables(
        scales=scales * denominator_dof / numerator_dof,
        intervals=intervals[table_indices],
        coefficients=np.concatenate([table.coefficients.ravel() for table in tables]),
        position_bit_count=_MANTISSA_BIT_COUNT - interval_bit_count,
    ), np.flatnonzero(~is_defined)


@functools.lru_cache(256)  # repeated fits often have the same class sizes
@limit_blas_threads
def _build_table(
    numerator_dof: float, denominator_dof: float, interval_bit_count: int, coefficient_count: int
) -> _TailTable:
    """Return the table of an F distribution, with 2 ** `interval_bit_count` intervals in each octave."""
    compute_log_density = functools.partial(_compute_log_density, numerator_dof, denominator_dof)
    min_log_densities = np.where(_EXPONENTS < 0, _MIN_LEFT_LOG_DENSITY, _MIN_RIGHT_LOG_DENSITY)
    exponents = _EXPONENTS[compute_log_density(np.ldexp(1.0, _EXPONENTS)) > min_log_densities]
    exponents = np.arange(exponents[0] - 1, exponents[-1] + 1)

    interval_count = 1 << interval_bit_count
    positions = (1 - np.cos(np.linspace(0, np.pi, coefficient_count))) / 2  # Chebyshev points, with both ends
    mantissas = 1 + (np.arange(interval_count)[:, None] + positions[:-1]).ravel() / interval_count
    nodes = np.append(np.ldexp(mantissas, exponents[:, None]), 2.0 ** (exponents[-1] + 1))
    log_densities = compute_log_density(nodes)

    # Each segment between two nodes is integrated relative to its left end, so nothing underflows.
    points, weights = _get_quadrature_rule()
    log_widths = np.log1p(np.diff(nodes) / nodes[:-1])
    ratios = np.exp(compute_log_density(nodes[:-1] * np.exp(points * log_widths)) - log_densities[:-1])
    log_masses = log_densities[:-1] + np.log((weights * ratios).sum(axis=0) * log_widths)
    log_remainder = log_densities[-1] - math.log(denominator_dof / 2)  # a power law, which only heavy tails reach
    log_tails = np.logaddexp.accumulate(np.append(log_masses, log_remainder)[::-1])[::-1]
    log_tails -= log_tails[0]

    values = np.lib.stride_tricks.sliding_window_view(log_tails, coefficient_count)[:: coefficient_count - 1]
    coefficients = np.linalg.solve(np.vander(positions, increasing=True), values.T).T
    first_interval = int(exponents[0] + _EXPONENT_BIAS) << interval_bit_count
    underflow_polynomial = _MIN_RIGHT_LOG_DENSITY * np.eye(1, coefficient_count)
    return _TailTable(first_interval, np.concatenate([coefficients, underflow_polynomial]))


def _compute_log_density(numerator_dof: float, denominator_dof: float, statistics: Array) -> Array:
    """Return the log density of log F at the F `statistics`, minus its maximum, which is at F = 1."""
    total_dof = numerator_dof + denominator_dof
    with np.errstate(over="ignore"):
        return np.asarray(
            numerator_dof / 2 * np.log(statistics)
            - total_dof / 2 * np.log1p(numerator_dof / total_dof * (statistics - 1))
        )


@functools.cache
def _get_quadrature_rule() -> tuple[Array, Array]:
    """Return the Gauss-Legendre points and weights for the unit interval, each of shape (12, 1)."""
    points, weights = np.polynomial.legendre.leggauss(12)
    return (points[:, None] + 1) / 2, weights[:, None] / 2
