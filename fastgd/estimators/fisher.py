"""Fisher's two-class discriminant, with one-versus-one voting for more classes."""

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastgd.arrays import Array, Data
from fastgd.estimators import queries
from fastgd.estimators.docstrings import insert_shared_docs
from fastgd.estimators.hyperparameters import COMMON_CONSTRAINTS, SINGULAR_CONSTRAINT
from fastgd.estimators.incremental import IncrementalDiscriminant
from fastgd.fitting.factorization.pipeline import SingularPolicy
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.validation.nodata import NodataPolicy


@insert_shared_docs
class FisherDiscriminant(ClassNamePrefixFeaturesOutMixin, TransformerMixin, IncrementalDiscriminant):
    """Fisher's linear discriminant, with the threshold midway between the projected class means.

    The direction is ``w = inv(S_w) @ (m_1 - m_0)``. With more than two classes, each of the ``P = K * (K - 1) / 2``
    pairs has its own S_w and one vote. The pairs are ordered (0, 1), (0, 2), ..., (1, 2), and so on. Ties are broken
    by the sum of ``m / (1 + abs(m))`` over a class's margins m, and then by the order of `classes_`.
    `decision_function` is the margin for two classes, and otherwise the votes plus that tie-breaking term.

    Parameters
    ----------
    $singular
    $nodata
    $n_jobs
    $verbose

    Attributes
    ----------
    coef_ : ndarray of shape (P, d)
        The direction w of each pair.
    intercept_ : ndarray of shape (P,)
        The intercept of each pair.
    ranks_ : ndarray of shape (P,)
        The rank of each pair's S_w.
    repaired_ : ndarray of bool of shape (P,)
        Whether each pair's S_w was regularized.
    $classifier_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import FisherDiscriminant
    >>> X, y = load_iris(return_X_y=True)
    >>> model = FisherDiscriminant().fit(X, y)
    >>> model.coef_.shape
    (3, 4)
    >>> model.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    _parameter_constraints = {**SINGULAR_CONSTRAINT, **COMMON_CONSTRAINTS}
    _model: PairwiseModel

    def __init__(
        self,
        *,
        singular: SingularPolicy = "floor",
        nodata: NodataPolicy = "auto",
        n_jobs: int | None = -1,
        verbose: bool = False,
    ) -> None:
        self.singular = singular
        self.nodata = nodata
        self.n_jobs = n_jobs
        self.verbose = verbose

    def transform(self, X: Data) -> Data:
        """Return the margin ``w @ x + intercept`` of each pair of classes.

        Parameters
        ----------
        X : array-like of shape (..., d)
            Query rows.

        Returns
        -------
        margins : array of shape (..., P)
            A positive margin is a vote for the pair's second class.
        """
        return self._evaluate_model(queries.get_margins, X, "pair")

    @property
    def coef_(self) -> Array:
        """The direction w of each pair, of shape (P, d)."""
        return np.array(self._model.hyperplanes.projection, self._fitted_state.dtype)

    @property
    def intercept_(self) -> Array:
        """The intercept of each pair, of shape (P,)."""
        return np.array(self._model.intercepts, self._fitted_state.dtype)

    @property
    def ranks_(self) -> Array:
        """The rank of each pair's S_w, of shape (P,)."""
        return np.copy(self._model.ranks)

    @property
    def repaired_(self) -> Array:
        """Whether each pair's S_w was regularized for singularity or too few rows, of shape (P,)."""
        return np.copy(self._model.repaired)

    @property
    def _n_features_out(self) -> int:
        return len(self._model.ranks)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _build_config(self) -> ModelConfig:
        return ModelConfig(singular=self.singular, pairwise=True)
