"""Student-t scores, computed by the Gaussian kernels.

With p = df + d, the deviance o_k + p log(1 + D_k / df) equals o + p log(1 + (g_k D_k + df (g_k - 1)) / df), where o is
the minimum offset and g_k = exp((o_k - o) / p). The inner term is a Gaussian deviance with rescaled covariances. So
predicting labels needs no logarithm, and all fast paths apply.
"""

import math
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.scoring.queries import ScoreQuery, StudentTransform
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

_MAX_EXPONENT = 200  # a class with a larger one has the highest score for no float64 row


def build_student_query(query: ScoreQuery, df: float, dimension: int) -> ScoreQuery:
    """Return `query` with each Gaussian replaced by a `dimension`-variate t with `df` degrees of freedom.

    The scale matrix of the t is the Gaussian's covariance.
    """
    if df == math.inf:
        return query
    power = df + dimension
    min_offset = query.offsets.min()
    finite_mask = np.isfinite(query.offsets)
    exponents = np.where(finite_mask, np.minimum((query.offsets - min_offset) / power, _MAX_EXPONENT), 0)
    return replace(
        query,
        score_function=scale_distances(query.score_function, np.exp(exponents / 2)),
        offsets=np.where(finite_mask, df * np.expm1(exponents), np.inf),
        student_transform=StudentTransform(df, power, min_offset + float(compute_student_normalizer(df, dimension))),
    )


def compute_student_normalizer(df: float, dimensions: int | Array) -> Array:
    """Return -2 log of the ratio of the t's normalizing constant to the Gaussian's, for each of `dimensions`."""
    from scipy.special import betaln, gammaln

    half = np.maximum(dimensions, 1) / 2
    return np.where(dimensions, 2 * (half * math.log(df / 2) + betaln(df / 2, half) - gammaln(half)), 0)


def scale_distances(distances: ScoreFunction, multipliers: Array) -> ScoreFunction:
    """Return a copy of `distances` whose output k is multiplied by `multipliers[k] ** 2`."""
    factors = distances.factors
    if factors is not None:
        # `ScoreKind.SCALED` applies the input scale twice before its factors, so they cancel one multiplier.
        gains = 1 / multipliers if distances.kind is ScoreKind.SCALED else distances.repeat_per_block(multipliers)
        factors = factors * gains[:, None, None]
    input_scale = None if distances.input_scale is None else distances.input_scale * multipliers[:, None]
    diagonal = None if distances.diagonal is None else distances.diagonal * multipliers[:, None]
    return replace(distances, input_scale=input_scale, diagonal=diagonal, factors=factors)
