"""Float32 screening: a proven bound on the float32 error identifies the rows whose labels need float64.

Let R = |(x - center) / s| for any positive scales s, and let rho bound the same norm for the class means.
The error of a sum of w products is at most gamma = (w + 4) 2^-24 times the sum of their magnitudes, so by
Cauchy-Schwarz the error of z = W (x - mean) is at most t = gamma |W s| (R + rho). For each kind of score function,
this gives

    |error of a deviance| <= relative * distance + slope * R^2 + constant.

A class that leads by twice this in float32 also leads in float64. Other rows are recomputed.
"""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.precision import is_in_float32_range
from fastgd.caching import weak_memoize
from fastgd.scoring.projection import LowRankLinearFunction
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

FLOAT32_ROUNDOFF = 2.0**-24
_MARGIN_FACTOR = 2.2  # two deviances have errors, and the extra 10% covers second-order terms and float64 rounding


class Margin(NamedTuple):
    """The difference between a row's two lowest deviances above which its label is certain.

    It equals `constant + relative * minimum deviance + |weights * (x - center)[columns]|^2`.
    """

    constant: float
    relative: float
    weights: Array

    def to_array(self) -> Array:
        """Return `constant`, `relative` and `weights` concatenated into the 1-D array that the kernel reads."""
        return np.concatenate([self[:2], self.weights])

    def add_gap(self, query: ScoreQuery, gap: float) -> Margin:
        """Return this margin increased by `gap`, which is measured after any Student-t transform of `query`."""
        if not query.student_transform:
            return self._replace(constant=self.constant + gap)
        growth = np.expm1(min(gap / query.student_transform.power, 50))
        return Margin(
            constant=(1 + growth) * self.constant + growth * query.student_transform.df,
            relative=(1 + growth) * self.relative + growth,
            weights=self.weights * (1 + growth) ** 0.5,
        )


ZERO_MARGIN = Margin(0.0, 0.0, np.empty(0))


@weak_memoize
def get_float32_margin(query: ScoreQuery) -> Margin | None:
    """Return the `Margin` that covers the float32 error of `query`, or None if there is no useful error bound.

    A bound requires `_has_error_bound`, a relative error below 0.01 and a constant term below 1e3.
    """
    score_function = query.score_function
    if not _has_error_bound(score_function):
        return None

    feature_count = score_function.columns.size
    gamma = (feature_count + 4) * FLOAT32_ROUNDOFF
    scales = (
        score_function.feature_range if score_function.diagonal is None else 1 / score_function.diagonal.max(axis=0)
    )
    matrices = score_function.factors if score_function.projection is None else score_function.projection[:, None]
    norm = 0.0  # |W s|
    if matrices is not None:
        norm = (np.einsum("kij,kij->kj", matrices, matrices) * scales**2).sum(axis=1).max() ** 0.5
    scaled_center = score_function.center[score_function.columns] / scales
    rho = np.sqrt((scaled_center**2).sum()) / (feature_count + 4)  # from rounding x itself
    if score_function.kind is not ScoreKind.LINEAR:
        rho += np.sqrt(((score_function.compute_projected_means() / scales) ** 2).sum(axis=1).max())
    typical_radius = (feature_count / 2) ** 0.5  # of R; it affects only the tightness of the bound

    relative = 0.0
    if score_function.kind is ScoreKind.LINEAR:  # t, with R <= (R^2 / typical_radius + typical_radius) / 2
        slope = gamma * norm / (2 * typical_radius)
        constant = gamma * norm * (typical_radius / 2 + rho)
    elif score_function.diagonal is None:  # 2 t sqrt(D) + t^2 + gamma D, with 2 t sqrt(D) <= e D + t^2 / e
        e = max(gamma * norm * (typical_radius + rho) / feature_count**0.5, gamma)
        relative = e + gamma
        slope = 2 * (gamma * norm) ** 2 * (1 + 1 / e)
        constant = slope * rho**2
    else:  # both sums of squares are at most (R + rho)^2
        slope = 2 * gamma * (2 * norm + 4)
        constant = slope * rho**2
    if not (relative < 0.01 and constant < 1e3 and gamma * norm < 0.01):
        return None
    offsets = query.offsets[np.isfinite(query.offsets)]
    constant += 4 * FLOAT32_ROUNDOFF * np.abs(offsets).max() - relative * offsets.min()
    return Margin(_MARGIN_FACTOR * constant, _MARGIN_FACTOR * relative, np.sqrt(_MARGIN_FACTOR * slope) / scales)


def _has_error_bound(score_function: ScoreFunction) -> bool:
    """Return whether `score_function` is a single unbiased projection, or a distance with no projection."""
    if (score_function.projection is not None) != (
        score_function.kind is ScoreKind.LINEAR
    ) or score_function.kind is ScoreKind.VOTES:
        return False
    if (
        score_function.bias is not None
        or isinstance(score_function, LowRankLinearFunction)
        or score_function.block_counts is not None
        or not is_in_float32_range(score_function)
    ):
        return False
    return score_function.diagonal is None or bool(score_function.diagonal.max(axis=0).all())
