"""A Q-Q plot of a detector's distances against their Gaussian null distribution."""

from typing import Any, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.backends.dispatch import is_dask, to_host
from fastgd.estimators.detector import MahalanobisDetector
from fastgd.plot import style
from fastgd.plot.data import MAX_POINT_COUNT


class DistanceQuantileDisplay:
    """A Q-Q plot of Mahalanobis distances. Gaussian samples follow the diagonal, and outliers lie above it.

    The axes show distances, not their squares. Create the display with `from_estimator`.

    Parameters
    ----------
    expected : ndarray of shape (n_points,)
        The quantiles of the squared distance under the null distribution, in decreasing order.
    observed : ndarray of shape (n_points,)
        The corresponding observed squared distances.
    threshold : float
        The squared distance above which a sample is an outlier.
    outlier_count : int
        The number of samples above `threshold`, including those that are not drawn.
    sample_count : int
        The number of samples, including those that are not drawn.

    Attributes
    ----------
    ax_ : matplotlib.axes.Axes
        The axes of the plot.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import MahalanobisDetector
    >>> from fastgd.plot import DistanceQuantileDisplay
    >>> X = np.random.default_rng(0).normal(size=(500, 3))
    >>> display = DistanceQuantileDisplay.from_estimator(MahalanobisDetector().fit(X), X, training=True)
    >>> display.observed.shape
    (500,)
    """

    def __init__(
        self, expected: Array, observed: Array, threshold: float, outlier_count: int, sample_count: int
    ) -> None:
        self.expected = expected
        self.observed = observed
        self.threshold = threshold
        self.outlier_count = outlier_count
        self.sample_count = sample_count

    @classmethod
    def from_estimator(cls, detector: MahalanobisDetector, X: Data, *, training: bool = False, ax: Any = None) -> Self:
        """Compute the distances of `X` with a fitted detector, and draw them against their expected quantiles.

        Parameters
        ----------
        detector : MahalanobisDetector
            The fitted detector.
        X : array-like of shape (n_samples, n_features)
            The samples. Masked ones are ignored.
        training : bool, default=False
            Whether `X` is the detector's training data. Its distances are then converted to held-out distances.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : DistanceQuantileDisplay
            The display, already drawn.
        """
        if not isinstance(detector, MahalanobisDetector):
            raise TypeError(f"detector must be a MahalanobisDetector, not {type(detector).__name__}.")
        distances = to_host(detector.mahalanobis(X))
        if training:
            distances = detector._convert_to_held_out_distances(distances, X)
        distances = np.asanyarray(distances.compute() if is_dask(distances) else distances)
        distances = np.sort(np.ma.masked_invalid(distances).compressed().astype(np.float64))[::-1]
        if not (n := len(distances)):
            raise ValueError("X must have at least one unmasked row, but every row is masked.")
        detection = detector._detector_state.detector
        null_distribution = detection.training_distribution if training else detection.distribution
        threshold = detection.training_threshold if training else detection.threshold
        # For large n, the upper tail is drawn in full, and the rest is subsampled evenly.
        tail_ranks = np.arange(min(n, MAX_POINT_COUNT // 5))
        ranks = np.union1d(tail_ranks, np.linspace(0, n - 1, MAX_POINT_COUNT).astype(np.int64))
        expected = null_distribution.compute_upper_quantiles((ranks + 0.5) / n)
        outlier_count = int(np.count_nonzero(distances > threshold))
        return cls(expected, distances[ranks], threshold, outlier_count, n).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the square roots of `observed` against those of `expected`, and the threshold, on `ax`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : DistanceQuantileDisplay
            This display.
        """
        ax = style.get_or_create_axes(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        x = np.sqrt(self.expected)
        y = np.sqrt(self.observed)
        threshold = self.threshold**0.5
        ax.plot(x[[0, -1]], x[[0, -1]], color="0.3", linewidth=1, label="Gaussian")
        ax.axhline(threshold, color="0.3", linewidth=1, linestyle="--", label="threshold")
        outlier_mask = self.observed > self.threshold
        for mask, color, label in (
            (~outlier_mask, "tab:blue", f"{self.sample_count - self.outlier_count:,} inliers"),
            (outlier_mask, "tab:red", f"{self.outlier_count:,} outliers"),
        ):
            ax.scatter(x[mask], y[mask], s=12, color=color, linewidths=0, label=label)
        yscale = "log" if y[0] > 10 * threshold else "linear"
        ax.set(xlabel="expected distance", ylabel="observed distance", yscale=yscale)
        ax.legend(loc="upper left", fontsize="small")
        return self
