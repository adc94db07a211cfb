"""A known-failures file: cases that a team expects to fail, so that only new failures gate."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.verdict import SYMPTOMS
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import Case

VERSION = 2  # adds `cause` and `needs`
MAX_ENTRIES = 200


class Entry(msgspec.Struct, frozen=True):
    case: Case
    code: str
    note: str = ""
    cause: str | None = None  # the case must still be diagnosed with this
    needs: tuple[str, ...] = ()  # the case must still pass without any one of these conditions


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    case: dict[str, Any]
    code: str
    note: str = ""
    cause: str | None = None
    needs: tuple[str, ...] = ()


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    failures: list[_Entry]


def load(path: Path) -> tuple[Entry, ...]:
    return jsonfile.load(path, _parse)


def _parse(content: Any) -> tuple[Entry, ...]:
    file = msgspec.convert(jsonfile.versioned(content, "a known-failures file", VERSION), _File)
    if len(file.failures) > MAX_ENTRIES:
        raise ValueError(f"failures: at most {MAX_ENTRIES} entries")
    entries = []
    for index, entry in enumerate(file.failures):
        code = entry.code.strip().lower()
        try:
            if code not in SYMPTOMS:
                raise ValueError(unknown("code", entry.code, SYMPTOMS))
            case = casefile.parse({"version": casefile.VERSION} | entry.case)
            note = entry.note.encode(errors="replace").decode()  # JSON may hold half an emoji
            entries.append(Entry(case, code, note, entry.cause, entry.needs))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"failures[{index}]: {error}") from None
    return tuple(entries)


def dumps(entries: Iterable[Entry]) -> str:
    """One line for each entry, so that it diffs and merges well."""
    lines = []
    for entry in entries:
        evidence = {"cause": entry.cause, "needs": entry.needs}
        fields = {"note": entry.note, "code": entry.code}
        lines.append(
            json.dumps(
                fields
                | {name: value for name, value in evidence.items() if value}
                | {"case": casefile.fields_of(entry.case)}
            )
        )
    text = f'{{"version": {VERSION}, "failures": [\n  ' + ",\n  ".join(lines) + "\n]}\n"
    if len(lines) > MAX_ENTRIES or len(text) > 2**20:
        raise CannotRun(f"a known-failures file holds at most {MAX_ENTRIES} entries and 1 MiB")
    return text
