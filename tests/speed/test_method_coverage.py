"""`benchmarks.methods` times every public method of every registered estimator, or states why it does not."""

import inspect
import re
import time

import pytest

from benchmarks import method_cases, methods
from fastgd.registry import ESTIMATORS, import_estimator


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_public_method_has_arguments_or_exclusion_reason(name):
    known_parameters = {"self", "X", "y", *method_cases.ARGUMENT_BUILDERS}
    method_names = method_cases.list_public_methods(name)
    assert {"fit", "get_params"} <= set(method_names)
    for method in method_names:
        parameters = inspect.signature(getattr(import_estimator(name), method)).parameters.values()
        required = {item.name for item in parameters if item.default is item.empty and item.kind != item.VAR_KEYWORD}
        assert method_cases.get_exclusion_reason(method) or required <= known_parameters, method


def test_every_exclusion_matches_a_method():
    method_names = {method for name in ESTIMATORS for method in method_cases.list_public_methods(name)}
    for pattern in "|".join(method_cases.EXCLUDED_METHODS).split("|"):
        assert any(re.fullmatch(pattern, method) for method in method_names), pattern


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_method_runs_on_plain_input(name):
    remaining = {
        method for method in method_cases.list_public_methods(name) if not method_cases.get_exclusion_reason(method)
    }
    for workload in methods.create_workloads(name, "small", 0, time.perf_counter):
        model = workload.get_model(workload.estimator, method_cases.PLAIN)
        inputs = method_cases.convert_problem(workload.problem, method_cases.PLAIN)
        for method in [method for method in remaining if hasattr(model, method)]:
            try:
                method_cases.bind_method(model, method, workload.problem, inputs)()
            except ValueError as error:  # a model that is shrunk by default has none, and the report lists that
                assert str(error).startswith("p_values needs an exact null distribution"), method
            remaining.remove(method)
    assert not remaining


def test_report_ranks_by_peer_or_else_plain_call():
    (workload,) = methods.create_workloads("LinearDiscriminantAnalysis", "small", 0, time.perf_counter)
    results = list(methods.measure_workload(workload, "^score$", "string labels"))
    assert [(result.kind, result.reference_name) for result in results] == [
        ("float64", "predict"),
        ("string labels", "float64"),
    ]
    assert methods.measure_peers(workload, results[0]).keys() == {"scikit-learn"}
    results[0].peer_seconds = {"fast": 3 * results[0].seconds, "slow": 9 * results[0].seconds}
    results[1].reference_seconds = results[1].seconds / 2
    rows = methods.format_report(results, 10).splitlines()[2:4]
    assert [row.split(" | ")[:2] for row in rows] == [["| 0.50x", "float64"], ["| 3.00x", "fast"]]
