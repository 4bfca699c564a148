"""The base classes of fitted classifiers, which derive every prediction query from the class deviances."""

import dataclasses
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.caching import weak_memoize
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ChainedQuery, Query, ScoreQuery, TopKQuery
from fastgd.scoring.score_function import ScoreFunction


@dataclass(eq=False)
class Classifier:
    """Base class of fitted classifiers. Its queries are cached properties, which pickling omits."""

    classes: Array

    @cached_property
    def deviances(self) -> ScoreQuery:
        """The query for -2 times each class's log score, multiplied by the query's `factor`."""
        raise NotImplementedError

    @cached_property
    def labels(self) -> Query:
        """The query for the (n,) predicted labels."""
        return self.deviances.replace_fields(output_kind=OutputKind.LABEL, is_relative=True, labels=self.classes)

    @cached_property
    def decision(self) -> Query:
        """The query for `decision_function`: the (n, K) log scores, or their (n,) differences if K is 2."""
        return replace(self.scores, output_kind=OutputKind.DIFFERENCE) if len(self.classes) == 2 else self.scores

    @cached_property
    def scores(self) -> ScoreQuery:
        """The query for the (n, K) log scores, also if K is 2."""
        return self.deviances.replace_fields(
            output_kind=OutputKind.DEVIANCES, is_relative=True, factor=-0.5 * self.deviances.factor
        )

    @weak_memoize
    def get_top_labels_query(self, count: int) -> TopKQuery:
        """Return the query for the labels of the `count` highest scores, with shape (n, count)."""
        return TopKQuery(self.scores, count, self.classes)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclass(eq=False)
class BayesClassifier(Classifier):
    """A classifier with posterior probabilities. With a `cost_matrix`, its labels minimize the expected cost."""

    priors: Array
    cost_matrix: Array | None  # (K, K): entry (i, j) is the cost of predicting class j for a sample of class i

    @cached_property
    def labels(self) -> Query:
        if self.cost_matrix is None:
            return self.deviances.replace_fields(output_kind=OutputKind.LABEL, is_relative=True, labels=self.classes)
        regrets = compute_regret_matrix(self.cost_matrix)
        expected_regrets = replace(ScoreFunction.build_identity(len(self.classes)), projection=regrets.T)
        argmin_query = ScoreQuery(expected_regrets, np.zeros(len(self.classes)), OutputKind.LABEL, labels=self.classes)
        needs_float64 = bool(regrets.min(where=regrets > 0, initial=1) < 1e-15)
        return ChainedQuery(self.probabilities, argmin_query, requires_float64=needs_float64)

    @cached_property
    def probabilities(self) -> ScoreQuery:
        """The query for the (n, K) posterior probabilities."""
        return self.deviances.replace_fields(output_kind=OutputKind.PROBABILITIES, is_relative=True)

    @cached_property
    def log_probabilities(self) -> ScoreQuery:
        """The query for the (n, K) log posterior probabilities."""
        return self.deviances.replace_fields(output_kind=OutputKind.LOG_PROBABILITIES, is_relative=True)

    def get_top_log_probabilities_query(self, count: int) -> TopKQuery:
        """Return the query for the `count` highest log posteriors, with shape (n, count)."""
        return TopKQuery(self.log_probabilities, count)


def compute_prior_deviances(priors: Array) -> Array:
    """Return -2 log(`priors`), which is infinite for a prior of 0."""
    if np.count_nonzero(priors) == len(priors):
        return -2 * np.log(priors)
    return -2 * np.log(priors, where=priors > 0, out=np.full(len(priors), -np.inf))


def compute_regret_matrix(cost_matrix: Array) -> Array:
    """Return `cost_matrix` minus its row minima, scaled to [0, 1]. The minimum-cost predictions are unchanged."""
    regrets = cost_matrix / 2 - cost_matrix.min(axis=1, keepdims=True) / 2  # halved to prevent overflow
    return regrets / (regrets.max() or 1)
