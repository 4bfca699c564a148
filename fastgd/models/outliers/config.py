"""The hyperparameters of a detector."""

from dataclasses import dataclass, field
from typing import Literal

from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.config import ModelConfig

Threshold = Literal["auto", "gaussian"]


@dataclass(frozen=True)
class DetectorConfig(ModelConfig):
    """A model configuration with the false-alarm rate `contamination` and the source of the `threshold`."""

    method: RegularizedCovariance = field(default_factory=RegularizedCovariance)
    contamination: float = 0.01
    threshold: Threshold = "auto"

    @property
    def is_calibrated(self) -> bool:
        """Whether the threshold comes from held-out distances."""
        return self.threshold == "auto"

    def check_class_count(self, moments: Moments) -> None:
        """Raise ValueError unless `moments` has exactly one class, with more than one sample."""
        if len(moments.weight_sums) > 1:
            raise ValueError(
                f"MahalanobisDetector needs statistics with one class. Got {len(moments.weight_sums)} classes."
            )
        if moments.sample_counts[0] <= 1:
            raise ValueError("MahalanobisDetector needs more than 1 sample to estimate a covariance. Got n_samples=1.")
