"""Export to ONNX. Importing this package also registers fastgd's estimators with skl2onnx.

`conversion` is `to_onnx`. `outputs` selects an estimator's queries and their precision, `translation` expresses them in
ONNX operators on a `graph`, and `model_builder` joins graphs into a model. `tables` and `ensemble` translate the
encoder, the bases and the pool of `AutoDiscriminantAnalysis`.

`preprocessing` converts a pipeline step by step: with the converters in `transformers` and `quantiles`, or else with
skl2onnx, whose result `verification` checks.
"""

import contextlib

with contextlib.suppress(ImportError):  # only pipelines need skl2onnx, and `to_onnx` then reports the cause
    from fastgd.export.skl2onnx_converters import register_converters

    register_converters()
