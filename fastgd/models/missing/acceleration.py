"""Anderson acceleration of a fixed-point iteration, such as EM."""

from collections import deque
from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array

_HISTORY_LENGTH = 10
_MAX_RESIDUAL_GROWTH = 2.0  # over the previous iteration; an extrapolation that exceeds it is discarded
_MAX_EXTRAPOLATION = 1.0  # Euclidean distance from the unaccelerated update


def find_fixed_point(
    update: Callable[[Array], Array], start: Array, tolerance: float, max_iterations: int
) -> tuple[Array, float]:
    """Iterate `update` from `start`, and return the final vector and the largest absolute change in the last iteration.

    Iteration stops when that change is below `tolerance`, or after `max_iterations`. `update` must accept any vector,
    and be roughly linear over Euclidean distances of 1.
    """
    output_differences: deque[Array] = deque(maxlen=_HISTORY_LENGTH)
    residual_differences: deque[Array] = deque(maxlen=_HISTORY_LENGTH)
    output = update(start)
    residual = output - start
    for _ in range(max_iterations):
        if np.abs(residual).max() < tolerance:
            break
        state = output
        if residual_differences:
            state = output + _compute_anderson_step(
                residual, np.array(residual_differences), np.array(output_differences)
            )
        next_output = update(state)
        next_residual = next_output - state
        if residual_differences and np.linalg.norm(next_residual) > _MAX_RESIDUAL_GROWTH * np.linalg.norm(residual):
            output_differences.clear()
            residual_differences.clear()
            continue
        if norm := np.linalg.norm(next_residual - residual):
            output_differences.append((next_output - output) / norm)
            residual_differences.append((next_residual - residual) / norm)
        output = next_output
        residual = next_residual
    return output, float(np.abs(residual).max())


def _compute_anderson_step(residual: Array, residual_differences: Array, output_differences: Array) -> Array:
    """Return the Anderson step that minimizes the linearized `residual`, with norm at most `_MAX_EXTRAPOLATION`."""
    gram = residual_differences @ residual_differences.T + 1e-10 * np.eye(len(residual_differences))
    step = -np.linalg.solve(gram, residual_differences @ residual) @ output_differences
    if step @ residual < 0:  # it leads to a fixed point that repels the unaccelerated iteration
        return np.zeros_like(step)
    return np.asarray(step / max(1.0, float(np.linalg.norm(step)) / _MAX_EXTRAPOLATION))
