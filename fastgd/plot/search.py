"""The validation scores of a hyperparameter search."""

from typing import Any, Self

import matplotlib as mpl
import numpy as np

from fastgd.plot import style


class SearchDisplay:
    """The mean validation score against shrinkage, with one line per pooling and target, and the selection marked.

    Create the display with `from_estimator`.

    Parameters
    ----------
    results : dict of str to ndarray
        The `cv_results_` of a `RegularizedDiscriminantAnalysisCV`.
    score_name : str
        The name of the score in the axis label.

    Attributes
    ----------
    lines_ : list of matplotlib.lines.Line2D
        The line of each pooling and target that was evaluated.
    ax_ : matplotlib.axes.Axes
        The axes of the plot.
    figure_ : matplotlib.figure.Figure
        The figure that contains the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastgd import RegularizedDiscriminantAnalysisCV
    >>> from fastgd.plot import SearchDisplay
    >>> search = RegularizedDiscriminantAnalysisCV().fit(*load_iris(return_X_y=True))
    >>> SearchDisplay.from_estimator(search).ax_.get_xlabel()
    'shrinkage'
    """

    def __init__(self, results: dict[str, Any], score_name: str) -> None:
        self.results = results
        self.score_name = score_name

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the validation scores in ``estimator.cv_results_``.

        Parameters
        ----------
        estimator : RegularizedDiscriminantAnalysisCV
            The fitted search.
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : SearchDisplay
            The display, already drawn.
        """
        return cls(estimator.cv_results_, estimator.scoring.replace("neg_log_loss", "negative log loss")).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the mean validation score of each candidate in `results` against its shrinkage on `ax`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        display : SearchDisplay
            This display.
        """
        ax = style.get_or_create_axes(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        self.lines_ = []
        poolings, targets, shrinkages = (self.results[f"param_{name}"] for name in ("pooling", "target", "shrinkage"))
        scores = self.results["mean_test_score"]
        unique_poolings = np.unique(poolings)
        colors = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(unique_poolings)))
        for target in np.unique(targets):
            line_format = ".-" if target == "identity" else ".--"
            for pooling, color in zip(unique_poolings, colors, strict=True):
                if not (indices := np.flatnonzero((poolings == pooling) & (targets == target))).size:
                    continue
                indices = indices[shrinkages[indices].argsort()]
                label = f"pooling {pooling:g}, {target}"
                self.lines_ += ax.plot(shrinkages[indices], scores[indices], line_format, c=color, ms=3, label=label)
        best = self.results["rank_test_score"].argmin()
        ax.plot(shrinkages[best], scores[best], "*", color="crimson", markersize=13, label="selected", clip_on=False)
        ax.set_xscale("symlog", linthresh=shrinkages[shrinkages > 0].min(initial=1), linscale=0.5)
        ax.set(xlabel="shrinkage", ylabel=f"cross-validated {self.score_name}", xlim=(0, 1.1))
        ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        return self
