"""The `estimate_priors` function."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastgd.arrays import Array, Data
from fastgd.backends import dispatch
from fastgd.estimators.meta_estimators import get_final_estimator
from fastgd.models.gaussian.priors import MAX_ITERATIONS, estimate_proportions
from fastgd.validation import rasters
from fastgd.validation.labels import check_weights


def estimate_priors(model: Any, X: Data, sample_weight: Data = None) -> Array:
    """Estimate the class proportions of unlabeled rows.

    It assumes that only the proportions have changed since training, and needs calibrated posteriors.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba` and ``priors_``, or a pipeline or search that ends in one.
    X : array-like of shape (..., d)
        The new rows, of any type that `model` accepts. Masked rows are skipped. Their posteriors are held in memory.
    sample_weight : array-like of shape (...), default=None
        Frequency weights.

    Returns
    -------
    proportions : ndarray of shape (K,)
        The maximum likelihood proportions, in the order of ``model.classes_``. They can be passed to ``with_priors``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import fastgd
    >>> X, y = load_iris(return_X_y=True)
    >>> model = fastgd.LinearDiscriminantAnalysis().fit(X, y)
    >>> fastgd.estimate_priors(model, X[20:70]).round(2)
    array([0.6, 0.4, 0. ])
    """
    classifier = get_final_estimator(model)
    if not hasattr(type(classifier), "predict_proba"):
        raise TypeError(f"model must have predict_proba, which {type(classifier).__name__} does not.")
    outputs = model.predict_proba(X)
    if not hasattr(classifier, "priors_"):
        raise TypeError(f"model must have priors_, which {type(classifier).__name__} does not.")
    priors = np.asarray(classifier.priors_, np.float64)
    if rasters.is_raster(outputs):
        outputs = outputs.transpose(..., "class").data
    posteriors = np.ma.filled(dispatch.load_to_host(outputs), np.nan).reshape(-1, len(priors))
    _, layer = dispatch.align_layers(X, None, sample_weight)
    weights = check_weights(1.0 if layer is None else np.ravel(dispatch.to_host(layer)), len(posteriors))
    assert weights is not None
    is_used = (weights > 0) & ~np.isnan(posteriors[:, 0])
    if not is_used.any():
        raise ValueError("Every sample weight is zero, or every row of X is masked, so there are no rows to count.")
    proportions, has_converged = estimate_proportions(posteriors[is_used], priors, weights[is_used])
    if not has_converged:
        warnings.warn(
            f"estimate_priors did not converge in {MAX_ITERATIONS} iterations. The posteriors of model barely separate "
            "some classes, so their proportions are unreliable.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return proportions
