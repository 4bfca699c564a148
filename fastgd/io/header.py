"""The header as strict JSON (RFC 8259), which has no Infinity or NaN. Those are written as `{"float": "inf"}`."""

import json
import math
from typing import Any

from fastgd.io.values import Header


def serialize_header(header: Header) -> bytes:
    """Return `header` as UTF-8 encoded strict JSON."""
    return json.dumps(_encode_nonfinite_floats(header), allow_nan=False).encode()


def parse_header(content: bytes) -> Header:
    """Parse the JSON `content` of any format version. Versions 1 and 2 contain `Infinity`, which `json` accepts."""
    header: Header = json.loads(content, object_hook=_decode_nonfinite_float)
    return header


def _encode_nonfinite_floats(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case dict():
            return {key: _encode_nonfinite_floats(item) for key, item in value.items()}
        case list() | tuple():
            return [_encode_nonfinite_floats(item) for item in value]
    return value


def _decode_nonfinite_float(value: dict[str, Any]) -> Any:
    return float(value["float"]) if value.keys() == {"float"} else value
