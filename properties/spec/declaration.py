"""Capabilities as plain data, for a port that has no Python to declare them in."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgspec

from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.properties.ops.attention.capabilities import SIZED, Capabilities
from kvgate.properties.ops.attention.features.packed_rows import as_plain, format_from

_FIELDS = [field.name for field in dataclasses.fields(Capabilities) if field.name != "arrays"]
_FLAGS = ("forward_writes_cache", "reads_new_kv", "packed_kv", "reserves_page_zero")
_SINGLE = ("layout", "max_query_len", *_FLAGS)  # these take one value, and the others a list
# The sizes that only some features read.
_SERVES = {
    "uneven_sizes": ("uneven_heads",),
    "latent_sizes": ("mla",),
    "topk_sizes": ("token_sparse", "block_sparse", "indexer_topk"),
    "topk_blocks": ("block_sparse",),
}


def to_fields(c: Capabilities) -> dict[str, Any]:
    """Without the sizes, which may be predicates."""
    kept = {name: getattr(c, name) for name in _FIELDS if getattr(c, name) is not None}
    kept = {n: x for n, x in kept.items() if n not in SIZED}
    kept["row_formats"] = [as_plain(format_from(each)) for each in c.row_formats]
    return msgspec.to_builtins(kept, order="deterministic")


def from_fields(fields: dict[str, Any]) -> Capabilities:
    for name in fields.keys() - set(_FIELDS):
        raise ValueError(unknown("capability", name, _FIELDS))
    for name in fields.keys() & _FLAGS:
        if not isinstance(fields[name], bool):
            raise ValueError(f"{name} must be true or false, not {fields[name]!r}")
    try:
        fields = fields | {"precision": Precision(**fields.get("precision", {}))}
        return Capabilities(**fields)
    except TypeError as error:
        raise ValueError(f"precision: {error}") from None


def from_assignments(assignments: Iterable[str]) -> Capabilities:
    """From words like page_sizes=16,544, latent_sizes=576/512 and precision.scores=bf16.

    The values of a name that is given twice add up, so no word cancels an earlier one.
    """
    given: dict[str, list[Any]] = {}
    for assignment in assignments:
        name, equals, text = assignment.lower().partition("=")
        name = name.strip().replace("-", "_")
        values = [_value(word) for word in text.replace(",", " ").split()]
        if name in _FLAGS and not equals:
            values = [True]
        known = given.setdefault(name, [])
        known += [value for value in values if value not in known]

    fields: dict[str, Any] = {"precision": {}}
    for name, values in given.items():
        if name == "precision":
            raise ValueError("precision has parts: name one, as in precision.scores=bf16")
        if name.startswith("precision."):
            fields["precision"][name.removeprefix("precision.")] = _the_only(name, values)
        else:
            fields[name] = _the_only(name, values) if name in _SINGLE else values
    capabilities = from_fields(fields)
    for name, features in _SERVES.items():
        if name in given and not set(features) & set(capabilities.features):
            raise ValueError(f"{name} has no effect without the feature {' or '.join(features)}")
    return capabilities


def _value(word: str) -> Any:
    if "/" in word:
        return [_value(part) for part in word.split("/")]
    return int(word) if word.isdigit() else {"true": True, "false": False}.get(word, word)


def _the_only(name: str, values: list[Any]) -> Any:
    if len(values) != 1:
        given = " and ".join(str(value).lower() for value in values) or "none"
        raise ValueError(f"{name} takes one value, and was given {given}")
    return values[0]
