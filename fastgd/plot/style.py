"""Drawing functions that the displays share. Feature names and class labels are never parsed as math text."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import patheffects
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.patches import Ellipse

from fastgd.arrays import Array
from fastgd.plot.data import CoverageEllipse, DecisionRegions, Histogram, Points

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
OUTSIDE_LEGEND: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
MAX_OVERLAID_CLASSES = 6  # more cannot be distinguished by color alone
MAX_LABELED_CLASSES = 60  # more labels would overlap
_PALETTE_SIZE = 30
_MAX_SIDE_LABEL_LENGTH = 18  # characters; a longer label beside an arrow's tip would extend beyond the axes
_MARKERS = "o^sPvDX*<p>"  # 11 is coprime with the palette size, so that marker and color seldom repeat together
_HATCHES = ("", "///", "...", "\\\\\\", "xx", "||")
_TEXT_OUTLINE = [patheffects.withStroke(linewidth=3, foreground="white")]


def get_or_create_axes(ax: Any) -> Any:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def build_class_colors(class_count: int) -> Array:
    """Return RGBA colors with shape (`class_count`, 4): a qualitative palette up to 30, then golden-angle hues."""
    colormaps = mpl.colormaps
    if class_count > _PALETTE_SIZE:
        return np.asarray(colormaps["turbo"](0.05 + 0.9 * (np.arange(class_count) * 0.618 % 1)))
    dark_colors = colormaps["tab20b"]([0, 4, 8, 12, 16, 2, 6, 10, 14, 18])
    light_colors = colormaps["tab20"](range(1, 20, 2))
    return np.concatenate([colormaps["tab10"](range(10)), dark_colors, light_colors])[:class_count]


def add_legend(ax: Any, handles: Sequence[Any], classes: Array, **legend_options: Any) -> None:
    """Add a legend to `ax` that labels `handles` with `classes`."""
    # Matplotlib hides labels that start with an underscore, so the text is set afterward.
    legend = ax.legend(handles, ["class"] * len(classes), fontsize="small", handlelength=1.5, **legend_options)
    for text, label in zip(legend.get_texts(), classes, strict=True):
        text.set(text=str(label), **LITERAL_TEXT)


def draw_points(ax: Any, points: Points, classes: Array, **options: Any) -> Any:
    """Draw `points` on `ax` with a legend of `classes`, and return the `PathCollection`.

    Above `MAX_OVERLAID_CLASSES` and up to `MAX_LABELED_CLASSES` classes, each is also labeled at its median.
    """
    class_count = len(classes)
    colors = build_class_colors(class_count)
    defaults = {"s": 8, "alpha": 0.55} if len(points.codes) > 1000 else {"s": 22, "alpha": 0.8}
    scatter = ax.scatter(*points.xy.T, c=colors[points.codes], **(defaults | {"linewidths": 0} | options))
    if "marker" not in options:
        _set_markers(scatter, points.codes)
    if class_count <= _PALETTE_SIZE:
        markers = [options.get("marker", _MARKERS[k % len(_MARKERS)]) for k in range(class_count)]
        handles = [
            Line2D([], [], color=color, marker=marker, markeredgewidth=0.3, linestyle="")
            for color, marker in zip(colors, markers, strict=True)
        ]
        if class_count <= MAX_OVERLAID_CLASSES:
            add_legend(ax, handles, classes, loc="best")
        else:
            add_legend(ax, handles, classes, ncols=2, columnspacing=0.8, **OUTSIDE_LEGEND)
    if MAX_OVERLAID_CLASSES < class_count <= MAX_LABELED_CLASSES:
        text_style = {"weight": "bold", "path_effects": _TEXT_OUTLINE, "clip_on": True, "zorder": 4, **LITERAL_TEXT}
        for k in np.unique(points.codes):
            x, y = np.median(points.xy[points.codes == k], axis=0)
            ax.text(x, y, str(classes[k]), ha="center", va="center", color=colors[k, :3] * 0.7, **text_style)
    return scatter


def draw_centroids(ax: Any, centroids: Array) -> Any:
    """Draw `centroids` as outlined markers for shape (K, 2), or as lines for (K, 1). NaN rows are skipped."""
    codes = np.isfinite(centroids[:, 0]).nonzero()[0]
    colors = build_class_colors(len(centroids))[codes]
    if centroids.shape[1] == 1:
        line_style = {"linestyles": "dashed", "linewidths": 1, "transform": ax.get_xaxis_transform()}
        return ax.vlines(centroids[codes, 0], 0, 1, colors=colors[:, :3] * 0.7, **line_style)
    size = 90 if len(centroids) <= MAX_OVERLAID_CLASSES else 25
    scatter = ax.scatter(*centroids[codes].T, size, colors, edgecolors="black", linewidths=size**0.5 / 7, zorder=3)
    _set_markers(scatter, codes)
    return scatter


def draw_ellipses(ax: Any, ellipses: dict[int, CoverageEllipse], class_count: int) -> list[Any]:
    """Draw `ellipses`, which are keyed by class index, and return their patches."""
    colors = build_class_colors(class_count)
    linewidth = 1.5 if class_count <= MAX_OVERLAID_CLASSES else 0.7
    return [
        ax.add_patch(Ellipse(center, width, height, angle=angle, color=colors[k], fill=False, linewidth=linewidth))
        for k, (center, width, height, angle) in ellipses.items()
    ]


def draw_regions(ax: Any, regions: DecisionRegions, class_count: int) -> Any:
    """Draw `regions` as an image with gray boundaries, set the axis limits to their extent, and return the image."""
    codes, extent = regions
    surface = ax.imshow(build_class_colors(class_count)[codes], extent=extent, origin="lower", aspect="auto", alpha=0.2)
    if class_count <= _PALETTE_SIZE:
        for k in np.unique(codes)[1:]:
            ax.contour(codes == k, [0.5], extent=extent, origin="lower", colors="0.35", linewidths=0.6, zorder=0.5)
    ax.set(xlim=extent[:2], ylim=extent[2:])
    return surface


def draw_arrows(ax: Any, loadings: dict[str, Array]) -> list[Any]:
    """Draw labeled arrows from the origin for `loadings`, with a common scale that spans 75% of the axis limits."""
    tips = np.array(list(loadings.values())).reshape(-1, 2)
    lower, upper = np.transpose([ax.get_xlim(), ax.get_ylim()])
    max_lengths = np.maximum(np.where(tips > 0, upper, -lower), 0.1 * (upper - lower))
    tips = tips * 0.75 / (np.abs(tips) / max_lengths).max(initial=1e-300)
    label_positions = _separate_labels((tips - lower) / (upper - lower))
    arrow_style = {"arrowstyle": "<|-", "color": "0.15", "shrinkA": 0, "shrinkB": 0, "linewidth": 1}
    text_style = {"fontsize": "small", "path_effects": _TEXT_OUTLINE, "transform": ax.transAxes, **LITERAL_TEXT}
    arrows = []
    for name, tip, position in zip(loadings, tips, label_positions, strict=True):
        arrows.append(ax.annotate("", (0, 0), tip, arrowprops=arrow_style, annotation_clip=False, zorder=5))
        if len(name) > _MAX_SIDE_LABEL_LENGTH:
            ax.text(*position, name, ha="center", va="bottom", zorder=6, **text_style)
        else:
            ax.text(*position, name, ha="left" if tip[0] > 0 else "right", va="center", zorder=6, **text_style)
    return arrows


def draw_histogram(ax: Any, histogram: Histogram, classes: Array, xlabel: str) -> list[Any]:
    """Draw `histogram` overlaid for up to 6 classes, as a ridgeline plot for up to 60, and else as a heat map."""
    edges, densities = histogram
    colors = build_class_colors(len(classes))
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    if len(classes) <= MAX_OVERLAID_CLASSES:
        ax.set_ylabel("density")
        return [
            ax.stairs(density, edges, fill=True, facecolor=(*color[:3], 0.3), edgecolor=color, linewidth=1, hatch=hatch)
            for density, color, hatch in zip(densities, colors, _HATCHES, strict=False)
        ]
    baselines = -np.arange(len(classes))
    heights = densities / np.maximum(densities.max(axis=1, keepdims=True), 1e-300)
    stride = 1 if len(classes) <= MAX_LABELED_CLASSES else len(classes) // 20
    ax.set_yticks(baselines[::stride] + 0.4, list(map(str, classes[::stride])), fontsize="small", **LITERAL_TEXT)
    if len(classes) > MAX_LABELED_CLASSES:  # ridges would be thinner than a line, and take seconds to draw
        extent = (edges[0], edges[-1], baselines[-1], 1)
        return [ax.imshow(heights, extent=extent, aspect="auto", cmap="Greys", vmin=0, interpolation="nearest")]
    return [
        ax.stairs(baseline + 0.95 * height, edges, baseline=baseline, fill=True, color=color)
        for baseline, height, color in zip(baselines, heights, colors, strict=True)
    ]


def _set_markers(scatter: Any, codes: Array) -> None:
    """Set each point's marker from `codes`. A single collection preserves the shuffled drawing order."""
    paths = [marker.get_path().transformed(marker.get_transform()) for marker in map(MarkerStyle, _MARKERS)]
    scatter.set_paths([paths[k] for k in codes % len(paths)])


def _separate_labels(positions: Array) -> Array:
    """Return `positions` (m, 2), in axes coordinates, with each moved down until it overlaps no label above it."""
    positions = positions.copy()
    order = np.argsort(-positions[:, 1])
    for rank, j in enumerate(order):
        higher_positions = positions[order[:rank]]
        overlap_mask = np.abs(higher_positions[:, 0] - positions[j, 0]) < 0.2
        positions[j, 1] = np.min(higher_positions[overlap_mask, 1] - 0.04, initial=positions[j, 1])
    return positions
