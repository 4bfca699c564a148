"""Direct reference implementations of outlier scores, and of EM for missing values."""

import numpy as np
from scipy import stats

from tests import reference


def compute_distances(X, sample):
    """Return the squared Mahalanobis distances of X, (n,), under the maximum likelihood fit to `sample`."""
    return reference.compute_distances(X, [sample.mean(axis=0)], np.atleast_2d(np.cov(sample.T, bias=True)))[:, 0]


def compute_p_values(X, sample):
    """Return the p-values of Hotelling's test, (n,), with each row of X as a sample of size 1."""
    n, d = sample.shape
    return stats.f.sf(compute_distances(X, sample) * (n - d) / (d * (n + 1)), d, n - d)


def compute_consistency_factor(fraction, d):
    """Return the factor that corrects the covariance of the central `fraction` of a Gaussian in d dimensions."""
    return fraction / stats.chi2.cdf(stats.chi2.ppf(fraction, d), d + 2)


def fit_em(X, y, pooled, iteration_count=200):
    """Return the maximum likelihood means (K, d) and covariances (K, d, d) by EM, one row at a time."""
    classes = np.unique(y)
    d = X.shape[1]
    means = np.zeros((len(classes), d))
    covariances = np.array([np.eye(d)] * len(classes))
    for _ in range(iteration_count):
        imputed = X.copy()
        conditional_covariances = np.zeros_like(covariances)
        for row, k in zip(imputed, y, strict=True):
            if (missing := np.isnan(row)).any():
                observed = ~missing
                S = covariances[k]
                slopes = np.linalg.solve(S[observed][:, observed], S[observed][:, missing]).T
                row[missing] = means[k, missing] + slopes @ (row[observed] - means[k, observed])
                conditional_covariances[k][np.ix_(missing, missing)] += (
                    S[missing][:, missing] - slopes @ S[observed][:, missing]
                )
        _, means, class_covariances, pooled_covariance = reference.compute_class_moments(imputed, y)
        covariances[:] = (
            pooled_covariance + conditional_covariances.sum(axis=0) / len(y)
            if pooled
            else class_covariances + conditional_covariances / np.bincount(y)[:, None, None]
        )
    return means, covariances
