"""Capabilities as plain data, for a port that has no Python to declare them in."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgspec

from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.properties.features.packed_rows import as_plain, format_from
from kvgate.properties.spec.capabilities import SIZED, Capabilities

_FIELDS = [field.name for field in dataclasses.fields(Capabilities) if field.name != "arrays"]
_SINGLE = (
    "layout",
    "max_query_len",
    "forward_writes_cache",
    "reads_new_kv",
    "packed_kv",
    "reserves_page_zero",
)


def to_fields(c: Capabilities) -> dict[str, Any]:
    """Without the sizes, which may be predicates."""
    kept = {name: getattr(c, name) for name in _FIELDS if getattr(c, name) is not None}
    kept = {n: x for n, x in kept.items() if n not in SIZED}
    kept["row_formats"] = [as_plain(format_from(each)) for each in c.row_formats]
    return msgspec.to_builtins(kept, order="deterministic")


def from_fields(fields: dict[str, Any]) -> Capabilities:
    for name in fields.keys() - set(_FIELDS):
        raise ValueError(unknown("capability", name, _FIELDS))
    for name in fields.keys() & _SINGLE[2:]:
        if not isinstance(fields[name], bool):
            raise ValueError(f"{name} must be true or false, not {fields[name]!r}")
    try:
        fields = fields | {"precision": Precision(**fields.get("precision", {}))}
        return Capabilities(**fields)
    except TypeError as error:
        raise ValueError(f"precision: {error}") from None


def from_assignments(assignments: Iterable[str]) -> Capabilities:
    """From words like page_sizes=16,544, latent_sizes=576/512 and precision.scores=bf16."""

    def value(word: str) -> Any:
        if "/" in word:
            return [*map(value, word.split("/"))]
        return int(word) if word.isdigit() else {"true": True, "false": False}.get(word, word)

    fields: dict[str, Any] = {"precision": {}}
    for assignment in assignments:
        name, _, text = assignment.lower().partition("=")
        name, values = name.strip().replace("-", "_"), [*map(value, text.replace(",", " ").split())]
        if name.startswith("precision."):
            fields["precision"][name.removeprefix("precision.")] = text
        else:
            fields[name] = (values or [True])[0] if name in _SINGLE else values
    return from_fields(fields)
