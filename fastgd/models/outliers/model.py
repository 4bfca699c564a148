"""A fitted detector: one Gaussian, and the distance above which a row is an outlier."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.models.gaussian.distances import add_complement_terms
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.null_distributions import DistanceDowndate, NullDistribution
from fastgd.models.missing.precisions import compute_precision_matrices
from fastgd.models.outliers.calibration import Calibration
from fastgd.models.outliers.constraints import CONSTRAINT_KINDS
from fastgd.models.outliers.sentinels import add_penalty
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ChainedQuery, Query, ScoreQuery
from fastgd.scoring.score_function import ScoreFunction, ScoreKind


class DistanceLookup(NamedTuple):
    """The held-out distances of the training rows for which `DistanceDowndate` is inaccurate."""

    hashes: Array  # ascending
    distances: Array

    def find_distances(self, hashes: Array) -> Array:
        """Return the stored distance for each of `hashes`, or NaN for a hash that is not stored."""
        indices = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.distances[indices], np.nan)


@dataclass(eq=False)
class DetectorModel:
    """A fitted detector. Its threshold and p-values come from `calibration`, or if None, from `distribution`."""

    model: GaussianModel
    contamination: float
    distribution: NullDistribution  # of a new Gaussian row's distance
    training_distribution: NullDistribution  # of a Gaussian training row's held-out distance
    downdate: DistanceDowndate
    calibration: Calibration | None = None
    lookup: DistanceLookup | None = None
    violation_rates: Array = field(default_factory=lambda: np.zeros(len(CONSTRAINT_KINDS)))  # among held-out rows
    nodata_limits: Array | None = None  # (2, d): a value at or beyond one of these sentinels is penalized

    @cached_property
    def threshold(self) -> float:
        """The squared distance above which a new row is an outlier."""
        return self._compute_threshold(self.distribution)

    @cached_property
    def training_threshold(self) -> float:
        """The threshold for the held-out distance of a training row."""
        return self._compute_threshold(self.training_distribution)

    @cached_property
    def labels(self) -> Query:
        """The query for `predict`."""
        return self._build_label_query(self.threshold)

    @cached_property
    def training_labels(self) -> Query:
        """The query for `fit_predict`, on in-sample distances."""
        return self._build_label_query(self.downdate.to_in_sample(self.training_threshold))

    @cached_property
    def distances(self) -> Query:
        """The query for `mahalanobis`."""
        return self.model.nearest

    @cached_property
    def penalized_distances(self) -> Query:
        """The query for `p_values`: the distances, plus the penalty for a no-data sentinel."""
        return add_penalty(self.model.nearest, self.nodata_limits)

    @cached_property
    def scores(self) -> Query:
        """The query for `score_samples`."""
        return self._build_margin_query(0.0)

    @cached_property
    def decision(self) -> Query:
        """The query for `decision_function`."""
        return self._build_margin_query(self.threshold)

    @cached_property
    @limit_blas_threads
    def coordinates(self) -> Query:
        """The query for the whitened row that is most correlated with the features (Garthwaite and Koch 2016)."""
        factors = self.model.factors
        scales = factors.scales
        (precision,) = compute_precision_matrices(factors.score_function, factors.complement_terms)
        values, vectors = np.linalg.eigh(precision * scales * scales[:, None])
        whitener = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T / scales
        return ScoreQuery.from_score_function(
            ScoreFunction(ScoreKind.LINEAR, factors.means[0], np.arange(len(scales)), scales, whitener)
        )

    def compute_p_values(self, distances: Array, training: bool = False) -> Array:
        """Return the upper-tail probability of each of `distances`. With `training`, they are held-out distances."""
        distribution = self.training_distribution if training else self.distribution
        return (self.calibration or distribution).compute_p_values(distances)

    def label_held_out(self, distances: Array) -> Array:
        """Return -1 where the held-out `distances` exceed `training_threshold`, and 1 elsewhere."""
        return np.where(distances > self.training_threshold, -1, 1)

    def _compute_threshold(self, distribution: NullDistribution) -> float:
        if self.calibration is None:
            return float(distribution.compute_upper_quantiles(self.contamination))
        return self.calibration.compute_quantiles(np.array([self.contamination])).item()

    def _build_label_query(self, limit: float) -> Query:
        """Return the query that gives -1 for a distance above `limit`, and otherwise 1."""
        selector = replace(ScoreFunction.build_identity(1), projection=np.array([[1.0], [0.0]]))
        comparison = ScoreQuery(selector, np.array([0, limit]), OutputKind.LABEL, labels=np.array([1, -1]))
        return ChainedQuery(add_penalty(self.model.distances, self.nodata_limits), comparison)

    def _build_margin_query(self, limit: float) -> Query:
        """Return the query for `limit` minus the squared distance."""
        margin = ScoreQuery(self.model.distance_function, np.array([-limit]), OutputKind.LOWEST, -1.0)
        query = add_complement_terms(margin, self.model.factors.complement_terms, -1.0)
        return add_penalty(query, self.nodata_limits, -1.0)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
