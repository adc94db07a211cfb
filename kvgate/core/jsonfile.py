"""Read the small files that people write and edit. Every error names the file and the cause."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvgate.core.errors import CannotRun

T = TypeVar("T")


def text_of(path: Path, mebibytes: int = 1) -> str:
    """Return the text of a UTF-8 file, without its byte-order mark."""
    try:
        return _bytes_of(path, mebibytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CannotRun(f"{path}: not UTF-8 text, at byte {error.start}") from None


def load(path: Path, parse: Callable[[Any], T], mebibytes: int = 1) -> T:
    """Return what `parse` makes of a JSON file. A ValueError from `parse` names a wrong field."""
    try:
        return parse(json.loads(_bytes_of(path, mebibytes), object_pairs_hook=_without_repeats))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CannotRun(f"{path}: not valid JSON: {error}") from None
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise CannotRun(f"{path}: {one_line(error)}") from None


def one_line(error: Exception) -> str:
    """Return an error's message as one printable line, since it may quote any part of a file."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)[:600])


def versioned(fields: Any, what: str, newest: int) -> dict[str, Any]:
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError(f'not {what}: it needs the field "version": {newest}')
    version = fields["version"]
    if type(version) is not int or not 1 <= version <= newest:
        known = "version 1" if newest == 1 else f"versions 1 to {newest}"
        raise ValueError(f"version is {version!r}, and this kvgate reads {known}")
    return fields


def _bytes_of(path: Path, mebibytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(mebibytes * 2**20 + 1)
    except OSError as error:
        raise CannotRun(f"{path}: {error.strerror}") from None
    if len(data) > mebibytes * 2**20:
        raise CannotRun(f"{path}: such a file may hold at most {mebibytes} MiB")
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice")
        fields[name] = value
    return fields
