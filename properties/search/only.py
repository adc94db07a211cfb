"""Narrow the cases that a run draws to one region, as `--only page_size=544` asks."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from kvgate.core.errors import CannotRun
from kvgate.core.sizes import allows
from kvgate.properties.spec.capabilities import BaseCapabilities
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.casefile import assigned_value
from kvgate.properties.spec.region import Region


def region_of(assignments: Iterable[str]) -> Region:
    """Return the region that words like page_size=16,544 and features=window describe."""
    where: dict[str, list[Any]] = {}
    for assignment in assignments:
        name, equals, values = assignment.partition("=")
        if not equals:
            raise CannotRun(f"--only {assignment}: write it as FIELD=VALUE, as in page_size=544")
        where.setdefault(name.strip(), []).extend(map(assigned_value, values.split(",")))
    try:
        return Region(where).checked()
    except ValueError as error:
        raise CannotRun(f"--only: {error}") from None


def narrowed(c: BaseCapabilities, region: Region) -> BaseCapabilities:
    """Return capabilities whose draws fall in a region, as far as capabilities can say that."""
    changes: dict[str, Any] = {}
    for name, values in region.where.items():
        if name == "features":
            declared: Any = c.features
            changes["requires"] = {*c.requires, *values}
        elif name not in c.CASE.TYPES:
            raise CannotRun(f"--only: the target's cases have no field {name}")
        elif field := next((x for x in (f"{name}s", name) if x in _lists_of(c)), None):
            declared, changes[field] = getattr(c, field), values
        else:
            continue
        for value in values:
            if not allows(declared, value):
                raise CannotRun(f"--only: the target does not declare {name} {value}")
    return dataclasses.replace(c, **changes)


def _lists_of(c: BaseCapabilities) -> set[str]:
    """Return the capabilities that list the values of one field of a case."""
    return {*c.sized_fields(), *(f"{x}s" for x in c.CASE.VALUES if hasattr(c, f"{x}s"))}


def is_within(case: BaseCase, region: Region) -> bool:
    """Return whether a case lies in the region, and makes use of each setting that it names.

    For example, an encoder has no pages, so it is outside the region page_size=16.
    """
    settings = case.settings()
    return region.covers(case) and all(settings.get(name, True) for name in region.where)
