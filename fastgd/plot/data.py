"""The data behind the displays: selected columns, subsampled points, histograms, label grids and ellipses."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.cpu import scheduler
from fastgd.models.classifier import Classifier
from fastgd.reports.table import build_feature_labels
from fastgd.validation.feature_names import name_error_columns
from fastgd.validation.labels import split_by_class
from fastgd.validation.rasters import get_band_schema
from fastgd.validation.rows import check_finite, to_rows

MAX_POINT_COUNT = 5000
_MIN_POINTS_PER_CLASS = 20
_MIN_BIN_COUNT = 5
_MAX_BIN_COUNT = 200
_MARGIN_FRACTION = 0.08


class Points(NamedTuple):
    """The (n, 2) coordinates `xy` and the (n,) class indices `codes` of the points of a scatter plot."""

    xy: Array  # (n, 2)
    codes: Array  # (n,)


class Histogram(NamedTuple):
    """The (K, bin_count) class `densities` over the bin `edges` that all classes share."""

    edges: Array  # (bin_count + 1,)
    densities: Array  # (K, bin_count)


class DecisionRegions(NamedTuple):
    """The predicted class indices `codes` on a regular grid, and the grid's `extent` in data coordinates."""

    codes: Array  # (resolution, resolution)
    extent: tuple[float, float, float, float]  # left, right, bottom, top

    @classmethod
    def from_model(cls, model: Classifier, xy: Array, resolution: int, n_jobs: int | None) -> Self:
        """Evaluate a two-feature `model` on a grid over the bounding box of `xy` (n, 2), plus a margin."""
        margins = _MARGIN_FRACTION * compute_ranges(xy)
        left, bottom = xy.min(axis=0) - margins
        right, top = xy.max(axis=0) + margins
        fractions = (np.arange(resolution) + 0.5) / resolution
        grid = np.stack(np.meshgrid(left + fractions * (right - left), bottom + fractions * (top - bottom)), axis=-1)
        labels = scheduler.run_query(model.labels, to_rows(grid, queries=True), n_jobs)
        return cls(model.classes.searchsorted(labels), (left, right, bottom, top))


class CoverageEllipse(NamedTuple):
    """An ellipse, as the arguments of `matplotlib.patches.Ellipse`. `angle` is in degrees."""

    center: tuple[float, float]
    width: float
    height: float
    angle: float

    @classmethod
    def from_gaussian(cls, mean: Array, covariance: Array, coverage: float) -> Self:
        """Return the ellipse containing probability `coverage` of the 2-D Gaussian with `mean` and `covariance`."""
        variances, axes = np.linalg.eigh(covariance)
        height, width = 2 * np.sqrt(-2 * np.log1p(-coverage) * np.maximum(variances, 0))
        return cls(tuple(mean), width, height, np.degrees(np.arctan2(axes[1, 1], axes[0, 1])))

    def compute_bounding_box(self) -> Array:
        """Return the lower left and upper right corners of the bounding box, with shape (2, 2)."""
        angle = np.radians(self.angle)
        direction = np.array([np.cos(angle), np.sin(angle)])
        half_sizes = np.hypot(self.width * direction, self.height * direction[::-1]) / 2
        return np.array([self.center - half_sizes, self.center + half_sizes])


def check_coverage(coverage: float) -> None:
    """Raise ValueError unless 0 < `coverage` < 1."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be in the open interval (0, 1). Got {coverage}.")


def compute_ranges(xy: Array) -> Array:
    """Return the range of each column of `xy` (n, 2), or 1 for a constant column."""
    ranges = np.ptp(xy, axis=0)
    return np.where(ranges > 0, ranges, 1.0)


def select_columns(X: Data, features: Sequence[int | str]) -> tuple[Array, list[str]]:
    """Return the columns `features` of `X` as float64, and their names. A feature is an index or a column name."""
    rows = to_rows(X)
    column_names = get_band_schema(X).feature_names if rows.names is None else rows.names
    names = list(map(str, build_feature_labels(column_names, rows.shape[1])))
    for feature in features:
        if feature not in (names if isinstance(feature, str) else range(len(names))):
            raise ValueError(
                f"X has no feature {feature!r}. features must contain column names, or indices below {len(names)}."
            )
    indices = [names.index(feature) if isinstance(feature, str) else feature for feature in features]
    selected_names = [names[j] for j in indices]
    columns = np.concatenate([chunk[:, indices] for _, chunk in rows.read_chunks()], dtype=np.float64)
    with name_error_columns(selected_names):
        check_finite(columns)
    return columns, selected_names


def sample_points(xy: Array, codes: Array, class_count: int, max_point_count: int) -> Points:
    """Return about `max_point_count` rows of `xy`, stratified by `codes`.

    Each class keeps at least `_MIN_POINTS_PER_CLASS` rows, or all of them if it has fewer.
    The order is shuffled, so that no class is drawn entirely over another.
    """
    rng = np.random.default_rng(0)
    fraction = min(1, max_point_count / len(codes))
    samples = []
    for row_indices in split_by_class(codes.astype(np.min_scalar_type(class_count)), class_count):
        size = min(len(row_indices), max(_MIN_POINTS_PER_CLASS, round(fraction * len(row_indices))))
        samples.append(rng.choice(row_indices, size, replace=False))
    order = rng.permutation(np.concatenate(samples))
    return Points(xy[order], codes[order])


def compute_histogram(values: Array, codes: Array, class_count: int, bins: int | None) -> Histogram:
    """Return the density of `values` (n,) in each class. Integer values get an integer bin width, to avoid aliasing."""
    if not (bins is None or (isinstance(bins, Integral) and bins > 0)):
        raise ValueError(f"bins must be a positive integer or None. Got {bins!r}.")
    bin_count = bins or _choose_bin_count(values, codes)
    lower = values.min()
    upper = values.max()
    width = (upper - lower) / bin_count or 1.0
    if (values == values.round()).all():
        width = np.ceil((upper - lower + 1) / bin_count)
        lower -= 0.5
        bin_count = int(np.ceil((upper - lower) / width))
    bin_indices = np.minimum(((values - lower) / width).astype(np.int64), bin_count - 1)
    counts = np.bincount(codes * bin_count + bin_indices, minlength=class_count * bin_count).reshape(class_count, -1)
    densities = counts / (np.maximum(counts.sum(axis=1, keepdims=True), 1) * width)
    return Histogram(lower + width * np.arange(bin_count + 1), densities)


def _choose_bin_count(values: Array, codes: Array) -> int:
    """Return the Freedman-Diaconis bin count for the within-class residuals of `values` and the median class size.

    The interquartile range of `values` would include the between-class spread, and give bins that are too wide.
    """
    sample_counts = np.bincount(codes)
    residuals = values - (np.bincount(codes, values) / np.maximum(sample_counts, 1))[codes]
    lower_quartile, upper_quartile = np.percentile(residuals, [25, 75])
    width = 2 * (upper_quartile - lower_quartile) / np.cbrt(np.median(sample_counts[sample_counts > 0]))
    if not width:
        return _MAX_BIN_COUNT // 4
    return int(np.clip(np.ceil(np.ptp(values) / width), _MIN_BIN_COUNT, _MAX_BIN_COUNT))
