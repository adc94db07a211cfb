"""A pack's manifest.json. docs/ports.md describes the format."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvgate.core import casefile, declaration, jsonfile
from kvgate.core.capabilities import Capabilities
from kvgate.core.case import Case
from kvgate.runner.traits import PLAIN

VERSION = 1


class Entry(msgspec.Struct):
    inputs: str
    outputs: str
    case: dict[str, Any]


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    capabilities: dict[str, Any]
    writes: bool  # the port writes the cache; otherwise this step is in it already
    left_out: list[str] = []
    cases: list[Entry]


class Pack(NamedTuple):
    capabilities: Capabilities
    writes: bool
    left_out: list[str]
    entries: dict[Case, Entry]


def load(folder: Path) -> Pack:
    return jsonfile.load(folder / "manifest.json", _parse, mebibytes=32)


def _parse(content: Any) -> Pack:
    manifest = msgspec.convert(jsonfile.versioned(content, "a manifest", VERSION), Manifest)
    capabilities, entries = declaration.from_fields(manifest.capabilities), {}
    for index, entry in enumerate(manifest.cases):
        try:
            case = casefile.from_fields(entry.case)
            if not re.fullmatch(r"\w[\w.-]{0,99}", entry.outputs):
                raise ValueError("outputs must be the name of a file in the pack")
            if case.property not in PLAIN:
                raise ValueError(f"property: a pack cannot hold {case.property}")
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"cases[{index}]: {error}") from None
        entries[case] = entry
    if not entries:
        raise ValueError("cases is empty")
    return Pack(capabilities, manifest.writes, manifest.left_out, entries)
