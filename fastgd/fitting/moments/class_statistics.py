"""Validated training data, and `ClassStatistics`: moments with their class labels and feature names."""

import functools
import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import is_dask, to_host, to_table, unwrap_training_data
from fastgd.backends.label_encoding import encode_labels
from fastgd.backends.threads import call_with_jobs
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.rounding import MIN_SCALED_WEIGHT
from fastgd.fitting.moments.subtraction import subtract_moments
from fastgd.validation.bands import NO_BANDS, BandSchema
from fastgd.validation.class_subsets import look_up_classes
from fastgd.validation.feature_names import get_feature_names, name_error_columns
from fastgd.validation.labels import check_weights, drop_zero_weight_classes, find_class_indices, merge_labels
from fastgd.validation.masks import select_labeled_rows
from fastgd.validation.nodata import NodataPolicy, check_extremes
from fastgd.validation.rasters import get_band_schema
from fastgd.validation.rows import Rows, is_kernel_ready, to_rows


class TrainingData(NamedTuple):
    """The validated arguments of `fit`: the feature `table` (on the host or a GPU), encoded labels and weights."""

    table: Data  # (n, d): `Rows` or a GPU array
    classes: Array  # (K,): the sorted labels
    codes: Array  # (n,): each row's index in `classes`
    weights: Array | None  # (n,)
    names: Array | None  # (d,): the feature names

    @property
    def bands(self) -> BandSchema:
        """The schema of the raster from which the rows are read, or `NO_BANDS`."""
        return self.table.bands if isinstance(self.table, Rows) else NO_BANDS

    @classmethod
    def from_inputs(cls, X: Data, y: Data, sample_weight: Data, allows_nan: bool = False) -> Self:
        """Validate `X`, `y` and `sample_weight`, and drop classes of zero total weight unless all weights are 0.

        Masked rows have no weight. With `allows_nan`, a raster's pixel is used if any of its bands has a value.
        """
        if is_kernel_ready(X) and type(y) is np.ndarray and sample_weight is None:
            classes, codes = encode_labels(y, len(X))
            return cls(to_rows(X), classes, codes, None, None)
        X, y, sample_weight = unwrap_training_data(X, y, sample_weight, allows_nan)
        names = X.bands.feature_names if isinstance(X, Rows) else get_feature_names(X)
        table = to_table(X, queries=not hasattr(type(X), "tocsr"))  # sparse input is supported only for prediction
        table, y, sample_weight = select_labeled_rows(table, to_host(y), to_host(sample_weight))
        classes, codes = encode_labels(y, table.shape[0])
        weights = check_weights(sample_weight, table.shape[0])
        classes, codes = drop_zero_weight_classes(classes, codes, weights)
        return cls(table, classes, codes, weights, names)


class ClassStatistics:
    """The weight sum, mean and scatter matrix of each class: the sufficient statistics of a Gaussian model.

    Compute one instance from each chunk of a data set, and add them with ``+`` or ``sum``. The chunks may be in any
    order and may contain different classes. Pass the total to an estimator's ``fit_statistics``. Instances are
    immutable. ``-`` removes rows, ``*`` scales every weight, and ``statistics[labels]`` selects classes.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The training rows. A data frame, a Dask array, a GPU array, an image of shape (..., d) with labels of shape
        (...), and an xarray DataArray or Dataset are also accepted. Rows with a masked feature or label are skipped.
    y : array-like of shape (n,)
        The class labels.
    sample_weight : array-like of shape (n,), default=None
        Non-negative frequency weights. None gives each row weight 1.
    pooled : bool, default=False
        Whether to store only the sum of the classes' scatter matrices, which is sufficient for LDA.
    diagonal : bool, default=False
        Whether to store only the diagonal of each scatter matrix, which is sufficient for
        ``RegularizedDiscriminantAnalysis(shrinkage=1, target="diagonal")``.
    n_jobs : int or None, default=-1
        The number of threads. -1 uses all available cores.

    Attributes
    ----------
    classes : ndarray of shape (K,)
        The sorted class labels.
    counts : ndarray of shape (K,)
        The sum of the weights of each class.
    means : ndarray of shape (K, d)
        The weighted mean of each class.
    scatter : ndarray of shape (K, d, d), or (d, d) if pooled
        The scatter matrix of each class, or their sum. If `diagonal`, only their diagonals: (K, d) or (d,).
    pooled : bool
        Whether only the sum of the scatter matrices is stored.
    diagonal : bool
        Whether only their diagonals are stored.
    feature_names : ndarray of shape (d,) or None
        The column or band names of X.

    Notes
    -----
    While the rows occupy less memory than the scatter matrices, low-rank factors are stored instead. Pickling and
    saving rotate those factors, so that they reveal no more about the training rows than the matrices do.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import ClassStatistics, LinearDiscriminantAnalysis
    >>> X, y = load_iris(return_X_y=True)
    >>> statistics = ClassStatistics(X[:75], y[:75]) + ClassStatistics(X[75:], y[75:])
    >>> statistics
    <ClassStatistics: 3 classes, 4 features, 150 rows>
    >>> statistics.counts
    array([50., 50., 50.])
    >>> LinearDiscriminantAnalysis().fit_statistics(statistics).predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> (statistics - ClassStatistics(X[:60], y[:60])).counts
    array([40., 50.])
    >>> (0.5 * statistics[[0, 2]]).counts
    array([25., 25.])
    """

    __array_ufunc__ = None  # so that a NumPy scalar times an instance calls `__rmul__`
    __iter__ = None  # `__getitem__` takes labels, not positions

    def __init__(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        pooled: bool = False,
        diagonal: bool = False,
        n_jobs: int | None = -1,
    ) -> None:
        bands = get_band_schema(X)
        X, y, sample_weight = unwrap_training_data(X, y, sample_weight, False)
        if is_dask(X):
            from fastgd.backends.dask_arrays import reduce_blocks

            summarize_block = functools.partial(_summarize_block, pooled=pooled, diagonal=diagonal)
            statistics = reduce_blocks(summarize_block, _sum_statistics, to_table(X, queries=True), y, sample_weight)
        else:
            data = TrainingData.from_inputs(X, y, sample_weight)
            statistics = call_with_jobs(n_jobs, self._from_training_data, data, pooled, False, diagonal)
        self._moments: Moments = statistics._moments
        self._classes: Array = statistics._classes
        self._names: Array | None = bands.feature_names if bands.is_raster else statistics._names
        self._bands: BandSchema = bands

    @classmethod
    def _from_training_data(
        cls, data: TrainingData, pooled: bool, verbose: bool = False, diagonal: bool = False
    ) -> Self:
        """Compute the statistics of `data`. If all its weights are 0, the result has no classes."""
        moments = Moments.from_table(data.table, data.codes, data.weights, len(data.classes), pooled, verbose, diagonal)
        if not moments.weight_sums.any():
            return cls._from_parts(
                Moments.create_empty(moments.feature_count, pooled), data.classes[:0], data.names, data.bands
            )
        return cls._from_parts(moments, data.classes, data.names, data.bands)

    @classmethod
    def _from_parts(cls, moments: Moments, classes: Array, names: Array | None, bands: BandSchema = NO_BANDS) -> Self:
        """Wrap existing `moments` with their sorted `classes` (K,) and feature `names` (d,)."""
        statistics = cls.__new__(cls)
        statistics._moments = moments
        statistics._classes = classes
        statistics._names = names
        statistics._bands = bands
        return statistics

    def _replace_bands(self, bands: BandSchema) -> Self:
        """Return these statistics with the band schema `bands`, whose labels supply any missing feature names."""
        if bands is self._bands:
            return self
        names = bands.feature_names if self._names is None else self._names
        return self._from_parts(self._moments, self._classes, names, bands)

    @property
    def classes(self) -> Array:
        """The sorted class labels, of shape (K,)."""
        return self._classes.copy()

    @property
    def counts(self) -> Array:
        """The sum of the weights of each class, of shape (K,)."""
        return self._moments.weight_sums.copy()

    @property
    def means(self) -> Array:
        """The weighted mean of each class, of shape (K, d)."""
        return self._moments.means.copy()

    @property
    def scatter(self) -> Array:
        """The sum of ``w * outer(x - mean, x - mean)`` in each class (K, d, d), or the total (d, d) if pooled.

        If `diagonal`, the result has only the diagonals, of shape (K, d) or (d,).
        """
        stored = self._moments.scatter
        scatter = stored.compute_diagonals() if self.diagonal else stored.to_matrices()
        return (scatter[0] if self.pooled else scatter).copy()

    @property
    def pooled(self) -> bool:
        """Whether only the sum of the classes' scatter matrices is stored."""
        return self._moments.pooled

    @property
    def diagonal(self) -> bool:
        """Whether only the diagonals of the scatter matrices are stored."""
        return self._moments.is_diagonal

    @property
    def feature_names(self) -> Array | None:
        """The names of a data frame's columns or of a raster's bands, of shape (d,), or None if X had none."""
        return None if self._names is None else self._names.copy()

    def __add__(self, other: ClassStatistics) -> ClassStatistics:
        """Return the statistics of the rows of both operands.

        Parameters
        ----------
        other : ClassStatistics
            Statistics of the same features. Their classes may differ.

        Returns
        -------
        ClassStatistics
            It has the union of the classes, and is pooled or diagonal if either operand is.
        """
        if not isinstance(other, ClassStatistics):
            return NotImplemented
        self._check_same_features(other, "add", "to")
        names = other._names if self._names is None else self._names
        pooled = self.pooled or other.pooled
        bands = self._bands.merge_schema(other._bands)
        first = self._extend_classes(other._classes, pooled)
        second = other._moments.regroup_classes(
            find_class_indices(first._classes, other._classes), len(first._classes), pooled
        )
        return self._from_parts(first._moments + second, first._classes, names, bands)

    def __radd__(self, other: int) -> Self:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts from 0

    def __sub__(self, other: ClassStatistics) -> ClassStatistics:
        """Return the statistics of these rows without those of `other`.

        Parameters
        ----------
        other : ClassStatistics
            Statistics of some of these rows, with the weights that they have here.

        Returns
        -------
        ClassStatistics
            It lacks the classes that lost their last row, and is pooled or diagonal if either operand is.

        Raises
        ------
        ValueError
            If a count would be negative, a scatter matrix would be indefinite, or cancellation would leave a relative
            error above 1e-8.
        """
        if not isinstance(other, ClassStatistics):
            return NotImplemented
        self._check_same_features(other, "subtract", "from")
        self._bands.merge_schema(other._bands)  # raises for rasters with other bands or units
        pooled = self.pooled or other.pooled
        total = self._extend_classes(self._classes, pooled)
        class_indices = look_up_classes(self._classes, other._classes[other._moments.weight_sums > 0])
        part = other._moments.drop_empty_classes().regroup_classes(class_indices, len(self._classes), pooled)
        moments = subtract_moments(total._moments, part)
        return self._replace_moments(moments, moments.weight_sums == 0)

    def __mul__(self, factor: float) -> ClassStatistics:
        """Return the statistics of the same rows with every weight multiplied by `factor`.

        Parameters
        ----------
        factor : float
            A finite non-negative number.

        Returns
        -------
        ClassStatistics
            It lacks the classes whose weight becomes zero or underflows.
        """
        if not isinstance(factor, Real):
            return NotImplemented
        if factor == 1:
            return self
        factor = float(factor)
        moments = self._moments
        max_sum = max(float(moments.weight_sums.sum()), 1) * max(float(moments.magnitudes.max()), 1) ** 2
        if not (factor >= 0 and (factor < 1 or math.isfinite(4 * factor * max_sum))):
            raise ValueError(f"factor must be non-negative, and leave the statistics finite. Got {factor}.")
        if factor == 0:
            empty = self._from_parts(
                Moments.create_empty(moments.feature_count, self.pooled), self._classes[:0], self._names, self._bands
            )
            return empty._extend_classes(self._classes[moments.weight_sums == 0], self.pooled)
        scaled = moments.scale_weights(factor)
        return self._replace_moments(scaled, scaled.weight_sums < MIN_SCALED_WEIGHT)

    __rmul__ = __mul__

    def __getitem__(self, labels: Data) -> ClassStatistics:
        """Return the statistics of some classes.

        Parameters
        ----------
        labels : label or array-like of labels
            The classes to keep, by label and not by position.

        Returns
        -------
        ClassStatistics
            Its classes are sorted. Pooled statistics keep the whole scatter with its degrees of freedom, so they give
            the same pooled covariance.

        Raises
        ------
        KeyError
            If a label is not among `classes`.
        """
        return self._take_classes(look_up_classes(self._classes, to_host(labels)))

    def __repr__(self) -> str:
        row_count = self._moments.sample_counts.sum()
        sizes = f"{len(self._classes)} classes, {self._moments.feature_count} features, {row_count:.0f} rows"
        return f"<ClassStatistics: {sizes}{', pooled' * self.pooled}{', diagonal' * self.diagonal}>"

    def _check_same_features(self, other: ClassStatistics, verb: str, preposition: str) -> None:
        if other._moments.feature_count != self._moments.feature_count:
            raise ValueError(
                f"Cannot {verb} statistics of {other._moments.feature_count} features {preposition} those of "
                f"{self._moments.feature_count}."
            )
        if not (self._names is None or other._names is None or np.array_equal(self._names, other._names)):
            j = (self._names != other._names).argmax()
            raise ValueError(
                f"Cannot {verb} statistics whose feature names differ: column {j} is {self._names[j]!r} in one and "
                f"{other._names[j]!r} in the other. Pass the same columns in the same order."
            )

    def _take_classes(self, class_indices: Array) -> ClassStatistics:
        """Return the statistics of the classes at the ascending `class_indices`."""
        moments = self._moments.take_classes(class_indices).tighten_magnitudes()
        return self._from_parts(moments, self._classes[class_indices], self._names, self._bands)

    def _replace_moments(self, moments: Moments, empty_mask: Array) -> ClassStatistics:
        """Return statistics with `moments`, without the classes of `empty_mask` that had weight until now."""
        statistics = self._from_parts(moments, self._classes, self._names, self._bands)
        is_emptied = empty_mask & (self._moments.weight_sums > 0)
        return statistics._take_classes((~is_emptied).nonzero()[0]) if is_emptied.any() else statistics

    def _check_nodata(self, policy: NodataPolicy) -> None:
        """Raise ValueError if `policy` is "auto" and the rows contain a no-data sentinel."""
        moments = self._moments
        if policy is not None and moments.extremes is not None:
            with name_error_columns(self._names):
                check_extremes(
                    moments.extremes, moments.sample_counts.sum(), moments.means, moments.weight_sums[:, None]
                )

    def _extend_classes(self, labels: Array, pooled: bool) -> ClassStatistics:
        """Return the statistics with an empty class for each new label in `labels`, and pooled if `pooled`."""
        classes = merge_labels(self._classes, labels)
        if classes is self._classes and pooled == self.pooled:
            return self
        moments = self._moments.regroup_classes(find_class_indices(classes, self._classes), len(classes), pooled)
        return self._from_parts(moments, classes, self._names, self._bands)


def _summarize_block(X: Array, y: Array, weights: Array | None, pooled: bool, diagonal: bool) -> ClassStatistics:
    return ClassStatistics._from_training_data(TrainingData.from_inputs(X, y, weights), pooled, diagonal=diagonal)


def _sum_statistics(parts: Sequence[ClassStatistics]) -> ClassStatistics:
    return functools.reduce(operator.add, parts)
