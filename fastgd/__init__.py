"""Fast Gaussian discriminant analysis: QDA, LDA, Fisher's discriminant and Mahalanobis distances."""

import importlib
from typing import TYPE_CHECKING, Any

from fastgd.registry import ESTIMATORS

# For type checkers and editors, which cannot evaluate `__getattr__`. A test checks this block against `__all__`.
if TYPE_CHECKING:
    from fastgd import plot as plot
    from fastgd.backends.precompilation import precompile as precompile
    from fastgd.estimators.auto import AutoDiscriminantAnalysis as AutoDiscriminantAnalysis
    from fastgd.estimators.decoding import Decoding as Decoding
    from fastgd.estimators.decoding import decode as decode
    from fastgd.estimators.detector import MahalanobisDetector as MahalanobisDetector
    from fastgd.estimators.distance import MahalanobisClassifier as MahalanobisClassifier
    from fastgd.estimators.fisher import FisherDiscriminant as FisherDiscriminant
    from fastgd.estimators.gaussian_mixture import GaussianMixture as GaussianMixture
    from fastgd.estimators.leave_one_out import leave_one_out as leave_one_out
    from fastgd.estimators.linear import LinearDiscriminantAnalysis as LinearDiscriminantAnalysis
    from fastgd.estimators.mixture import MixtureDiscriminantAnalysis as MixtureDiscriminantAnalysis
    from fastgd.estimators.modified_quadratic import ModifiedQuadraticDiscriminant as ModifiedQuadraticDiscriminant
    from fastgd.estimators.positions import PerPosition as PerPosition
    from fastgd.estimators.priors import estimate_priors as estimate_priors
    from fastgd.estimators.quadratic import QuadraticDiscriminantAnalysis as QuadraticDiscriminantAnalysis
    from fastgd.estimators.regularized import RegularizedDiscriminantAnalysis as RegularizedDiscriminantAnalysis
    from fastgd.estimators.regularized_cv import RegularizedDiscriminantAnalysisCV as RegularizedDiscriminantAnalysisCV
    from fastgd.estimators.rejection import RejectingClassifier as RejectingClassifier
    from fastgd.estimators.semi_supervised import (
        SemiSupervisedDiscriminantAnalysis as SemiSupervisedDiscriminantAnalysis,
    )
    from fastgd.estimators.state import RepairWarning as RepairWarning
    from fastgd.estimators.stepwise import StepwiseSelector as StepwiseSelector
    from fastgd.export.conversion import to_onnx as to_onnx
    from fastgd.fitting.moments.class_statistics import ClassStatistics as ClassStatistics
    from fastgd.io.archive import load as load
    from fastgd.io.archive import save as save
    from fastgd.io.pytorch import to_torch as to_torch
    from fastgd.models.gaussian.known_parameters import mahalanobis as mahalanobis
    from fastgd.reports.distances import separability as separability
    from fastgd.reports.document import report as report

__version__ = "0.3.0"

# Names are imported on first use, so that `mahalanobis` does not import scikit-learn.
_EXPORT_MODULES = {name: entry.module for name, entry in ESTIMATORS.items()} | {
    "ClassStatistics": "fastgd.fitting.moments.class_statistics",
    "Decoding": "fastgd.estimators.decoding",
    "RepairWarning": "fastgd.estimators.state",
    "decode": "fastgd.estimators.decoding",
    "estimate_priors": "fastgd.estimators.priors",
    "leave_one_out": "fastgd.estimators.leave_one_out",
    "load": "fastgd.io.archive",
    "mahalanobis": "fastgd.models.gaussian.known_parameters",
    "precompile": "fastgd.backends.precompilation",
    "report": "fastgd.reports.document",
    "save": "fastgd.io.archive",
    "separability": "fastgd.reports.distances",
    "to_onnx": "fastgd.export.conversion",
    "to_torch": "fastgd.io.pytorch",
}
__all__ = sorted(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("fastgd.plot")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fastgd' has no attribute {name!r}")
    value = getattr(importlib.import_module(_EXPORT_MODULES[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
