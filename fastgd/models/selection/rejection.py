"""The threshold and the distance scaling of `RejectingClassifier`, from held-out distances."""

from dataclasses import dataclass, field

import numpy as np

from fastgd.arrays import Array
from fastgd.models.missing.scaled_distances import DistanceScaling
from fastgd.models.selection.class_thresholds import estimate_class_thresholds
from fastgd.models.selection.missing_scales import ThinnedDistances, estimate_missing_scales, get_observed_levels
from fastgd.models.selection.thresholds import estimate_threshold
from fastgd.validation.labels import compute_sample_counts

_SUFFICIENT_TAIL_COUNT = 400  # held-out rows beyond the threshold, for a standard error of 5% of the rate
_MIN_SUFFICIENT_ROW_COUNT = 30_000  # bounds the standard error of a large rate by 0.003


@dataclass(eq=False)
class HeldOutDistances:
    """The outputs of the folds' models. Each list has one entry per fold, and is empty if it is not needed."""

    active_mask: Array  # (K,): the classes whose prior is positive
    feature_count: int = 0
    codes: list[Array] = field(default_factory=list)
    weights: list[Array] = field(default_factory=list)
    nearest_distances: list[Array] = field(default_factory=list)  # to the nearest active class
    class_distances: list[Array] = field(default_factory=list)  # (rows, K)
    observed_counts: list[Array] = field(default_factory=list)
    thinned_distances: list[ThinnedDistances] = field(default_factory=list)

    @property
    def active_scaling(self) -> DistanceScaling:
        """The `DistanceScaling` that excludes the classes outside `active_mask`, and scales the others by 1."""
        return DistanceScaling(None if self.active_mask.all() else self.active_mask.astype(np.float64))


class EffectiveSampleSize:
    """Kish's effective size, sum(w)**2 / sum(w**2), of the rows of the classes in `active_mask` (K,) added so far.

    Weights are divided by `weight_scale`, so that their squares cannot overflow.
    """

    def __init__(self, active_mask: Array, weight_scale: float) -> None:
        self._active_mask = active_mask
        self._weight_scale = weight_scale
        self._power_sums = np.zeros((2, len(active_mask)))

    def add_rows(self, codes: Array, weights: Array) -> None:
        """Add distinct rows with the class indices `codes` and positive `weights`, both (n,)."""
        weights = weights / self._weight_scale
        self._power_sums += [np.bincount(codes, weights**power, len(self._active_mask)) for power in (1, 2)]

    def is_sufficient(self, rate: float, per_class: bool) -> bool:
        """Return whether the rows determine the threshold at `rate` accurately: for every class, with `per_class`."""
        power_sums = self._power_sums[:, self._active_mask]
        sums, squared_sums = power_sums if per_class else power_sums.sum(axis=1)
        required_count = max(_SUFFICIENT_TAIL_COUNT / rate, _MIN_SUFFICIENT_ROW_COUNT)
        return bool(np.all((squared_sums > 0) & (sums**2 >= required_count * squared_sums)))


def calibrate_rejection(held_out: HeldOutDistances, rate: float) -> tuple[float, DistanceScaling, float]:
    """Return the threshold that rejects the fraction `rate` of `held_out`, its scaling, and the minimum rate.

    The minimum attainable rate is 1 / (n + 1) for n held-out samples.
    """
    weights = np.concatenate(held_out.weights)
    missing_scales = None
    divisors = np.ones(len(weights))
    if held_out.thinned_distances:
        missing_scales = estimate_missing_scales(
            held_out.thinned_distances, get_observed_levels(held_out.feature_count), rate
        )
        observed_counts = np.concatenate(held_out.observed_counts)
        divisors = missing_scales.take(observed_counts, mode="clip")
    threshold = estimate_threshold(np.concatenate(held_out.nearest_distances) / divisors, weights, rate)

    class_scales = held_out.active_scaling.class_scales
    if held_out.class_distances and threshold > 0:
        distances = np.concatenate(held_out.class_distances) / divisors[:, None]
        codes = np.concatenate(held_out.codes)
        defaults = threshold * held_out.active_mask
        class_scales = estimate_class_thresholds(distances, codes, weights, defaults, rate) / threshold
    min_rate = 1 / (float(compute_sample_counts(weights).sum()) + 1)
    return threshold, DistanceScaling(class_scales, missing_scales), min_rate
