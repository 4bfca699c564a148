"""Generators of data with outliers or missing values."""

import numpy as np


def generate_contaminated_rows(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Return correlated Gaussian rows (n, d), and the mask of the 20% shifted by 5 sqrt(d) standard deviations."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((n, d))
    outlier_mask = rng.permutation(n) < n // 5
    direction = rng.standard_normal(d)
    rows[outlier_mask] += 5 * d**0.5 * direction / np.linalg.norm(direction)
    return rows @ rng.standard_normal((d, d)), outlier_mask


def remove_values(X: np.ndarray, fraction: float, seed: int = 0) -> np.ndarray:
    """Return a copy of `X` in which each value is NaN with probability `fraction`."""
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)
