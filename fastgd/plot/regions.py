"""Decision regions over two features, with a coverage ellipse per class."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from fastgd.arrays import Array, Data
from fastgd.backends.cpu import scheduler
from fastgd.estimators.classifier import Discriminant
from fastgd.estimators.distance import MahalanobisClassifier
from fastgd.estimators.pixels import read_labeled_pixels
from fastgd.models.classifier import Classifier
from fastgd.models.gaussian.model import GaussianModel
from fastgd.plot import style
from fastgd.plot.data import (
    MAX_POINT_COUNT,
    CoverageEllipse,
    DecisionRegions,
    Points,
    check_coverage,
    compute_ranges,
    sample_points,
    select_columns,
)
from fastgd.reports.confusion import encode_known_labels
from fastgd.validation.rows import to_rows


class DecisionRegionDisplay:
    """A classifier's decision regions over two features, with the samples and a coverage ellipse per class.

    Create the display with `from_estimator`.

    Parameters
    ----------
    regions : DecisionRegions
        The grid of predicted class indices, and its extent.
    outlines : dict of int to CoverageEllipse
        The ellipse of each class, by class index.
    points : Points
        The samples to draw, and their class indices.
    classes : ndarray of shape (n_classes,)
        The class labels.
    feature_names : list of str
        The two axis labels.

    Attributes
    ----------
    surface_ : matplotlib.image.AxesImage
        The decision regions.
    ellipses_ : list of matplotlib.patches.Ellipse
        The coverage ellipses.
    scatter_ : matplotlib.collections.PathCollection
        The samples.
    ax_ : matplotlib.axes.Axes
        The axes of the plot.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import QuadraticDiscriminantAnalysis
    >>> from fastgd.plot import DecisionRegionDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> display = DecisionRegionDisplay.from_estimator(QuadraticDiscriminantAnalysis(), X, y, features=(0, 1))
    >>> len(display.ellipses_)
    3
    """

    def __init__(
        self,
        regions: DecisionRegions,
        outlines: dict[int, CoverageEllipse],
        points: Points,
        classes: Array,
        feature_names: list[str],
    ) -> None:
        self.regions = regions
        self.outlines = outlines
        self.points = points
        self.classes = classes
        self.feature_names = feature_names

    @classmethod
    def from_estimator(
        cls,
        estimator: Discriminant,
        X: Data,
        y: Data,
        *,
        features: Sequence[int | str] | None = None,
        coverage: float = 0.9,
        grid_resolution: int = 500,
        max_points: int = MAX_POINT_COUNT,
        ax: Any = None,
        **options: Any,
    ) -> Self:
        """Evaluate `estimator` on a grid over two features of `X`, and draw its decision regions.

        Parameters
        ----------
        estimator : estimator
            A fastgd classifier. If `features` is None, it must have been fitted to two features.
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        features : pair of int or str, default=None
            The indices or names of two columns of `X`, to which a clone of `estimator` is fitted.
        coverage : float, default=0.9
            The probability inside each ellipse, under its class's Gaussian.
        grid_resolution : int, default=500
            The number of grid points along each axis.
        max_points : int, default=5000
            The approximate maximum number of points. Larger data is subsampled, and rare classes stay visible.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.
        **options : dict
            Keyword arguments for `matplotlib.axes.Axes.scatter`.

        Returns
        -------
        display : DecisionRegionDisplay
            The display, already drawn.
        """
        check_coverage(coverage)
        X, y, _ = read_labeled_pixels(estimator if features is None else None, X, y)
        if (feature_count := to_rows(X).shape[1] if features is None else len(features)) != 2:
            raise ValueError(
                f"Decision regions need exactly two features. Got {feature_count}. Select two with features=(a, b)."
            )
        xy, names = select_columns(X, (0, 1) if features is None else features)
        if features is None:
            estimator.predict(X[:1])  # validates the columns of X
        else:
            estimator = clone(estimator).fit(xy, y)
        model: Classifier = estimator._fitted_state.model
        points = sample_points(xy, encode_known_labels(model.classes, y, len(xy)), len(model.classes), max_points)
        regions = DecisionRegions.from_model(model, xy, grid_resolution, estimator.n_jobs)
        if isinstance(model, GaussianModel):
            gaussian_model = model
        else:
            gaussian_model = MahalanobisClassifier().fit_statistics(estimator.statistics_)._fitted_state.model
        ellipses = _compute_model_ellipses(gaussian_model, compute_ranges(xy), coverage)
        return cls(regions, ellipses, points, model.classes, names).plot(ax, **options)

    def plot(self, ax: Any = None, **options: Any) -> Self:
        """Draw `regions`, `points` and the ellipses in `outlines` on `ax`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.
        **options : dict
            Keyword arguments for `matplotlib.axes.Axes.scatter`.

        Returns
        -------
        display : DecisionRegionDisplay
            This display.
        """
        ax = style.get_or_create_axes(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        self.surface_ = style.draw_regions(ax, self.regions, len(self.classes))
        self.scatter_ = style.draw_points(ax, self.points, self.classes, **options)
        self.ellipses_ = style.draw_ellipses(ax, self.outlines, len(self.classes))
        ax.set_xlabel(self.feature_names[0], **style.LITERAL_TEXT)
        ax.set_ylabel(self.feature_names[1], **style.LITERAL_TEXT)
        return self


def _compute_model_ellipses(model: GaussianModel, steps: Array, coverage: float) -> dict[int, CoverageEllipse]:
    """Return the ellipse of each class of `model`, from its distances at offsets of `steps` (2,) from the mean.

    Three distances determine a 2 x 2 quadratic form, so the result includes any shrinkage or eigenvalue floor.
    """
    probes = model.means[:, None] + steps * np.array([[1, 0], [0, 1], [1, 1]])
    squared_distances = scheduler.run_query(model.distances, to_rows(probes, queries=True), 1)
    ellipses = {}
    for k in np.flatnonzero(model.priors if model.weight_sums is None else model.nonempty_mask):
        xx, yy, diagonal = squared_distances[k, :, k]
        xy = (diagonal - xx - yy) / 2
        covariance = np.linalg.pinv([[xx, xy], [xy, yy]], hermitian=True) * np.outer(steps, steps)
        ellipses[int(k)] = CoverageEllipse.from_gaussian(model.means[k], covariance, coverage)
    return ellipses
