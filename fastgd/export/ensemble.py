"""The pooled deviances of an ensemble, as ONNX operators. The graph must compute in float64."""

import functools

import numpy as np

from fastgd.export.graph import Graph
from fastgd.export.tables import emit_basis, emit_encoder
from fastgd.export.translation import emit_query
from fastgd.models.ensemble.model import MIN_LOG_PROBABILITY, Ensemble
from fastgd.scoring.radial import RadialProjection
from fastgd.validation.dtypes import FLOAT64


def emit_pooled_deviances(graph: Graph, ensemble: Ensemble, X: str, dtype: np.dtype) -> str:
    """Add the (n, K) rows that the queries of `ensemble` take, for the table `X` whose numbers have type `dtype`."""
    encoded = emit_encoder(graph, ensemble.encoder, X, dtype)
    if not ensemble.members:  # the table only provides the row count
        finite_column = graph.add_cast(graph.add_node("IsNaN", graph.add_gather(encoded, np.array([0]))), FLOAT64)
        return graph.add_node("Mul", finite_column, np.zeros(len(ensemble.classes)))
    terms = []
    for member, weight in zip(ensemble.members, ensemble.weights, strict=True):
        features = emit_basis(graph, member.basis, encoded)  # the graph merges the nodes of a shared basis
        if member.radial is not None:
            features = _emit_radial_projection(graph, member.radial, features)
        log_probabilities = emit_query(graph, member.estimator._model.log_probabilities, features)
        log_probabilities = graph.add_node("Max", log_probabilities, MIN_LOG_PROBABILITY)
        terms.append(graph.add_node("Mul", log_probabilities, -2 * weight / ensemble.temperature))
    return functools.reduce(functools.partial(graph.add_node, "Add"), terms)


def _emit_radial_projection(graph: Graph, radial: RadialProjection, X: str) -> str:
    points = graph.add_node("Mul", X, radial.scales)
    exponents = graph.add_node("MatMul", points, 2 * radial.landmarks.T)
    exponents = graph.add_node("Sub", exponents, (radial.landmarks**2).sum(axis=1))
    exponents = graph.add_node("Sub", exponents, graph.add_reduction("ReduceSumSquare", points, 1, keepdims=True))
    return graph.add_node("MatMul", graph.add_node("Exp", exponents), radial.coefficients)
