"""The automatic classifier for tables."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.backends.threads import call_with_jobs
from fastgd.backends.tiles import transform_table
from fastgd.estimators import queries
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.columns import align_raster, check_columns
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.hyperparameters import GAUSSIAN_CONSTRAINTS, ConfigurableEstimator
from fastgd.estimators.mixture import MixtureDiscriminantAnalysis
from fastgd.estimators.private import StrOptions
from fastgd.estimators.regularized import RegularizedDiscriminantAnalysis
from fastgd.estimators.regularized_cv import RegularizedDiscriminantAnalysisCV
from fastgd.models.config import ModelConfig
from fastgd.models.ensemble.fitting import EstimatorFactories, fit_ensemble
from fastgd.models.ensemble.model import Ensemble
from fastgd.models.tables.training import read_training_table
from fastgd.scoring.queries import Query
from fastgd.validation import rasters
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.decision_parameters import check_priors, check_top_k
from fastgd.validation.feature_names import get_column_labels
from fastgd.validation.raster_pixels import unpack_table
from fastgd.validation.table_columns import open_columns


@insert_shared_docs
class AutoDiscriminantAnalysis(ClassifierMixin, ConfigurableEstimator):
    """A classifier for tables that needs no preprocessing or tuning: an ensemble of Gaussian discriminants.

    It accepts numeric, boolean, categorical and string columns, with missing values anywhere. Its members model the
    columns, splines of their ranks, and radial functions of those. Held-out rows select each member's hyperparameters
    and weight, and calibrate the probabilities.

    Parameters
    ----------
    categorical_features : array-like of bool, int or str, default=None
        A mask, the indices or the names of further columns to treat as categories, such as integer codes. Categorical
        and string columns always are, so scikit-learn's "from_dtype" is the same as None.
    $priors
    $cost
    random_state : int, RandomState or None, default=0
        An integer gives the same model for any number of threads and any row order.
    $n_jobs
    $verbose

    Attributes
    ----------
    estimators_ : list of M estimators
        The members that were kept. Each is fitted to the outputs of its basis, with class indices as labels. The list
        is empty if no column helps to predict the class.
    estimator_names_ : list of M strings
        The name of each member: "linear", "spline", "radial" or "mixture".
    weights_ : ndarray of shape (M,)
        The weight of each member's log posteriors. They sum to 1.
    temperature_ : float
        The divisor of the weighted log posteriors.
    priors_ : ndarray of shape (K,)
        The class prior probabilities.
    classes_ : ndarray of shape (K,)
        The sorted class labels.
    $feature_attributes

    Examples
    --------
    >>> import pandas as pd
    >>> from fastgd import AutoDiscriminantAnalysis
    >>> X = pd.DataFrame({"size": range(200), "color": ["red", "green", "blue", None] * 50})
    >>> y = (X["size"] > 100) ^ (X["color"] == "red")
    >>> model = AutoDiscriminantAnalysis().fit(X, y)
    >>> model.predict(pd.DataFrame({"size": [20, 20, 180], "color": ["red", "blue", None]}))
    array([ True, False,  True])
    """

    _parameter_constraints = {
        "categorical_features": ["array-like", StrOptions({"from_dtype"}), None],
        "random_state": ["random_state"],
        **{name: GAUSSIAN_CONSTRAINTS[name] for name in ("priors", "cost", "n_jobs", "verbose")},
    }
    __metadata_request__fit = {"groups": True}
    _stored_ensemble: Ensemble | None = None
    _bands: BandSchema = NO_BANDS
    nodata = None  # the spline basis gives a value such as -9999 its own segment

    def __init__(
        self,
        *,
        categorical_features: Data = None,
        priors: Data = None,
        cost: Data = None,
        random_state: Any = 0,
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.categorical_features = categorical_features
        self.priors = priors
        self.cost = cost
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit the members, and weight them on held-out rows. If this raises an error, the estimator is unchanged.

        Parameters
        ----------
        X : array-like of shape (n, d) or (..., d)
            Training rows in memory: a pandas, Polars or pyarrow table, an array, an image or a raster.
        y : array-like of shape (n,) or (...)
            Class labels.
        sample_weight : array-like with the shape of y, default=None
            Frequency weights, used in fitting and in scoring.
        groups : array-like with the shape of y, default=None
            Rows with the same group label are held out together. Pass it for dependent rows, such as one patient's.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_validated_config()
        seed = int(check_random_state(self.random_state).randint(2**31))
        table = call_with_jobs(self.n_jobs, read_training_table, X, y, sample_weight, groups, self.categorical_features)
        factories = self._build_factories()
        with warnings.catch_warnings():  # a member's warning is about its own scores, and has class indices for labels
            warnings.filterwarnings("ignore", ".*The held-out scores", UserWarning)
            ensemble = call_with_jobs(self.n_jobs, fit_ensemble, table, config, factories, seed, bool(self.verbose))
        return self._set_fitted_state(ensemble, table.data.bands)

    def predict(self, X: Data) -> Data:
        """Return the most probable class of each row, or with `cost`, the class of minimum expected cost.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows. An unknown category is treated as uninformative.

        Returns
        -------
        labels : array of shape (...)
        """
        return self._evaluate_query(queries.get_labels, X)

    def predict_proba(self, X: Data) -> Data:
        """Return the posterior probability of each class.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        probabilities : array of shape (..., K)
            In the order of `classes_`.
        """
        return self._evaluate_query(queries.get_probabilities, X)

    def predict_log_proba(self, X: Data) -> Data:
        """Return the log posterior probability of each class.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        log_probabilities : array of shape (..., K)
        """
        return self._evaluate_query(queries.get_log_probabilities, X)

    def decision_function(self, X: Data) -> Data:
        """Return the log posteriors, up to a constant in each row.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        scores : array of shape (..., K), or (...) if K is 2
            With two classes, the log odds of the second.
        """
        return self._evaluate_query(queries.get_decision, X)

    def predict_top_k(self, X: Data, k: int) -> Data:
        """Return the `k` most probable classes of each row, regardless of `cost`.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.
        k : int
            The number of classes to return, from 1 to K.

        Returns
        -------
        labels : array of shape (..., k)
            Class labels, by decreasing probability.
        """
        k = check_top_k(k, self._ensemble.classes)
        return self._evaluate_query(functools.partial(queries.get_top_labels, k=k), X, "rank")

    score = Discriminant.score

    def with_priors(self, priors: Data) -> Self:
        """Return a fitted copy with other priors, without refitting.

        Parameters
        ----------
        priors : array-like of shape (K,), dict, "uniform" or None
            As in the constructor.

        Returns
        -------
        estimator : object
            A copy that shares this model's members.
        """
        ensemble = self._ensemble
        estimator = copy.copy(self)
        estimator.priors = dispatch.to_host(priors)
        probabilities = check_priors(estimator.priors, ensemble.classes, ensemble.class_frequencies)
        estimator._stored_ensemble = replace(ensemble, priors=probabilities)
        return estimator

    @property
    def classes_(self) -> Array:
        """The sorted class labels, of shape (K,)."""
        return self._ensemble.classes.copy()

    @property
    def priors_(self) -> Array:
        """The class prior probabilities, of shape (K,)."""
        return self._ensemble.priors.copy()

    @property
    def estimators_(self) -> list[Any]:
        """The fitted estimator of each member."""
        return [member.estimator for member in self._ensemble.members]

    @property
    def estimator_names_(self) -> list[str]:
        """The name of each member."""
        return [member.name for member in self._ensemble.members]

    @property
    def weights_(self) -> Array:
        """The weight of each member, of shape (M,)."""
        return self._ensemble.weights.copy()

    @property
    def temperature_(self) -> float:
        """The divisor of the weighted log posteriors."""
        return self._ensemble.temperature

    def __sklearn_is_fitted__(self) -> bool:
        return self._stored_ensemble is not None

    @property
    def _allows_nan(self) -> bool:
        return True

    @property
    def _ensemble(self) -> Ensemble:
        if (ensemble := self._stored_ensemble) is None:
            check_is_fitted(self)
        assert ensemble is not None
        return ensemble

    def _build_config(self) -> ModelConfig:
        return ModelConfig(priors=dispatch.to_host(self.priors), cost=dispatch.to_host(self.cost))

    def _build_factories(self) -> EstimatorFactories:
        options: dict[str, Any] = {"nodata": None, "n_jobs": self.n_jobs}
        return EstimatorFactories(
            search=functools.partial(RegularizedDiscriminantAnalysisCV, **options),
            regularized=functools.partial(RegularizedDiscriminantAnalysis, **options),
            mixture=functools.partial(MixtureDiscriminantAnalysis, **options),
        )

    def _set_fitted_state(self, ensemble: Ensemble, bands: BandSchema = NO_BANDS) -> Self:
        """Store `ensemble` and the `bands` of the training raster, atomically with respect to other threads."""
        names = ensemble.encoder.names
        attributes = {} if names is None else {"feature_names_in_": names}
        feature_count = ensemble.encoder.feature_count
        self.__dict__.update(_stored_ensemble=ensemble, _bands=bands, n_features_in_=feature_count, **attributes)
        if names is None:
            self.__dict__.pop("feature_names_in_", None)
        return self

    def _evaluate_query(self, get_query: Callable[[Any], Query], X: Data, output_dimension: str = "class") -> Data:
        """Return the output of `get_query(ensemble)` for each row of `X`, in the container type of `X`."""
        ensemble = self._ensemble
        raster = align_raster(self, X) if rasters.is_raster(X) else None
        table = self._read_table(X) if raster is None else raster.read_pixels(True)
        deviances = transform_table(ensemble.pool_table, table, len(ensemble.classes), self.n_jobs)
        outputs = dispatch.run_query(get_query, ensemble, deviances, self.n_jobs, bool(self.verbose))
        if raster is None:
            return outputs
        return raster.wrap_outputs(outputs, output_dimension, self.classes_ if output_dimension == "class" else None)

    def _read_table(self, X: Data) -> Data:
        """Check the columns of `X`. Return a data frame or an array of objects as it is, and otherwise a table."""
        is_frame = hasattr(X, "shape") and get_column_labels(X) is not None  # a lazy frame has no shape
        if self._bands.packing is None and (is_frame or open_columns(X) is not None):
            check_columns(self, X, X.shape[1] if is_frame else len(X[0]))
            return X
        table = dispatch.to_table(X, queries=True)
        check_columns(self, X, table.shape[-1])
        return unpack_table(table, self._bands.packing)
