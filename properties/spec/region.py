"""A region of cases, such as fp16 with per-token scales. A run may keep to one, or waive some."""

from typing import Any, Self

import msgspec
from msgspec.structs import replace

from kvgate.core.errors import unknown
from kvgate.properties import registry
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.record import one_of

WAIVED = "waived in the known-failures file"  # the reason for which a waived case is refused
_LISTS = ("features", "hazards")  # a case must have every name that is listed
_NO_REGION = ("seqs", "seed", "script", "history", "excerpt", "sweep", "row_format")


class Region(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The cases that meet all of `where`. A list of values means any one of them."""

    where: dict[str, Any]

    def checked(self) -> Self:
        """Return the region with a list of values for each field, or raise a ValueError."""
        return replace(self, where={name: _values(name, x) for name, x in self.where.items()})

    def covers(self, case: BaseCase) -> bool:
        return all(
            set(values) <= set(getattr(case, name))
            if name in _LISTS
            else getattr(case, name, ...) in values
            for name, values in self.where.items()
        )

    def words(self) -> str:
        return ", ".join(
            f"{name} {(' and ' if name in _LISTS else ' or ').join(map(str, values))}"
            for name, values in self.where.items()
        )


class Waiver(Region, frozen=True):
    """A region that a team has chosen not to check."""

    note: str = ""

    def checked(self) -> Self:
        if not self.where:
            raise ValueError("`where` is empty, which would waive every case")
        return replace(super().checked(), note=self.note.encode(errors="replace").decode())

    def words(self) -> str:
        return f"{self.note} ({super().words()})" if self.note else super().words()


def _values(name: str, given: Any) -> list[Any]:
    """Return the values of one field, as the first operation that has them all spells them."""
    values = given if isinstance(given, list) else [given]
    if not values:
        raise ValueError(f"{name} lists no value")
    if name in _NO_REGION:
        raise ValueError(f"a region cannot be given by {name}")
    case_types = list(dict.fromkeys(registry.case_types().values()))
    if name == "features":
        known = [feature for each in case_types for feature in each.feature_names()]
        return [one_of("feature", known)(value) for value in values]
    errors = []
    for case_type in (each for each in case_types if name in each.TYPES):
        try:
            if name == "hazards":
                return list(case_type.checked({name: values})[name])
            return [case_type.checked({name: value})[name] for value in values]
        except ValueError as error:
            errors.append(error)
    fields = ["features", *(field for each in case_types for field in each.TYPES)]
    raise errors[0] if errors else ValueError(unknown("field", name, dict.fromkeys(fields)))
