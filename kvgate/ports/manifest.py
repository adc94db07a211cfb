"""A pack's manifest.json. docs/files.md describes the format."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvgate.core import jsonfile
from kvgate.properties import operations, registry
from kvgate.properties.spec import casefile, declaration
from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.case import BaseCase, CapturedCall
from kvgate.properties.spec.coverage import Requirement

VERSION = 3  # Version 2 added `requirements`. Version 3 has every operation, and newer cases.
_VERSION_1 = (
    "a pack of version 1 does not tie outputs to their export, or say what a pass requires: "
    "export it again"
)


class PackEntry(msgspec.Struct):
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
    cases: list[PackEntry]


class Pack(NamedTuple):
    capabilities: BaseCapabilities
    writes: bool
    left_out: list[str]
    entries: dict[BaseCase, PackEntry]
    requirements: dict[Requirement, str]

    @property
    def properties(self) -> set[str]:
        """The properties that the pack was exported for."""
        return {case.property for case in self.entries} | {x.property for x in self.requirements}


def includes_the_write(case: BaseCase) -> bool:
    """Return whether a port that writes the cache must do so in this case, before anything else."""
    return operations.of(case).name in ("attention", "write")


def not_carried(c: BaseCapabilities, carried: Collection[str]) -> list[str]:
    """Return what `check` would judge of a port with these capabilities, and a pack does not."""
    declared = [x for x in registry.case_types() if not operations.why_not_declared(c, x)]
    absent = [name for name in declared if name not in carried]
    never = [name for name in absent if not operations.property_named(name).in_packs]
    phrases = []
    if others := [name for name in absent if name not in (*never, "write")]:
        phrases.append(f"the declared operations {', '.join(others)}")
    if "write" in absent:
        phrases.append("the cache write, as the pack was exported without --writes")
    properties = f" and the properties {', '.join(never)}" if never else ""
    return [*phrases, f"strides{properties}, which no pack can hold"]


def load(folder: Path) -> Pack:
    return jsonfile.load(folder / "manifest.json", _parse, mebibytes=32)


def _parse(content: Any) -> Pack:
    manifest = msgspec.convert(jsonfile.versioned(content, "a manifest", VERSION), Manifest)
    capabilities, entries = declaration.from_fields(manifest.capabilities), {}
    for index, entry in enumerate(manifest.cases):
        try:
            case = casefile.from_fields(entry.case, old=manifest.version < 3)
            for name in ("inputs", "outputs"):
                if not re.fullmatch(r"\w[\w.-]{0,99}", getattr(entry, name)):
                    raise ValueError(f"{name} must be the name of a file in the pack")
            is_captured = case.place_in_capture or isinstance(case, CapturedCall)
            if is_captured or case.history or not operations.property_named(case.property).in_packs:
                raise ValueError(f"property: a pack cannot hold {case.property}")
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"cases[{index}]: {error}") from None
        entries[case] = entry
    for requirement, _ in manifest.requirements:
        BaseCase.checked({"property": requirement.property})
    if not entries:
        raise ValueError("cases is empty")
    left_out = [*manifest.left_out, *([_VERSION_1] if manifest.version == 1 else [])]
    return Pack(capabilities, manifest.writes, left_out, entries, dict(manifest.requirements))
