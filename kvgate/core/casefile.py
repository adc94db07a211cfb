"""Cases on disk: small, versioned JSON with no tensors and no code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core.case import Case
from kvgate.core.errors import CannotRun, unknown

VERSION = 1
MAX_BYTES = 2**20


def dumps(case: Case, note: str | None = None) -> str:
    fields = {"version": VERSION, **({"note": note} if note else {}), **msgspec.to_builtins(case)}
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def filename(case: Case) -> str:
    return f"{case.property}-{hashlib.sha256(dumps(case).encode()).hexdigest()[:8]}.json"


def load(path: Path) -> Case:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("a case file may hold at most 1 MiB")
        return _parse(json.loads(data, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise CannotRun(f"{path}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CannotRun(f"{path}: not valid JSON: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise CannotRun(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice")
        fields[name] = value
    return fields


def _parse(fields: Any) -> Case:
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError(f'not a case file: it needs the field "version": {VERSION}')
    version = fields.pop("version")
    if type(version) is not int or version != VERSION:
        raise ValueError(f"version is {version!r}, and this kvgate reads version {VERSION}")
    fields.pop("note", None)
    for name in fields:
        if name not in Case.__struct_fields__:
            raise ValueError(unknown("field", name, Case.__struct_fields__))
    if "seqs" not in fields:
        raise ValueError('not a case file: it needs the field "seqs", as in [[queries, keys], ...]')
    fields.setdefault("causal", fields.get("attn_type", "decoder") == "decoder")
    case = msgspec.convert(fields, Case)
    if problem := case.contradiction():
        raise ValueError(problem)
    return case
