"""Look operations and properties up, and say which of them apply to a backend."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from kvgate.core.errors import unknown
from kvgate.properties import registry
from kvgate.properties.spec.backend import defines
from kvgate.properties.spec.capabilities import OTHER_OPERATION, BaseCapabilities
from kvgate.properties.spec.case import BaseCase

if TYPE_CHECKING:
    from kvgate.properties.operation import Operation
    from kvgate.properties.property import Property
    from kvgate.properties.search.drawing import Drawing

    AnyOperation = Operation[Any, Any]


@cache
def every() -> dict[str, AnyOperation]:
    """Return every operation by its name. The first call imports them, and so loads torch."""
    folders = (registry.classes_in(folder, "operation", "name") for folder in registry.FOLDERS)
    return {each.name: each() for classes in folders for each in classes}


@cache
def _by_property() -> dict[str, tuple[AnyOperation, Property]]:
    found = {x.name: (each, x) for each in every().values() for x in each.properties}
    if unmatched := found.keys() ^ registry.case_types().keys():
        raise TypeError(
            f"a case's PROPERTIES and its operation's names disagree: {sorted(unmatched)}"
        )
    return found


def named(name: str) -> AnyOperation:
    if name not in every():
        raise ValueError(unknown("operation", name, every()))
    return every()[name]


def of(case: BaseCase) -> AnyOperation:
    return owner_of(case.property)


def owner_of(property: str) -> AnyOperation:
    return _by_property()[property][0]


def property_named(name: str) -> Property:
    return _by_property()[name][1]


def declarable_in(c: BaseCapabilities) -> list[AnyOperation]:
    """Return the operations that capabilities of this class are for."""
    return list(dict.fromkeys(map(owner_of, registry.properties_of(c.CASE))))


def drawing_for(c: BaseCapabilities) -> Drawing:
    return owner_of(next(iter(c.CASE.PROPERTIES))).drawing


def applicable(backend: Any) -> list[str]:
    return [name for name in registry.case_types() if not why_not(backend, name)]


def must_cover_each_value(applicable: Collection[str]) -> list[str]:
    """Return those of a backend's properties that must each judge every declared value."""
    return [name for name in applicable if property_named(name).is_main] or list(applicable)


def why_not(backend: Any, property: str) -> str | None:
    """Return why a property has nothing to say about a backend or its class, or None if it has."""
    c, operation = backend.capabilities, owner_of(property)
    if not issubclass(registry.case_types()[property], c.CASE):
        return OTHER_OPERATION
    if operation.is_a_feature and operation.name not in c.features:
        return "defined, but not declared" if defines(backend, operation.method) else "not declared"
    return operation.why_not(backend) or why_not_declared(c, property)


def why_not_declared(c: BaseCapabilities, property: str) -> str | None:
    """Return what `why_not` can tell from the capabilities alone."""
    operation = owner_of(property)
    if not issubclass(registry.case_types()[property], c.CASE):
        return OTHER_OPERATION
    if operation.is_a_feature and operation.name not in c.features:
        return "not declared"
    return property_named(property).why_not(c)


def mismatch(backend: Any) -> str | None:
    """Return a message if a backend declares or defines something that would never be called."""
    own = declarable_in(backend.capabilities)
    for name in (*(each.method for each in own if not each.is_a_feature), "capabilities"):
        if typo := _misspelling(backend, name):
            return (
                f"the target defines `{typo}` but not `{name}`, so the gate would never use it: "
                f"define `{name}`, or rename `{typo}` if it is something else"
            )
    for each in every().values():
        if each not in own and defines(backend, each.method):
            return f"the target defines {each.method}, but its capabilities are another operation's"
        if each.name in backend.capabilities.features and not defines(backend, each.method):
            return f'the target declares "{each.name}", but does not define {each.method}'
    return next(filter(None, (each.mismatch(backend) for each in own)), None)


def _misspelling(backend: Any, name: str) -> str | None:
    """Return an attribute that looks meant as `name`, in a class that does not define `name`."""
    c = backend.capabilities
    if name == "update_cache" and c.forward_writes_cache:
        return None  # The backend has no use for that method, and may have a helper of such a name.
    classes = backend.__mro__ if isinstance(backend, type) else (backend, *type(backend).__mro__)
    if name == "forward" and any("__call__" in vars(each) for each in classes):
        return None if defines(backend, name) else "__call__"
    methods = {each.method for each in every().values()}
    without = takewhile(lambda owner: name not in vars(owner), classes)
    own = [x for owner in without for x in vars(owner) if x not in methods and x[0] != "_"]
    # As an attribute of the backend itself, a field of the capabilities would mean nothing.
    misplaced = ("features", *(f"{field}s" for field in c.CASE.VALUES))
    meant = [x for x in own if name == "capabilities" and x in misplaced]
    return next(iter(meant + get_close_matches(name, own, n=1, cutoff=0.82)), None)
