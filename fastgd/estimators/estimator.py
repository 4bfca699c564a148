"""The base class of the estimators whose fitted state is built from class statistics."""

from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array, Data
from fastgd.estimators.hyperparameters import ConfigurableEstimator
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.config import ModelConfig
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.rows import MissingValueError, build_marginalization_error


class Estimator(ConfigurableEstimator):
    """An estimator that stores one `FittedState`, from which it derives every fitted attribute."""

    _stored_state: FittedState | None = None
    _bands: BandSchema = NO_BANDS

    @property
    def statistics_(self) -> ClassStatistics:
        """The `ClassStatistics` of all the training rows."""
        self._fitted_state.check_has_statistics("statistics_")
        if (statistics := self._fitted_state.statistics) is None:
            raise AttributeError("statistics_ is undefined for a model created by from_parameters.")
        return statistics

    @property
    def support_(self) -> Array:
        """The inlier mask of the training rows, of shape (n,). Defined only if ``robust=True``."""
        self._fitted_state.check_has_statistics("support_")
        if (support := self._fitted_state.support) is None:
            raise AttributeError("support_ needs a fit with robust=True.")
        return support.copy()

    def __sklearn_is_fitted__(self) -> bool:
        return self._stored_state is not None

    @property
    def _fitted_state(self) -> FittedState:
        if (state := self._stored_state) is None:
            check_is_fitted(self)
        assert state is not None
        return state

    @property
    def _model(self) -> Any:
        """The fitted model. Raises NotFittedError, an AttributeError, until `partial_fit` has sufficient rows."""
        state = self._fitted_state
        try:
            return state.model
        except ValueError as error:
            raise NotFittedError(str(error)) from error

    def _compute_statistics(
        self, X: Data, y: Data, sample_weight: Data, config: ModelConfig, operation: str
    ) -> ClassStatistics:
        """Return the `ClassStatistics` of `X`, `y` and `sample_weight`. The error for NaN in `X` names `operation`."""
        method = config.method
        diagonal = method.is_diagonal and any(map(method.uses_diagonal_scatter, np.shape(X)[-1:]))
        try:
            return ClassStatistics(X, y, sample_weight, pooled=method.is_shared, diagonal=diagonal, n_jobs=self.n_jobs)
        except MissingValueError:
            if self._allows_nan:
                raise build_marginalization_error(f"in {operation}, since EM needs all the rows in memory") from None
            raise

    def _build_state_from_statistics(self, statistics: ClassStatistics, config: ModelConfig) -> FittedState:
        statistics._check_nodata(self.nodata)
        return FittedState(statistics, config, self.n_jobs)

    def _finalize_fitted_state(self, state: FittedState) -> Self:
        """Build the model of `state`, and store `state` only if that succeeds."""
        model = state.model
        if state.statistics is None:
            return self._set_fitted_state(state, model.means.shape[1], None)
        return self._set_fitted_state(state, state.moments.feature_count, state.statistics._names)

    def _set_fitted_state(self, state: FittedState, feature_count: int, feature_names: Array | None) -> Self:
        """Store `state` atomically with respect to other threads and KeyboardInterrupt."""
        bands = NO_BANDS if state.statistics is None else state.statistics._bands
        name_attribute = {} if feature_names is None else {"feature_names_in_": feature_names}
        self.__dict__.update(_stored_state=state, _bands=bands, n_features_in_=feature_count, **name_attribute)
        if feature_names is None:
            self.__dict__.pop("feature_names_in_", None)
        return self
