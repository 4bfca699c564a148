"""The estimator registry, and the exports that are derived from it."""

import ast
import inspect

from sklearn.base import BaseEstimator

import fastgd
from fastgd.registry import ESTIMATORS, StateKind, get_state_kind


def test_type_checking_imports_match_runtime_exports():
    tree = ast.parse(inspect.getsource(fastgd))
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    actual = {alias.asname: node.module for node in block.body for alias in node.names}
    expected = {name: getattr(fastgd, name).__module__ for name in fastgd.__all__}
    assert actual == expected | {"plot": "fastgd"}


def test_registry_lists_every_exported_estimator():
    exports = [getattr(fastgd, name) for name in fastgd.__all__]
    estimator_classes = [cls for cls in exports if inspect.isclass(cls) and issubclass(cls, BaseEstimator)]
    assert {cls.__name__ for cls in estimator_classes} == set(ESTIMATORS)


def test_get_state_kind_returns_none_for_unregistered_classes():
    class QuadraticDiscriminantAnalysis(fastgd.QuadraticDiscriminantAnalysis):
        pass

    assert get_state_kind(fastgd.QuadraticDiscriminantAnalysis()) is StateKind.GAUSSIAN
    assert get_state_kind(QuadraticDiscriminantAnalysis()) is None
    assert get_state_kind(object()) is None
