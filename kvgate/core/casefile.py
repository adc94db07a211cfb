"""Cases on disk: small, versioned JSON with no tensors and no code."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.case import Case
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.vocabulary import spelled

VERSION = 2  # adds fields to version 1, whose files mean what they did
_NAMES = ("property", "inputs", "attn_type", "dtype", "kv_dtype", "layout", "scaling", "rope_style")
_RARE = Case.__struct_fields__[Case.__struct_fields__.index("layout") :]  # written only if set


def fields_of(case: Case, optional: Iterable[str] = Case.__struct_fields__) -> dict[str, Any]:
    """Without those of `optional` that have their default."""
    usual, optional = msgspec.to_builtins(Case()), {*optional} - {"seqs", "causal"}
    fields = msgspec.to_builtins(case).items()
    return {name: value for name, value in fields if name not in optional or value != usual[name]}


def dumps(case: Case, note: str | None = None) -> str:
    fields = {"version": VERSION, **({"note": note} if note else {}), **fields_of(case, _RARE)}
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
    except (ValueError, msgspec.ValidationError) as error:
        raise CannotRun(str(error)) from None


def from_fields(given: dict[str, Any]) -> Case:
    for name in given.keys() - Case.__struct_fields__:
        raise ValueError(unknown("field", name, Case.__struct_fields__))
    fields = {n: spelled(x) if n in _NAMES and isinstance(x, str) else x for n, x in given.items()}
    if isinstance(fields.get("hazards"), list):
        fields["hazards"] = [spelled(x) if isinstance(x, str) else x for x in fields["hazards"]]
    if fields.get("kv_dtype", "auto") == fields.get("dtype", "float16"):
        fields["kv_dtype"] = "auto"
    fields.setdefault("causal", fields.get("attn_type", "decoder") == "decoder")
    case = msgspec.convert(fields, Case)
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
