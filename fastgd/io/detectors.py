"""The serializer of the outlier detector: its Gaussian, null distributions and calibration. No row is stored."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.threads import call_with_jobs
from fastgd.estimators.classifier import Estimator
from fastgd.estimators.detector_state import DetectorState
from fastgd.io.classifiers import drop_statistics as drop_statistics
from fastgd.io.classifiers import read_gaussian_state, serialize_gaussian_state
from fastgd.io.reader import ANY_LENGTH, MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.settings import read_config
from fastgd.io.values import Header, decode_classes
from fastgd.models.gaussian.null_distributions import DistanceDowndate, NullDistribution
from fastgd.models.outliers.calibration import Calibration
from fastgd.models.outliers.config import DetectorConfig
from fastgd.models.outliers.constraints import CONSTRAINT_KINDS
from fastgd.models.outliers.fitting import build_gaussian_detector
from fastgd.models.outliers.model import DetectorModel, DistanceLookup


def serialize_state(estimator: Estimator, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    state = estimator._fitted_state.try_build_model()
    assert isinstance(state, DetectorState)
    state = state.drop_sample()
    if (detector := state.cached_detector) is not None:
        distributions = np.array([detector.distribution, detector.training_distribution], np.float64)
        correction = np.array(detector.downdate, np.float64)
        arrays |= prefix_keys(_get_prefix(state), {"laws": distributions, "holding_out": correction})
        if (lookup := detector.lookup) is not None:
            arrays |= prefix_keys("held_out", {"hashes": lookup.hashes, "distances": lookup.distances})
        arrays |= serialize_calibration(detector.calibration, detector.violation_rates[None])
    arrays |= serialize_nodata_limits(state.nodata_limits)
    return serialize_gaussian_state(state, arrays) | {"search": {}}


def restore_state(
    estimator: Estimator, header: Header, arrays: dict[str, Array], feature_count: int, feature_names: Array | None
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    config = read_config(header, arrays)
    check_condition(isinstance(config, DetectorConfig), "setting contamination is missing")
    reader = ArrayReader(arrays)
    classes = decode_classes(header, arrays)
    gaussian_state = read_gaussian_state(reader, config, classes, feature_count, feature_names, estimator.n_jobs)
    state = DetectorState(**vars(gaussian_state), nodata_limits=read_nodata_limits(reader, feature_count))
    if state.cached_model is not None:
        check_condition(len(classes) == 1, f"a detector needs 1 class; got {len(classes)}")
        detector = replace(_read_detector_model(reader, state), nodata_limits=state.nodata_limits)
        state = replace(state, cached_detector=detector)
    restore_threshold_argument(estimator, header)
    estimator._set_fitted_state(state, feature_count, feature_names)


def restore_threshold_argument(estimator: Any, header: Header) -> None:
    """Set `estimator.threshold` to "gaussian", which is not its default, if the file predates that setting."""
    if "threshold" not in header["settings"]:
        estimator.set_params(threshold="gaussian")


def serialize_nodata_limits(limits: Array | None) -> dict[str, Array]:
    """Return `limits`, with NaN replaced by 0, under the key "nodata/limits", or an empty dict if it is None."""
    return {} if limits is None else {"nodata/limits": np.nan_to_num(limits)}


def read_nodata_limits(reader: ArrayReader, column_count: int) -> Array | None:
    """Return the no-data limits in `reader`, of shape (2, `column_count`), or None if "nodata/limits" is absent."""
    if "nodata/limits" not in reader:
        return None
    limits = reader.read_array("nodata/limits", (2, column_count))
    return np.where(limits == 0, np.nan, limits)


def serialize_calibration(calibration: Calibration | None, violation_rates: Array) -> dict[str, Array]:
    """Return `calibration` and `violation_rates` as the arrays "calibration/*", or {} if `calibration` is None."""
    if calibration is None:
        return {}
    values = {
        "probabilities": calibration.probabilities,
        "quantiles": calibration.quantiles,
        "sample_count": calibration.sample_count,
        "violation_rates": violation_rates,
    }
    return prefix_keys("calibration", values)


def read_calibration(reader: ArrayReader, position_count: int) -> tuple[Calibration | None, Array]:
    """Return the `Calibration` in `reader` or None, and the (`position_count`, 2) constraint violation rates."""
    rates_shape = position_count, len(CONSTRAINT_KINDS)
    if "calibration/probabilities" not in reader:
        return None, np.zeros(rates_shape)
    probabilities = reader.read_array("calibration/probabilities", (ANY_LENGTH[2:],), low=MIN_POSITIVE, high=1)
    quantiles = reader.read_array("calibration/quantiles", (position_count, len(probabilities)), low=MIN_POSITIVE)
    is_monotonic = (np.diff(probabilities) < 0).all() and (np.diff(quantiles) >= 0).all()
    check_condition(is_monotonic, "array calibration/quantiles or calibration/probabilities is not sorted")
    sample_count = float(reader.read_array("calibration/sample_count", (), low=1))
    violation_rates = reader.read_array("calibration/violation_rates", rates_shape, low=0)
    return Calibration(probabilities, quantiles, sample_count), violation_rates


def _read_detector_model(reader: ArrayReader, state: DetectorState) -> DetectorModel:
    prefix = _get_prefix(state)
    model = state.cached_model
    config = state.config
    if state.inference_metadata is None and f"{prefix}/laws" not in reader:  # format 2 derives them from the weight sum
        weight_sum = float(state.moments.weight_sums[0])
        is_robust = state.support is not None
        return call_with_jobs(
            state.n_jobs, build_gaussian_detector, model, state.moments, config, weight_sum, is_robust
        )
    parameters = reader.read_array(f"{prefix}/laws", (2, 3), low=MIN_POSITIVE).tolist()
    distribution, training_distribution = (NullDistribution(*values) for values in parameters)
    correction = DistanceDowndate(*reader.read_array(f"{prefix}/holding_out", (2,), low=0).tolist())
    calibration, (violation_rates,) = read_calibration(reader, 1)
    lookup = None
    if (hashes := reader.read_optional_array("held_out/hashes", (POSITIVE_LENGTH,), np.uint64)) is not None:
        lookup = DistanceLookup(hashes, reader.read_array("held_out/distances", hashes.shape, low=0))
    return DetectorModel(
        model,
        config.contamination,
        distribution,
        training_distribution,
        correction,
        calibration,
        lookup,
        violation_rates,
    )


def _get_prefix(state: DetectorState) -> str:
    return "detector" if state.inference_metadata is None else "remnant"
