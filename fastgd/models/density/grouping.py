"""Detection of rows that occur in small, tight groups, such as repeated measurements of one subject."""

import numpy as np

from fastgd.arrays import Array
from fastgd.models.density.model import build_density_model, compute_total_variances
from fastgd.models.gaussian.sampling import draw_samples
from fastgd.models.mixture.parameters import MixtureParameters

MIN_ROWS_PER_COMPONENT = 50  # on average, in a mixture that is too coarse to reproduce the groups

_MAX_GROUP_SIZE = 10  # larger groups are clusters
_MIN_GROUP_COUNT = 30  # and so are fewer groups
_NEIGHBOR_COUNT = 2 * _MAX_GROUP_SIZE
_PROBE_ROW_COUNT = 200
_RADIUS_QUANTILE = 0.1
_DETECTION_MARGIN = 0.8  # independent rows of real data are also somewhat closer than draws from their mixture


def estimate_group_size(X: Array, parameters: MixtureParameters, rng: np.random.Generator) -> int:
    """Return the typical number of distinct rows in a group of `X`, or 1 if the rows seem independent.

    A neighbor is in a row's group if it is closer than the nearest neighbor of most draws from `parameters`, which
    were fitted to `X` with at least `MIN_ROWS_PER_COMPONENT` rows for each component.
    """
    X = np.unique(X, axis=0)
    if len(X) < 2 * _MIN_GROUP_COUNT:
        return 1
    draws, _ = draw_samples(build_density_model(parameters), len(X), int(rng.integers(2**31)))
    scales = np.sqrt(compute_total_variances(parameters))
    radius = np.quantile(_compute_relative_distances(draws / scales, rng)[:, 0], _RADIUS_QUANTILE)
    distances = np.median(_compute_relative_distances(X / scales, rng), axis=0)
    group_size = 1 + int((distances < radius).sum())
    is_grouped = distances[0] < _DETECTION_MARGIN * radius
    return group_size if is_grouped and group_size <= min(_MAX_GROUP_SIZE, len(X) / _MIN_GROUP_COUNT) else 1


def _compute_relative_distances(X: Array, rng: np.random.Generator) -> Array:
    """Return the sorted distances from random rows of `X` to their nearest neighbors, divided by the last of them.

    The division removes the local density, which differs between heavy-tailed rows and the draws.
    """
    from scipy.spatial.distance import cdist

    distances = cdist(X[rng.permutation(len(X))[:_PROBE_ROW_COUNT]], X)
    distances.partition(_NEIGHBOR_COUNT, axis=1)
    nearest = np.sort(distances[:, : _NEIGHBOR_COUNT + 1], axis=1)[:, 1:]  # without the row itself
    return np.divide(nearest, nearest[:, -1:], out=np.ones_like(nearest), where=nearest[:, -1:] > 0)
