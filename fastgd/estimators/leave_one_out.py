"""Leave-one-out posteriors, in closed form where that exists and otherwise by refitting."""

import numpy as np
from sklearn.base import clone

from fastgd.arrays import Array, Data
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.estimators.linear import LinearDiscriminantAnalysis
from fastgd.estimators.state import FittedState
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.class_statistics import TrainingData
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.selection.leave_one_out import compute_regularized_posteriors, compute_unregularized_posteriors
from fastgd.validation.dtypes import get_result_dtype
from fastgd.validation.rows import Rows


def leave_one_out(estimator: GaussianDiscriminant, X: Data, y: Data, *, max_refits: int | None = 2000) -> Array:
    """Return each row's posterior probabilities under the model that is fitted to all the other rows.

    Means and covariances get a rank-one downdate, so this takes about as long as one fit and one or two predictions.
    The priors are those of the full data, as in R's MASS. So is the target of any shrinkage, except that a diagonal
    target is estimated from the other four of five folds.

    No downdate exists for a repaired or singular covariance, for a row whose removal may cause one, or for MQDF,
    ``shrinkage="auto"``, ``covariance_estimator``, ``rank``, ``robust`` and missing values. Each such row costs one
    refit.

    Parameters
    ----------
    estimator : estimator
        QDA, LDA, RDA, MQDF or `MahalanobisClassifier`. Only its constructor arguments are used.
    X : array-like of shape (n, d)
        Training rows, in memory and without a mask.
    y : array-like of shape (n,)
        Class labels.
    max_refits : int or None, default=2000
        Raise a ValueError that states the reason if more rows than this need a refit. None means no limit.

    Returns
    -------
    probabilities : ndarray of shape (n, K)
        The columns are in the order of the sorted labels.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import LinearDiscriminantAnalysis, leave_one_out
    >>> X, y = load_iris(return_X_y=True)
    >>> probabilities = leave_one_out(LinearDiscriminantAnalysis(), X, y)
    >>> int((probabilities.argmax(axis=1) != y).sum())
    3
    """
    if not (isinstance(estimator, GaussianDiscriminant) and isinstance(estimator, IncrementalDiscriminant)):
        raise TypeError(
            f"estimator must be a fastgd Gaussian classifier without a search, not {type(estimator).__name__}."
        )
    data = TrainingData.from_inputs(X, y, None)
    if not isinstance(data.table, Rows):
        raise TypeError("leave_one_out needs the rows in memory. Pass X as a NumPy array or a data frame.")
    if data.weights is not None or data.table.leading_shape or data.table.pixel_mask is not None:
        raise ValueError("leave_one_out needs a 2-D X, with no masked values in X or y. Pass only the labeled rows.")
    state = call_with_jobs(estimator.n_jobs, estimator._build_state, data, estimator._get_validated_config())
    model: GaussianModel = state.model
    if len(data.table) < len(data.classes) + 2:
        raise ValueError(
            "leave_one_out needs n_samples >= n_classes + 2, so that every fit can estimate a covariance. "
            f"Got n_samples={len(data.table)} and n_classes={len(data.classes)}."
        )
    reason = _get_refit_reason(state, data, estimator._allows_nan)
    downdated = None if reason else call_with_jobs(estimator.n_jobs, _compute_downdated_posteriors, state, data)
    if downdated is None:
        posteriors = np.empty((len(data.table), len(data.classes)))
        refit_indices = np.arange(len(data.table))
    else:
        posteriors, refit_indices = downdated
    if max_refits is not None and len(refit_indices) > max_refits:
        raise ValueError(
            f"{len(refit_indices)} rows need a refit, which exceeds max_refits={max_refits}, because "
            f"{reason or _explain_failed_downdate(model)}. Pass max_refits=None, or use "
            "sklearn.model_selection.cross_val_predict with a few folds."
        )
    posteriors = posteriors.astype(get_result_dtype(data.table.dtype), copy=False)
    for row_index in refit_indices.tolist():
        posteriors[row_index] = _refit_without_row(estimator, data, model.priors, row_index)
    return posteriors


def _get_refit_reason(state: FittedState, data: TrainingData, allows_nan: bool) -> str | None:
    """Return the reason why no row of `data` has a closed-form downdate, or None if some may."""
    model: GaussianModel = state.model
    if state.support is not None:
        return "the inliers of a robust fit depend on every row"
    if allows_nan and any(np.isnan(chunk).any() for _, chunk in data.table.read_chunks()):
        return "the imputed values depend on every row"
    if not isinstance(state.config.method, RegularizedCovariance):
        return "the covariances are shrunk by amounts that depend on every row"
    if state.config.rank is not None:
        return "the directions that `rank` retains depend on every row"
    if not model.factors.repaired.any():
        return None
    # A repair depends on the pooled covariance, and so on every row.
    if _is_singular(model):
        return "a covariance is singular"
    return 'a covariance has too few rows and is repaired (singular="pinv" disables that)'


def _explain_failed_downdate(model: GaussianModel) -> str:
    if _is_singular(model):
        return "a covariance is singular"
    return "removing them may make a covariance singular or require a repair"


def _is_singular(model: GaussianModel) -> bool:
    return bool((model.factors.ranks < model.factors.direction_count).any())


def _compute_downdated_posteriors(state: FittedState, data: TrainingData) -> tuple[Array, Array] | None:
    """Return the (n, K) posteriors and the indices of the rows that still need a refit, or None if all rows do."""
    config = state.config
    if config.method.is_unregularized and config.df == np.inf and config.temperature == 1:
        return compute_unregularized_posteriors(state.model, data.table, data.codes, config.singular == "floor")
    return compute_regularized_posteriors(data, state.moments, config)


def _refit_without_row(estimator: GaussianDiscriminant, data: TrainingData, priors: Array, row_index: int) -> Array:
    """Return the (K,) posteriors of the row `row_index` under a clone of `estimator` fitted to the other rows."""
    weights = np.ones(len(data.codes))
    weights[row_index] = 0
    class_mask = np.bincount(data.codes, weights) > 0  # excludes a class whose only row is removed
    posteriors = np.where(class_mask, priors, 0) / priors[class_mask].sum()
    if np.count_nonzero(posteriors) > 1:
        refitted: GaussianDiscriminant = clone(estimator)
        refitted.set_params(priors=posteriors[class_mask], cost=None, verbose=False)
        if isinstance(refitted, LinearDiscriminantAnalysis):
            refitted.n_components = None  # it may be too large for fewer classes, and does not affect the posteriors
        training_data = TrainingData.from_inputs(data.table, data.codes, weights)
        state = call_with_jobs(refitted.n_jobs, refitted._build_state, training_data, refitted._get_validated_config())
        state.has_warned = True  # the fit to all the rows has issued any RepairWarning
        row = data.table.read(row_index, row_index + 1)
        posteriors[class_mask] = refitted._finalize_fitted_state(state).predict_proba(row)[0]
    return posteriors
