"""Gaussian mixtures from pomegranate and in plain PyTorch, with the interface of scikit-learn's."""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from sklearn.cluster import KMeans

_CHUNK_ELEMENT_COUNT = 1 << 18  # of the largest temporary, so that it stays in the cache
_REG_COVAR = 1e-6


class TorchMixture:
    """EM by matrix products on chunks of rows, in the dtype of the input, from scikit-learn's k-means.

    Like fastgd, it accumulates the statistics chunk by chunk, and whitens the rows only once if the covariance is tied.
    """

    def __init__(self, n_components: int, covariance_type: str, max_iter: int, tol: float, random_state: int) -> None:
        self.kmeans = KMeans(n_components, n_init=1, random_state=random_state)
        self.covariance_type = covariance_type
        self.max_iter = max_iter
        self.tol = tol

    @torch.inference_mode()
    def fit(self, X: np.ndarray) -> Self:
        count = self.kmeans.n_clusters
        labels = torch.from_numpy(self.kmeans.fit(X).labels_).long()
        rows = torch.from_numpy(X)
        width = count * X.shape[1] if self.covariance_type == "full" else max(count, X.shape[1])
        chunk_size = max(256, _CHUNK_ELEMENT_COUNT // width)
        chunks = rows.split(chunk_size)
        self.total_products = rows.T @ rows if self.covariance_type == "tied" else None
        assignments = (torch.nn.functional.one_hot(part, count).to(rows.dtype) for part in labels.split(chunk_size))
        self._run_m_step(zip(chunks, assignments, strict=True))
        self.lower_bound_ = -math.inf
        for _ in range(self.max_iter):
            self.log_likelihood = 0.0
            self._run_m_step((chunk, self._compute_responsibilities(chunk)) for chunk in chunks)
            change = self.log_likelihood / len(X) - self.lower_bound_
            self.lower_bound_ = self.log_likelihood / len(X)
            if abs(change) < self.tol:
                break
        return self

    def _compute_responsibilities(self, chunk: torch.Tensor) -> torch.Tensor:
        if self.covariance_type == "full":
            whitened = torch.addmm(self.biases, chunk, self.factors).view(len(chunk), *self.means.shape)
            scores = torch.add(self.offsets, whitened.square_().sum(2), alpha=-0.5)
        else:
            scores = torch.addmm(self.offsets, chunk, self.coefficients)
            if self.covariance_type == "tied":
                self.log_likelihood -= 0.5 * float((chunk @ self.factors).square_().sum())
            elif self.covariance_type == "diag":
                scores.addmm_(chunk.square(), self.factors, alpha=-0.5)
            else:
                scores.addr_(chunk.square().sum(1), self.factors, alpha=-0.5)
        maxima = scores.amax(1, keepdim=True)
        densities = scores.sub_(maxima).clamp_(min=-50).exp_()  # subnormal numbers would be slow
        totals = densities.sum(1, keepdim=True)
        self.log_likelihood += float((totals.log() + maxima).sum())
        return densities.div_(totals)

    def _run_m_step(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        weights = sums = products = 0
        for chunk, responsibilities in batches:
            weights += responsibilities.sum(0)
            sums += responsibilities.T @ chunk
            if self.covariance_type == "full":
                products += (responsibilities[:, :, None] * chunk[:, None]).flatten(1).T @ chunk
            elif self.covariance_type == "diag":
                products += responsibilities.T @ chunk.square()
            elif self.covariance_type == "spherical":
                products += responsibilities.T @ chunk.square().mean(1)
        weights += 1e-15
        self.means = means = sums / weights[:, None]
        count, d = means.shape
        self.offsets = (weights / weights.sum()).log() - 0.5 * d * math.log(2 * math.pi)
        if self.covariance_type in ("full", "tied"):
            if self.covariance_type == "full":
                covariances = products.view(count, d, d) / weights[:, None, None] - means[:, :, None] * means[:, None]
            else:
                covariances = (self.total_products - sums.T @ means) / weights.sum()
            identity = torch.eye(d, dtype=means.dtype)
            lower = torch.linalg.cholesky(covariances + _REG_COVAR * identity)
            factors = torch.linalg.solve_triangular(lower, identity, upper=False).mT
            self.offsets += factors.diagonal(0, -2, -1).log().sum(-1)
            if self.covariance_type == "full":
                self.biases = -(means[:, None] @ factors).flatten()
                self.factors = factors.permute(1, 0, 2).flatten(1)
                return
            self.factors = factors
            self.coefficients = factors @ (means @ factors).T
        elif self.covariance_type == "diag":
            self.factors = 1 / (products / weights[:, None] - means.square() + _REG_COVAR).T
            self.offsets += 0.5 * self.factors.log().sum(0)
            self.coefficients = means.T * self.factors
        else:
            self.factors = 1 / (products / weights - means.square().mean(1) + _REG_COVAR)
            self.offsets += 0.5 * d * self.factors.log()
            self.coefficients = means.T * self.factors
        self.offsets -= 0.5 * (means.T * self.coefficients).sum(0)


class PomegranateMixture:
    """pomegranate's mixture, with its own initialization: three k-means iterations from random rows.

    It has no tied covariance, and raises an error for a singular one.
    """

    def __init__(self, n_components: int, covariance_type: str, max_iter: int, tol: float, random_state: int) -> None:
        self.component_count = n_components
        self.covariance_type = covariance_type
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: np.ndarray) -> Self:
        from pomegranate.distributions import Normal
        from pomegranate.gmm import GeneralMixtureModel

        covariance_type = {"full": "full", "diag": "diag", "spherical": "sphere"}[self.covariance_type]
        components = [Normal(covariance_type=covariance_type, check_data=False) for _ in range(self.component_count)]
        tol = self.tol * len(X) or -math.inf  # for the sum over the rows
        model = GeneralMixtureModel(
            components, max_iter=self.max_iter, tol=tol, random_state=self.random_state, check_data=False
        )
        rows = torch.from_numpy(X)
        self.model = model.to(rows.dtype).fit(rows)
        return self
