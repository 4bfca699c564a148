"""The modified quadratic discriminant function."""

from dataclasses import replace

from fastgd.arrays import Data
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import (
    GAUSSIAN_CONSTRAINTS,
    MISSING_CONSTRAINT,
    POSITIVE_INTEGER,
    POSITIVE_REAL,
    MissingPolicy,
)
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.spiked import SpikedCovariance
from fastgd.fitting.moments.class_statistics import ClassStatistics, TrainingData
from fastgd.fitting.moments.scatter import is_low_rank_smaller
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.estimation import check_sample_counts, resolve_covariance_estimator
from fastgd.validation.nodata import NodataPolicy
from fastgd.validation.rows import Rows

# Per-class scatter matrices let `partial_fit` follow `fit`, but a large MQDF is chosen to avoid storing them.
_MAX_SCATTER_ELEMENT_COUNT = 1 << 20


@insert_shared_docs
class ModifiedQuadraticDiscriminant(IncrementalDiscriminant, GaussianDiscriminant):
    """QDA with each class's leading eigenvectors and one residual variance (MQDF, Kimura et al. 1987).

    Storage, and the work per row, are proportional to ``K * n_components * d``. The model depends on the column
    scales, so it suits features of one kind, such as pixels or embeddings. If ``K * d * d`` exceeds 2**20 and
    there are at least d + K rows, `fit` stores only the pooled scatter in `statistics_`, and neither `partial_fit` nor
    `remove_samples` can follow it.

    Parameters
    ----------
    n_components : int, default=20
        The maximum number of eigenvectors per class. Those whose eigenvalue is below the residual variance are
        dropped. Unless `residual_variance` is given, the sample size of each class also limits its number. With one
        for every nonconstant column and ``residual_variance=None``, the model is QDA.
    residual_variance : float, default=None
        The variance in all other directions, shared by the classes. The default is the mean eigenvalue, or the median
        over the classes of the last retained eigenvalue if that is smaller. It is at least 1e-10 times the largest
        eigenvalue.
    $priors
    $ddof
    $cost
    $missing
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    residual_variance_ : float
        The residual variance that was used.
    $gaussian_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fastgd import ModifiedQuadraticDiscriminant
    >>> X, y = load_digits(return_X_y=True)
    >>> model = ModifiedQuadraticDiscriminant(n_components=10).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.95
    True
    """

    _parameter_constraints = {
        "n_components": [POSITIVE_INTEGER],
        "residual_variance": [POSITIVE_REAL, None],
        **MISSING_CONSTRAINT,
        **GAUSSIAN_CONSTRAINTS,
    }

    def __init__(
        self,
        n_components: int = 20,
        *,
        residual_variance: float | None = None,
        priors: Data = None,
        ddof: float = 0,
        cost: Data = None,
        missing: MissingPolicy = "raise",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.residual_variance = residual_variance
        self.priors = priors
        self.ddof = ddof
        self.cost = cost
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @property
    def residual_variance_(self) -> float:
        """The variance in the directions orthogonal to the retained eigenvectors."""
        self._fitted_state.check_has_statistics("residual_variance_")
        _ = self._model  # building the model sets the estimate
        estimate = self._fitted_state.estimate
        loading = None if estimate is None else estimate.covariances.diagonal_loading
        return 0.0 if loading is None else float(loading[0, 0])

    def _build_config(self) -> ModelConfig:
        return replace(super()._build_config(), method=SpikedCovariance(self.n_components, self.residual_variance))

    def _build_state_from_rows(self, data: TrainingData, config: ModelConfig) -> FittedState:
        if isinstance(data.table, Rows) and not _can_store_scatter(len(data.classes), *data.table.shape):
            pooled_statistics = ClassStatistics._from_training_data(data, True, bool(self.verbose))
            check_sample_counts(pooled_statistics._moments, config)
            if isinstance(
                method := resolve_covariance_estimator(config.method, pooled_statistics._moments), SpikedCovariance
            ):
                estimate = method.estimate_covariances(pooled_statistics._moments, data, config.ddof)
                return FittedState(pooled_statistics, replace(config, method=method), self.n_jobs, estimate)
        return self._build_state_from_statistics(
            ClassStatistics._from_training_data(data, False, bool(self.verbose)), config
        )

    def _build_state_from_statistics(self, statistics: ClassStatistics, config: ModelConfig) -> FittedState:
        state = super()._build_state_from_statistics(statistics, config)
        class_count, feature_count = state.model.means.shape
        row_count = int(statistics._moments.scatter.row_counts.sum()) + class_count  # ignores the weights
        if not _can_store_scatter(class_count, row_count, feature_count) and state.estimate is not None:
            state.statistics = statistics._extend_classes(statistics._classes, pooled=True)
        return state


def _can_store_scatter(class_count: int, row_count: int, feature_count: int) -> bool:
    """Return whether the classes' scatter matrices are small, or have low-rank factors no larger than their sum's."""
    is_wide = is_low_rank_smaller(row_count - class_count, 1, feature_count)
    return is_wide or class_count * feature_count**2 <= _MAX_SCATTER_ELEMENT_COUNT
