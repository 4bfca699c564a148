"""The `to_torch` function. This module is importable without PyTorch, for `from fastgd import *`."""

import contextlib
from importlib.util import find_spec
from typing import Any

from sklearn.utils.validation import check_is_fitted

from fastgd.estimators import queries
from fastgd.estimators.detector_state import DetectorState
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.registry import StateKind, get_state_kind
from fastgd.scoring.queries import Query

_SUPPORTED_KINDS = (StateKind.GAUSSIAN, StateKind.MIXTURE, StateKind.DENSITY, StateKind.DETECTOR)
_DENSITY_QUERIES = {
    "predict_log_proba": queries.get_log_probabilities,
    "predict_proba": queries.get_probabilities,
    "decision_function": queries.get_decision,
    "mahalanobis": queries.get_distances,
    "nearest_distance": queries.get_nearest_distance,
    "score_samples": queries.get_log_density,
}


def to_torch(model: Any, method: str | None = None) -> Any:
    """Convert a fitted model to a differentiable PyTorch module.

    Parameters
    ----------
    model : estimator
        A fitted Gaussian classifier, mixture or `MahalanobisDetector`.
    method : str or None, default=None
        The method that `forward` computes. None means `predict_log_proba`, or `decision_function` for a model that has
        no probabilities.

    Returns
    -------
    torch.nn.Module
        It has those of the methods `predict_log_proba`, `predict_proba`, `decision_function`, `mahalanobis`,
        `nearest_distance`, `relative_distance`, `score_samples` and `transform` that `model` has. Each takes a tensor
        of shape (..., d). The fitted arrays are copied into float64 buffers, whose dtype sets the working precision.

    Raises
    ------
    TypeError, ValueError
        If `model` is of another type, or does not have `method`.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.LinearDiscriminantAnalysis().fit([[-1], [1], [4], [6]], [0, 0, 1, 1])
    >>> import torch  # doctest: +SKIP
    >>> x = torch.tensor([[1.5]], requires_grad=True)  # doctest: +SKIP
    >>> fastgd.to_torch(model).nearest_distance(x).backward()  # doctest: +SKIP
    >>> x.grad  # doctest: +SKIP
    tensor([[3.]])
    """
    if not find_spec("torch"):
        raise ImportError("to_torch needs PyTorch. Install fastgd's `torch` extra.")
    from fastgd.io.torch_module import GaussianModule

    if get_state_kind(model) not in _SUPPORTED_KINDS:
        raise TypeError(
            f"{type(model).__name__} cannot be converted to PyTorch. model must be one of fastgd's Gaussian "
            "classifiers, a mixture or a MahalanobisDetector. For a RejectingClassifier, pass its estimator_."
        )
    check_is_fitted(model)
    method_queries = _collect_queries(model)
    if method is None:
        method = "predict_log_proba" if "predict_log_proba" in method_queries else "decision_function"
    return GaussianModule(method_queries, method, type(model).__name__, model.n_features_in_)


def _collect_queries(estimator: Any) -> dict[str, Query]:
    """Return the query of each differentiable method of `estimator`, by method name."""
    state = estimator._fitted_state
    if isinstance(state, DetectorState):
        detector = state.detector
        return {
            "decision_function": detector.decision,
            "score_samples": detector.scores,
            "mahalanobis": detector.distances,
        }
    model = state.model
    if isinstance(model, PairwiseModel):
        return {"decision_function": model.decision, "transform": model.margins}
    method_queries = {
        name: get_query(model) for name, get_query in _DENSITY_QUERIES.items() if hasattr(estimator, name)
    }
    if hasattr(estimator, "transform"):
        method_queries["transform"] = queries.get_projection(model, estimator._n_features_out)
    if hasattr(estimator, "relative_distance"):
        with contextlib.suppress(ValueError):  # it needs training statistics, which the other methods do not
            method_queries["relative_distance"] = state.relative_model.scores
    return method_queries
