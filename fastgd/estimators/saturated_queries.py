"""Queries that clip values such as -3.4e38, for an estimator that must flag their rows instead of raising."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.arrays import Data
from fastgd.backends import dispatch
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.prediction import evaluate_query
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.models.outliers.saturation import compute_limit, saturate_table
from fastgd.scoring.queries import Query
from fastgd.validation.magnitudes import ScoreOverflowError


def evaluate_with_saturation(
    method: Callable[[Data], Data],
    estimator: Estimator,
    get_query: Callable[[Any], Query],
    model: Any,
    factors: Factorization,
    X: Data,
) -> Data:
    """Return `method(X)` or, if that overflows, the equivalent query `get_query(model)` on the clipped `X`.

    `factors` set the clipping limits. A lazy `X` is always clipped, because it would raise only when it is computed.
    """
    if not dispatch.is_lazy(X):
        with contextlib.suppress(ScoreOverflowError):
            return method(X)
    limits = compute_limit(factors.scales, np.abs(factors.means).max(axis=0))
    return evaluate_query(estimator, get_query, model, X, preprocess=functools.partial(saturate_table, limits=limits))
