"""A region of cases that a team has chosen not to check, such as fp16 with per-token scales."""

from typing import Any

import msgspec

from kvgate.core.errors import unknown
from kvgate.properties.ops.attention.case import DEFAULTS, Case
from kvgate.properties.ops.attention.features import FEATURES
from kvgate.properties.spec import fields

WAIVED = "waived in the known-failures file"  # the reason for which a waived case is refused
_LISTS = ("features", "hazards")  # a case must have every name that is listed
_NO_REGION = ("seqs", "seed", "script", "history", "excerpt", "row_format")


class Waiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A case is waived if it meets all of `where`. A list of values means any one of them."""

    where: dict[str, Any]
    note: str = ""

    def checked(self) -> "Waiver":
        """Returns it with a list for each field, in the usual spelling, or raises ValueError."""
        if not self.where:
            raise ValueError("`where` is empty, which would waive every case")
        where = {name: _values(name, given) for name, given in self.where.items()}
        return Waiver(where, self.note.encode(errors="replace").decode())

    def covers(self, case: Case) -> bool:
        return all(
            set(values) <= set(getattr(case, name))
            if name in _LISTS
            else getattr(case, name) in values
            for name, values in self.where.items()
        )

    def words(self) -> str:
        settings = ", ".join(
            f"{name} {(' and ' if name in _LISTS else ' or ').join(map(str, values))}"
            for name, values in self.where.items()
        )
        return f"{self.note} ({settings})" if self.note else settings


def _values(name: str, given: Any) -> list[Any]:
    values = given if isinstance(given, list) else [given]
    if not values:
        raise ValueError(f"{name} lists no value")
    if name == "features":
        for value in values:
            if not isinstance(value, str) or value not in FEATURES:
                raise ValueError(unknown("feature", value, FEATURES))
        return values
    if name == "hazards":
        return list(fields.checked(Case, {name: values})[name])
    if name in _NO_REGION:
        raise ValueError(f"a region cannot be given by {name}")
    if name not in DEFAULTS:
        raise ValueError(unknown("field", name, ["features", *DEFAULTS]))
    return [fields.checked(Case, {name: value})[name] for value in values]
