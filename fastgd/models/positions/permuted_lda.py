"""LDA under many labelings of the same rows, in O(n d K) time for each instead of O(n d^2).

The total scatter T does not depend on the labels. With orthonormal class contrasts Q and B = Q' X, the within-class
scatter is T - B' B. In the eigenbasis of T, a shrunk covariance is then A - alpha B' B for a diagonal A, and the
Woodbury identity inverts that through the small Gram matrix B A^-1 B'.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import compute_scatter_weights
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.factorization.repair import get_min_degrees_of_freedom
from fastgd.models.config import ModelConfig
from fastgd.models.positions.metrics import Metric
from fastgd.models.positions.permutations import Split
from fastgd.validation.decision_parameters import check_priors

_MIN_RELATIVE_EIGENVALUE = 1e-6  # below this fraction of the mean eigenvalue, a refit must determine the rank


@dataclass(eq=False)
class PermutedLDA:
    """The label-independent terms of LDA for one cross-validation `split`, at P positions."""

    split: Split
    train_rows: Array  # (P, training rows, d), centered and in the eigenbasis
    test_rows: Array  # (P, d, test rows) likewise, or to generalize (d, all positions * test rows) as in the input
    eigenvalues: Array
    eigenvectors: Array
    centers: Array
    feature_counts: Array
    contrasts: Array  # (K, K - 1): the row of Q for each class
    log_priors: Array
    alpha: float
    loading_factor: float  # the diagonal loading, divided by the mean eigenvalue of the within-class scatter
    temperature: float

    @classmethod
    def from_split(
        cls,
        X: Array,
        feature_counts: Array,
        codes: Array,
        classes: Array,
        split: Split,
        config: ModelConfig,
        all_positions: Array | None,
    ) -> Self | None:
        """Return the terms of `split` for (n, d, P) `X`, or None for a non-LDA, near-singular or repaired model.

        To test at every position, `all_positions` holds the complete input, (n, d, positions).
        """
        method = config.method
        train, test = split
        d = X.shape[1]
        class_counts = np.bincount(codes[train], minlength=len(classes)).astype(np.float64)
        if not (isinstance(method, RegularizedCovariance) and method.is_shared and method.target == "identity"):
            return None
        if config.df != math.inf or config.cost is not None or config.tol is not None:
            return None
        if not class_counts.all() or class_counts.max() <= 1:
            return None
        shrinkage = method.shrinkage
        if not shrinkage and len(train) - len(classes) < max(get_min_degrees_of_freedom(d), d + 8):
            return None
        column_mask = np.arange(d) < feature_counts[:, None]
        rows = (X - X[train[0]].astype(np.float64)).transpose(2, 0, 1) * column_mask[:, None]
        means = rows[:, train].mean(axis=1, keepdims=True)
        rows -= means
        train_rows = rows[:, train]
        scatter = train_rows.mT @ train_rows
        mean_eigenvalues = np.einsum("pjj->p", scatter)[:, None] / feature_counts[:, None]
        np.einsum("pjj->pj", scatter)[...] += mean_eigenvalues * ~column_mask  # all rows are zero in the padding
        eigenvalues, eigenvectors = np.linalg.eigh(scatter)
        shrunk_eigenvalues = (1 - shrinkage) * eigenvalues + shrinkage * mean_eigenvalues
        if (shrunk_eigenvalues < _MIN_RELATIVE_EIGENVALUE * mean_eigenvalues).any():
            return None
        if all_positions is None:
            test_rows = eigenvectors.mT @ rows[:, test].mT
        else:
            test_rows = all_positions[test].transpose(1, 2, 0).reshape(d, -1)
        with np.errstate(divide="ignore"):
            log_priors = np.log(check_priors(config.priors, classes, class_counts))
        scatter_weight = compute_scatter_weights(class_counts, config.ddof, True)[0]
        return cls(
            split=split,
            train_rows=train_rows @ eigenvectors,
            test_rows=test_rows,
            eigenvalues=eigenvalues,
            eigenvectors=eigenvectors,
            centers=X[train[0]].T[:, None] + means,
            feature_counts=feature_counts,
            contrasts=_build_helmert_contrasts(class_counts),
            log_priors=log_priors,
            alpha=(1 - shrinkage) * scatter_weight,
            loading_factor=shrinkage * scatter_weight,
            temperature=config.temperature,
        )

    def predict_labelings(self, codes: Array, metric: Metric) -> Array:
        """Return the predictions that `metric` takes, (..., P, labelings, tested positions, test rows).

        `codes` has shape (labelings, n). Every labeling must have the same class counts.
        """
        train, test = self.split
        position_count, _, d = self.train_rows.shape
        weights, biases = self._compute_hyperplanes(codes[:, train])
        shape = (*biases.shape, -1, len(test))
        weights = weights.reshape(position_count, -1, d)
        biases = biases.reshape(position_count, -1, 1)
        if self.test_rows.ndim == 2:
            weights = weights @ self.eigenvectors.mT
            biases = biases - weights @ self.centers.mT
        scores = weights @ self.test_rows
        scores += biases
        scores = np.moveaxis(scores.reshape(shape), 2, 0)
        if len(scores) == 1:
            return scores if metric.needs_scores else scores[0] > 0
        if not metric.needs_scores:
            return np.asarray(scores.argmax(axis=0))
        from scipy.special import log_softmax

        return np.asarray(log_softmax(scores / self.temperature, axis=0))

    def _compute_hyperplanes(self, train_codes: Array) -> tuple[Array, Array]:
        """Return the (P, labelings, K, d) eigenbasis coefficients and the biases for `train_codes`.

        If K is 2, return the differences between the two classes.
        """
        contrasts = self.contrasts
        position_count, row_count, d = self.train_rows.shape
        contrast_count = contrasts.shape[1]
        between = contrasts[train_codes].mT.reshape(-1, row_count) @ self.train_rows
        between = between.reshape(position_count, -1, contrast_count, d)
        total_traces = np.einsum("pij,pij->p", self.train_rows, self.train_rows)
        traces = total_traces[:, None] - np.einsum("pbkj,pbkj->pb", between, between)
        loading = np.where(traces > 0, self.loading_factor * traces / self.feature_counts[:, None], 1)
        scaled = between / (self.alpha * self.eigenvalues[:, None] + loading[:, :, None])[:, :, None]
        gram = np.einsum("pbkj,pblj->pbkl", scaled, between)
        capacitance = np.eye(contrast_count) - self.alpha * gram
        coefficients = contrasts @ (1 / capacitance if contrast_count == 1 else np.linalg.inv(capacitance))
        biases = self.log_priors - 0.5 * np.einsum("pbkl,pblm,km->pbk", coefficients, gram, contrasts)
        if contrast_count == 1:
            return scaled * np.diff(coefficients, axis=2), np.diff(biases, axis=2)
        return coefficients @ scaled, biases


def _build_helmert_contrasts(class_counts: Array) -> Array:
    """Return (K, K - 1) contrasts, of which column j compares class j + 1 with the preceding classes."""
    preceding_counts = class_counts.cumsum()[:-1]
    counts = class_counts[1:]
    k, j = np.indices((len(class_counts), len(counts)))
    scales = np.sqrt(preceding_counts * counts / (preceding_counts + counts))
    return np.asarray(((k == j + 1) / counts - (k <= j) / preceding_counts) * scales)
