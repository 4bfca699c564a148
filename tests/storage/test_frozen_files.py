"""Files of released formats. The expected outputs were recorded by the release that wrote each file."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd import load, save
from tests.storage.frozen_models import (
    FORMAT_2,
    FORMAT_2_SOLVED,
    FORMAT_2_WIDE,
    FORMAT_3,
    FORMAT_3_NODATA,
    WITHOUT_STATISTICS,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")  # the frozen models have few rows

ROOT = Path(__file__).parent
CASES = FORMAT_2 | FORMAT_2_SOLVED | FORMAT_2_WIDE | FORMAT_3 | FORMAT_3_NODATA
FILES = [
    *(("format2", stem) for stem in [*FORMAT_2, *(f"{name}_bare" for name in WITHOUT_STATISTICS)]),
    *(("format2_solved", name + suffix) for name in FORMAT_2_SOLVED for suffix in ("", "_bare")),
    *(("format2_wide", name) for name in FORMAT_2_WIDE),
    *(("format3", name + suffix) for name in FORMAT_3 for suffix in ("", "_bare")),
    *(("format3_nodata", name + suffix) for name in FORMAT_3_NODATA for suffix in ("", "_bare")),
]


def collect_header_keys(entry, prefix=""):
    """Return the paths of all keys in a JSON object. Constructor arguments are public names, and may be added."""
    if not isinstance(entry, dict) or prefix.endswith("arguments/"):
        return set()
    return {path for key in entry for path in (prefix + key, *collect_header_keys(entry[key], f"{prefix}{key}/"))}


def read_file_keys(path):
    """Return the array keys and the header keys of a file. The arrays "value/<number>" are referenced by the header."""
    with np.load(path) as file:
        array_keys = sorted(key.rstrip("0123456789") if "value/" in key else key for key in file)
        return array_keys, collect_header_keys(json.loads(file["fastgd"].tobytes()))


@pytest.mark.parametrize(("directory", "stem"), FILES)
def test_frozen_file_reproduces_recorded_outputs(directory, stem):
    name = stem.removesuffix("_bare")
    loaded = load(ROOT / directory / f"{stem}.npz")
    refitted, queries = CASES[name]()
    recorded_outputs = json.loads((ROOT / directory / "answers.json").read_text())[name]
    assert type(loaded) is type(refitted)
    assert recorded_outputs
    for method, expected in recorded_outputs.items():
        actual = np.asanyarray(getattr(loaded, method)(queries))
        if method == "predict":
            assert actual.tolist() == expected
        else:
            assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, err_msg=method)


@pytest.mark.parametrize("name", FORMAT_3)
@pytest.mark.parametrize("statistics", [True, False])
def test_saved_keys_equal_frozen_keys(name, statistics, tmp_path):
    save(FORMAT_3[name]()[0], tmp_path / "model.npz", statistics)
    stem = name if statistics else f"{name}_bare"
    assert read_file_keys(tmp_path / "model.npz") == read_file_keys(ROOT / "format3" / f"{stem}.npz")
