"""The discriminant projection in one or two dimensions."""

from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.estimators.fisher import FisherDiscriminant
from fastgd.estimators.linear import LinearDiscriminantAnalysis
from fastgd.estimators.pixels import read_labeled_pixels
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.moments.class_statistics import ClassStatistics
from fastgd.models.gaussian.model import GaussianModel
from fastgd.plot import style
from fastgd.plot.data import (
    MAX_POINT_COUNT,
    CoverageEllipse,
    DecisionRegions,
    Histogram,
    Points,
    check_coverage,
    compute_histogram,
    sample_points,
)
from fastgd.reports.confusion import encode_known_labels
from fastgd.reports.discriminant_functions import compute_structure_coefficients
from fastgd.reports.table import build_feature_labels
from fastgd.validation.labels import encode_labels

_DEFAULT_ARROW_COUNT = 8
_GRID_RESOLUTION = 600


class Overlays(NamedTuple):
    """The optional layers of a `ProjectionDisplay`."""

    centroids: Array | None = None  # (K, 1 or 2)
    ellipses: dict[int, CoverageEllipse] | None = None
    loadings: dict[str, Array] | None = None
    regions: DecisionRegions | None = None


class ProjectionDisplay:
    """Samples in the coordinates of an estimator's `transform`: a scatter plot in two dimensions, histograms in one.

    Create the display with `from_estimator`.

    Parameters
    ----------
    data : Points or Histogram
        The projected samples with their class indices, or the class densities.
    classes : ndarray of shape (n_classes,)
        The class labels.
    axis_labels : list of str
        The label of each discriminant.
    overlays : Overlays, default=None
        The centroids, ellipses, loadings and decision regions to draw.

    Attributes
    ----------
    artists_ : list of matplotlib.artist.Artist
        The scatter plot, or the histograms.
    centroids_ : matplotlib.collections.Collection or None
        The class means.
    ellipses_ : list of matplotlib.patches.Ellipse
        The coverage ellipses.
    arrows_ : list of matplotlib.text.Annotation
        The loadings.
    surface_ : matplotlib.image.AxesImage or None
        The decision regions.
    ax_ : matplotlib.axes.Axes
        The axes of the plot.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import LinearDiscriminantAnalysis
    >>> from fastgd.plot import ProjectionDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> display = ProjectionDisplay.from_estimator(LinearDiscriminantAnalysis().fit(X, y), X, y, loadings=True)
    >>> display.ax_.get_xlabel()
    'discriminant 1 (99% of between-class variance)'
    >>> len(display.arrows_)
    4
    """

    def __init__(
        self, data: Points | Histogram, classes: Array, axis_labels: list[str], overlays: Overlays | None = None
    ) -> None:
        self.data = data
        self.classes = classes
        self.axis_labels = axis_labels
        self.overlays = overlays or Overlays()

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Data,
        y: Data,
        *,
        n_components: int | None = None,
        centroids: bool | None = None,
        ellipses: bool | None = None,
        coverage: float = 0.9,
        loadings: bool | int = False,
        regions: bool = False,
        max_points: int = MAX_POINT_COUNT,
        bins: int | None = None,
        ax: Any = None,
        **options: Any,
    ) -> Self:
        """Draw ``estimator.transform(X)``, colored by the class labels `y`.

        Parameters
        ----------
        estimator : estimator
            A fitted estimator with `transform`, such as `LinearDiscriminantAnalysis` or `FisherDiscriminant`.
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        n_components : {1, 2}, default=None
            The number of discriminants to draw. By default 2, or 1 if the estimator has only one.
        centroids : bool, default=None
            Whether to draw the mean of each class's samples. By default, for up to six classes.
        ellipses : bool, default=None
            Whether to draw, in two dimensions, the coverage ellipse of a Gaussian with each class's sample covariance.
            By default, for up to six classes.
        coverage : float, default=0.9
            The probability inside each ellipse.
        loadings : bool or int, default=False
            Whether to draw arrows for the features' within-class correlations with the two discriminants. An integer
            selects that many of the longest arrows, and True selects eight.
        regions : bool, default=False
            Whether to draw LDA's decision regions, with its priors and costs, for the displayed discriminants alone.
            They match `predict` if the model has no further discriminants.
        max_points : int, default=5000
            The approximate maximum number of points. Larger data is subsampled, and rare classes stay visible.
        bins : int, default=None
            The number of histogram bins in one dimension. By default, it is chosen from the data.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.
        **options : dict
            Keyword arguments for `matplotlib.axes.Axes.scatter`.

        Returns
        -------
        display : ProjectionDisplay
            The display, already drawn.
        """
        check_coverage(coverage)
        if regions and not isinstance(estimator, LinearDiscriminantAnalysis):
            raise TypeError(f"regions=True needs fastgd's LinearDiscriminantAnalysis, not {type(estimator).__name__}.")
        X, y, _ = read_labeled_pixels(estimator, X, y)
        scores = _project_samples(estimator, X, n_components)
        row_count, dimension = scores.shape
        if dimension == 1 and (ellipses or loadings):
            raise ValueError(f"{ellipses=} and {loadings=} need two discriminants, but the display has one.")
        if regions:  # a class that is absent from y still has a region
            classes = estimator.classes_
            codes = encode_known_labels(classes, y, row_count)
        else:
            classes, codes = encode_labels(y, row_count)

        has_few_classes = len(classes) <= style.MAX_OVERLAID_CLASSES
        if centroids is None:
            centroids = has_few_classes
        if ellipses is None:
            ellipses = has_few_classes and dimension == 2
        statistics = ClassStatistics(scores, codes)
        class_ellipses = _compute_ellipses(statistics, coverage) if ellipses else {}
        data: Points | Histogram
        if dimension == 1:
            data = compute_histogram(scores[:, 0], codes, len(classes), bins)
            visible_xy = np.column_stack([data.edges[[0, -1]], [0, data.densities.max()]])
        else:
            data = sample_points(scores, codes, len(classes), max_points)
            visible_xy = np.concatenate([scores, *map(CoverageEllipse.compute_bounding_box, class_ellipses.values())])
        overlays = Overlays(
            centroids=_compute_centroids(statistics, len(classes)) if centroids else None,
            ellipses=class_ellipses,
            loadings=_compute_loadings(estimator, X, codes, loadings) if loadings else None,
            regions=_compute_regions(estimator, visible_xy, dimension) if regions else None,
        )
        return cls(data, classes, _build_axis_labels(estimator, dimension), overlays).plot(ax, **options)

    def plot(self, ax: Any = None, **options: Any) -> Self:
        """Draw the scatter plot or histograms in `data`, and the `overlays`, on `ax`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.
        **options : dict
            Keyword arguments for `matplotlib.axes.Axes.scatter`.

        Returns
        -------
        display : ProjectionDisplay
            This display.
        """
        ax = style.get_or_create_axes(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        class_count = len(self.classes)
        centroids, ellipses, loadings, regions = self.overlays
        if isinstance(self.data, Points):
            self.artists_ = [style.draw_points(ax, self.data, self.classes, **options)]
            ax.set(xlabel=self.axis_labels[0], ylabel=self.axis_labels[1])
        else:
            self.artists_ = style.draw_histogram(ax, self.data, self.classes, self.axis_labels[0])
            if class_count <= style.MAX_OVERLAID_CLASSES:
                style.add_legend(ax, self.artists_, self.classes, loc="best")
            if regions is not None:
                bottom, top = ax.get_ylim()
                regions = regions._replace(extent=(*regions.extent[:2], bottom, top))
        self.ellipses_ = style.draw_ellipses(ax, ellipses or {}, class_count)
        self.centroids_ = None if centroids is None else style.draw_centroids(ax, centroids)
        self.surface_ = None if regions is None else style.draw_regions(ax, regions, class_count)
        self.arrows_ = style.draw_arrows(ax, loadings) if loadings else []
        return self


def _project_samples(estimator: Any, X: Data, n_components: int | None) -> Array:
    """Return the first `n_components` columns of `estimator.transform(X)`, by default up to two."""
    scores = np.asarray(estimator.transform(X))
    max_dimension = min(2, scores.shape[1])
    if n_components not in (None, *range(1, max_dimension + 1)):
        raise ValueError(f"n_components must be at least 1 and at most {max_dimension}. Got {n_components}.")
    return scores[:, : n_components or max_dimension]


def _build_axis_labels(estimator: Any, dimension: int) -> list[str]:
    if (ratios := getattr(estimator, "explained_variance_ratio_", None)) is None:
        return [f"discriminant {j + 1}" for j in range(dimension)]
    return [f"discriminant {j + 1} ({ratios[j]:.0%} of between-class variance)" for j in range(dimension)]


def _compute_centroids(statistics: ClassStatistics, class_count: int) -> Array:
    """Return the class means with shape (`class_count`, dimension), and NaN for a class without samples."""
    centroids = np.full((class_count, statistics.means.shape[1]), np.nan)
    centroids[statistics.classes] = statistics.means
    return centroids


def _compute_ellipses(statistics: ClassStatistics, coverage: float) -> dict[int, CoverageEllipse]:
    """Return the `coverage` ellipse of each class in `statistics` with more than one sample, by class index."""
    moments = zip(statistics.classes.tolist(), statistics.means, statistics.scatter, statistics.counts, strict=True)
    return {
        k: CoverageEllipse.from_gaussian(mean, scatter / (sample_count - 1), coverage)
        for k, mean, scatter, sample_count in moments
        if sample_count > 1
    }


def _compute_loadings(estimator: Any, X: Data, codes: Array, loadings: bool | int) -> dict[str, Array]:
    """Return the (2,) structure coefficients, by feature name, of the `loadings` features with the largest norms.

    `loadings=True` selects `_DEFAULT_ARROW_COUNT` features.
    """
    if not isinstance(estimator, LinearDiscriminantAnalysis | FisherDiscriminant):
        raise TypeError(
            f"{loadings=} needs fastgd's LinearDiscriminantAnalysis or FisherDiscriminant, "
            f"not {type(estimator).__name__}."
        )
    if not (isinstance(loadings, int | np.integer) and loadings > 0):
        raise ValueError(f"loadings must be a bool or a positive integer. Got {loadings!r}.")
    arrow_count = _DEFAULT_ARROW_COUNT if loadings is True else loadings
    scalings = estimator.coef_.T if isinstance(estimator, FisherDiscriminant) else estimator.scalings_
    statistics = ClassStatistics(X, codes, pooled=True)
    pooled = RegularizedCovariance(pooling=1.0).pool_covariances(statistics._moments, 0)
    correlations = np.nan_to_num(compute_structure_coefficients(pooled, scalings[:, :2]))
    names = build_feature_labels(statistics.feature_names, len(correlations))
    norms = np.hypot(*correlations.T)
    return {str(names[j]): correlations[j] for j in np.argsort(-norms, kind="stable")[:arrow_count] if norms[j]}


def _compute_regions(estimator: LinearDiscriminantAnalysis, visible_xy: Array, dimension: int) -> DecisionRegions:
    """Return the decision regions on the first `dimension` discriminants, where the covariance is the identity."""
    model: GaussianModel = estimator._fitted_state.model
    dimension = min(dimension, model.rank or dimension)
    centroids = np.zeros((len(estimator.classes_), 2))
    centroids[:, :dimension] = (model.means - estimator.xbar_) @ estimator.scalings_[:, :dimension]
    reduced = LinearDiscriminantAnalysis.from_parameters(centroids, np.eye(2), model.priors, cost=model.cost_matrix)
    return DecisionRegions.from_model(reduced._fitted_state.model, visible_xy, _GRID_RESOLUTION, estimator.n_jobs)
