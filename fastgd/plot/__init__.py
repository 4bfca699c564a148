"""Matplotlib figures that follow scikit-learn's display API. They need the `plot` extra.

A `from_*` class method computes and draws each display. The display stores its data, so that `plot` can redraw it.
"""

import importlib.util

if not importlib.util.find_spec("matplotlib"):
    raise ImportError("fastgd.plot requires matplotlib. Install fastgd's `plot` extra.")

from fastgd.plot.decoding import DecodingDisplay
from fastgd.plot.histograms import FeatureHistogramDisplay
from fastgd.plot.projection import ProjectionDisplay
from fastgd.plot.quantiles import DistanceQuantileDisplay
from fastgd.plot.regions import DecisionRegionDisplay
from fastgd.plot.search import SearchDisplay

__all__ = [
    "DecisionRegionDisplay",
    "DecodingDisplay",
    "DistanceQuantileDisplay",
    "FeatureHistogramDisplay",
    "ProjectionDisplay",
    "SearchDisplay",
]
