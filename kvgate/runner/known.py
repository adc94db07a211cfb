"""A known-failures file: cases that a team expects to fail, so that only new failures gate."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvgate.core import casefile, jsonfile
from kvgate.core.case import Case
from kvgate.core.errors import unknown
from kvgate.core.verdict import SYMPTOMS
from kvgate.runner import protocol
from kvgate.runner.pool import Pool
from kvgate.runner.result import Result
from kvgate.runner.triage import Triage

VERSION = 1
MAX_ENTRIES = 200


class Entry(NamedTuple):
    case: Case
    code: str
    note: str = ""


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    case: dict[str, Any]
    code: str
    note: str = ""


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
            whole = {"version": casefile.VERSION} | entry.case
            note = entry.note.encode(errors="replace").decode()  # JSON may hold half an emoji
            entries.append(Entry(casefile.parse(whole), code, note))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"failures[{index}]: {error}") from None
    return tuple(entries)


def dumps(entries: Iterable[Entry]) -> str:
    """One line for each entry, so that it diffs and merges well."""
    lines = [
        json.dumps({"note": e.note, "code": e.code, "case": casefile.fields_of(e.case)})
        for e in entries
    ]
    return f'{{"version": {VERSION}, "failures": [\n  ' + ",\n  ".join(lines) + "\n]}\n"


def replay(
    pool: Pool, target: protocol.Target, entries: Iterable[Entry], triage: Triage, result: Result
) -> None:
    """An entry excuses anything only while its own case still fails as it says."""
    entries = list(entries)
    verdicts = pool.map(lambda worker, entry: worker.run(target, entry.case)[0], entries)
    for number, (entry, verdict) in enumerate(zip(entries, verdicts, strict=True), 1):
        name = f"entry {number}, {entry.note or entry.code}"
        alike = [f for f in verdict.failures if SYMPTOMS[f.code] == SYMPTOMS[entry.code]]
        if alike:
            triage.excuse(entry.case, alike[0], entry.note)
        elif verdict.reason:
            result.caveats.append(f"a known failure was not tried ({name}): {verdict.reason}")
        else:
            result.stale.append(name)
        if not alike:
            triage.add([(entry.case, failure) for failure in verdict.failures])
