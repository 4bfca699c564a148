"""The cases of `benchmarks.methods`: the registered estimators' public methods, and the kinds of input for each.

Methods are found by introspection, and their arguments are built from the parameter names. So a new estimator needs no
entry here, and a new method needs one only if it has a new required parameter.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse
from sklearn.base import is_outlier_detector

import fastgd
from benchmarks.suites.problems import convert_to_layout, generate_gaussian_problem
from fastgd.registry import ESTIMATORS, StateKind, import_estimator

PLAIN = "float64"
_POSITION_COUNT = 8
_SPARSE_DENSITY = 0.05

# Patterns of method names, and why they are not timed.
EXCLUDED_METHODS = {
    r"[gs]et_params|set_output|set_\w+_request|get_metadata_routing": "scikit-learn's configuration, with no data",
    "get_feature_names_out|get_support": "returns names or a mask of the features, with no data",
    "inverse_transform": "inherited unchanged from scikit-learn's SelectorMixin",
}


class Problem(NamedTuple):
    """Rows of integers from 0 to 255, which every dtype represents exactly, and labels from 0 to K - 1."""

    X: np.ndarray
    y: np.ndarray

    def __str__(self) -> str:
        return f"{' x '.join(f'{size:,}' for size in self.X.shape)}, K = {self.class_count}"

    @property
    def class_count(self) -> int:
        return int(self.y.max()) + 1


def _mask_rows(X: np.ndarray) -> np.ma.MaskedArray:
    mask = np.zeros(X.shape, bool)
    mask[::20] = True
    return np.ma.MaskedArray(X, mask)


def _sparsify_rows(X: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < _SPARSE_DENSITY))


def _name_labels(y: np.ndarray) -> np.ndarray:
    return np.array([f"class {k}" for k in range(y.max() + 1)])[y]


ROW_KINDS: dict[str, Callable[[np.ndarray], Any]] = {
    PLAIN: lambda X: X,
    **{dtype: functools.partial(np.asarray, dtype=dtype) for dtype in ("float32", "float16", "int16", "uint8")},
    "column-major": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    **{name: functools.partial(convert_to_layout, layout=name) for name in ("pandas", "pandas columns", "polars")},
    "masked": _mask_rows,
    "sparse": _sparsify_rows,
}
MATRIX_KINDS = ("pandas", "pandas columns", "polars", "sparse")  # these have no axis for positions
LABEL_KINDS: dict[str, Callable[[np.ndarray], Any]] = {
    "float labels": lambda y: y.astype(float),
    "string labels": _name_labels,
    "object labels": lambda y: _name_labels(y).astype(object),
    "list labels": lambda y: _name_labels(y).tolist(),
    "pandas labels": lambda y: pd.Series(_name_labels(y)),
    "categorical labels": lambda y: pd.Series(_name_labels(y), dtype="category"),
    "polars labels": lambda y: pl.Series(_name_labels(y)),
    "arrow labels": lambda y: pa.array(_name_labels(y)),
}
WEIGHTED = "weights"


def _build_covariances(problem: Problem, model: Any) -> np.ndarray:
    covariance = np.cov(problem.X.T)
    return covariance if model._model.is_shared else np.stack([covariance] * problem.class_count)


# The values of the parameters other than X, y and sample_weight.
ARGUMENT_BUILDERS: dict[str, Callable[[Problem, Any], Any]] = {
    "k": lambda problem, model: 2,
    "n_samples": lambda problem, model: len(problem.X),
    "priors": lambda problem, model: np.full(problem.class_count, 1 / problem.class_count),
    "classes": lambda problem, model: model.classes_[:2],
    "statistics": lambda problem, model: fastgd.ClassStatistics(
        problem.X, problem.y * (not is_outlier_detector(model))
    ),
    "means": lambda problem, model: model.means_,
    "covariances": _build_covariances,
}


def draw_problem(estimator_name: str, size: str, seed: int) -> Problem:
    """Return a problem of `size` "small" or "large". Its feature and class counts depend only on `size` and `seed`."""
    is_large = size == "large"
    rng = np.random.default_rng([seed, is_large])
    d = int(rng.integers(12, 40) if is_large else rng.integers(3, 9))
    class_count = int(rng.integers(4, 13) if is_large else rng.integers(2, 5))
    n = int(rng.uniform(0.8, 1.2) * (1_000_000 / d if is_large else 200))
    position_count = _POSITION_COUNT if ESTIMATORS[estimator_name].state_kind is StateKind.POSITIONS else 1
    if is_large:
        n //= position_count
    X, y, _ = generate_gaussian_problem(d * position_count, class_count, 1, n, separation=4, seed=seed)
    X = convert_to_layout(X, "uint8").astype(float)
    return Problem(X.reshape(n, d, position_count) if position_count > 1 else X, y)


def create_estimators(name: str, class_count: int) -> list[Any]:
    """Return instances of the estimator `name` with its defaults. A mixture has `class_count` components.

    A meta-estimator wraps QDA. It also wraps the detector if that gives it other methods.
    """
    estimator_class = import_estimator(name)
    parameters = inspect.signature(estimator_class).parameters
    if "covariance_type" in parameters:
        return [estimator_class(class_count, random_state=0)]
    if "estimator" not in parameters or parameters["estimator"].default is not inspect.Parameter.empty:
        return [estimator_class()]
    classifier = estimator_class(fastgd.QuadraticDiscriminantAnalysis())
    detector = estimator_class(fastgd.MahalanobisDetector())
    adds_methods = any(hasattr(detector, method) > hasattr(classifier, method) for method in list_public_methods(name))
    return [classifier, detector] if adds_methods else [classifier]


def list_public_methods(estimator_name: str) -> list[str]:
    """Return the names of all public methods of the class `estimator_name`."""
    estimator_class = import_estimator(estimator_name)
    names = (name for name in dir(estimator_class) if not name.startswith("_"))
    return [name for name in names if callable(getattr(estimator_class, name, None))]


def get_exclusion_reason(method: str) -> str | None:
    """Return why `method` is not timed, or None if it is."""
    return next((reason for pattern, reason in EXCLUDED_METHODS.items() if re.fullmatch(pattern, method)), None)


def list_input_kinds(model: Any, method: str, problem: Problem) -> list[str]:
    """Return the kinds of input that apply to the parameters of `method`, starting with `PLAIN`."""
    parameters = inspect.signature(getattr(type(model), method)).parameters
    if "X" not in parameters:
        return [PLAIN]
    kinds = [kind for kind in ROW_KINDS if problem.X.ndim == 2 or kind not in MATRIX_KINDS]
    if "y" in parameters and hasattr(model, "classes_"):
        kinds += LABEL_KINDS
    return [*kinds, WEIGHTED] if "sample_weight" in parameters else kinds


def convert_problem(problem: Problem, kind: str) -> dict[str, Any]:
    """Return the arguments X, y and sample_weight of `problem` for the input `kind`."""
    return {
        "X": ROW_KINDS.get(kind, np.asarray)(problem.X),
        "y": LABEL_KINDS.get(kind, np.asarray)(problem.y),
        "sample_weight": 1 + np.arange(len(problem.y)) % 3 / 4 if kind == WEIGHTED else None,
    }


def is_training_method(method: str) -> bool:
    """Return whether `method` changes the estimator."""
    return "fit" in method.split("_") or method.startswith("remove_")


def bind_method(model: Any, method: str, problem: Problem, data: dict[str, Any]) -> Callable[[], object]:
    """Return the call of `method` on the fitted `model`, with the `data` from `convert_problem`.

    Raise KeyError if a required parameter has no entry in `ARGUMENT_BUILDERS`.
    """
    arguments = {}
    for name, parameter in inspect.signature(getattr(model, method)).parameters.items():
        if name in data:
            arguments[name] = data[name]
        elif name == "n_samples" or (parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD):
            arguments[name] = ARGUMENT_BUILDERS[name](problem, model)
    if not is_training_method(method):
        return functools.partial(getattr(model, method), **arguments)
    if method.startswith("remove_"):  # a second copy of the rows, so that some remain
        model = copy.copy(model).partial_fit(**arguments)
    return lambda: getattr(copy.copy(model), method)(**arguments)
