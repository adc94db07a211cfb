"""The one check of a case's fields, whether they come from Python, a file or a command line."""

import typing
from functools import cache, lru_cache
from typing import Any

import msgspec

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.properties.ops.attention.features.packed_rows import format_from
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.unchecked import UncheckedCase

_NAMES = {
    "property": vocabulary.PROPERTIES,
    "inputs": (*vocabulary.INPUTS, "captured"),
    "attn_type": vocabulary.ATTN_TYPES,
    "dtype": vocabulary.DTYPES,
    "kv_dtype": vocabulary.KV_DTYPES,
    "layout": vocabulary.LAYOUTS,
    "scaling": vocabulary.SCALINGS,
    "rope_style": vocabulary.ROPE_STYLES,
}


def checked(owner: type, given: dict[str, Any]) -> dict[str, Any]:
    """The given fields of `owner`, each of its declared type and in its usual spelling."""
    return {
        name: (_checked_once if type(value) in (str, int, bool) else _checked)(owner, name, value)
        for name, value in given.items()
    }


class UnknownField(TypeError, ValueError):
    """A TypeError, as for any unexpected keyword, and a ValueError, as for any bad field."""


@cache
def _types(owner: type) -> dict[str, Any]:
    hints = typing.get_type_hints(owner, include_extras=True)
    return {name: hint for name, hint in hints.items() if not name.startswith("_")}


def _checked(owner: type, name: str, value: Any) -> Any:
    types = _types(owner)
    if name not in types:
        raise UnknownField(unknown("field", name, types))
    if name in _NAMES and (value is not None or name != "layout"):
        return _known(name, value, _NAMES[name])
    if name == "row_format":
        return None if value is None else format_from(value)
    if name == "history":
        if not isinstance(value, tuple | list) or not all(
            isinstance(x, UncheckedCase) for x in value
        ):
            raise ValueError(f"history cannot be {repr(value)[:60]}: it lists cases")
        return tuple(value)
    try:
        value = msgspec.convert(_plain(value), types[name])
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} cannot be {repr(value)[:60]}: {error}") from None
    if name == "hazards":
        return tuple(_known("hazard", each, HAZARDS) for each in value)
    return value


# Drawing the cases of one run sets the same few names and sizes a hundred thousand times.
_checked_once = lru_cache(maxsize=4096, typed=True)(_checked)


def _known(what: str, given: Any, known: typing.Collection[str]) -> str:
    name = vocabulary.spelled(given)
    if name not in known:
        raise ValueError(unknown(what, given, known))
    return name


def _plain(value: Any) -> Any:
    """Python's own numbers in place of NumPy's and torch's."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
