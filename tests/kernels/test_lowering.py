"""Loops, indexing, `min` and `max` have the same semantics in a kernel as in Python."""

import itertools

import numpy as np
from numba import types
from numpy.testing import assert_array_equal

from fastgd.kernels.compiler.compilation import compile_kernel, make_input_type, make_output_type


def run_loops_and_slices(source, floats, start, stop, step, integers):
    count = 0
    for i in range(start, stop, step):
        integers[count] = i
        count += 1
    for row in range(len(source)):
        values = source[row, min(start, stop) : max(start, stop)]
        for j in range(values.size):
            floats[1, row, j] = max(values[j], 0.5) + source[row:, j:].shape[1] + source[row][j]
    integers[integers.size - 1] = count + floats[1][2:].size


def test_compiled_function_matches_interpreter():
    signature = [
        make_input_type(np.float64, 2, "A"),
        make_output_type(np.float32, 3),
        *[types.int64] * 3,
        make_output_type(np.int64),
    ]
    kernel = compile_kernel(run_loops_and_slices, *signature)
    source = np.random.default_rng(0).normal(size=(12, 4))[::-2].T
    for start, stop, step in itertools.product([0, 2, 9], [0, 5, 9], [1, 4, -1, -3]):
        floats, expected_floats = np.zeros((2, 2, 4, 7), "f4")
        integers, expected_integers = np.zeros((2, 12), np.int64)
        kernel(source, floats, start, stop, step, integers)
        run_loops_and_slices(source, expected_floats, start, stop, step, expected_integers)
        assert_array_equal(floats, expected_floats)
        assert_array_equal(integers, expected_integers)
