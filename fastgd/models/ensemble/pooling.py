"""The weights of a log-linear pool, fitted to the members' held-out posteriors."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from fastgd.arrays import Array

# Precisions of Gaussian priors, in nats. They decide the result only if few rows are held out.
_WEIGHT_PRECISION = 20.0  # around equal weights
_INTERCEPT_PRECISION = 20.0  # around zero
_MIN_WEIGHT_FRACTION = 0.1  # a member with less is not worth its prediction time
_LOSS_TOLERANCE = 0.01  # nor is one whose removal raises the loss by less than this fraction
_MIN_ELIMINATION_ROW_COUNT = 1000  # fewer rows cannot resolve that tolerance


class Pool(NamedTuple):
    """A class's log score is `coefficients` @ (log posteriors of `member_indices`) + `offsets` + its log prior."""

    member_indices: list[int]
    coefficients: Array
    offsets: Array  # (K,)
    row_losses: Array  # (n,), of the held-out rows


def fit_pool(log_probabilities: Array, codes: Array, weights: Array, class_frequencies: Array) -> Pool:
    """Return the pool with the lowest penalized log loss, after removing the members that add little, the last first.

    Parameters
    ----------
    log_probabilities : array of shape (M, n, K)
        Each member's held-out log posteriors, with `class_frequencies` as the priors.
    codes : array of shape (n,)
        The true classes.
    weights : array of shape (n,)
        Row weights with a mean of about 1.
    class_frequencies : array of shape (K,)
    """
    log_frequencies = np.log(class_frequencies)
    log_likelihoods = (log_probabilities - log_frequencies).mT.copy()

    def fit_members(member_indices: list[int]) -> Pool:
        while member_indices:
            coefficients, intercepts, row_losses = _minimize_log_loss(
                log_likelihoods[member_indices], log_frequencies, codes, weights
            )
            if coefficients.min() > _MIN_WEIGHT_FRACTION * coefficients.sum():
                return Pool(member_indices, coefficients, intercepts - coefficients.sum() * log_frequencies, row_losses)
            member_indices = np.delete(member_indices, coefficients.argmin()).tolist()
        return Pool([], np.empty(0), np.zeros_like(log_frequencies), -log_frequencies[codes])

    full_pool = pool = fit_members(list(range(len(log_probabilities))))
    if len(codes) >= _MIN_ELIMINATION_ROW_COUNT:
        for member_index in full_pool.member_indices[::-1]:
            if member_index in pool.member_indices and len(pool.member_indices) > 1:
                smaller_pool = fit_members([index for index in pool.member_indices if index != member_index])
                pool = smaller_pool if _is_equivalent(smaller_pool, full_pool, weights) else pool
    return pool


def _is_equivalent(pool: Pool, reference: Pool, weights: Array) -> bool:
    """Return whether the loss of `pool` exceeds that of `reference` by under the tolerance, with one standard error."""
    fractions = weights / weights.sum()
    differences = pool.row_losses - reference.row_losses
    mean = fractions @ differences
    standard_error = np.sqrt(fractions**2 @ (differences - mean) ** 2)
    return bool(mean + standard_error < _LOSS_TOLERANCE * (fractions @ reference.row_losses))


def _minimize_log_loss(
    log_likelihoods: Array, log_priors: Array, codes: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return (M,) non-negative coefficients, (K,) intercepts and (n,) row losses for (M, K, n) `log_likelihoods`."""
    member_count, class_count, row_count = log_likelihoods.shape
    true_class = codes, np.arange(row_count)
    prior_means = np.repeat([1 / member_count, 0], [member_count, class_count])
    precisions = np.repeat([_WEIGHT_PRECISION, _INTERCEPT_PRECISION], [member_count, class_count])

    def compute_posteriors_and_losses(parameters: Array) -> tuple[Array, Array]:
        scores = np.tensordot(parameters[:member_count], log_likelihoods, 1)
        scores += (parameters[member_count:] + log_priors)[:, None]
        scores -= scores.max(axis=0)
        odds = np.exp(scores)
        normalizers = odds.sum(axis=0)
        return odds / normalizers, np.log(normalizers) - scores[true_class]

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        posteriors, row_losses = compute_posteriors_and_losses(parameters)
        residuals = posteriors * weights
        residuals[true_class] -= weights
        deviations = parameters - prior_means
        loss = weights @ row_losses + precisions @ deviations**2 / 2
        gradient = np.append(np.tensordot(log_likelihoods, residuals, 2), residuals.sum(axis=1))
        return loss, gradient + precisions * deviations

    bounds = [(0, None)] * member_count + [(None, None)] * class_count
    result = minimize(compute_loss_and_gradient, prior_means, jac=True, bounds=bounds, method="L-BFGS-B")
    return result.x[:member_count], result.x[member_count:], compute_posteriors_and_losses(result.x)[1]
