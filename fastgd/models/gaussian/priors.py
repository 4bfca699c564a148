"""Maximum likelihood class proportions of unlabeled rows, by EM (Saerens, Latinne and Decaestecker 2002)."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads

MAX_ITERATIONS = 5000
_TOLERANCE = 1e-8  # on the largest change of a proportion in one iteration


@limit_blas_threads
def estimate_proportions(posteriors: Array, priors: Array, weights: Array) -> tuple[Array, bool]:
    """Return the (K,) class proportions, and whether EM converged, for (n, K) `posteriors` under `priors`.

    `weights` has shape (n,). A class with a prior of 0 keeps the proportion 0.
    """
    likelihoods = posteriors / np.where(priors > 0, priors, np.inf)
    fractions = weights / weights.sum()
    proportions = priors
    for _ in range(MAX_ITERATIONS):
        previous = proportions
        proportions = previous * ((fractions / (likelihoods @ previous)) @ likelihoods)
        if np.abs(proportions - previous).max() < _TOLERANCE:
            return proportions, True
    return proportions, False
