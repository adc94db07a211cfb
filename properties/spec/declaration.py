"""Capabilities as plain data, for a port that has no Python to declare them in."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import msgspec

from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.properties import registry
from kvgate.properties.formats.row_formats import as_plain
from kvgate.properties.spec.capabilities import BaseCapabilities


def capabilities_type(operation: Any) -> type[BaseCapabilities]:
    """Return the class in which a backend declares the operation of this folder."""
    if operation not in registry.FOLDERS:
        raise ValueError(unknown("operation", operation, registry.FOLDERS))
    (case_type,) = registry.classes_in(operation, "case", "PROPERTIES")
    return capabilities_for(case_type)


def capabilities_for(case_type: type) -> type[BaseCapabilities]:
    return next(x for x in BaseCapabilities.__subclasses__() if issubclass(case_type, x.CASE))


def to_fields(c: BaseCapabilities) -> dict[str, Any]:
    """Return capabilities as plain values. The sizes are left out, as they may be predicates."""
    left_out = ("arrays", *c.sized_fields())
    fields = {name: x for name, x in vars(c).items() if x is not None and name not in left_out}
    if "row_formats" in fields:
        fields["row_formats"] = [as_plain(each) for each in fields["row_formats"]]
    fields["operation"] = next(x for x in registry.FOLDERS if isinstance(c, capabilities_type(x)))
    return msgspec.to_builtins(fields, order="deterministic")


def from_fields(given: dict[str, Any]) -> Any:
    fields = dict(given)
    own_type = capabilities_type(fields.pop("operation", registry.FOLDERS[0]))
    defaults = _defaults(own_type)
    for name, value in fields.items():
        if name not in defaults:
            raise ValueError(unknown("capability", name, defaults))
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {value!r}")
    try:
        return own_type(precision=Precision(**fields.pop("precision", {})), **fields)
    except TypeError as error:
        raise ValueError(f"precision: {error}") from None


def from_assignments(assignments: Iterable[str]) -> Any:
    """Return the capabilities that words like page_sizes=16,544 and precision.scores=bf16 declare.

    The values of a name that is given twice add up, so no word cancels an earlier one.
    """
    given: dict[str, list[Any]] = {}
    bare_names = set()
    for assignment in assignments:
        name, equals, text = assignment.lower().partition("=")
        name = name.strip().replace("-", "_")
        known = given.setdefault(name, [])
        known += [x for x in map(_value, text.replace(",", " ").split()) if x not in known]
        if not equals:
            bare_names.add(name)
    operation = _the_only("operation", given.pop("operation", [registry.FOLDERS[0]]))
    defaults = _defaults(capabilities_type(operation))
    fields: dict[str, Any] = {"operation": operation, "precision": {}}
    for name, values in given.items():
        if name == "precision":
            raise ValueError("precision has parts: name one, as in precision.scores=bf16")
        if name.startswith("precision."):
            fields["precision"][name.removeprefix("precision.")] = _the_only(name, values)
        elif isinstance(defaults.get(name), bool) and name in bare_names:
            fields[name] = _the_only(name, list(dict.fromkeys([*values, True])))
        elif isinstance(defaults.get(name), bool | str) or name == "max_query_len":
            fields[name] = _the_only(name, values)
        else:
            fields[name] = values
    capabilities = from_fields(fields)
    for name, features in capabilities.SIZES_OF_FEATURES.items():
        if name in given and not set(features) & set(capabilities.features):
            raise ValueError(f"{name} has no effect without the feature {' or '.join(features)}")
    return capabilities


def _defaults(own_type: type[BaseCapabilities]) -> dict[str, Any]:
    return {x.name: x.default for x in dataclasses.fields(own_type) if x.name != "arrays"}


def _value(word: str) -> Any:
    if "/" in word:
        return [_value(part) for part in word.split("/")]
    return int(word) if word.isdigit() else {"true": True, "false": False}.get(word, word)


def _the_only(name: str, values: list[Any]) -> Any:
    if len(values) != 1:
        given = " and ".join(str(value).lower() for value in values) or "none"
        raise ValueError(f"{name} takes one value, and was given {given}")
    return values[0]
