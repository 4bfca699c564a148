"""The outputs of an estimator's ONNX graph, and the precision in which the graph computes them."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array
from fastgd.backends import elementwise
from fastgd.backends.precision import select_working_dtype
from fastgd.estimators.auto import AutoDiscriminantAnalysis
from fastgd.estimators.classifier import Estimator
from fastgd.estimators.detector_state import DetectorState
from fastgd.estimators.positions import PerPosition
from fastgd.estimators.rejection import RejectingClassifier
from fastgd.estimators.state import get_caller_stacklevel
from fastgd.export.ensemble import emit_pooled_deviances
from fastgd.export.graph import Graph, TensorSpec
from fastgd.export.translation import emit_query
from fastgd.models.ensemble.model import Ensemble
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.models.positions.detectors import PositionDetectors
from fastgd.models.positions.output_specs import DECISION, LABELS, PROBABILITIES
from fastgd.models.positions.position_models import PositionModels
from fastgd.models.positions.queries import get_position_query
from fastgd.registry import StateKind, get_state_kind
from fastgd.scoring.positions import PositionQuery
from fastgd.scoring.queries import ChainedQuery, Query
from fastgd.validation.dtypes import FLOAT32, FLOAT64, get_machine_epsilon

CLASSIFIER_KINDS = frozenset({StateKind.GAUSSIAN, StateKind.MIXTURE, StateKind.REJECTION, StateKind.ENSEMBLE})
_DETECTOR_LABELS = np.array([-1, 1], np.int64)
_MAX_CONSTANT_BYTES = 2**31 - 2**24  # a protocol buffer is limited to 2 GiB, including the nodes


class PrecisionWarning(UserWarning):
    """An exported graph has float32 inputs and outputs, but computes in float64."""


class ExportPlan(NamedTuple):
    """The queries that the graph of one estimator evaluates."""

    estimator_name: str
    labels: Array
    label_query: Query | None  # returns an index into `labels`; if None, the sign of the score selects the label
    score_query: Query
    score_name: str  # the name of the second output
    training_dtype: np.dtype
    distance_query: Query | None = None  # a row is rejected unless this distance is at most `threshold`
    threshold: float = np.inf
    has_mask_output: bool = False  # whether rejected rows are marked in a third output, instead of by `labels[-1]`
    row_shape: tuple[int, ...] | None = None  # for `PerPosition`, whose rows may have several axes
    density_query: Query | None = None  # the log density, as a third output
    ensemble: Ensemble | None = None  # the queries then take its pooled deviances


def build_export_plan(estimator: object) -> ExportPlan:
    """Return the plan for a fitted `estimator`. Raise TypeError or ValueError if it cannot be exported."""
    state_kind = get_state_kind(estimator)
    if state_kind in (None, StateKind.SELECTION):
        raise TypeError(
            f"{type(estimator).__name__} cannot be exported to ONNX. model must be a fastgd classifier or outlier "
            "detector, a Pipeline that ends in one, or PerPosition."
        )
    check_is_fitted(estimator)
    if isinstance(estimator, RejectingClassifier):
        return _build_rejection_plan(estimator)
    if isinstance(estimator, AutoDiscriminantAnalysis):
        return _build_ensemble_plan(estimator._ensemble)
    if isinstance(estimator, PerPosition):
        return estimator._apply_to_models(_build_position_plan)
    plan = _build_gaussian_plan(cast(Estimator, estimator))
    if state_kind is StateKind.DENSITY:
        return plan._replace(density_query=cast(Estimator, estimator)._model.log_density)
    return plan


def build_graph(
    plan: ExportPlan, X: str, dtype: np.dtype, create_graph: Callable[[np.dtype], Graph]
) -> tuple[Graph, dict[str, TensorSpec]]:
    """Return the graph of `plan` on the input `X` of type `dtype`, and its outputs by name.

    `create_graph` returns an empty graph for a given compute dtype.
    """
    graph = create_graph(_select_compute_dtype(plan, dtype))
    if plan.ensemble is not None:
        X = emit_pooled_deviances(graph, plan.ensemble, X, dtype)
    elif graph.compute_dtype != dtype:
        X = graph.add_cast(X, graph.compute_dtype)
    scores = emit_query(graph, plan.score_query, X)
    if plan.label_query is None:  # NaN fails this comparison and the next, so a row with NaN is an outlier
        label_indices = graph.add_cast(graph.add_node("GreaterOrEqual", scores, 0.0), np.dtype(np.int64))
    else:
        label_indices = emit_query(graph, plan.label_query, X)
    extra_outputs = {}
    if plan.distance_query is not None:
        is_accepted = graph.add_node("LessOrEqual", emit_query(graph, plan.distance_query, X), plan.threshold)
        if plan.has_mask_output:
            extra_outputs["rejected"] = TensorSpec(graph.add_node("Not", is_accepted), np.dtype(bool), ())
        else:
            label_indices = graph.add_node(
                "Where", is_accepted, label_indices, np.array(len(plan.labels) - 1, np.int64)
            )
    labels = graph.add_node("Gather", graph.add_constant(plan.labels), label_indices)
    scores = scores if graph.compute_dtype == dtype else graph.add_cast(scores, dtype)
    if plan.density_query is not None:
        log_densities = graph.add_cast(emit_query(graph, plan.density_query, X), dtype)
        extra_outputs["score_samples"] = TensorSpec(log_densities, dtype, ())
    if (byte_count := sum(values.nbytes for values in graph.constants.values())) > _MAX_CONSTANT_BYTES:
        raise ValueError(
            f"This {plan.estimator_name} needs {byte_count / 1e9:.1f} GB, but an ONNX model is limited to 2 GB. "
            'Use dtype="float32", fewer features, or ModifiedQuadraticDiscriminant.'
        )
    outputs = {
        "label": TensorSpec(labels, plan.labels.dtype, (plan.label_query or plan.score_query).shape),
        plan.score_name: TensorSpec(scores, dtype, plan.score_query.shape),
    }
    return graph, outputs | extra_outputs


def _build_gaussian_plan(estimator: Estimator) -> ExportPlan:
    name = type(estimator).__name__
    if estimator._allows_nan:
        raise ValueError(
            f'{name} with missing="marginalize" cannot be exported to ONNX, since each missing-value pattern needs a '
            'separate factorization. For complete rows, call set_params(missing="raise"), which preserves the fit.'
        )
    state = estimator._fitted_state
    if isinstance(state, DetectorState):
        return ExportPlan(name, _DETECTOR_LABELS, None, state.detector.decision, "scores", state.dtype)
    model: GaussianModel | PairwiseModel = state.model
    labels = _convert_labels(model.classes)
    if isinstance(model, PairwiseModel):
        return ExportPlan(name, labels, model.labels, model.decision, "scores", state.dtype)
    return ExportPlan(name, labels, model.labels, model.probabilities, "probabilities", state.dtype)


def _build_ensemble_plan(ensemble: Ensemble) -> ExportPlan:
    labels = _convert_labels(ensemble.classes)
    queries = ensemble.labels, ensemble.probabilities
    return ExportPlan("AutoDiscriminantAnalysis", labels, *queries, "probabilities", FLOAT64, ensemble=ensemble)


def _build_rejection_plan(estimator: RejectingClassifier) -> ExportPlan:
    if getattr(estimator.estimator_, "missing", None) == "marginalize":
        raise ValueError(
            'RejectingClassifier with missing="marginalize" cannot be exported to ONNX. For complete rows, call '
            'model.estimator_.set_params(missing="raise"), which preserves the fit.'
        )
    plan = build_export_plan(estimator.estimator_)
    assert estimator._scaled_distance is not None
    plan = plan._replace(
        estimator_name="RejectingClassifier",
        distance_query=estimator._scaled_distance.complete_query,
        threshold=float(estimator.threshold_),
        has_mask_output=estimator.unknown is None,
    )
    if plan.has_mask_output:
        return plan
    classes = estimator.classes_
    estimator._check_unknown(classes)
    indices = np.arange(len(classes) + 1)  # one for each class, and then one for a rejected row
    rejected_mask = indices == len(classes)
    labels = elementwise.apply_rejection(classes.take(indices, mode="clip"), rejected_mask, classes, estimator.unknown)
    return plan._replace(labels=_convert_labels(labels))


def _build_position_plan(models: PositionModels) -> ExportPlan:
    dtype = FLOAT32 if models.group_moments[0].input_epsilon == get_machine_epsilon(FLOAT32) else FLOAT64
    if isinstance(models, PositionDetectors):
        plan = ExportPlan("PerPosition", _DETECTOR_LABELS, None, get_position_query(models, DECISION), "scores", dtype)
    else:
        label_query = get_position_query(models, LABELS)
        score_query = get_position_query(models, PROBABILITIES)
        labels = _convert_labels(models.classes)
        plan = ExportPlan("PerPosition", labels, label_query, score_query, "probabilities", dtype)
    return plan._replace(row_shape=models.row_shape)


def _convert_labels(labels: Array) -> Array:
    """Return `labels` as a numeric array in native byte order, or as an object array of strings, as ONNX needs."""
    items = labels.tolist()
    if all(isinstance(item, str) for item in items):
        return np.array(items, object)
    if labels.dtype == object and not any(isinstance(item, str) for item in items):
        labels = np.array(items)
    if labels.dtype.kind not in "biuf" or labels.itemsize > 8:
        type_names = sorted({type(item).__name__ for item in labels})
        raise TypeError(
            f"Labels of type {' and '.join(type_names)} cannot be exported to ONNX. Use all numbers or all strings."
        )
    return labels.astype(labels.dtype.newbyteorder("="))


def _supports_float32(query: Query) -> bool:
    """Return whether the backends would evaluate `query` in float32."""
    if isinstance(query, PositionQuery):
        return all(group.supports_float32 for group in query.groups) and _supports_float32(query.output_query)
    needs_float64 = isinstance(query, ChainedQuery) and query.requires_float64
    return not needs_float64 and all(
        select_working_dtype(sub_query, FLOAT32) == FLOAT32 for sub_query in query.score_queries
    )


def _select_compute_dtype(plan: ExportPlan, dtype: np.dtype) -> np.dtype:
    """Return `dtype`, or float64 with a `PrecisionWarning` if float32 is insufficient for `plan`."""
    if plan.ensemble is not None:  # its knots and category codes need float64, so no warning could be acted on
        return FLOAT64
    optional_queries = plan.label_query, plan.score_query, plan.distance_query, plan.density_query
    queries = [query for query in optional_queries if query is not None]
    if dtype == FLOAT64 or all(map(_supports_float32, queries)):
        return dtype
    warnings.warn(
        f"float32 has insufficient precision or range for this {plan.estimator_name}, so its graph computes in float64 "
        'with float32 inputs and outputs. If the rows need more than 7 significant digits, pass dtype="float64".',
        PrecisionWarning,
        stacklevel=get_caller_stacklevel(),
    )
    return FLOAT64
