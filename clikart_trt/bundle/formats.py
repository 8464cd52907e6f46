"""Reads a manifest of any format version as one of today's."""

import json
from dataclasses import asdict, replace
from typing import Any, TypeVar

from clikart_plugins.ops import AttentionParams
from clikart_trt.bundle.manifest import (
    FORMAT_VERSION,
    Manifest,
    ManifestError,
    checksum_of,
    make_program,
)
from clikart_trt.bundle.signature import Signature

T = TypeVar("T")


def read_manifest(text: str | bytes) -> Manifest:
    """Checks its version, its fields' types, its paths and its checksum."""
    try:
        data = json.loads(text)
    except ValueError as error:
        raise ManifestError(f"it is not valid JSON ({error})") from None
    if not isinstance(data, dict) or "format_version" not in data:
        raise ManifestError("it has no format_version")
    stated = data.pop("checksum", None)
    intact = stated == checksum_of(data)
    if data["format_version"] == 1 and stated is None:
        intact = True  # That format has no checksum.
        try:
            _from_version_1(data)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ManifestError(f"it is not a whole manifest of format 1 ({error})") from None
    elif data["format_version"] != FORMAT_VERSION:
        raise ManifestError(
            f"its format version is {data['format_version']!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade clikart-trt, or build the bundle again"
        )
    manifest = _typed(Manifest, data, "manifest")
    manifest.check_paths()
    if not intact:
        raise ManifestError(
            "its checksum is wrong, so it was edited or damaged. Copy the bundle again, or build "
            "it again"
        )
    return manifest


def _typed(kind: type[T], data: Any, where: str) -> T:
    # Here, since `make gpu-check` runs without it.
    from pydantic import TypeAdapter, ValidationError

    try:
        # An ignored field could be one that changes the result, such as a new attention parameter.
        return TypeAdapter(kind).validate_json(json.dumps(data), strict=True, extra="forbid")
    except ValidationError as invalid:
        error = max(invalid.errors(), key=lambda found: len(found["loc"]))
        # pydantic also names the class that it tried for an op, which is no key of the file.
        path = [str(part) for part in error["loc"] if not str(part)[:1].isupper()]
        raise ManifestError(f"{'.'.join([where, *path])}: {error['msg']}") from None


def _from_version_1(data: dict[str, Any]) -> None:
    """It had attention as its only op, with padded head sizes alone, and files for a program."""
    signature = _typed(Signature, data["signature"], "manifest.signature")
    ops = _typed(list[AttentionParams], data.pop("layers"), "manifest.layers")
    for index, own in enumerate(signature.layer_specs() if ops else ()):
        sizes = own.unpadded or (own.head_dim, own.head_dim)
        if min(sizes) < ops[index].head_dim:
            ops[index] = replace(ops[index], unpadded=sizes)
    for artifact in data["artifacts"].values():
        program = make_program(artifact.pop("files"), data["layout"], signature, ops)
        artifact["program"] = asdict(program)
    data.update(format_version=FORMAT_VERSION, ops=[asdict(op) for op in ops])
