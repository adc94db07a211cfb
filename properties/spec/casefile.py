"""Cases on disk: small, versioned JSON with no tensors and no code."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun
from kvgate.properties.spec.case import BaseCase

VERSION = 4  # Version 4 has fields for the settings that earlier versions took from the seed.

# Older results gave these fields, with these values, even to cases that have no use for them.
_IDLE = (
    *(("merged_ranks", 2), ("base_2", False), ("index_topk", 16)),
    *(("compress_ratio", 4), ("compress_overlap", False)),
)


def fields_of(case: BaseCase) -> dict[str, Any]:
    """Return a case's lengths, and its fields that differ from the defaults, as plain values."""
    return msgspec.to_builtins(case.plain_fields() | {"seqs": case.seqs})


def dumps(case: BaseCase, note: str | None = None) -> str:
    fields = {"version": VERSION} | ({"note": note} if note else {}) | fields_of(case)
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def filename(case: BaseCase) -> str:
    return f"{case.property}-{hashlib.sha256(dumps(case).encode()).hexdigest()[:8]}.json"


def load(path: Path) -> BaseCase:
    return jsonfile.load(path, parse)


def parse(content: Any) -> BaseCase:
    file = jsonfile.versioned(content, "a case file", VERSION)
    fields = {name: value for name, value in file.items() if name not in ("version", "note")}
    if "seqs" not in fields and not _unvalidated(fields).steps():
        raise ValueError('not a case file: it needs the field "seqs", as in [[queries, keys], ...]')
    return from_fields(fields, old=file["version"] < 4)


def from_assignments(assignments: Iterable[str]) -> BaseCase:
    """Return the case that words like page_size=544 and dtype=bf16 describe."""
    fields = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        fields[name] = assigned_value(value or "true")
    try:
        return from_fields(fields)
    except ValueError as error:
        raise CannotRun(str(error)) from None


def assigned_value(text: str) -> Any:
    """Return a number, a boolean or a list if the text is JSON, and otherwise the text."""
    try:
        return json.loads(text)
    except ValueError:
        return text.strip()


def from_fields(given: Any, old: bool = False) -> BaseCase:
    """Return a case that can be run. An `old` one was saved while its seed still held settings."""
    case = _unvalidated(given, old)
    for each in (*case.history, case):
        if problem := each.contradiction():
            raise ValueError(problem)
    return case


def _unvalidated(given: Any, old: bool = False) -> BaseCase:
    if not isinstance(given, dict):
        raise ValueError(f"a case is a JSON object, not {repr(given)[:40]}")
    fields = {name: value for name, value in given.items() if (name, value) not in _IDLE}
    if isinstance(fields.get("history"), list):
        fields["history"] = [_unvalidated(earlier, old) for earlier in fields["history"]]
    case = BaseCase.unvalidated(fields)
    return case.with_turn(case.seed) if old else case


def encode(value: Any) -> bytes:
    """Return JSON for a value that may hold cases, such as a message to a worker."""
    return msgspec.json.encode(value, enc_hook=fields_of)


def in_full(case: BaseCase) -> dict[str, Any]:
    """Return every field of a case, for programs that read a result and know no defaults."""
    return case.DEFAULTS | case.plain_fields()


def decode(text: bytes, kind: Any) -> Any:
    """Read back what `encode` wrote."""
    return msgspec.json.decode(text, type=kind, dec_hook=lambda _, fields: _unvalidated(fields))


def convert(content: Any, kind: Any, old: bool = False) -> Any:
    """Convert a file's content, which may hold cases, to a type. `old` is as for `from_fields`."""
    return msgspec.convert(content, kind, dec_hook=lambda _, fields: from_fields(fields, old))
