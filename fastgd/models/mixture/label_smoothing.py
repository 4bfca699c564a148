"""Smoothing of class posteriors over a nearest-neighbor graph, which initializes semi-supervised EM."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from fastgd.arrays import Array

_NEIGHBOR_COUNT = 7
_KERNEL_DECAY = 4  # the edge to a row's farthest neighbor has the weight exp(-4)
_NEIGHBOR_FRACTION = 0.9  # of a smoothed posterior; the rest is the row's own
_ITERATION_COUNT = 30


def smooth_posteriors(X: Array, weights: Array, posteriors: Array, is_labeled: Array) -> Array:
    """Return the (n, K) `posteriors` of the distinct rows `X`, each repeatedly averaged with its neighbors'.

    The rows in the mask `is_labeled` keep their posteriors. A neighbor's influence is proportional to its weight.
    """
    n = len(X)
    neighbor_count = min(_NEIGHBOR_COUNT, n - 1)
    distances, neighbors = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute").fit(X).kneighbors()
    relative_distances = distances / np.where(distances[:, -1:] > 0, distances[:, -1:], 1)
    similarities = np.exp(-_KERNEL_DECAY * relative_distances**2)
    graph = sparse.csr_array((similarities.ravel(), neighbors.ravel(), np.arange(n + 1) * neighbor_count), (n, n))
    graph = (graph + graph.T) @ sparse.diags_array(weights)
    fractions = np.where(is_labeled, 0, _NEIGHBOR_FRACTION)
    transitions = sparse.diags_array(fractions / graph.sum(axis=1)) @ graph
    own_terms = (1 - fractions)[:, None] * posteriors
    for _ in range(_ITERATION_COUNT):
        posteriors = own_terms + transitions @ posteriors
    return posteriors
