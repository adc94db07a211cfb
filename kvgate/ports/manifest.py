"""A pack's manifest.json. docs/files.md describes the format."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvgate.core import jsonfile, vocabulary
from kvgate.properties.ops.attention.backend import why_not_declared
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.traits import PLAIN
from kvgate.properties.spec import casefile, declaration
from kvgate.properties.spec.coverage import Requirement

VERSION = 2  # adds `requirements`, and names each file after its export
_VERSION_1 = (
    "a pack of version 1 does not tie outputs to their export, or say what a pass requires: "
    "export it again"
)
# The properties whose cases are one step on dense tensors, which is all that a file can hold.
CARRIED = [
    name
    for name in vocabulary.PROPERTIES
    if name in PLAIN - {"addressing", "immutability", "serving_sizes"}
]


class Entry(msgspec.Struct):
    inputs: str
    outputs: str
    case: dict[str, Any]


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    capabilities: dict[str, Any]
    writes: bool  # the port writes the cache; otherwise this step is in it already
    left_out: list[str] = []
    # What must be judged for a pass. One that no case of the pack meets comes with the reason.
    requirements: list[tuple[Requirement, str]] = []
    cases: list[Entry]


class Pack(NamedTuple):
    capabilities: Capabilities
    writes: bool
    left_out: list[str]
    entries: dict[Case, Entry]
    requirements: dict[Requirement, str]


def not_carried(c: Capabilities, writes: bool) -> list[str]:
    """Returns what `check` would judge of a port with these capabilities, and a pack cannot."""
    applicable = [name for name in vocabulary.PROPERTIES if not why_not_declared(c, name)]
    absent = [name for name in applicable if name not in CARRIED]
    operations = [name for name in absent if name in vocabulary.OPERATIONS]
    others = [name for name in absent if name not in operations]
    phrases = [f"the declared operations {', '.join(operations)}"] if operations else []
    if "write" in applicable and not writes:
        phrases.append("the cache write, as the pack was exported without --writes")
    return [*phrases, f"strides and the properties {', '.join(others)}, which no pack can hold"]


def load(folder: Path) -> Pack:
    return jsonfile.load(folder / "manifest.json", _parse, mebibytes=32)


def _parse(content: Any) -> Pack:
    manifest = msgspec.convert(jsonfile.versioned(content, "a manifest", VERSION), Manifest)
    capabilities, entries = declaration.from_fields(manifest.capabilities), {}
    for index, entry in enumerate(manifest.cases):
        try:
            case = casefile.from_fields(entry.case)
            for name in ("inputs", "outputs"):
                if not re.fullmatch(r"\w[\w.-]{0,99}", getattr(entry, name)):
                    raise ValueError(f"{name} must be the name of a file in the pack")
            if case.property not in PLAIN or case.history or case.excerpt:
                raise ValueError(f"property: a pack cannot hold {case.property}")
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"cases[{index}]: {error}") from None
        entries[case] = entry
    if not entries:
        raise ValueError("cases is empty")
    left_out = [*manifest.left_out, *([_VERSION_1] if manifest.version == 1 else [])]
    return Pack(capabilities, manifest.writes, left_out, entries, dict(manifest.requirements))
