"""Cases on disk: small, versioned JSON with no tensors and no code."""

import hashlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.properties.ops.attention.case import DEFAULTS, Case
from kvgate.properties.ops.attention.features.packed_rows import as_plain

VERSION = 3  # each version adds fields, and older files mean what they did
# Those of version 2, in the order in which they are written. A file's name is a digest of its text.
# fmt: off
_ALWAYS_WRITTEN = (
    "property", "inputs", "attn_type", "dtype", "kv_dtype", "kv_heads", "gqa_ratio", "head_size",
    "page_size", "causal", "window", "softcap", "alibi", "sinks", "scale", "k_scale", "v_scale",
    "seqs", "padding", "cached", "hazards", "seed",
)
_WRITTEN_IF_SET = (
    "layout", "csr", "scaling", "fp8_query", "fp8_output", "value_size", "latent", "tree", "chunk",
    "prefix_ranges", "shares_cache", "rope_style", "rotary_size", "script",
)
# fmt: on
_VERSION_2 = (*_ALWAYS_WRITTEN, *_WRITTEN_IF_SET)
_ORDER = tuple(dict.fromkeys([*_VERSION_2, *DEFAULTS]))


def fields_of(case: Case, always: Collection[str] = ("causal", "seqs")) -> dict[str, Any]:
    """The case as plain values: the fields in `always`, and those that differ from the default."""
    values = ((name, getattr(case, name)) for name in _ORDER)
    fields = {name: x for name, x in values if name in always or x != DEFAULTS[name]}
    if case.excerpt:
        fields["excerpt"] = msgspec.to_builtins(case.excerpt)
    if case.row_format:
        fields["row_format"] = as_plain(case.row_format)
    if case.history:
        fields["history"] = [fields_of(earlier) for earlier in case.history]
    return fields


def dumps(case: Case, note: str | None = None) -> str:
    """The text of a case file, in the oldest version that can hold it."""
    fields = fields_of(case, _ALWAYS_WRITTEN)
    head = {"version": VERSION if fields.keys() - _VERSION_2 else 2}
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
        for name in fields.keys() - {"version", "note", *DEFAULTS}:
            raise ValueError(unknown("field", name, DEFAULTS))
        raise ValueError('not a case file: it needs the field "seqs", as in [[queries, keys], ...]')
    return from_fields({name: x for name, x in fields.items() if name not in ("version", "note")})
