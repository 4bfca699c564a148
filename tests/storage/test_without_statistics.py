import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd import MahalanobisDetector, PerPosition, RejectingClassifier, StepwiseSelector, load, report, save
from tests.samples import LDA, MDA, MQDF, QDA, RDA, get_prediction_methods, make_blobs
from tests.storage.frozen_models import FORMAT_1

X, Y, QUERIES = make_blobs()
INCOMPLETE_QUERIES = np.where(np.eye(*QUERIES.shape), np.nan, QUERIES)
CASES = {
    **FORMAT_1,
    "float32": lambda: (LDA().fit(X.astype("f4"), Y), QUERIES.astype("f4")),
    "student": lambda: (RDA(0.2, df=4, temperature=2).fit(X, Y), QUERIES),
    "mixture": lambda: (MDA(2).fit(X, Y), QUERIES),
    "missing values": lambda: (QDA(missing="marginalize").fit(X, Y), INCOMPLETE_QUERIES),
    "detector": lambda: (MahalanobisDetector(0.3).fit(X), QUERIES),
    "robust detector": lambda: (MahalanobisDetector(0.3, robust=True, shrinkage=0.1).fit(X), QUERIES),
    "rejecting": lambda: (RejectingClassifier(QDA(), 0.3, -1, cv=2).fit(X, Y), QUERIES),
    "selector": lambda: (StepwiseSelector().fit(X, Y), QUERIES),
}


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(model):
        save(model, tmp_path / "inference.npz", statistics=False)
        return load(tmp_path / "inference.npz")

    return save_and_load


@pytest.mark.parametrize("name", CASES)
def test_inference_only_model_predicts_identically(name, round_trip, tmp_path):
    model, queries = CASES[name]()
    loaded = round_trip(model)
    assert not [key for key in np.load(tmp_path / "inference.npz") if "statistics/" in key or "estimate/" in key]
    save(loaded, tmp_path / "resaved.npz")
    for copy in (loaded, load(tmp_path / "resaved.npz"), pickle.loads(pickle.dumps(loaded))):
        for method in set(get_prediction_methods(model)) - {"relative_distance"}:
            assert_array_equal(getattr(copy, method)(queries), getattr(model, method)(queries), strict=True)
    for attribute in ("classes_", "feature_names_in_", "priors_", "coef_", "offset_", "threshold_"):
        if hasattr(model, attribute):
            assert_array_equal(getattr(loaded, attribute), getattr(model, attribute), strict=True)


def test_save_does_not_modify_estimator(round_trip):
    model = RejectingClassifier(QDA(), 0.3, cv=2).fit(X, Y)
    round_trip(model)
    assert model.estimator_.statistics_.counts.sum() == len(X)


def test_inference_only_model_preserves_p_values_and_means(round_trip):
    detector = MahalanobisDetector().fit(X)
    model = QDA().partial_fit(X, Y, classes=range(4))
    for training in (False, True):
        assert_array_equal(round_trip(detector).p_values(X, training=training), detector.p_values(X, training=training))
    assert_array_equal(round_trip(model).p_values(QUERIES), model.p_values(QUERIES))
    assert_array_equal(round_trip(model).means_, model.means_)


@pytest.mark.parametrize(
    ("name", "model", "operation"),
    [
        ("statistics_", LDA(), lambda model: model.within_scatter_),
        ("partial_fit", LDA(), lambda model: model.partial_fit(X, Y)),
        ("relative_distance", QDA(), lambda model: model.relative_distance(X)),
        ("covariance_", RDA(), lambda model: model.covariance_),
        ("shrinkage_", LDA(shrinkage="auto"), lambda model: model.shrinkage_),
        ("residual_variance_", MQDF(2), lambda model: model.residual_variance_),
        ("support_", LDA(robust=True), lambda model: model.support_),
        ("means_", MDA(2), lambda model: model.means_),
        ("report", LDA(), lambda model: report(model, X, Y)),
    ],
)
def test_error_names_operation_that_needs_statistics(name, model, operation, round_trip):
    with pytest.raises(ValueError, match=f"{name}.* statistics=False"):
        operation(round_trip(model.fit(X, Y)))


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
def test_p_values_raise_for_repaired_inference_only_model(round_trip):
    model = QDA().fit(*make_blobs((9, 9, 9), d=8)[:2])
    assert model.repaired_.all()
    with pytest.raises(ValueError, match=r"p_values.* statistics=False"):
        round_trip(model).p_values(np.zeros((1, 8)))


def test_file_size_is_about_one_triangle_per_class(round_trip, tmp_path):
    d = 80
    round_trip(QDA().fit(*make_blobs((200, 200, 200), d=d)[:2]))
    assert (tmp_path / "inference.npz").stat().st_size < 1.2 * 3 * 8 * d * (d + 1) / 2


def test_save_raises_on_one_class_or_invalid_flag(round_trip, tmp_path):
    with pytest.raises(ValueError, match="got 1 class"):
        round_trip(QDA().partial_fit(X, 0 * Y))
    with pytest.raises(ValueError, match="got 1 class"):
        round_trip(PerPosition(LDA()).partial_fit(X.reshape(-1, 2, 2), 0 * Y))
    with pytest.raises(TypeError, match="True or False"):
        save(QDA().fit(X, Y), tmp_path / "model", statistics="no")
