"""An unoptimized reference for `predictive=True`, independent of fastgd's code."""

import numpy as np

from tests import reference


def _shrink_covariance(A, shrinkage, target):
    T = np.diag(np.diag(A)) if target == "diagonal" else np.trace(A) / len(A) * np.eye(len(A))
    return (1 - shrinkage) * A + shrinkage * T


def compute_class_poolings(counts, d, pooling):
    """Return the (K,) weights of the pooled covariance."""
    sufficient = min(np.average(counts - 1, weights=counts), max(2 * d - 4, d))
    return 1 - (1 - pooling) * np.minimum((counts - 1) / sufficient, 1)


def compute_prior_variances(X, y, shrinkage, target):
    """Return the (K,) variances of the prior on the class means, relative to the class covariances."""
    counts = np.unique(y, return_counts=True)[1]
    K = len(counts)
    _, means, _, pooled = reference.compute_class_moments(X, y)
    metric = _shrink_covariance(pooled, shrinkage, target)
    between = reference.compute_distances(means, [means.mean(axis=0)], metric)[:, 0] * K / (K - 1)
    within = np.trace(np.linalg.solve(metric, pooled)) * len(y) / (len(y) - K)
    estimates = between / within - 1 / counts
    return np.maximum(estimates, max(estimates.mean(), 1 / counts.max()))


def compute_predictive_parameters(X, y, pooling, shrinkage, target):
    """Return the (K,) priors, and the (K, d) means and (K, d, d) covariances of the predictive distributions."""
    counts = np.unique(y, return_counts=True)[1]
    priors, means, class_covariances, pooled = reference.compute_class_moments(X, y)
    center = means.mean(axis=0)
    prior_variances = compute_prior_variances(X, y, shrinkage, target)
    covariances = []
    for k, weight in enumerate(compute_class_poolings(counts, X.shape[1], pooling)):
        C = _shrink_covariance((1 - weight) * class_covariances[k] + weight * pooled, shrinkage, target)
        noise = pooled if pooling < 1 and shrinkage < 1 else C
        ratio = counts[k] * prior_variances[k]
        means[k] = (center + ratio * means[k]) / (1 + ratio)
        covariances.append(C + prior_variances[k] / (1 + ratio) * noise)
    return priors, means, np.array(covariances)
