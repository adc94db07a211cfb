"""A format of packed rows as plain values, for files and declarations. This loads no torch."""

import dataclasses
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.reference.formats import NAMED, RowFormat

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(RowFormat)}


def format_from(given: Any) -> RowFormat:
    """Return a format, given the format itself, its name or its fields."""
    if isinstance(given, RowFormat):
        return given
    if isinstance(given, dict):
        for name in given.keys() - _DEFAULTS.keys():
            raise ValueError(unknown("field of a row format", name, _DEFAULTS))
        for name in (n for n, x in _DEFAULTS.items() if x is dataclasses.MISSING):
            if name not in given:
                raise ValueError(f"a row format needs the field {name}")
        return RowFormat(**given)
    if vocabulary.spelled(given) not in NAMED:
        raise ValueError(unknown("row format", given, NAMED))
    return NAMED[vocabulary.spelled(given)]


def as_plain(format: RowFormat) -> str | dict[str, Any]:
    """Return a format's name or its fields, which `format_from` reads back."""
    if NAMED.get(format.name) == format:
        return format.name
    return {name: x for name, x in vars(format).items() if x != _DEFAULTS[name]}
