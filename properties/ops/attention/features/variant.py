"""A setting of the backend's own that must not change the answer, such as a server's flag."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from .base import Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case


class Variant(Feature):
    """A backend declares this through `variants`."""

    name, without = "variant", "with the backend's default settings"
    fields = passed_on = ("variant",)
    label, declarable = "with {case.variant}", False

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"variant": choices.pick(declared.variants)}
