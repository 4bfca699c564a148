"""Discriminant analysis that also learns from unlabeled rows."""

import math
from dataclasses import replace
from numbers import Real
from typing import Literal, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.error_hints import suggest_nan_remedies
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.hyperparameters import GAUSSIAN_CONSTRAINTS, POSITIVE_INTEGER, UNIT_INTERVAL
from fastgd.estimators.private import Interval, StrOptions
from fastgd.estimators.regularized import RegularizedDiscriminantAnalysis
from fastgd.estimators.regularized_cv import RegularizedDiscriminantAnalysisCV
from fastgd.estimators.state import FittedState
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.config import ModelConfig
from fastgd.models.mixture.semi_supervised import (
    PartiallyLabeledRows,
    SemiSupervisedConfig,
    SupervisedBaseline,
    complete_labels,
    run_semi_supervised_em,
)
from fastgd.models.selection.training_set import TrainingSet, prepare_training_set
from fastgd.validation.decision_parameters import check_cost
from fastgd.validation.nodata import NodataPolicy
from fastgd.validation.unlabeled import convert_marker_to_string, separate_unlabeled


@insert_shared_docs
class SemiSupervisedDiscriminantAnalysis(GaussianDiscriminant):
    """Regularized discriminant analysis that is fitted by EM to a few labeled rows and many unlabeled ones.

    The label -1 marks an unlabeled row. EM starts from `RegularizedDiscriminantAnalysisCV` on the labeled rows, and
    by default falls back to that model where the unlabeled rows appear to mislead it.

    Parameters
    ----------
    pooling : float in [0, 1], default=0.2
        The weight of the pooled covariance in EM.
    shrinkage : float in [0, 1] or "auto", default="auto"
        The weight in EM of a covariance that is spherical in units of the column ranges. "auto" is
        ``3 d / (3 d + m)`` for m distinct unlabeled rows, and at least 0.02.
    df : float, default=4
        The degrees of freedom of Student's t distribution, for the posteriors in EM and for prediction.
    max_iter : int, default=3
        The number of EM iterations, unless `cautious` stops it earlier. EM is not run to convergence, since it then
        follows the clusters and not the labels.
    cautious : bool, default=True
        Stop EM before it changes too many of the supervised model's predictions, and discard its result unless the
        labeled rows support it.
    priors : array-like of shape (K,), dict or "uniform", default=None
        Class prior probabilities, in the order of `classes_`. None uses the class frequencies of the labeled rows.
    $cost
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    transduction_ : ndarray of shape (n,)
        The label of each training row, or the prediction if it has no label or no weight. Masked rows are omitted.
    n_iter_ : int
        The number of EM iterations in the model. 0 means that it is the supervised model.
    $gaussian_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import SemiSupervisedDiscriminantAnalysis
    >>> X, y = load_iris(return_X_y=True)
    >>> few_labels = np.where(np.arange(150) % 50 < 3, y, -1)
    >>> model = SemiSupervisedDiscriminantAnalysis().fit(X, few_labels)
    >>> bool((model.transduction_ == y).mean() > 0.9)
    True
    """

    _parameter_constraints = {
        "pooling": [UNIT_INTERVAL],
        "shrinkage": [UNIT_INTERVAL, StrOptions({"auto"})],
        "df": [Interval(Real, 0, math.inf, closed="right")],
        "max_iter": [POSITIVE_INTEGER],
        "cautious": ["boolean"],
        **{name: constraints for name, constraints in GAUSSIAN_CONSTRAINTS.items() if name != "ddof"},
    }
    __metadata_request__fit = {"groups": True}
    ddof = 0

    def __init__(
        self,
        pooling: float = 0.2,
        shrinkage: float | Literal["auto"] = "auto",
        *,
        df: float = 4.0,
        max_iter: int = 3,
        cautious: bool = True,
        priors: Data = None,
        cost: Data = None,
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.pooling = pooling
        self.shrinkage = shrinkage
        self.df = df
        self.max_iter = max_iter
        self.cautious = cautious
        self.priors = priors
        self.cost = cost
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    @suggest_nan_remedies
    @insert_shared_docs
    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit the labeled rows, and then run EM on all the rows. The label -1 in y marks an unlabeled row.

        Parameters
        ----------
        $tuning_fit_parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        config = self._get_validated_config()
        labels = convert_marker_to_string(y)
        training_set = call_with_jobs(
            self.n_jobs, prepare_training_set, X, labels, sample_weight, groups, self.nodata, True
        )
        data = training_set.data
        classes, codes = separate_unlabeled(data.classes, data.codes)
        state, accuracy = self._fit_labeled_rows(training_set, classes, codes, config)
        shrinkage = None if isinstance(self.shrinkage, str) else self.shrinkage
        result = call_with_jobs(
            self.n_jobs,
            run_semi_supervised_em,
            PartiallyLabeledRows.from_training_set(training_set, codes),
            SupervisedBaseline(state.model, accuracy),
            config,
            SemiSupervisedConfig(self.pooling, shrinkage, self.max_iter, self.cautious),
            bool(self.verbose),
        )
        if result is None:
            moments = state.moments
            estimate = state.estimate
            config = replace(state.config, cost=config.cost, nodata=config.nodata)
            model = replace(state.model, cost_matrix=check_cost(config.cost, classes))
        else:
            moments, config, estimate, model, _ = result
        statistics = ClassStatistics._from_parts(moments, classes, data.names, data.bands)
        state = FittedState(statistics, config, self.n_jobs, estimate, cached_model=model, has_warned=True)
        transduction = call_with_jobs(self.n_jobs, complete_labels, model, training_set, codes)
        self._finalize_fitted_state(state)
        self.transduction_ = transduction
        self.n_iter_ = 0 if result is None else result.iteration_count
        return self

    def _fit_labeled_rows(
        self, training_set: TrainingSet, classes: Array, codes: Array, config: ModelConfig
    ) -> tuple[FittedState, float | None]:
        """Return the state of a supervised model of the rows with `codes` from 0, and any held-out accuracy."""
        data, _, groups, units = training_set
        indices = np.flatnonzero(codes >= 0)
        X = data.table.take_rows(indices).read(0, len(indices))
        y = classes[codes[indices]]
        weights = None if data.weights is None else data.weights[indices]
        options = {"priors": config.priors, "nodata": None, "n_jobs": self.n_jobs, "verbose": self.verbose}
        if np.delete(units.count_by_class(), data.codes[codes < 0][:1]).max() < 2:  # no row can be held out
            return RegularizedDiscriminantAnalysis(1, 1, **options).fit(X, y, weights)._fitted_state, None
        search = RegularizedDiscriminantAnalysisCV(**options).fit(
            X, y, weights, None if groups is None else groups[indices]
        )
        return search._fitted_state, search.best_score_

    def _build_config(self) -> ModelConfig:
        return replace(super()._build_config(), df=self.df)
