"""Access to the estimators that are nested in pipelines and hyperparameter searches."""

from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from fastgd.arrays import Data


def find_fit_keywords(estimator: Any, name: str) -> list[str]:
    """Return the keywords of `estimator.fit` that route the parameter `name` to every nested estimator accepting it."""
    if get_config()["enable_metadata_routing"]:
        routing = get_routing_for_object(estimator)
        if isinstance(routing, MetadataRouter):
            return list(routing.consumes("fit", [name]))
    if isinstance(estimator, Pipeline):
        steps = [(prefix, step) for prefix, step in estimator.steps if hasattr(step, "fit")]
        return [f"{prefix}__{keyword}" for prefix, step in steps for keyword in find_fit_keywords(step, name)]
    if _is_search(estimator):  # a search consumes `groups` in its splitter, and forwards the other parameters
        return [name] if name == "groups" else find_fit_keywords(estimator.estimator, name)
    return [name] if has_fit_parameter(estimator, name) else []


def get_final_estimator(estimator: Any) -> Any:
    """Return the innermost estimator of `estimator`, unwrapping each pipeline's last step and each search."""
    if isinstance(estimator, Pipeline):
        return get_final_estimator(estimator[-1])
    if _is_search(estimator):
        return get_final_estimator(getattr(estimator, "best_estimator_", estimator.estimator))
    return estimator


def transform_for_final_estimator(estimator: Any, X: Data) -> Data:
    """Return `X` transformed by every pipeline step that precedes the final estimator of the fitted `estimator`."""
    if isinstance(estimator, Pipeline):
        return transform_for_final_estimator(estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X)
    return transform_for_final_estimator(estimator.best_estimator_, X) if _is_search(estimator) else X


def _is_search(estimator: Any) -> bool:
    return hasattr(estimator, "refit") and hasattr(estimator, "estimator")
