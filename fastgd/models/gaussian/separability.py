"""Class separability: between-class deviations, and pairwise distances between a model's Gaussians."""

from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch, linear_algebra
from fastgd.backends.blas import limit_blas_threads
from fastgd.fitting.factorization.layouts import to_padded_factors
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import LowRankScatter, Scatter
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.outputs import OutputKind


def compute_mean_deviations(moments: Moments) -> Array:
    """Return the (K, d) weighted deviations D of `moments.means`, such that D'D is the between-class covariance."""
    fractions = moments.weight_sums / moments.weight_sums.sum()
    deviations = (moments.means - moments.means[0]) + (moments.mean_compensation - moments.mean_compensation[0])
    return np.multiply(np.sqrt(fractions)[:, None], deviations - fractions @ deviations)


def multiply_by_scatter(pooled: Scatter, vectors: Array, columns: Array | slice = slice(None)) -> Array:
    """Return `vectors` times the rows `columns` of the `pooled` scatter, without expanding a low-rank scatter."""
    if isinstance(pooled, LowRankScatter):
        return np.matmul(vectors @ pooled.vectors[:, columns].T, pooled.vectors)
    return np.matmul(vectors, pooled.to_matrices()[0, columns])


def _compute_bhattacharyya_distances(model: GaussianModel) -> Array:
    squared_distances, log_determinant_ratios = _compute_pair_terms(model)
    return np.add(squared_distances / 8, log_determinant_ratios / 2)


def _compute_divergence(model: GaussianModel) -> Array:
    """Return the (K, K) symmetric Kullback-Leibler divergences KL(i, j) + KL(j, i) between the classes of `model`."""
    directed = dispatch.compute_float64_outputs(model.build_subspace_query(OutputKind.DEVIANCES), model.means)
    if not model.is_shared:
        gaussians = _extract_gaussians(model)
        directed += gaussians.compute_cross_traces() - gaussians.means.shape[1]
    return (directed + directed.T) / 2


Measure = Callable[[GaussianModel], Array]
MEASURES: dict[str, Measure] = {
    "bhattacharyya": _compute_bhattacharyya_distances,
    "jeffries_matusita": lambda model: -2 * np.expm1(-_compute_bhattacharyya_distances(model)),
    "divergence": _compute_divergence,
    "transformed_divergence": lambda model: -2 * np.expm1(-_compute_divergence(model) / 8),
    "mahalanobis": lambda model: _compute_pair_terms(model)[0],
}


@limit_blas_threads
def compute_class_distances(model: GaussianModel, measure: Measure) -> Array:
    """Return the (K, K) values of `measure`, with NaN for a class without samples."""
    distances = np.maximum(measure(model), 0)
    np.fill_diagonal(distances, 0)
    return np.where(np.outer(model.nonempty_mask, model.nonempty_mask), distances, np.nan)


def _compute_pair_terms(model: GaussianModel) -> tuple[Array, Array]:
    """Return the (K, K) squared mean distances and log determinant ratios for all class pairs of `model`.

    With C the average covariance of a pair, the distance is measured under C, and the ratio is log det C minus the
    pair's average log determinant.
    """
    class_count = len(model.classes)
    if model.is_shared:
        return _compute_divergence(model), np.zeros((class_count, class_count))
    gaussians = _extract_gaussians(model)
    first, second = np.triu_indices(class_count)
    terms = np.zeros((2, class_count, class_count))

    def compare_batch(batch: slice) -> None:
        i = first[batch]
        j = second[batch]
        terms[:, i, j] = terms[:, j, i] = gaussians.compare_pairs(i, j)

    linear_algebra.map_matrix_batches(compare_batch, len(first), gaussians.elements_per_pair)
    squared_distances, log_determinants = terms
    class_log_determinants = log_determinants.diagonal()
    return squared_distances, log_determinants - np.add.outer(class_log_determinants, class_log_determinants) / 2


class _DenseGaussians:
    """Gaussians with (K, d, d) precision matrices."""

    def __init__(self, means: Array, precisions: Array) -> None:
        # Standardizing keeps the condition numbers independent of the input units.
        inverse_scales = np.sqrt(precisions.diagonal(0, 1, 2).mean(axis=0))
        self.means = means * inverse_scales
        self.precisions = precisions / np.outer(inverse_scales, inverse_scales)
        self.covariances = np.array(linear_algebra.map_matrices(np.linalg.inv, self.precisions, len(inverse_scales)))
        self.elements_per_pair = precisions[0].size

    def compare_pairs(self, i: Array, j: Array) -> tuple[Array, Array]:
        """Return the squared mean distance and log determinant under the average covariance of classes `i` and `j`."""
        return _compute_quadratic_terms((self.covariances[i] + self.covariances[j]) / 2, self.means[i] - self.means[j])

    def compute_cross_traces(self) -> Array:
        """Return the (K, K) traces of covariance i times precision j."""
        return np.matmul(self.covariances.reshape(len(self.means), -1), self.precisions.reshape(len(self.means), -1).T)


class _LowRankGaussians:
    """Gaussians with diagonal-plus-low-rank covariances, with the same interface as `_DenseGaussians`.

    A precision is diag(`diagonal`^2) - R'R, where R is the class's entry of `precision_factors`.
    """

    def __init__(self, means: Array, diagonal: Array, precision_factors: Array) -> None:
        self.means = means
        self.variances = diagonal**-2.0
        self.precision_factors = precision_factors
        scaled = precision_factors * self.variances[:, None]
        capacitance = np.eye(precision_factors.shape[1]) - scaled @ precision_factors.mT
        self.covariance_factors = np.linalg.solve(np.linalg.cholesky(capacitance), scaled)
        self.elements_per_pair = 2 * precision_factors[0].size + means[0].size

    def compare_pairs(self, i: Array, j: Array) -> tuple[Array, Array]:
        scales = np.sqrt((self.variances[i] + self.variances[j]) / 2)
        differences = (self.means[i] - self.means[j]) / scales
        factors = np.concatenate([self.covariance_factors[i], self.covariance_factors[j]], axis=1)
        factors /= np.sqrt(2) * scales[:, None]
        capacitance = np.eye(factors.shape[1]) + factors @ factors.mT
        projections = np.einsum("pij,pj->pi", factors, differences)
        explained, log_determinants = _compute_quadratic_terms(capacitance, projections)
        return (differences**2).sum(axis=1) - explained, log_determinants + 2 * np.log(scales).sum(axis=1)

    def compute_cross_traces(self) -> Array:
        def compute_factor_traces(factor: Array) -> Array:
            return np.asarray(((self.precision_factors @ factor.T) ** 2).sum(axis=(1, 2)))

        traces = (self.variances + (self.covariance_factors**2).sum(axis=1)) @ (1 / self.variances).T
        traces -= self.variances @ (self.precision_factors**2).sum(axis=1).T
        return np.subtract(
            traces, linear_algebra.map_matrices(compute_factor_traces, self.covariance_factors, self.elements_per_pair)
        )


def _extract_gaussians(model: GaussianModel) -> _DenseGaussians | _LowRankGaussians:
    """Return the class Gaussians of `model`, omitting the dropped directions, along which all classes are equal."""
    if (singular_mask := (model.factors.dimensions < model.factors.subspace_dimension) & model.nonempty_mask).any():
        raise ValueError(
            f'The covariance of class {model.classes[singular_mask.argmax()]} is singular under singular="pinv". '
            'separability needs covariances of full rank. Use singular="floor".'
        )
    distances = to_padded_factors(model.factors.score_function)
    means = distances.compute_projected_means() if distances.input_scale is None else distances.compute_centered_means()
    factors = distances.factors
    if factors is None:
        factors = np.zeros((len(means), 0, distances.compute_projected_means().shape[1]))
    if distances.diagonal is None:
        # Redundant columns: change to a basis of the span.
        if (rank := model.factors.subspace_dimension) < means.shape[1]:
            scales = model.factors.scales[distances.columns]
            factors = factors[:, -rank:] * scales
            basis = np.linalg.qr(factors[0].T)[0]
            means = (means / scales) @ basis
            factors = factors @ basis
        return _DenseGaussians(means, factors.mT @ factors)
    if distances.input_scale is None or distances.projection is None:
        return _LowRankGaussians(means, distances.diagonal, factors)
    factors = np.concatenate(
        [distances.diagonal[:, :, None] * distances.projection, factors @ distances.projection], axis=1
    )
    return _LowRankGaussians(means, distances.input_scale, factors)


def _compute_quadratic_terms(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """Return v' A^-1 v and log det A for each A in `matrices` and v in `vectors`, from a bordered Cholesky factor."""
    count, d = vectors.shape
    bordered = np.empty((count, d + 1, d + 1))
    bordered[:, :-1, :-1] = matrices
    bordered[:, -1, :-1] = bordered[:, :-1, -1] = vectors
    bordered[:, -1, -1] = 1e300
    factors = np.linalg.cholesky(bordered)
    return (factors[:, -1, :-1] ** 2).sum(axis=1), 2 * np.log(factors.diagonal(0, 1, 2)[:, :-1]).sum(axis=1)
