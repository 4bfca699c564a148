"""Fisher's discriminant for every pair of classes, combined by one-vs-one voting."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.caching import weak_memoize
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.rank import ScaledCovariances
from fastgd.fitting.factorization.repair import get_min_degrees_of_freedom
from fastgd.fitting.factorization.standardization import Standardization, compute_standardization
from fastgd.fitting.factorization.whitening import apply_transposed_whitener, whiten_vectors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.classifier import Classifier
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import estimate_gaussian_parameters
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery, TopKQuery
from fastgd.scoring.score_function import (
    ScoreFunction,
    ScoreKind,
    compute_center,
    compute_feature_range,
    expand_columns,
)
from fastgd.validation.memory import check_memory


@dataclass(eq=False)
class PairwiseModel(Classifier):
    """A one-vs-one classifier with a hyperplane for each class pair (a, b), a < b, in row-major order.

    A positive margin is a vote for class b.
    """

    hyperplanes: ScoreFunction
    ranks: Array  # of each pair's scatter
    repaired: Array

    @property
    def intercepts(self) -> Array:
        assert self.hyperplanes.projection is not None and self.hyperplanes.bias is not None
        return np.subtract(self.hyperplanes.bias, self.hyperplanes.projection @ self.hyperplanes.center)

    @cached_property
    def deviances(self) -> ScoreQuery:
        if len(self.classes) > 2:
            return ScoreQuery.from_score_function(replace(self.hyperplanes, kind=ScoreKind.VOTES))
        signs = np.array([1.0, -1.0])
        return ScoreQuery.from_score_function(
            replace(
                self.hyperplanes,
                projection=signs[:, None] * self.hyperplanes.projection,
                bias=signs * self.hyperplanes.bias,
            )
        )

    @cached_property
    def margins(self) -> ScoreQuery:
        """The query for the (n, K (K - 1) / 2) signed margins, with one column per class pair."""
        return ScoreQuery.from_score_function(self.hyperplanes)

    @cached_property
    def labels(self) -> ScoreQuery:
        """The query for the predicted labels. Tied votes are valid, so ties are not checked for rounding error."""
        return replace(self.deviances, output_kind=OutputKind.LABEL, labels=self.classes)

    @weak_memoize
    def get_top_labels_query(self, count: int) -> TopKQuery:
        return TopKQuery(replace(self.scores, is_relative=False), count, self.classes)


def build_pairwise_model(moments: Moments, classes: Array, config: ModelConfig) -> tuple[PairwiseModel, Array]:
    """Return the `PairwiseModel` of `moments`, and a mask of the class pairs repaired despite having full rank.

    A pair's coefficients are S_w^-1 (m_b - m_a), where S_w is the sum of its two scatter matrices. Its threshold is
    the midpoint of the two means.
    """
    d = moments.feature_count
    pair_count = len(classes) * (len(classes) - 1) // 2
    check_memory((pair_count, d), "Pairwise directions", "Use LinearDiscriminantAnalysis.", 4)
    nonempty = moments.drop_empty_classes()
    units = compute_standardization(
        estimate_gaussian_parameters(
            RegularizedCovariance(pooling=float(moments.pooled and len(nonempty.weight_sums) == 2)), nonempty
        ),
        None,
    )
    first, second = (~np.tri(len(classes), dtype=bool)).nonzero()
    nonempty_mask = (moments.weight_sums[first] > 0) & (moments.weight_sums[second] > 0)
    coefficients = np.zeros((pair_count, d))
    ranks = np.zeros(pair_count, np.int64)
    pending_mask = nonempty_mask.copy()
    repaired_mask = np.zeros(pair_count, bool)
    repaired_full_rank_mask = np.zeros(pair_count, bool)

    def solve_batch(batch: slice) -> None:
        indices = well_sampled_pairs[batch]
        coefficients[indices], ranks[indices] = _solve_by_cholesky(moments, first[indices], second[indices], units)
        pending_mask[indices] = ranks[indices] < varying_count

    def solve_with_repair(index: int) -> None:
        a = first[index]
        b = second[index]
        pair_moments = moments.take_classes(np.array([a, b]))
        factors = factorize_covariances(
            estimate_gaussian_parameters(RegularizedCovariance(pooling=1.0), pair_moments), config.singular
        )
        if config.singular == "raise" and factors.ranks[0] < factors.direction_count:
            raise np.linalg.LinAlgError(
                f"The scatter of class {classes[a]} and class {classes[b]} is not full rank: its rank is "
                f"{factors.ranks[0]} of {factors.direction_count}. "
                'Use singular="floor", more samples or fewer features.'
            )
        whitened = whiten_vectors(
            factors.score_function, (moments.means[b] - moments.means[a])[None] / pair_moments.weight_sums.sum()
        )
        coefficients[index] = expand_columns(
            factors.score_function, apply_transposed_whitener(factors.score_function, whitened)
        )[0]
        ranks[index] = factors.ranks[0]
        repaired_mask[index] = factors.repaired[0]
        repaired_full_rank_mask[index] = factors.repaired_full_rank_mask[0]

    if not moments.pooled:  # most pairs need only a Cholesky factorization, which is batched
        varying_count = int((~units.constant_mask).sum())
        min_dof = get_min_degrees_of_freedom(varying_count) if config.singular == "floor" else varying_count
        pair_dof = moments.sample_counts[first] + moments.sample_counts[second] - 2
        well_sampled_pairs = (nonempty_mask & (pair_dof >= min_dof)).nonzero()[0]
        linear_algebra.map_matrix_batches(solve_batch, len(well_sampled_pairs), d * d)
    if pending_mask.any():
        linear_algebra.map_matrices(solve_with_repair, pending_mask.nonzero()[0].tolist(), d // 4)

    center = compute_center(nonempty.means, units.scales)
    offsets = moments.means - center
    thresholds = sum(np.einsum("ij,ij->i", coefficients, offsets[indices]) for indices in (first, second)) / 2
    # An empty class gets no vote from a pair with a nonempty class.
    biases = np.where(nonempty_mask, -thresholds, np.where(moments.weight_sums[second] > 0, 1.0, -1.0))
    # The margins are divided by the total weight, so the float32 error estimate is multiplied by it.
    feature_ranges = compute_feature_range(center, nonempty.means, units.scales) * moments.weight_sums.sum()
    hyperplanes = ScoreFunction(ScoreKind.LINEAR, center, np.arange(d), feature_ranges, coefficients, biases)
    return PairwiseModel(classes, hyperplanes, ranks, repaired_mask), repaired_full_rank_mask


def _solve_by_cholesky(moments: Moments, first: Array, second: Array, units: Standardization) -> tuple[Array, Array]:
    """Return the coefficients and ranks of the pairs (`first`, `second`). Coefficients are valid only at full rank."""
    scatter = moments.scatter.take_groups(first).to_matrices()
    scatter += moments.scatter.take_groups(second).to_matrices()
    covariances = Covariances(DenseScatter(scatter), 1 / (moments.weight_sums[first] + moments.weight_sums[second]))
    tolerances = units.pooled_tolerance + units.arithmetic_error * covariances.variances / units.scales**2
    columns = (~units.constant_mask).nonzero()[0]
    scaled = ScaledCovariances(covariances, units.scales, tolerances).select_coordinates(columns)
    differences = (moments.means[second] - moments.means[first])[:, columns, None] * covariances.weights[:, None, None]
    whiteners = scaled.cholesky.inverse_factors
    coefficients = np.zeros((len(first), moments.feature_count))
    coefficients[:, columns] = (whiteners.mT @ (whiteners @ differences))[:, :, 0]
    return coefficients, (scaled.cholesky.pivots > 0).sum(axis=1) * (scaled.singularity_measure < 1)
