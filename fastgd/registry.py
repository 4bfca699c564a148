"""The table of estimators from which the exports, saving, ONNX export and the shared tests are derived.

Modules are named by string and imported on first use, so that `fastgd.mahalanobis` does not import scikit-learn.
"""

import enum
import importlib
from typing import NamedTuple


class StateKind(enum.Enum):
    """The representation of a fitted estimator. Estimators of one kind share their serializer and ONNX exporter."""

    GAUSSIAN = enum.auto()  # class statistics, and the Gaussian or pairwise model built from them
    DETECTOR = enum.auto()  # one Gaussian and an outlier threshold
    MIXTURE = enum.auto()  # a Gaussian mixture for each class
    DENSITY = enum.auto()  # one Gaussian mixture for unlabeled rows
    REJECTION = enum.auto()  # a fitted classifier and a rejection threshold
    POSITIONS = enum.auto()  # one model for each position of an array
    SELECTION = enum.auto()  # a subset of the features
    ENSEMBLE = enum.auto()  # a table encoding, and weighted classifiers on bases of it


class EstimatorEntry(NamedTuple):
    module: str
    state_kind: StateKind


ESTIMATORS = {
    "AutoDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.auto", StateKind.ENSEMBLE),
    "FisherDiscriminant": EstimatorEntry("fastgd.estimators.fisher", StateKind.GAUSSIAN),
    "GaussianMixture": EstimatorEntry("fastgd.estimators.gaussian_mixture", StateKind.DENSITY),
    "LinearDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.linear", StateKind.GAUSSIAN),
    "MahalanobisClassifier": EstimatorEntry("fastgd.estimators.distance", StateKind.GAUSSIAN),
    "MahalanobisDetector": EstimatorEntry("fastgd.estimators.detector", StateKind.DETECTOR),
    "MixtureDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.mixture", StateKind.MIXTURE),
    "ModifiedQuadraticDiscriminant": EstimatorEntry("fastgd.estimators.modified_quadratic", StateKind.GAUSSIAN),
    "PerPosition": EstimatorEntry("fastgd.estimators.positions", StateKind.POSITIONS),
    "QuadraticDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.quadratic", StateKind.GAUSSIAN),
    "RegularizedDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.regularized", StateKind.GAUSSIAN),
    "RegularizedDiscriminantAnalysisCV": EstimatorEntry("fastgd.estimators.regularized_cv", StateKind.GAUSSIAN),
    "RejectingClassifier": EstimatorEntry("fastgd.estimators.rejection", StateKind.REJECTION),
    "SemiSupervisedDiscriminantAnalysis": EstimatorEntry("fastgd.estimators.semi_supervised", StateKind.GAUSSIAN),
    "StepwiseSelector": EstimatorEntry("fastgd.estimators.stepwise", StateKind.SELECTION),
}


def import_estimator(name: str) -> type:
    """Return the estimator class that is registered as `name`. Raise KeyError if there is none."""
    estimator_class: type = getattr(importlib.import_module(ESTIMATORS[name].module), name)
    return estimator_class


def get_state_kind(model: object) -> StateKind | None:
    """Return the state kind of `model`, or None if its class is not registered. Subclasses are not registered."""
    name = type(model).__name__
    if name not in ESTIMATORS or type(model) is not import_estimator(name):
        return None
    return ESTIMATORS[name].state_kind
