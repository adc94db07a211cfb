"""Read and write a known-failures file: the expected failures, and the waived regions."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.verdict import SYMPTOMS, Evidence
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.region import Waiver

T = TypeVar("T")

VERSION = 3  # Version 2 added `cause` and `needs`. Version 3 added `witnesses` and `waived`.
MAX_ENTRIES, _MEBIBYTES = 200, 16


class Witness(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A case in or near a known failure's region, with the failures that were recorded for it."""

    fields: dict[str, Any] = msgspec.field(name="case")
    failures: dict[str, Evidence] = {}  # by failure code, and empty if the case passed

    @property
    def case(self) -> BaseCase:
        return casefile.from_fields(self.fields)

    def __post_init__(self) -> None:
        casefile.from_fields(self.fields)
        require_known_codes(self.failures)


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    case: BaseCase
    code: str
    note: str = ""
    cause: str | None = None  # The case must still be diagnosed with this cause.
    needs: tuple[str, ...] = ()  # The case must still pass when any one of these is removed.
    witnesses: tuple[Witness, ...] = ()


class KnownFailures(NamedTuple):
    entries: tuple[Entry, ...] = ()
    waived: tuple[Waiver, ...] = ()


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    failures: list[Entry] = []
    waived: list[Waiver] = []


def load(path: Path) -> KnownFailures:
    return jsonfile.load(path, _parse, _MEBIBYTES)


def require_known_codes(codes: Iterable[str]) -> None:
    for code in codes:
        if code not in SYMPTOMS:
            raise ValueError(unknown("code", code, SYMPTOMS))


def _parse(content: Any) -> KnownFailures:
    fields = jsonfile.versioned(content, "a known-failures file", VERSION)
    case_version = casefile.VERSION if fields["version"] >= 3 else 3

    def parse_case(_: type, case: Any) -> BaseCase:
        return casefile.parse({"version": case_version} | msgspec.convert(case, dict[str, Any]))

    file = msgspec.convert(fields, _File, dec_hook=parse_case)
    if len(file.failures) > MAX_ENTRIES:
        raise ValueError(f"failures: at most {MAX_ENTRIES} entries")
    entries = _check_each("failures", file.failures, _checked)
    return KnownFailures(entries, _check_each("waived", file.waived, Waiver.checked))


def _check_each(field: str, items: list[T], check: Callable[[T], T]) -> tuple[T, ...]:
    checked = []
    for index, item in enumerate(items):
        try:
            checked.append(check(item))
        except ValueError as error:
            raise ValueError(f"{field}[{index}]: {error}") from None
    return tuple(checked)


def _checked(entry: Entry) -> Entry:
    code = entry.code.strip().lower()
    require_known_codes([code])
    note = entry.note.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair.
    return msgspec.structs.replace(entry, code=code, note=note)


def dumps(known: KnownFailures) -> str:
    """Return the file's text, with a line for each waiver, entry and witness, to diff well."""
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
