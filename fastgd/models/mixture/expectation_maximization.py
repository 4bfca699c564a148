"""The EM iteration, for any E step and M step."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastgd.models.mixture.parameters import ComponentMoments, MixtureParameters

_APPROXIMATION_ERROR = 2e-5  # of the mean log likelihood


class EMConfig(NamedTuple):
    """The initialization and the stopping criteria of EM for the mixtures of a classifier."""

    max_iterations: int  # the maximum number of iterations
    tol: float  # EM stops once less than this fraction of the weight moves between components
    min_rows_per_component: int  # the minimum number of distinct rows per initial component
    seed: int


class EMResult(NamedTuple):
    """The last parameters of an EM run, with the moments that they were estimated from."""

    parameters: MixtureParameters
    moments: ComponentMoments | None  # None if there was no iteration
    lower_bounds: list[float]  # the mean log likelihood in each E step
    converged: bool


def run_em(
    e_step: Callable[[MixtureParameters], ComponentMoments],
    m_step: Callable[[ComponentMoments], MixtureParameters],
    parameters: MixtureParameters,
    max_iterations: int,
    tol: float,
    lower_bound: float = -math.inf,
    report: Callable[[int, float], object] | None = None,
    approximate_e_step: Callable[[MixtureParameters], ComponentMoments | None] | None = None,
) -> EMResult:
    """Alternate `e_step` and `m_step` from `parameters`, until the mean log likelihood changes by less than `tol`.

    The first change is relative to `lower_bound`. `report(iteration, change)` is called after each iteration.
    `approximate_e_step` is used until it returns None, except in the last iteration and for changes that it cannot
    resolve.
    """
    min_approximate_change = tol + _APPROXIMATION_ERROR if tol else 0.0
    moments = None
    lower_bounds: list[float] = []
    for iteration in range(1, max_iterations + 1):
        moments = approximate_e_step(parameters) if approximate_e_step and iteration < max_iterations else None
        if moments is None or abs(moments.mean_log_likelihood - lower_bound) < min_approximate_change:
            approximate_e_step = None
            moments = e_step(parameters)
        parameters = m_step(moments)
        lower_bounds.append(moments.mean_log_likelihood)
        change = lower_bounds[-1] - lower_bound
        lower_bound = lower_bounds[-1]
        if report:
            report(iteration, change)
        if abs(change) < tol:
            return EMResult(parameters, moments, lower_bounds, True)
    return EMResult(parameters, moments, lower_bounds, False)
