"""`load` rejects malformed archives in bounded memory, and `save` writes strict JSON."""

import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastgd import load, save
from fastgd.io.header import parse_header, serialize_header
from tests.storage.frozen_models import FORMAT_2

RELEASED_FILE = Path(__file__).parent / "format2" / "qda.npz"
LARGE_SIZE = 24 << 20


@pytest.fixture
def arrays():
    return dict(np.load(RELEASED_FILE))


@pytest.fixture
def assert_rejected(measure_peak_bytes, tmp_path):
    def check_archive(members, message, compression=zipfile.ZIP_DEFLATED):
        path = write_archive(tmp_path / "model.npz", members, compression)

        def assert_load_raises():
            with pytest.raises(ValueError, match=message):
                load(path)

        assert measure_peak_bytes(assert_load_raises) < 4 << 20

    return check_archive


def write_archive(path, members, compression):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            with archive.open(name if name.endswith(".npy") else f"{name}.npy", "w") as member:
                if isinstance(content, bytes):
                    member.write(content)
                else:
                    np.save(member, content)
    return path


def replace_in_header(arrays, old, new):
    content = arrays["fastgd"].tobytes()
    assert old in content
    return arrays | {"fastgd": np.array(content.replace(old, new, 1))}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("extra", r"unexpected: \['extra'\]"),
        ("model/priors", "model/priors is the largest"),
        ("fastgd", "fastgd is the largest"),
        ("format_version", "format_version is the largest"),
    ],
)
def test_oversized_member_is_not_decompressed(arrays, assert_rejected, name, message):
    assert_rejected(arrays | {name: np.zeros(LARGE_SIZE, np.uint8)}, message)


def test_size_limit_applies_to_sum_of_members(arrays, assert_rejected):
    names = [name for name in arrays if "/" in name]
    assert_rejected(arrays | dict.fromkeys(names, np.zeros(LARGE_SIZE // len(names), np.uint8)), "may expand to")


def test_ignored_member_is_not_decompressed(arrays, measure_peak_bytes, tmp_path):
    np.savez_compressed(path := tmp_path / "model.npz", **arrays)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("allow_pickle.npy", bytes(LARGE_SIZE))
    assert measure_peak_bytes(lambda: load(path)) < 4 << 20


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1 << 27,), "f8"), ((1 << 62, 4), "f8"), ((0, 1 << 40), "f8"), ((1 << 40,), "V0")]
)
def test_declared_shape_is_not_allocated(arrays, assert_rejected, shape, dtype):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"shape": shape, "descr": dtype, "fortran_order": False})
    assert_rejected(arrays | {"model/priors": buffer.getvalue()}, "model/priors has 0 bytes for shape")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_duplicate_member_is_rejected(arrays, assert_rejected):
    assert_rejected(arrays | {"model/priors.npy": np.array([1.0, 0, 0])}, "model/priors occurs twice")


def test_unbounded_compression_method_is_rejected(arrays, assert_rejected):
    assert_rejected(arrays, "neither stored nor deflated", zipfile.ZIP_BZIP2)


def test_object_array_cannot_request_large_dtype(arrays, assert_rejected):
    value = b'{"objects": ["U99999999", [1], ["a"]]}'
    assert_rejected(replace_in_header(arrays, b'"priors": null', b'"priors": ' + value), "dtype 'U99999999'")


@pytest.mark.parametrize("depth", [2_000, 80_000])
def test_deeply_nested_header_raises_value_error(arrays, tmp_path, depth):
    value = b'{"list": [' * depth + b"]}" * depth
    np.savez(path := tmp_path / "model.npz", **replace_in_header(arrays, b'"priors": null', b'"priors": ' + value))
    with pytest.raises(ValueError, match="nested too deeply"):
        load(path)


def test_recompressed_file_loads(arrays, tmp_path):
    np.savez_compressed(path := tmp_path / "model.npz", **arrays)
    assert_array_equal(load(path).means_, load(RELEASED_FILE).means_)


@pytest.mark.parametrize("name", ["qda", "rda_cv", "detector", "rejecting", "positions"])
def test_saved_header_is_strict_json(name, tmp_path):
    model = load(RELEASED_FILE.with_stem(name))
    save(model, path := tmp_path / "model.npz")
    json.loads(np.load(path)["fastgd"].tobytes(), parse_constant=pytest.fail)
    queries = FORMAT_2[name]()[1]
    assert_array_equal(load(path).predict(queries), model.predict(queries))


def test_nonfinite_floats_round_trip():
    header = {"values": [math.inf, {"list": [-math.inf, math.nan, "inf", 1.5]}]}
    content = serialize_header(header)
    json.loads(content, parse_constant=pytest.fail)
    assert repr(parse_header(content)) == repr(header)
