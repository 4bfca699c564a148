"""The serializer of `AutoDiscriminantAnalysis`: an encoder, the distinct bases, and a nested estimator per member."""

import copy
import dataclasses
from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.estimators.auto import AutoDiscriminantAnalysis
from fastgd.io.reader import MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys, select_arrays
from fastgd.io.schema import build_inference_estimator, read_estimator, serialize_estimator
from fastgd.io.tables import read_basis, read_encoder, serialize_basis, serialize_encoder
from fastgd.io.values import Header, decode_classes, encode_value
from fastgd.models.classifier import BayesClassifier
from fastgd.models.ensemble.model import Ensemble, Member
from fastgd.registry import StateKind, get_state_kind
from fastgd.scoring.basis import Basis
from fastgd.scoring.radial import RadialProjection

_MAX_RADIAL_MAGNITUDE = 1e15  # so that the kernel's squares are finite in float32


def drop_statistics(estimator: AutoDiscriminantAnalysis) -> AutoDiscriminantAnalysis:
    """Return a shallow copy of `estimator` whose members have no statistics."""
    ensemble = estimator._ensemble
    members = tuple(
        replace(member, estimator=build_inference_estimator(member.estimator)) for member in ensemble.members
    )
    return copy.copy(estimator)._set_fitted_state(replace(ensemble, members=members), estimator._bands)


def serialize_state(estimator: AutoDiscriminantAnalysis, arrays: dict[str, Array]) -> Header:
    """Add the fitted state of `estimator` to `arrays`, and return its header entries."""
    ensemble = estimator._ensemble
    bases = list(dict.fromkeys(member.basis for member in ensemble.members))
    for index, basis in enumerate(bases):
        arrays |= serialize_basis(f"basis{index}", basis)
    member_entries = []
    for index, member in enumerate(ensemble.members):
        nested_header, nested_arrays = serialize_estimator(member.estimator)
        arrays |= prefix_keys(f"member{index}", nested_arrays)
        if member.radial is not None:
            arrays |= prefix_keys(f"radial{index}", dataclasses.asdict(member.radial))
        member_entries.append({"name": member.name, "basis": bases.index(member.basis), "model": nested_header})
    values = {
        "weights": ensemble.weights,
        "temperature": ensemble.temperature,
        "offsets": ensemble.offsets,
        "frequencies": ensemble.class_frequencies,
        "priors": ensemble.priors,
        "cost": ensemble.cost_matrix,
    }
    arrays |= prefix_keys("ensemble", values)
    return {
        "classes": encode_value(ensemble.classes, "classes_", arrays),
        **serialize_encoder(ensemble.encoder),
        "members": member_entries,
    }


def restore_state(
    estimator: AutoDiscriminantAnalysis,
    header: Header,
    arrays: dict[str, Array],
    feature_count: int,
    feature_names: Array | None,
) -> None:
    """Set the fitted state of `estimator` from `header` and `arrays`."""
    reader = ArrayReader(arrays)
    classes = decode_classes(header, arrays)
    class_count = len(classes)
    check_condition(class_count > 1, f"a classifier needs 2 classes; got {class_count}")
    encoder = read_encoder(header, feature_count, feature_names)
    entries = header["members"]
    basis_indices = {entry["basis"] for entry in entries}
    bases = {index: read_basis(reader, f"basis{index}", encoder) for index in basis_indices}
    members = tuple(
        _read_member(entry, arrays, index, bases[entry["basis"]], class_count) for index, entry in enumerate(entries)
    )
    ensemble = Ensemble(
        classes=classes,
        priors=_read_proportions(reader, "ensemble/priors", class_count),
        cost_matrix=reader.read_optional_array("ensemble/cost", (class_count, class_count)),
        encoder=encoder,
        members=members,
        weights=_read_proportions(reader, "ensemble/weights", len(members)),
        temperature=float(reader.read_array("ensemble/temperature", (), low=MIN_POSITIVE)),
        offsets=reader.read_array("ensemble/offsets", classes.shape),
        class_frequencies=_read_proportions(reader, "ensemble/frequencies", class_count),
    )
    estimator._set_fitted_state(ensemble)


def _read_member(entry: Header, arrays: dict[str, Array], index: int, basis: Basis, class_count: int) -> Member:
    """Return the member at `index`, whose header entry is `entry`."""
    radial = _read_radial(ArrayReader(arrays), f"radial{index}", basis.output_count)
    estimator = read_estimator(entry["model"], select_arrays(arrays, f"member{index}"))
    is_classifier = get_state_kind(estimator) in (StateKind.GAUSSIAN, StateKind.MIXTURE)
    check_condition(
        is_classifier and isinstance(estimator._model, BayesClassifier) and len(estimator.classes_) == class_count,
        f"member {index} must be a Gaussian or mixture classifier of {class_count} classes",
    )
    input_count = basis.output_count if radial is None else radial.coefficients.shape[1]
    check_condition(
        estimator.n_features_in_ == input_count,
        f"member {index} has {estimator.n_features_in_} features, but its basis has {input_count} outputs",
    )
    return Member(str(entry["name"]), basis, radial, estimator)


def _read_radial(reader: ArrayReader, prefix: str, input_count: int) -> RadialProjection | None:
    """Return the projection that is stored under `prefix`, or None if there is none."""
    if not any(f"{prefix}/{field.name}" in reader for field in dataclasses.fields(RadialProjection)):
        return None
    limits = np.float64, -_MAX_RADIAL_MAGNITUDE, _MAX_RADIAL_MAGNITUDE
    landmarks = reader.read_array(f"{prefix}/landmarks", (POSITIVE_LENGTH, input_count), *limits)
    return RadialProjection(
        scales=reader.read_array(f"{prefix}/scales", (input_count,), *limits),
        landmarks=landmarks,
        coefficients=reader.read_array(f"{prefix}/coefficients", (len(landmarks), POSITIVE_LENGTH), *limits),
    )


def _read_proportions(reader: ArrayReader, key: str, count: int) -> Array:
    proportions = reader.read_array(key, (count,), low=0)
    check_condition(not count or abs(proportions.sum() - 1) < 1e-9, f"array {key} sums to {proportions.sum()}, not 1")
    return proportions
