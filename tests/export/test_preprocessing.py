"""An exported pipeline loads in ONNX Runtime and agrees with scikit-learn, or the export names the step."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, discriminant_analysis, feature_selection
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline, make_union

from fastgd import to_onnx
from tests.export.runtime import run_graph
from tests.samples import LDA

pytest.importorskip("skl2onnx", reason="needs the onnx extra", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOLERANCES = {"float32": 1e-3, "float64": 1e-6}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def load_table(kind):
    X, y = load_breast_cancer(return_X_y=True) if kind == "skewed" else load_wine(return_X_y=True)
    if kind in ("signed", "missing", "sentinel"):
        X[:, :4] -= X[:, :4].mean(axis=0)
    if kind in ("missing", "sentinel"):
        X[::7, 2] = X[1::5, 4] = np.nan if kind == "missing" else -999.9
        X[::2, 6] = X[0, 2]  # missing in every training row
    if kind == "categorical":
        X = np.round(X[:, [1, 5, 6]]) / 10
        X[::9, 1] = np.nan
    return X, y


def assert_export_agrees(pipeline, X, y, dtype):
    """Fit on the even rows and compare on all, so that some rows lie outside the training range."""
    pipeline.fit(X[::2], y[::2])
    labels, probabilities = run_graph(to_onnx(pipeline, dtype), np.asarray(X, dtype))
    assert_allclose(probabilities, pipeline.predict_proba(X), atol=TOLERANCES[dtype], rtol=0)
    assert_array_equal(labels, pipeline.predict(X))


STEPS = {
    "signed": [
        ["passthrough"],
        [None, pre.StandardScaler(), "passthrough"],
        [make_pipeline("passthrough", make_pipeline(pre.RobustScaler(), decomposition.PCA(4, whiten=True)))],
        [pre.PowerTransformer()],
        [pre.PowerTransformer(standardize=False)],
        [pre.QuantileTransformer()],
        [pre.QuantileTransformer(n_quantiles=32, output_distribution="normal")],
        [pre.MaxAbsScaler(clip=True)],
        [pre.MinMaxScaler(clip=True)],
        [pre.Normalizer()],
        [pre.StandardScaler(), pre.Binarizer()],
        [pre.KBinsDiscretizer(3, encode="ordinal", strategy="kmeans")],
        [pre.StandardScaler(), feature_selection.SelectKBest(k=3), pre.PolynomialFeatures(include_bias=False)],
        [decomposition.PCA(2), pre.SplineTransformer(3, 2, include_bias=False)],
        [pre.StandardScaler(), decomposition.KernelPCA(3, kernel="rbf")],
        [pre.StandardScaler(), cluster.KMeans(3, random_state=0)],
        [decomposition.TruncatedSVD(4, random_state=0)],
        [discriminant_analysis.LinearDiscriminantAnalysis()],
        [discriminant_analysis.LinearDiscriminantAnalysis("eigen", n_components=1)],
        [FeatureUnion([("a", "passthrough"), ("b", "drop"), ("c", pre.FunctionTransformer(np.square))])],
    ],
    "skewed": [[pre.PowerTransformer()], [pre.QuantileTransformer(output_distribution="normal")]],
    "positive": [
        [pre.PowerTransformer("box-cox")],
        *([pre.FunctionTransformer(function)] for function in (None, np.log, np.log1p, np.sqrt)),
    ],
    "missing": [
        *([SimpleImputer(strategy=strategy)] for strategy in ("mean", "median", "most_frequent")),
        [SimpleImputer(strategy="constant", fill_value=2, keep_empty_features=True)],
        [SimpleImputer(add_indicator=True), pre.StandardScaler()],
        [make_union(SimpleImputer(), MissingIndicator())],
        [pre.QuantileTransformer(), pre.MinMaxScaler(clip=True), SimpleImputer()],
    ],
    "sentinel": [[SimpleImputer(missing_values=-999.9, add_indicator=True)]],
    "categorical": [
        [pre.OneHotEncoder(sparse_output=False, handle_unknown="ignore", drop="first")],
        [pre.OneHotEncoder(sparse_output=False, handle_unknown="infrequent_if_exist", min_frequency=9, drop="first")],
        [pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)],
        [pre.TargetEncoder()],
    ],
}
CASES = [
    pytest.param(kind, steps, id=f"{kind}{index}-{type(steps[0]).__name__}")
    for kind, cases in STEPS.items()
    for index, steps in enumerate(cases)
]


@both_dtypes
@pytest.mark.parametrize(("kind", "steps"), CASES)
def test_export_agrees_with_pipeline(kind, steps, dtype):
    assert_export_agrees(clone(make_pipeline(*steps, LDA())), *load_table(kind), dtype)


@both_dtypes
def test_column_transformer_export_agrees_on_data_frame(dtype):
    X, y = load_table("missing")
    frame = pd.DataFrame(X).add_prefix("x")
    branches = [
        ("imputed", make_pipeline(SimpleImputer(), pre.PowerTransformer()), ["x2", "x4"]),
        ("scaled", pre.StandardScaler(), make_column_selector("x1[12]")),
        ("dropped", "drop", slice("x5", "x6")),
        ("empty", decomposition.PCA(), []),
        ("kept", "passthrough", [-4]),
    ]
    columns = ColumnTransformer(branches, remainder="passthrough", transformer_weights={"scaled": 3})
    pipeline = make_pipeline("passthrough", columns.set_output(transform="pandas"), make_pipeline(None, LDA()))
    assert_export_agrees(pipeline, frame, y, dtype)


def test_export_agrees_with_frozen_step_and_zero_lambdas():
    X, y = load_table("signed")
    transformer = pre.PowerTransformer(standardize=False).fit(X)
    transformer.lambdas_[:4] = 0, 2, 1e-12, 2 - 1e-7
    assert_export_agrees(make_pipeline(FrozenEstimator(transformer), LDA()), X, y, "float64")


def test_invalid_rows_get_nan_probabilities():
    X, y = load_table("categorical")
    pipeline = make_pipeline(pre.OneHotEncoder(sparse_output=False, drop="first"), LDA()).fit(X, y)
    X[0, 0] = 123.0
    probabilities = run_graph(to_onnx(pipeline), X)[1]
    assert np.isnan(probabilities[0]).all()
    assert_allclose(probabilities[1:], pipeline.predict_proba(X[1:]), atol=1e-6)


class CustomScaler(pre.StandardScaler):
    def transform(self, X):
        return np.tanh(super().transform(X))


@both_dtypes
@pytest.mark.parametrize(
    "step",
    [CustomScaler(), KNNImputer(), pre.FunctionTransformer(np.cbrt), decomposition.FactorAnalysis(2), PLSRegression()],
    ids=lambda step: type(step).__name__,
)
def test_error_names_unsupported_step(step, dtype):
    X, y = load_table("positive")
    union = FeatureUnion([("inner", Pipeline([("unsupported", FrozenEstimator(clone(step).fit(X, y)))]))])
    pipeline = Pipeline([("outer", union), ("model", LDA().fit(union.transform(X), y))])
    with pytest.raises(ValueError, match=rf"'outer__inner__unsupported' \({type(step).__name__}\) cannot be exported"):
        to_onnx(pipeline, dtype)
