"""A region of cases that a team has chosen not to check, such as fp16 with per-token scales."""

from typing import Any

import msgspec

from kvgate.core.errors import unknown
from kvgate.properties import registry
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.record import one_of

WAIVED = "waived in the known-failures file"  # the reason for which a waived case is refused
_LISTS = ("features", "hazards")  # a case must have every name that is listed
_NO_REGION = ("seqs", "seed", "script", "history", "excerpt", "sweep", "row_format")


class Waiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A case is waived if it meets all of `where`. A list of values means any one of them."""

    where: dict[str, Any]
    note: str = ""

    def checked(self) -> "Waiver":
        """Return the waiver with a list of values for each field, or raise a ValueError."""
        if not self.where:
            raise ValueError("`where` is empty, which would waive every case")
        where = {name: _values(name, given) for name, given in self.where.items()}
        return Waiver(where, self.note.encode(errors="replace").decode())

    def covers(self, case: BaseCase) -> bool:
        return all(
            set(values) <= set(getattr(case, name))
            if name in _LISTS
            else getattr(case, name, ...) in values
            for name, values in self.where.items()
        )

    def words(self) -> str:
        settings = ", ".join(
            f"{name} {(' and ' if name in _LISTS else ' or ').join(map(str, values))}"
            for name, values in self.where.items()
        )
        return f"{self.note} ({settings})" if self.note else settings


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
