"""A k-means step that scores every center without branches, and adds each row to its center individually.

It is faster than the general E step if the rows of a tile have different centers, or if there are few features.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastgd.kernels.compiler.compilation import compile_kernel
from fastgd.kernels.compiler.pipeline import register_helper
from fastgd.kernels.fit.component_sums import SumKind
from fastgd.kernels.fit.distances import compute_distance_pair
from fastgd.kernels.fit.expectation import make_step_argument_types
from fastgd.kernels.fit.packed_components import PackedComponents
from fastgd.kernels.fit.row_tiles import RowTiles
from fastgd.kernels.simd.lanes import (
    get_lane_count,
    load_lanes,
    make_zeros,
    select_less,
    select_min,
    store_lanes,
    sum_lanes,
)


@functools.cache
def get_assignment_kernel(dtype: np.dtype) -> Callable[..., float]:
    return compile_kernel(add_assigned_sums, *make_step_argument_types(dtype))


def add_assigned_sums(
    tiles: RowTiles,
    components: PackedComponents,
    segments: np.ndarray,
    sum_kind: int,
    first_component: int,
    sums: np.ndarray,
    scratch: np.ndarray,
    indices: np.ndarray,
    block_size: int,
) -> float:
    """Like `add_expected_sums`, for Euclidean distances, no margin or offsets, and at most `SumKind.RESIDUALS`."""
    values = tiles.values
    means = components.means
    d = values.shape[1]
    residual_count = 0 if sum_kind == SumKind.WEIGHTS else d
    inertia = 0.0
    for segment in range(len(segments)):
        for tile in range(segments[segment, 0], segments[segment, 1]):
            inertia += _assign_tile(tiles, tile, means, segments[segment, 2], segments[segment, 3])
            for lane in range(get_lane_count(values)):
                k = int(tiles.labels[tile, 0, lane])
                weight = tiles.weights[tile, 0, lane]
                center_sums = sums[k - first_component, 0]
                center_sums[d] += weight
                for j in range(residual_count):
                    center_sums[j] += weight * (values[tile, j, lane] - means[k, j])
    return -0.5 * inertia


@register_helper
def _assign_tile(tiles: RowTiles, tile: int, means: np.ndarray, start: int, stop: int) -> float:
    """Label each row of `tile` with the nearest of `means[start:stop]`, and return the tile's inertia."""
    values = tiles.values
    minimum = make_zeros(values) + math.inf
    labels = make_zeros(values) + start
    for first in range(start, stop, 2):
        second = min(first + 1, stop - 1)
        first_distances, second_distances = compute_distance_pair(values, tile, means, first, second)
        pair_labels = select_less(second_distances, first_distances, second, first)
        pair_minimum = select_min(second_distances, first_distances)
        labels = select_less(pair_minimum, minimum, pair_labels, labels)
        minimum = select_min(pair_minimum, minimum)
    store_lanes(tiles.labels, tile, 0, labels)
    return float(sum_lanes(minimum * load_lanes(tiles.weights, tile, 0)))
