"""The slow, obvious version of the ensemble's formulas."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from fastgd.backends.interpolation import expand_basis


def compute_radial_features(projection, B):
    return np.exp(-cdist(B * projection.scales, projection.landmarks, "sqeuclidean"))


def compute_posteriors(ensemble, X):
    """Return the normalized, weighted geometric mean of the members' posteriors, one member at a time."""
    encoded = ensemble.encoder.encode(X).read(0, len(X))
    scores = np.tile(np.log(ensemble.priors) + ensemble.offsets, (len(X), 1))
    for member, weight in zip(ensemble.members, ensemble.weights, strict=True):
        features = expand_basis(member.basis, encoded)
        if member.radial is not None:
            features = compute_radial_features(member.radial, features) @ member.radial.coefficients
        scores += weight / ensemble.temperature * member.estimator.predict_log_proba(features).clip(-15)
    return softmax(scores, axis=1)


def solve_ridge(features, targets, weights, penalty):
    """Return the coefficients of a weighted least-squares fit with no intercept and the quadratic form `penalty`."""
    weighted = features.T * weights
    return np.linalg.solve(weighted @ features + penalty, weighted @ targets)
