"""Mixture discriminant analysis."""

import math
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils import check_random_state

from fastgd.arrays import Array, Data
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.error_hints import suggest_nan_remedies
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import (
    GAUSSIAN_CONSTRAINTS,
    NONNEGATIVE_REAL,
    POSITIVE_INTEGER,
    POSITIVE_REAL,
    UNIT_INTERVAL,
)
from fastgd.estimators.private import Interval, StrOptions
from fastgd.estimators.search_warnings import warn_about_unscored_classes
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.accumulation import Moments
from fastgd.models.mixture.components import CovarianceType
from fastgd.models.mixture.expectation_maximization import EMConfig
from fastgd.models.mixture.fitting import fit_mixture
from fastgd.models.mixture.model import MixtureModel
from fastgd.models.mixture.search import (
    DEFAULT_COMPONENT_COUNTS,
    DEFAULT_POOLINGS,
    DEFAULT_SHRINKAGES,
    MixtureGrid,
    select_covariance_types,
)
from fastgd.models.selection.training_set import prepare_training_set
from fastgd.models.selection.unscored_classes import find_unscored_classes
from fastgd.models.selection.validation_scores import DEFAULT_DFS, DEFAULT_TEMPERATURES
from fastgd.validation.nodata import NodataPolicy

Auto = Literal["auto"]
_AUTO_OPTION = StrOptions({"auto"})


@insert_shared_docs
class MixtureDiscriminantAnalysis(GaussianDiscriminant):
    """The Bayes classifier for classes that are Gaussian mixtures, fitted by EM.

    Each hyperparameter that is "auto" is selected by held-out log loss, so `cost` affects only `predict`.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The maximum number of components per class. A class starts with at most one per two distinct rows, or one per
        ten with "auto". A component whose weight vanishes is dropped.
    covariance : {"full", "shared", "low_rank", "auto"}, default="auto"
        A full covariance per component; one for all components, as in R's mda; or the `rank` leading eigenvectors of
        each component.
    pooling : float in [0, 1] or "auto", default="auto"
        The weight of the class's covariance in each full component covariance.
    shrinkage : positive float or "auto", default="auto"
        The multiple of the target that is added to every covariance.
    target : {"identity", "diagonal", "auto"}, default="auto"
        The identity times the mean pooled variance, or the diagonal matrix of pooled variances, which is invariant to
        column scales. The k-means initialization scales the columns in the same way.
    rank : int, default=20
        The number of eigenvectors per component if `covariance` is "low_rank".
    df : positive float or "auto", default="auto"
        The degrees of freedom of Student's t distribution, for prediction. EM always uses Gaussians.
    temperature : positive float or "auto", default="auto"
        The divisor of the log scores. Values above 1 give less confident posteriors.
    max_iter : int, default=10
        The maximum number of EM iterations.
    tol : float, default=1e-3
        EM stops when an iteration moves less than this fraction of the weight between components.
    random_state : int, RandomState or None, default=0
        An integer gives the same model for any number of threads and any row order.
    $priors
    $cost
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    n_components_ : ndarray of shape (K,)
        The number of components of each class.
    component_means_ : list of K ndarrays of shape (n_components_[k], d)
        The component means of each class.
    component_weights_ : list of K ndarrays of shape (n_components_[k],)
        The mixing weights within each class.
    best_params_ : dict
        The selected hyperparameters, as constructor arguments.
    cv_results_ : dict of ndarrays
        The evaluated candidates, with their held-out accuracy and log loss.
    n_iter_ : int
        The number of EM iterations.
    $gaussian_attributes

    Examples
    --------
    Each class of this XOR problem has two clusters.

    >>> from sklearn.datasets import make_blobs
    >>> from fastgd import MixtureDiscriminantAnalysis
    >>> centers = [[-5, -5], [-5, 5], [5, 5], [5, -5]]
    >>> X, clusters = make_blobs(400, centers=centers, random_state=0)
    >>> model = MixtureDiscriminantAnalysis(n_components=2).fit(X, clusters % 2)
    >>> model.predict(centers)
    array([0, 1, 0, 1])
    """

    _parameter_constraints = {
        "n_components": [POSITIVE_INTEGER, _AUTO_OPTION],
        "covariance": [StrOptions({"full", "shared", "low_rank", "auto"})],
        "pooling": [UNIT_INTERVAL, _AUTO_OPTION],
        "shrinkage": [POSITIVE_REAL, _AUTO_OPTION],
        "target": [StrOptions({"identity", "diagonal", "auto"})],
        "rank": [POSITIVE_INTEGER],
        "df": [Interval(Real, 0, math.inf, closed="right"), _AUTO_OPTION],
        "temperature": [POSITIVE_REAL, _AUTO_OPTION],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "tol": [NONNEGATIVE_REAL],
        "random_state": ["random_state"],
        **{name: constraints for name, constraints in GAUSSIAN_CONSTRAINTS.items() if name != "ddof"},
    }
    __metadata_request__fit = {"groups": True}
    _model: MixtureModel
    ddof = 0

    def __init__(
        self,
        n_components: int | Auto = "auto",
        *,
        covariance: CovarianceType | Auto = "auto",
        pooling: float | Auto = "auto",
        shrinkage: float | Auto = "auto",
        target: Literal["identity", "diagonal", "auto"] = "auto",
        rank: int = 20,
        df: float | Auto = "auto",
        temperature: float | Auto = "auto",
        max_iter: int = 10,
        tol: float = 1e-3,
        random_state: Any = 0,
        priors: Data = None,
        cost: Data = None,
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.covariance = covariance
        self.pooling = pooling
        self.shrinkage = shrinkage
        self.target = target
        self.rank = rank
        self.df = df
        self.temperature = temperature
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.priors = priors
        self.cost = cost
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @suggest_nan_remedies
    @insert_shared_docs
    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Select the hyperparameters that are "auto", and then run EM on all the rows.

        Parameters
        ----------
        $tuning_fit_parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_validated_config()
        data, statistics, groups, units = call_with_jobs(
            self.n_jobs, prepare_training_set, X, y, sample_weight, groups, self.nodata, True
        )
        if groups is not None and units.count_by_class().max() < 2:
            raise ValueError("groups puts each class in a single group, so no row can be held out and scored.")
        seed = int(check_random_state(self.random_state).randint(2**31))
        min_rows_per_component = 10 if self.n_components == "auto" else 2
        schedule = EMConfig(self.max_iter, self.tol, min_rows_per_component, seed)
        moments = statistics._moments
        options = self._build_search_space(moments)
        result = call_with_jobs(
            self.n_jobs, fit_mixture, data, moments, units, config, options, schedule, bool(self.verbose)
        )
        if result.trials:
            warn_about_unscored_classes(data.classes, find_unscored_classes(units, None, data.codes))
        config = replace(
            config, method=result.background_estimator, df=result.model.df, temperature=result.model.temperature
        )
        self._finalize_fitted_state(FittedState(statistics, config, self.n_jobs, cached_model=result.model))
        self.best_params_ = result.best_params
        self.cv_results_ = result.cv_results
        self.n_iter_ = result.iteration_count
        return self

    @property
    def n_components_(self) -> Array:
        """The number of components of each class, of shape (K,)."""
        return np.diff(self._model.class_starts)

    @property
    def component_means_(self) -> list[Array]:
        """For each class k, its component means, of shape ``(n_components_[k], d)``."""
        return np.split(self._model.means.copy(), self._model.class_starts[1:-1])

    @property
    def component_weights_(self) -> list[Array]:
        """For each class k, its mixing weights, of shape ``(n_components_[k],)``."""
        return np.split(self._model.component_weights.copy(), self._model.class_starts[1:-1])

    @property
    def ranks_(self) -> Array:
        """The minimum covariance rank among each class's components, of shape (K,)."""
        return self._reduce_by_class(np.minimum, self._model.factors.ranks)

    @property
    def repaired_(self) -> Array:
        """Whether the covariance of any component of each class was repaired, of shape (K,)."""
        return self._reduce_by_class(np.maximum, self._model.factors.repaired)

    def _reduce_by_class(self, reduction: np.ufunc, component_values: Array) -> Array:
        starts = self._model.class_starts
        return reduction.reduceat(np.resize(component_values, starts[-1]), starts[:-1])

    def _build_search_space(self, moments: Moments) -> MixtureGrid:
        covariance_types = _get_candidates(
            self.covariance, select_covariance_types(moments.feature_count, moments.sample_counts, self.rank)
        )
        return MixtureGrid(
            component_counts=_get_candidates(self.n_components, DEFAULT_COMPONENT_COUNTS),
            covariance_types=covariance_types,
            targets=_get_candidates(self.target, ("identity", "diagonal")),
            shrinkages=_get_candidates(self.shrinkage, DEFAULT_SHRINKAGES),
            poolings=_get_candidates(self.pooling, DEFAULT_POOLINGS if "full" in covariance_types else (0.0,)),
            dfs=_get_candidates(self.df, DEFAULT_DFS),
            temperatures=_get_candidates(self.temperature, DEFAULT_TEMPERATURES),
            rank=self.rank,
        )


def _get_candidates(value: Any, auto_candidates: Any) -> Any:
    return auto_candidates if value == "auto" else (value,)
