"""The slow, obvious EM for a Gaussian mixture with weights and missing values: one row and component at a time."""

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


def expand_covariances(covariances, covariance_type, component_count, d):
    """Return `covariances`, in the shape of `covariances_`, as (K, d, d) matrices."""
    if covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (component_count, d, d))
    return np.eye(d) * np.reshape(covariances, (component_count, 1, -1))


def compute_log_scores(X, weights, means, matrices):
    """Return the (n, K) log joint densities of each component and the observed values of each row."""
    scores = np.tile(np.log(weights), (len(X), 1))
    for row, row_scores in zip(X, scores, strict=True):
        if (observed := ~np.isnan(row)).any():
            for k, (mean, matrix) in enumerate(zip(means, matrices, strict=True)):
                row_scores[k] += multivariate_normal.logpdf(
                    row[observed], mean[observed], matrix[observed][:, observed]
                )
    return scores


def run_em_step(X, row_weights, weights, means, matrices, covariance_type, reg_covar):
    """Return the mean log likelihood of the parameters, and the next weights, means and (K, d, d) covariances."""
    scores = compute_log_scores(X, weights, means, matrices)
    responsibilities = softmax(scores, axis=1) * row_weights[:, None]
    totals = responsibilities.sum(axis=0)
    identity = np.eye(X.shape[1])
    next_means = np.zeros_like(means)
    next_matrices = np.zeros(np.shape(matrices))
    for k, (mean, matrix) in enumerate(zip(means, matrices, strict=True)):
        for row, fraction in zip(X, responsibilities[:, k] / totals[k], strict=True):
            observed = ~np.isnan(row)
            gain = matrix[:, observed] @ np.linalg.inv(matrix[observed][:, observed])
            expected_row = mean + gain @ (row - mean)[observed]
            next_means[k] += fraction * expected_row
            next_matrices[k] += fraction * (np.outer(expected_row, expected_row) + matrix - gain @ matrix[observed])
        next_matrices[k] -= np.outer(next_means[k], next_means[k])
    if covariance_type == "tied":
        next_matrices[:] = np.average(next_matrices, axis=0, weights=totals)
    elif covariance_type == "diag":
        next_matrices *= identity
    elif covariance_type == "spherical":
        next_matrices = identity * np.trace(next_matrices, axis1=1, axis2=2)[:, None, None] / len(identity)
    log_likelihood = np.average(logsumexp(scores, axis=1), weights=row_weights)
    return log_likelihood, totals / totals.sum(), next_means, next_matrices + reg_covar * identity
