"""The peers of `benchmarks.methods`: scikit-learn's class of the same name, and the implementations in `peers`."""

import functools
from typing import Any

import numpy as np
from sklearn import discriminant_analysis, mixture

from benchmarks import peers
from benchmarks.method_cases import Problem

_OUTPUTS: dict[str, peers.Output] = {"predict": "labels", "predict_proba": "probabilities"}
_FASTEST_SOLVERS = {"LinearDiscriminantAnalysis": "eigen", "QuadraticDiscriminantAnalysis": "eigen"}


def create_scikit_learn_peer(model: Any) -> Any:
    """Return scikit-learn's unfitted counterpart of `model`, or None if it has none."""
    name = type(model).__name__
    peer_class = getattr(discriminant_analysis, name, None) or getattr(mixture, name, None)
    if peer_class is None:
        return None
    options = {key: value for key, value in model.get_params().items() if key in ("n_components", "random_state")}
    return peer_class(**options, **({"solver": _FASTEST_SOLVERS[name]} if name in _FASTEST_SOLVERS else {}))


def build_vectorized_calls(model: Any, method: str, problem: Problem, X: Any) -> peers.Calls:
    """Return the calls in `peers` that do the job of `model.method(X)`. They take only float arrays in C order."""
    name = type(model).__name__
    if name not in _FASTEST_SOLVERS or not (type(X) is np.ndarray and X.dtype.char in "fd" and X.flags.c_contiguous):
        return {}
    is_linear = name == "LinearDiscriminantAnalysis"
    if method == "fit":
        return {"numpy": functools.partial(peers.fit_whiteners, X, problem.y, is_linear)}
    if method not in (*_OUTPUTS, "mahalanobis", "predict_top_k"):
        return {}
    whiteners = peers.fit_whiteners(*problem, is_linear)
    log_priors = np.log(model.priors_)
    if not is_linear:
        if method == "predict_top_k":
            return {}
        offsets = log_priors + np.log(whiteners.diagonal(0, 1, 2)).sum(axis=1)
        return peers.build_quadratic_calls(X, model.means_, whiteners, offsets, _OUTPUTS.get(method, "raw"))
    weights = (whiteners[0].T @ whiteners[0] @ model.means_.T).astype(X.dtype)
    bias = (log_priors - 0.5 * np.vecdot(model.means_, weights.T)).astype(X.dtype)
    if method == "predict_top_k":
        return peers.build_top_k_calls(X, weights, bias, 2) if problem.class_count > 2 else {}
    return peers.build_linear_calls(X, weights, bias, _OUTPUTS[method]) if method in _OUTPUTS else {}
