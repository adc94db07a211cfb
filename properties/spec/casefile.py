"""Cases on disk: small, versioned JSON with no tensors and no code."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.properties.spec.case import Case

VERSION = 3  # each version adds fields, and older files mean what they did
_RARE = Case.__struct_fields__[Case.__struct_fields__.index("layout") :]  # written only if set
_NEW_IN_VERSION_3 = {"history"}
_DEFAULT = Case()


def fields_of(case: Case, optional: Iterable[str] = Case.__struct_fields__) -> dict[str, Any]:
    """The case as plain values, without those fields of `optional` that have their default."""
    optional = {*optional} - {"seqs", "causal"}
    fields = {
        name: value
        for name, value in msgspec.structs.asdict(case).items()
        if name not in optional or value != getattr(_DEFAULT, name)
    }
    if case.history:
        fields["history"] = [fields_of(earlier) for earlier in case.history]
    return fields


def dumps(case: Case, note: str | None = None) -> str:
    """The text of a case file, in the oldest version that can hold it."""
    fields = fields_of(case, _RARE)
    head = {"version": 3 if _NEW_IN_VERSION_3 & fields.keys() else 2}
    fields = head | ({"note": note} if note else {}) | fields
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def filename(case: Case) -> str:
    return f"{case.property}-{hashlib.sha256(dumps(case).encode()).hexdigest()[:8]}.json"


def load(path: Path) -> Case:
    return jsonfile.load(path, parse)


def from_assignments(assignments: Iterable[str]) -> Case:
    """From words like page_size=544 and dtype=bf16."""
    fields = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        try:
            fields[name] = json.loads(value or "true")
        except ValueError:
            fields[name] = value
    try:
        return from_fields(fields)
    except ValueError as error:
        raise CannotRun(str(error)) from None


def from_fields(given: Any) -> Case:
    if not isinstance(given, dict):
        raise ValueError(f"a case is a JSON object, not {repr(given)[:40]}")
    if isinstance(given.get("history"), list):
        given = given | {"history": [from_fields(earlier) for earlier in given["history"]]}
    case = Case(**given)
    if problem := case.contradiction():
        raise ValueError(problem)
    return case


def parse(content: Any) -> Case:
    fields = jsonfile.versioned(content, "a case file", VERSION)
    if "seqs" not in fields and "script" not in fields:
        for name in fields.keys() - {"version", "note", *Case.__struct_fields__}:
            raise ValueError(unknown("field", name, Case.__struct_fields__))
        raise ValueError('not a case file: it needs the field "seqs", as in [[queries, keys], ...]')
    return from_fields({name: x for name, x in fields.items() if name not in ("version", "note")})
