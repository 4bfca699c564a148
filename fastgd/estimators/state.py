"""`FittedState`, the state of a fitted estimator, with `RepairWarning` and `NoStatisticsError`."""

import contextlib
import inspect
import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.threads import call_with_jobs
from fastgd.caching import get_lock
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.changes import Change
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.fitting.moments.scatter import build_diagonal_error
from fastgd.fitting.moments.subtraction import has_float32_errors
from fastgd.models.classifier import Classifier
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian import novelty
from fastgd.models.gaussian.class_updates import ClassUpdate
from fastgd.models.gaussian.dropped_columns import build_unregularized_model
from fastgd.models.gaussian.estimation import (
    build_gaussian_model,
    check_sample_counts,
    estimate_isotropic_covariance,
    resolve_covariance_estimator,
)
from fastgd.models.gaussian.float32_fit import check_remainder_accuracy
from fastgd.models.gaussian.linear_updates import LinearUpdate
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.pairwise import PairwiseModel, build_pairwise_model
from fastgd.models.gaussian.principal_axes import compute_principal_axes
from fastgd.models.missing.marginal import MarginalModel, RelativeMarginal
from fastgd.validation.class_subsets import bind_cost, bind_priors, reuse_binding
from fastgd.validation.dtypes import FLOAT64


class RepairWarning(UserWarning):
    """A full-rank covariance was estimated from too few rows, and was repaired (regularized).

    The predictions then differ from those of the unregularized model. `repaired_` identifies the classes, and
    ``singular="pinv"`` or ``singular="raise"`` disables the repair.

    Examples
    --------
    >>> import warnings
    >>> import fastgd
    >>> with warnings.catch_warnings(action="ignore", category=fastgd.RepairWarning):
    ...     model = fastgd.QuadraticDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1])
    """


class NoStatisticsError(ValueError, AttributeError):
    """The model was saved with `statistics=False`. As an AttributeError, it makes `hasattr` return False."""

    @classmethod
    def from_operation(cls, operation: str) -> NoStatisticsError:
        """Return the error for `operation`, the name of a method or attribute that needs the statistics."""
        return cls(
            f"{operation} needs the training statistics, but this model was saved with statistics=False. "
            "Load a file that was saved with statistics=True, or call fit."
        )


def get_caller_stacklevel() -> int:
    """Return the `stacklevel` that attributes a warning to the first caller outside fastgd."""
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fastgd."):
        frame = frame.f_back
        level += 1
    return level


def carry_over_config[Config: ModelConfig](
    config: Config, previous_config: ModelConfig, previous_classes: Array, classes: Array
) -> Config:
    """Return `config` for an update to `classes`. Once a class is gone, `priors` and `cost` are matched by label."""
    if config.priors is None and config.cost is None:
        return config
    priors = reuse_binding(config.priors, previous_config.priors)
    cost = reuse_binding(config.cost, previous_config.cost)
    if classes is not previous_classes and not np.isin(previous_classes, classes).all():
        priors = bind_priors(priors, previous_classes)
        cost = bind_cost(cost, previous_classes)
    return replace(config, priors=priors, cost=cost)


def _has_same_covariances(first: ModelConfig, second: ModelConfig) -> bool:
    names = ("method", "ddof", "singular", "tol")
    return first is second or all(getattr(first, name) == getattr(second, name) for name in names)


class InferenceMetadata(NamedTuple):
    """The `dtype` of the training data, which prediction needs after `save(..., statistics=False)`."""

    dtype: np.dtype


@dataclass(eq=False)
class FittedState:
    """Class statistics, the configuration at the time of fitting, and the models that are built lazily from them.

    Each batch creates a new instance, so concurrent predictions keep theirs and an interrupted batch has no effect.
    """

    statistics: ClassStatistics | None
    config: ModelConfig
    n_jobs: int | None
    estimate: CovarianceEstimate | None = None  # stored if computing it from the statistics is impossible or slow
    cached_model: Any = None  # set by the first access of `model`
    has_warned: bool = False  # whether a `RepairWarning` has been issued or is suppressed
    support: Array | None = None  # the inlier mask of a robust fit
    inference_metadata: InferenceMetadata | None = None  # set only if the statistics were not saved
    update: LinearUpdate | ClassUpdate | None = None  # the changes since an earlier model, if reusing it is faster

    @property
    def model(self) -> Any:
        """The `GaussianModel` or `PairwiseModel`. Raises ValueError if the statistics are insufficient."""
        if self.cached_model is None:
            with get_lock(self):
                if self.cached_model is None:
                    self.cached_model = call_with_jobs(self.n_jobs, self._build_model)
        return self.cached_model

    @cached_property
    def classifier(self) -> Classifier:
        """A model that need only have the labels and posteriors of `model`, which a small update can make faster."""
        if isinstance(update := self.update, LinearUpdate):
            assert self.statistics is not None
            classes = self.statistics._classes
            if result := call_with_jobs(self.n_jobs, update.build_classifier, self.moments, classes, self.config):
                classifier, self.update = result
                return classifier
            if update.is_in_use:
                self.update = None
        return cast(Classifier, self.model)

    @property
    def moments(self) -> Moments:
        assert self.statistics is not None
        return self.statistics._moments

    @property
    def dtype(self) -> np.dtype:
        """float32 if the training rows were float32, and otherwise float64."""
        if self.inference_metadata is not None:
            return self.inference_metadata.dtype
        return FLOAT64 if self.statistics is None else self.moments.dtype

    def to_inference_state(self) -> FittedState:
        """Return a state with the same model, and without the statistics, the estimate and the inlier mask."""
        return FittedState(
            None,
            self.config,
            self.n_jobs,
            cached_model=self.model,
            has_warned=True,
            inference_metadata=InferenceMetadata(self.dtype),
        )

    def check_has_statistics(self, operation: str) -> None:
        """Raise NoStatisticsError, naming `operation`, if the model was saved with `statistics=False`."""
        if self.inference_metadata is not None:
            raise NoStatisticsError.from_operation(operation)

    def try_build_model(self) -> FittedState:
        """Set `cached_model` and return `self`. The ValueError for too few rows in `partial_fit` is suppressed."""
        with contextlib.suppress(ValueError):
            self.cached_model = self.model
        return self

    def add_statistics(
        self, batch: ClassStatistics, config: ModelConfig, n_jobs: int | None, decay: float = 1.0
    ) -> FittedState:
        """Return a new state whose statistics include `batch`, after their weights are multiplied by `decay`."""
        statistics = self.get_updatable_statistics(batch, config, "partial_fit")
        rest = statistics if decay == 1 else call_with_jobs(n_jobs, statistics.__mul__, decay)
        total = call_with_jobs(n_jobs, rest.__add__, batch)
        return self._replace_statistics(total, config, n_jobs, Change(rest, batch, is_removal=False, decay=decay))

    def remove_statistics(self, batch: ClassStatistics, config: ModelConfig, n_jobs: int | None) -> FittedState:
        """Return a new state whose statistics exclude `batch`."""
        statistics = self.get_updatable_statistics(batch, config, "remove_samples")
        rest = call_with_jobs(n_jobs, statistics.__sub__, batch)
        state = self._replace_statistics(rest, config, n_jobs, Change(rest, batch, is_removal=True))
        if has_float32_errors(state.moments) and state.try_build_model().cached_model is not None:
            check_remainder_accuracy(state.moments, state.model)
        return state

    def get_updatable_statistics(self, batch: ClassStatistics, config: ModelConfig, operation: str) -> ClassStatistics:
        """Return `statistics`. Raise ValueError, naming `operation`, if they cannot be updated by `batch`."""
        self.check_has_statistics(operation)
        if self.statistics is None:
            raise ValueError(f"{operation} needs training statistics, which from_parameters does not set. Call fit.")
        if self.support is not None:
            raise ValueError(f"{operation} cannot follow a fit with robust=True, which omits the outliers. Call fit.")
        if self.statistics.pooled and not batch.pooled:
            raise ValueError(
                f"{operation} needs the scatter matrix of each class, but this model was fitted with pooled scatter. "
                "Create a new estimator, and call partial_fit for every batch."
            )
        if self.statistics.diagonal and not config.method.is_diagonal:
            raise build_diagonal_error()
        return self.statistics

    def _replace_statistics(
        self, statistics: ClassStatistics, config: ModelConfig, n_jobs: int | None, change: Change
    ) -> FittedState:
        assert self.statistics is not None
        config = carry_over_config(config, self.config, self.statistics._classes, statistics._classes)
        has_same_classes = len(change.rest._classes) == len(self.statistics._classes)
        update = self._get_update() if has_same_classes and _has_same_covariances(config, self.config) else None
        update = update and update.record_change(change)
        return FittedState(statistics, config, n_jobs, has_warned=self.has_warned, update=update)

    def _get_update(self) -> LinearUpdate | ClassUpdate | None:
        """Return the update to which the next change is added: the current one, or an empty one for `cached_model`."""
        update = self.update
        model = self.cached_model
        if type(model) is not GaussianModel or self.estimate is not None or isinstance(update, ClassUpdate):
            return update
        if update is not None and update.is_in_use:
            return update
        if not self.config.method.is_shared:
            return ClassUpdate.from_model(model, self.moments, self.config)
        return LinearUpdate.from_model(model, self.moments, self.config, is_repeated=update is not None)

    def compute_class_covariances(self) -> list[Array]:
        """Return each class's (d, d) covariance, after shrinkage and before any repair. A shared one is not copied."""
        self.check_has_statistics("covariance_")
        model: GaussianModel = self.model
        estimate = self.estimate or self.config.method.estimate_covariances(
            self.moments.drop_empty_classes(), None, self.config.ddof
        )
        matrices = list(estimate.covariances.to_matrices())
        if len(matrices) == 1:
            return matrices * len(model.classes)
        for absent_index in (~model.nonempty_mask).nonzero()[0]:
            matrices.insert(absent_index, np.zeros_like(matrices[0]))
        return matrices

    @cached_property
    def eigendecompositions(self) -> tuple[list[Array], list[Array]]:
        """The eigenvalues and eigenvectors of each class's covariance, after any repair."""
        model: GaussianModel = self.model
        return call_with_jobs(self.n_jobs, compute_principal_axes, model.factors, len(model.classes))

    @cached_property
    def relative_model(self) -> novelty.RelativeDistance:
        """The `RelativeDistance` model that `relative_distance` evaluates. It needs the training statistics."""
        self.check_has_statistics("relative_distance")
        if self.statistics is None:
            raise ValueError("relative_distance needs training statistics, which from_parameters does not set.")
        return call_with_jobs(
            self.n_jobs, novelty.fit_relative_distance, self.model, self.moments, self.config, self.estimate
        )

    @cached_property
    def unregularized_model(self) -> GaussianModel:
        """The model without repairs, whose distances have an exact null distribution."""
        model: GaussianModel = self.model
        novelty.check_exact_distribution(model, self.config.method.is_unregularized)
        if not model.factors.repaired.any():
            return model
        self.check_has_statistics("p_values of a repaired model")
        if self.statistics is None:
            return model
        return call_with_jobs(self.n_jobs, build_unregularized_model, model, self.moments, self.config)

    @cached_property
    def marginal_model(self) -> MarginalModel:
        """The version of `model` that accepts rows with missing values."""
        return MarginalModel(self.model)

    @cached_property
    def unregularized_marginal_model(self) -> MarginalModel:
        return (
            self.marginal_model if self.unregularized_model is self.model else MarginalModel(self.unregularized_model)
        )

    @cached_property
    def relative_marginal_model(self) -> RelativeMarginal:
        return RelativeMarginal(self.marginal_model, self.relative_model)

    def _build_model(self) -> GaussianModel | PairwiseModel:
        assert self.statistics is not None
        moments = self.moments
        classes = self.statistics._classes
        check_sample_counts(moments, self.config)
        if isinstance(self.update, ClassUpdate):
            updated_model, self.update = self.update.build_model(moments, classes, self.config) or (None, None)
            if updated_model is not None:
                return updated_model
        if self.config.pairwise:
            pairwise_model, repaired_mask = build_pairwise_model(moments, classes, self.config)
            self._warn_if_repaired(repaired_mask, "pairs of classes", pairwise_model.ranks.max())
            return pairwise_model
        if self.estimate is None and not isinstance(self.config.method, RegularizedCovariance):
            method = resolve_covariance_estimator(self.config.method, moments.drop_empty_classes())
            estimate = (
                None
                if isinstance(method, RegularizedCovariance)
                else method.estimate_covariances(moments.drop_empty_classes(), None, self.config.ddof)
            )
            vars(self).update(config=replace(self.config, method=method), estimate=estimate)  # one atomic update
        self.estimate = self.estimate or estimate_isotropic_covariance(self.config.method, moments)
        model = build_gaussian_model(moments, classes, self.config, self.estimate)
        self._warn_if_repaired(model.factors.repaired_full_rank_mask, "classes", model.factors.direction_count)
        return model

    def _warn_if_repaired(self, repaired_mask: Array, subject: str, dimension: int) -> None:
        """Issue a `RepairWarning` once, if any of `repaired_mask` is true. `subject` is the noun for its elements."""
        if self.has_warned or not repaired_mask.any():
            return
        assert self.statistics is not None
        sample_counts = self.moments.sample_counts
        if len(repaired_mask) == 1:
            cause = f"The data has {sample_counts.sum():.0f} rows"
            effect = "it was repaired"
        else:
            k = np.where(sample_counts > 0, sample_counts, np.inf).argmin()
            cause = f"Class {self.statistics._classes[k]} has {sample_counts[k]:.0f} rows"
            effect = f"{np.count_nonzero(repaired_mask)} {subject} of full rank were repaired"
        warnings.warn(
            f"{cause} for {dimension} features, too few for a reliable covariance estimate, so {effect} (see "
            'repaired_). For unregularized results, pass singular="pinv" or "raise" to an estimator that takes it.',
            RepairWarning,
            stacklevel=get_caller_stacklevel(),
        )
        self.has_warned = True

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "update"}
