"""The header entry "settings": the model configuration at the time of fitting.

A setting that a file lacks takes the default given here, so a new setting needs no new format version.
"""

import math
from dataclasses import replace
from typing import Any

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import CovarianceEstimator
from fastgd.fitting.covariance.external import ExternalCovariance
from fastgd.fitting.covariance.ledoit_wolf import LedoitWolf
from fastgd.fitting.covariance.predictive import PredictiveCovariance
from fastgd.fitting.covariance.regularized import RegularizedCovariance
from fastgd.fitting.covariance.spiked import SpikedCovariance
from fastgd.io.reader import check_condition
from fastgd.io.values import Header, decode_mapping, encode_mapping
from fastgd.models.config import ModelConfig
from fastgd.models.outliers.config import DetectorConfig


def serialize_config(config: ModelConfig, arrays: dict[str, Array]) -> Header:
    """Return `config` as the header entry "settings", and add its array values to `arrays`."""
    settings = {
        "priors": config.priors,
        "cost": config.cost,
        "ddof": config.ddof,
        "singular": config.singular,
        "tol": config.tol,
        "determinant": config.determinant,
        "df": config.df,
        "temperature": config.temperature,
        "pairwise": config.pairwise,
        "components": config.components,
        "rank": config.rank,
        "contamination": None,
    }
    if isinstance(config, DetectorConfig):
        settings |= {"contamination": config.contamination, "threshold": config.threshold}
    return encode_mapping(settings | _serialize_covariance_estimator(config.method), arrays)


def read_config(header: Header, arrays: dict[str, Array]) -> ModelConfig:
    """Return the configuration in `header`. Raise ValueError if a setting is unknown or out of range."""
    settings = decode_mapping(header["settings"], arrays)
    for key in ("pooling", "shrinkage", "ridge"):
        check_condition(0 <= settings.get(key, 0) <= 1, f"setting {key}={settings.get(key)} is not in [0, 1]")
    config = ModelConfig(
        _pop_covariance_estimator(settings),
        priors=settings.pop("priors", None),
        cost=settings.pop("cost", None),
        ddof=settings.pop("ddof", 0),
        singular=settings.pop("singular", "floor"),
        tol=settings.pop("tol", None),
        determinant=settings.pop("determinant", True),
        df=settings.pop("df", math.inf),
        temperature=settings.pop("temperature", 1.0),
        pairwise=settings.pop("pairwise", False),
        components=settings.pop("components", None),
        rank=settings.pop("rank", None),
    )
    check_condition(
        config.ddof >= 0 and config.df > 0 and config.temperature > 0,
        f"one of the settings ddof={config.ddof}, df={config.df} and temperature={config.temperature} is out of range",
    )
    if (contamination := settings.pop("contamination", None)) is not None:
        threshold = settings.pop("threshold", "gaussian")
        check_condition(0 < contamination <= 0.5, f"setting contamination={contamination} is not in (0, 0.5]")
        check_condition(threshold in ("auto", "gaussian"), f"setting threshold={threshold!r} is invalid")
        is_valid = type(config.method) is RegularizedCovariance and not config.pairwise
        check_condition(is_valid, "setting contamination requires method='blend' and pairwise=False")
        config = replace(DetectorConfig(**vars(config)), contamination=contamination, threshold=threshold)
    check_condition(not settings, f"settings {sorted(settings)} are unknown to this release. Upgrade fastgd")
    return config


def _serialize_covariance_estimator(estimator: CovarianceEstimator) -> dict[str, Any]:
    if isinstance(estimator, RegularizedCovariance):
        settings = {"pooling": estimator.pooling, "shrinkage": estimator.shrinkage, "target": estimator.target}
        name = "predictive" if isinstance(estimator, PredictiveCovariance) else "blend"
        return {"method": name, **settings, "ridge": estimator.ridge}
    if isinstance(estimator, SpikedCovariance):
        return {"method": "spiked", "spikes": estimator.component_count, "residual": estimator.residual_variance}
    if isinstance(estimator, LedoitWolf):
        return {"method": "ledoit_wolf", "shared": estimator.is_shared, "ridge": estimator.ridge}
    assert isinstance(estimator, ExternalCovariance)
    return {"method": "external", "shared": estimator.is_shared, "ridge": estimator.ridge}


def _pop_covariance_estimator(settings: dict[str, Any]) -> CovarianceEstimator:
    """Remove the keys of the covariance estimator from `settings`, and return that estimator."""
    match name := settings.pop("method", "blend"):
        case "blend" | "predictive":
            estimator_type = PredictiveCovariance if name == "predictive" else RegularizedCovariance
            return estimator_type(
                pooling=settings.pop("pooling", 0.0),
                shrinkage=settings.pop("shrinkage", 0.0),
                target=settings.pop("target", "identity"),
                ridge=settings.pop("ridge", 0.0),
            )
        case "spiked":
            return SpikedCovariance(
                component_count=settings.pop("spikes", 20), residual_variance=settings.pop("residual", None)
            )
        case "ledoit_wolf":
            return LedoitWolf(is_shared=settings.pop("shared", False), ridge=settings.pop("ridge", 0.0))
        case "external":
            return ExternalCovariance(is_shared=settings.pop("shared", False), ridge=settings.pop("ridge", 0.0))
    raise ValueError(f"setting method={name!r} is unknown to this release. Upgrade fastgd")
