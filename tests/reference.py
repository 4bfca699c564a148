"""Unoptimized reference implementations of the formulas, independent of fastgd's code."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_t


def compute_class_moments(X, y, ddof=0):
    """Return the (K,) priors, (K, d) means, (K, d, d) class covariances and (d, d) pooled covariance."""
    class_rows = [np.asarray(X, np.float64)[y == label] for label in np.unique(y)]
    counts = np.array([len(rows) for rows in class_rows])
    residuals = [rows - rows.mean(axis=0) for rows in class_rows]
    scatter = np.array([residual.T @ residual for residual in residuals])
    class_covariances = scatter / np.maximum(counts - ddof, 1)[:, None, None]
    pooled = scatter.sum(axis=0) / (counts.sum() - ddof * len(class_rows))
    return counts / counts.sum(), np.array([rows.mean(axis=0) for rows in class_rows]), class_covariances, pooled


def compute_distances(X, means, covariances):
    """Return the (n, K) squared Mahalanobis distances."""
    covariances = np.broadcast_to(covariances, (len(means), X.shape[1], X.shape[1]))
    columns = []
    for mean, covariance in zip(means, covariances, strict=True):
        difference = np.asarray(X, np.float64) - mean
        columns.append((difference * np.linalg.solve(covariance, difference.T).T).sum(axis=1))
    return np.column_stack(columns)


def compute_log_joint(X, priors, means, covariances, df=np.inf):
    """Return log(prior * density), with shape (n, K)."""
    if df < np.inf:
        distributions = [multivariate_t(mean, shape, df) for mean, shape in zip(means, covariances, strict=True)]
        return np.log(priors) + np.column_stack([distribution.logpdf(X) for distribution in distributions])
    log_determinants = np.linalg.slogdet(2 * np.pi * np.asarray(covariances))[1]
    return np.log(priors) - 0.5 * (compute_distances(X, means, covariances) + log_determinants)


def compute_softmax(log_scores):
    """Return the softmax of each row of `log_scores`."""
    return np.exp(log_scores - logsumexp(log_scores, axis=1, keepdims=True))


def compute_posteriors(X, y, queries, pooling=0.0, shrinkage=0.0, target="identity", ddof=0, priors=None):
    """Return the (n, K) posteriors of `queries` under Friedman's regularized discriminant, without any repair."""
    frequencies, means, class_covariances, pooled = compute_class_moments(X, y, ddof)
    covariances = []
    for A in (1 - pooling) * class_covariances + pooling * pooled:
        T = np.diag(np.diag(A)) if target == "diagonal" else np.trace(A) / len(A) * np.eye(len(A))
        covariances.append((1 - shrinkage) * A + shrinkage * T)
    return compute_softmax(compute_log_joint(queries, frequencies if priors is None else priors, means, covariances))


def _compute_sample_deficit(degrees_of_freedom, d):
    return 1.0 if degrees_of_freedom < d else max(0, 2 * d - 4 - degrees_of_freedom) / max(d - 3, 1)


def compute_repaired_covariances(X, y, pooling=0.0):
    """Return the covariances after the default repair. X must have no constant, redundant or separating column."""
    _, _, class_covariances, P = compute_class_moments(X, y)
    scales = np.sqrt(np.diag(P))
    counts = np.unique(y, return_counts=True)[1]
    d = X.shape[1]
    class_covariances = class_covariances / np.outer(scales, scales)
    P = P / np.outer(scales, scales)
    spectrum = np.linalg.eigvalsh(P)
    ridge = min(0.3, np.median(spectrum[spectrum > 1e-10]))
    if pooling:
        diagonal_loading = _compute_sample_deficit(len(X) - len(counts), d) * ridge
        repaired = ((1 - pooling) * class_covariances + pooling * P + diagonal_loading * np.eye(d)) / (
            1 + diagonal_loading
        )
    else:
        regularization_weights = _compute_sample_deficit(counts.min() - 1, d) * np.clip(2 - counts / (8 * d), 0, 1)
        repaired = [
            (1 - a / 4) * S + a * (P / 4 + ridge * np.eye(d)) + (1 - a) * _compute_floor_term(S, P)
            for S, a in zip(class_covariances, regularization_weights, strict=True)
        ]
    return np.array(repaired) * np.outer(scales, scales)


def _compute_floor_term(S, P):
    values, vectors = np.linalg.eigh(S)
    null_mask = values < 1e-10
    variances = np.diag(S)
    if not null_mask.any():
        return 0
    vectors[:, null_mask] = (
        vectors[:, null_mask] @ np.linalg.eigh(vectors[:, null_mask].T @ P @ vectors[:, null_mask])[1]
    )
    floor = 0.3 * min(1, 3 * np.median(variances[variances > 1e-20])) if S.any() else 0.3
    pooled_floors = floor * np.diag(vectors.T @ P @ vectors)
    column_floors = values + np.maximum(floor - variances, 0) @ vectors**2
    floors = np.where(null_mask, pooled_floors, np.minimum(pooled_floors, column_floors))
    return vectors @ np.diag(np.maximum(floors - values, 0)) @ vectors.T


def compute_repaired_posteriors(X, y, queries, pooling=0.0):
    priors, means, _, _ = compute_class_moments(X, y)
    return compute_softmax(compute_log_joint(queries, priors, means, compute_repaired_covariances(X, y, pooling)))


def compute_pseudo_inverse_scores(X, y, queries, ddof=0):
    """Return the (n, K) log scores of `queries` under pseudo-inverses and pseudo-determinants."""
    priors, means, class_covariances, _ = compute_class_moments(X, y, ddof)
    columns = []
    for prior, mean, covariance in zip(priors, means, class_covariances, strict=True):
        values = np.linalg.eigvalsh(covariance)
        difference = queries - mean
        squared_distances = (difference @ np.linalg.pinv(covariance, rtol=1e-11) * difference).sum(axis=1)
        columns.append(np.log(prior) - 0.5 * (squared_distances + np.log(values[values > 1e-11 * values[-1]]).sum()))
    return np.column_stack(columns)


def run_em_step(X, y, weights, means, covariances, options):
    """Return each class's mixing weights and means, and all component covariances, after one EM iteration."""
    _, _, class_covariances, pooled = compute_class_moments(X, y)
    scales = np.sqrt(
        np.diag(pooled) if options["target"] == "diagonal" else np.full(len(pooled), np.diag(pooled).mean())
    )
    responsibilities = [
        compute_softmax(compute_log_joint(X[y == k], weights[k], means[k], covariances[k]))
        for k in range(len(class_covariances))
    ]
    means = [matrix.T @ X[y == k] / matrix.sum(axis=0)[:, None] for k, matrix in enumerate(responsibilities)]
    component_classes = np.repeat(range(len(class_covariances)), list(map(len, means)))
    counts = np.concatenate([matrix.sum(axis=0) for matrix in responsibilities])
    estimates = np.array(
        [
            np.cov(X[y == k].T, aweights=column, bias=True)
            for k in range(len(class_covariances))
            for column in responsibilities[k].T
        ]
    )
    if options["covariance"] == "full":
        estimates = (1 - options["pooling"]) * estimates + options["pooling"] * class_covariances[component_classes]
    elif options["covariance"] == "shared":
        estimates[:] = np.average(estimates, axis=0, weights=counts)
    else:
        values, vectors = (
            part[..., -options["rank"] :] for part in np.linalg.eigh(estimates / np.outer(scales, scales))
        )
        estimates = vectors * values[:, None] @ vectors.mT * np.outer(scales, scales)
    return (
        [matrix.mean(axis=0) for matrix in responsibilities],
        means,
        estimates + options["shrinkage"] * np.diag(scales**2),
    )
