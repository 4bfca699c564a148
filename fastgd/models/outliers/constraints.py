"""Exact constraints of the training rows: linear dependencies between columns, and constant columns.

A classifier gives these directions a moderate variance. A detector gives them the variance of rounding error, so that
any violation is flagged, unless ordinary rows violate such constraints too, as rare categories and dark pixels do.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.fitting.factorization.constants import VARIANCE_FLOOR
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind

CONSTRAINT_KINDS = (
    ScoreKind.WHITENED,
    ScoreKind.DIAGONAL,
)  # the terms of `Factors.outside`: dependencies, constant columns

_ROUNDING_MARGIN = 16  # rounding steps in one standard deviation
_MIN_DEVIATION = 1e-3  # this and the next are in standardized units
_MAX_FLOAT32_DEVIATION = 1e-2  # allowed for float32 queries to a float64 model
_VIOLATION_DISTANCE = 10.0


class ConstraintTerms(NamedTuple):
    """The contribution of each of the `CONSTRAINT_KINDS` to the rows' distances, with shape (kinds, n)."""

    default: Array  # with a classifier's variance
    enforced: Array  # with the variance of rounding error

    def find_violations(self) -> Array:
        """Return the (kinds, n) mask of the rows that violate each kind of constraint."""
        return np.asarray(self.enforced - self.default > _VIOLATION_DISTANCE)


def find_constraints(model: GaussianModel) -> Array:
    """Return a boolean mask over `CONSTRAINT_KINDS` of the kinds in `model.factors.complement_terms`."""
    kinds = [term.kind for term in model.factors.complement_terms]
    return np.array([kind in kinds for kind in CONSTRAINT_KINDS])


def enforce_constraints(model: GaussianModel, moments: Moments, enforced: Array) -> GaussianModel:
    """Return `model` with the variance of each `enforced` constraint kind set to the rounding-error variance.

    `enforced` is a boolean mask over `CONSTRAINT_KINDS`.
    """
    if not enforced.any():
        return model
    kinds = [kind for kind, is_enforced in zip(CONSTRAINT_KINDS, enforced, strict=True) if is_enforced]
    terms = tuple(
        _enforce_term(term, moments) if term.kind in kinds else term for term in model.factors.complement_terms
    )
    return replace(model, factors=replace(model.factors, complement_terms=terms))


def get_dependency_term(model: GaussianModel) -> ScoreFunction | None:
    """Return the term for the linear dependencies between the columns of `model`, or None if there are none."""
    return next((term for term in model.factors.complement_terms if term.kind is ScoreKind.WHITENED), None)


def enforce_groups(model: GaussianModel, moments: Moments, term: ScoreFunction) -> GaussianModel:
    """Return `model` with `term`, rescaled to the rounding-error variance, appended to its complement terms."""
    terms = (*model.factors.complement_terms, _enforce_term(term, moments))
    return replace(model, factors=replace(model.factors, complement_terms=terms))


def get_group_columns(model: GaussianModel) -> Array | None:
    """Return the columns of the term that `enforce_groups` added to `model`, or None if it has no such term."""
    terms = [term for term in model.factors.complement_terms if term.kind is ScoreKind.WHITENED]
    return terms[1].columns if len(terms) > 1 else None


def compute_constraint_terms(model: GaussianModel, moments: Moments, X: Array) -> Array:
    """Return the `default` and `enforced` constraint terms of the rows `X`, stacked with shape (2, kinds, n)."""
    values = np.zeros((len(ConstraintTerms._fields), len(CONSTRAINT_KINDS), len(X)))
    for term in model.factors.complement_terms:
        if term.kind in CONSTRAINT_KINDS:
            queries = (
                ScoreQuery.from_score_function(variant, OutputKind.LOWEST)
                for variant in (term, _enforce_term(term, moments))
            )
            values[:, CONSTRAINT_KINDS.index(term.kind)] = [
                dispatch.compute_float64_outputs(query, X) for query in queries
            ]
    return values


def _enforce_term(term: ScoreFunction, moments: Moments) -> ScoreFunction:
    """Return `term` with its variance reduced to the rounding-error variance of `moments.magnitudes`."""
    magnitudes = moments.magnitudes[term.columns]
    input_epsilon = np.broadcast_to(moments.input_epsilon, moments.feature_count)[term.columns]
    if term.diagonal is not None:
        sizes = magnitudes * term.diagonal[0] * VARIANCE_FLOOR**0.5
        return replace(term, diagonal=term.diagonal * _compute_deviation_ratio(sizes, sizes * input_epsilon))
    assert term.factors is not None
    sizes = magnitudes * np.linalg.norm(term.factors[0], axis=0) * VARIANCE_FLOOR**0.5
    gain = _compute_deviation_ratio(np.linalg.norm(sizes), np.linalg.norm(sizes * input_epsilon))
    return replace(term, factors=term.factors * gain)


def _compute_deviation_ratio(sizes: Array | np.floating, rounding_errors: Array | np.floating) -> Array:
    """Return the ratio of the default standard deviation to the enforced one, at least 1.

    `sizes` and `rounding_errors` are the columns' magnitudes and rounding errors, in standardized units.
    """
    float32_deviations = _ROUNDING_MARGIN * float(np.finfo(np.float32).eps) * sizes
    deviations = np.clip(float32_deviations, _MIN_DEVIATION, _MAX_FLOAT32_DEVIATION)
    deviations = np.maximum(deviations, _ROUNDING_MARGIN * rounding_errors)
    return np.asarray(np.maximum(VARIANCE_FLOOR**0.5 / deviations, 1))
