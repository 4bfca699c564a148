"""The shape of a calibrated distribution beyond the largest held-out distance."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.models.gaussian.null_distributions import NullDistribution
from fastgd.models.outliers.calibration import Calibration

_SIGNIFICANCE_LEVEL = 0.05


def apply_gaussian_tail(
    calibration: Calibration, distribution: NullDistribution, contamination: float, weights: Array
) -> Calibration:
    """Return `calibration` with the tail shape of `distribution`, unless the held-out distances reject that shape.

    Hill's exponent is the mean of k = sqrt(n) log spacings, so its relative error is 1 / sqrt(k), and extrapolation
    multiplies that error. It is kept only if a one-sided test finds it larger than that of Gaussian rows. Quantiles up
    to the largest distance and up to the threshold are unchanged. `weights` are those of the n held-out distances.
    """
    from scipy.special import gammainccinv

    row_count = weights.sum() ** 2 / (weights @ weights)
    tail_count = row_count**0.5
    probabilities = calibration.probabilities
    quantiles = calibration.quantiles
    start = int(np.argmax(probabilities <= min(contamination, 1 / (row_count + 1))))
    if not start:
        return calibration

    # The last segment of the table is extrapolated, so its slope is Hill's exponent.
    exponents = np.log(quantiles[:, -1] / quantiles[:, -2]) / np.log(probabilities[-2] / probabilities[-1])
    tail_probabilities = np.array([[1], [1 / np.e]]) * (tail_count + 1) / (row_count + 1)
    gaussian_exponents = np.diff(np.log(distribution.compute_upper_quantiles(tail_probabilities)), axis=0)[0]
    is_gaussian = exponents <= gaussian_exponents * gammainccinv(tail_count, _SIGNIFICANCE_LEVEL) / tail_count

    gaussian_quantiles = distribution.compute_upper_quantiles(probabilities[start:, None]).T
    tails = quantiles[:, start, None] * (gaussian_quantiles / gaussian_quantiles[:, :1])
    is_replaced = is_gaussian & np.isfinite(tails).all(axis=1)
    tails = np.where(is_replaced[:, None], tails, quantiles[:, start:])
    return replace(calibration, quantiles=np.hstack([quantiles[:, :start], tails]))
