"""`GaussianMixture`, a replacement for scikit-learn's class of that name."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self, cast

import numpy as np
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.threads import call_with_jobs
from fastgd.caching import get_lock
from fastgd.estimators import queries
from fastgd.estimators.columns import align_raster, read_table
from fastgd.estimators.density_state import (
    COVARIANCE_ATTRIBUTES,
    PARAMETER_ATTRIBUTES,
    DensityState,
    ParameterAttribute,
    build_assigned_parameters,
    has_all_parameters,
)
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.error_hints import suggest_nan_remedies
from fastgd.estimators.estimator import Estimator
from fastgd.estimators.hyperparameters import (
    COMMON_CONSTRAINTS,
    MISSING_CONSTRAINT,
    NONNEGATIVE_REAL,
    POSITIVE_INTEGER,
    MissingPolicy,
)
from fastgd.estimators.incremental import check_decay
from fastgd.estimators.prediction import evaluate_query
from fastgd.estimators.private import Interval, StrOptions, check_mixture_parameters
from fastgd.estimators.state import get_caller_stacklevel
from fastgd.models.density import streaming
from fastgd.models.density.config import DensityConfig, InitializationMethod, InitialValues
from fastgd.models.density.fitting import fit_density, resume_fit
from fastgd.models.density.model import count_parameters, find_dominated_columns
from fastgd.models.density.reporting import Reporter
from fastgd.models.density.rows import RowSummary, build_no_rows_error, read_training_rows, sum_row_scores
from fastgd.models.gaussian.sampling import draw_samples
from fastgd.models.mixture.expectation_maximization import EMResult
from fastgd.scoring.queries import Query
from fastgd.validation import rasters
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.dtypes import FLOAT64
from fastgd.validation.feature_names import get_feature_names, name_error_columns
from fastgd.validation.nodata import NodataPolicy

_DEFAULT_REG_COVAR = 1e-6


@insert_shared_docs
class GaussianMixture(DensityMixin, Estimator):
    """A mixture of Gaussians for unlabeled rows, fitted by expectation-maximization (EM).

    It has the parameters, attributes and methods of `sklearn.mixture.GaussianMixture`.

    Parameters
    ----------
    n_components : int or "auto", default=1
        The number of components, K. "auto" selects up to 100 by the Bayesian information criterion, and
        keeps the variances of discrete columns from collapsing.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        A matrix for each component, one shared matrix, a diagonal for each component, or a variance for each.
    tol : float, default=1e-3
        EM stops once the mean log likelihood changes by less than this.
    reg_covar : float, default=1e-6
        Added to every variance. A covariance that is still numerically singular gets a further ridge.
    max_iter : int, default=100
        The maximum number of EM iterations for each initialization.
    n_init : int, default=1
        The number of initializations. The result with the highest `lower_bound_` is retained.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}, default="kmeans"
        The initialization: k-means clusters, k-means++ centers, random responsibilities, or random rows as centers.
    weights_init : array-like of shape (K,), default=None
        Initial mixing weights, in place of those of `init_params`.
    means_init : array-like of shape (K, d), default=None
        Initial means.
    precisions_init : array-like with the shape of `covariances_`, default=None
        Initial inverse covariances.
    random_state : int, RandomState or None, default=None
        Seeds the initialization and `sample`.
    warm_start : bool, default=False
        Whether `fit` continues from the fitted parameters, with `n_init` ignored.
    verbose : int or bool, default=0
        1 prints the iterations, and 2 adds times and changes. True shows progress bars instead, which needs the
        ``progress`` extra.
    verbose_interval : int, default=10
        The number of iterations between two printed lines.
    $missing
    $nodata
    $n_jobs

    Attributes
    ----------
    weights_ : ndarray of shape (K,)
        The mixing weights. This and the next four attributes may be assigned, also on an unfitted estimator.
    means_ : ndarray of shape (K, d)
        The means.
    covariances_ : ndarray of shape (K, d, d), (d, d), (K, d) or (K,)
        The covariances, for the types "full", "tied", "diag" and "spherical".
    precisions_ : ndarray with the shape of `covariances_`
        The inverse covariances.
    precisions_cholesky_ : ndarray with the shape of `covariances_`
        Upper-triangular U with ``U @ U.T`` equal to each precision matrix, or the inverse standard deviations.
    n_components_ : int
        The number of components, K.
    converged_ : bool
        Whether EM stopped because of `tol`.
    n_iter_ : int
        The number of EM iterations of the retained run.
    lower_bound_ : float
        The mean log likelihood of the training rows before the last M step.
    lower_bounds_ : list of float
        That value for each iteration.
    $feature_attributes

    Examples
    --------
    >>> from fastgd import GaussianMixture
    >>> X = [[0.0], [1.0], [2.0], [10.0], [11.0], [12.0]]
    >>> model = GaussianMixture(2, means_init=[[0], [10]]).fit(X, sample_weight=[1, 1, 1, 3, 3, 3])
    >>> model.weights_.round(2), model.means_.ravel().round(2)
    (array([0.25, 0.75]), array([ 1., 11.]))
    >>> model.predict([[3.0], [9.0]])
    array([0, 1])
    """

    _parameter_constraints = {
        "n_components": [POSITIVE_INTEGER, StrOptions({"auto"})],
        "covariance_type": [StrOptions({"full", "tied", "diag", "spherical"})],
        "tol": [NONNEGATIVE_REAL],
        "reg_covar": [NONNEGATIVE_REAL],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "n_init": [POSITIVE_INTEGER],
        "init_params": [StrOptions({"kmeans", "k-means++", "random", "random_from_data"})],
        "weights_init": ["array-like", None],
        "means_init": ["array-like", None],
        "precisions_init": ["array-like", None],
        "random_state": ["random_state"],
        "warm_start": ["boolean"],
        "verbose_interval": [POSITIVE_INTEGER],
        **MISSING_CONSTRAINT,
        **COMMON_CONSTRAINTS,
    }
    _stored_state: DensityState | None = None
    weights_ = ParameterAttribute()
    means_ = ParameterAttribute()
    covariances_ = ParameterAttribute()
    precisions_ = ParameterAttribute()
    precisions_cholesky_ = ParameterAttribute()

    def __init__(
        self,
        n_components: int | Literal["auto"] = 1,
        *,
        covariance_type: Literal["full", "tied", "diag", "spherical"] = "full",
        tol: float = 1e-3,
        reg_covar: float = _DEFAULT_REG_COVAR,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: InitializationMethod = "kmeans",
        weights_init: Data = None,
        means_init: Data = None,
        precisions_init: Data = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: Any = 0,
        verbose_interval: int = 10,
        missing: MissingPolicy = "raise",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.missing = missing
        self.nodata = nodata
        self.n_jobs = n_jobs

    @suggest_nan_remedies
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit the mixture by EM. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Training rows. Masked rows are skipped. A Dask array is read once, and then once for each iteration.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        call_with_jobs(self.n_jobs, self._fit_rows, X, sample_weight, self._get_density_config())
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit the mixture, and return the most probable component of each training row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.

        Returns
        -------
        labels : array of shape (...)
        """
        return self.fit(X, y, sample_weight).predict(X)

    @suggest_nan_remedies
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None, *, decay: float = 1.0) -> Self:
        """Add a batch of rows atomically, by incremental EM in bounded memory.

        A sample of the rows is retained, on which the mixture is fitted again if later batches differ from earlier
        ones. After `fit` or `load`, draws from the mixture represent the earlier rows in that sample.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Training rows. A batch without a usable row has no effect.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.
        decay : float in [0, 1], default=1.0
            The factor for the weights of all earlier rows.

        Returns
        -------
        self : object
            The updated estimator.
        """
        decay = check_decay(decay)
        config = self._get_density_config()
        if not config.max_iterations:
            raise ValueError("partial_fit needs max_iter >= 1, since a batch enters through an E step. Got max_iter=0.")
        with get_lock(self):
            call_with_jobs(self.n_jobs, self._add_batch, X, sample_weight, decay, config)
        return self

    def predict(self, X: Data) -> Data:
        """Return the most probable component of each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        labels : array of shape (...)
        """
        return self._evaluate_mixture(queries.get_labels, X)

    def predict_proba(self, X: Data) -> Data:
        """Return the posterior probability of each component.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        probabilities : array of shape (..., K)
        """
        return self._evaluate_mixture(queries.get_probabilities, X)

    def predict_log_proba(self, X: Data) -> Data:
        """Return the log posterior probability of each component.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        log_probabilities : array of shape (..., K)
        """
        return self._evaluate_mixture(queries.get_log_probabilities, X)

    def score_samples(self, X: Data) -> Data:
        """Return the log density of the mixture at each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        log_densities : array of shape (...)
        """
        return self._evaluate_mixture(queries.get_log_density, X)

    def mahalanobis(self, X: Data) -> Data:
        """Return the squared Mahalanobis distance of each row to each component.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        distances : array of shape (..., K)
        """
        return self._evaluate_mixture(queries.get_distances, X)

    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """Return the mean log density of the unmasked rows.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.

        Returns
        -------
        log_likelihood : float
        """
        log_likelihood, weight_sum = self._compute_log_likelihood(X, sample_weight)
        return log_likelihood / weight_sum

    def bic(self, X: Data, sample_weight: Data = None) -> float:
        """Return the Bayesian information criterion, ``-2 log L + p log n`` for p free parameters.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        sample_weight : array-like of shape (...), default=None
            Frequency weights, whose sum is n.

        Returns
        -------
        bic : float
            Lower is better.
        """
        log_likelihood, weight_sum = self._compute_log_likelihood(X, sample_weight)
        return -2 * log_likelihood + self._n_parameters() * math.log(weight_sum)

    def aic(self, X: Data, sample_weight: Data = None) -> float:
        """Return Akaike's information criterion, ``-2 log L + 2 p`` for p free parameters.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        sample_weight : array-like of shape (...), default=None
            Frequency weights.

        Returns
        -------
        aic : float
            Lower is better.
        """
        return -2 * self._compute_log_likelihood(X, sample_weight)[0] + 2 * self._n_parameters()

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Draw random rows from the mixture, seeded by `random_state`.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.

        Returns
        -------
        X : ndarray of shape (n_samples, d)
            The rows, sorted by component.
        labels : ndarray of shape (n_samples,)
            The component of each row.
        """
        model = self._fitted_state.model
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(f"Invalid value for 'n_samples': {n_samples!r}. It must be a positive integer.")
        X, labels = call_with_jobs(self.n_jobs, draw_samples, model, n_samples, self._draw_seed())
        order = labels.argsort(kind="stable")
        return X[order], labels[order]

    @property
    def n_components_(self) -> int:
        """The number of components."""
        return len(self._fitted_state.parameters.weights)

    def _n_parameters(self) -> int:  # scikit-learn's name, which is widely used although it is private
        return count_parameters(self._fitted_state.parameters)

    def __sklearn_is_fitted__(self) -> bool:
        return self._stored_state is not None or has_all_parameters(self.__dict__)

    @property
    def _shows_progress(self) -> bool:
        return self.verbose is True

    @property
    def _fitted_state(self) -> DensityState:
        if not PARAMETER_ATTRIBUTES.isdisjoint(vars(self)) and self.__sklearn_is_fitted__():
            with get_lock(self):
                self._apply_assigned_attributes()
        return cast(DensityState, super()._fitted_state)

    def _apply_assigned_attributes(self) -> None:
        """Replace the fitted state if a parameter attribute has been assigned or modified."""
        attributes = self.__dict__
        if (state := self._stored_state) is None:
            assigned = {name: attributes[name] for name in PARAMETER_ATTRIBUTES.intersection(attributes)}
        elif not (assigned := state.find_assigned_attributes(attributes)):
            return
        config = self._get_density_config()
        previous = None if state is None else state.parameters
        parameters = build_assigned_parameters(assigned, previous, config.covariance_type)
        if not assigned.keys().isdisjoint(COVARIANCE_ATTRIBUTES):
            for name in set(COVARIANCE_ATTRIBUTES).difference(assigned):
                attributes.pop(name, None)  # it is derived from the assigned one
        values = {name: np.array(attributes[name]) for name in PARAMETER_ATTRIBUTES.intersection(attributes)}
        dtype = FLOAT64 if state is None else state.dtype
        state = DensityState(
            None, config, self.n_jobs, parameters=parameters, attribute_dtype=dtype, attribute_values=values
        )
        attributes.update(_stored_state=state, n_features_in_=parameters.means.shape[1])

    def _build_config(self) -> DensityConfig:
        return DensityConfig(
            component_count=None if self.n_components == "auto" else int(self.n_components),
            covariance_type=self.covariance_type,
            reg_covar=float(self.reg_covar),
            convergence_tolerance=float(self.tol),
            max_iterations=int(self.max_iter),
            restart_count=int(self.n_init),
            initialization=self.init_params,
            allows_nan=self._allows_nan,
        )

    def _get_density_config(self) -> DensityConfig:
        return cast(DensityConfig, self._get_validated_config())

    def _add_initial_values(self, config: DensityConfig, feature_count: int) -> DensityConfig:
        """Return `config` with the validated `weights_init`, `means_init` and `precisions_init`."""
        if self.weights_init is None and self.means_init is None and self.precisions_init is None:
            return config
        if config.component_count is None:
            raise ValueError('n_components="auto" excludes weights_init, means_init and precisions_init.')
        weights, means, precisions = map(dispatch.to_host, (self.weights_init, self.means_init, self.precisions_init))
        values = check_mixture_parameters(
            weights, means, precisions, config.covariance_type, config.component_count, feature_count
        )
        return replace(config, initial_values=InitialValues(*values))

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, Integral):  # seeding a RandomState takes a large part of a small fit
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _get_previous_state(self, config: DensityConfig, operation: str) -> DensityState | None:
        """Return the fitted state from which `operation` continues, or None. It must be of the form of `config`."""
        if not self.__sklearn_is_fitted__():
            return None
        state = self._fitted_state
        count = len(state.parameters.weights)
        covariance_type = state.parameters.covariance_type
        if config.component_count not in (None, count) or config.covariance_type != covariance_type:
            raise ValueError(
                f"{operation} continues a fit with n_components={count} and covariance_type={covariance_type!r}. Got "
                f"n_components={self.n_components!r} and covariance_type={self.covariance_type!r}. Use a new estimator."
            )
        return state

    def _read_input(self, X: Data, is_aligned: bool) -> tuple[Data, Array | None, BandSchema]:
        """Return `X` as a table, with its feature names and bands. With `is_aligned`, they are those of the fit."""
        if rasters.is_raster(X):
            raster = align_raster(self, X) if is_aligned else rasters.open_raster(X)
            table = raster.read_pixels(self._allows_nan)
            bands = raster.schema
        else:
            table = read_table(self, X) if is_aligned else dispatch.to_table(X, queries=not hasattr(type(X), "tocsr"))
            bands = NO_BANDS
        if is_aligned:
            return table, vars(self).get("feature_names_in_"), self._bands.merge_schema(replace(bands, labels=None))
        return table, bands.feature_names if bands.is_raster else get_feature_names(X), bands

    @limit_blas_threads
    def _fit_rows(self, X: Data, sample_weight: Data, config: DensityConfig) -> None:
        previous = self._get_previous_state(config, "warm_start=True") if self.warm_start else None
        table, names, bands = self._read_input(X, previous is not None)
        config = self._add_initial_values(config, table.shape[-1])
        seed = self._draw_seed()
        reporter = Reporter(self.verbose, self.verbose_interval)
        with name_error_columns(names):
            rows = read_training_rows(table, dispatch.align_layers(X, None, sample_weight)[1], config, seed)
            if rows is None:
                raise build_no_rows_error()
            rows.summary.check_columns(config)
        _check_sample_count(rows.summary, config.component_count or 1)
        rng = np.random.default_rng(seed)
        if previous is None:
            result = fit_density(rows, config, rng, reporter)
        else:
            lower_bound = vars(self).get("lower_bound_", -math.inf)
            result = resume_fit(rows, previous.parameters, config, rng, reporter, lower_bound)
        _warn_about_result(result, config)
        self._store_result(result, rows.summary, None, config, names, bands)

    @limit_blas_threads
    def _add_batch(self, X: Data, sample_weight: Data, decay: float, config: DensityConfig) -> None:
        previous = self._get_previous_state(config, "partial_fit")
        if previous is not None and previous.component_moments is None and decay:
            raise ValueError(
                "partial_fit needs the training statistics, which are absent after save(statistics=False), max_iter=0 "
                "or an assignment to the parameters. Call fit with warm_start=True first."
            )
        table, names, bands = self._read_input(X, previous is not None)
        config = self._add_initial_values(config, table.shape[-1])
        history = None if previous is None else previous.history
        rng = np.random.default_rng([self._draw_seed(), 0 if history is None else int(history.row_count)])
        reporter = Reporter(self.verbose, self.verbose_interval)
        with name_error_columns(names):
            weights = dispatch.align_layers(X, None, sample_weight)[1]
            if (rows := read_training_rows(table, weights, config, int(rng.integers(2**31)))) is None:
                return
            summary = rows.summary if previous is None or not decay else previous.summary.merge_summary(rows.summary)
            summary.check_columns(config)
        if previous is None or not decay:
            result, stream = streaming.start_stream(rows, config, rng, reporter)
        else:
            assert previous.component_moments is not None
            stream = previous.stream or streaming.resume_stream(previous.parameters, previous.summary, config, rng)
            result, stream = streaming.add_batch(
                previous.parameters, previous.component_moments, stream, rows, decay, config, rng, reporter
            )
        self._store_result(result, summary, stream, config, names, bands)

    def _store_result(
        self,
        result: EMResult,
        summary: RowSummary,
        stream: streaming.Stream | None,
        config: DensityConfig,
        names: Array | None,
        bands: BandSchema,
    ) -> None:
        state = DensityState(
            None,
            config,
            self.n_jobs,
            parameters=result.parameters,
            attribute_dtype=summary.dtype,
            component_moments=result.moments,
            history=summary.history,
            stream=stream,
        )
        self._store_state(state, result.lower_bounds, result.converged, names, bands)

    def _store_state(
        self, state: DensityState, lower_bounds: list[float], converged: bool, names: Array | None, bands: BandSchema
    ) -> None:
        """Replace all fitted attributes, atomically with respect to other threads and KeyboardInterrupt."""
        attributes = {
            "_stored_state": state,
            "_bands": bands,
            "n_features_in_": state.parameters.means.shape[1],
            "converged_": bool(converged),
            "n_iter_": len(lower_bounds),
            "lower_bound_": lower_bounds[-1] if lower_bounds else -math.inf,
            "lower_bounds_": lower_bounds,
        }
        if names is not None:
            attributes["feature_names_in_"] = names
        stale_names = PARAMETER_ATTRIBUTES | {"feature_names_in_"}
        with get_lock(self):
            self.__dict__ = {name: value for name, value in vars(self).items() if name not in stale_names} | attributes

    def _get_query_model(self) -> Any:
        state = self._fitted_state
        return state.marginal_model if self._allows_nan else state.model

    @suggest_nan_remedies
    def _evaluate_mixture(self, get_query: Callable[[Any], Query], X: Data) -> Data:
        return evaluate_query(self, get_query, self._get_query_model(), X, "component")

    @suggest_nan_remedies
    def _compute_log_likelihood(self, X: Data, sample_weight: Data) -> tuple[float, float]:
        """Return the weighted sum of the log densities of the unmasked rows of `X`, and the sum of their weights."""
        model = self._get_query_model()
        table, _, _ = self._read_input(X, True)
        log_densities = dispatch.run_query(queries.get_log_density, model, table, self.n_jobs, self._shows_progress)
        return sum_row_scores(log_densities, dispatch.align_layers(X, None, sample_weight)[1])


def _check_sample_count(summary: RowSummary, component_count: int) -> None:
    sample_count = int(max(summary.history.row_count, summary.weight_sum))  # a weight is a frequency
    if sample_count < component_count:
        raise ValueError(
            f"Expected n_samples >= n_components but got n_components = {component_count}, n_samples = {sample_count}"
        )
    if sample_count < 2:
        raise ValueError("GaussianMixture needs at least 2 samples to estimate a covariance. Got 1 sample.")


def _warn_about_result(result: EMResult, config: DensityConfig) -> None:
    """Warn if EM did not converge, or if the default `reg_covar` dominates the variance of a column."""
    if not config.max_iterations:
        return
    if not result.converged:
        warnings.warn(  # scikit-learn's message, so that existing filters match it
            "Best performing initialization did not converge. Try different init parameters, or increase max_iter, "
            "tol, or check for degenerate data.",
            ConvergenceWarning,
            stacklevel=get_caller_stacklevel(),
        )
    if config.reg_covar == _DEFAULT_REG_COVAR:
        for column in find_dominated_columns(result.parameters, config.reg_covar)[:1]:
            warnings.warn(
                f"Column {column} of X has a variance below reg_covar={config.reg_covar}, so the mixture cannot "
                "resolve it. Rescale X, or set a smaller reg_covar.",
                stacklevel=get_caller_stacklevel(),
            )
