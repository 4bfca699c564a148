"""The `to_onnx` function. This module is importable without the `onnx` extra, for `from fastgd import *`."""

from __future__ import annotations  # onnx is optional, and `inspect.signature` would resolve its annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn.pipeline import Pipeline

from fastgd.validation.dtypes import FLOAT32, FLOAT64

if TYPE_CHECKING:
    import onnx


def to_onnx(model: Any, dtype: DTypeLike | None = None) -> onnx.ModelProto:
    """Convert a fitted model to an ONNX graph.

    Parameters
    ----------
    model : estimator
        A fitted fastgd classifier, mixture or detector, a `Pipeline` that ends in one, or a `PerPosition`.
    dtype : {"float32", "float64"} or None, default=None
        The type of the graph's input and scores. None means float32 only if the training rows were float32. Where
        float32 is insufficient for the model, a warning is issued and the graph computes in float64. For
        `AutoDiscriminantAnalysis`, None means float64, and the graph always computes in float64.

    Returns
    -------
    onnx.ModelProto
        Its input "X" has shape (n, d), or `(n, d, *positions)` for `PerPosition`. Its outputs are the labels, then
        the probabilities, or `decision_function` for a model that has none. A `GaussianMixture` adds "score_samples".
        An `AutoDiscriminantAnalysis` with text columns has an (n, 1) input for each column, under the column's name.

    Raises
    ------
    TypeError, ValueError
        If the model or a step of the pipeline cannot be exported correctly. The message names it.

    Examples
    --------
    >>> import numpy as np
    >>> import onnxruntime
    >>> import fastgd
    >>> model = fastgd.LinearDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1])
    >>> session = onnxruntime.InferenceSession(fastgd.to_onnx(model).SerializeToString())
    >>> labels, probabilities = session.run(None, {"X": np.array([[0.5], [5.0]])})
    >>> labels.tolist()
    [0, 1]
    """
    if not find_spec("onnx"):
        raise ImportError("to_onnx needs onnx. Install fastgd's `onnx` extra.")
    from fastgd.export.model_builder import INPUT_NAME, ModelBuilder
    from fastgd.export.outputs import build_export_plan

    final_step = model
    while isinstance(final_step, Pipeline):
        final_step = final_step[-1]
    plan = build_export_plan(final_step)
    dtype = plan.training_dtype if dtype is None else np.dtype(dtype)
    if dtype not in (FLOAT32, FLOAT64):
        raise ValueError(f"dtype must be float32 or float64. Got {dtype}.")
    if final_step is not model:
        if plan.row_shape:
            raise TypeError("PerPosition can be exported to ONNX directly, but not as a step of a Pipeline.")
        try:
            from fastgd.export.preprocessing import convert_pipeline
        except ImportError as error:
            raise ImportError(
                "Exporting a Pipeline requires skl2onnx, which could not be imported. Install fastgd's `onnx` extra."
            ) from error
        return convert_pipeline(model, plan, dtype)
    return ModelBuilder(dtype).build_model(plan, INPUT_NAME, plan.row_shape or (model.n_features_in_,))
