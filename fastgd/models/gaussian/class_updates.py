"""QDA's model after some classes have changed, with new factors for only those classes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.pipeline import factorize_covariances
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.changes import Change, match_labels
from fastgd.fitting.moments.scatter import DenseScatter
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import estimate_gaussian_parameters
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.score_function import ScoreKind, compute_center, compute_feature_range
from fastgd.validation.decision_parameters import check_cost, check_priors

_MIN_OPERATION_COUNT = 1 << 21  # K d^3, below which a factorization takes less time than the interpreter does
_MAX_MAGNITUDE_GROWTH = 4  # of a column since the last full factorization; its rank tolerance grows with the square
_MAX_SINGULARITY_MEASURE = 0.5 / _MAX_MAGNITUDE_GROWTH**2


@dataclass(frozen=True, eq=False)
class ClassUpdate:
    """The `factors` of an earlier model of `classes`, which are still valid for the classes in `is_unchanged`."""

    factors: Factorization
    classes: Array
    is_unchanged: Array
    ddof: float
    # Of the last model whose classes were all factorized.
    magnitudes: Array
    input_epsilon: float | Array

    @classmethod
    def from_model(cls, model: GaussianModel, moments: Moments, config: ModelConfig) -> Self | None:
        """Return the empty update of `model`, or None if the factors of its classes depend on each other."""
        method = config.method
        if type(method) is not RegularizedCovariance or method.pooling or not moments.weight_sums.all():
            return None
        class_count, d = moments.means.shape
        if class_count * d**3 < _MIN_OPERATION_COUNT or not _are_independent(model.factors):
            return None
        is_unchanged = np.ones(class_count, bool)
        return cls(model.factors, model.classes, is_unchanged, config.ddof, moments.magnitudes, moments.input_epsilon)

    def record_change(self, change: Change) -> ClassUpdate | None:
        """Return the update that includes `change`, or None if most classes have changed."""
        if change.decay != 1 and self.ddof:  # otherwise a decay leaves a covariance as it is
            return None
        labels = change.batch._classes[change.batch._moments.weight_sums > 0]
        is_unchanged = self.is_unchanged & ~np.isin(self.classes, labels)
        return replace(self, is_unchanged=is_unchanged) if 2 * is_unchanged.sum() >= len(is_unchanged) else None

    def build_model(
        self, moments: Moments, classes: Array, config: ModelConfig
    ) -> tuple[GaussianModel, ClassUpdate] | None:
        """Return the model for the current `moments` and its empty update, or None if it may need a repair."""
        is_comparable = np.all(moments.input_epsilon == self.input_epsilon) and moments.weight_sums.all()
        if not (is_comparable and (moments.magnitudes <= _MAX_MAGNITUDE_GROWTH * self.magnitudes).all()):
            return None
        sources, is_known = match_labels(self.classes, classes)
        changed = np.flatnonzero(~(is_known & self.is_unchanged[sources]))
        if not changed.size or (new_factors := self._factorize_classes(moments, changed, config)) is None:
            return None
        factors = _splice_factors(self.factors, sources, new_factors, changed, moments.means)
        priors = check_priors(config.priors, classes, moments.weight_sums)
        cost_matrix = check_cost(config.cost, classes)
        model = GaussianModel(classes, priors, cost_matrix, factors, moments.weight_sums, *config.model_arguments)
        return model, replace(self, factors=factors, classes=classes, is_unchanged=np.ones(len(classes), bool))

    def _factorize_classes(self, moments: Moments, class_indices: Array, config: ModelConfig) -> Factorization | None:
        """Return the factors of `class_indices` in the layout of `factors`, or None if they have none in it."""
        distance = self.factors.score_function
        selected = moments.take_classes(class_indices)
        if distance.kind is ScoreKind.WHITENED:
            selected.parts = (DenseScatter(selected.scatter.to_matrices()),)
        gaussians = estimate_gaussian_parameters(config.method, selected, config.ddof)
        factors = factorize_covariances(gaussians, config.singular, config.tol, distance.columns)
        new_distance = factors.score_function
        is_same_layout = new_distance.kind is distance.kind and np.array_equal(new_distance.columns, distance.columns)
        return factors if is_same_layout and _are_independent(factors) else None


def _are_independent(factors: Factorization) -> bool:
    """Return whether each class has its own factor of all columns, far from any repair."""
    distance = factors.score_function
    d = len(factors.scales)
    if factors.complement_terms or factors.repaired.any() or (factors.ranks < d).any():
        return False
    if distance.factors is None or distance.projection is not None or distance.block_counts is not None:
        return False
    if distance.kind is ScoreKind.DIAGONAL:
        return True
    measure = np.asarray(factors.singularity_measure)  # 0 if it is unknown, as in a loaded model
    return bool(distance.triangular and measure.min() > 0 and measure.max() < _MAX_SINGULARITY_MEASURE)


def _splice_factors(
    old: Factorization, sources: Array, new: Factorization, changed: Array, means: Array
) -> Factorization:
    """Return the factors `old[sources]` with those of `new` at the indices `changed`, and with the (K, d) `means`."""

    def splice_values(old_values: Array | float, new_values: Array | float) -> Array:
        values = np.broadcast_to(old_values, (len(old.ranks), *np.shape(old_values)[1:])).take(sources, axis=0)
        values[changed] = new_values
        return values

    distance = old.score_function
    new_distance = new.score_function
    assert distance.factors is not None and new_distance.factors is not None
    row_count = max(distance.factors.shape[1], new_distance.factors.shape[1])
    center = compute_center(means, old.scales)
    distance = replace(
        distance,
        center=center,
        feature_range=compute_feature_range(center, means, old.scales)[distance.columns],
        means=means,
        factors=splice_values(_pad_rows(distance.factors, row_count), _pad_rows(new_distance.factors, row_count)),
    )
    if distance.diagonal is not None and new_distance.diagonal is not None:
        distance.diagonal = splice_values(distance.diagonal, new_distance.diagonal)
    names = ("log_determinants", "dimensions", "ranks", "repaired", "singularity_measure")
    values = {name: splice_values(getattr(old, name), getattr(new, name)) for name in names}
    return Factorization(distance, (), old.scales, direction_count=old.direction_count, **values)


def _pad_rows(factors: Array, row_count: int) -> Array:
    padding = row_count - factors.shape[1]
    return np.pad(factors, [(0, 0), (0, padding), (0, 0)]) if padding else factors
