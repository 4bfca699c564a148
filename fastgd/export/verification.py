"""Conversion of transformers with skl2onnx, verified against `transform` because skl2onnx ignores some options."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
import skl2onnx

from fastgd.arrays import Array
from fastgd.export.graph import OPSET
from fastgd.export.transformers import transform_rows
from fastgd.validation.dtypes import FLOAT32, FLOAT64

_TOLERANCES: dict[np.dtype, float] = {FLOAT32: 1e-3, FLOAT64: 1e-8}  # relative to an output column's largest value
_PROBE_SCALES = (1e-2, 1.0, 1e1, 1e2, 1e4)
_PROBE_ROW_COUNT = 16


def convert_with_skl2onnx(transformer: Any, dtype: np.dtype) -> onnx.ModelProto:
    """Return skl2onnx's model of `transformer` for input type `dtype`.

    Raise ValueError unless its last output matches `transformer.transform` on synthetic rows within `_TOLERANCES`.
    """
    feature_count = transformer.n_features_in_
    model: onnx.ModelProto = skl2onnx.to_onnx(
        transformer, np.zeros((1, feature_count), dtype), target_opset={"": OPSET, "ai.onnx.ml": 3}
    )
    session = _create_session(model)
    is_verified = False
    for probe in _generate_probes(feature_count, dtype):
        try:
            expected = transform_rows(transformer, probe.astype(FLOAT64))
        except ValueError:  # the probe is outside the transformer's domain
            continue
        actual = session.run(None, {"X": probe})[-1]
        _check_outputs_match(actual, expected, _TOLERANCES[dtype])
        is_verified = True
    if not is_verified:
        raise ValueError("transform rejects all synthetic rows, so skl2onnx's graph cannot be verified.")
    return model


def _create_session(model: onnx.ModelProto) -> Any:
    if not find_spec("onnxruntime"):  # it has no build for some Python versions
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # a failure is raised, and need not be logged too
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _generate_probes(feature_count: int, dtype: np.dtype) -> Iterator[Array]:
    """Yield (`_PROBE_ROW_COUNT`, `feature_count`) batches: signed and positive at `_PROBE_SCALES`, then with NaN."""
    generator = np.random.default_rng(0)
    for scale in _PROBE_SCALES:
        probe = generator.normal(0, scale, (_PROBE_ROW_COUNT, feature_count)).astype(dtype)
        yield probe
        yield np.abs(probe)
    probe = generator.normal(size=(_PROBE_ROW_COUNT, feature_count)).astype(dtype)
    probe[generator.random(probe.shape) < 0.2] = np.nan
    yield probe


def _check_outputs_match(actual: Array, expected: Array, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"skl2onnx's graph returns shape {actual.shape} where transform returns {expected.shape}.")
    magnitudes = np.fmax.reduce(np.abs(expected), axis=0, initial=0)
    # The second term allows for a column that is zero up to rounding error.
    allowed_errors = tolerance * (magnitudes + tolerance * magnitudes.max())
    is_close = np.isclose(actual, expected, rtol=0, atol=allowed_errors + np.finfo(FLOAT32).tiny, equal_nan=True)
    if not is_close.all():
        row, column = np.argwhere(~is_close)[0]
        raise ValueError(
            f"skl2onnx's graph returns {actual[row, column]:.9g} in column {column} where transform returns "
            f"{expected[row, column]:.9g}."
        )
