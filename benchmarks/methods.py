"""Every public method of every registered estimator, with each kind of input at two sizes, slowest first.

A case's speed is the time of its fastest peer over its own. Without a peer, the reference is the same method on plain
float64 rows and integer labels. A plain call with no peer is compared with the work that it cannot avoid, if
`REFERENCE_METHODS` names that. A call so slow that converting its input is negligible runs only on `PRINCIPAL_KINDS`.
"""

import argparse
import collections
import copy
import functools
import itertools
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import method_cases, method_peers
from benchmarks.method_cases import PLAIN, Problem
from benchmarks.timing import describe_machine, format_duration, format_markdown_table
from fastgd.registry import ESTIMATORS

SIZES = ("small", "large")
REFERENCE_METHODS = {
    "score": "predict",
    "p_values": "mahalanobis",
    "nearest_distance": "mahalanobis",
    "predict_log_proba": "predict_proba",
    "predict_top_k": "predict_proba",
    "partial_fit": "fit",
    "remove_samples": "partial_fit",
    "sample": "normal draws",
}
PRINCIPAL_KINDS = ("float32", "pandas", "string labels", method_cases.WEIGHTED)  # these can change the algorithm
_MIN_PRINCIPAL_ONLY_SECONDS = 0.1
_MIN_TIMED_SECONDS = 0.004
_ITERATIVE_FIT_DIVISOR = 16  # searches and EM are trained on this many times fewer rows at the large size
_MIN_SLOW_SECONDS = 0.02  # a slower call runs at most twice, and a faster one at least three times
_MAX_UNREPEATED_RATIO = 1.3  # a slow call that is this close to the plain case is not repeated
_SCHEMA_KINDS = (*method_cases.LABEL_KINDS, "pandas", "pandas columns", "polars")  # a fit records these
_EQUIVALENT_SCHEMAS = {  # the kind whose fit is reused, since it records the same names or class values
    **{kind: "string labels" for kind in method_cases.LABEL_KINDS if kind != "float labels"},
    "float labels": PLAIN,
    "pandas columns": "pandas",
    "polars": "pandas",
}
_INPUT_ERRORS = (TypeError, ValueError)


@dataclass
class Measurement:
    """The time of one case, and those of its references."""

    estimator: str
    method: str
    kind: str
    shape: str
    seconds: float  # NaN if the method rejects this kind of input
    reference_name: str = ""
    reference_seconds: float = math.nan
    peer_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def speed(self) -> float:
        """The time of the fastest peer, or else of the reference, over `seconds`. NaN if there is neither."""
        return min(self.peer_seconds.values(), default=self.reference_seconds) / self.seconds

    def format_row(self) -> list[str]:
        peer_name = min(self.peer_seconds, key=self.peer_seconds.__getitem__, default="")
        return [
            "" if math.isnan(self.speed) else f"{self.speed:.2f}x",
            peer_name or self.reference_name,
            *(self.estimator, self.method, self.kind, self.shape, format_duration(self.seconds)),
            f"{self.reference_seconds / self.seconds:.2f}x" if peer_name and self.reference_name else "",
        ]


@dataclass
class Workload:
    """One estimator and one problem, with the converted inputs and fitted models that its cases share."""

    estimator: Any
    problem: Problem
    training_problem: Problem
    clock: Callable[[], float]
    has_slow_fit: bool = False
    _inputs: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    _models: dict[tuple[type, str], Any] = field(default_factory=dict)

    def get_problem(self, method: str) -> Problem:
        return self.training_problem if method_cases.is_training_method(method) else self.problem

    def get_inputs(self, problem: Problem, kind: str) -> dict[str, Any]:
        if (key := (len(problem.y), kind)) not in self._inputs:
            self._inputs[key] = method_cases.convert_problem(problem, kind)
        return self._inputs[key]

    def get_model(self, estimator: Any, kind: str) -> Any:
        """Return a fit of `estimator` that has the feature names and the label type of `kind`."""
        kind = kind if kind in _SCHEMA_KINDS else PLAIN
        if self.has_slow_fit:
            kind = _EQUIVALENT_SCHEMAS.get(kind, kind)
        if (key := (type(estimator), kind)) not in self._models:
            inputs = self.get_inputs(self.training_problem, kind)
            self._models[key] = copy.deepcopy(estimator).fit(inputs["X"], inputs["y"])
        return self._models[key]

    def time_method(self, estimator: Any, method: str, kind: str, plain_seconds: float = 0.0) -> float:
        """Return the seconds of `method` on a fit of `estimator`, or NaN if it rejects the input `kind`."""
        problem = self.get_problem(method)
        try:
            model = self.get_model(estimator, PLAIN if method == "fit" else kind)
            call = method_cases.bind_method(model, method, problem, self.get_inputs(problem, kind))
            seconds, result = self.time_call(call, plain_seconds)
        except _INPUT_ERRORS:
            return math.nan
        if method == "fit" and kind in _SCHEMA_KINDS:
            self._models[type(estimator), kind] = result
        return seconds

    def time_call(self, call: Callable[[], object], plain_seconds: float = 0.0) -> tuple[float, object]:
        """Return the minimum seconds of several runs of `call`, and its result. The first run can compile kernels."""
        times: list[float] = []
        while True:
            start = self.clock()
            result = call()
            times.append(max(self.clock() - start, 1e-9))
            if min(times) > _MIN_SLOW_SECONDS:
                is_done = len(times) > 1 or times[0] < _MAX_UNREPEATED_RATIO * plain_seconds
            else:
                is_done = len(times) > 2 and sum(times) > _MIN_TIMED_SECONDS
            if is_done:
                return min(times), result


def create_workloads(name: str, size: str, seed: int, clock: Callable[[], float]) -> Iterator[Workload]:
    """Yield a `Workload` for each instance of the registered estimator `name`."""
    problem = method_cases.draw_problem(name, size, seed)
    for estimator in method_cases.create_estimators(name, problem.class_count):
        has_closed_form = hasattr(getattr(estimator, "estimator", estimator), "fit_statistics")
        row_count = len(problem.y) // (1 if has_closed_form or size == "small" else _ITERATIVE_FIT_DIVISOR)
        yield Workload(estimator, problem, Problem(problem.X[:row_count], problem.y[:row_count]), clock)


def measure_workload(workload: Workload, method_pattern: str, kind_pattern: str) -> Iterator[Measurement]:
    """Yield a `Measurement`, without peers, for each method and input kind that match the patterns."""
    estimator = workload.estimator
    name = type(estimator).__name__
    wrapped = getattr(estimator, "estimator", None)
    label = name if wrapped is None else f"{name}({type(wrapped).__name__})"
    model = workload.get_model(estimator, PLAIN)

    @functools.cache
    def time_plain_call(method: str) -> float:
        if method == "normal draws":
            return workload.time_call(lambda: np.random.default_rng(0).standard_normal(workload.problem.X.shape))[0]
        return workload.time_method(estimator, method, PLAIN) if hasattr(model, method) else math.nan

    # The fits come first, because the other methods reuse them.
    for method in sorted(method_cases.list_public_methods(name), key=lambda method: method != "fit"):
        if method_cases.get_exclusion_reason(method) or not (
            re.search(method_pattern, method) and hasattr(model, method)
        ):
            continue
        shape = str(workload.get_problem(method))
        plain = Measurement(label, method, PLAIN, shape, time_plain_call(method))
        if reference_name := REFERENCE_METHODS.get(method):
            plain.reference_name = reference_name
            plain.reference_seconds = time_plain_call(reference_name)
        yield plain
        if math.isnan(plain.seconds):  # the estimator's default parameters do not support this method
            continue
        is_principal_only = plain.seconds > _MIN_PRINCIPAL_ONLY_SECONDS and not kind_pattern
        workload.has_slow_fit |= is_principal_only and method == "fit"
        for kind in method_cases.list_input_kinds(model, method, workload.problem)[1:]:
            if kind in PRINCIPAL_KINDS if is_principal_only else re.search(kind_pattern, kind):
                seconds = workload.time_method(estimator, method, kind, plain.seconds)
                yield Measurement(label, method, kind, shape, seconds, PLAIN, plain.seconds)


def measure_peers(workload: Workload, measurement: Measurement) -> dict[str, float]:
    """Return the seconds of each peer that supports the case of `measurement`."""
    method = measurement.method
    problem = workload.get_problem(method)
    inputs = workload.get_inputs(problem, measurement.kind)
    seconds = {}
    if measurement.kind in method_cases.ROW_KINDS:
        model = workload.get_model(workload.estimator, PLAIN)
        calls = method_peers.build_vectorized_calls(model, method, problem, inputs["X"])
        seconds = {name: workload.time_call(call)[0] for name, call in calls.items()}
    peer = method_peers.create_scikit_learn_peer(workload.estimator)
    # scikit-learn ignores masks, and its counterparts take no weights in a fit.
    if hasattr(peer, method) and measurement.kind not in ("masked", method_cases.WEIGHTED):
        seconds["scikit-learn"] = workload.time_method(peer, method, measurement.kind, math.inf)
    return {name: value for name, value in seconds.items() if not math.isnan(value)}


def format_report(measurements: list[Measurement], row_count: int) -> str:
    """Return a table of the `row_count` slowest `measurements`, and the counts of the cases that are not ranked."""
    timed = [measurement for measurement in measurements if not math.isnan(measurement.seconds)]
    timed.sort(key=lambda measurement: np.nan_to_num(measurement.speed, nan=np.inf))
    header = ["Speed", "Relative to", "Estimator", "Method", "Input", "Shape", "Time", "Without the peer"]
    rejected = collections.Counter(
        f"{measurement.method} ({measurement.kind})" for measurement in measurements if math.isnan(measurement.seconds)
    )
    return (
        f"{format_markdown_table(header, (measurement.format_row() for measurement in timed[:row_count]))}\n\n"
        f"{len(timed)} cases were timed. These raised an error for the input or the default parameters: "
        f"{', '.join(f'{case} x {count}' for case, count in sorted(rejected.items())) or 'none'}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--estimator", default="", help="a regular expression for the estimators' names")
    parser.add_argument("--method", default="", help="a regular expression for the methods' names")
    parser.add_argument("--input", default="", help="a regular expression for the kinds of input")
    parser.add_argument("--size", choices=SIZES, help="only this size")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the shapes and the data")
    parser.add_argument("--rows", type=int, default=50, help="the number of cases to print")
    parser.add_argument("--no-peers", action="store_true", help="compare only with fastgd's own calls")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; set OMP_NUM_THREADS=1 too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    measurements = []
    for name in filter(re.compile(arguments.estimator).search, ESTIMATORS):
        start = clock()
        sizes = [arguments.size] if arguments.size else SIZES
        for workload in itertools.chain(*(create_workloads(name, size, arguments.seed, clock) for size in sizes)):
            results = list(measure_workload(workload, arguments.method, arguments.input))
            # The peers run last, because their idle threads spin.
            for result in [] if arguments.no_peers else results:
                result.peer_seconds = measure_peers(workload, result)
            measurements += results
        print(f"{name}: {clock() - start:.0f} s", file=sys.stderr)
    print(f"{describe_machine()}\n\n{format_report(measurements, arguments.rows)}")


if __name__ == "__main__":
    main()
