import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastgd import MahalanobisDetector, RejectingClassifier, StepwiseSelector, to_onnx
from tests.export.runtime import run_graph
from tests.samples import DISCRIMINANT_CLASSIFIERS, LDA, MDA, QDA, compute_scores, make_blobs, parametrize_estimators

skl2onnx = pytest.importorskip("skl2onnx", reason="needs the onnx extra", exc_type=ImportError)

CLASS_NAMES = np.array(["ash", "elm", "oak"])
FACTORIES = {
    **DISCRIMINANT_CLASSIFIERS,
    "mixture": lambda: MDA(2),
    "detector": lambda: MahalanobisDetector(0.3),
    "rejecting": lambda: RejectingClassifier(LDA(), 0.3, "none", cv=2),
}


@parametrize_estimators(FACTORIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-6), ("f4", 1e-3)])
def test_pipeline_graph_matches_pipeline(make, dtype, tolerance):
    X, y, queries = make_blobs()
    pipeline = make_pipeline(StandardScaler(), StepwiseSelector(3, p_enter=1), make()).fit(X, CLASS_NAMES[y])
    labels, output_scores = run_graph(to_onnx(pipeline, dtype), queries.astype(dtype))
    assert labels.tolist() == pipeline.predict(queries).tolist()
    assert_allclose(output_scores, compute_scores(pipeline, queries), atol=tolerance)


@pytest.mark.parametrize("labels", [CLASS_NAMES, np.array([3, 5, 8], "i4"), np.array([3, 5, 8])], ids=str)
@pytest.mark.parametrize("opset", [13, None])
def test_skl2onnx_converts_pipeline_with_default_options(labels, opset):
    X, y, queries = make_blobs()
    pipeline = make_pipeline(StandardScaler(), MDA(2)).fit(X, labels[y])
    queries = queries.astype("f4")
    predicted_labels, tables = run_graph(skl2onnx.to_onnx(pipeline, queries[:1], target_opset=opset), queries)
    assert predicted_labels.tolist() == pipeline.predict(queries).tolist()
    probabilities = [[table[label] for label in labels.tolist()] for table in tables]
    assert_allclose(probabilities, pipeline.predict_proba(queries), atol=1e-3)


@pytest.mark.parametrize("dtype", ["i4", "u1", "?", "f8"])
def test_pipeline_graph_preserves_label_dtype(dtype):
    X, y, queries = make_blobs()
    pipeline = make_pipeline(StandardScaler(), QDA()).fit(X, y.astype(dtype))
    assert_array_equal(run_graph(to_onnx(pipeline), queries)[0], pipeline.predict(queries), strict=True)


def test_export_raises_on_unsupported_pipeline_or_opset():
    X, y, _ = make_blobs()
    with pytest.raises(TypeError, match="LinearDiscriminantAnalysis can be exported to ONNX only as the last step"):
        to_onnx(make_pipeline(LDA(), QDA()).fit(X, y))
    with pytest.raises(ValueError, match="needs a label for `unknown`"):
        to_onnx(make_pipeline(StandardScaler(), RejectingClassifier(LDA(), 0.1, cv=2)).fit(X, y))
    with pytest.raises(ValueError, match="opset 13 or later"):
        skl2onnx.to_onnx(LDA().fit(X, y), X[:1], target_opset=12)
