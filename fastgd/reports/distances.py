"""`separability`: statistical distances between all pairs of classes."""

import re

from fastgd.arrays import Array
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.gaussian import GaussianDiscriminant
from fastgd.models.gaussian.separability import MEASURES, compute_class_distances
from fastgd.models.mixture.model import MixtureModel


def separability(model: GaussianDiscriminant, measure: str = "bhattacharyya") -> Array:
    """Compute the distance between the Gaussians of each pair of classes.

    The covariances are those that `model` predicts with, after any shrinkage and repair, so the distances are finite.
    The priors are ignored.

    Parameters
    ----------
    model : estimator
        A fitted fastgd classifier with one Gaussian per class.
    measure : str, default="bhattacharyya"
        With `C` the mean of the pair's covariances `C_i` and `C_j`:

        - "mahalanobis": `M`, the squared Mahalanobis distance between the means under `C`.
        - "bhattacharyya": `B = M / 8 + log(det(C) / sqrt(det(C_i) det(C_j))) / 2`.
        - "jeffries_matusita": `2 (1 - exp(-B))`, from 0 to 2. Some authors take its square root.
        - "divergence": `D`, the sum of the two Kullback-Leibler divergences.
        - "transformed_divergence": `2 (1 - exp(-D / 8))`, from 0 to 2.

    Returns
    -------
    distances : ndarray of shape (n_classes, n_classes)
        A symmetric matrix in the order of `classes_`. The row and column of a class without samples are NaN.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import QuadraticDiscriminantAnalysis, separability
    >>> model = QuadraticDiscriminantAnalysis().fit(*load_iris(return_X_y=True))
    >>> separability(model, "jeffries_matusita").round(2)
    array([[0.  , 2.  , 2.  ],
           [2.  , 0.  , 1.73],
           [2.  , 1.73, 0.  ]])
    """
    if not isinstance(model, GaussianDiscriminant):
        raise TypeError(f"model must be a Gaussian classifier of fastgd, not {type(model).__name__}.")
    if isinstance(model._fitted_state.model, MixtureModel):
        raise TypeError(
            f"model must have one Gaussian for each class. Got {type(model).__name__}, whose classes are mixtures."
        )
    if (pair_measure := MEASURES.get(re.sub("[- ]", "_", str(measure).lower()))) is None:
        raise ValueError(f"measure must be one of {list(MEASURES)}. Got {measure!r}.")
    return call_with_jobs(model.n_jobs, compute_class_distances, model._fitted_state.model, pair_measure)
