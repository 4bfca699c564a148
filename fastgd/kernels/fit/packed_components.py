"""A mixture's components in the layout of the E step, and the lower bounds that exclude most of them from a tile."""

import functools
import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.score.panels import Panels, make_panels_type
from fastgd.kernels.simd.lanes import get_lane_count, load_lanes, make_zeros, multiply_add, select_less


class DistanceKind(IntEnum):
    """The squared distance from a row x to component k."""

    EUCLIDEAN = 0  # |x - means_k|^2
    SPHERICAL = 1  # scales_k0^2 |x - means_k|^2
    SCALED = 2  # |scales_k * (x - means_k)|^2
    WHITENED = 3  # |factors_k @ (x - means_k)|^2
    PROJECTED = 4  # |factors @ x - scales_k|^2, where `scales` holds the projected means


class PackedComponents(NamedTuple):
    """The components of a mixture. A deviance is the squared distance of `distance_kind` plus one of `offsets`."""

    distance_kind: int
    means: np.ndarray  # (K, d), about which the sums are taken
    scales: np.ndarray
    factors: Panels
    offsets: np.ndarray
    margin: float  # a deviance this far above the minimum has no responsibility; 0 gives hard assignments
    # Tiles with one component per lane: d means, d inverse standard deviations and the offset. Empty for no bounds.
    marginals: np.ndarray


def make_components_type(dtype: np.dtype) -> Any:
    vector, matrix, tiles = (make_output_type(dtype, ndim) for ndim in (1, 2, 3))
    fields = [types.int64, matrix, matrix, make_panels_type(dtype), vector, types.float64, tiles]
    return types.NamedTuple(fields, PackedComponents)


@functools.cache
def get_component_packing_kernel(dtype: np.dtype) -> Callable[..., float]:
    inputs = [make_input_type(np.float64, ndim, "A") for ndim in (2, 1, 1, 2, 1)]
    return compile_kernel(pack_components, *inputs, make_components_type(dtype))


def pack_components(
    means: np.ndarray,
    weights: np.ndarray,
    log_determinants: np.ndarray,
    variances: np.ndarray,
    center: np.ndarray,
    components: PackedComponents,
) -> float:
    """Fill `components`, except for its factors and projected means. Return the constant omitted from its offsets.

    An axis of length 1 in `log_determinants` (K,) or `variances` (K, d) is broadcast.
    """
    count, d = means.shape
    marginals = components.marginals
    lane_count = get_lane_count(marginals)
    is_scaled = components.distance_kind in (DistanceKind.SPHERICAL, DistanceKind.SCALED)
    heaviest = 0
    for k in range(count):
        if weights[k] > weights[heaviest]:
            heaviest = k
    constant = log_determinants[min(heaviest, log_determinants.size - 1)] - 2 * math.log(weights[heaviest])
    for k in range(count):
        offset = log_determinants[min(k, log_determinants.size - 1)] - 2 * math.log(max(weights[k], 1e-300)) - constant
        components.offsets[k] = offset
        for j in range(d):
            components.means[k, j] = means[k, j] - center[j]
        scale = 1.0
        for j in range(d if is_scaled or marginals.size else 0):
            if j < variances.shape[1]:
                scale = 1 / math.sqrt(variances[min(k, len(variances) - 1), j])
            if is_scaled:
                components.scales[k, j] = scale
            if marginals.size:
                marginals[k // lane_count, j, k % lane_count] = components.means[k, j]
                marginals[k // lane_count, d + j, k % lane_count] = scale
        if marginals.size:
            marginals[k // lane_count, 2 * d, k % lane_count] = offset
    return float(constant)


@register_helper
def compute_lower_bounds(marginals: np.ndarray, group: int, box: np.ndarray, is_diagonal: bool) -> Any:
    """Return a lower bound on the deviance of each component in `marginals[group]`, for all points of `box`.

    `box` (d, 2) has the minimum and maximum of each feature. A squared Mahalanobis distance is at least that of any one
    feature, and is their sum if the covariance `is_diagonal`.
    """
    d = len(box)
    bounds = make_zeros(marginals)
    for j in range(d):
        means = load_lanes(marginals, group, j)
        nearest = select_less(means, box[j, 0], box[j, 0], means)
        gaps = (select_less(box[j, 1], nearest, box[j, 1], nearest) - means) * load_lanes(marginals, group, d + j)
        if is_diagonal:
            bounds = multiply_add(gaps, gaps, bounds)
        else:
            bounds = select_less(bounds, gaps * gaps, gaps * gaps, bounds)
    return bounds + load_lanes(marginals, group, 2 * d)
