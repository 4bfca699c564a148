"""The hyperparameters of `GaussianMixture`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastgd.arrays import Array
from fastgd.models.config import ModelConfig
from fastgd.models.density.smoothing import VariancePrior
from fastgd.models.mixture.parameters import MixtureCovarianceType

InitializationMethod = Literal["kmeans", "k-means++", "random", "random_from_data"]

_MAX_SAMPLE_ROW_COUNT = 20_000  # unless the model needs more
_MAX_SAMPLE_ELEMENT_COUNT = 1 << 22  # likewise
_SAMPLE_ROWS_PER_COMPONENT = 50
_SAMPLE_ROWS_PER_FEATURE = 4  # for each covariance matrix


class InitialValues(NamedTuple):
    """The validated `weights_init`, `means_init` and `precisions_init`. Those that are None are estimated."""

    weights: Array | None = None
    means: Array | None = None
    precisions: Array | None = None


@dataclass(frozen=True, kw_only=True)
class DensityConfig(ModelConfig):
    """The hyperparameters of a mixture for unlabeled rows."""

    component_count: int | None  # None if it is selected from the rows
    covariance_type: MixtureCovarianceType
    reg_covar: float
    convergence_tolerance: float
    max_iterations: int
    restart_count: int
    initialization: InitializationMethod
    allows_nan: bool
    initial_values: InitialValues = InitialValues()  # noqa: RUF009 (immutable)
    variance_prior: VariancePrior | None = None  # only where the component count is selected

    def compute_sample_capacity(self, feature_count: int) -> int:
        """Return the maximum row count of a sample for initialization and selection, with `feature_count` columns."""
        component_count = self.component_count or 1
        matrix_count = {"full": component_count, "tied": 1}.get(self.covariance_type, 0)
        return max(
            min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ELEMENT_COUNT // feature_count),
            _SAMPLE_ROWS_PER_COMPONENT * component_count,
            _SAMPLE_ROWS_PER_FEATURE * feature_count * matrix_count,
        )
