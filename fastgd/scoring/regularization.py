"""Regularization formulas that NumPy code calls on scalars or arrays, and the kernels on SIMD vectors."""

import math
from collections.abc import Callable
from typing import Any


def compute_repair_weights(
    strength: Any, ridge: Any, max_pooled_weight: float, trace_factor: float
) -> tuple[Any, Any, Any]:
    """Return (w, loading, gain) of the repaired covariance `gain * ((1 - w) * S + w * P + loading * I)`.

    S is the covariance and P the pooled one, both standardized. `strength` lies in [0, 1]. The gain preserves the
    trace of P if `trace_factor` is its dimension divided by its trace, and is 1 if `trace_factor` is 0.
    """
    loading = strength * ridge
    return strength * max_pooled_weight, loading, 1.0 / (loading * trace_factor + 1.0)


def compute_ledoit_wolf_shrinkage(
    squared_norm: Any,
    target_squared_norm: Any,
    fourth_moment: Any,
    sample_count: float,
    where_less: Callable[[Any, Any, Any, Any], Any],
) -> Any:
    """Return the shrinkage intensity of Ledoit and Wolf (2004), in [0, 1].

    `squared_norm` is the squared Frobenius norm of a scatter matrix, and `target_squared_norm` that of the multiple of
    the identity with the same trace. `fourth_moment` is the sum of the residuals' norms to the fourth power.
    `where_less` is `select_if_less` or the kernels' vector version.
    """
    target_distance = squared_norm - target_squared_norm
    # A scatter matrix that equals the target up to rounding is not shrunk.
    divisor = where_less(squared_norm * 1e-12, target_distance, target_distance, math.inf)
    shrinkage = (fourth_moment - squared_norm / sample_count) / divisor
    return where_less(0.0, shrinkage, where_less(shrinkage, 1.0, shrinkage, 1.0), 0.0)


def select_if_less(left: float, right: float, if_less: float, otherwise: float) -> float:
    """Return `if_less` if `left < right`, and else `otherwise`."""
    return if_less if left < right else otherwise
