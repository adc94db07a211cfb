"""An immutable record whose fields are checked alike, whether they come from Python or a file."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, ClassVar, Self

import msgspec

from kvgate.core import vocabulary
from kvgate.core.errors import unknown


class UnknownField(TypeError, ValueError):
    """This is a TypeError, as for any unexpected keyword, and a ValueError, as for a bad field."""


class Record:
    """Each annotated attribute with a lower-case name is a field, and its value is the default.

    msgspec checks a field's value against its annotation, unless `parsers` has a function for it.
    """

    TYPES: ClassVar[dict[str, Any]]
    DEFAULTS: ClassVar[dict[str, Any]]
    _changed: dict[str, Any]

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        cls.TYPES = {n: hint for n, hint in hints.items() if n.islower() and not n.startswith("_")}
        cls.DEFAULTS = {name: getattr(cls, name) for name in cls.TYPES}
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(n, keyword, default=x) for n, x in cls.DEFAULTS.items()]
        cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]

    @classmethod
    def parsers(cls) -> Mapping[str, Callable[[Any], Any]]:
        """Return a function for each field that msgspec cannot check. It may raise ValueError."""
        return {}

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the given fields, each of its declared type and in its usual spelling."""
        fields = {}
        for name, value in given.items():
            is_scalar = value is None or type(value) in (str, int, bool, float)
            fields[name] = (_checked_scalar if is_scalar else _checked)(cls, name, value)
        return fields

    @classmethod
    def of_checked(cls, fields: Mapping[str, Any]) -> Self:
        record, defaults = object.__new__(cls), cls.DEFAULTS
        changed = {name: value for name, value in fields.items() if value != defaults[name]}
        vars(record).update(changed, _changed=changed)
        return record

    def changed_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, in the order of the class."""
        return {name: self._changed[name] for name in self.TYPES if name in self._changed}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._changed == self._changed

    def __hash__(self) -> int:
        return hash(frozenset(self._changed.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of_checked, (self._changed,)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} cannot be changed: `but` makes a changed copy")


def one_of(what: str, known: Collection[str]) -> Callable[[Any], str]:
    """Return a parser that takes any of the known names, however it is spelled."""

    def parse(given: Any) -> str:
        if (name := vocabulary.spelled(given)) not in known:
            raise ValueError(unknown(what, given, known))
        return name

    return parse


def _checked(owner: type[Record], name: str, value: Any) -> Any:
    if name not in owner.TYPES:
        raise UnknownField(unknown("field", name, owner.TYPES))
    if value is None and owner.DEFAULTS[name] is None:
        return None
    try:
        if parse := _parsers(owner).get(name):
            return parse(value)
        return msgspec.convert(_plain(value), owner.TYPES[name])
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} cannot be {repr(value)[:60]}: {error}") from None


# Drawing the cases of one run sets the same few names and sizes a hundred thousand times.
_checked_scalar: Callable[..., Any] = lru_cache(maxsize=4096, typed=True)(_checked)
_parsers: Callable[..., Any] = lru_cache(lambda owner: owner.parsers())


def _plain(value: Any) -> Any:
    """Return the value with Python's own numbers in place of NumPy's and torch's."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
