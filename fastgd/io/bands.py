"""The header entry "bands", which holds an estimator's `BandSchema`."""

import math
from typing import Any

from fastgd.estimators.columns import get_bands, set_bands
from fastgd.io.reader import check_condition
from fastgd.io.values import Header
from fastgd.validation.bands import BandSchema, Packing, parse_labels


def serialize_bands(estimator: Any) -> Header:
    """Return the `BandSchema` of `estimator` as the header entry "bands"."""
    bands = get_bands(estimator)
    packing_entry = None
    if (packing := bands.packing) is not None:
        packing_entry = {"scales": packing.scales, "offsets": packing.offsets, "dtype": packing.dtype}
    entry = {"is_raster": bands.is_raster, "labels": bands.labels, "packing": packing_entry, "unpacks": bands.unpacks}
    return entry | {"attributes": dict(bands.attributes)} if bands.attributes else entry


def restore_bands(estimator: Any, header: Header, feature_count: int) -> None:
    """Set the `BandSchema` of `estimator` from `header["bands"]`. Older files lack it, and get `unpacks=False`."""
    entry = header.get("bands")
    if entry is None:
        set_bands(estimator, BandSchema(unpacks=False))
        return
    labels = None
    if entry["labels"] is not None:
        labels = parse_labels(entry["labels"])
        check_condition(
            labels is not None and len(labels) == feature_count,
            f"bands.labels must be {feature_count} valid band labels",
        )
    packing = None
    if (packing_entry := entry["packing"]) is not None:
        packing = Packing(tuple(packing_entry["scales"]), tuple(packing_entry["offsets"]), str(packing_entry["dtype"]))
        check_condition(
            len(packing.scales) == len(packing.offsets) == feature_count,
            f"bands.packing must have {feature_count} scales and offsets",
        )
        check_condition(
            all(map(math.isfinite, packing.scales + packing.offsets)), "bands.packing has non-finite scales or offsets"
        )
    attributes = tuple((key, tuple(map(str, values))) for key, values in dict(entry.get("attributes", {})).items())
    check_condition(
        all(len(values) == feature_count for _, values in attributes),
        f"each entry of bands.attributes must have {feature_count} values",
    )
    set_bands(estimator, BandSchema(bool(entry["is_raster"]), labels, packing, bool(entry["unpacks"]), attributes))
