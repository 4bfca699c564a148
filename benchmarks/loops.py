"""The baseline classifier: a Python loop over samples and classes."""

from typing import Self

import numpy as np


class PerSampleLoop:
    """QDF, or LDF if `determinant` is False. Unless `hoisted`, each covariance is inverted again for each sample."""

    def __init__(self, hoisted: bool = False, determinant: bool = True, priors: bool = True, ddof: int = 0) -> None:
        self.hoisted = hoisted
        self.determinant = determinant
        self.priors = priors
        self.ddof = ddof

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.classes = np.unique(y)
        self.class_parameters = []
        for label in self.classes:
            rows = X[y == label]
            covariance = np.atleast_2d(np.cov(rows, rowvar=False, ddof=self.ddof))
            eigenvalues = np.linalg.eigvalsh(covariance)
            nonzero_eigenvalues = eigenvalues[eigenvalues > 1e-12 * eigenvalues[-1]]
            invert = np.linalg.inv if len(nonzero_eigenvalues) == len(eigenvalues) else _compute_pseudo_inverse
            offset = self.determinant * np.log(nonzero_eigenvalues).sum() - 2 * self.priors * np.log(len(rows) / len(X))
            matrix = invert(covariance) if self.hoisted else covariance
            self.class_parameters.append((rows.mean(axis=0), matrix, invert, offset))
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        class_indices = []
        for row in X:
            deviances = []
            for mean, matrix, invert, offset in self.class_parameters:
                precision = matrix if self.hoisted else invert(matrix)
                difference = row - mean
                deviances.append(difference @ precision @ difference + offset)
            class_indices.append(np.argmin(deviances))
        return self.classes[class_indices]


def _compute_pseudo_inverse(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(covariance, rtol=1e-12, hermitian=True)
