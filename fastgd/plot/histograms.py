"""Class-conditional histograms of the features."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.estimators.pixels import read_labeled_pixels
from fastgd.plot import style
from fastgd.plot.data import Histogram, compute_histogram, select_columns
from fastgd.validation.labels import encode_labels
from fastgd.validation.rows import to_rows

_MAX_DEFAULT_FEATURE_COUNT = 36


class FeatureHistogramDisplay:
    """The density of each feature in each class, with one panel per feature.

    The densities are overlaid for up to 6 classes, form a ridgeline plot for up to 60, and a heat map beyond that.
    Create the display with `from_data`.

    Parameters
    ----------
    histograms : list of Histogram
        For each feature, `edges` of shape (n_bins + 1,) and `densities` of shape (n_classes, n_bins).
    classes : ndarray of shape (n_classes,)
        The class labels.
    feature_names : list of str
        The label of each panel.

    Attributes
    ----------
    artists_ : list of list of matplotlib.artist.Artist
        The artists of each panel.
    axes_ : ndarray of shape (n_panels,)
        The axes of each panel.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd.plot import FeatureHistogramDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> display = FeatureHistogramDisplay.from_data(X, y, features=[2, 3])
    >>> [ax.get_xlabel() for ax in display.axes_]
    ['x2', 'x3']
    """

    def __init__(self, histograms: list[Histogram], classes: Array, feature_names: list[str]) -> None:
        self.histograms = histograms
        self.classes = classes
        self.feature_names = feature_names

    @classmethod
    def from_data(
        cls, X: Data, y: Data, *, features: Sequence[int | str] | None = None, bins: int | None = None, ax: Any = None
    ) -> Self:
        """Compute and draw the histogram of each selected column of `X` for each class in `y`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        features : sequence of int or str, default=None
            The indices or names of the columns to draw. By default all of them, which needs at most 36.
        bins : int, default=None
            The number of bins. By default, the Freedman-Diaconis rule is applied to the within-class spread and the
            median class size.
        ax : matplotlib.axes.Axes or array-like of them, default=None
            One axes per feature, or a single one to subdivide. By default, a new figure is created.

        Returns
        -------
        display : FeatureHistogramDisplay
            The display, already drawn.
        """
        X, y, _ = read_labeled_pixels(None, X, y)
        n, d = to_rows(X).shape
        if features is None and d > _MAX_DEFAULT_FEATURE_COUNT:
            raise ValueError(
                f"X has {d} features, and features=None allows at most {_MAX_DEFAULT_FEATURE_COUNT}. "
                "Select some with features=[...]."
            )
        columns, names = select_columns(X, range(d) if features is None else features)
        classes, codes = encode_labels(y, n)
        histograms = [compute_histogram(column, codes, len(classes), bins) for column in columns.T]
        return cls(histograms, classes, names).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw each of `histograms` in its own panel.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or array-like of them, default=None
            One axes per feature, or a single one to subdivide. By default, a new figure is created.

        Returns
        -------
        display : FeatureHistogramDisplay
            This display.
        """
        panels = _create_panels(ax, len(self.histograms), len(self.classes))
        self.axes_ = np.array(panels)
        self.figure_ = panels[0].figure
        self.artists_ = [
            style.draw_histogram(panel, histogram, self.classes, name)
            for panel, histogram, name in zip(panels, self.histograms, self.feature_names, strict=True)
        ]
        if len(self.classes) <= style.MAX_OVERLAID_CLASSES:
            top_right = max(panels, key=lambda panel: (panel.get_position().x1, panel.get_position().y1))
            style.add_legend(top_right, self.artists_[0], self.classes, **style.OUTSIDE_LEGEND)
        return self


def _create_panels(ax: Any, panel_count: int, class_count: int) -> list[Any]:
    """Return `panel_count` axes: those in `ax`, a grid inside a single `ax`, or a grid in a new figure."""
    if class_count <= style.MAX_OVERLAID_CLASSES:
        column_count = math.ceil(panel_count**0.5)
        figure_width = 3.2 * column_count + 1
        panel_height = 2.4
    else:
        column_count = math.ceil(panel_count / math.ceil(panel_count / 6))
        figure_width = 2.2 * column_count
        panel_height = 0.16 * min(class_count, style.MAX_LABELED_CLASSES) + 1
    row_count = math.ceil(panel_count / column_count)
    if ax is None:
        ax = style.get_or_create_axes(None)
        ax.figure.set_size_inches(max(5, figure_width), max(3.5, panel_height * row_count))
    panels = list(np.ravel(ax))
    if len(panels) == 1 and panel_count > 1:
        panels[0].set_axis_off()
        grid = panels[0].get_subplotspec().subgridspec(row_count, column_count)
        return [panels[0].figure.add_subplot(grid[j]) for j in range(panel_count)]
    if len(panels) != panel_count:
        raise ValueError(f"ax must be a single Axes, or {panel_count} of them, one per feature. Got {len(panels)}.")
    return panels
