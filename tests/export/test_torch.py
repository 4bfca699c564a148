"""`to_torch` agrees with the estimators, and works with autograd, `state_dict`, `torch.compile` and `torch.export`."""

import io

import numpy as np
import pytest

import fastgd
from tests.samples import (
    ALL_ESTIMATORS,
    INPUT_SCALE_CLASSIFIERS,
    LDA,
    LONG_TAILED_CLASS_SIZES,
    MDA,
    MQDF,
    QDA,
    RDA,
    append_columns,
    get_prediction_methods,
    make_blobs,
    make_wide_data,
    omit_factories,
    parametrize_estimators,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")

MODELS = omit_factories(ALL_ESTIMATORS, "rejecting", "positions", "stepwise") | {
    "student": lambda: RDA(0.2, 0.1, df=4, temperature=1.7),
    "shared student": lambda: RDA(1.0, df=4),
    "reduced rank": lambda: LDA(rank=1),
    "shared mixture": lambda: MDA(3, covariance="shared"),
    "low-rank mixture": lambda: MDA(2, covariance="low_rank", rank=2),
}
WIDE_MODELS = INPUT_SCALE_CLASSIFIERS | {
    "qda": QDA,
    "lda": lambda: LDA(solver="lsqr", shrinkage=0.3),
    "rda": lambda: RDA(0.5, 0.3),
    "unpooled": lambda: RDA(0, 0.3),
    "mqdf": lambda: MQDF(2),
}


def get_module_methods(model):
    return [name for name in get_prediction_methods(model) if name != "predict"]


def assert_matches_estimator(model, queries):
    module = fastgd.to_torch(model)
    for method in get_module_methods(model):
        output = getattr(module, method)(torch.from_numpy(queries))
        np.testing.assert_allclose(output, getattr(model, method)(queries), rtol=1e-7, atol=1e-7, err_msg=method)


@pytest.fixture
def single_mean_chunks(monkeypatch):
    monkeypatch.setattr("fastgd.io.torch_module.compute_chunk_size", lambda *_: 1)


@parametrize_estimators(MODELS)
@pytest.mark.parametrize("sizes", [(30, 40), (30, 24, 36)])
def test_methods_match_estimator(make, sizes):
    X, y, queries = make_blobs(sizes)
    assert_matches_estimator(make().fit(X, y), queries)


@parametrize_estimators(MODELS)
def test_methods_match_estimator_with_offset_and_dropped_columns(make, single_mean_chunks):
    X, y, queries = make_blobs()
    model = make().fit(append_columns(X, 3, X[:, 0] - X[:, 1]) + 1e5, y)
    assert_matches_estimator(model, append_columns(queries, 3, queries[:, 0] - queries[:, 1]) + 1e5)


def test_semi_supervised_model_matches_estimator():
    X, y, queries = make_blobs(spread=3)
    model = fastgd.SemiSupervisedDiscriminantAnalysis(cautious=False).fit(X, np.where(np.arange(len(y)) < 15, y, -1))
    assert_matches_estimator(model, queries)


@parametrize_estimators(WIDE_MODELS)
@pytest.mark.parametrize("sizes", [(6, 9, 5), LONG_TAILED_CLASS_SIZES])
def test_methods_match_estimator_on_wide_data(make, sizes, single_mean_chunks):
    X, y, queries = make_wide_data(sizes, d=400)
    assert_matches_estimator(make().fit(X, y), queries[::7])


@parametrize_estimators(MODELS)
@pytest.mark.slow
def test_gradients_match_finite_differences(make, single_mean_chunks):
    X, y, queries = make_blobs(queries=2)
    model = make().fit(X, y)
    module = fastgd.to_torch(model)
    rows = torch.tensor(queries, requires_grad=True)
    for method in get_module_methods(model):
        assert torch.autograd.gradcheck(getattr(module, method), rows, fast_mode=True), method
    assert torch.autograd.gradgradcheck(module, rows, fast_mode=True)


@pytest.mark.parametrize("model", [QDA(), RDA(df=3), MDA(2)], ids=repr)
def test_zero_prior_gives_finite_gradients(model):
    X, y, queries = make_blobs()
    model = model.fit(X, y).with_priors([0.5, 0, 0.5])
    assert_matches_estimator(model, queries)
    rows = torch.tensor(queries, requires_grad=True)
    fastgd.to_torch(model)(rows)[:, 0].sum().backward()
    assert rows.grad.isfinite().all() and rows.grad.any()


def test_function_transforms_work_on_chunks(single_mean_chunks):
    X, y, queries = make_blobs()
    module = fastgd.to_torch(QDA().fit(X, y))
    rows = torch.tensor(queries, requires_grad=True)
    module.nearest_distance(rows).sum().backward()
    torch.testing.assert_close(torch.vmap(torch.func.grad(module.nearest_distance))(rows.detach()), rows.grad)


def test_forward_is_the_selected_method():
    X, y, queries = make_blobs()
    rows = torch.from_numpy(queries)
    classifier = QDA().fit(X, y)
    detector = fastgd.MahalanobisDetector().fit(X)
    np.testing.assert_allclose(fastgd.to_torch(classifier)(rows), classifier.predict_log_proba(queries))
    np.testing.assert_allclose(fastgd.to_torch(classifier, "mahalanobis")(rows), classifier.mahalanobis(queries))
    np.testing.assert_allclose(fastgd.to_torch(detector)(rows), detector.decision_function(queries))


@pytest.mark.parametrize("model", [QDA(), MDA(2)], ids=repr)
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_leading_axes_are_preserved(model, shape):
    X, y, _ = make_blobs()
    assert fastgd.to_torch(model.fit(X, y))(torch.zeros(*shape, 4)).shape == (*shape, 3)


def test_buffers_set_precision_and_device():
    X, y, queries = make_blobs()
    model = RDA(df=5).fit(X, y)
    module = fastgd.to_torch(model)
    rows = torch.from_numpy(queries).float()
    expected = torch.from_numpy(model.predict_log_proba(rows.double().numpy())).float()
    assert torch.equal(module(rows), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(module.float()(rows), expected, rtol=1e-4, atol=1e-4)
    assert module.to("meta")(rows.to("meta")).device.type == "meta"


def test_buffers_are_copies():
    X, y, queries = make_blobs()
    model = QDA().fit(X, y)
    expected = model.means_
    for buffer in fastgd.to_torch(model).buffers():
        buffer.zero_()
    np.testing.assert_array_equal(model.means_, expected)
    assert_matches_estimator(model, queries)


def test_state_dict_and_pickle_restore_the_model():
    X, y, queries = make_blobs()
    rows = torch.from_numpy(queries)
    source = fastgd.to_torch(RDA(0.2, df=3, temperature=2).fit(X, y))
    target = fastgd.to_torch(RDA(0.5, df=9).fit(2 * X, y))
    file = io.BytesIO()
    torch.save([source.state_dict(), source], file)
    file.seek(0)
    state, unpickled = torch.load(file, weights_only=False)
    target.load_state_dict(state)
    assert torch.equal(target(rows), source(rows))
    assert torch.equal(unpickled(rows), source(rows))
    with pytest.raises(ValueError, match="other formulas"):
        fastgd.to_torch(QDA().fit(X, y)).load_state_dict(state, strict=False)


@pytest.mark.slow
def test_large_batch_never_holds_all_residuals():
    n, class_count, d = 20_000, 40, 32
    X, y, _ = make_blobs((80,) * class_count, d)
    module = fastgd.to_torch(QDA().fit(X, y))
    rows = torch.zeros(n, d, dtype=torch.float64, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        module(rows)[:, 0].sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.end)
    peak_bytes = np.cumsum([event.self_cpu_memory_usage for event in events]).max()
    assert n * class_count * 8 < peak_bytes < n * class_count * d * 8 / 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lda", "fisher", "mixture", "student", "detector", "wide"])
def test_module_is_traced_as_one_graph(name):
    X, y, queries = make_wide_data(LONG_TAILED_CLASS_SIZES[-7:], 400) if name == "wide" else make_blobs()
    module = fastgd.to_torch((RDA(0, 0.3) if name == "wide" else MODELS[name]()).fit(X, y))
    rows = torch.tensor(queries, requires_grad=True)
    program = torch.export.export(module, (rows,), dynamic_shapes=({0: torch.export.Dim("n")},))
    for row_count in (1, 7):
        torch.testing.assert_close(program.module()(rows[:row_count]), module(rows[:row_count]))
    torch.compiler.reset()
    outputs = [function(rows) for function in (torch.compile(module, fullgraph=True, backend="aot_eager"), module)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), rows) for output in outputs))


def test_invalid_arguments_raise():
    X, y, _ = make_blobs()
    module = fastgd.to_torch(QDA().fit(X, y))
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 4\)\. Got \(2, 1\)"):
        module(torch.zeros(2, 1))
    with pytest.raises(TypeError, match="real tensor"):
        module(X)
    with pytest.raises(ValueError, match="Got 'transform'"):
        module.transform(torch.zeros(2, 4))
    with pytest.raises(TypeError, match=r"Got torch\.float16"):
        module.half()(torch.zeros(2, 4))
    with pytest.raises(TypeError, match="StepwiseSelector cannot be converted"):
        fastgd.to_torch(fastgd.StepwiseSelector().fit(X, y))
    with pytest.raises(ValueError, match="not fitted"):
        fastgd.to_torch(QDA())
