"""Regularized discriminant analysis with a built-in hyperparameter search."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self, cast

import numpy as np
from sklearn.utils.metadata_routing import get_routing_for_object

from fastgd.arrays import Array, Data
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.error_hints import suggest_nan_remedies
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import GAUSSIAN_CONSTRAINTS
from fastgd.estimators.private import StrOptions
from fastgd.estimators.search_warnings import warn_about_unscored_classes
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.predictive import PredictiveCovariance, has_small_classes
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.models.selection.grid_search import PARAMETER_NAMES, ParameterGrid, add_params_column, search_grid
from fastgd.models.selection.splits import DEFAULT_FOLD_COUNT, make_folds
from fastgd.models.selection.training_set import prepare_training_set
from fastgd.models.selection.unscored_classes import find_unscored_classes
from fastgd.models.selection.validation_scores import DEFAULT_DFS, DEFAULT_TEMPERATURES
from fastgd.validation.nodata import NodataPolicy

# A small positive pooling gives every class some variance in every column, so that no candidate is singular.
POOLINGS = (0.001, 0.05, 0.25, 0.6, 1.0)
SHRINKAGES = (
    *(0.0, 1e-6, 1e-5, 3e-5, 1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.003, 0.005, 0.007, 0.01, 0.015, 0.02, 0.03),
    *(0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0),
)
TARGETS = ("identity", "diagonal")


@insert_shared_docs
class RegularizedDiscriminantAnalysisCV(GaussianDiscriminant):
    """`RegularizedDiscriminantAnalysis` with hyperparameters selected and posteriors calibrated on held-out rows.

    A grid of up to 48 candidates is searched exhaustively, and a larger one from coarse to fine. With much
    data, that search uses a part of the held-out rows, and its three best candidates are compared on all of them.

    Parameters
    ----------
    poolings : sequence of floats in [0, 1], default=(0.001, 0.05, 0.25, 0.6, 1.0)
        The candidate values of ``pooling``.
    shrinkages : sequence of floats in [0, 1], default=32 values from 0 to 1
        The candidate values of ``shrinkage``.
    targets : sequence of {"identity", "diagonal"}, default=("identity", "diagonal")
        The candidate values of ``target``.
    dfs : sequence of positive floats
        The candidate values of ``df``. ``(inf,)`` keeps the classes Gaussian. The signature shows the default.
    temperatures : sequence of positive floats
        The candidate values of ``temperature``. ``(1,)`` disables temperature scaling. Each candidate gets the ``df``
        and ``temperature`` with the lowest held-out log loss. The signature shows the default.
    predictive : "auto" or bool, default="auto"
        The ``predictive`` of every candidate. "auto" is True if a class has at most 20 rows, at most half as many as
        the class of the average row, and about as many as there are features or fewer.
    cv : int, splitter or iterable of splits, default=None
        None leaves out each row together with its duplicates, in closed form; on large data it scores a seeded sample
        of the rows. With ``groups``, None means five folds. An integer gives stratified, shuffled folds that keep
        duplicates and groups together. Other splits are used as given. A row is not scored in a split whose training
        rows lack its class, and a warning names the classes that no split scores.
    scoring : {"accuracy", "neg_log_loss"}, default="accuracy"
        The selection criterion. The other one breaks ties. Held-out classes are weighted by their priors. With `cost`,
        accuracy is one minus the mean cost, as a fraction of the cost of the most expensive error.
    $priors
    $ddof
    $cost
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    pooling_ : float
        The selected ``pooling``.
    shrinkage_ : float
        The selected ``shrinkage``.
    target_ : str
        The selected ``target``.
    df_ : float
        The selected ``df``.
    temperature_ : float
        The selected ``temperature``.
    predictive_ : bool
        Whether the model has ``predictive=True``.
    best_params_ : dict
        Those five values, and ``predictive`` if it is True, as arguments for `RegularizedDiscriminantAnalysis`.
    best_score_ : float
        The held-out score of the selected candidate. A class with only one distinct row cannot be held out, and
        counts as misclassified.
    best_index_ : int
        The index of the selected candidate in `cv_results_`.
    cv_results_ : dict of ndarrays
        The evaluated candidates, in the layout of ``GridSearchCV``. `fastgd.plot.SearchDisplay` plots it. If some
        were scored on only a part of the held-out rows, the column "is_estimated" marks them.
    $gaussian_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from fastgd import RegularizedDiscriminantAnalysisCV
    >>> model = RegularizedDiscriminantAnalysisCV().fit(*load_wine(return_X_y=True))
    >>> sorted(model.best_params_)
    ['df', 'pooling', 'shrinkage', 'target', 'temperature']
    >>> model.best_score_ > 0.98
    True
    """

    _parameter_constraints = {
        "poolings": ["array-like"],
        "shrinkages": ["array-like"],
        "targets": ["array-like"],
        "dfs": ["array-like"],
        "temperatures": ["array-like"],
        "predictive": ["boolean", StrOptions({"auto"})],
        "cv": ["cv_object"],
        "scoring": [StrOptions({"accuracy", "neg_log_loss"})],
        **GAUSSIAN_CONSTRAINTS,
    }
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        poolings: Data = POOLINGS,
        shrinkages: Data = SHRINKAGES,
        targets: Data = TARGETS,
        *,
        dfs: Data = DEFAULT_DFS,
        temperatures: Data = DEFAULT_TEMPERATURES,
        predictive: Literal["auto"] | bool = "auto",
        cv: Any = None,
        scoring: Literal["accuracy", "neg_log_loss"] = "accuracy",
        priors: Data = None,
        ddof: float = 0,
        cost: Data = None,
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.poolings = poolings
        self.shrinkages = shrinkages
        self.targets = targets
        self.dfs = dfs
        self.temperatures = temperatures
        self.predictive = predictive
        self.cv = cv
        self.scoring = scoring
        self.priors = priors
        self.ddof = ddof
        self.cost = cost
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @suggest_nan_remedies
    @insert_shared_docs
    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Search the hyperparameters, and then fit the best candidate to all the rows.

        Parameters
        ----------
        $tuning_fit_parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_validated_config()
        grid = self._build_grid()
        data, statistics, groups, units = call_with_jobs(
            self.n_jobs, prepare_training_set, X, y, sample_weight, groups, self.nodata, False
        )
        folds = None
        if self.cv is not None or groups is not None:
            folds = make_folds(data, DEFAULT_FOLD_COUNT if self.cv is None else self.cv, groups, units)
        if has_small_classes(statistics._moments) if self.predictive == "auto" else self.predictive:
            config = replace(config, method=PredictiveCovariance())
        uses_log_loss = self.scoring == "neg_log_loss"
        results = call_with_jobs(
            self.n_jobs,
            search_grid,
            data,
            statistics._moments,
            units,
            folds,
            grid,
            config,
            uses_log_loss,
            bool(self.verbose),
        )
        results = add_params_column(results)
        warn_about_unscored_classes(data.classes, find_unscored_classes(units, folds, data.codes))

        best_params = results["params"][results["rank_test_score"].argmin()]
        method_type = PredictiveCovariance if "predictive" in best_params else RegularizedCovariance
        method = method_type(best_params["pooling"], best_params["shrinkage"], best_params["target"])
        config = replace(config, method=method, df=best_params["df"], temperature=best_params["temperature"])
        # No RepairWarning, since the held-out scores already include the effect of any repair.
        self._finalize_fitted_state(FittedState(statistics, config, self.n_jobs, has_warned=True))
        self.cv_results_ = results
        return self

    def get_metadata_routing(self) -> Any:
        """Return the metadata that each method requests.

        `fit` requests ``groups`` by default, unless `cv` defines the splits. Then it requests what the splitter does,
        as scikit-learn's cross-validated estimators do.

        Returns
        -------
        request : sklearn.utils.metadata_routing.MetadataRequest
        """
        request = super().get_metadata_routing()
        if request.fit.requests.get("groups") is True and not (self.cv is None or isinstance(self.cv, Integral)):
            splitter_requests = get_routing_for_object(self.cv).split.requests
            request.fit.add_request(param="groups", alias=splitter_requests.get("groups", False))
        return request

    @property
    def best_params_(self) -> dict[str, Any]:
        """The arguments for `RegularizedDiscriminantAnalysis` that reproduce this model."""
        names = (*PARAMETER_NAMES, "predictive") if self.predictive_ else PARAMETER_NAMES
        return {name: getattr(self, f"{name}_") for name in names}

    @property
    def best_index_(self) -> int:
        """The index of the selected candidate in `cv_results_`."""
        return int(self.cv_results_["rank_test_score"].argmin())

    @property
    def best_score_(self) -> float:
        """The held-out value of `scoring` for the selected candidate."""
        return float(self.cv_results_["mean_test_score"][self.best_index_])

    @property
    def pooling_(self) -> float:
        """The selected weight of the pooled covariance."""
        return self._covariance_method.pooling

    @property
    def shrinkage_(self) -> float:
        """The selected weight of the shrinkage target."""
        return self._covariance_method.shrinkage

    @property
    def target_(self) -> str:
        """The selected shrinkage target, "identity" or "diagonal"."""
        return self._covariance_method.target

    @property
    def df_(self) -> float:
        """The selected degrees of freedom of Student's t distribution."""
        return self._fitted_state.config.df

    @property
    def temperature_(self) -> float:
        """The selected divisor of the log scores."""
        return self._fitted_state.config.temperature

    @property
    def predictive_(self) -> bool:
        """Whether the model allows for the uncertainty of each class's estimates."""
        return isinstance(self._covariance_method, PredictiveCovariance)

    @property
    def _covariance_method(self) -> RegularizedCovariance:
        return cast(RegularizedCovariance, self._fitted_state.config.method)

    def _build_grid(self) -> ParameterGrid:
        if not (len(self.targets) and set(self.targets) <= set(TARGETS)):
            raise ValueError(f'targets must be a sequence of "identity" and "diagonal". Got {self.targets!r}.')
        return ParameterGrid(
            _check_candidates("poolings", self.poolings, "in [0, 1]", lambda x: (x >= 0) & (x <= 1)),
            _check_candidates("shrinkages", self.shrinkages, "in [0, 1]", lambda x: (x >= 0) & (x <= 1)),
            list(dict.fromkeys(map(str, self.targets))),
            _check_candidates("dfs", self.dfs, "in (0, inf]", lambda x: x > 0),
            _check_candidates("temperatures", self.temperatures, "in (0, inf)", lambda x: (x > 0) & (x < np.inf)),
        )


def _check_candidates(name: str, candidates: Data, interval: str, is_valid: Callable[[Array], Array]) -> list[float]:
    """Return the sorted distinct `candidates` of the parameter `name`. `interval` describes `is_valid`."""
    values = np.asarray(candidates)
    if not (values.dtype.kind in "iuf" and values.ndim == 1 and values.size and is_valid(values).all()):
        raise ValueError(f"{name} must be a non-empty sequence of numbers {interval}. Got {candidates!r}.")
    return sorted(set(map(float, values)))
