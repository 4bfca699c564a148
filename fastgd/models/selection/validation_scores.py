"""Validation scores: held-out distances are converted to calibrated posteriors, accuracy and log loss."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastgd.arrays import Array
from fastgd.models.classifier import compute_regret_matrix
from fastgd.scoring.student import apply_student_transform

DEFAULT_DFS = (2.0, 5.0, 12.0, 30.0, 80.0, 300.0, math.inf)
DEFAULT_TEMPERATURES = tuple(round(2 ** (step / 6), 3) for step in range(-12, 91))
_MAX_LOSS = 36.0  # -log(eps), where scikit-learn's log loss is clipped too


class HeldOutPredictions(Protocol):
    """The output of a candidate model for rows that it was not fitted to."""

    def compute_deviances(self, df: float) -> Array:
        """Return the (n, K) deviances under Student's t distribution with `df` degrees of freedom."""


class DevianceTerms(NamedTuple):
    """The terms of each held-out row's deviances, for one Gaussian per class."""

    distances: Array  # (n, K)
    offsets: Array  # (n, K) log determinants and prior terms; infinite for a class that the model lacks
    dimensions: Array  # (n,)

    @classmethod
    def from_parts(cls, parts: Sequence[DevianceTerms]) -> DevianceTerms:
        """Concatenate the rows of `parts`."""
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_deviances(self, df: float) -> Array:
        """Return the (n, K) deviances under Student's t distribution with `df` degrees of freedom."""
        if df == math.inf:
            return self.offsets + self.distances
        power = df + self.dimensions[:, None]
        return np.asarray(apply_student_transform(self.distances, df, power, self.offsets, np.log1p))


class ValidationResult(NamedTuple):
    """The `df` and `temperature` that minimize a candidate's log loss, and its scores with them."""

    df: float
    temperature: float
    accuracies: Array  # (splits,)
    losses: Array  # (splits,)
    row_losses: Array  # (n,)


@dataclass
class ValidationScorer:
    """Scores successive candidates on the same rows. Each calibration is warm-started from the previous one."""

    codes: Array  # (n,)
    weights: Array  # (n,), which sum to one in each split
    split_indices: Array  # (n,), of the split that holds out each row
    sample_count: float
    cost_matrix: Array | None
    dfs: Sequence[float]  # ascending
    temperatures: Sequence[float]  # ascending

    def __post_init__(self) -> None:
        self._df_index = len(self.dfs) - 1
        self._log_temperatures = np.log(self.temperatures)
        self._log_temperature_ratio = -1.0  # of the latest temperature to the margin of its deviances

    def score_predictions(self, predictions: HeldOutPredictions) -> ValidationResult:
        """Calibrate `df` and `temperature` for `predictions`, and return the resulting scores."""

        @functools.cache
        def calibrate_temperature(i: int) -> tuple[float, float, _LogLoss]:
            deviances = predictions.compute_deviances(self.dfs[i])
            log_loss = _LogLoss(deviances, self.codes, self.weights, self.sample_count)
            objective = functools.cache(lambda j: log_loss.compute_smoothed_mean(self.temperatures[j]))
            start = int(np.abs(self._log_temperatures - (log_loss.log_margin + self._log_temperature_ratio)).argmin())
            best_index = find_local_minimum(objective, start, len(self.temperatures))
            self._log_temperature_ratio = self._log_temperatures[best_index] - log_loss.log_margin
            return objective(best_index), self.temperatures[best_index], log_loss

        self._df_index = find_local_minimum(lambda i: calibrate_temperature(i)[0], self._df_index, len(self.dfs))
        _, temperature, log_loss = calibrate_temperature(self._df_index)
        if self.cost_matrix is None:
            row_accuracies = log_loss.excess_deviances.argmin(axis=0) == self.codes
        else:
            regrets = compute_regret_matrix(self.cost_matrix)
            predicted = (regrets.T @ log_loss.compute_odds(temperature)).argmin(axis=0)
            row_accuracies = 1 - regrets[self.codes, predicted]
        row_losses = np.minimum(log_loss.compute_row_losses(temperature), _MAX_LOSS)
        accuracies = np.bincount(self.split_indices, self.weights * row_accuracies)
        losses = np.bincount(self.split_indices, self.weights * row_losses)
        return ValidationResult(self.dfs[self._df_index], temperature, accuracies, losses, row_losses)


class _LogLoss:
    """The log loss of fixed (n, K) deviances, as a function of the temperature."""

    def __init__(self, deviances: Array, codes: Array, weights: Array, sample_count: float) -> None:
        true_class = codes, np.arange(len(codes))
        excess = np.ascontiguousarray(deviances.T)
        excess -= excess.min(axis=0)
        self.excess_deviances = excess  # (K, n), over each row's minimum
        self._true_excess = excess[true_class]
        self._clipped_excess = excess.clip(0, 1e30, out=np.empty(excess.shape, np.float32))
        excess[true_class] = np.inf
        competitor_excess = excess.min(axis=0)
        excess[true_class] = self._true_excess

        # Without errors the optimal temperature would be 0, so the labels are smoothed as in Platt scaling.
        is_finite = np.isfinite(self._true_excess + competitor_excess)
        smoothing = 0 if self._true_excess[is_finite].any() else 1 / (sample_count + 2)
        smoothed_excess = (1 - smoothing) * self._true_excess[is_finite] + smoothing * competitor_excess[is_finite]
        self._weights = weights * is_finite
        self._mean_excess = self._weights[is_finite] @ smoothed_excess
        margins = (self._true_excess + competitor_excess)[is_finite]
        self.log_margin = np.log(margins + 1e-3).sum() / max(len(margins), 1)  # the scale of the deviances

    def compute_odds(self, temperature: float) -> Array:
        """Return the (K, n) posteriors at `temperature`, each divided by the maximum over the classes."""
        scaled = self._clipped_excess * np.float32(-0.5 / temperature)
        return np.exp(np.maximum(scaled, -80, out=scaled), out=scaled)  # subnormal results are slow

    def compute_row_losses(self, temperature: float) -> Array:
        """Return the (n,) negative log posteriors of the true classes at `temperature`."""
        return 0.5 * self._true_excess / temperature + np.log(self.compute_odds(temperature).sum(axis=0))

    def compute_smoothed_mean(self, temperature: float) -> float:
        """Return the weighted mean log loss at `temperature`, with label smoothing if no row is misclassified."""
        log_normalizers = np.log(self.compute_odds(temperature).sum(axis=0))
        return 0.5 * self._mean_excess / temperature + (self._weights * log_normalizers).sum()


def reweight_classes(weights: Array, codes: Array, priors: Array) -> Array:
    """Return the (n,) `weights`, scaled so that the rows with `codes == k` sum to `priors[k]`."""
    return np.asarray(weights * priors[codes] / np.bincount(codes, weights)[codes])


def find_nearest_index(values: Sequence[float], target: float) -> int:
    """Return the index of the element of `values` that is nearest to `target` on a logarithmic scale."""
    return int(np.abs(np.log(np.divide(values, target))).argmin())


def find_local_minimum(objective: Callable[[int], Any], start: int, count: int) -> int:
    """Return the index of a local minimum of `objective` in `range(count)`, searching from `start`.

    The step size doubles after an improvement, and otherwise halves.
    """
    best_index = start
    step = 1
    while step:
        next_index = min(best_index, max(best_index - step, 0), min(best_index + step, count - 1), key=objective)
        step = step // 2 if next_index == best_index else step * 2
        best_index = next_index
    return best_index
