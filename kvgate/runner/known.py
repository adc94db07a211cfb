"""A known-failures file: what a team expects to fail, and the regions that it has waived."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.verdict import SYMPTOMS, Evidence
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.waiver import Waiver

VERSION = 3  # 2 adds `cause` and `needs`; 3 adds `witnesses` and `waived`
MAX_ENTRIES, _MEBIBYTES = 200, 16


class Witness(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A case in or near a known failure's region, and what it did when that was recorded."""

    fields: dict[str, Any] = msgspec.field(name="case")
    failures: dict[str, Evidence] = {}  # by code; there are none if it passed

    @property
    def case(self) -> BaseCase:
        return casefile.from_fields(self.fields)

    def check(self) -> None:
        """Raises ValueError if it was read from a file that is wrong."""
        casefile.from_fields(self.fields)
        for code in self.failures.keys() - SYMPTOMS.keys():
            raise ValueError(unknown("code", code, SYMPTOMS))


class Entry(msgspec.Struct, frozen=True):
    case: BaseCase
    code: str
    note: str = ""
    cause: str | None = None  # the case must still be diagnosed with this
    needs: tuple[str, ...] = ()  # the case must still pass without any one of these conditions
    witnesses: tuple[Witness, ...] = ()


class KnownFailures(NamedTuple):
    entries: tuple[Entry, ...] = ()
    waived: tuple[Waiver, ...] = ()


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    case: dict[str, Any]
    code: str
    note: str = ""
    cause: str | None = None
    needs: tuple[str, ...] = ()
    witnesses: tuple[Witness, ...] = ()


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    failures: list[_Entry] = []
    waived: list[Waiver] = []


def load(path: Path) -> KnownFailures:
    return jsonfile.load(path, _parse, _MEBIBYTES)


def _parse(content: Any) -> KnownFailures:
    file = msgspec.convert(jsonfile.versioned(content, "a known-failures file", VERSION), _File)
    if len(file.failures) > MAX_ENTRIES:
        raise ValueError(f"failures: at most {MAX_ENTRIES} entries")
    entries, waived = [], []
    for index, entry in enumerate(file.failures):
        try:
            entries.append(_checked(entry, file.version))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"failures[{index}]: {error}") from None
    for index, waiver in enumerate(file.waived):
        try:
            waived.append(waiver.checked())
        except ValueError as error:
            raise ValueError(f"waived[{index}]: {error}") from None
    return KnownFailures(tuple(entries), tuple(waived))


def _checked(entry: _Entry, version: int) -> Entry:
    code = entry.code.strip().lower()
    if code not in SYMPTOMS:
        raise ValueError(unknown("code", entry.code, SYMPTOMS))
    for witness in entry.witnesses:
        witness.check()
    case = casefile.parse({"version": casefile.VERSION if version >= 3 else 3} | entry.case)
    note = entry.note.encode(errors="replace").decode()  # JSON may hold half an emoji
    return Entry(case, code, note, entry.cause, entry.needs, entry.witnesses)


def dumps(known: KnownFailures) -> str:
    """One line for each waiver, entry and witness, so that the file diffs and merges well."""
    waived = _listed([_line(waiver) for waiver in known.waived], "")
    failures = _listed([_text_of(entry) for entry in known.entries], "")
    text = f'{{"version": {VERSION}, "waived": {waived}, "failures": {failures}}}\n'
    if len(known.entries) > MAX_ENTRIES or len(text) > _MEBIBYTES * 2**20:
        limits = f"{MAX_ENTRIES} entries and {_MEBIBYTES} MiB"
        raise CannotRun(f"a known-failures file holds at most {limits}")
    return text


def _text_of(entry: Entry) -> str:
    optional = {"cause": entry.cause, "needs": entry.needs}
    head = _line(
        {"note": entry.note, "code": entry.code}
        | {name: value for name, value in optional.items() if value}
        | {"case": casefile.fields_of(entry.case)}
    )
    witnesses = _listed([_line(witness) for witness in entry.witnesses], "  ")
    return f'{head.removesuffix("}")}, "witnesses": {witnesses}}}'


def _line(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))


def _listed(items: list[str], indent: str) -> str:
    lines = ",\n".join(f"{indent}  {item}" for item in items)
    return f"[\n{lines}\n{indent}]" if items else "[]"
