"""The cross-validation scores of `decode`."""

from typing import Any, Self

import numpy as np

from fastgd.arrays import Array, Data
from fastgd.estimators.decoding import Decoding
from fastgd.plot import style


class DecodingDisplay:
    """Decoding scores over time with the chance band and the significant intervals, or the generalization matrix.

    The band contains the central 1 - `alpha` of each position's permutation scores. Significance is based on the
    corrected p-values. Create the display with `from_decoding`.

    Parameters
    ----------
    decoding : Decoding
        The result of `decode`.
    times : ndarray of shape (n_positions,)
        The time of each position.
    alpha : float
        The significance level.

    Attributes
    ----------
    line_ : matplotlib.lines.Line2D
        The mean scores. Only without `generalize`.
    band_ : matplotlib.collections.PolyCollection or None
        The chance band, or None without permutations. Only without `generalize`.
    stretches_ : list of matplotlib.patches.Rectangle
        The significant intervals. Only without `generalize`.
    image_ : matplotlib.collections.QuadMesh
        The generalization matrix. Only with `generalize`.
    ax_ : matplotlib.axes.Axes
        The axes of the plot.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> import numpy as np
    >>> from fastgd import LinearDiscriminantAnalysis, decode
    >>> from fastgd.plot import DecodingDisplay
    >>> X = np.random.default_rng(0).normal(size=(60, 4, 10))
    >>> y = np.arange(60) % 2
    >>> X[y == 1, :, 4:7] += 2
    >>> result = decode(LinearDiscriminantAnalysis(), X, y, n_permutations=99, random_state=0)
    >>> len(DecodingDisplay.from_decoding(result).stretches_)
    1
    """

    def __init__(self, decoding: Decoding, times: Array, alpha: float) -> None:
        self.decoding = decoding
        self.times = times
        self.alpha = alpha

    @classmethod
    def from_decoding(cls, decoding: Decoding, times: Data = None, *, alpha: float = 0.05, ax: Any = None) -> Self:
        """Draw the result of `decode` for an array with one position axis.

        Parameters
        ----------
        decoding : Decoding
            The result of `decode`.
        times : array-like of shape (n_positions,), default=None
            The strictly increasing time of each position. By default, its index.
        alpha : float, default=0.05
            The significance level.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : DecodingDisplay
            The display, already drawn.
        """
        shape = decoding.scores.shape[1:]
        if len(shape) != 1 + decoding.generalized:
            raise ValueError(f"decoding must have one position axis, but each fold's scores have shape {shape}.")
        times = np.arange(shape[0], dtype=float) if times is None else np.asarray(times, float)
        if times.shape != shape[:1] or not (np.diff(times) > 0).all():
            raise ValueError(f"times must be {shape[0]} strictly increasing numbers, one per position. Got {times}.")
        return cls(decoding, times, alpha).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the mean of `decoding.scores` against `times` on `ax`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : DecodingDisplay
            This display.
        """
        self.ax_ = style.get_or_create_axes(ax)
        self.figure_ = self.ax_.figure
        scores = self.decoding.scores.mean(axis=0)
        p_values = self.decoding.corrected_p_values
        significant_mask = np.zeros(scores.shape, bool) if p_values is None else p_values <= self.alpha
        score_name = self.decoding.scoring.replace("roc_auc", "ROC AUC").replace("_", " ")
        draw_scores = self._draw_matrix if self.decoding.generalized else self._draw_time_course
        draw_scores(scores, significant_mask, score_name)
        return self

    def _draw_time_course(self, scores: Array, significant_mask: Array, score_name: str) -> None:
        ax = self.ax_
        null_scores = self.decoding.permutation_scores
        edges = self._compute_time_edges()
        label = "pooled folds" if self.decoding.pooled else "mean of the folds"
        (self.line_,) = ax.plot(self.times, scores, color="C0", label=label)
        label = "" if len(null_scores) else "chance"
        ax.axhline(self.decoding.chance, color="0.4", linestyle=":", linewidth=1, label=label)
        self.band_ = None
        if len(null_scores):
            lower, upper = np.quantile(null_scores, [self.alpha / 2, 1 - self.alpha / 2], axis=0)
            label = f"chance, {100 * (1 - self.alpha):g}% band"
            self.band_ = ax.fill_between(self.times, lower, upper, color="0.5", alpha=0.3, linewidth=0, label=label)
        intervals = edges[np.diff(significant_mask, prepend=False, append=False)].reshape(-1, 2)
        self.stretches_ = [ax.axvspan(start, end, color="C1", alpha=0.2, lw=0, zorder=0) for start, end in intervals]
        if self.stretches_:
            self.stretches_[0].set_label(f"corrected p ≤ {self.alpha:g}")
        ax.set(xlabel="time", ylabel=score_name, xlim=edges[[0, -1]])
        ax.legend(fontsize="small")

    def _draw_matrix(self, scores: Array, significant_mask: Array, score_name: str) -> None:
        ax = self.ax_
        chance = self.decoding.chance
        edges = self._compute_time_edges()
        radius = max(float(np.abs(scores - chance).max()), 0.01)
        self.image_ = ax.pcolormesh(edges, edges, scores, cmap="RdBu_r", vmin=chance - radius, vmax=chance + radius)
        self.figure_.colorbar(self.image_, ax=ax, label=score_name)
        if significant_mask.any():
            padded_times = np.r_[2 * edges[0] - self.times[0], self.times, 2 * edges[-1] - self.times[-1]]
            ax.contour(padded_times, padded_times, np.pad(significant_mask, 1), [0.5], colors="black", linewidths=0.8)
        ax.set(xlabel="testing time", ylabel="training time", xlim=edges[[0, -1]], ylim=edges[[0, -1]], aspect="equal")

    def _compute_time_edges(self) -> Array:
        """Return the edges of the interval around each of `times`, with shape (n_positions + 1,)."""
        steps = np.diff(self.times) if len(self.times) > 1 else np.ones(1)
        return np.r_[self.times[0] - steps[0] / 2, self.times + np.r_[np.diff(self.times), steps[-1]] / 2]
