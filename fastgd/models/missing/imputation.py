"""The Gaussian that imputes missing values, fitted by regularized EM (Dempster, Laird and Rubin 1977).

The likelihood has no maximum if some s columns are observed together in at most s rows, and unregularized EM then
converges to a singular covariance. Three priors prevent that. Each is scale invariant, and vanishes with enough rows:

- While complete rows are few, the partial correlations are shrunk with the weight of d pseudo-rows. This acts as a
  ridge in proportion to each column's conditional variance, so strongly collinear columns remain so.
- The correlations of a column are shrunk toward 0 if it is rarely observed together with the others. A sparse or
  heavy-tailed column needs more such rows.
- Where a class rarely observes a column, its imputed values are blended with those of a model that ignores the
  classes. A column without information on a class then has no effect on the posteriors.
"""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import dispatch
from fastgd.models.missing.acceleration import find_fixed_point
from fastgd.models.missing.incomplete_sample import IncompleteSample, divide_or_zero

MAX_ITERATIONS = 300
_TOLERANCE = 1e-8  # for the change of a mean or a log covariance, in standardized units
_REGULARIZED_TOLERANCE = 1e-6
_RIDGE = 1e-10  # in standardized units; keeps the covariance invertible under an exact linear constraint
_COMPLETE_ROWS_PER_FEATURE = 10  # from which the partial correlations are not shrunk
_PAIRS_PER_FEATURE = 2  # from which a column's correlations are not shrunk
_SUFFICIENT_VALUE_COUNT = 20  # observed values of a column, from which a class needs no fallback
_EIGENVALUE_OFFSET = 1e-6  # added before the logarithm, which would otherwise amplify rounding error
_COEFFICIENT_ERROR = 0.3  # relative variance that it adds to an imputed value when the prior outweighs the data


class Imputation(NamedTuple):
    """The result of an E-step: the imputed rows, `filled`, and their (d, d) `conditional_scatter`."""

    filled: Array  # (n, d): the rows, with conditional means for the missing values
    conditional_scatter: Array  # (d, d): the weighted sum of the missing values' conditional covariances


class ImputationModel(NamedTuple):
    """K Gaussians with (K, d) `means` and a shared `precision`, fitted by EM to impute missing values."""

    means: Array  # (K, d)
    scales: Array  # (d,): 0 for a constant column
    precision: Array  # (d, d), in units of `scales`
    variance_factors: Array  # (d,): corrections of the conditional variances for the error of the parameters
    last_change: float  # in the last iteration of EM, in units of `scales`

    def impute_rows(self, sample: IncompleteSample, codes: Array) -> Imputation:
        """Return the conditional means and scatter of the missing values of `sample`, with row means `means[codes]`."""
        means = self.means[codes]
        residuals = divide_or_zero(sample.X - means, self.scales)
        scatter = dispatch.impute_conditional_means(residuals, self.precision, sample.pattern_weights)
        scales = self.scales * np.sqrt(self.variance_factors)
        filled = np.where(sample.missing_mask, means + residuals * self.scales, sample.X)
        return Imputation(filled, scatter * scales * scales[:, None])


def compute_fallback_weights(sample: IncompleteSample) -> Array:
    """Return the (K, d) weights with which the class-independent model's imputations are blended into `sample`.

    A weight is 1 if the class never observes the column, and 0 if it observes half of the values or
    `_SUFFICIENT_VALUE_COUNT` of them.
    """
    observed_counts = sample.observed_counts
    sample_counts = np.maximum(sample.sample_counts[:, None], 1)
    missing_counts = np.maximum(sample_counts - observed_counts, 1)
    pseudo_counts = np.maximum((_SUFFICIENT_VALUE_COUNT / np.maximum(observed_counts, 1)) ** 2 - 1, 0)
    weights = np.minimum(pseudo_counts / missing_counts, 1) * np.maximum(1 - 2 * observed_counts / sample_counts, 0)
    return np.where(observed_counts > 0, weights, 1)


def impute_sample(sample: IncompleteSample, class_free_model: ImputationModel | None) -> tuple[Imputation, float]:
    """Fit an `ImputationModel` to `sample`, and return the imputation of `sample` and the final EM step size.

    `class_free_model` is required if any of `compute_fallback_weights(sample)` is positive.
    """
    fallback = None
    if class_free_model is not None and (weights := compute_fallback_weights(sample)).any():
        fallback = _FallbackImputation.from_weights(sample, class_free_model, weights)
    model = fit_imputation_model(sample, fallback)
    imputation = model.impute_rows(sample, sample.codes)
    return imputation if fallback is None else fallback.blend_with(imputation), model.last_change


class _FallbackImputation(NamedTuple):
    """A class-independent `imputation`, and the weights for blending it into a class-conditional one."""

    imputation: Imputation  # by the model without classes
    value_weights: Array  # (n, d)
    column_weights: Array  # (d,): their mean over the missing values

    @classmethod
    def from_weights(cls, sample: IncompleteSample, model: ImputationModel, weights: Array) -> _FallbackImputation:
        column_weights = divide_or_zero(
            (weights * sample.missing_weights).sum(axis=0), sample.missing_weights.sum(axis=0)
        )
        imputation = model.impute_rows(sample, np.zeros_like(sample.codes))
        return cls(imputation, weights[sample.codes], np.minimum(column_weights, 1))

    def blend_with(self, imputation: Imputation) -> Imputation:
        """Return the weighted average of this imputation and the class-conditional `imputation`."""
        filled = imputation.filled + self.value_weights * (self.imputation.filled - imputation.filled)
        class_roots = np.sqrt(1 - self.column_weights)
        fallback_roots = np.sqrt(self.column_weights)
        scatter = imputation.conditional_scatter * class_roots * class_roots[:, None]
        scatter += self.imputation.conditional_scatter * fallback_roots * fallback_roots[:, None]
        return Imputation(filled, scatter)


def fit_imputation_model(
    sample: IncompleteSample, fallback: _FallbackImputation | None = None, *, zero_mean: bool = False
) -> ImputationModel:
    """Run regularized EM on `sample`, starting from independent columns."""
    centers, variances = sample.compute_observed_moments()
    if zero_mean:
        variances = variances + centers[0] ** 2
        centers = np.zeros_like(centers)
    if fallback is not None:
        centers, variances = _blend_initial_moments(sample, fallback, centers, variances)
    scales = np.sqrt(variances)
    iteration = _EMIteration(sample, fallback, centers, scales, zero_mean)
    start = np.zeros(centers.size + scales.size**2)
    tolerance = _REGULARIZED_TOLERANCE if iteration.prior_weight else _TOLERANCE
    state, last_change = find_fixed_point(iteration.update_state, start, tolerance, MAX_ITERATIONS)
    offsets, precision, _ = iteration.unpack_state(state)
    means = centers + offsets * scales
    return ImputationModel(means, scales, precision, _compute_variance_factors(sample), last_change)


def _blend_initial_moments(
    sample: IncompleteSample, fallback: _FallbackImputation, means: Array, variances: Array
) -> tuple[Array, Array]:
    """Return the initial `means` and `variances` of EM, using `fallback` where a class has no observed value."""
    filled, scatter = fallback.imputation
    fallback_means = sample.sum_by_class(filled * sample.weights[:, None]) / sample.weight_sums[:, None]
    fallback_variances = scatter.diagonal() / sample.weight_sums.sum()
    reference_points = np.zeros_like(means)
    reference_points[sample.codes] = filled  # a constant column keeps its exact value
    fallback_means = np.where(fallback_variances > 0, fallback_means, reference_points)
    means = np.where(sample.observed_counts > 0, means, fallback_means)
    return means, variances + fallback.column_weights * fallback_variances


def _compute_prior_count(sample: IncompleteSample) -> float:
    """Return the number of pseudo-rows that shrink partial correlations: d if `sample` has no complete rows.

    It decreases linearly to 0 at min(d, `_COMPLETE_ROWS_PER_FEATURE`) * d complete rows.
    """
    d = sample.X.shape[1]
    sufficient_count = min(d, _COMPLETE_ROWS_PER_FEATURE) * d
    return float(d * max(0, 1 - sample.complete.sample_counts.sum() / sufficient_count))


def _compute_correlation_factors(sample: IncompleteSample, residuals: Array) -> Array:
    """Return (d,) correlation shrinkage factors, which are below 1 for the rarely observed columns of `sample`.

    The correlation of two columns is multiplied by the geometric mean of their factors.
    """
    d = sample.X.shape[1]
    sample_count = sample.sample_counts.sum()
    kurtosis_ratios = _compute_kurtosis_ratios(sample, residuals)
    deficits = np.maximum(1 - sample.pair_counts / kurtosis_ratios / (_PAIRS_PER_FEATURE * d), 0)
    pseudo_counts = d * deficits * sample.missing_fractions**2 * kurtosis_ratios
    return np.asarray(sample_count / (sample_count + pseudo_counts))


def _compute_kurtosis_ratios(sample: IncompleteSample, residuals: Array) -> Array:
    """Return max(kurtosis / 3, 1) for each column of `residuals`, where 3 is the Gaussian kurtosis.

    The covariances of a sparse or heavy-tailed column depend on a few rows. This ratio divides its effective count.
    """
    squares = np.nan_to_num(residuals) ** 2
    second_moments = sample.weights @ squares
    numerators = (sample.weights @ ~sample.missing_mask) * (sample.weights @ squares**2)
    return np.asarray(np.maximum(numerators / np.maximum(3 * second_moments**2, np.finfo(float).tiny), 1))


def _compute_variance_factors(sample: IncompleteSample) -> Array:
    """Return (d,) factors that inflate the conditional variances of `sample` for parameter estimation error."""
    value_counts = sample.observed_counts.sum(axis=0)
    prior_count = _compute_prior_count(sample)
    coefficient_errors = _COEFFICIENT_ERROR * prior_count / np.maximum(sample.pair_counts + prior_count, 1)
    variance_errors = 4 * prior_count / sample.X.shape[1] / np.maximum(value_counts - 3, 1)
    return np.asarray((1 + coefficient_errors) * (1 + sample.missing_fractions * variance_errors))


class _EMIteration:
    """One iteration of EM, in units of `scales`.

    Its state is the class means minus `centers`, and the matrix logarithm of the covariance. Any extrapolation of that
    is positive definite, and changes of small eigenvalues count as much as those of large ones.
    """

    def __init__(
        self,
        sample: IncompleteSample,
        fallback: _FallbackImputation | None,
        centers: Array,
        scales: Array,
        zero_mean: bool,
    ) -> None:
        self.sample = sample
        self.zero_mean = zero_mean
        self.constant_indices = (scales == 0).nonzero()[0]
        divisors = np.where(scales > 0, scales, np.inf)
        self.values = (sample.X - centers[sample.codes]) / divisors
        complete_weights = sample.complete.weight_sums[:, None]
        complete_offsets = (sample.complete.means - centers) / divisors * (complete_weights > 0)
        self.complete_sums = complete_weights * complete_offsets
        self.complete_products = sample.complete.scatter / divisors / divisors[:, None]
        self.complete_products += self.complete_sums.T @ complete_offsets
        if fallback is not None:
            filled, scatter = fallback.imputation
            standardized = (filled - centers[sample.codes]) / divisors
            fallback = fallback._replace(imputation=Imputation(standardized, scatter / divisors / divisors[:, None]))
        self.fallback = fallback
        prior_count = _compute_prior_count(sample)
        self.prior_weight = prior_count / (prior_count + sample.sample_counts.sum())
        self.correlation_factors = _compute_correlation_factors(sample, self.values)

    def unpack_state(self, state: Array) -> tuple[Array, Array, Array]:
        """Return the (K, d) means, the (d, d) precision matrix and the (d,) variances encoded in `state`."""
        d = self.values.shape[1]
        logarithms, vectors = np.linalg.eigh(state[-d * d :].reshape(d, d))
        values = np.maximum(np.exp(logarithms) - _EIGENVALUE_OFFSET, _RIDGE)
        roots = vectors / np.sqrt(values)
        return state[: -d * d].reshape(-1, d), roots @ roots.T, vectors**2 @ values

    def update_state(self, state: Array) -> Array:
        """Return `state` after one E-step and one regularized M-step."""
        sample = self.sample
        means, precision, previous_variances = self.unpack_state(state)
        row_means = means if len(means) == 1 else means[sample.codes]
        filled = self.values - row_means
        scatter = dispatch.impute_conditional_means(filled, precision, sample.pattern_weights)
        filled += row_means
        if self.fallback is not None:
            filled, scatter = self.fallback.blend_with(Imputation(filled, scatter))

        weighted = filled * sample.weights[:, None]
        scatter += weighted.T @ filled + self.complete_products
        if not self.zero_mean:
            sums = sample.sum_by_class(weighted) + self.complete_sums
            means = divide_or_zero(sums, sample.weight_sums[:, None])
            scatter -= sums.T @ means
        covariance = (scatter + scatter.T) / (2 * sample.weight_sums.sum())
        # With the variances kept, shrinking a column's correlations is adding independent noise to it.
        unexplained_fractions = 1 / (precision.diagonal() * previous_variances)
        roots = np.sqrt(self.correlation_factors * (1 - self.prior_weight * unexplained_fractions))
        variances = covariance.diagonal().copy()
        variances[self.constant_indices] = 1
        covariance *= np.outer(roots, roots)
        np.fill_diagonal(covariance, variances)
        values, vectors = np.linalg.eigh(covariance)
        logarithm = vectors * np.log(np.maximum(values, 0) + _EIGENVALUE_OFFSET) @ vectors.T
        return np.concatenate([means.ravel(), logarithm.ravel()])
